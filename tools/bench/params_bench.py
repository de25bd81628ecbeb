"""Summing ResNet-50's worth of gradients over two trainers, against gloo's all-reduce."""

from __future__ import annotations

import multiprocessing
import os
import sys
import time
from collections.abc import Callable

import harness
import torch
import torch.distributed as dist
from brokers import Brokers

import tensorferry
from tensorferry import params

TRAINERS = 2
ELEMENTS = 25_557_032
ROUNDS = 15


def timed(work: Callable[[], object]) -> harness.Measure:
    """Milliseconds until the slower trainer is done."""

    def measure() -> float:
        dist.barrier()
        began = time.perf_counter()
        work()
        seconds = torch.tensor(time.perf_counter() - began)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds) * 1e3

    return measure


def compare(trainer: params.Trainer) -> None:
    ramp = torch.arange(ELEMENTS).remainder_(1021).float()
    lent = trainer.client.empty(ELEMENTS).copy_(ramp + trainer.rank)
    ordinary, result, theirs = lent.clone(), torch.zeros(ELEMENTS), lent.clone()
    trainer.declare({"gradients": lent}, "sum")

    def reduce(source: torch.Tensor, target: torch.Tensor | None) -> None:
        trainer.reduce({"gradients": source}, {"gradients": target})
        trainer.wait()

    sides = [
        lambda: reduce(lent, None),
        lambda: reduce(lent, result),
        lambda: reduce(ordinary, result),
        lambda: dist.all_reduce(theirs),
    ]
    viewed, copied, both, gloo = harness.interleave([timed(side) for side in sides], ROUNDS)
    reduce(lent, None)
    for outcome in result, torch.cat(trainer.view("gradients")):
        if not torch.equal(outcome, 2 * ramp + 1):
            raise RuntimeError("the sum is wrong")
    if trainer.rank == 0:
        harness.report("reduce", "ms", viewed, gloo)
        harness.report("reduce-copied", "ms", copied, gloo, "copied into each trainer's tensor")
        harness.report("reduce-ordinary", "ms", both, gloo, "from and into ordinary tensors")


def train(rank: int, socket: str, meeting: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=TRAINERS)
    with tensorferry.connect(socket) as client, params.join(client=client, timeout=60) as trainer:
        compare(trainer)
    dist.destroy_process_group()


def run() -> None:
    with Brokers() as brokers:
        arguments = brokers.start("[pool.host]\nsize = 1GiB\n").socket, f"{brokers.folder}/meeting"
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=train, args=(rank, *arguments)) for rank in range(TRAINERS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit("a trainer failed")


if __name__ == "__main__":
    harness.main({"reduce": run})
