"""xfer's futures as torch's Work and Future."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.futures import Future

from xfer import _queue

R = TypeVar("R")


def future_of(started: _queue.Future[Any], result: Callable[[], R], *, in_order: bool) -> Future[R]:
    """Holds what `result` returns or raises once `started` is done.

    With `in_order`, the future's callbacks are a call in the queue of `started`, so the collectives
    that they make come next on every rank. That holds only if they are added before another call.
    """
    # With devices, whoever uses the future is ordered after the CUDA work of its callbacks.
    done: Future[None] = Future(devices=[torch.device("cuda", card) for card in started._cards])
    # C++ callers take an exception that was set for a value. One that is raised here they see.
    future = done.then(lambda _: result())
    if in_order:
        started._queue.submit(lambda: done.set_result(None))
    else:
        started.add_done_callback(lambda _: done.set_result(None))
    return future


class Work(dist.Work):
    """Without `started`, the call has completed. Only a transfer has `tensors`."""

    def __init__(
        self, started: _queue.Future[Any] | None, tensors: list[torch.Tensor] | None = None
    ) -> None:
        super().__init__()
        self._started = started
        self._tensors = tensors
        self._future: Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._started is not None:
            self._started.wait(timeout.total_seconds() if timeout else None)
        if self._future is not None:
            self._future.wait()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(each is None or each.done() for each in (self._started, self._future))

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
        return _result(self._started, self._tensors)

    def get_future(self) -> Future[list[torch.Tensor]]:
        started, tensors = self._started, self._tensors
        if started is None:
            future: Future[list[torch.Tensor]] = Future()
            future.set_result([])
            return future
        if self._future is None:
            # DDP's hooks chain collectives, while the backward pass goes on making others.
            is_hook = tensors is None and torch._C._current_graph_task_id() != -1
            self._future = future_of(started, lambda: _result(started, tensors), in_order=is_hook)
        return self._future

    def source_rank(self) -> int:
        sender = self._started.wait() if self._started is not None else None
        if not isinstance(sender, int):
            raise RuntimeError("only a receive has a source rank")
        return sender

    _source_rank = source_rank


def _result(
    started: _queue.Future[Any] | None, tensors: list[torch.Tensor] | None
) -> list[torch.Tensor]:
    result = started.wait() if started is not None else []
    return result if tensors is None else tensors


DONE = Work(None)
