"""Calls that run one after another, in the background or on whichever thread waits for them."""

import asyncio
import collections
import logging
import os
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from xfer._threads import POOL

R = TypeVar("R")


class Handle(Generic[R]):
    """A call in the background. Even if this is dropped, it goes on using its arguments."""

    def __init__(self, queue: "Queue", call: Callable[[], R]) -> None:
        self._queue = queue
        self._call: Callable[[], R] | None = call
        self._result: R
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Handle[R]], object]] = []
        self._running = threading.Lock()
        self._running.acquire()

    def done(self) -> bool:
        """Whether it has completed or failed."""
        return self._call is None

    def wait(self, timeout: float | None = None) -> R:
        """Returns the call's result, or raises its error.

        After `timeout` seconds it raises TimeoutError, and the call goes on.
        """
        if self._call is not None and not self._queue.wait_for(self, timeout):
            raise TimeoutError(f"the call is still under way after {timeout:g} s")
        if self._error is not None:
            raise self._error
        return self._result

    def add_done_callback(self, callback: Callable[["Handle[R]"], object]) -> None:
        """Calls `callback` with this handle once it is done, before the next call begins.

        Collectives that the callback makes run at once, ahead of those that are queued.
        """
        self._callbacks.append(callback)
        if self.done():
            self._call_back()

    def __await__(self) -> Generator[Any, None, R]:
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        self.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
        yield from done.wait().__await__()
        return self.wait()

    def _run(self) -> None:
        assert self._call is not None
        try:
            self._result = self._call()
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):
                raise
        finally:
            self._call = None
            self._running.release()
            self._call_back()

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # Another thread has taken it.
                return
            try:
                callback(self)
            except Exception:
                logging.getLogger("xfer").exception("a handle's callback has raised")

    def _block(self, timeout: float | None) -> bool:
        limit = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        if self._running.acquire(timeout=limit):
            self._running.release()
        return self.done()


class Queue:
    """Keeps blocking and background calls in the order in which they were made.

    Whoever has the turn runs them. So a thread that would only wait does the work itself, and a
    short call needs no other thread to wake up. What the holder calls meanwhile runs at once.
    """

    def __init__(self, abort: Callable[[], None]) -> None:
        """`abort` ends all calls, when an exception such as KeyboardInterrupt ends a wait."""
        self._abort = abort
        self._forget()
        _QUEUES.add(self)

    def _forget(self) -> None:
        self._handles: collections.deque[Handle[Any]] = collections.deque()
        self._turn = threading.RLock()
        self._holder = 0
        self._served = threading.Lock()  # Held while a thread of the pool has been asked to come.

    def is_idle(self) -> bool:
        return not self._handles and not self._holder

    def run(self, call: Callable[..., R], /, *arguments: Any, **keywords: Any) -> R:
        thread = threading.get_ident()
        if self._holder == thread:
            return call(*arguments, **keywords)
        try:
            with self._turn:
                self._holder = thread
                try:
                    while self._handles:
                        self._handles.popleft()._run()
                    return call(*arguments, **keywords)
                finally:
                    self._holder = 0
        except Exception:
            raise
        except BaseException:
            self._abort()
            raise

    def submit(self, call: Callable[[], R]) -> Handle[R]:
        handle = Handle(self, call)
        if self._holder == threading.get_ident():
            handle._run()
            return handle
        self._handles.append(handle)
        if self._served.acquire(blocking=False):
            POOL.run(self._serve)
        return handle

    def _serve(self) -> None:
        while True:
            try:
                self.run(lambda: None)
            finally:
                self._served.release()
            if not (self._handles and self._served.acquire(blocking=False)):
                return

    def wait_for(self, handle: Handle[Any], timeout: float | None) -> bool:
        try:
            if timeout is None and self._turn.acquire(blocking=False):
                holder, self._holder = self._holder, threading.get_ident()
                try:
                    while self._handles and not handle.done():
                        self._handles.popleft()._run()
                finally:
                    self._holder = holder
                    self._turn.release()
                if not handle.done():
                    raise RuntimeError(
                        "a call cannot be waited for from within itself, or after a fork"
                    )
            return handle._block(timeout)
        except Exception:
            raise
        except BaseException:
            self._abort()
            raise

    def drain(self, timeout: float | None = None) -> bool:
        """Waits for all calls but the caller's own. False if some are left after `timeout`."""
        if self._holder == threading.get_ident() or self.is_idle():
            return True
        return self.wait_for(self.submit(lambda: None), timeout)


_QUEUES: "weakref.WeakSet[Queue]" = weakref.WeakSet()


def _forget_all() -> None:
    for queue in _QUEUES:
        queue._forget()


os.register_at_fork(after_in_child=_forget_all)
