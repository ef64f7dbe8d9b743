"""The process group and the checkpoint transport for torchft."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torchft
from blocks import claim, execute
from ranks import FORK, die, free_port, run_processes, wait_until
from torch.utils._pytree import tree_leaves
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

import xfer
from xfer.torchft import CheckpointTransportXfer, ProcessGroupXfer

RECIPE = claim("frameworks.md", "ProcessGroupXfer")
TIMEOUT = timedelta(seconds=60)


def run_replicas(count, body, recipe=RECIPE, killed=(), **keywords):
    """`body` gets a function that makes the replica's Manager. All take part in the first step."""
    port, done = free_port(), [FORK.Event() for _ in range(count)]
    is_listening = FORK.Event()

    def process(replica):
        if replica == count:
            lighthouse = LighthouseServer(
                f"127.0.0.1:{port}", count - len(killed), 10_000, 10, 1000
            )
            is_listening.set()
            assert all(done[each].wait(120) for each in range(count) if each not in killed)
            return lighthouse.shutdown()
        store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        arguments = {"load_state_dict": None, "state_dict": None, "min_replica_size": 2}
        arguments.update(rank=0, world_size=1, replica_id=str(replica), hostname="localhost")
        arguments.update(store_addr="localhost", store_port=store.port, **keywords)
        assert is_listening.wait(60)
        arguments.update(lighthouse_addr=f"http://localhost:{port}")
        manager = execute(recipe, torchft=torchft, manager_arguments=arguments)["manager"]
        try:
            return body(replica, manager)
        finally:
            done[replica].set()
            manager.shutdown()

    return run_processes(count + 1, process, killed)[:count]


def make_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(
        torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 256)
    )


def loss_of(model, seed):
    return model(torch.randn(4, 256, generator=torch.Generator().manual_seed(seed))).square().mean()


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def test_the_survivors_of_torchfts_ddp_discard_the_step_and_go_on():
    def body(replica, manager):
        module = make_model(replica)
        manager.register_state_dict_fn("model", module.load_state_dict, module.state_dict)
        model = torchft.DistributedDataParallel(manager, module, bucket_cap_mb=0.1)
        optimizer = torchft.Optimizer(manager, torch.optim.SGD(module.parameters(), 0.1))
        history = []  # How many took part in each step, and whether it was committed.
        while history[-3:] != [(2, True)] * 3 or (3, True) not in history:
            before, weights = manager.current_step(), weights_of(module)
            optimizer.zero_grad()
            loss = loss_of(model, len(history) * 3 + replica)
            if replica == 1 and (3, True) in history:
                manager.wait_quorum()
                die()
            loss.backward()
            optimizer.step()
            history.append((manager.num_participants(), manager.current_step() > before))
            assert history[-1][1] or torch.equal(weights_of(module), weights)
        assert (3, False) in history
        return weights_of(module).tolist()

    first, _, last = run_replicas(3, body, killed=[1])
    assert first == last


def test_diloco_is_compressed_and_the_replicas_agree():
    def body(replica, manager):
        model = make_model(0)
        inner = torch.optim.SGD(model.parameters(), 0.1)
        outer = torch.optim.SGD(model.parameters(), 0.7, momentum=0.9)
        with DiLoCo(manager, [model], inner, outer, sync_every=2, pin_memory=False):
            for step in range(6):
                inner.zero_grad()
                loss_of(model, 2 * step + replica).backward()
                inner.step()
        assert manager.current_step() == 3
        return (weights_of(model) - weights_of(make_model(0))).tolist()

    changes = []
    for recipe in (RECIPE, RECIPE.replace('compress="int8"', "")):
        first, second = run_replicas(2, body, recipe, use_async_quorum=False)
        assert first == second
        changes.append(torch.tensor(first))
    assert 0 < (changes[0] - changes[1]).norm() < 0.02 * changes[1].norm()


@pytest.mark.parametrize("options", [{"compress": "int9"}, {"colour": "red"}])
def test_wrong_options_are_refused_when_the_group_is_made(options):
    with pytest.raises(xfer.ArgumentError, match=r"int9|colour"):
        ProcessGroupXfer(**options)


def test_the_group_raises_for_its_direct_callers_and_tells_the_manager():
    port = free_port()

    def body(rank):
        store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)
        group = ProcessGroupXfer()
        for attempt in ("fails", "works"):
            group.configure(f"127.0.0.1:{store.port}/{attempt}", "0", rank, 2)
            assert group.errored() is None
            work = group.allreduce([torch.ones(1 + rank * (attempt == "fails"))], dist.ReduceOp.SUM)
            if attempt == "fails":
                with pytest.raises(xfer.Error):
                    work.wait()
                assert group.errored().status == xfer.Status.MISMATCH
                store.set(f"saw{rank}", "it")
                store.wait(["saw0", "saw1"])
        work.wait()
        group.shutdown()

    run_processes(2, body)


