"""A backend for `torch.distributed._token_switch`, which PyTorch has from 2.16 on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._token_switch import Routing, TokenSwitch

from xfer import _experts
from xfer._errors import checked, choose
from xfer._formats import CompressionLike
from xfer.torch._backend import communicator
from xfer.torch._experts import slots_of, weights_of_rows, weights_of_tokens

__all__ = ["TokenSwitchXfer"]


@dataclass(frozen=True)
class _Handle:
    # In the flat layout, its experts are the ranks.
    routing: _experts.Routing
    # For each row: the local id of each of the token's experts, or else the slot of its one expert.
    columns: Tensor


def _handle_of(routing: Routing) -> _Handle:
    if not isinstance(routing.handle, _Handle):
        raise TypeError("the routing comes from another kind of TokenSwitch")
    return routing.handle


def _used(name: str, tensor: Tensor | None, rows: int) -> Tensor:
    if tensor is None or len(tensor) < rows:
        found = "is None" if tensor is None else f"has {len(tensor)} rows"
        raise ValueError(f"{name} {found}, and this rank receives {rows}")
    return tensor[:rows]


def _check_weights(weights: Tensor, routing: Routing) -> None:
    if weights.shape != routing.topk_idx.shape:
        found, wanted = tuple(weights.shape), tuple(routing.topk_idx.shape)
        raise ValueError(f"topk_weights has the shape {found}, and topk_idx {wanted}")


class TokenSwitchXfer(TokenSwitch):
    """A TokenSwitch for CPU and CUDA tensors, on a process group whose backend is xfer.

    In the expert-major layout, the slots are ordered as `Communicator.dispatch` orders its rows,
    and the sums do not depend on the number of ranks. `placement` is as for `Communicator.route`.
    `compress` applies to the tokens that are dispatched, and not to gradients. All calls block.
    """

    @checked
    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        num_experts: int,
        max_dispatch_tokens_per_rank: int,
        top_k: int,
        *,
        placement: Sequence[int | None] | None = None,
        compress: CompressionLike | None = None,
    ) -> None:
        self._comm = communicator(process_group)
        self._placement = _experts.checked_placement(placement, num_experts, self._comm.size)
        self._max_tokens, self._top_k, self._compress = (
            max_dispatch_tokens_per_rank,
            top_k,
            compress,
        )
        # Each table has one more entry, for the id -1.
        self._ranks = torch.tensor([*self._placement, -1])
        is_own = self._ranks == self._comm.rank
        self._local_ids = torch.where(is_own, is_own.cumsum(0) - 1, -1)
        self._local_experts = int(is_own.sum())

    @property
    def max_recv_tokens_per_rank(self) -> int:
        """The most rows that a rank receives in the flat layout."""
        return self._comm.size * self._max_tokens

    @property
    def max_expert_major_slots_per_rank(self) -> int:
        """The most rows that this rank receives in the expert-major layout."""
        return self.max_recv_tokens_per_rank * min(self._top_k, self._local_experts)

    def create_routing(
        self, topk_idx: Tensor, per_expert_token_counts: Tensor | None = None, *, layout: str
    ) -> Routing:
        """Routes this rank's tokens. `layout` is "flat" or "expert_major". This is a collective."""
        comm = self._comm
        comm._collective("route", self._check, topk_idx, per_expert_token_counts, layout)
        routing = comm.route(topk_idx, len(self._placement), placement=self._placement)
        if per_expert_token_counts is not None:
            per_expert_token_counts.copy_(routing.counts)
        if layout == "expert_major":
            return Routing(_Handle(routing, slots_of(routing, topk_idx.device)), topk_idx, layout)

        ranks = self._ranks.to(topk_idx.device)[topk_idx]
        is_repeated = (ranks[:, :, None] == ranks[:, None, :]).tril(-1).any(2)
        routing = comm.route(ranks.masked_fill(is_repeated, -1), comm.size)
        local_ids = self._local_ids.to(topk_idx.device)[comm.dispatch(topk_idx.long(), routing)]
        return Routing(_Handle(routing, local_ids), topk_idx, layout)

    def _check(self, ids: Tensor, counts: Tensor | None, layout: str) -> None:
        choose("layout", layout, {"flat": 0, "expert_major": 1})
        if ids.dim() != 2 or ids.shape[1] != self._top_k:
            raise ValueError(
                f"topk_idx has the shape {tuple(ids.shape)}, and top_k is {self._top_k}"
            )
        if len(ids) > self._max_tokens:
            raise ValueError(
                f"there are {len(ids)} tokens, and max_dispatch_tokens_per_rank is "
                f"{self._max_tokens}"
            )
        if counts is not None and counts.shape != (self._local_experts,):
            raise ValueError(
                f"per_expert_token_counts has the shape {tuple(counts.shape)}, "
                f"and this rank has {self._local_experts} experts"
            )

    def _used_rows(self, call: str, routing: Routing, **tensors: Tensor | None) -> list[Tensor]:
        """Returns the rows that are used of each tensor. If one is short, the peers learn why."""

        def cut() -> list[Tensor]:
            rows = _handle_of(routing).routing.rows
            return [_used(name, tensor, rows) for name, tensor in tensors.items()]

        return self._comm._collective(call, cut)

    def _alloc_dispatch_outputs(
        self,
        routing: Routing,
        tokens: Tensor,
        topk_weights: Tensor,
        max_recv_tokens: int,
        H: int,
        K: int,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        rows = max_recv_tokens
        if routing.layout == "flat":
            ids = tokens.new_full((rows, K), -1, dtype=torch.int64)
            return tokens.new_zeros(rows, H), topk_weights.new_zeros(rows, K), ids
        rows = max(rows, _handle_of(routing).routing.rows)
        return tokens.new_zeros(rows, H), topk_weights.new_zeros(rows), None

    def _dispatch(
        self,
        routing: Routing,
        tokens: Tensor,
        topk_weights: Tensor,
        out_tokens: Tensor,
        out_topk_weights: Tensor | None,
        out_topk_idx: Tensor | None,
    ) -> None:
        self._comm._attempt("dispatch", _check_weights, topk_weights, routing)
        outputs = {"out_tokens": out_tokens, "out_topk_weights": out_topk_weights}
        if routing.layout == "flat":
            outputs["out_topk_idx"] = out_topk_idx
        rows, weights, *ids = self._used_rows("dispatch", routing, **outputs)
        handle = _handle_of(routing)
        self._comm.dispatch(tokens, handle.routing, compress=self._compress, out=rows)
        with torch.no_grad():
            if routing.layout == "flat":
                weights.copy_(self._comm.dispatch(topk_weights, handle.routing))
                weights.masked_fill_(handle.columns < 0, 0)
                ids[0].copy_(handle.columns)
            else:
                weights.copy_(weights_of_rows(topk_weights, handle.routing, handle.columns)[:, 0])

    def _combine(self, routing: Routing, expert_tokens: Tensor, out_tokens: Tensor) -> None:
        (rows,) = self._used_rows("combine", routing, expert_tokens=expert_tokens)
        self._comm.combine(rows, _handle_of(routing).routing, out=out_tokens)

    def _combine_backward(
        self, routing: Routing, grad_tokens: Tensor, out_expert_grads: Tensor
    ) -> None:
        (rows,) = self._used_rows("dispatch", routing, out_expert_grads=out_expert_grads)
        self._comm.dispatch(grad_tokens, _handle_of(routing).routing, out=rows)

    def _dispatch_backward(
        self,
        routing: Routing,
        grad_recv_tokens: Tensor,
        grad_recv_topk_weights: Tensor,
        out_token_grads: Tensor,
        out_topk_weight_grads: Tensor,
    ) -> None:
        self._combine(routing, grad_recv_tokens, out_token_grads)
        handle = _handle_of(routing)
        weights = grad_recv_topk_weights[: handle.routing.rows]
        if routing.layout == "flat":
            own = weights.masked_fill(handle.columns < 0, 0)
            self._comm.combine(own, handle.routing, out=out_topk_weight_grads)
        else:
            found = weights_of_tokens(weights[:, None], handle.routing, handle.columns)
            out_topk_weight_grads.copy_(found)
