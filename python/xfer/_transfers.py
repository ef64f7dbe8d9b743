"""Send and receive. They are independent of collectives, and of those with another peer or tag."""

import functools
import operator
import threading
from collections.abc import Iterable

from xfer._calls import Member, Route
from xfer._errors import checked
from xfer._operands import Array, Operand
from xfer._queue import Future

Transfer = tuple[Array, int] | tuple[Array, int, int]


class Transfers(Member):
    @checked
    def send(self, a: Array, peer: int, tag: int = 0) -> None:
        """A small send may return before its receive is made. Any other waits for it."""
        operand, route = self._prepare(False, a, peer, tag)
        self._queues.of(route).run(self._transfer, operand, route)

    @checked
    def recv(self, a: Array, peer: int | None = None, tag: int = 0) -> int:
        """Takes the oldest message with `tag` from `peer`, or from any. Returns the sender."""
        operand, route = self._prepare(True, a, peer, tag)
        return self._queues.of(route).run(self._transfer, operand, route)

    @checked
    def send_async(self, a: Array, peer: int, tag: int = 0) -> Future[None]:
        """Starts `send`."""
        operand, route = self._prepare(False, a, peer, tag)

        def send(operand: Operand) -> None:
            self._transfer(operand, route)

        return self._queues.submit(route, functools.partial(send, operand))

    @checked
    def recv_async(self, a: Array, peer: int | None = None, tag: int = 0) -> Future[int]:
        """Starts `recv`. The Future's result is the sender."""
        operand, route = self._prepare(True, a, peer, tag)
        return self._queues.submit(route, functools.partial(self._transfer, operand, route))

    @checked
    def send_recv_batch(
        self, sends: Iterable[Transfer] = (), recvs: Iterable[Transfer] = ()
    ) -> None:
        """Runs transfers side by side. Each is (array, peer), or (array, peer, tag)."""
        batch = [self._prepare(False, *each) for each in sends]
        batch += [self._prepare(True, *each) for each in recvs]
        if any(peer is None for _, (_, peer, _) in batch):
            raise ValueError("a receive in a batch needs a peer")
        if all(self._queues.of(route).is_idle() for _, route in batch):
            # In a queue of this thread's own, so that closing and shrinking know of it.
            self._queues.of((False, None, threading.get_ident())).run(self._transfer_all, batch)
            return
        # Each follows the earlier ones of its route, without holding up the rest.
        futures = [
            self._queues.submit(route, functools.partial(self._transfer, operand, route))
            for operand, route in batch
        ]
        try:
            for future in futures:
                future.wait()
        except BaseException:
            self._queues.abort()
            for _, route in batch:
                self._queues.of(route).drain()
            raise

    def _prepare(
        self, receives: bool, a: Array, peer: int | None, tag: int = 0
    ) -> tuple[Operand, Route]:
        if peer is not None or not receives:
            if peer is None or not 0 <= operator.index(peer) < self._size:
                raise ValueError(f"there is no peer {peer}; choose 0 to {self._size - 1}")
            peer = operator.index(peer)
        if not 0 <= operator.index(tag) < 1 << 31:
            raise ValueError(f"the tag is {tag}; choose 0 to {(1 << 31) - 1}")
        return Operand("a", a, writes=receives), (receives, peer, operator.index(tag))

    def _transfer(self, operand: Operand, route: Route) -> int:
        _, peer, tag = route
        if peer is None:
            operand.stage(reads=False)
            peer = self._native.recv_any(operand.address, operand.count, operand.element.code, tag)
            operand.finish()
        else:
            self._transfer_all([(operand, route)])
        return peer

    def _transfer_all(self, batch: list[tuple[Operand, Route]]) -> None:
        described = []
        for operand, (receives, peer, tag) in batch:
            assert peer is not None
            operand.stage(reads=not receives)
            described.append(
                (receives, operand.address, operand.count, operand.element.code, peer, tag)
            )
        self._native.transfer(described)
        for operand, (receives, _, _) in batch:
            if receives:
                operand.finish()
