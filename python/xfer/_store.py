"""The object store."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, AnyStr, Self, overload

import numpy as np

from xfer import _native
from xfer._errors import Error, Status, checked, from_library
from xfer._future import Future
from xfer._operands import Operand, as_array
from xfer._settings import Path, Setting, make_config

Key = str | bytes
# A number of bytes, or a text such as "64MB". K, M, G and T are powers of 1,024.
Size = int | str
_Results = tuple[list[tuple[int, int]], bytes]
_ANY_BYTES = "surrogateescape"  # So that every key can be listed as a string, and passed back.
_STATUSES = {status.value: status for status in Status}


@dataclass(frozen=True)
class StoreResult:
    """The result for one key of a batch. It is true if the status is OK."""

    status: Status  # OK, or the reason for the failure.
    nbytes: int  # The object's size in bytes.

    def __bool__(self) -> bool:
        """Whether the status is OK."""
        return self.status == Status.OK


@dataclass(frozen=True)
class StoreStats:
    """Statistics of the whole store. Counts of events start with the directory."""

    members: int  # The number of members, including pure clients.
    objects: int  # The number of objects that can be read.
    capacity_bytes: int  # The memory that the members contribute.
    used_bytes: int  # Memory in use, including replicas and 64 to 127 bytes of overhead for each.
    pinned_bytes: int  # The memory that pinned objects use.
    hits: int  # Gets that found their key.
    misses: int  # Gets that did not find their key.
    puts: int  # Objects stored.
    evictions: int  # Objects evicted to make room.
    losses: int  # Objects lost because the last member that stored them is still gone.
    under_replicated: int = 0  # Objects that have fewer replicas than their put asked for.
    replications: int = 0  # Replicas made in the place of lost ones.


def _encode(keys: Sequence[Key]) -> list[bytes]:
    if isinstance(keys, (str, bytes)):
        raise TypeError("keys is one key; pass a list")
    encoded = [key.encode(errors=_ANY_BYTES) if isinstance(key, str) else key for key in keys]
    for key in encoded:
        if not isinstance(key, bytes):
            raise TypeError(f"a key is a {type(key).__name__}; pass a string or bytes")
    return encoded


class _Pieces:
    """The address and size of every piece of every value in a batch."""

    def __init__(self, keys: Sequence[bytes], values: Sequence[Any], writes: bool) -> None:
        if len(keys) != len(values):
            raise ValueError(f"there are {len(keys)} keys and {len(values)} values")
        self._writes = writes
        # This keeps alive the objects made by iterating over an array, and those that the caller
        # takes out of its lists during an asynchronous call.
        self._values = [
            tuple(each) if isinstance(each, (list, tuple)) else (each,) for each in values
        ]
        self.operands: list[Operand] = []
        self.spans = [list(map(self._span, value)) for value in self._values]

    def _span(self, piece: Any) -> tuple[int, int]:
        # A batch can have thousands of pieces, so contiguous NumPy arrays take a fast path.
        if type(piece) is np.ndarray and not piece.dtype.hasobject:
            flags = piece.flags
            if flags.c_contiguous and (flags.writeable or not self._writes):
                return _native.address_of(piece), piece.nbytes
        operand = Operand("the value", as_array(piece), writes=self._writes).stage()
        self.operands.append(operand)
        return operand.address, operand.nbytes

    def finish(self) -> None:
        """After a get: copies what was staged into its array."""
        if self._writes:
            for operand in self.operands:
                operand.finish()


def _listed(results: _Results) -> list[StoreResult]:
    return [StoreResult(_STATUSES[status], nbytes) for status, nbytes in results[0]]


def _only(results: _Results, *allowed: Status) -> StoreResult:
    (result,) = _listed(results)
    if result or result.status in allowed:
        return result
    raise from_library(results[1], result.status, [])


def _future_of(
    pieces: _Pieces, call: _native.PostedCall, batch: _native.StoreBatch
) -> Future[list[StoreResult]]:
    def finish() -> list[StoreResult]:
        pieces.finish()
        return _listed((batch.results(), b""))

    future: Future[list[StoreResult]] = Future(call.try_to_cancel)
    future._call, future._finish = call, finish
    return future


def _replicas(value: int) -> int:
    return min(_count("replicas", value), 1 << 31)


def size_of(name: str, value: Size) -> int:
    try:
        return _native.parse_size(value) if isinstance(value, str) else _count(name, value)
    except Error as error:
        raise ValueError(f"{name}: {error}") from None


def _count(name: str, value: int) -> int:
    if not 0 <= operator.index(value) < 1 << 63:
        raise ValueError(f"{name} is {value}, which is negative or too large")
    return operator.index(value)


class Store:
    """A member of an object store, which is a cache in the memory of its members.

    `address` is the address of the directory, the store's metadata server. With `serve`, this
    member also runs the directory. The member contributes `segment_size` bytes to the store (1 GiB
    by default), and keeps a staging buffer of `local_buffer` bytes (20 MiB). A size may be a text
    such as "64MB". Other members reach this one at `listen`. If `config` is the config file of
    Mooncake's store, it gives those of these four that are None. Other keywords are settings.

    A value is an array, bytes, or a list of these. A list stands for the concatenation of its
    items' bytes.
    """

    @checked
    def __init__(
        self,
        address: str | None = None,
        segment_size: Size | None = None,
        local_buffer: Size | None = None,
        *,
        serve: bool = False,
        listen: str | None = None,
        config: Path | None = None,
        **settings: Setting,
    ) -> None:
        loaded = make_config(config, settings)
        its_address, its_segment, its_buffer, its_listen = _native.store_options_in(loaded)
        if (address := its_address if address is None else address) is None:
            raise ValueError("pass the directory's address, or a config file that names it")
        self._native = _native.open_store(
            address,
            its_segment if segment_size is None else size_of("segment_size", segment_size),
            its_buffer if local_buffer is None else size_of("local_buffer", local_buffer),
            bool(serve),
            its_listen if listen is None else listen,
            loaded,
        )

    @property
    def address(self) -> str:
        """The directory's address, as HOST:PORT."""
        return self._native.address()

    @checked
    def put(self, key: Key, value: Any, *, replicas: int = 1, pinned: bool = False) -> bool:
        """Stores an object. If the key exists, keeps the old value and returns False."""
        return bool(_only(self._put([key], [value], replicas, pinned, False), Status.EXISTS))

    @checked
    def upsert(self, key: Key, value: Any, *, replicas: int = 1, pinned: bool = False) -> None:
        """Stores an object, and replaces the key's old value if it has one."""
        _only(self._put([key], [value], replicas, pinned, True))

    @checked
    def get(self, key: Key) -> bytes | None:
        """Returns a copy of the object's bytes, or None if the key does not exist."""
        results, failure, (value,) = self._native.get_values(_encode([key]))
        return value if _only((results, failure), Status.NOT_FOUND) else None

    @checked
    def get_into(self, key: Key, value: Any) -> int | None:
        """Reads the object into the start of `value`.

        Returns the object's size in bytes, or None if the key does not exist.
        """
        result = _only(self._get([key], [value]), Status.NOT_FOUND)
        return result.nbytes if result else None

    @checked
    def object_size(self, key: Key) -> int | None:
        """Returns the object's size in bytes, or None if the key does not exist.

        This does not count as a use of the object for eviction.
        """
        result = _only(self._native.object_size(_encode([key])), Status.NOT_FOUND)
        return result.nbytes if result else None

    def exists(self, key: Key) -> bool:
        """The same as `key in store`. This does not count as a use of the object for eviction."""
        return self.object_size(key) is not None

    __contains__ = exists

    @checked
    def remove(self, key: Key) -> bool:
        """Removes an object permanently. Returns False if the key does not exist."""
        return bool(_only(self._native.remove(_encode([key])), Status.NOT_FOUND))

    @checked
    def set_pinned(self, key: Key, pinned: bool) -> bool:
        """Pins or unpins an object. A pinned object is never evicted.

        Returns False if the key does not exist.
        """
        return bool(_only(self._native.set_pinned(_encode([key]), bool(pinned)), Status.NOT_FOUND))

    @overload
    def keys(self) -> list[str]: ...
    @overload
    def keys(self, prefix: AnyStr) -> list[AnyStr]: ...
    @checked
    def keys(self, prefix: Key = "") -> list[Any]:
        """Returns the keys that start with `prefix`, sorted. They are bytes if `prefix` is."""
        found = sorted(self._native.keys(*_encode([prefix])))
        if isinstance(prefix, bytes):
            return found
        return [key.decode(errors=_ANY_BYTES) for key in found]

    @checked
    def remove_prefix(self, prefix: Key) -> int:
        """Removes the objects whose keys start with `prefix`, and returns their number."""
        return self._native.remove_prefix(*_encode([prefix]))

    @checked
    def clear(self) -> int:
        """Removes all objects, pinned ones too, and returns their number."""
        return self._native.clear()

    @checked
    def batch_put_from(
        self, keys: Sequence[Key], values: Sequence[Any], *, replicas: int = 1, pinned: bool = False
    ) -> list[StoreResult]:
        """Runs `put` for each key, and returns a result for each.

        A batch call raises an error only if the whole batch fails.
        """
        return _listed(self._put(keys, values, replicas, pinned, False))

    @checked
    def batch_upsert_from(
        self, keys: Sequence[Key], values: Sequence[Any], *, replicas: int = 1, pinned: bool = False
    ) -> list[StoreResult]:
        """Runs `upsert` for each key, and returns a result for each."""
        return _listed(self._put(keys, values, replicas, pinned, True))

    @checked
    def batch_get_into(self, keys: Sequence[Key], values: Sequence[Any]) -> list[StoreResult]:
        """Runs `get_into` for each key, and returns a result for each."""
        return _listed(self._get(keys, values))

    @checked
    def batch_put_from_async(
        self, keys: Sequence[Key], values: Sequence[Any], *, replicas: int = 1, pinned: bool = False
    ) -> Future[list[StoreResult]]:
        """Starts `batch_put_from`. Leave the values unchanged until the future is done.

        A member's asynchronous puts and upserts run in the order in which they were started.
        """
        return self._post_put(keys, values, replicas, pinned, False)

    @checked
    def batch_upsert_from_async(
        self, keys: Sequence[Key], values: Sequence[Any], *, replicas: int = 1, pinned: bool = False
    ) -> Future[list[StoreResult]]:
        """Starts `batch_upsert_from`."""
        return self._post_put(keys, values, replicas, pinned, True)

    @checked
    def batch_get_into_async(
        self, keys: Sequence[Key], values: Sequence[Any]
    ) -> Future[list[StoreResult]]:
        """Starts `batch_get_into`. It does not wait for the puts that were started before it."""
        encoded = _encode(keys)
        pieces = _Pieces(encoded, values, writes=True)
        return _future_of(pieces, *self._native.post_get(encoded, pieces.spans, pieces))

    @checked
    def batch_object_size(self, keys: Sequence[Key]) -> list[StoreResult]:
        """Runs `object_size` for each key, and returns a result for each."""
        return _listed(self._native.object_size(_encode(keys)))

    @checked
    def batch_remove(self, keys: Sequence[Key]) -> list[StoreResult]:
        """Runs `remove` for each key, and returns a result for each."""
        return _listed(self._native.remove(_encode(keys)))

    @checked
    def batch_set_pinned(self, keys: Sequence[Key], pinned: bool) -> list[StoreResult]:
        """Runs `set_pinned` for each key, and returns a result for each."""
        return _listed(self._native.set_pinned(_encode(keys), bool(pinned)))

    def stats(self) -> StoreStats:
        """Queries the directory for the memory use and the hit rate of the whole store."""
        return StoreStats(*self._native.stats())

    def close(self) -> None:
        """Waits for the asynchronous batches, and leaves the store.

        Objects with one replica in this member's segment are lost. Those with several are kept.
        """
        self._native.close()

    def __enter__(self) -> Self:
        """Closes this member at the end of a `with` block."""
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _put(
        self, keys: Sequence[Key], values: Sequence[Any], replicas: int, pinned: bool, upserts: bool
    ) -> _Results:
        encoded = _encode(keys)
        pieces = _Pieces(encoded, values, writes=False)
        return self._native.put(encoded, pieces.spans, _replicas(replicas), bool(pinned), upserts)

    def _post_put(
        self, keys: Sequence[Key], values: Sequence[Any], replicas: int, pinned: bool, upserts: bool
    ) -> Future[list[StoreResult]]:
        encoded = _encode(keys)
        pieces = _Pieces(encoded, values, writes=False)
        options = _replicas(replicas), bool(pinned), upserts
        return _future_of(pieces, *self._native.post_put(encoded, pieces.spans, pieces, *options))

    def _get(self, keys: Sequence[Key], values: Sequence[Any]) -> _Results:
        encoded = _encode(keys)
        pieces = _Pieces(encoded, values, writes=True)
        results = self._native.get(encoded, pieces.spans)
        pieces.finish()
        return results
