"""Times transfers and the store over TCP beside Mooncake's, in interleaved rounds of one run.

    pip install mooncake-transfer-engine-non-cuda
    unshare --net --map-root-user sh -c 'ip link set lo up && python bench/python/mooncake_peer.py'

Mooncake listens on all interfaces, hence the network namespace. Two processes work on each other's
memory at once, through the same buffers with either library. The store's loads are the same calls
on mooncake.store and on xfer.mooncake. Mooncake's MC_* variables apply.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mooncake
import numpy as np
from numpy.typing import NDArray

import xfer
import xfer.mooncake

HOST = "127.0.0.1"
MASTER, DIRECTORY = f"{HOST}:50051", f"{HOST}:50052"
LAYERS, LONG, SHORT, BLOCKS = 61, 128 << 10, 16 << 10, 32
LAYER = LONG + SHORT
SMALL_OBJECTS, SMALL = 256, 4 << 10  # These are put and got as bytes, one call for each.
TOTAL = BLOCKS * LAYERS * LAYER
# The fastest that were found. With its default queue, it fails to get the blocks.
MOONCAKE_SETTINGS = {
    "MC_STORE_MEMCPY": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "8192",
    "MC_TCP_SLICE_SIZE": str(4 << 20),
    "MC_LOG_LEVEL": "ERROR",
}

Bytes = NDArray[np.uint8]
Value = list[Bytes]


def require(results: Sequence[object], what: str) -> None:
    if not all(results):
        raise RuntimeError(f"{what} has failed")


class Member:
    """A member of either store. Its lists of addresses are made before the clock starts."""

    def __init__(self, module: Any, master: str, arrays: Sequence[Bytes]) -> None:
        self.store = module.MooncakeDistributedStore()
        status = self.store.setup(HOST, "P2PHANDSHAKE", 2 * TOTAL, 20 << 20, "tcp", "", master)
        require([status == 0], "the store")
        for array in arrays:
            self.store.register_buffer(array.ctypes.data, array.size)
        self.placement = module.ReplicateConfig()
        self.placement.preferred_segment = self.store.get_hostname()

    def put(self, keys: list[str], values: list[Value]) -> Callable[[], object]:
        if len(keys) == SMALL_OBJECTS:
            pairs = [(key, value[0].tobytes()) for key, value in zip(keys, values, strict=True)]
            return lambda: require(
                [self.store.put(*each, self.placement) == 0 for each in pairs], "put"
            )
        return self._batch("batch_put_from", keys, values, self.placement)

    def get(self, keys: list[str], values: list[Value]) -> Callable[[], object]:
        def get_each() -> None:
            for key, value in zip(keys, values, strict=True):
                value[0].data[:] = self.store.get(key)

        return (
            get_each if len(keys) == SMALL_OBJECTS else self._batch("batch_get_into", keys, values)
        )

    def remove(self, keys: list[str]) -> None:
        self.store.batch_remove(keys, True)

    def _batch(
        self, name: str, keys: list[str], values: list[Value], *rest: object
    ) -> Callable[[], object]:
        addresses: list[Any] = [[piece.ctypes.data for piece in value] for value in values]
        sizes: list[Any] = [[piece.size for piece in value] for value in values]
        if len(values[0]) == 1:
            addresses, sizes = [each[0] for each in addresses], [each[0] for each in sizes]
        call = getattr(self.store, name if len(values[0]) == 1 else f"{name}_multi_buffers")
        return lambda: require([code >= 0 for code in call(keys, addresses, sizes, *rest)], name)


class Xfer(Member):
    def __init__(self, comm: xfer.Communicator, source: Bytes, target: Bytes) -> None:
        super().__init__(xfer.mooncake, DIRECTORY, (source, target))
        self.endpoint = xfer.Endpoint()
        handles = (self.endpoint.expose(source), self.endpoint.expose(target, writable=True))
        self.peers_source, self.peers_target = map(self.endpoint.attach, swap(comm, handles))

    def write(self, local: Bytes) -> Callable[[], object]:
        return lambda: self.peers_target.write(local, 0, 0, local.size).wait()

    def read(self, local: Bytes) -> Callable[[], object]:
        return lambda: self.peers_source.read(local, 0, 0, local.size).wait()


class Mooncake(Member):
    def __init__(self, comm: xfer.Communicator, source: Bytes, target: Bytes) -> None:
        from mooncake import engine, store  # noqa: PLC0415 (They start threads.)

        self.engine = engine.TransferEngine()
        require([self.engine.initialize(HOST, "P2PHANDSHAKE", "tcp", "") == 0], "the engine")
        super().__init__(store, MASTER, (source, target))
        for array in (source, target):
            self.engine.register_memory(array.ctypes.data, array.size)
        own = (f"{HOST}:{self.engine.get_rpc_port()}", source.ctypes.data, target.ctypes.data)
        self.peer, self.peers_source, self.peers_target = swap(comm, own)

    def write(self, local: Bytes) -> Callable[[], object]:
        arguments = (self.peer, local.ctypes.data, self.peers_target, local.size)
        return lambda: require([self.engine.transfer_sync_write(*arguments) == 0], "a write")

    def read(self, local: Bytes) -> Callable[[], object]:
        arguments = (self.peer, local.ctypes.data, self.peers_source, local.size)
        return lambda: require([self.engine.transfer_sync_read(*arguments) == 0], "a read")


def swap(comm: xfer.Communicator, own: tuple[Any, ...]) -> Any:
    """The other rank's."""
    QUEUES[1 - comm.rank].put(own)
    return QUEUES[comm.rank].get(timeout=60)


