"""The collectives. Each has an asynchronous form that ends in _async and returns a Future."""

from collections.abc import Sequence
from typing import Any, Literal, cast

from xfer._calls import CommunicatorBase, collective, in_background
from xfer._errors import choose
from xfer._formats import CompressionLike, Format, for_collective
from xfer._operands import A, Array, Operand, Shape, output, source
from xfer._parts import UnevenParts, divided, joined
from xfer._quantized import QuantizedOperands, Scales

# The reduction operators. The last three are bitwise.
Op = Literal["sum", "prod", "max", "min", "avg", "band", "bor", "bxor"]
# The reduction operators that the quantized collectives support.
QuantOp = Literal["sum", "max", "min"]


def _result(operand: Operand, _like: A | None) -> A:
    operand.finish()
    return cast(A, operand.array)


def _receiver(
    out: Array | None, send: Operand, shapes: list[Shape], part: int | None = None
) -> Operand:
    """Prepares the output, and copies `send` if the two overlap.

    No copy is needed if the shorter array is part number `part` of the longer, because the library
    supports that overlap as the in-place form.
    """
    recv = output(out, send, shapes).stage(reads=False)
    if out is not None:
        send.keep_apart(recv, part)
    return recv


def _in_place_or_out(a: Array, out: Array | None) -> tuple[Operand, Operand]:
    if out is None or out is a:
        both = Operand("a", a, writes=True).stage()
        return both, both
    send = source("a", a)
    return send, _receiver(out, send, [send.shape], 0)


def _refuse_uneven(compress: CompressionLike | None) -> None:
    if compress is not None:
        raise ValueError("compress does not go with counts here; pad the parts to one length")


def _quant_op(op: QuantOp, result: Operand) -> int:
    return choose("op", op, {name: result.element.ops[name] for name in ("sum", "max", "min")})


