"""Times the plug-in's all-reduce beside vLLM's own for shared memory, in interleaved rounds.

    XFER_VLLM=1 torchrun --nproc-per-node 2 bench/python/vllm_all_reduce.py

Each is called as a model calls it, on bf16 that was just written. On x86, vLLM builds its own for
AVX-512 alone.
"""

import argparse
import os
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname


def seconds_for(communicator: Any, values: torch.Tensor, expected: torch.Tensor) -> float:
    """For one call, on the slowest rank."""
    tensor, calls, total = (
        torch.empty_like(values),
        max(8, min(400, (32 << 20) // values.nbytes)),
        0.0,
    )
    dist.barrier()
    for _ in range(calls):
        tensor.copy_(values)
        start = time.perf_counter()
        communicator.all_reduce(tensor)
        total += time.perf_counter() - start
    if not torch.equal(tensor, expected):
        raise SystemExit("a sum is wrong")
    slowest = torch.tensor(total / calls)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()

    if current_platform.dist_backend != "xfer":
        raise SystemExit("set XFER_VLLM=1")
    current_platform.import_kernels()
    os.environ["VLLM_DIST_IDENT"] = os.environ["MASTER_PORT"]
    dist.init_process_group("xfer")
    kinds = resolve_obj_by_qualname(current_platform.get_device_communicator_cls()), CpuCommunicator
    gloo = dist.new_group(backend="gloo")
    sides = [kind(gloo, None, dist.group.WORLD, "tp:0") for kind in kinds]
    if not sides[1].supports_tensor_dict:
        raise SystemExit("this vLLM has no all-reduce for shared memory on this processor")

    if dist.get_rank() == 0:
        print(f"{'bytes':>10}{'xfer, us':>12}{'vLLM, us':>12}{'ratio':>8}")
    for nbytes in (1 << power for power in range(13, 24)):
        parts = [
            torch.randint(-8, 8, [nbytes // 2], generator=torch.Generator().manual_seed(rank))
            for rank in range(dist.get_world_size())
        ]
        values, expected = parts[dist.get_rank()].bfloat16(), torch.stack(parts).sum(0).bfloat16()
        times = [
            [seconds_for(side, values, expected) for side in sides]
            for _ in range(arguments.rounds + 1)
        ][1:]
        ours, theirs = (1e6 * statistics.median(each) for each in zip(*times, strict=True))
        ratio = statistics.median(peer / own for own, peer in times)
        if dist.get_rank() == 0:
            print(f"{nbytes:10}{ours:12.1f}{theirs:12.1f}{ratio:8.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
