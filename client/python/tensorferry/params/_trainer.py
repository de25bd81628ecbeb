"""One trainer of a job: declare, push, pull and wait, on torch tensors.

The library works on a tensor's memory until its key is waited for, so it is held here as long.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Mapping
from ctypes import POINTER, byref, c_int64, c_size_t, c_void_p, pointer
from types import EllipsisType
from typing import Any, Literal, NamedTuple

import torch

from .. import _native
from .._client import Client
from .._errors import Error, InvalidArgument, checked
from .._tensors import DEVICES, DTYPES, HOST, torch_stream
from . import _library
from ._server import Server

_LINGER_SECONDS = 10


class SGD(NamedTuple):
    """The arguments of torch.optim.SGD that servers support."""

    lr: float
    momentum: float = 0
    weight_decay: float = 0
    nesterov: bool = False


class AdamW(NamedTuple):
    """The arguments of torch.optim.AdamW that servers support."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2


def _tuning(rule: SGD | AdamW) -> _library.Tuning:
    tuning = _library.Tuning(learning_rate=float(rule.lr), weight_decay=rule.weight_decay)
    if isinstance(rule, SGD):
        tuning.momentum, tuning.flags = rule.momentum, _library.NESTEROV * bool(rule.nesterov)
    else:
        tuning.beta1, tuning.beta2 = map(float, rule.betas)
        tuning.epsilon = rule.eps
    return tuning


