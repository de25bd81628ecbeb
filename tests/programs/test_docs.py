"""Runs the examples in the README and the docs.

A fence is run if the line before it is `<!-- test -->`. The examples of a page run in order, in one
folder that holds a model.safetensors, with one broker. `<!-- test: continue -->` joins a block to
the one before it, and `<!-- test: file PATH -->` says that it is an excerpt of that file.
"""

import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest
from brokers import ROOT
from models import noise, write

MARKED = re.compile(r"<!-- test(?:: ([^\n]*?))? -->\n+( *)```(\w+)\n(.*?)^\2```", re.M | re.S)
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if re.search(r"^ *<!-- test", page.read_text(), re.M)
]
C_HEADERS = ["errno", "poll", "stdbool", "stdio", "stdlib", "string", "unistd", "tensorferry"]


@dataclass
class Example:
    language: str
    code: str
    excerpt_of: str | None


def examples_in(text):
    examples = []
    marked = MARKED.findall(text)
    assert len(marked) == len(re.findall(r"^ *<!-- test", text, re.M)), "a mark has no fence"
    for directive, _, language, code in marked:
        if directive == "continue":
            examples[-1].code += textwrap.dedent(code)
        else:
            assert not directive or directive.startswith("file "), f"unknown mark: {directive}"
            examples.append(Example(language, textwrap.dedent(code), directive[5:] or None))
    return examples


def commands_for(example, file, build):
    if example.language == "c":
        includes = [word for name in C_HEADERS for word in ("-include", f"{name}.h")]
        compiler = ["cc", "-Wall", "-Werror", "-Wno-unused-function", *includes, file]
        compiler.append(f"-I{ROOT}/client/include")
        if not re.search(r"\bmain\(", example.code):
            return [[*compiler, "-c"]]
        lib = build / "lib"
        return [[*compiler, f"-L{lib}", f"-Wl,-rpath,{lib}", "-ltensorferry"], ["./a.out"]]
    programs = {
        "sh": ["bash", "-e", "-o", "pipefail"],
        "python": [sys.executable],
        "ini": ["ferryd", "--check", "--config"],
    }
    return [[*programs[example.language], file]]


def run(example, folder, broker, build):
    file = folder / f"example.{example.language.replace('python', 'py')}"
    file.write_text(example.code)
    env = broker.env
    env["PATH"] = f"{os.path.dirname(sys.executable)}:{env['PATH']}"
    env["PYTHONPATH"] = str(build / "python")
    for command in commands_for(example, file, build):
        result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert result.returncode == 0, f"{example.code}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def stripped(code):
    return "\n".join(line.strip() for line in code.strip().splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, brokers, build, tmp_path):
    broker = brokers.start("[pool.host]\nsize = 256MiB")
    layers = {f"h.{i}.{role}": noise(8, 8) for i in range(2) for role in ("weight", "bias")}
    write(tmp_path / "model.safetensors", layers, {"format": "pt"})
    for example in examples_in(page.read_text()):
        if example.excerpt_of:
            assert stripped(example.code) in stripped((ROOT / example.excerpt_of).read_text())
        else:
            run(example, tmp_path, broker, build)


def test_the_c_example_runs(broker, build, tmp_path):
    example = Example("c", (ROOT / "client/examples/hello.c").read_text(), None)
    assert run(example, tmp_path, broker, build) == "x[1][2] = 5\n"


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
        for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
