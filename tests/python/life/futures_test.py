"""Calls in the background, the GIL, and signals."""

import asyncio
import gc
import signal
import threading
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ranks import (
    FORK,
    on_ranks,
    place_to_meet,
    run_processes,
    run_ranks,
    signal_once_waiting,
    wait_until,
)

import xfer


def test_a_call_returns_before_its_peer_comes_and_completes_without_a_wait():
    started = FORK.Event()

    def body(comm):
        if comm.rank == 1:
            started.wait()
            comm.all_reduce(np.ones(100_000))
            return
        a = np.ones(100_000)
        future = comm.all_reduce_async(a)
        with pytest.raises(TimeoutError):
            future.wait(0.01)
        assert not future.done()
        started.set()
        while not future.done():
            pass
        assert (a == 2).all()
        assert future.wait() is a

    run_ranks(2, body)


@on_ranks(3)
def test_calls_keep_their_order_however_each_rank_makes_them(comm):
    random, column = np.random.default_rng(comm.rank), np.ones((5, 2), "int64")[:, 0]
    futures, expected = [], 1
    for step in range(600):
        op = "sum" if step % 20 == 0 else "max"
        expected *= 3 if op == "sum" else 1
        if random.random() < 0.2:
            assert (comm.all_reduce(column, op) == expected).all()
        else:
            futures.append(comm.all_reduce_async(column, op))
        if futures and random.random() < 0.3:
            random.choice(futures).wait(random.choice([None, 60]))
    comm.barrier()
    assert all(future.done() for future in futures)
    assert (column == 3**30).all()


@on_ranks(2)
def test_a_dropped_future_keeps_its_array_until_it_is_done_and_no_longer(comm):
    a = np.ones(1 << 20)
    alive = weakref.ref(a)
    if comm.rank == 1:
        comm.recv(np.empty(1), 0)
        assert (comm.all_reduce(a) == 2).all()
        return
    comm.all_reduce_async(a)
    del a
    gc.collect()
    assert alive() is not None
    comm.send(np.empty(1), 1)
    wait_until(lambda: alive() is None)


@on_ranks(2)
def test_the_collectives_of_a_submitted_function_keep_its_place(comm):
    def chain():
        return comm.all_reduce(comm.all_gather_async(np.array(1)).wait())

    for _ in range(100):
        first = comm.submit(chain)
        assert comm.all_reduce_async(np.ones(3)).wait().sum() == 6
        assert_array_equal(first.wait(), [2, 2])


@on_ranks(2)
def test_a_callback_may_wait_for_later_calls_and_post_the_next_receive(comm):
    if comm.rank == 1:
        comm.recv(np.empty(1), 0)
        comm.barrier()
        comm.barrier()
        for number in range(3):
            comm.send(np.array(number), 0)
        comm.barrier()
        return
    found, finished = [np.array(-1) for _ in range(3)], threading.Semaphore(0)
    first, second = comm.barrier_async(), comm.barrier_async()
    first.add_done_callback(lambda _: (second.wait(), finished.release()))
    futures = [comm.recv_async(each, 1) for each in found[:2]]
    futures[0].add_done_callback(lambda _: (comm.recv(found[2], 1), finished.release()))
    comm.send(np.empty(1), 1)
    assert all(finished.acquire(timeout=50) for _ in range(2))
    assert found == [0, 1, 2]
    comm.barrier()


@on_ranks(2)
def test_a_future_can_be_awaited(comm):
    async def main():
        return await asyncio.gather(
            comm.all_gather_async(np.array(comm.rank)), comm.barrier_async()
        )

    assert_array_equal(asyncio.run(main())[0], [0, 1])


@on_ranks(2)
def test_other_threads_run_while_one_waits(comm):
    if comm.rank == 0:
        threading.Timer(0.05, comm.send, [np.ones(1), 1]).start()
    else:
        comm.recv(np.empty(1), 0)
    comm.barrier()


WAITS = {
    "collective": lambda comm: comm.barrier(),
    "recv": lambda comm: comm.recv(np.empty(1), 1),
    "future": lambda comm: comm.barrier_async().wait(),
    "future with a timeout": lambda comm: comm.barrier_async().wait(50),
    "behind a future": lambda comm: (comm.barrier_async(), comm.barrier()),
    "split": lambda comm: comm.split(0),
}


