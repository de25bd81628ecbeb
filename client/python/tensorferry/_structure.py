"""Nested values as named tensors and a line of JSON, and back. Nothing is pickled or imported.

A tensor is named by its path, as in "layers.0.weight". A plain dict of tensors needs no more than
that, so it is the same message that C and `ferry send` make. Anything else is described under the
key "python" of the metadata: null, booleans, small integers, floats, strings and lists stand for
themselves, and the rest are objects with one of the tags in `_Builder`.
"""

from __future__ import annotations

import json
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from errno import EPROTO
from typing import Any

from . import _native
from ._errors import Error, InvalidArgument
from ._tensors import EXPORTERS, Shard, is_distributed, is_subclass, local_shards

DEPTH_MAX = 100
BARE_NAME = "tensor"

Entries = list[tuple[Any, ...]]
"""(name, tensor), or (name, tensor, global_shape, offset)."""
Metadata = Mapping[str, Any] | bytes | None

_FLAT = {"flat": "dict"}
_FLAT_ORDERED = {"flat": "ordered"}
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def _metadata(structure: Any, users: Metadata = None) -> bytes:
    if isinstance(users, bytes):
        if structure not in (_FLAT, _FLAT_ORDERED):
            raise InvalidArgument("metadata in bytes goes only with a flat dict of tensors")
        return users
    fields = {} if structure == _FLAT else {"python": structure}
    if not isinstance(users, (Mapping, type(None))):
        raise InvalidArgument(f"metadata is a dict or bytes, not a {type(users).__qualname__}")
    if users:
        fields["metadata"] = dict(users)
    try:
        return _encode(fields).encode() if fields else b""
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"metadata must be JSON ({error}); send it in the value") from None


BARE = _metadata({"tensor": BARE_NAME})
ORDERED = _metadata(_FLAT_ORDERED)
NOTHING = _metadata(None)


def flat_metadata(users: Metadata) -> bytes:
    return _metadata(_FLAT, users)


def flatten(value: Any, users: Metadata = None) -> tuple[Entries, bytes]:
    """The tensors in `value`, and the metadata from which `rebuild` restores the rest."""
    if users is None:
        kind = type(value)
        if kind is dict or kind is OrderedDict:
            entries = _native.flat_entries(value)
            if entries is not None:
                return entries, b"" if kind is dict else ORDERED
        elif EXPORTERS[kind]:
            return [(BARE_NAME, value)], BARE
        elif value is None:
            return [], NOTHING
    return Flattener().run(value, users)


