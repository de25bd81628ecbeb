"""The communication hook for DistributedDataParallel.

DDP compares the hook's annotations with the classes themselves, so here they are not postponed.
"""

import itertools
from typing import NamedTuple

import torch
from torch.autograd import Variable
from torch.distributed import GradBucket

from ._trainer import Group, Trainer


class _Key(NamedTuple):
    name: str
    group: Group
    parameters: dict[int, torch.Tensor]  # By id, which holding them keeps unique.


class _Buckets:
    """A key for each of DDP's buckets, which all ranks regroup alike after the first step."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.keys: dict[tuple[int, int, torch.dtype], _Key] = {}
        self.serials = itertools.count()
        self.started: list[tuple[torch.futures.Future[torch.Tensor], torch.Tensor]] = []

    def name_of(self, buffer: torch.Tensor, held: list[torch.Tensor]) -> str:
        mark = id(held[0]), buffer.numel(), buffer.dtype
        if mark not in self.keys:
            parameters = {id(parameter): parameter for parameter in held}
            for old_mark, old in list(self.keys.items()):
                if not parameters.keys().isdisjoint(old.parameters):
                    self.keys.pop(old_mark).group.forget()
            name = f"DDP bucket {next(self.serials)}"
            self.keys[mark] = _Key(name, self.trainer.declare({name: buffer}), parameters)
        return self.keys[mark].name

    def finish(self) -> None:
        started, self.started = self.started, []
        if started:
            self.trainer.wait()
        for future, result in started:
            future.set_result(result)

    def finish_after_backward(self) -> None:
        """DDP may skip its last bucket as unused, and would then wait for the others forever."""
        if torch._C._current_autograd_node() is None:  # Or a checkpoint's inner pass has ended.
            self.finish()


def ddp_hook(trainer: Trainer, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average gradients on the servers: `model.register_comm_hook(params.join(), params.ddp_hook)`.

    Each bucket travels while the backward pass goes on. The last waits for all, so a failure is
    raised by `backward()` and no thread has to complete the futures.
    """
    if trainer._buckets is None:
        trainer._buckets = _Buckets(trainer)
    buckets: _Buckets = trainer._buckets
    buffer = bucket.buffer()
    trainer.reduce({buckets.name_of(buffer, bucket.parameters()): buffer})
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    buckets.started.append((future, buffer))
    if bucket.is_last():
        buckets.finish()
    elif torch._C._current_graph_task_id() >= 0:
        Variable._execution_engine.queue_callback(buckets.finish_after_backward)
    return future
