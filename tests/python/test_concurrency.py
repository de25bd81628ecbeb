"""Threads, signals, forks and asyncio."""

import asyncio
import errno
import gc
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from brokers import wait_until

import tensorferry
from tensorferry import Error

BLOCKING_CALLS = {
    "recv": "client.receiver('queue/empty').recv()",
    "send": "client.sender('mailbox/nobody').send(1)",
    "request": "client.sender('queue/unserved').request(1)",
    "room": "[client.draft({'x': (40 << 20, 'uint8')}) for _ in range(2)]",
    "reclaim": "client.sender('queue/unread').lend(1).reclaim()",
    "wait": "tensorferry.wait([client.receiver('queue/empty')])",
    "async": "asyncio.run(client.receiver('queue/empty').recv_async())",
}


@pytest.mark.parametrize("call", BLOCKING_CALLS)
def test_other_threads_run_during_a_blocking_call_and_ctrl_c_ends_it(broker, spawn, call):
    source = f"""if True:
        import asyncio, signal, threading, tensorferry
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = tensorferry.connect()
        try:
            threading.Timer(0.2, print, ["running"], dict(flush=True)).start()
            {BLOCKING_CALLS[call]}
        except KeyboardInterrupt:
            print("interrupted")
    """
    child = spawn([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True)
    assert child.stdout.readline() == "running\n"
    child.send_signal(signal.SIGINT)
    assert child.communicate(timeout=60)[0] == "interrupted\n"


@pytest.mark.parametrize("channel", ["mailbox/m", "queue/q"])
def test_an_interrupted_receive_loses_no_message(ends, channel):
    sender, receiver = ends(channel)

    def interrupt(frame, event, _):
        """At the places where Python runs a signal's handler."""
        if event in ("call", "c_return") and frame.f_globals is not globals() and not next(turns):
            raise KeyboardInterrupt

    for skipped in range(8):
        turns, message = itertools.count(-skipped), None
        sender.send(skipped)
        assert tensorferry.wait([receiver], 10)
        sys.setprofile(interrupt)
        try:
            message = receiver.recv(10)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert tensorferry.wait([receiver], 10) if message is None else skipped
        with message or receiver.recv(10) as got:
            assert (got.numpy(), got.deliveries) == (skipped, 1)
    assert message, "every place in recv() has been tried"


def test_a_handled_signal_does_not_end_a_wait(broker, script):
    script("""
        import signal, time
        signal.signal(signal.SIGALRM, lambda *_: None)
        client = tensorferry.connect()
        held = client.draft({"x": (40 << 20, "uint8")})
        receiver = client.receiver("queue/empty")
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        for call in receiver.recv, lambda t: client.draft({"x": (40 << 20, "uint8")}, t):
            began = time.monotonic()
            try:
                call(0.15)
            except TimeoutError:
                assert time.monotonic() - began >= 0.15
            else:
                raise AssertionError
        signal.setitimer(signal.ITIMER_REAL, 0)
    """)


@pytest.mark.parametrize("channel", ["mailbox/m", "queue/q"])
def test_threads_share_a_sender_and_a_receiver(ends, channel):
    sender, receiver = ends(channel)

    def serve():
        for _ in range(150):
            with receiver.recv(60) as request:
                request.reply(request.numpy() + 1)

    def ask(first):
        return [int(sender.request(np.array(first + i), 60).numpy()) for i in range(100)]

    with ThreadPoolExecutor(5) as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        answers = [answer for some in pool.map(ask, [0, 100, 200]) for answer in some]
        for server in servers:
            server.result()
    assert answers == list(range(1, 301))


def test_sleepers_are_woken_and_not_left_to_their_next_slice(ends, monkeypatch):
    monkeypatch.setattr("tensorferry._waiting._seconds_until", lambda *_: 3600)
    sender, receiver = ends("mailbox/m")
    pool = ThreadPoolExecutor(4)
    try:
        for _ in range(50):
            waiting = [pool.submit(lambda: receiver.recv().numpy()) for _ in range(4)]
            time.sleep(0.002)
            for number in range(4):
                sender.send(number)
            assert sorted(future.result(30) for future in waiting) == [0, 1, 2, 3]
    finally:
        receiver.close()
        pool.shutdown()


def test_an_idle_receiver_sleeps(ends):
    _, receiver = ends()
    before = resource.getrusage(resource.RUSAGE_THREAD)
    with pytest.raises(TimeoutError):
        receiver.recv(0.4)
    after = resource.getrusage(resource.RUSAGE_THREAD)
    assert after.ru_nvcsw - before.ru_nvcsw < 20
    assert after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime < 0.1


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_closing_or_losing_the_broker_ends_other_threads_calls(broker, client, ending):
    receiver, sender = client.receiver("queue/empty"), client.sender("mailbox/nobody")
    held = client.draft({"x": (40 << 20, "uint8")})
    calls = [receiver.recv, lambda: sender.send(1), lambda: client.empty(40 << 20, np.uint8)]
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(call) for call in calls]
        time.sleep(0.05)
        client.close() if ending == "close" else broker.kill()
        for future in futures:
            with pytest.raises(Error) as caught:
                future.result(60)
            assert caught.value.errno == (errno.EBADF if ending == "close" else errno.ECONNRESET)
    held.numpy()["x"][:] = 1


