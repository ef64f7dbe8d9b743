"""The threads that run calls in the background."""

import os
import queue
import threading
from collections.abc import Callable


class Pool:
    """Never lets a task wait for another, since that one may be waiting for a peer.

    It has as many threads as it has ever had tasks at once. They do not keep a process alive.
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
            inbox.get()()
            self._idle.append(inbox)


POOL = Pool()
