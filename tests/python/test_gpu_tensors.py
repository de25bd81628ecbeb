"""CUDA tensors of torch, CuPy and JAX, through a broker that has a GPU pool."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import tensorferry
from tensorferry.torch import pool_allocator

pytestmark = pytest.mark.gpu
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
SLOW = 200_000_000
"""Cycles for torch.cuda._sleep: long enough for whatever ignores a stream to overtake it."""


@pytest.fixture(scope="module")
def gpu_broker():
    with tensorferry.local_broker("256MiB", "1GiB") as started:
        yield started


@pytest.fixture
def client(gpu_broker):
    with tensorferry.connect(gpu_broker.socket) as connected:
        yield connected


@pytest.fixture
def pair(ends, request):
    return lambda kind="queue", **options: ends(
        f"{kind}/{id(request)}{os.urandom(4).hex()}", **options
    )


@pytest.mark.parametrize("kind", ["mailbox", "queue", "topic"])
def test_cuda_tensors_arrive_on_the_gpu(pair, kind):
    sender, receiver = pair(kind)
    base = torch.randn(64, 33, device="cuda")
    sent = {
        "plain": base,
        "tied": base,
        "strided": base.T[::2],
        "broadcast": base[:1].expand(5, 33),
        "bf16": base.bfloat16(),
        "scalar": base[0, 0],
        "empty": base[:0],
        "host": torch.arange(5),
    }
    sender.send(sent, 30)
    with receiver.recv(30) as message:
        torch.testing.assert_close(message.torch(), sent, rtol=0, atol=0)
        on_host = {name: tensor.cpu() for name, tensor in sent.items()}
        torch.testing.assert_close(message.torch("cpu"), on_host, rtol=0, atol=0)


def test_without_a_gpu_pool_they_go_through_the_host():
    sent = torch.randn(1 << 20, device="cuda")
    with tensorferry.local_broker("64MiB"), tensorferry.connect() as client:
        client.sender("queue/q").send(sent, 30)
        with client.receiver("queue/q").recv(30) as message:
            assert np.array_equal(message.numpy(), sent.cpu().numpy())
            assert torch.equal(message.torch("cuda"), sent)
        with pytest.raises(tensorferry.Error, match="gpu_pool"), pool_allocator(client):
            pass


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("use", ["own", "merged"])
def test_sending_and_reading_follow_the_current_stream(client, pair, device, use):
    sender, receiver = pair()
    source, target = torch.zeros(2, 1 << 20, device="cuda")
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    client.configure_stream(stream, host_to_device=use, device_to_host=use, device_to_device=use)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SLOW)
        sender.send(client.pack(source.fill_(1), device=device), 30)
        source.fill_(2)
        with receiver.recv(30) as message:
            assert (message.numpy() == 1).all()
            torch.cuda._sleep(SLOW)
            target.fill_(3)
            message.read_into(target)
        assert (target == 1).all()


def test_a_draft_is_sent_after_the_kernel_that_writes_it(client, pair):
    sender, receiver = pair("mailbox")
    draft = client.draft({"x": (1 << 20, "float32")}, device="cuda")
    view = draft.torch()["x"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        view.fill_(1)
        sender.send(draft, 30)
    assert (receiver.recv(30).numpy()["x"] == 1).all()


def test_memory_is_kept_while_a_kernel_reads_it(client, pair):
    sender, receiver = pair("mailbox")
    pooled = client.empty(1 << 20, torch.float32, "cuda").fill_(1)
    loan = sender.lend(pooled, 30)
    with torch.cuda.stream(torch.cuda.Stream()), receiver.recv(30) as message:
        view = message.torch(readonly=True)
        torch.cuda._sleep(SLOW)
        total = view.sum()
        del view
    loan.reclaim(30)
    pooled.zero_()
    torch.cuda.synchronize()
    assert total == 1 << 20


def test_a_subscribers_write_on_the_gpu_is_its_own(client):
    first, second = client.receiver("topic/own"), client.receiver("topic/own")
    client.sender("topic/own").send(torch.zeros(1000, device="cuda"), 30)
    assert first.recv(30).torch().add_(1).all()
    assert not second.recv(30).torch(readonly=True).any()


def test_host_tensors_land_on_the_gpu(pair):
    sent = torch.randn(1000)
    for options in ({"device": "cuda"}, {}):
        sender, receiver = pair(**options)
        sender.send(sent, 30)
        with receiver.recv(30) as message:
            if not options:
                message.land("cuda")
                message.synchronize(30)
            assert torch.equal(message.torch(), sent.cuda())


def test_a_host_copy_follows_the_stream_that_wrote_the_view(pair):
    sender, receiver = pair()
    sender.send(torch.zeros(1000, device="cuda").fill_(1), 30)
    with receiver.recv(30) as message, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        message.torch().fill_(2)
        assert (message.numpy() == 2).all()


def test_the_allocator_puts_a_model_in_the_pool(client, pair):
    sender, receiver = pair("mailbox")
    with pool_allocator(client):
        model = torch.nn.Linear(256, 256).cuda()
        lent = torch.ones(1 << 20, device="cuda")
    model(torch.randn(4, 256, device="cuda")).sum().backward()
    assert client.is_lendable(model.state_dict()) and not client.is_lendable(model.weight.grad)
    sender.send(model.state_dict(), 30)
    got = receiver.recv(30).torch(readonly=True)
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(got["weight"], model.weight)  # The same memory, so it has the step too.

    sender.send(lent, 30)
    lent.data = torch.empty(0, device="cuda")
    with pool_allocator(client):
        successor = torch.zeros(1 << 20, device="cuda")
    assert receiver.recv(30).torch(readonly=True).all() and not successor.any()


def test_cupy_arrays_go_and_come_on_their_stream(pair):
    cupy = pytest.importorskip("cupy")
    sender, receiver = pair()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        sent = cupy.arange(1 << 20, dtype="float32").reshape(1024, 1024)
        sender.send({"plain": sent, "reversed": sent[::-1, ::2]}, 30)
        expected = sent.get()
        sent.fill(0)
        with receiver.recv(30) as message:
            got = message.dlpack(cupy.from_dlpack, stream=stream)
            message.read_into({"plain": sent}, strict=False)
        assert np.array_equal(got["reversed"].get(), expected[::-1, ::2])
        assert np.array_equal(sent.get(), expected)


def test_jax_arrays_go_and_come(pair):
    jax = pytest.importorskip("jax")
    sender, receiver = pair()
    tree = {"w": jax.numpy.arange(4096.0).reshape(64, 64) * 2, "b": [jax.numpy.ones(3, "bfloat16")]}
    sender.send(tree | {"torch": torch.ones(2, device="cuda")}, 30)
    with receiver.recv(30) as message:
        assert {tensor.device for tensor in message.tensors} == {"cuda:0"}
        got = message.dlpack(jax.dlpack.from_dlpack, readonly=True)
        with pytest.raises(tensorferry.InvalidArgument, match="JAX"):
            message.read_into(tree, strict=False)
    assert got.pop("torch").sum() == 2 and got["w"].devices() == tree["w"].devices()
    assert jax.tree.all(jax.tree.map(jax.numpy.array_equal, got, tree))


def test_a_process_may_exit_with_a_send_in_flight_and_a_model_in_the_pool(gpu_broker, client):
    source = f"""if True:
        import torch, tensorferry, tensorferry.torch
        client = tensorferry.connect({gpu_broker.socket!r})
        with tensorferry.torch.pool_allocator(client):
            pooled = torch.zeros(1000, device="cuda")
        sender = client.sender("queue/exit")
        sender.send(pooled)
        pooled.fill_(1).add(1)  # Loading these kernels would wait for the sleep.
        torch.cuda._sleep({20 * SLOW})
        sender.send({{"lent": pooled.fill_(1), "copied": pooled + 1}})
    """
    subprocess.run([sys.executable, "-c", source], check=True, timeout=120)
    receiver = client.receiver("queue/exit")
    receiver.recv(30).release()
    got = receiver.recv(30).torch()
    assert (got["lent"] == 1).all() and (got["copied"] == 2).all()
