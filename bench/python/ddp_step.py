"""Times a DDP step of a model with many parameters and little arithmetic, in interleaved rounds.

scripts/cluster.py configs/one_link.yaml --rate 1gbit --run python bench/python/ddp_step.py
"""

import argparse
import statistics
import time
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import xfer.torch

LAYERS = 8
FORMATS = ["int8", "mxfp8", "mxfp4"]


def make_mlp(width: int) -> nn.Module:
    return nn.Sequential(
        *(part for _ in range(LAYERS) for part in (nn.Linear(width, width), nn.Tanh()))
    )


def make_models(width: int) -> dict[str, nn.Module]:
    gloo = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))

    def ddp(group: dist.ProcessGroup | None) -> DistributedDataParallel:
        return DistributedDataParallel(
            make_mlp(width), process_group=group, bucket_cap_mb=4, gradient_as_bucket_view=True
        )

    models = {"gloo": ddp(gloo), "gloo fp16": ddp(gloo), "xfer": ddp(None)}
    models["gloo fp16"].register_comm_hook(gloo, fp16_compress_hook)
    for format in FORMATS:
        models[f"xfer {format}"] = ddp(None)
        xfer.torch.compress_gradients(models[f"xfer {format}"], format)
    return {**models, "no communication": make_mlp(width)}


def seconds_per_step(model: nn.Module, x: torch.Tensor, steps: int) -> float:
    """Of the slowest rank."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - x).square().sum().div(len(x)).backward()
        optimizer.step()
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=4, help="of each rank")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("xfer")
    models, x = make_models(arguments.width), torch.randn(arguments.batch, arguments.width)
    # In the first round DDP regroups its buckets.
    rounds = [
        {name: seconds_per_step(model, x, 3) for name, model in models.items()}
        for _ in range(1 + arguments.rounds)
    ][1:]
    if dist.get_rank() == 0:
        count = sum(each.numel() for each in models["gloo"].parameters())
        print(f"# PyTorch {torch.__version__}, {dist.get_world_size()} ranks, {count:,} parameters")
        print(f"{'':18}{'step ms':>10}{'gloo/this':>12}{'fp16/this':>12}")
        for name in models:
            step = 1e3 * statistics.median(each[name] for each in rounds)
            plain, half = (
                statistics.median(each[peer] / each[name] for each in rounds)
                for peer in ("gloo", "gloo fp16")
            )
            print(f"{name:18}{step:10.1f}{plain:12.2f}{half:12.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
