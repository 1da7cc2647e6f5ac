"""Reductions, softmax, running sums and ranking."""

import math

import numpy as np

from neurun_py.ir import ops
from neurun_py.semantics.elementwise import divide
from neurun_py.semantics.registry import defines


def lowest(dtype: np.dtype) -> float:
    return -math.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else np.iinfo(dtype).min


def highest(dtype: np.dtype) -> float:
    return math.inf if dtype.kind == "f" else 1 if dtype.kind == "b" else np.iinfo(dtype).max


_REDUCERS: dict[type[ops.Op], np.ufunc] = {
    ops.ReduceProd: np.multiply,
    ops.ReduceAny: np.logical_or,
    ops.ReduceAll: np.logical_and,
}


@defines(*_REDUCERS)
def reduce(op: ops.Reduction, x: np.ndarray) -> np.ndarray:
    return _REDUCERS[type(op)].reduce(x, op.axes, keepdims=op.keep_dims)


@defines(ops.ReduceSum)
def reduce_sum(op: ops.Reduction, x: np.ndarray) -> np.ndarray:
    return np.asarray(x.sum(op.axes, np.float64 if x.dtype.kind == "f" else None, keepdims=op.keep_dims))


@defines(ops.Mean)
def mean(op: ops.Mean, x: np.ndarray) -> np.ndarray:
    totals = reduce_sum(op, x)
    return divide(totals, np.array(math.prod(x.shape[axis] for axis in op.axes), totals.dtype))


@defines(ops.ReduceMax)
def reduce_max(op: ops.ReduceMax, x: np.ndarray) -> np.ndarray:
    return x.max(op.axes, keepdims=op.keep_dims, initial=lowest(x.dtype))


@defines(ops.ReduceMin)
def reduce_min(op: ops.ReduceMin, x: np.ndarray) -> np.ndarray:
    return x.min(op.axes, keepdims=op.keep_dims, initial=highest(x.dtype))


@defines(ops.ArgMax, ops.ArgMin)
def arg_extreme(op: ops.ArgReduction, x: np.ndarray) -> np.ndarray:
    (axis,) = op.axes
    find = np.argmax if isinstance(op, ops.ArgMax) else np.argmin
    if op.last:
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=op.keep_dims)
    return find(x, axis, keepdims=op.keep_dims)


def _below_peak(x: np.ndarray, axis: int) -> np.ndarray:
    x = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    return x - x.max(axis, keepdims=True, initial=-math.inf)


@defines(ops.Softmax)
def softmax(op: ops.Softmax, x: np.ndarray) -> np.ndarray:
    weights = np.exp(_below_peak(x, op.axis) * op.beta)
    return weights / weights.sum(op.axis, keepdims=True)


@defines(ops.LogSoftmax)
def log_softmax(op: ops.LogSoftmax, x: np.ndarray) -> np.ndarray:
    shifted = _below_peak(x, op.axis)
    # The sum less the peak's own 1, so that a result near zero keeps its digits.
    rest = np.where(shifted == 0, 0, np.exp(shifted)).sum(op.axis, keepdims=True)
    return shifted - np.log1p(rest + ((shifted == 0).sum(op.axis, shifted.dtype, keepdims=True) - 1))


@defines(ops.CumSum)
def cumulative_sum(op: ops.CumSum, x: np.ndarray) -> np.ndarray:
    direction = -1 if op.reverse else 1
    totals = np.cumsum(np.moveaxis(x, op.axis, 0)[::direction], 0, x.dtype)
    if op.exclusive:
        totals = np.concatenate([np.zeros_like(totals[:1]), totals[:-1]])
    return np.moveaxis(totals[::direction], 0, op.axis)


@defines(ops.TopK)
def top_k(op: ops.TopK, x: np.ndarray) -> list[np.ndarray]:
    keys = x if not op.largest else -x if x.dtype.kind == "f" else ~x
    indices = np.argsort(keys, op.axis, kind="stable").take(np.arange(op.k), op.axis)
    return [np.take_along_axis(x, indices, op.axis), indices]
