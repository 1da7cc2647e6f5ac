"""Constructors for TOSA operators. They settle ranks and constant inputs, and refuse what TOSA does not allow."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.ir import Permutation, Shape, ops
from neurun_py.ir.layout import identity, permute
from neurun_py.ir.tensor import BOOL, INT8, INT32
from neurun_py.tosa import schema
from neurun_py.tosa.graph import Tensor

Value = Tensor | np.ndarray | float
_USUAL = {"nan_mode": "PROPAGATE", "local_bound": False}
_COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL")


class NoMapping(Exception):
    """Why TOSA cannot express an operation."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NoMapping(reason)


def checked(tensor: Tensor) -> Tensor:
    require(tensor.size, "TOSA has no empty tensors")
    require(tensor.rank <= schema.MAX_RANK, f"TOSA takes ranks up to {schema.MAX_RANK}, not {tensor.rank}")
    require(tensor.size * tensor.dtype.itemsize <= schema.MAX_TENSOR_BYTES, "TOSA takes tensors below 2 GiB")
    return tensor


def emit(
    operator: str, inputs: Sequence[Tensor], shape: Shape | None = None, dtype: np.dtype | None = None, **given: Any
) -> Tensor:
    """One operator. The shape and type of its result default to those of its first input."""
    first, signature = inputs[0], schema.SIGNATURES[operator]
    require(first.dtype in signature.dtypes, f"TOSA's {operator} does not take {first.dtype}")
    attributes = {name: given[name] if name in given else _USUAL[name] for name, _ in signature.fields}
    shape, dtype = first.shape if shape is None else tuple(shape), first.dtype if dtype is None else dtype
    return checked(Tensor(shape, dtype, operator, tuple(inputs), attributes))


def constant(values: Any, dtype: np.dtype | None = None) -> Tensor:
    with np.errstate(over="ignore"):
        array = np.asarray(values, dtype)
    return Tensor(array.shape, array.dtype, data=array)


def shape_value(values: Sequence[int]) -> Tensor:
    return constant(values, schema.SHAPE)


def unary(operator: str, x: Tensor) -> Tensor:
    return emit(operator, [x])


def _aligned(*values: Value) -> list[Tensor]:
    """Tensors of one rank. A number or an array takes the type of the last tensor."""
    dtype = [value.dtype for value in values if isinstance(value, Tensor)][-1]
    tensors = [value if isinstance(value, Tensor) else constant(value, dtype) for value in values]
    return [expand_rank(tensor, max(tensor.rank for tensor in tensors)) for tensor in tensors]


def binary(operator: str, lhs: Value, rhs: Value, **attributes: Any) -> Tensor:
    inputs = _aligned(lhs, rhs)
    shape = ops.broadcast(inputs[0].shape, inputs[1].shape)
    return emit(operator, inputs, shape, BOOL if operator in _COMPARISONS else None, **attributes)


def add(lhs: Value, rhs: Value) -> Tensor:
    return binary("ADD", lhs, rhs)


def sub(lhs: Value, rhs: Value) -> Tensor:
    return binary("SUB", lhs, rhs)


def mul(lhs: Value, rhs: Value, shift: int = 0) -> Tensor:
    """Integers give int32, which `shift` rounds to the right with ties upward."""
    first, second = _aligned(lhs, rhs)
    dtype = INT32 if first.dtype.kind == "i" else first.dtype
    return emit("MUL", [first, second, constant([shift], INT8)], ops.broadcast(first.shape, second.shape), dtype)


def divide(lhs: Value, rhs: Tensor) -> Tensor:
    """Floats. TOSA has no division, so the result may be one unit in the last place off."""
    if rhs.data is None:
        return mul(lhs, unary("RECIPROCAL", rhs))
    with np.errstate(all="ignore"):
        return mul(lhs, constant(1 / rhs.data))


def negate(x: Tensor) -> Tensor:
    return emit("NEGATE", [x, constant([0], x.dtype), constant([0], x.dtype)])


