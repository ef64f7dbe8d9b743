"""Compressed models that are copied, saved, resumed or compiled."""

import copy
import io
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from groups import in_group
from models import Given, averages, normal, relative_error
from torch._dynamo import compiled_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import xfer
import xfer.torch

COUNTS = (100, 28, 6)


def start(kind="ddp"):
    if kind == "ddp":
        model = DistributedDataParallel(Given(*COUNTS))
        return model, xfer.torch.compress_gradients(model)
    model = fully_shard(Given(*COUNTS), mesh=init_device_mesh("cpu", (2,)))
    return model, xfer.torch.compress_fsdp(model, error_feedback=True)


def error_of_a_step(model):
    """The largest of the parameters', on two ranks."""
    exact = normal(0, *COUNTS)
    found = averages(model, [each * 2 * dist.get_rank() for each in exact])
    return max(map(relative_error, found, exact))


def saved_and_loaded(thing, **keywords):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **keywords)


@in_group(2)
def test_a_model_is_copied_and_saved_as_with_torchs_own_hooks(_):
    model, _ = start()
    assert 0 < error_of_a_step(model) < 0.02
    for twin in (
        copy.deepcopy(model),
        saved_and_loaded(model, weights_only=False),
        AveragedModel(model).module,
    ):
        assert error_of_a_step(twin) == 0
    xfer.torch.compress_gradients(twin := copy.deepcopy(model))
    assert all(0 < error_of_a_step(each) < 0.02 for each in (twin, model))


@in_group(2)
def test_a_compiled_model_is_compressed_under_either_reducer(_):
    for mode in ("ddp_optimizer", "python_reducer"):
        torch._dynamo.config.optimize_ddp = mode
        model = torch.compile(DistributedDataParallel(Given(*COUNTS)), backend="eager")
        state = xfer.torch.compress_gradients(model)
        assert 0 < error_of_a_step(model) < 0.02
        assert list(state.residuals) == ["p0", "p1", "p2"]
    with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        assert all(0 < error_of_a_step(model) < 0.02 for _ in range(2))


@in_group(2)
def test_a_checkpoint_with_rank_0s_state_alone_resumes(rank):
    for kind in ("ddp", "fsdp"):
        (model, state), (resumed, resumed_state) = start(kind), start(kind)
        for step, each in enumerate([model, model, resumed]):
            averages(each, normal(step, *COUNTS))
        dist.broadcast_object_list(saved := [saved_and_loaded(state.state_dict())], 0)
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            resumed_state.load_state_dict(saved[0])
        assert ["of rank_1_of_2 start from zero" in str(w.message) for w in told] == [True] * rank
        for name, residual in resumed_state.residuals.items():
            assert torch.equal(residual, state.residuals[name] * (rank == 0))
        assert resumed_state.state_dict()[f"rank_{rank}_of_2"]["calls"] == 2
        assert error_of_a_step(resumed) < 0.03

    with pytest.raises(xfer.ArgumentError, match="residual of '' has 134 elements"):
        start("ddp")[1].load_state_dict(saved[0])


@in_group(2)
def test_a_state_of_version_1_gives_each_residual_back_to_its_own_element(rank):
    # The first release has saved this on 2 ranks, with what that step had lost of each parameter.
    fixture = torch.load(Path(__file__).with_name("compression_state_1.pt"))
    for kind in ("ddp", "fsdp"):
        model, state = start(kind)
        saved = fixture[kind]["states"][rank]
        state.load_state_dict(saved)
        torch.testing.assert_close(state.state_dict(), saved, rtol=0, atol=0)
        found = averages(model, [torch.zeros(count) for count in COUNTS])
        assert max(map(relative_error, found, fixture[kind]["lost"])) < 0.02
