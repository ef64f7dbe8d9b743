"""Quantized arrays: their shapes and types, and conversion to and from floats.

In Python, groups run along the last axis. In the library, they run through the flattened array. The
two agree if there is only one row, or if each row holds whole groups. Other arrays are padded
before they are passed to the library.
"""

import itertools
import math
from typing import Any

import numpy as np

from xfer import _native, _nvfp4
from xfer._dtypes import element_of
from xfer._errors import checked
from xfer._formats import (
    NVFP4,
    Compression,
    CompressionLike,
    Format,
    compression_of,
    for_library,
    format_of,
    require_floats,
    residual_of,
)
from xfer._nvfp4 import NVFP4Scales
from xfer._operands import A, Array, Operand, Shape, output
from xfer._posting import require_turn
from xfer._streams import QUEUEING, gpu_to_queue_on, run_queued

_RAW = "uint8"
_ELEMENTS = {
    "int8": "int8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "hifloat8": "hif8",
    "float4_e2m1fn_x2": "e2m1",
}
_UNPACKED = {"int4": "int4", "float4_e2m1fn": "e2m1"}  # ml_dtypes uses a byte per element.
_SCALES = {"float32": "fp32", "float8_e8m0fnu": "e8m0"}

Scales = Array | NVFP4Scales | tuple[Any, Any]


def _divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


def _per_byte(element: str) -> int:
    return 2 if element in _UNPACKED.values() else 1


def _require_axis(operand: Operand) -> None:
    if not operand.shape:
        raise ValueError(f"{operand.name} has no axis for its groups to run along")


def _padded_width(shape: Shape, format: Format) -> int:
    if math.prod(shape[:-1]) == 1:
        return shape[-1]
    return _divide_up(shape[-1], format.group_size) * format.group_size


def _require_whole_groups(how: Compression, shape: Shape, padded: int) -> None:
    # A rotation would spread a row's last values over its padding.
    if how.rotation != "none" and padded != shape[-1]:
        raise ValueError(f"a rotation needs one row, or rows of whole groups, and not {shape}")


