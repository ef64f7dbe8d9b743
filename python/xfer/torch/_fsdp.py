"""Compressed reduce-scatter and all-gather for FSDP2 (fully_shard)."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from xfer._errors import checked
from xfer._formats import Compression, CompressionLike
from xfer.torch._backend import communicator
from xfer.torch._collectives import all_gather_single, reduce_scatter_single
from xfer.torch._operations import start
from xfer.torch._state import FLOATS, CompressionState, checked_compression


class _Compressed:
    """What FSDP's custom collectives have in common."""

    def __init__(self, name: str, how: Compression, state: CompressionState) -> None:
        self._name = name
        self._how = how
        self._state = state

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _how_for(self, input: Tensor, residual: Tensor | None = None) -> Compression | None:
        # Parameters of several types travel together as bytes.
        return self._state._next(self._how, residual) if input.dtype in FLOATS else None


class _AllGather(_Compressed):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        arguments = (output_tensor, input_tensor, None, self._how_for(input_tensor))
        work = start(communicator(group), all_gather_single, *arguments, async_op=async_op)
        return work if async_op else None


class _ReduceScatter(_Compressed):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> dist.Work | None:
        residual = self._state.residuals.get(self._name)
        # Where some parameters have no gradient, the others have moved, so this step does without.
        if residual is not None and residual.numel() != input_tensor.numel():
            residual = None
        how = self._how_for(input_tensor, residual)
        arguments = (output_tensor, input_tensor, SimpleNamespace(reduceOp=op), how)
        work = start(communicator(group), reduce_scatter_single, *arguments, async_op=async_op)
        return work if async_op else None


def _sharded_modules(model: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """With their parameter groups, which several modules may share."""
    seen = set()
    for name, module in model.named_modules():
        if hasattr(module, "set_custom_reduce_scatter"):
            sharded: Any = module
            state = sharded._get_fsdp_state()
            groups = (
                state._fsdp_param_groups
                if hasattr(state, "_fsdp_param_groups")
                else [state._fsdp_param_group]
            )
            for group in groups:
                if group is not None and id(group) not in seen:
                    seen.add(id(group))
                    yield name, sharded, group


@checked
def compress_fsdp(
    model: nn.Module,
    gradients: CompressionLike | None = "int8",
    parameters: CompressionLike | None = None,
    *,
    error_feedback: bool = False,
) -> CompressionState:
    """Compresses the collectives of all modules that have been through fully_shard.

    `gradients` is the format of the reduce-scatter, and `parameters` that of the all-gather. The
    shards that the optimizer updates stay exact. Error feedback is for the gradients, and takes
    4 bytes on every rank for each parameter of the whole model.
    """
    modules = list(_sharded_modules(model))
    if not modules:
        raise ValueError("no module of the model has been through fully_shard")
    scatter, gather = (
        None if how is None else checked_compression(how) for how in (gradients, parameters)
    )
    comms = [communicator(group.mesh_info.shard_process_group) for _, _, group in modules]

    state = CompressionState()
    for (name, module, group), comm in zip(modules, comms, strict=True):
        if gather is not None:
            module.set_custom_all_gather(_AllGather(name, gather, state))
        if scatter is not None:
            module.set_custom_reduce_scatter(_ReduceScatter(name, scatter, state))
        if scatter is not None and error_feedback:
            trained = [each for each in group.fsdp_params if each.sharded_param.requires_grad]
            count = comm.size * sum(each.padded_sharded_param_size.numel() for each in trained)
            state.residuals[name] = torch.zeros(count, dtype=torch.float32, device=group.device)
    return state
