"""Compressed gradients for DistributedDataParallel."""

import functools
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from xfer._communicator import Communicator
from xfer._errors import checked
from xfer._formats import Compression, CompressionLike, format_of
from xfer.torch._backend import group_of
from xfer.torch._collectives import sparse_sum
from xfer.torch._padding import PaddedLayout
from xfer.torch._state import FLOATS, CompressionState, checked_compression, is_finite
from xfer.torch._work import AsyncCall


class _Bucket(NamedTuple):
    """What is kept for the parameters that DDP reduces together."""

    layout: PaddedLayout
    residual: Tensor | None  # Padded. The state's residuals are views of it.


class _Averager:
    """Runs in the communicator's queue, so nothing else touches the residuals meanwhile."""

    def __init__(self, how: Compression, state: CompressionState) -> None:
        self._how = how
        self._state = state
        self._buckets: dict[tuple[str, ...], _Bucket] = {}
        self._rooms: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        # Empty unless this step has had a non-finite gradient. Then one of these coming up for
        # the second time shows that the next step has begun.
        self._keys_of_skipped_step: set[Hashable] = set()

    @torch.no_grad()
    def average(
        self,
        comm: Communicator,
        gradients: Tensor,
        counts: dict[str, int],
        keys: Sequence[Hashable],
    ) -> Tensor:
        """`counts` are those of the parameters in `gradients`, by name. A step reduces each of
        `keys` once: the last is this call's, and any before it are done.
        """
        skipped = self._keys_of_skipped_step
        if keys[-1] in skipped:
            skipped.clear()
        try:
            samples, residual = self._reduce(comm, gradients, counts)
        except BaseException:
            self._state._clear_residuals()
            raise
        # All ranks have the same result, and so decide alike.
        if skipped:
            skipped.add(keys[-1])
            if residual is not None:
                residual.zero_()
        if self._state.residuals and not is_finite(samples):
            if not skipped:
                self._state._clear_residuals()
            self._keys_of_skipped_step = set(keys)
        return gradients

    def _reduce(
        self, comm: Communicator, gradients: Tensor, counts: dict[str, int]
    ) -> tuple[Tensor, Tensor | None]:
        """Returns elements that are finite only if the whole average is, and the residual."""
        if gradients.is_sparse:
            return sparse_sum(comm, gradients.div_(comm.size), dist.ReduceOp.SUM)._values(), None
        if gradients.dtype not in FLOATS or gradients.numel() == 0:
            return comm.all_reduce(gradients, "avg"), None
        layout, residual = self._bucket_of(counts)
        padded = layout.pad(gradients, self._room_for(gradients, layout))
        comm.all_reduce(padded, "avg", compress=self._state._next(self._how, residual))
        layout.unpad(padded, gradients)
        if residual is not None and layout.has_gaps and self._how.rotation != "none":
            layout.clear_gaps(residual)  # A rotation spreads the error over them too.
        # A non-finite value turns its whole group into NaNs.
        return padded.reshape(-1)[:: format_of(self._how.format).group_size], residual

    def _room_for(self, gradients: Tensor, layout: PaddedLayout) -> Tensor:
        """The buckets take turns in one buffer, which spares them a new one's page faults."""
        if not layout.has_gaps:
            return gradients
        kind = (gradients.dtype, gradients.device)
        if kind not in self._rooms or len(self._rooms[kind]) < layout.padded_width:
            self._rooms[kind] = layout.room_for(gradients)
        return self._rooms[kind][: layout.padded_width]

    def _bucket_of(self, counts: dict[str, int]) -> _Bucket:
        """DDP regroups its buckets after the first step. Each residual follows its parameter."""
        if (bucket := self._buckets.get(tuple(counts))) is not None:
            return bucket
        self._rooms.clear()  # The first step's one bucket holds the whole model.
        layout = PaddedLayout([*counts.values()], self._how)
        residuals, padded = self._state.residuals, None
        if names := [name for name in counts if name in residuals]:
            padded = residuals[names[0]].new_zeros(layout.padded_width)
            for name, place in zip(counts, layout.parameters_in(padded), strict=True):
                if name in residuals:
                    residuals[name] = place[0].copy_(residuals[name])
        self._buckets = {
            others: each
            for others, each in self._buckets.items()
            if counts.keys().isdisjoint(others)
        }
        bucket = self._buckets[tuple(counts)] = _Bucket(layout, padded)
        return bucket


