"""Reductions, softmax, running sums and ranking."""

import math
from collections.abc import Callable

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.tensor import BOOL, INT64

# What comes before the reduction, the reduction, and what comes after.
_REDUCTIONS: dict[str, tuple[ops.Op | None, type[ops.Reduction], ops.Op | None]] = {
    "ReduceSum": (None, ops.ReduceSum, None),
    "ReduceMean": (None, ops.Mean, None),
    "ReduceProd": (None, ops.ReduceProd, None),
    "ReduceMax": (None, ops.ReduceMax, None),
    "ReduceMin": (None, ops.ReduceMin, None),
    "ReduceL1": (ops.Abs(), ops.ReduceSum, None),
    "ReduceL2": (ops.Square(), ops.ReduceSum, ops.Sqrt()),
    "ReduceSumSquare": (ops.Square(), ops.ReduceSum, None),
    "ReduceLogSum": (None, ops.ReduceSum, ops.Log()),
}
_ON_BOOLS: dict[type[ops.Reduction], type[ops.Reduction]] = {ops.ReduceMax: ops.ReduceAny, ops.ReduceMin: ops.ReduceAll}


def _reduced_axes(node: Builder, x: Operand, axes: Operand | None) -> tuple[int, ...]:
    given = node.ints(axes, "axes") or ([] if node.get("noop_with_empty_axes") else range(len(x.shape)))
    return tuple(sorted({node.axis(axis, len(x.shape)) for axis in given}))


@converts(*_REDUCTIONS)
def reduce(node: Builder, x: Operand, axes: Operand | None = None) -> Operand:
    before, reduction, after = _REDUCTIONS[node.node.kind]
    if x.dtype == BOOL:
        reduction = _ON_BOOLS.get(reduction, reduction)
    result = node.floating(x) if after else x
    result = node.emit(before, result) if before else result
    reduced = _reduced_axes(node, x, axes)
    if reduced and reduction is ops.Mean and x.dtype in (INT64, np.uint64) and x.type.size:
        return _wide_mean(node, x, reduced)
    if reduced:
        result = node.emit(reduction(axes=reduced, keep_dims=bool(node["keepdims"])), result)
    return node.cast(node.emit(after, result), x.dtype) if after else result


def _wide_mean(node: Builder, x: Operand, axes: tuple[int, ...]) -> Operand:
    """No type holds a sum of 64-bit integers, such as times in nanoseconds. So each is divided first."""
    count = node.constant(math.prod(x.shape[axis] for axis in axes), x.dtype)
    total = ops.ReduceSum(axes=axes, keep_dims=bool(node["keepdims"]))
    wholes, rests = (node.emit(total, node.emit(op, x, count)) for op in (ops.FloorDiv(), ops.FloorMod()))
    floor = node.emit(ops.Add(), wholes, node.emit(ops.FloorDiv(), rests, count))
    is_exact = node.emit(ops.Equal(), node.emit(ops.FloorMod(), rests, count), 0)
    stays = node.emit(ops.LogicalOr(), is_exact, node.emit(ops.GreaterEqual(), floor, 0))
    return node.emit(ops.Where(), stays, floor, node.emit(ops.Add(), floor, 1))


@converts("ReduceLogSumExp")
def reduce_log_sum_exp(node: Builder, x: Operand, axes: Operand | None = None) -> Operand:
    reduced, real = _reduced_axes(node, x, axes), node.floating(x)
    if not reduced:
        return x
    peak = node.emit(ops.ReduceMax(axes=reduced, keep_dims=True), real)
    peak = node.emit(ops.Where(), node.emit(ops.Less(), node.emit(ops.Abs(), peak), math.inf), peak, 0)
    powers = node.emit(ops.Exp(), node.emit(ops.Sub(), real, peak))
    total = node.emit(ops.ReduceSum(axes=reduced, keep_dims=bool(node["keepdims"])), powers)
    return node.cast(node.emit(ops.Add(), node.emit(ops.Log(), total), node.reshape(peak, total.shape)), x.dtype)


@converts("ArgMax", "ArgMin")
def arg_extreme(node: Builder, x: Operand) -> Operand:
    kind = ops.ArgMax if node.node.kind == "ArgMax" else ops.ArgMin
    axes = (node.axis(node["axis"], len(x.shape)),)
    return node.emit(kind(axes=axes, keep_dims=bool(node["keepdims"]), last=bool(node.get("select_last_index"))), x)


def _hardmax(node: Builder, x: Operand, axis: int) -> Operand:
    best = node.emit(ops.ArgMax(axes=(axis,), keep_dims=True), x)
    return node.cast(node.emit(ops.Equal(), best, node.positions(x.shape, axis)), x.dtype)


_SOFTMAXES: dict[str, Callable[[Builder, Operand, int], Operand]] = {
    "Softmax": lambda node, x, axis: node.emit(ops.Softmax(axis=axis), x),
    "LogSoftmax": lambda node, x, axis: node.emit(ops.LogSoftmax(axis=axis), x),
    "Hardmax": _hardmax,
}


@converts(*_SOFTMAXES)
def softmax(node: Builder, x: Operand) -> Operand:
    return softmax_of(node, node.node.kind, x, node["axis"], node.node.opset)


def softmax_of(node: Builder, kind: str, x: Operand, axis: int, opset: int) -> Operand:
    """Before opset 13, `axis` and all the axes after it count as one."""
    axis = node.axis(axis, len(x.shape))
    if opset >= 13 or math.prod(x.shape[axis + 1 :]) == 1:
        return _SOFTMAXES[kind](node, x, axis)
    rows = node.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return node.reshape(_SOFTMAXES[kind](node, rows, axis), x.shape)


@converts("CumSum")
def cumulative_sum(node: Builder, x: Operand, axis: Operand) -> Operand:
    along = node.axis(node.integer(axis), len(x.shape))
    return node.emit(ops.CumSum(axis=along, exclusive=bool(node["exclusive"]), reverse=bool(node["reverse"])), x)


@converts("TopK")
def top_k(node: Builder, x: Operand, k: Operand | None = None) -> list[Operand]:
    axis, (count,) = node.axis(node["axis"], len(x.shape)), node.sizes(k) if k else [node["k"]]
    return list(node.emit_all(ops.TopK(axis=axis, k=count, largest=bool(node.get("largest", 1))), [x]))
