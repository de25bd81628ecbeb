"""ferryd's settings, as `ferryd --check` reads them."""

import configparser
import os
import re
import subprocess

import pytest
from bare import require_unshare

CLEAN = "[broker]\nname = a\nsocket = /tmp/a;b\n[pool.host]\nsize = 1536MiB\n"


@pytest.fixture
def check(build, tmp_path):
    (tmp_path / "key").write_bytes(bytes(range(32)))
    (tmp_path / "key").chmod(0o600)

    def run(text, *flags, prefix=(), **variables):
        (tmp_path / "f.ini").write_bytes(text if isinstance(text, bytes) else text.encode())
        command = [*prefix, build / "bin/ferryd", "--check", "--config", "f.ini", *flags]
        variables["PATH"] = os.environ["PATH"]
        return subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=60
        )

    return run


def settings(result):
    assert result.returncode == 0, result.stderr
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(result.stdout)
    return {f"{title}.{key}": value for title in parser for key, value in parser[title].items()}


SPELLINGS = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "indented": CLEAN.replace("\n", "\n \t "),
    "comments": "# a = b\n; [c]\n" + CLEAN.replace("\n", " ; x\n", 2).replace("MiB", "MiB\t# y"),
    "long comment": "; " + "size = 1 " * 9000 + "\n" + CLEAN,
    "long line": CLEAN.replace("size = ", "size" + " " * 5000 + "=" + " " * 5000),
    "latin-1 comment": b"; caf\xe9\n" + CLEAN.encode(),
    "letter case": CLEAN.replace("pool.host]\nsize", "Pool.HOST]\nSIZE").replace("MiB", "mib"),
    "quotes": CLEAN.replace("/tmp/a;b", '"/tmp/a;b" ; c').replace("1536MiB", "'1536 MiB'"),
    "colons": CLEAN.replace(" = ", ": "),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "blanks in a title": CLEAN.replace("[pool.host]", "[ pool host ]"),
    "repeated": CLEAN + CLEAN.replace("1536MiB", "1.5G"),
    **{
        size: CLEAN.replace("1536MiB", size) for size in ("1.5GiB", "1.5 G", "1536Mi", "1610612736")
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_is_read_as_it_was_meant(check, spelling):
    read = settings(check(SPELLINGS[spelling]))
    assert (read["pool.host.size"], read["broker.socket"]) == ("1536MiB", '"/tmp/a;b"')
    assert read == settings(check(CLEAN))


def test_long_values_and_titles_are_not_cut(check):
    name, users = "n" * 255, ", ".join(map(str, range(5000)))
    text = f"[namespace.{name}]\nusers = {users}\n[pool.p]\nnamespace = {name}\n"
    assert settings(check(text))[f"namespace.{name}.users"] == users


def test_units_count_as_documented(check):
    read = settings(check("[broker]\nspin = 0.5 ms\ndrain-timeout = 2min\n[pool.host]\nsize=3MB"))
    assert (read["broker.spin"], read["broker.drain_timeout"]) == ("500us", "120s")
    assert read["pool.host.size"] == "3000000"


FABRIC = "[fabric]\nkey_file = key\n"
MISTAKES = [
    ("[pool.host]\nszie = 1G", 2, "did you mean size?"),
    ("[brokr]\nname = a", 1, "did you mean broker?"),
    ("[broker]\nkey_file = k", 2, "did you mean it for [fabric]?"),
    ("[broker]\ncolour = red", 2, "its keys are name, socket"),
    ("[broker]\nloop = epol", 2, "did you mean epoll?"),
    ("name = a", 1, "before any section"),
    ("[broker\nname = a", 1, "[TITLE]"),
    ("[broker]\n\nname", 3, "is not KEY = VALUE"),
    ('[broker]\nname = "a', 2, "closing quote"),
    ("[broker]\nname = a\nname = b", 3, "another value on line 2"),
    ("[broker]\nspin = 50", 2, "with its unit"),
    ("[broker]\nname = a\x1b[2J", 2, r"a\x1b[2J"),
    (b"[broker]\nsocket = /tmp/caf\xe9", 2, None),
    ("[broker]\nsocket = /" + "s" * 108, 2, "at most 107 bytes"),
    ("[broker]\nsocket = ~/ferryd.sock", 2, "write the path in full"),
    ("[broker]\nsocket = /run/user/$UID/ferryd.sock", 2, "write the path in full"),
    ("[namespace.default]\nmax_clients = 0", 2, "above 0"),
    ("[namespace.default]\nmax_client_bytes = 0", 2, "above 0"),
    ("[pool]\nsize = 1G", 1, "[pool.host]"),
    ("[pool.host]\nsize = 8", 2, "is the unit missing?"),
    *(
        (f"[pool.host]\nsize = {size}", 2, "bad value")
        for size in ("1,5G", "-1G", "1e9", "0x10G", "1.2.3G", "1 G B", "nan", "9" * 30, "1G;c")
    ),
    ("[pool.host]\nsize = 4T", 2, "memory limit"),
    ("[pool.host]\nsize = 8M\ninbound = 8M", 3, "less than its size"),
    ("[pool.host]\nnuma_node = 1023", 2, "no NUMA node 1023"),
    ("[pool.host]\nsize = 4T\nhuge_pages = 1G", 3, "nr_hugepages"),
    ("[pool.host]\n[pool.gpu0]\nsize = 1G", 2, "both on host"),
    ("[pool.gpu0]\ndevice = cuda:0", 1, "needs a size"),
    ("[namespace.red]", 1, "has no host pool"),
    ("[namespace.red]\n[pool.a]\nnamespace = red\n[pool.b]\nnamespace = rde", 5, "mean red?"),
    ("[namespace.default]\nusers = root, no-such-user", 2, "no-such-user"),
    ("[fabric]", 1, "needs key_file"),
    ("[fabric]\n\nkey_file = absent", 3, "absent"),
    (FABRIC + "listen = 127.0.0.1:99999", 3, "99999"),
    (FABRIC + "rails = 33", 3, "32"),
    (FABRIC + "data_ports = 9-x", 3, "data_ports"),
    (FABRIC + "[peer.a]\naddress = a:1\n[peer.b]\naddress = b:x", 6, "b:x"),
    ("[peer.a]\naddress = a:1", 1, "needs a [fabric]"),
    ("[metrics]\nlisten = http://127.0.0.1:1", 2, "HOST:PORT"),
]


@pytest.mark.parametrize(("text", "line", "cause"), MISTAKES)
def test_a_mistake_is_named_with_its_line(check, text, line, cause):
    result = check(text)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(f"f.ini:{line}: .*\n", result.stderr)
    assert (cause or "UTF-8") in result.stderr


def test_all_mistakes_are_shown_up_to_a_limit(check):
    assert len(check("[broker]\na = 1\nloop = 2\n[c]\nd = 3\n").stderr.splitlines()) == 3
    assert len(check("nonsense\n" * 100000).stderr.splitlines()) == 51


@pytest.mark.parametrize(
    ("content", "cause"),
    [(CLEAN.encode("utf-16"), "save it as UTF-8"), (b";" * (5 << 20), "larger than 4 MiB")],
    ids=["utf-16", "huge"],
)
def test_a_foreign_file_is_refused(check, content, cause):
    assert cause in check(content).stderr


def test_flags_override_variables_which_override_the_file(check):
    text = FABRIC + "[peer.Node_1.lan]\naddress = file:1\n[broker]\nname = file\nspin = 1us\n"
    variables = {
        "FERRYD_BROKER_NAME": "variable",
        "FERRYD_BROKER_LOOP": "",
        "FERRYD_PEER_NODE_1_LAN_ADDRESS": "variable:1",
        "FERRYD_PEER_SERVER_0_ADDRESS": "variable:2",
        "FERRYD_NAMESPACE_DEFAULT_MAX_CLIENT_BYTES": "1M",
    }
    read = settings(check(text, "--set", "broker.name=flag", "--set=broker.spin=", **variables))
    assert (read["broker.name"], read["broker.spin"]) == ("flag", "50us")
    assert read["peer.Node_1.lan.address"] == "variable:1"
    assert read["peer.server-0.address"] == "variable:2"
    assert read["namespace.default.max_client_bytes"] == "1MiB"


def test_mistakes_in_variables_and_flags_name_them(check):
    assert "FERRYD_POOL_HOST_SIZ=1G: unknown key" in check("", FERRYD_POOL_HOST_SIZ="1G").stderr
    assert "SECTION.KEY=VALUE" in check("", "--set", "size=1G").stderr
    foreign = check("", FERRYD_SERVICE_HOST="10.0.0.1")
    assert foreign.returncode == 0 and "ignored" in foreign.stderr
    assert [check("", word).returncode for word in ("--chekc", "f.ini", "--set")] == [2, 2, 2]


def test_a_fabric_keeps_an_eighth_for_inbound_messages(check):
    assert settings(check(CLEAN))["pool.host.inbound"] == "0"
    assert settings(check(CLEAN + FABRIC))["pool.host.inbound"] == "192MiB"


def test_pools_fit_the_memory_limit_of_a_container(check):
    require_unshare()
    script = """mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory &&
        echo 301989888 | tee /sys/fs/cgroup/memory.max >/sys/fs/cgroup/memory/memory.limit_in_bytes
        exec "$@" """
    prefix = ["unshare", "-m", "sh", "-c", script, "sh"]
    assert settings(check("", prefix=prefix))["pool.host.size"] == "64MiB"
    assert "memory limit of 288 MiB" in check("[pool.host]\nsize=288M", prefix=prefix).stderr


def test_a_file_passes_while_its_own_broker_holds_the_huge_pages(check):
    require_unshare()
    script = """folder=/sys/kernel/mm/hugepages/hugepages-2048kB
        mount -t tmpfs none /sys/kernel/mm && mkdir -p $folder &&
        echo 4 >$folder/nr_hugepages && echo 0 >$folder/free_hugepages && exec "$@" """
    prefix = ["unshare", "-m", "sh", "-c", script, "sh"]
    text = "[pool.host]\nhuge_pages = 2MiB\nsize = "
    assert settings(check(text + "8M", prefix=prefix))["pool.host.huge_pages"] == "2MiB"
    assert "needs 5 huge pages" in check(text + "10M", prefix=prefix).stderr


def test_every_key_is_documented_once_and_appears_in_conf(check, root):
    table = (root / "broker/config/keys.c").read_text()
    keys = sorted(
        (s.lower(), key) for s, key in re.findall(r'\[KEY_([A-Z]+)_\w+\] = {"(\w+)"', table)
    )
    assert len(keys) > 30

    def listed(text, title, key):
        parts = re.split(title, text, flags=re.M)[1:]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return [(kind, name) for kind, body in pairs for name in re.findall(key, body, re.M)]

    page = (root / "docs/configuration.md").read_text()
    assert sorted(listed(page, r"^### \[(\w+)", r"^\| `(\w+)`")) == keys
    sample = (root / "conf/ferryd.ini").read_text()
    assert set(listed(sample, r"^;?\[(\w+)", r"^;(\w+) =")) == set(keys)
    everything = re.sub(r"^;(?=\S)", "", sample, flags=re.M)
    read = settings(check(everything, "--set=fabric.key_file=key", "--set=fabric.rendezvous=."))
    assert settings(check("", *(f"--set={k}={v}" for k, v in read.items()))) == read


def test_the_example_files_pass(check, root):
    for path in [*root.glob("conf/*.ini"), *root.glob("deploy/**/*.ini")]:
        text = path.read_text().replace("groups = tensorferry", "groups = root")
        settings(check(re.sub(r"(?m)^key_file = .*", "key_file = key", text)))
