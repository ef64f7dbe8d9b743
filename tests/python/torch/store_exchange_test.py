"""Start-up through torch's store: what it costs, what it shows, and what earlier attempts leave."""

import contextlib
import hmac
import itertools
import os
import textwrap
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from launching import torchrun
from ranks import free_port, run_processes

import xfer
import xfer.torch
from xfer.torch._store import StoreExchange


def test_the_rank_that_holds_the_store_may_leave_at_once():
    port = free_port()

    def body(rank):
        store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
        return StoreExchange(SlowStore(store) if rank else store, rank, 2)(bytes([rank]), 100)

    assert run_processes(2, body) == [[b"\0\1"]] * 2


class SlowStore:
    def __init__(self, store):
        self._store = store

    def __getattr__(self, name):
        time.sleep(0.2)
        return getattr(self._store, name)


class PlayedStore:
    """Gives the first items of other ranks as soon as rank 0 has opened its session."""

    def __init__(self, items):
        self._store, self._items = dist.HashStore(), items

    def __getattr__(self, name):
        return getattr(self._store, name)

    def set(self, key, value):
        self._store.set(key, value)
        if key.startswith("xfer/session"):
            for rank, item in self._items.items():
                self._store.set(f"xfer/{value}/1/{rank}", zlib.compress(item))


def test_a_rank_that_never_reads_the_answer_does_not_fail_rank_0():
    store = PlayedStore({1: b"its"})
    assert StoreExchange(store, 0, 2)(b"mine", 0.1) == [b"mineits"]


class CountingStore:
    def __init__(self, store):
        self._store = store
        self.bytes_read = self.checks = 0

    def __getattr__(self, name):
        return getattr(self._store, name)

    def get(self, key):
        value = self._store.get(key)
        # How often a rank polls for the session's name depends on the machine's speed.
        self.bytes_read += 0 if key.startswith("xfer/session") else len(value)
        return value

    def check(self, keys):
        self.checks += 1
        return self._store.check(keys)


def test_the_store_carries_neither_padding_nor_what_ranks_have_in_common():
    size, shared = 50, dist.HashStore()
    alike = os.urandom(100)
    items = [(alike + os.urandom(16)).ljust(2048, b"\0") for _ in range(size)]
    stores = [CountingStore(shared) for _ in range(size)]

    def gather(rank):
        return b"".join(StoreExchange(stores[rank], rank, size)(items[rank], 100))

    with ThreadPoolExecutor(size) as pool:
        assert set(pool.map(gather, range(size))) == {b"".join(items)}
    assert all(16 * size < store.bytes_read < 50 * size for store in stores[1:])


def test_a_few_requests_find_who_is_missing_among_many():
    size = 1000
    store = CountingStore(PlayedStore(dict.fromkeys(set(range(1, size)) - {17, 999}, b"here")))
    with pytest.raises(xfer.Error, match="ranks 17, 999 did not arrive"):
        StoreExchange(store, 0, size)(b"mine", 0)
    assert store.checks < 50


class MortalStore:
    """Its rank dies in place of a write, or at its next request once another rank has died."""

    def __init__(self, store, writes, has_died):
        self._store, self._writes, self._has_died = store, writes, has_died

    def __getattr__(self, name):
        self._writes -= name in ("set", "add")
        if self._writes < 0:
            self._has_died.set()
        if self._has_died.is_set():
            raise InterruptedError
        return getattr(self._store, name)


def gather_twice(stores, word, late=None):
    """What each rank gets from two rounds, or None if it dies."""

    def gather(rank):
        time.sleep(0.01 * (rank == late))
        with contextlib.suppress(InterruptedError):
            exchange = StoreExchange(stores[rank], rank, len(stores))
            return [b"".join(exchange(f"{word}{turn}{rank}".encode(), 20)) for turn in "ab"]

    with ThreadPoolExecutor(len(stores)) as pool:
        return list(pool.map(gather, range(len(stores))))


def expected(word, size):
    return [["".join(f"{word}{turn}{r}" for r in range(size)).encode() for turn in "ab"]] * size


