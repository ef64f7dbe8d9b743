"""Keeps a store nearly full of keys of mixed sizes, while objects and members come and go.

    python bench/python/store_churn.py

One in ten objects is pinned and has two replicas. A member is killed and replaced each time that
the store has made good the last loss. Every put is timed, and every value that is read is checked.
"""

import argparse
import contextlib
import gc
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

import xfer

MEMBER = "import sys, xfer; s = xfer.Store(sys.argv[1], sys.argv[2]); print(flush=True); input()"
PINNED_EVERY, BATCH, LARGEST = 10, 1000, 8 << 20
PATTERN = np.random.default_rng(0).integers(0, 256, 2 * LARGEST, np.uint8)


def size_of(key: int) -> int:
    """Nearly all are 64 B to 16 KiB. One in 500 is up to 1 MiB, and one in 20,000 up to 8 MiB."""
    fraction, kind = (key * 0.6180339887) % 1, (key * 0.7548776662) % 1
    low, high = (20, 23) if kind < 5e-5 else (14, 20) if kind < 2e-3 else (6, 14)
    return int(2 ** (low + (high - low) * fraction))


def value_of(key: int) -> np.ndarray:
    start = key * 64 % LARGEST + key // (LARGEST // 64)
    return PATTERN[start : start + size_of(key)]


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("the store has not recovered")


@contextlib.contextmanager
def running(*arguments: str) -> Iterator[tuple["subprocess.Popen[str]", str]]:
    """Gives a Python process and its first line."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, *arguments], stdin=pipe, stdout=pipe, text=True
    ) as child:
        try:
            assert child.stdout is not None
            yield child, child.stdout.readline()
        finally:
            child.kill()


class Load:
    def __init__(self, store: xfer.Store, keys: int) -> None:
        self.store, self.dice, self.room = store, random.Random(1), np.empty(LARGEST, np.uint8)
        self.pinned = range(0, keys, PINNED_EVERY)
        self.next_key = keys
        self.seconds: list[float] = []
        self.fewest_keys, self.least_use = keys, 1.0

    def fill(self) -> None:
        for first in range(0, self.next_key, BATCH):
            for is_pinned in (True, False):
                keys = [k for k in range(first, first + BATCH) if (k in self.pinned) == is_pinned]
                names, values = list(map(str, keys)), list(map(value_of, keys))
                replicas = 2 if is_pinned else 1
                if not all(
                    self.store.batch_put_from(names, values, replicas=replicas, pinned=is_pinned)
                ):
                    raise SystemExit("a put has failed")

    def check(self, key: int) -> bool:
        nbytes = self.store.get_into(str(key), self.room)
        if nbytes is not None and not np.array_equal(self.room[:nbytes], value_of(key)):
            raise SystemExit(f"the value of {key} is wrong")
        return nbytes is not None

    def churn(self) -> xfer.StoreStats:
        """Puts new objects, alone and in a batch, replaces a pinned one, and reads two."""
        alone, *others = keys = range(self.next_key, self.next_key + 64)
        self.next_key, pinned = keys.stop, self.dice.choice(self.pinned)
        names, values = list(map(str, others)), list(map(value_of, others))
        puts: tuple[Callable[[], object], ...] = (
            lambda: self.store.put(str(alone), value_of(alone)),
            lambda: all(self.store.batch_put_from(names, values)),
            lambda: all(
                self.store.batch_upsert_from(
                    [str(pinned)], [value_of(pinned)], replicas=2, pinned=True
                )
            ),
        )
        for put in puts:
            start = time.perf_counter()
            if not put():
                raise SystemExit("a put has failed")
            self.seconds.append(time.perf_counter() - start)
        if not self.check(self.dice.choice(self.pinned)):
            raise SystemExit("a pinned object is lost")
        self.check(self.dice.choice(others))
        return self.store.stats()

    def churn_while_full(self) -> None:
        stats = self.churn()
        self.fewest_keys = min(self.fewest_keys, stats.objects)
        self.least_use = min(self.least_use, stats.used_bytes / stats.capacity_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000, help="they fill 90%% of the store")
    parser.add_argument("--members", type=int, default=4)
    parser.add_argument("--kills", type=int, default=6)
    arguments = parser.parse_args()

    keys, members = arguments.keys, arguments.members
    footprints = [128 + size_of(key) // 64 * 64 for key in range(keys)]
    segment = int((sum(footprints) + sum(footprints[::PINNED_EVERY])) / 0.9 / members)
    gc.disable()  # Its pauses would count as the store's.
    with contextlib.ExitStack() as stack:
        serve = running("-m", "xfer", "store", "serve", "--listen", "127.0.0.1:0")
        address = stack.enter_context(serve)[1].split()[-1]

        def start_member() -> "subprocess.Popen[str]":
            return stack.enter_context(running("-c", MEMBER, address, str(segment)))[0]

        holders = [start_member() for _ in range(members)]
        store = stack.enter_context(xfer.Store(address, 0))
        load = Load(store, keys)
        load.fill()
        full = store.stats()
        print(f"{full.objects} objects fill {full.used_bytes / full.capacity_bytes:.1%}", end=" ")
        print(f"of {full.capacity_bytes / 2**30:.1f} GiB, with {full.evictions} evictions")

        def has_recovered(capacity: int) -> bool:
            stats = load.churn()
            return stats.capacity_bytes == capacity and stats.under_replicated == 0

        for _ in range(arguments.kills):
            # It is killed in the middle of a put, as likely as not.
            threading.Timer(0.05, holders.pop(0).kill).start()
            start, timed = time.perf_counter(), len(load.seconds)
            wait_until(lambda: has_recovered(full.capacity_bytes // members * (members - 1)))
            print(
                f"a member is killed: replicas are back in {time.perf_counter() - start:.1f} s;",
                end=" ",
            )
            print(
                f"the slowest put meanwhile took {1e3 * max(load.seconds[timed:]):.0f} ms",
                flush=True,
            )
            holders.append(start_member())
            wait_until(lambda: load.churn().used_bytes > 0.99 * full.capacity_bytes)
            for _ in range(keys // 500):
                load.churn_while_full()

        lost = sum(not load.check(key) for key in load.pinned)
        stats, times = store.stats(), 1e3 * np.array(load.seconds)
        print(f"{stats.puts} objects put, {stats.evictions} evicted, {lost} pinned ones lost")
        print(
            f"once full again: at least {load.fewest_keys} objects and {load.least_use:.1%} in use"
        )
        print(f"{times.size} puts: median {np.median(times):.2f} ms,", end=" ")
        print(f"99.9% within {np.quantile(times, 0.999):.0f} ms, the slowest {times.max():.0f} ms")
        raise SystemExit(lost > 0)


if __name__ == "__main__":
    main()
