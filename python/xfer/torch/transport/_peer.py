"""A connected peer, and those of its buffers that have been attached."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from xfer._endpoint import Endpoint
from xfer._errors import Error, Status
from xfer._tensor import Tensor

R = TypeVar("R")

# A peer does not say when it unregisters memory, so the least recently used are detached.
_MAX_ATTACHMENTS = 1 << 14
_LONGEST_ATTACHING = 0.05  # Seconds, before the transfers that are ready get their start.


class _Waiting(NamedTuple):
    handle: bytes
    call: Callable[[Tensor], Any]
    future: Future[Any]


class Peer:
    """Attaching takes a round trip, so it has a thread, for as long as there is any to do."""

    def __init__(self, endpoint: Endpoint, mailbox: bytes) -> None:
        self.mailbox = mailbox  # The handle of the memory that notifications are sent with.
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._attached: collections.OrderedDict[bytes, Tensor] = collections.OrderedDict()
        self._waiting: collections.deque[_Waiting] = collections.deque()
        self._is_attaching = False

    def use(self, handle: bytes, call: Callable[[Tensor], R]) -> R | Future[R]:
        """Passes `call` the attached memory: at once if possible, or else in the background."""
        with self._lock:
            if (tensor := self._find(handle)) is None:
                if not self._is_attaching:
                    threading.Thread(target=self._serve, name="xfer-attach").start()
                    self._is_attaching = True
                self._waiting.append(_Waiting(handle, call, Future()))
                return self._waiting[-1].future
        return call(tensor)

    def detach_all(self) -> None:
        """After a failure: frees what a dead peer has left, and lets a live one be reached anew."""
        with self._lock:
            self._attached.clear()

    def _find(self, handle: bytes) -> Tensor | None:
        with contextlib.suppress(KeyError):
            self._attached.move_to_end(handle)
        return self._attached.get(handle)

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._is_attaching = bool(self._waiting)
                if not self._is_attaching:
                    return
            # Round trips are several times as slow once the transfers take the cores.
            for waiting, tensor in self._attach_some():
                try:
                    waiting.future.set_result(waiting.call(tensor))
                except Exception as error:
                    waiting.future.set_exception(error)

    def _attach_some(self) -> list[tuple[_Waiting, Tensor]]:
        ready: list[tuple[_Waiting, Tensor]] = []
        deadline = time.monotonic() + _LONGEST_ATTACHING
        while self._waiting and time.monotonic() < deadline:
            waiting = self._waiting.popleft()
            try:
                ready.append((waiting, self._attach(waiting.handle)))
            except Error as error:
                waiting.future.set_exception(error)
                # Each of the others would take as long to fail.
                while error.status in (Status.TIMED_OUT, Status.PEER_FAILED) and self._waiting:
                    self._waiting.popleft().future.set_exception(Error(str(error), error.status))
        return ready

    def _attach(self, handle: bytes) -> Tensor:
        with self._lock:
            if (tensor := self._find(handle)) is not None:
                return tensor
        tensor = self._endpoint.attach(handle)
        with self._lock:
            self._attached[handle] = tensor
            if len(self._attached) > _MAX_ATTACHMENTS:
                self._attached.popitem(last=False)
        return tensor
