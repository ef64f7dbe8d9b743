"""Start-up through torch's store."""

import time
import zlib

from torch._C._distributed_c10d import Store

from xfer._errors import Error, Status

_RANKS_NAMED = 16
_LINGER_SECONDS = 10.0


class StoreExchange:
    """An all-gather that takes a few requests for each rank: the last to come collects for all.

    Every rank reads what was collected, so that is compressed: items are mostly padding, and the
    rest is much alike.

    It polls, since neither Ctrl-C nor a shorter deadline would end the store's own wait.
    """

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._round = 0
        # A launcher's store outlives a group, whose name the next one may have again.
        self._use = store.add(f"xfer/uses/{rank}", 1)

    def __call__(self, item: bytes, timeout: float) -> list[bytes]:
        self._round += 1
        store, prefix = self._store, f"xfer/{self._use}/{self._round}/"
        keys = [f"{prefix}{rank}" for rank in range(self._size)]
        store.set(keys[self._rank], zlib.compress(item))  # type: ignore[arg-type]
        if store.add(prefix + "arrived", 1) == self._size:
            items = b"".join(map(zlib.decompress, store.multi_get(keys)))
            store.set(prefix + "all", zlib.compress(items))  # type: ignore[arg-type]

        if not _appear(store, [prefix + "all"], timeout):
            raise _timed_out(_missing(store, keys, range(self._size)), timeout)
        items = zlib.decompress(store.get(prefix + "all"))

        # Rank 0's process usually holds the store, and may end once this returns. It stays for the
        # other readers, but not for long: one that has died is noticed later.
        if self._rank == 0:
            _appear(store, [f"{key}/read" for key in keys[1:]], min(timeout, _LINGER_SECONDS))
        else:
            store.set(f"{keys[self._rank]}/read", "yes")
        return [items]


def _appear(store: Store, keys: list[str], timeout: float) -> bool:
    deadline, pause = time.monotonic() + timeout, 1e-4
    while keys and not store.check(keys):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(1.3 * pause, 0.1))
    return True


def _missing(store: Store, keys: list[str], ranks: range) -> list[int]:
    """By halves, since all ranks ask at once, and usually few are missing."""
    if store.check(keys[ranks.start : ranks.stop]):
        return []
    if len(ranks) == 1:
        return [ranks.start]
    half = len(ranks) // 2
    return _missing(store, keys, ranks[:half]) + _missing(store, keys, ranks[half:])


def _timed_out(missing: list[int], timeout: float) -> Error:
    names = ", ".join(map(str, missing[:_RANKS_NAMED])) + ", ..." * (len(missing) > _RANKS_NAMED)
    who = f"rank{'s' * (len(missing) > 1)} {names} did not arrive" if missing else "no answer came"
    return Error(f"starting a process group: {who} within {timeout:g} s", Status.TIMED_OUT, missing)
