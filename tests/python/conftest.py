"""A connected client, and children that are forked, since importing torch takes seconds."""

import gc
import multiprocessing
import subprocess
import sys
import textwrap

import pytest
from brokers import wait_until

import tensorferry


@pytest.fixture
def client(broker):
    with tensorferry.connect() as connected:
        yield connected


@pytest.fixture
def ends(client):
    """Opens a channel's receiver, then its sender, and returns (sender, receiver)."""

    def open_both(channel="queue/test", **options):
        receiver = client.receiver(channel, **options)
        return client.sender(channel), receiver

    return open_both


@pytest.fixture
def fork():
    """Runs a function in a forked child. `.join()` it through `finish`, which checks its status."""
    children = []

    def start(function, *arguments):
        child = multiprocessing.get_context("fork").Process(target=function, args=arguments)

        def finish(status=0):
            child.join(120)
            assert child.exitcode == status

        child.start()
        child.finish = finish
        children.append(child)
        return child

    yield start
    for child in children:
        child.kill()
        child.join()


@pytest.fixture
def script():
    """Runs source text in a new interpreter that has imported tensorferry."""

    def run(source, status=0, **options):
        command = [sys.executable, "-c", "import tensorferry\n" + textwrap.dedent(source)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def assert_memory_returns(broker):
    """Without the collector, so that a cycle which keeps pool memory shows."""
    gc.collect()
    gc.disable()

    def is_empty():
        return not any(pool["used_bytes"] for pool in broker.stats()["pools"])

    yield lambda: wait_until(is_empty, "the pools to empty", 20)
    gc.enable()
