"""Compressed gradients for Hugging Face's Accelerate. It serves Accelerate 1."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from accelerate.accelerator import Accelerator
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
    unwrapped = functools.partial(accelerator.unwrap_model, keep_torch_compile=False)
    weak_model, weak_state = weakref.ref(unwrapped(model)), weakref.ref(state)

    def for_model(method: Callable[[CompressionState, str, str], None]) -> Callable[..., None]:
        def hook(*arguments: Any) -> None:
            # Accelerate tells its models apart by their order, and `free_memory` drops them all.
            prepared = [unwrapped(each) for each in accelerator._models]
            if weak_model() in prepared and (own := weak_state()) is not None:
                index = prepared.index(weak_model())
                method(own, arguments[-1], f"xfer_compression{f'_model{index}' if index else ''}")

        return hook

    accelerator.register_save_state_pre_hook(for_model(CompressionState.save))
    accelerator.register_load_state_pre_hook(for_model(CompressionState.load))
    return state
