"""The limits of docs/limits.md that take more calls at once than the library would make. Up to each
one things work; past it the refusal comes without a wait, and names the limit."""

import contextlib
import errno
import resource
import socket
import struct

import pytest
from bare import ALLOC, BELL, CANCEL, MIB, OPEN, PING, Connection, Refused, block_of, request, stats
from brokers import SMALL_POOL, wait_until

AN_HOUR = 3600 * 10**9
SENDER = struct.pack("<36xI", 1)  # a struct port_settings


def ask_often(client, times, *arguments):
    """In batches, which are quicker and stay within what the socket buffers."""
    packet, batch = request(*arguments, timeout_ns=AN_HOUR), 128
    for _ in range(times // batch):
        for _ in range(batch):
            client.socket.send(packet)
        for _ in range(batch):
            client.receive()


def assert_refused(client, code, sentence, *arguments):
    with pytest.raises(Refused, match=sentence) as refusal:
        client.ask(*arguments, timeout_ns=AN_HOUR)
    assert refusal.value.errno == code


def test_a_clients_blocks_are_limited(brokers):
    broker = brokers.start("[pool.host]\nsize = 128MiB\n")
    with Connection(broker.socket) as greedy, Connection(broker.socket) as other:
        ask_often(greedy, 262144, ALLOC, block_of(256))
        assert_refused(greedy, errno.EMFILE, "262144 blocks", ALLOC, block_of(256))
        other.allocate(256)
        assert other.stats()["pools"][0]["used_bytes"] == (262144 + 1) * 256
    wait_until(lambda: stats(broker)["pools"][0]["used_bytes"] == 0)


@pytest.mark.full  # half a million lanes take gigabytes
def test_the_lanes_of_a_client_and_of_a_namespace_are_limited(brokers):
    broker, sender = brokers.start(), (OPEN, SENDER, b"topic/t")
    with Connection(broker.socket) as second:
        with Connection(broker.socket) as first:
            ask_often(first, 262144, *sender)
            assert_refused(first, errno.EMFILE, "262144", *sender)
            ask_often(second, 262144 - 128, *sender)
            for _ in range(128 - 3):
                second.ask(*sender)
            assert_refused(second, errno.EMFILE, "524287", *sender)
            with pytest.raises(Refused, match="524287") as refusal:
                Connection(broker.socket)
            assert refusal.value.errno == errno.EUSERS
        wait_until(lambda: len(second.stats()["clients"]) == 1)
        second.ask(*sender)


def test_a_clients_waiting_calls_are_limited(brokers):
    broker = brokers.start()
    with Connection(broker.socket) as holder, Connection(broker.socket) as client:
        holder.allocate(48 * MIB)
        handle = client.ask(OPEN, SENDER, b"topic/t")[24:28]
        for serial in range(2, 2 + 1024):
            client.socket.send(request(ALLOC, block_of(32 * MIB), b"", serial, AN_HOUR))
        assert_refused(client, errno.EAGAIN, "1024 calls", ALLOC, block_of(256))
        client.ask(BELL, handle)  # what another of its threads needs before it can sleep
        holder.ask(PING)

        client.socket.send(request(CANCEL, serial=2))
        with pytest.raises(Refused, match="has no room"):
            client.receive()
        client.allocate(256)


@pytest.mark.full
def test_a_brokers_links_are_limited(brokers, tmp_path):
    """Each name leads to a port that never answers, where a link waits for its handshake."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files[1] < 8192:
        pytest.skip("needs 8,192 file descriptors")
    broker = brokers.start(
        f"{SMALL_POOL}[fabric]\nlisten = 127.0.0.1:0\nprovider = tcp\npeer_timeout = 120s\n"
        f"key_file = {brokers.key_file}\nrendezvous = {tmp_path}\n"
    )
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files[1], files[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, files)
        mute = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        mute.settimeout(60)
        for number in range(4096 + 1):
            (tmp_path / f"mute{number}").write_text("{}:{}".format(*mute.getsockname()))
        for number in range(4096):
            if number % 1024 == 0:
                client = stack.enter_context(Connection(broker.socket))
            client.socket.send(request(PING, b"", f"mute{number}".encode(), number, AN_HOUR))
            stack.enter_context(mute.accept()[0])

        with Connection(broker.socket) as last, pytest.raises(Refused, match="4096 links"):
            last.ask(PING, b"", b"mute4096", timeout_ns=10**9)
        host, port = stats(broker)["fabric"]["address"].split(":")
        with socket.create_connection((host, port), timeout=60) as caller:
            assert caller.recv(1) == b""
        assert "refused a connection: this broker has its limit of 4096 links" in broker.log
