"""A communicator's life: its name, its state, and the ones that come from it."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from xfer import _native
from xfer._calls import collective
from xfer._collectives import Collectives
from xfer._errors import ArgumentError, Error, checked
from xfer._settings import Path, Setting, make_config
from xfer._transfers import Transfers

_NO_COLOR = _NEWCOMER = -1


@dataclass(frozen=True)
class Peer:
    """How this rank reaches another."""

    host: str  # Its XFER_HOST_ID, or else its host's name.
    transport: str  # "shm", "tcp" or "fabric"; "none" until the two have exchanged data.
    bytes_sent: int  # The elements and scales that this rank has sent it.


@dataclass(frozen=True)
class Origin:
    """What a communicator's ranks were in its predecessor."""

    epoch: int  # How many predecessors it has.
    former_size: int  # The predecessor's number of ranks.
    former_ranks: list[int | None]  # None for a process that has joined.
    last_common_call: int  # The predecessor's last collective that all old ranks completed.
    last_own_call: int  # The last that this one did.


class Communicator(Collectives, Transfers):
    """A group of processes, from `xfer.init`. Its first failure reaches every rank, and is final.

    All ranks make the same collectives in the same order. It is closed at the end of a `with`
    block, with its last reference, or at exit.
    """

    def __init__(
        self, native: _native.Communicator, predecessor: "Communicator | None" = None
    ) -> None:
        super().__init__(native)
        self._device = native.device()
        self._name: str | None = None
        self._age: int = predecessor._age if predecessor else next(_AGES)
        self._finalizer = weakref.finalize(self, self._queues.close, waits=False)
        _OPEN[self._age] = self
        if predecessor and predecessor._name is not None:
            self._name, predecessor._name = predecessor._name, None

    @property
    def device(self) -> int:
        """XFER_DEVICE_ID, or else the local rank modulo the number of devices."""
        return self._device

    @property
    def name(self) -> str | None:
        """By which `xfer.find_communicator` knows it in this process. A successor takes it over."""
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        if name is not None and any(c is not self and c._name == name for c in _OPEN.values()):
            raise ArgumentError(f"another communicator is named {name!r}")
        self._name = name

    @property
    def error(self) -> Error | None:
        """Its failure, or else the death of a rank, which fails each call that needs that rank."""
        return self._native.error()

    @property
    def last_call(self) -> int:
        """The number of the last collective that this rank has completed, or 0."""
        return self._native.last_call()

    @property
    def origin(self) -> Origin | None:
        """None unless it comes from shrink, grow or join."""
        epoch, size, ranks, common, own = self._native.origin()
        former = [None if rank == _NEWCOMER else rank for rank in ranks]
        return Origin(epoch, size, former, common, own) if epoch else None

    @checked
    def peer(self, rank: int) -> Peer:
        """How this rank reaches another."""
        return Peer(*self._native.peer(rank))

    @property
    def timeout(self) -> float:
        """In seconds. A new one holds for this rank's calls that begin from then on."""
        return self._native.timeout()

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._native.set_timeout(seconds)

    @collective
    def split(
        self, /, color: int | None, key: int = 0, **settings: Setting
    ) -> "Communicator | None":
        """The ranks that pass each color, ordered by `key` and then by rank. None joins none."""
        config = self._config(None, settings)
        part = self._native.split(_NO_COLOR if color is None else color, key, config)
        return Communicator(part) if part else None

    @checked
    def create_group(self, ranks: Sequence[int], **settings: Setting) -> "Communicator":
        """The listed ranks, in that order. They alone call it."""
        return Communicator(self._native.create_group(list(ranks), make_config(None, settings)))

    @checked
    def shrink(self, exclude: Iterable[int] = ()) -> "Communicator":
        """Fails this communicator if it has not failed, and makes one of the ranks that call.

        It does not wait for ranks that are dead or silent. It fails with Status.EXCLUDED if the
        others have gone on without this rank, and with NO_QUORUM if too few are in reach.

        `exclude` has ranks that the caller knows to be gone, as from its scheduler. A side with no
        majority goes on once all that it lacks are excluded or proven dead. A rank that is only
        cut off may go on as a second job, so never exclude one because it does not answer.
        """
        excluded = list(exclude)
        self._queues.end_all()
        return Communicator(self._native.shrink(excluded), self)

    @collective
    def grow(
        self, /, count: int = 1, wait: float = 0, *, config: Path | None = None, **settings: Setting
    ) -> "Communicator | None":
        """Takes in up to `count` processes that are in `xfer.join`, within `wait` seconds.

        Returns the successor. If nobody has come it returns None, and this communicator goes on.
        """
        grown = self._native.grow(count, wait, self._config(config, settings))
        return Communicator(grown, self) if grown else None

    def abort(self) -> None:
        """Fails it on every rank, and ends the calls that are under way. Returns at once."""
        self._native.abort()

    def close(self) -> None:
        """Waits for this rank's collectives and sends, but not for its receives."""
        if self._finalizer.detach():
            if _OPEN.get(self._age) is self:
                del _OPEN[self._age]
            self._queues.close(waits=True)

    def __enter__(self) -> Self:
        """The `with` block closes it. After an exception, calls under way abort it."""
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None and self._finalizer.alive:
            self._queues.end_all()
        self.close()

    def __repr__(self) -> str:
        return f"<xfer.Communicator, rank {self.rank} of {self.size}>"

    @staticmethod
    def _config(path: Path | None, settings: dict[str, Setting]) -> _native.Config:
        """For a collective, which has yet to be refused if the library turns down a setting."""
        try:
            return make_config(path, settings)
        except Error as error:
            raise ValueError(str(error)) from None


# The first of these registers the exit handler, which then runs after those that users register.
weakref.finalize(Communicator, lambda: None)

_AGES = itertools.count()
_OPEN: weakref.WeakValueDictionary[int, Communicator] = weakref.WeakValueDictionary()


def find_communicator(name: str = "") -> Communicator:
    """The open communicator with that name. "" stands for the oldest, or for its successor."""
    comms = [comm for _, comm in sorted(_OPEN.items())]
    for comm in comms:
        if name in ("", comm.name):
            return comm
    names = ", ".join(repr(comm.name) for comm in comms if comm.name)
    if not name:
        raise ArgumentError("this process has no communicator; make one with xfer.init()")
    raise ArgumentError(
        f"no communicator is named {name!r}" + (f"; choose {names}" if names else "")
    )
