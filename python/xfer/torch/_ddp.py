"""Compressed gradients for DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from xfer import _queue
from xfer._errors import checked
from xfer._formats import Compression, CompressionLike
from xfer.torch._backend import communicator
from xfer.torch._collectives import sparse_sum
from xfer.torch._profiling import recorded_until_done
from xfer.torch._state import FLOATS, CompressionState, checked_compression
from xfer.torch._work import future_of


class _Hook:
    def __init__(
        self, model: DistributedDataParallel, how: Compression, error_feedback: bool
    ) -> None:
        self._comm = communicator(model.process_group)
        self._how = how
        self.state = CompressionState()
        self._names: dict[Tensor, str] = {}
        self._buckets: dict[int, tuple[list[str], Tensor]] = {}
        for name, parameter in model.module.named_parameters() if error_feedback else []:
            if parameter.requires_grad and parameter.dtype in FLOATS:
                self._names[parameter] = name
                self.state.residuals[name] = parameter.new_zeros(
                    parameter.numel(), dtype=torch.float32
                )

    def _residual_for(self, bucket: GradBucket) -> Tensor | None:
        """DDP regroups its buckets after the first step. Each residual follows its parameter."""
        parameters = bucket.parameters()
        names = [self._names[each] for each in parameters if each in self._names]
        if len(names) != len(parameters):
            return None
        known, flat = self._buckets.get(bucket.index(), (None, None))
        if known != names:
            parts = [self.state.residuals[name] for name in names]
            flat = torch.cat(parts)
            self.state.residuals.update(
                zip(names, flat.split([len(part) for part in parts]), strict=True)
            )
            self._buckets = {
                index: entry
                for index, entry in self._buckets.items()
                if set(entry[0]).isdisjoint(names)
            }
            self._buckets[bucket.index()] = (names, flat)
        return flat

    def _start(self, bucket: GradBucket) -> _queue.Future[Tensor]:
        comm, gradients = self._comm, bucket.buffer()
        if gradients.is_sparse:
            return comm.submit(sparse_sum, comm, gradients.div_(comm.size), dist.ReduceOp.SUM)
        if gradients.dtype in FLOATS:
            how = self.state._next(self._how, self._residual_for(bucket))
            return comm.all_reduce_async(gradients, "avg", compress=how)
        return comm.all_reduce_async(gradients, "avg")

    def reduce(self, bucket: GradBucket) -> Future[Tensor]:
        started = recorded_until_done("all_reduce", bucket.buffer(), lambda: self._start(bucket))
        return future_of(started, started.wait, in_order=True)


@checked
def compress_gradients(
    ddp_model: DistributedDataParallel,
    format: CompressionLike = "int8",
    error_feedback: bool = True,
) -> CompressionState:
    """Has the model average its gradients in `format`. Call it once, before the first step.

    Error feedback adds what one step has lost to the next, and takes 4 bytes for each parameter.
    float64 and sparse gradients are not compressed.
    """
    if not isinstance(ddp_model, DistributedDataParallel):
        raise TypeError(
            f"the model is a {type(ddp_model).__name__}; wrap it in DistributedDataParallel"
        )
    hook = _Hook(ddp_model, checked_compression(format), error_feedback)
    ddp_model.register_comm_hook(hook, _Hook.reduce)
    return hook.state
