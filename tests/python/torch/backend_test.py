"""What the backend does beyond Gloo's results: groups, futures, failures, and torch's own users."""

import gc
import signal
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from groups import all_gather_single, gloo_group, in_group, reduce_scatter_single, run_group
from ranks import FORK, die, free_port, run_processes, signal_once_waiting, wait_until
from torch.distributed import ReduceOp

import xfer
import xfer.torch


def total(group=None):
    dist.all_reduce(tensor := torch.tensor(dist.get_rank() + 1), group=group)
    return tensor.item()


@in_group(3)
def test_calls_that_gloo_lacks(rank):
    dist.all_reduce(integer := torch.tensor([rank], dtype=torch.int16), ReduceOp.AVG)
    assert integer == 1
    tensor = torch.empty(1)
    reduce_scatter_single(tensor, torch.arange(3.0) + rank, dist._make_nccl_premul_sum(0.5))
    assert tensor == 1.5 * (rank + 1)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(2.0))
    assert tensor == 18

    parts = [torch.empty(peer) for peer in range(3)]
    dist.all_gather(parts, torch.full([rank], float(rank)))
    assert [part.tolist() for part in parts] == [[], [1], [2, 2]]
    dist.reduce_scatter(own := torch.empty(rank), parts)
    assert own.tolist() == [3 * rank] * rank
    dist.all_to_all(parts, [torch.full([rank], 10.0 * rank + peer) for peer in range(3)])
    assert [part.tolist() for part in parts] == [[], [10 + rank], [20 + rank] * 2]

    all_gather_single(
        fp8 := torch.empty(3, 2, dtype=torch.float8_e5m2), torch.full([2], rank).to(fp8.dtype)
    )
    assert fp8.float().tolist() == [[0, 0], [1, 1], [2, 2]]


@in_group(2)
def test_objects_parameters_and_inference_tensors_are_taken(rank):
    dist.all_gather_object(found := [None, None], {"rank": rank})
    assert found == [{"rank": 0}, {"rank": 1}]
    dist.broadcast_object_list(found := [rank, "x" * rank], 1)
    assert found == [1, "x"]

    parameter = torch.nn.Parameter(torch.ones(3, 2).T)
    dist.all_reduce(parameter, async_op=True).wait(timedelta(seconds=50))
    with torch.inference_mode():
        parts = [torch.empty(2, 3), torch.empty(3, 2).T]
        dist.all_gather(parts, parameter, async_op=True).wait(timedelta(seconds=50))
    assert all((part == 2).all() for part in parts)


@in_group(2)
def test_the_coalescing_manager_and_the_functional_forms(rank):
    inputs = [torch.full([2], rank + 1.0), torch.full([4], rank + 1)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for tensor in inputs:
            dist.all_reduce(tensor)
    manager.wait()
    assert [tensor.tolist() for tensor in inputs] == [[3] * 2, [3] * 4]
    for call, length, value in [(all_gather_single, 2, 3), (reduce_scatter_single, 0.5, 6)]:
        outputs = [tensor.new_zeros(int(length * len(tensor))) for tensor in inputs]
        with dist._coalescing_manager():
            for output, tensor in zip(outputs, inputs, strict=True):
                call(output, tensor)
        assert all((output == value).all() for output in outputs)

    world = dist.group.WORLD
    pending = functional.all_reduce(torch.ones(2), "sum", world)
    dist.all_reduce(pending)
    assert pending.tolist() == [4, 4]
    assert functional.all_to_all_single(torch.arange(2) + 2 * rank, None, None, world).tolist() == [
        rank,
        rank + 2,
    ]


@in_group(2)
def test_a_groups_own_methods_take_their_short_forms(rank):
    world, tensor = dist.group.WORLD, torch.tensor([rank + 1.0])
    world.allreduce([tensor]).wait()
    world.allreduce(tensor).wait()
    world.allreduce(tensor, ReduceOp.PRODUCT).wait()
    world.broadcast(tensor, root=1).wait()
    world.barrier().wait()
    assert (tensor, world.name(), world.rank(), world.size()) == (36, "xfer", rank, 2)
    with pytest.raises(xfer.Error):
        (work := world.allreduce(torch.ones(1 + rank), ReduceOp.SUM)).wait()
    assert not work.is_success()


@in_group(3)
def test_a_receive_may_leave_its_source_open(rank):
    if rank > 0:
        dist.send(torch.tensor(rank), 0)
    else:
        tensor = torch.tensor(0)
        assert {(dist.recv(tensor), tensor.item()) for _ in range(2)} == {(1, 1), (2, 2)}
    dist.barrier()


@in_group(4)
def test_subgroups(rank):
    own, _ = dist.new_subgroups(2)
    outer = dist.new_group([0, 3], pg_options={"transport": "tcp"})
    assert total(own) == (3 if rank < 2 else 7)
    if rank in (0, 3):
        assert total(outer) == 5
        assert xfer.torch.communicator(outer).peer(rank == 0).transport == "tcp"
        dist.destroy_process_group(outer)
    assert total() == 10
    with gloo_group() as gloo, pytest.raises(xfer.ArgumentError, match="backend is gloo"):
        xfer.torch.communicator(gloo)


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="older ones split on accelerators alone")
@in_group(3)
def test_split_group(rank):
    part = dist.split_group(split_ranks=[[2, 0]])
    assert part == dist.GroupMember.NON_GROUP_MEMBER if rank == 1 else total(part) == 4
    dist.barrier()