class Flattener:
    """One walk over a value. With `writing`, only what can be read into counts."""

    def __init__(self, *, writing: bool = False, skip_replicas: bool = False) -> None:
        self.entries: Entries = []
        self.names: dict[str, int] = {}
        self._writing = writing
        self._skip_replicas = skip_replicas

    def run(self, value: Any, users: Metadata = None) -> tuple[Entries, bytes]:
        structure = self.walk(value, None, 0)
        if isinstance(value, Mapping):
            ((tag, items),) = structure.items()
            if all(item == {"tensor": key} for key, item in items):
                structure = {"flat": tag}
        return self.entries, _metadata(structure, users)

    def walk(self, value: Any, path: str | None, depth: int) -> Any:
        if depth > DEPTH_MAX:
            raise InvalidArgument(f"the value contains itself, or nests over {DEPTH_MAX} deep")
        kind = type(value)
        if EXPORTERS[kind]:
            return {"tensor": self._add(path, [(value,)])}
        if value is None or isinstance(value, (str, int, float, complex)):
            return _plain(value)
        if isinstance(value, Shard):
            return {"tensor": self._add(path, [value])}
        prefix = "" if path is None else path + "."
        if isinstance(value, Mapping):
            pairs = [
                [_key(key), self.walk(item, f"{prefix}{key}", depth + 1)]
                for key, item in value.items()
            ]
            return {"ordered" if isinstance(value, OrderedDict) else "dict": pairs}
        if isinstance(value, (list, tuple)):
            items = [self.walk(item, f"{prefix}{i}", depth + 1) for i, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        return self._walk_other(value, path)

    def _walk_other(self, value: Any, path: str | None) -> Any:
        kind = type(value)
        if is_distributed(kind):
            return {"tensor": self._add(path, local_shards(value, self._skip_replicas))}
        if isinstance(value, (bytes, bytearray)):
            if self._writing and isinstance(value, bytes):
                return None
            tag = "bytes" if isinstance(value, bytes) else "bytearray"
            return {tag: self._add(path, [(memoryview(value),)])}
        if is_subclass(kind, "numpy", "generic"):
            if value.dtype.kind not in "mM" and isinstance(value.item(), (int, float, complex)):
                return _plain(value.item())
        else:
            try:
                return {"tensor": self._add(path, [(memoryview(value),)])}
            except TypeError:
                if self._writing and path is not None:
                    return None
        place = "the value" if path is None else repr(path)
        advice = "tensors, dicts, lists, tuples, numbers, strings, bytes and None"
        if hasattr(kind, "state_dict"):
            advice = "its state_dict()"
        elif hasattr(kind, "read_into"):
            advice = "its numpy() or torch()"
        raise TypeError(f"{place} is a {kind.__qualname__}, and nothing is pickled; use {advice}")

    def _add(self, path: str | None, pieces: Iterable[tuple[Any, ...]]) -> str:
        name = first = BARE_NAME if path is None else path
        while name in self.names:
            self.names[first] += 1
            name = f"{first}#{self.names[first]}"
        self.names[name] = 1
        self.entries += [(name, *piece) for piece in pieces]
        return name


def _plain(value: str | int | float | complex | None) -> Any:
    """Tag what JSON cannot say, and what its readers in other languages would refuse."""
    if isinstance(value, complex):
        return {"complex": [value.real.hex(), value.imag.hex()]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": value.hex()}
    if isinstance(value, int) and value.bit_length() > 63:
        return {"int": hex(value)}
    return value


def _key(key: Any, depth: int = 0) -> Any:
    if key is None or isinstance(key, (str, int, float)):
        return _plain(key)
    if isinstance(key, bytes):
        return {"hex": key.hex()}
    if isinstance(key, tuple) and depth < DEPTH_MAX:
        return {"tuple": [_key(part, depth + 1) for part in key]}
    if is_subclass(type(key), "numpy", "integer"):
        return _plain(int(key))
    raise TypeError(f"a key must be a string, a number, bytes, None or a tuple, not {key!r}")


def parse(metadata: bytes) -> dict[str, Any]:
    """The fields of one part's metadata; none if its sender used it for something else."""
    try:
        fields = json.loads(metadata) if metadata.lstrip().startswith(b"{") else {}
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


class _Builder:
    def __init__(self, tensors: dict[str, Any], read_bytes: Callable[[str], bytearray]) -> None:
        build = self.build
        self._tags: dict[str, Callable[[Any], Any]] = {
            "tensor": tensors.__getitem__,
            "flat": lambda kind: OrderedDict(tensors) if kind == "ordered" else dict(tensors),
            "dict": lambda pairs: {build(key): build(item) for key, item in pairs},
            "ordered": lambda pairs: OrderedDict((build(key), build(item)) for key, item in pairs),
            "tuple": lambda items: tuple([build(item) for item in items]),
            "bytes": lambda name: bytes(read_bytes(name)),
            "bytearray": read_bytes,
            "hex": bytes.fromhex,
            "int": lambda digits: int(digits, 16),
            "float": float.fromhex,
            "complex": lambda parts: complex(*map(float.fromhex, parts)),
        }

    def build(self, node: Any) -> Any:
        if type(node) is dict:
            ((tag, content),) = node.items()
            return self._tags[tag](content)
        return [self.build(item) for item in node] if type(node) is list else node

    def close(self) -> None:
        """Break the cycle through the tags, which would keep views until the next collection."""
        self._tags.clear()


def _merge(first: Any, second: Any) -> Any:
    """The parts of a version may each have keys of their own. Otherwise the earlier part counts."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key, item in second.items():
            first[key] = _merge(first[key], item) if key in first else item
    return first


def rebuild(
    parts: Iterable[bytes], tensors: dict[str, Any], read_bytes: Callable[[str], bytearray]
) -> Any:
    """The value that was sent, from the metadata of each part."""
    builder = _Builder(tensors, read_bytes)
    try:
        first, *others = [builder.build(parse(part).get("python", _FLAT)) for part in parts]
        for other in others:
            _merge(first, other)
        return first
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError) as e:
        raise Error(f"the message does not fit its own description ({e!r})", EPROTO) from None
    finally:
        builder.close()
