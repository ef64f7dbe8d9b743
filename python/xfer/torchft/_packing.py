"""Takes the large tensors out of a state dict, so that they can be read where they lie."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LEAST_APART = 16 << 10  # Bytes. A smaller tensor travels in the pickle, which saves a round trip.


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.buffers: list[Tensor] = []
        self._indices: dict[tuple[torch.device, int, int], int] = {}

    def persistent_id(self, obj: Any) -> Any:
        # A subclass, such as Parameter or DTensor, pickles itself by way of a plain tensor.
        if type(obj) is not Tensor or obj.layout is not torch.strided:
            return None
        if obj.is_quantized or obj.is_meta or obj.is_nested:
            return None
        dense = obj.detach().resolve_conj().resolve_neg()
        # Keep a layout such as channels_last. Fused optimizers need their state in the parameter's.
        if not dense.permute(
            sorted(range(dense.dim()), key=dense.stride, reverse=True)
        ).is_contiguous():
            dense = dense.contiguous()
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
        place = data.cpu().numpy().tobytes() if len(data) < _LEAST_APART else self._index_of(data)
        return place, obj.dtype, tuple(obj.shape), dense.stride(), obj.requires_grad

    def _index_of(self, data: Tensor) -> int:
        """Tied weights get one index, and so travel once."""
        index = self._indices.setdefault(
            (data.device, data.data_ptr(), len(data)), len(self.buffers)
        )
        if index == len(self.buffers):
            self.buffers.append(data)
        return index


class _Unpickler(pickle.Unpickler):
    def __init__(self, outline: bytes, buffers: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(outline))
        self._buffers = buffers

    def persistent_load(self, pid: Any) -> Tensor:
        place, dtype, shape, strides, requires_grad = pid
        if place == b"":
            return torch.empty(shape, dtype=dtype, requires_grad=requires_grad)
        if isinstance(place, int):
            data = self._buffers[place]
        else:
            data = torch.frombuffer(bytearray(place), dtype=torch.uint8).clone()
        return data.view(dtype).as_strided(shape, strides).requires_grad_(requires_grad)


def pack(state: object) -> tuple[bytes, list[Tensor]]:
    """Returns a pickle of `state` without its large tensors, and views of their bytes."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(state)
    return file.getvalue(), pickler.buffers


def unpack(outline: bytes, buffers: Sequence[Tensor]) -> Any:
    return _Unpickler(outline, buffers).load()
