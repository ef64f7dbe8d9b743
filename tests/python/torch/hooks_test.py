"""torch's flight recorder and NaN check see xfer's calls."""

import pickle

import pytest
import torch
import torch.distributed as dist
from groups import in_group, run_group
from ranks import FORK, wait_until
from torch._C import _distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import xfer.torch

pytestmark = pytest.mark.skipif(not hasattr(c10d, "FlightRecorderHook"), reason="is new in 2.16")


def entries():
    return pickle.loads(c10d._dump_fr_trace(backend="xfer")).get("entries", [])


def states():
    return [(each["profiling_name"], each["state"]) for each in entries()]


@in_group(2)
def test_each_call_is_recorded_once_with_its_group_and_sizes(rank):
    dist.all_reduce(torch.ones(3, 4))
    dist.broadcast(torch.ones(5), 1, async_op=True).wait()
    dist.barrier(dist.new_group([0, 1], group_desc="pair"))
    (dist.recv if rank else dist.send)(torch.ones(7), 1 - rank)
    found = entries()
    names = [each["profiling_name"].split(" ")[0] for each in found]
    assert names[:2] == ["xfer:all_reduce", "xfer:broadcast"]
    assert names[2].endswith("barrier")
    assert names[3:] == ["xfer:recv" if rank else "xfer:send"]
    assert [each["input_sizes"] for each in found[:2]] == [[[3, 4]], [[5]]]
    assert [each["collective_seq_id"] for each in found[:3]] == [1, 2, 1]
    assert found[2]["process_group"] == ("1", "pair")
    assert {each["state"] for each in found} == {"completed"}
    assert any(frame["filename"] == __file__ for frame in found[0]["frames"])


def test_a_call_reads_completed_only_once_it_has_succeeded():
    looked = FORK.Event()

    def body(rank):
        if rank == 1:
            assert looked.wait(60)
        work = dist.all_reduce(torch.ones(2), async_op=True)
        if rank == 0:
            assert states() == [("xfer:all_reduce", "scheduled")]
            looked.set()
        wait_until(lambda: states() == [("xfer:all_reduce", "completed")])
        assert work.is_completed()
        for async_op in (True, False):
            with pytest.raises(xfer.Error, match="all_reduce"):
                dist.all_reduce(torch.ones(3 + rank), async_op=async_op).wait()
        assert [state for _, state in states()] == ["completed", "scheduled", "scheduled"]

    run_group(2, body)


@in_group(2)
def test_compressed_gradients_are_recorded(_):
    ddp = DistributedDataParallel(torch.nn.Linear(16, 16))
    xfer.torch.compress_gradients(ddp)
    sharded = fully_shard(torch.nn.Linear(16, 16), mesh=init_device_mesh("cpu", (2,)))
    xfer.torch.compress_fsdp(sharded, parameters="int8")
    c10d._reset_fr_trace("xfer")
    for model in (ddp, sharded):
        model(torch.ones(16)).sum().backward()
    assert [each["input_sizes"] for each in entries()] == [[[272]], [[136]], [[272]]]
    assert {each["state"] for each in entries()} == {"completed"}


def test_the_recorder_can_be_off_and_the_nan_check_on(monkeypatch):
    def body(_):
        dist.all_reduce(torch.ones(3))
        assert entries() == []
        try:
            dist.all_reduce(torch.full([3], torch.nan))
        except RuntimeError as error:
            return str(error)
        return "passed"

    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    assert run_group(2, body) == ["passed"] * 2
    monkeypatch.setenv("TORCH_DIST_NAN_CHECK", "1")
    assert all("NaN" in text for text in run_group(2, body))


@pytest.mark.parametrize("call", ["all_reduce", "recv"])
@in_group(2)
def test_the_dispatcher_changes_no_result_and_no_error(rank, call):
    dist.group.WORLD.allreduce_coalesced([]).wait()
    lazy = torch.tensor([1 + 2j]).conj().imag
    with pytest.raises(xfer.ArgumentError):
        if call == "recv":
            dist.recv(lazy, 1 - rank)
        else:
            dist.all_reduce(lazy, async_op=True).wait()