def test_no_attempt_spoils_the_next_wherever_it_dies():
    for victim, writes, late in itertools.product(range(3), range(6), [0, 2]):
        store, has_died = dist.HashStore(), threading.Event()
        lives = [writes if rank == victim else 100 for rank in range(3)]
        gather_twice([MortalStore(store, life, has_died) for life in lives], "old")
        assert gather_twice([store] * 3, "new", late) == expected("new", 3), (victim, writes, late)


def test_attempts_may_differ_in_size():
    store = dist.HashStore()
    for word, size in enumerate([2, 3, 2, 4, 3]):
        assert gather_twice([store] * size, word, late=0) == expected(word, size)


@pytest.mark.parametrize("earlier", ["none", "whole", "broken off"])
def test_rank_0_is_named_if_it_does_not_come_whatever_the_store_holds(earlier):
    store = dist.HashStore()
    if earlier == "whole":
        gather_twice([store] * 2, "old")
    if earlier == "broken off":
        with pytest.raises(xfer.Error, match="rank 1 did not arrive"):
            StoreExchange(store, 0, 2)(b"old", 0)
    with pytest.raises(xfer.Error, match="rank 0 did not arrive") as raised:
        StoreExchange(store, 1, 2)(b"new", 0.05)
    assert raised.value.ranks == [0]


RESTARTED = """
    import os, sys, time
    from datetime import timedelta
    from pathlib import Path
    import torch, torch.distributed as dist, xfer.torch
    from xfer.torch import _store

    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    timeout = timedelta(seconds=40)

    def die_while_rank_0_waits():
        waiting = Path(sys.argv[1], str(attempt))
        if rank == 0:
            gather = _store.StoreExchange.__call__
            _store.StoreExchange.__call__ = lambda *given: waiting.touch() or gather(*given)
            return
        while not waiting.exists():
            time.sleep(0.01)
        os._exit(1)

    if attempt == 0:
        die_while_rank_0_waits()
    dist.init_process_group("xfer", timeout=timeout)
    if attempt == 1:
        die_while_rank_0_waits()
    dist.all_reduce(total := torch.tensor(rank + 1), group=dist.new_group(timeout=timeout))
    if rank == 0:
        print("attempt", attempt, "sum", total.item(), flush=True)
    dist.destroy_process_group()
"""


def test_torchrun_restarts_after_deaths_in_init_process_group_and_new_group(tmp_path):
    (script := tmp_path / "job.py").write_text(textwrap.dedent(RESTARTED))
    assert torchrun("--max-restarts=2", script, tmp_path) == "attempt 2 sum 3\n"


def test_ranks_with_different_tokens_do_not_join():
    port = free_port()

    def body(rank):
        store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
        os.environ["XFER_TOKEN"] = f"token {rank}"
        with pytest.raises(xfer.Error, match="rank 1 has another token") as raised:
            dist.init_process_group("xfer", store=store, rank=rank, world_size=2)
        assert raised.value.status == xfer.Status.MISMATCH

    run_processes(2, body)


def test_what_the_store_carries_does_not_give_the_secret(tmp_path):
    port = free_port()

    def body(rank):
        store = RecordingStore(dist.TCPStore("127.0.0.1", port, 2, rank == 0))
        exchange = StoreExchange(store, rank, 2)
        with xfer.init_all_gather(rank, 2, exchange, trace=str(tmp_path)) as comm:
            assert comm.all_reduce(torch.ones(1)) == 2
        return b"".join(store.values)

    carried = b"".join(run_processes(2, body))
    # A communicator's id follows from its secret, and so shows whether a guess at that is right.
    trace = (tmp_path / "rank0.json").read_text()
    assert '"group"' in trace
    for at in range(len(carried) - 31):
        piece = carried[at : at + 32]
        for secret in (piece, hmac.digest(b"", piece, "sha256")):
            assert f'"{hmac.digest(secret, b"xfer id", "sha256")[:4].hex()}"' not in trace


class RecordingStore:
    def __init__(self, store):
        self._store, self.values = store, []

    def __getattr__(self, name):
        return getattr(self._store, name)

    def set(self, key, value):
        if isinstance(value, bytes):
            self.values.append(zlib.decompress(value))
        self._store.set(key, value)
