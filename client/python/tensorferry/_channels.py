"""The two ends of a channel, and the tickets that follow what was sent."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native, _waiting
from ._errors import EndOfQueue, InvalidArgument, checked
from ._messages import Draft, Message
from ._structure import Metadata
from ._waiting import Event, Turns, block, block_async

if TYPE_CHECKING:
    from ._client import Client

P = TypeVar("P", bound="_Port")
W = TypeVar("W", bound="Receiver | Sender | Ticket | Draft")

_Options = tuple[int, int, int, int]
"""The flags, version, part and parts of ferry_send_options."""
_PLAIN: _Options = (0, 0, 0, 0)
_REQUEST: _Options = (_native.SEND_REQUEST, 0, 0, 0)


def _options(version: int | None, part: int, parts: int, flags: int = 0) -> _Options:
    if version is None:
        if part or parts != 1:
            raise InvalidArgument("the parts of a version must name it: give `version` too")
        return (flags, 0, 0, 0)
    return (
        flags | _native.SEND_NUMBERED,
        checked("version", version, least=0, bits=63),
        checked("part", part, least=0),
        checked("parts", parts),
    )


class _Port:
    def __init__(self, client: Client, channel: str, port: _native.Port) -> None:
        self.client = client
        self.channel = channel
        self._port = port
        self._patience = client._patience

    @property
    def closed(self) -> bool:
        return self._port.is_closed()

    def close(self) -> None:
        """What was sent is still delivered, and what was received stays readable.

        A sender first waits for a GPU that is still writing its messages.
        """
        self._port.close(False)

    def __enter__(self: P) -> P:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._port.close(kind is not None)

    def __repr__(self) -> str:
        closed = ", closed" if self.closed else ""
        return f"<tensorferry.{type(self).__name__} {self.channel!r}{closed}>"


class Sender(_Port):
    """Sends on one channel. Threads and tasks may share it. A send that fails has sent nothing."""

    def __init__(self, client: Client, channel: str, port: _native.Port) -> None:
        super().__init__(client, channel, port)
        self._turns = Turns()

    def send(
        self,
        value: Any,
        timeout: float | None = None,
        *,
        metadata: Metadata = None,
        version: int | None = None,
        part: int = 0,
        parts: int = 1,
    ) -> None:
        """Send a tensor, a nesting of tensors and plain values, or a `Draft`, which is given away.

        Tensors are copied, and may be changed as soon as this returns (on a GPU: in the current
        stream's order). Pool tensors are lent instead; see `lend`. On a topic, `version` numbers
        it, and it appears once all its `parts` have been sent.
        """
        deadline = _native.deadline(timeout)
        if metadata is None and version is None and not part and parts == 1:
            is_plain_draft = type(value) is Draft and not (value._lenders or value._follows_torch)
            packed = self._port.offer(value._native if is_plain_draft else value)
            if packed is True:
                return
            if packed:
                with self.client._wrap(packed) as draft:
                    self._post(draft, None, _PLAIN, False, False, deadline)
                return
        self._post(value, metadata, _options(version, part, parts), False, False, deadline)

    def lend(
        self,
        value: Any,
        timeout: float | None = None,
        *,
        metadata: Metadata = None,
        version: int | None = None,
        part: int = 0,
        parts: int = 1,
    ) -> Draft:
        """Send, and keep the draft: to send it elsewhere too, or to `reclaim` it for writing."""
        deadline, options = _native.deadline(timeout), _options(version, part, parts)
        draft = self._draft_of(value, metadata, deadline)
        self._post(draft, None, options, False, True, deadline)
        return draft

    def post(
        self,
        value: Any,
        timeout: float | None = None,
        *,
        request: bool = False,
        keep: bool = False,
        metadata: Metadata = None,
        version: int | None = None,
        part: int = 0,
        parts: int = 1,
    ) -> Ticket:
        """Send, and return a ticket for the message's readers or, with `request`, for its reply.

        With `keep`, a draft is lent, not given.
        """
        options = _options(version, part, parts, _native.SEND_REQUEST if request else 0)
        ticket = self._post(value, metadata, options, True, keep, _native.deadline(timeout))
        return Ticket(self, ticket, request)

    def request(
        self, value: Any, timeout: float | None = None, *, metadata: Metadata = None
    ) -> Message:
        """Send, and wait for the reply. `timeout` covers both."""
        deadline = _native.deadline(timeout)
        ticket = self._post(value, metadata, _REQUEST, True, False, deadline)
        try:
            return self._await_reply(ticket, deadline)
        finally:
            ticket.release()

    async def send_async(
        self,
        value: Any,
        timeout: float | None = None,
        *,
        metadata: Metadata = None,
        version: int | None = None,
        part: int = 0,
        parts: int = 1,
    ) -> None:
        """If this is cancelled, nothing was sent. Concurrent calls go out in their order."""
        options = _options(version, part, parts)
        await self._post_async(value, metadata, options, False, False, _native.deadline(timeout))

    async def lend_async(
        self,
        value: Any,
        timeout: float | None = None,
        *,
        metadata: Metadata = None,
        version: int | None = None,
        part: int = 0,
        parts: int = 1,
    ) -> Draft:
        deadline, options = _native.deadline(timeout), _options(version, part, parts)
        if not isinstance(value, Draft):
            value, metadata = await self.client._pack_async(value, metadata, deadline), None
        await self._post_async(value, metadata, options, False, True, deadline)
        return value

    async def post_async(
        self,
        value: Any,
        timeout: float | None = None,
        *,
        request: bool = False,
        keep: bool = False,
        metadata: Metadata = None,
        version: int | None = None,
        part: int = 0,
        parts: int = 1,
    ) -> Ticket:
        options = _options(version, part, parts, _native.SEND_REQUEST if request else 0)
        deadline = _native.deadline(timeout)
        ticket = await self._post_async(value, metadata, options, True, keep, deadline)
        return Ticket(self, ticket, request)

    async def request_async(
        self, value: Any, timeout: float | None = None, *, metadata: Metadata = None
    ) -> Message:
        """Any number may be in flight. Once one is cancelled, its reply is dropped."""
        deadline = _native.deadline(timeout)
        ticket = await self._post_async(value, metadata, _REQUEST, True, False, deadline)
        try:
            event = Event(self._port, _native.WAIT_REPLY, ticket)
            return Message(await block_async(event, ticket.await_reply, deadline), None)
        finally:
            ticket.release()

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the channel's home has accepted everything that was sent."""
        self._flush(False, _native.deadline(timeout))

    def finish(self, timeout: float | None = None) -> None:
        """Flush, and tell the queue that this sender has no more. Closing does not say so."""
        self._flush(True, _native.deadline(timeout))

    async def flush_async(self, timeout: float | None = None) -> None:
        await self._flush_async(False, _native.deadline(timeout))

    async def finish_async(self, timeout: float | None = None) -> None:
        await self._flush_async(True, _native.deadline(timeout))

    def _flush(self, finishes: bool, deadline: int) -> None:
        if not self._port.flush(finishes, deadline, self._patience):
            block(Event(self._port, _native.WAIT_FLUSH), self._port.flush, deadline, finishes)

    async def _flush_async(self, finishes: bool, deadline: int) -> None:
        event = Event(self._port, _native.WAIT_FLUSH)
        turn = await self._turns.take(deadline)
        try:
            await _waiting.sleep_async(event, deadline)  # A flush that is not ready would block.
            await block_async(event, self._port.flush, deadline, finishes)
        finally:
            turn.release()

    def _event(self) -> Event:
        return Event(self._port, _native.WAIT_SEND)

    def _draft_of(self, value: Any, metadata: Metadata, deadline: int) -> Draft:
        if not isinstance(value, Draft):
            return self.client._pack(value, metadata, deadline)
        if metadata is not None:
            raise InvalidArgument("a draft has its metadata already; give it when you make one")
        return value

    def _post(
        self,
        value: Any,
        metadata: Metadata,
        options: _Options,
        wants_ticket: bool,
        keep: bool,
        deadline: int,
    ) -> Any:
        draft, port = self._draft_of(value, metadata, deadline), self._port
        gives = not keep and draft._may_be_given()
        if gives:
            options = (options[0] | _native.SEND_GIFT, *options[1:])
        native = draft._depart()
        try:
            result = port.post(native, options, wants_ticket, deadline, self._patience) or block(
                self._event(), port.post, deadline, native, options, wants_ticket
            )
        except BaseException:
            port.disarm()
            # Or the traceback would keep the pool's memory from the caller's next try.
            if draft is not value:
                draft.release()
            raise
        if not gives:
            draft._departed(port, keep)
        return result

    async def _post_async(
        self,
        value: Any,
        metadata: Metadata,
        options: _Options,
        wants_ticket: bool,
        keep: bool,
        deadline: int,
    ) -> Any:
        turn = await self._turns.take(deadline)
        draft, port = value, self._port
        try:
            if isinstance(value, Draft):
                self._draft_of(value, metadata, deadline)
            else:
                draft = await self.client._pack_async(value, metadata, deadline)
            gives = not keep and draft._may_be_given()
            if gives:
                options = (options[0] | _native.SEND_GIFT, *options[1:])
            arguments = draft._depart(), options, wants_ticket
            result = await block_async(self._event(), port.post, deadline, *arguments)
            if not gives:
                draft._departed(port, keep)
            return result
        except BaseException:
            port.disarm()
            raise
        finally:
            turn.release()
            if draft is not value:
                draft.release()

    def _await_reply(self, ticket: _native.Ticket, deadline: int) -> Message:
        reply = ticket.await_reply(deadline, self._patience) or block(
            Event(self._port, _native.WAIT_REPLY, ticket), ticket.await_reply, deadline
        )
        return Message(reply, None)


class Ticket:
    """Follows one sent message. It keeps no tensor memory alive."""

    def __init__(self, sender: Sender, native: _native.Ticket, is_request: bool) -> None:
        self._sender = sender
        self._native = native
        self._is_request = is_request

    def await_reply(self, timeout: float | None = None) -> Message:
        """The reply to a request. Raises `Error` if the other side died or will not reply."""
        return self._sender._await_reply(self._native, _native.deadline(timeout))

    def await_readers(self, count: int = 1, timeout: float | None = None) -> None:
        """Wait for its acknowledgement, or until `count` subscribers are done with a version."""
        call, deadline = self._native.await_readers, _native.deadline(timeout)
        event = self._readers_event(count)
        if not call(count, deadline, self._sender._patience):
            block(event, call, deadline, count)

    async def await_reply_async(self, timeout: float | None = None) -> Message:
        event = Event(self._sender._port, _native.WAIT_REPLY, self._native)
        reply = await block_async(event, self._native.await_reply, _native.deadline(timeout))
        return Message(reply, None)

    async def await_readers_async(self, count: int = 1, timeout: float | None = None) -> None:
        call, deadline = self._native.await_readers, _native.deadline(timeout)
        await block_async(self._readers_event(count), call, deadline, count)

    def release(self) -> None:
        """Stop following the message, as dropping the ticket would. A later reply is dropped."""
        self._native.release()

    def __repr__(self) -> str:
        kind = "request" if self._is_request else "message"
        return f"<tensorferry.Ticket for a {kind} on {self._sender.channel!r}>"

    def _readers_event(self, count: int) -> Event:
        readers = checked("count", count, least=0)
        return Event(self._sender._port, _native.WAIT_READERS, self._native, readers)

    def _event(self) -> Event:
        if self._is_request:
            return Event(self._sender._port, _native.WAIT_REPLY, self._native)
        return self._readers_event(1)


class Receiver(_Port):
    """Receives from one channel. Threads and tasks may share it.

    `for` and `async for` stop at a queue's end. They acknowledge each message when its turn of the
    loop ends, and requeue it if an exception ends the loop. Requests wait for their reply instead.
    """

    def __init__(self, client: Client, channel: str, port: _native.Port) -> None:
        super().__init__(client, channel, port)
        self._unclaimed: list[_native.Message] = []  # Taken by calls that a signal then ended.

    def recv(self, timeout: float | None = None) -> Message:
        """The next message. Raises `EndOfQueue` once there will be no more."""
        deadline, port = _native.deadline(timeout), self._port
        taken: list[_native.Message] = []
        try:
            if self._unclaimed:
                self._claim(taken)
            if not taken and not port.recv(taken, deadline, self._patience):
                block(self._event(), port.recv, deadline, taken)
            return Message(taken[0], self)
        except BaseException:
            self._unclaimed[:0] = taken
            del taken[:]
            port.disarm()
            raise

    async def recv_async(self, timeout: float | None = None) -> Message:
        """If this is cancelled, the next call gets the message that it would have got."""
        import asyncio

        deadline = _native.deadline(timeout)
        taken: list[_native.Message] = []
        await asyncio.sleep(0)  # Or a busy channel would starve every other task.
        try:
            self._claim(taken)
            if not taken:
                await block_async(self._event(), self._port.recv, deadline, taken)
            return Message(taken[0], self)
        except BaseException:
            self._unclaimed[:0] = taken
            del taken[:]
            self._port.disarm()
            raise

    def _claim(self, taken: list[_native.Message]) -> None:
        # No call lies between these, so neither does a signal's handler or another thread.
        taken += self._unclaimed[:1]
        del self._unclaimed[:1]

    def messages(self, timeout: float | None = None, *, acknowledge: bool = True) -> Messages:
        """Iterate with a timeout for each message, or leave settling them to the caller."""
        return Messages(self, timeout, acknowledge)

    def __iter__(self) -> Iterator[Message]:
        return self.messages()

    def __aiter__(self) -> AsyncIterator[Message]:
        return self.messages()

    def _event(self) -> Event:
        return Event(self._port, _native.WAIT_RECV)


class Messages:
    """Not a generator, which could not tell `break` from an exception as it is dropped."""

    __slots__ = ("_acknowledges", "_cursor", "_receiver", "_timeout")

    def __init__(self, receiver: Receiver, timeout: float | None, acknowledges: bool) -> None:
        self._receiver = receiver
        self._timeout = timeout
        self._acknowledges = acknowledges
        self._cursor = _native.Cursor()

    # A loop gets a cursor of its own, which ends with it even if a variable keeps this object.
    def __iter__(self) -> Messages:
        self._cursor.move(None)
        return Messages(self._receiver, self._timeout, self._acknowledges)

    __aiter__ = __iter__

    def __next__(self) -> Message:
        self._cursor.move(None)
        try:
            return self._follow(self._receiver.recv(self._timeout))
        except EndOfQueue:
            raise StopIteration from None

    async def __anext__(self) -> Message:
        self._cursor.move(None)
        try:
            return self._follow(await self._receiver.recv_async(self._timeout))
        except EndOfQueue:
            raise StopAsyncIteration from None

    def _follow(self, message: Message) -> Message:
        if self._acknowledges:
            self._cursor.move(message._native)
        return message


def wait(things: Iterable[W], timeout: float | None = None) -> list[W]:
    """Those of `things` that are ready, once any is; an empty list if time runs out first.

    A receiver is ready when `recv` will not wait, a ticket when its reply or acknowledgement has
    come, a lent draft when `reclaim` will not wait, and a sender when the send that last timed out
    is worth trying again.
    """
    deadline, candidates = _native.deadline(timeout), list(things)
    for thing in candidates:
        if not isinstance(thing, (_Port, Ticket, Draft)):
            raise TypeError(f"wait for receivers, senders, tickets and drafts, not for {thing!r}")
    if holding := [thing for thing in candidates if getattr(thing, "_unclaimed", None)]:
        return holding
    events = [event for thing in candidates if (event := thing._event())]
    if len(events) != len(candidates):
        raise InvalidArgument(
            "to be waited for, a draft must be on loan through exactly one sender"
        )
    ready = [False] * len(events)
    try:
        while events:
            ready = _waiting.sleep(events, deadline)
            if any(ready) or time.monotonic_ns() >= deadline:
                break
    finally:
        for thing, is_ready in zip(candidates, ready, strict=True):
            if isinstance(thing, _Port) and not is_ready:
                thing._port.disarm()
    return [thing for thing, is_ready in zip(candidates, ready, strict=True) if is_ready]
