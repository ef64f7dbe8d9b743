"""Trains a small transformer on real text, with compressed gradients.

torchrun --nproc-per-node 2 examples/python/train_ddp.py
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformer import Transformer, load_text

import xfer.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compress", default="int8", help="a format, or none")
    arguments = parser.parse_args()
    text, format = load_text(arguments.text), arguments.compress

    dist.init_process_group("xfer")
    torch.manual_seed(0)
    transformer = Transformer()
    model = DistributedDataParallel(transformer)
    if format != "none":
        xfer.torch.compress_gradients(model, format)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)

    for step in range(1, arguments.steps + 1):
        seed = step * dist.get_world_size() + dist.get_rank()
        loss = model(transformer.draw_batch(text, 8, seed))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 or step == 1:
            dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
