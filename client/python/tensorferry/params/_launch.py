"""Joining a job from torchrun's environment, with its own servers and broker if it has none."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import os
import time
from collections.abc import Sequence
from typing import Any

import torch

from .._broker import local_broker
from .._client import Client, connect
from .._errors import Error, InvalidArgument
from .._tensors import DEVICES, HOST
from ._server import Server
from ._trainer import Trainer

_LAUNCH_VARIABLES = "MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT"
_THREADS_MAX = 8
_joins = itertools.count()


def _number(variable: str, otherwise: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise InvalidArgument(f"${variable} is {text!r}: it must be a whole number")
    return int(text) if text else otherwise


def _place() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return _number("RANK", 0), _number("WORLD_SIZE", 1)


def _job_name(world_size: int) -> str:
    """A name on which the ranks of one launch agree, and which no other job on the host has."""
    marks: list[object] = [os.environ.get(variable) for variable in _LAUNCH_VARIABLES.split()]
    if world_size == 1 or "MASTER_PORT" not in os.environ:
        marks.append(os.getpid() if world_size == 1 else os.getppid())
    return hashlib.sha256(repr([*marks, next(_joins)]).encode()).hexdigest()[:12]


def _is_absent(error: Error) -> bool:
    return error.errno in (errno.ENOENT, errno.ECONNREFUSED)


def _private_socket(job: str) -> str:
    folder = f"/tmp/tensorferry-{os.getuid()}"
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.lstat(folder)
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise Error(
            f"{folder} is not this user's alone: remove it, or set FERRY_SOCKET", errno.EPERM
        )
    return f"{folder}/params-{job}.sock"


def _default_pool() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in "memory.max", "memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError), open(f"/sys/fs/cgroup/{name}") as limit:
            memory = min(memory, int(limit.read()))
    return memory // 4 >> 26 << 26


def _start_broker(held: contextlib.ExitStack, socket: str, pool: int | str, gpus: range) -> None:
    sizes = {
        gpu: torch.cuda.get_device_properties(gpu).total_memory // 4 >> 30 << 30 for gpu in gpus
    }
    held.enter_context(local_broker(pool, sizes or None, settings={"broker.socket": socket}))
    del os.environ["FERRY_SOCKET"]  # The other ranks lack it, and all must decide alike next time.


def _await_broker(socket: str, timeout: float | None) -> Client:
    began = time.monotonic()
    while True:
        try:
            return connect(socket)
        except Error as error:
            if not _is_absent(error):
                raise
        if timeout is not None and time.monotonic() - began > timeout:
            raise TimeoutError("trainer 0 has not started the job's broker: does it call join()?")
        time.sleep(0.02)


def _host_broker() -> Client | None:
    try:
        return connect()
    except Error as error:
        if not _is_absent(error) or "FERRY_SOCKET" in os.environ:
            raise
        return None


def join(
    servers: str | Sequence[str] | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    client: Client | None = None,
    timeout: float | None = 1800,
    device: Any = "cpu",
    checkpoints: str | os.PathLike[str] = ".",
    host_pool: int | str | None = None,
) -> Trainer:
    """Join a job with all its other trainers. Rank and world size default to torchrun's.

    `servers` are NAME or NAME@BROKER, and default to $FERRY_PARAMS_SERVERS. With neither, each rank
    runs one server, which sums on `device` and keeps its checkpoints in the folder `checkpoints`;
    and if the host has no broker, rank 0 runs one whose host pool may grow to `host_pool`, by
    default a quarter of the memory.
    """
    found_rank, found_size = _place()
    rank = found_rank if rank is None else rank
    world_size = found_size if world_size is None else world_size
    if servers is None:
        servers = os.environ.get("FERRY_PARAMS_SERVERS", "").strip() or None
    server, is_private = None, False

    with contextlib.ExitStack() as held:
        if servers is None:
            if _number("LOCAL_WORLD_SIZE", world_size) < world_size:
                raise InvalidArgument(
                    "a job on several hosts needs servers: run `ferry params serve NAME` on some, "
                    "and set FERRY_PARAMS_SERVERS to NAME@BROKER,NAME@BROKER"
                )
            job = _job_name(world_size)
            if client is None:
                client = _host_broker()
                if is_private := client is None:
                    socket = _private_socket(job)
                    if rank == 0:
                        gpus = 0 if DEVICES[device] == HOST else torch.cuda.device_count()
                        _start_broker(held, socket, host_pool or _default_pool(), range(gpus))
                    client = _await_broker(socket, timeout)
                assert client
                held.enter_context(client)
            servers = [f"in-trainer-{host}.{job}" for host in range(world_size)]
            if 0 <= rank < world_size:  # Otherwise the Trainer says what is wrong.
                threads = min(max(len(os.sched_getaffinity(0)) // world_size, 1), _THREADS_MAX)
                server = Server(
                    client, servers[rank], device=device, threads=threads, checkpoints=checkpoints
                )
                held.enter_context(server)
        elif client is None:
            client = held.enter_context(connect())
        listed = servers if isinstance(servers, str) else ",".join(servers)
        trainer = Trainer(client, listed, rank, world_size, timeout)
        trainer._server, trainer._has_private_broker = server, is_private
        trainer._held.push(held.pop_all())
    return trainer
