"""DistributedDataParallel, plain and compressed."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from groups import gloo_group, in_group
from models import loss_at, make_model, train
from ranks import die
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.nn.parallel import DistributedDataParallel

import xfer
import xfer.torch


def make_ddp(group=None, **keywords):
    return DistributedDataParallel(
        make_model(), process_group=group, bucket_cap_mb=0.005, **keywords
    )


@pytest.mark.parametrize(
    "keywords", [{}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}]
)
@in_group(3)
def test_fifty_steps_give_gloos_losses(_, keywords):
    with gloo_group() as gloo:
        expected = train(make_ddp(gloo, **keywords))
    assert expected[-1] < expected[0] / 3
    torch.testing.assert_close(train(make_ddp(**keywords)), expected)


@in_group(2)
def test_a_hook_that_communicates_from_its_futures_works(_):
    model = make_ddp()
    model.register_comm_hook(
        power.PowerSGDState(None, 4, start_powerSGD_iter=2), power.powerSGD_hook
    )
    losses = train(model)
    assert losses[-1] < losses[0] / 3


@in_group(2, killed=[1])
def test_a_death_is_an_error_of_the_backward_pass(rank):
    models = [make_ddp(), make_ddp()]
    xfer.torch.compress_gradients(models[1])
    for model in models:
        train(model, range(2))
    if rank == 1:
        die()
    for model in models:
        with pytest.raises(RuntimeError, match="rank 1"):
            train(model, range(1))


def gradients(model, step):
    model.zero_grad()
    loss_at(model, step).backward()
    return {name: each.grad.flatten().clone() for name, each in model.module.named_parameters()}


@in_group(3)
def test_residuals_hold_all_that_was_lost_through_the_rebuild_of_the_buckets(_):
    exact, model = make_ddp(), make_ddp()
    state = xfer.torch.compress_gradients(model, "int4")
    lost, buckets = dict.fromkeys(state.residuals, 0), []
    for step in range(4):
        wanted, found = gradients(exact, step), gradients(model, step)
        buckets.append(
            len({each.untyped_storage().data_ptr() for each in state.residuals.values()})
        )
        for name, residual in state.residuals.items():
            lost[name] = lost[name] + wanted[name] - found[name]
            dist.all_reduce(held := residual.clone(), dist.ReduceOp.AVG)
            assert held.abs().max() > 1e-4
            torch.testing.assert_close(held, lost[name], rtol=0, atol=2e-6)
    assert buckets[0] == 1 < buckets[-1]


@pytest.mark.parametrize("way", ["torch.save", "distributed"])
@in_group(2)
def test_a_run_that_goes_on_from_a_checkpoint_is_the_same(rank, way, tmp_path):
    def start():
        model = make_ddp()
        return model, xfer.torch.compress_gradients(
            model, xfer.Compression("int4", rounding="stochastic")
        )

    (model, state), (resumed, resumed_state) = start(), start()
    train(model, range(5))
    train(resumed, range(2))  # DDP does not save how it has regrouped its buckets.
    if way == "distributed":
        dcp.save({"model": model, "compression": state}, checkpoint_id=tmp_path)
        dcp.load({"model": resumed, "compression": resumed_state}, checkpoint_id=tmp_path)
    else:
        torch.save([model.state_dict(), state.state_dict()], file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        resumed.load_state_dict(saved[0])
        resumed_state.load_state_dict(saved[1])
    assert torch.equal(train(resumed, range(5, 10)), train(model, range(5, 10)))

    dist.all_gather_object(states := [None, None], state.state_dict())
    with pytest.warns(RuntimeWarning, match=f"that of rank_{1 - rank}_of_2"):
        state.load_state_dict(states[1 - rank])
    del states[rank][f"rank_{rank}_of_2"]["residuals"]["0.bias"]
    with pytest.raises(xfer.ArgumentError, match="bias' has 0 elements, and the model's 131"):
        state.load_state_dict(states[rank])


@in_group(2)
def test_compression_sends_a_quarter_and_trains_as_well(rank):
    comm, sent, losses = xfer.torch.communicator(), [], []
    for compresses in (False, True):
        model = make_ddp()
        if compresses:
            xfer.torch.compress_gradients(model)
        before = comm.peer(1 - rank).bytes_sent
        losses.append(train(model))
        sent.append(comm.peer(1 - rank).bytes_sent - before)
    # 8.25 bits for 32, and padding makes 11242 elements of these small parameters' 10730.
    assert sent[1] / sent[0] == pytest.approx(8.25 / 32 * 11242 / 10730, rel=0.005)
    torch.testing.assert_close(losses[1], losses[0], rtol=0.01, atol=0)


@in_group(2)
def test_sparse_and_float64_gradients_pass_the_hook_unchanged(rank):
    def gradient(make, x, compresses):
        torch.manual_seed(0)
        model = DistributedDataParallel(make())
        if compresses:
            xfer.torch.compress_gradients(model)
        model(x).square().sum().backward()
        return model.module.weight.grad.to_dense()

    for make, x in [
        (lambda: nn.Embedding(9, 4, sparse=True), torch.tensor([rank, 5])),
        (lambda: nn.Linear(2, 3).double(), torch.tensor([rank, 5]).double()),
    ]:
        torch.testing.assert_close(gradient(make, x, True), gradient(make, x, False))
    with pytest.raises(xfer.ArgumentError, match="wrap it in DistributedDataParallel"):
        xfer.torch.compress_gradients(make_model())
    with pytest.raises(xfer.ArgumentError, match="int7"):
        xfer.torch.compress_gradients(make_ddp(), "int7")
