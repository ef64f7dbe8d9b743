"""What compressed training carries from step to step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from xfer._errors import ArgumentError
from xfer._formats import Compression, CompressionLike, compression_of, for_library

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

_VERSION = 1


def checked_compression(how: CompressionLike) -> Compression:
    compression = compression_of(how)
    for_library(compression)
    if compression.residual is not None:
        raise ValueError("the residuals are made here; pass error_feedback=True instead")
    return compression


class CompressionState:
    """This rank's residuals, which hold what compression has yet to deliver, and its random seed.

    It is a `Stateful` for torch.distributed.checkpoint. With torch.save, each rank saves its own.
    """

    residuals: dict[str, Tensor]  # Flat, by the name of a parameter or a module.

    def __init__(self) -> None:
        self.residuals = {}
        self._calls = 0
        # A checkpoint keeps one value for each key, so each rank has its own.
        self._key = f"rank_{dist.get_rank()}_of_{dist.get_world_size()}"

    def state_dict(self) -> dict[str, Any]:
        """A copy of it, under a key that names this rank."""
        residuals = {name: residual.clone() for name, residual in self.residuals.items()}
        return {"version": _VERSION, self._key: {"calls": self._calls, "residuals": residuals}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Changes nothing unless it is of the same model, rank and number of ranks."""
        if state_dict.get("version") != _VERSION:
            raise ArgumentError(
                f"the compression state is of version {state_dict.get('version')}, "
                f"and this xfer reads {_VERSION}"
            )
        if self._key not in state_dict:
            others = ", ".join(key for key in state_dict if key != "version")
            raise ArgumentError(
                f"the compression state is that of {others}, and this is {self._key}; "
                "residuals do not carry over to other ranks, so start without it"
            )
        saved = state_dict[self._key].get("residuals", {})
        for name in sorted(saved.keys() | self.residuals.keys()):
            counts = [each[name].numel() if name in each else 0 for each in (saved, self.residuals)]
            if counts[0] != counts[1]:
                raise ArgumentError(
                    f"the saved residual of {name!r} has {counts[0]} elements, "
                    f"and the model's {counts[1]}"
                )
        for name, residual in self.residuals.items():
            residual.copy_(saved.get(name, 0))
        self._calls = state_dict[self._key]["calls"]

    def _next(self, how: Compression, residual: Tensor | None) -> Compression:
        self._calls += 1
        return dataclasses.replace(how, seed=(int(how.seed) << 40) + self._calls, residual=residual)
