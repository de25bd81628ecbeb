"""Four trainers on one GPU: what each way of exchanging gradients adds to a training step.

Every side is its own copy of the model in the same four processes, and the sides take turns.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import harness
import torch
import torch.distributed as dist
import torchvision
from brokers import Brokers
from torch.nn.parallel import DistributedDataParallel

import tensorferry
from tensorferry import params

TRAINERS = 4
BATCH, IMAGE = 20, 224
ROUNDS, STEPS, GLOO_STEPS = 4, 8, 2
POOLS = "[pool.host]\nsize = 8GiB\n[pool.gpu0]\ndevice = cuda:0\nsize = 8GiB\n"
DEVICE = "cuda:0"
PLACEMENTS = {"host": "cpu", "gpu": DEVICE}


def small_vgg() -> torch.nn.Module:
    model = torchvision.models.vgg16()
    for index, sizes in (0, (512 * 7 * 7, 512)), (3, (512, 512)), (6, (512, 1000)):
        model.classifier[index] = torch.nn.Linear(*sizes)
    return model


MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    "train-vgg-small": small_vgg,
    "train-resnet50": torchvision.models.resnet50,
    "train-googlenet": lambda: torchvision.models.googlenet(aux_logits=False, init_weights=False),
    "train-vgg16": torchvision.models.vgg16,
}


def idle_hook(state: None, bucket: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


idle_hook.__annotations__.clear()  # DDP refuses annotations that are text.


class Side:
    """A copy of the model with its optimizer. `hook` is None for DDP's own all-reduce."""

    def __init__(self, model: torch.nn.Module, uses_ddp: bool, hook: Any, steps: int = STEPS) -> None:
        self.model, self.steps = copy.deepcopy(model), steps
        if uses_ddp:
            self.model = DistributedDataParallel(
                self.model, broadcast_buffers=False, gradient_as_bucket_view=True, init_sync=False
            )
            if hook:
                self.model.register_comm_hook(*hook)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4, momentum=0.9)
        self.images = torch.randn(BATCH, 3, IMAGE, IMAGE, device=DEVICE)
        self.labels = torch.randint(1000, (BATCH,), device=DEVICE)
        self.phases = [0.0] * 3

    def measure(self) -> float:
        """Milliseconds a step, until the slowest trainer's GPU work is done."""
        self.phases = [0.0] * 3
        dist.barrier()
        began = time.perf_counter()
        for _ in range(self.steps):
            marks = [time.perf_counter()]
            self.optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(self.model(self.images), self.labels)
            marks.append(time.perf_counter())
            loss.backward()
            marks.append(time.perf_counter())
            self.optimizer.step()
            marks.append(time.perf_counter())
            for phase in range(3):
                self.phases[phase] += (marks[phase + 1] - marks[phase]) * 1e3 / self.steps
        loss.item()
        seconds = torch.tensor(time.perf_counter() - began)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds) * 1e3 / self.steps

    def check_agreement(self) -> None:
        """The trainers saw different images, so only a working exchange keeps them alike."""
        sums = torch.stack([p.detach().double().sum() for p in self.model.parameters()]).cpu()
        first = sums.clone()
        dist.broadcast(first, 0)
        if not torch.equal(sums, first):
            raise RuntimeError("the trainers' parameters differ")


def compare(case: str, trainers: dict[str, params.Trainer]) -> None:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = MODELS[case]()
    torch.manual_seed(1 + dist.get_rank())
    sides = {place: Side(model, True, (t, params.ddp_hook)) for place, t in trainers.items()}
    sides["ddp-alone"] = Side(model, True, (None, idle_hook))
    sides["gloo"] = Side(model, True, None, GLOO_STEPS)
    sides["none"] = Side(model, False, None)
    measured = harness.interleave([side.measure for side in sides.values()], ROUNDS)
    samples = dict(zip(sides, measured, strict=True))
    for place in trainers:
        sides[place].check_agreement()
    if dist.get_rank() != 0:
        return
    for name, side in sides.items():
        phases = ", ".join(f"{phase:.1f}" for phase in side.phases)
        step = statistics.median(samples[name])
        print(f"{case} {name}: {step:.1f} ms; CPU in forward, backward, step: {phases}", file=sys.stderr)
    best = min(trainers, key=lambda place: statistics.median(samples[place]))
    harness.report(case, "ms", samples[best], samples["none"], f"servers on the {best}")
    notes = {place: f"servers on the {place}" for place in trainers}
    notes["ddp-alone"] = "DDP with a hook that exchanges nothing: the most that any hook can reach"
    notes["gloo"] = "DDP over gloo, in place of tensorferry"
    for name, note in notes.items():
        harness.report(f"{case}-{name}", "ms", samples[name], samples["none"], note)


def train(rank: int, cases: Sequence[str], socket: str, meeting: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=TRAINERS)
    with tensorferry.connect(socket) as client:
        for case in cases:
            with contextlib.ExitStack() as held:
                trainers = {
                    place: held.enter_context(params.join(client=client, device=device, timeout=60))
                    for place, device in PLACEMENTS.items()
                }
                compare(case, trainers)
    dist.destroy_process_group()


def run(*cases: str) -> None:
    with Brokers() as brokers:
        arguments = cases, brokers.start(POOLS).socket, str(brokers.folder / "meeting")
        # Nothing here has touched CUDA yet, so the ranks can be forked with torch already loaded.
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=train, args=(rank, *arguments)) for rank in range(TRAINERS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit("a trainer failed")


if __name__ == "__main__":
    singles = {case: functools.partial(run, case) for case in MODELS}
    harness.main(singles | {"train": functools.partial(run, *MODELS)})
