"""torch's own ways to change a group's members: shrink_group, and reconfiguring by handles."""

import itertools
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from groups import in_group, run_group
from ranks import FORK, die, free_port, run_processes, wait_until
from torch.nn.parallel import DistributedDataParallel

import xfer
import xfer.torch

can_shrink = pytest.mark.skipif(torch.__version__ < "2.14.1", reason="needs a backend in Python")
can_reconfigure = pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="is new in 2.16")
DEFAULT, ABORT = 0, 1


def gathered(value, group=None):
    values = [torch.tensor(0) for _ in range(dist.get_world_size(group))]
    dist.all_gather(values, torch.tensor(value), group)
    return [each.item() for each in values]


def mean_gradient(value):
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([[float(value)]])).backward()
    return model.module.weight.grad.item()


@can_shrink
@pytest.mark.parametrize("flags", [DEFAULT, ABORT])
@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize("fails_a_call", [False, True])
def test_survivors_shrink_the_default_group_and_train_on(flags, lost, fails_a_call):
    kept = [rank for rank in range(4) if rank != lost]
    ready = FORK.Barrier(4)

    def body(rank):
        ready.wait()
        if rank == lost:
            die()
        if fails_a_call:
            with pytest.raises(xfer.Error) as raised:
                dist.barrier()
            assert raised.value.ranks == [lost]
            xfer.torch.communicator().timeout = 77
        assert dist.shrink_group([lost], shrink_flags=flags) is dist.group.WORLD
        assert (dist.get_rank(), dist.get_world_size()) == (kept.index(rank), 3)
        assert gathered(rank) == kept
        assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1, 2]
        assert mean_gradient(3 * rank) == sum(kept)
        pair = dist.new_group([0, 2])
        if dist.get_rank() != 1:
            assert gathered(rank, pair) == kept[::2]
        assert xfer.torch.communicator().timeout == (77 if fails_a_call else 50)

    run_group(4, body, killed=[lost], timeout=timedelta(seconds=50))


@can_shrink
def test_survivors_shrink_without_the_store_whose_host_has_died():
    port, ready = free_port(), FORK.Barrier(3)

    def body(rank):
        store = dist.TCPStore("127.0.0.1", port, 3, rank == 0)
        dist.init_process_group("xfer", store=store, rank=rank, world_size=3)
        ready.wait()
        if rank == 0:
            die()
        wait_until(lambda: xfer.torch.communicator().error)
        dist.shrink_group([0])
        assert gathered(rank, dist.new_group()) == [1, 2]

    run_processes(3, body, killed=[0])


@can_shrink
def test_a_healthy_rank_is_left_out_after_the_calls_that_it_is_part_of():
    shrunk = FORK.Event()

    def body(rank):
        tensor = torch.ones(1 << 20)
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(4)]
        if rank == 1:
            assert shrunk.wait(60)
        else:
            dist.shrink_group([1])
            shrunk.set()
            assert gathered(rank) == [0, 2]
        assert all(work.wait() for work in works)
        assert tensor.unique().tolist() == [81]

    run_group(3, body)


@can_shrink
def test_a_second_death_is_named_and_the_shrink_can_be_repeated():
    ready = FORK.Barrier(4)

    def body(rank):
        ready.wait()
        if rank in (1, 2):
            die()
        with pytest.raises(xfer.Error, match="rank 2 is gone, and must be left out") as raised:
            dist.shrink_group([1], shrink_flags=ABORT)
        assert raised.value.ranks == [2]
        dist.shrink_group([1, 2], shrink_flags=ABORT)
        assert gathered(rank) == [0, 3]

    run_group(4, body, killed=[1, 2])


@can_shrink
@in_group(4, pg_options={"compress": "int4", "compress_min_bytes": 0})
def test_a_shrunk_subgroup_keeps_the_jobs_ranks_and_its_options(rank):
    group = dist.new_group([1, 2, 3])
    if rank in (1, 3):
        with pytest.raises(xfer.ArgumentError, match="leave pg_options out"):
            dist.shrink_group([1], group, pg_options={"compress": None})
        group = dist.shrink_group([1], group)
        assert (dist.get_process_group_ranks(group), dist.get_rank(group)) == ([1, 3], rank // 2)
        dist.all_reduce(tensor := torch.tensor([7.0, 0.1]), group=group)
        assert tensor.tolist() == [14, 0]
        with pytest.raises(xfer.Error, match="rank 3") as raised:
            dist.all_reduce(torch.ones(rank), group=group)
        assert set(raised.value.ranks) <= {1, 3}
    assert gathered(rank) == [0, 1, 2, 3]


class Coordinator:
    """Passes handles between processes, as a user's membership service would."""

    def __init__(self, folder):
        self._folder = folder

    def handles(self, uuid, own, members):
        store = dist.FileStore(f"{self._folder}/handles")
        store.set(f"{uuid}/{own}", dist._get_reconfigure_handle())
        return [store.get(f"{uuid}/{member}").decode() for member in members]

    def reconfigure(self, uuid, own, members, kind=list, **keywords):
        if own in members:
            dist._reconfigure(uuid, kind(self.handles(uuid, own, members)), **keywords).wait()
            assert (dist.get_rank(), dist.get_world_size()) == (members.index(own), len(members))
            assert gathered(own) == members
            assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(len(members)))


@pytest.fixture
def coordinator():
    with tempfile.TemporaryDirectory() as folder:
        yield Coordinator(folder)


