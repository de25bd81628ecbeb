"""Four torch.distributed ranks publish sharded weights, and two with another sharding load them.

The ranks are forked from this one fresh process, so that torch is imported once.
"""

import multiprocessing.connection
import sys
import warnings

import torch
import torch._dynamo  # Or each rank would spend seconds on importing it.
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import tensorferry
import tensorferry.torch

PATIENCE = 120


def network(seed):
    """Its sizes do not divide evenly, and leave some ranks with nothing of the last layer."""
    torch.manual_seed(seed)
    layers = torch.nn.Linear(301, 1001), torch.nn.BatchNorm1d(1001), torch.nn.Linear(1001, 2)
    return torch.nn.Sequential(*layers)


def whole(version):
    return {name: tensor + version for name, tensor in network(0).state_dict().items()}


def publisher(client, rank):
    sender = client.sender("topic/weights")

    def publish(state, version):
        tensorferry.torch.publish(sender, state, version, PATIENCE).await_readers(2, PATIENCE)

    model = fully_shard(network(1), mesh=init_device_mesh("cpu", (4,)))
    for name, tensor in model.state_dict().items():
        value = whole(1)[name]
        if isinstance(tensor, DTensor):
            value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
        tensor.copy_(value)
    publish(model.state_dict(), 1)

    grid = init_device_mesh("cpu", (2, 2))
    replicated = {
        name: distribute_tensor(
            tensor, grid, [Replicate(), Shard(0) if tensor.ndim else Replicate()]
        )
        for name, tensor in whole(2).items()
    }
    publish(replicated, 2)

    state = whole(3)
    rows = state["0.weight"].chunk(4)[rank].clone()
    shard = sharded_tensor.Shard.from_tensor_and_offsets(rows, [251 * rank, 0], rank)
    state["0.weight"] = sharded_tensor.init_from_local_shards([shard], 1001, 301)
    publish(state, 3)

    try:
        publish({"sum": DTensor.from_local(torch.ones(2), grid, [Partial(), Replicate()])}, 4)
    except tensorferry.InvalidArgument as error:
        assert "Partial" in str(error)
    else:
        raise AssertionError("a partial sum was published")


def subscriber(client, rank):
    mesh = init_device_mesh("cpu", (2,))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(tensor.ndim - 1)]) if tensor.ndim else tensor
        for name, tensor in network(2).state_dict().items()
    }
    receiver = client.receiver("topic/weights@b0", lazy=True, timeout=PATIENCE)
    for version in (1, 2, 3):
        with receiver.recv(PATIENCE) as message:
            assert (message.version, message.parts) == (version, 4)
            message.read_into(state, PATIENCE)
            if version == 2:
                assert message.nbytes == sum(tensor.nbytes for tensor in whole(2).values())
                torch.testing.assert_close(message.torch(), whole(2), rtol=0, atol=0)
        got = {name: t.full_tensor() if t.ndim else t for name, t in state.items()}
        torch.testing.assert_close(got, whole(version), rtol=0, atol=0)


def run_rank(role, rank, world, socket, folder):
    torch.set_num_threads(1)
    store = f"file://{folder}/{role.__name__}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world)
    with tensorferry.connect(socket) as client:
        role(client, rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    near, far, folder = sys.argv[1:]
    jobs = [(publisher, rank, 4, near, folder) for rank in range(4)]
    jobs += [(subscriber, rank, 2, far, folder) for rank in range(2)]
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run_rank, args=job, daemon=True) for job in jobs]
    for process in processes:
        process.start()
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        multiprocessing.connection.wait(running)
        if any(process.exitcode for process in processes):
            break
    sys.exit(any(process.exitcode for process in processes))
