"""The CLI on mailboxes, queues and topics, on one broker and across two."""

import json
import subprocess

import numpy as np
import pytest
from brokers import wait_until
from models import MIB, channel, contents, noise, numbered, ok, refused, write
from safetensors.numpy import load_file

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def number_in(path):
    return load_file(path)["number"][0]


def test_a_mailbox_sender_waits_for_the_owner(broker, spawn, tmp_path):
    source = numbered(tmp_path / "in", 1)
    ok(broker.ferry("send", "queue/warms-the-pool", source))
    refused(broker.ferry("send", "mailbox/m", source, "--timeout", 0.05), "mailbox/m")
    sender = spawn(["ferry", "send", "mailbox/m", source, "--readers", 1], env=broker.env)
    ok(broker.ferry("recv", "mailbox/m", "-o", tmp_path / "out", "--timeout", 60))
    assert sender.wait(60) == 0
    assert contents(tmp_path / "out") == contents(source)


def test_recv_gives_up_at_its_timeout_and_writes_nothing(broker, tmp_path):
    refused(broker.ferry("recv", "queue/q", "-o", tmp_path / "out", "--timeout", 0.05), "queue/q")
    assert list(tmp_path.iterdir()) == []


def test_a_follower_drains_a_queue_to_its_end(broker, tmp_path):
    files = [numbered(tmp_path / f"in{i}", i) for i in range(3)]
    ok(broker.ferry("send", "queue/q", *files[:2], "--senders", 2, "--finish"))
    ok(broker.ferry("send", "queue/q", files[2]))
    ok(broker.ferry("send", "queue/q", "--finish"))

    output = tmp_path / "out{n}"
    written = ok(broker.ferry("recv", "queue/q", "-o", output)).split()
    written += ok(broker.ferry("recv", "queue/q", "-o", output, "--follow", "-t", 60)).split()
    assert written == [str(tmp_path / f"out00000{i}") for i in range(3)]
    assert [number_in(path) for path in written] == [0, 1, 2]


@pytest.mark.parametrize("home", ["", "@b1"])
def test_a_full_queue_refuses_and_the_refused_message_never_arrives(brokers, tmp_path, home):
    near, _ = brokers.cluster(2)
    name = f"queue/q{home}"
    ok(near.ferry("send", name, numbered(tmp_path / "in", 1), "--max-messages", 1))
    refused(near.ferry("send", name, numbered(tmp_path / "in", 2), "-t", 0.3), "max_messages")
    ok(near.ferry("recv", name, "-o", tmp_path / "out", "-t", 60))
    assert number_in(tmp_path / "out") == 1
    refused(near.ferry("recv", name, "-o", tmp_path / "out", "-t", 0.1))


@pytest.mark.parametrize("home", ["", "@b1"])
def test_list_inspect_purge_and_delete(brokers, spawn, tmp_path, home):
    near, far = brokers.cluster(2)
    name, where = f"queue/q{home}", [home[1:]] if home else []
    source = write(tmp_path / "in", {"w": noise(256, 1024), "b": noise(3)}, {"step": "7"})
    ok(near.ferry("send", name, source, source))

    assert ok(near.ferry("list", *where)).splitlines()[1].split()[:2] == ["queue/q", "2"]
    text = ok(near.ferry("inspect", name))
    assert "message 2: 2 tensors" in text and "[256,1024]" in text and '"step": "7"' in text
    (message,) = ok(near.ferry("inspect", name, "--json", "-n", 1, "-s", "b")).splitlines()
    assert json.loads(message)["tensors"] == [
        {"name": "b", "dtype": "float32", "shape": [3], "bytes": 12, "device": "host"}
    ]
    assert json.loads(ok(near.ferry("list", *where, "--json")))[0]["depth"] == 2
    assert ok(near.ferry("purge", name)) == "dropped 2 messages\n"
    assert ok(near.ferry("inspect", name)) == "no messages\n"

    receiver = spawn(["ferry", "recv", name, "-o", tmp_path / "out"], env=near.env, **PIPES)
    wait_until(lambda: channel(far if home else near, "queue/q").get("receivers"), "the receiver")
    ok(near.ferry("delete", name))
    assert "deleted" in receiver.communicate(timeout=60)[1] and receiver.returncode == 1
    refused(near.ferry("purge", f"queue/absent{home}"), "queue/absent")
    wait_until(lambda: near.stats()["pools"][0]["used_bytes"] == 0, "the memory to come back")


def test_a_message_that_keeps_failing_can_be_inspected_and_recovered(broker, tmp_path):
    source = numbered(tmp_path / "in", 1)
    ok(broker.ferry("send", "queue/q", source, "--max-deliveries", 2))
    for _ in range(2):
        result = broker.ferry("recv", "queue/q", "-o", tmp_path / "out", "--select", "numbre")
        refused(result, "no tensor matches 'numbre'", "'number'")
    wait_until(lambda: "number" in ok(broker.ferry("inspect", "queue/q.dead")), "the dead queue")
    ok(broker.ferry("recv", "queue/q.dead", "-o", tmp_path / "out"))
    assert contents(tmp_path / "out") == contents(source)


