"""Four trainers on one GPU: what each way of exchanging gradients adds to a training step.

Every side is its own copy of the model in the same four processes, and the sides take turns.
`train-rehearsal` goes through the same motions with a toy model on the CPU, for the tests.
"""

from __future__ import annotations

import contextlib
import copy
import datetime
import functools
import itertools
import multiprocessing
import multiprocessing.connection
import os
import statistics
import sys
import time
import warnings
from typing import Any

import harness
import torch
import torch.distributed as dist
from brokers import SMALL_POOL, Brokers
from torch.nn.parallel import DistributedDataParallel

from tensorferry import connect, params

TRAINERS, BATCH, CLASSES = 4, 20, 1000
ROUNDS, STEPS, GLOO_STEPS = 3, 8, 2
WARMING_STEPS = 3  # DDP regroups its buckets in the second.
PATIENCE_SECONDS = 30
POOLS = "[pool.host]\nsize = 8GiB\n[pool.gpu0]\ndevice = cuda:0\nsize = 8GiB\n"
PHASES = "forward", "backward", "exchange", "optimizer"
REHEARSAL = "train-rehearsal"
CASES = "train-vgg-small", "train-resnet50", "train-googlenet", "train-vgg16", REHEARSAL


def make_model(case: str) -> Any:
    if case == REHEARSAL:
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 4 * 4, CLASSES))
    from torchvision import models  # Only now, as the ranks cannot be forked once CUDA has begun.

    if case == "train-resnet50":
        return models.resnet50()
    if case == "train-googlenet":
        return models.googlenet(aux_logits=False, init_weights=False)
    model = models.vgg16()
    if case == "train-vgg-small":
        for index, sizes in (0, (512 * 7 * 7, 512)), (3, (512, 512)), (6, (512, CLASSES)):
            model.classifier[index] = torch.nn.Linear(*sizes)
    return model


def idle_hook(state: None, bucket: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


idle_hook.__annotations__.clear()  # DDP refuses annotations that are text.


def in_ddp(model: Any, *hook: Any) -> Any:
    """A copy of the model. With no hook, DDP uses its own all-reduce."""
    wrapped = DistributedDataParallel(
        copy.deepcopy(model), broadcast_buffers=False, gradient_as_bucket_view=True, init_sync=False
    )
    if hook:
        wrapped.register_comm_hook(*hook)
    return wrapped


class Side:
    """A model with its optimizer and a batch."""

    def __init__(self, model: Any, pixels: int, steps: int = STEPS) -> None:
        device = next(model.parameters()).device
        self.model, self.steps, self.is_warm = model, steps, False
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
        self.images = torch.randn(BATCH, 3, pixels, pixels, device=device)
        self.labels = torch.randint(CLASSES, (BATCH,), device=device)
        self.marks: list[tuple[float, Any]] = []
        next(model.parameters()).register_hook(self.mark)  # Its gradient is the last.

    def mark(self, *ignored: object) -> None:
        event = None
        if self.images.is_cuda:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        self.marks.append((time.perf_counter(), event))

    def measure(self) -> float:
        """Milliseconds a step, until the slowest trainer's GPU work is done."""
        steps, self.is_warm = self.steps if self.is_warm else WARMING_STEPS, True
        self.marks.clear()
        dist.barrier()
        began = time.perf_counter()
        self.mark()
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(self.model(self.images), self.labels)
            self.mark()
            loss.backward()
            self.mark()
            self.optimizer.step()
            self.mark()
        loss.item()
        seconds = torch.tensor(time.perf_counter() - began)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds) * 1e3 / steps

    def profile(self) -> str:
        """Where the last turn's steps went. The trainer that ends last waits least for others."""
        spans = [
            ((end - start) * 1e3, first.elapsed_time(second) if first else 0)
            for (start, first), (end, second) in itertools.pairwise(self.marks)
        ]
        times = torch.tensor(spans).view(self.steps, len(PHASES), 2)
        least = times.clone()
        dist.all_reduce(least, dist.ReduceOp.MIN)
        figures = zip(PHASES, times.mean(0), least.mean(0), strict=True)
        return "; ".join(
            f"{phase} {own[0]:.1f} on the CPU, {own[1]:.1f} (least {low[1]:.1f}) on the GPU"
            for phase, own, low in figures
        )

    def check_agreement(self) -> None:
        """The trainers saw different images, so only a working exchange keeps them alike."""
        sums = torch.stack([p.detach().double().sum() for p in self.model.parameters()]).cpu()
        first = sums.clone()
        dist.broadcast(first, 0)
        if not torch.equal(sums, first):
            raise RuntimeError("the trainers' parameters differ")


