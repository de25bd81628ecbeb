"""ferry run, alone and on several nodes, and the demo that is built on it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from brokers import has_gpu, wait_until
from models import MIB, contents, noise, ok, refused, write, write_raw

RUN = ["ferry", "run", "--host-pool", "64MiB"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
LAUNCHERS = ("SLURM_", "PET_", "MASTER_", "NODE_RANK", "GROUP_RANK")


@pytest.fixture(autouse=True)
def scratch(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{build / 'bin'}:{os.environ['PATH']}")
    for name in [name for name in os.environ if name.startswith(LAUNCHERS)]:
        monkeypatch.delenv(name)


@pytest.fixture
def key(tmp_path):
    path = tmp_path / "shared/key"
    path.parent.mkdir()
    path.touch(mode=0o600)
    path.write_bytes(os.urandom(32))
    return path


def run(*words, **options):
    return subprocess.run([str(word) for word in words], timeout=120, **PIPES, **options)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def leftovers(socket):
    return list(Path(socket).parent.glob(f"{Path(socket).name}*"))


def start_job(spawn, script, *flags):
    """Returns ferry run, and its job's pid, socket and broker's pid."""
    greeting = 'echo $$ $FERRY_SOCKET $(ferry stats --json | tr -d "\\n")'
    script = f"{script}; {greeting}; while :; do sleep 0.02; done"
    process = spawn([*RUN, *flags, "--", "sh", "-c", script], **PIPES)
    job, socket, stats = process.stdout.readline().split(maxsplit=2)
    return process, int(job), socket, json.loads(stats)["broker"]["pid"]


def test_the_job_has_a_broker_its_own_streams_and_the_last_word():
    script = "cat; echo $FERRY_SOCKET; ferry stats --json; exit 7"
    result = run(*RUN, "sh", "-c", script, input="hello\n")
    greeting, socket, text = result.stdout.split("\n", 2)
    stats = json.loads(text)
    assert (result.returncode, greeting) == (7, "hello")
    assert stats["pools"][0]["size_bytes"] == 64 * MIB and not stats["fabric"]
    assert not is_running(stats["broker"]["pid"]) and not leftovers(socket)

    assert run(*RUN, "--", "sh", "-c", "kill -KILL $$").returncode == 128 + signal.SIGKILL
    refused(run(*RUN, "--", "no-such-program"), "no-such-program", status=127)


def test_the_job_does_not_run_without_its_broker():
    refused(run(*RUN, "--set", "pool.host.sise=1G", "--", "touch", "ran"), "sise", "not run")
    refused(run(*RUN, "--key-file", "absent", "--", "touch", "ran"), "absent", "/dev/urandom")
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "USR1"])
def test_a_signal_reaches_the_job_while_its_broker_still_runs(spawn, name):
    process, _, socket, broker = start_job(spawn, f"trap 'ferry list && exit 42' {name}")
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert process.wait(60) == 42
    assert not is_running(broker) and not leftovers(socket)


def test_the_broker_outlives_a_schedulers_warning_to_the_whole_job():
    script = "kill -USR1 $(ferry stats --json | grep -m1 '\"pid\"' | tr -dc 0-9) && ferry list"
    assert "CHANNEL" in ok(run(*RUN, "sh", "-c", script))


def test_ctrl_c_while_the_broker_starts_keeps_the_job_from_running(spawn):
    os.mkfifo("slow.ini")
    keyboard, terminal = os.openpty()
    command = ["setsid", "--ctty", "--wait", *RUN, "--config", "slow.ini", "touch", "ran"]
    process = spawn(command, stdin=terminal)
    with open("slow.ini", "w"):
        os.write(keyboard, b"\x03")
        assert os.read(keyboard, 2) == b"^C"
    assert process.wait(60) == 128 + signal.SIGINT and not Path("ran").exists()
    os.close(keyboard)
    os.close(terminal)


def test_killing_ferry_run_leaves_nothing(spawn):
    process, job, socket, broker = start_job(spawn, ":")
    process.kill()
    wait_until(lambda: not is_running(job) and not is_running(broker), "both to end")
    assert not leftovers(socket)


def test_a_killed_broker_is_reported_and_cleaned_up(spawn, key):
    flags = ["--key-file", key, "--address", "127.0.0.1"]
    process, _, socket, broker = start_job(spawn, ":", *flags)
    os.kill(broker, signal.SIGKILL)
    assert any("broker has ended" in line for line in process.stderr)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert not leftovers(socket) and os.listdir(key.parent) == ["key"]


def test_nodes_take_free_names_and_never_share_one(spawn, key):
    flags = ["--key-file", key, "--address", "127.0.0.1"]
    first, *_ = start_job(spawn, ":", *flags)
    script = "echo $FERRY_BROKER; ferry ping node-0 -n 1 -i 0"
    assert ok(run(*RUN, *flags, "sh", "-c", script)).startswith("node-1\nnode-0 at 127.0.0.1:")
    refused(run(*RUN, *flags, "--name", "node-0", "true"), "node-0 is already running")
    first.terminate()
    first.wait(60)
    assert os.listdir(key.parent) == ["key"]


def test_with_slurms_variables_a_finished_sender_waits_for_its_message_to_be_taken(spawn, key):
    source = write(Path("in"), {"w": noise(MIB)})
    jobs = [
        "until [ -e sent ]; do sleep 0.02; done; sleep 0.2; ferry recv queue/q -o out -t 60",
        "ferry send queue/q@node-0 in -t 60 && touch sent",
    ]
    slurm = {**os.environ, "SLURM_JOB_ID": "81", "SLURM_STEP_ID": "0", "FERRY_KEY_FILE": str(key)}
    command = [*RUN, "--address", "127.0.0.1", "--drain-timeout", 60, "sh", "-c"]
    nodes = [spawn([*command, jobs[i]], env={**slurm, "SLURM_NODEID": str(i)}) for i in (1, 0)]
    assert [node.wait(120) for node in nodes] == [0, 0]
    assert contents(Path("out")) == contents(source)
    assert os.listdir(key.parent) == ["key"]


@pytest.fixture
def two_hosts():
    """Two network namespaces, 10.77.0.1 and 10.77.0.2, joined by a cable and to nothing else."""
    names = [f"ferry-run-{os.getpid()}-{i}" for i in range(2)]
    if not shutil.which("ip") or run("ip", "netns", "add", names[0]).returncode:
        pytest.skip("needs the right to make network namespaces")
    try:
        ok(run("ip", "netns", "add", names[1]))
        cable = ["eth0", "type", "veth", "peer", "name", "eth0", "netns", names[1]]
        ok(run("ip", "-n", names[0], "link", "add", *cable))
        for i, name in enumerate(names):
            script = f"addr add 10.77.0.{i + 1}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
            ok(run("ip", "-n", name, "-batch", "-", input=script))
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            run("ip", "netns", "delete", name)


WORKER = """
set -e
other=$((1 - GROUP_RANK))
test "$FERRY_BROKER" = node-$GROUP_RANK
ferry send queue/weights@node-$other in$GROUP_RANK --timeout 120 --readers 1 &
ferry recv queue/weights --output out$other --timeout 120
ferry stats --json > stats$GROUP_RANK
wait $!
"""


def test_real_torchrun_on_two_hosts_needs_no_configuration(two_hosts, spawn, key):
    nodes = []
    for rank, host in enumerate(two_hosts):
        write(Path(f"in{rank}"), {"w": noise(MIB, seed=rank)})
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--no-python"]
        torchrun += [f"--node_rank={rank}", "--master-addr", "10.77.0.1", "sh", "-c", WORKER]
        nodes.append(spawn([*host, *RUN, "--key-file", key, "--", *torchrun]))
    assert [node.wait(240) for node in nodes] == [0, 0]
    for rank in range(2):
        assert contents(Path(f"out{rank}")) == contents(Path(f"in{rank}"))
        (peer,) = json.loads(Path(f"stats{rank}").read_text())["peers"]
        assert peer["address"].startswith(f"10.77.0.{2 - rank}:") and peer["bytes_in"] >= 4 * MIB
    assert os.listdir(key.parent) == ["key"]


def test_the_demo_takes_every_path_that_this_machine_has(build, root, full):
    if not (build / "bin/ferry-demo").exists():
        pytest.skip("needs a build with -DFERRY_BENCHMARKS=ON")
    env = {**os.environ, "FERRY_OFFLINE": "1", "FERRY_BUILD": str(build)}
    layout = {"odd": ("U8", [3]), "w": ("BF16", [MIB]), "none": ("F32", [0]), "one": ("I64", [])}
    source = write_raw(Path("my model.safetensors"), layout)
    text = ok(run(root / "tools/demo", source, env=env))
    assert "4 tensors, 2.1 MB" in text and "checked every byte" in text
    assert text.count(" ms ") == 2 * (6 if has_gpu() else 3)

    source.write_bytes(source.read_bytes()[:-1])
    refused(run(root / "tools/demo", source, env=env), "truncated")
    if full:
        assert "161 tensors, 102.2 MB" in ok(run(root / "tools/demo", env=env))
