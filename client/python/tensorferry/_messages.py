"""Drafts, which are written and sent, and messages, which are received and settled."""

from __future__ import annotations

import sys
from collections import deque
from errno import EBADF, EBUSY
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native, _structure
from ._errors import Error, InvalidArgument
from ._tensors import DEVICES, HOST, is_subclass, stream_address, torch_stream
from ._views import Views
from ._waiting import BRIEF_NS, Event, block, block_async, retry

if TYPE_CHECKING:
    from ._channels import Receiver

T = TypeVar("T", bound=Views)
_NAMES_SHOWN = 5


class Draft(Views):
    """A message in the pool that is still its sender's: write to its views, then send it.

    `Sender.send` gives it away. `Sender.lend` freezes it until `reclaim` returns.
    """

    __slots__ = ("_follows_torch", "_is_filling", "_lenders")

    def __init__(self, native: _native.Message, is_filling: bool = False) -> None:
        self._native = native
        self._is_filling = is_filling
        self._follows_torch = False
        self._lenders: tuple[_native.Port, ...] = ()

    def numpy(self, *, writable: bool = True, timeout: float | None = None) -> Any:
        """Its tensors as NumPy arrays, to write to."""
        if self._lenders or self._is_filling:
            self._prepare_writing(timeout)
        if self._native.gpu() != HOST:
            raise InvalidArgument("NumPy cannot write to a draft on a GPU; use torch() or fill()")
        return Views.numpy(self)

    def torch(
        self, device: Any = None, *, readonly: bool = False, timeout: float | None = None
    ) -> Any:
        """Its tensors as torch's, to write to. On a GPU, sending follows the current stream."""
        if device is not None:
            raise InvalidArgument("a draft's views are where it is; give client.draft() a device")
        self._prepare_writing(timeout)
        self._follows_torch = True
        return Views.torch(self)

    def dlpack(self, *arguments: Any, **options: Any) -> Any:
        """Its tensors for another library to write to, on `stream`. See `Message.dlpack`."""
        self._prepare_writing(options.get("timeout"))
        self._follows_torch = False
        return Views.dlpack(self, *arguments, **options)

    def fill(self, value: Any, *, cast: bool = False) -> None:
        """Copy the tensors in `value` into those of the same names; the others stay as they are."""
        self._check_unfrozen()
        self._native.fill(_structure.flatten(value)[0], cast)
        self._is_filling = True

    def reclaim(self, timeout: float | None = None) -> None:
        """Wait until every receiver is done with it, so that it may be written to again."""
        deadline = _native.deadline(timeout)
        if self._lenders and not self._native.reclaim(self._lenders, deadline, BRIEF_NS):
            block(self._event(), self._native.reclaim, deadline, self._lenders)
        self._lenders = ()

    async def reclaim_async(self, timeout: float | None = None) -> None:
        deadline = _native.deadline(timeout)
        if self._lenders:
            await block_async(self._event(), self._native.reclaim, deadline, self._lenders)
        self._lenders = ()

    def release(self) -> None:
        """Let go of it now, as dropping it would. Receivers and views keep what they have."""
        self._native.settle(_native.ACKNOWLEDGE, True)
        self._lenders = ()

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<tensorferry.Draft {self._describe()}{', on loan' if self._lenders else ''}>"

    def _check_unfrozen(self) -> None:
        if self._lenders:
            raise Error("this draft is on loan; reclaim() it before writing to it", EBUSY)

    def _prepare_writing(self, timeout: float | None) -> None:
        self._check_unfrozen()
        if self._is_filling:
            self.synchronize(timeout)
            self._is_filling = False

    def _event(self) -> Event | None:
        # Loans through several senders have no one descriptor.
        if len(self._lenders) != 1:
            return None
        return Event(self._lenders[0], _native.WAIT_RECLAIM, self._native)

    def _may_be_given(self) -> bool:
        return not self._lenders

    def _depart(self) -> _native.Message:
        if self._follows_torch and (gpu := self._native.gpu()) != HOST:
            self._native.set_stream(torch_stream(gpu), None)
        return self._native

    def _departed(self, port: _native.Port, keep: bool) -> None:
        if port not in self._lenders:
            self._lenders = tuple(sorted((*self._lenders, port), key=id))
        if not keep:
            self.release()


class PinningDraft(Draft):
    """Lends tensors of torch's caching allocator, which would reuse them as soon as they are
    dropped. So it outlives its own release, and keeps them, until the loan is back."""

    __slots__ = ()
    _on_loan: deque[tuple[_native.Message, tuple[_native.Port, ...]]] = deque()  # noqa: RUF012

    def release(self) -> None:
        if self._lenders:
            self._on_loan.append((self._native, self._lenders))
            self._native = _native.Message()
        super().release()

    __del__ = release

    def _may_be_given(self) -> bool:
        return False

    @classmethod
    def collect(cls) -> None:
        """Let go of those that have come back."""
        for _ in range(len(cls._on_loan)):
            try:
                native, lenders = loan = cls._on_loan.popleft()
            except IndexError:
                return
            try:
                native.reclaim(lenders, 0, 0)
            except (TimeoutError, Error):
                cls._on_loan.append(loan)


