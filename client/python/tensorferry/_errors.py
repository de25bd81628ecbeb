"""The exceptions, and which of them each of the library's error numbers becomes."""

from __future__ import annotations

import errno as codes
import operator


class Error(Exception):
    """A failure of the transport. `errno` is the number that the C API gives it."""

    __module__ = "tensorferry"

    def __init__(self, sentence: str, errno: int = codes.EINVAL) -> None:
        super().__init__(sentence)
        self.errno = errno


class InvalidArgument(Error, ValueError):
    """A wrong name, shape, dtype or option. Nothing was sent or written."""

    __module__ = "tensorferry"


class EndOfQueue(Error):
    """The queue's senders have finished, and all that they sent is acknowledged."""

    __module__ = "tensorferry"


def make_error(errno: int, sentence: str) -> Exception:
    if errno == codes.ETIMEDOUT:
        return TimeoutError(sentence)
    kind = {codes.EINVAL: InvalidArgument, codes.ENODATA: EndOfQueue}.get(errno, Error)
    return kind(sentence, errno)


def checked(name: str, value: int | None, *, least: int = 1, bits: int = 32) -> int:
    """An option that must fit a field of the C API, where 0 stands for None."""
    if value is None:
        return 0
    if not least <= operator.index(value) < 1 << bits:
        raise InvalidArgument(f"{name} must be from {least} to {(1 << bits) - 1}, not {value}")
    return operator.index(value)
