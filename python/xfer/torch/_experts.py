"""Dispatch and combine with gradients. Each is the other's backward pass."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from xfer._calls import untraced
from xfer._communicator import Communicator
from xfer._errors import checked
from xfer._experts import Routing, checked_routing
from xfer._formats import CompressionLike, for_collective, require_floats
from xfer._operands import Operand
from xfer._streams import QUEUEING, on_stream
from xfer.torch._profiling import is_profiling, recorded

_Compress = CompressionLike | None

_SLAB = 1 << 18  # Elements. The backward pass holds this many in fp32 at a time.


def _comm_of(routing: Routing) -> Communicator:
    return cast(Communicator, checked_routing(routing)._comm)


def _profiled(name: str, rows: Tensor, call: Callable[[], Tensor]) -> Tensor:
    return recorded(name, rows, call) if is_profiling() else call()


def _as_in_forward(context: Any) -> contextlib.AbstractContextManager[None]:
    """The backward pass runs outside the forward pass's `on_stream` block."""
    return on_stream() if context.is_queued else contextlib.nullcontext()


def slots_of(routing: Routing, device: torch.device) -> Tensor:
    """Returns a column that has, for each row, the column of its expert id."""
    return torch.from_numpy(routing.sources()[:, 2:]).clamp(min=0).to(device, torch.int64)


def weights_of_rows(weights: Tensor, routing: Routing, slots: Tensor) -> Tensor:
    """Returns a column that has each row's weight."""
    return dispatch(weights, routing).gather(1, slots)


def weights_of_tokens(column: Tensor, routing: Routing, slots: Tensor) -> Tensor:
    """The reverse of `weights_of_rows`. An id that reaches no expert gets 0."""
    spread = column.new_zeros(routing.rows, routing.top_k).scatter_(1, slots, column)
    return combine(spread, routing)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, routing: Routing, compress: _Compress, backward: _Compress
    ) -> Tensor:
        context.routing, context.compress, context.is_queued = routing, backward, QUEUEING.is_on
        # What is left in unused rows would reach the gradients of the experts' parameters.
        is_padded = routing._capacity is not None and x.dim() > 0
        out = x.new_zeros(routing.rows, *x.shape[1:]) if is_padded else None
        comm = _comm_of(routing)
        return _profiled(
            "dispatch", x, lambda: comm.dispatch(x, routing, compress=compress, out=out)
        )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        with _as_in_forward(context):
            return combine(gradient, context.routing, compress=context.compress), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        outputs: Tensor,
        weights: Tensor | None,
        routing: Routing,
        compress: _Compress,
        backward: _Compress,
    ) -> Tensor:
        context.routing, context.compress, context.is_queued = routing, backward, QUEUEING.is_on
        context.save_for_backward(outputs if context.needs_input_grad[1] else None, weights)
        comm = _comm_of(routing)
        return _profiled(
            "combine", outputs, lambda: comm.combine(outputs, routing, weights, compress=compress)
        )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        with _as_in_forward(context):
            rows = dispatch(gradient, context.routing, compress=context.compress)
            outputs, weights = context.saved_tensors
            if weights is None:
                return rows, None, None, None, None
            return *_weighted(rows, outputs, weights, context.routing), None, None, None


def _weighted(
    rows: Tensor, outputs: Tensor | None, weights: Tensor, routing: Routing
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient's `rows` times their weights and, with `outputs`, the weights' gradient.

    The experts' ranks compute both, so that a token's gradient crosses to each of them only once.
    """
    slots = slots_of(routing, rows.device)
    factors = weights_of_rows(weights.float(), routing, slots)
    width = rows.shape[1:].numel()
    flat, products = rows.view(-1, width), torch.empty_like(factors)
    # For a second derivative, autograd needs the rows as they were.
    scaled = torch.empty_like(flat) if torch.is_grad_enabled() else flat
    step = max(1, len(rows) if torch.is_grad_enabled() else _SLAB // width)
    for first in range(0, max(1, len(rows)), step):
        part = slice(first, first + step)
        exact = flat[part].float()
        if outputs is not None:
            products[part, 0] = (exact * outputs[part].reshape(-1, width)).sum(1)
        scaled[part] = exact * factors[part]
    if outputs is None:
        return scaled.view_as(rows), None
    return scaled.view_as(rows), weights_of_tokens(products, routing, slots).to(weights.dtype)


def _check(name: str, rows: Tensor, backward: _Compress) -> None:
    """Rejects at once what only the backward pass would stumble on."""
    if torch.is_grad_enabled() and rows.requires_grad:
        require_floats(operand := Operand(name, rows))
        for_collective(backward, operand)


@untraced
@checked
def dispatch(
    x: Tensor,
    routing: Routing,
    *,
    compress: CompressionLike | None = None,
    compress_backward: CompressionLike | None = None,
) -> Tensor:
    """Like `Communicator.dispatch`, with a gradient for `x`. Rows that are not used are zeros.

    The backward pass is a collective too. So `x` must require a gradient on all ranks or on none,
    and every rank's loss must depend on its result, even if that has no rows. The gradient passes
    straight through `compress`, and travels compressed only with `compress_backward`.
    """
    _comm_of(routing)._attempt("dispatch", _check, "x", x, compress_backward)
    return cast(Tensor, _Dispatch.apply(x, routing, compress, compress_backward))


@untraced
@checked
def combine(
    outputs: Tensor,
    routing: Routing,
    weights: Tensor | None = None,
    *,
    compress: CompressionLike | None = None,
    compress_backward: CompressionLike | None = None,
) -> Tensor:
    """Like `Communicator.combine`, with gradients for `outputs` and `weights`.

    The rules of `xfer.torch.dispatch` apply.
    """
    _comm_of(routing)._attempt("combine", _check, "outputs", outputs, compress_backward)
    return cast(Tensor, _Combine.apply(outputs, weights, routing, compress, compress_backward))
