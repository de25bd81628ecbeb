"""The installed tree, the package and the files in deploy/, each under its own tool."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
#include <stdio.h>
#include <tensorferry.h>

int main(void)
{
    ferry_client *client;
    if (ferry_connect(NULL, ferry_deadline(60), &client) < 0)
        return 1;
    ferry_disconnect(client);
    puts(ferry_version());
    return 0;
}
"""


VALIDATE = (
    shutil.which("kubernetes-validate", path=Path(sys.executable).parent) or "kubernetes-validate"
)


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    """An installed tree that has been moved since."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def version(prefix):
    return run(prefix / "bin/ferryd", "--version").split()[1]


def test_the_programs_run_from_any_prefix(prefix):
    assert str(prefix) in run("ldd", prefix / "bin/ferry")
    ferry = prefix / "bin/ferry"
    assert '"pools"' in run(ferry, "run", "--", ferry, "stats", "--json", env={})


@pytest.mark.parametrize(
    ("compiler", "name"), [(("cc", "-std=c99"), "a.c"), (("c++", "-std=c++11"), "a.cpp")]
)
def test_a_program_builds_by_pkg_config(prefix, version, broker, tmp_path, compiler, name):
    (description,) = prefix.glob("**/tensorferry.pc")
    environment = os.environ | {"PKG_CONFIG_PATH": str(description.parent)}
    flags = run("pkg-config", "--cflags", "--libs", f"tensorferry = {version}", env=environment)
    headers = "".join(f"#include <{header.name}>\n" for header in prefix.glob("include/*.h"))
    (tmp_path / name).write_text(headers + PROGRAM)
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
    run(*compiler, *strict, name, *shlex.split(flags), cwd=tmp_path)
    libraries = {"LD_LIBRARY_PATH": str(description.parents[1])}
    assert run(tmp_path / "a.out", env=os.environ | libraries).strip() == version


def test_c_and_cpp_programs_build_by_find_package(prefix, version, broker, tmp_path):
    lines = ["cmake_minimum_required(VERSION 3.22)", "project(outside C CXX)"]
    lines.append(f"find_package(tensorferry {version} REQUIRED)")
    for suffix in ("c", "cpp"):
        (tmp_path / f"main.{suffix}").write_text(PROGRAM)
        lines.append(f"add_executable({suffix} main.{suffix})")
        lines.append(f"target_link_libraries({suffix} tensorferry::tensorferry)")
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    run("cmake", "-B", "out", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "out", cwd=tmp_path)
    assert run(tmp_path / "out/c").strip() == run(tmp_path / "out/cpp").strip() == version


@pytest.mark.full
@needs("dpkg-shlibdeps", "file")
def test_the_deb_holds_a_working_broker_and_its_service(build, tmp_path):
    run("cpack", "--config", build / "CPackConfig.cmake", "-B", tmp_path, cwd=tmp_path)
    (package,) = tmp_path.glob("tensorferry_*.deb")
    depends = run("dpkg-deb", "--field", package, "Depends")
    assert all(name in depends for name in ("libfabric1", "liburing", "libinih", "libjansson"))
    tree = tmp_path / "tree"
    run("dpkg-deb", "--raw-extract", package, tree)
    assert (tree / (tree / "DEBIAN/conffiles").read_text().strip("/\n")).exists()
    for path in ("lib/systemd/system/ferryd.service", "usr/include/tensorferry.h"):
        assert (tree / path).exists()
    assert list(tree.glob("usr/share/man/man8/ferryd.8*"))
    run(tree / "usr/bin/ferry", "run", "--", tree / "usr/bin/ferry", "stats", env={})


@needs("systemd-analyze")
def test_systemd_accepts_the_unit_and_finds_it_hardened(root, build, tmp_path):
    text = (root / "deploy/systemd/ferryd.service").read_text()
    unit = tmp_path / "ferryd.service"
    kill = shutil.which("kill") or shutil.which("true")
    unit.write_text(text.replace("=ferryd ", f"={build}/bin/ferryd ").replace("=kill", f"={kill}"))
    assert "ferryd" not in run("systemd-analyze", "verify", "--man=no", unit)
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


@needs(VALIDATE)
def test_the_daemon_set_and_the_job_fit_the_schema(root):
    files = [root / "deploy/kubernetes" / name for name in ("base/daemonset.yaml", "job.yaml")]
    assert run(VALIDATE, "--strict", *files).count(" passed ") == 2


@pytest.mark.full
@needs("kubectl", VALIDATE)
@pytest.mark.parametrize(("variant", "provider"), [("base", ""), ("rdma", "verbs"), ("efa", "efa")])
def test_the_variants_render_and_fit_the_schema(root, tmp_path, variant, provider):
    folder = root / "deploy/kubernetes"
    rendered = run("kubectl", "kustomize", folder / variant)
    assert re.findall(r"FERRYD_FABRIC_PROVIDER\s+value: (\w+)", rendered) == provider.split()
    assert "FERRYD_BROKER_NAME" in rendered and ("IPC_LOCK" in rendered) == bool(provider)
    (tmp_path / "all.yaml").write_text(f"{rendered}---\n{(folder / 'job.yaml').read_text()}")
    assert run(VALIDATE, "--strict", tmp_path / "all.yaml").count(" passed ") == 3


def test_the_slurm_script_joins_its_nodes_and_cleans_up(root, build, tmp_path):
    # Stands in for srun: drops its options, and runs the rest once for each of two nodes.
    (tmp_path / "srun").write_text(
        '#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nSLURM_NODEID=0 "$@" &\n'
        'SLURM_NODEID=1 "$@" && wait $!\n'
    )
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "shared").mkdir()
    job = """if [ "$FERRY_BROKER" = node-1 ]; then ferry ping node-0; echo "reached $?" >done
        else cat done; fi"""
    os.mkfifo(tmp_path / "done")
    environment = {
        "PATH": f"{tmp_path}:{build / 'bin'}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_SUBMIT_DIR": tmp_path / "shared",
        "MASTER_ADDR": "127.0.0.1",
        "FERRYD_FABRIC_PROVIDER": "tcp",
    }
    script = root / "deploy/slurm/job.sbatch"
    assert "reached 0" in run(script, "sh", "-c", job, env=environment, cwd=tmp_path)
    assert not os.listdir(tmp_path / "shared")
