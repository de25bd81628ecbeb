"""Links between brokers on loopback: providers, addresses, trust, failure and cost."""

import contextlib
import errno
import hashlib
import os
import re
import signal
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from bare import count_descriptors, cpu_seconds, status_bytes
from brokers import SMALL_POOL, wait_until
from network import MIB, has_all_rails, holds, pattern, peer, used_bytes

import tensorferry

SOON = 60
QUIRKS = ["no-wait", "reorder", "small", "short", "descriptors"]


@pytest.fixture
def start(brokers):
    """start(name, fabric keys) gives a broker with a `.client` and its `.address`."""
    with contextlib.ExitStack() as clients:

        def make(name, ini=SMALL_POOL, env=None, **keys):
            keys = {"listen": "127.0.0.1:0", "provider": "tcp", "key_file": brokers.key_file} | keys
            lines = "".join(f"{key} = {value}\n" for key, value in keys.items())
            broker = brokers.start(f"{ini}\n[fabric]\n{lines}", name, env=env)
            broker.client = clients.enter_context(tensorferry.connect(broker.socket))
            broker.address = broker.client.stats()["fabric"]["address"]
            return broker

        yield make


@pytest.fixture
def libfabric2():
    path = os.environ.get("FERRY_LIBFABRIC2")
    if not path:
        pytest.skip("needs FERRY_LIBFABRIC2, the path of a libfabric.so.1 of version 2")
    return path


def carry(source, sink, target=None, size=4 * MIB):
    """A small message and a large one, each checked."""
    with (
        sink.client.receiver("mailbox/box") as receiver,
        source.client.sender(f"mailbox/box@{target or sink.address}", timeout=SOON) as sender,
    ):
        for seed, length in enumerate([64, size]):
            sender.send({"data": pattern(length, seed)}, SOON)
            assert holds(receiver.recv(SOON), length, seed)


def refusal(broker, target):
    """Why `broker` cannot link to `target`."""

    def attempt():
        with pytest.raises((tensorferry.Error, TimeoutError)):
            broker.client.ping(target, 0.3)
        return " ".join(entry["last_error"] for entry in broker.client.stats()["peers"]).strip()

    return wait_until(attempt, "the dial to fail")


def run_program(program, **env):
    result = subprocess.run(
        program, env=os.environ | env, capture_output=True, text=True, timeout=280, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "[       OK ]" in result.stdout


def resident_bytes(broker):
    """Apart from the pools, which are shared memory."""
    return status_bytes(broker.process.pid, "RssAnon", "RssFile")


# ---- Providers ----


def test_auto_says_what_it_chose_and_why(start):
    if list(Path("/sys/class/infiniband").glob("*")):
        pytest.skip("needs a host without RDMA devices")
    broker = start("a", provider="auto")
    fabric = broker.client.stats()["fabric"]
    assert fabric["provider"] == "tcp"
    assert re.search("not efa: .*no device.*not verbs: .*no device", fabric["reason"])
    assert fabric["reason"] in broker.log


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"provider": "efa", "nics": "absent0"}, "fabric.provider is efa, but"),
        ({"provider": "verbs", "nics": "absent0"}, "fabric.provider is verbs, but"),
        ({"provider": '"tcp;ofi_rxm"'}, "did you mean tcp"),
        ({"nics": "lo, absent0"}, "no interface absent0"),
        ({"library": "libm.so.6"}, "is not libfabric"),
        ({"library": "/absent.so"}, "cannot load libfabric"),
        ({"data_ports": "7500"}, "write a range"),
        ({"listen": "7461"}, "write 0.0.0.0:7461"),
        ({"key_file": "/dev/null"}, "needs 32 or more"),
    ],
)
def test_what_cannot_be_had_stops_the_broker_with_advice(start, keys, advice):
    with pytest.raises(RuntimeError, match=advice):
        start("a", **keys)


def test_links_pass_on_libfabric_2(build, libfabric2):
    run_program(build / "bin/links_test", FERRY_TEST_LIBRARY=libfabric2)


@pytest.mark.parametrize("suite", ["mailbox", "queue", "topic", "reply"])
def test_channels_pass_on_libfabric_2(build, libfabric2, full, suite):
    if not full and suite != "mailbox":
        pytest.skip("runs with FERRY_FULL=1")
    run_program(
        build / f"bin/{suite}_test",
        FERRY_TEST_FABRIC=f"library = {libfabric2}",
        FERRY_TEST_FILTER="*APART",
    )


def test_libfabric_1_and_2_talk_to_each_other(start, libfabric2):
    old, new = start("old"), start("new", library=libfabric2)
    assert new.client.stats()["fabric"]["libfabric"].startswith("2.")
    carry(old, new)
    carry(new, old)