def small_objects_of(memory: Bytes) -> list[Value]:
    return [[row] for row in memory[: SMALL_OBJECTS * SMALL].reshape(SMALL_OBJECTS, SMALL)]


def layers_of(memory: Bytes) -> list[Value]:
    return [[row] for row in memory[: LAYERS * LAYER].reshape(LAYERS, LAYER)]


def blocks_of(memory: Bytes) -> list[Value]:
    layers = memory.reshape(LAYERS, -1)
    longs = layers[:, : BLOCKS * LONG].reshape(LAYERS, BLOCKS, LONG)
    shorts = layers[:, BLOCKS * LONG :].reshape(LAYERS, BLOCKS, SHORT)
    return [
        [part[layer, block] for layer in range(LAYERS) for part in (longs, shorts)]
        for block in range(BLOCKS)
    ]


class Race:
    def __init__(self, comm: xfer.Communicator) -> None:
        self.comm = comm
        self.source, self.expected = (
            np.random.default_rng(rank).integers(1, 256, TOTAL, np.uint8)
            for rank in (comm.rank, 1 - comm.rank)
        )
        self.target = np.zeros(TOTAL, np.uint8)
        self.sides = [side(comm, self.source, self.target) for side in (Xfer, Mooncake)]

    def seconds(self, call: Callable[[], object], calls: int = 1, checked_bytes: int = 0) -> float:
        """For a call, on the slower rank."""
        self.target[:checked_bytes] = 0
        self.comm.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        elapsed = np.array([(time.perf_counter() - start) / calls])
        self.comm.all_reduce(elapsed, op="max")
        if not np.array_equal(self.target[:checked_bytes], self.expected[:checked_bytes]):
            raise RuntimeError("wrong bytes have arrived")
        return float(elapsed[0])

    def report(self, load: str, nbytes: int, rounds: Sequence[Sequence[float]]) -> None:
        ours, theirs = (
            nbytes / statistics.median(each) / 1e9 for each in zip(*rounds, strict=True)
        )
        ratio = statistics.median(peer / own for own, peer in rounds)
        if self.comm.rank == 0:
            print(f"{load:12}{nbytes:12}{ours:10.3f}{theirs:10.3f}{ratio:8.2f}", flush=True)

    def transfer(self, nbytes: int, rounds: int) -> None:
        count = min(200, max(1, (64 << 20) // nbytes))
        for name, local in (("write", self.source[:nbytes]), ("read", self.target[:nbytes])):
            calls = [getattr(side, name)(local) for side in self.sides]
            times = [
                [self.seconds(call, count, nbytes) for call in calls] for _ in range(rounds + 1)
            ]
            self.report(name, nbytes, times[1:])

    def store(self, load: str, cut: Callable[[Bytes], list[Value]], rounds: int) -> None:
        given, wanted = cut(self.source), cut(self.target)
        nbytes = sum(piece.size for value in given for piece in value)
        puts, gets, held = [], [], []
        for turn in range(rounds + 1):
            own, others = (
                [f"{load}/{rank}/{turn}/{index}" for index in range(len(given))]
                for rank in (self.comm.rank, 1 - self.comm.rank)
            )
            puts.append([self.seconds(side.put(own, given)) for side in self.sides])
            gets.append([self.seconds(side.get(others, wanted), 1, nbytes) for side in self.sides])
            held += own
            if turn == rounds or nbytes == TOTAL:
                for side in self.sides:
                    side.remove(held)
                held = []
        self.report(f"{load} put", nbytes, puts[1:])
        self.report(f"{load} get", nbytes, gets[1:])


QUEUES: list["multiprocessing.Queue[Any]"] = [multiprocessing.Queue(), multiprocessing.Queue()]


def run_rank(rank: int, rounds: int) -> None:
    with xfer.init(rank=rank, world_size=2, rendezvous=f"{HOST}:29650", transport="auto") as comm:
        race = Race(comm)
        for nbytes in (4 << 10, 144 << 10, 1 << 20, 8 << 20, 64 << 20):
            race.transfer(nbytes, rounds)
        race.store("bytes", small_objects_of, rounds)
        race.store("layers", layers_of, BLOCKS)
        race.store("blocks", blocks_of, rounds)
        comm.barrier()


@contextlib.contextmanager
def serving(*command: str | Path) -> Iterator[None]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            yield
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    for name, value in MOONCAKE_SETTINGS.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("XFER_TRANSPORT", "tcp")

    print(f"{'load':12}{'bytes':>12}{'xfer':>10}{'Mooncake':>10}{'ratio':>8}  (GB/s)", flush=True)
    with (
        serving(Path(mooncake.__file__).parent / "mooncake_master", f"--rpc_address={HOST}"),
        serving(sys.executable, "-m", "xfer", "store", "serve", "--listen", DIRECTORY),
    ):
        time.sleep(2)  # Mooncake's members do not wait for their master.
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, arguments.rounds)) for rank in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    raise SystemExit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