@can_reconfigure
@in_group(4, enable_reconfigure=True, timeout=timedelta(seconds=50))
def test_members_leave_come_back_and_change_places(rank, coordinator):
    assert dist._supports_reconfigure()
    with pytest.raises(xfer.ArgumentError, match="has no members until it is configured"):
        dist.barrier()
    uuids = itertools.count(-1)
    coordinator.reconfigure(next(uuids), rank, [0, 1, 2], set)
    for members in [[2, 0], [3, 0, 1, 2], [2, 1, 0, 3], [1], [0, 3], [0, 1, 2, 3]]:
        coordinator.reconfigure(next(uuids), rank, members, timeout=timedelta(seconds=40))
    assert xfer.torch.communicator().timeout == 50
    assert mean_gradient(rank) == 1.5
    pair = dist.new_group([1, 3])
    if rank % 2:
        assert gathered(rank, pair) == [1, 3]


@can_reconfigure
@in_group(3, enable_reconfigure=True)
def test_residuals_are_saved_under_the_ranks_that_a_reconfigure_gave(rank, coordinator, tmp_path):
    coordinator.reconfigure(1, rank, [0, 1, 2])
    state = xfer.torch.compress_gradients(model := DistributedDataParallel(torch.nn.Linear(1, 1)))
    coordinator.reconfigure(2, rank, [2, 1])
    if rank != 0:
        state.residuals["bias"].fill_(rank)
        state.save(tmp_path)
        dist.barrier(model.process_group)
        state.load(tmp_path)
        assert state.residuals["bias"].item() == rank


@can_reconfigure
def test_survivors_reconfigure_without_the_store_whose_host_has_died(coordinator):
    port, ready = free_port(), FORK.Barrier(3)

    def body(rank):
        store = dist.TCPStore("127.0.0.1", port, 3, rank == 0)
        dist.init_process_group(
            "xfer", store=store, rank=rank, world_size=3, enable_reconfigure=True
        )
        coordinator.reconfigure(1, rank, [0, 1, 2])
        ready.wait()
        if rank == 0:
            die()
        with pytest.raises(xfer.Error, match="rank 0"):
            dist.barrier()
        coordinator.reconfigure(2, rank, [2, 1])

    run_processes(3, body, killed=[0])


@can_reconfigure
def test_a_new_process_takes_the_place_of_a_dead_one(coordinator, tmp_path):
    ready = FORK.Barrier(3)

    def body(process):
        store = dist.FileStore(f"{tmp_path}/store")
        rank = 1 if process == 3 else process
        dist.init_process_group(
            "xfer", store=store, rank=rank, world_size=3, enable_reconfigure=True
        )
        if process != 3:
            coordinator.reconfigure(1, process, [0, 1, 2])
            ready.wait()
            if process == 1:
                die()
            wait_until(lambda: xfer.torch.communicator().error)
        coordinator.reconfigure(2, process, [0, 3, 2])

    run_processes(4, body, killed=[1])


@can_reconfigure
@in_group(2, enable_reconfigure=True)
def test_a_refused_reconfigure_leaves_the_group_as_it_was(rank, coordinator):
    coordinator.reconfigure(1, rank, [0, 1])
    handles = coordinator.handles(2, rank, [0, 1])
    for uuid, given, text in [
        (1, handles, "uuid 1 has already configured"),
        (2, [handles[1 - rank]], "do not include this process's own"),
        (2, [], "do not include this process's own"),
        (2, handles * 2, "of the same process"),
        (2, [*handles, "gloo:0:-1:0:"], "'gloo:0:-1:0:' is not a reconfigure handle"),
    ]:
        with pytest.raises(xfer.ArgumentError, match=text):
            dist._reconfigure(uuid, given)
    assert gathered(rank) == [0, 1]


@can_reconfigure
@pytest.mark.parametrize("is_configured", [False, True])
def test_a_reconfigure_names_who_does_not_come_and_can_be_repeated(coordinator, is_configured):
    gave_up = FORK.Event()

    def body(rank):
        if is_configured:
            coordinator.reconfigure(1, rank, [0, 1])
        handles = coordinator.handles(2, rank, [0, 1])
        if rank == 0:
            with pytest.raises(xfer.Error, match="rank 1"):
                dist._reconfigure(2, handles, timeout=timedelta(seconds=0.2))
            gave_up.set()
        assert gave_up.wait(60)
        coordinator.reconfigure(3, rank, [1, 0])

    run_group(2, body, enable_reconfigure=True)


def test_a_group_from_a_store_needs_no_registry(tmp_path):
    def body(rank):
        store = dist.FileStore(f"{tmp_path}/store")
        with pytest.raises(xfer.ArgumentError, match="the rank is 2, and the size 2"):
            xfer.torch.process_group(store, 2, 2)
        for _ in range(2):
            group = xfer.torch.process_group(store, rank, 2, timedelta(seconds=70))
            assert (group.rank(), group.size(), group.name()) == (rank, 2, "xfer")
            assert xfer.torch.communicator(group).timeout == 70
            group.allreduce(tensor := torch.tensor([rank + 1.0])).wait()
            assert tensor.item() == 3
            model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
            assert f"rank_{rank}_of_2" in xfer.torch.compress_gradients(model).state_dict()
            model(torch.tensor([[2.0 * rank]])).backward()
            assert model.module.weight.grad.item() == pytest.approx(1)
            group.shutdown()
        assert not dist.is_initialized()

    run_processes(2, body)
