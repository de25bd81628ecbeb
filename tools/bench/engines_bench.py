"""GPT-2's weights from one host's registered memory to another's, against other transfer engines.

Every contender is a source and a sink process on TCP over loopback. Memory is registered and
touched beforehand, and the tensors lie one after another in it. A round ends when the side that
began it knows that all bytes have landed; fresh stamps in every tensor are then checked.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from multiprocessing.connection import Connection
from typing import Any

import harness
import numpy as np
from brokers import Brokers

import tensorferry

ROUNDS = 9
WIDTH = 768
BLOCK = [WIDTH] * 6 + [3 * WIDTH, 4 * WIDTH] + [n * WIDTH * WIDTH for n in (3, 1, 4, 4)]
LENGTHS = [50257 * WIDTH, 1024 * WIDTH, *BLOCK * 12, WIDTH, WIDTH]
SIZES = [4 * length for length in LENGTHS]
STARTS = [0, *accumulate(LENGTHS)][:-1]
STAMPED = [i for start, n in zip(STARTS, LENGTHS, strict=True) for i in (start, start + n - 1)]

Transfer = Callable[[], object]
Meet = Callable[[Any], Any]
"""Hands something to the other process, and returns what that one handed over."""
Engine = Callable[[list[int], Meet, str], Transfer]
"""Sets one process up, given where its tensors are and whether it will "read" or "write"."""


def mooncake(addresses: list[int], meet: Meet, direction: str) -> Transfer:
    engine = importlib.import_module("mooncake.engine").TransferEngine()
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") or engine.register_memory(
        addresses[0], sum(SIZES)
    ):
        raise RuntimeError("Mooncake did not start")
    other, remote = meet((f"127.0.0.1:{engine.get_rpc_port()}", addresses))
    call = getattr(engine, f"batch_transfer_sync_{direction}")

    def transfer() -> None:
        if call(other, addresses, remote, SIZES):
            raise RuntimeError("Mooncake's transfer failed")

    return transfer


def nixl(addresses: list[int], meet: Meet, direction: str) -> Transfer:
    api = importlib.import_module("nixl_cu12._api")
    agent = api.nixl_agent(str(os.getpid()), api.nixl_agent_config(backends=["UCX"]))
    agent.register_memory([(addresses[0], sum(SIZES), 0, "")], "DRAM")
    metadata, remote = meet((agent.get_agent_metadata(), addresses))
    lists = [
        agent.get_xfer_descs([(at, size, 0) for at, size in zip(side, SIZES, strict=True)], "DRAM")
        for side in (addresses, remote)
    ]
    handle = agent.initialize_xfer(direction.upper(), *lists, agent.add_remote_agent(metadata))

    def transfer() -> None:
        state = agent.transfer(handle)
        while state == "PROC":
            os.sched_yield()
            state = agent.check_xfer_state(handle)
        if state != "DONE":
            raise RuntimeError("NIXL's transfer failed")

    return transfer


def serve(
    engine: Engine, direction: str, env: Mapping[str, str], other: Connection, orders: Connection
) -> None:
    os.environ.update(env)
    os.dup2(2, 1)
    memory = np.ones(sum(LENGTHS), np.float32)

    def meet(ours: Any) -> Any:
        other.send(ours)
        return other.recv()

    transfer = engine([memory.ctypes.data + 4 * start for start in STARTS], meet, direction)
    orders.send(os.getpid())
    while True:
        order, stamp = orders.recv()
        began = time.perf_counter()
        if order == "stamp":
            memory[STAMPED] = stamp
        elif order == "transfer":
            transfer()
        elif not (memory[STAMPED] == stamp).all():
            raise RuntimeError("the weights did not arrive")
        orders.send(time.perf_counter() - began)


@contextmanager
def processes() -> Iterator[Callable[..., Connection]]:
    """Starts processes, each with a pipe as its last argument, and ends them all."""
    started = []

    def start(function: Callable[..., None], *arguments: Any) -> Connection:
        near, far = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(
            target=function, args=(*arguments, far), daemon=True
        )
        process.start()
        started.append(process)
        far.close()
        return near

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.join()


@contextmanager
def theirs(engine: Engine, direction: str, env: Mapping[str, str]) -> Iterator[harness.Measure]:
    with processes() as start:
        source, sink = (start(serve, engine, direction, env, end) for end in multiprocessing.Pipe())
        stamps = iter(range(2, 1 << 20))
        pids = [source.recv(), sink.recv()]

        def measure() -> float:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
            stamp, seconds = next(stamps), []
            active = sink if direction == "read" else source
            for side, order in (source, "stamp"), (active, "transfer"), (sink, "check"):
                side.send((order, stamp))
                seconds.append(float(side.recv()))
            # An engine's threads may spin while it is idle, on the cores that its rival needs.
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            return sum(SIZES) / seconds[1] / 1e9

        yield measure


def ferry_sink(socket: str, stamps: Connection) -> None:
    with tensorferry.connect(socket) as client, client.receiver("mailbox/weights") as receiver:
        while True:
            with receiver.recv() as message:
                message.acknowledge()
                stamps.send({float(x) for t in message.numpy().values() for x in (t[0], t[-1])})


@contextmanager
def ours() -> Iterator[harness.Measure]:
    with Brokers() as brokers, processes() as start:
        near, far = brokers.cluster(2, "[pool.host]\nsize = 2GiB\n")
        seen = start(ferry_sink, far.socket)
        with tensorferry.connect(near.socket) as client:
            sender = client.sender("mailbox/weights@b1")
            draft = client.draft({f"t{i}": ((n,), "float32") for i, n in enumerate(LENGTHS)})
            for tensor in draft.numpy().values():
                tensor[:] = 1
            stamps = iter(range(2, 1 << 20))

            def measure() -> float:
                stamp = next(stamps)
                for tensor in draft.numpy().values():
                    tensor[0] = tensor[-1] = stamp
                began = time.perf_counter()
                sender.post(draft, keep=True).await_readers()
                seconds = time.perf_counter() - began
                if seen.recv() != {stamp}:
                    raise RuntimeError("the weights did not arrive")
                draft.reclaim()
                return sum(SIZES) / seconds / 1e9

            yield measure


def compare(case: str, module: str, engine: Engine, settings: list[dict[str, str]]) -> None:
    """Try each setting in each direction, alone, and compare with the fastest."""
    if not importlib.util.find_spec(module):
        harness.skip(f"the Python package {module} is not installed")
    trials = []
    for env in settings:
        for direction in "read", "write":
            with theirs(engine, direction, env) as measure:
                trials.append(
                    (statistics.median(harness.interleave([measure], 3)[0]), direction, env)
                )
    _, direction, env = max(trials, key=lambda trial: trial[0])
    note = f"its best was to {direction}, with " + " ".join(f"{k}={v}" for k, v in env.items())
    with ours() as our_measure, theirs(engine, direction, env) as their_measure:
        harness.compare(case, "GB/s", ROUNDS, our_measure, their_measure, note)


def versus_mooncake() -> None:
    tcp = {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}
    tuned = tcp | {"MC_TCP_SLICE_SIZE": str(4 << 20)}
    compare(
        "vs-mooncake", "mooncake", mooncake, [tcp, tuned, tuned | {"MC_TCP_LANES_PER_PEER": "1"}]
    )


def versus_nixl() -> None:
    tcp = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    tuned = tcp | {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
    compare("vs-nixl", "nixl_cu12", nixl, [tcp, tuned])


if __name__ == "__main__":
    harness.main({"vs-mooncake": versus_mooncake, "vs-nixl": versus_nixl})
