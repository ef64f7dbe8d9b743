"""Mooncake's calls and result codes."""

import contextlib
import hashlib
import logging
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from xfer import _native
from xfer._errors import ArgumentError, Error, Status
from xfer.mooncake._config import ReplicateConfig, refuse
from xfer.mooncake._setup import Member, arguments_in

OK, INTERNAL_ERROR, NO_ROOM, INVALID, NOT_FOUND = 0, -1, -200, -600, -704
TRANSFER_FAILED, MASTER_UNREACHABLE = -800, -900

_CODES: dict[int, int] = {
    Status.OK: OK,
    Status.EXISTS: OK,
    Status.NOT_FOUND: NOT_FOUND,
    Status.STORE_FULL: NO_ROOM,
    Status.INVALID_ARGUMENT: INVALID,
    Status.BUFFER_TOO_SMALL: INVALID,
    Status.PEER_FAILED: TRANSFER_FAILED,
    Status.TIMED_OUT: TRANSFER_FAILED,
    Status.IN_DOUBT: TRANSFER_FAILED,
}
_MAX_KEY, _MAX_REPLICAS = 1024, 16
_SIZE = operator.itemgetter(1)
_DEFAULT = ReplicateConfig()
_LOG = logging.getLogger("xfer")

Spans = list[tuple[int, int]]  # The address and the size of each piece of a value.
Results = list[tuple[int, int]]  # A code and the object's size, for each key.
Addresses = Sequence[int]


def _stored_key(key: str | bytes) -> bytes:
    """Mooncake's keys have any length, so the end of a long one is replaced by a hash."""
    if not isinstance(key, (str, bytes)):
        raise TypeError(f"a key is a {type(key).__name__}; pass a string")
    encoded = key.encode() if isinstance(key, str) else key
    if len(encoded) < _MAX_KEY:
        return encoded
    digest = hashlib.sha256(encoded).hexdigest().encode()
    return encoded[: _MAX_KEY - len(digest)] + digest


def _stored_keys(keys: Sequence[str]) -> list[bytes]:
    if isinstance(keys, (str, bytes)):
        raise TypeError("keys is one key; pass a list")
    return list(map(_stored_key, keys))


def _single(addresses: Addresses, sizes: Sequence[int]) -> list[Spans] | None:
    """Returns None if the lists do not match."""
    if len(addresses) != len(sizes):
        return None
    return [[span] for span in zip(addresses, sizes, strict=True)]


def _multiple(addresses: Sequence[Addresses], sizes: Sequence[Sequence[int]]) -> list[Spans] | None:
    try:
        return [list(zip(*each, strict=True)) for each in zip(addresses, sizes, strict=True)]
    except ValueError:
        return None


def _bytes_of(value: Any) -> np.ndarray[Any, np.dtype[np.uint8]]:
    view = memoryview(value)
    return np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)


def _code_of(error: Error) -> int:
    """For a call that has failed as a whole."""
    _LOG.error("%s", error)
    if error.status in (Status.TIMED_OUT, Status.MISMATCH):
        return MASTER_UNREACHABLE
    return _CODES.get(error.status, INTERNAL_ERROR)


class BufferHandle(bytearray):
    """A copy of an object, which supports the buffer protocol."""

    def ptr(self) -> int:
        """The address of the copy."""
        return _native.address_of(np.frombuffer(self, np.uint8))

    def size(self) -> int:
        """The size of the copy in bytes."""
        return len(self)


