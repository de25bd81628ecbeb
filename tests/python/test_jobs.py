"""Whole programs: the private broker, sharded ranks and the examples."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from brokers import wait_until

import tensorferry


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | environment
    result = subprocess.run(command, capture_output=True, text=True, timeout=280, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_connecting_to_nothing_says_how_to_start_a_broker(tmp_path):
    with pytest.raises(tensorferry.Error, match=r"ferryd.*local_broker\(\)"):
        tensorferry.connect(Path("/tmp") / f"{tmp_path.name}-absent.sock")


def test_a_wrong_namespace_is_not_taken_for_a_missing_broker(broker):
    with pytest.raises(tensorferry.Error, match="absent") as caught:
        tensorferry.connect(namespace="absent")
    assert "local_broker" not in str(caught.value)


def test_a_local_broker_comes_and_goes(monkeypatch):
    monkeypatch.setenv("FERRY_SOCKET", "earlier")
    with tensorferry.local_broker(16 << 20, settings={"broker.name": "mine"}) as broker:
        with tensorferry.connect() as client:
            assert (client.pool_size(), client.pool_size("cuda:0")) == (16 << 20, 0)
        assert (broker.name, broker.fabric) == ("mine", None)
    assert os.environ["FERRY_SOCKET"] == "earlier"
    assert not Path(broker.socket).parent.exists() and not Path(f"/proc/{broker.pid}").exists()


def test_a_local_broker_that_cannot_start_says_why():
    with pytest.raises(tensorferry.Error, match="plenty"), tensorferry.local_broker("plenty"):
        pass


def test_a_local_broker_ends_with_a_killed_owner(script):
    socket = script(
        """
        import os
        with tensorferry.local_broker("16MiB") as broker:
            print(broker.socket, end="", flush=True)
            os.kill(os.getpid(), 9)
        """,
        status=-9,
    ).stdout
    wait_until(lambda: not Path(socket).exists(), "the broker to remove its socket")


def test_it_works_without_numpy_and_torch(script):
    script("""
        import array, sys
        assert not {"numpy", "torch", "asyncio"} & set(sys.modules)
        sys.modules["numpy"] = sys.modules["torch"] = None
        with tensorferry.local_broker(), tensorferry.connect() as client:
            client.sender("queue/q").send({"x": array.array("f", [1, 2]), "note": b"hi"})
            message = client.receiver("queue/q").recv(10)
            target = array.array("f", [0, 0])
            message.read_into({"x": target})
            assert list(target) == [1, 2] and message.dlpack()["note"] == b"hi"
    """)


def test_sharded_ranks_feed_ranks_that_are_sharded_otherwise(brokers, tmp_path):
    near, far = brokers.cluster(2)
    ranks = Path(__file__).with_name("ranks.py")
    python(ranks, near.socket, far.socket, tmp_path, GLOO_SOCKET_IFNAME="lo")


def test_the_pipeline_example_learns(root):
    output = python(root / "client/python/examples/pipeline.py")
    assert float(re.fullmatch(r"trained on 80 batches, to an accuracy of (.*)\n", output)[1]) > 0.9


def test_the_asyncio_example_answers(root):
    assert "100 requests" in python(root / "client/python/examples/async_server.py")


def test_the_server_example_gets_the_trainers_logits(root):
    output = python(root / "client/python/examples/weight_update.py")
    assert "version 2: logits differ by 0\n" in output
