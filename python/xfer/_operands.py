"""Turns users' arrays into the contiguous memory that the library takes."""

import math
import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from xfer import _cuda, _native
from xfer._device_array import DeviceArray
from xfer._dtypes import Element, element_of, numpy_dtype
from xfer._errors import Error
from xfer._posting import require_turn
from xfer._streams import QUEUEING, AnyThread

Shape = tuple[int, ...]

# Faulting in a large result by small pages takes longer than the call that fills it. NumPy asks for
# huge pages from this size on, and torch does not.
_HUGE_PAGES_FROM = 4 << 20


class Array(Protocol):
    """A NumPy array, a torch tensor on the CPU or a CUDA GPU, or a DeviceArray."""

    @property
    def shape(self) -> Sequence[int]:
        """The length of each axis."""

    @property
    def dtype(self) -> Any:
        """The element type, as a type of the array's own library."""


A = TypeVar("A", bound=Array)


class RawMemoryView:
    """Presents memory to NumPy as opaque items, and keeps the memory's owner alive."""

    def __init__(
        self, owner: object, address: int, shape: Shape, itemsize: int, strides: Shape | None = None
    ) -> None:
        self.owner = owner
        # NumPy copies integers much faster than void items.
        kind = "u" if itemsize in (1, 2, 4, 8) else "V"
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": f"={kind}{itemsize}",
        }


class Operand:
    """An array argument of one call. `count` is in the library's elements.

    If the array is not contiguous, stage() points `address` at a contiguous temporary buffer, and
    finish() copies that buffer back to the array.
    """

    __slots__ = (
        "_stand_in",
        "address",
        "array",
        "count",
        "device",
        "element",
        "name",
        "shape",
        "strides",
    )

    def __init__(self, name: str, array: Any, *, writes: bool = False) -> None:
        self.name = name
        self.strides: Shape | None = None  # In bytes; None if it is contiguous.
        self.device: int | None = None  # None on the host.
        self._stand_in: tuple[Any, Any] | None = None
        if isinstance(array, np.ndarray):
            if writes and not array.flags.writeable:
                raise ValueError(f"{name} is read-only")
            self.element: Element = element_of(array.dtype)
            self.address: int = _native.address_of(array)
            if not array.flags.c_contiguous:
                self.strides = array.strides
        elif isinstance(array, DeviceArray):
            self.element, self.address = element_of(array.dtype), array.data_ptr()
            self.device = array.device
        else:
            array = _plain_tensor(name, array, writes)
            self.element, self.address = element_of(array.dtype), array.data_ptr()
            if array.is_cuda:
                self.device = array.device.index
            if not array.is_contiguous():
                self.strides = tuple(step * self.element.itemsize for step in array.stride())
        self.array = array
        self.shape: Shape = tuple(array.shape)
        self.count = math.prod(self.shape) * self.element.lanes
        if writes and self.strides and _overlaps_itself(self):
            raise ValueError(
                f"{name} has elements that share memory, as after a broadcast or expand"
            )

    @property
    def on_device(self) -> bool:
        return self.device is not None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.itemsize

    def items(self) -> NDArray[Any]:
        """Returns a NumPy view of a host array of any library and type. Call before stage()."""
        if self.count == 0:
            return np.empty(self.shape, f"V{self.element.itemsize}")
        itemsize = self.element.itemsize
        return np.asarray(
            RawMemoryView(self.array, self.address, self.shape, itemsize, self.strides)
        )

    def stage(self, *, reads: bool = True, width: int | None = None) -> "Operand":
        """Makes `address` point at contiguous memory. Pads the last axis with zeros to `width`."""
        if AnyThread.has_queued and (gpu := QUEUEING.device) is not None:
            # Nothing would order the use of other memory with the stream, or keep it alive.
            if self.device != gpu:
                place = "the host" if self.device is None else f"cuda:{self.device}"
                raise ValueError(f"{self.name} is on {place}, and the call's stream on cuda:{gpu}")
        elif self.device is not None:
            _cuda.follow_current_stream(self.device)
        pads = width is not None and width != self.shape[-1]
        if (self.strides is None and not pads) or self.count == 0:
            return self
        if isinstance(self.array, DeviceArray):
            raise ValueError(f"on a device, the rows of {self.name} must hold whole groups")
        require_turn()
        shape = (*self.shape[:-1], width) if width is not None and pads else self.shape
        if self.on_device:
            home = _raw(self.array)
            whole = home.new_zeros(shape) if pads else home.new_empty(shape)
            self.address = whole.data_ptr()
        else:
            home = self.items()
            whole = np.zeros(shape, home.dtype) if pads else np.empty(shape, home.dtype)
            self.address = _native.address_of(whole)
        part = whole[..., : self.shape[-1]] if pads else whole
        if reads:
            part[...] = home
        self._stand_in = (home, part)
        self.count = math.prod(shape) * self.element.lanes
        return self

    @property
    def is_staged(self) -> bool:
        return self._stand_in is not None

    def finish(self) -> None:
        if self._stand_in is not None:
            home, part = self._stand_in
            home[...] = part
            if self.device is not None and QUEUEING.device is None:
                _cuda.current_stream(self.device).synchronize()

    def keep_apart(self, result: "Operand", part: int | None) -> None:
        """Copies this operand if it overlaps `result`.

        No copy is made for the in-place form, in which the shorter of the two is part number `part`
        of the longer.
        """
        unit = self.element.itemsize // self.element.lanes
        short, long = (self, result) if self.count <= result.count else (result, self)
        offset = short.address - long.address
        if (
            not -short.count * unit < offset < long.count * unit
            or short.count == 0
            or isinstance(self.array, DeviceArray)
        ):
            return
        if part is not None and offset == (
            0 if short.count == long.count else part * short.count * unit
        ):
            return
        require_turn()
        if self.on_device:
            clone = _raw(self.array).clone()
            self._stand_in, self.address = (clone, clone), clone.data_ptr()
        else:
            copy = self.items().copy()
            self._stand_in, self.address = (copy, copy), _native.address_of(copy)

    def make_like(self, shape: Shape, element: Element) -> Any:
        """Returns a new array of the same library, on the same device or on the host."""
        if isinstance(self.array, (np.ndarray, DeviceArray)):
            dtype = self.array.dtype if element == self.element else numpy_dtype(element.name)
            if isinstance(self.array, DeviceArray):
                try:
                    return DeviceArray(shape, dtype, self.array.device)
                except Error as error:
                    # Raise a non-xfer error, so that a collective reports the rejected call to the
                    # other ranks.
                    raise MemoryError(str(error)) from None
            return np.empty(shape, dtype)
        torch = sys.modules["torch"]
        made = torch.empty(shape, dtype=getattr(torch, element.name), device=self.array.device)
        if (nbytes := math.prod(shape) * element.itemsize) >= _HUGE_PAGES_FROM and made.is_cpu:
            _native.advise_huge_pages(made.data_ptr(), nbytes)
        return made