@pytest.mark.skipif(torch.__version__ < (2, 14, 1), reason="older ones have no Python backends")
@in_group(2, backend="cpu:xfer,cuda:gloo")
def test_it_shares_a_group_with_another_devices_backend(_):
    gc.collect()
    assert dist.group.WORLD._get_backend(torch.device("cuda")).name() == "gloo"
    work = dist.all_reduce(torch.ones(1), async_op=True)
    assert work.get_future().wait() == [2]
    assert (total(), xfer.torch.communicator().last_call) == (3, 2)


def test_a_future_completes_while_the_caller_does_something_else():
    started = FORK.Event()

    def body(rank):
        tensor = torch.ones(100_000)
        if rank == 1:
            started.wait()
        work = dist.all_reduce(tensor, async_op=True)
        again = work.get_future().then(
            lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]
        )
        if rank == 0:
            with pytest.raises(xfer.Error, match="timed out"):
                work.wait(timedelta(milliseconds=10))
            assert not work.is_completed()
            assert not again.done()
            started.set()
        wait_until(again.done)
        assert work.is_completed()
        assert work.result()[0] is tensor
        assert (again.value() == 4).all()

    run_group(2, body)


@in_group(2)
def test_a_callbacks_collective_follows_those_made_before_it_was_added(rank):
    for round in range(20):
        b, c = torch.tensor(10), torch.tensor(100)
        first, second = (dist.all_reduce(each, async_op=True) for each in (torch.ones(1), b))
        futures = [first.get_future(), second.get_future()]
        if rank == round % 2:
            first.wait()
            assert futures[0].done()
        futures[0].then(lambda _, c=c, later=futures[1]: (dist.all_reduce(c), later.wait())).wait()
        assert (b, c) == (20, 200)


@in_group(2)
def test_lists_and_options_may_change_once_a_call_has_returned(rank):
    if rank == 1:
        dist.recv(torch.empty(1), 0)
    works = [dist.barrier(async_op=True)]
    options, tensors = dist.BroadcastOptions(), [torch.tensor(rank), torch.tensor(rank)]
    for root, tensor in enumerate(tensors):
        options.rootRank = root
        works.append(dist.group.WORLD.broadcast([tensor], options))
    splits, output = np.array([1, 1]), torch.empty(2)
    works.append(
        dist.all_to_all_single(output, torch.full([2], rank + 0.0), splits, splits, async_op=True)
    )
    splits[:] = 7
    if rank == 0:
        dist.send(torch.empty(1), 1)
    assert all(work.wait() for work in works)
    assert tensors == output.tolist() == [0, 1]


@in_group(2, timeout=timedelta(days=36500))
def test_autocast_changes_nothing(rank):
    with torch.autocast("cpu"):
        dist.reduce_scatter(own := torch.empty(1).half(), [torch.tensor([rank + 1.0]).half()] * 2)
    assert own == 3


def test_ctrl_c_ends_a_wait_and_other_handlers_run_after_it():
    signalled = FORK.Event()

    def body(rank):
        if rank == 1:
            signalled.wait()
            time.sleep(0.5)
            assert [total(), total()] == [3, 3]
            wait_until(lambda: xfer.torch.communicator().error)
            return
        found = []
        signal.signal(signal.SIGTERM, lambda *_: found.append(total()))
        signal_once_waiting(signal.SIGTERM, signalled.set)
        assert [total(), *found] == [3, 3]
        signal_once_waiting()
        with pytest.raises(KeyboardInterrupt):
            total()

    run_group(2, body)


