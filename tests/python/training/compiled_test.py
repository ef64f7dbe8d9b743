"""Calls of torch.distributed inside a compiled function."""

import torch
import torch._dynamo  # Once, and not in each forked rank.
import torch.distributed as dist
from groups import in_group

import xfer.torch


@in_group(2)
def test_each_kind_of_call_is_traced_or_breaks_the_graph(rank):
    def step(tensor):
        tensor = tensor * 2
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
        tensor = tensor + rank
        dist.broadcast(tensor, 1)
        tensor = tensor * (rank + 1)
        dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
        with xfer.torch.uncompressed():
            dist.all_reduce(tensor)
        return tensor + 1

    for _ in range(2):
        assert torch.compile(step, backend="eager")(torch.ones(2)).tolist() == [37, 37]
