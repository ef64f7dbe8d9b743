"""Start-up through torch's store."""

import secrets
import time
import zlib
from collections.abc import Iterator

from torch._C._distributed_c10d import Store

from xfer._errors import Error, Status

_RANKS_NAMED = 16
_LINGER_SECONDS = 10.0
_KEYS_IN_A_CHECK = 256


class StoreExchange:
    """An all-gather through torch's store. Rank 0 collects, so each rank makes few requests.

    A launcher's store outlives a group, and even a whole attempt of the job. Either may have ended
    at any point and left its keys behind. So rank 0 opens a session with a random name, which
    prefixes all other keys. Another rank may find an old session first. It therefore enters only a
    session that does not have its item yet, and switches when a newer session appears. An old
    session cannot answer it: an answered session already has every rank's item, and in an
    unanswered one rank 0 has stopped collecting.

    Every rank reads the collected items, so they are compressed. They are mostly padding, and
    otherwise very similar.

    The exchange polls, because neither Ctrl-C nor a shorter deadline can end the store's own wait.
    """

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._round = 0
        # The key includes the size, because an answered session of fewer ranks would lack this
        # rank's item, and so look open.
        self._latest = f"xfer/session_of_{size}"
        self._session = ""

    def __call__(self, item: bytes, timeout: float) -> list[bytes]:
        self._round += 1
        return [self._collect(item, timeout) if self._rank == 0 else self._ask(item, timeout)]

    def _key(self, name: int | str, session: str | None = None) -> str:
        return f"xfer/{session or self._session}/{self._round}/{name}"

    def _put(self, name: int | str, value: bytes) -> None:
        self._store.set(self._key(name), zlib.compress(value))  # type: ignore[arg-type]

    def _collect(self, item: bytes, timeout: float) -> bytes:
        if self._round == 1:
            self._session = secrets.token_hex(8)
            self._store.set(self._latest, self._session)
        self._put(0, item)
        keys = [self._key(rank) for rank in range(self._size)]
        if not _appear(self._store, keys, timeout):
            raise _timed_out(self._absent(), timeout)
        items = b"".join(map(zlib.decompress, self._store.multi_get(keys)))
        self._put("all", items)

        # Rank 0's process usually hosts the store, and may exit once this returns. So wait until
        # the other ranks have read the result, but only briefly: a dead rank is detected later.
        _appear(self._store, [f"{key}/read" for key in keys[1:]], min(timeout, _LINGER_SECONDS))
        return items

    def _ask(self, item: bytes, timeout: float) -> bytes:
        if self._round > 1:
            self._put(self._rank, item)
        seen = ""
        for _ in polls(timeout):
            if self._session and self._store.check([self._key("all")]):
                items = zlib.decompress(self._store.get(self._key("all")))
                self._store.set(self._key(f"{self._rank}/read"), "yes")
                return items
            if self._round == 1 and (seen or self._store.check([self._latest])):
                seen = self._follow_rank_0(seen, item)
        # If no rank's item is missing, rank 0 has not answered.
        raise _timed_out((self._absent() if self._session else []) or [0], timeout)

    def _follow_rank_0(self, seen: str, item: bytes) -> str:
        """Returns the latest session. Enters it if it is not `seen` and lacks this rank's item."""
        latest = self._store.get(self._latest).decode()
        if latest != seen and not self._store.check([self._key(self._rank, latest)]):
            self._session = latest
            self._put(self._rank, item)
        return latest

    def _absent(self) -> list[int]:
        keys = [self._key(rank) for rank in range(self._size)]
        return _missing(self._store, keys, range(self._size))


def polls(timeout: float) -> Iterator[None]:
    """Yields immediately, and then after growing pauses until the timeout expires."""
    deadline, pause = time.monotonic() + timeout, 1e-4
    yield
    while time.monotonic() < deadline:
        time.sleep(pause := min(1.3 * pause, 0.1))
        yield


def _appear(store: Store, keys: list[str], timeout: float) -> bool:
    found = 0
    for _ in polls(timeout):
        while found < len(keys) and store.check(keys[found : found + _KEYS_IN_A_CHECK]):
            found += _KEYS_IN_A_CHECK
        if found >= len(keys):
            return True
    return False


def _missing(store: Store, keys: list[str], ranks: range) -> list[int]:
    """Finds the missing ranks by bisection, because all ranks query at once and few are missing."""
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
