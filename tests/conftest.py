"""Fixtures for tests that drive real programs. Brokers come from tools/bench/brokers.py."""

import os
import signal
import subprocess

import pytest
from brokers import BUILD, ROOT, Brokers, has_gpu

FULL = os.environ.get("FERRY_FULL") == "1"


def pytest_configure():
    # Under nohup or `&` some signals are ignored, and the programs that tests send them to would
    # inherit that. A handler is not inherited.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    lacking = {}
    if not has_gpu():
        lacking["gpu"] = "needs a GPU"
    if not FULL:
        lacking["full"] = "runs with FERRY_FULL=1"
    for item in items:
        for marker, reason in lacking.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session")
def root():
    """The top of the source tree."""
    return ROOT


@pytest.fixture(scope="session")
def build():
    """The build folder, from FERRY_BUILD. Its programs are in bin/."""
    assert (BUILD / "bin/ferryd").exists(), f"build first, or set FERRY_BUILD: nothing in {BUILD}"
    return BUILD


@pytest.fixture(scope="session")
def full():
    """Whether a test with two forms should take its long one."""
    return FULL


@pytest.fixture
def brokers(build):
    """Starts brokers, by `.start(ini)` or `.cluster(count)`. One that crashes fails the test."""
    with Brokers() as group:
        yield group
        for broker in group.started:
            if broker.process.returncode is None:
                status = broker.stop()
                print(f"--- log of broker {broker.name}\n{broker.log}")
                assert status == 0, f"broker {broker.name} ended with status {status}"


@pytest.fixture
def broker(brokers, monkeypatch):
    """One broker with a small pool, which FERRY_SOCKET names."""
    started = brokers.start()
    monkeypatch.setenv("FERRY_SOCKET", started.socket)
    return started


@pytest.fixture
def spawn():
    """subprocess.Popen, for processes that must not outlive the test."""
    processes = []

    def start(command, **options):
        processes.append(subprocess.Popen([str(word) for word in command], **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
