"""Compressed gradients for Hugging Face's Accelerate. It serves Accelerate 1."""

from typing import Any

from accelerate import Accelerator
from torch import nn

import xfer.torch
from xfer._formats import CompressionLike
from xfer.torch import CompressionState

__all__ = ["compress_gradients"]


def compress_gradients(
    accelerator: Accelerator,
    model: nn.Module,
    format: CompressionLike = "int8",
    error_feedback: bool = True,
) -> CompressionState | None:
    """Calls `xfer.torch.compress_gradients` on a model that `accelerator.prepare` has returned.

    The accelerator's `save_state` and `load_state` then include each rank's residuals. A single
    process has no gradients to exchange, and gets None.
    """
    if accelerator.num_processes == 1:
        return None
    state = xfer.torch.compress_gradients(model, format, error_feedback)
    # Accelerate tells its models apart by the order in which they were prepared.
    module = accelerator.unwrap_model(model, keep_torch_compile=False)
    prepared = [accelerator.unwrap_model(m, keep_torch_compile=False) for m in accelerator._models]
    index = prepared.index(module)
    name = f"xfer_compression_model{index}" if index else "xfer_compression"

    def save(_models: Any, _weights: Any, folder: str) -> None:
        state.save(folder, name)

    def load(_models: Any, folder: str) -> None:
        state.load(folder, name)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return state