@in_group(3, killed=[2])
def test_a_death_reaches_works_and_futures_and_the_survivors_go_on(rank):
    dist.barrier()
    if rank == 2:
        die()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    with pytest.raises(RuntimeError, match="rank 2"):
        work.get_future().wait()
    assert (work.is_success(), work.exception().ranks) == (False, [2])

    survivors = xfer.torch.communicator().shrink()
    dist.destroy_process_group()
    xfer.torch.set_default_group(survivors)
    assert (dist.get_world_size(), total(), total(dist.new_group([0, 1]))) == (2, 3, 3)


@pytest.mark.parametrize("way", ["group", "set_timeout", "monitored_barrier"])
@in_group(2)
def test_a_timeout_names_the_rank_that_is_late(rank, way):
    short = timedelta(seconds=0.1)
    group = dist.new_group(timeout=timedelta(seconds=3)) if way == "group" else dist.group.WORLD
    if rank == 1:
        wait_until(lambda: xfer.torch.communicator(group).error)
        return
    if way == "set_timeout":
        group.set_timeout(short)
    with pytest.raises(xfer.Error, match="rank 1 did not arrive"):
        group.monitored_barrier(short) if way == "monitored_barrier" else total(group)


def test_an_abort_ends_the_calls_of_all_ranks():
    posted = FORK.Barrier(2)

    def body(rank):
        work = dist.irecv(torch.empty(1), 1 - rank)
        posted.wait()
        if rank == 0:
            dist.distributed_c10d._abort_process_group()
        with pytest.raises(xfer.Error, match="rank 0 aborted"):
            work.wait()

    run_group(2, body)


@in_group(2)
def test_wrong_arguments_are_errors(_):
    for call, text in [
        (lambda: dist.all_reduce(torch.ones(2), ReduceOp.BOR), "not a valid op for float32"),
        (lambda: dist.all_reduce(torch.ones(1).expand(2)), "share memory"),
        (lambda: dist.all_reduce(torch.ones(2, device="meta")), "pass a dense CPU or CUDA tensor"),
        (lambda: dist.all_gather([torch.ones(2)], torch.ones(2)), "1 tensors, and the group 2"),
        (lambda: all_gather_single(torch.ones(3), torch.ones(2)), r"\(3,\), and the result \(4,\)"),
    ]:
        with pytest.raises(xfer.ArgumentError, match=text):
            call()
    assert total() == 3


def test_a_store_serves_one_group_after_another_and_names_who_does_not_come():
    port = free_port()

    def body(rank):
        store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
        for _ in range(3):
            dist.init_process_group("xfer", store=store, rank=rank, world_size=2)
            assert total() == 3
            dist.destroy_process_group()
        if rank == 0:
            with pytest.raises(xfer.Error, match=r"rank 1 did not arrive within 0\.2 s") as raised:
                dist.init_process_group(
                    "xfer", store=store, rank=0, world_size=2, timeout=timedelta(seconds=0.2)
                )
            assert raised.value.ranks == [1]

    run_processes(2, body)


@pytest.mark.parametrize("layout", ["chunks", "reversed", "gaps", "strided"])
@in_group(2)
def test_lists_cut_from_one_tensor_are_right_however_they_lie(rank, layout):
    def cut(values):
        whole = torch.full([12], -1.0)
        parts = {
            "chunks": whole[2:8].chunk(2),
            "reversed": whole[2:8].chunk(2)[::-1],
            "gaps": (whole[:3], whole[4:7]),
            "strided": (whole[:6:2], whole[3:9:2]),
        }[layout]
        for part, value in zip(parts, values, strict=True):
            part.fill_(value)
        return whole, list(parts)

    whole, parts = cut([0, 0])
    dist.all_gather(parts, torch.full([3], rank + 1.0))
    assert torch.equal(whole, cut([1, 2])[0])

    dist.scatter(own := torch.empty(3), parts if rank == 0 else None)
    assert own.tolist() == [rank + 1] * 3

    # The other tensor is a part of the list, and not this rank's.
    dist.all_gather(parts, parts[1 - rank])
    assert torch.equal(whole, cut([2, 1])[0])
    dist.reduce_scatter(parts[1 - rank], parts)
    assert torch.equal(whole, cut([2, 4] if rank == 0 else [2, 1])[0])
