"""Trains the examples' transformer with each format, from one start on the same batches.

PYTHONPATH=examples/python torchrun --nproc-per-node 2 bench/python/convergence.py docs/losses.svg
"""

import argparse
import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformer import Transformer, load_text

import xfer.torch

FORMATS = ["none", "int8", "mxfp8", "mxfp4"]
POINTS = 20


def train(format: str, steps: int, seed: int) -> dict[int, float]:
    """The loss on the last tenth of the text, which the training does not see, by step."""
    text, rank, size = load_text(), dist.get_rank(), dist.get_world_size()
    taught, held_out = text.tensor_split([len(text) * 9 // 10])
    torch.manual_seed(seed)
    transformer = Transformer()
    model = DistributedDataParallel(transformer)
    if format != "none":
        xfer.torch.compress_gradients(model, format)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / steps))
    )
    test, losses = transformer.draw_batch(held_out, 128, rank), {}
    for step in range(1, steps + 1):
        model(transformer.draw_batch(taught, 8, (seed * steps + step) * size + rank)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % max(1, steps // POINTS) == 0 or step == steps:
            with torch.no_grad():
                dist.all_reduce(loss := transformer(test), dist.ReduceOp.AVG)
            losses[step] = loss.item()
    return losses


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "xfer"})
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for (format, losses), style in zip(curves.items(), ["-", "--", "-.", ":"], strict=True):
        left.plot(
            list(losses), list(losses.values()), style, label=format.replace("none", "uncompressed")
        )
        right.plot(
            list(losses),
            [100 * (losses[step] / curves["none"][step] - 1) for step in losses],
            style,
        )
    left.set(xlabel="step", ylabel="held-out loss, nats per byte")
    right.set(xlabel="step", ylabel="above the uncompressed run, %")
    left.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", type=Path, help="where to plot the first seed's curves")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()

    dist.init_process_group("xfer")
    for seed in range(arguments.seeds):
        curves = {format: train(format, arguments.steps, seed) for format in FORMATS}
        if dist.get_rank() == 0:
            last = {format: losses[arguments.steps] for format, losses in curves.items()}
            results = (
                f"{name} {loss:.4f} ({loss / last['none'] - 1:+.2%})" for name, loss in last.items()
            )
            print(f"seed {seed}:", ", ".join(results), flush=True)
            if seed == 0:
                plot(curves, arguments.figure)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