class Collectives(CommunicatorBase):
    @collective
    def barrier(self) -> None:
        """Blocks until every rank has called `barrier`."""
        self._native.barrier()

    @collective
    def all_reduce(
        self, a: A, op: Op = "sum", *, compress: CompressionLike | None = None, out: A | None = None
    ) -> A:
        """Reduces `a` across all ranks, in place or into `out`, and returns the result.

        All ranks get bit-identical results.
        """
        send, recv = _in_place_or_out(a, out)
        element, how = send.element, for_collective(compress, send)
        self._native.all_reduce(
            send.address, recv.address, send.count, element.code, element.op_code(op), how
        )
        return _result(recv, a)

    @collective
    def reduce(self, a: A, root: int = 0, op: Op = "sum", *, out: A | None = None) -> A | None:
        """Like `all_reduce`, but only `root` gets the result. Other ranks get None."""
        is_root = self._rank == root
        send, recv = _in_place_or_out(a, out) if is_root else (source("a", a),) * 2
        element = send.element
        self._native.reduce(
            send.address, recv.address, send.count, element.code, element.op_code(op), root
        )
        return _result(recv, a) if is_root else None

    @collective
    def broadcast(self, a: A, root: int = 0, *, compress: CompressionLike | None = None) -> A:
        """Overwrites `a` with the root's `a`, and returns it.

        With `compress`, the root's own `a` is also overwritten with the rounded values.
        """
        writes = self._rank != root or compress is not None
        both = Operand("a", a, writes=writes).stage(reads=self._rank == root)
        how = for_collective(compress, both)
        self._native.broadcast(both.address, both.address, both.count, both.element.code, root, how)
        return _result(both, a) if writes else a

    @collective
    def all_gather(
        self,
        a: A,
        *,
        counts: Sequence[int] | None = None,
        compress: CompressionLike | None = None,
        out: A | None = None,
    ) -> A:
        """Returns the `a` of all ranks, concatenated along the first axis.

        If the arrays differ in length, pass each rank's number of rows as `counts`.
        """
        send = source("a", a)
        if counts is None:
            recv = _receiver(out, send, joined(send.shape, self._size), self._rank)
            how = for_collective(compress, send)
            self._native.all_gather(send.address, recv.address, send.count, send.element.code, how)
        else:
            _refuse_uneven(compress)
            rows = UnevenParts("counts", counts, send, self._size)
            rows.require_array_is(self._rank)
            recv = _receiver(out, send, [rows.shape()])
            self._native.all_gatherv(send.address, recv.address, rows.counts, send.element.code)
        return _result(recv, a)

    @collective
    def reduce_scatter(
        self,
        a: A,
        op: Op = "sum",
        *,
        counts: Sequence[int] | None = None,
        compress: CompressionLike | None = None,
        out: A | None = None,
    ) -> A:
        """Reduces `a` across all ranks, and returns this rank's part of the result.

        The first axis is split equally, unless `counts` gives each rank's number of rows.
        """
        send = source("a", a)
        code, op_code = send.element.code, send.element.op_code(op)
        if counts is None:
            recv = _receiver(out, send, divided("a", send.shape, self._size), self._rank)
            how = for_collective(compress, send)
            self._native.reduce_scatter(send.address, recv.address, recv.count, code, op_code, how)
        else:
            _refuse_uneven(compress)
            rows = UnevenParts("counts", counts, send, self._size)
            rows.require_array_is()
            recv = _receiver(out, send, [rows.shape(self._rank)])
            self._native.reduce_scatterv(send.address, rows.counts, recv.address, code, op_code)
        return _result(recv, a)

    @collective
    def gather(self, a: A, root: int = 0, *, out: A | None = None) -> A | None:
        """Like `all_gather`, but only `root` gets the result. Other ranks get None."""
        recv = send = source("a", a)
        if self._rank == root:
            recv = _receiver(out, send, joined(send.shape, self._size), self._rank)
        self._native.gather(send.address, recv.address, send.count, send.element.code, root)
        return _result(recv, a) if self._rank == root else None

    @collective
    def scatter(self, a: A | None, root: int = 0, *, out: A | None = None) -> A:
        """Splits the root's `a` along the first axis, and returns this rank's part.

        Other ranks pass either None and `out`, or an `a` with the shape of the root's `a`.
        """
        if a is None and self._rank != root:
            send = recv = Operand("out", out, writes=True).stage(reads=False)
        else:
            send = source("a", a) if self._rank == root else Operand("a", a)
            recv = _receiver(out, send, divided("a", send.shape, self._size), self._rank)
        self._native.scatter(send.address, recv.address, recv.count, recv.element.code, root)
        return _result(recv, a)

    @collective
    def all_to_all(
        self,
        a: A,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        compress: CompressionLike | None = None,
        out: A | None = None,
    ) -> A:
        """Sends part r of `a` to rank r, and returns the parts received from all ranks.

        The first axis is split equally. For unequal parts, every rank passes both `send_counts` and
        `recv_counts`, in rows.
        """
        send = source("a", a)
        code, how = send.element.code, for_collective(compress, send)
        if send_counts is None and recv_counts is None:
            divided("a", send.shape, self._size)
            recv = _receiver(out, send, [send.shape], self._rank)
            self._native.all_to_all(send.address, recv.address, send.count // self._size, code, how)
        else:
            sent = UnevenParts("send_counts", send_counts, send, self._size)
            sent.require_array_is()
            received = UnevenParts("recv_counts", recv_counts, send, self._size)
            recv = _receiver(out, send, [received.shape()])
            self._native.all_to_allv(
                send.address, sent.counts, recv.address, received.counts, code, how
            )
        return _result(recv, a)

    @collective
    def quant_all_reduce(
        self,
        x: A,
        scales: Scales,
        format: str | Format | None = None,
        op: QuantOp = "sum",
        output_dtype: Any = None,
        *,
        out: A | None = None,
    ) -> A:
        """Dequantizes the `x` of all ranks, and returns their reduction.

        The reduction is computed in fp32 in rank order, and rounded once to `output_dtype`. That
        type defaults to the type of `out`, or to float32 without `out`. The format is inferred from
        the types and shapes of `x` and `scales`. If either is uint8, pass `format`.
        """
        given = QuantizedOperands(x, scales, format, out)
        recv = given.output(out, output_dtype, [given.shape])
        self._native.quant_all_reduce(
            *given.arguments(recv), _quant_op(op, recv), given.for_library()
        )
        return _result(recv, x)

    @collective
    def quant_reduce_scatter(
        self,
        x: A,
        scales: Scales,
        format: str | Format | None = None,
        op: QuantOp = "sum",
        output_dtype: Any = None,
        *,
        out: A | None = None,
    ) -> A:
        """Like `quant_all_reduce`, but returns only this rank's part along the first axis."""
        given = QuantizedOperands(x, scales, format, out)
        recv = given.output(out, output_dtype, divided("x", given.shape, self._size))
        self._native.quant_reduce_scatter(
            *given.arguments(recv), _quant_op(op, recv), given.for_library()
        )
        return _result(recv, x)

    barrier_async = in_background(barrier)
    all_reduce_async = in_background(all_reduce)
    reduce_async = in_background(reduce)
    broadcast_async = in_background(broadcast)
    all_gather_async = in_background(all_gather)
    reduce_scatter_async = in_background(reduce_scatter)
    gather_async = in_background(gather)
    scatter_async = in_background(scatter)
    all_to_all_async = in_background(all_to_all)
    quant_all_reduce_async = in_background(quant_all_reduce)
    quant_reduce_scatter_async = in_background(quant_reduce_scatter)
