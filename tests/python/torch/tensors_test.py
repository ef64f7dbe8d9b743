"""torch's tensors in the package's own calls."""

import numpy as np
import pytest
import torch
from ranks import on_ranks

import xfer


@pytest.mark.parametrize("name", ["int8", "e4m3", "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "hif8"])
@on_ranks(2)
def test_tensors_give_the_bits_that_arrays_do(comm, name):
    a = np.random.default_rng(comm.rank).normal(size=(256, 4)).astype("f").T
    expected = comm.quant_all_reduce(*xfer.quantize(a, name), name, output_dtype="bfloat16")
    q, scales = xfer.quantize(torch.from_numpy(a).requires_grad_(), name)
    y = comm.quant_all_reduce(q, scales, name, output_dtype=torch.bfloat16)
    assert y.dtype == torch.bfloat16
    assert y.view(torch.int16).tolist() == expected.view("i2").tolist()


@on_ranks(1)
def test_torchs_own_small_floats_tell_the_format(comm):
    x = torch.randn(2, 64).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1, 2], [0.5, 4]]).to(torch.float8_e8m0fnu)
    factors = scales.float().repeat_interleave(32, 1)
    assert torch.equal(comm.quant_all_reduce(x, scales), x.float() * factors)
    fp4 = torch.full([2, 32], 0x27, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert torch.equal(comm.quant_all_reduce(fp4, scales), torch.tensor([6.0, 1] * 32) * factors)


@on_ranks(2)
def test_empty_makes_tensors_and_a_lazy_conjugate_is_resolved(comm):
    tensor = xfer.empty((3, 5000), torch.bfloat16).fill_(1)
    assert tensor.data_ptr() % 4096 == 0
    assert (comm.all_reduce(tensor) == 2).all()

    conjugate = torch.tensor([1 + 2j]).conj()
    assert comm.all_gather(conjugate).tolist() == [1 - 2j] * 2
    assert comm.all_gather(conjugate.imag).tolist() == [-2] * 2
    with pytest.raises(xfer.ArgumentError, match="resolve_conj"):
        comm.all_reduce(conjugate)
