"""For torch: a dataset that a channel feeds, sharded weights, and CUDA tensors in the pool."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from . import _native
from ._channels import Sender, Ticket
from ._client import Client, connect
from ._errors import EndOfQueue, Error
from ._messages import PinningDraft
from ._structure import Flattener, Metadata
from ._tensors import DEVICES, HOST, device_name

__all__ = ["ChannelDataset", "pool_allocator", "publish"]

_WORKERS_MAX = 1024


class _Epochs:
    """A queue vanishes once its end has been seen and everyone has left, so a loader's worker that
    opens it later would wait for ever. The workers therefore share which epoch has ended."""

    def __init__(self) -> None:
        self._counts = torch.zeros(
            _WORKERS_MAX + 1, dtype=torch.int64, device="cpu"
        ).share_memory_()

    def begin(self, worker: int) -> bool:
        """Whether this worker's next epoch is still going on."""
        epoch, ended = int(self._counts[worker]) + 1, int(self._counts[_WORKERS_MAX])
        self._counts[worker] = max(epoch, ended)
        return epoch > ended

    def end(self, worker: int) -> None:
        self._counts[_WORKERS_MAX] = self._counts[worker]


class ChannelDataset(IterableDataset[Any]):
    """Yields what is sent to `channel`, as torch tensors, until the queue ends.

    Each worker of a DataLoader connects by itself, so the workers share a queue's messages. A
    message is acknowledged once `transform` has returned, and requeued if it raises. `timeout`
    bounds the wait for each message, and `options` are those of `Client.receiver`.
    """

    def __init__(
        self,
        channel: str,
        transform: Callable[[Any], Any] | None = None,
        *,
        socket: str | os.PathLike[str] | None = None,
        namespace: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        self.channel = channel
        self._transform = transform
        self._connect = functools.partial(connect, socket, namespace=namespace)
        self._timeout = timeout
        self._options = options
        self._epochs = _Epochs()

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        with self._connect() as client:
            receiver = client.receiver(self.channel, timeout=self._timeout, **self._options)
            if worker and not self._epochs.begin(worker.id):
                return
            while True:
                try:
                    message = receiver.recv(self._timeout)
                except EndOfQueue:
                    if worker:
                        self._epochs.end(worker.id)
                    return
                # Settled before it is yielded: the loader resumes a worker only in its turn, which
                # would never come while another waits for the queue's end.
                with message:
                    item = message.torch()
                    ready = [self._transform(item) if self._transform else item]
                del item
                yield ready.pop()

    def __repr__(self) -> str:
        return f"ChannelDataset({self.channel!r})"


def publish(
    sender: Sender,
    state_dict: Any,
    version: int,
    timeout: float | None = None,
    *,
    group: torch.distributed.ProcessGroup | None = None,
    device: Any = None,
    dtype: Any = None,
    metadata: Metadata = None,
) -> Ticket:
    """Send this rank's part of a version. Every rank of `group` calls it; none waits for another.

    Of DTensors and FSDP's sharded tensors each rank sends its own shards, and replicas of them go
    once. Plain tensors go from every rank that has them. All are copied, so training may go on.
    Subscribers load the version with `message.read_into(state_dict)`, sharded in any way or not at
    all. `device` and `dtype` are those of `Client.pack`.
    """
    part, parts, is_everyone = 0, 1, False
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        part, parts = torch.distributed.get_rank(group), torch.distributed.get_world_size(group)
        # A smaller group may not include the rank that holds the first replica.
        is_everyone = parts == torch.distributed.get_world_size()
    deadline = _native.deadline(timeout)
    with torch.no_grad():
        flat = Flattener(skip_replicas=is_everyone).run(state_dict, metadata)
    with sender.client._pack_flat(flat, device, dtype, True, deadline) as draft:
        left = None if timeout is None else (deadline - time.monotonic_ns()) / 1e9
        return sender.post(draft, left, version=version, part=part, parts=parts)


@functools.cache
def _allocator() -> Any:
    """One for the life of the process, since torch keeps only a bare pointer to it."""
    functions = "tensorferry_torch_alloc", "tensorferry_torch_free"
    return torch.cuda.memory.CUDAPluggableAllocator(_native.__file__, *functions)


@contextlib.contextmanager
def pool_allocator(client: Client, device: Any = "cuda") -> Iterator[None]:
    """Put the CUDA tensors that this thread allocates inside the block into the broker's GPU pool.

    They are ordinary tensors otherwise, and sending them through `client` lends them with no copy.
    torch caches their memory until `client` is closed.
    """
    gpu = DEVICES[device]
    if gpu == HOST or not client.pool_size(device):
        raise Error(
            f"the broker has no GPU pool on {device_name(gpu)}; configure one, or start "
            "tensorferry.local_broker(gpu_pool=SIZE)",
            errno.ENODEV,
        )
    PinningDraft.collect()
    if gpu not in client._torch_pools:
        with torch.cuda.device(gpu - 1):
            client._torch_pools[gpu] = torch.cuda.MemPool(_allocator().allocator())
    client._native.serve_torch(True)
    try:
        with torch.cuda.use_mem_pool(client._torch_pools[gpu], gpu - 1):
            yield
    finally:
        client._native.serve_torch(False)
