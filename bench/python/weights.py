"""Times how a model's weights reach a worker through each backend of torch.distributed._transport.

    scripts/cluster.py configs/one_link.yaml --run python bench/python/weights.py

Rank 1 reads each of rank 0's tensors, in interleaved rounds. Backends that are not installed are
left out. For one host, start it with torchrun in a network namespace: they listen everywhere.
"""

import argparse
import os
import socket
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.distributed._transport import Transport, new_transport

import xfer.torch.transport  # noqa: F401 (It registers both of xfer's backends.)

# The fastest that were found. With its default queue, Mooncake fails on this many tensors.
MOONCAKE_SETTINGS = {
    "MC_LOG_LEVEL": "ERROR",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "8192",
    "MC_TCP_SLICE_SIZE": str(4 << 20),
}


def own_address() -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], 1))  # This sends nothing.
        return str(probe.getsockname()[0])


def open_transport(name: str) -> Transport | None:
    options: Any = {"protocol": "tcp", "host": own_address()} if name == "mooncake" else {}
    try:
        return new_transport(name, "cpu", timeout=120, **options)
    except RuntimeError as error:
        print(f"# {name} is left out: {error}")
        return None


class Side:
    """One backend, connected, with all tensors registered."""

    def __init__(self, name: str, transport: Transport, tensors: list[torch.Tensor]) -> None:
        self.transport = transport
        memories = [transport.register_memory(each) for each in tensors]
        own = [each.to_remote_buffer() for each in memories]
        transport.connect_rank(1 - dist.get_rank(), tag=name)
        descriptors = [each.serialize() for each in own]
        dist.broadcast_object_list(descriptors)
        self.pairs = [
            (memory.to_mutable_view(), type(own[0]).deserialize(descriptor))
            for memory, descriptor in zip(memories, descriptors, strict=True)
        ]

    def read_all(self) -> None:
        works: list[Any] = [self.transport.read(*pair, async_op=True) for pair in self.pairs]
        for work in works:
            work.wait()


def seconds_for(side: Side, tensors: list[torch.Tensor], weights: list[torch.Tensor]) -> float:
    """Only rank 1's figure counts."""
    for tensor, values in zip(tensors, weights, strict=True):
        tensor.copy_(values) if dist.get_rank() == 0 else tensor.zero_()
    dist.barrier()
    start = time.perf_counter()
    if dist.get_rank() == 1:
        side.read_all()
    seconds = time.perf_counter() - start
    dist.barrier()
    for tensor, values in zip(tensors, weights, strict=True):
        if not torch.equal(tensor.view(torch.uint8), values.view(torch.uint8)):
            raise SystemExit("the weights have arrived wrong")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--backends", nargs="+", default=["xfer", "nixl", "mooncake"])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    for name, value in MOONCAKE_SETTINGS.items():
        os.environ.setdefault(name, value)

    torch.set_num_threads(1)
    dist.init_process_group("gloo")  # Its barrier sleeps, and so takes no time from any backend.
    weights = list(load_file(hf_hub_download(arguments.model, "model.safetensors")).values())
    tensors = [torch.empty_like(each) for each in weights]
    rounds: list[dict[str, float]] = [{} for _ in range(arguments.rounds)]
    for times in rounds:
        # One is open at a time, because NIXL's thread polls even while it is idle.
        for name in arguments.backends:
            if (transport := open_transport(name)) is None:
                continue
            with transport:
                side = Side(name, transport, tensors)
                times[f"{name}, first"] = seconds_for(side, tensors, weights)
                times[name] = seconds_for(side, tensors, weights)
                dist.barrier()
    if dist.get_rank() == 1:
        size = sum(each.nbytes for each in weights)
        print(f"# {len(weights)} tensors, {size / 1e6:.0f} MB, equal to the bit")
        print(f"{'':16}{'ms':>8}{'GB/s':>8}{'this/xfer':>11}")
        for name in rounds[0]:
            ours = "xfer, first" if name.endswith("first") else "xfer"
            seconds = statistics.median(each[name] for each in rounds)
            ratio = statistics.median(each[name] / each[ours] for each in rounds)
            print(f"{name:16}{1e3 * seconds:8.0f}{size / seconds / 1e9:8.3f}{ratio:11.2f}")
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # NIXL 1.5 crashes when the interpreter ends.


if __name__ == "__main__":
    main()
