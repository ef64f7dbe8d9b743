"""Measures what many groups and many pending receives cost, on xfer and on Gloo in one run.

torchrun --nproc-per-node 2 bench/python/groups.py
"""

import argparse
import os
import statistics
import time
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist

import xfer.torch  # noqa: F401 (It registers the backend.)

BACKENDS = ("xfer", "gloo")


def resident_mib() -> float:
    """Counts a page that the ranks share in full, for each of them."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def threads() -> int:
    return len(list(Path("/proc/self/task").iterdir()))


def new_group(backend: str) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend=backend))


def make_groups(backend: str, count: int, calls: int) -> tuple[float, float, float]:
    """Returns milliseconds, MiB and threads for each group, after `calls` all-reduces of 4 KiB."""
    tensor = torch.zeros(1024)
    dist.barrier()
    memory, before, start = resident_mib(), threads(), time.perf_counter()
    groups = [new_group(backend) for _ in range(count)]
    seconds = time.perf_counter() - start
    for group in groups:
        for _ in range(calls):
            dist.all_reduce(tensor, group=group)
    grown, started = resident_mib() - memory, threads() - before
    dist.barrier()
    for group in groups:
        dist.destroy_process_group(group)
    return 1e3 * seconds / count, grown / count, started / count


def receive_many(group: dist.ProcessGroup, count: int) -> tuple[float, int]:
    """Rank 0 posts `count` receives, whose tags rank 1 then sends in the opposite order.

    Returns the seconds that it all takes, and the threads that the pending receives add.
    """
    tensors = [torch.tensor([tag if dist.get_rank() == 1 else -1]) for tag in range(count)]
    dist.barrier(group)
    before, start = threads(), time.perf_counter()
    works = []
    if dist.get_rank() == 0:
        works = [dist.irecv(tensor, 1, group, tag) for tag, tensor in enumerate(tensors)]
    started = threads() - before
    dist.barrier(group)
    if dist.get_rank() == 1:
        works = [dist.isend(tensors[tag], 0, group, tag) for tag in reversed(range(count))]
    for work in works:
        assert work is not None
        work.wait()
    seconds = time.perf_counter() - start
    if dist.get_rank() < 2 and torch.cat(tensors).tolist() != list(range(count)):
        raise SystemExit("a message went to the wrong receive")
    return seconds, started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=100)
    parser.add_argument("--calls", type=int, default=70)
    parser.add_argument("--receives", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("xfer")
    pairs = {backend: new_group(backend) for backend in BACKENDS}
    figures: dict[str, list[tuple[float, ...]]] = {backend: [] for backend in BACKENDS}
    for _ in range(options.rounds):
        for backend in BACKENDS:
            of_groups = make_groups(backend, options.groups, options.calls)
            figures[backend].append((*of_groups, *receive_many(pairs[backend], options.receives)))

    if dist.get_rank() == 0:
        print("      for each group               for all receives")
        print("         ms      MiB  threads         s  threads")
        for backend, rounds in figures.items():
            ms, mib, each, seconds, added = zip(*rounds, strict=True)
            print(
                f"{backend} {statistics.median(ms):6.2f} {max(mib):8.2f} {max(each):8.2f}"
                f" {statistics.median(seconds):9.3f} {max(added):8.0f}"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
