"""The state that compressed training keeps from step to step."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from xfer._errors import ArgumentError
from xfer._formats import Compression
from xfer.torch._compression import for_call

_VERSION = 1


def is_finite(values: Tensor) -> bool:
    if values.is_complex():
        values = torch.view_as_real(values)
    # aminmax takes one pass, and needs no mask as large as the tensor.
    return values.numel() == 0 or bool(torch.stack(torch.aminmax(values)).isfinite().all())


class CompressionState:
    """This rank's error-feedback residuals, and the state of its random seed.

    A residual is the rounding error that later steps will add to their gradients. The object is a
    `Stateful` for torch.distributed.checkpoint. With torch.save, each rank saves its own state.
    """

    residuals: dict[str, Tensor]  # Flat tensors, keyed by parameter name or module name.

    def __init__(self) -> None:
        self.residuals = {}
        self._calls = 0
        # A distributed checkpoint keeps one value per key, so each rank needs its own key.
        self._key = f"rank_{dist.get_rank()}_of_{dist.get_world_size()}"

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the state, under a key that identifies this rank."""
        residuals = {name: residual.clone() for name, residual in self.residuals.items()}
        return {"version": _VERSION, self._key: {"calls": self._calls, "residuals": residuals}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a saved state. A state of a different model raises an error and changes nothing.

        If the state was saved by another rank, or with a different number of ranks, this warns and
        starts the residuals from zero.
        """
        if state_dict.get("version") != _VERSION:
            raise ArgumentError(
                f"the compression state is of version {state_dict.get('version')}, "
                f"and this xfer reads {_VERSION}"
            )
        keys = [key for key in state_dict if key != "version"]
        if not keys:
            raise ArgumentError("the compression state holds that of no rank")
        is_own = self._key in keys
        entry = state_dict[self._key if is_own else keys[0]]
        saved = entry.get("residuals", {})
        for name in sorted(saved.keys() | self.residuals.keys()):
            counts = [each[name].numel() if name in each else 0 for each in (saved, self.residuals)]
            # FSDP's padding depends on the number of ranks, so another rank's count may differ.
            if counts[0] != counts[1] and (is_own or 0 in counts):
                raise ArgumentError(
                    f"the saved residual of {name!r} has {counts[0]} elements, "
                    f"and the model's {counts[1]}"
                )
        if self.residuals and not is_own:
            warnings.warn(
                f"the compression state is that of {', '.join(keys)}, so the residuals of "
                f"{self._key} start from zero; that loses one step's rounding error",
                RuntimeWarning,
                stacklevel=2,
            )
        for name, residual in self.residuals.items():
            if is_own and name in saved:
                residual.copy_(saved[name])
            else:
                residual.zero_()
        self._calls = entry["calls"]

    def _clear_residuals(self) -> None:
        for residual in self.residuals.values():
            residual.zero_()

    def _next(self, how: Compression, residual: Tensor | None) -> Compression:
        self._calls += 1
        return for_call(how, self._calls, residual)
