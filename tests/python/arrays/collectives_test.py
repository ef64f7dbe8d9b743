"""The collectives on NumPy arrays, against NumPy."""

import functools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ranks import on_ranks

import xfer

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
MOVED = [
    *INTEGERS,
    *FLOATS,
    "bool",
    "complex64",
    "float8_e4m3fn",
    "float8_e5m2",
    "int4",
    "S3",
    "M8[s]",
]
OPS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


def numbers(rank, shape=(6, 5), dtype="float32"):
    return np.random.default_rng(rank).integers(0, 6, shape).astype(dtype)


def everyones(comm, *arguments):
    return [numbers(rank, *arguments) for rank in range(comm.size)]


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


LAYOUTS = {
    "contiguous": np.copy,
    "columns": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "transposed": np.asfortranarray,
    "reversed": lambda a: a[::-1].copy()[::-1],
}


@on_ranks(3)
def test_reductions_take_every_type_and_op(comm):
    cases = [(dtype, OPS | BITWISE) for dtype in [*INTEGERS, "bool"]]
    cases += [(dtype, OPS) for dtype in FLOATS] + [("complex128", {"sum": np.add})]
    for dtype, ops in cases:
        for op, function in ops.items():
            given = everyones(comm, (6, 5), dtype)
            expected, own = functools.reduce(function, given), given[comm.rank]
            assert_same(comm.reduce_scatter(own, op), np.split(expected, 3)[comm.rank])
            result = comm.reduce(own, 1, op, out=np.empty_like(own))
            assert_same(result, expected) if comm.rank == 1 else assert_array_equal(result, None)
            assert comm.all_reduce(own, op) is own
            assert_same(own, expected)
    assert_same(comm.all_reduce(np.array(3.0 * comm.rank), "avg"), np.array(3.0))


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(3)
def test_any_type_moves_from_and_to_any_layout(comm, layout):
    arrange, rank = LAYOUTS[layout], comm.rank
    for dtype in MOVED:
        given = everyones(comm, (6, 5), dtype)
        own, whole = arrange(given[rank]), np.concatenate(given)

        def blank(*shape, dtype=dtype):
            return arrange(np.zeros(shape, dtype))

        assert_same(comm.all_gather(own), whole)
        assert_same(comm.all_gather(own, out=blank(3, 6, 5)), np.stack(given))
        gathered = comm.gather(own, 2, out=blank(18, 5))
        assert_same(gathered, whole) if rank == 2 else assert_array_equal(gathered, None)
        assert_same(comm.scatter(own, 1), np.split(given[1], 3)[rank])
        assert_same(
            comm.scatter(own if rank == 1 else None, 1, out=blank(2, 5)),
            np.split(given[1], 3)[rank],
        )
        exchanged = np.concatenate([np.split(each, 3)[rank] for each in given])
        assert_same(comm.all_to_all(own, out=blank(6, 5)), exchanged)
        assert_same(own, given[rank])
        assert_same(comm.broadcast(own, 2), given[2])


@on_ranks(2)
def test_a_column_is_reduced_and_its_neighbours_are_left_alone(comm):
    table = np.arange(12.0).reshape(4, 3) + 100 * comm.rank
    expected = table.copy()
    expected[:, 1] = [102, 108, 114, 120]
    comm.all_reduce(table[:, 1])
    assert_same(table, expected)


@on_ranks(3)
def test_parts_may_differ_in_length(comm):
    counts, rank = [4, 0, 2], comm.rank
    parts = [numbers(each, (counts[each], 5)) for each in range(3)]
    assert_same(comm.all_gather(parts[rank], counts=counts), np.concatenate(parts))
    total = sum(everyones(comm))
    assert_same(comm.reduce_scatter(numbers(rank), counts=counts), np.split(total, [4, 4])[rank])

    def sent(source, to):
        return numbers(3 * source + to, (source + to, 2))

    found = comm.all_to_all(
        np.concatenate([sent(rank, to) for to in range(3)]),
        send_counts=[rank + to for to in range(3)],
        recv_counts=[source + rank for source in range(3)],
    )
    assert_same(found, np.concatenate([sent(source, rank) for source in range(3)]))


@on_ranks(2)
def test_scalars_and_empty_arrays_are_arrays_too(comm):
    assert_same(comm.all_gather(np.array(comm.rank)), np.array([0, 1]))
    assert comm.all_reduce(np.empty((0, 3))).shape == (0, 3)
    assert comm.all_gather(np.empty((4, 0))[::2]).shape == (4, 0)


@on_ranks(2)
def test_an_input_may_lie_anywhere_in_the_output(comm):
    for start in (0, 1, 3000, 3000 * comm.rank):
        whole, part = numbers(comm.rank, 6000), slice(start, start + 3000)
        expected = comm.all_gather(whole[part])
        assert_same(comm.all_gather(whole[part], out=whole), expected)
        assert_same(
            comm.reduce_scatter(whole, out=whole[part]), 2 * expected.reshape(2, -1)[comm.rank]
        )
        expected = comm.all_reduce(whole[part].copy())
        assert_same(comm.all_reduce(whole[part], out=whole[2:3002]), expected)


