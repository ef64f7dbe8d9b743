"""The futures of asynchronous calls. Each wraps a request of the library."""

import asyncio
import logging
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, TypeVar

from xfer import _native
from xfer._errors import Error, Status, WaitTimeout
from xfer._pending import TIME_TO_LET_GO

R = TypeVar("R")


class Future(Generic[R]):
    """A background call. It keeps running, and using its arguments, if the future is dropped."""

    # A program may have thousands of futures, and each object of theirs slows garbage collection.
    _call: _native.PostedCall | None = None  # None once the outcome is final.
    _value: R
    _error: BaseException | None = None
    _finish: Callable[[], R] | None = None  # Gives the value, after the call has succeeded.
    _gpus: Sequence[int] = ()  # Those with whose streams it is ordered.

    def __init__(self, abort: Callable[[], None]) -> None:
        self._abort = abort  # Ends the call early, if that is possible.
        self._settling = threading.RLock()

    def done(self) -> bool:
        """Whether the call has completed or failed. Unlike `wait`, it does not raise the error."""
        if (call := self._call) is not None:
            if not call.done():
                return False
            self._settle(call)
        return True

    def wait(self, timeout: float | None = None) -> R:
        """Waits for the call, and returns its result or raises its error.

        Raises WaitTimeout if the call is not done after `timeout` seconds.
        """
        if (call := self._call) is not None:
            try:
                is_done = call.wait(timeout)
            except Error:
                raise
            except BaseException:
                # The caller may reuse its arrays now, and will not know whether the call was made.
                self._abort()
                call.wait(TIME_TO_LET_GO)
                raise
            if not is_done:
                raise WaitTimeout(f"the wait has timed out after {timeout:g} s", Status.TIMED_OUT)
            self._settle(call)
        if self._error is not None:
            raise self._error
        return self._value

    def cancel(self) -> bool:
        """Cancels a send, a receive or a store's batch whose data has not begun to move.

        Returns whether it did. `wait` then raises an error with Status.CANCELLED. Any other call
        continues.
        """
        if (call := self._call) is not None:
            call.try_to_cancel()
        error = self._error if self.done() else None
        return isinstance(error, Error) and error.status == Status.CANCELLED

    def add_done_callback(self, callback: Callable[["Future[R]"], object]) -> None:
        """Calls `callback` with this future when the call is done.

        The callback runs immediately if the call is already done, and otherwise on another thread.
        Its timing differs between ranks, so use `Communicator.submit` to chain collectives.
        """

        def call_back() -> None:
            try:
                self.done()
                callback(self)
            except Exception:
                logging.getLogger("xfer").exception("a future's callback has raised")

        call = self._call
        call_back() if call is None else call.on_done(call_back)

    def __await__(self) -> Generator[Any, None, R]:
        """Like `wait`, but does not block the asyncio event loop."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        self.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
        yield from done.wait().__await__()
        return self.wait()

    def _start_timeout(self) -> None:
        if (call := self._call) is not None:
            call.start_timeout()

    def _settle(self, call: _native.PostedCall) -> None:
        with self._settling:
            if self._call is None:
                return
            try:
                call.conclude()
                if self._finish is not None:
                    self._value = self._finish()
            except Exception as error:
                self._error = error
            self._call = self._finish = None
