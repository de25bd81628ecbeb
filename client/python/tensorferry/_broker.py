"""The programs that come with the package, and a private broker for one job."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from ._errors import Error

if TYPE_CHECKING:
    import subprocess

_STOP_SECONDS = 10
_SOCKET_PATH_MAX = 107


def _program(name: str) -> str:
    return os.path.join(os.path.dirname(__file__), "bin", name)


def _become(name: str) -> NoReturn:
    # Python ignores these two, and an ignored signal stays ignored across exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(_program(name), [_program(name), *sys.argv[1:]])


def ferryd() -> NoReturn:
    _become("ferryd")


def ferry() -> NoReturn:
    _become("ferry")


class LocalBroker(NamedTuple):
    """A running private broker. `fabric` and `metrics` are its addresses, if it listens."""

    socket: str
    pid: int
    name: str
    fabric: str | None
    metrics: str | None


@contextlib.contextmanager
def local_broker(
    host_pool: int | str | None = None,
    gpu_pool: int | str | Mapping[int, int | str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    settings: Mapping[str, object] | None = None,
) -> Iterator[LocalBroker]:
    """Run a private broker for the length of a `with` block, and name it in $FERRY_SOCKET.

    Sizes are bytes or text such as "8GiB". `gpu_pool` is a size for cuda:0, or {ordinal: size}.
    `settings` are keys of the configuration, such as {"broker.name": "trainer"}, and take
    precedence over the file `config`. The broker also ends if this process is killed.
    """
    import shutil
    import tempfile

    folder = tempfile.mkdtemp(prefix="ferry-")
    if len(os.fsencode(folder)) + len("/ferryd.sock") > _SOCKET_PATH_MAX:
        os.rmdir(folder)
        folder = tempfile.mkdtemp(prefix="ferry-", dir="/tmp")
    keys: dict[str, object] = {"broker.log_level": "warning"} if config is None else {}
    keys["broker.socket"] = os.path.join(folder, "ferryd.sock")
    if host_pool is not None:
        keys["pool.host.size"] = host_pool
    if gpu_pool is not None:
        for gpu, size in (gpu_pool if isinstance(gpu_pool, Mapping) else {0: gpu_pool}).items():
            keys |= {f"pool.gpu{gpu}.device": f"cuda:{gpu}", f"pool.gpu{gpu}.size": size}
    command = [_program("ferryd"), "--ready-fd", "1", "--exit-with", str(os.getpid())]
    command += [] if config is None else ["--config", os.fspath(config)]
    for key, value in {**keys, **(settings or {})}.items():
        command += ["--set", f"{key}={value}"]

    owner, former, process = os.getpid(), os.environ.get("FERRY_SOCKET"), None
    log = os.path.join(folder, "ferryd.log")
    try:
        process = _start(command, log)
        broker = _await_ready(process, log)
        os.environ["FERRY_SOCKET"] = broker.socket
        yield broker
    finally:
        if os.getpid() == owner:  # A forked child may leave the block too.
            os.environ.pop("FERRY_SOCKET", None)
            if former is not None:
                os.environ["FERRY_SOCKET"] = former
            if process:
                _stop(process)
            shutil.rmtree(folder, ignore_errors=True)


def _start(command: list[str], log: str) -> subprocess.Popen[bytes]:
    import subprocess

    # In a session of its own, Ctrl-C reaches only the job, which then stops it in good order.
    with open(log, "wb") as errors:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )


def _await_ready(process: subprocess.Popen[bytes], log: str) -> LocalBroker:
    import json

    assert process.stdout
    with process.stdout:
        line = process.stdout.readline()
    if not line:
        process.wait()
    with open(log, errors="replace") as errors:
        said = errors.read().strip()
    if not line:
        raise Error(f"ferryd did not start: {said or process.returncode}", errno.ECONNREFUSED)
    if said:
        print(said, file=sys.stderr)
    ready = json.loads(line)
    return LocalBroker(*(ready[field] for field in LocalBroker._fields))


def _stop(process: subprocess.Popen[bytes]) -> None:
    import subprocess

    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
