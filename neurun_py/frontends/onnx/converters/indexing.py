"""Operators that take their indices from data."""

from dataclasses import replace

import numpy as np

from neurun_py.frontends.indexing import reversed_sequences
from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.registry import FIRST, converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import BOOL, INT64

_REDUCTIONS = {name: name for name in ("none", "add", "mul", "max", "min")}


@converts("Gather", quantized=FIRST)
def gather(node: Builder, x: Operand, indices: Operand) -> Operand:
    axis = node.axis(node["axis"], len(x.shape))
    if indices.constant and indices.type.size == 1 and indices.dtype.kind == "i" and not x.constant:
        index, extent = node.integer(indices), x.shape[axis]
        require(-extent <= index < extent, f"index {index} is out of range for an axis of {extent}")
        picked = node.slice(x, {axis: Span(index + extent if index < 0 else index, 1)})
        return node.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return node.emit_all(ops.Gather(axis=axis), (x, indices))[0]


@converts("GatherElements")
def gather_elements(node: Builder, x: Operand, indices: Operand) -> Operand:
    return node.emit(ops.GatherElements(axis=node.axis(node["axis"], len(x.shape))), x, indices)


@converts("GatherND")
def gather_nd(node: Builder, x: Operand, indices: Operand) -> Operand:
    return node.emit(ops.GatherNd(batch_dims=node.get("batch_dims", 0)), x, indices)


@converts("ScatterND")
def scatter_nd(node: Builder, x: Operand, indices: Operand, updates: Operand) -> Operand:
    return _scatter(node, ops.ScatterNd(), x, indices, updates)


@converts("ScatterElements", "Scatter")
def scatter_elements(node: Builder, x: Operand, indices: Operand, updates: Operand) -> Operand:
    axis, maker = node.axis(node["axis"], len(x.shape)), indices.producer
    # PyTorch scatters whole rows by expanding one index for each.
    if axis == 0 and maker and isinstance(maker.op, ops.Expand) and updates.shape[1:] == x.shape[1:]:
        (column,) = maker.inputs
        if column.shape == (updates.shape[0], *[1] * (len(x.shape) - 1)) and indices.shape == updates.shape:
            return _scatter(node, ops.ScatterNd(), x, node.reshape(column, (column.shape[0], 1)), updates)
    return _scatter(node, ops.ScatterElements(axis=axis), x, indices, updates)


def _scatter(node: Builder, op: ops.Scatter, x: Operand, indices: Operand, updates: Operand) -> Operand:
    if node.get("reduction") != "mean":
        return node.emit(replace(op, reduction=node.choose("reduction", _REDUCTIONS, "none")), x, indices, updates)
    require(x.dtype != BOOL, "it takes the mean of bools")
    # The sum is wider than the mean, so that it does not overflow.
    adding, wide = replace(op, reduction="add"), np.dtype(f"{x.dtype.kind}8")
    totals = node.emit(adding, node.cast(x, wide), indices, node.cast(updates, wide))
    counts = node.emit(adding, node.full(x.shape, 1, wide), indices, node.full(updates.shape, 1, wide))
    return node.cast(node.emit(ops.Div() if wide.kind == "f" else ops.FloorDiv(), totals, counts), x.dtype)


@converts("OneHot")
def one_hot(node: Builder, indices: Operand, depth: Operand, values: Operand) -> Operand:
    count, axis = (
        node.number(depth) if depth.dtype.kind == "i" else int(node.scalar(depth)),
        node.axis(node["axis"], len(indices.shape) + 1),
    )
    require(values.shape == (2,) and count > 0, "it needs two values and a positive depth")
    shape = (*indices.shape[:axis], count, *indices.shape[axis:])
    indices = node.reshape(node.cast(indices, INT64), (*shape[:axis], 1, *shape[axis + 1 :]))
    indices = node.emit(ops.Where(), node.emit(ops.Less(), indices, 0), node.emit(ops.Add(), indices, count), indices)
    hot = node.emit(ops.Equal(), indices, node.positions(shape, axis))
    return node.emit(ops.Where(), hot, node.pick(values, 0, 1), node.pick(values, 0, 0))


@converts("ReverseSequence")
def reverse_sequence(node: Builder, x: Operand, lengths: Operand) -> Operand:
    time, batch = node.axes([node["time_axis"], node["batch_axis"]], len(x.shape))
    return reversed_sequences(node, x, lengths, time, batch)
