"""Quantized formats, and the options for encoding into them."""

import functools
import operator
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from xfer import _native
from xfer._dtypes import CODES, NAMES
from xfer._errors import Error, choose
from xfer._operands import Array, Operand

_ELEMENTS = {name: CODES[name] for name in ("int8", "int4", "e2m1", "e4m3", "e5m2", "hif8")}
_SCALES = {name: CODES[name] for name in ("fp32", "e8m0")}


@dataclass(frozen=True)
class Format:
    """A quantized format, for combinations that have no name. Every combination is valid.

    The format "nvfp4" is `Format("e2m1", "e4m3", 16)`. No other has those scales or groups.
    """

    element: str  # int8, int4, e2m1, e4m3, e5m2 or hif8.
    scale: str  # fp32 or e8m0.
    group_size: int  # 128 or 32.


NVFP4 = Format("e2m1", "e4m3", 16)


@dataclass(frozen=True, eq=False)
class Compression:
    """A quantized format, and options for encoding into it.

    Wherever a Compression is accepted, you can pass only a format to get the default options.

    `residual` turns on error feedback. It is a float32 array with one element for each input
    element. Start it as zeros, and pass the same array to every call. With stochastic rounding, use
    a different `seed` for each call.
    """

    format: str | Format = "int8"  # The format of the elements and the scales.
    _: KW_ONLY
    rounding: Literal["nearest", "stochastic"] = "nearest"  # How elements are rounded.
    scale_rule: Literal["up", "ocp"] = "up"  # For e8m0 scales. "ocp" may clip the largest values.
    rotation: Literal["none", "hadamard"] = "none"  # "hadamard" spreads an outlier over its group.
    seed: int = 0  # The seed for stochastic rounding.
    residual: Array | None = None  # The rounding error left by earlier calls.


# The values that `compress` accepts: a format's name, a Format, or a Compression.
CompressionLike = str | Format | Compression


@functools.lru_cache(maxsize=64)
def format_of(format: str | Format) -> Format:
    if isinstance(format, str):
        try:
            element, scale, group_size = _native.format_from_name(format)
        except Error as error:
            raise ValueError(str(error).removeprefix("xfer_quant_from_name: ")) from None
        return Format(NAMES[element], NAMES[scale], group_size)
    if not isinstance(format, Format):
        raise TypeError(f"{format!r} is no format; pass a name such as 'int8', or a Format")
    if format == NVFP4:
        return format
    choose("element", format.element, _ELEMENTS)
    choose("scale", format.scale, _SCALES)
    if format.group_size not in (128, 32):
        raise ValueError(f"the group size is {format.group_size}; choose 128 or 32")
    return format


def compression_of(how: CompressionLike) -> Compression:
    return how if isinstance(how, Compression) else Compression(how)


def residual_of(how: Compression) -> Operand | None:
    if how.residual is None:
        return None
    residual = Operand("the residual", how.residual, writes=True)
    if residual.element.name != "float32":
        raise TypeError(f"the residual is of {residual.element.name}; make it float32")
    return residual


def for_library(how: Compression, residual: Operand | None = None) -> _native.Compression:
    format = format_of(how.format)
    return _native.Compression(
        (CODES[format.element], CODES[format.scale], format.group_size),
        choose("rounding", how.rounding, {"nearest": 0, "stochastic": 1}),
        choose("scale rule", how.scale_rule, {"up": 0, "ocp": 1}),
        choose("rotation", how.rotation, {"none": 0, "hadamard": 1}),
        operator.index(how.seed) % (1 << 64),
        residual.address if residual else 0,
        residual.count if residual else 0,
    )


def for_collective(compress: CompressionLike | None, floats: Operand) -> _native.Compression | None:
    if compress is None:
        return None
    require_floats(floats)
    how = compression_of(compress)
    residual = residual_of(how)
    if residual and residual.strides:
        raise ValueError("the residual of a collective must be contiguous")
    return for_library(how, residual)


def require_floats(operand: Operand) -> None:
    if operand.element.name not in ("float32", "float16", "bfloat16"):
        raise TypeError(
            f"{operand.name} is of {operand.element.name}; choose float32, float16 or bfloat16"
        )
