"""Dispatch and combine with gradients, and the TokenSwitch, against one process's autograd."""

import pytest
import torch
import torch.distributed as dist
from groups import in_group, run_group

import xfer
import xfer.torch

EXPERTS, TOP_K, HIDDEN, MOST_TOKENS = 7, 3, 40, 12

needs_token_switch = pytest.mark.skipif(torch.__version__ < "2.16", reason="it came with 2.16")
if torch.__version__ >= "2.16":
    from xfer.torch.token_switch import TokenSwitchXfer


def batch(rank):
    """Rank 1 has no tokens."""
    draws = torch.Generator().manual_seed(rank)
    tokens = 0 if rank == 1 else MOST_TOKENS - rank
    ids = torch.rand(tokens, EXPERTS + 1, generator=draws).argsort(1)[:, :TOP_K] - 1
    x, weights = (torch.randn(tokens, n, generator=draws).requires_grad_() for n in (HIDDEN, TOP_K))
    return x, ids, weights


def matrices():
    draws = torch.Generator().manual_seed(99)
    return (torch.randn(EXPERTS, HIDDEN, HIDDEN, generator=draws) / HIDDEN).requires_grad_()


def experts_of(rows, ids, all_matrices):
    return torch.einsum("...i,...ij->...j", rows, all_matrices[ids]).tanh()


def check_layer(layer):
    """`layer` takes a batch and all experts' matrices, and may use only this rank's."""
    x, ids, weights = batch(dist.get_rank())
    own = matrices()
    y = layer(x, ids, weights, own)
    y.square().sum().backward()
    dist.all_reduce(own.grad)

    whole = matrices()
    for rank in range(dist.get_world_size()):
        its_x, its_ids, its_weights = batch(rank)
        outputs = experts_of(its_x[:, None], its_ids, whole)
        its_y = (outputs * (its_weights * (its_ids >= 0))[..., None]).sum(1)
        its_y.square().sum().backward()
        if rank == dist.get_rank():
            torch.testing.assert_close(
                [y, x.grad, weights.grad], [its_y, its_x.grad, its_weights.grad]
            )
    torch.testing.assert_close(own.grad, whole.grad, rtol=1e-4, atol=1e-4)


def expert_of_rows(experts, counts, rows):
    ids = torch.tensor(experts).repeat_interleave(counts)
    return torch.nn.functional.pad(ids, (0, rows - len(ids)), value=experts[0])


@pytest.mark.parametrize(("size", "capacity"), [(1, None), (3, None), (3, MOST_TOKENS)])
def test_a_layer_has_one_processs_outputs_and_gradients(size, capacity):
    def layer(x, ids, weights, own):
        routing = xfer.torch.communicator().route(ids, EXPERTS, capacity=capacity)
        rows = xfer.torch.dispatch(x, routing)
        outputs = experts_of(rows, expert_of_rows(routing.experts, routing.counts, len(rows)), own)
        return xfer.torch.combine(outputs, routing, weights)

    run_group(size, lambda _: check_layer(layer))


@pytest.mark.parametrize("capacity", [None, MOST_TOKENS])
@in_group(3)
def test_a_penalty_on_the_gradients_has_one_processs_gradients(rank, capacity):
    def penalized(y, x, weights):
        gradients = torch.autograd.grad(y.square().sum(), (x, weights), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), (x, weights))

    x, ids, weights = batch(rank)
    # Rank 2 has no experts.
    placement, comm = [0, 1, 0, 1, 0, 1, 0], xfer.torch.communicator()
    routing = comm.route(ids, EXPERTS, placement=placement, capacity=capacity)
    y = xfer.torch.combine(xfer.torch.dispatch(x, routing).tanh(), routing, weights)
    whole = x.tanh() * (weights * (ids >= 0)).sum(1, keepdim=True)
    found, expected = penalized(y, x, weights), penalized(whole, x, weights)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@in_group(1)
