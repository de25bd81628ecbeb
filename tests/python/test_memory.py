"""Who sees a write, when memory comes back, and reading into tensors that exist."""

import threading

import numpy as np
import pytest
import torch

import tensorferry
from tensorferry import Error, InvalidArgument, Shard


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_subscribers_write_is_its_own(client):
    receivers = [client.receiver("topic/w") for _ in range(4)]
    client.sender("topic/w").send(torch.zeros(5000))
    first, second, third, fourth = (receiver.recv(10) for receiver in receivers)
    first.torch().add_(1)
    second.numpy(writable=True)[:] += 2
    with pytest.raises(ValueError, match="read-only"):
        third.numpy()[0] = 3
    with pytest.raises(ValueError, match="WRITEABLE"):
        third.numpy().flags.writeable = True
    torch.from_numpy(fourth.numpy()).add_(4)
    late = client.receiver("topic/w").recv(10)
    sums = [message.torch().sum().item() for message in (first, second, third, late)]
    assert sums == [5000, 10000, 0, 0]


def test_a_redelivery_does_not_see_a_write(ends):
    sender, receiver = ends()
    sender.send(torch.zeros(8))
    with pytest.raises(ZeroDivisionError), receiver.recv(10) as message:
        changed = message.torch(readonly=True).fill_(1)
        raise ZeroDivisionError
    again = receiver.recv(10)
    assert again.deliveries == 2 and not again.torch().any() and changed.all()


def test_a_gift_to_a_mailbox_is_plainly_writable(ends):
    sender, receiver = ends("mailbox/m")
    sender.send(np.zeros(4))
    message = receiver.recv(10)
    assert message.is_writable
    array = message.numpy()
    message.torch().add_(1)
    array += 1
    assert message.torch().tolist() == [2] * 4


def test_a_draft_is_not_copied_and_is_given_away(client, ends):
    sender, receiver = ends("mailbox/m")
    draft = client.draft({"x": (3, np.float32), "y": ([2, 2], torch.int8, "cpu")})
    kept = draft.torch()["x"].fill_(1)
    sender.send(draft)
    got = receiver.recv(10).numpy()
    kept += 1
    assert got["x"].tolist() == [2] * 3 and got["y"].dtype == np.int8
    assert not got["x"].flags.writeable
    with pytest.raises(Error, match="lend"):
        sender.send(draft)


def test_a_failed_send_leaves_the_draft(client):
    draft = client.draft({"x": (1, "int64")})
    draft.fill({"x": np.array([5])})
    sender = client.sender("mailbox/late")
    with pytest.raises(TimeoutError):
        sender.send(draft, timeout=0.01)
    receiver = client.receiver("mailbox/late")
    sender.send(draft, 10)
    assert receiver.recv(10).numpy()["x"] == 5


@pytest.mark.parametrize("channels", [["mailbox/a"], ["queue/a"], ["mailbox/a", "queue/b"]])
def test_a_loan_comes_back_with_the_last_view(client, ends, channels):
    pairs = [ends(channel) for channel in channels]
    draft = client.draft({"x": (4, "float32")})
    for step in range(3):
        draft.fill({"x": torch.full((4,), step, dtype=torch.bfloat16)}, cast=True)
        for sender, _ in pairs:
            sender.lend(draft)
        with pytest.raises(Error, match="reclaim"):
            draft.numpy()
        views = [receiver.recv(10).torch()["x"] for _, receiver in pairs]
        while views:
            with pytest.raises(TimeoutError):
                draft.reclaim(0.01)
            assert views.pop().tolist() == [step] * 4
        draft.reclaim(10)


def test_pool_tensors_are_lent(client, ends):
    sender, receiver = ends("mailbox/m")
    pooled = client.empty((4, 1000), torch.float32).zero_()
    array = client.empty(3, np.longlong)
    array[:] = 0
    assert client.is_lendable([pooled[1], array]) and not client.is_lendable(pooled[:, 1])
    assert not client.is_lendable([array, array.copy()])
    loan = sender.lend({"row": pooled[1], "column": pooled[:, 1], "array": array})
    sender.send(client.pack(pooled, copy=True))
    message, copy = receiver.recv(10), receiver.recv(10).numpy()
    got = message.numpy()
    assert not message.is_writable and not message.is_partial
    pooled += 1
    array += 1
    assert got["row"].all() and got["array"].all() and not got["column"].any() and not copy.any()
    message.torch()["row"].add_(1)
    assert (pooled == 1).all()
    del got, message
    loan.reclaim(10)


def test_a_dropped_pool_tensor_stays_until_its_loan_is_back(client, ends):
    sender, receiver = ends()
    sender.send(client.empty(40 << 20, "uint8").fill_(3))
    with pytest.raises(TimeoutError):
        client.empty(40 << 20, "uint8", timeout=0.05)
    assert (receiver.recv(10).numpy() == 3).all()
    assert client.empty(40 << 20, "uint8", timeout=10).shape == (40 << 20,)


