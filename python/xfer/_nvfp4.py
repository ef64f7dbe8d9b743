"""NVFP4's two levels of scales. The library takes them as one array, tensor scales first."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from xfer import _native
from xfer._device_array import DeviceArray
from xfer._dtypes import element_of
from xfer._operands import Operand, Shape, output
from xfer._posting import require_turn

TENSOR_SCALE_BYTES = 4
TENSOR_SPAN = 512  # In a compressed call, this many elements share a tensor scale.


class NVFP4Scales(NamedTuple):
    """The scales of an NVFP4 array. A value is its code times `tensor * groups`.

    A plain pair is accepted too, such as torchao's `(t.scale, t.per_tensor_scale)` if those scales
    are not swizzled.
    """

    groups: Any  # A float8_e4m3fn for each 16 elements along the last axis.
    tensor: Any  # One float32. The rows from `quant_dispatch` have one each, in a column.


def operands_of(scales: tuple[Any, ...]) -> tuple[Operand, Operand]:
    """Checks the scales of an input, and returns the groups' and the tensor's."""
    if len(scales) != 2:
        raise ValueError(f"scales has {len(scales)} parts; pass the groups' and the tensor's")
    groups, given = scales
    if given is None or isinstance(given, numbers.Real):  # For torchao, None means 1.
        given = np.array(1 if given is None else given, np.float32)
    tensor = Operand("the tensor scale", given)
    if tensor.element.name != "float32":
        raise TypeError(f"the tensor scale is of {tensor.element.name}; make it float32")
    return Operand("scales", groups).stage(), tensor.stage()


def _joined_like(groups: Operand, size: int) -> Operand:
    require_turn()
    return Operand("scales", groups.make_like((size,), element_of("uint8"))).stage(reads=False)


def _clear(made: Operand) -> None:
    if isinstance(made.array, DeviceArray):
        zeros = np.zeros(made.nbytes, np.uint8)
        _native.memcpy(made.address, _native.address_of(zeros), made.nbytes)
    else:
        made.array[...] = 0


def join(groups: Operand, tensor: Operand, rows: range | None = None) -> Operand:
    """Returns the library's array: for all groups, or for `rows` if each has a tensor scale."""
    if rows is None and tensor.count != 1:
        raise ValueError(f"there are {tensor.count} tensor scales, and this call takes one")
    first, width = 0 if rows is None else rows.start, groups.shape[-1]
    size = groups.nbytes if rows is None else len(rows) * width
    joined = _joined_like(groups, TENSOR_SCALE_BYTES + size)
    _native.memcpy(joined.address, tensor.address + first * TENSOR_SCALE_BYTES, TENSOR_SCALE_BYTES)
    _native.memcpy(joined.address + TENSOR_SCALE_BYTES, groups.address + first * width, size)
    return joined


class ScalesOutput:
    """The library's array for scales that it writes, and the arrays that they go to from there."""

    def __init__(
        self, out: Any, like: Operand, groups: Shape, tensor: Shape, *, is_partial: bool = False
    ) -> None:
        """With `is_partial`, the library leaves some rows alone. Without `out`, those are zeros."""
        given, keeps = (None, None) if out is None else out, is_partial and out is not None
        self._groups = output(given[0], like, [groups], element_of("e4m3")).stage(reads=keeps)
        self._tensor = output(given[1], like, [tensor], element_of("fp32")).stage(reads=keeps)
        self._joined = _joined_like(self._groups, self._tensor.nbytes + math.prod(groups))
        self.address = self._joined.address
        if keeps:
            for part, address in self._parts():
                _native.memcpy(address, part.address, part.nbytes)
        elif is_partial or self._groups.count == 0:
            _clear(self._joined)

    def _parts(self) -> list[tuple[Operand, int]]:
        return [(self._tensor, self.address), (self._groups, self.address + self._tensor.nbytes)]

    def finish(self) -> None:
        for part, address in self._parts():
            _native.memcpy(part.address, address, part.nbytes)
            part.finish()

    @property
    def array(self) -> NVFP4Scales:
        return NVFP4Scales(self._groups.array, self._tensor.array)
