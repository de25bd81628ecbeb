"""What counts as a tensor, a dtype, a device and a stream, in each library that users bring.

A library that is not loaded yet cannot have made the value in hand, so sending imports none. The
extension looks every tensor's type up in EXPORTERS; native/operands.c says what they return.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import _native
from ._errors import InvalidArgument

HOST = 0
Exporter = Callable[[Any, bool], object]


class Shard(NamedTuple):
    """A tensor that is the region from `global_offset` of a larger one of `global_shape`."""

    tensor: Any
    global_shape: Sequence[int]
    global_offset: Sequence[int]


class TensorInfo(NamedTuple):
    """One tensor of a message. A shard has the global shape and offset of its `Shard`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    nbytes: int
    global_shape: tuple[int, ...] | None
    global_offset: tuple[int, ...] | None
    is_local: bool


def is_subclass(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(kind, base)


# ---- Dtypes and devices ------------------------------------------------------------------------

_DTYPE_CODES = _native.dtypes()


class _Dtypes(dict[Any, int]):
    def __missing__(self, dtype: Any) -> int:
        # Dtypes and strings print their names. A scalar type has one, but may be an alias.
        name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        if isinstance(dtype, type):
            name = {"int": "int64", "float": "float64", "complex": "complex128"}.get(name, name)
        if isinstance(dtype, type) and is_subclass(dtype, "numpy", "generic"):
            name = sys.modules["numpy"].dtype(dtype).name
        if name not in _DTYPE_CODES:
            raise InvalidArgument(f"{dtype!r} is not one of the dtypes {', '.join(_DTYPE_CODES)}")
        self[dtype] = _DTYPE_CODES[name]
        return self[dtype]


class _Devices(dict[Any, int]):
    def __missing__(self, device: Any) -> int:
        kind, _, index = (f"cuda:{device}" if type(device) is int else str(device)).partition(":")
        if kind in ("cpu", "host"):
            self[device] = HOST
        elif kind == "cuda" and index.isdecimal() and int(index) < 1 << 16:
            self[device] = int(index) + 1
        elif kind == "cuda" and not index:
            torch = sys.modules.get("torch")
            return 1 + (torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0)
        else:
            raise InvalidArgument(f"{device!r} is no device; use 'cpu', 'cuda' or 'cuda:N'")
        return self[device]


DTYPES = _Dtypes()
DEVICES = _Devices()


def device_name(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device - 1}"


# ---- Exporters ---------------------------------------------------------------------------------


TORCH_TABLES: dict[type, object] = {}


def _torch_exporter(kind: Any) -> Exporter:
    torch = sys.modules["torch"]
    to_dlpack = torch.utils.dlpack.to_dlpack

    # Tensor.__dlpack__ is several times slower, refuses parameters, and overlooks the negative bit.
    def export(tensor: Any, writing: bool) -> object:
        if tensor.is_conj() or tensor.is_neg():
            if writing:
                raise BufferError("it is a conjugate or negative view; read into its base")
            tensor = tensor.resolve_conj().resolve_neg()
        try:
            return to_dlpack(tensor.detach())  # Keeps the storage, whatever becomes of `.data`.
        except RuntimeError as error:
            raise BufferError(f"make it a dense tensor first ({error})") from None

    def refuse(tensor: Any, writing: bool) -> object:
        raise BufferError(f"a {kind.__name__} has no plain memory; make it an ordinary tensor")

    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return refuse
    TORCH_TABLES[kind] = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    return export


@functools.cache
def torch_importer() -> Callable[[Any], Any]:
    """What torch.from_dlpack() calls for a capsule, once it has spent as long on finding out."""
    import torch

    return getattr(torch._C, "_from_dlpack", torch.from_dlpack)


def _export_array(array: Any, writing: bool) -> object:
    dtype = array.dtype
    if dtype.isbuiltin == 1 and dtype.kind in "biufc":
        return array.__array_struct__
    if dtype.name not in _DTYPE_CODES or dtype.name.startswith(("float4_", "float6_")):
        raise BufferError(f"its dtype {dtype} cannot be sent; convert it, or view it as integers")
    if not dtype.isnative:
        if writing:
            raise BufferError("it is not in this machine's byte order")
        array = array.astype(dtype.newbyteorder("="))
    address, is_readonly = array.__array_interface__["data"]
    return address, _DTYPE_CODES[dtype.name], array.shape, array.strides, not is_readonly, array


def _refuse_masked(array: Any, writing: bool) -> object:
    raise BufferError("a masked array would lose its mask; send its .data and its .mask")


def _export_dlpack(tensor: Any, writing: bool) -> object:
    options: dict[str, Any] = {}
    if is_subclass(type(tensor), "cupy", "ndarray"):
        options["stream"] = -1  # The copy runs on its current stream, so it need order nothing.
    elif writing and type(tensor).__module__.startswith("jax"):
        raise BufferError("a JAX array cannot be changed; use message.dlpack()")
    try:
        return tensor.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        return tensor.__dlpack__(**options)


_BUFFER_KINDS = {
    **dict.fromkeys("bhilqn", "int"),
    **dict.fromkeys("BHILQNc", "uint"),
    **dict.fromkeys("efd", "float"),
    **dict.fromkeys(("Zf", "Zd", "F", "D"), "complex"),
}


def _export_buffer(view: memoryview, writing: bool) -> object:
    code = view.format.lstrip("@=<" if sys.byteorder == "little" else "@=>!")
    name = "bool" if code == "?" else f"{_BUFFER_KINDS.get(code)}{8 * view.itemsize}"
    if name not in _DTYPE_CODES or view.suboffsets:
        raise BufferError(f"a buffer of format {view.format!r} cannot be sent; cast it to bytes")
    own = memoryview(view)  # Keeps the memory in place even if the caller releases theirs.
    return _address_of(own), _DTYPE_CODES[name], own.shape, own.strides, not own.readonly, own


def _address_of(view: memoryview) -> int:
    """Python 3.10 has the buffer protocol's C functions, but not in its limited API."""
    import ctypes

    fields = (ctypes.c_size_t * 16)()  # Room for a Py_buffer, which begins with the address.
    full_read_only = 0x11C
    ctypes.pythonapi["PyObject_GetBuffer"](ctypes.py_object(view), fields, full_read_only)
    address: int = fields[0]
    ctypes.pythonapi["PyBuffer_Release"](fields)
    return address


def is_distributed(kind: type) -> bool:
    return is_subclass(kind, "torch.distributed.tensor", "DTensor") or is_subclass(
        kind, "torch.distributed._shard.sharded_tensor", "ShardedTensor"
    )


def _find_exporter(kind: type) -> Exporter | None:
    if is_distributed(kind) or is_subclass(kind, "numpy", "generic"):
        return None
    if is_subclass(kind, "torch", "Tensor"):
        return _torch_exporter(kind)
    if is_subclass(kind, "numpy", "ndarray"):
        _native.load_numpy()
        return _refuse_masked if is_subclass(kind, "numpy.ma", "MaskedArray") else _export_array
    if kind is memoryview:
        return _export_buffer
    return _export_dlpack if hasattr(kind, "__dlpack__") else None


class _Exporters(dict[type, Exporter | None]):
    def __missing__(self, kind: type) -> Exporter | None:
        self[kind] = _find_exporter(kind)
        return self[kind]


EXPORTERS = _Exporters()


def local_shards(tensor: Any, skip_replicas: bool) -> list[Shard]:
    """What this rank holds of a DTensor or a ShardedTensor."""
    shape = tuple(tensor.size())
    if hasattr(tensor, "local_shards"):
        shards = [Shard(s.tensor, shape, s.metadata.shard_offsets) for s in tensor.local_shards()]
    else:
        if any(placement.is_partial() for placement in tensor.placements):
            raise InvalidArgument("a DTensor with a Partial placement must be redistributed first")
        coordinate = tensor.device_mesh.get_coordinate()
        if coordinate is None:
            return []
        places = zip(tensor.placements, coordinate, strict=True)
        if skip_replicas and any(placement.is_replicate() and at for placement, at in places):
            return []
        local = tensor.to_local()
        if hasattr(local, "trigger_wait"):  # The result of a collective that is still under way.
            local = local.trigger_wait()
        chunks = tensor.__create_chunk_list__()
        if len(chunks) != 1 or tuple(chunks[0].sizes) != tuple(local.shape):
            raise InvalidArgument("a DTensor's shard is not one rectangle; redistribute it first")
        shards = [Shard(local, shape, tuple(chunks[0].offsets))]
    return [shard for shard in shards if shard.tensor.numel() or 0 in shape]


# ---- Streams -----------------------------------------------------------------------------------


def torch_stream(device: int) -> int:
    """torch's current stream on a GPU, without the microseconds that a Stream object takes."""
    torch = sys.modules["torch"]
    torch.cuda.init()
    stream: int = torch._C._cuda_getCurrentRawStream(device - 1)
    return stream


def stream_address(stream: Any) -> int:
    """The cudaStream_t of a stream of torch or CuPy, or of an integer."""
    return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))


def _current_stream(tensor: Any) -> Any:
    if is_subclass(type(tensor), "torch", "Tensor"):
        return sys.modules["torch"].cuda.current_stream(tensor.device)
    if is_subclass(type(tensor), "cupy", "ndarray"):
        with tensor.device:
            return sys.modules["cupy"].cuda.get_current_stream()
    return None


def choose_stream(tensors: list[Any]) -> tuple[int, object, bool]:
    """The stream for copying these GPU tensors, its owner, and whether to wait for the copy.

    torch and CuPy reuse memory in stream order, so on their current stream nobody need wait. Other
    libraries have made their tensors ready for the default stream, and promise nothing afterwards.
    """
    first = tensors[0]
    if len(tensors) == 1 and is_subclass(type(first), "torch", "Tensor"):
        return torch_stream(first.get_device() + 1), None, False
    streams = [_current_stream(tensor) for tensor in tensors]
    if all(stream is not None for stream in streams):
        devices = {tensor.__dlpack_device__()[1] for tensor in tensors}
        addresses = {stream_address(stream) for stream in streams}
        if len(devices) == len(addresses) == 1:
            return addresses.pop(), streams[0], False
    for stream in streams:
        if stream is not None:
            stream.synchronize()
    return 0, None, True
