"""tensorferry_params.h for ctypes, which lets other threads run during every call."""

from __future__ import annotations

import ctypes
from collections.abc import Generator
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint32, c_uint64
from ctypes import c_void_p as pointer
from typing import Any, ClassVar

from .. import _native
from .._errors import InvalidArgument

AVERAGE, SUM, RULE_SGD, RULE_ADAMW = range(4)
NESTEROV = 1

InterruptCheck = ctypes.CFUNCTYPE(ctypes.c_int, pointer)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", pointer),
        ("shape", POINTER(c_int64)),
        ("strides", pointer),
        ("global_shape", pointer),
        ("global_offset", pointer),
        ("bytes", c_uint64),
        ("dtype", c_int32),
        ("ndim", c_int32),
        ("device", c_int32),
        ("flags", c_uint32),
        ("same_as", c_uint32),
        ("reserved", c_uint32),
    )


class _Sized(ctypes.Structure):
    _fields_: ClassVar[Any] = (("size", c_size_t),)

    def __init__(self, **fields: object) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


class ServerOptions(_Sized):
    _fields_ = (("checkpoints", c_char_p), ("threads", c_uint32), ("device", c_int32))


class Options(_Sized):
    _fields_ = (
        ("servers", c_char_p),
        ("rank", c_uint32),
        ("world_size", c_uint32),
        ("is_interrupted", InterruptCheck),
        ("context", pointer),
    )


class Tuning(_Sized):
    _fields_ = (
        ("learning_rate", c_double),
        ("weight_decay", c_double),
        ("momentum", c_double),
        ("beta1", c_double),
        ("beta2", c_double),
        ("epsilon", c_double),
        ("flags", c_uint32),
        ("reserved", c_uint32),
    )


class GroupOptions(_Sized):
    _fields_ = (
        ("tuning", POINTER(Tuning)),
        ("slice_bytes", c_uint64),
        ("rule", c_int32),
        ("staleness", c_uint32),
    )


_library = ctypes.CDLL(_native.__file__)


def _function(name: str, *arguments: Any) -> Any:
    function = _library[f"ferry_params_{name}"]
    function.argtypes = arguments
    return function


serve = _function("serve", pointer, c_char_p, pointer, c_int64, pointer)
server_wait = _function("server_wait", pointer, c_int64)
server_close = _function("server_close", pointer)
join = _function("join", pointer, pointer, c_int64, pointer)
leave = _function("leave", pointer)
abort = _function("abort", pointer, c_char_p)
declare = _function("declare", pointer, pointer, c_size_t, pointer, c_int64, pointer)
forget = _function("forget", pointer, c_int64)
tune = _function("tune", pointer, pointer)
push = _function("push", pointer, pointer, c_size_t, pointer)
pull = _function("pull", pointer, pointer, c_size_t, pointer)
reduce = _function("reduce", pointer, pointer, pointer, c_size_t, pointer)
wait = _function("wait", pointer, c_char_p, pointer, c_int64)
view = _function("view", pointer, c_char_p, pointer, pointer)
make_writable = _function("make_writable", pointer, c_char_p, c_uint32, pointer, c_int64, pointer)
release = _function("release", pointer, pointer)
save = _function("save", pointer, c_char_p, c_int64)
restore = _function("restore", pointer, c_char_p, c_int64)


def encode(name: str) -> bytes:
    if not isinstance(name, str) or "\0" in name:
        raise InvalidArgument(f"{name!r} is no name: give text with no NUL in it")
    return name.encode()


def watch_signals(caught: list[BaseException]) -> Any:
    """An `is_interrupted` that runs signal handlers, and puts what they raise in `caught`.

    It is a generator because handlers run as a frame resumes: only so is that inside a `try`.
    """

    def watch() -> Generator[int, object, None]:
        while True:
            try:
                while True:
                    yield len(caught)
            except GeneratorExit:
                return
            except BaseException as error:
                caught.append(error)

    watcher = watch()
    next(watcher)
    return InterruptCheck(watcher.send)
