"""Activations, arithmetic, comparisons and casts."""

import functools
import math
from collections.abc import Callable

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.registry import FIRST, converts
from neurun_py.frontends.onnx.tensors import BFLOAT16, dtype_of
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64

_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Cos Cosh Div Equal Exp "
    "Expm1 Floor Greater HardSwish IsNaN Less Log Log1p Mul Neg PRelu Reciprocal Relu Round Sigmoid Sign Sin Sinh "
    "Softplus Sqrt Sub Tan Tanh Where"
)
_PLAIN: dict[str, ops.Op] = {name: ops.OPERATIONS[name]() for name in _SAME_NAME.split()} | {
    "And": ops.LogicalAnd(),
    "Or": ops.LogicalOr(),
    "Not": ops.LogicalNot(),
    "Xor": ops.NotEqual(),
    "GreaterOrEqual": ops.GreaterEqual(),
    "LessOrEqual": ops.LessEqual(),
    "com.microsoft.Gelu": ops.Gelu(),
}
_WITH_ATTRIBUTES: dict[str, Callable[[Builder], ops.Op]] = {
    "LeakyRelu": lambda node: ops.LeakyRelu(alpha=node["alpha"]),
    "Elu": lambda node: ops.Elu(alpha=node["alpha"]),
    "Selu": lambda node: ops.Elu(alpha=node["alpha"], gain=node["gamma"]),
    "HardSigmoid": lambda node: ops.HardSigmoid(alpha=node["alpha"], beta=node["beta"]),
    "Gelu": lambda node: ops.Gelu(approximate=node.choose("approximate", {"none": False, "tanh": True})),
    "Mod": lambda node: ops.Mod() if node["fmod"] else ops.FloorMod(),
    "BitShift": lambda node: node.choose("direction", {"LEFT": ops.ShiftLeft, "RIGHT": ops.ShiftRight})(),
}
_VARIADIC: dict[str, ops.Op] = {"Sum": ops.Add(), "Mean": ops.Add(), "Max": ops.Maximum(), "Min": ops.Minimum()}


@converts(*_PLAIN)
def plain(node: Builder, x: Operand, *others: Operand) -> Operand:
    return node.emit_all(_PLAIN[node.node.kind], (x, *others))[0]


@converts(*_WITH_ATTRIBUTES)
def with_attributes(node: Builder, x: Operand, *others: Operand) -> Operand:
    return node.emit(_WITH_ATTRIBUTES[node.node.kind](node), x, *others)


@converts(*_VARIADIC)
def variadic(node: Builder, first: Operand, *others: Operand) -> Operand:
    result = functools.reduce(functools.partial(node.emit, _VARIADIC[node.node.kind]), others, first)
    return node.emit(ops.Div(), result, 1 + len(others)) if node.node.kind == "Mean" else result


@converts("Identity", quantized=FIRST, sequences=True)
def identity(node: Builder, x: Operand) -> list[Operand]:
    return [x]


@converts("Dropout")
def dropout(node: Builder, x: Operand, ratio: Operand | None = None, training: Operand | None = None) -> list[Operand]:
    if training and node.scalar(training) and (ratio is None or node.scalar(ratio)):
        raise Unsupported("training mode is not supported")
    return [x, node.full(x.shape, 1, BOOL if node.node.opset >= 10 else x.dtype)] if node.wants(1) else [x]


@converts("Cast")
def cast(node: Builder, x: Operand) -> Operand:
    return _as_bfloat16(node, x) if node["to"] == BFLOAT16 else _converted(node, x, dtype_of(node["to"]))


@converts("CastLike")
def cast_like(node: Builder, x: Operand, like: Operand) -> Operand:
    if node.scope.is_bfloat16(node.node.inputs[1]):
        return _as_bfloat16(node, x)
    return _converted(node, x, FLOAT16 if node.scope.is_float16(node.node.inputs[1]) else like.dtype)


def _converted(node: Builder, x: Operand, dtype: np.dtype) -> Operand:
    """A float16 tensor is held as float32, once it is rounded. A cast from float16 to float16 changes nothing."""
    if dtype != FLOAT16:
        return node.cast(x, dtype)
    node.scope.halves.update(node.node.outputs)
    if node.scope.is_float16(node.node.inputs[0]):
        return x
    return node.cast(x if x.dtype.itemsize == 1 else node.cast(x, FLOAT16), FLOAT32)  # a byte needs no rounding