def test_all_memory_returns_with_the_last_view(broker, assert_memory_returns):
    def work():
        with tensorferry.connect() as client:
            receiver, sender = client.receiver("queue/q"), client.sender("queue/q")
            sender.send({"nested": [client.empty(1 << 20).fill_(1), b"bytes"]})
            client.draft({"unsent": (1 << 20, "uint8")}).torch()
            with receiver.recv(10) as message:
                message.numpy()
                message.dlpack()["nested"][0].__dlpack__(max_version=(1, 0))
                return message.torch()["nested"][0][5:]

    view = work()
    assert broker.stats()["pools"][0]["used_bytes"] >= 4 << 20 and view.all()
    del view
    assert_memory_returns()


def test_a_parameter_may_get_new_data_while_it_is_sent(ends):
    sender, receiver = ends("mailbox/m")
    parameter, is_over = torch.nn.Parameter(torch.ones(9 << 20)), threading.Event()

    def replace():
        while not is_over.is_set():
            parameter.data = torch.ones(9 << 20)  # So large that freeing it unmaps it.

    replacer = threading.Thread(target=replace)
    replacer.start()
    try:
        for _ in range(20):
            sender.send(parameter, 30)
            assert receiver.recv(30).numpy()[::1024].all()
    finally:
        is_over.set()
        replacer.join()


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))


def test_read_into_a_model(ends):
    sender, receiver = ends()
    source, target = network(), network()
    source(torch.randn(5, 4))
    stale = target(torch.randn(5, 4, requires_grad=True)).sum()
    sender.send({"model": source.state_dict(), "step": 3, "note": b"hello"})
    receiver.recv(10).read_into({"model": target.state_dict()})
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"c": np.zeros(1)}, "the message lacks 'c'"),
        ({"b": None}, "the target lacks 'b'"),
        ({"b": np.zeros((3, 2), "f")}, r"'b' has the shape \(2, 3\).*\(3, 2\)"),
        ({"b": torch.zeros(2, 3).half()}, "'b' is float32.*float16"),
        ({"b": np.frombuffer(bytes(24), "f").reshape(2, 3)}, "'b' is read-only"),
        ({"b": torch.zeros(3).expand(2, 3)}, "'b' is broadcast"),
        ({"b": Shard(np.zeros((2, 2), "f"), (2, 3), (0, 2))}, "b"),
    ],
)
def test_a_wrong_target_is_refused_before_anything_is_written(ends, change, words):
    sender, receiver = ends()
    sender.send({"a": np.ones(2), "b": np.ones((2, 3), "f")})
    target = {"a": np.zeros(2), "b": np.zeros((2, 3), "f"), **change}
    with pytest.raises(InvalidArgument, match=words):
        receiver.recv(10).read_into(target)
    assert not target["a"].any()


def test_some_tensors_regions_and_other_dtypes_can_be_read(client, ends):
    sender, receiver = ends()
    values = torch.arange(12.0).reshape(3, 4)
    sender.send(client.pack({"a": values, "b": values + 1, "n": values.long()}, dtype="bfloat16"))
    message = receiver.recv(10)
    assert [tensor.dtype for tensor in message.tensors] == ["bfloat16", "bfloat16", "int64"]
    target = {"a": torch.zeros(4, 3).T, "n": Shard(np.zeros((2, 2), int), (3, 4), (1, 2))}
    message.read_into(target, strict=False, cast=True)
    assert torch.equal(target["a"], values) and target["n"].tensor.tolist() == [[6, 7], [10, 11]]


def test_a_lazy_receiver_fetches_only_what_it_reads(brokers):
    here, there = brokers.cluster(2)
    sent = {"wanted": torch.randn(1 << 16), "other": torch.randn(4 << 20), "tag": b"x" * 9000}
    with tensorferry.connect(here.socket) as near, tensorferry.connect(there.socket) as far:
        near.sender("topic/t").send(sent)
        with far.receiver("topic/t@b0", lazy=True, timeout=30).recv(30) as message:
            assert message.is_partial and not any(tensor.is_local for tensor in message.tensors)
            assert message.find("other").shape == (4 << 20,) and message.find("absent") is None
            wanted = torch.empty(1 << 16)
            message.read_into({"wanted": wanted}, 30, strict=False)
            assert torch.equal(wanted, sent["wanted"])
            assert far.stats()["peers"][0]["bytes_in"] < 1 << 20
            whole = message.torch(timeout=30)
        assert torch.equal(whole["other"], sent["other"]) and whole["tag"] == sent["tag"]


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"x": ((2,), "float99")}, "not one of the dtypes"),
        ({"x": ((-1,), "uint8")}, "x"),
        ({"x": ((2,), "uint8", "tpu")}, "no device"),
        ({"x": np.ones(2)}, "pack"),
        ({3: ((2,), "uint8")}, "cannot name"),
    ],
)
def test_a_wrong_draft_is_refused(client, shapes, words):
    with pytest.raises(Error, match=words):
        client.draft(shapes)
