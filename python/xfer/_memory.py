"""Memory that peers read without a copy, and copies between kinds of memory."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from xfer import _native
from xfer._device_array import DeviceArray
from xfer._dtypes import element_of, is_torch_dtype, numpy_dtype
from xfer._errors import checked
from xfer._operands import Array, Bytes, Operand

_HOST = -1


def device_count() -> int:
    """How many devices this process has, of the type that XFER_DEVICE_TYPE chooses."""
    return _native.device_count()


@checked
def device_name(device: int) -> str:
    """Such as "emulated device 3"."""
    return _native.device_name(device)


@overload
def empty(shape: int | Sequence[int], dtype: object = ..., *, device: int) -> DeviceArray: ...
@overload
def empty(
    shape: int | Sequence[int],
    dtype: str | type | np.dtype[Any] = ...,
    device: Literal["cpu"] | None = ...,
) -> NDArray[Any]: ...
@overload
def empty(
    shape: int | Sequence[int], dtype: Any = ..., device: int | Literal["cpu"] | None = ...
) -> Any: ...
@checked
def empty(
    shape: int | Sequence[int], dtype: Any = "float32", device: int | Literal["cpu"] | None = None
) -> Any:
    """An array that ranks on this host read in place. Making one is slow, so keep it.

    On the host it is a NumPy array, or a tensor if `dtype` is torch's. With a device's number it
    is a DeviceArray. Its memory is freed with its last view. A forked child shares a host array
    with its parent, and keeps it even if the parent drops it.
    """
    shape = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    nbytes = math.prod(shape) * element_of(dtype).itemsize
    if min(shape, default=0) < 0 or nbytes >= 1 << 63:
        raise ValueError(f"the shape {shape} is negative or too large")
    if device is not None and str(device) not in ("cpu", str(_HOST)):
        if isinstance(device, str) or not hasattr(device, "__index__"):
            raise ValueError(f"{device!r} is no device; choose None, 'cpu' or a number")
        return DeviceArray(shape, numpy_dtype(dtype), operator.index(device))

    memory = _native.Memory(max(nbytes, 1), _HOST)
    raw = np.asarray(Bytes(memory, memory.address, (nbytes,), 1))
    if not is_torch_dtype(dtype):
        return raw.view(numpy_dtype(dtype)).reshape(shape)
    torch = sys.modules["torch"]
    if nbytes == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(raw, dtype=dtype).view(shape)


@checked
def copy(destination: Array, source: Array) -> None:
    """Copies between arrays of one shape and type, of any libraries, in any kinds of memory."""
    to, given = Operand("destination", destination, writes=True), Operand("source", source)
    if (to.shape, to.element) != (given.shape, given.element):
        raise ValueError(
            f"destination is {to.shape} of {to.element.name}, "
            f"and source {given.shape} of {given.element.name}"
        )
    if not (to.on_device or given.on_device):
        to.items()[...] = given.items()
        return
    given.stage().keep_apart(to.stage(reads=False), None)
    _native.memcpy(to.address, given.address, to.nbytes)
    to.finish()
