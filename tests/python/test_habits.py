"""Settling, iterating, requests, topics, waiting and reprs."""

import contextlib
import errno
import gc
import itertools

import numpy as np
import pytest
import torch
from brokers import wait_until
from torch.utils.data import DataLoader

import tensorferry
from tensorferry import EndOfQueue, Error, InvalidArgument, Shard
from tensorferry.torch import ChannelDataset


@pytest.fixture
def queue(ends):
    """The receiver of a finished queue that holds 0, 1 and 2."""
    sender, receiver = ends()
    for number in range(3):
        sender.send(number)
    sender.finish(10)
    return receiver


def rest_of(receiver):
    return sorted((message.numpy(), message.deliveries) for message in receiver.messages(20))


def test_iteration_acknowledges_and_stops_at_the_end(queue):
    kept = list(queue)
    assert [message.numpy() for message in kept] == [0, 1, 2]
    with pytest.raises(EndOfQueue):
        queue.recv(10)


def test_break_acknowledges_and_an_exception_requeues(queue):
    for message in queue:
        assert message.numpy() == 0
        break
    with pytest.raises(KeyError):
        for _, message in enumerate(queue):
            raise KeyError(message.numpy())
    assert rest_of(queue) == [(1, 2), (2, 1)]


def test_a_block_acknowledges_or_requeues(queue):
    with queue.recv(10):
        pass
    with pytest.raises(KeyboardInterrupt), queue.recv(10) as message:
        raise KeyboardInterrupt
    with pytest.raises(Error, match="released"):
        message.numpy()
    assert rest_of(queue) == [(1, 2), (2, 1)]


def test_dropping_a_message_that_was_not_read_requeues_it(queue):
    queue.recv(10)
    with pytest.raises(InvalidArgument):
        queue.recv(10).read_into({"absent": np.zeros(1)})
    with pytest.raises(InvalidArgument):
        message = queue.recv(10)
        message.read_into({"absent": np.array(message.numpy())})
    del message
    gc.collect()
    assert [number for number, _ in rest_of(queue)] == [0, 1, 2]


@pytest.mark.parametrize("fails", [False, True])
def test_a_request_that_a_loop_leaves_unanswered_is_requeued(ends, fails):
    sender, receiver = ends()
    ticket = sender.post(1, request=True)
    with contextlib.suppress(KeyError):
        for request in receiver:
            request.numpy()
            if fails:
                raise KeyError
            del request
            break
    receiver.recv(10).reply(2)
    assert ticket.await_reply(10).numpy() == 2


def test_dropping_acknowledges_and_settling_by_hand_is_final(queue):
    assert queue.recv(10).numpy() == 0
    first, second = itertools.islice(queue.messages(10, acknowledge=False), 2)
    with first:
        first.requeue()
    second.acknowledge()
    with pytest.raises(InvalidArgument, match="settled already"):
        second.requeue()
    assert rest_of(queue) == [(1, 2)]


def test_closing_acknowledges_only_what_was_read(client, queue):
    read, unread = queue.recv(10), queue.recv(10)
    assert read.numpy() == 0
    queue.close()
    del unread
    assert rest_of(client.receiver("queue/test")) == [(1, 2), (2, 1)]


@pytest.mark.parametrize(
    ("ending", "status", "left"),
    [("pass", 0, []), ("1 / 0", 1, [(0, 2)]), ("import os; os._exit(3)", 3, [(0, 2)])],
)
def test_only_a_normal_exit_acknowledges(queue, script, ending, status, left):
    source = "message = tensorferry.connect().receiver('queue/test').recv(30); message.numpy()"
    script(f"{source}; {ending}", status)
    assert rest_of(queue) == [*left, (1, 1), (2, 1)]


def test_a_message_that_always_fails_is_set_aside(client):
    receiver = client.receiver("queue/q", max_deliveries=2)
    client.sender("queue/q").send("poison")
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), receiver.recv(10):
            raise ZeroDivisionError
    with pytest.raises(TimeoutError):
        receiver.recv(0.05)
    assert [m.numpy() for m in client.receiver("queue/q.dead", inspect=True)] == ["poison"]
    assert client.purge("queue/q.dead") == 1
    client.delete("queue/q")
    with pytest.raises(Error) as caught:
        receiver.recv(10)
    assert caught.value.errno == errno.EIDRM


def test_a_full_channel_makes_the_sender_wait(client):
    sender, receiver = client.sender("queue/q", max_messages=1), client.receiver("queue/q")
    sender.send(1)
    with pytest.raises(TimeoutError, match="queue/q"):
        sender.send(2, timeout=0.05)
    assert tensorferry.wait([sender, receiver], 10) == [receiver]
    receiver.recv(10).release()
    assert tensorferry.wait([sender], 10) == [sender]
    sender.send(2, timeout=10)


@pytest.mark.parametrize("channel", ["mailbox/m", "queue/q"])
def test_replies_come_in_any_order(ends, channel):
    sender, receiver = ends(channel)
    tickets = [sender.post(np.array(number), request=True) for number in range(3)]
    requests = list(itertools.islice(receiver, 3))
    assert tensorferry.wait(tickets, 0.01) == []
    requests[2].reply({"double": requests[2].numpy() * 2})
    assert tensorferry.wait(tickets, 10) == [tickets[2]]
    assert tickets[2].await_reply(0).torch()["double"] == 4
    requests[0].reply()
    with tickets[0].await_reply(10) as reply:
        assert reply.numpy() is None
    requests[1].release()
    with pytest.raises(Error) as caught:
        tickets[1].await_reply(10)
    assert caught.value.errno == errno.ENOMSG


