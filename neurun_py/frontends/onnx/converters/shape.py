"""Operators that read, make or change shapes."""

import math

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.registry import FIRST, converts
from neurun_py.frontends.onnx.messages import pb
from neurun_py.frontends.onnx.scope import operand_of
from neurun_py.frontends.onnx.tensors import dtype_of, why_lacking
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.symbolic import formula, larger
from neurun_py.ir.symbolic.terms import ceil, truncated
from neurun_py.ir.tensor import FLOAT16, FLOAT32


@converts("Constant")
def text_constant(node: Builder) -> Operand:
    """The parser has turned every other Constant into a tensor."""
    raise Unsupported(why_lacking(pb.TensorProto.STRING))


@converts("Shape", quantized=FIRST)
def shape(node: Builder, x: Operand) -> Operand:
    return node.constant(x.shape[node.get("start") : node.get("end")])


@converts("Size", quantized=FIRST)
def size(node: Builder, x: Operand) -> Operand:
    return node.constant(x.type.size)


@converts("Reshape", quantized=FIRST)
def reshape(node: Builder, x: Operand, shape: Operand) -> Operand:
    extents = node.sizes(shape)
    if 0 in extents and not node.get("allowzero"):
        require(0 not in extents[len(x.shape) :], "its shape copies a dimension that its input lacks")
        extents = [extent or x.shape[axis] for axis, extent in enumerate(extents)]
    if extents.count(-1) == 1:
        known = -math.prod(extents)
        if known <= 0 or x.type.size % known:
            raise InvalidOperation(f"{x.type} cannot take the shape {extents}")
        extents[extents.index(-1)] = x.type.size // known
    return node.reshape(x, extents, implied=False)


@converts("Flatten", quantized=FIRST)
def flatten(node: Builder, x: Operand) -> Operand:
    axis = node["axis"]
    require(abs(axis) <= len(x.shape), f"axis {axis} is outside a rank of {len(x.shape)}")
    return node.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), implied=False)


@converts("Squeeze", quantized=FIRST)
def squeeze(node: Builder, x: Operand, axes: Operand | None = None) -> Operand:
    given = node.ints(axes, "axes")
    dropped = node.axes(given, len(x.shape)) if given else [axis for axis, n in enumerate(x.shape) if n == 1]
    require(all(x.shape[axis] == 1 for axis in dropped), "it drops a dimension that is not 1")
    return node.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in dropped], implied=False)


@converts("Unsqueeze", quantized=FIRST)
def unsqueeze(node: Builder, x: Operand, axes: Operand | None = None) -> Operand:
    given, extents = node.required_ints(axes, "axes"), list(x.shape)
    for axis in sorted(node.axes(given, len(extents) + len(given))):
        extents.insert(axis, 1)
    return node.reshape(x, extents, implied=False)


@converts("Transpose", quantized=FIRST)
def transpose(node: Builder, x: Operand) -> Operand:
    return node.transpose(x, tuple(node.get("perm") or reversed(range(len(x.shape)))), implied=False)


@converts("Expand", quantized=FIRST)
def expand(node: Builder, x: Operand, shape: Operand) -> Operand:
    return node.expand(x, ops.broadcast(x.shape, tuple(node.sizes(shape))))


@converts("Tile", quantized=FIRST)
def tile(node: Builder, x: Operand, repeats: Operand) -> Operand:
    return node.emit(ops.Tile(repeats=tuple(node.sizes(repeats))), x)


@converts("ConstantOfShape")
def constant_of_shape(node: Builder, shape: Operand) -> Operand:
    value = operand_of(node.graph, node["value"]) if node.get("value") else node.constant(0, FLOAT32)
    return node.full(tuple(node.sizes(shape)), node.scalar(value), value.dtype)


@converts("Range")
def arange(node: Builder, start: Operand, limit: Operand, delta: Operand) -> Operand:
    first, end, step = node.number(start), node.number(limit), node.scalar(delta)
    require(step, "its step is zero")
    count = _steps_between(first, end, step) if start.dtype.kind == "f" else max(-((first - end) // step), 0)
    return node.emit_all(ops.Range(start=first, step=step, count=count, dtype=start.dtype), [])[0]


@formula
def _steps_between(start: float, limit: float, step: float) -> int:
    return larger(truncated(ceil((limit - start) / step)), 0)


@converts("EyeLike")
def eye_like(node: Builder, x: Operand) -> Operand:
    dtype = dtype_of(node["dtype"]) if node.get("dtype") else x.dtype
    require(len(x.shape) == 2, "its input is not 2-D")
    return node.cast(node.emit(ops.Equal(), _diagonals(node, x), node["k"]), FLOAT32 if dtype == FLOAT16 else dtype)


@converts("Trilu")
def triangle(node: Builder, x: Operand, k: Operand | None = None) -> Operand:
    require(len(x.shape) >= 2, "it needs an input of rank 2 or above")
    compare = ops.GreaterEqual() if node["upper"] else ops.LessEqual()
    return node.emit(ops.Where(), node.emit(compare, _diagonals(node, x), node.reshape(k, ()) if k else 0), x, 0)


def _diagonals(node: Builder, x: Operand) -> Operand:
    """Column less row, for each place of the last two axes."""
    return node.emit(ops.Sub(), node.positions(x.shape[-2:], 1), node.positions(x.shape[-2:], 0))
