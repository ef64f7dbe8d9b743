"""Registered memory, its local views, and its descriptors for peers."""

import builtins
import dataclasses
import operator
import struct
from typing import Literal, Self

import torch

_DESCRIPTOR = struct.Struct("<8s32sQQ")  # The handle follows.
_MAGIC = b"xfer-rb1"


def _subrange(size: int, offset: int | None, length: int | None) -> tuple[int, int]:
    offset = operator.index(offset or 0)
    length = size - offset if length is None else operator.index(length)
    if offset < 0 or length < 0 or offset + length > size:
        raise ValueError(f"{length} bytes at offset {offset} are outside a range of {size} bytes")
    return offset, length


def _sliced(size: int, key: slice) -> tuple[int, int]:
    if not isinstance(key, slice):
        raise TypeError("index a byte range with a slice, such as [a:b]")
    start, stop, step = key.indices(size)
    if step != 1:
        raise ValueError("a byte range has no step")
    return start, max(stop - start, 0)


@dataclasses.dataclass(frozen=True)
class XferRemoteBuffer:
    """A byte range of a peer's registered memory. Whoever has it can write all of that memory."""

    peer_id: str  # The transport that registered the memory.
    offset: int  # From the start of the registered memory.
    length: int  # In bytes.
    handle: bytes = dataclasses.field(repr=False)  # Of the peer's Endpoint.

    def serialize(self) -> bytes:
        """Returns bytes for a peer's `deserialize`."""
        fields = self.peer_id.encode(), self.offset, self.length
        return _DESCRIPTOR.pack(_MAGIC, *fields) + self.handle

    @classmethod
    def deserialize(cls, data: bytes) -> Self:
        """Reads what `serialize` has returned."""
        if not isinstance(data, bytes):
            raise TypeError(f"the descriptor is a {type(data).__name__}; pass bytes")
        if len(data) <= _DESCRIPTOR.size or not data.startswith(_MAGIC):
            raise ValueError("the bytes do not come from the xfer transport")
        _, peer_id, offset, length = _DESCRIPTOR.unpack_from(data)
        return cls(peer_id.decode(), offset, length, data[_DESCRIPTOR.size :])

    def slice(self, offset: int | None = None, length: int | None = None) -> Self:
        """Returns the descriptor of a part of this range."""
        offset, length = _subrange(self.length, offset, length)
        return dataclasses.replace(self, offset=self.offset + offset, length=length)

    def __getitem__(self, key: builtins.slice) -> Self:
        """Like `slice`, with Python's syntax."""
        return self.slice(*_sliced(self.length, key))


class Memory:
    """A registered tensor."""

    def __init__(self, tensor: torch.Tensor, raw: torch.Tensor, whole: XferRemoteBuffer) -> None:
        self.whole = whole
        self.address = tensor.data_ptr()
        self._tensors: tuple[torch.Tensor, torch.Tensor] | None = tensor, raw

    @property
    def is_registered(self) -> bool:
        return self._tensors is not None

    def raw(self) -> torch.Tensor:
        """Returns the tensor's bytes, after checking that they are still those registered."""
        if self._tensors is None:
            raise RuntimeError("the memory has been unregistered")
        tensor, raw = self._tensors
        if (tensor.data_ptr(), tensor.nbytes) != (self.address, self.whole.length):
            raise RuntimeError("the registered tensor was resized, or its storage was replaced")
        return raw

    def release(self) -> None:
        self._tensors = None

    def to_view(self, offset: int | None = None, length: int | None = None) -> "View":
        return View(self, 0, self.whole.length).slice(offset, length)

    def to_mutable_view(
        self, offset: int | None = None, length: int | None = None
    ) -> "MutableView":
        return MutableView(self, 0, self.whole.length).slice(offset, length)

    def to_remote_buffer(self, *, timeout: float | None = None) -> XferRemoteBuffer:
        self.raw()
        return self.whole


@dataclasses.dataclass(frozen=True)
class View:
    """A byte range of registered memory, as the source of a write."""

    memory: Memory
    offset: int
    length: int

    def size(self) -> int:
        return self.length

    def slice(self, offset: int | None = None, length: int | None = None) -> Self:
        self.memory.raw()
        offset, length = _subrange(self.length, offset, length)
        return type(self)(self.memory, self.offset + offset, length)

    def __getitem__(self, key: builtins.slice) -> Self:
        return self.slice(*_sliced(self.length, key))


class MutableView(View):
    """One that a read may also fill."""

    @property
    def writable(self) -> Literal[True]:
        return True
