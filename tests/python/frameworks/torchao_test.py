"""NVFP4 beside torchao, which implements it independently."""

import pytest
import torch
from ranks import run_ranks
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import xfer

TYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_same_bits(found, expected):
    integers = {2: torch.int16, 4: torch.int32}[found.element_size()]
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*(each.nan_to_num(0).view(integers) for each in (found, expected)))


def heavy_tailed(seed):
    torch.manual_seed(seed)
    return torch.distributions.StudentT(3.0).sample((64, 1024)) * torch.logspace(-5, 0, 64)[:, None]


def by_torchao(a):
    return NVFP4Tensor.to_nvfp4(a, per_tensor_scale=per_tensor_amax_to_scale(a.abs().max()))


@pytest.mark.parametrize("tensor_scale", [None, 1.0, 0.3, 1e-3 / 2688, 7e-39, 2e36])
def test_every_code_under_every_scale_decodes_as_in_torchao(tensor_scale):
    codes = torch.arange(256).to(torch.uint8).repeat(256, 1)
    scales = torch.arange(256).to(torch.uint8)[:, None].repeat(1, 32).view(torch.float8_e4m3fn)
    scale = None if tensor_scale is None else torch.tensor(tensor_scale)
    theirs = NVFP4Tensor(codes, scales, 16, torch.float32, scale)
    for dtype in TYPES:
        assert_same_bits(
            xfer.dequantize(codes, (scales, scale), dtype=dtype), theirs.dequantize(dtype)
        )


def test_torchao_decodes_what_xfer_encodes_and_encodes_nearly_the_same():
    a = heavy_tailed(0)
    x, scales = xfer.quantize(a, "nvfp4")
    own = xfer.dequantize(x, scales)
    assert_same_bits(NVFP4Tensor(x, scales.groups, 16, a.dtype, scales.tensor).dequantize(), own)

    theirs = by_torchao(a)
    assert scales.tensor == theirs.per_tensor_scale
    # torchao keeps a group's scale at 2^-6 or more, and multiplies by a reciprocal.
    is_normal = scales.groups.float() >= 2**-6
    assert 0.5 < is_normal.float().mean() < 1
    assert torch.equal(scales.groups.float()[is_normal], theirs.scale.float()[is_normal])
    differs = (own != theirs.dequantize()).view(64, -1, 16)[is_normal]
    assert differs.float().mean() < 1e-3
    assert (own - a).norm() <= (theirs.dequantize() - a).norm()


def test_torchaos_tensors_are_all_reduced():
    def body(comm):
        tensors = [by_torchao(heavy_tailed(rank) * 10**rank) for rank in range(comm.size)]
        own, (a, b, c) = tensors[comm.rank], (each.dequantize() for each in tensors)
        assert_same_bits(
            comm.quant_all_reduce(own.qdata, (own.scale, own.per_tensor_scale)), a + b + c
        )

    run_ranks(3, body, chunk_size="4K")