class Message(Views):
    """A received message.

    Leaving its `with` block acknowledges it, or requeues it if an exception ends the block, and
    then releases it. Dropping it acknowledges it only if it was read and is no request.
    """

    __slots__ = ("_receiver",)

    def __init__(self, native: _native.Message, receiver: Receiver | None) -> None:
        self._native = native
        self._receiver = receiver

    @property
    def version(self) -> int:
        """Its number on a topic."""
        return self._native.info()[1]

    @property
    def parts(self) -> int:
        """How many publishers this version came from."""
        return self._native.info()[2]

    @property
    def deliveries(self) -> int:
        """1 the first time, and more if a queue has had to deliver it again."""
        return self._native.info()[3]

    @property
    def is_request(self) -> bool:
        """Whether its sender awaits a `reply`."""
        return bool(self._native.info()[4] & _native.IS_REQUEST)

    @property
    def is_writable(self) -> bool:
        """Whether nobody else sees its tensors, as in a gift to a mailbox."""
        return bool(self._native.info()[4] & _native.IS_WRITABLE)

    @property
    def is_partial(self) -> bool:
        """Whether some tensors of this lazy message are on another host."""
        return bool(self._native.info()[4] & _native.IS_PARTIAL)

    def read_into(
        self, target: Any, timeout: float | None = None, *, strict: bool = True, cast: bool = False
    ) -> None:
        """Copy the tensors into those at the same places in `target`, such as a `state_dict()`.

        A wrong name, shape or dtype is refused before anything is written. Without `strict`, the
        message may have more tensors than `target`. With `cast`, float32, float16 and bfloat16 are
        converted. A `Shard` or DTensor gets its own region, however the sender had sharded it. Of
        a lazy message, only what is read crosses the network.
        """
        deadline = _native.deadline(timeout)
        walk = _structure.Flattener(writing=True)
        with self._reading():
            walk.walk(target, None, 0)
            self._check_names(list(walk.names), strict)
            self._read(walk.entries, cast, deadline)
        _tell_autograd([entry[1] for entry in walk.entries])

    def _check_names(self, wanted: list[str], strict: bool) -> None:
        sent = dict.fromkeys(row[0] for row in self._native.table())
        problems = []
        if missing := [name for name in wanted if name not in sent]:
            problems.append(f"the message lacks {_some(missing)}")
        for name in wanted:
            sent.pop(name, None)
        if strict and sent:
            # Bytes travel as tensors, but are plain values, which a target need have no place for.
            def overlook(name: str) -> bytearray:
                sent.pop(name, None)
                return bytearray()

            names = dict.fromkeys([*wanted, *sent])
            _structure.rebuild(self._distinct_metadata(), names, overlook)
        if strict and sent:
            problems.append(f"the target lacks {_some(list(sent))}, which strict=False would skip")
        if problems:
            raise InvalidArgument("; ".join(problems))

    def land(self, device: Any, timeout: float | None = None, *, stream: Any = None) -> None:
        """Move its tensors into the pool on `device`, where later views will find them.

        The copy is ordered on `stream`; by default on torch's current one, if torch uses the GPU.
        """
        native, deadline, target = self._native, _native.deadline(timeout), DEVICES[device]
        gpu, torch = target or native.gpu(), sys.modules.get("torch")
        if stream is not None:
            native.set_stream(stream_address(stream), stream)
        elif gpu != HOST and torch and torch.cuda.is_initialized():
            native.set_stream(torch_stream(gpu), None)
        retry(native.land, deadline, target, patience=_native.FOREVER)
        if target == HOST:
            retry(native.synchronize, deadline)

    def reply(self, value: Any = None, timeout: float | None = None, *, keep: bool = False) -> None:
        """Answer this request, and acknowledge it. With `keep`, a draft is lent, not given."""
        receiver = self._replier()
        if not isinstance(value, Draft):
            value, keep = receiver.client._pack(value, None, _native.deadline(timeout)), False
        receiver._port.reply(self._native, value._depart())
        value._departed(receiver._port, keep)

    async def reply_async(
        self, value: Any = None, timeout: float | None = None, *, keep: bool = False
    ) -> None:
        """A reply waits only for room in the pool."""
        if not isinstance(value, Draft):
            client, deadline = self._replier().client, _native.deadline(timeout)
            value, keep = await client._pack_async(value, None, deadline), False
        self.reply(value, keep=keep)

    def _replier(self) -> Receiver:
        if self._receiver is None:
            raise Error("this message is released, or is itself a reply; it takes none", EBADF)
        return self._receiver

    def acknowledge(self) -> None:
        """Say that it has been dealt with. It stays readable."""
        self._native.settle(_native.ACKNOWLEDGE, False)

    def requeue(self) -> None:
        """Have a queue deliver it again. A mailbox tells the sender's ticket."""
        if not self._native.settle(_native.REQUEUE, False):
            raise InvalidArgument("this message is settled already, and cannot be requeued")

    def release(self) -> None:
        """Acknowledge it unless it is settled, and let its memory go with the last of its views."""
        self.__exit__(None, None, None)

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._native.settle(_native.ACKNOWLEDGE if kind is None else _native.REQUEUE, True)
        self._receiver = None

    def __repr__(self) -> str:
        facts = [self._describe()]
        if facts != ["released"]:
            channel = self._receiver.channel if self._receiver else ""
            facts.append(f"from {channel}" if channel else "a reply")
            facts += [f"version {self.version}"] * channel.startswith("topic/")
            facts += [f"{self.parts} parts"] * (self.parts > 1)
            facts += [f"delivery {self.deliveries}"] * (self.deliveries > 1)
            facts += ["a request"] * self.is_request
        return f"<tensorferry.Message {', '.join(facts)}>"


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def _tell_autograd(tensors: list[Any]) -> None:
    """As after any in-place change, a backward pass that saved the old values must now fail."""
    kinds = {kind for kind in set(map(type, tensors)) if is_subclass(kind, "torch", "Tensor")}
    for tensor in tensors:
        if type(tensor) in kinds and not tensor.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(tensor)