@on_ranks(2)
def test_a_batch_follows_the_transfers_that_are_under_way(comm):
    peer, found = 1 - comm.rank, np.empty((2, 100_000), "f")
    first = comm.send_async(numbers(0, 100_000), peer)
    comm.send_recv_batch([(numbers(1, 100_000), peer)], [(found[0], peer), (found[1], peer)])
    first.wait()
    assert_same(found, np.stack(everyones(comm, 100_000)))


WRONG = [
    (lambda c: c.all_reduce(np.broadcast_to(1.0, 4)), "all_reduce: a is read-only"),
    (lambda c: c.all_reduce([1.0]), "a is a list"),
    (
        lambda c: c.all_reduce(np.ones(4), "mean"),
        "'mean' is not a valid op for float64; choose sum",
    ),
    (lambda c: c.all_reduce(np.ones(4), "bor"), "'bor' is not a valid op for float64"),
    (lambda c: c.all_reduce(np.ones(4, ml_dtypes.float8_e5m2)), "can only be moved"),
    (lambda c: c.all_reduce(np.ones(4, ">f4")), "another machine's order"),
    (lambda c: c.all_reduce(np.ones(4, object)), "Python objects"),
    (lambda c: c.all_reduce(np.ones(4), out=np.ones(5)), r"shape \(5,\), and the result \(4,\)"),
    (lambda c: c.all_reduce(np.ones(4), out=np.ones(4, "f")), "out is of float32"),
    (lambda c: c.all_reduce(np.lib.stride_tricks.as_strided(np.ones(4), (2, 3), (8, 8))), "share"),
    (lambda c: c.all_reduce(np.ones(4), compress="int8"), "float64; choose float32"),
    (lambda c: c.all_reduce(np.ones(4, "f"), compress="int7"), "int7.*mxfp4"),
    (lambda c: c.all_reduce(np.ones(4), colour=1), "colour"),
    (lambda c: c.all_gather(np.ones((2, 3)), out=np.ones((3, 4))), r"\(3, 4\).*\(4, 3\)"),
    (lambda c: c.all_gather(np.ones(2), counts=[2]), "for each of the 2 ranks"),
    (lambda c: c.all_gather(np.ones(2), counts=[3, 3]), r"call for \(3,\)"),
    (lambda c: c.all_gather(np.ones(2), counts=[-1, -1]), "number of rows"),
    (lambda c: c.reduce_scatter(np.ones(3)), "does not divide by 2"),
    (lambda c: c.all_to_all(np.ones(2), send_counts=[1, 1]), "recv_counts"),
    (lambda c: c.broadcast(np.ones(2), 2), "there is no root 2"),
    (lambda c: c.split(0, no_such_setting=1), "no_such_setting"),
    (lambda c: c.send(np.ones(2), 2), "there is no peer 2"),
    (lambda c: c.recv_async(np.broadcast_to(1.0, 4), 0), "read-only"),
]


@on_ranks(2)
def test_a_call_that_all_ranks_get_wrong_is_an_error_and_they_go_on(comm):
    for call, text in WRONG:
        with pytest.raises(xfer.ArgumentError, match=text):
            call(comm)
        assert comm.all_reduce(np.ones(1)) == 2


@pytest.mark.parametrize("in_background", [False, True])
@on_ranks(2)
def test_one_ranks_wrong_argument_is_told_to_the_other(comm, in_background):
    a = np.ones(4)
    a.flags.writeable = comm.rank == 0
    with pytest.raises(xfer.Error, match="a is read-only") as raised:
        comm.all_reduce_async(a).wait() if in_background else comm.all_reduce(a)
    if comm.rank == 0:
        assert (raised.value.status, raised.value.ranks) == (xfer.Status.PEER_FAILED, [1])


@on_ranks(2)
def test_a_read_only_input_is_taken(comm):
    a = np.frombuffer(np.float32([1, 2]).tobytes(), np.float32)
    assert_array_equal(comm.all_reduce(a, out=np.empty(2, "f")), [2, 4])
    assert_array_equal(comm.broadcast(a if comm.rank == 0 else np.zeros(2, "f")), [1, 2])


@on_ranks(3)
def test_transfers_pass_each_other(comm):
    after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
    large = [numbers(comm.rank + 10 * i, (300_000,)) for i in range(3)]
    found = np.zeros((300_000, 3), "f")
    futures = [comm.send_async(a, after, tag) for a, tag in zip(large, [1, 1, 2], strict=True)]
    assert comm.recv(found[:, 2], before, 2) == before
    futures += [comm.recv_async(found[:, 0], before, 1)]
    assert comm.recv(found[:, 1], before, 1) == before
    assert [future.wait() for future in futures] == [None, None, None, before]
    assert_same(found.T, np.stack([numbers(before + 10 * i, (300_000,)) for i in range(3)]))

    comm.send_recv_batch(sends=[(large[0], before)], recvs=[(found[:, 1], after, 0)])
    assert_same(found[:, 1], numbers(after, (300_000,)))

    if comm.rank > 0:
        comm.send(np.array(comm.rank), 0, 9)
    else:
        got = np.array(0)
        assert {(comm.recv(got, tag=9), int(got)) for _ in range(2)} == {(1, 1), (2, 2)}
    comm.barrier()
