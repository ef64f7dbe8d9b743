"""CUDA tensors in one-sided access and in the store."""

import torch
from cards_test import late, values
from ranks import on_ranks, run_processes

import xfer


@on_ranks(2)
def test_a_guest_works_on_a_cards_tensors_after_the_current_stream(comm):
    expected = values(0, 64, 300)
    rows, added = torch.tensor([3, -1, 3, 20]), values(1, 4, 150)
    expected[:, ::2].index_put_((rows,), added, accumulate=True)
    with xfer.Endpoint() as endpoint, torch.cuda.stream(torch.cuda.Stream()):
        own = late(values(0, 64, 300))
        handle = endpoint.expose(own[:, ::2], writable=True).ljust(1024, b"\0")
        handles = comm.all_gather(torch.frombuffer(bytearray(handle), dtype=torch.uint8))
        remote = endpoint.attach(handles.view(2, -1)[1 - comm.rank].numpy().tobytes())
        remote.index_put_((late(rows),), late(added), accumulate=True)
        tile = remote.view((8, 200), (60, 0)).clone(out=late(torch.ones(8, 200)))
        comm.barrier()
        assert torch.equal(own.cpu(), expected)
        assert torch.equal(tile.cpu(), torch.nn.functional.pad(expected[60:, ::2], (0, 50, 0, 4)))


def test_an_object_is_gathered_from_and_scattered_to_several_allocations():
    def body(_):
        pieces = [values(seed, count) for seed, count in enumerate([5, 1 << 23, 1000, 1 << 22])]
        with xfer.Store("127.0.0.1:0", 64 << 20, serve=True) as store:
            store.put("key", [late(pieces[0]), late(pieces[1]), pieces[2], late(pieces[3])])
            got = [torch.empty_like(piece, device="cuda") for piece in pieces]
            store.get_into("key", got)
        assert torch.equal(torch.cat(got).cpu(), torch.cat(pieces))

    run_processes(1, body)
