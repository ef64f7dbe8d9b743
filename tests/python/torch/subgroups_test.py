"""Groups that are bound to a device, and the errors of groups whose ranks are not the job's."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from groups import gloo_group, in_group
from ranks import FORK, run_processes, wait_until
from torch.distributed.device_mesh import init_device_mesh

import xfer
import xfer.torch

CPU = torch.device("cpu", 0)
needs_bound_cpus = pytest.mark.skipif(torch.__version__ < (2, 16), reason="older ones bind no CPU")


def total(group=None):
    dist.all_reduce(tensor := torch.tensor(dist.get_rank() + 1), group=group)
    return tensor.item()


@needs_bound_cpus
@in_group(4, device_id=CPU)
def test_a_group_that_is_bound_to_a_device_gives_meshes_and_splits(rank):
    assert (total(), dist.group.WORLD.bound_device_id) == (10, CPU)
    mesh = init_device_mesh("cpu", (2, 2))
    assert [total(each) for each in mesh.get_all_groups()] == [(4, 6)[rank % 2], (3, 7)[rank // 2]]
    part = dist.split_group(split_ranks=[[0, 3], [2, 1]], timeout=timedelta(seconds=70))
    assert (total(part), part.bound_device_id) == (5, CPU)
    assert part._get_backend(CPU).options._timeout == timedelta(seconds=70)
    with gloo_group() as gloo:
        assert total(gloo) == 10


@needs_bound_cpus
@in_group(3, backend="cpu:xfer,cuda:gloo", device_id=CPU)
def test_so_does_one_that_has_another_backend_too(rank):
    part = dist.split_group(split_ranks=[[0, 2], [1]])
    assert (total(part), xfer.torch.communicator(part).last_call) == ((4, 2, 4)[rank], 1)
    dist.barrier()


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch binds no card without CUDA")
def test_so_does_one_that_is_bound_to_a_card_which_becomes_its_device(tmp_path):
    def body(rank):
        # torch only counts the cards, and xfer's are emulated.
        torch.accelerator.device_count = lambda: 2
        card, store = torch.device("cuda", 1 - rank % 2), dist.FileStore(str(tmp_path / "store"))
        dist.init_process_group("xfer", store=store, rank=rank, world_size=3, device_id=card)
        assert (dist.group.WORLD.bound_device_id, total()) == (card, 6)
        for group in (dist.split_group(split_ranks=[[0, 2]]), dist.new_group([0, 2])):
            if rank != 1:
                assert (total(group), xfer.torch.communicator(group).device) == (4, card.index)
        assert (total(), xfer.torch.communicator().device) == (6, card.index)
        dist.destroy_process_group()

    run_processes(3, body)


def failure_of(call):
    with pytest.raises(xfer.Error) as raised:
        call()
    return str(raised.value), raised.value.ranks


@in_group(3)
def test_errors_name_the_group_and_have_the_jobs_ranks(rank):
    tensor = torch.ones(2)

    def future_error(group):
        work = dist.all_reduce(tensor, group=group, async_op=True)
        with pytest.raises(RuntimeError, match="rank 2 did not arrive"):
            work.get_future().wait()
        raise work.exception()

    for call in [
        lambda group: dist.all_reduce(tensor, group=group),
        lambda group: dist.broadcast(tensor, 2, group=group),
        lambda group: dist.recv(tensor, 2, group=group),
        future_error,
    ]:
        group = dist.new_group([1, 2], group_desc="rank 0's guests")
        if rank == 1:
            group.set_timeout(timedelta(seconds=0.05))
            text, ranks = failure_of(lambda: call(group))  # noqa: B023
            name, _, rest = text.partition(": ")
            assert name == f"process group {group.group_name} (rank 0's guests)"
            assert ("rank 2 did not" in rest, "rank 1" in rest, ranks) == (True, False, [2]), text
            assert xfer.torch.communicator(group).error.ranks == [1]
        dist.barrier()

    differing, refused = dist.new_group([1, 2]), dist.new_group([1, 2])
    if rank > 0:
        text, ranks = failure_of(
            lambda: dist.reduce(torch.ones(rank), 2, group=differing) or total(differing)
        )
        assert "rank 1 passed 1 fp32 elements, op sum, root 2" in text
        assert "rank 2 passed 2 fp32 elements, op sum, root 2" in text
        assert ranks == [1, 2]

        class Odd(torch.Tensor):
            def data_ptr(self):
                raise ValueError("a tensor of rank 1 will not do")

        given = tensor.as_subclass(Odd) if rank == 2 else tensor
        text, _ = failure_of(lambda: refused.allreduce([given]).wait())
        assert text.endswith("all_reduce: a tensor of rank 1 will not do")
        assert ("rank 2 refused" in text) == (rank == 1)
    dist.barrier()


@pytest.mark.parametrize("has_store", [True, False])
def test_so_do_those_of_a_groups_start(has_store):
    all_done = FORK.Barrier(3)

    @in_group(3)
    def run(rank):
        if not has_store:
            comm = xfer.torch.communicator().create_group(range(3))
            dist.destroy_process_group()
            xfer.torch.set_default_group(comm)

        settings = {"chunk_size": f"{32 * rank}K"}
        if rank == 0:
            dist.new_group([1, 2])
        else:
            text, ranks = failure_of(lambda: dist.new_group([1, 2], pg_options=settings))
            assert text.startswith("process group 1: ")
            assert "on rank 2 " in text and "on rank 1 " in text and 2 in ranks, text

        if rank == 1:
            text, ranks = failure_of(lambda: dist.new_group([1, 2], timedelta(seconds=0.2)))
            assert text.startswith("process group 2: ")
            assert ("rank 2 did not" in text, ranks) == (True, [2]), text
        all_done.wait(60)

    run()


@pytest.mark.parametrize("way", ["monitored_barrier", "behind_a_call", "barrier", "all_reduce"])
@in_group(2)
def test_a_calls_own_timeout_holds_even_if_it_is_0(rank, way):
    world, zero = dist.group.WORLD, timedelta(0)
    if rank == 1:
        wait_until(lambda: xfer.torch.communicator().error)
        return
    if way == "behind_a_call":
        dist.barrier(async_op=True)
    options = dist.AllreduceOptions() if way == "all_reduce" else dist.BarrierOptions()
    options.timeout, options.asyncOp = zero, False
    with pytest.raises(xfer.Error, match=r"timed out after 0\.001 s") as raised:
        if way == "all_reduce":
            world.allreduce([torch.ones(1)], options)
        else:
            world.barrier(options) if way == "barrier" else world.monitored_barrier(zero)
    assert raised.value.ranks == ([] if way == "behind_a_call" else [1])