def _raw(tensor: Any) -> Any:
    """Returns an integer view, which torch can copy whatever the type and autograd ignores."""
    torch, size = sys.modules["torch"], tensor.element_size()
    if size not in (1, 2, 4, 8):
        return tensor.data
    return tensor.data.view(getattr(torch, f"int{8 * size}"))


def _plain_tensor(name: str, tensor: Any, writes: bool) -> Any:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}; "
            "pass a NumPy array, a torch tensor or a DeviceArray"
        )
    if type(tensor) is not torch.Tensor:
        if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
            require_turn()
            tensor = tensor.trigger_wait()
        elif hasattr(tensor, "__tensor_flatten__"):
            raise TypeError(f"{name} is a {type(tensor).__name__}; pass the tensor that it wraps")
    is_dense = tensor.layout is torch.strided and not tensor.is_quantized
    if not (is_dense and (tensor.is_cpu or tensor.is_cuda)):
        raise TypeError(
            f"{name} is a {tensor.type()} on {tensor.device}; pass a dense CPU or CUDA tensor"
        )
    if tensor.is_cuda and not _cuda.is_cuda(tensor.device.index):
        raise TypeError(
            f"{name} is on {tensor.device}, and xfer has {_native.device_name(0)}; "
            "XFER_DEVICE_TYPE=cuda says why"
        )
    if tensor.is_conj() or tensor.is_neg():
        if writes:
            raise ValueError(f"{name} is a lazy conjugate; pass the result of resolve_conj()")
        require_turn()
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor


def _overlaps_itself(operand: Operand) -> bool:
    """Whether elements share memory. Exact for layouts from slicing, transposing and reshaping."""
    reach = operand.element.itemsize
    for step, length in sorted(zip(map(abs, operand.strides or ()), operand.shape, strict=True)):
        if length > 1 and step < reach:
            return operand.count > 0
        reach += step * (length - 1)
    return False


def as_array(value: Any) -> Any:
    """Returns an array view of a bytes-like value, and any other value unchanged."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return np.asarray(memoryview(value))
    return value


def source(name: str, array: Any) -> Operand:
    return Operand(name, array).stage()


def output(
    out: Any, like: Operand, shapes: Sequence[Shape], element: Element | None = None
) -> Operand:
    """Checks that `out` has one of `shapes`. If `out` is None, allocates the first shape."""
    element = element or like.element
    if out is None:
        out = like.make_like(shapes[0], element)
    operand = Operand("out", out, writes=True)
    if operand.element != element:
        raise TypeError(f"out is of {operand.element.name}, and the result of {element.name}")
    if operand.shape not in shapes:
        raise ValueError(f"out has the shape {operand.shape}, and the result {shapes[0]}")
    return operand
