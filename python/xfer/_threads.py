"""The threads that run calls in the background."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable

_IDLE_SECONDS = 10


class Pool:
    """Never lets a task wait for another, since that one may be waiting for a peer.

    Its threads do not keep a process alive.
    """

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []

    def run(self, task: Callable[[], None]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=[inbox], name="xfer", daemon=True).start()
        inbox.put(task)

    def _serve(self, inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
        while True:
            try:
                task = inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with contextlib.suppress(ValueError):  # If it was taken, a task is on its way.
                    self._idle.remove(inbox)
                    return
            else:
                task()
                del task
                self._idle.append(inbox)


POOL = Pool()