def greater(lhs: Value, rhs: Value) -> Tensor:
    return binary("GREATER", lhs, rhs)


def at_least(lhs: Value, rhs: Value) -> Tensor:
    return binary("GREATER_EQUAL", lhs, rhs)


def select(condition: Tensor, chosen: Value, otherwise: Value) -> Tensor:
    inputs = _aligned(condition, chosen, otherwise)
    return emit("SELECT", inputs, ops.broadcast(*[tensor.shape for tensor in inputs]), inputs[1].dtype)


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """The bounds may be infinite, or lie outside an integer type."""
    least, most = (-math.inf, math.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    low, high = (min(max(bound, least), most) for bound in (low, high))
    if (low, high) == (least, most):
        return x
    if x.dtype == INT32:
        x = x if low == least else binary("MAXIMUM", x, low)
        return x if high == most else binary("MINIMUM", x, high)
    return emit("CLAMP", [x], min_val=constant(low, x.dtype).data, max_val=constant(high, x.dtype).data)


def cast(x: Tensor, dtype: np.dtype) -> Tensor:
    """Floats round to the nearest even integer and saturate. Integers wrap."""
    return x if x.dtype == dtype else emit("CAST", [x], dtype=dtype)


def reduce(operator: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The axes stay, with an extent of 1."""
    for axis in axes:
        x = emit(operator, [x], (*x.shape[:axis], 1, *x.shape[axis + 1 :]), axis=axis)
    return x


def reshape(x: Tensor, shape: Shape) -> Tensor:
    if x.data is not None:
        return checked(constant(x.data.reshape(shape)))
    if x.operator == "RESHAPE":
        x = x.inputs[0]
    return x if x.shape == shape else emit("RESHAPE", [x, shape_value(shape)], shape)


def expand_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.rank == rank else reshape(x, (1,) * (rank - x.rank) + x.shape)


def transpose(x: Tensor, permutation: Permutation) -> Tensor:
    if permutation == identity(x.rank):
        return x
    if x.data is not None:
        return constant(x.data.transpose(permutation))
    return emit("TRANSPOSE", [x], permute(x.shape, permutation), perms=permutation)


def cut(x: Tensor, starts: Sequence[int], sizes: Shape) -> Tensor:
    if sizes == x.shape:
        return x
    if x.data is not None:
        return checked(constant(x.data[tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))]))
    return emit("SLICE", [x, shape_value(starts), shape_value(sizes)], sizes)


def cut_axis(x: Tensor, axis: int, start: int, size: int) -> Tensor:
    starts = [start if other == axis else 0 for other in range(x.rank)]
    return cut(x, starts, (*x.shape[:axis], size, *x.shape[axis + 1 :]))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) > schema.MAX_LIST:
        parts = [concat(parts[at : at + schema.MAX_LIST], axis) for at in range(0, len(parts), schema.MAX_LIST)]
        return concat(parts, axis)
    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
    return parts[0] if len(parts) == 1 else emit("CONCAT", parts, shape, axis=axis)


def pad(x: Tensor, pads: Sequence[tuple[int, int]], value: float) -> Tensor:
    shape = tuple(extent + sum(pair) for extent, pair in zip(x.shape, pads, strict=True))
    if shape == x.shape:
        return x
    return emit("PAD", [x, shape_value([side for pair in pads for side in pair]), constant([value], x.dtype)], shape)


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    shape = tuple(extent * count for extent, count in zip(x.shape, repeats, strict=True))
    return x if shape == x.shape else emit("TILE", [x, shape_value(repeats)], shape)


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    x = expand_rank(x, len(shape))
    return tile(x, [whole // extent for whole, extent in zip(shape, x.shape, strict=True)])


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """numpy's `take`, for int32 indices that lie in range."""
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    rows = reshape(x, (outer, x.shape[axis], inner))
    places = tile(reshape(indices, (1, indices.size)), (outer, 1))
    taken = emit("GATHER", [rows, places], (outer, indices.size, inner))
    return reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
