"""ferry stats, top, ping, bench and doctor, also in a real terminal of 80 columns."""

import json
import os
import re
import resource
import shlex
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from brokers import wait_until
from models import MIB, channel, noise, numbered, ok, refused, write


class Terminal:
    """A shell in a private tmux."""

    def __init__(self, path, env):
        self.command, self.env = ["tmux", "-u", "-f", "/dev/null", "-S", path], env
        self.tmux("new-session", "-d", "-x", "80", "-y", "24", "sh")

    def tmux(self, *words):
        return subprocess.check_output([*self.command, *words], env=self.env, encoding="utf-8")

    def type(self, line):
        self.tmux("send-keys", line, "Enter")

    def screen(self):
        return self.tmux("capture-pane", "-p")

    def shows(self, pattern):
        try:
            wait_until(lambda: re.search(pattern, self.screen(), re.MULTILINE), pattern)
        finally:
            print(self.screen())
        return self.screen()


@pytest.fixture
def terminal(broker, brokers):
    opened = Terminal(str(brokers.folder / "tmux"), broker.env)
    yield opened
    opened.tmux("kill-server")


def test_stats_say_who_holds_the_memory_and_who_holds_up_a_channel(brokers, spawn, tmp_path):
    broker = brokers.start("[pool.host]\nsize = 64MiB\ncommit = at_start")
    follower = spawn(
        ["ferry", "recv", "topic/t", "--all-versions", "-f", "-o", tmp_path / "out"], env=broker.env
    )
    wait_until(lambda: channel(broker, "topic/t").get("receivers"), "the follower")
    status = Path(f"/proc/{follower.pid}/status")
    wait_until(lambda: "(sleeping)" in status.read_text(), "the follower to ask for a version")
    follower.send_signal(signal.SIGSTOP)
    source = write(tmp_path / "in", {"w": noise(MIB)})
    refused(broker.ferry("send", "topic/t", *[source] * 8, "-t", 0.2), "ferry recv")
    ok(broker.ferry("send", "queue/q", source))

    text = ok(broker.ferry("stats"))
    assert f"topic/t waits for ferry recv (pid {follower.pid})" in text
    assert "queue/q has no receiver" in text
    assert re.search(r"^queue/q +1 +4\.0\d MiB", text, re.MULTILINE)
    assert re.search(rf"^ferry recv +{follower.pid} .* MiB", text, re.MULTILINE)
    assert re.search(r"^host +host +64\.0 MiB +\d\d\.\d MiB", text, re.MULTILINE)


def test_stats_show_memory_that_waits_for_a_channel_on_another_broker(brokers, tmp_path):
    near, far = brokers.cluster(2)
    ok(near.ferry("send", "queue/q@b1", *[write(tmp_path / "in", {"w": noise(MIB)})] * 2))
    text = ok(near.ferry("stats"))
    assert re.search(r"^queue/q@b1 +2 +8\.0\d MiB", text, re.MULTILINE)
    assert re.search(r"^host .* 0 B of 8\.00 MiB$", text, re.MULTILINE)
    assert "no receiver" not in text and far.stats()["remote_channels"] == []
    ok(near.ferry("purge", "queue/q@b1"))
    wait_until(lambda: near.stats()["remote_channels"] == [], "the memory to come back")


def test_stats_name_a_mailbox_whose_sender_waits_for_an_owner(broker, spawn, tmp_path):
    spawn(["ferry", "send", "mailbox/m", numbered(tmp_path / "in", 1)], env=broker.env)
    wait_until(lambda: channel(broker, "mailbox/m").get("senders"), "the sender")
    assert "mailbox/m has no receiver" in ok(broker.ferry("top", "-n", 1))


def test_inspecting_adds_no_latency_sample(broker, tmp_path):
    ok(broker.ferry("send", "queue/q", numbered(tmp_path / "in", 1)))
    assert "number" in ok(broker.ferry("inspect", "queue/q"))
    report = broker.stats()
    assert report["totals"]["latency"] is None and report["channels"][0]["latency"] is None


def test_names_stay_text(broker, tmp_path):
    name = "\x1b]0;x\x07\x9b2J\u202e\u540d"
    source = write(tmp_path / "in", {name: noise(1)}, {name: name})
    queue = "queue/\x9b2J\u202e\u540d"
    ok(broker.ferry("send", queue, source))
    for words in [["inspect", queue], ["list"], ["stats"], ["top", "-n", 1]]:
        text = ok(broker.ferry(*words))
        assert "\\xc2\\x9b2J\\xe2\\x80\\xae\u540d" in text
        assert text.replace("\n", "").isprintable()
    for words in [["inspect", queue], ["list"], ["stats"]]:
        text = ok(broker.ferry(*words, "--json"))
        assert text.isascii() and "\x1b" not in text
    assert broker.stats()["channels"][0]["name"] == queue


