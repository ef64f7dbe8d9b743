"""Compression does no silent harm: to small gradients, after a skipped step, or to large ones."""

import pytest
import torch
import torch.distributed as dist
from groups import in_group
from models import Chain, Given, averages, normal, relative_error, whole
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import xfer
import xfer.torch

ROTATED = xfer.Compression("int8", rotation="hadamard")


def ddp(model, format="int8", **keywords):
    model = DistributedDataParallel(model, **keywords)
    return model, xfer.torch.compress_gradients(model, format)


def python_reducer(model, format="int8"):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        return ddp(model, format)


def fsdp(model, format="int8", mesh=None, **keywords):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*getattr(model, "links", []), model]:
        fully_shard(module, mesh=mesh)
    return model, xfer.torch.compress_fsdp(model, format, **{"error_feedback": True, **keywords})


def small_buckets(model):
    return ddp(model, bucket_cap_mb=0.0005, find_unused_parameters=True)


class TowardOne(Given):
    def forward(self, noise):
        return ((self.p0 - 1 + noise).square().sum() + (self.p1 - 1).square().sum() / 1e4) / 2


@pytest.mark.parametrize("wrap", [ddp, fsdp])
@in_group(2)
def test_adam_moves_a_parameter_whose_neighbours_gradients_are_far_larger(rank, wrap):
    model, _ = wrap(TowardOne(100, 28))
    small = list(model.parameters())[1]
    # On the shard's own memory, which is many times quicker than on a DTensor.
    local = getattr(small.detach(), "_local_tensor", small.detach())
    optimizer = torch.optim.Adam([local], 0.01)
    for step in range(200):
        model(normal(2 * step + rank, 100)[0]).backward()
        local.grad = getattr(small.grad, "_local_tensor", small.grad)
        optimizer.step()
        model.zero_grad()
    assert local.mean().item() == pytest.approx(0.984, abs=0.005)


@in_group(3)
def test_each_parameter_has_an_error_of_its_own_size(rank):
    counts = (100, 28, 256, 1, 300, 33)
    for wrap in (ddp, python_reducer, fsdp):
        for format, bound in [("int8", 0.03), (ROTATED, 0.03), ("mxfp4", 0.5), ("nvfp4", 0.5)]:
            model, _ = wrap(Given(*counts), format)
            for step in range(3):  # DDP regroups its buckets after the first.
                sizes = [1e4 ** (index % 3 - 1) for index in range(len(counts))]
                exact = [s * (x + 3) for s, x in zip(sizes, normal(step, *counts), strict=True)]
                found = averages(model, [each * (rank + 1) / 2 for each in exact])
                errors = list(map(relative_error, found, exact))
                assert max(errors) < bound, (wrap, format, step, errors)


@in_group(2)
def test_fsdp_keeps_parameters_apart_where_some_have_no_gradient(rank):
    model, state = fsdp(Given(100, 28, 28, 60))
    lost = [0] * 4
    for step, absent in enumerate([(), (0,), (1,), (2,), (1, 3), ()]):
        exact = [x * 1e4 ** (i % 2) for i, x in enumerate(normal(step, 100, 28, 28, 60))]
        given = [None if index in absent else each for index, each in enumerate(exact)]
        for index, found in enumerate(averages(model, given)):
            assert (found is None) == (index in absent)
            if found is not None:
                assert relative_error(found, exact[index]) < 0.02
                lost[index] = lost[index] + exact[index].double() - found
    # The ranks have had the same gradients, so each has lost what the average has.
    held = state.residuals[""].view(2, -1).split([50, 14, 14, 30], 1)
    assert all(relative_error(a.flatten(), b) < 1e-3 for a, b in zip(held, lost, strict=True))


@in_group(2)
def test_fsdp_gathers_small_weights_beside_large_ones(_):
    model, exact = (
        Given(100, 28),
        [x * s for x, s in zip(normal(0, 100, 28), [1, 1e-4], strict=True)],
    )
    model.load_state_dict({"p0": exact[0], "p1": exact[1]})
    fsdp(model, None, parameters="int8")
    for async_op in (False, True):
        if handle := model.unshard(async_op):
            handle.wait()
        assert all(0 < e < 0.01 for e in map(relative_error, model.parameters(), exact))
        model.reshard()


def overflowing(counts, where, on_this_rank):
    gradients = [1e4 * each for each in normal(7, *counts)]
    if on_this_rank:
        gradients[where][-1] = torch.inf
    return gradients


def check_clean(model, state, counts):
    assert not any(each.any() for each in state.residuals.values())
    exact = normal(1, *counts)
    assert max(map(relative_error, averages(model, exact), exact)) < 0.015
    assert all(each.any() for each in state.residuals.values())