def varied_state():
    torch.manual_seed(0)
    large = torch.randn(300, 100)
    return {
        "tied": [large, large.detach()],
        "views": [large.T, large[::2, 5], large[7], torch.randn(1).expand(5000)],
        "types": [
            large.bfloat16(),
            large > 0,
            large.to(torch.float8_e4m3fn),
            large.cfloat().conj(),
        ],
        "small": [torch.tensor(3), torch.empty(0, 4), torch.ones(2, requires_grad=True)],
        "layouts": [large.view(3, 10, 10, 100).to(memory_format=torch.channels_last), large[:3].T],
        "parameter": torch.nn.Parameter(large * 2),
        "sparse": large.relu().to_sparse(),
        "other": [1, 2.5, "text", None],
    }


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_state_of_every_kind_arrives_equal(transport):
    metadata, received = FORK.SimpleQueue(), FORK.Event()

    def body(rank):
        end, state = CheckpointTransportXfer(transport=transport), varied_state()
        if rank == 0:
            metadata.put(end.metadata())
            end.send_checkpoint([1], 4, {"an older": "state"}, TIMEOUT)
            end.send_checkpoint([1], 5, state, TIMEOUT)
            assert received.wait(60)
        else:
            found = end.recv_checkpoint(0, metadata.get(), 5, TIMEOUT)
            received.set()
            assert found["tied"][0].data_ptr() == found["tied"][1].data_ptr()
            for each, expected in zip(found["layouts"], state["layouts"], strict=True):
                assert each.stride() == expected.stride()
            for each, expected in zip(tree_leaves(found), tree_leaves(state), strict=True):
                assert type(each) is type(expected)
                if isinstance(each, torch.Tensor):
                    assert (each.dtype, each.requires_grad) == (
                        expected.dtype,
                        expected.requires_grad,
                    )
                    assert torch.equal(each.to_dense().cfloat(), expected.to_dense().cfloat())
                else:
                    assert each == expected
        end.shutdown()

    run_processes(2, body)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_state_that_changes_while_it_is_read_arrives_whole_or_not_at_all(transport):
    metadata, has_seen_both = FORK.SimpleQueue(), FORK.Event()

    def body(rank):
        end = CheckpointTransportXfer(transport=transport)
        if rank == 0:
            metadata.put(end.metadata())
            state, version = [torch.zeros(1 << 16) for _ in range(20)], 0
            while not has_seen_both.is_set():
                version += 1
                for tensor in state:
                    tensor.fill_(version)
                end.send_checkpoint([1], 1, state, TIMEOUT)
                has_seen_both.wait(1e-4 * 2 ** (version % 12))
                end.disallow_checkpoint()
            return
        source, outcomes = metadata.get(), []
        while min(outcomes.count(True), outcomes.count(False)) < 10:
            try:
                assert len(torch.cat(end.recv_checkpoint(0, source, 1, TIMEOUT)).unique()) == 1
                outcomes.append(True)
            except xfer.Error as error:
                assert error.status == xfer.Status.REVOKED, error
                outcomes.append(False)
        has_seen_both.set()

    run_processes(2, body)


def test_a_reader_is_told_of_a_wrong_step_and_of_a_death():
    metadata, is_waiting = FORK.SimpleQueue(), FORK.Event()

    def body(rank):
        end = CheckpointTransportXfer()
        if rank == 0:
            metadata.put(end.metadata())
            end.send_checkpoint([1], 1, {}, TIMEOUT)
            wait_until(is_waiting.is_set)
            die()
        source = metadata.get()
        with pytest.raises(xfer.Error, match=r"step 2 from replica 0: timed out after 0\.05 s"):
            end.recv_checkpoint(0, source, 2, timedelta(seconds=0.05))
        threading.Timer(0.05, is_waiting.set).start()
        with pytest.raises(xfer.Error, match="step 2 from replica 0") as raised:
            end.recv_checkpoint(0, source, 2, TIMEOUT)
        assert raised.value.status == xfer.Status.PEER_FAILED
        with pytest.raises(xfer.Error, match="does not use CheckpointTransportXfer"):
            end.recv_checkpoint(0, "http://localhost:1/checkpoint/", 2, TIMEOUT)

    run_processes(2, body, killed=[0])
