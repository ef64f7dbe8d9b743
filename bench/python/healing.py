"""Times how a model and its Adam state reach a healing replica, beside torchft's HTTP transport.

scripts/cluster.py configs/one_link.yaml --rate 1gbit --run python bench/python/healing.py
"""

import argparse
import os
import re
import statistics
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves
from torchft.checkpointing import CheckpointTransport, HTTPTransport

from xfer.torchft import CheckpointTransportXfer

TIMEOUT = timedelta(seconds=120)


def make_state(width: int, layers: int, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    blocks = [torch.nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layers)]
    model = torch.nn.Sequential(*blocks)
    adam = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    adam.step()
    return {"model": model.state_dict(), "optimizer": adam.state_dict()["state"]}


def seconds_to_heal(transport: CheckpointTransport[Any], step: int, state: Any) -> float:
    """From before rank 0 offers the state until rank 1 has it. Only rank 1's figure counts."""
    # The HTTP transport names its host, which an emulated host cannot look up.
    metadata = [re.sub(r"(?<=//)[^:]+", os.environ["MASTER_ADDR"], transport.metadata())]
    dist.broadcast_object_list(metadata)
    dist.barrier()
    start = time.perf_counter()
    if dist.get_rank() == 0:
        transport.send_checkpoint([1], step, state, TIMEOUT)
        found = state
    else:
        found = transport.recv_checkpoint(0, metadata[0], step, TIMEOUT)
    seconds = time.perf_counter() - start
    dist.barrier()
    transport.disallow_checkpoint()
    pairs = zip(tree_leaves(found), tree_leaves(state), strict=True)
    if not all(torch.equal(*pair) for pair in pairs):
        raise SystemExit("the state has arrived wrong")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("xfer")
    transports = {"http": HTTPTransport[Any](TIMEOUT, 0), "xfer": CheckpointTransportXfer()}
    rounds = []
    for step in range(arguments.rounds):
        state = make_state(arguments.width, arguments.layers, step)
        rounds.append(
            {name: seconds_to_heal(each, step, state) for name, each in transports.items()}
        )
    if dist.get_rank() == 1:
        size = sum(tensor.nbytes for tensor in tree_leaves(state))
        print(f"# {len(tree_leaves(state))} tensors, {size / 1e6:.0f} MB")
        print(f"{'':6}{'ms':>8}{'Mbit/s':>8}{'http/this':>11}")
        for name in transports:
            seconds = statistics.median(each[name] for each in rounds)
            ratio = statistics.median(each["http"] / each[name] for each in rounds)
            print(f"{name:6}{1e3 * seconds:8.0f}{8e-6 * size / seconds:8.0f}{ratio:11.2f}")
    for transport in transports.values():
        transport.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