def test_things_may_be_closed_and_dropped_in_any_order(broker, assert_memory_returns):
    def make_things(channel):
        client = tensorferry.connect()
        receiver, sender = client.receiver(channel), client.sender(channel)
        draft = client.pack(np.arange(9))
        ticket = sender.post(draft, request=True, keep=True)
        message = receiver.recv(10)
        pooled = client.empty(9, np.int64)
        pooled[:] = range(9)
        return [client, receiver, sender, draft, ticket, message, message.numpy(), pooled]

    def use(thing):
        if isinstance(thing, np.ndarray):
            assert thing.sum() == 36
        for name in ("recv", "flush", "reclaim", "await_reply", "await_readers", "reply"):
            try:
                getattr(thing, name, dict)(timeout=0)
            except (Error, TimeoutError):
                repr(thing)

    rng = random.Random(6)
    with ThreadPoolExecutor(2) as pool:
        for turn in range(100):
            channel = f"{rng.choice(['mailbox', 'queue'])}/{turn}"
            things = make_things(channel)
            rng.shuffle(things)
            while things:
                using = pool.map(use, things[:])
                thing = things.pop()
                if rng.random() < 0.5:
                    getattr(thing, "close", getattr(thing, "release", int))()
                del thing
                list(using)
    with tensorferry.connect() as client:
        for channel in client.stats()["channels"]:
            client.purge(channel["name"]) if channel["depth"] else None
    gc.collect()
    assert_memory_returns()


def test_an_exit_with_threads_still_waiting_is_clean(broker, script):
    result = script("""
        import threading, time
        client = tensorferry.connect()
        receiver, sender = client.receiver("mailbox/m"), client.sender("mailbox/m")
        def until_closed(call):
            try:
                while True:
                    call()
            except tensorferry.Error:
                pass
        for call in receiver.recv, lambda: sender.send(b"x" * 999), lambda: client.pack(b"y"):
            threading.Thread(target=until_closed, args=[call], daemon=True).start()
        time.sleep(0.1)
    """)
    assert result.stderr == ""


def test_a_child_connects_anew_and_harms_nothing_of_its_parents(client, ends, fork):
    sender, receiver = ends()
    sender.send(np.arange(4))
    message = receiver.recv(10)
    view = message.numpy()

    def child():
        assert view.sum() == 6
        for call in lambda: sender.send(1), receiver.recv, lambda: client.sender("queue/x"):
            with pytest.raises(Error, match="fork") as caught:
                call()
            assert caught.value.errno == errno.ECHILD
        message.release()
        client.close()
        with tensorferry.connect() as own:
            own.sender("queue/test").send("from the child")

    fork(child).finish()
    message.requeue()
    got = [receiver.recv(10) for _ in range(2)]
    assert sorted(message.deliveries for message in got) == [1, 2]
    assert view.sum() == 6


def test_a_childs_write_to_an_inherited_view_is_its_own(client, ends, fork):
    sender, receiver = ends("mailbox/m")
    sender.send(np.ones(4))
    views = receiver.recv(10).numpy(), client.pack(np.ones(4)).numpy()

    def child():
        for view in views:
            view *= 2
            assert view.sum() == 8

    fork(child).finish()
    assert [view.sum() for view in views] == [4, 4]


