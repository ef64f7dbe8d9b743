"""Times a small dist.all_reduce on xfer, beside a backend that does nothing.

The difference is xfer's own share, which includes the exchange between the ranks.

torchrun --nproc-per-node 2 bench/python/call_overhead.py
"""

import argparse
import statistics
import time
from typing import Any, cast

import torch
import torch.distributed as dist

import xfer.torch  # noqa: F401

CALLS = 2000


class IdleGroup(dist.ProcessGroup):
    """Returns a finished Work at once, so that only PyTorch's own code runs."""

    def __init__(self, done: dist.Work, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._done = done

    def allreduce(self, *_: Any) -> dist.Work:
        return self._done


def microseconds_per_call(tensor: torch.Tensor, group: dist.ProcessGroup) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(CALLS):
        dist.all_reduce(tensor, group=group)
    return 1e6 * (time.perf_counter() - start) / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=51)
    arguments = parser.parse_args()

    dist.init_process_group("xfer")
    tensor = torch.zeros(4)
    world = cast(dist.ProcessGroup, dist.group.WORLD)
    blocking = dist.AllreduceOptions()
    blocking.asyncOp = False
    idle = IdleGroup(world.allreduce([tensor], blocking), dist.get_rank(), dist.get_world_size())
    rounds = [
        [microseconds_per_call(tensor, each) for each in (world, idle)]
        for _ in range(arguments.rounds)
    ]
    if dist.get_rank() == 0:
        whole, idle_time = (statistics.median(times) for times in zip(*rounds, strict=True))
        share = statistics.median(own - other for own, other in rounds)
        print(f"# PyTorch {torch.__version__}, {dist.get_world_size()} ranks, 4 float32 elements")
        print(f"on xfer {whole:.2f} us, on the idle backend {idle_time:.2f} us")
        print(f"xfer's share {share:.2f} us")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
