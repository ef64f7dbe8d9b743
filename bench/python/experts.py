"""Times an expert layer's route, dispatch and combine, beside the same work in PyTorch.

THP_MEM_ALLOC_ENABLE=1 torchrun --nproc-per-node 2 bench/python/experts.py

PyTorch's side sorts and indexes the tokens, calls all_to_all_single on Gloo or on xfer, and adds
the weighted rows with index_add_. The experts are the identity. All sides allocate their results,
take input that was just written, and run in interleaved rounds. The variable gives PyTorch's side
huge pages, which xfer's results have anyway.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

import xfer.torch

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]
CACHE_LINE = 64


def with_xfer(experts: int, compress: str | None, capacity: int | None = None) -> Layer:
    comm = xfer.torch.communicator()

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routing = comm.route(ids, experts, capacity=capacity)
        return comm.combine(comm.dispatch(x, routing, compress=compress), routing, weights)

    return layer


def with_torch(experts: int, group: dist.ProcessGroup, *, by_expert: bool) -> Layer:
    """Without `by_expert`, the rows stay ordered by source rank, which spares two copies."""
    ranks = dist.get_world_size()
    local = experts // ranks

    def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows, received, sent, group=group)
        return out

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        order = ids.flatten().argsort(stable=True)
        tokens = order // ids.shape[1]
        counts = torch.bincount(ids.flatten(), minlength=experts)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        sent, received = (each.view(ranks, local).sum(1).tolist() for each in (counts, arriving))
        rows = exchange(x.index_select(0, tokens), sent, received)
        if by_expert:
            moves = (
                torch.arange(local).repeat(ranks).repeat_interleave(arriving).argsort(stable=True)
            )
            rows = rows.index_select(0, moves)  # The experts would run here.
            rows = rows.index_select(0, moves.argsort())
        rows = exchange(rows, received, sent).mul_(weights.flatten()[order, None].to(x.dtype))
        return torch.zeros_like(x).index_add_(0, tokens, rows)

    return layer


def seconds_of(layer: Layer, x: Tensor, ids: Tensor, weights: Tensor) -> float:
    """One call's time on the slowest rank."""
    x[:, :: CACHE_LINE // x.element_size()] = 1
    dist.barrier()
    start = time.perf_counter()
    layer(x, ids, weights)
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed)


def needed_bytes(ids: Tensor, experts: int, out: int, back: int) -> int:
    """What the busiest link must carry one way, where each rank is a host."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    owners = ids // (experts // ranks)
    # By source and destination.
    needs = torch.zeros(2, ranks, ranks, dtype=torch.int64)
    for peer in set(range(ranks)) - {rank}:
        needs[0, rank, peer] = (owners == peer).any(1).sum() * out
        needs[1, peer, rank] = (owners == peer).sum() * back
    dist.all_reduce(needs)
    return int(torch.maximum(needs.sum(1).amax(1), needs.sum(2).amax(1)).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 512, 2048, 4096])
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--experts", type=int, default=64)
    parser.add_argument("--compress", help="a format for xfer's dispatch")
    parser.add_argument("--gbit", type=float, help="the links' speed, to compare with it alone")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("xfer")
    torch.manual_seed(dist.get_rank())
    if options.experts % dist.get_world_size() != 0:
        parser.error("PyTorch's side needs as many experts on each rank")
    layers = {"xfer": with_xfer(options.experts, options.compress)}
    for backend in () if options.gbit else ("gloo", "xfer"):
        group = cast(dist.ProcessGroup, dist.new_group(backend=backend))
        layers[f"torch on {backend}"] = with_torch(options.experts, group, by_expert=True)
        layers[f"on {backend}, by rank"] = with_torch(options.experts, group, by_expert=False)

    for tokens in options.tokens:
        layers["with capacity"] = with_xfer(options.experts, options.compress, tokens)
        x = torch.randn(tokens, options.hidden).bfloat16()
        weights, ids = torch.randn(tokens, options.experts).softmax(1).topk(options.top_k)
        expected = x.float() * weights.sum(1, keepdim=True)
        for name, layer in layers.items():
            error = (layer(x, ids, weights) - expected).norm() / expected.norm()
            if not error < (0.2 if options.compress else 0.02):
                raise SystemExit(f"{name} has a relative error of {error:.3f}")
        times: dict[str, list[float]] = {name: [] for name in layers}
        for _ in range(options.rounds):
            for name, layer in layers.items():
                times[name].append(seconds_of(layer, x, ids, weights))
        if options.gbit:
            sent = xfer.quantize(x[:1], options.compress) if options.compress else (x[:1],)
            row = sum(part.nbytes for part in sent)
            needed = needed_bytes(ids, options.experts, row, x[:1].nbytes) * 8e-9 / options.gbit
            times["the bytes alone"] = [needed] * options.rounds
        if dist.get_rank() == 0:
            print(f"{tokens} tokens{'ms':>20}{'over xfer':>12}")
            for name, own in times.items():
                ratio = statistics.median(a / b for a, b in zip(own, times["xfer"], strict=True))
                print(f"  {name:18}{1e3 * statistics.median(own):11.2f}{ratio:12.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