@pytest.mark.parametrize("raised", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("wait", WAITS)
@on_ranks(2)
def test_a_handler_that_raises_ends_a_wait_and_the_ranks_can_go_on(comm, wait, raised):
    if comm.rank == 0:
        if raised is ZeroDivisionError:
            signal.signal(signal.SIGINT, lambda *_: 1 / 0)
        signal_once_waiting()
        with pytest.raises(raised):
            WAITS[wait](comm)
    wait_until(lambda: comm.error)
    assert comm.error.ranks == [0]
    with comm.shrink() as again:
        assert again.all_reduce(np.ones(1)) == 2


@pytest.mark.parametrize(
    "start",
    [lambda: xfer.init(rank=0, world_size=2), lambda: xfer.init(rank=1, world_size=2), xfer.join],
)
def test_ctrl_c_ends_the_wait_for_other_processes(start):
    def body(_):
        signal_once_waiting()
        with pytest.raises(KeyboardInterrupt) as raised:
            start()
        assert raised.value.__context__ is None  # It did not come after a timeout.

    place_to_meet()
    run_processes(1, body)


def test_a_handler_that_does_not_raise_leaves_the_call_alone():
    handled = FORK.Event()

    def body(comm):
        def handler(*_):
            with pytest.raises(xfer.Error, match="a signal handler cannot communicate"):
                comm.barrier()
            handled.set()

        if comm.rank == 0:
            signal.signal(signal.SIGINT, handler)
            signal_once_waiting()
        else:
            handled.wait()
        assert comm.all_reduce(np.ones(1)) == 2

    run_ranks(2, body)


@on_ranks(2)
def test_a_forked_child_is_refused_and_does_not_disturb_its_parent(comm):
    future = comm.barrier_async() if comm.rank == 0 else None

    def child(_):
        with pytest.raises(xfer.Error, match="fork"):
            comm.barrier_async().wait()
        comm.close()

    run_processes(1, child)
    (future or comm.barrier_async()).wait()
    assert comm.all_reduce(np.ones(1)) == 2


def library_threads():
    names = [(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]
    return [name for name in names if name.startswith("xfer")]


def test_pending_calls_take_no_thread_each():
    posted = FORK.Event()

    def body(comm):
        groups = [comm.create_group([0, 1]) for _ in range(20)]
        rows = np.zeros((2000, 3), "int64")
        if comm.rank == 1:
            posted.wait()
        sums = [group.all_reduce_async(np.ones(1)) for group in groups]
        if comm.rank == 1:
            for tag in reversed(range(len(rows))):
                comm.send(np.full(2, tag), 0, tag)
        else:
            # These rows are strided, so each has to be copied back even if its future is dropped.
            for tag, row in enumerate(rows):
                comm.recv_async(row[::2], 1, tag)
            assert (threading.active_count(), len(library_threads())) == (1, 2)
            posted.set()
            wait_until(lambda: rows[:, 2].tolist() == list(range(len(rows))))
        assert [each.wait()[0] for each in sums] == [2] * len(groups)

    run_ranks(2, body)


@on_ranks(2)
def test_a_transfer_can_be_cancelled_until_it_is_matched(comm):
    large = np.full(100_000, comm.rank)
    for future in (comm.recv_async(np.empty(1), None), comm.send_async(large, 1 - comm.rank, 1)):
        assert future.cancel()
        with pytest.raises(xfer.Error) as raised:
            future.wait()
        assert raised.value.status == xfer.Status.CANCELLED
    assert not comm.barrier_async().cancel()
    comm.barrier()

    large += 10
    sent, found = comm.send_async(large, 1 - comm.rank, 1), np.empty_like(large)
    received = comm.recv_async(found, None, 1)
    assert (received.wait(), sent.wait(), found[-1]) == (1 - comm.rank, None, 11 - comm.rank)
    assert not received.cancel()


def test_a_call_that_copies_its_input_waits_for_the_posted_call_that_writes_it():
    posted = FORK.Event()

    def body(comm):
        a = np.ones(8, "int8")
        if comm.rank == 1:
            posted.wait()
        comm.all_reduce_async(a)
        strided = comm.all_gather_async(a[::4])
        overlapping = comm.all_reduce_async(a[:2], out=a[1:3])
        packed = comm.quant_all_reduce_async(a[4:].view(ml_dtypes.int4), np.ones(1, "float32"))
        posted.set()
        assert [each.wait().tolist() for each in (strided, overlapping, packed)] == [
            [2] * 4,
            [4] * 2,
            [4] * 4,
        ]

    run_ranks(2, body)


@on_ranks(2)
def test_a_pending_call_keeps_its_communicator_open(comm):
    def start(call):
        group = comm.split(0)
        if comm.rank == 1:
            comm.recv(np.empty(1), 0)
        return call(group), weakref.ref(group)

    for call in (
        lambda group: group.all_reduce_async(np.ones(1)),
        lambda group: (group.recv_async if comm.rank else group.send_async)(
            np.ones(10**5), 1 - comm.rank
        ),
    ):
        future, alive = start(call)
        if comm.rank == 0:
            assert alive() is not None
            comm.send(np.empty(1), 1)
        future.wait()
        assert alive() is None
