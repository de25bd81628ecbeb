"""The Python package against torch.multiprocessing.Queue.

One child process serves both sides in turn. A round trip starts from ordinary torch tensors, and
ends with the reply of a receiver that holds them as torch tensors.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import harness
import torch
import torch.multiprocessing
from brokers import Brokers

import tensorferry

ROUNDS = 9
PATIENCE = 120
POOLS = "[pool.host]\nsize = 512MiB\n"
GPU_POOL = "[pool.gpu0]\ndevice = cuda:0\nsize = 1GiB\n"


def tensors_in(value: Any) -> list[torch.Tensor]:
    return list(value.values()) if isinstance(value, dict) else [value]


def each(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: function(tensor) for name, tensor in value.items()}
    return function(value)


def checksum(value: Any) -> float:
    return sum(tensor.double().sum().item() for tensor in tensors_in(value))


def use(value: Any, checks: bool) -> float | None:
    """Read an element of each host tensor, so that mapping it counts. On a GPU that would time the
    switch between the processes' contexts, so there only the checking trip reads."""
    if checks:
        return checksum(value)
    for tensor in tensors_in(value):
        if tensor.is_cuda:
            break
        tensor.view(-1)[0].item()
    return None


def serve(socket: str, orders: Any, requests: Any, replies: Any) -> None:
    torch.set_num_threads(1)
    with tensorferry.connect(socket) as client:
        receiver = client.receiver("mailbox/bench")
        while order := orders.recv():
            side, trips = order
            orders.send("ready")
            for trip in range(trips + 1):
                if side == "ours":
                    with receiver.recv(PATIENCE) as message:
                        value = message.torch(readonly=True)
                        message.reply(use(value, trip == trips))
                else:
                    value = requests.get(timeout=PATIENCE)
                    replies.put(use(value, trip == trips))
                del value


def compare_with_queue(name: str, template: Any, trips: int, baseline_trips: int) -> None:
    torch.set_num_threads(1)
    on_gpu = tensors_in(template)[0].is_cuda
    expected = checksum(template)
    context = torch.multiprocessing.get_context("spawn")
    requests, replies = context.Queue(), context.Queue()
    orders, their_orders = context.Pipe()

    def by_queue(value: Any) -> Any:
        requests.put(value)
        return replies.get(timeout=PATIENCE)

    def by_ferry(value: Any) -> Any:
        with sender.request(value, PATIENCE) as reply:
            return reply.numpy()

    def measure(side: str, make: Callable[[], Any]) -> float:
        trip, count = (by_ferry, trips) if side == "ours" else (by_queue, baseline_trips)
        orders.send((side, count))
        orders.recv()
        seconds = 0.0
        for _ in range(count):
            value = make()
            if on_gpu:
                torch.cuda.synchronize()
            began = time.perf_counter()
            trip(value)
            seconds += time.perf_counter() - began
        received = trip(make())
        assert abs(received - expected) <= 1e-9 * abs(expected), (side, received, expected)
        return seconds / count * 1e6

    def compare(case: str, ours: Callable[[], Any], baseline: Callable[[], Any]) -> None:
        sides = functools.partial(measure, "ours", ours), functools.partial(measure, "", baseline)
        harness.compare(case, "us", ROUNDS, *sides)

    with Brokers() as brokers:
        socket = brokers.start(POOLS + GPU_POOL * on_gpu).socket
        server = context.Process(
            target=serve, args=(socket, their_orders, requests, replies), daemon=True
        )
        server.start()
        their_orders.close()
        with tensorferry.connect(socket) as client:
            sender = client.sender("mailbox/bench")
            fresh = functools.partial(each, torch.clone, template)
            compare(name, fresh, fresh)
            pooled = each(lambda t: client.empty(t.shape, t.dtype, t.device).copy_(t), template)
            shared = each(lambda t: t.clone().share_memory_(), template)
            compare(f"{name}-pool", lambda: pooled, lambda: shared)
        orders.send(None)
        server.join(PATIENCE)


def resnet50(device: str) -> dict[str, torch.Tensor]:
    import torchvision

    parameters = torchvision.models.resnet50().named_parameters()
    return {name: parameter.detach().to(device) for name, parameter in parameters}


def handoff() -> None:
    compare_with_queue("python-handoff", torch.rand(1024), 3000, 200)


def state_dict() -> None:
    compare_with_queue("python-state-dict", resnet50("cpu"), 8, 2)


def gpu() -> None:
    compare_with_queue("python-gpu", torch.rand(16 << 20, device="cuda"), 100, 50)


def gpu_state_dict() -> None:
    compare_with_queue("python-gpu-state-dict", resnet50("cuda"), 20, 4)


if __name__ == "__main__":
    harness.main(
        {
            "python-handoff": handoff,
            "python-state-dict": state_dict,
            "python-gpu": gpu,
            "python-gpu-state-dict": gpu_state_dict,
        }
    )
