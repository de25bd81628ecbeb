"""ferryd as a process: starting, stopping, reloading, and what it takes from its host."""

import contextlib
import errno
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from bare import (
    MIB,
    PATIENCE,
    PING,
    Connection,
    Refused,
    assert_carries,
    count_descriptors,
    cpu_seconds,
    ferry,
    get,
    metrics_url,
    require_unshare,
    stats,
    status_bytes,
    write_model,
)
from brokers import SMALL_POOL, Broker, wait_until
from network import has_all_rails

FORBID = [sys.executable, str(Path(__file__).with_name("forbid.py"))]
NO_IO_URING = [*FORBID, "io_uring_setup"]
METRICS = "[metrics]\nlisten = 127.0.0.1:0\n"


@pytest.fixture
def ferryd(build, brokers, spawn):
    """Starts a broker without a file, and returns it with its --ready-fd line, if one came."""

    def start(*flags, prefix=(), **variables):
        process = spawn(
            [*prefix, build / "bin/ferryd", "--ready-fd", 1, *flags],
            env={"PATH": os.environ["PATH"], "FERRY_SOCKET": brokers.folder / "s"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        return process, json.loads(process.stdout.read() or "null")

    return start


def assert_refuses(started, cause):
    process, ready = started
    assert (ready, process.wait(PATIENCE)) == (None, 1)
    assert cause in process.stderr.read()


def reload(broker, ini):
    def count():
        return broker.log.count("reloaded the") + broker.log.count("kept the old")

    before = count()
    head = broker.config.read_text().splitlines(keepends=True)[:3]
    broker.config.write_text("".join(head) + ini)
    broker.process.send_signal(signal.SIGHUP)
    wait_until(lambda: count() > before, "the reload")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_without_a_file_it_takes_no_memory_opens_no_port_and_leaves_nothing(ferryd, ending):
    process, ready = ferryd()
    assert (ready["pid"], ready["fabric"], ready["metrics"]) == (process.pid, None, None)
    assert os.stat(ready["socket"]).st_mode & 0o777 == 0o600
    with Connection(ready["socket"]) as client:
        client.ask(PING)  # after which no descriptor comes or goes
        links = {os.readlink(fd) for fd in Path(f"/proc/{process.pid}/fd").iterdir()}
        unix = {line.split()[6] for line in Path("/proc/net/unix").read_text().splitlines()}
        assert {link[8:-1] for link in links if link.startswith("socket:")} <= unix
        assert os.fstat(client.pool).st_size > 128 * MIB >= os.fstat(client.pool).st_blocks * 512
        process.send_signal(ending)
        assert process.wait(PATIENCE) == 0
        assert client.socket.recv(1) == b""
    assert os.listdir(Path(ready["socket"]).parent) == ["cluster.key"]


def test_the_default_folder_is_private_and_a_strangers_is_refused(ferryd, build):
    require_unshare()
    folder = f"/tmp/tensorferry-{os.geteuid()}"

    def in_fresh_tmp(preparation):
        script = f'exec 9<"$1" && mount -t tmpfs none /tmp && {preparation} && shift'
        return ["unshare", "-m", "sh", "-c", f'{script} && exec /proc/self/fd/9 "$@"', "sh"]

    process, ready = ferryd(prefix=in_fresh_tmp("true"), FERRY_SOCKET="")
    assert ready["socket"] == f"{folder}/ferryd.sock"
    assert os.stat(f"/proc/{process.pid}/root{folder}").st_mode & 0o777 == 0o700
    for planted in (f"install -d -o 12345 {folder}", f"ln -s /tmp {folder}"):
        assert_refuses(ferryd(prefix=in_fresh_tmp(planted), FERRY_SOCKET=""), "this user's own")


def test_port_0_takes_free_ports_and_reports_them(ferryd, brokers):
    _, ready = ferryd(
        "--set=fabric.listen=127.0.0.1:0",
        "--set=metrics.listen=127.0.0.1:0",
        FERRYD_FABRIC_KEY_FILE=brokers.key_file,
        FERRYD_FABRIC_PROVIDER="tcp",
    )
    assert get(f"http://{ready['metrics']}/healthz") == (200, "ok\n")
    host, port = ready["fabric"].split(":")
    socket.create_connection((host, int(port))).close()


@pytest.mark.parametrize("prefix", [[], [*FORBID, "pidfd_open"]], ids=["pidfd", "no pidfd"])
def test_it_exits_with_the_process_that_it_was_told_to(ferryd, spawn, prefix):
    parent = spawn(["sleep", PATIENCE])
    process, ready = ferryd("--exit-with", parent.pid, prefix=prefix)
    Connection(ready["socket"]).close()
    parent.kill()
    parent.wait()
    assert process.wait(PATIENCE) == 0
    assert_refuses(ferryd("--exit-with", parent.pid, prefix=prefix), "--exit-with")


def test_a_killed_brokers_socket_and_port_are_taken_over(ferryd):
    process, first = ferryd("--set=metrics.listen=127.0.0.1:0")
    process.kill()
    assert os.path.exists(first["socket"])
    _, second = ferryd(f"--set=metrics.listen={first['metrics']}")
    Connection(second["socket"]).close()


def test_a_second_broker_refuses_and_harms_nothing(ferryd, broker, tmp_path):
    model, data = write_model(tmp_path / "model")
    ferry(broker, "send", "queue/kept", model)
    assert_refuses(ferryd(FERRY_SOCKET=broker.socket), "already running")
    os.unlink(f"{broker.socket}.lock")
    assert_refuses(ferryd(FERRY_SOCKET=broker.socket), "already running")
    ferry(broker, "recv", "queue/kept", "--output", tmp_path / "out")
    assert (tmp_path / "out").read_bytes().endswith(data)


def test_a_file_in_the_sockets_place_is_kept(ferryd, brokers):
    assert_refuses(ferryd(FERRY_SOCKET=brokers.key_file), "not a socket")
    assert brokers.key_file.stat().st_size == 32


def test_a_gpu_pool_that_cannot_be_had_stops_it(ferryd):
    started = ferryd("--set=pool.big.device=cuda:999", "--set=pool.big.size=1G")
    assert_refuses(started, "cannot open pool big on cuda:999: ")


def test_sigterm_drains_and_systemd_hears_of_each_stage(brokers, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(brokers.folder / "notify"))
        systemd.settimeout(PATIENCE)
        broker = brokers.start(
            f"drain_timeout = 1h\n{SMALL_POOL}{METRICS}",
            env={"NOTIFY_SOCKET": systemd.getsockname()},
        )
        assert systemd.recv(99) == b"READY=1"
        model, data = write_model(tmp_path / "model")
        ferry(broker, "send", "queue/last", model)
        broker.process.terminate()
        assert systemd.recv(99) == b"STOPPING=1"
    assert get(f"{metrics_url(broker)}/healthz") == (503, "draining\n")
    time.sleep(0.1)
    ferry(broker, "recv", "queue/last", "--output", tmp_path / "out")
    assert (tmp_path / "out").read_bytes().endswith(data)
    assert broker.process.wait(PATIENCE) == 0
    assert "undelivered" not in broker.log


@pytest.mark.parametrize("timeout", ["50ms", "1h"])
def test_a_drain_ends_at_its_timeout_or_a_second_signal(brokers, tmp_path, timeout):
    broker = brokers.start(f"drain_timeout = {timeout}\n{SMALL_POOL}")
    ferry(broker, "send", "queue/unread", write_model(tmp_path / "model")[0])
    broker.process.terminate()
    if timeout == "1h":
        wait_until(lambda: "draining" in broker.log)
        broker.process.terminate()
    assert broker.process.wait(PATIENCE) == 0
    assert "1 message undelivered" in broker.log


def test_sighup_applies_what_can_change_and_survives_mistakes(broker):
    with Connection(broker.socket) as first:
        reload(broker, "[pool.host]\nsize = 32M\n[namespace.default]\nmax_clients = 1\n")
        assert "ferryd.ini:5: warning: changing pool.host.size takes a restart" in broker.log
        assert first.stats()["pools"][0]["size_bytes"] == 64 * MIB
        reload(broker, "[namespace.default]\nmax_clients = 9\nmax_chanels = 1\n")
        assert "did you mean max_channels?" in broker.log
        assert first.stats()["broker"]["has_failed_reload"]
        with pytest.raises(Refused, match="max_clients"):
            Connection(broker.socket)
        reload(broker, SMALL_POOL)
        assert not stats(broker)["broker"]["has_failed_reload"]


def test_stats_and_doctor_tell_of_a_refused_reload(broker):
    reload(broker, "nonsense\n")
    for command in ("stats", "doctor"):
        assert "the last reload was refused" in broker.ferry(command).stdout


def test_sighup_adds_a_peer(brokers):
    near, far = brokers.cluster(2)
    assert near.ferry("ping", "later", "--timeout", 0.1).returncode == 1
    ini = "".join(near.config.read_text().splitlines(keepends=True)[3:])
    reload(near, f"{ini}[peer.later]\naddress = {far.address}\n")
    with Connection(near.socket) as client:
        client.ask(PING, tail=b"later")


def test_log_lines_are_escaped_and_rate_limited(broker):
    began = time.monotonic()
    for _ in range(200):
        with pytest.raises(Refused):
            Connection(broker.socket, "a\nforged\x1b[2J\u009b")
    assert broker.log.count(r"a\x0aforged\x1b[2J\xc2\x9b") // 2 >= 20
    assert broker.log.count("refused") <= 21 + 2 * (time.monotonic() - began)

    def has_counted():
        with pytest.raises(Refused):
            Connection(broker.socket, "none")
        return "such lines were dropped" in broker.log

    wait_until(has_counted)


def test_a_stalled_reader_of_the_log_does_not_stall_the_broker(ferryd):
    process, ready = ferryd("--set=broker.log_level=debug")
    fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
    for _ in range(100):
        with pytest.raises(Refused):
            Connection(ready["socket"], "none")


@pytest.mark.parametrize("loop", ["auto", "epoll"])
def test_an_idle_broker_sleeps(brokers, tmp_path, full, loop):
    near, far = brokers.cluster(2, f"loop = {loop}\n{SMALL_POOL}{METRICS}")
    alone = brokers.start(f"loop = {loop}\n{SMALL_POOL}{METRICS}")
    assert_carries(near, far, tmp_path, MIB)
    assert_carries(alone, alone, tmp_path)
    wait_until(lambda: all(has_all_rails(stats(each)) for each in (near, far)), "every rail")

    seconds = 10 if full else 1
    with Connection(alone.socket), Connection(near.socket):
        time.sleep(0.2)
        before = [cpu_seconds(broker) for broker in brokers.started]
        time.sleep(seconds)
        for broker, was in zip(brokers.started, before, strict=True):
            assert cpu_seconds(broker) - was < 0.005 * seconds


def test_the_broker_is_small_and_so_is_each_client(brokers, tmp_path):
    near, far = brokers.cluster(2)
    if "libasan" in Path(f"/proc/{near.process.pid}/maps").read_text():
        pytest.skip("the sanitizer's own memory would count")
    assert_carries(near, far, tmp_path, 8 * MIB)
    wait_until(lambda: has_all_rails(stats(near)), "every rail")

    def resident():
        with Connection(near.socket) as client:
            lanes = os.fstat(client.cells).st_blocks * 512
        return status_bytes(near.process.pid, "RssAnon", "RssFile") + lanes

    idle, descriptors = resident(), count_descriptors(near)
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(Connection(near.socket)).allocate(4096)
        each = (resident() - idle) / 100
    print(f"idle with a link: {idle / MIB:.1f} MiB; each client: {each / 1024:.1f} KiB")
    assert idle < 40 * MIB and each < MIB
    wait_until(lambda: count_descriptors(near) <= descriptors, "descriptors to come back")


def test_memory_is_sealed_and_has_its_pages_before_it_is_granted(brokers):
    broker = brokers.start("[pool.host]\nsize = 1GiB\n")
    with Connection(broker.socket) as client:
        for fd in (client.pool, client.cells):
            for size in (0, 1 << 43):
                with pytest.raises(PermissionError):
                    os.ftruncate(fd, size)
            with pytest.raises(PermissionError):
                fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
        offset = client.allocate(65 * MIB)
        assert os.lseek(client.pool, offset, os.SEEK_HOLE) >= offset + 65 * MIB
        assert os.fstat(client.pool).st_blocks * 512 < 512 * MIB


@pytest.mark.parametrize("huge_pages", ["auto", "no", "2MiB"])
def test_a_pool_gets_the_pages_and_the_node_that_were_asked_for(brokers, tmp_path, huge_pages):
    node = Path("/sys/devices/system/node/node0")
    if not node.exists():
        pytest.skip("needs a kernel with NUMA")
    free = node / "hugepages/hugepages-2048kB/free_hugepages"
    if huge_pages == "2MiB" and not (free.exists() and int(free.read_text()) >= 4):
        pytest.skip("needs 4 reserved huge pages")
    broker = brokers.start(
        f"[pool.host]\nsize = 8MiB\nhuge_pages = {huge_pages}\nnuma_node = 0\ncommit = at_start\n"
    )
    process = Path(f"/proc/{broker.process.pid}")
    (policy,) = [line for line in (process / "numa_maps").open() if "ferry-pool" in line]
    assert "bind:0" in policy and " N0=" in policy
    sizes = dict(line.split()[:2] for line in (process / "smaps_rollup").open())
    huge = sum(int(size) for name, size in sizes.items() if "Hugetlb" in name or "ShmemPmd" in name)
    report = stats(broker)
    assert report["pools"][0]["huge_bytes"] == huge * 1024
    if huge_pages == "no":
        assert huge == 0
    else:
        assert huge >= 4096 or "small_pages" in [each["name"] for each in report["fallbacks"]]
    assert_carries(broker, broker, tmp_path, MIB)


def test_io_uring_is_refused_if_it_was_named_and_is_forbidden(ferryd):
    started = ferryd("--set=broker.loop=io_uring", prefix=NO_IO_URING)
    assert_refuses(started, "io_uring is not available")


def test_it_works_in_a_tight_container(brokers, tmp_path):
    require_unshare()
    (outside,) = brokers.cluster(1)
    script = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    prefix = [
        *("unshare", "--mount", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"),
        *("sh", "-c", script, "sh", "prlimit", "--memlock=65536", "--nofile=128"),
        *("setpriv", "--bounding-set=-all", *NO_IO_URING),
    ]
    ini = (
        f"[pool.host]\nsize = 128MiB\n[fabric]\nlisten = 127.0.0.1:0\nprovider = tcp\n"
        f"key_file = {brokers.key_file}\n[peer.b0]\naddress = {outside.address}\n"
    )
    inside = Broker(brokers.folder, "inside", ini, {"FERRYD_BROKER_LOOP": "auto"}, prefix)
    try:
        report = stats(inside)
        assert (report["broker"]["loop"], report["broker"]["pid"]) == ("epoll", 1)
        assert "epoll" in [fallback["name"] for fallback in report["fallbacks"]]
        assert "runs on epoll" in inside.log and "only 128 file descriptors" in inside.log
        assert_carries(inside, inside, tmp_path, 70 * MIB)
        assert_carries(inside, outside, tmp_path, 4 * MIB)
        wait_until(lambda: stats(inside)["pools"][0]["used_bytes"] == 0)
    finally:
        inside.kill()


@pytest.mark.parametrize("limit", [40, 41, 42])
def test_a_client_past_the_descriptor_limit_is_told_so(brokers, limit):
    broker = brokers.start(prefix=["prlimit", f"--nofile=20:{limit}"])
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(Connection(broker.socket))
        with pytest.raises(Refused, match=f"all of its {limit} file descriptors") as refusal:
            for _ in range(limit):
                stack.enter_context(Connection(broker.socket))
        assert refusal.value.errno == errno.EMFILE
        first.ask(PING)
    wait_until(lambda: count_descriptors(broker) < 16)
    Connection(broker.socket).close()
