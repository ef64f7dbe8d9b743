"""FSDP2, DTensor and distributed checkpoints."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from groups import in_group, run_group
from models import make_model, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import xfer
import xfer.torch


def make_sharded(shape=None, **keywords):
    shape = shape or (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    model = make_model()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **keywords)
    return model


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_fifty_steps_give_gloos_losses(shape):
    def losses(backend):
        size = torch.Size(shape).numel()
        return torch.tensor(run_group(size, lambda _: train(make_sharded(shape)).tolist(), backend))

    expected = losses("gloo")
    assert expected[0, -1] < expected[0, 0] / 3
    torch.testing.assert_close(losses("xfer"), expected)


@in_group(2)
def test_a_divide_factor_is_applied(_):
    model = make_sharded()
    for module in (model[0], model[2], model):
        module.set_gradient_divide_factor(8)
    found = train(model, range(5), torch.optim.SGD(model.parameters(), 0.08))
    torch.testing.assert_close(found, train(make_sharded(), range(5)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@in_group(2)
def test_compression_sends_less_and_trains_as_well(rank, dtype):
    def run(**formats):
        model = make_sharded(mp_policy=MixedPrecisionPolicy(dtype, dtype))
        if formats:
            xfer.torch.compress_fsdp(model, **formats)
        comm = xfer.torch.communicator(model[0].weight.device_mesh.get_group())
        before = comm.peer(1 - rank).bytes_sent
        return train(model)[-10:].mean(), comm.peer(1 - rank).bytes_sent - before

    exact, sent = run()
    gradients, fewer = run(gradients="int8", error_feedback=True)
    both, fewest = run(gradients="mxfp8", parameters="int8")
    assert fewest < fewer < sent
    # 8.25 bits for an element, and 2% more for padding these small shards to whole groups.
    assert fewest / sent == pytest.approx(8.25 * 1.02 / 8 / dtype.itemsize, rel=0.005)
    torch.testing.assert_close(gradients, exact, rtol=0.01, atol=0)
    torch.testing.assert_close(both, exact, rtol=0.05, atol=0)


@in_group(2)
def test_a_checkpoint_brings_back_the_shards_and_the_residuals(_, tmp_path):
    def start():
        model = make_sharded()
        state = xfer.torch.compress_fsdp(model, "int4", error_feedback=True)
        return {"model": model, "compression": state}

    first, resumed = start(), start()
    train(first["model"], range(5))
    assert all(residual.any() for residual in first["compression"].residuals.values())
    dcp.save(first, checkpoint_id=tmp_path)
    dcp.load(resumed, checkpoint_id=tmp_path)
    assert torch.equal(train(resumed["model"], range(5, 9)), train(first["model"], range(5, 9)))
    with pytest.raises(xfer.ArgumentError, match="fully_shard"):
        xfer.torch.compress_fsdp(make_model())


@in_group(4)
def test_dtensors_are_redistributed_on_a_mesh(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    whole = torch.randn(7, 6)
    tensor = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    assert torch.equal(tensor.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
    summed = DTensor.from_local(whole, mesh, [Partial(), Partial()])
    assert torch.equal(summed.redistribute(mesh, [Shard(0), Replicate()]).full_tensor(), 4 * whole)
    with pytest.raises(xfer.ArgumentError, match="DTensor; pass the tensor that it wraps"):
        xfer.quantize(tensor)

    layers = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 6))
    expected = layers(whole)
    parallelize_module(layers, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    found = layers(whole)
    found.sum().backward()
    torch.testing.assert_close(found + 0, expected)
