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


@in_group(2)
def test_an_expert_layer_breaks_the_graph_and_takes_any_number_of_tokens(rank):
    def layer(x):
        weights, ids = x[:, :4].softmax(1).topk(2)
        routing = xfer.torch.communicator().route(ids, 4)
        return xfer.torch.combine(xfer.torch.dispatch(x, routing).tanh(), routing, weights)

    compiled = torch.compile(layer, backend="aot_eager")
    for tokens in (5 + rank, 7, 9 * rank):
        x = torch.randn(tokens, 8, requires_grad=True)
        results = [(y := each(x), *torch.autograd.grad(y.sum(), x)) for each in (compiled, layer)]
        torch.testing.assert_close(*results)
