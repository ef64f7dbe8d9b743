"""A one-sided request as torch's Work."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from xfer._errors import Error, WaitTimeout
from xfer._requests import Request


class TransferWork(dist.Work):
    """`on_failure` is called when a wait finds that the request has failed."""

    def __init__(self, request: Request, timeout: float, on_failure: Callable[[], object]) -> None:
        super().__init__()
        self._request = request
        self._timeout = timeout
        self._on_failure = on_failure
        self._future: torch.futures.Future[Any] | None = None
        self._lock = threading.Lock()

    def wait_seconds(self, timeout: float) -> None:
        try:
            self._request.wait(timeout)
        except WaitTimeout:
            raise
        except Error:
            self._on_failure()
            raise

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self.wait_seconds(timeout.total_seconds() or self._timeout)
        return True

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return []

    def is_completed(self) -> bool:
        return self._request.done()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Error | None:
        return self._failure() if self.is_completed() else None

    def get_future(self) -> torch.futures.Future[Any]:
        with self._lock:
            is_new = self._future is None
            future = self._future = self._future or torch.futures.Future()

        def settle() -> None:
            failure = self._failure()
            future.set_result([]) if failure is None else future.set_exception(failure)

        if is_new:
            self._request._native.on_done(settle)
        return future

    def _failure(self) -> Error | None:
        """Once the request has ended. The wait is only for a failed write to be out of doubt."""
        try:
            self._request.wait()
        except Error as error:
            self._on_failure()
            return error
        return None
