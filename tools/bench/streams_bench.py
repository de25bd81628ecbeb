"""Threads that serve ResNet-50 from host memory to host memory, on one stream group or several."""

from __future__ import annotations

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, get_args

import harness
import torch
import torchvision
from brokers import Brokers

import tensorferry

Use = Literal["auto", "own", "merged"]

THREADS = 4
REQUESTS = 40
ROUNDS = 5


class Server:
    """One thread's channels and CUDA graph. It sends itself each request and awaits the answer."""

    def __init__(self, client: tensorferry.Client, model: torch.nn.Module, number: int) -> None:
        self.requests = client.receiver(f"mailbox/requests-{number}")
        self.answers = client.receiver(f"mailbox/answers-{number}")
        self.ask = client.sender(f"mailbox/requests-{number}")
        self.answer = client.sender(f"mailbox/answers-{number}")
        self.image = torch.randn(1, 3, 224, 224).numpy()
        self.input = torch.from_numpy(self.image).cuda()
        self.graph = torch.cuda.CUDAGraph()

        # A stream for each capture, or the graphs would share cuBLAS's workspace.
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.no_grad(), torch.cuda.stream(stream):
            self.expected = model(self.input).cpu()
            with torch.cuda.graph(self.graph, stream=stream):
                self.output = model(self.input)

    def serve(self, stream: torch.cuda.Stream) -> None:
        with torch.cuda.stream(stream):
            self.input.zero_()
            for _ in range(REQUESTS):
                self.ask.send({"image": self.image})
                with self.requests.recv() as request:
                    request.read_into({"image": self.input})
                self.graph.replay()
                self.answer.send({"logits": self.output})
                with self.answers.recv() as answer:
                    logits = answer.numpy()["logits"].copy()
        torch.testing.assert_close(torch.from_numpy(logits), self.expected, rtol=1e-2, atol=1e-2)


def gpu_streams() -> None:
    model = torchvision.models.resnet50().eval().cuda()
    with (
        Brokers() as brokers,
        tensorferry.connect(brokers.start().socket) as client,
        ThreadPoolExecutor(THREADS) as threads,
    ):
        servers = [Server(client, model, number) for number in range(THREADS)]
        streams = [torch.cuda.Stream() for _ in servers]

        def measure(groups: int, use: Use) -> float:
            for stream in streams:
                client.configure_stream(
                    stream, host_to_device=use, device_to_host=use, device_to_device=use
                )
            began = time.perf_counter()
            list(threads.map(Server.serve, servers, streams[:groups] * (THREADS // groups)))
            return THREADS * REQUESTS / (time.perf_counter() - began)

        plans = [(groups, use) for use in get_args(Use) for groups in (1, 2, 4)]
        sides = [functools.partial(measure, *plan) for plan in plans]
        samples = dict(zip(plans, harness.interleave(sides, ROUNDS), strict=True))

    baseline = samples.pop((1, "auto"))
    for (groups, use), ours in samples.items():
        suffix = "" if (groups, use) == (4, "auto") else f"-{groups}-{use}"
        harness.report(f"gpu-streams{suffix}", "requests/s", ours, baseline)


if __name__ == "__main__":
    harness.main({"gpu-streams": gpu_streams})
