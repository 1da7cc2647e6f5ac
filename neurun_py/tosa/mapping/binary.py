"""Functions of two or three floats, plain integers or bools."""

from collections.abc import Callable
from functools import partial

from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import BOOL, INT32
from neurun_py.tosa import operators as tosa
from neurun_py.tosa.graph import Tensor
from neurun_py.tosa.mapping import stored
from neurun_py.tosa.mapping.table import maps
from neurun_py.tosa.mapping.unary import leaky, rounded, square_root
from neurun_py.tosa.operators import add, at_least, binary, greater, mul, select, sub, unary

_LONGEST_PRODUCT = 4  # whole powers up to this one are multiplied out


def _squared_difference(lhs: Tensor, rhs: Tensor) -> Tensor:
    difference = sub(lhs, rhs)
    return mul(difference, difference)


def _equal(lhs: Tensor, rhs: tosa.Value) -> Tensor:
    return binary("EQUAL", lhs, rhs)


def _divide(lhs: Tensor, rhs: Tensor) -> Tensor:
    if lhs.dtype != INT32:
        return tosa.divide(lhs, rhs)
    if rhs.data is not None and rhs.data.all():
        return binary("INTDIV", lhs, rhs)
    # Division by zero gives 0 here, and is undefined in TOSA.
    by_zero = _equal(rhs, 0)
    return select(by_zero, 0, binary("INTDIV", lhs, select(by_zero, 1, rhs)))


def _floor_divide(lhs: Tensor, rhs: Tensor) -> Tensor:
    """A whole quotient nearby, less one where the remainder shows that it lies above."""
    near = _divide(lhs, rhs) if lhs.dtype == INT32 else rounded(_divide(lhs, rhs))
    rest = sub(lhs, mul(near, rhs))
    above = select(greater(rhs, 0), greater(0, rest), binary("LOGICAL_AND", greater(0, rhs), greater(rest, 0)))
    return select(above, sub(near, 1), near)


def _floor_mod(lhs: Tensor, rhs: Tensor) -> Tensor:
    rest = sub(lhs, mul(_floor_divide(lhs, rhs), rhs))
    return select(_equal(rhs, 0), 0, rest) if lhs.dtype == INT32 else rest


def _mod(lhs: Tensor, rhs: Tensor) -> Tensor:
    rest = _floor_mod(unary("ABS", lhs), unary("ABS", rhs))
    return select(at_least(lhs, 0), rest, tosa.negate(rest))


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.data is not None and exponent.size == 1 and exponent.rank <= base.rank:
        value = exponent.data.item()
        if value == 0.5:
            return square_root(base)
        if value in range(1, _LONGEST_PRODUCT + 1):
            product = base
            for _ in range(int(value) - 1):
                product = mul(product, base)
            return product
    tosa.require(base.dtype != INT32, "TOSA has no power of integers")
    # TOSA's POW is undefined for a negative base, for 0 to a power that is not positive, and for infinities.
    logarithm = unary("LOG", unary("ABS", base))
    magnitude = select(_equal(exponent, 0), 1, unary("EXP", mul(logarithm, exponent)))
    half = mul(exponent, 0.5)
    odd_or_undefined = select(_equal(unary("FLOOR", exponent), exponent), tosa.negate(magnitude), float("nan"))
    positive = binary("LOGICAL_OR", at_least(base, 0), _equal(unary("FLOOR", half), half))
    return select(positive, magnitude, odd_or_undefined)


COMBINE: dict[type[ops.Op], Callable[..., Tensor]] = {
    ops.Add: add,
    ops.Sub: sub,
    ops.Mul: mul,
    ops.Div: _divide,
    ops.SquaredDifference: _squared_difference,
    ops.Maximum: partial(binary, "MAXIMUM"),
    ops.Minimum: partial(binary, "MINIMUM"),
    ops.Pow: _power,
    ops.FloorDiv: _floor_divide,
    ops.FloorMod: _floor_mod,
    ops.Mod: _mod,
    ops.PRelu: leaky,
    ops.LogicalAnd: partial(binary, "LOGICAL_AND"),
    ops.LogicalOr: partial(binary, "LOGICAL_OR"),
    ops.BatchNorm: lambda x, scale, offset: add(mul(x, scale), offset),
}

COMPARE: dict[type[ops.Op], Callable[[Tensor, Tensor], Tensor]] = {
    ops.Equal: _equal,
    ops.NotEqual: lambda lhs, rhs: unary("LOGICAL_NOT", _equal(lhs, rhs)),
    ops.Greater: greater,
    ops.GreaterEqual: at_least,
    ops.Less: lambda lhs, rhs: greater(rhs, lhs),
    ops.LessEqual: lambda lhs, rhs: at_least(rhs, lhs),
}


@maps(*COMBINE)
def combine(op: ops.Elementwise, node: Node, *inputs: Tensor) -> Tensor:
    stored.require_computable(node)
    result = COMBINE[type(op)](*inputs)
    return tosa.clamp(result, *op.clamp) if isinstance(op, ops.Arithmetic) else result


@maps(*COMPARE)
def compare(op: ops.Comparison, node: Node, lhs: Tensor, rhs: Tensor) -> Tensor:
    if lhs.dtype == BOOL or lhs.dtype.kind == "i":
        lhs, rhs = tosa.cast(lhs, INT32), tosa.cast(rhs, INT32)
    return COMPARE[type(op)](lhs, rhs)


@maps(ops.Where, operands="any")
def where(op: ops.Where, node: Node, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return select(condition, chosen, otherwise)