@in_group(3)
def test_a_step_with_a_non_finite_gradient_leaves_no_residual(rank):
    counts = (300, 200, 400)
    for wrap in (ddp, small_buckets, python_reducer, fsdp):
        model, state = wrap(Chain(*counts))
        for where in range(3):
            found = averages(model, overflowing(counts, where, rank == where))
            assert [each.isfinite().all() for each in found] == [i != where for i in range(3)]
            if wrap is python_reducer:
                # It marks no steps, so some parameters drop the next step's residual too.
                assert not any(each.any() for each in state.residuals.values())
                averages(model, [torch.zeros(count) for count in counts])
            check_clean(model, state, counts)
        for where in (0, 2, 1, 0):  # As while a GradScaler looks for its scale.
            averages(model, overflowing(counts, where, rank == 0))
            assert not any(each.any() for each in state.residuals.values())


@in_group(2)
def test_nor_does_one_that_is_not_compressed_or_is_from_an_earlier_pass(rank):
    counts = (300, 200)
    for where in range(2):
        dtypes = [torch.float64 if index == where else torch.float32 for index in range(2)]
        model, state = ddp(Given(*counts, dtypes=dtypes))
        averages(model, overflowing(counts, where, rank == 1))
        check_clean(model, state, counts)

    for wrap in (small_buckets, fsdp):
        model, state = wrap(Chain(*counts))
        averages(model, overflowing(counts, 0, rank == 1))
        model(overflowing(counts, 0, False)).backward()
        check_clean(model, state, counts)


@in_group(2)
def test_nor_does_one_that_fsdp_reduces_after_the_backward_pass_as_pipelines_do(rank):
    counts = (300, 200)
    model, state = fsdp(Chain(*counts))
    for where in range(2):
        model.zero_grad()
        if can_finalize := hasattr(model, "finalize_backward"):
            model.set_manual_backward_finalization(True)
        model.set_requires_gradient_sync(False)
        model(overflowing(counts, where, rank == 1)).backward()
        model.set_requires_gradient_sync(True)
        if can_finalize:
            model.finalize_backward()
            model.set_manual_backward_finalization(False)
        else:
            for link in model.links:
                link._get_fsdp_state()._fsdp_param_group.post_backward()
            model._get_fsdp_state()._root_post_backward_final_callback()
        check_clean(model, state, counts)


@in_group(4)
def test_nor_does_one_on_another_replica_of_hsdp_or_another_tensor_parallel_rank(rank):
    counts = (300, 200)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model, state = fsdp(Chain(*counts), mesh=mesh)
    averages(model, overflowing(counts, 0, rank == 3))
    check_clean(model, state, counts)

    layer = parallelize_module(torch.nn.Linear(8, 8), mesh["shard"], ColwiseParallel())
    model, state = fsdp(layer, mesh=mesh["replicate"])
    for factor in (1, torch.inf):
        (model(normal(rank, 8)[0][None]) * (factor if rank == 3 else 1)).sum().backward()
        assert state.residuals[""].any() == (factor == 1)


@in_group(2)
def test_a_grad_scaler_skips_on_all_ranks_and_its_changes_of_scale_do_no_harm(rank):
    counts = (300, 200)
    for wrap in (small_buckets, fsdp):
        model, _ = wrap(Chain(*counts))
        optimizer = torch.optim.SGD(model.parameters(), 1)
        scaler = torch.amp.GradScaler("cpu", 2.0**16, backoff_factor=2.0**-12, growth_interval=2)
        scales = []
        for step in range(6):
            exact = normal(step, *counts)
            before = [whole(each) for each in model.parameters()]
            optimizer.zero_grad()
            given = overflowing(counts, 1, rank == 1) if step == 3 else exact
            scaler.scale(model(given)).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
            for old, new, wanted in zip(before, model.parameters(), exact, strict=True):
                moved = old - whole(new)
                assert not moved.any() if step == 3 else relative_error(moved, wanted) < 0.015
        assert scales == [2**16, 2**17, 2**17, 2**5, 2**5, 2**6]


@pytest.mark.parametrize("size", [2, 3])
def test_a_finite_average_stays_finite(size):
    @in_group(size)
    def run(_):
        for dtype, value in [(torch.bfloat16, 2e38), (torch.float32, -3e38), (torch.float16, 6e4)]:
            exact = torch.full([300], value, dtype=dtype)
            dist.all_reduce(plain := exact.clone(), dist.ReduceOp.AVG)
            torch.testing.assert_close(plain, exact)
            # FSDP sums float16, after dividing by only a part of the number of ranks.
            for wrap in (ddp,) if dtype == torch.float16 else (ddp, fsdp):
                model, _ = wrap(Given(300, dtypes=[dtype]))
                for _ in range(2):
                    assert relative_error(averages(model, [exact])[0], exact) < 0.01

    run()