def test_versions_are_numbered_awaited_and_joined_from_parts(client):
    everything = client.receiver("topic/t", all_versions=True)
    sender, other = client.sender("topic/t"), client.sender("topic/t")
    ticket = sender.post("first", version=10)
    with pytest.raises(TimeoutError):
        ticket.await_readers(1, 0.01)
    assert everything.recv(10).version == 10
    ticket.await_readers(1, 10)

    whole = np.arange(12).reshape(4, 3)
    upper = {"w": Shard(whole[:2], (4, 3), (0, 0)), "step": 11}
    lower = {"w": Shard(whole[2:], (4, 3), (2, 0)), "extra": np.ones(1)}
    sender.send(upper, version=11, part=0, parts=2)
    other.send(lower, version=11, part=1, parts=2)
    with everything.recv(10) as message:
        got = message.numpy()
        assert (message.version, message.parts) == (11, 2)
    assert np.array_equal(got["w"], whole) and got["step"] == 11 and got["extra"] == 1
    with pytest.raises(Error) as caught:
        sender.post("old", version=5).await_readers(1, 10)
    assert caught.value.errno == errno.ESTALE


def test_a_part_outlives_a_publisher_that_merely_exits(client, script, fork):
    def publish(part):
        global kept
        kept = tensorferry.connect().sender("topic/t")
        kept.send({str(part): part}, version=1, part=part, parts=3)

    receiver = client.receiver("topic/t")
    script("""
        sender = tensorferry.connect().sender("topic/t")
        sender.send({"0": 0}, version=1, part=0, parts=3)
    """)
    fork(publish, 1).finish()
    client.sender("topic/t").send({"2": 2}, version=1, part=2, parts=3)
    assert receiver.recv(10).numpy() == {"0": 0, "1": 1, "2": 2}


@pytest.mark.parametrize(("workers", "batch_size"), [(0, 4), (2, 4), (2, None)])
def test_a_data_loader_gets_every_sample_once(client, workers, batch_size):
    sender = client.sender("queue/samples")
    for number in range(21):
        sender.send({"x": torch.full((3,), number), "label": number})
    sender.finish(10)
    dataset = ChannelDataset("queue/samples", lambda item: (item["x"], item["label"]), timeout=60)
    labels = []
    for x, label in DataLoader(dataset, batch_size, num_workers=workers):
        assert torch.equal(x[..., 0], torch.as_tensor(label))
        labels += torch.as_tensor(label).reshape(-1).tolist()
    assert sorted(labels) == list(range(21))


def test_a_worker_that_starts_after_the_end_does_not_wait_for_another(broker):
    def come_late(worker):
        if worker:
            wait_until(lambda: not broker.stats()["channels"], "the queue to vanish", 20)

    dataset = ChannelDataset("queue/samples", timeout=20)
    for epoch in range(2):
        with tensorferry.connect() as client, client.sender("queue/samples") as sender:
            sender.send(epoch)
            sender.finish(10)
        assert list(DataLoader(dataset, None, num_workers=2, worker_init_fn=come_late)) == [epoch]


def test_reprs_say_what_a_thing_is(broker, client, ends):
    sender, receiver = ends("topic/t")
    draft = client.draft({f"t{i}": ((2, 128), "float32") for i in range(6)})
    listing = ", ".join(f"'t{i}': float32[2, 128]" for i in range(4)) + ", and 2 more"
    assert repr(draft) == f"<tensorferry.Draft {{{listing}}}, 6 KiB>"
    assert repr(sender.post(draft, version=4)) == "<tensorferry.Ticket for a message on 'topic/t'>"
    with receiver.recv(10) as message:
        assert repr(message).endswith("6 KiB, from topic/t, version 4>")
    assert repr(message) == "<tensorferry.Message released>"
    assert repr(sender) == "<tensorferry.Sender 'topic/t'>"
    client.close()
    assert repr(receiver) == "<tensorferry.Receiver 'topic/t', closed>"
    assert repr(client) == f"<tensorferry.Client on {broker.socket!r}, closed>"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda client: client.sender("rollouts"), "queue/"),
        (lambda client: client.sender("queue/q", max_messages=-1), "max_messages"),
        (lambda client: client.sender("topic/t").send(1, version=-1), "version"),
        (lambda client: client.sender("topic/t").send(1, parts=2), "version"),
        (lambda client: client.receiver("queue/q").recv(float("nan")), "NaN"),
        (lambda client: client.pack(1, metadata={"loss": float("nan")}), "must be JSON"),
        (lambda client: client.pack(1, metadata="note"), "a dict or bytes"),
        (lambda client: client.empty(-1), "shape"),
        (lambda client: client.pack(1, dtype="int8"), "bfloat16"),
    ],
)
def test_wrong_arguments_are_named(client, call, words):
    with pytest.raises(InvalidArgument, match=words):
        call(client)
