"""Joining a job from torchrun's environment, with its own servers and broker if it has none."""

from __future__ import annotations

import collections
import contextlib
import errno
import hashlib
import os
import re
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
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
_SILENCE_SECONDS = 30
_HOW_RANKS_MEET = (
    "with no servers, all ranks must call join() on one host, and either call init_process_group() "
    "first, or share a $MASTER_PORT or a parent process; or else set FERRY_PARAMS_SERVERS"
)
_NEEDS_SERVERS = (
    "a job on several hosts needs servers: run `ferry params serve NAME` on some, and set "
    "FERRY_PARAMS_SERVERS to NAME@BROKER,NAME@BROKER"
)
_joins: collections.Counter[tuple[int, int]] = collections.Counter()  # By rank and world size.

_GpuPool = int | str | Mapping[int, int | str] | None


def _number(variable: str, otherwise: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise InvalidArgument(f"${variable} is {text!r}: it must be a whole number")
    return int(text) if text else otherwise


def _place_in_torch() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _adopt_name(name: str, serial: int, rank: int, world_size: int, timeout: float | None) -> str:
    """Rank 0's `name`, through torch.distributed's store: a collective might need a GPU."""
    store = torch.distributed.distributed_c10d._get_default_store()
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    keys = [f"tensorferry/{restarts}/{serial}/{each}" for each in range(world_size)]
    store.set(keys[rank], f"{name} {os.uname().nodename}")
    began = time.monotonic()
    for late, key in enumerate(keys):
        while not store.check([key]):
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"trainer {late} has not come: does it call join()?")
            time.sleep(0.02)
    names, hosts = zip(*(store.get(key).decode().split(" ", 1) for key in keys), strict=True)
    if other := next((host for host in hosts if host != hosts[0]), None):
        raise InvalidArgument(f"the ranks are on {hosts[0]} and {other}, and {_NEEDS_SERVERS}")
    return str(names[0])


def _job_name(rank: int, world_size: int, timeout: float | None) -> str:
    """A name on which the ranks of one launch agree, and which no other job on the host has."""
    if _number("LOCAL_WORLD_SIZE", world_size) < world_size:
        raise InvalidArgument(_NEEDS_SERVERS)
    _joins[rank, world_size] += 1
    serial = _joins[rank, world_size]
    is_in_torch = _place_in_torch() == (rank, world_size)
    marks: list[object] = [os.environ.get(variable) for variable in _LAUNCH_VARIABLES.split()]
    if world_size == 1 or "MASTER_PORT" not in os.environ:
        marks.append(os.getpid() if world_size == 1 or is_in_torch else os.getppid())
    name = hashlib.sha256(repr([*marks, world_size, serial]).encode()).hexdigest()[:12]
    return _adopt_name(name, serial, rank, world_size, timeout) if is_in_torch else name


@contextlib.contextmanager
def _meeting() -> Iterator[None]:
    """Ranks that cannot find each other look just like late ones, so say how they do."""
    notice = f"join() is still waiting for the other ranks: {_HOW_RANKS_MEET}"
    timer = threading.Timer(_SILENCE_SECONDS, warnings.warn, [notice])
    timer.start()
    try:
        yield
    except TimeoutError as error:
        if late := re.search(
            r"trainer[ -](\d+)(?:\.\w+' did not take| has not started)", str(error)
        ):
            raise TimeoutError(f"trainer {late[1]} was not found: {_HOW_RANKS_MEET}") from None
        raise
    finally:
        timer.cancel()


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


def _default_gpu_pools(device: Any) -> dict[int, int | str] | None:
    gpus = 0 if DEVICES[device] == HOST else torch.cuda.device_count()
    memories = (torch.cuda.get_device_properties(gpu).total_memory for gpu in range(gpus))
    return {gpu: memory // 4 >> 30 << 30 for gpu, memory in enumerate(memories)} or None


def _start_broker(
    held: contextlib.ExitStack, socket: str, host_pool: int | str, gpu_pool: _GpuPool
) -> None:
    held.enter_context(local_broker(host_pool, gpu_pool, settings={"broker.socket": socket}))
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
    gpu_pool: _GpuPool = None,
) -> Trainer:
    """Join a job with all its other trainers. Rank and world size default to torchrun's.

    `servers` are NAME or NAME@BROKER, and default to $FERRY_PARAMS_SERVERS. With neither, each rank
    runs one server, which sums on `device` and keeps its checkpoints in the folder `checkpoints`;
    and if the host has no broker, rank 0 runs one with `host_pool` and `gpu_pool` as for
    `local_broker`. By default it has a quarter of the memory, and of each GPU's if `device` is one.
    """
    found_rank, found_size = _place_in_torch() or (_number("RANK", 0), _number("WORLD_SIZE", 1))
    rank = found_rank if rank is None else rank
    world_size = found_size if world_size is None else world_size
    if servers is None:
        servers = os.environ.get("FERRY_PARAMS_SERVERS", "").strip() or None
    server, is_private = None, False

    with contextlib.ExitStack() as held, contextlib.ExitStack() as joining:
        if servers is None:
            job = _job_name(rank, world_size, timeout)
            joining.enter_context(_meeting())
            if client is None:
                client = _host_broker()
                if is_private := client is None:
                    socket = _private_socket(job)
                    if rank == 0:
                        gpu_pool = gpu_pool or _default_gpu_pools(device)
                        _start_broker(held, socket, host_pool or _default_pool(), gpu_pool)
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
