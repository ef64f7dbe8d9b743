"""Handles as torch's Work and Future."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.futures import Future

from xfer._errors import Error, Status
from xfer._queue import Handle

R = TypeVar("R")


def future_of(handle: Handle[Any], result: Callable[[], R]) -> Future[R]:
    """Holds what `result` returns or raises once the handle is done."""
    done: Future[None] = Future()
    # C++ callers take an exception that was set for a value. One that is raised here they see.
    future = done.then(lambda _: result())
    handle.add_done_callback(lambda _: done.set_result(None))
    return future


class Work(dist.Work):
    """Without a handle, the call has completed."""

    def __init__(
        self, handle: Handle[Any] | None, tensors: list[torch.Tensor] | None = None
    ) -> None:
        """Without `tensors`, the result is that of the handle."""
        super().__init__()
        self._handle = handle
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._handle is not None:
            try:
                self._handle.wait(timeout.total_seconds() if timeout else None)
            except TimeoutError as error:
                raise Error(f"the wait has timed out: {error}", Status.TIMED_OUT) from None
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._handle is None or self._handle.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        return _result(self._handle, self._tensors)

    def get_future(self) -> Future[list[torch.Tensor]]:
        handle, tensors = self._handle, self._tensors
        if handle is not None:
            return future_of(handle, lambda: _result(handle, tensors))
        future: Future[list[torch.Tensor]] = Future()
        future.set_result(self.result())
        return future

    def source_rank(self) -> int:
        sender = self._handle.wait() if self._handle is not None else None
        if not isinstance(sender, int):
            raise RuntimeError("only a receive has a source rank")
        return sender

    _source_rank = source_rank


def _result(handle: Handle[Any] | None, tensors: list[torch.Tensor] | None) -> list[torch.Tensor]:
    result = handle.wait() if handle is not None else []
    return result if tensors is None else tensors


DONE = Work(None)