def test_a_living_child_does_not_hide_its_parents_death(ends, spawn):
    sender, receiver = ends()
    sender.send("job")
    source = """if True:
        import os, sys, tensorferry
        message = tensorferry.connect().receiver("queue/test").recv(30)
        if os.fork() == 0:
            print(os.getpid(), flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    parent = spawn([sys.executable, "-c", source], **pipes)
    child = int(parent.stdout.readline())
    parent.kill()
    assert receiver.recv(30).deliveries == 2
    os.kill(child, 0)


# ---- asyncio -----------------------------------------------------------------------------------


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


@pytest.mark.parametrize("channel", ["mailbox/m", "queue/q"])
def test_many_requests_in_flight_take_no_threads_or_descriptors(ends, channel):
    sender, receiver = ends(channel)

    def resources():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    async def main():
        threads, descriptors = resources()
        asking = asyncio.gather(*(sender.request_async(number) for number in range(500)))
        requests = [await receiver.recv_async() for _ in range(500)]
        assert resources()[0] <= threads and resources()[1] < descriptors + 20
        for request in reversed(requests):
            await request.reply_async(-request.numpy())
        assert [reply.numpy() for reply in await asking] == [-number for number in range(500)]

    run(main())


@pytest.mark.parametrize("channel", ["mailbox/m", "queue/q"])
def test_cancelling_a_receive_loses_no_message(ends, channel):
    sender, receiver = ends(channel)
    rng = random.Random(26)

    def produce():
        for number in range(300):
            sender.send(number)
            time.sleep(number % 3 / 1000)

    async def main():
        got, cancelled = [], 0
        while len(got) < 300:
            task = asyncio.create_task(receiver.recv_async())
            for _ in range(rng.randrange(4)):
                await asyncio.sleep(rng.choice([0, 0.0005]))
            task.cancel()
            try:
                got.append((await task).numpy())
            except asyncio.CancelledError:
                cancelled += 1
                assert time.monotonic() < limit
        assert got == list(range(300)) and cancelled

    limit = time.monotonic() + 60
    producer = threading.Thread(target=produce)
    producer.start()
    asyncio.run(main())
    producer.join()


GIVING_UP = {
    "trying": lambda port, *value: (port.send if value else port.recv)(*value, 0),
    "timing out": lambda port, *value: (port.send if value else port.recv)(*value, 0.02),
    "cancelling": lambda port, *value: asyncio.run(
        asyncio.wait_for((port.send_async if value else port.recv_async)(*value), 0.02)
    ),
}


@pytest.mark.parametrize("how", GIVING_UP)
def test_one_who_gives_up_leaves_messages_and_room_to_others(client, how):
    sender, idle_sender = (client.sender("queue/q", max_messages=1) for _ in range(2))
    receiver, idle_receiver, waiter = (client.receiver("queue/q") for _ in range(3))
    payload, gave_up = np.zeros(1 << 20), (TimeoutError, asyncio.TimeoutError)
    with pytest.raises(gave_up):
        GIVING_UP[how](idle_receiver)
    assert tensorferry.wait([waiter], 0.02) == []
    client.stats()  # The broker has now heard of both.
    sender.send(payload, 10)
    with pytest.raises(gave_up):
        GIVING_UP[how](idle_sender, payload)
    receiver.recv(10).release()
    sender.send(payload, 10)
    receiver.recv(10).release()


def test_a_result_that_cancelling_discards_is_delivered_again(ends):
    (sender, busy), (_, idle) = ends("queue/busy"), ends("queue/idle")

    async def main():
        first = asyncio.create_task(busy.recv_async())
        both = asyncio.gather(first, idle.recv_async())
        await asyncio.wait([first])
        both.cancel()
        await asyncio.wait([both])

    sender.send("job")
    run(main())
    gc.collect()
    assert busy.recv(10).numpy() == "job"


@pytest.mark.parametrize("bound", ["channel", "pool"])
def test_sends_wait_for_room_in_order_without_blocking_the_loop(client, bound):
    sender = client.sender("queue/q", max_messages=1 if bound == "channel" else None)
    payload = np.zeros(1 if bound == "channel" else 40 << 20, np.uint8)

    async def main():
        await sender.send_async([0, payload])
        sends = [asyncio.create_task(sender.send_async([n, payload], 50)) for n in range(1, 5)]
        await asyncio.sleep(0.02)
        with pytest.raises(TimeoutError):
            await sender.send_async("late", timeout=0.01)
        assert not any(send.done() for send in sends)
        sends[0].cancel()
        sends[2].cancel()
        finishing = asyncio.create_task(sender.finish_async())
        got = []
        async for message in client.receiver("queue/q"):
            with message:
                got.append(message.numpy()[0])
        await finishing
        assert got == [0, 2, 4]

    run(main())


def test_tickets_and_loans_can_be_awaited(client, ends):
    sender, receiver = ends()

    async def main():
        draft = client.pack(np.ones(3))
        ticket = await sender.post_async(draft, keep=True)
        with pytest.raises(TimeoutError):
            await ticket.await_readers_async(timeout=0.01)
        with pytest.raises(KeyError):
            async for message in receiver:
                raise KeyError(message.nbytes)
        del message
        waiting = asyncio.gather(ticket.await_readers_async(), draft.reclaim_async())
        await asyncio.sleep(0.01)
        with await receiver.recv_async() as again:
            assert not waiting.done() and again.deliveries == 2
        await waiting
        loan = await sender.lend_async(np.ones(3))
        (await receiver.recv_async()).release()
        await loan.reclaim_async()
        await sender.flush_async()

    run(main())


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_closing_or_losing_the_broker_ends_a_tasks_wait(broker, client, ending):
    async def main():
        waiting = asyncio.create_task(client.receiver("mailbox/m").recv_async())
        await asyncio.sleep(0.02)
        client.close() if ending == "close" else broker.kill()
        with pytest.raises(Error):
            await waiting

    run(main())


def test_a_requester_learns_that_the_server_died(client, fork):
    def serve():
        with tensorferry.connect().receiver("mailbox/m").recv(30):
            os.kill(os.getpid(), signal.SIGKILL)

    server = fork(serve)
    with pytest.raises(Error) as caught:
        run(client.sender("mailbox/m").request_async(1))
    assert caught.value.errno == errno.EPIPE
    wait_until(lambda: server.exitcode == -signal.SIGKILL)
