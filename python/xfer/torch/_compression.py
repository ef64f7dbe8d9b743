"""Which of a process group's calls are compressed, for a group that has the option `compress`."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from xfer._formats import Compression, CompressionLike, compression_of, for_library

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
OPTIONS = ("compress", "compress_gathers", "compress_min_bytes")

_MIN_BYTES = 64 << 10
_IS_SUSPENDED = contextvars.ContextVar("xfer.torch.uncompressed", default=False)


def checked_compression(how: CompressionLike) -> Compression:
    compression = compression_of(how)
    for_library(compression)
    if compression.residual is not None:
        raise ValueError("pass a Compression without a residual; it would serve only one tensor")
    return compression


def for_call(how: Compression, number: int, residual: Tensor | None = None) -> Compression:
    """Returns `how` with a seed of its own for the call with this number."""
    return dataclasses.replace(how, seed=(int(how.seed) << 40) + number, residual=residual)


@dataclasses.dataclass(frozen=True)
class CallCompression:
    """The formats for one call. It chooses only by what all ranks have in common."""

    reductions: Compression | None = None
    gathers: Compression | None = None
    min_bytes: int = 0

    def of_reduction(self, whole: Tensor, op: str) -> Compression | None:
        return self.reductions if op in ("sum", "avg") and self._takes(whole) else None

    def of_gather(self, whole: Tensor) -> Compression | None:
        return self.gathers if self._takes(whole) else None

    def _takes(self, whole: Tensor) -> bool:
        return whole.dtype in FLOATS and whole.nbytes >= self.min_bytes


EXACT = CallCompression()


class GroupCompression:
    """A group's compression options, and the count of calls from which their seeds are made."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        reductions = options.get("compress")
        gathers = options.get("compress_gathers", reductions)
        self._formats = [
            None if how is None else checked_compression(how) for how in (reductions, gathers)
        ]
        self._min_bytes = options.get("compress_min_bytes", _MIN_BYTES)
        if not isinstance(self._min_bytes, int) or self._min_bytes < 0:
            raise ValueError(f"compress_min_bytes is {self._min_bytes!r}; pass an int of 0 or more")
        self._calls = itertools.count(1)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "GroupCompression | None":
        """Returns None if the options compress nothing."""
        compression = cls(options)
        return compression if any(compression._formats) else None

    def for_next_call(self) -> CallCompression:
        if _IS_SUSPENDED.get():
            return EXACT
        number = next(self._calls)
        reductions, gathers = (how and for_call(how, number) for how in self._formats)
        return CallCompression(reductions, gathers, self._min_bytes)


@contextlib.contextmanager
def uncompressed() -> Iterator[None]:
    """Makes this thread's calls in a `with` block ignore their group's `compress` option.

    Use it on all ranks, for example to gather exact weights for a checkpoint.
    """
    token = _IS_SUSPENDED.set(True)
    try:
        yield
    finally:
        _IS_SUSPENDED.reset(token)