def _dense(key: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise InvalidArgument(f"key {key!r} needs a dense torch tensor, not {tensor!r:.80}")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_neg():
        raise InvalidArgument(f"key {key!r} has no plain memory: make it an ordinary tensor")
    return tensor


def _source(key: str, tensor: object) -> torch.Tensor:
    return _dense(key, tensor).detach().contiguous()


def _describe(tensors: Mapping[str, torch.Tensor | None]) -> Any:
    """An array of ferry_tensor. None stands for a result that is not copied."""
    array = (_library.Tensor * len(tensors))()
    for entry, (key, tensor) in zip(array, tensors.items(), strict=True):
        entry.name = _library.encode(key)
        if tensor is not None:
            entry.data, entry.ndim = tensor.data_ptr(), tensor.ndim
            entry.shape = (c_int64 * tensor.ndim)(*tensor.shape)
            entry.dtype, entry.device = DTYPES[tensor.dtype], DEVICES[tensor.device]
    return array


def _cause_of(error: BaseException | None) -> str | None:
    """Why a trainer that ends with `error` has failed, or None if it has not."""
    if error is None or isinstance(error, GeneratorExit):
        return None
    if isinstance(error, SystemExit) and not error.code:
        return None
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class _Hold:
    """Keeps a view's memory mapped for as long as its tensors live."""

    def __init__(self, client: Client, stream: int) -> None:
        self.handle = c_void_p()
        held = contextlib.ExitStack()
        held.enter_context(client.borrow())
        held.callback(_library.release, self.handle, stream)
        weakref.finalize(self, held.close).atexit = False


class Group:
    """Keys that were declared together."""

    def __init__(self, trainer: Trainer, handle: c_void_p, rule: str | SGD | AdamW) -> None:
        self._trainer, self._handle, self._rule = trainer, handle, rule

    def _live_handle(self) -> c_void_p:
        if not self._handle:
            raise InvalidArgument("this group has been forgotten: declare its keys again")
        return self._handle

    def tune(self, rule: SGD | AdamW) -> None:
        """Change the optimizer's settings between rounds, as a learning-rate schedule does."""
        if isinstance(self._rule, str) or type(rule) is not type(self._rule):
            raise InvalidArgument(f"a group declared with {self._rule!r} cannot change to {rule!r}")
        self._trainer._call(_library.tune, self._live_handle(), byref(_tuning(rule)))

    def forget(self) -> None:
        """Free the keys, here and on the servers. All trainers call this together."""
        self._trainer._call(_library.forget, self._live_handle(), self._trainer._deadline())
        self._handle = c_void_p()


class Trainer:
    """A member of a job. `join` makes one from torchrun's environment.

    `servers` default to $FERRY_PARAMS_SERVERS. `timeout` bounds each wait for the others, in
    seconds. Work on a GPU is ordered on torch's current stream. When a trainer or a server dies,
    every later call raises an Error naming it.
    """

    def __init__(
        self,
        client: Client,
        servers: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        timeout: float | None = 1800,
    ) -> None:
        if servers is None:
            servers = os.environ.get("FERRY_PARAMS_SERVERS", "")
        self.client, self.servers, self.timeout = client, servers, timeout
        self.rank, self.world_size = rank, world_size
        self._handle = c_void_p()
        self._pid = os.getpid()
        self._lock, self._calls = threading.RLock(), 0  # The handle outlives the calls that use it.
        self._gpu = HOST
        self._sources: dict[str, torch.Tensor] = {}
        self._targets: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._is_asynchronous = False
        self._interruptions: list[BaseException] = []
        self._is_interrupted = _library.watch_signals(self._interruptions)
        self._held = contextlib.ExitStack()
        # What join() has started for this trainer, and what ddp_hook() knows of it.
        self._server: Server | None = None
        self._has_private_broker = False
        self._buckets: Any = None

        options = _library.Options(
            servers=_library.encode(servers),
            rank=checked("rank", rank, least=0),
            world_size=checked("world_size", world_size),
            is_interrupted=self._is_interrupted,
        )
        with contextlib.ExitStack() as held:
            address = held.enter_context(client.borrow())
            status = _library.join(address, byref(options), self._deadline(), byref(self._handle))
            self._check(status)
            self._held.push(held.pop_all())
        atexit.register(self._close_at_exit)
        # multiprocessing's children skip atexit. Clients close at priority 0, which is later.
        self._finalizer = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=1)

    def _deadline(self) -> int:
        return _native.deadline(self.timeout)

    def _stream(self) -> int:
        return 0 if self._gpu == HOST else torch_stream(self._gpu)

    def _check(self, status: int) -> None:
        if status >= 0:
            return
        if self._interruptions:
            raise self._interruptions.pop()
        error = _native.error(status)
        if status == -errno.ECONNRESET and self._has_private_broker:
            raise Error(f"trainer 0, which ran the job's broker, is gone: {error}", errno.EPIPE)
        raise Error(str(error), -status) if status == -errno.ENODATA else error

    def _call(self, function: Any, *arguments: object) -> None:
        with self._lock:
            if not self._handle:
                raise Error("this trainer has left its job", errno.EBADF)
            self._calls += 1
        try:
            self._check(function(*arguments))
        finally:
            with self._lock:
                self._calls -= 1

    def declare(
        self,
        tensors: Mapping[str, torch.Tensor],
        rule: Literal["average", "sum"] | SGD | AdamW = "average",
        *,
        staleness: int = 0,
        slice_bytes: int | None = None,
    ) -> Group:
        """Declare keys like `tensors`, with those that are needed first listed first.

        All trainers call this together. With an optimizer the servers own the keys, and start from
        rank 0's values. A `staleness` above 0 makes rounds asynchronous: a trainer may then be that
        many pushes ahead of the slowest.
        """
        options = _library.GroupOptions(
            staleness=checked("staleness", staleness, least=0),
            slice_bytes=checked("slice_bytes", slice_bytes, bits=64),
        )
        keys = {key: _dense(key, tensor) for key, tensor in tensors.items()}
        if isinstance(rule, (SGD, AdamW)):
            options.rule = _library.RULE_SGD if isinstance(rule, SGD) else _library.RULE_ADAMW
            options.tuning = pointer(_tuning(rule))
            keys = {key: _source(key, tensor) for key, tensor in keys.items()}
            for device in {tensor.device for tensor in keys.values() if tensor.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
        elif rule in ("average", "sum"):
            options.rule = _library.SUM if rule == "sum" else _library.AVERAGE
        else:
            raise InvalidArgument(f"a rule is 'average', 'sum', SGD() or AdamW(), not {rule!r}")
        handle = c_void_p()
        arguments = _describe(keys), len(keys), byref(options), self._deadline(), byref(handle)
        self._call(_library.declare, self._handle, *arguments)
        self._is_asynchronous |= staleness > 0
        return Group(self, handle, rule)

    def _start(
        self,
        function: Any,
        gradients: Mapping[str, torch.Tensor] | None,
        results: Mapping[str, torch.Tensor | None] | None,
    ) -> None:
        sources = {key: _source(key, tensor) for key, tensor in (gradients or {}).items()}
        targets = {}
        for key, tensor in (results or {}).items():
            if tensor is not None:
                target = _dense(key, tensor).detach()
                landing = target if target.is_contiguous() else target.new_empty(target.shape)
                targets[key] = landing, target
        landings = {key: targets[key][0] if key in targets else None for key in results or {}}
        for tensor in (*sources.values(), *landings.values()):
            if self._gpu == HOST and tensor is not None:
                self._gpu = DEVICES[tensor.device]

        arrays = [] if gradients is None else [_describe(sources)]
        arrays += [] if results is None else [_describe(landings)]
        self._call(function, self._handle, *arrays, len(arrays[0]), self._stream())
        self._sources |= sources
        self._targets |= targets

    def push(self, gradients: Mapping[str, torch.Tensor]) -> None:
        """Start to push. Leave the tensors alone until `wait`; those of `client.empty` are lent."""
        self._start(_library.push, gradients, None)

    def pull(self, results: Mapping[str, torch.Tensor | None]) -> None:
        """Start to pull the results of the latest pushes into tensors, or with None for `view`."""
        self._start(_library.pull, None, results)

    def reduce(
        self,
        gradients: Mapping[str, torch.Tensor],
        results: Mapping[str, torch.Tensor | None] | None = None,
    ) -> None:
        """Push and pull in one round trip; in place, unless `results` are given."""
        if results is not None and results.keys() != gradients.keys():
            odd = min(results.keys() ^ gradients.keys())
            raise InvalidArgument(f"key {odd!r} must be among both the gradients and the results")
        ordered = gradients if results is None else {key: results[key] for key in gradients}
        self._start(_library.reduce, gradients, ordered)

    def wait(self, key: str | None = None, timeout: float | EllipsisType | None = ...) -> None:
        """Wait for one key or for all. A TimeoutError says who is late, and cancels nothing.

        `timeout` defaults to the trainer's, and None waits for ever.
        """
        name = None if key is None else _library.encode(key)
        deadline = _native.deadline(self.timeout if timeout is ... else timeout)
        keys = [*self._sources, *self._targets] if key is None else [key]
        self._call(_library.wait, self._handle, name, self._stream(), deadline)
        for done in keys:
            self._sources.pop(done, None)
            landing, target = self._targets.pop(done, (None, None))
            if landing is not None and target is not None and landing is not target:
                target.copy_(landing)

    def view(self, key: str, *, readonly: bool = False) -> list[torch.Tensor]:
        """A result that was pulled with None, as flat shards in the pool.

        They hold the result until the key is next pushed or pulled. What is written to them stays
        in this process: on the host a page is copied when it is written, and on a GPU the shards
        are copies, unless `readonly` promises that nothing will write to them.
        """
        name, shards, count = _library.encode(key), POINTER(_library.Tensor)(), c_size_t()
        self._call(_library.view, self._handle, name, byref(shards), byref(count))
        gpus = {shard.device for shard in shards[: count.value]} - {HOST}
        stream = torch_stream(min(gpus)) if gpus else 0
        which = _native.WRITABLE_HOST | (0 if readonly else _native.WRITABLE_GPU)
        hold = _Hold(self.client, stream)
        arguments = which, stream, self._deadline(), byref(hold.handle)
        self._call(_library.make_writable, self._handle, name, *arguments)
        names = {code: dtype for dtype, code in _native.dtypes().items()}
        return [
            torch.from_dlpack(_native.view(s.data, names[s.dtype], [s.shape[0]], s.device, hold))
            for s in shards[: count.value]
        ]

    def save(self, name: str) -> None:
        """Have the servers save their parameters and optimizer state. All trainers call this."""
        self.wait()
        self._call(_library.save, self._handle, _library.encode(name), self._deadline())

    def restore(self, name: str) -> None:
        """Take the servers back to a checkpoint; then pull. All trainers call this."""
        self.wait()
        self._call(_library.restore, self._handle, _library.encode(name), self._deadline())

    def close(self) -> None:
        """Leave the job. This also happens when the process exits."""
        self._close(None)

    def abort(self, why: str) -> None:
        """Fail the job, and tell the others why. An exception that ends the trainer does this."""
        self._close(str(why))

    def _close_at_exit(self) -> None:
        if not self._calls:  # Otherwise a daemon thread is in mid-round, and the exit tells all.
            uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
            self._close(_cause_of(sys.exc_info()[1] or uncaught))

    def _close(self, cause: str | None) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            if self._calls:
                raise Error("this trainer is in a call: close it once that returns", errno.EBUSY)
            handle, self._handle = self._handle, c_void_p()
        if not handle:
            return
        atexit.unregister(self._close_at_exit)
        self._finalizer.cancel()
        with self._held:
            if cause is None:
                _library.leave(handle)
            else:
                _library.abort(handle, cause.replace("\0", " ").encode(errors="replace"))
            self._sources.clear()
            self._targets.clear()
            if self._server:
                # Only asynchronous trainers go on for long without this one. Others may be stuck
                # in some other collective, which nothing but this process's exit will end.
                goes_on = self._is_asynchronous and cause is None
                with contextlib.suppress(Error, TimeoutError):
                    self._server.wait(self.timeout if goes_on else _LINGER_SECONDS)

    def __enter__(self) -> Trainer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(_cause_of(error))

    def __repr__(self) -> str:
        state = f"on {self.servers}" if self._handle else "closed"
        return f"<tensorferry.params.Trainer {self.rank} of {self.world_size}, {state}>"
