"""Activations and other functions of one float, plain integer or bool."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import BOOL, FLOAT16, FLOAT32, INT32
from neurun_py.tosa import operators as tosa
from neurun_py.tosa.graph import Tensor
from neurun_py.tosa.mapping import stored
from neurun_py.tosa.mapping.table import maps
from neurun_py.tosa.operators import Value, add, mul, select, sub, unary

GELU_CUBIC = 0.044715
GELU_GAIN = math.sqrt(2 / math.pi)

DIRECT: dict[type[ops.Op], str] = {
    ops.Abs: "ABS",
    ops.Ceil: "CEIL",
    ops.Cos: "COS",
    ops.Erf: "ERF",
    ops.Exp: "EXP",
    ops.Floor: "FLOOR",
    ops.Log: "LOG",
    ops.LogicalNot: "LOGICAL_NOT",
    ops.Reciprocal: "RECIPROCAL",
    ops.Rsqrt: "RSQRT",
    ops.Sigmoid: "SIGMOID",
    ops.Sin: "SIN",
    ops.Tanh: "TANH",
}


def leaky(x: Tensor, slope: Value) -> Tensor:
    return select(tosa.at_least(x, 0), x, mul(x, slope))


def square_root(x: Tensor) -> Tensor:
    return unary("RECIPROCAL", unary("RSQRT", x))


def truncated(x: Tensor) -> Tensor:
    return select(tosa.at_least(x, 0), unary("FLOOR", x), unary("CEIL", x))


def rounded(x: Tensor) -> Tensor:
    """Ties to even. From 2 ** 23 on, every float32 is whole already."""
    return select(tosa.greater(2.0**23, unary("ABS", x)), tosa.cast(tosa.cast(x, INT32), FLOAT32), x)


def _hard_sigmoid(op: ops.HardSigmoid, x: Tensor) -> Tensor:
    return tosa.clamp(add(mul(x, op.alpha), op.beta), 0, 1)


def _gelu(op: ops.Gelu, x: Tensor) -> Tensor:
    if op.approximate:
        step = unary("TANH", mul(add(x, mul(mul(mul(x, x), x), GELU_CUBIC)), GELU_GAIN))
    else:
        step = unary("ERF", mul(x, math.sqrt(0.5)))
    return mul(mul(x, 0.5), add(step, 1))


def _elu(op: ops.Elu, x: Tensor) -> Tensor:
    below = mul(sub(unary("EXP", mul(x, 1 / op.width if op.width else math.inf)), 1), op.alpha)
    result = select(tosa.greater(x, 0), x, below)
    return result if op.gain == 1 else mul(result, op.gain)


def _softplus(_: ops.Softplus, x: Tensor) -> Tensor:
    return add(tosa.clamp(x, 0, math.inf), unary("LOG", add(unary("EXP", tosa.negate(unary("ABS", x))), 1)))


_COMPOSED: dict[type[ops.Op], Callable[[Any, Tensor], Tensor]] = {
    ops.Neg: lambda _, x: tosa.negate(x),
    ops.Square: lambda _, x: mul(x, x),
    ops.Sign: lambda _, x: select(tosa.greater(x, 0), 1, select(tosa.greater(0, x), -1, x)),
    ops.Sqrt: lambda _, x: square_root(x),
    ops.Round: lambda _, x: rounded(x),
    ops.IsNaN: lambda _, x: unary("LOGICAL_NOT", tosa.binary("EQUAL", x, x)),
    ops.LeakyRelu: lambda op, x: leaky(x, op.alpha),
    ops.Swish: lambda _, x: mul(x, unary("SIGMOID", x)),
    ops.HardSwish: lambda _, x: mul(x, _hard_sigmoid(ops.HardSigmoid(), x)),
    ops.HardSigmoid: _hard_sigmoid,
    ops.Gelu: _gelu,
    ops.Elu: _elu,
    ops.Softplus: _softplus,
}


@maps(*DIRECT, *_COMPOSED)
def function(op: ops.Unary, node: Node, x: Tensor) -> Tensor:
    stored.require_computable(node)
    return unary(DIRECT[type(op)], x) if type(op) in DIRECT else _COMPOSED[type(op)](op, x)


@maps(ops.Identity, operands="any")
def identity(op: ops.Identity, node: Node, x: Tensor) -> Tensor:
    return x


@maps(ops.Clip)
def clip(op: ops.Clip, node: Node, x: Tensor) -> Tensor:
    return stored.clamp(x, (op.low, op.high), node.output)


@maps(ops.Cast, operands="any")
def cast(op: ops.Cast, node: Node, x: Tensor) -> Tensor:
    (source,), dtype = node.inputs, stored.dtype_of(node.output)
    if source.dtype == op.dtype:
        return x
    x = tosa.cast(x, FLOAT32) if x.dtype == FLOAT16 else x
    if dtype.kind == "f":
        exact = stored.widened(x, source) if stored.offset(source) or x.dtype == BOOL else x
        return tosa.cast(tosa.cast(exact, FLOAT32), dtype)
    if x.dtype == FLOAT32 and dtype == BOOL:
        return unary("LOGICAL_NOT", tosa.binary("EQUAL", x, 0))
    if op.saturate and op.dtype.itemsize < 4:  # TOSA's own cast to int32 saturates
        x = tosa.clamp(x, np.iinfo(op.dtype).min, np.iinfo(op.dtype).max)
    wide = tosa.cast(truncated(x), INT32) if x.dtype == FLOAT32 else x
    if x.dtype != FLOAT32 and (stored.offset(source) or stored.offset(node.output) or x.dtype == BOOL):
        wide = stored.widened(x, source)
    return tosa.cast(add(wide, stored.offset(node.output)) if stored.offset(node.output) else wide, dtype)
