"""Starting, dividing, failing, shrinking, growing and ending."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ranks import FORK, die, on_ranks, place_to_meet, run_processes, run_ranks

import xfer


def members(comm, name):
    return comm.all_gather(np.array(name)).tolist()


def test_a_process_alone_is_a_communicator_of_one():
    def body(_):
        comm = xfer.init(device_id=5, timeout=7)
        assert (comm.rank, comm.size, comm.device, comm.timeout) == (0, 1, 5, 7)
        assert (comm.error, comm.origin, comm.last_call) == (None, None, 0)
        assert xfer.find_communicator() is comm
        comm.close()
        comm.close()
        with pytest.raises(xfer.Error, match="closed"):
            comm.barrier()
        with pytest.raises(xfer.ArgumentError, match="has no communicator"):
            xfer.find_communicator()
        with pytest.raises(xfer.ArgumentError, match="timeuot"):
            xfer.init(timeuot=1)

    run_processes(1, body)


def test_ranks_start_from_a_root_info_a_function_or_a_file(tmp_path):
    pipe, items, meeting = FORK.SimpleQueue(), FORK.Array("c", 2 * 2048), FORK.Barrier(2)
    config = tmp_path / "job.yaml"
    config.write_text("version: 1\nsettings: {chunk_size: 64K, device_id: 3}\n")

    def body(rank):
        def all_gather(item, timeout):
            items[rank * len(item) : (rank + 1) * len(item)] = item
            meeting.wait(timeout)
            found = [items[: len(item)], items[len(item) : 2 * len(item)]]
            meeting.wait(timeout)
            return found

        if rank == 0:
            pipe.put(info := xfer.create_root_info())
        with xfer.init_root_info(rank, 2, pipe.get() if rank else info) as comm:
            assert members(comm, rank) == [0, 1]
        with xfer.init_all_gather(rank, 2, all_gather, config=config, transport="tcp") as comm:
            assert (members(comm, rank), comm.device) == ([0, 1], 3)
            assert comm.peer(1 - rank).transport == "tcp"
        with pytest.raises(ZeroDivisionError):
            xfer.init_all_gather(rank, 2, lambda *_: 1 / 0)
        with pytest.raises(xfer.ArgumentError, match="no root info"):
            xfer.init_root_info(rank, 2, b"xfer")

    run_processes(2, body)


@on_ranks(3)
def test_a_communicator_splits_and_makes_groups(comm):
    part = comm.split(None if comm.rank == 1 else 7, -comm.rank)
    assert part is None if comm.rank == 1 else members(part, comm.rank) == [2, 0]
    if comm.rank > 0:
        assert members(comm.create_group([2, 1]), comm.rank) == [2, 1]
    comm.barrier()


@on_ranks(2)
def test_a_mismatch_and_a_timeout_say_what_they_are(comm):
    other = comm.split(0, timeout=50)
    assert other.timeout == 50
    if comm.rank == 0:
        other.timeout = 0.1
        with pytest.raises(xfer.Error, match="rank 1 did not arrive") as late:
            other.barrier()
        copy = pickle.loads(pickle.dumps(late.value))
        assert (copy.status, copy.ranks, str(copy)) == (xfer.Status.TIMED_OUT, [1], str(late.value))
    with pytest.raises(xfer.Error, match="3 fp64") as differing:
        comm.all_reduce(np.ones(2 + comm.rank))
    assert differing.value.status == xfer.Status.MISMATCH


def test_a_survivor_with_no_majority_and_no_witness_excludes_the_dead():
    def body(rank):
        comm = xfer.init(rank=rank, world_size=2, host_id=f"host{rank}")
        comm.barrier()
        if rank == 0:
            die()
        with pytest.raises(xfer.Error) as raised:
            comm.shrink()
        assert (raised.value.status, raised.value.ranks) == (xfer.Status.NO_QUORUM, [0])
        with pytest.raises(xfer.ArgumentError, match="no rank 2"):
            comm.shrink(exclude=[2])
        return comm.shrink(exclude=raised.value.ranks).origin.former_ranks

    place_to_meet()
    assert run_processes(2, body, killed=[0])[1] == [1]


def test_survivors_shrink_and_grow_again():
    def body(rank):
        if rank == 3:
            with xfer.join(world_size=3) as comm:
                return members(comm, rank), comm.origin.former_ranks
        comm = xfer.init(rank=rank, world_size=3)
        comm.name = "world"
        comm.barrier()
        if rank == 1:
            die()
        unanswered = comm.recv_async(np.empty(1), 2 - rank)
        with pytest.raises(xfer.Error) as raised:
            comm.all_reduce(np.ones(1))
        assert raised.value.ranks == [1]
        comm = comm.shrink()
        assert unanswered.done()
        assert (members(comm, rank), comm.origin.former_ranks) == ([0, 2], [0, 2])
        with comm.grow(1, wait=50) as comm:
            assert xfer.find_communicator("world") is xfer.find_communicator() is comm
            return members(comm, rank), comm.origin.former_ranks

    place_to_meet()
    results = run_processes(4, body, killed=[1])
    assert results[0] == results[2] == results[3] == ([0, 2, 3], [0, 1, None])


@on_ranks(2)
def test_a_grow_that_nobody_joins_changes_nothing(comm):
    assert comm.grow() is None
    comm.barrier()


def test_closing_waits_for_calls_and_leaves_a_receive_that_nobody_answers():
    closed, exchanged = FORK.Event(), FORK.Barrier(2)

    def body(comm):
        future, a = comm.all_reduce_async(np.ones(1 << 20)), np.empty(1 << 20)
        if comm.rank == 0:
            left, sent = comm.recv_async(np.empty(1), 1), comm.send_async(a, 1)
            with pytest.raises(xfer.WaitTimeout):
                left.wait(0.05)
            comm.close()
            assert future.done()
            assert sent.done()
            closed.set()
            with pytest.raises(xfer.Error):
                left.wait()
        else:
            if comm.rank == 1:
                comm.recv(a, 0)
            closed.wait()
            comm.send(a, 2) if comm.rank == 1 else comm.recv(a, 1)
            future.wait()
            exchanged.wait()
        assert future.wait()[-1] == 3

    run_ranks(3, body)


def test_the_package_needs_no_torch_and_exits_cleanly_with_calls_under_way():
    script = """
import atexit, sys, threading, numpy, xfer
atexit.register(lambda: comm.barrier())
comm = xfer.init(timeout=600)
comm.recv_async(numpy.empty(1), 0)
comm.send_async(numpy.empty(1 << 20), 0, tag=1)
def quantize():
    while True:
        xfer.quantize(numpy.ones(100_000, "f"))
threading.Thread(target=quantize, daemon=True).start()
assert not {"torch", "mpi4py"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (result.returncode, result.stderr) == (0, b"")


def test_the_stub_has_what_the_extension_module_has():
    stub = (Path(xfer.__file__).parent / "_native.pyi").read_text()
    native = xfer._native
    owners = [native, *(value for value in vars(native).values() if isinstance(value, type))]
    found = {name for owner in owners for name in vars(owner) if not name.startswith("_")}
    assert set(re.findall(r"(?:def|class) ([A-Za-z]\w+)", stub)) == found
