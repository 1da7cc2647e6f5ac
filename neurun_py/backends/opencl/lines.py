"""Operations along axes: reductions, softmax and normalisations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.backends.opencl import quantization
from neurun_py.backends.opencl.elementwise import affine, type_name, unknown_type
from neurun_py.backends.opencl.movement import transposed
from neurun_py.backends.opencl.programs import LINES, MIXED
from neurun_py.backends.opencl.rules import builds, is_float, not_floats, wrong_type
from neurun_py.backends.opencl.steps import Buffer, Builder
from neurun_py.backends.opencl.tiles import Tiles
from neurun_py.ir import Node, Operand, Shape, ops
from neurun_py.ir.arithmetic import ceil_div
from neurun_py.ir.graph import is_bytes
from neurun_py.semantics.quantized.softmax import exponentials

_LEAST_STEPS = 64  # of a work-item along a piece of a line, or a further launch would cost more than it gains
_FOLDS = {ops.Mean: "TOTAL", ops.ReduceSum: "TOTAL", ops.ReduceMax: "LARGEST", ops.ReduceMin: "SMALLEST"}
_INTEGER_FOLDS = {
    ops.ReduceSum: "ADD",
    **dict.fromkeys((ops.ReduceMax, ops.ReduceAny), "MAXIMUM"),
    **dict.fromkeys((ops.ReduceMin, ops.ReduceAll), "MINIMUM"),
}


def _moved_last(shape: Shape, axes: Sequence[int]) -> tuple[int, ...]:
    return (*(axis for axis in range(len(shape)) if axis not in axes), *axes)


def _as_columns(b: Builder, x: Operand, axes: Sequence[int]) -> tuple[Buffer, int, int]:
    """The input as [outer, length, inner], with its length and its inner size. Axes that lie apart need a copy."""
    long = [axis for axis in axes if x.shape[axis] > 1]
    length = math.prod(x.shape[axis] for axis in long)
    if not long or math.prod(x.shape[long[0] : long[-1] + 1]) == length:
        return b.read(x), length, math.prod(x.shape[long[-1] + 1 :]) if long else x.type.size
    return transposed(b, b.read(x), x.shape, _moved_last(x.shape, axes), x.dtype), length, 1


def _cut(length: int, lines: int, busy: int, least: int) -> dict[str, int]:
    """Into enough pieces for `busy` workers, each of `least` or more. Their results make a line no longer than one."""
    piece = ceil_div(length, max(min(ceil_div(busy, lines), length // least, math.isqrt(length)), 1))
    return {"length": length, "piece": piece, "pieces": ceil_div(length, piece)}


def _fold(b: Builder, fold: str, x: Buffer, shape: tuple[int, int, int], y: int, divisor: int = 1) -> int:
    """Along the middle axis."""
    (outer, length, inner), group = shape, b.tiles.work_group
    vectors, least = b.vectors(inner), _LEAST_STEPS * group * (1 if inner > 1 else b.tiles.width)
    fields = _cut(length, outer * vectors, b.tiles.busy_groups, least)
    pieces = fields["pieces"]
    target = y if pieces == 1 else b.scratch(4 * outer * pieces * inner)
    fields |= {"inner": inner, "vectors": vectors, "divisor": divisor if pieces == 1 else 1}
    kernel = "reduce_columns" if inner > 1 else "reduce_lines"
    b.launch(LINES, kernel, {**fields, "fold": fold}, [x, target], outer * pieces * vectors * group, GROUP=group)
    return y if pieces == 1 else _fold(b, fold, target, (outer, pieces, inner), y, divisor)


@builds(*_FOLDS, unless=not_floats)
def reduce(b: Builder, op: ops.Reduction, node: Node, _: Sequence[Node]) -> None:
    x, length, inner = _as_columns(b, node.inputs[0], op.axes)
    shape = (node.output.type.size // inner, length, inner)
    _fold(b, _FOLDS[type(op)], x, shape, b.write(node.output), length if isinstance(op, ops.Mean) else 1)


def _not_as_in_tflite(node: Node) -> str | None:
    assert isinstance(node.op, ops.QuantizeItems)
    return (
        "it takes only TFLite's levels, along the first axis" if node.op.axis or node.op.levels == "unsigned" else None
    )


@builds(ops.DynamicQuantize)
def dynamic_quantize(b: Builder, op: ops.Op, node: Node, _: Sequence[Node]) -> None:
    (x,) = node.inputs
    extremes = [_fold(b, fold, b.read(x), (1, x.type.size, 1), b.scratch(4)) for fold in ("SMALLEST", "LARGEST")]
    b.launch(MIXED, "quantize_dynamically", {"items": x.type.size}, [b.read(x), *extremes, *map(b.write, node.outputs)])


@builds(ops.QuantizeItems, unless=_not_as_in_tflite)
def quantize_items(b: Builder, op: ops.QuantizeItems, node: Node, _: Sequence[Node]) -> None:
    (x,) = node.inputs
    shape = x.shape[0], x.type.size // x.shape[0], 1
    extremes = [_fold(b, fold, b.read(x), shape, b.scratch(4 * shape[0])) for fold in ("SMALLEST", "LARGEST")]
    fields = {"items": x.type.size, "length": shape[1], "is_symmetric": op.levels == "symmetric"}
    b.launch(MIXED, "quantize_items", fields, [b.read(x), *extremes, *map(b.write, node.outputs)])


@builds(ops.LRN, unless=not_floats)
def local_response(b: Builder, op: ops.LRN, node: Node, _: Sequence[Node]) -> None:
    x, length, inner = _as_columns(b, node.inputs[0], [op.axis])
    fields = {name: getattr(op, name) for name in ("before", "after", "bias", "alpha", "beta")}
    fields |= {"items": node.output.type.size, "length": length, "inner": inner}
    b.launch(MIXED, "local_response", fields, [x, b.write(node.output)])


def _along_lines(
    b: Builder, kernel: str, fields: dict[str, Any], buffers: list[Any], shape: Shape, axes: Sequence[int]
) -> None:
    """A kernel from the first buffer to the second. Where the axes are not the last, it runs between two transposes."""
    (x, y, *others), order, floats = buffers, _moved_last(shape, axes), np.dtype(np.float32)
    length = math.prod(shape[axis] for axis in axes)
    long = [axis for axis in order if shape[axis] > 1]
    moves = long != sorted(long)
    lines = [transposed(b, x, shape, order, floats), b.scratch(4 * math.prod(shape))] if moves else [x, y]
    items = math.prod(shape) // length * b.tiles.work_group
    b.launch(LINES, kernel, {**fields, "length": length}, [*lines, *others], items, GROUP=b.tiles.work_group)
    if moves:
        transposed(b, lines[1], [shape[axis] for axis in order], tuple(map(order.index, range(len(shape)))), floats, y)


@builds(ops.Softmax, ops.LogSoftmax, unless=not_floats)
def softmax(b: Builder, op: ops.Softmax | ops.LogSoftmax, node: Node, _: Sequence[Node]) -> None:
    fields = {"function": "SOFTMAX" if isinstance(op, ops.Softmax) else "LOG_SOFTMAX", "beta": getattr(op, "beta", 1)}
    _along_lines(b, "softmax", fields, [b.read(node.inputs[0]), b.write(node.output)], node.output.shape, [op.axis])


@builds(ops.L2Normalization, unless=not_floats)
def l2_normalization(b: Builder, op: ops.L2Normalization, node: Node, _: Sequence[Node]) -> None:
    buffers = [b.read(node.inputs[0]), b.write(node.output), None, None]
    _along_lines(b, "normalise", {"function": "L2_NORM", "epsilon": op.epsilon}, buffers, node.output.shape, [op.axis])


@builds(ops.Normalization, ops.GroupNorm, unless=not_floats)
def normalization(b: Builder, op: ops.Normalization | ops.GroupNorm, node: Node, _: Sequence[Node]) -> None:
    """The kernel itself applies a scale and an offset that have one value for each place of a line."""
    (x, scale, offset), y = node.inputs, node.output
    shape, axes = x.shape, getattr(op, "axes", (1, 2, 4))
    if isinstance(op, ops.GroupNorm):
        shape = (*x.shape[:3], op.groups, x.shape[3] // op.groups)
    fields = {"function": "RMS_NORM" if isinstance(op, ops.RMSNorm) else "CENTRED_NORM", "epsilon": op.epsilon}
    line = tuple(extent if axis in axes else 1 for axis, extent in enumerate(shape))
    if shape == x.shape and all((1,) * (len(shape) - len(each.shape)) + each.shape == line for each in (scale, offset)):
        buffers = [b.read(x), b.write(y), b.read(scale), b.read(offset)]
        _along_lines(b, "normalise", {**fields, "is_affine": True}, buffers, shape, axes)
    else:
        standard = b.scratch(y.type.nbytes)
        _along_lines(b, "normalise", fields, [b.read(x), standard, None, None], shape, axes)
        affine(b, (standard, y.shape), scale, offset, y)


class _Columns:
    """A node's input as lines, for the kernels that take a `Column`."""

    def __init__(self, b: Builder, node: Node, axes: Sequence[int]) -> None:
        (x,), self._b = node.inputs, b
        self._x, length, inner = _as_columns(b, x, axes)
        self._lines, self._y = x.type.size // length, node.output
        self._fields: dict[str, Any] = {"inner": inner, "type_x": type_name(x), **_column_cut(node, length, b.tiles)}

    @property
    def pieces(self) -> int:
        return int(self._fields["pieces"])

    def partials(self, kernel: str, *buffers: Buffer | None, **fields: Any) -> int | None:
        """An int64 for each piece. None where a line is one piece."""
        if self.pieces == 1:
            return None
        results = self._b.scratch(8 * self._lines * self.pieces)
        self._launch(kernel, [results, *buffers], fields | {"type_y": "INT64"})
        return results

    def fold_pieces(self, function: str) -> None:
        """From here on, a line holds the folds of its pieces, and is whole."""
        if (results := self.partials("fold_integers", function=function)) is not None:
            self._x = results
            self._fields |= {"type_x": "INT64", "length": self.pieces, "piece": self.pieces, "pieces": 1}

    def finish(self, kernel: str, *buffers: Buffer | None, **fields: Any) -> None:
        fields |= {"type_y": type_name(self._y), "partials": self.pieces if self.pieces > 1 else 0}
        self._launch(kernel, [self._b.write(self._y), *buffers], fields)

    def _launch(self, kernel: str, buffers: list[Buffer | None], fields: dict[str, Any]) -> None:
        fields = self._fields | fields
        self._b.launch(MIXED, kernel, {**fields, "items": self._lines * fields["pieces"]}, [self._x, *buffers])


