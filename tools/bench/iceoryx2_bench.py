"""A 4 KiB round trip between two polling Python processes, by tensorferry and by iceoryx2.

Each hop carries a counter, which the other end reads and answers with the next. In the variant
`draft`, the counter is written in place into borrowed memory. In `copy`, all 4 KiB come from an
ordinary buffer.
"""

from __future__ import annotations

import ctypes
import functools
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any

import harness
import iceoryx2
import numpy
from brokers import Brokers

import tensorferry

ROUNDS = 15
TRIPS = 5000
WORDS = 512
VARIANTS = ("draft", "copy")

End = tuple[dict[str, Callable[[int], None]], Callable[[], int]]
"""How one process sends a counter, for each variant, and how it receives one."""


class Payload(ctypes.Structure):
    _fields_ = (("counter", ctypes.c_int64), ("rest", ctypes.c_int64 * (WORDS - 1)))


def our_end(socket: str, outbound: str, inbound: str) -> End:
    client = tensorferry.connect(socket, spin=0.5)
    receiver, sender = client.receiver(f"mailbox/{inbound}"), client.sender(f"mailbox/{outbound}")
    shapes, array = {"words": ((WORDS,), "int64")}, numpy.zeros(WORDS, numpy.int64)
    buffer = {"words": array}

    def send_draft(counter: int) -> None:
        draft = client.draft(shapes)
        draft.numpy()["words"][0] = counter
        sender.send(draft)

    def send_copy(counter: int) -> None:
        array[0] = counter
        sender.send(buffer)

    def receive() -> int:
        return int(receiver.recv().numpy()["words"][0])

    return {"draft": send_draft, "copy": send_copy}, receive


def their_end(folder: str, outbound: str, inbound: str) -> End:
    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    config = iceoryx2.config.default()
    config.global_cfg.root_path = iceoryx2.Path.new(f"{folder}/")
    config.global_cfg.prefix = iceoryx2.FileName.new(os.path.basename(folder))
    node = iceoryx2.NodeBuilder.new().config(config).create(iceoryx2.ServiceType.Ipc)

    def service(name: str) -> Any:
        builder = node.service_builder(iceoryx2.ServiceName.new(name)).publish_subscribe(Payload)
        return builder.max_publishers(1).max_subscribers(1).history_size(0).open_or_create()

    publisher = service(outbound).publisher_builder().create()
    subscriber = service(inbound).subscriber_builder().create()
    buffer = Payload()

    def send_draft(counter: int) -> None:
        sample = publisher.loan_uninit()
        sample.payload().contents.counter = counter
        sample.assume_init().send()

    def send_copy(counter: int) -> None:
        buffer.counter = counter
        publisher.send_copy(buffer)

    def receive() -> int:
        while (sample := subscriber.receive()) is None:
            pass
        return int(sample.payload().contents.counter)

    return {"draft": send_draft, "copy": send_copy}, receive


def answer(socket: str, folder: str, orders: Any) -> None:
    harness.pin(1)
    ends = our_end(socket, "pong", "ping"), their_end(folder, "pong", "ping")
    while order := orders.recv():
        side, variant = order
        send, receive = ends[side][0][variant], ends[side][1]
        orders.send("ready")
        for _ in range(TRIPS):
            send(receive() + 1)


def round_trips() -> None:
    def measure(side: int, variant: str) -> float:
        send, receive = ends[side][0][variant], ends[side][1]
        orders.send((side, variant))
        orders.recv()
        counter, began = 0, time.perf_counter()
        for _ in range(TRIPS):
            send(counter)
            counter = receive()
        seconds = time.perf_counter() - began
        assert counter == TRIPS
        return seconds / TRIPS * 1e6

    context = multiprocessing.get_context("spawn")
    orders, their_orders = context.Pipe()
    with Brokers() as brokers:
        socket, folder = brokers.start().socket, str(brokers.folder)
        ends = our_end(socket, "ping", "pong"), their_end(folder, "ping", "pong")
        peer = context.Process(target=answer, args=(socket, folder, their_orders), daemon=True)
        peer.start()
        their_orders.close()
        harness.pin(0)
        for variant in VARIANTS:
            ours, theirs = (functools.partial(measure, side, variant) for side in range(2))
            harness.compare(f"vs-iceoryx2-{variant}", "us", ROUNDS, ours, theirs)
        orders.send(None)
        peer.join()
        # iceoryx2 removes its files and shared memory as its objects are dropped.
        ends[1][0].clear()
        ends = ends[0], ends[0]


if __name__ == "__main__":
    harness.main({"vs-iceoryx2": round_trips})