def test_top_fits_the_terminal_and_follows_the_broker(broker, terminal, tmp_path):
    small = numbered(tmp_path / "small", 1)
    for i in range(20):
        ok(broker.ferry("send", f"topic/{i}", small))
    terminal.type("before=$(stty -g); ferry top -i 0.05; [ $before = $(stty -g) ] && echo same$?")
    assert terminal.shows("COPIED\nferry top").splitlines()[23].startswith("ferry top")
    assert re.search(r"^and \d+ more", terminal.screen(), re.MULTILINE)

    large = write(tmp_path / "large", {"w": noise(MIB)})
    ok(broker.ferry("send", "queue/" + "\u540d" * 60 + "-7", large))
    screen = terminal.shows(r"^queue/\S+\.\.\S+-7 +1 +4\.0\d MiB")
    assert screen.startswith("local: up") and "P99" in screen and "COPIED" in screen

    broker.kill()
    terminal.shows("ferryd")
    broker.start()
    assert "CHANNEL" not in terminal.shows("^POOL")
    terminal.tmux("send-keys", "q")
    assert "POOL" not in terminal.shows("^same0")


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(broker, terminal, tmp_path):
    source, log = write(tmp_path / "in", {"w": noise(MIB)}), tmp_path / "log"
    assert broker.ferry("send", "queue/q", source).stderr == ""
    terminal.tmux("pipe-pane", f"cat > {shlex.quote(str(log))}")
    terminal.type(f"ferry send queue/q {source} && ferry recv queue/q -o {tmp_path}/out")
    assert "sent 1 tensor, 4.00 MiB" in terminal.shows("^received 1 tensor, 4.00 MiB")
    for verb in ("sending", "receiving"):
        bar = re.compile(rf"{verb} \[#+\] 100% of 4\.00 MiB")
        wait_until(lambda bar=bar: bar.search(log.read_text()), f"the bar for {verb}")


def test_ping_stats_and_doctor_reach_a_peer_and_name_a_dead_one(brokers):
    near, far = brokers.cluster(2)
    text = ok(near.ferry("ping", "b1", "-n", 2, "-i", 0))
    assert re.match(rf"b1 at {far.address}, by (tcp|net)", text) and text.count("round trip") == 2
    assert ok(near.ferry("ping", "-n", 1, "-i", 0)).startswith("b0: ")
    assert ok(near.ferry("top", "b1", "-n", 1)).startswith("b1: up")
    assert json.loads(ok(near.ferry("stats", far.address, "--json")))["broker"]["name"] == "b1"
    assert re.search(r"^ok +peer +b1 answers", ok(near.ferry("doctor", "-t", 60)), re.MULTILINE)
    refused(near.ferry("ping", "stranger", "-t", 0.3), "stranger")

    far.kill()
    refused(near.ferry("ping", "b1", "-t", 0.3), "b1")
    result = near.ferry("doctor", "-t", 0.3)
    assert result.returncode == 1
    assert re.search(r"^failed +peer +.*b1.*\n +fix: ", result.stdout, re.MULTILINE)


def test_a_mistyped_address_does_not_fail_doctor(brokers):
    (broker,) = brokers.cluster(1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        wait_until(lambda: "refused" in broker.ferry("ping", address, "-t", 0.2).stderr)
        text = ok(broker.ferry("doctor", "-t", 1))
    assert re.search(rf"^warning +peer +.*{address}", text, re.MULTILINE)


def test_doctor_works_without_a_broker_and_gives_a_fix_for_each_finding(build, tmp_path):
    result = subprocess.run(
        [build / "bin/ferry", "doctor", "--json"],
        env={**os.environ, "FERRY_SOCKET": str(tmp_path / "none.sock")},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
        capture_output=True,
    )
    findings = {finding["check"]: finding for finding in json.loads(result.stdout)}
    assert result.returncode == 1
    assert set(findings) == {
        *("socket", "io_uring", "memory", "memlock"),
        *("descriptors", "huge pages", "gpus", "provider"),
    }
    assert findings["socket"]["status"] == "failed" and "none.sock" in findings["socket"]["detail"]
    assert findings["socket"]["fix"].startswith("start `ferryd`")
    assert findings["descriptors"]["status"] == "warning"
    assert "would use" in findings["provider"]["detail"]
    assert all(bool(each["fix"]) == (each["status"] != "ok") for each in findings.values())


def findings_of(broker):
    return {each["check"]: each for each in json.loads(broker.ferry("doctor", "--json").stdout)}


@pytest.mark.parametrize("huge_pages", ["auto", "no"])
def test_doctor_judges_a_pool_by_what_it_has(brokers, tmp_path, huge_pages):
    (broker,) = brokers.cluster(1, f"[pool.host]\nsize = 16MiB\nhuge_pages = {huge_pages}")
    source = write(tmp_path / "in", {"w": noise(13, MIB // 4)})
    assert findings_of(broker)["pool"]["status"] == "ok"
    ok(broker.ferry("send", "queue/q", source, "-t", 60))
    findings, (pool,) = findings_of(broker), broker.stats()["pools"]
    assert findings["pool"]["status"] == "warning" and pool["used_bytes"] < 14 * MIB
    assert (findings["huge pages"]["status"] == "ok") == (pool["huge_bytes"] >= 8 * MIB)


def test_bench_measures_this_host_and_a_link_beside_their_limits(brokers, spawn):
    near, far = brokers.cluster(2)
    text = ok(near.ferry("bench", "--seconds", 0.1))
    assert re.search(r"round trip of 4 KiB +[\d.]+ .s +[\d.]+ .s +one cache line", text)
    assert re.search(r"8\.00 MiB +[\d.]+ .B/s +[\d.]+ .B/s +memcpy", text)

    ok(near.ferry("ping", "b1", "-n", 1, "-i", 0))
    refused(near.ferry("bench", "b1", "-t", 0.5), "ferry bench --serve")
    spawn(["ferry", "bench", "--serve"], env=far.env)
    figures = json.loads(ok(near.ferry("bench", "b1", "--seconds", 0.1, "--json", "-t", 60)))
    assert all(value > 0 for work in ("round_trip", "stream") for value in figures[work].values())
    assert far.stats()["peers"][0]["bytes_in"] >= 6 * figures["stream"]["bytes"]
