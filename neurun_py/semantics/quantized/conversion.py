"""Changes of type or scale, and the operations that work on stored values whatever they mean."""

from typing import Any

import numpy as np

from neurun_py.ir import Node, Rounding, ops
from neurun_py.semantics.elementwise import round_away
from neurun_py.semantics.quantized.rescaling import centred, per_axis, real, rescaled, scale, stored
from neurun_py.semantics.registry import defines, plain_definition


@defines(ops.Quantize, quantized=True)
def quantize(node: Node, x: np.ndarray) -> np.ndarray:
    assert isinstance(node.op, ops.Quantize)
    to_whole = np.rint if node.op.rounding is Rounding.FLOAT_EVEN else round_away
    return stored(node.output, np.asarray(to_whole(x / scale(node.output).astype(x.dtype))))


@defines(ops.Dequantize, quantized=True)
def dequantize(node: Node, x: np.ndarray) -> np.ndarray:
    return real(node.inputs[0], x)


@defines(ops.Requantize, quantized=True, unless=per_axis)
def requantize(node: Node, x: np.ndarray) -> np.ndarray:
    assert isinstance(node.op, ops.Requantize)
    return stored(node.output, rescaled(centred(node.inputs[0], x), node.op.rescale))


@defines(ops.Lookup)
def lookup(op: ops.Lookup, x: np.ndarray) -> np.ndarray:
    return np.array(op.table)[x.astype(np.intp) - np.iinfo(x.dtype).min]


@defines(ops.DynamicQuantize)
def dynamic_quantize(op: ops.DynamicQuantize, x: np.ndarray) -> list[np.ndarray]:
    low, high = x.min(initial=0), x.max(initial=0)
    step = (high - low) / np.float32(255) if high != low else np.float32(1)
    zero = np.rint(np.clip(np.nan_to_num(-low / step), 0, 255))
    return [np.clip(np.nan_to_num(np.rint(x / step)) + zero, 0, 255), np.asarray(step), zero]


def item_levels(levels: ops.Levels, x: np.ndarray, axes: tuple[int, ...] | None) -> tuple[np.ndarray, np.ndarray]:
    """The levels and the scales, over the range along `axes`. A NaN takes the lowest level, and its scale is NaN."""
    low, high, one = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0), np.float32(1)

    def within(values: np.ndarray, least: Any, most: Any) -> np.ndarray:
        return np.minimum(np.fmax(values, least), most)

    if levels == "symmetric":
        peak = np.maximum(high, -low)
        inverse = np.where(peak == 0, one, 127 / peak)
        return round_away(within(x * inverse, -127, 127)), np.where(peak == 0, one, peak / 127)
    step = np.where(high == low, one, (high - low) / 255)
    if levels == "unsigned":
        zero = np.rint(within(-low / step, 0, 255))
        return np.rint(within(x / step, -zero, 255 - zero)), step
    zero = round_away(within(-128 - low / step, -128, 127))
    return round_away(within(x * (1 / step), -128 - zero, 127 - zero)), step


@defines(ops.QuantizeItems)
def quantize_items(op: ops.QuantizeItems, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return item_levels(op.levels, x, tuple(axis for axis in range(x.ndim) if axis != op.axis))


@defines(
    ops.ArgReduction,
    ops.BitwiseXor,
    ops.Cast,
    ops.Concat,
    ops.DepthToSpace,
    ops.Expand,
    ops.FloorDiv,
    ops.FloorMod,
    ops.Identity,
    ops.Indexing,
    ops.Lookup,
    ops.Maximum,
    ops.MaxPool2D,
    ops.Minimum,
    ops.Pack,
    ops.Pad,
    ops.Permute,
    ops.ReduceMax,
    ops.ReduceMin,
    ops.Reshape,
    ops.ShiftRight,
    ops.Slice,
    ops.SpaceToDepth,
    ops.Split,
    ops.Tile,
    ops.TopK,
    ops.Transpose,
    ops.Unpack,
    ops.Where,
    quantized=True,
)
def on_stored_values(node: Node, *inputs: np.ndarray) -> Any:
    return plain_definition(node.op)(node.op, *inputs)
