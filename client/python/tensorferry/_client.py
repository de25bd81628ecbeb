"""A connection to this host's broker, and closing those that are still open as the process ends."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from . import _native, _structure
from ._channels import Receiver, Sender
from ._errors import Error, InvalidArgument, checked
from ._messages import Draft, PinningDraft
from ._structure import Entries, Metadata
from ._tensors import (
    DEVICES,
    DTYPES,
    HOST,
    is_subclass,
    stream_address,
    torch_importer,
    torch_stream,
)
from ._views import numpy_dtype
from ._waiting import BRIEF_NS, SLICE_NS, block_async, retry

StreamUse = Literal["auto", "own", "merged"]
_STREAM_USES = ("auto", "own", "merged")
_DEVICE_OF_SOURCE = -1


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    namespace: str | None = None,
    spin: float | None = None,
    copy_threads: int = 1,
    timeout: float | None = 30,
) -> Client:
    """Attach to the broker on this host: at `socket`, else $FERRY_SOCKET, else its usual place.

    `name` stands for this process in stats and errors. `spin` is how many seconds a wait polls
    before it sleeps, at most half of one; the default adapts. `copy_threads` share large copies.
    """
    if spin is not None and not spin >= 0:
        raise InvalidArgument(f"spin must be seconds, or None, not {spin}")
    spin_ns = 0 if spin is None else int(min(spin * 1e9, SLICE_NS)) or _native.SPIN_NEVER
    path = None if socket is None else os.fsencode(socket)
    arguments = path, name or _script_name(), namespace, spin_ns
    try:
        native = retry(
            _native.connect,
            _native.deadline(timeout),
            *arguments,
            checked("copy_threads", copy_threads),
            patience=_native.FOREVER,
        )
    except Error as error:
        if not str(error).startswith("no broker"):
            raise
        advice = "From Python, `with tensorferry.local_broker():` starts a private one."
        raise Error(f"{str(error).rstrip('.')}. {advice}", error.errno) from None
    return Client(native, os.fsdecode(path or os.environ.get("FERRY_SOCKET", "")), spin_ns)


def _script_name() -> str | None:
    name = os.path.basename(sys.argv[0]) if getattr(sys, "argv", None) else ""
    return name if name.isprintable() and name[:1].isalnum() and len(name) < 64 else None


class Client:
    """Made by `connect`. Threads may share it; a forked child connects anew."""

    def __init__(self, native: _native.Connection, socket: str, spin_ns: int) -> None:
        self._native = native
        self._socket = socket
        self._patience = max(BRIEF_NS, spin_ns)
        self._ports: weakref.WeakValueDictionary[int, Sender | Receiver]
        self._ports = weakref.WeakValueDictionary()
        self._torch_pools: dict[int, Any] = {}
        self._pid = os.getpid()
        self._is_closed = False
        _close_at_exit(self)

    # ---- Channels ------------------------------------------------------------------------------

    def sender(
        self,
        channel: str,
        *,
        max_messages: int | None = None,
        max_bytes: int | None = None,
        max_deliveries: int | None = None,
        senders: int | None = None,
        retain: int | None = None,
        timeout: float | None = None,
    ) -> Sender:
        """Open "mailbox/NAME", "queue/NAME" or "topic/NAME", with "@BROKER" if it lives elsewhere.

        Either side may state the channel's settings. `max_messages` and `max_bytes` bound what
        waits in it. A queue sets a message aside after `max_deliveries`, and ends once `senders`
        have finished. A topic keeps `retain` versions for late joiners.
        """
        settings = _settings(max_messages, max_bytes, max_deliveries, senders, retain)
        options = (*settings, 0, 0, HOST)
        port = retry(
            self._native.open,
            _native.deadline(timeout),
            channel,
            True,
            options,
            patience=_native.FOREVER,
        )
        sender = Sender(self, channel, port)
        self._adopt(sender)
        return sender

    def receiver(
        self,
        channel: str,
        *,
        prefetch: int | None = None,
        lazy: bool = False,
        all_versions: bool = False,
        inspect: bool = False,
        device: Any = None,
        max_messages: int | None = None,
        max_bytes: int | None = None,
        max_deliveries: int | None = None,
        senders: int | None = None,
        retain: int | None = None,
        timeout: float | None = None,
    ) -> Receiver:
        """Open a channel, with the settings of `sender`, and these of its own.

        `prefetch` messages are sent ahead. A `lazy` receiver gets skeletons, and fetches only what
        it reads. With `all_versions`, a topic's publishers wait for it, so it skips none. `inspect`
        looks at what the channel holds without consuming it. Tensors land on `device`, if given.
        """
        flags = (
            _native.LAZY * bool(lazy)
            | _native.ALL_VERSIONS * bool(all_versions)
            | _native.INSPECT * bool(inspect)
            | _native.LAND * (device is not None)
        )
        options = (
            *_settings(max_messages, max_bytes, max_deliveries, senders, retain),
            checked("prefetch", prefetch, least=0),
            flags,
            HOST if device is None else DEVICES[device],
        )
        port = retry(
            self._native.open,
            _native.deadline(timeout),
            channel,
            False,
            options,
            patience=_native.FOREVER,
        )
        receiver = Receiver(self, channel, port)
        self._adopt(receiver)
        return receiver

    def _adopt(self, port: Sender | Receiver) -> None:
        self._ports[id(port)] = port
        if self._is_closed:  # By another thread, while this one was opening.
            port.close()

    def purge(self, channel: str, timeout: float | None = None) -> int:
        """Drop the messages that wait in `channel`, and return how many there were."""
        deadline = _native.deadline(timeout)
        return retry(self._native.purge, deadline, channel, False, patience=_native.FOREVER)

    def delete(self, channel: str, timeout: float | None = None) -> int:
        """Purge `channel`, forget its settings, and fail its senders and receivers."""
        deadline = _native.deadline(timeout)
        return retry(self._native.purge, deadline, channel, True, patience=_native.FOREVER)

    # ---- Memory --------------------------------------------------------------------------------

    def draft(
        self,
        shapes: Mapping[str, Sequence[Any]],
        timeout: float | None = None,
        *,
        device: Any = "cpu",
        metadata: Metadata = None,
    ) -> Draft:
        """Allocate a message in the pool, from {name: (shape, dtype)} or (shape, dtype, device).

        Its contents are undefined until they are written.
        """
        described = b"" if metadata is None else _structure.flat_metadata(metadata)
        call, deadline, where = self._native.draft, _native.deadline(timeout), DEVICES[device]
        return Draft(
            call(shapes, described, where, deadline, SLICE_NS)
            or retry(call, deadline, shapes, described, where)
        )

    def pack(
        self,
        value: Any,
        timeout: float | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
        copy: bool = False,
        metadata: Metadata = None,
    ) -> Draft:
        """Make the draft that sending `value` would make, with more say in how.

        Tensors go to the pool on `device`; by default to that of their own GPU if it has one, else
        to the host's. float32, float16 and bfloat16 are converted to `dtype`. With `copy`, pool
        tensors are copied like any others, and so may be changed at once.
        """
        flat = _structure.flatten(value, metadata)
        return self._pack_flat(flat, device, dtype, copy, _native.deadline(timeout))

    def _pack_flat(
        self, flat: tuple[Entries, bytes], device: Any, dtype: Any, copy: bool, deadline: int
    ) -> Draft:
        where = _DEVICE_OF_SOURCE if device is None else DEVICES[device]
        arguments = *flat, where, 0 if dtype is None else DTYPES[dtype], not copy
        return self._wrap(retry(self._native.pack, deadline, *arguments))

    def _pack(self, value: Any, metadata: Metadata, deadline: int) -> Draft:
        entries, described = _structure.flatten(value, metadata)
        call = self._native.pack
        return self._wrap(
            call(entries, described, _DEVICE_OF_SOURCE, 0, True, deadline, SLICE_NS)
            or retry(call, deadline, entries, described, _DEVICE_OF_SOURCE, 0, True)
        )

    async def _pack_async(self, value: Any, metadata: Metadata, deadline: int) -> Draft:
        arguments = *_structure.flatten(value, metadata), _DEVICE_OF_SOURCE, 0, True
        return self._wrap(await block_async(None, self._native.pack, deadline, *arguments))

    def _wrap(self, packed: _native.Message) -> Draft:
        if not packed.is_pinning():
            return Draft(packed, True)
        PinningDraft.collect()
        return PinningDraft(packed, True)

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: Any = "float32",
        device: Any = "cpu",
        timeout: float | None = None,
    ) -> Any:
        """A long-lived torch tensor in the pool; a NumPy array if `dtype` is NumPy's.

        Sending it, or a contiguous view of it, through this client lends it with no copy. Use
        `Sender.lend` to learn when it may be changed again.
        """
        where, code, deadline = DEVICES[device], DTYPES[dtype], _native.deadline(timeout)
        scalar = dtype if isinstance(dtype, type) else type(dtype)
        if is_subclass(scalar, "numpy", "dtype") or is_subclass(scalar, "numpy", "generic"):
            import numpy

            if where != HOST:
                raise InvalidArgument("NumPy cannot use a GPU's memory; give a dtype of torch")
            kind = numpy_dtype(numpy.dtype(dtype).name)
            view = retry(self._native.allocate, deadline, shape, code, HOST, 0)
            return numpy.asarray(view).view(kind)

        from_dlpack = torch_importer()
        stream = 0 if where == HOST else torch_stream(where)
        view = retry(self._native.allocate, deadline, shape, code, where, stream)
        return from_dlpack(view.__dlpack__())

    def is_lendable(self, value: Any) -> bool:
        """Whether sending `value` through this client would copy none of its tensors."""
        return self._native.is_lendable(_structure.flatten(value)[0])

    def pool_size(self, device: Any = "cpu") -> int:
        """The bytes in the broker's pool on `device`; 0 if it has none there."""
        return self._native.pool_size(DEVICES[device])

    def configure_stream(
        self,
        stream: Any = 0,
        device: Any = None,
        *,
        host_to_device: StreamUse = "auto",
        device_to_host: StreamUse = "auto",
        device_to_device: StreamUse = "auto",
        scratch_bytes: int | None = None,
        argument_bytes: int | None = None,
    ) -> None:
        """Set up the stream group that `stream` heads, and prepare the GPU for the first copy.

        Each kind of copy runs on a stream of the group's "own", or "merged" into `stream`.
        """
        uses = host_to_device, device_to_host, device_to_device
        if not set(uses) <= set(_STREAM_USES):
            raise InvalidArgument(f"each kind of copy is one of {_STREAM_USES}, not {uses}")
        self._native.configure_stream(
            DEVICES[getattr(stream, "device", "cuda") if device is None else device],
            stream_address(stream),
            checked("scratch_bytes", scratch_bytes, bits=64),
            *map(_STREAM_USES.index, uses),
            checked("argument_bytes", argument_bytes),
        )

    # ---- The connection ------------------------------------------------------------------------

    def stats(self, broker: str | None = None, timeout: float | None = None) -> dict[str, Any]:
        """What `ferry stats --json` prints, for this broker or another."""
        deadline = _native.deadline(timeout)
        text = retry(self._native.stats, deadline, broker, patience=_native.FOREVER)
        stats: dict[str, Any] = json.loads(text)
        return stats

    def ping(self, broker: str | None = None, timeout: float | None = None) -> None:
        """Make one round trip to `broker`, over the path that messages take."""
        retry(self._native.ping, _native.deadline(timeout), broker, patience=_native.FOREVER)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[int]:
        """The address of the `ferry_client`, for C code. It stays connected during the block."""
        keeper, address = self._native.share()
        try:
            yield address
        finally:
            keeper.close()

    @property
    def closed(self) -> bool:
        return self._is_closed

    def close(self) -> None:
        """Close its senders and receivers too. Messages, views and pool tensors stay valid."""
        self._close(False)

    def _close(self, has_failed: bool) -> None:
        self._is_closed = True
        PinningDraft.collect()
        self._torch_pools.clear()
        for reference in self._ports.valuerefs():
            if port := reference():
                port._port.close(has_failed)
        self._native.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._close(kind is not None)

    def __repr__(self) -> str:
        place = repr(self._socket) if self._socket else "the default socket"
        state = ", closed" if self._is_closed else ", its parent's" * (self._pid != os.getpid())
        return f"<tensorferry.Client on {place}{state}>"


