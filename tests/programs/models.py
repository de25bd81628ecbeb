"""Safetensors files for the CLI's tests. They are always read back by the real package."""

import json
import math
import random
import struct

import numpy as np
import safetensors
from safetensors.numpy import save_file

MIB = 1 << 20
BITS = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"], 8),
    **dict.fromkeys(["F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], 6),
    "F4": 4,
}


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def header_for(layout, metadata=None):
    """A header for {name: (dtype, shape)} in that order, and the number of bytes after it."""
    header, end = {} if metadata is None else {"__metadata__": metadata}, 0
    for name, (dtype, shape) in layout.items():
        begin, end = end, end + math.prod(shape) * BITS[dtype] // 8
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}
    return header, end


def write_raw(path, layout, metadata=None):
    header, size = header_for(layout, metadata)
    path.write_bytes(framed(header, random.Random(size).randbytes(size)))
    return path


def write(path, arrays, metadata=None):
    save_file({name: array.copy() for name, array in arrays.items()}, path, metadata)
    return path


def noise(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, dtype=np.float32)


def numbered(path, number):
    return write(path, {"number": np.full(4, number)})


def contents(path):
    """Everything that a file says: its tensors' dtypes, shapes and bytes, and its metadata."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    return dict(safetensors.deserialize(path.read_bytes())), metadata


def ok(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def refused(result, *words, status=1):
    assert result.returncode == status, (result.stdout, result.stderr)
    for word in words:
        assert str(word) in result.stderr, result.stderr


def channel(broker, name):
    return next((entry for entry in broker.stats()["channels"] if entry["name"] == name), {})
