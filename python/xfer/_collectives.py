"""The collectives. Each has a twin that ends in _async, and returns a Future."""

from collections.abc import Sequence
from typing import Any, Literal, cast

from xfer._calls import Member, collective, in_background
from xfer._errors import choose
from xfer._formats import CompressionLike, Format, for_collective
from xfer._operands import A, Array, Operand, Shape, output, source
from xfer._parts import Rows, divided, joined
from xfer._quantized import Quantized

# How a reduction combines the ranks' elements. The last three are bitwise.
Op = Literal["sum", "prod", "max", "min", "avg", "band", "bor", "bxor"]
# The ops of the quantized collectives.
QuantOp = Literal["sum", "max", "min"]


def _result(operand: Operand, _like: A | None) -> A:
    operand.finish()
    return cast(A, operand.array)


def _receiver(
    out: Array | None, send: Operand, shapes: list[Shape], part: int | None = None
) -> Operand:
    """`part` is the one that the library takes in place."""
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


class Collectives(Member):
    @collective
    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._native.barrier()

    @collective
    def all_reduce(
        self, a: A, op: Op = "sum", *, compress: CompressionLike | None = None, out: A | None = None
    ) -> A:
        """Reduces all ranks' `a`, in place or into `out`. All get the same bits."""
        send, recv = _in_place_or_out(a, out)
        element, how = send.element, for_collective(compress, send)
        self._native.all_reduce(
            send.address, recv.address, send.count, element.code, element.op_code(op), how
        )
        return _result(recv, a)

    @collective
    def reduce(self, a: A, root: int = 0, op: Op = "sum", *, out: A | None = None) -> A | None:
        """As all_reduce, with the result on `root` alone. The others get None."""
        is_root = self._rank == root
        send, recv = _in_place_or_out(a, out) if is_root else (source("a", a),) * 2
        element = send.element
        self._native.reduce(
            send.address, recv.address, send.count, element.code, element.op_code(op), root
        )
        return _result(recv, a) if is_root else None

    @collective
    def broadcast(self, a: A, root: int = 0, *, compress: CompressionLike | None = None) -> A:
        """Fills `a` with the root's. With compression, the root's is rounded like the others."""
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
        """All ranks' `a`, joined along the first axis. If their lengths differ, pass `counts`."""
        send = source("a", a)
        if counts is None:
            recv = _receiver(out, send, joined(send.shape, self._size), self._rank)
            how = for_collective(compress, send)
            self._native.all_gather(send.address, recv.address, send.count, send.element.code, how)
        else:
            _refuse_uneven(compress)
            rows = Rows("counts", counts, send, self._size)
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
        """This rank's part of the reduction. The first axis is divided equally, or by `counts`."""
        send = source("a", a)
        code, op_code = send.element.code, send.element.op_code(op)
        if counts is None:
            recv = _receiver(out, send, divided("a", send.shape, self._size), self._rank)
            how = for_collective(compress, send)
            self._native.reduce_scatter(send.address, recv.address, recv.count, code, op_code, how)
        else:
            _refuse_uneven(compress)
            rows = Rows("counts", counts, send, self._size)
            rows.require_array_is()
            recv = _receiver(out, send, [rows.shape(self._rank)])
            self._native.reduce_scatterv(send.address, rows.counts, recv.address, code, op_code)
        return _result(recv, a)

    @collective
    def gather(self, a: A, root: int = 0, *, out: A | None = None) -> A | None:
        """As all_gather, with the result on `root` alone. The others get None."""
        recv = send = source("a", a)
        if self._rank == root:
            recv = _receiver(out, send, joined(send.shape, self._size), self._rank)
        self._native.gather(send.address, recv.address, send.count, send.element.code, root)
        return _result(recv, a) if self._rank == root else None

    @collective
    def scatter(self, a: A | None, root: int = 0, *, out: A | None = None) -> A:
        """This rank's part of the root's `a`. The others pass `out`, or an `a` of that shape."""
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
        """Sends part r of `a` to rank r, and returns the parts from all ranks.

        The first axis is divided equally, or on all ranks by the two lists of counts.
        """
        send = source("a", a)
        code, how = send.element.code, for_collective(compress, send)
        if send_counts is None and recv_counts is None:
            divided("a", send.shape, self._size)
            recv = _receiver(out, send, [send.shape], self._rank)
            self._native.all_to_all(send.address, recv.address, send.count // self._size, code, how)
        else:
            sent = Rows("send_counts", send_counts, send, self._size)
            sent.require_array_is()
            received = Rows("recv_counts", recv_counts, send, self._size)
            recv = _receiver(out, send, [received.shape()])
            self._native.all_to_allv(
                send.address, sent.counts, recv.address, received.counts, code, how
            )
        return _result(recv, a)

    @collective
    def quant_all_reduce(
        self,
        x: A,
        scales: Array,
        format: str | Format | None = None,
        op: QuantOp = "sum",
        output_dtype: Any = None,
        *,
        out: A | None = None,
    ) -> A:
        """Dequantizes all ranks' `x`, and reduces that in fp32 in rank order, with one rounding.

        The format follows from the types and the shapes, unless they are raw bytes. The result is
        of `output_dtype`: by default that of `out`, or else float32.
        """
        given = Quantized(x, scales, format, out)
        recv = given.output(out, output_dtype, [given.shape])
        self._native.quant_all_reduce(
            *given.arguments(recv), _quant_op(op, recv), given.for_library()
        )
        return _result(recv, x)

    @collective
    def quant_reduce_scatter(
        self,
        x: A,
        scales: Array,
        format: str | Format | None = None,
        op: QuantOp = "sum",
        output_dtype: Any = None,
        *,
        out: A | None = None,
    ) -> A:
        """This rank's part of quant_all_reduce's result, divided along the first axis."""
        given = Quantized(x, scales, format, out)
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
