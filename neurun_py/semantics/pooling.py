"""Pooling."""

from typing import Any

import numpy as np

from neurun_py.ir import ops
from neurun_py.ir.symbolic import from_function, larger, smaller
from neurun_py.semantics.elementwise import clamp, divide
from neurun_py.semantics.reduction import lowest
from neurun_py.semantics.registry import defines
from neurun_py.semantics.windows import taps


def fold_windows(op: ops.Pooling, x: np.ndarray, combine: np.ufunc, initial: float) -> np.ndarray:
    """Combine the pixels of each window, leaving out the padding."""
    size = ops.slide((x.shape[1], x.shape[2]), op.window, op.stride, op.dilation, op.padding)
    result = np.full((x.shape[0], *size, x.shape[3]), initial, x.dtype)
    for tap in taps(x.shape[1:3], size, op.window, op.stride, op.dilation, op.padding):
        combine(result[tap.places], x[tap.pixels], out=result[tap.places])
    return result


def axis_count(place: Any, op: ops.Pooling, axis: int, extent: int) -> Any:
    """A formula: the taps that a mean counts in a window along the height (`axis` 0) or the width. At least 1."""
    counted, gap = getattr(op, "counted_padding", ops.NO_PADDING), op.dilation[axis]
    start = place * op.stride[axis] - op.padding[2 * axis]
    first = larger(0, -((start + counted[2 * axis]) // gap))
    stop = smaller(op.window[axis], (extent + counted[2 * axis + 1] + gap - 1 - start) // gap)
    return larger(stop - first, 1)


def window_count(row: Any, column: Any, op: ops.Pooling, image: ops.Pair) -> Any:
    """A formula: the divisor of a window's mean."""
    return axis_count(row, op, 0, image[0]) * axis_count(column, op, 1, image[1])


def window_counts(op: ops.Pooling, image: ops.Pair) -> np.ndarray:
    """As [height, width]."""
    size = ops.slide(image, op.window, op.stride, op.dilation, op.padding)
    return from_function(window_count, size, np.int64, op, image)


def _window_means(op: ops.Pooling, x: np.ndarray) -> np.ndarray:
    x = x.astype(np.promote_types(x.dtype, np.float32) if x.dtype.kind == "f" else np.int64, copy=False)
    counts = window_counts(op, (x.shape[1], x.shape[2]))[:, :, None].astype(x.dtype)
    return divide(fold_windows(op, x, np.add, 0), counts)


@defines(ops.MaxPool2D)
def max_pool(op: ops.MaxPool2D, x: np.ndarray) -> np.ndarray:
    return clamp(fold_windows(op, x, np.maximum, lowest(x.dtype)), op.clamp)


@defines(ops.AveragePool2D)
def average_pool(op: ops.AveragePool2D, x: np.ndarray) -> np.ndarray:
    return clamp(_window_means(op, x), op.clamp)


@defines(ops.L2Pool2D)
def l2_pool(op: ops.L2Pool2D, x: np.ndarray) -> np.ndarray:
    return clamp(np.sqrt(_window_means(op, np.square(x))), op.clamp)