@pytest.mark.parametrize("quirks", [*QUIRKS, " ".join(QUIRKS)])
def test_links_bear_the_differences_of_efa(build, full, quirks):
    run_program(
        build / "bin/links_test",
        FERRY_TEST_LIBRARY=str(build / "lib/libawkward_fabric.so"),
        AWKWARD_FABRIC=quirks,
        FERRY_TEST_FILTER="*" if full or quirks not in QUIRKS else "*exactly*",
    )


def test_a_provider_without_a_descriptor_is_polled_gently_and_says_so(start, build):
    env = {"AWKWARD_FABRIC": " ".join(QUIRKS)}
    polled = start("polled", env=env, library=build / "lib/libawkward_fabric.so")
    plain = start("plain", env=env | {"AWKWARD_FABRIC": ""})
    carry(polled, plain)
    carry(plain, polled)
    assert "polled_fabric" in [entry["name"] for entry in polled.client.stats()["fallbacks"]]
    before = cpu_seconds(polled)
    with pytest.raises(TimeoutError):
        polled.client.receiver("mailbox/idle").recv(1)
    assert cpu_seconds(polled) - before < 0.1


# ---- Addresses ----


def test_host_names_and_an_advertised_address(start, brokers):
    port = brokers.reserve_port()
    far = start("far", listen=f"127.0.0.1:{port}", advertise="localhost")
    near = start("near")
    assert far.address == f"localhost:{port}"
    carry(near, far)
    assert peer(near.client, "far")["address"] == f"localhost:{port}"
    assert not peer(near.client, "far")["is_configured"]


def test_ipv6(start):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    far = start("far", listen="[::1]:0")
    assert far.address.startswith("[::1]:")
    carry(start("near"), far)


def test_brokers_find_each_other_through_a_folder_in_any_order(start, tmp_path):
    near = start("near", rendezvous=tmp_path)
    assert "has not left its address" in refusal(near, "far")
    far = start("far", rendezvous=tmp_path)
    carry(near, far, "far")
    assert far.stop() == 0
    assert [path.name for path in tmp_path.iterdir()] == ["near"]


def test_a_lookup_that_hangs_holds_nothing_else_up(start, tmp_path):
    os.mkfifo(tmp_path / "stuck")
    near = start("near", rendezvous=tmp_path, peer_timeout="1s")
    far = start("far", rendezvous=tmp_path)
    assert "looking its address up" in refusal(near, "stuck")
    carry(near, far, "far")


def test_brokers_may_dial_each_other_at_the_same_moment(start):
    a, b = start("a"), start("b")
    for broker in a, b:
        broker.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        pings = [threads.submit(x.client.ping, y.address, SOON) for x, y in ((a, b), (b, a))]
        wait(pings, 0.3)  # for both requests to be waiting when the brokers wake
        for broker in a, b:
            broker.process.send_signal(signal.SIGCONT)
        for ping in pings:
            ping.result()
    carry(a, b)
    carry(b, a)
    assert peer(a.client, "b")["links"] <= 2
    assert "is down" not in a.log + b.log


def test_an_unknown_name_is_refused_at_once_with_the_fix(start):
    with pytest.raises((tensorferry.Error, ValueError), match=r"\[peer.nobody\]"):
        start("a").client.sender("queue/q@nobody", timeout=SOON)


# ---- Trust ----


def test_another_key_is_refused_and_both_logs_say_why(start, tmp_path):
    (tmp_path / "other.key").write_bytes(os.urandom(32))
    near, far = start("near", key_file=tmp_path / "other.key"), start("far")
    assert "another key" in refusal(near, far.address)
    wait_until(lambda: re.search("refused a connection from 127.0.0.1.*another key", far.log))
    assert far.client.stats()["peers"] == []


def test_packets_with_another_links_token_are_dropped(build):
    run_program(
        build / "bin/links_test",
        FERRY_TEST_LIBRARY=str(build / "lib/libawkward_fabric.so"),
        AWKWARD_FABRIC="stale",
        FERRY_TEST_FILTER="frames_arrive*",
    )


def test_strangers_are_told_nothing_and_hold_nobody_up(start):
    near, far = start("near"), start("far", peer_timeout="1s")
    host, port = far.address.split(":")
    with (
        socket.create_connection((host, int(port)), SOON) as silent,
        socket.create_connection((host, int(port)), SOON) as browser,
    ):
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
        carry(near, far)
        assert silent.recv(100) == b""
    wait_until(lambda: far.client.stats()["fabric"]["refused"] == 2, "both to be counted")
    assert "not a tensorferry broker" in far.log
    assert "did not finish the handshake" in far.log