class MooncakeDistributedStore:
    """A member of xfer's store, with the methods and the result codes of Mooncake's.

    A put returns 0, also if the key exists. A get into a buffer returns the object's size. Errors
    are negative: -200 for no room, -600 for a bad argument, -704 for a missing key, -800 for a
    failed transfer, and -900 for a directory that cannot be reached. Buffers are addresses.
    """

    def __init__(self) -> None:
        self._member: Member | None = None
        self._buffers: dict[int, int] = {}
        self._registered: set[int] = set()  # The buffers that the library has accepted too.

    def __getattr__(self, name: str) -> Any:
        """Refuses Mooncake's other methods by name."""
        raise AttributeError(f"xfer.mooncake does not support MooncakeDistributedStore.{name}")

    def __del__(self) -> None:
        self.close()

    def setup(self, *arguments: Any, **keywords: Any) -> int:
        """Joins the store. It takes Mooncake's arguments, or one dict of them.

        They are `local_hostname`, `metadata_server`, `global_segment_size`, `local_buffer_size`,
        `protocol`, `rdma_devices` and `master_server_addr`, the address of `xfer store serve`. An
        option that xfer cannot honour raises an error that names it.
        """
        config = arguments[0] if len(arguments) == 1 else keywords.get("config")
        try:
            if self._member is not None:
                raise ValueError("the store is set up already")
            if isinstance(config, Mapping):
                arguments, keywords = (), arguments_in(config)
            self._member = Member(*arguments, **keywords)
        except ValueError as error:
            return _code_of(ArgumentError(f"setup: {error}"))
        except Error as error:
            if error.status == Status.UNSUPPORTED:
                raise
            return _code_of(error)
        return OK

    def close(self) -> int:
        """Leaves the store."""
        member, self._member = self._member, None
        if member is not None:
            member.store.close()
        for address in list(self._buffers):
            self.unregister_buffer(address)
        return OK

    def health_check(self) -> int:
        """Returns 0 if the directory answers, 1 if the store is not set up, and otherwise 2."""
        if self._member is None:
            return 1
        return 2 if self._count(lambda member: member.store.stats().members) < 0 else 0

    def get_hostname(self) -> str:
        """Returns the `local_hostname` of `setup`."""
        return "" if self._member is None else self._member.name

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        """Registers memory, so that RDMA uses it in place. Any other memory works too."""
        end = buffer_ptr + size
        overlaps = any(at < end and buffer_ptr < at + n for at, n in self._buffers.items())
        if self._member is None or buffer_ptr <= 0 or size <= 0 or overlaps:
            return INVALID
        try:
            # It may be xfer's own memory, or registered through another member.
            with contextlib.suppress(ArgumentError):
                _native.register_memory(buffer_ptr, size)
                self._registered.add(buffer_ptr)
        except Error as error:
            return _code_of(error)
        self._buffers[buffer_ptr] = size
        return OK

    def unregister_buffer(self, buffer_ptr: int) -> int:
        """Ends a registration."""
        if self._buffers.pop(buffer_ptr, None) is None:
            return INVALID
        if buffer_ptr in self._registered:
            self._registered.remove(buffer_ptr)
            _native.deregister_memory(buffer_ptr)
        return OK

    def put(self, key: str, value: Any, config: ReplicateConfig = _DEFAULT) -> int:
        """Stores a value that has the buffer protocol. It must not be empty."""
        return self._put_values([key], [[value]], config, replaces=False)

    def put_parts(self, key: str, *parts: Any, config: ReplicateConfig = _DEFAULT) -> int:
        """Stores the concatenation of `parts`. Without parts, it stores nothing."""
        return self._put_values([key], [parts], config, replaces=False) if parts else OK

    def put_batch(
        self, keys: Sequence[str], values: Sequence[Any], config: ReplicateConfig = _DEFAULT
    ) -> int:
        """Runs `put` for each key, and returns the first error or 0."""
        return self._put_values(keys, [[each] for each in values], config, replaces=False)

    def put_from(
        self, key: str, buffer_ptr: int, size: int, config: ReplicateConfig = _DEFAULT
    ) -> int:
        """Stores `size` bytes from an address. With a size of 0, it stores nothing."""
        return self.batch_put_from([key], [buffer_ptr], [size], config)[0] if size else OK

    def put_from_with_metadata(
        self,
        key: str,
        buffer_ptr: int,
        metadata_buffer_ptr: int,
        size: int,
        metadata_size: int,
        config: ReplicateConfig = _DEFAULT,
    ) -> int:
        """Stores the metadata, followed by the data."""
        spans = [(metadata_buffer_ptr, metadata_size), (buffer_ptr, size)]
        return self._put([key], [spans], config, replaces=False)[0]

    def batch_put_from(
        self,
        keys: Sequence[str],
        buffer_ptrs: Addresses,
        sizes: Sequence[int],
        config: ReplicateConfig = _DEFAULT,
    ) -> list[int]:
        """Stores a value from an address for each key, and returns a code for each."""
        return self._put(keys, _single(buffer_ptrs, sizes), config, replaces=False)

    def batch_put_from_multi_buffers(
        self,
        keys: Sequence[str],
        all_buffer_ptrs: Sequence[Addresses],
        all_sizes: Sequence[Sequence[int]],
        config: ReplicateConfig = _DEFAULT,
    ) -> list[int]:
        """Like `batch_put_from`, but gathers each value from several buffers."""
        return self._put(keys, _multiple(all_buffer_ptrs, all_sizes), config, replaces=False)

    def upsert(self, key: str, value: Any, config: ReplicateConfig = _DEFAULT) -> int:
        """Like `put`, but replaces the key's value."""
        return self._put_values([key], [[value]], config, replaces=True)

    def upsert_parts(self, key: str, *parts: Any, config: ReplicateConfig = _DEFAULT) -> int:
        """Like `put_parts`, but replaces the key's value."""
        return self._put_values([key], [parts], config, replaces=True) if parts else OK

    def upsert_batch(
        self, keys: Sequence[str], values: Sequence[Any], config: ReplicateConfig = _DEFAULT
    ) -> int:
        """Like `put_batch`, but replaces the keys' values."""
        return self._put_values(keys, [[each] for each in values], config, replaces=True)

    def upsert_from(
        self, key: str, buffer_ptr: int, size: int, config: ReplicateConfig = _DEFAULT
    ) -> int:
        """Like `put_from`, but replaces the key's value."""
        return self.batch_upsert_from([key], [buffer_ptr], [size], config)[0] if size else OK

    def batch_upsert_from(
        self,
        keys: Sequence[str],
        buffer_ptrs: Addresses,
        sizes: Sequence[int],
        config: ReplicateConfig = _DEFAULT,
    ) -> list[int]:
        """Like `batch_put_from`, but replaces the keys' values."""
        return self._put(keys, _single(buffer_ptrs, sizes), config, replaces=True)

    def get(self, key: str) -> bytes:
        """Returns the value, or empty bytes if it cannot be read."""
        return self.get_batch([key])[0]

    def get_batch(self, keys: Sequence[str]) -> list[bytes]:
        """Runs `get` for each key."""
        return [each or b"" for each in self._get_values(keys)]

    def get_buffer(self, key: str) -> BufferHandle | None:
        """Returns a copy of the value, or None if it cannot be read."""
        return self.batch_get_buffer([key])[0]

    def batch_get_buffer(self, keys: Sequence[str]) -> list[BufferHandle | None]:
        """Runs `get_buffer` for each key."""
        return [None if each is None else BufferHandle(each) for each in self._get_values(keys)]

    def get_into(self, key: str, buffer_ptr: int, size: int) -> int:
        """Reads the value to an address, and returns its size."""
        return self.batch_get_into([key], [buffer_ptr], [size])[0]

    def batch_get_into(
        self, keys: Sequence[str], buffer_ptrs: Addresses, sizes: Sequence[int]
    ) -> list[int]:
        """Runs `get_into` for each key."""
        return [code or size for code, size in self._get(keys, _single(buffer_ptrs, sizes))]

    def batch_get_into_multi_buffers(
        self,
        keys: Sequence[str],
        all_buffer_ptrs: Sequence[Addresses],
        all_sizes: Sequence[Sequence[int]],
        prefer_alloc_in_same_node: bool = False,
    ) -> list[int]:
        """Like `batch_get_into`, but scatters each value into several buffers."""
        results = self._get(keys, _multiple(all_buffer_ptrs, all_sizes))
        return [code or size for code, size in results]

    def is_exist(self, key: str) -> int:
        """Returns 1 if the key exists, and 0 if not."""
        return self.batch_is_exist([key])[0]

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        """Runs `is_exist` for each key."""
        return [{OK: 1, NOT_FOUND: 0}.get(code, code) for code, _ in self._look_up(keys)]

    def get_size(self, key: str) -> int:
        """Returns the size of the value."""
        ((code, size),) = self._look_up([key])
        return code or size

    def remove(self, key: str, force: bool = False) -> int:
        """Removes an object. A read takes no lease in xfer, so `force` changes nothing."""
        return self.batch_remove([key])[0]

    def batch_remove(self, keys: Sequence[str], force: bool = False) -> list[int]:
        """Runs `remove` for each key."""
        return [code for code, _ in self._run(_native.Store.remove, keys)]

    def remove_by_regex(self, regex_pattern: str, force: bool = False) -> int:
        """Removes the objects whose keys contain a match, and returns their number."""

        def remove_matches(member: Member) -> int:
            matches = list(filter(pattern.search, member.store.keys()))
            return sum(map(bool, member.store.batch_remove(matches)))

        try:
            pattern = re.compile(regex_pattern)
        except re.error as error:
            return _code_of(ArgumentError(f"remove_by_regex: {error}"))
        return self._count(remove_matches)

    def remove_all(self, force: bool = False) -> int:
        """Removes all objects, and returns their number."""
        return self._count(lambda member: member.store.clear())

    def _count(self, call: Callable[[Member], int]) -> int:
        try:
            return INVALID if self._member is None else call(self._member)
        except Error as error:
            return _code_of(error)

    def _run(self, call: Callable[..., Any], keys: Sequence[str], *arguments: Any) -> Results:
        """Calls a method of the native store. No object has the empty key."""
        stored = _stored_keys(keys)
        if self._member is None:
            return [(INVALID, 0)] * len(keys)
        try:
            results = call(self._member.store._native, stored, *arguments)[0]
        except Error as error:
            return [(_code_of(error), 0)] * len(keys)
        return [
            (_CODES.get(status, INTERNAL_ERROR) if key else NOT_FOUND, size)
            for key, (status, size) in zip(stored, results, strict=True)
        ]

    def _look_up(self, keys: Sequence[str]) -> Results:
        return self._run(_native.Store.object_size, keys)

    def _get_values(self, keys: Sequence[str]) -> list[bytes | None]:
        stored = _stored_keys(keys)
        try:
            if self._member is not None:
                results, _, values = self._member.store._native.get_values(stored)
                pairs = zip(results, values, strict=True)
                return [value if status == Status.OK else None for (status, _), value in pairs]
        except Error as error:
            _code_of(error)
        return [None] * len(keys)

    def _get(self, keys: Sequence[str], spans: list[Spans] | None) -> Results:
        if spans is None or len(spans) != len(keys):
            return [(INVALID, 0)] * len(keys)
        return self._run(_native.Store.get, keys, spans)

    def _put(
        self,
        keys: Sequence[str],
        spans: list[Spans] | None,
        config: ReplicateConfig,
        *,
        replaces: bool,
    ) -> list[int]:
        for name in (config.preferred_segment, *config.preferred_segments):
            if self._member is not None and name not in ("", self._member.name):
                refuse(f"the preferred_segment {name!r}", "a put prefers the caller's own")
        if spans is None or len(spans) != len(keys) or config.replica_num < 1:
            return [INVALID] * len(keys)
        replicas = min(config.replica_num, _MAX_REPLICAS)
        return self._put_replicas(keys, spans, replicas, bool(config.with_hard_pin), replaces)

    def _put_replicas(
        self, keys: Sequence[str], spans: list[Spans], replicas: int, *flags: bool
    ) -> list[int]:
        """Mooncake refuses an empty value like an empty key, and settles for fewer replicas."""
        if not all(any(map(_SIZE, each)) for each in spans):
            keys = [
                key if any(map(_SIZE, each)) else "" for key, each in zip(keys, spans, strict=True)
            ]
        results = self._run(_native.Store.put, keys, spans, replicas, *flags)
        codes = [INVALID if code == NOT_FOUND else code for code, _ in results]
        if replicas > 1 and (left := [at for at, code in enumerate(codes) if code == NO_ROOM]):
            some = [keys[at] for at in left], [spans[at] for at in left]
            for at, code in zip(left, self._put_replicas(*some, replicas - 1, *flags), strict=True):
                codes[at] = code
        return codes

    def _put_values(
        self,
        keys: Sequence[str],
        values: Sequence[Sequence[Any]],
        config: ReplicateConfig,
        *,
        replaces: bool,
    ) -> int:
        arrays = [list(map(_bytes_of, parts)) for parts in values]
        if len(keys) != len(values):
            return INVALID
        spans = [[(_native.address_of(each), each.size) for each in parts] for parts in arrays]
        codes = self._put(keys, spans, config, replaces=replaces)
        for code, parts in zip(codes, arrays, strict=True):
            # Mooncake copies a value into its local buffer, and fails there if it is too large.
            if code == NO_ROOM and self._member is not None:
                fits = sum(each.size for each in parts) <= self._member.local_buffer
                return NO_ROOM if fits else INVALID
            if code != OK:
                return code
        return OK
