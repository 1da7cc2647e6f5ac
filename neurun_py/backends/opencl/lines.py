"""Operations along axes: reductions, softmax and normalisations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.backends.opencl import quantization
from neurun_py.backends.opencl.elementwise import affine, type_name, unknown_type
from neurun_py.backends.opencl.movement import transposed
from neurun_py.backends.opencl.programs import LINES, MIXED
from neurun_py.backends.opencl.rules import builds, not_floats, wrong_type
from neurun_py.backends.opencl.steps import Buffer, Builder
from neurun_py.ir import Node, Operand, Shape, ops
from neurun_py.ir.graph import is_bytes
from neurun_py.semantics.quantized.softmax import exponentials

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


def _fold(b: Builder, fold: str, x: Buffer, shape: tuple[int, int, int], y: int, divisor: int = 1) -> int:
    """Along the middle axis."""
    outer, length, inner = shape
    fields = {"length": length, "inner": inner, "vectors": b.vectors(inner), "fold": fold, "divisor": divisor}
    items = outer * b.vectors(inner) * b.tiles.work_group
    b.launch(LINES, "reduce_columns" if inner > 1 else "reduce_lines", fields, [x, y], items, GROUP=b.tiles.work_group)
    return y


@builds(*_FOLDS, unless=not_floats)
def reduce(b: Builder, op: ops.Reduction, node: Node, _: Sequence[Node]) -> None:
    x, length, inner = _as_columns(b, node.inputs[0], op.axes)
    shape = (node.output.type.size // inner, length, inner)
    _fold(b, _FOLDS[type(op)], x, shape, b.write(node.output), length if isinstance(op, ops.Mean) else 1)


@builds(ops.DynamicQuantize)
def dynamic_quantize(b: Builder, op: ops.Op, node: Node, _: Sequence[Node]) -> None:
    """Each extreme is folded over the rows and then among them, so that many work-groups share the work."""
    (x,), extremes = node.inputs, []
    rows = math.prod(x.shape[:-1])
    for fold in ("SMALLEST", "LARGEST"):
        of_rows = _fold(b, fold, b.read(x), (rows, x.type.size // rows, 1), b.scratch(4 * rows))
        extremes.append(_fold(b, fold, of_rows, (1, rows, 1), b.scratch(4)))
    b.launch(MIXED, "quantize_dynamically", {"items": x.type.size}, [b.read(x), *extremes, *map(b.write, node.outputs)])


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


def _on_columns(b: Builder, kernel: str, node: Node, axes: Sequence[int], *tables: Buffer, **fields: Any) -> None:
    (x,), y = node.inputs, node.output
    buffer, length, inner = _as_columns(b, x, axes)
    fields |= {"items": x.type.size // length, "length": length, "inner": inner}
    b.launch(MIXED, kernel, {**fields, "type_x": type_name(x), "type_y": type_name(y)}, [buffer, b.write(y), *tables])


@builds(ops.ArgMax, ops.ArgMin, unless=unknown_type)
def arg_extreme(b: Builder, op: ops.ArgReduction, node: Node, _: Sequence[Node]) -> None:
    _on_columns(
        b, "arg_extreme", node, op.axes, wanted="ABOVE" if isinstance(op, ops.ArgMax) else "BELOW", last=op.last
    )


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
    _on_columns(b, "fold_integers", node, op.axes, function=_INTEGER_FOLDS[type(op)])


@builds(ops.CumSum, unless=lambda node: wrong_type(node) if node.output.quantization else unknown_type(node))
def running_sum(b: Builder, op: ops.CumSum, node: Node, _: Sequence[Node]) -> None:
    _on_columns(b, "running_sum", node, [op.axis], exclusive=op.exclusive, reverse=op.reverse)


def _not_bytes(node: Node) -> str | None:
    x = node.inputs[0]
    return unknown_type(node) or quantization.odd_rescale(node) if is_bytes(x) and x.quantization else wrong_type(node)


@builds(ops.Summation, unless=_not_bytes)
def quantized_sum(b: Builder, op: ops.Summation, node: Node, _: Sequence[Node]) -> None:
    assert op.rescale
    fields = {"rescale": quantization.rescale_fields(op.rescale), "range": quantization.value_range(node.output)}
    _on_columns(b, "quantized_sum", node, op.axes, zero=quantization.stored_zero(node.inputs[0]), **fields)


@builds(ops.Softmax, unless=_not_bytes)
def quantized_softmax(b: Builder, op: ops.Softmax, node: Node, _: Sequence[Node]) -> None:
    """The output's type spans 0 to 1, whatever its scale says."""
    bounds, table = quantization.bounds(node.output), b.table(exponentials(node).astype(np.int32))
    fields = {"bits": 8 * node.output.dtype.itemsize, "range": {"zero": bounds["low"], **bounds}}
    _on_columns(b, "quantized_softmax", node, [op.axis], table, **fields)