def compare(case: str, trainers: dict[str, params.Trainer]) -> None:
    device, pixels = ("cpu", 4) if case == REHEARSAL else ("cuda:0", 224)
    torch.manual_seed(0)
    with torch.device(device):
        model = make_model(case)
    torch.manual_seed(1 + dist.get_rank())
    sides = {
        place: Side(in_ddp(model, trainer, params.ddp_hook), pixels)
        for place, trainer in trainers.items()
    }
    sides["none"] = Side(copy.deepcopy(model), pixels)
    sides["ddp-alone"] = Side(in_ddp(model, None, idle_hook), pixels)
    sides["gloo"] = Side(in_ddp(model), pixels, GLOO_STEPS)
    measured = harness.interleave([side.measure for side in sides.values()], ROUNDS)
    samples = dict(zip(sides, measured, strict=True))
    for place in trainers:
        sides[place].check_agreement()
    profiles = {name: side.profile() for name, side in sides.items()}
    if dist.get_rank() != 0:
        return
    for name, profile in profiles.items():
        steps = ", ".join(f"{step:.1f}" for step in samples[name])
        print(f"{case} {name}: {steps} ms a step; {profile}", file=sys.stderr)
    notes = {place: f"servers on the {place}" for place in trainers}
    best = min(trainers, key=lambda place: statistics.median(samples[place]))
    harness.report(case, "ms", samples[best], samples["none"], notes[best])
    notes["ddp-alone"] = "DDP with a hook that exchanges nothing: the most that any hook can reach"
    notes["gloo"] = "DDP over gloo, in place of tensorferry"
    for name, note in notes.items():
        harness.report(f"{case}-{name}", "ms", samples[name], samples["none"], note)


def train(rank: int, case: str, socket: str, meeting: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    patience = datetime.timedelta(seconds=2 * PATIENCE_SECONDS)
    dist.init_process_group("gloo", f"file://{meeting}", patience, TRAINERS, rank)
    placements = {"host": "cpu"} | ({} if case == REHEARSAL else {"gpu": "cuda:0"})
    with connect(socket) as client, contextlib.ExitStack() as held:
        join = functools.partial(params.join, client=client, timeout=PATIENCE_SECONDS)
        compare(case, {name: held.enter_context(join(device=d)) for name, d in placements.items()})
    dist.destroy_process_group()


def run(case: str) -> None:
    warnings.filterwarnings("ignore", "`broadcast_buffers`")  # Older torch lacks its successor.
    with Brokers() as brokers:
        broker = brokers.start(SMALL_POOL if case == REHEARSAL else POOLS)
        arguments = case, broker.socket, str(brokers.folder / "meeting")
        process = functools.partial(multiprocessing.get_context("fork").Process, daemon=True)
        ranks = [process(target=train, args=(rank, *arguments)) for rank in range(TRAINERS)]
        for rank in ranks:
            rank.start()
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            multiprocessing.connection.wait(running)
            if any(rank.exitcode for rank in ranks):
                break
        if any(rank.exitcode for rank in ranks):
            sys.exit(f"a trainer failed; the broker said:\n{broker.log}")


if __name__ == "__main__":
    harness.main({case: functools.partial(run, case) for case in CASES})
