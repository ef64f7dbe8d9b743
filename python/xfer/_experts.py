"""The collectives of a mixture of experts: route, dispatch and combine."""

import functools
import math
import operator
import sys
from collections.abc import Mapping, Sequence, Set
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from xfer import _cuda, _native, _nvfp4
from xfer._calls import CommunicatorBase, collective, in_background, untraced
from xfer._dtypes import element_of
from xfer._errors import ArgumentError
from xfer._formats import NVFP4, CompressionLike, Format, for_collective, require_floats
from xfer._operands import A, Array, Operand, Shape, output, source
from xfer._pending import Kinds
from xfer._posting import require_turn
from xfer._quantized import QuantizedOperands, Scales
from xfer._streams import QUEUEING, outside_block

_NOWHERE = -1
_MAX_EXPERTS = 1 << 16


def checked_placement(given: Any, experts: int, ranks: int) -> tuple[int, ...]:
    if not 1 <= experts <= _MAX_EXPERTS:
        raise ValueError(f"num_experts is {experts}; choose 1 to {_MAX_EXPERTS}")
    if given is None:
        return _runs_of(experts, ranks)
    if isinstance(given, (Mapping, Set)):
        raise TypeError(f"the placement is a {type(given).__name__}; pass a list of ranks")
    listed = given.tolist() if hasattr(given, "tolist") else given
    placement = tuple(_NOWHERE if rank is None else operator.index(rank) for rank in listed)
    if len(placement) != experts:
        raise ValueError(f"the placement has {len(placement)} ranks, for {experts} experts")
    return placement


@functools.lru_cache(maxsize=16)
def _runs_of(experts: int, ranks: int) -> tuple[int, ...]:
    each, longer = divmod(experts, ranks)
    return tuple(rank for rank in range(ranks) for _ in range(each + (rank < longer)))


class Routing:
    """Says which experts this rank's tokens go to, and which rows its own experts get.

    It comes from `Communicator.route`, and serves any number of calls on that communicator.
    """

    def __init__(
        self, comm: CommunicatorBase, ids: Operand, placement: tuple[int, ...], capacity: int | None
    ) -> None:
        self._comm = comm
        self._tokens, self._top_k = ids.shape
        self._placement = placement
        self._capacity = capacity
        self._has_counts = capacity is None
        self._is_queued = self._is_captured = False  # Whether any of its calls has been.
        local = placement.count(comm.rank)
        self._counts = source("the routing", ids.make_like((local,), element_of("int64")))
        self._native = _native.Routing(
            comm._native,
            len(placement),
            self._top_k,
            placement,
            capacity or 0,
            self._counts.address,
        )
        # Without a capacity, it is known only once the call has run.
        self._rows = None if capacity is None else self._native.rows()
        self._before_call()

    @property
    def tokens(self) -> int:
        """The number of this rank's tokens."""
        return self._tokens

    @property
    def top_k(self) -> int:
        """The number of expert ids for each token."""
        return self._top_k

    @property
    def placement(self) -> tuple[int, ...]:
        """The rank of each expert, or -1 if it is left out."""
        return self._placement

    @property
    def experts(self) -> list[int]:
        """This rank's experts, in ascending order."""
        return [expert for expert, rank in enumerate(self._placement) if rank == self._comm.rank]

    @property
    def counts(self) -> Any:
        """The rows of each of `experts`, as int64 in the same kind of array as the ids.

        With a capacity, the first `dispatch` writes it.
        """
        if not self._has_counts:
            raise ArgumentError("a routing with a capacity has no counts until its first dispatch")
        return self._counts.array

    @property
    def rows(self) -> int:
        """The rows that `dispatch` returns and `combine` takes.

        It is the sum of `counts`. With a capacity it is fixed instead, at
        `size * capacity * min(top_k, len(experts))`, and the rows after that sum are not used.
        """
        if self._rows is None:
            self._rows = self._native.rows()
        return self._rows

    @property
    def missing(self) -> int:
        """How many of this rank's ids name an expert that the placement leaves out."""
        self._wait()
        return self._native.missing()

    def sources(self) -> NDArray[np.int32]:
        """Returns for each row its token's rank, the token, and the column of its id.

        All three are -1 for a row that is not used. With a capacity, call `dispatch` first.
        """
        self._wait()
        found = np.empty((self.rows, 3), np.int32)
        self._native.sources(_native.address_of(found))
        return found

    # With a capacity, the route and the first dispatch change the routing while they run.
    def _wait(self) -> None:
        if self._capacity is not None:
            self._comm._pending.drain(Kinds.COLLECTIVES)
            if self._is_captured:  # A graph may be replaying on any stream.
                sys.modules["torch"].cuda.synchronize(self._counts.device)

    def _before_call(self) -> None:
        if self._capacity is None:
            return
        self._counts.stage()
        if (gpu := QUEUEING.device) is not None:
            self._is_queued = True
            self._is_captured = self._is_captured or _cuda.is_capturing(gpu)
        elif self._is_queued:
            require_turn()
            self._wait()

    def __repr__(self) -> str:
        return f"Routing({self._tokens} tokens, top {self._top_k} of {len(self._placement)})"