def test_what_the_backward_pass_cannot_do_is_refused_in_the_forward_pass(_):
    x, ids, weights = batch(0)
    routing = xfer.torch.communicator().route(ids, EXPERTS)
    for text, call in {
        "dispatch: x is of float64": lambda: xfer.torch.dispatch(x.double(), routing),
        "typo": lambda: xfer.torch.dispatch(x, routing, compress_backward="typo"),
        "routing is a Tensor": lambda: xfer.torch.combine(x, weights, routing),
    }.items():
        with pytest.raises(xfer.ArgumentError, match=text):
            call()
    assert xfer.torch.dispatch(x.detach().double(), routing).dtype == torch.float64


@in_group(3)
def test_gradients_pass_straight_through_compression_and_may_be_compressed_too(rank):
    x, ids, weights = batch(rank)
    routing = xfer.torch.communicator().route(ids, EXPERTS)
    half, constants = x.detach().bfloat16().requires_grad_(), weights.detach().bfloat16()
    upstream = torch.randn(x.shape).bfloat16()
    exact = upstream.float() * (constants.float() * (ids >= 0)).sum(1, keepdim=True)
    errors = []
    for backward in (None, "int4"):
        rows = xfer.torch.dispatch(half, routing, compress="e4m3", compress_backward=backward)
        y = xfer.torch.combine(
            rows, routing, constants, compress="nvfp4", compress_backward=backward
        )
        (gradient,) = torch.autograd.grad(y, half, upstream)
        errors.append((gradient - exact).norm() / exact.norm())
    assert rank == 1 or errors[0] < 0.01 < errors[1] < 0.3


@needs_token_switch
@pytest.mark.parametrize("layout", ["flat", "expert_major"])
def test_the_token_switch_gives_one_processs_outputs_and_gradients(layout):
    placement = [0, 2, 2, 1, 0, 2, 2]

    def layer(x, ids, weights, own):
        switch = TokenSwitchXfer(None, EXPERTS, MOST_TOKENS, TOP_K, placement=placement)
        experts = [e for e, rank in enumerate(placement) if rank == dist.get_rank()]
        counts = torch.zeros(len(experts), dtype=torch.int32)
        routing = switch.create_routing(ids, counts, layout=layout)
        everyones = torch.cat([batch(rank)[1] for rank in range(3)])
        assert counts.tolist() == [(everyones == expert).sum() for expert in experts]
        rows, factors, local = switch.dispatch(routing, x, weights, switch.max_recv_tokens_per_rank)
        if layout == "flat":
            assert (local >= 0).any(1).sum() == torch.isin(everyones, torch.tensor(experts)).any(
                1
            ).sum()
            outputs = experts_of(rows[:, None], torch.tensor(experts)[local], own)
            return switch.combine(routing, (outputs * factors[..., None]).sum(1))
        assert local is None
        outputs = experts_of(rows, expert_of_rows(experts, counts, len(rows)), own)
        return switch.combine(routing, outputs * factors[:, None])

    run_group(3, lambda _: check_layer(layer))


@needs_token_switch
@in_group(2)
def test_the_token_switch_drops_no_token_for_want_of_room(rank):
    switch = TokenSwitchXfer(dist.group.WORLD, 2, 3, 1)
    ids, x = torch.zeros(4, 1, dtype=torch.int64), torch.ones(4, 8)
    with pytest.raises(xfer.ArgumentError, match="4 tokens, and max_dispatch_tokens_per_rank is 3"):
        switch.create_routing(ids, layout="flat")
    routing = switch.create_routing(ids[:3], layout="flat")
    with pytest.raises(xfer.ArgumentError, match=r"topk_weights has the shape \(2, 1\)"):
        switch.dispatch(routing, x[:3], torch.ones(2, 1), 6)
    with pytest.raises(xfer.Error, match="out_tokens has 5 rows, and this rank receives 6"):
        switch.dispatch(routing, x[:3], torch.ones(3, 1), 5)
