"""Elementwise operations on single numbers that may be open. Each gives exactly what its definition does."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neurun_py.ir import Node, Operand, TensorType, ops
from neurun_py.ir.symbolic import equal, formula, is_open, larger, settled, smaller
from neurun_py.ir.symbolic.terms import (
    ceil,
    exponent_of,
    float32,
    floor,
    power_of_two,
    quotient,
    select,
    sqrt,
    to_float,
    truncated,
)
from neurun_py.ir.tensor import FLOAT16
from neurun_py.semantics.registry import evaluate

Functions = dict[type[ops.Op], Callable[..., Any]]


def _nearest_multiple(x: Any, unit: Any) -> Any:
    """Ties go to even, as they do in a sum with a float whose last bit is `unit`."""
    large = unit * 2.0**52
    magnitude = select(abs(x) < large, abs(x) + large - large, abs(x))
    return select(x < 0, -magnitude, select(x > 0, magnitude, x))


def _float16(x: Any) -> Any:
    rounded = _nearest_multiple(x, power_of_two(smaller(larger(exponent_of(abs(x)), -14), 16) - 10))
    return select(abs(rounded) > 65504, rounded * math.inf, rounded)


def _truncating_quotient(a: int, b: int) -> int:
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


def _sign(x: Any) -> Any:
    return select(x == x, (x > 0) * 1 - (x < 0), x)


_ROUNDINGS: dict[int, Callable[[Any], Any]] = {2: _float16, 4: float32, 8: to_float}  # by a float's bytes
_POWERS = {0.5: sqrt, 1: lambda x: x, 2: lambda x: x * x, -1: lambda x: quotient(1, x)}

_ON_ANY: Functions = {
    ops.Identity: lambda a: a,
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Neg: operator.neg,
    ops.Abs: abs,
    ops.Square: lambda a: a * a,
    ops.Less: operator.lt,
    ops.LessEqual: operator.le,
    ops.Greater: operator.gt,
    ops.GreaterEqual: operator.ge,
}
# They keep the polynomial, so that the shapes which a model computes are seen to equal those that it has.
_ON_INTEGERS: Functions = _ON_ANY | {
    ops.Cast: lambda a: a,
    ops.Maximum: max,
    ops.Minimum: min,
    ops.Equal: equal,
    ops.NotEqual: lambda a, b: not equal(a, b),
    ops.Sign: formula(_sign),
    ops.Pow: lambda a, b: a * a if b == 2 else a,
    ops.FloorDiv: operator.floordiv,
    ops.FloorMod: operator.mod,
    ops.Div: lambda a, b: a // b if a >= 0 and b > 0 else formula(_truncating_quotient)(a, b),
    ops.Mod: lambda a, b: a % b if a >= 0 and b > 0 else a - formula(_truncating_quotient)(a, b) * b,
    ops.LogicalNot: lambda a: 1 - a,
    ops.LogicalAnd: smaller,
    ops.LogicalOr: larger,
}
_DIVISIONS = (ops.FloorDiv, ops.FloorMod, ops.Div, ops.Mod)
# Formulas in float64. One rounding of their result gives that of the narrower types.
_ON_FLOATS: Functions = _ON_ANY | {
    ops.Cast: to_float,
    ops.Maximum: lambda a, b: select(b == b, larger(a, b), b),
    ops.Minimum: lambda a, b: select(b == b, smaller(a, b), b),
    ops.Equal: operator.eq,
    ops.NotEqual: operator.ne,
    ops.IsNaN: lambda a: a != a,
    ops.Sign: _sign,
    ops.Pow: lambda a, b: _POWERS[b](a),
    ops.Div: quotient,
    ops.FloorDiv: lambda a, b: floor(quotient(a, b)),
    ops.Reciprocal: _POWERS[-1],
    ops.Sqrt: sqrt,
    ops.Floor: floor,
    ops.Ceil: ceil,
    ops.Round: lambda a: _nearest_multiple(a, 1.0),
}


def has_formula(node: Node) -> bool:
    """Whether `element` can follow the node."""
    op, on_floats = node.op, _is_on_floats(node)
    if isinstance(op, ops.Pow):
        exponents = node.inputs[1]
        return bool(exponents.constant) and set(exponents.data.flat) <= (set(_POWERS) if on_floats else {1, 2})
    if not isinstance(op, ops.Cast) and any(x.dtype == FLOAT16 for x in node.inputs):
        return False
    return isinstance(op, ops.Where | ops.Clip) or type(op) in (_ON_FLOATS if on_floats else _ON_INTEGERS)


def element(node: Node, values: Sequence[Any]) -> Any:
    """One element of the node's result. Where no formula gives it, as for an integer that wraps, it pins the values."""
    if isinstance(node.op, ops.Where):
        return values[1] if values[0] else values[2]
    values = settled(tuple(values))
    result = _by_formula(node, values) if is_open(values) or not _is_on_floats(node) else None
    if result is not None:
        return result
    plain = [float(value) if x.dtype.kind == "f" else int(value) for value, x in zip(values, node.inputs, strict=True)]
    inputs = tuple(Operand(0, "", TensorType((), x.dtype)) for x in node.inputs)
    single = Node(node.op, inputs, (Operand(0, "", TensorType((), node.output.dtype)),))
    return evaluate(single, [np.array(value, x.dtype) for value, x in zip(plain, inputs, strict=True)])[0].item()


def _is_on_floats(node: Node) -> bool:
    return any(x.dtype.kind == "f" for x in (*node.inputs, *node.outputs))


def _by_formula(node: Node, values: Sequence[Any]) -> Any:
    op, dtype = node.op, node.output.dtype
    kind = ops.Identity if isinstance(op, ops.Clip) else type(op)
    low, high = (op.low, op.high) if isinstance(op, ops.Clip) else getattr(op, "clamp", ops.NO_CLAMP)
    if kind is ops.Cast and dtype.kind == "b":
        return _is_not_zero(*values)
    if _is_on_floats(node):
        if dtype.kind in "iu" and not _is_within_int64(*values):
            return None
        result = _on_floats(kind, dtype, low, high, *values)
    elif kind in _DIVISIONS and not values[1] > 0 and not values[1] < 0:
        return None
    else:
        result = _ON_INTEGERS[kind](*values)
    if dtype.kind not in "iu":
        return result
    limits = np.iinfo(dtype)
    if not limits.min <= result <= min(limits.max, (1 << 63) - 1):
        return None
    least, most = (int(min(max(bound, limits.min), limits.max)) for bound in (low, high))
    result = larger(result, least) if least > limits.min else result
    return smaller(result, most) if most < min(limits.max, (1 << 63) - 1) else result


@formula
def _is_not_zero(value: Any) -> Any:
    return value != 0


@formula
def _is_within_int64(value: float) -> Any:
    return abs(value) < 2.0**63


def _text_on_floats(kind: str, dtype: str, low: str, high: str, *values: str) -> str:
    text = values[0] if kind == ops.Cast.__name__ else f"{kind}({','.join(values)})"
    return f"{dtype}({text})" if (low, high) == ("-inf", "inf") else f"{dtype}(clip({text},{low},{high}))"


@functools.partial(formula, spell=_text_on_floats)
def _on_floats(kind: type[ops.Op], dtype: np.dtype, low: float, high: float, *values: Any) -> Any:
    result = _ON_FLOATS[kind](*values)
    if dtype.kind != "f":
        return result if dtype.kind == "b" else truncated(result)
    if (low, high) != ops.NO_CLAMP:
        result = smaller(larger(result, low), high)
    return _ROUNDINGS[dtype.itemsize](result)
