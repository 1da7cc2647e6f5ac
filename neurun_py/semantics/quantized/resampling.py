"""Quantised resizing. It works on stored values, so input and output share their scale."""

import itertools
from typing import Any

import numpy as np

from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import from_function, larger, smaller
from neurun_py.ir.symbolic.terms import ceil, float32, floor, select, truncated
from neurun_py.semantics.quantized.fixed_point import shift_right
from neurun_py.semantics.quantized.rescaling import not_narrow, saturated
from neurun_py.semantics.registry import defines
from neurun_py.semantics.resampling import resize as plain_resize

FRACTION_BITS = 10


def bilinear_taps(op: ops.Resize, axis: int, extent: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The indices and weights, both [size, 2], along the height (`axis` 0) or the width (1).

    Weights are float32 for uint8, and for signed types integers that add up to `2 ** FRACTION_BITS`. At an edge
    both indices are the same, and a weight may be negative.
    """
    shape, arguments = (op.size[axis], 2), (op, axis, extent, dtype)
    weight_type = np.float32 if dtype.kind == "u" else np.int64
    fractions = from_function(bilinear_fraction, shape[:1], weight_type, *arguments)
    one = 1 if dtype.kind == "u" else 1 << FRACTION_BITS
    return from_function(bilinear_index, shape, np.int64, *arguments), np.stack([one - fractions, fractions], 1)


def bilinear_index(output: Any, tap: Any, op: ops.Resize, axis: int, extent: int, dtype: np.dtype) -> Any:
    position, one = _position(output, op, axis, extent, dtype), 1 << FRACTION_BITS
    if dtype.kind == "u":
        index = truncated(select(tap, ceil(position), floor(position)))
    else:
        index = (position + tap * (one - 1)) // one
    return smaller(larger(index, 0), extent - 1)


def bilinear_fraction(output: Any, op: ops.Resize, axis: int, extent: int, dtype: np.dtype) -> Any:
    """The second tap's weight."""
    lower = bilinear_index(output, 0, op, axis, extent, dtype)
    start = float32(lower) if dtype.kind == "u" else lower * (1 << FRACTION_BITS)
    return _position(output, op, axis, extent, dtype) - start


def _position(output: Any, op: ops.Resize, axis: int, extent: int, dtype: np.dtype) -> Any:
    size, centred = op.size[axis], op.coordinates == "half_pixel"
    corners = size > 1 if op.coordinates == "align_corners" else 0
    span, gaps = extent - corners, size - corners
    if dtype.kind == "u":
        half, step = 0.5 * centred, float32(float32(span) / float32(gaps))
        return float32(float32(float32(float32(output) + half) * step) - half)
    one = 1 << FRACTION_BITS
    step = (one * span + gaps // 2) // gaps
    return output * step + (step // 2 - one // 2) * centred


def _outside(node: Node) -> str | None:
    op = node.op
    assert isinstance(op, ops.Resize)
    plain = op.coordinates in ("asymmetric", "align_corners", "half_pixel") and not (op.scales or op.antialias)
    if op.mode != "nearest" and not (op.mode == "linear" and plain and op.arithmetic == "tflite"):
        return "its quantised Resize is either nearest, or bilinear as TFLite has it"
    return not_narrow(node)


@defines(ops.Resize, quantized=True, unless=_outside)
def resize(node: Node, x: np.ndarray) -> np.ndarray:
    op = node.op
    assert isinstance(op, ops.Resize)
    if op.mode == "nearest":
        return plain_resize(op, x)
    (rows, row_weights), (columns, column_weights) = (bilinear_taps(op, a, x.shape[1 + a], x.dtype) for a in (0, 1))
    total = np.zeros((), row_weights.dtype)
    # In float32 the order of the four terms, and of the factors in each, shows in the result.
    for right, down in itertools.product((0, 1), repeat=2):
        corner = x[:, rows[:, down]][:, :, columns[:, right]]
        total = total + corner * row_weights[:, down, None, None] * column_weights[:, right, None]
    return saturated(
        node.output, np.trunc(total + 0.5) if x.dtype.kind == "u" else shift_right(total, 2 * FRACTION_BITS)
    )
