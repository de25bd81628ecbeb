"""A parameter server on threads of this process."""

from __future__ import annotations

import contextlib
import errno
import os
import weakref
from ctypes import byref, c_void_p
from typing import Any

from .. import _native
from .._client import Client
from .._errors import Error, checked
from .._tensors import DEVICES
from . import _library

_SIGNAL_CHECK_SECONDS = 0.2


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
        self._handle = c_void_p()
        options = _library.ServerOptions(
            checkpoints=os.fsencode(os.path.abspath(checkpoints)),
            threads=checked("threads", threads),
            device=DEVICES[device],
        )
        with contextlib.ExitStack() as held:
            address = held.enter_context(client.borrow())
            arguments = byref(options), _native.deadline(30), byref(self._handle)
            if (status := _library.serve(address, _library.encode(name), *arguments)) < 0:
                raise _native.error(status)
            held.callback(_library.server_close, self._handle)
            self._close = weakref.finalize(self, held.pop_all().close)

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every trainer has left. Raises what ended the job, if it failed."""
        deadline = _native.deadline(timeout)
        while self._close.alive:
            until = min(deadline, _native.deadline(_SIGNAL_CHECK_SECONDS))
            status = _library.server_wait(self._handle, until)
            if status == 0:
                return
            if status != -errno.ETIMEDOUT or until == deadline:
                raise _native.error(status)
        raise Error(f"server {self.name!r} is closed", errno.EBADF)

    def close(self) -> None:
        """Stop it, which fails a job that is still running."""
        self._close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorferry.params.Server {self.name!r}{'' if self._close.alive else ', closed'}>"
