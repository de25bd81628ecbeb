"""Wrong calls, help, man pages and completion."""

import os
import re
import subprocess

import pytest
from models import numbered, ok, refused


@pytest.fixture
def ferry(build, tmp_path):
    """Runs the CLI where there is no broker."""

    def run(*words):
        env = {**os.environ, "FERRY_SOCKET": str(tmp_path / "none.sock")}
        command = [build / "bin/ferry", *words]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


WRONG_CALLS = {
    "": "name a command",
    "snd": "no command 'snd'",
    "send": "needs CHANNEL",
    "send queue/q": "needs a FILE",
    "send weights f": "topic/NAME",
    "send queue/@b f": "not a channel",
    "send queue/q f --timeot 1": "no option --timeot",
    "send queue/q f -z": "no option -z",
    "send queue/q f --timeout": "needs a value",
    "send queue/q f --timeout soon": "takes seconds",
    "send queue/q f --timeout -1": "takes seconds",
    "send queue/q f --finish=yes": "takes no value",
    "send queue/q f --version 1": "for a topic",
    "send queue/q f --max-bytes 1XB": "takes a size",
    "send queue/q f --max-messages 0": "from 1 to",
    "send queue/q f --device gpu": "cuda:N",
    "send topic/t f --part 0/2": "needs the --version",
    "send topic/t f --version 1 --part 2/2": "INDEX/COUNT",
    "recv queue/q": "needs --output",
    "recv queue/q -o -": "never standard output",
    "recv queue/q -o f extra": "'extra' is one argument too many",
    "recv queue/q -o f --follow": "put {n}",
    "recv topic/t -o f --dim 1": "needs --part",
    "run": "COMMAND",
    "run --drain-timeout 1 -- true": "--key-file",
    "bench --serve peer": "no BROKER",
}


def test_a_wrong_call_exits_with_2_and_says_why(ferry):
    for words, cause in WRONG_CALLS.items():
        refused(ferry(*words.split()), cause, "--help", status=2)


def test_a_missing_broker_is_named_with_the_fix(ferry, tmp_path):
    numbered(tmp_path / "f", 1)
    for words in ["send queue/q f", "recv queue/q -o g", "stats", "top", "list", "ping", "bench"]:
        refused(ferry(*words.split()), "none.sock", "ferryd")


def render(page):
    command = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=120n", page]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    return " ".join(result.stdout.split())


def test_every_command_has_help_that_fits_and_is_in_the_manual(ferry, build, root):
    manual, guide = render(build / "man/ferry.1"), (root / "docs/cli.md").read_text()
    commands = ok(ferry("--complete", "")).split()
    assert {"send", "recv", "stats", "doctor", "run"} <= set(commands)
    for command in commands:
        text = ok(ferry(command, "--help"))
        assert max(map(len, text.splitlines())) < 80
        assert f"ferry {command} " in manual and f"`ferry {command}" in guide
        assert all(flag in manual for flag in re.findall(r"--[a-z-]+", text))
    assert max(map(len, ok(ferry("--help")).splitlines())) < 80


def test_the_manual_of_ferryd_has_its_flags(build, root):
    usage = subprocess.run([build / "bin/ferryd", "--help"], capture_output=True, text=True).stdout
    flags = re.compile(r"--[a-z-]+")
    assert set(flags.findall(render(root / "man/ferryd.8"))) == {*flags.findall(usage), "--help"}


def test_every_exported_call_has_a_man_page(build):
    listing = ["nm", "-D", "--defined-only", build / "lib/libtensorferry.so"]
    symbols = re.findall(r" T (ferry_\w+)", subprocess.check_output(listing, text=True))
    assert "ferry_send" in symbols
    for symbol in symbols:
        page = (build / f"man/man3/{symbol}.3").read_text()
        assert f"{symbol}(" in page and ".SH DESCRIPTION\n\\&" in page, symbol
    assert "FERRY_SEND_GIFT = 1" in render(build / "man/man3/ferry_post.3")
    assert "-ETIMEDOUT" in render(build / "man/man3/tensorferry.3")


def test_bash_completes_commands_flags_and_channels(broker, root, tmp_path):
    for name in ["queue/rollouts", "queue/r$(boom)"]:
        ok(broker.ferry("send", name, numbered(tmp_path / "f", 1)))

    def complete(*words):
        script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _ferry ferry'
        script += '; echo "${COMPREPLY[@]}"'
        command = [
            "bash",
            "-c",
            script,
            root / "tools/ferry/completion/ferry.bash",
            "ferry",
            *words,
        ]
        return subprocess.check_output(command, env=broker.env, text=True).split()

    assert complete("re") == ["recv"]
    assert complete("recv", "--out") == ["--output"]
    assert complete("recv", "-t", "5", "q") == ["queue/"]
    assert complete("recv", "queue/r") == ["queue/rollouts"]
    assert complete("send", "queue/rollouts", "") == []
