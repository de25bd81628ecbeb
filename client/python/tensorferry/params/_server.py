"""A parameter server on threads of this process."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import weakref
from ctypes import byref, c_void_p
from typing import Any

from .. import _native
from .._client import Client
from .._errors import Error, checked
from .._tensors import DEVICES
from . import _library

_SIGNAL_CHECK_SECONDS = 0.2


class _Handle:
    """A ferry_params_server, which is freed only when no other thread is waiting for it."""

    def __init__(self) -> None:
        self.pointer = c_void_p()
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._waiters: set[int] = set()
        self._is_closing = False

    def wait(self, deadline: int) -> int:
        try:
            with self._changed:
                if self._is_closing:
                    return -errno.EBADF
                self._waiters.add(threading.get_ident())
            return int(_library.server_wait(self.pointer, deadline))
        finally:
            with self._changed:
                self._waiters.discard(threading.get_ident())
                self._changed.notify_all()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        with self._changed:
            self._is_closing = True
            # This thread is among them if a signal handler closes the server during its wait.
            self._changed.wait_for(lambda: self._waiters <= {threading.get_ident()})
        _library.server_close(self.pointer)
        self.pointer.value = None


class Server:
    """Serves one job under `name`, as `ferry params serve --once` does.

    It sums on `device`, with `threads` threads if that is the host, and keeps checkpoints in the
    folder `checkpoints`.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        *,
        device: Any = "cpu",
        threads: int | None = None,
        checkpoints: str | os.PathLike[str] = ".",
    ) -> None:
        self.name = name
        self._handle = _Handle()
        options = _library.ServerOptions(
            checkpoints=os.fsencode(os.path.abspath(checkpoints)),
            threads=checked("threads", threads),
            device=DEVICES[device],
        )
        with contextlib.ExitStack() as held:
            address = held.enter_context(client.borrow())
            arguments = byref(options), _native.deadline(30), byref(self._handle.pointer)
            if (status := _library.serve(address, _library.encode(name), *arguments)) < 0:
                raise _native.error(status)
            held.callback(self._handle.close)
            self._close = weakref.finalize(self, held.pop_all().close)

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every trainer has left. Raises what ended the job, if it failed."""
        deadline = _native.deadline(timeout)
        while self._close.alive:
            until = min(deadline, _native.deadline(_SIGNAL_CHECK_SECONDS))
            status = self._handle.wait(until)
            if status == 0:
                return
            if self._close.alive and (status != -errno.ETIMEDOUT or until == deadline):
                raise _native.error(status)
        raise Error(f"server {self.name!r} is closed", errno.EBADF)

    def close(self) -> None:
        """Stop it, which fails a job that is still running and ends other threads' waits."""
        self._close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorferry.params.Server {self.name!r}{'' if self._close.alive else ', closed'}>"
