"""Trainer processes for the parameter service's tests, and the model that they train on digits."""

import faulthandler
import multiprocessing
import os
import pickle
import traceback

import torch
import torch.distributed as dist
from brokers import has_gpu
from torch.nn.parallel import DistributedDataParallel

from tensorferry import params

PATIENCE = 120
BATCH = 64  # of all trainers together

# Ranks are forked from a process that has imported torch and done nothing else, so they start at
# once and may use CUDA. Optimizers import dynamo, which may touch the driver.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch", *([] if has_gpu() else ["torch._dynamo"])])


def _run_rank(pipe, function, rank, environment, arguments):
    os.environ.pop("FERRY_SOCKET", None)
    os.environ.update(environment)
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(PATIENCE)
    try:
        outcome = True, function(rank, *arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(outcome))  # The pipe's own pickler would share tensors' memory.


def launch(function, count, *arguments, sockets=(), dying=None, **variables):
    """What `function(rank, *arguments)` returns in each rank, started as torchrun would."""
    ranks = []
    shared = {"WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo"} | variables
    shared["TORCHELASTIC_RUN_ID"] = os.urandom(8).hex()
    try:
        for rank in range(count):
            own = {"RANK": str(rank)}
            if sockets:
                own["FERRY_SOCKET"] = sockets[rank % len(sockets)]
            ours, theirs = _context.Pipe()
            work = theirs, function, rank, shared | own, arguments
            process = _context.Process(target=_run_rank, args=work)
            process.start()
            theirs.close()
            ranks.append((process, ours))
        results = []
        for rank, (_, pipe) in enumerate(ranks):
            if rank != dying:
                assert pipe.poll(2 * PATIENCE), f"rank {rank} hangs"
                results.append(pickle.loads(pipe.recv_bytes()))
        failures = [result for has_returned, result in results if not has_returned]
        assert not failures, "\n".join(failures)
        return [result for _, result in results]
    finally:
        for process, pipe in ranks:
            process.kill()
            process.join()
            pipe.close()


def network(seed=0, device="cpu", width=96):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(64, width), torch.nn.Linear(width, 64), torch.nn.Linear(64, 10)
    model = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1], torch.nn.Tanh(), layers[2])
    return model.to(device)


def optimizer_for(model, kind):
    """Biases have settings of their own, so the servers see two groups."""
    weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0}]
    if kind == "adamw":
        return torch.optim.AdamW(groups, lr=3e-3, eps=1e-6)
    return torch.optim.SGD(groups, 0.05, 0.9, weight_decay=1e-3, nesterov=kind == "nesterov")


def in_ddp(model, trainer, meeting, **options):
    """With no trainer, DDP uses its own all-reduce."""
    if not dist.is_initialized():
        dist.init_process_group(
            "gloo", f"file://{meeting}", rank=trainer.rank, world_size=trainer.world_size
        )
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.01, **options)
    if trainer:
        wrapped.register_comm_hook(trainer, params.ddp_hook)
    return wrapped


def loss_of(model, digits, step, rank=0, ranks=1):
    """On this rank's share of the step's batch."""
    device = next(model.parameters()).device
    rows = (torch.arange(rank, BATCH, ranks) + step * BATCH) % len(digits["labels"])
    images, labels = (digits[name][rows].to(device) for name in ("images", "labels"))
    return torch.nn.functional.cross_entropy(model(images), labels)


def train(model, optimizer, digits, steps, rank=0, ranks=1):
    """Take the steps of a range, at a falling rate, and return the parameters."""
    for step in steps:
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * 0.995**step
        optimizer.zero_grad()
        loss_of(model, digits, step, rank, ranks).backward()
        optimizer.step()
    return [parameter.detach().cpu().clone() for parameter in model.parameters()]


def train_alone(digits, kind, steps, device="cpu"):
    model = network(device=device)
    return train(model, optimizer_for(model, kind), digits, range(steps))


def accuracy(parameters, digits):
    """On images that were held out."""
    model = network()
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(parameters), model.parameters()
    )
    return (model(digits["test_images"]).argmax(1) == digits["test_labels"]).float().mean().item()
