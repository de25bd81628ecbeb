"""What drafts and received messages have in common: their tensors, as each library's views."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from . import _native, _structure
from ._errors import Error, InvalidArgument
from ._tensors import (
    DEVICES,
    HOST,
    TensorInfo,
    device_name,
    stream_address,
    torch_importer,
    torch_stream,
)
from ._waiting import SLICE_NS, retry

_FOREVER = _native.FOREVER
_BOTH = _native.WRITABLE_HOST | _native.WRITABLE_GPU
_REPR_TENSORS = 4


def numpy_dtype(dtype: str) -> Any:
    import numpy

    if dtype == "bool" or hasattr(numpy, dtype):
        return numpy.dtype(dtype)
    if dtype.startswith(("bfloat", "float8")) and importlib.util.find_spec("ml_dtypes"):
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), dtype))
    raise InvalidArgument(
        f"NumPy has no {dtype}; use torch, or for bfloat16 and float8 install ml_dtypes"
    )


def _empty_torch(shape: tuple[int, ...], dtype: str, device: str) -> Any:
    import torch

    if dtype == "float4_e2m1fn" and shape:
        shape, dtype = (*shape[:-1], shape[-1] // 2), "float4_e2m1fn_x2"
    if not hasattr(torch, dtype):
        raise InvalidArgument(f"this version of torch has no {dtype}")
    return torch.empty(shape, dtype=getattr(torch, dtype), device=device)


def _cannot_copy(shape: tuple[int, ...], dtype: str, device: str) -> Any:
    raise InvalidArgument("a sharded or lazy message has no views to export; use read_into()")


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


class Views:
    """Each view keeps its memory alive for as long as it lives, whatever is released or closed."""

    __slots__ = ("__weakref__", "_native")
    _native: _native.Message

    def numpy(self, *, writable: bool = False, timeout: float | None = None) -> Any:
        """The value that was sent, with NumPy arrays for its tensors.

        They are read-only where others may see the same memory, unless `writable` asks for a
        private mapping that copies pages as they are written. Tensors on a GPU, on another host or
        in shards come as copies.
        """
        native = self._native
        # torch.from_numpy() ignores that an array is read-only, and a write must not then crash.
        if writable or "torch" in sys.modules:
            retry(native.make_writable, _native.deadline(timeout), _native.WRITABLE_HOST, writable)
        views, metadata = native.views(None)
        if views is not None:
            return self._rebuild_one_part(views, metadata) if metadata else views

        import numpy

        return self._gather(
            lambda view, dtype: numpy.asarray(view).view(numpy_dtype(dtype)),
            lambda shape, dtype, _: numpy.empty(shape, numpy_dtype(dtype)),
            "cpu",
            _native.deadline(timeout),
        )

    def torch(
        self, device: Any = None, *, readonly: bool = False, timeout: float | None = None
    ) -> Any:
        """The value that was sent, with torch tensors, which may be changed in place.

        Where others may see the same memory, a host tensor copies pages as they are written. A GPU
        tensor is copied, unless `readonly` promises not to write to it. GPU tensors are ready on
        the current stream, and their memory is reused only after that stream is done with them.
        Tensors on another host, in shards or not on `device` come as copies.
        """
        native, from_dlpack = self._native, torch_importer()
        deadline = _native.deadline(timeout)
        # Host tensors that go to a GPU stay in the pool, which the bus reads at its full rate.
        which = _native.WRITABLE_HOST if device is None or DEVICES[device] == HOST else 0
        gpu = native.gpu()
        if gpu != HOST and (device is None or DEVICES[device] != HOST):
            native.set_stream(torch_stream(gpu), None)
            which |= 0 if readonly else _native.WRITABLE_GPU
        if native.make_writable(which, True, deadline, SLICE_NS) is None:
            retry(native.make_writable, deadline, which, True)
        views, metadata = native.views(from_dlpack) if device is None else (None, b"")
        if views is not None:
            return self._rebuild_one_part(views, metadata) if metadata else views
        return self._gather(
            lambda view, _: from_dlpack(view.__dlpack__()),
            _empty_torch,
            None if device is None else device_name(DEVICES[device]),
            deadline,
        )

    def dlpack(
        self,
        from_dlpack: Callable[[Any], Any] = lambda view: view,
        *,
        readonly: bool = False,
        stream: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """The value that was sent, with what `from_dlpack` makes of each tensor.

        Give it `cupy.from_dlpack` or `jax.dlpack.from_dlpack`, say. Writing is as for `torch()`.
        `stream` is the one that will use GPU tensors, if it is not the default stream.
        """
        native = self._native
        deadline = _native.deadline(timeout)
        if stream is not None or native.gpu() != HOST:
            native.set_stream(0 if stream is None else stream_address(stream), stream)
        retry(native.make_writable, deadline, _native.WRITABLE_HOST if readonly else _BOTH, True)
        retry(native.synchronize, deadline)
        return self._gather(lambda view, _: from_dlpack(view), _cannot_copy, None, deadline)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait until the GPU has finished every fill, read and landing of it so far."""
        retry(self._native.synchronize, _native.deadline(timeout))

    def find(self, name: str) -> TensorInfo | None:
        """The first of `tensors` that has this name."""
        return next((tensor for tensor in self.tensors if tensor.name == name), None)

    @property
    def tensors(self) -> list[TensorInfo]:
        """What the skeleton says of each tensor. A sharded one is listed shard by shard."""
        return [
            TensorInfo(name, shape, dtype, device_name(device), *rest)
            for name, shape, dtype, device, *rest in self._native.table()
        ]

    @property
    def nbytes(self) -> int:
        """The size of the tensors together."""
        return self._native.info()[0]

    @property
    def metadata(self) -> dict[str, Any]:
        """What the sender gave as `metadata`, or the `__metadata__` of a safetensors file."""
        merged: dict[str, Any] = {}
        for part in reversed(self._distinct_metadata()):
            if isinstance(fields := _structure.parse(part).get("metadata"), dict):
                merged.update(fields)
        return merged

    def raw_metadata(self, part: int = 0) -> bytes:
        """The metadata as the C API shows it."""
        if not 0 <= part < self._native.info()[2]:
            raise InvalidArgument(f"the message has no part {part}")
        return self._native.metadata(part)

    def _distinct_metadata(self) -> list[bytes]:
        return list(dict.fromkeys(map(self._native.metadata, range(self._native.info()[2]))))

    def _rebuild_one_part(self, views: dict[str, Any], metadata: bytes) -> Any:
        if metadata == _structure.BARE and _structure.BARE_NAME in views:
            return views[_structure.BARE_NAME]
        if metadata == _structure.NOTHING:
            return None
        if metadata == _structure.ORDERED:
            return OrderedDict(views)
        return self._rebuild([metadata], views, _FOREVER)

    def _rebuild(self, parts: list[bytes], views: dict[str, Any], deadline: int) -> Any:
        sizes: dict[str, int] = {}

        def read_bytes(name: str) -> bytearray:
            if not sizes:
                sizes.update((row[0], row[4]) for row in reversed(self._native.table()))
            content = bytearray(sizes[name])
            self._read([(name, memoryview(content))], False, deadline)
            return content

        with self._reading():
            return _structure.rebuild(parts, views, read_bytes)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._native.mark_unread()
            raise

    def _read(self, entries: _structure.Entries, cast: bool, deadline: int) -> None:
        # A read that is cut short starts again, so it is not made in slices.
        retry(self._native.read, deadline, entries, cast, patience=_FOREVER)

    def _gather(
        self,
        convert: Callable[[Any, str], Any],
        allocate: Callable[[tuple[int, ...], str, str], Any],
        device: str | None,
        deadline: int,
    ) -> Any:
        """Views where they will do, and otherwise new tensors that the message is read into."""
        tensors = self.tensors
        pieces = Counter(tensor.name for tensor in tensors)
        views: dict[str, Any] = {}
        copies: _structure.Entries = []
        with self._reading():
            for index, tensor in enumerate(tensors):
                name, shape, whole = tensor.name, tensor.shape, tensor.global_shape
                if name in views:
                    continue
                is_assembled = pieces[name] > 1 and whole not in (None, shape)
                if tensor.is_local and not is_assembled and device in (None, tensor.device):
                    views[name] = convert(self._native.view(index), tensor.dtype)
                    continue
                shape = whole if whole and is_assembled else shape
                views[name] = allocate(shape, tensor.dtype, device or tensor.device)
                place = (whole, tensor.global_offset) if whole and not is_assembled else ()
                copies.append((name, views[name], *place))
            if copies:
                self._read(copies, False, deadline)
        return self._rebuild(self._distinct_metadata(), views, deadline)

    def _describe(self) -> str:
        try:
            rows = self._native.table()
        except Error:
            return "released"
        listed = [
            f"{name!r}: {dtype}{list(shape)}" + (f" on {device_name(device)}" if device else "")
            for name, shape, dtype, device, *_ in rows[:_REPR_TENSORS]
        ]
        if len(rows) > _REPR_TENSORS:
            listed.append(f"and {len(rows) - _REPR_TENSORS} more")
        return f"{{{', '.join(listed)}}}, {size_text(self.nbytes)}"
