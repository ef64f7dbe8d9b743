"""The option `compress` of a process group."""

import pytest
import torch
import torch.distributed as dist
from groups import all_gather_single, in_group, reduce_scatter_single, run_group
from ranks import on_ranks, run_processes
from torch.distributed import ReduceOp

import xfer
import xfer.torch

LARGE = 16 << 10  # Elements of float32: the least that is compressed by default.


def values(rank, count=LARGE, dtype=torch.float32):
    return torch.randn(count, generator=torch.Generator().manual_seed(rank)).to(dtype)


def rounded(tensor):
    return xfer.dequantize(*xfer.quantize(tensor, "int8"))


def made(call, *arguments, async_op=False, **keywords):
    if work := call(*arguments, async_op=async_op, **keywords):
        work.wait()
    return torch.cat(arguments[0]) if isinstance(arguments[0], list) else arguments[0]


def is_compressed(group=None):
    """Of a reduction and of a gather."""
    own = values(dist.get_rank())
    total = made(dist.all_reduce, own.clone(), group=group)
    both = made(all_gather_single, torch.empty(2 * LARGE), own, group=group)
    return (
        not torch.equal(total, values(0) + values(1)),
        not torch.equal(both, torch.cat([values(0), values(1)])),
    )


@pytest.mark.parametrize("async_op", [False, True])
@in_group(2, pg_options={"compress": "int8"})
def test_large_sums_and_gathers_give_the_compressed_collectives_bits(rank, async_op):
    own, terms = values(rank), [rounded(values(each)) for each in range(2)]
    total, both = terms[0] + terms[1], torch.cat(terms)
    half = total.chunk(2)[rank]

    def check(expected, call, *arguments):
        assert torch.equal(made(call, *arguments, async_op=async_op), expected), call

    check(total, dist.all_reduce, own.clone())
    check(total / 2, dist.all_reduce, own.clone(), ReduceOp.AVG)
    check(half, reduce_scatter_single, torch.empty(LARGE // 2), own)
    check(half, dist.reduce_scatter, torch.empty(LARGE // 2), list(own.chunk(2)))
    check(both, all_gather_single, torch.empty(2 * LARGE), own)
    check(both, dist.all_gather, [torch.empty(LARGE), torch.empty(LARGE)], own)
    whole = torch.cat([values(0), values(1)])
    check(both, all_gather_single, whole, whole.chunk(2)[rank])
    with dist._coalescing_manager():
        parts = own.clone().chunk(2)
        for part in parts:
            dist.all_reduce(part)
    assert torch.equal(torch.cat(parts), total)


@in_group(2, pg_options={"compress": "int8"})
def test_all_other_calls_stay_exact(rank):
    def own(count=LARGE, dtype=torch.float32):
        return values(rank, count, dtype)

    for count, dtype in [(LARGE - 1, torch.float32), (LARGE, torch.float64), (LARGE, torch.int32)]:
        expected = values(0, count, dtype) + values(1, count, dtype)
        assert torch.equal(made(dist.all_reduce, own(count, dtype)), expected)
    assert torch.equal(made(dist.all_reduce, own(), ReduceOp.MAX), values(0).maximum(values(1)))
    assert torch.equal(made(dist.broadcast, own(), 1), values(1))
    assert torch.equal(made(dist.reduce, own(), 0), own() if rank else values(0) + values(1))
    swapped = torch.cat([values(each).chunk(2)[rank] for each in range(2)])
    assert torch.equal(made(dist.all_to_all_single, torch.empty(LARGE), own()), swapped)
    uneven = [torch.empty(LARGE), torch.empty(LARGE + 1)]
    expected = torch.cat([values(0), values(1, LARGE + 1)])
    assert torch.equal(made(dist.all_gather, uneven, own(LARGE + rank)), expected)
    with xfer.torch.uncompressed():
        assert is_compressed() == (False, False)
    assert is_compressed() == (True, True)


@in_group(2, pg_options={"compress": "int8", "compress_gathers": None})
def test_later_groups_inherit_the_options_unless_they_have_their_own(_):
    assert is_compressed() == (True, False)
    for options, expected in [
        (None, (True, False)),
        ({"threads": 1}, (True, False)),
        ({"compress": None}, (False, False)),
        ({"compress": "e4m3"}, (True, True)),
        ({"compress": None, "compress_gathers": "int8"}, (False, True)),
        ({"compress_min_bytes": 4 * LARGE + 1}, (False, False)),
    ]:
        assert is_compressed(dist.new_group(pg_options=options)) == expected, options


@in_group(2)
def test_compression_is_off_unless_asked_for(_):
    assert is_compressed() == (False, False)


@in_group(1, pg_options={"compress": "int8"})
def test_one_rank_alone_rounds_nothing(rank):
    assert torch.equal(made(dist.all_reduce, values(rank)), values(rank))


@on_ranks(2)
def test_a_group_of_a_communicator_takes_the_options_too(comm):
    with pytest.raises(xfer.ArgumentError, match="threads is not a compression option"):
        xfer.torch.set_default_group(comm, threads=1)
    xfer.torch.set_default_group(comm, compress="int8")
    assert is_compressed() == is_compressed(dist.new_group()) == (True, True)
    dist.destroy_process_group()


def test_stochastic_rounding_differs_from_call_to_call_and_not_from_run_to_run():
    def body(rank):
        return [made(dist.all_reduce, values(rank)).tolist() for _ in range(2)]

    options = {"compress": xfer.Compression("int4", rounding="stochastic")}
    runs = [run_group(2, body, pg_options=options) for _ in range(2)]
    assert runs[0] == runs[1]
    assert runs[0][0] == runs[0][1]
    assert runs[0][0][0] != runs[0][0][1]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"compress": "int9"}, "int9"),
        ({"compress": True}, "True is no format"),
        ({"compress": "int8", "compress_min_bytes": -1}, "compress_min_bytes is -1"),
        ({"compress": "int8", "compress_min_bytes": "1M"}, "compress_min_bytes is '1M'"),
        ({"compress": xfer.Compression(residual=torch.zeros(4))}, "without a residual"),
    ],
)
def test_wrong_options_are_refused_before_any_rank_is_awaited(options, text):
    def body(_):
        with pytest.raises(xfer.ArgumentError, match=text):
            dist.init_process_group(
                "xfer", store=dist.HashStore(), rank=0, world_size=2, pg_options=options
            )

    run_processes(1, body)