class _Hook:
    """Called by DDP's C++ reducer for each bucket, or by its Python reducer for each parameter."""

    def __init__(
        self, model: DistributedDataParallel, how: Compression, error_feedback: bool
    ) -> None:
        self.__name__ = self.__qualname__ = "xfer.torch.compress_gradients"  # For DDP's log.
        self.state = CompressionState()
        self._model = weakref.ref(model)
        self._averager = _Averager(how, self.state)
        self._names = {parameter: name for name, parameter in model.module.named_parameters()}
        for parameter, name in self._names.items() if error_feedback else []:
            if parameter.requires_grad and parameter.dtype in FLOATS:
                self.state.residuals[name] = parameter.new_zeros(
                    parameter.numel(), dtype=torch.float32
                )
        self._number = next(_HOOK_NUMBERS)
        _HOOKS[self._number] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a DDP model runs none of its hooks, so it takes no residuals along."""
        return functools.partial, (allreduce_hook,)

    def __call__(self, _: None, bucket: GradBucket) -> Future[Tensor]:
        if isinstance(bucket, tuple):
            gradient, parameter = bucket
            reduce = _reduce_in_graph if torch.compiler.is_compiling() else _reduce_parameter
            return reduce(gradient, self._number, self._names[parameter])
        gradients = bucket.buffer()
        # A bucket holds complex numbers as pairs of real ones.
        counts = {
            self._names[each]: each.numel() * (1 + (each.is_complex() > gradients.is_complex()))
            for each in bucket.parameters()
        }
        call = self.start(gradients, counts, range(bucket.index() + 1))
        return call.future(call.wait, in_order=True)

    def start(
        self, gradients: Tensor, counts: dict[str, int], keys: Sequence[Hashable]
    ) -> AsyncCall:
        model = self._model()
        assert model is not None
        group = group_of(model.process_group)
        comm, average = group.comm, self._averager.average
        call = functools.partial(
            comm._collective, "all_reduce", average, comm, gradients, counts, keys
        )
        return AsyncCall(group.identity, "all_reduce", gradients, lambda: comm.submit(call))


_HOOK_NUMBERS = itertools.count()
_HOOKS: weakref.WeakValueDictionary[int, _Hook] = weakref.WeakValueDictionary()


def _reduce_parameter(gradient: Tensor, hook: int, name: str) -> None:
    """The Python reducer takes no future: the average is in `gradient` when this returns."""
    _HOOKS[hook].start(gradient, {name: gradient.numel()}, [name]).wait()


# Compiled autograd traces the Python reducer's hooks, and leaves an operator as it is.
_reduce_in_graph = torch.library.custom_op(
    "xfer::reduce_parameter", _reduce_parameter, mutates_args=["gradient"]
)


@checked
def compress_gradients(
    ddp_model: torch.nn.Module,
    format: CompressionLike = "int8",
    error_feedback: bool = True,
) -> CompressionState:
    """Has a DistributedDataParallel model, compiled or not, average its gradients in `format`.

    Call it once, before the first step. Error feedback adds what one step has lost to the next, and
    takes 4 bytes for each parameter. A step with a non-finite gradient leaves no residual. float64
    and sparse gradients are not compressed.
    """
    model = getattr(ddp_model, "_orig_mod", ddp_model)
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(
            f"the model is a {type(model).__name__}; wrap it in DistributedDataParallel"
        )
    group_of(model.process_group)
    hook = _Hook(model, checked_compression(format), error_feedback)
    model.register_comm_hook(None, hook)
    return hook.state
