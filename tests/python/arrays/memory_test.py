"""xfer.empty, device arrays, and which calls copy."""

import gc
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ranks import FORK, on_ranks, run_processes

import xfer


@on_ranks(2)
def test_contiguous_arrays_are_not_copied(comm):
    a, out = np.ones(1 << 20, "bfloat16"), np.empty(1 << 20, "f")
    x, scales = xfer.quantize(a, "mxfp8")
    tracemalloc.start()
    comm.all_reduce(a)
    comm.quant_all_reduce(x, scales, out=out)
    assert tracemalloc.get_traced_memory()[1] < 1 << 17
    comm.all_reduce(a[::2])
    assert tracemalloc.get_traced_memory()[1] >= 1 << 20


@on_ranks(2)
def test_empty_gives_an_aligned_array_that_outlives_its_first_view(comm):
    a = xfer.empty((100, 300), "bfloat16")
    assert (type(a), a.shape, a.dtype) == (np.ndarray, (100, 300), "bfloat16")
    assert a.ctypes.data % 4096 == 0
    assert xfer.empty(1 << 20, "uint8").ctypes.data % (2 << 20) == 0
    neighbour = xfer.empty(1)
    assert abs(neighbour.ctypes.data - a.ctypes.data) < 1 << 20
    a[...] = comm.rank + 1
    rows = a[50:]
    del a
    gc.collect()
    assert (comm.all_reduce(rows) == 3).all()
    assert xfer.empty((0, 2), np.int8).shape == (0, 2)


def test_memory_goes_back_with_the_last_view_and_running_out_is_an_error():
    def body(_):
        xfer.init(memory_limit="8M").close()
        for _ in range(10):
            xfer.empty(6 << 20, "uint8")
        with pytest.raises(xfer.Error) as raised:
            xfer.empty(9 << 20, "uint8")
        assert raised.value.status == xfer.Status.OUT_OF_MEMORY
        for arguments in [(-1,), (1 << 70,), (1, "float7"), (1, "f", "tpu"), (1, "f", 99)]:
            with pytest.raises(xfer.ArgumentError):
                xfer.empty(*arguments)

    run_processes(1, body)


def test_a_forked_child_keeps_an_array_that_its_parent_drops():
    def body(_):
        arrays, step = [xfer.empty(1000, "i")], FORK.Barrier(2, timeout=60)
        arrays[0][:] = 1

        def child():
            step.wait()
            assert (arrays[0] == 2).all()
            arrays[0][:] = -1

        (worker := FORK.Process(target=child)).start()
        arrays[0][:] = 2
        arrays.clear()
        later = xfer.empty(1000, "i")
        later[:] = 3
        step.wait()
        worker.join(60)
        assert worker.exitcode == 0
        assert (later == 3).all()

    run_processes(1, body)


@on_ranks(2)
def test_a_rank_without_room_for_its_result_tells_the_other(comm):
    a = xfer.empty(1 << 20, device=0)
    if comm.rank == 0:
        xfer.init(memory_limit="6M", rank=0, world_size=1).close()
    with pytest.raises(xfer.Error if comm.rank else MemoryError, match="XFER_MEMORY_LIMIT"):
        comm.all_gather(a)


@on_ranks(2)
def test_device_arrays_go_with_host_arrays_in_every_schema(comm):
    host = np.arange(512, dtype="f").reshape(4, 128) * (comm.rank + 1)
    total = host / (comm.rank + 1) * 3
    device = xfer.empty(host.shape, host.dtype, device=comm.device)
    assert (device.device, xfer.device_name(device.device)) == (
        comm.rank,
        f"emulated device {comm.rank}",
    )
    xfer.copy(device, np.asfortranarray(host))
    with pytest.raises(TypeError, match="cannot read device memory"):
        np.asarray(device)

    q, scales = xfer.quantize(device)
    assert isinstance(q, xfer.DeviceArray)
    assert_array_equal(
        comm.quant_all_reduce(q, scales).numpy(), comm.quant_all_reduce(*xfer.quantize(host))
    )
    assert_array_equal(comm.all_reduce(device, out=np.empty_like(host)), total)
    assert_array_equal(comm.all_reduce(device).numpy(), total)
    assert_array_equal(comm.all_reduce(host, "max", out=device).numpy(), total / 3 * 2)
    with pytest.raises(xfer.ArgumentError, match=r"\(4, 128\) of float32, and source \(128, 4\)"):
        xfer.copy(device, host.T)
