"""Route, dispatch and combine on NumPy and device arrays, against one process's NumPy."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ranks import on_ranks, run_ranks

import xfer

EXPERTS, TOP_K, HIDDEN = 7, 3, 160


def batch(rank, dtype="bfloat16"):
    """Rank 1 has no tokens."""
    random = np.random.default_rng(rank)
    tokens = 0 if rank == 1 else 11 + rank
    ids = random.random((tokens, EXPERTS + 1)).argsort(1)[:, :TOP_K] - 1
    x = (random.normal(size=(tokens, HIDDEN)) * (rank + 1)).astype(dtype)
    return x, ids, random.random((tokens, TOP_K), np.float32)


def rows_of(comm, experts, change=lambda x: x):
    batches = [batch(rank) for rank in range(comm.size)]
    return np.concatenate(
        [change(x)[(ids == expert).any(1)] for expert in experts for x, ids, _ in batches]
    )


def layer(x, ids, weights):
    """Expert e multiplies by e + 2."""
    y = np.zeros(x.shape, np.float32)
    for j in range(TOP_K):
        output = (x.astype("f") * (ids[:, j, None] + 2).astype("f")).astype(x.dtype)
        y += np.where(ids[:, j, None] >= 0, weights[:, j, None] * output.astype("f"), 0)
    return y


def on_device(a):
    placed = xfer.empty(a.shape, a.dtype, device=0)
    xfer.copy(placed, a)
    return placed


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("capacity", [None, 16])
def test_a_layer_equals_one_process(size, capacity):
    def body(comm):
        x, ids, weights = batch(comm.rank)
        routing = comm.route(ids, EXPERTS, capacity=capacity)
        assert routing.experts == np.array_split(range(EXPERTS), size)[comm.rank].tolist()
        rows = comm.dispatch(x, routing)
        used = routing.counts.sum()
        assert len(rows) == (
            size * capacity * min(TOP_K, len(routing.experts)) if capacity else used
        )
        assert_array_equal(rows[:used], rows_of(comm, routing.experts))
        factors = np.repeat(routing.experts, routing.counts)[:, None] + 2
        rows[:used] = rows[:used].astype("f") * factors.astype("f")
        expected = layer(x, ids, weights)
        assert_array_equal(comm.combine(rows, routing, weights), expected.astype(x.dtype))
        assert_array_equal(comm.combine(rows, routing, weights, output_dtype="float32"), expected)
        found = comm.combine(on_device(rows), routing, on_device(weights))
        assert_array_equal(found.numpy(), expected.astype(x.dtype))
        for (rank, token, slot), factor in zip(routing.sources()[:used], factors, strict=True):
            assert batch(rank)[1][token, slot] == factor[0] - 2

    run_ranks(size, body)


@on_ranks(3)
def test_arrays_may_be_strided_of_any_type_and_shape_and_calls_may_be_posted(comm):
    x, ids, weights = batch(comm.rank)
    routing = comm.route_async(np.asfortranarray(ids.astype("i4")), EXPERTS).wait()
    expected = rows_of(comm, routing.experts)
    out = np.zeros((HIDDEN, routing.rows), x.dtype).T
    futures = [
        comm.dispatch_async(x, routing),
        comm.dispatch_async(np.asfortranarray(x), routing, out=out),
        comm.dispatch_async(x.astype("complex64").reshape(-1, 4, HIDDEN // 4), routing),
        comm.combine_async(expected, routing, weights.astype("float16")),
    ]
    plain, strided, shaped, summed = (each.wait() for each in futures)
    assert strided is out
    assert shaped.shape == (routing.rows, 4, HIDDEN // 4)
    for each in (plain, strided, shaped.real.reshape(-1, HIDDEN).astype(x.dtype)):
        assert_array_equal(each, expected)
    assert_array_equal(summed, comm.combine(expected, routing, weights.astype("f2").astype("f")))
    assert_array_equal(comm.dispatch(x[:, 0], routing), expected[:, 0])
    shared = np.concatenate([x, expected])
    rows = comm.dispatch(shared[: len(x)], routing, out=shared[: routing.rows])
    assert_array_equal(rows, expected)
    assert_array_equal(
        comm.combine(rows, routing, weights.astype("f2"), out=shared[: len(x)]), summed
    )
    placed = comm.route(on_device(ids), EXPERTS)
    assert_array_equal(placed.counts.numpy(), routing.counts)


@on_ranks(3)
def test_rows_travel_compressed_or_stay_quantized(comm):
    x, ids, _ = batch(comm.rank)
    routing = comm.route(ids, EXPERTS)
    for name in ("e4m3", "int4", "mxfp8", "nvfp4"):

        def rounded(a, name=name):
            return xfer.dequantize(*xfer.quantize(a, name), name, a.dtype)

        expected = rows_of(comm, routing.experts, rounded)
        for given in (x, on_device(x)) if name in ("mxfp8", "nvfp4") else [x]:
            rows, scales = comm.quant_dispatch(*xfer.quantize(given, name), routing, name)
            found = xfer.dequantize(rows, scales, name, x.dtype)
            assert_array_equal(found if given is x else found.numpy(), expected, name)
        by_row = [rounded(row) for row in rows_of(comm, routing.experts)]
        assert_array_equal(comm.dispatch(x, routing, compress=name), by_row, name)


@pytest.mark.parametrize("place", [np.array, on_device])
@on_ranks(1)
def test_the_nvfp4_scales_of_unused_rows_stay_as_they_were_or_are_zeros(comm, place):
    def on_host(a):
        return a.numpy() if place is on_device else a

    routing = comm.route(np.array([[0]]), 1, capacity=300)
    x, scales = xfer.quantize(place(np.full((1, 32), 2688, "f")), "nvfp4")
    given = np.ones((300, 2), "float8_e4m3fn"), np.ones((300, 1), "f")
    out = place(np.zeros((300, 16), "u1")), tuple(map(place, given))
    for chosen, unused in [(out, 1), (None, 0)]:
        groups, tensor = map(on_host, comm.quant_dispatch(x, scales, routing, out=chosen)[1])
        assert groups.tolist() == [[448, 448]] + [[unused, unused]] * 299
        assert tensor.tolist() == [[1]] + [[unused]] * 299


@on_ranks(2)
def test_ids_of_experts_that_are_left_out_are_counted(comm):
    ids = np.array([[0, 1], [2, -1], [1, 3]])
    routing = comm.route(ids, 4, placement=[1, None, 1, -1])
    assert (routing.missing, routing.experts) == (3, [[], [0, 2]][comm.rank])
    x = np.arange(1, 4, dtype="f")
    assert comm.combine(comm.dispatch(x, routing), routing).tolist() == [1, 2, 0]


@on_ranks(2)
def test_wrong_arguments_are_named_and_leave_the_communicator_usable(comm):
    ids, x = np.array([[0, 1], [1, 0]]), np.ones((2, 4), "f")
    routing, fixed = comm.route(ids, 2), comm.route(ids, 2, capacity=2)
    rows = comm.dispatch(x, routing)
    for text, call in {
        r"expert_ids\[0, 1\] is 2; choose 0 to 1": lambda: comm.route(ids + 1, 2),
        "there are 2 tokens, and the capacity is 1": lambda: comm.route(ids, 2, capacity=1),
        "the capacity is 0": lambda: comm.route(ids, 2, capacity=0),
        "float64; choose int32 or int64": lambda: comm.route(ids * 1.0, 2),
        r"pass \(tokens, k\)": lambda: comm.route(ids[0], 2),
        "each token has 0 experts": lambda: comm.route(ids[:, :0], 2),
        "num_experts is -1": lambda: comm.route(ids, -1),
        "3 ranks, for 2 experts": lambda: comm.route(ids, 2, placement=[0, 0, 0]),
        "the placement is a dict": lambda: comm.route(ids, 2, placement={0: 1, 1: 0}),
        "puts expert 1 on rank 5": lambda: comm.route(ids, 2, placement=[0, 5]),
        "no counts until its first dispatch": lambda: fixed.counts,
        r"\(1, 4\), for 2 tokens": lambda: comm.dispatch(x[:1], routing),
        "routing is a ndarray": lambda: comm.dispatch(x, ids),
        "x is of int64": lambda: comm.dispatch(ids, routing, compress="int8"),
        r"\(2, 4\), for 4 rows": lambda: comm.combine(x, routing),
        r"weights has the shape \(2, 4\)": lambda: comm.combine(rows, routing, x),
        "different kinds of memory": lambda: comm.combine(rows, routing, on_device(x[:, :2])),
    }.items():
        with pytest.raises(xfer.ArgumentError, match=text):
            call()
    assert_array_equal(comm.combine(rows, routing), 2 * x)


def test_a_trace_has_each_ranks_load(tmp_path):
    def body(comm):
        ids = np.array([[0, 1], [0, 2], [0, -1]][: 3 - comm.rank])
        routing = comm.route(ids, 3, placement=[0, 1, None])
        comm.combine(comm.dispatch(np.ones((len(ids), 8), "f"), routing), routing)

    run_ranks(2, body, trace=str(tmp_path))
    loads = {
        (event["pid"], event["name"]): [event["args"][key] for key in ("tokens", "rows", "missing")]
        for path in tmp_path.iterdir()
        for event in json.loads(path.read_text())["traceEvents"]
        if "tokens" in event.get("args", {})
    }
    calls = ("route", "dispatch", "combine")
    assert loads == {(rank, call): [3 - rank, [5, 2][rank], 1] for rank in (0, 1) for call in calls}
