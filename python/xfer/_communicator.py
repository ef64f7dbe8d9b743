"""A communicator's life cycle: its name, its state, and the communicators derived from it."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from xfer import _native
from xfer._calls import collective
from xfer._collectives import Collectives
from xfer._errors import ArgumentError, Error, checked
from xfer._experts import Experts
from xfer._settings import Path, Setting, make_config
from xfer._transfers import Transfers

_NO_COLOR = _NEWCOMER = -1


@dataclass(frozen=True)
class Peer:
    """Describes the connection from this rank to another rank."""

    host: str  # The peer's XFER_HOST_ID, or its host name if that is not set.
    transport: str  # "shm", "tcp" or "fabric"; "none" until the ranks have exchanged data.
    bytes_sent: int  # Bytes of elements and scales that this rank has sent to the peer.


@dataclass(frozen=True)
class Origin:
    """Relates a communicator to the previous one, which was shrunk or grown to create it."""

    epoch: int  # The number of shrinks and grows that led to this communicator.
    former_size: int  # The number of ranks in the previous communicator.
    former_ranks: list[int | None]  # Each rank's previous rank, or None if it has just joined.
    last_common_call: int  # The old communicator's last collective that all old ranks completed.
    last_own_call: int  # The old communicator's last collective that this rank completed.


class Communicator(Collectives, Experts, Transfers):
    """A group of processes that communicate with each other. Create one with `xfer.init`.

    All ranks must call the same collectives in the same order. The first failure is reported on
    every rank, and the communicator stays failed. A communicator is closed at the end of a `with`
    block, when its last reference is dropped, or at exit.
    """

    def __init__(
        self, native: _native.Communicator, predecessor: "Communicator | None" = None
    ) -> None:
        super().__init__(native)
        self._device = native.device()
        self._name: str | None = None
        self._age: int = predecessor._age if predecessor else next(_AGES)
        self._finalizer = weakref.finalize(self, self._pending.close, waits=False)
        _OPEN[self._age] = self
        if predecessor and predecessor._name is not None:
            self._name, predecessor._name = predecessor._name, None

    @property
    def device(self) -> int:
        """This rank's device: XFER_DEVICE_ID, or else the local rank modulo the device count."""
        return self._device

    @property
    def name(self) -> str | None:
        """The name by which `xfer.find_communicator` finds the communicator in this process.

        The new communicator from `shrink` or `grow` takes the name over.
        """
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        if name is not None and any(c is not self and c._name == name for c in _OPEN.values()):
            raise ArgumentError(f"another communicator is named {name!r}")
        self._name = name

    @property
    def error(self) -> Error | None:
        """The error that failed the communicator, or None.

        If the communicator has not failed but a rank has died, this is the error for that death.
        Every call that needs the dead rank will fail.
        """
        return self._native.error()

    @property
    def last_call(self) -> int:
        """The sequence number of the last collective that this rank completed, or 0."""
        return self._native.last_call()

    @property
    def origin(self) -> Origin | None:
        """The communicator's `Origin` if it came from `shrink`, `grow` or `join`, or else None."""
        epoch, size, ranks, common, own = self._native.origin()
        former = [None if rank == _NEWCOMER else rank for rank in ranks]
        return Origin(epoch, size, former, common, own) if epoch else None

    @checked
    def peer(self, rank: int) -> Peer:
        """Returns the host of `rank`, the transport to it, and the bytes sent to it."""
        return Peer(*self._native.peer(rank))

    @property
    def timeout(self) -> float:
        """The timeout in seconds. A change applies to calls that this rank starts afterwards."""
        return self._native.timeout()

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._native.set_timeout(seconds)

    @collective
    def split(
        self, /, color: int | None, key: int = 0, **settings: Setting
    ) -> "Communicator | None":
        """Returns a new communicator of the ranks that pass the same `color`.

        The new ranks are ordered by `key`, and then by their old rank. A rank that passes None as
        its color gets None.
        """
        config = self._config(None, settings)
        part = self._native.split(_NO_COLOR if color is None else color, key, config)
        return Communicator(part) if part else None

    @checked
    def create_group(self, ranks: Sequence[int], **settings: Setting) -> "Communicator":
        """Returns a new communicator of the listed ranks, in that order. Only they call this."""
        return Communicator(self._native.create_group(list(ranks), make_config(None, settings)))

    @checked
    def shrink(self, exclude: Iterable[int] = ()) -> "Communicator":
        """Returns a new communicator of the ranks that call `shrink`.

        This communicator fails, if it has not failed already. The call does not wait for ranks that
        are dead or unresponsive. It raises an error with Status.EXCLUDED if the other ranks have
        continued without this rank, and with Status.NO_QUORUM if too few ranks are reachable.

        `exclude` lists ranks that the caller knows to be gone, for example from its scheduler.
        Ranks without a majority can continue once every missing rank is excluded or proven dead.
        Never exclude a rank only because it does not answer: if it is merely cut off, it may
        continue as a second job.
        """
        excluded = list(exclude)
        self._pending.end_all()
        return Communicator(self._native.shrink(excluded), self)

    @collective
    def grow(
        self, /, count: int = 1, wait: float = 0, *, config: Path | None = None, **settings: Setting
    ) -> "Communicator | None":
        """Adds up to `count` processes that are waiting in `xfer.join`.

        Waits up to `wait` seconds for them, and returns the new communicator. If no process joined,
        returns None, and this communicator stays in use.
        """
        grown = self._native.grow(count, wait, self._config(config, settings))
        return Communicator(grown, self) if grown else None

    def abort(self) -> None:
        """Fails the communicator on every rank, and ends its pending calls. Does not block."""
        self._native.abort()

    def close(self) -> None:
        """Closes the communicator after this rank's pending collectives and sends finish.

        It does not wait for pending receives.
        """
        if self._finalizer.detach():
            if _OPEN.get(self._age) is self:
                del _OPEN[self._age]
            self._pending.close(waits=True)

    def __enter__(self) -> Self:
        """Closes the communicator at the end of a `with` block.

        If the block raises an exception while calls are pending, the communicator is aborted.
        """
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None and self._finalizer.alive:
            self._pending.end_all()
        self.close()

    def __repr__(self) -> str:
        return f"<xfer.Communicator, rank {self.rank} of {self.size}>"

    @staticmethod
    def _config(path: Path | None, settings: dict[str, Setting]) -> _native.Config:
        """Builds the config for a collective.

        An invalid setting becomes a plain ValueError, so that `_attempt` reports the rejected call
        to the other ranks.
        """
        try:
            return make_config(path, settings)
        except Error as error:
            raise ValueError(str(error)) from None


# The first weakref.finalize registers weakref's exit handler. Doing that at import makes it run
# after the exit handlers that users register.
weakref.finalize(Communicator, lambda: None)

_AGES = itertools.count()
_OPEN: weakref.WeakValueDictionary[int, Communicator] = weakref.WeakValueDictionary()


def find_communicator(name: str = "") -> Communicator:
    """Returns the open communicator with the given name.

    The name "" selects the oldest open communicator. A communicator from `shrink` or `grow` counts
    as being as old as the one that it replaces.
    """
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
