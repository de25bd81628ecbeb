"""What can be sent, and that the same comes back."""

import array
import collections
import ctypes
import gc
import json
import math
import random

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorferry


@pytest.fixture
def carry(ends):
    sender, receiver = ends()

    def send_and_receive(value, view="numpy"):
        sender.send(value, 10)
        with receiver.recv(10) as message:
            return getattr(message, view)()

    return send_and_receive


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, dict):
        assert list(got) == list(sent)
        for key in sent:
            assert_same(got[key], sent[key])
    elif isinstance(sent, (list, tuple)):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, np.ndarray):
        np.testing.assert_array_equal(got, sent, strict=True)
    else:
        assert repr(got) == repr(sent)


def test_a_copied_message_and_a_draft_arrive_and_views_outlive_everything(broker):
    with tensorferry.connect() as client:
        sender = client.sender("queue/rollouts")
        sender.send({"obs": np.arange(6).reshape(2, 3), "logits": torch.ones(4)}, timeout=5)
        draft = client.draft({"obs": ((64, 3, 84, 84), "uint8")})
        draft.numpy()["obs"][:] = 7
        sender.send(draft)
        receiver = client.receiver("queue/rollouts")
        with receiver.recv(timeout=5) as message:
            tensors = message.torch()
        with receiver.recv(timeout=5) as message:
            arrays = message.numpy()
        with pytest.raises(TimeoutError):
            receiver.recv(timeout=0.01)
    broker.stop()
    gc.collect()
    assert tensors["obs"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert torch.equal(tensors["logits"], torch.ones(4))
    assert arrays["obs"].shape == (64, 3, 84, 84) and (arrays["obs"] == 7).all()


def test_numpy_dtypes_and_odd_shapes_are_kept(carry):
    dtypes = [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn]
    shapes = [(), (0,), (3,), (2, 0, 3), (1, 2, 3)]
    sent = {
        f"{np.dtype(dtype)}{shape}": np.arange(math.prod(shape)).astype(dtype).reshape(shape)
        for dtype in dtypes
        for shape in shapes
    }
    assert_same(carry(sent), sent)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_torch_dtypes_are_kept_bit_for_bit(carry):
    names = """uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
        complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
        float8_e8m0fnu float4_e2m1fn_x2"""
    bits = torch.randint(256, (3, 32), dtype=torch.uint8)
    sent = {name: bits.view(getattr(torch, name)) for name in names.split()} | {"bool": bits > 99}
    got = carry(sent, "torch")
    for name, tensor in sent.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(got[name].view(torch.uint8), tensor.view(torch.uint8))


def test_strided_arrays_arrive_with_the_same_values(carry):
    base = np.arange(120.0).reshape(4, 5, 6)
    frozen = base.copy()
    frozen.flags.writeable = False
    records = np.zeros(5, [("flag", "u1"), ("value", "f4")])
    records["value"] = range(5)
    sent = {
        "transposed": base.T,
        "sliced": base[1:, ::2, 3:5],
        "reversed": base[::-1, :, ::-2],
        "broadcast": np.broadcast_to(base[0, 0], (3, 4, 6)),
        "windows": np.lib.stride_tricks.sliding_window_view(base[0, 0], 3),
        "read-only": frozen,
        "unaligned field": records["value"],
    }
    assert_same(carry(sent), sent)
    assert_same(carry(base.astype(">f8")), base)


def test_random_views_arrive_with_the_same_values(carry):
    rng = random.Random(22)
    for _ in range(200):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 5))]
        view = np.arange(math.prod(shape)).astype(rng.choice("bhfdD")).reshape(shape)
        view = view.transpose(rng.sample(range(len(shape)), len(shape)))
        view = view[
            tuple(slice(rng.choice([None, 1]), None, rng.choice([1, 2, -1])) for _ in shape)
        ]
        assert_same(carry(view), view)


def test_torch_views_and_parameters_arrive_with_the_same_values(carry):
    base = torch.randn(2, 3, 4, 5)
    waves = torch.randn(4, dtype=torch.complex64)
    sent = {
        "permuted": base.permute(3, 1, 0, 2),
        "channels last": base.contiguous(memory_format=torch.channels_last),
        "sliced": base[1, :, 1::2],
        "expanded": base[0, 0, :, :1].expand(4, 7),
        "parameter": torch.nn.Parameter(base),
        "result": torch.ones(3, requires_grad=True) * 2,
        "waves": waves,
        "conjugate": waves.conj(),
        "negative": waves.conj().imag,
    }
    got = carry(sent, "torch")
    for name, tensor in sent.items():
        assert torch.equal(got[name], tensor.detach().resolve_conj().resolve_neg()), name


