"""QuantAllReduce, the quantizers and the compressed collectives, against NumPy and ml_dtypes."""

import functools
import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ranks import on_ranks, run_ranks

import xfer

ELEMENTS = {
    "int8": "int8",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "int4": "int4",
    "e2m1": "float4_e2m1fn",
}
NAMES = ["int8", "int4", "e4m3", "e5m2", "hif8", "mxfp8", "mxfp8_e5m2", "mxfp4"]
NANS = {"float32": 0x7FC00000, "float16": 0x7E00, "bfloat16": 0x7FC0}


def bits(a):
    return a.view(f"u{a.itemsize}")


def random_operand(seed, shape, element, scale, group):
    """Any code at all, NaNs and infinities included."""
    random = np.random.default_rng(seed)
    codes = random.integers(0, 16 if element in ("int4", "e2m1") else 256, shape, np.uint8)
    groups = (*shape[:-1], -(-shape[-1] // group))
    if scale == "fp32":
        scales = (random.normal(size=groups) * 10.0 ** random.integers(-6, 3, groups)).astype("f")
    else:
        scales = random.integers(110, 135, groups, np.uint8).view("float8_e8m0fnu")
    return codes.view(ELEMENTS[element]), scales


def terms(x, scales, group):
    return x.astype("f") * np.repeat(scales.astype("f"), group, -1)[..., : x.shape[-1]]


def extreme(sign):
    def choose(a, b):
        # NumPy's own does not order the zeros.
        zeros = (a == 0) & (b == 0)
        takes_b = np.isnan(b) | np.where(zeros, np.signbit(b) == (sign < 0), sign * b > sign * a)
        return np.where(takes_b, b, a)

    return choose


def oracle(operands, group, op, dtype):
    with np.errstate(all="ignore"):
        function = {"sum": np.add, "max": extreme(1), "min": extreme(-1)}[op]
        y = functools.reduce(function, [terms(x, scales, group) for x, scales in operands])
        return np.where(np.isnan(y), NANS[dtype], bits(y.astype(dtype)))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_quant_all_reduce_matches_numpy_to_the_bit(size):
    def body(comm):
        shapes = [(6, 256), (3, 2, 131), (6 * 1001,)]
        for element, scale, group, shape in itertools.product(
            ELEMENTS, ["fp32", "e8m0"], [128, 32], shapes
        ):
            given = [random_operand(rank, shape, element, scale, group) for rank in range(size)]
            for op, dtype in itertools.product(["sum", "max", "min"], NANS):
                expected = oracle(given, group, op, dtype)
                y = comm.quant_all_reduce(*given[comm.rank], op=op, output_dtype=dtype)
                assert y.dtype == dtype
                assert_array_equal(bits(y), expected, f"{element} {scale} {group} {shape} {op}")
            if shape[0] % size == 0:
                part = comm.quant_reduce_scatter(*given[comm.rank], op=op, output_dtype=dtype)
                assert_array_equal(bits(part), np.split(expected, size)[comm.rank])

    run_ranks(size, body)


@on_ranks(2)
def test_quant_all_reduce_takes_raw_bytes_strides_and_paired_scales(comm):
    given = [random_operand(rank, (4, 128), "e4m3", "e8m0", 32) for rank in range(2)]
    x, scales = given[comm.rank]
    expected = oracle(given, 32, "sum", "bfloat16")
    out = np.zeros((128, 4), "bfloat16").T
    raw = (np.asfortranarray(x.view("u1")), np.asfortranarray(scales.view("u1")))
    assert comm.quant_all_reduce(*raw, format="mxfp8", out=out) is out
    assert_array_equal(bits(out), expected)
    paired = comm.quant_all_reduce(x, scales.reshape(4, 2, 2), output_dtype="bf16")
    assert_array_equal(bits(paired), expected)

    for arguments, keywords, text in [
        (raw, {}, "raw bytes, so the format must be given"),
        ((x, scales[:, :3]), {}, r"scales has the shape \(4, 3\), and x \(4, 128\)"),
        ((x, scales.T.reshape(2, 8)), {}, r"\(2, 8\).*\(4, 1\) for groups of 128 or \(4, 4\)"),
        ((x, scales), {"format": "mxfp8_e5m2"}, "x is of float8_e4m3fn, and the format has e5m2"),
        ((x.astype("f"), scales), {}, "x is of float32; choose int8"),
        ((x, scales), {"op": "avg"}, "choose sum, max, min"),
        ((x, scales), {"output_dtype": "int32"}, "choose float32"),
        ((x, scales), {"output_dtype": "float32", "out": out}, "out is of bfloat16"),
    ]:
        with pytest.raises(xfer.ArgumentError, match=text):
            comm.quant_all_reduce(*arguments, **keywords)


@on_ranks(2)
def test_ascends_operator_finds_its_group_and_checks_its_size(comm):
    comm.name = "tp"
    for is_mxfp, scale, group in [(False, "fp32", 128), (True, "e8m0", 32)]:
        given = [random_operand(rank, (2, 256), "e5m2", scale, group) for rank in range(2)]
        for code, dtype in {0: "float32", 1: "float16", 27: "bfloat16"}.items():
            y = xfer.ascend.quant_all_reduce(*given[comm.rank], "tp", "sum", code, 2, is_mxfp)
            assert y.dtype == dtype
            assert_array_equal(bits(y), oracle(given, group, "sum", dtype))
    for keywords, text in [
        ({"world_size": 4}, "world_size is 4, and the group has 2 ranks"),
        ({"world_size": 2, "output_dtype": 2}, "27 .bfloat16"),
        ({"world_size": 2, "group": "dp"}, "no communicator is named 'dp'; choose 'tp'"),
        ({"world_size": 2}, "the format has fp32"),
    ]:
        with pytest.raises(xfer.ArgumentError, match=text):
            xfer.ascend.quant_all_reduce(*given[comm.rank], **keywords)


@on_ranks(2)
def test_ascends_operator_ignores_other_keywords_and_takes_the_type_of_raw_bytes(comm):
    given = [xfer.quantize(normal(rank, (2, 256)), "hif8") for rank in range(2)]
    expected = sum(xfer.dequantize(*each, "hif8") for each in given)
    call = functools.partial(
        xfer.ascend.quant_all_reduce, *given[comm.rank], output_dtype=0, world_size=2
    )
    for x_dtype in (34, "hifloat8", "hif8"):
        assert_array_equal(call(x_dtype=x_dtype, testcase_name="any", x_format="ND"), expected)
    for keywords, text in [
        ({}, "x_dtype must name their type"),
        ({"x_dtype": 290}, "34 .hifloat8"),
        ({"x_dtype": 34, "hcom": "tp"}, "hcom is torch_npu's keyword"),
    ]:
        with pytest.raises(xfer.ArgumentError, match=text):
            call(**keywords)
    with pytest.raises(xfer.ArgumentError, match="x is of int8, and the format has hif8"):
        xfer.ascend.quant_all_reduce(*xfer.quantize(expected), world_size=2, x_dtype=34)


def normal(seed, shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


@pytest.mark.parametrize("shape", [(3, 256), (2, 3, 45), (1,), (129,), (0, 128), (2, 0)])
@pytest.mark.parametrize("name", NAMES)
def test_each_row_is_quantized_as_if_it_were_alone(name, shape):
    a = normal(0, shape) * 100 ** normal(1, (*shape[:-1], 1))
    q, scales = xfer.quantize(np.asfortranarray(a), name)
    back = xfer.dequantize(q, scales, name, out=np.empty_like(a))
    for row in np.ndindex(shape[:-1]):
        alone = xfer.quantize(a[row], name)
        assert_array_equal(bits(q[row]), bits(alone[0]))
        assert_array_equal(bits(scales[row]), bits(alone[1]))
        assert np.all(
            abs(back[row] - a[row]) <= abs(a[row]).max(initial=0) / (4 if name.endswith("4") else 8)
        )


@pytest.mark.parametrize("shape", [(3, 256), (2, 3, 45), (1,), (129,), (0, 128), (2, 0)])
def test_nvfp4_has_one_tensor_scale_and_groups_within_each_row(shape):
    a = normal(0, shape) * 10 ** normal(1, (*shape[:-1], 1))
    q, (groups, tensor) = xfer.quantize(np.asfortranarray(a), "nvfp4")
    assert (groups.dtype, groups.shape) == ("float8_e4m3fn", (*shape[:-1], -(-shape[-1] // 16)))
    assert tensor == abs(a).max(initial=0) / np.float32(2688)
    codes = np.stack([q & 15, q >> 4], -1).reshape(*q.shape[:-1], 2 * q.shape[-1])
    elements = codes[..., : shape[-1]].view("float4_e2m1fn")
    back = xfer.dequantize(q, (groups, tensor), out=np.empty_like(a))
    assert_array_equal(back, terms(elements, tensor * groups.astype("f"), 16))
    assert_array_equal(xfer.dequantize(elements, (groups, float(tensor))), back)
    assert np.all(abs(back - a) <= abs(a).max(-1, initial=0, keepdims=True) / 4)


def test_wrong_nvfp4_scales_are_named():
    q, (groups, tensor) = xfer.quantize(normal(0, (2, 32)), "nvfp4")
    for text, scales, name in [
        ("two levels of scales", groups, None),
        ("only nvfp4 has", (groups, tensor), "mxfp4"),
        ("3 parts", (groups, tensor, tensor), None),
        ("make it float32", (groups, tensor.astype("d")), None),
        (r"pass one, or \(2, 1\)", (groups, np.ones(3, "f")), None),
    ]:
        with pytest.raises(xfer.ArgumentError, match=text):
            xfer.dequantize(q, scales, name)


def test_quantized_arrays_have_the_types_of_ml_dtypes():
    a = normal(1, (4, 128)).astype("bfloat16")
    q, scales = xfer.quantize(a, "mxfp8")
    assert (q.dtype, scales.dtype, scales.shape) == ("float8_e4m3fn", "float8_e8m0fnu", (4, 4))
    scaled = a.astype("f") / np.repeat(scales.astype("f"), 32, -1)
    assert_array_equal(bits(q), bits(scaled.astype(q.dtype)))
    assert_array_equal(xfer.dequantize(x=q, scales=scales), terms(q, scales, 32))
    assert xfer.dequantize(q, scales, "mxfp8", dtype="float16").dtype == "float16"
    assert xfer.quantize(a, xfer.Format("int4", "e8m0", 32))[0].shape == (4, 64)


def test_options_reach_the_quantizer():
    a = normal(2, (2, 200))
    plain = xfer.dequantize(*xfer.quantize(a, "int4"), "int4")
    residual = np.zeros_like(a)
    xfer.quantize(a, xfer.Compression("int4", residual=residual))
    assert_array_equal(residual, a - plain)
    draws = [
        xfer.quantize(a, xfer.Compression(rounding="stochastic", seed=seed))[0]
        for seed in (1, 1, 2)
    ]
    assert (draws[0] == draws[1]).all()
    assert (draws[0] != draws[2]).any()
    with pytest.raises(xfer.ArgumentError, match="quantize: 'up' is not a valid rounding"):
        xfer.quantize(a, xfer.Compression(rounding="up"))


@pytest.mark.parametrize("shape", [(2, 256), (200,)])
def test_a_rotation_is_undone(shape):
    a, how = normal(3, shape), xfer.Compression(rotation="hadamard")
    q, scales = xfer.quantize(a, how)
    assert (q != xfer.quantize(a)[0]).any()
    assert abs(xfer.dequantize(q, scales, how) - a).max() < 0.05
    with pytest.raises(xfer.ArgumentError, match="rows of whole groups"):
        xfer.quantize(normal(3, (2, 200)), how)


@pytest.mark.parametrize("name", ["int8", "mxfp4"])
@on_ranks(2)
def test_compressed_collectives_deliver_the_quantized_values(comm, name):
    given = [normal(rank, (4, 128)) for rank in range(2)]
    lossy = [xfer.dequantize(*xfer.quantize(a, name), name) for a in given]
    own, rank = given[comm.rank], comm.rank
    assert_array_equal(comm.all_reduce(own.copy(), compress=name), sum(lossy))
    assert_array_equal(comm.reduce_scatter(own, compress=name), np.split(sum(lossy), 2)[rank])
    assert_array_equal(comm.all_gather(own, compress=name), np.concatenate(lossy))
    assert_array_equal(comm.broadcast(own.copy(), 1, compress=name), lossy[1])
    exchanged = np.concatenate([np.split(each, 2)[rank] for each in lossy])
    assert_array_equal(comm.all_to_all(own, compress=name), exchanged)
    assert_array_equal(
        comm.all_to_all(own, send_counts=[2, 2], recv_counts=[2, 2], compress=name), exchanged
    )

    how = xfer.Compression(name, residual=np.zeros_like(own))
    total = sum(comm.all_reduce(own.copy(), "avg", compress=how) for _ in range(100))
    once = abs(sum(lossy) - sum(given)).max() / 2
    assert abs(total / 100 - sum(given) / 2).max() < once / 20
