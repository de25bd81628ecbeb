"""ferry send and recv: what a file holds arrives, and what goes wrong loses nothing."""

import filecmp
import json
import os
import pickle
import resource
import signal
import struct
import subprocess

import numpy as np
import pytest
import safetensors
from brokers import wait_until
from models import (
    BITS,
    MIB,
    channel,
    contents,
    framed,
    header_for,
    noise,
    numbered,
    ok,
    refused,
    write,
    write_raw,
)


@pytest.fixture(params=["one broker", "two brokers"])
def ends(request, brokers):
    """The sender's broker and the receiver's."""
    return brokers.cluster(2) if request.param == "two brokers" else [brokers.start(name="b1")] * 2


def carry(sender, receiver, source, output):
    home = "" if sender is receiver else "@b1"
    ok(sender.ferry("send", f"queue/files{home}", source, "--timeout", 60))
    ok(receiver.ferry("recv", "queue/files", "--output", output, "--timeout", 60))
    return output


def test_every_dtype_and_odd_shape_arrives_aligned(ends, tmp_path):
    layout = {"three bytes": ("U8", [3]), "after them": ("F64", [2])}
    layout |= {dtype: (dtype, [5, 4]) for dtype in BITS}
    layout |= {"empty": ("F32", [0, 7]), "scalar": ("I64", []), "": ("U8", [1])}
    layout |= {'na\u00efve "\u540d"\n\x1b[2J\\': ("BF16", [1] * 32), "large": ("F16", [MIB])}
    metadata = {"format": "pt", "n\u00f6te": "a\0b\n", "": ""}
    source = write_raw(tmp_path / "in", layout, metadata)
    output = carry(*ends, source, tmp_path / "out")

    assert contents(output) == contents(source)
    raw = output.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    header = json.loads(raw[8:start])
    for name, (dtype, _) in layout.items():
        assert (start + header[name]["data_offsets"][0]) % max(BITS[dtype] // 8, 1) == 0


@pytest.mark.parametrize("metadata", [None, {}, {"step": "7"}])
def test_a_file_with_no_tensors_arrives(ends, tmp_path, metadata):
    source = write_raw(tmp_path / "in", {}, metadata)
    assert contents(carry(*ends, source, tmp_path / "out")) == contents(source)


@pytest.mark.full
def test_one_tensor_above_4_gib_arrives_bit_for_bit(brokers, tmp_path):
    size = (4 << 30) + 4099
    near, far = brokers.cluster(2, ["[pool.host]\nsize = 5GiB", "[pool.host]\nsize = 512MiB"])
    header = json.dumps(header_for({"huge": ("U8", [size])})[0], separators=(",", ":")).encode()
    source, output = tmp_path / "in", tmp_path / "out"
    with source.open("wb") as file:
        start = file.write(framed(header.ljust(-(-len(header) // 8) * 8)))
        # A sparse file with a different mark every megabyte or so, and at the very end.
        for position in [*range(0, size - 8, 1_000_003), size - 8]:
            file.seek(start + position)
            file.write(struct.pack("<Q", position * 0x9E3779B97F4A7C15 % 2**64 | 1))
    ok(near.ferry("send", "topic/huge", source))
    for broker, name in [(near, "topic/huge"), (far, "topic/huge@b0")]:
        ok(broker.ferry("recv", name, "--output", output))
        with safetensors.safe_open(output, "numpy") as file:
            assert file.get_slice("huge").get_shape() == [size]
        assert filecmp.cmp(source, output, shallow=False)
        output.unlink()


@pytest.mark.full
def test_a_hundred_thousand_tensors_arrive(ends, tmp_path):
    source = write_raw(tmp_path / "in", {f"expert.{i}": ("F16", [3, 2]) for i in range(100_000)})
    assert contents(carry(*ends, source, tmp_path / "out")) == contents(source)


def test_a_file_larger_than_the_pool_is_refused_at_once(broker, tmp_path):
    header, size = header_for({"big": ("U8", [100 * MIB])})
    source = tmp_path / "in"
    os.truncate(source, source.write_bytes(framed(header)) + size)
    refused(broker.ferry("send", "queue/q", source, timeout=30), "100", "MiB", "size", "pool.host")


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


DAMAGED = {
    "empty": b"",
    "does not begin with a header": b"just some words in a file",
    "pickle": pickle.dumps({"weight": list(range(100))}),
    "zip archive": b"PK\3\4" + bytes(range(100)),
    "GGUF": b"GGUF\3\0\0\0" + bytes(100),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "web page": b"<!DOCTYPE html><title>404</title>",
    "its header alone": framed({"a": entry()})[:20],
    "truncated": framed({"a": entry()}, b"123"),
    "too long": framed({"a": entry()}, b"12345"),
    "header is damaged": framed(b'{"a": ', b"1234"),
    "not a JSON object": framed(b"[1]"),
    "duplicate": framed(b'{"a": 1, "a": 2}'),
    "unknown dtype 'F128'": framed({"a": entry("F128")}, b"1234"),
    "do not match": framed({"a": entry(shape=[2**62, 4], offsets=[0, 0])}),
    "lacks a valid": framed({"a": entry(offsets=[4, 0])}, b"1234"),
    "33 dimensions": framed({"a": entry(shape=[1] * 32 + [4])}, b"1234"),
    "overlaps": framed({"a": entry(), "b": entry(offsets=[2, 6])}, b"123456"),
    "gap": framed({"a": entry(offsets=[2, 6])}, b"123456"),
    "not a string": framed({"__metadata__": {"step": 7}}),
    "\\x1b[2J": framed({"\x1b[2J": 1}),
}


def test_a_damaged_or_foreign_file_is_named_and_nothing_is_sent(broker, tmp_path):
    good, bad = numbered(tmp_path / "good", 1), tmp_path / "bad.safetensors"
    for cause, content in DAMAGED.items():
        bad.write_bytes(content)
        refused(broker.ferry("send", "queue/q", good, bad), bad, cause, "; ")
    os.mkfifo(tmp_path / "fifo")
    refused(broker.ferry("send", "queue/q", tmp_path / "fifo"), "pipe")
    refused(broker.ferry("send", "queue/q", tmp_path / "absent"), "absent", "No such file")
    assert broker.stats()["channels"] == []


def test_recv_takes_no_message_that_it_could_not_write(broker, tmp_path):
    source = numbered(tmp_path / "in", 1)
    ok(broker.ferry("send", "queue/q", source, "--max-deliveries", 1))
    os.mkfifo(tmp_path / "fifo")
    for output in ["absent/out", ".", "fifo", "in/out", "x" * 300]:
        refused(broker.ferry("recv", "queue/q", "--output", tmp_path / output), "cannot write")
    ok(broker.ferry("recv", "queue/q", "--output", tmp_path / "out", "--timeout", 30))
    assert contents(tmp_path / "out") == contents(source)


def test_a_failed_write_keeps_the_old_file_and_the_message(broker, build, tmp_path):
    source = write(tmp_path / "in", {"w": noise(MIB)})
    output = numbered(tmp_path / "out", 1)
    output.chmod(0o640)
    before = contents(output)
    ok(broker.ferry("send", "queue/q", source))

    result = subprocess.run(
        [build / "bin/ferry", "recv", "queue/q", "--output", output],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB)),
        capture_output=True,
        text=True,
    )
    refused(result, "cannot write", "too large")
    assert contents(output) == before
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]

    ok(broker.ferry("recv", "queue/q", "--output", output, "--timeout", 30))
    assert contents(output) == contents(source)
    assert output.stat().st_mode & 0o777 == 0o640


MISHAPS = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int fallocate(int fd, int mode, off_t offset, off_t bytes)
{
    return raise(atoi(getenv("AT_START")));
}

int fsync(int fd)
{
    return raise(atoi(getenv("AT_END")));
}

int openat(int folder, const char *path, int flags, ...)
{
    if ((flags & O_TMPFILE) == O_TMPFILE && getenv("LIKE_NFS"))
        return errno = EOPNOTSUPP, -1;
    return syscall(SYS_openat, folder, path, flags, 0666);
}
"""


def test_a_killed_recv_leaves_nothing_and_the_message_comes_again(broker, build, tmp_path):
    shim, folder = tmp_path / "mishaps.so", tmp_path / "folder"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim]
    subprocess.run(compiler, input=MISHAPS.encode(), check=True)
    folder.mkdir()
    source = write(tmp_path / "in", {"w": noise(MIB)})
    ok(broker.ferry("send", "queue/q", source))

    def receive(**mishaps):
        env = {**broker.env, "LD_PRELOAD": str(shim), "AT_START": "0", "AT_END": "0"}
        env |= {name: str(int(value)) for name, value in mishaps.items()}
        command = [build / "bin/ferry", "recv", "queue/q", "-o", folder / "out", "-t", "60"]
        return subprocess.run(command, env=env).returncode, os.listdir(folder)

    assert receive(AT_START=signal.SIGKILL) == (-signal.SIGKILL, [])
    assert receive(AT_END=signal.SIGKILL) == (-signal.SIGKILL, [])
    assert receive(AT_START=signal.SIGTERM, LIKE_NFS=True) == (-signal.SIGTERM, [])
    # Once the file is as good as written, a polite signal lets it be finished and acknowledged.
    assert receive(AT_END=signal.SIGTERM, LIKE_NFS=True) == (-signal.SIGTERM, ["out"])
    assert contents(folder / "out") == contents(source)
    wait_until(lambda: not channel(broker, "queue/q"), "the acknowledgement")


def test_a_signal_ends_a_recv_that_waits_for_room_in_its_pool(brokers, spawn, tmp_path):
    near, far = brokers.cluster(2, ["[pool.host]\nsize = 64MiB", "[pool.host]\nsize = 8MiB"])
    source = write(tmp_path / "in", {"w": noise(2 * MIB - 2048)})
    for broker in (near, far):
        ok(broker.ferry("send", "queue/q", source))
    receiver = spawn(["ferry", "recv", "queue/q@b0", "-o", tmp_path / "out"], env=far.env)
    wait_until(lambda: far.stats()["pools"][0]["waiting_bytes"], "the wait for room")
    receiver.terminate()
    assert receiver.wait(60) == -signal.SIGTERM and os.listdir(tmp_path) == ["in"]
    ok(near.ferry("recv", "queue/q", "-o", tmp_path / "out", "--timeout", 60))
    assert contents(tmp_path / "out") == contents(source)


def write_folder(folder, arrays, shards=3):
    folder.mkdir()
    weight_map = {
        name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors"
        for i, name in enumerate(arrays)
    }
    for file in set(weight_map.values()):
        part = {name: arrays[name] for name in arrays if weight_map[name] == file}
        write(folder / file, part, {"format": "pt"})
    index = folder / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}, indent=2)
    )
    (folder / "config.json").write_text("{}")
    return index, weight_map


LAYERS = {f"h.{i}.weight": noise(8, 8, seed=i) for i in range(7)}


def test_a_sharded_folder_is_one_version(broker, tmp_path):
    index, _ = write_folder(tmp_path / "model", LAYERS)
    expected = contents(write(tmp_path / "whole", LAYERS, {"format": "pt"}))
    ok(broker.ferry("send", "topic/model", tmp_path / "model"))
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    ok(broker.ferry("send", "topic/model", index))

    assert ok(broker.ferry("recv", "topic/model", "-o", tmp_path / "v{version}")).endswith("v2\n")
    assert contents(tmp_path / "v2") == expected


def test_a_folder_that_disagrees_with_its_index_is_refused(broker, tmp_path):
    folder = tmp_path / "model"
    index, weights = write_folder(folder, LAYERS)
    first = weights["h.0.weight"]
    for weight_map, cause in [
        ({**weights, "lost": first}, "lists 'lost'"),
        ({**weights, "lost": "absent.safetensors"}, "absent.safetensors"),
        ({**weights, "lost": 7}, "no file name"),
        ({**weights, "lost": f"../model/{first}"}, "outside its folder"),
        ({name: weights[name] for name in list(weights)[1:]}, "holds 'h.0.weight'"),
        ({}, "lists no tensors"),
    ]:
        index.write_text(json.dumps({"weight_map": weight_map}))
        refused(broker.ferry("send", "topic/model", folder), cause)
    index.write_text('{\n"weight_map": {,}}')
    refused(broker.ferry("send", "topic/model", folder), "line 2")
    index.unlink()
    refused(broker.ferry("send", "topic/model", folder), "shards but no")
    (tmp_path / "empty").mkdir()
    refused(broker.ferry("send", "topic/model", tmp_path / "empty"), "no .safetensors file")
    assert broker.stats()["channels"] == []


def test_a_folder_or_a_glob_that_is_not_one_model_is_told_what_to_pass(broker, tmp_path):
    for folder, inner in [("pipeline", "unet"), ("models--org--name", "snapshots/607a")]:
        (tmp_path / folder / inner).mkdir(parents=True)
        numbered(tmp_path / folder / inner / "model.safetensors", 1)
        refused(broker.ferry("send", "topic/t", tmp_path / folder), f"{folder}/{inner}\n")
    (tmp_path / "old").mkdir()
    (tmp_path / "old/pytorch_model.bin").touch()
    refused(broker.ferry("send", "topic/t", tmp_path / "old"), "pytorch_model.bin", "save_file()")

    write_folder(tmp_path / "model", LAYERS)
    shards = sorted(tmp_path.glob("model/*.safetensors"))
    refused(broker.ferry("send", "topic/t", *shards), "pass the model's folder", status=2)
    assert broker.stats()["channels"] == []
    ok(broker.ferry("send", "queue/q", *shards))


def test_metadata_from_other_programs_is_kept(broker, build, root, tmp_path):
    source = (root / "client/examples/hello.c").read_text()
    source = source.replace(".count = 1}", '.count = 1, getenv("M"), strlen(getenv("M"))}')
    source = source.replace("    /* The receiver", "    return ferry_flush(sender, deadline);\n/*")
    lib, program = build / "lib", tmp_path / "sender"
    compiler = ["cc", "-xc", "-", "-include", "string.h", f"-I{root}/client/include", "-o", program]
    subprocess.run(
        [*compiler, f"-L{lib}", f"-Wl,-rpath,{lib}", "-ltensorferry"],
        input=source.encode(),
        check=True,
    )
    mixed = '{"metadata": {"a": "1", "b": 2}, "tree": []}'
    for sent, kept in [
        (b"step 7", {"tensorferry.metadata": "step 7"}),
        (b"\xff\x01", {"tensorferry.metadata.hex": "ff01"}),
        (mixed.encode(), {"a": "1", "tensorferry.metadata": mixed}),
    ]:
        subprocess.run([program], env={**os.environb, b"M": sent}, check=True)
        assert "metadata: " in ok(broker.ferry("inspect", "queue/hello"))
        ok(broker.ferry("recv", "queue/hello", "-o", tmp_path / "out"))
        assert contents(tmp_path / "out")[1] == kept


@pytest.mark.gpu
def test_tensors_in_a_gpu_pool_reach_the_file(brokers, tmp_path):
    pools = "[pool.host]\nsize = 256MiB\n[pool.gpu0]\ndevice = cuda:0\nsize = 256MiB"
    near, far = brokers.cluster(2, pools)
    arrays = {"w": noise(12, MIB), "odd": np.arange(3, dtype=np.uint8), "none": noise(0)}
    source = write(tmp_path / "in", arrays, {"format": "pt"})
    ok(near.ferry("send", "topic/t", source, "--device", "cuda:0"))
    assert "cuda:0" in ok(near.ferry("inspect", "topic/t"))
    for broker, *words in [(near, "topic/t"), (far, "topic/t@b0"), (far, "topic/t@b0", "--lazy")]:
        ok(broker.ferry("recv", *words, "-o", tmp_path / "out", "--timeout", 60))
        assert contents(tmp_path / "out") == contents(source)
