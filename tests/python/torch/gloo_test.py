"""Every call of torch.distributed, against Gloo."""

import itertools

import pytest
import torch
import torch.distributed as dist
from groups import all_gather_single, gloo_group, in_group, reduce_scatter_single
from torch.distributed import ReduceOp

SIZE = 3
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
TYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64]
ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]


def ops_for(dtype):
    if dtype.is_complex:
        return [ReduceOp.SUM, ReduceOp.AVG]
    return ARITHMETIC + ([ReduceOp.AVG] if dtype.is_floating_point else BITWISE)


class Maker:
    """Small whole numbers, which any order of reduction adds and multiplies exactly."""

    def __init__(self, dtype, strided):
        self.dtype, self.strided = dtype, strided
        self.random = torch.Generator().manual_seed(dist.get_rank())

    def __call__(self, rows=2):
        values = torch.randint(
            0, 2 if self.dtype == torch.bool else 5, (rows, 5), generator=self.random
        )
        values = (values * (1 + 2j) if self.dtype.is_complex else values).to(self.dtype)
        return values.T.contiguous().T if self.strided else values

    def many(self, rows=(2,) * SIZE):
        return [self(each) for each in rows]


# Each returns the call's work, and the tensors that it defines.


def all_reduce(new, **options):
    return dist.all_reduce(tensor := new(), **options), [tensor]


def all_reduce_coalesced(new, **options):
    return dist.all_reduce_coalesced(tensors := new.many([1, 3]), **options), tensors


def reduce(new, **options):
    return dist.reduce(tensor := new(), 1, **options), [tensor] * (dist.get_rank() == 1)


def reduce_scatter(new, **options):
    return dist.reduce_scatter(output := new(), new.many(), **options), [output]


def reduce_scatter_tensor(new, **options):
    return reduce_scatter_single(output := new(), new(2 * SIZE), **options), [output]


def broadcast(new, **options):
    return dist.broadcast(tensor := new(), 2, **options), [tensor]


def all_gather(new, **options):
    return dist.all_gather(outputs := new.many(), new(), **options), outputs


def all_gather_tensor(new, **options):
    return all_gather_single(output := new(2 * SIZE), new(), **options), [output]


def all_gather_coalesced(new, **options):
    outputs = [new.many([1, 3]) for _ in range(SIZE)]
    work = dist.all_gather_coalesced(outputs, new.many([1, 3]), **options)
    return work, list(itertools.chain(*outputs))


def gather(new, **options):
    outputs = new.many() if dist.get_rank() == 1 else None
    return dist.gather(new(), outputs, 1, **options), outputs or []


def scatter(new, **options):
    inputs = new.many() if dist.get_rank() == 2 else None
    return dist.scatter(output := new(), inputs, 2, **options), [output]


def all_to_all_single(new, **options):
    return dist.all_to_all_single(output := new(6), new(6), **options), [output]


def all_to_all(new, **options):
    return dist.all_to_all(outputs := new.many(), new.many(), **options), outputs


def all_to_all_uneven(new, **options):
    rows = [dist.get_rank() + peer for peer in range(SIZE)]
    output = new(sum(rows))
    return dist.all_to_all_single(output, new(sum(rows)), rows, rows, **options), [output]


def send_and_recv(new, group, async_op):
    rank, received = dist.get_rank(), new()
    transfers = [
        dist.P2POp(dist.isend, new(), (rank + 1) % SIZE, group, tag=4),
        dist.P2POp(dist.irecv, received, (rank - 1) % SIZE, group, tag=4),
    ]
    first, last = dist.batch_isend_irecv(transfers)
    first.wait()
    return last if async_op else last.wait() and None, [received]


REDUCING = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_tensor]
MOVING = [broadcast, all_gather, all_gather_tensor, all_gather_coalesced, gather, scatter]
MOVING += [all_to_all_single, all_to_all_uneven, send_and_recv]
MOVING += [all_to_all] * (torch.__version__ >= (2, 16))


def outcome(call, new, **options):
    work, tensors = call(new, **options)
    if work is not None:
        work.wait()
    return tensors


def compare_each_type_and_op(call, gloo):
    for dtype in TYPES:
        if dtype.is_complex and call is gather:
            continue  # Gloo lacks it.
        for options in [{"op": op} for op in ops_for(dtype)] if call in REDUCING else [{}]:
            # Gloo gets the plainest form, since it is wrong on some strided tensors.
            expected = outcome(call, Maker(dtype, False), group=gloo, async_op=False, **options)
            # There Gloo divides by a complex number, which rounds otherwise.
            is_complex_average = dtype.is_complex and options.get("op") == ReduceOp.AVG
            for strided, async_op in itertools.product([False, True], repeat=2):
                found = outcome(
                    call, Maker(dtype, strided), group=None, async_op=async_op, **options
                )
                torch.testing.assert_close(
                    found,
                    expected,
                    rtol=2e-7 if is_complex_average else 0,
                    atol=0,
                    msg=lambda text: f"{dtype} {options}: {text}",  # noqa: B023
                )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("call", REDUCING + MOVING)
@in_group(SIZE)
def test_it_agrees_with_gloo_for_each_type_and_op(_, call):
    with gloo_group() as gloo:
        compare_each_type_and_op(call, gloo)


@in_group(SIZE)
def test_sparse_sums_agree_with_gloos(rank):
    def total(group):
        tensor = torch.sparse_coo_tensor(
            [[rank, rank, 3]], torch.ones(3, 2), (5, 2), check_invariants=True
        )
        dist.all_reduce(tensor, group=group)
        return tensor.to_dense()

    with gloo_group() as gloo:
        assert torch.equal(total(None), total(gloo))