def test_a_follower_of_all_versions_misses_none(brokers, spawn, tmp_path):
    near, far = brokers.cluster(2)
    output = tmp_path / "v{version}"
    command = ["ferry", "recv", "topic/t@b0", "--all-versions", "--count", 3, "-o", output]
    follower = spawn(command, env=far.env, **PIPES)
    wait_until(lambda: channel(near, "topic/t").get("receivers"), "the follower")
    for step in (10, 20, 30):
        ok(near.ferry("send", "topic/t", numbered(tmp_path / "in", step), "--version", step))
    written = follower.communicate(timeout=60)[0].split()
    assert follower.returncode == 0
    assert written == [str(tmp_path / f"v{step}") for step in (10, 20, 30)]
    assert [number_in(path) for path in written] == [10, 20, 30]

    refused(near.ferry("send", "topic/t", tmp_path / "in", "--version", 5), "30")
    ok(near.ferry("recv", "topic/t", "-o", tmp_path / "late"))
    assert number_in(tmp_path / "late") == 30


def test_a_follower_outlives_the_publishers_broker(brokers, spawn, tmp_path):
    near, far = brokers.cluster(2)
    command = ["ferry", "recv", "topic/t@b0", "--follow", "-o", tmp_path / "out"]
    follower = spawn(command, env=far.env, **PIPES)
    for step in (1, 2):
        ok(near.ferry("send", "topic/t", numbered(tmp_path / "in", step), "--version", step))
        assert number_in(follower.stdout.readline().strip()) == step
        near.kill()
        assert "b0" in follower.stderr.readline()
        near.start()


def test_a_topic_that_retains_nothing_has_nothing_for_a_late_joiner(broker, tmp_path):
    ok(broker.ferry("send", "topic/t", numbered(tmp_path / "in", 1), "--retain", 0))
    refused(broker.ferry("recv", "topic/t", "-o", tmp_path / "out", "-t", 0.05))


def bytes_in(broker):
    return sum(peer["bytes_in"] for peer in broker.stats()["peers"])


def test_only_the_selected_tensors_cross_the_network(brokers, tmp_path):
    near, far = brokers.cluster(2)
    arrays = {f"h.{i}.weight": noise(MIB // 4, seed=i) for i in range(12)} | {"a[0]": noise(2)}
    ok(near.ferry("send", "topic/t", write(tmp_path / "in", arrays, {"format": "pt"})))
    ok(far.ferry("recv", "topic/t@b0", "-o", tmp_path / "out", "-s", "h.1?.*", "-s", "a[0]"))

    wanted = {name: arrays[name] for name in ["h.10.weight", "h.11.weight", "a[0]"]}
    assert contents(tmp_path / "out") == contents(write(tmp_path / "in", wanted, {"format": "pt"}))
    assert 2 * MIB <= bytes_in(far) < 2.1 * MIB


def test_four_row_sharded_publishers_feed_two_column_sharded_subscribers(brokers, spawn, tmp_path):
    near, far = brokers.cluster(2)
    whole = {"w": noise(1024, 1023), "bias": noise(8), "step": np.array(7)}
    publishers = []
    for rank in range(4):
        shard = {name: np.split(a, 4)[rank] if a.ndim else a for name, a in whole.items()}
        file = write(tmp_path / f"rank{rank}", shard)
        command = ["ferry", "send", "topic/t", file, "--version=7", f"--part={rank}/4", "--dim=0"]
        publishers.append(spawn(command, env=near.env))
    assert [publisher.wait(60) for publisher in publishers] == [0] * 4
    assert "[256,1023] at [768,0] of [1024,1023]" in ok(near.ferry("inspect", "topic/t"))

    output = tmp_path / "out"
    for rank, columns in enumerate([slice(0, 512), slice(512, None)]):
        ok(far.ferry("recv", "topic/t@b0", "-o", output, f"--part={rank}/2", "--dim=1"))
        expected = {**whole, "w": whole["w"][:, columns]}
        assert contents(output) == contents(write(tmp_path / "expected", expected))
    assert bytes_in(far) < 1.05 * whole["w"].nbytes
    for broker, name in [(near, "topic/t"), (far, "topic/t@b0")]:
        ok(broker.ferry("recv", name, "-o", output))
        assert contents(output) == contents(write(tmp_path / "expected", whole))


@pytest.mark.parametrize("name", ["queue/model", "topic/model"])
def test_a_model_passes_through_a_smaller_pool(brokers, tmp_path, name):
    near, far = brokers.cluster(2, ["[pool.host]\nsize = 128MiB", "[pool.host]\nsize = 16MiB"])
    # Even one row of the first tensor is larger than the window of ferry recv.
    arrays = {"wide": noise(2, 3, 3 * MIB)} | {f"b{i}": noise(5, seed=i) for i in range(1500)}
    source = write(tmp_path / "in", arrays)
    ok(near.ferry("send", name, source))
    ok(far.ferry("recv", f"{name}@b0", "-o", tmp_path / "out", "-t", 60))
    assert contents(tmp_path / "out") == contents(source)
