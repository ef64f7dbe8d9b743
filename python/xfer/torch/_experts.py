"""Dispatch and combine with gradients. Each is the other's backward pass."""

import contextlib
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from xfer._communicator import Communicator
from xfer._experts import Routing
from xfer._formats import CompressionLike
from xfer._streams import QUEUEING, on_stream

_Compress = CompressionLike | None

_SLAB = 1 << 18  # Elements. The backward pass holds this many in fp32 at a time.


def _comm_of(routing: Routing) -> Communicator:
    return cast(Communicator, routing._comm)


def _as_in_forward(context: Any) -> contextlib.AbstractContextManager[None]:
    """The backward pass runs outside the forward pass's `on_stream` block."""
    return on_stream() if context.is_queued else contextlib.nullcontext()


def _dispatched(x: Tensor, routing: Routing, compress: _Compress = None) -> Tensor:
    # What is left in unused rows would reach the gradients of the experts' parameters.
    is_padded = routing._capacity is not None and x.dim() > 0
    out = x.new_zeros(routing.rows, *x.shape[1:]) if is_padded else None
    return _comm_of(routing).dispatch(x, routing, compress=compress, out=out)


def slots_of(routing: Routing, device: torch.device) -> Tensor:
    """Returns a column that has, for each row, the column of its expert id."""
    return torch.from_numpy(routing.sources()[:, 2:]).clamp(min=0).to(device, torch.int64)


def weights_of_rows(weights: Tensor, routing: Routing, slots: Tensor) -> Tensor:
    """Returns a column that has each row's weight."""
    return _dispatched(weights, routing).gather(1, slots)


def weights_of_tokens(column: Tensor, routing: Routing, slots: Tensor) -> Tensor:
    """The reverse of `weights_of_rows`. An id that reaches no expert gets 0."""
    spread = column.new_zeros(routing.rows, routing.top_k).scatter_(1, slots, column)
    return _comm_of(routing).combine(spread, routing)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, routing: Routing, compress: _Compress, backward: _Compress
    ) -> Tensor:
        context.routing, context.compress, context.is_queued = routing, backward, QUEUEING.is_on
        return _dispatched(x, routing, compress)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        routing = context.routing
        with _as_in_forward(context):
            summed = _comm_of(routing).combine(gradient, routing, compress=context.compress)
        return summed, None, None, None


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
        return _comm_of(routing).combine(outputs, routing, weights, compress=compress)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        with _as_in_forward(context):
            rows = _dispatched(gradient, context.routing, context.compress)
            outputs, weights = context.saved_tensors
            if weights is None:
                return rows, None, None, None, None
            return rows, _apply_weights(rows, outputs, weights, context.routing), None, None, None


def _apply_weights(
    rows: Tensor, outputs: Tensor | None, weights: Tensor, routing: Routing
) -> Tensor | None:
    """Multiplies the gradient's `rows` by their weights. With `outputs`, returns those' gradient.

    The experts' ranks do both, so that a token's gradient crosses to each of them only once.
    """
    slots = slots_of(routing, rows.device)
    factors = weights_of_rows(weights.float(), routing, slots)
    products = torch.empty_like(factors)
    width = rows.shape[1:].numel()
    step = max(1, _SLAB // width)
    for first in range(0, len(rows), step):
        part = slice(first, first + step)
        own = rows[part].view(-1, width)
        exact = own.float()
        if outputs is not None:
            products[part, 0] = (exact * outputs[part].reshape(-1, width)).sum(1)
        own.copy_(exact * factors[part])
    return (
        None if outputs is None else weights_of_tokens(products, routing, slots).to(weights.dtype)
    )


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
    return cast(Tensor, _Dispatch.apply(x, routing, compress, compress_backward))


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
    return cast(Tensor, _Combine.apply(outputs, weights, routing, compress, compress_backward))
