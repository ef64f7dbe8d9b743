"""QuantAllReduce for code that was written for Ascend's operator."""

from xfer._collectives import QuantOp
from xfer._communicator import find_communicator
from xfer._formats import Format
from xfer._operands import A, Array, Operand
from xfer._quantized import element_type_of

__all__ = ["quant_all_reduce"]

_OUTPUT_TYPES = {0: "float32", 1: "float16", 27: "bfloat16"}


def quant_all_reduce(
    x: A,
    scales: Array,
    group: str = "",
    reduce_op: QuantOp = "sum",
    output_dtype: int = 1,
    world_size: int = 1,
    is_mxfp: bool = False,
) -> A:
    """`quant_all_reduce` on the communicator that `xfer.find_communicator(group)` gives.

    It must have `world_size` ranks. `output_dtype` is 0 for float32, 1 for float16 or 27 for
    bfloat16. The scales are float32 for groups of 128, or with `is_mxfp` E8M0 for groups of 32.
    """
    comm = find_communicator(group)

    def call() -> A:
        if world_size != comm.size:
            raise ValueError(f"world_size is {world_size}, and the group has {comm.size} ranks")
        if output_dtype not in _OUTPUT_TYPES:
            choices = ", ".join(f"{code} ({name})" for code, name in _OUTPUT_TYPES.items())
            raise ValueError(f"output_dtype is {output_dtype!r}; choose {choices}")
        element = element_type_of(Operand("x", x))
        format = Format(element, "e8m0", 32) if is_mxfp else Format(element, "fp32", 128)
        return comm.quant_all_reduce(x, scales, format, reduce_op, _OUTPUT_TYPES[output_dtype])

    return comm._collective("quant_all_reduce", call)