def test_tied_weights_go_once_under_both_names(ends):
    sender, receiver = ends()
    model = torch.nn.Sequential(torch.nn.Embedding(3072, 3072), torch.nn.Linear(3072, 3072, False))
    model[1].weight = model[0].weight
    sender.send(model.state_dict(), 10)  # Twice its 36 MiB would not fit in the pool.
    got = receiver.recv(10).torch()
    assert type(got) is collections.OrderedDict
    assert got["0.weight"].data_ptr() == got["1.weight"].data_ptr()
    assert torch.equal(got["1.weight"], model[0].weight)


def test_different_views_of_one_storage_are_not_taken_for_ties(carry):
    base = np.arange(16, dtype=np.int32).reshape(4, 4)
    sent = {"a": base, "b": base.T, "c": base[:2], "d": base.view(np.float32), "e": base.ravel()}
    assert_same(carry(sent), sent)


ONE = np.ones(2)


@pytest.mark.parametrize(
    "value",
    [
        [None, {}, [], (), ONE, "", b"", bytearray(b"x"), b"\0\xff" * 5000],
        [True, 1, 1.0, -0.0, 2**200, -(2**63), math.inf, math.nan, 1 - 2j, "é\0\ud800\n"],
        {"a": {"b": ONE, 1: ONE * 2, "1": ONE * 3}, "a.b": ONE * 4, "a.b#2": ONE * 5},
        {(1, "x"): ONE, None: 1, 2.5: 2, b"k": 3, "tensor": {"tensor": "tensor"}, "": ONE},
        collections.OrderedDict(z=ONE, a=collections.OrderedDict(y=1, b=(ONE,))),
    ],
)
def test_structure_comes_back(carry, value):
    assert_same(carry(value), value)
    for item in value.values() if isinstance(value, dict) else value:
        assert_same(carry(item), item)


def test_an_optimizer_resumes_from_its_sent_state(carry):
    model = torch.nn.Linear(3, 2)
    optimizer, other = (torch.optim.AdamW(model.parameters(), lr=lr) for lr in (0.5, 0.1))
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    other.load_state_dict(carry(optimizer.state_dict(), "torch"))
    torch.testing.assert_close(other.state_dict()["state"], optimizer.state_dict()["state"])
    assert other.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]


def test_buffers_scalars_and_any_dlpack_are_taken(carry):
    class Foreign:
        def __dlpack__(self, stream=None):
            return np.arange(3).__dlpack__()

    sent = [
        array.array("d", [1, 2]),
        memoryview(b"abcdef")[::-2],
        (ctypes.c_int16 * 2 * 2)((1, 2), (3, 4)),
        Foreign(),
    ]
    expected = [
        np.array([1.0, 2.0]),
        np.frombuffer(b"fdb", np.uint8),
        np.array([[1, 2], [3, 4]], np.int16),
        np.arange(3),
    ]
    assert_same(carry(sent), expected)
    assert_same(carry([np.float32(0.5), np.int8(3), np.bool_(True)]), [0.5, 3, True])
    assert_same(np.from_dlpack(carry(ONE, "dlpack")), ONE)


def endless():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: {"a": [object()]}, TypeError, "'a.0' is a object, and nothing is pickled"),
        (lambda: {frozenset(): 1}, TypeError, "a key must be"),
        (lambda: torch.nn.Linear(1, 1), TypeError, "use its state_dict"),
        (lambda: np.datetime64(1, "ns"), TypeError, "datetime64"),
        (endless, ValueError, "contains itself"),
        (lambda: {"a\0b": ONE}, ValueError, "cannot name a tensor"),
        (lambda: {"n" * 5000: ONE}, tensorferry.Error, "4095"),
        (lambda: {"words": np.array(["a"])}, ValueError, "'words'.*dtype"),
        (lambda: {"things": np.array([None])}, ValueError, "'things'.*dtype"),
        (lambda: np.ones(2, np.longdouble), ValueError, "dtype"),
        (lambda: np.ma.masked_equal([1, 2], 1), ValueError, "mask"),
        (lambda: np.ones((1,) * 33), ValueError, "32 dimensions"),
        (lambda: {"s": torch.eye(2).to_sparse()}, ValueError, "'s'.*dense"),
        (lambda: {"m": torch.ones(2, device="meta")}, ValueError, "'m'.*meta"),
        (lambda: np.broadcast_to(ONE, (1 << 30, 2)), tensorferry.Error, "size"),
    ],
)
def test_what_cannot_be_sent_is_named_and_nothing_goes(ends, make, error, words):
    sender, receiver = ends()
    with pytest.raises(error, match=words):
        sender.send(make(), 10)
    sender.send("next")
    assert receiver.recv(10).numpy() == "next"