def _fits(scales: Shape, shape: Shape, group_size: int) -> bool:
    groups = _divide_up(shape[-1], group_size)
    # Ascend's operator keeps MX scales in pairs.
    is_paired = group_size == 32 and groups % 2 == 0 and scales == (*shape[:-1], groups // 2, 2)
    return is_paired or scales == (*shape[:-1], groups)


def _pack(x: Operand) -> Operand:
    require_turn()
    if QUEUEING.device is not None:
        raise ValueError(f"on a stream, {x.name} must be packed two elements to a byte")
    nibbles = (x.array.numpy() if x.on_device else x.items()).view(np.uint8) & 15
    packed = nibbles[..., ::2].copy()
    packed[..., : x.shape[-1] // 2] |= nibbles[..., 1::2] << 4
    return Operand(x.name, packed)


def _type_of(operand: Operand, types: dict[str, str], stated: str | None) -> str:
    name = operand.element.name
    if name == _RAW and stated:
        return stated
    if name == _RAW:
        raise ValueError(f"{operand.name} holds raw bytes, so the format must be given")
    if name not in types:
        raise TypeError(f"{operand.name} is of {name}; choose {', '.join(types)} or {_RAW}")
    if stated not in (None, types[name]):
        raise TypeError(f"{operand.name} is of {name}, and the format has {stated} there")
    return types[name]


def element_type_of(x: Operand, stated: str | None = None) -> str:
    return _type_of(x, _ELEMENTS | _UNPACKED, stated)


class QuantizedOperands:
    """Quantized elements and their scales, checked to match. `shape` is the dequantized shape."""

    def __init__(
        self, x: Array, scales: Scales, format: str | Format | None, out: Any, *, pads: bool = True
    ) -> None:
        self.like = elements = Operand("x", x)
        stated = None if format is None else format_of(format)
        self.tensor_scales: Operand | None = None
        if isinstance(scales, tuple):
            if stated not in (None, NVFP4):
                raise TypeError("scales is a pair, which only nvfp4 has")
            stated, (self.scales, self.tensor_scales) = NVFP4, _nvfp4.operands_of(scales)
        else:
            self.scales = Operand("scales", scales).stage()
            if stated == NVFP4 or self.scales.element.name == "float8_e4m3fn":
                raise TypeError("nvfp4 has two levels of scales; pass (group scales, tensor scale)")
        _require_axis(elements)
        element = element_type_of(elements, stated.element if stated else None)
        types = {"float8_e4m3fn": "e4m3"} if stated == NVFP4 else _SCALES
        scale = _type_of(self.scales, types, stated.scale if stated else None)

        *rows, width = elements.shape
        if elements.element.name in _UNPACKED:
            elements = _pack(elements)
        elif _per_byte(element) == 2:
            # Only the shape of `out` shows whether the last nibble of each row is padding.
            width = 2 * width - (tuple(getattr(out, "shape", ()))[-1:] == (2 * width - 1,))
        self.shape: Shape = (*rows, width)

        sizes = [stated.group_size] if stated else [128, 32]
        fitting = [size for size in sizes if _fits(self.scales.shape, self.shape, size)]
        if not fitting:
            needs = (f"{(*rows, _divide_up(width, size))} for groups of {size}" for size in sizes)
            raise ValueError(
                f"scales has the shape {self.scales.shape}, and x {self.like.shape}, "
                f"which needs {' or '.join(needs)}"
            )
        self.format = Format(element, scale, fitting[0])
        self.width = _padded_width(self.shape, self.format) if pads else width
        self.elements = elements.stage(width=_divide_up(self.width, _per_byte(element)))

    def output(self, out: Any, dtype: Any, shapes: list[Shape]) -> Operand:
        if dtype is None:
            dtype = "float32" if out is None else Operand("out", out).array.dtype
        floats = output(out, self.like, shapes, element_of(dtype))
        require_floats(floats)
        return floats.stage(reads=False, width=self.width if self.width != self.shape[-1] else None)

    def scales_address(self) -> int:
        if self.tensor_scales is None:
            return self.scales.address
        self._joined = _nvfp4.join(self.scales, self.tensor_scales)
        return self._joined.address

    def arguments(self, floats: Operand) -> tuple[int, int, int, int, int]:
        """Returns the leading arguments of the library's calls that dequantize."""
        addresses = (self.elements.address, self.scales_address(), floats.address)
        return (*addresses, floats.count, floats.element.code)

    def for_library(self) -> _native.Compression:
        return for_library(Compression(self.format))


@checked
def quantize(a: A, format: CompressionLike = "int8") -> tuple[A, Any]:
    """Quantizes `a` in groups along its last axis, and returns the elements and the scales.

    Both are the same kind of array as `a`. 4-bit elements are packed two per uint8, low nibble
    first. HiFloat8 elements are also returned as uint8. The scales of nvfp4 are an NVFP4Scales.
    """
    if QUEUEING.is_on and (gpu := gpu_to_queue_on(a)) is not None:
        return run_queued(gpu, quantize, a, format)
    floats = Operand("a", a)
    require_floats(floats)
    _require_axis(floats)
    how = compression_of(format)
    found = format_of(how.format)
    element, scale, group_size = found.element, found.scale, found.group_size
    *rows, width = floats.shape
    padded = _padded_width(floats.shape, found)
    _require_whole_groups(how, floats.shape, padded)

    name = _RAW if element in ("int4", "e2m1", "hif8") else element
    per_byte = _per_byte(element)
    x = output(None, floats, [(*rows, _divide_up(width, per_byte))], element_of(name))
    groups = (*rows, _divide_up(width, group_size))
    scales = (
        _nvfp4.ScalesOutput(None, floats, groups, ())
        if found == NVFP4
        else output(None, floats, [groups], element_of(scale))
    )
    if residual := residual_of(how):
        if residual.shape != floats.shape:
            raise ValueError(f"the residual has the shape {residual.shape}, and a {floats.shape}")
        residual.stage(width=padded)
    floats.stage(width=padded)
    x.stage(reads=False, width=_divide_up(padded, per_byte))
    _native.quantize(
        floats.address,
        x.address,
        scales.address,
        floats.count,
        floats.element.code,
        for_library(how, residual),
    )
    x.finish()
    scales.finish()
    if residual:
        residual.finish()
    return x.array, scales.array


def _dequantize_tensors(
    given: QuantizedOperands, scales: Operand, floats: Operand, how: _native.Compression
) -> None:
    """Dequantizes NVFP4 rows that have a tensor scale each, one run of equal scales at a time."""
    if scales.shape != (*given.shape[:-1], 1):
        raise ValueError(
            f"the tensor scale has the shape {scales.shape}; "
            f"pass one, or {(*given.shape[:-1], 1)} for one in each row"
        )
    if QUEUEING.device is not None:
        raise ValueError("on a stream, nvfp4 must have one tensor scale")
    bits = np.empty(scales.count, np.uint32)
    _native.memcpy(_native.address_of(bits), scales.address, scales.nbytes)
    starts = [0, *(np.flatnonzero(bits[1:] != bits[:-1]) + 1).tolist(), scales.count]
    for first, end in itertools.pairwise(starts if scales.count else []):
        joined = _nvfp4.join(given.scales, scales, range(first, end))
        _native.dequantize(
            given.elements.address + first * given.width // 2,
            joined.address,
            floats.address + first * given.width * floats.element.itemsize,
            (end - first) * given.width,
            floats.element.code,
            how,
        )


@checked
def dequantize(
    x: A,
    scales: Scales,
    format: CompressionLike | None = None,
    dtype: Any = None,
    *,
    out: A | None = None,
) -> A:
    """Converts quantized elements and their scales back to floats of type `dtype`.

    `dtype` defaults to the type of `out`, or to float32 without `out`. The format is inferred from
    the types and shapes of `x` and `scales`. Pass `format` if either is uint8, or if the data was
    rotated.
    """
    if QUEUEING.is_on and (gpu := gpu_to_queue_on(x, scales, out)) is not None:
        return run_queued(gpu, lambda: dequantize(x, scales, format, dtype, out=out))
    how = None if format is None else compression_of(format)
    given = QuantizedOperands(x, scales, how.format if how else None, out)
    if how:
        _require_whole_groups(how, given.shape, given.width)
    floats = given.output(out, dtype, [given.shape])
    options = for_library(how) if how else given.for_library()
    if given.tensor_scales is None or given.tensor_scales.count == 1:
        _native.dequantize(*given.arguments(floats), options)
    else:
        _dequantize_tensors(given, given.tensor_scales, floats, options)
    floats.finish()
    result: A = floats.array
    return result
