"""Elementwise operations on floats, plain integers and bools."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from neurun_py.ir import ops
from neurun_py.semantics.registry import defines

_erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def clamp(x: np.ndarray, bounds: ops.Clamp) -> np.ndarray:
    """Clip to bounds that may be infinite or lie outside an integer type. A NaN stays."""
    if bounds == ops.NO_CLAMP:
        return x
    low, high = bounds
    if x.dtype.kind in "iu":
        least, most = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        low, high = (int(min(max(bound, least), most)) for bound in bounds)
    return np.clip(x, low, high)


def round_away(x: np.ndarray) -> np.ndarray:
    """C's `round`: ties go away from zero."""
    whole = np.trunc(x)
    return whole + np.where(np.abs(x - whole) >= 0.5, np.sign(x), 0)


def sigmoid(x: np.ndarray) -> np.ndarray:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


def divide(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Integers truncate toward zero."""
    if lhs.dtype.kind == "f":
        return lhs / rhs
    return (lhs - np.fmod(lhs, rhs)) // rhs


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    # Under a negative exponent, all integers but 1 and -1 truncate to 0.
    reciprocal = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


def _floor_divide(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    # numpy's own operator floors the exact quotient, and TFLite floors the one in float64.
    return np.floor(np.divide(lhs, rhs, dtype=np.float64)).astype(lhs.dtype) if lhs.dtype.kind == "f" else lhs // rhs


def _gelu(op: ops.Gelu, x: np.ndarray) -> np.ndarray:
    if op.approximate:
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * _erfc(x.astype(np.float64) / -math.sqrt(2))


_FUNCTIONS: dict[type[ops.Op], Callable[..., Any]] = {
    ops.Identity: lambda x: x,
    ops.Abs: np.abs,
    ops.Neg: np.negative,
    ops.Sign: np.sign,
    ops.Square: np.square,
    ops.Round: np.rint,
    ops.Floor: np.floor,
    ops.Ceil: np.ceil,
    ops.Exp: np.exp,
    ops.Log: np.log,
    ops.Sqrt: np.sqrt,
    ops.Rsqrt: lambda x: 1 / np.sqrt(x),
    ops.Reciprocal: lambda x: 1 / x,
    ops.Sin: np.sin,
    ops.Cos: np.cos,
    ops.Tanh: np.tanh,
    ops.Erf: _erf,
    ops.Sigmoid: sigmoid,
    ops.Swish: lambda x: x * sigmoid(x),
    ops.HardSwish: lambda x: x * np.clip(x + 3, 0, 6) / 6,
    ops.Softplus: lambda x: np.logaddexp(x, 0),
    ops.IsNaN: np.isnan,
    ops.LogicalNot: np.logical_not,
    ops.Mod: np.fmod,
    ops.FloorMod: np.mod,
    ops.FloorDiv: _floor_divide,
    ops.Pow: _power,
    ops.PRelu: lambda x, alpha: np.where(x < 0, x * alpha, x),
    ops.Maximum: np.maximum,
    ops.Minimum: np.minimum,
    ops.Equal: np.equal,
    ops.NotEqual: np.not_equal,
    ops.Less: np.less,
    ops.LessEqual: np.less_equal,
    ops.Greater: np.greater,
    ops.GreaterEqual: np.greater_equal,
    ops.LogicalAnd: np.logical_and,
    ops.LogicalOr: np.logical_or,
    ops.Where: np.where,
    ops.BatchNorm: lambda x, scale, offset: x * scale + offset,
}

ARITHMETIC: dict[type[ops.Op], Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    ops.Add: np.add,
    ops.Sub: np.subtract,
    ops.Mul: np.multiply,
    ops.Div: divide,
    ops.SquaredDifference: lambda lhs, rhs: np.square(lhs - rhs),
}

_WITH_ATTRIBUTES: dict[type[ops.Op], Callable[..., Any]] = {
    ops.Clip: lambda op, x: clamp(x, (op.low, op.high)),
    ops.LeakyRelu: lambda op, x: np.where(x < 0, x * op.alpha, x),
    ops.Elu: lambda op, x: op.gain * np.where(x > 0, x, op.alpha * np.expm1(x / op.width)),
    ops.HardSigmoid: lambda op, x: np.clip(op.alpha * x + op.beta, 0, 1),
    ops.Gelu: _gelu,
}


@defines(*_FUNCTIONS)
def function(op: ops.Op, *inputs: np.ndarray) -> np.ndarray:
    return _FUNCTIONS[type(op)](*inputs)


@defines(*ARITHMETIC)
def arithmetic(op: ops.Arithmetic, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    return clamp(np.asarray(ARITHMETIC[type(op)](lhs, rhs)), op.clamp)


for _operation, _definition in _WITH_ATTRIBUTES.items():
    defines(_operation)(_definition)


@defines(ops.Cast)
def cast(op: ops.Cast, x: np.ndarray) -> np.ndarray:
    if op.saturate:
        bounds, x = np.iinfo(op.dtype), x.astype(np.float64)
        fits = x < float(bounds.max + 1)
        return np.where(fits, np.where(fits, np.maximum(x, bounds.min), 0).astype(op.dtype), op.dtype.type(bounds.max))
    return (x.real if x.dtype.kind == "c" and op.dtype.kind != "c" else x).astype(op.dtype)


def fake_quant_grid(op: ops.FakeQuant) -> tuple[np.float32, np.float32, np.float32]:
    """The lowest level, the highest and the step, once the range is nudged so that zero is a level."""
    least, most = np.float32(op.narrow_range), np.float32((1 << op.bits) - 1)
    step = (np.float32(op.high) - np.float32(op.low)) / (most - least)
    zero_point = np.float32(np.clip(round_away(np.asarray(least - np.float32(op.low) / step)), least, most))
    return (least - zero_point) * step, (most - zero_point) * step, step


@defines(ops.FakeQuant)
def fake_quant(op: ops.FakeQuant, x: np.ndarray) -> np.ndarray:
    low, high, step = fake_quant_grid(op)
    return round_away((np.clip(x, low, high) - low) * (1 / step)) * step + low