def test_a_false_description_is_an_error(client, ends):
    sender, receiver = ends()
    lies = [{"tensor": "absent"}, {"eval": "1"}, {"dict": 3}, {"bytes": "absent"}, {}]
    for lie in lies:
        sender.send({"x": ONE}, metadata=json.dumps({"python": lie}).encode())
        with receiver.recv(10) as message, pytest.raises(tensorferry.Error, match="description"):
            message.numpy()
    for opaque in (b"\xff\0", b"{" * 10, b'{"a":' * 100_000):
        sender.send({"x": ONE}, metadata=opaque)
        message = receiver.recv(10)
        assert_same(message.numpy(), {"x": ONE})
        assert (message.metadata, message.raw_metadata()) == ({}, opaque)


def test_flat_dicts_pass_to_and_from_the_command_line(broker, ends, tmp_path):
    sender, receiver = ends("queue/files")
    sent, file = {"layer.weight": np.eye(3, dtype=np.float32)}, tmp_path / "model.safetensors"
    sender.send(sent, metadata={"step": "7"})
    receiver.close()
    assert broker.ferry("recv", "queue/files", "--output", file, "--timeout", 30).returncode == 0
    assert_same(safetensors.numpy.load_file(file), sent)
    assert broker.ferry("send", "queue/files", file).returncode == 0
    with sender.client.receiver("queue/files").recv(10) as message:
        assert_same(message.numpy(), sent)
        assert message.metadata == {"step": "7"}


def test_a_hundred_thousand_tensors(carry):
    rows = np.arange(100_000).reshape(-1, 1)
    got = carry({str(i): row for i, row in enumerate(rows)})
    assert np.array_equal(list(got.values()), rows)


@pytest.mark.parametrize("kind", ["mailbox", "queue", "topic"])
def test_values_cross_brokers(brokers, kind):
    here, there = brokers.cluster(2)
    sent = {"big": np.arange(1 << 20), "rest": [b"abc", 1, ONE]}
    with tensorferry.connect(here.socket) as near, tensorferry.connect(there.socket) as far:
        receiver = far.receiver(f"{kind}/x")
        near.ping("b1", 30)
        near.sender(f"{kind}/x@b1", timeout=30).send(sent, 30)
        assert_same(receiver.recv(30).numpy(), sent)
        assert near.stats("b1", 30)["peers"][0]["bytes_in"] >= 8 << 20


def test_any_description_gives_a_value_or_an_error_that_says_so(ends, full):
    """A sender in another language may write anything under the key "python"."""
    sender, receiver = ends()
    chance = random.Random(9)
    tags = ["tensor", "flat", "dict", "ordered", "tuple", "bytes", "bytearray", "hex", "int"]
    tags += ["float", "complex", "unknown"]
    leaves = ["x", "y", "", "ordered", "ff", "0x1p99999", "\0", "\ud800", None, True, -1, 1.5, {}]

    def describe(depth):
        shape = chance.randrange(4 if depth else 1)
        if shape == 0:
            return chance.choice(leaves)
        if shape == 1:
            return [describe(depth - 1) for _ in range(chance.randrange(4))]
        return {chance.choice(tags): describe(depth - 1) for _ in range(shape - 1)}

    texts = [json.dumps(describe(4)) for _ in range(50_000 if full else 2000)]
    texts += ["[" * depth + "]" * depth for depth in (400, 900, 100_000)] + ["1" * 10_000]
    outcomes = collections.Counter()
    for text in texts:
        sender.send({"x": np.arange(3)}, 10, metadata=f'{{"python":{text}}}'.encode())
        with receiver.recv(10) as message:
            try:
                message.numpy()
                outcomes["value"] += 1
            except tensorferry.Error as error:
                assert "does not fit its own description" in str(error), text
                outcomes["error"] += 1
    assert min(outcomes["value"], outcomes["error"]) > len(texts) / 10
