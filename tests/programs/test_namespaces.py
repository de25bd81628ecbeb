"""Sharing a host: who may attach, and that no client harms another namespace or the broker."""

import contextlib
import errno
import mmap
import os
import random
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from bare import (
    CANCEL,
    HELLO,
    MIB,
    PATIENCE,
    PING,
    STATS,
    Connection,
    Refused,
    assert_carries,
    count_descriptors,
    ferry,
    request,
    stats,
    write_model,
)
from brokers import wait_until

RED_USER, BLUE_GROUP, STRANGER = 61001, 61002, 61003
TEAMS = f"""
[pool.host]
size = 8MiB
[namespace.red]
users = {RED_USER}
[pool.red]
namespace = red
size = 8MiB
[namespace.blue]
groups = {BLUE_GROUP}
max_clients = 8
max_channels = 2
max_client_bytes = 4MiB
[pool.blue]
namespace = blue
size = 8MiB
"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")


def open_folders(broker):
    for folder in Path(broker.socket).parents[:2]:
        folder.chmod(0o755)
    return broker


@pytest.fixture
def teams(brokers):
    return open_folders(brokers.start(TEAMS))


def as_user(user, action, group=None, groups=()):
    """Run `action` in a process of that user. Returns 0, or the errno with which it failed."""
    if not (pid := os.fork()):
        status = 255
        try:
            os.setgroups(groups)
            os.setgid(group or user)
            os.setuid(user)
            action()
            status = 0
        except OSError as error:
            status = error.errno
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def attach(broker, namespace, user, **identity):
    return as_user(user, lambda: Connection(broker.socket, namespace), **identity)


@needs_root
def test_by_default_only_the_brokers_own_user_attaches(broker):
    assert attach(open_folders(broker), "default", STRANGER) == errno.EACCES
    os.chmod(broker.socket, 0o666)
    assert attach(broker, "default", STRANGER) == errno.EACCES
    assert f"user {STRANGER} may not attach to namespace default" in broker.log


@needs_root
def test_users_and_groups_reach_their_own_namespace_alone(teams):
    def reached(user, **identity):
        spaces = ("default", "red", "blue")
        return [space for space in spaces if attach(teams, space, user, **identity) == 0]

    assert reached(RED_USER) == ["red"]
    assert (
        reached(STRANGER) == reached(STRANGER, group=RED_USER) == reached(BLUE_GROUP, group=1) == []
    )
    assert reached(STRANGER, group=BLUE_GROUP) == ["blue"]
    assert reached(STRANGER, groups=[*range(1, 200), BLUE_GROUP]) == ["blue"]
    descriptors = f"/proc/{teams.process.pid}/fd"
    assert as_user(RED_USER, lambda: os.listdir(descriptors)) == errno.EACCES


@needs_root
def test_a_reload_changes_who_may_attach(teams):
    teams.config.write_text(teams.config.read_text().replace(f"= {RED_USER}", f"= {STRANGER}"))
    teams.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in teams.log)
    assert (attach(teams, "red", STRANGER), attach(teams, "red", RED_USER)) == (0, errno.EACCES)


@needs_root
def test_a_user_can_neither_map_nor_list_another_namespace(teams, tmp_path):
    model, data = write_model(tmp_path / "model")
    ferry(teams, "send", "queue/secret", model, namespace="blue")

    def finds(namespace):
        with Connection(teams.socket, namespace) as client:
            return data in os.pread(client.pool, 64 * MIB, 0), "secret" in str(client.stats())

    def look():
        assert finds("red") == (False, False)

    assert finds("blue") == (True, True)
    assert as_user(RED_USER, look) == 0


def test_a_full_namespace_takes_nothing_from_another(teams, tmp_path):
    with Connection(teams.socket, "red") as glutton:
        glutton.allocate(7 * MIB)
        with pytest.raises(Refused):
            glutton.allocate(2 * MIB, timeout_ns=0)
        assert_carries(teams, teams, tmp_path, 3 * MIB, "blue")


def test_quotas_name_their_keys(teams, tmp_path):
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(Connection(teams.socket, "blue"))
        client.allocate(3 * MIB)
        with pytest.raises(Refused, match="max_client_bytes"):
            client.allocate(3 * MIB, timeout_ns=0)
        for _ in range(7):
            stack.enter_context(Connection(teams.socket, "blue"))
        with pytest.raises(Refused, match="max_clients"):
            Connection(teams.socket, "blue")
        Connection(teams.socket, "red").close()
    model, _ = write_model(tmp_path / "model")
    for name in "ab":
        ferry(teams, "send", f"queue/{name}", model, namespace="blue")
    environment = teams.env | {"FERRY_NAMESPACE": "blue"}
    third = subprocess.run(
        ["ferry", "send", "queue/c", model], env=environment, capture_output=True
    )
    assert third.returncode == 1 and b"max_channels" in third.stderr


def test_a_namespace_is_kept_across_a_link(brokers, tmp_path):
    near, far, lacking = brokers.cluster(3, [TEAMS, TEAMS, "[pool.host]\nsize = 8MiB\n"])
    model, _ = write_model(tmp_path / "model", MIB)
    ferry(near, "send", "queue/q@b1", model, namespace="red")
    assert [channel["depth"] for channel in stats(far, "red")["channels"]] == [1]
    assert stats(far, "blue")["channels"] == stats(far)["channels"] == []
    assert_carries(near, far, tmp_path, MIB, "blue")
    with pytest.raises(subprocess.CalledProcessError):
        ferry(near, "send", "queue/q@b2", model, namespace="red")
    assert stats(lacking)["channels"] == []


def test_a_bad_hello_is_answered_with_the_cause(broker):
    with pytest.raises(Refused, match="same release"):
        Connection(broker.socket, version=999)
    with pytest.raises(Refused, match='no namespace "red"'):
        Connection(broker.socket, "red")
    for tail in (b"", b"name", b"name\0default", b"\xff\0default\0", b"n" * 256 + b"\0default\0"):
        with Connection(broker.socket, None) as client, pytest.raises(Refused, match="UTF-8"):
            client.ask(HELLO, struct.pack("<I", 1), tail)


@pytest.mark.parametrize("packet", [b"", b"short", request(PING, tail=bytes(100000))], ids=len)
def test_an_expelled_client_keeps_its_memory_until_it_hangs_up(broker, packet):
    with Connection(broker.socket) as client:
        client.allocate(MIB)
        client.socket.send(packet)
        assert client.socket.recv(1) == b""
        assert stats(broker)["pools"][0]["used_bytes"] >= MIB
    wait_until(lambda: stats(broker)["pools"][0]["used_bytes"] == 0)


def test_a_child_that_holds_the_socket_does_not_hide_its_parents_death(broker, spawn):
    script = (
        "import bare, os, sys; c = bare.Connection(sys.argv[1]); c.allocate(1 << 20);"
        "os.fork() and print(flush=True); sys.stdin.read()"
    )
    parent = spawn(
        [sys.executable, "-c", script, broker.socket],
        cwd=Path(__file__).parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    parent.stdout.readline()
    assert stats(broker)["pools"][0]["used_bytes"] >= MIB
    parent.kill()
    wait_until(lambda: stats(broker)["pools"][0]["used_bytes"] == 0)


@pytest.mark.parametrize("kind", [PING, STATS])
def test_a_client_that_does_not_read_stalls_only_itself(teams, tmp_path, kind):
    with Connection(teams.socket, "red") as client, Connection(teams.socket, None):
        client.socket.settimeout(0.2)
        sent = 0
        with pytest.raises(TimeoutError):
            while sent < 100000:
                client.socket.send(request(kind, serial=sent, timeout_ns=PATIENCE * 10**9))
                sent += 1
        assert_carries(teams, teams, tmp_path, namespace="blue")
        client.socket.settimeout(PATIENCE)
        serials = [struct.unpack_from("<I", client.socket.recv(1 << 17))[0] for _ in range(sent)]
        assert sorted(serials) == list(range(sent))


def test_a_client_that_scribbles_harms_only_itself(teams, tmp_path, full):
    descriptors = count_descriptors(teams)
    for seed in range(200 if full else 20):
        chance = random.Random(seed)
        with Connection(teams.socket, "red") as client, contextlib.suppress(ConnectionError):
            client.allocate(4096)
            os.set_blocking(client.kick, True)
            with mmap.mmap(client.cells, 6 * MIB) as cells:
                # A client that claims to use a GPU keeps its memory until it exits, so not that.
                for start in range(4, 6 * MIB, 2 * MIB):
                    cells[start : start + 65536] = chance.randbytes(65536)
            for _ in range(30):
                os.eventfd_write(client.kick, 1)
                fields = bytes(chance.choice([0, 0, 0, 0, 1, 2, 255]) for _ in range(40))
                tail = chance.choice([b"", b"queue/a", chance.randbytes(80)])
                packet = request(chance.randint(HELLO + 1, CANCEL), fields, tail)
                socket.send_fds(client.socket, [packet], [client.pool])
            client.socket.recv(1)
    assert_carries(teams, teams, tmp_path, namespace="blue")
    wait_until(lambda: stats(teams, "red")["pools"][0]["used_bytes"] == 0)
    wait_until(lambda: count_descriptors(teams) <= descriptors)
    assert_carries(teams, teams, tmp_path, namespace="red")