def _settings(
    max_messages: int | None,
    max_bytes: int | None,
    max_deliveries: int | None,
    senders: int | None,
    retain: int | None,
) -> tuple[int, ...]:
    return (
        checked("max_bytes", max_bytes, bits=64),
        checked("max_messages", max_messages),
        checked("max_deliveries", max_deliveries),
        checked("senders", senders),
        _native.RETAIN_NONE if retain == 0 else checked("retain", retain, least=0, bits=31),
    )


# ---- The end of the process --------------------------------------------------------------------

_clients: weakref.WeakValueDictionary[int, Client] = weakref.WeakValueDictionary()
_registered_in = 0


def _close_at_exit(client: Client) -> None:
    """To a topic, a publisher that ends without closing has crashed, and its parts are dropped."""
    global _registered_in
    _clients[id(client)] = client
    if _registered_in != os.getpid():
        _registered_in = os.getpid()
        atexit.register(_close_all)
        # multiprocessing ends its children without running atexit's functions.
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, _close_all, exitpriority=0)


def _close_all() -> None:
    error = sys.exc_info()[1] or (not hasattr(sys, "ps1") and getattr(sys, "last_value", None))
    has_failed = bool(error) and not (isinstance(error, SystemExit) and not error.code)
    for reference in _clients.valuerefs():
        if (client := reference()) and client._pid == os.getpid():
            client._close(has_failed)
