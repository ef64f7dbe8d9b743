"""Handles as torch's Work and Future."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.futures import Future

from xfer._queue import Handle

R = TypeVar("R")


def future_of(handle: Handle[Any], result: Callable[[], R], *, in_order: bool) -> Future[R]:
    """Holds what `result` returns or raises once the handle is done.

    With `in_order`, the future's callbacks are a call in the handle's queue, so the collectives
    that they make come next on every rank. That holds only if they are added before another call.
    """
    # With devices, whoever uses the future is ordered after the CUDA work of its callbacks.
    done: Future[None] = Future(devices=[torch.device("cuda", card) for card in handle._cards])
    # C++ callers take an exception that was set for a value. One that is raised here they see.
    future = done.then(lambda _: result())
    if in_order:
        handle._queue.submit(lambda: done.set_result(None))
    else:
        handle.add_done_callback(lambda _: done.set_result(None))
    return future


class Work(dist.Work):
    """Without a handle, the call has completed. Only a transfer has `tensors`."""

    def __init__(
        self, handle: Handle[Any] | None, tensors: list[torch.Tensor] | None = None
    ) -> None:
        super().__init__()
        self._handle = handle
        self._tensors = tensors
        self._future: Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._handle is not None:
            self._handle.wait(timeout.total_seconds() if timeout else None)
        if self._future is not None:
            self._future.wait()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(each is None or each.done() for each in (self._handle, self._future))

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
        if handle is None:
            future: Future[list[torch.Tensor]] = Future()
            future.set_result([])
            return future
        if self._future is None:
            # DDP's hooks chain collectives, while the backward pass goes on making others.
            is_hook = tensors is None and torch._C._current_graph_task_id() != -1
            self._future = future_of(handle, lambda: _result(handle, tensors), in_order=is_hook)
        return self._future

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
