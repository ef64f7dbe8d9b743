"""What holds once a Work has been waited for, also one of the coalescing manager."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from groups import in_group, run_group
from ranks import FORK, wait_until

import xfer

CPU = torch.device("cpu")


@in_group(2)
def test_a_future_is_done_once_its_work_has_been_waited_for_in_a_backward_hook(rank):
    found = []

    def hook(_):
        for _ in range(20):
            work = dist.all_reduce(torch.ones(1), async_op=True)
            work.wait()
            # Rank 0's queue stays busy until it has sent.
            if rank == 1:
                dist.recv(torch.empty(1), 0)
            later = dist.barrier(async_op=True)
            found.append(work.get_future().done() and work.get_future().value()[0].item())
            if rank == 0:
                dist.send(torch.empty(1), 1)
            later.wait()

    (weight := torch.ones(1, requires_grad=True)).register_hook(hook)
    weight.sum().backward()
    assert found == [2] * 20


@in_group(2)
def test_so_is_that_of_a_work_that_has_failed(_):
    for _ in range(50):
        work = dist.all_reduce(torch.ones(1), dist.ReduceOp.BOR, async_op=True)
        future = work.get_future()
        with pytest.raises(xfer.ArgumentError):
            work.wait()
        assert future.done()


MIXED = pytest.mark.skipif(torch.__version__ < (2, 14, 1), reason="no Python backends")


@pytest.mark.parametrize("backend", ["xfer", pytest.param("cpu:xfer,cuda:gloo", marks=MIXED)])
def test_the_coalescing_manager_takes_a_device_and_waits_for_all_its_calls(backend):
    @in_group(2, backend=backend)
    def run(rank):
        tensors = [torch.full([3], rank + 1.0) for _ in range(2)]
        with dist._coalescing_manager(device=CPU):
            for tensor in tensors:
                dist.all_reduce(tensor)
        assert [each.tolist() for each in tensors] == [[3] * 3] * 2

        if rank == 1:
            dist.recv(torch.empty(1), 0, tag=1)
        received = torch.zeros(100_000)
        with dist._coalescing_manager(device=CPU, async_ops=True) as manager:
            dist.irecv(received, 1 - rank)
            dist.isend(torch.full([100_000], rank + 1.0), 1 - rank)
            dist.all_reduce(tensors[0])
        (work,) = manager.works
        if rank == 0:
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(timedelta(milliseconds=10))
            dist.send(torch.empty(1), 1, tag=1)
        manager.wait()
        assert ((received == 2 - rank).all(), tensors[0].tolist()) == (True, [6] * 3)
        assert len(work.get_future().wait()) == 3

    run()


@in_group(2)
def test_the_timeout_of_a_receive_runs_from_its_wait(rank):
    dist.barrier()
    if rank == 1:
        time.sleep(0.6)
        dist.send(torch.ones(1), 0)
        wait_until(lambda: xfer.torch.communicator().error)
        return
    dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
    received = torch.zeros(1)
    answered, unanswered = dist.irecv(received, 1), dist.irecv(torch.zeros(1), 1, tag=1)
    wait_until(answered.is_completed)
    assert (answered.wait(), received.item(), unanswered.is_completed()) == (True, 1, False)
    with pytest.raises(xfer.Error, match=r"timed out after 0\.2 s.* tag 1"):
        unanswered.wait()


def test_a_call_that_copies_its_input_waits_for_the_posted_call_that_writes_it():
    posted = FORK.Event()

    def body(rank):
        tensor, scaled = torch.ones(4), torch.ones(2)
        parts, whole = [torch.zeros(4) for _ in range(2)], torch.zeros(4)
        if rank == 1:
            posted.wait()
        works = [
            dist.all_reduce(tensor, async_op=True),
            dist.all_gather(parts, tensor, async_op=True),
            dist.group.WORLD._allgather_base(whole, tensor[::2]),
            dist.all_reduce(scaled, async_op=True),
            dist.all_reduce(scaled, dist._make_nccl_premul_sum(3.0), async_op=True),
        ]
        posted.set()
        for work in works:
            work.wait()
        assert (torch.cat([*parts, whole]).tolist(), scaled.tolist()) == ([2] * 12, [12] * 2)

    run_group(2, body)
