"""Changing a group's members: torch's `shrink_group`, and reconfiguring by handles."""

import hashlib
import re
import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

from xfer._communicator import Communicator
from xfer._errors import ArgumentError, Error, Status


class Members:
    """A communicator, and the number by which the caller knows each of its ranks.

    If one of the wanted ranks turns out to be dead, this keeps the communicator of the others, so
    that they can try again.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.known_as = list(range(comm.size))

    def keep(
        self, wanted: Sequence[int], timeout: float | None, *, aborts: bool = False
    ) -> Communicator:
        """Returns a communicator of the `wanted` ranks, in that order. Only they call this."""
        first, usual = self._comm, self._comm.timeout
        self._comm.timeout = timeout or usual
        try:
            return self._keep(wanted, aborts)
        finally:
            first.timeout = self._comm.timeout = usual

    def _keep(self, wanted: Sequence[int], aborts: bool) -> Communicator:
        if not aborts:
            # Unlike a shrink, this lets slower ranks finish the calls that they have begun.
            try:
                return self._comm.create_group(self._ranks_of(wanted))
            except Error:
                if self._comm.error is None:
                    raise
        others = set(range(self._comm.size)) - set(self._ranks_of(wanted))
        self._comm = self._comm.shrink(others)
        assert self._comm.origin is not None
        self.known_as = [
            self.known_as[rank] for rank in self._comm.origin.former_ranks if rank is not None
        ]
        if self.known_as == list(wanted):
            return self._comm
        return self._comm.create_group(self._ranks_of(wanted))

    def _ranks_of(self, wanted: Sequence[int]) -> list[int]:
        ranks = {known_as: rank for rank, known_as in enumerate(self.known_as)}
        if lost := [each for each in wanted if each not in ranks]:
            who = f"rank {lost[0]} is" if len(lost) == 1 else f"ranks {str(lost)[1:-1]} are"
            raise Error(f"{who} gone, and must be left out too", Status.PEER_FAILED, lost)
        return [ranks[each] for each in wanted]


class Handle(NamedTuple):
    """What a reconfigure handle says. It holds no secret, so it may travel in the open."""

    rank: int
    # The same for processes that share a communicator, in which each is known by its `rank`.
    epoch: str
    process: str

    @classmethod
    def new(cls, rank: int) -> "Handle":
        return cls(rank, secrets.token_hex(8), secrets.token_hex(8))

    @classmethod
    def parse(cls, text: str) -> "Handle":
        found = re.fullmatch(r"xfer:(\d{1,9}):(\w{16}):(\w{16})", text)
        if found is None:
            raise ArgumentError(f"{text[:80]!r} is not a reconfigure handle of the xfer backend")
        return cls(int(found[1]), found[2], found[3])

    def after(self, event: object, rank: int) -> "Handle":
        """Returns the handle for a new epoch, of the processes that pass an equal `event`."""
        epoch = hashlib.blake2b(repr(event).encode(), digest_size=8).hexdigest()
        return Handle(rank, epoch, self.process)

    def __str__(self) -> str:
        return f"xfer:{self.rank}:{self.epoch}:{self.process}"


def in_rank_order(texts: Collection[str], own: Handle) -> tuple[list[Handle], int]:
    """Returns the handles in the order of their new ranks, and the rank of this process."""
    handles = [Handle.parse(text) for text in texts]
    if not isinstance(texts, Sequence):
        handles.sort(key=lambda handle: (handle.rank, handle.process))
    processes = [handle.process for handle in handles]
    if len(set(processes)) < len(processes):
        raise ArgumentError("two of the reconfigure handles are of the same process")
    if own.process not in processes:
        raise ArgumentError("the reconfigure handles do not include this process's own")
    return handles, processes.index(own.process)
