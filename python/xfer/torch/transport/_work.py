"""A one-sided request as torch's Work."""

import concurrent.futures
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from xfer._errors import Error, Status, WaitTimeout
from xfer._requests import Request

# A request, or the promise of one while the peer's memory is being attached.
Posted = Request | concurrent.futures.Future[Request]


class TransferWork(dist.Work):
    """`on_failure` is called when a wait finds that the request has failed."""

    def __init__(self, posted: Posted, timeout: float, on_failure: Callable[[], object]) -> None:
        super().__init__()
        self._posted = posted
        self._timeout = timeout
        self._on_failure = on_failure
        self._future: torch.futures.Future[Any] | None = None
        self._lock = threading.Lock()

    def wait_seconds(self, timeout: float | None) -> None:
        start, posted = time.monotonic(), self._posted
        if not isinstance(posted, Request):
            if not concurrent.futures.wait([posted], timeout).done:
                raise WaitTimeout(f"the peer has not answered in {timeout:g} s", Status.TIMED_OUT)
            posted = posted.result()
        try:
            posted.wait(timeout and max(timeout - (time.monotonic() - start), 0))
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
        posted = self._posted
        if isinstance(posted, Request):
            return posted.done()
        return posted.done() and (posted.exception() is not None or posted.result().done())

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Exception | None:
        if not self.is_completed():
            return None
        try:
            self.wait_seconds(None)  # It waits only for a failed write to be out of doubt.
        except Exception as error:
            return error
        return None

    def get_future(self) -> torch.futures.Future[Any]:
        with self._lock:
            is_new = self._future is None
            future = self._future = self._future or torch.futures.Future()

        def settle() -> None:
            failure = self.exception()
            future.set_result([]) if failure is None else future.set_exception(failure)

        def follow(posted: concurrent.futures.Future[Request]) -> None:
            settle() if posted.exception() else posted.result()._native.on_done(settle)

        if is_new and isinstance(self._posted, Request):
            self._posted._native.on_done(settle)
        elif is_new and not isinstance(self._posted, Request):
            self._posted.add_done_callback(follow)
        return future