def checked_routing(routing: object) -> Routing:
    if not isinstance(routing, Routing):
        raise TypeError(f"routing is a {type(routing).__name__}; pass the result of route")
    return routing


def _row_shape(array: Operand, rows: int, of_what: str) -> Shape:
    if array.shape[:1] != (rows,):
        raise ValueError(f"{array.name} has the shape {array.shape}, for {rows} {of_what}")
    return array.shape[1:]


def _fp32_beside(weights: Array, recv: Operand) -> Operand:
    given = Operand("weights", weights)
    require_floats(given)
    if given.element.name != "float32":
        require_turn()
        array = given.array
        if not hasattr(array, "astype") and not hasattr(array, "float"):
            raise TypeError(f"weights is of {given.element.name}; on a device, make it float32")
        given = Operand(
            "weights", array.astype("f4") if hasattr(array, "astype") else array.float()
        )
    if given.device != recv.device and given.count > 0:
        raise ValueError("weights and the result are in different kinds of memory")
    return given.stage()


class Experts(CommunicatorBase):
    @untraced
    def route(
        self,
        expert_ids: Array,
        num_experts: int,
        *,
        placement: Sequence[int | None] | Array | None = None,
        capacity: int | None = None,
    ) -> Routing:
        """Routes this rank's tokens to experts, for `dispatch` and `combine`.

        `expert_ids` has the shape (tokens, k), as int32 or int64, with -1 for none. Ranks may have
        different numbers of tokens.

        `placement` gives each expert's rank, or -1 or None to leave it out. By default rank r has
        the r-th run of experts. The runs are equal, or else the first ones are longer by one.

        `capacity` is the most tokens on any rank. With it, all shapes are static and this call
        waits for no other rank. Without it, the call blocks even in `xfer.on_stream`.
        """
        call = functools.partial(
            self._collective, "route", self._route, expert_ids, num_experts, placement, capacity
        )
        return outside_block(call) if capacity is None and QUEUEING.is_on else call()

    def _route(
        self, expert_ids: Array, num_experts: int, placement: Any, capacity: int | None
    ) -> Routing:
        ids = source("expert_ids", expert_ids)
        if ids.element.name not in ("int32", "int64"):
            raise TypeError(f"expert_ids is of {ids.element.name}; choose int32 or int64")
        if len(ids.shape) != 2:
            raise ValueError(f"expert_ids has the shape {ids.shape}; pass (tokens, k)")
        if capacity is not None and not 0 < (capacity := operator.index(capacity)) < 1 << 31:
            raise ValueError(
                f"the capacity is {capacity}; pass the most tokens on a rank (under 2^31), or None"
            )
        ranks = checked_placement(placement, operator.index(num_experts), self._size)
        routing = Routing(self._poster_for or self, ids, ranks, capacity)
        self._native.route(ids.address, routing.tokens, ids.element.code, routing._native)
        return routing

    @untraced
    @collective
    def dispatch(
        self,
        x: A,
        routing: Routing,
        *,
        compress: CompressionLike | None = None,
        out: A | None = None,
    ) -> A:
        """Sends each token's row of `x` to its experts, and returns the rows for this rank's.

        They are ordered by expert, then by the token's rank, then by token. `routing.counts` says
        how many each expert has. With `compress`, every row is quantized by itself, even one that
        stays on its rank.
        """
        send = source("x", x)
        checked_routing(routing)._before_call()
        shape = _row_shape(send, routing.tokens, "tokens")
        recv = output(out, send, [(routing.rows, *shape)]).stage(
            reads=routing._capacity is not None
        )
        send.keep_apart(recv, None)
        hidden, how = math.prod(shape) * send.element.lanes, for_collective(compress, send)
        self._native.dispatch(
            send.address, recv.address, hidden, send.element.code, routing._native, how
        )
        routing._has_counts = True
        recv.finish()
        return cast(A, recv.array)

    @untraced
    @collective
    def quant_dispatch(
        self,
        x: A,
        scales: Scales,
        routing: Routing,
        format: str | Format | None = None,
        *,
        out: tuple[A, Any] | None = None,
    ) -> tuple[A, Any]:
        """Like `dispatch`, for rows from `xfer.quantize`. Returns quantized rows and their scales.

        The format is inferred as in `quant_all_reduce`.
        """
        given = QuantizedOperands(x, scales, format, None, pads=False)
        checked_routing(routing)._before_call()
        if len(_row_shape(given.like, routing.tokens, "tokens")) != 1:
            raise ValueError(f"x has the shape {given.like.shape}; pass (tokens, hidden)")
        rows, (out_rows, out_scales) = routing.rows, out or (None, None)
        recv = output(out_rows, given.elements, [(rows, given.elements.shape[1])]).stage()
        given.elements.keep_apart(recv, None)
        groups = (rows, *given.scales.shape[1:])
        recv_scales = (
            _nvfp4.ScalesOutput(
                out_scales,
                given.scales,
                groups,
                (rows, 1),
                is_partial=routing._capacity is not None,
            )
            if given.format == NVFP4
            else output(out_scales, given.scales, [groups]).stage()
        )
        self._native.quant_dispatch(
            given.elements.address,
            given.scales_address(),
            recv.address,
            recv_scales.address,
            given.width,
            routing._native,
            given.for_library(),
        )
        routing._has_counts = True
        recv.finish()
        recv_scales.finish()
        return recv.array, recv_scales.array

    @untraced
    @collective
    def combine(
        self,
        outputs: A,
        routing: Routing,
        weights: Array | None = None,
        *,
        compress: CompressionLike | None = None,
        output_dtype: Any = None,
        out: A | None = None,
    ) -> A:
        """Brings the experts' `outputs` back to their tokens, and returns each token's sum.

        `outputs` has its rows as `dispatch` returned them, and `weights` has the shape of the ids.
        With out(t, j) as the row of token t's j-th expert, the result is
        `weights[t, 0] * out(t, 0) + weights[t, 1] * out(t, 1) + ...`, in fp32 and in that order. An
        id of -1 or of an expert that is left out adds nothing. The sum is rounded once to
        `output_dtype`, which defaults to the type of `out`, or else of `outputs`.
        """
        send = source("outputs", outputs)
        require_floats(send)
        checked_routing(routing)._before_call()
        shape = _row_shape(send, routing.rows, "rows")
        if output_dtype is None:
            output_dtype = (send if out is None else Operand("out", out)).array.dtype
        recv = output(out, send, [(routing.tokens, *shape)], element_of(output_dtype))
        require_floats(recv.stage(reads=False))
        send.keep_apart(recv, None)
        factors = None if weights is None else _fp32_beside(weights, recv)
        if factors and factors.shape != (ids := (routing.tokens, routing.top_k)):
            raise ValueError(f"weights has the shape {factors.shape}, and the expert ids {ids}")
        self._native.combine(
            send.address,
            factors.address if factors else 0,
            recv.address,
            math.prod(shape),
            send.element.code,
            recv.element.code,
            routing._native,
            for_collective(compress, send),
        )
        recv.finish()
        return cast(A, recv.array)

    route_async = in_background(route)
    dispatch_async = in_background(dispatch)
    quant_dispatch_async = in_background(quant_dispatch)
    combine_async = in_background(combine)