def _column_cut(node: Node, length: int, tiles: Tiles) -> dict[str, int]:
    # A running sum of floats keeps its order: in another, its rounding would drift from the peers' along the line.
    keeps_order = isinstance(node.op, ops.CumSum) and is_float(node.output)
    busy = 1 if keeps_order else tiles.busy_groups * tiles.map_group
    return _cut(length, node.inputs[0].type.size // length, busy, _LEAST_STEPS)


def work_groups(node: Node, tiles: Tiles) -> float:
    """How many can work on the node at once, where its lines limit that. A part of one has idle work-items."""
    op, x = node.op, node.inputs[0]
    if not isinstance(
        op, ops.Reduction | ops.Softmax | ops.LogSoftmax | ops.L2Normalization | ops.CumSum | ops.Normalization
    ):
        return math.inf
    length = math.prod(x.shape[axis] for axis in getattr(op, "axes", None) or [getattr(op, "axis", 0)])
    lines = x.type.size // length
    if is_float(x) and not isinstance(op, ops.ArgReduction | ops.CumSum):
        return math.inf if isinstance(op, ops.Reduction) else lines
    return lines * _column_cut(node, length, tiles)["pieces"] / tiles.map_group


@builds(ops.ArgMax, ops.ArgMin, unless=unknown_type)
def arg_extreme(b: Builder, op: ops.ArgReduction, node: Node, _: Sequence[Node]) -> None:
    columns = _Columns(b, node, op.axes)
    fields = {"wanted": "ABOVE" if isinstance(op, ops.ArgMax) else "BELOW", "last": op.last}
    columns.finish("arg_extreme", columns.partials("arg_extreme", None, **fields), pieces=1, **fields)


def _not_integers(node: Node) -> str | None:
    """The extremes of stored values are those of the real ones, but their sum is not."""
    x = node.inputs[0]
    return (
        wrong_type(node)
        if x.dtype.kind == "f" or (x.quantization and isinstance(node.op, ops.Summation))
        else unknown_type(node)
    )


@builds(*_INTEGER_FOLDS, unless=_not_integers)
def fold_integers(b: Builder, op: ops.Reduction, node: Node, _: Sequence[Node]) -> None:
    columns, function = _Columns(b, node, op.axes), _INTEGER_FOLDS[type(op)]
    columns.fold_pieces(function)
    columns.finish("fold_integers", function=function)


@builds(ops.CumSum, unless=lambda node: wrong_type(node) if node.output.quantization else unknown_type(node))
def running_sum(b: Builder, op: ops.CumSum, node: Node, _: Sequence[Node]) -> None:
    columns = _Columns(b, node, [op.axis])
    sums = columns.partials("fold_integers", function="ADD")
    columns.finish("running_sum", sums, exclusive=op.exclusive, reverse=op.reverse)


def _not_bytes(node: Node) -> str | None:
    x = node.inputs[0]
    return unknown_type(node) or quantization.odd_rescale(node) if is_bytes(x) and x.quantization else wrong_type(node)


@builds(ops.Summation, unless=_not_bytes)
def quantized_sum(b: Builder, op: ops.Summation, node: Node, _: Sequence[Node]) -> None:
    assert op.rescale
    fields = {"rescale": quantization.rescale_fields(op.rescale), "range": quantization.value_range(node.output)}
    (x,), columns = node.inputs, _Columns(b, node, op.axes)
    zeros = quantization.stored_zero(x) * (x.type.size // node.output.type.size)
    columns.fold_pieces("ADD")
    columns.finish("quantized_sum", zeros=zeros % (1 << 32), **fields)


@builds(ops.Softmax, unless=_not_bytes)
def quantized_softmax(b: Builder, op: ops.Softmax, node: Node, _: Sequence[Node]) -> None:
    """The output's type spans 0 to 1, whatever its scale says."""
    bounds, table = quantization.bounds(node.output), b.table(exponentials(node).astype(np.int32))
    fields = {"bits": 8 * node.output.dtype.itemsize, "range": {"zero": bounds["low"], **bounds}}
    columns = _Columns(b, node, [op.axis])
    peaks = columns.partials("fold_integers", function="MAXIMUM")
    sums = columns.partials("quantized_softmax", table, peaks, None, partials=columns.pieces, gives_sums=True)
    columns.finish("quantized_softmax", table, peaks, sums, **fields)
