"""A connected peer, and those of its buffers that have been attached."""

import collections
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from xfer._endpoint import Endpoint
from xfer._errors import Error, Status
from xfer._tensor import Tensor

R = TypeVar("R")

# A peer does not say when it unregisters memory, so the least recently used are detached.
_MAX_ATTACHMENTS = 1 << 14


class Peer:
    """Attaching takes a round trip, so it has a thread, for as long as there is any to do."""

    def __init__(self, endpoint: Endpoint, mailbox: bytes) -> None:
        self.mailbox = mailbox  # The handle of the memory that notifications are sent with.
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._attached: collections.OrderedDict[bytes, Tensor] = collections.OrderedDict()
        self._attacher: ThreadPoolExecutor | None = None
        self._queued = 0
        self._failure: Error | None = None  # It also fails the attachments that are queued.

    def use(self, handle: bytes, call: Callable[[Tensor], R]) -> R | Future[R]:
        """Passes `call` the attached memory: at once if possible, or else in the background."""
        with self._lock:
            if (tensor := self._find(handle)) is None:
                self._attacher = self._attacher or ThreadPoolExecutor(1, "xfer-attach")
                self._queued += 1
                return self._attacher.submit(self._attach_and_use, handle, call)
        return call(tensor)

    def detach_all(self) -> None:
        """After a failure: frees what a dead peer has left, and lets a live one be reached anew."""
        with self._lock:
            self._attached.clear()

    def _find(self, handle: bytes) -> Tensor | None:
        with contextlib.suppress(KeyError):
            self._attached.move_to_end(handle)
        return self._attached.get(handle)

    def _attach_and_use(self, handle: bytes, call: Callable[[Tensor], R]) -> R:
        try:
            return call(self._attach(handle))
        finally:
            with self._lock:
                self._queued -= 1
                if self._queued == 0 and self._attacher is not None:
                    self._attacher.shutdown(wait=False)
                    self._attacher = self._failure = None

    def _attach(self, handle: bytes) -> Tensor:
        with self._lock:
            if (tensor := self._find(handle)) is not None:
                return tensor
        if self._failure is not None:
            raise Error(str(self._failure), self._failure.status)
        try:
            tensor = self._endpoint.attach(handle)
        except Error as error:
            if error.status in (Status.TIMED_OUT, Status.PEER_FAILED):
                self._failure = error
            raise
        with self._lock:
            self._attached[handle] = tensor
            if len(self._attached) > _MAX_ATTACHMENTS:
                self._attached.popitem(last=False)
        return tensor
