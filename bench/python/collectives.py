"""Times torch.distributed's collectives on xfer and on Gloo, in interleaved rounds of one run.

torchrun --nproc-per-node 2 bench/python/collectives.py
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist

import xfer.torch

ROUND_SECONDS = 0.01
GROUP = 128

Call = Callable[[dist.ProcessGroup], object]
CACHE_LINE = 64


def with_fresh_input(call: Call, source: torch.Tensor, output: torch.Tensor) -> Call:
    """Like xfer-bench, writes to each cache line of the input and reads each of the output."""
    written, read = (
        each.view(-1)[:: CACHE_LINE // each.element_size()].numpy() for each in (source, output)
    )

    def use(group: dist.ProcessGroup) -> None:
        written.fill(1)
        call(group)
        read.max()

    return use


def quant_all_reduce(count: int) -> tuple[Call, torch.Tensor]:
    """Gloo's side dequantizes with torch's kernels."""
    x = torch.full((max(1, count // GROUP), GROUP), dist.get_rank() + 1, dtype=torch.int8)
    scales, out = torch.full((len(x), 1), 0.5), torch.empty(x.shape)

    def call(group: dist.ProcessGroup) -> None:
        if dist.get_backend(group) == "xfer":
            xfer.torch.communicator(group).quant_all_reduce(x, scales, out=out)
        else:
            dist.all_reduce(out.copy_(x).mul_(scales), group=group)

    return with_fresh_input(call, x, out), out


def plain(operation: str, size: int) -> tuple[Call, torch.Tensor]:
    """The call, and the tensor that it writes. Sizes are counted as xfer-bench does."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = max(1, size // 4 // ranks)
    source = torch.arange(count * ranks, dtype=torch.float32).remainder_(100).add_(rank)
    whole = source.clone()
    part = whole[:count]
    sources, parts = (list(each.chunk(ranks)) if rank == 0 else None for each in (source, whole))

    def sendrecv(group: dist.ProcessGroup) -> None:
        ways = [(dist.isend, source, rank + 1), (dist.irecv, whole, rank - 1)]
        batch = [dist.P2POp(way, tensor, peer % ranks, group) for way, tensor, peer in ways]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    calls: dict[str, Call] = {
        "all_reduce": lambda group: dist.all_reduce(whole, group=group),
        "reduce": lambda group: dist.reduce(whole, 0, group=group),
        "broadcast": lambda group: dist.broadcast(whole, 0, group=group),
        "reduce_scatter": lambda group: dist.reduce_scatter_tensor(part, source, group=group),
        "all_gather": lambda group: dist.all_gather_into_tensor(whole, source[:count], group=group),
        "all_to_all": lambda group: dist.all_to_all_single(whole, source, group=group),
        "gather": lambda group: dist.gather(source[:count], parts, 0, group=group),
        "scatter": lambda group: dist.scatter(part, sources, 0, group=group),
        "sendrecv": sendrecv,
        "barrier": dist.barrier,
    }
    is_in_place = operation in ("all_reduce", "reduce", "broadcast")
    sent = source[:count] if operation in ("all_gather", "gather") else source
    received = part if operation in ("reduce_scatter", "scatter") else whole
    return with_fresh_input(calls[operation], whole if is_in_place else sent, received), whole


def seconds_per_call(call: Call, group: dist.ProcessGroup, calls: int) -> float:
    """Of the slowest rank."""
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(calls):
        call(group)
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / calls


def race(
    operation: str, size: int, groups: list[dist.ProcessGroup], rounds: int
) -> list[list[float]]:
    """The groups' times in each round, once they have given the same result."""
    is_quantized = operation == "quant_all_reduce"
    call, output = quant_all_reduce(size) if is_quantized else plain(operation, size)
    results, counts = [], []
    for group in groups:
        output.fill_(dist.get_rank() + 1)
        seconds = seconds_per_call(call, group, 1)
        results.append(output.clone())
        output.zero_()  # Sums in place would overflow.
        if seconds < ROUND_SECONDS:
            seconds = seconds_per_call(call, group, 3)
        counts.append(math.ceil(ROUND_SECONDS / seconds))
    # Gloo's reduce leaves partial sums on the other ranks.
    if not torch.equal(*results) and (operation != "reduce" or dist.get_rank() == 0):
        raise RuntimeError(f"xfer and Gloo disagree on {operation} of {size} bytes")
    sides = list(zip(groups, counts, strict=True))
    return [[seconds_per_call(call, *side) for side in sides] for _ in range(rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", nargs="+", default=["all_reduce"], help="as in xfer-bench")
    parser.add_argument("--bytes", nargs="+", type=int, default=[8 << 2 * n for n in range(12)])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, help="for the median ratios, by operation and size")
    arguments = parser.parse_args()

    dist.init_process_group("xfer")
    groups = [cast(dist.ProcessGroup, dist.new_group(backend=name)) for name in ("xfer", "gloo")]
    prints = dist.get_rank() == 0
    if prints:
        print(f"# PyTorch {torch.__version__}, {dist.get_world_size()} ranks, float32")
        print(f"{'bytes':>10}{'xfer us':>12}{'gloo us':>12}{'ratio':>8}{'lowest':>8}{'highest':>8}")
    medians: dict[str, dict[int, float]] = {}
    for operation in arguments.operations:
        for size in [0] if operation == "barrier" else arguments.bytes:
            rounds = race(operation, size, groups, arguments.rounds)
            ours, theirs = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
            ratios = [gloo / own for own, gloo in rounds]
            median = medians.setdefault(operation, {})[size] = statistics.median(ratios)
            if prints:
                spread = f"{median:8.1f}{min(ratios):8.1f}{max(ratios):8.1f}"
                print(f"{size:10}{ours:12.1f}{theirs:12.1f}{spread}  {operation}", flush=True)
    if prints and arguments.json:
        arguments.json.write_text(json.dumps(medians))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