def test_stray_bytes_on_the_data_ports_harm_no_link(start, brokers):
    first = brokers.reserve_port()
    near, far = start("near"), start("far", data_ports=f"{first}-{first + 40}", rails=1)
    carry(near, far)
    listing = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
    ports = {int(p) for p in re.findall(rf":(\d+) .*pid={far.process.pid},", listing)}
    ports.remove(int(far.address.split(":")[1]))
    assert len(ports) == 2
    assert all(first <= port <= first + 40 for port in ports)
    for port in ports:
        with socket.create_connection(("127.0.0.1", port), SOON) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n" * 20)
            carry(near, far)
    assert "is down" not in far.log


def test_another_version_is_refused_by_name(start, brokers):
    far = start("far")
    key = hashlib.sha256(brokers.key_file.read_bytes().rstrip(b"\r\n")).hexdigest()
    client = ["openssl", "s_client", "-quiet", "-connect", far.address]
    subprocess.run(
        [*client, "-psk_identity", "tensorferry", "-psk", key],
        input=struct.pack("<4I", 1, 8, 9999, 0),
        capture_output=True,
        timeout=SOON,
        check=False,
    )
    wait_until(lambda: "speaks version 9999" in far.log, "the refusal")


# ---- Failure ----


@pytest.mark.parametrize("fate", ["killed", "stopped"])
def test_the_same_sender_and_receiver_work_once_their_home_returns(start, brokers, fate):
    port = brokers.reserve_port()
    home = start("home", listen=f"127.0.0.1:{port}", peer_timeout="1s")
    near, bystander = start("near", peer_timeout="1s"), start("bystander")
    sender = near.client.sender(f"queue/q@{home.address}", timeout=SOON)
    receiver = near.client.receiver(f"queue/r@{home.address}", timeout=SOON)
    sender.send({"data": pattern(24 * MIB)}, SOON)
    sender.flush(SOON)

    if fate == "killed":
        home.kill()
    else:
        home.process.send_signal(signal.SIGSTOP)
    for call in (lambda: receiver.recv(SOON), lambda: sender.send({}, SOON)):
        with pytest.raises(tensorferry.Error, match=f"home|{port}") as failure:
            call()
        assert failure.value.errno == errno.EHOSTDOWN
    wait_until(lambda: used_bytes(near.client) < 20 * MIB, "the memory to return")
    carry(near, bystander)

    if fate == "killed":
        home.start()
    else:
        home.process.send_signal(signal.SIGCONT)
    with tensorferry.connect(home.socket) as client:
        sender.send({"data": pattern(MIB, 1)}, SOON)
        with client.receiver("queue/q") as local:
            try:
                message = local.recv(SOON)
            except tensorferry.Error:  # the first one was lost with the link
                message = local.recv(SOON)
            assert holds(message, MIB, 1)
        client.sender("queue/r").send({"data": pattern(MIB, 2)}, SOON)
        assert holds(receiver.recv(SOON), MIB, 2)


# ---- Cost ----


def test_an_idle_link_costs_little_memory_and_no_time(start):
    near, far = start("near"), start("far")
    carry(near, far)
    wait_until(lambda: all(has_all_rails(each.client.stats()) for each in (near, far)))
    resident = max(resident_bytes(near), resident_bytes(far))
    print(f"an idle broker with one link holds {resident / MIB:.1f} MiB")
    assert resident < 40 * MIB
    before = cpu_seconds(near) + cpu_seconds(far)
    with pytest.raises(TimeoutError):
        near.client.receiver("mailbox/idle").recv(1.5)
    assert cpu_seconds(near) + cpu_seconds(far) - before < 0.02


@pytest.mark.parametrize("rails", [2, 4])
def test_64_links_fit_in_256_mib(start, tmp_path, rails):
    """One broker under 64 names, which the hub cannot know to be the same before it has dialled."""
    hub, far = start("hub", rendezvous=tmp_path, rails=rails), start("far", rails=rails)
    before, open_before = resident_bytes(hub), count_descriptors(hub)
    senders = []
    for i in range(64):
        (tmp_path / f"name{i}").write_text(far.address)
        senders.append(hub.client.sender(f"queue/q@name{i}", timeout=SOON))
    assert peer(hub.client, "far")["links"] == 64
    for i, sender in enumerate(senders):  # through every packet buffer, both ways
        with hub.client.receiver(f"queue/q@name{i}", prefetch=16, timeout=SOON) as receiver:
            for _ in range(16):
                sender.send({"data": pattern(40_000)}, SOON)
            assert all(holds(receiver.recv(SOON), 40_000) for _ in range(16))
    wait_until(lambda: peer(hub.client, "far")["rails_up"] == rails, "every rail")
    added, opened = resident_bytes(hub) - before, count_descriptors(hub) - open_before
    print(
        f"a link of {rails} rails takes {added / 64 / MIB:.2f} MiB and {opened // 64} descriptors"
    )
    assert resident_bytes(hub) < 256 * MIB
