"""The backend of torch.distributed._transport."""

import asyncio
import os
import signal
import weakref
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import FORK, run_processes, suspend, wait_until

import xfer

api = pytest.importorskip("torch.distributed._transport")
from xfer.torch.transport import XferRemoteBuffer  # noqa: E402


def new_transport(**settings):
    return api.new_transport("xfer", "cpu", listen="127.0.0.1", **settings)


def on_a_pair(body):
    @pytest.mark.parametrize("path", ["auto", "tcp"])
    def test(path):
        def run(_):
            with new_transport(transport=path) as near, new_transport(transport=path) as far:
                assert (near.connected(), near.connect(far.bind()), near.connected()) == (
                    False,
                    0,
                    True,
                )
                body(near, far)

        run_processes(1, run)

    return test


def exposed(transport, tensor):
    descriptor = transport.register_memory(tensor).to_remote_buffer().serialize()
    return XferRemoteBuffer.deserialize(descriptor)


@on_a_pair
def test_byte_ranges_move_both_ways_with_their_notifications(near, far):
    theirs = torch.nn.Parameter(torch.arange(8, dtype=torch.bfloat16).reshape(2, 4))
    ours, remote = torch.zeros(8, dtype=torch.bfloat16), exposed(far, theirs)
    memory = near.register_memory(ours)
    assert isinstance(memory, api.Memory)
    assert isinstance(remote, api.RemoteBuffer)
    assert isinstance(memory.to_mutable_view(), api.MutableMemoryView)
    assert not isinstance(memory.to_view(), api.MutableMemoryView)

    assert near.read(memory.to_mutable_view()[2:][:4], remote[-6:]) == 0
    assert ours.tolist() == [0, 5, 6, 0, 0, 0, 0, 0]
    work = near.write(memory.to_view(2, 2), remote.slice(14), async_op=True, notification=b"\0a")
    assert far.wait_notifications() == [api.Notification(near.peer_id, b"\0a")]
    assert theirs[1].tolist() == [4, 5, 6, 5]
    assert (work.get_future().wait(), work.is_success(), work.exception()) == ([], True, None)

    longest = bytes(near.max_notification_size())
    near.send_notification(remote.peer_id, longest).wait()
    assert asyncio.run(far.wait_notifications_async()) == [(near.peer_id, longest)]
    assert far.wait_notifications(timeout=0) == []
    asyncio.run(near.read_async(memory.to_mutable_view(), remote))
    assert torch.equal(ours, theirs.flatten())
    assert near.read(memory.to_mutable_view(16), remote[16:]) == 0
    scalar = torch.tensor(1.5)
    near.write(near.register_memory(torch.tensor(2.5)).to_view(), exposed(far, scalar))
    assert scalar == 2.5


@on_a_pair
def test_misuse_is_refused_with_torchs_errors(near, far):
    tensor = torch.zeros(4)
    memory, remote = near.register_memory(tensor), exposed(far, torch.zeros(4))
    for kind, text, call in (
        (TypeError, "mutable view", lambda: near.read(memory.to_view(), remote)),
        (TypeError, "not registered", lambda: far.write(memory.to_view(), remote)),
        (ValueError, "only 8", lambda: near.write(memory.to_view(), remote[:8])),
        (
            ValueError,
            "not connected",
            lambda: near.write(memory.to_view(), memory.to_remote_buffer()),
        ),
        (ValueError, "outside", lambda: memory.to_view(8, 9)),
        (ValueError, "outside", lambda: remote.slice(-1)),
        (ValueError, "step", lambda: remote[::2]),
        (ValueError, "contiguous", lambda: near.register_memory(tensor[::2])),
        (ValueError, "timeout", lambda: near.write(memory.to_view(), remote, timeout=-1)),
        (ValueError, "payload", lambda: near.send_notification(far.peer_id, b"")),
        (ValueError, "xfer transport", lambda: near.connect(b"127.0.0.1:80")),
    ):
        with pytest.raises(kind, match=text):
            call()
    view, tensor.data = memory.to_view(), torch.zeros(4)
    with pytest.raises(RuntimeError, match="storage was replaced"):
        near.write(view, remote)
    near.close()
    with pytest.raises(RuntimeError, match="closed"):
        near.bind()


@on_a_pair
def test_unregistered_memory_is_out_of_reach_until_it_is_registered_again(near, far):
    theirs, view = torch.zeros(4), near.register_memory(torch.ones(4)).to_view()
    memory = far.register_memory(theirs)
    remote = memory.to_remote_buffer()
    near.write(view[:4], remote)
    far.unregister_memory(far.register_memory(theirs))
    far.unregister_memory(memory)
    with pytest.raises(RuntimeError, match="unregistered"):
        memory.to_view()
    with pytest.raises(xfer.Error, match="revoked"):
        asyncio.run(near.write_async(view, remote))
    assert theirs.tolist() == [1, 0, 0, 0]
    near.write(view, exposed(far, theirs))
    assert theirs.tolist() == [1] * 4

    array = np.ones(4, "f4")
    memory, kept = near.register_memory(torch.from_numpy(array)), weakref.ref(array)
    near.write(memory.to_view(), exposed(far, theirs))
    near.unregister_memory(memory)
    del array
    wait_until(lambda: kept() is None)


def test_a_timeout_leaves_a_transfer_pending_and_a_death_fails_only_that_peer():
    offers = FORK.Queue()

    def body(rank):
        transport = new_transport()
        if rank > 0:
            buffers = [exposed(transport, torch.ones(9)) for _ in "ab"]
            offers.put((rank, os.getpid(), transport.bind(), *buffers))
            transport.wait_notifications()
            return
        (_, pid, url, remote, unused), (_, _, other_url, other, _) = sorted(
            offers.get() for _ in "ab"
        )
        memory = transport.register_memory(torch.zeros(9))
        transport.connect(url)
        transport.connect(other_url)
        transport.read(memory.to_mutable_view(), remote)
        suspend(pid)
        wait_until(lambda: all(stat.rpartition(") ")[2][0] == "T" for stat in states_of(pid)))
        with pytest.raises(TimeoutError):
            transport.read(memory.to_mutable_view(), remote, timeout=0.05)
        with pytest.raises(TimeoutError):
            transport.read(memory.to_mutable_view(), unused, timeout=0.05)
        work = transport.read(memory.to_mutable_view(), remote, async_op=True)
        with pytest.raises(TimeoutError):
            work.wait(timedelta(milliseconds=10))
        with pytest.raises(RuntimeError, match="pending transfers"):
            transport.unregister_memory(memory)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(xfer.Error, match="died"):
            work.wait()
        assert work.is_completed()
        assert not work.is_success()
        transport.read(memory.to_mutable_view(), other, notification=b"done")
        transport.close()

    run_processes(3, body, killed=[1])


def states_of(pid):
    return [each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/stat")]
