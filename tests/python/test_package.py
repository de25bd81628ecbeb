"""Each way to install gives the module and both programs, which work outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# Unoptimized and without CUDA, a build takes seconds.
QUICKLY = {"CMAKE_ARGS": "-DFERRY_CUDA=OFF", "SKBUILD_CMAKE_BUILD_TYPE": "None"}
ON_EVERY_LINUX = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|z|gcc_s|stdc\+\+|atomic)\.so")

JOB = """
import array, os, pathlib, subprocess, sys, tensorferry
package = pathlib.Path(tensorferry.__file__).parent
assert "site-packages" in package.parts, package
assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
programs = pathlib.Path(sys.executable).parent
subprocess.run([programs / "ferryd", "--check"], check=True)
subprocess.run([programs / "ferry", "run", "--", programs / "ferry", "stats"], check=True)

pathlib.Path("key").touch(0o600)
pathlib.Path("key").write_bytes(os.urandom(32))
fabric = {"fabric.listen": "127.0.0.1:0", "fabric.provider": "tcp", "fabric.key_file": "key"}
with (
    tensorferry.local_broker("32MiB", settings=fabric | {"broker.name": "near"}) as near,
    tensorferry.local_broker("32MiB", settings=fabric | {"broker.name": "far"}) as far,
):
    sent, got = array.array("i", range(1 << 18)), array.array("i", bytes(1 << 20))
    tensorferry.connect(near.socket).sender(f"queue/q@{far.fabric}", timeout=60).send(sent, 60)
    tensorferry.connect(far.socket).receiver("queue/q").recv(60).read_into(got)
    assert got == sent
"""


def run(*command, **options):
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "FERRY_SOCKET")} | QUICKLY
    env["FERRY_VENV"], env["FERRY_OFFLINE"] = sys.prefix, "1"
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, env=env, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(what, folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-cache-dir", what)
    return python


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_wheel_runs_where_none_of_the_builds_libraries_are(root, build, tmp_path):
    pytest.importorskip("auditwheel")
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    wheel = Path(run(root / "tools/wheel", tmp_path).strip())
    assert "-cp310-abi3-manylinux" in wheel.name
    python = install(wheel, tmp_path)

    fabric = Path(run("pkg-config", "--variable=libdir", "libfabric").strip(), "libfabric.so.1")
    needed = re.findall(r"=> (/\S+)", run("ldd", build / "bin/ferryd", fabric))
    hidden = {
        Path(path).resolve() for path in [*needed, fabric] if not ON_EVERY_LINUX.search(str(path))
    }
    (tmp_path / "empty").touch()
    script = [f"mount --bind empty '{library}'" for library in hidden]
    script += [f"! '{build}/bin/ferryd' --check", f"'{python}' -c \"$0\""]
    run("unshare", "-rm", "sh", "-c", " && ".join(script), JOB, cwd=tmp_path)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "source", ["{root}", pytest.param("git+file://{root}", marks=pytest.mark.full)]
)
def test_pip_installs_from_the_source(root, tmp_path, source):
    if source.startswith("git") and not (root / ".git").exists():
        pytest.skip("needs a git checkout")
    run(install(source.format(root=root), tmp_path), "-c", JOB, cwd=tmp_path)
