"""The Python package's calls in an `on_stream` block."""

import pytest
import torch
from cards_test import in_every_layout, values
from holding import held
from ranks import FORK, on_ranks, run_ranks

import xfer


@on_ranks(3)
def test_calls_return_while_the_stream_is_held_and_give_what_they_do_on_the_host(comm):
    whole = values(comm.rank, 6, 200, dtype=torch.bfloat16)
    calls = in_every_layout(comm)
    on_host = [whole.clone() for _ in calls]
    expected = [call(each) for call, each in zip(calls, on_host, strict=True)]
    source, stream = whole.cuda(), torch.cuda.Stream()
    for is_held in (False, True):
        with torch.cuda.stream(stream):
            with held(is_held), xfer.on_stream():
                on_card = [source.clone() for _ in calls]
                found = [call(each) for call, each in zip(calls, on_card, strict=True)]
            results = [each.cpu() for each in (*found, *on_card)]
        torch.testing.assert_close(results, [*expected, *on_host], rtol=0, atol=0)


@on_ranks(2)
def test_transfers_and_copies_are_queued(comm):
    peer, source = 1 - comm.rank, values(comm.rank, 300, 100).cuda()
    for is_held in (False, True):
        with held(is_held), xfer.on_stream():
            own = source * 2
            swapped, passed, copied = (torch.zeros(100, 300, device="cuda").T for _ in range(3))
            comm.send_recv_batch(iter([(own, peer)]), iter([(swapped, peer)]))
            comm.recv(passed, 0) if comm.rank else comm.send(own, 1)
            xfer.copy(copied, swapped)
        assert torch.equal(copied.cpu(), values(peer, 300, 100) * 2)
        assert torch.equal(passed.cpu(), values(0, 300, 100) * 2 * comm.rank)
    with xfer.on_stream(), pytest.raises(xfer.ArgumentError, match="on a stream needs a peer"):
        comm.recv(passed)


@on_ranks(2)
def test_a_quantized_all_reduce_is_captured_and_replayed(comm):
    def summed(a):
        return comm.quant_all_reduce(*xfer.quantize(a * 3, "int8")) + 1

    given, graph = torch.zeros(8, 256, device="cuda"), torch.cuda.CUDAGraph()
    with xfer.on_stream():
        summed(given)
        with torch.cuda.graph(graph):
            result = summed(given)
    for step in range(3):
        own = values(2 * step + comm.rank, 8, 256)
        given.copy_(own)
        graph.replay()
        assert torch.equal(result.cpu(), summed(own)), step


@on_ranks(1)
def test_a_blocking_call_is_refused_during_a_capture(comm):
    tensor, graph = torch.ones(128, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor += 1
        for call in (xfer.quantize, comm.all_reduce):
            with pytest.raises(xfer.ArgumentError, match=r"being captured.*xfer\.on_stream\(\)"):
                call(tensor)
    graph.replay()
    assert tensor.tolist() == [2] * 128


@on_ranks(2)
def test_host_arrays_and_background_calls_are_as_outside_the_block(comm):
    tensor = torch.ones(5, device="cuda")
    with xfer.on_stream():
        assert comm.all_reduce(torch.ones(2)).tolist() == [2, 2]
        comm.all_reduce_async(tensor).wait()
        comm.submit(comm.all_reduce, tensor).wait()
        comm.barrier()
    assert comm.last_call == 4
    assert tensor.tolist() == [4] * 5


@on_ranks(2)
def test_a_refused_call_fails_the_call_that_a_peer_has_queued(comm):
    tensor = torch.ones(5, device="cuda")
    with xfer.on_stream():
        comm.all_reduce(tensor)
        torch.cuda.synchronize()
        if comm.rank == 0:
            comm.recv(torch.zeros(1), 1)
            with pytest.raises(xfer.ArgumentError, match=r"out is on the host, and .* on cuda:0"):
                comm.all_reduce(tensor, out=torch.ones(5))
            return
        comm.all_reduce(tensor)
        comm.send(torch.zeros(1), 0)
        assert tensor.cpu().isnan().all()
        with pytest.raises(xfer.Error, match="out is on the host"):
            comm.all_reduce(tensor)


def test_an_exception_that_leaves_the_communicator_ends_its_queued_calls():
    has_left = FORK.Event()

    def body(comm):
        tensor = torch.ones(5, device="cuda")
        with xfer.on_stream():
            comm.all_reduce(tensor)
            torch.cuda.synchronize()
            comm.barrier()
            if comm.rank == 1:
                assert has_left.wait(30)
                return
            with pytest.raises(KeyError), comm:
                comm.all_reduce(tensor)
                raise KeyError
        assert tensor.cpu().isnan().all()
        has_left.set()

    run_ranks(2, body, timeout=600)


@on_ranks(2)
def test_an_expert_layer_with_a_capacity_is_captured_and_replayed(comm):
    def layer(x, ids, weights):
        routing = comm.route(ids, 4, capacity=8)
        rows = comm.dispatch(x, routing, compress="e4m3")
        return comm.combine(rows, routing, weights), routing

    def step(number):
        ids = (torch.arange(16).view(8, 2) * (2 * number + 1) + comm.rank) % 5 - 1
        ids[ids[:, 0] == ids[:, 1]] = -1
        return values(2 * number + comm.rank, 8, 256), ids, values(number, 8, 2)

    given, graph = [each.cuda() for each in step(0)], torch.cuda.CUDAGraph()
    with xfer.on_stream():
        layer(*given)
        with torch.cuda.graph(graph):
            y, routing = layer(*given)
    for number in range(1, 4):
        for each, own in zip(given, step(number), strict=True):
            each.copy_(own)
        graph.replay()
        sources = routing.sources()
        expected, on_host = layer(*step(number))
        assert sources.tolist() == on_host.sources().tolist()
        assert torch.equal(y.cpu(), expected)
        assert torch.equal(routing.counts.cpu(), on_host.counts)


@on_ranks(1)
def test_a_routing_with_a_capacity_is_not_written_behind_the_hosts_back(comm):
    ids, x = torch.zeros(4, 1, dtype=torch.int64), values(0, 4, 8)
    with xfer.on_stream():
        on_host = comm.route(ids, 1, capacity=4)
        with pytest.raises(xfer.ArgumentError, match="the routing is on the host"):
            comm.dispatch(x.cuda(), on_host)
        assert torch.equal(comm.dispatch(x, comm.route(ids.cuda(), 1, capacity=4)), x)
