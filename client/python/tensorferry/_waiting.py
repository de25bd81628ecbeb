"""Waiting, in a thread or in an event loop, for calls of the extension that returned None.

Such a call takes (..., deadline, patience), and raises TimeoutError itself once the deadline has
passed, with the library's account of why. Sleeping here holds neither the GIL nor a port's lock.
"""

from __future__ import annotations

import os
import select
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from . import _native

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

BRIEF_NS = 10_000_000
"""How long a call may wait with its port's lock, in the library, which wakes faster than `sleep`.
A second thread waits this long at most, and only once; see native/port.c."""
SLICE_NS = 500_000_000
"""A signal that lands just before a sleep, or on another thread, is seen after this at most."""
_FIRST_PAUSE, _LAST_PAUSE = 0.0005, 0.02


class Event(NamedTuple):
    """What to sleep until: a WAIT_* kind of the port itself, or of a ticket or draft of it."""

    port: _native.Port
    kind: int
    subject: _native.Ticket | _native.Message | None = None
    readers: int = 0

    def watch(self, bell: int) -> _native.Watch:
        return self.port.watch(bell, self.kind, self.subject, self.readers)


def _seconds_until(deadline: int, longest_ns: int = SLICE_NS) -> float:
    return max(0, min(deadline - time.monotonic_ns(), longest_ns)) / 1e9


def _new_bell() -> int:
    return os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)


# ---- Threads -----------------------------------------------------------------------------------


def retry(
    call: Callable[..., T | None], deadline: int, *arguments: Any, patience: int = SLICE_NS
) -> T:
    """For calls that hold no port's lock, and so may do their own sleeping."""
    while (result := call(*arguments, deadline, patience)) is None:
        pass
    return result


def sleep(events: Sequence[Event], deadline: int) -> list[bool]:
    """Which events have happened, once one has, or after a slice, or at the deadline."""
    until = min(deadline, time.monotonic_ns() + SLICE_NS)
    ports = {event.port for event in events}
    watches = []
    bell = _new_bell()
    try:
        for event in events:
            watches.append(event.watch(bell))
        poller = select.poll()
        poller.register(bell, select.POLLIN)
        while True:
            for port in ports:
                if (descriptor := port.arm()) >= 0:
                    poller.register(descriptor, select.POLLIN)
            ready = [watch.is_ready() for watch in watches]
            seconds = _seconds_until(until)
            if any(ready) or not seconds:
                return ready
            poller.poll(seconds * 1000)
    finally:
        for watch in watches:
            watch.cancel()
        os.close(bell)


def block(event: Event | None, call: Callable[..., T | None], deadline: int, *arguments: Any) -> T:
    """Make `call` again after each `event`, or, where there is none to wait on, after pauses."""
    pause = _FIRST_PAUSE
    while True:
        if event:
            sleep([event], deadline)
        else:
            time.sleep(min(pause, _seconds_until(deadline)))
            pause = min(2 * pause, _LAST_PAUSE)
        if (result := call(*arguments, deadline, 0)) is not None:
            return result


# ---- asyncio -----------------------------------------------------------------------------------


class _Sleepers:
    """The tasks of one event loop that sleep on one port. They share its two descriptors."""

    def __init__(self, loop: asyncio.AbstractEventLoop, port: _native.Port) -> None:
        self._loop = loop
        self._port = port
        self._descriptor = -1
        self._futures: dict[_native.Watch, asyncio.Future[None]] = {}
        self._bell = _new_bell()
        loop.add_reader(self._bell, self._on_bell)

    async def sleep(self, event: Event, deadline: int) -> None:
        watch = timer = None
        future = self._loop.create_future()
        try:
            watch = event.watch(self._bell)
            self._futures[watch] = future
            descriptor = self._port.arm()
            if descriptor != self._descriptor:
                self._descriptor = descriptor
                self._loop.add_reader(descriptor, self._port.arm)
            # The library watches only the send that timed out last, which may be another thread's.
            longest = SLICE_NS if event.kind == _native.WAIT_SEND else 3600 * 10**9
            timer = self._loop.call_later(_seconds_until(deadline, longest), _wake, future)
            await future
        finally:
            if timer:
                timer.cancel()
            if watch:
                watch.cancel()
                del self._futures[watch]
            if not self._futures:
                self._close()

    def _on_bell(self) -> None:
        os.eventfd_read(self._bell)
        for watch, future in self._futures.items():
            if watch.is_ready():
                _wake(future)

    def _close(self) -> None:
        del _sleepers[self._loop, self._port]
        self._loop.remove_reader(self._bell)
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
        os.close(self._bell)


_sleepers: dict[tuple[asyncio.AbstractEventLoop, _native.Port], _Sleepers] = {}


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def sleep_async(event: Event, deadline: int) -> None:
    import asyncio

    key = asyncio.get_running_loop(), event.port
    if key not in _sleepers:
        _sleepers[key] = _Sleepers(*key)
    await _sleepers[key].sleep(event, deadline)


async def block_async(
    event: Event | None, call: Callable[..., T | None], deadline: int, *arguments: Any
) -> T:
    """As `block`, but it tries first. The call runs in the task, so cancelling loses no result."""
    import asyncio

    pause = _FIRST_PAUSE
    while (result := call(*arguments, deadline, 0)) is None:
        if event:
            await sleep_async(event, deadline)
        else:
            await asyncio.sleep(min(pause, _seconds_until(deadline)))
            pause = min(2 * pause, _LAST_PAUSE)
    return result


class Turns:
    """Lets a loop's tasks use a sender in the order of their asking, so only one waits for room."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    async def take(self, deadline: int) -> asyncio.Lock:
        """Returns the lock, held."""
        import asyncio

        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._loop, self._lock = loop, asyncio.Lock()
        lock = self._lock
        if deadline == _native.FOREVER:
            await lock.acquire()
            return lock
        # wait_for() would queue a new task, which a later sender with no timeout could overtake.
        task = asyncio.current_task()
        assert task
        expired = []

        def expire() -> None:
            expired.append(task.cancel())

        timer = loop.call_later(_seconds_until(deadline, deadline), expire)
        try:
            await lock.acquire()
        except asyncio.CancelledError:
            # Python 3.11 began to count cancellations, so that another one is not swallowed here.
            if expired and not getattr(task, "uncancel", int)():
                raise TimeoutError("earlier sends of this sender still wait for room") from None
            raise
        finally:
            timer.cancel()
        return lock
