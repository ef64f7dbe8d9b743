"""Times dist.all_reduce on xfer and on Gloo, in interleaved rounds of one run.

torchrun --nproc-per-node 2 bench/python/all_reduce.py
"""

import argparse
import statistics
import time
from typing import cast

import torch
import torch.distributed as dist

import xfer.torch  # noqa: F401


def seconds_per_call(tensor: torch.Tensor, group: dist.ProcessGroup, calls: int) -> float:
    """Of the slowest rank."""
    tensor.zero_()
    dist.all_reduce(tensor, group=group)
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor, group=group)
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)

    tensor.fill_(dist.get_rank())
    dist.all_reduce(tensor, group=group)
    if not (tensor == sum(range(dist.get_world_size()))).all():
        raise RuntimeError(f"{dist.get_backend(group)} has given a wrong sum")
    return elapsed.item() / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--max-bytes", type=int, default=64 << 20)
    arguments = parser.parse_args()

    dist.init_process_group("xfer")
    groups = [cast(dist.ProcessGroup, dist.new_group(backend=name)) for name in ("xfer", "gloo")]
    if dist.get_rank() == 0:
        print(
            f"# PyTorch {torch.__version__}, {dist.get_world_size()} ranks, float32 sums in place"
        )
        print(f"{'bytes':>10}{'xfer us':>12}{'gloo us':>12}{'ratio':>8}{'lowest':>8}{'highest':>8}")
    for size in (4**power for power in range(1, 20) if 4**power <= arguments.max_bytes):
        tensor, calls = torch.empty(size // 4), max(3, min(200, (32 << 20) // size))
        rounds = [
            [seconds_per_call(tensor, group, calls) for group in groups]
            for _ in range(arguments.rounds)
        ]
        ours, theirs = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
        ratios = [gloo / own for own, gloo in rounds]
        if dist.get_rank() == 0:
            spread = f"{statistics.median(ratios):8.1f}{min(ratios):8.1f}{max(ratios):8.1f}"
            print(f"{size:10}{ours:12.1f}{theirs:12.1f}{spread}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