def _as_bfloat16(node: Builder, x: Operand) -> Operand:
    """It is held as float32, of which it is the upper half. Ties go to the even."""
    node.scope.bfloats.update(node.node.outputs)
    x = node.cast(x, FLOAT32)
    bits = node.emit(ops.BitCast(dtype=INT32), x)
    is_odd = node.emit(ops.BitwiseAnd(), node.emit(ops.ShiftRight(), bits, 16), 1)
    raised = node.emit(ops.Add(), node.emit(ops.Add(), bits, 0x7FFF), is_odd)
    rounded = node.emit(ops.BitCast(dtype=FLOAT32), node.emit(ops.BitwiseAnd(), raised, -0x10000))
    return node.emit(ops.Where(), node.emit(ops.IsNaN(), x), x, rounded)


@converts("BitCast")
def bit_cast(node: Builder, x: Operand) -> Operand:
    if node.scope.is_bfloat16(node.node.inputs[0]):
        raise Unsupported("the bits of a bfloat16 are not supported")
    dtype = dtype_of(node["to"])
    x = node.cast(x, FLOAT16) if node.scope.is_float16(node.node.inputs[0]) else x
    if BOOL in (x.dtype, dtype):
        require(x.dtype.itemsize == dtype.itemsize, f"{x.dtype} and {dtype} differ in width")
        return node.cast(x, dtype)
    return _converted(node, node.emit(ops.BitCast(dtype=dtype), x), dtype)


@converts("Celu")
def celu(node: Builder, x: Operand) -> Operand:
    """With an alpha of 0, ONNX's formula multiplies 0 by an infinity unless x is negative."""
    if node["alpha"]:
        return node.emit(ops.Elu(alpha=node["alpha"], width=node["alpha"]), x)
    return node.emit(ops.Where(), node.emit(ops.Less(), x, 0), node.constant(0, x.dtype), math.nan)


@converts("Shrink")
def shrink(node: Builder, x: Operand) -> Operand:
    """ONNX's own definition casts the attributes to the input's type first, which spoils them for integers."""
    real, bound, bias = node.floating(x), node["lambd"], node["bias"]
    above = node.emit(ops.Where(), node.emit(ops.Greater(), real, bound), node.emit(ops.Sub(), real, bias), 0)
    result = node.emit(ops.Where(), node.emit(ops.Less(), real, -bound), node.emit(ops.Add(), real, bias), above)
    return result if real is x else node.cast(node.cast(result, INT64), x.dtype)


@converts("Erf")
def erf(node: Builder, x: Operand) -> Operand:
    return node.cast(node.emit(ops.Erf(), node.floating(x)), x.dtype)


@converts("Pow")
def power(node: Builder, base: Operand, exponent: Operand) -> Operand:
    dtype = FLOAT64 if base.dtype.kind != "f" and exponent.dtype.kind == "f" else base.dtype
    return node.cast(node.emit(ops.Pow(), node.cast(base, dtype), node.cast(exponent, dtype)), base.dtype)


@converts("Clip")
def clip(node: Builder, x: Operand, low: Operand | None = None, high: Operand | None = None) -> Operand:
    if all(bound.constant for bound in (low, high) if bound):
        least = node.scalar(low) if low else node.get("min", -math.inf)
        most = node.scalar(high) if high else node.get("max", math.inf)
        if not (math.isnan(least) or math.isnan(most)):
            return node.emit(ops.Relu6() if (least, most) == (0, 6) else ops.Clip(low=min(least, most), high=most), x)
    for op, bound in ((ops.Maximum(), low), (ops.Minimum(), high)):
        x = node.emit(op, x, node.reshape(bound, ())) if bound else x
    return x


@converts("IsInf")
def is_infinite(node: Builder, x: Operand) -> Operand:
    wanted = [sign * np.inf for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if node[name]]
    found = [node.emit(ops.Equal(), x, value) for value in wanted] or [node.full(x.shape, 0, BOOL)]
    return functools.reduce(functools.partial(node.emit, ops.LogicalOr()), found)


@converts("Softsign")
def softsign(node: Builder, x: Operand) -> Operand:
    return node.emit(ops.Div(), x, node.emit(ops.Add(), node.emit(ops.Abs(), x), 1))


@converts("Swish", "com.microsoft.QuickGelu")
def swish(node: Builder, x: Operand) -> Operand:
    alpha = node.get("alpha", 1.702)
    if alpha == 1:
        return node.emit(ops.Swish(), x)
    return node.emit(ops.Mul(), x, node.emit(ops.Sigmoid(), node.emit(ops.Mul(), x, alpha)))


@converts("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def biased_gelu(node: Builder, x: Operand, bias: Operand | None = None) -> Operand:
    op = ops.Gelu(approximate=node.node.kind.endswith("FastGelu"))
    return node.emit(op, node.emit(ops.Add(), x, bias) if bias else x)


@converts("ThresholdedRelu")
def thresholded_relu(node: Builder, x: Operand) -> Operand:
    return node.emit(ops.Where(), node.emit(ops.Greater(), x, node["alpha"]), x, 0)
