"""The kinds of symbolic value: whole numbers and floats."""

import contextvars
import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from neurun_py.ir.symbolic import polynomial
from neurun_py.ir.symbolic.estimates import Estimate, Typical, estimating
from neurun_py.ir.symbolic.polynomial import Polynomial
from neurun_py.ir.symbolic.terms import Formula, bits_of, extreme
from neurun_py.ir.symbolic.trace import FLOOR_QUOTIENT, Symbolic, Trace

_MOST_TERMS = 32
_SUM = Formula.of(lambda total: total)._replace(name="")

_deciding = contextvars.ContextVar("deciding", default=False)


@contextmanager
def deciding() -> Iterator[None]:
    """Within this, `==` is `equal`: for checks that the model is valid only if two dimensions agree."""
    token = _deciding.set(True)
    try:
        yield
    finally:
        _deciding.reset(token)


def _shortened(trace: Trace, terms: Polynomial) -> Polynomial:
    """A long sum becomes a variable, so that arithmetic on it takes no longer the more inputs or layers it spans."""
    if len(terms) <= _MOST_TERMS:
        return terms
    part, offset = polynomial.split_constant(terms)
    unit, factor = polynomial.primitive(part)
    variable = trace.apply(_SUM, (Dim(trace, unit),), trace.bounds(unit))
    return polynomial.add(polynomial.scale(variable, factor), polynomial.constant(offset))


def _arithmetic(
    exact: Callable[[Trace, Polynomial, Polynomial], Polynomial], inexact: Any = None, swap: bool = False
) -> Callable[..., Any]:
    estimate = inexact and estimating(inexact, swap)

    def method(self: "Dim", other: Any) -> Any:
        trace = self.trace
        key = method, self.terms, other.terms if type(other) is Dim else other if type(other) is int else None
        if key in trace.results:
            return trace.results[key]
        terms = _terms_of(other)
        if terms is None:
            return estimate(self, other) if estimate else NotImplemented
        own = trace.simplified(self.terms)
        result = dim_of(trace, _shortened(trace, exact(trace, terms, own) if swap else exact(trace, own, terms)))
        if key[-1] is not None:
            trace.results[key] = result
        return result

    return method


def _comparison(compare: Callable[[Any, Any], bool], sign: int, strict: bool) -> Callable[..., bool]:
    """`a < b` is that `a - b` is negative, and the others follow from that."""

    def method(self: "Dim", other: Any) -> bool:
        if type(other) is not int:
            return answer(self, other)
        key, answers = (method, self.terms, other), self.trace.answers
        return answers[key] if key in answers else answers.setdefault(key, answer(self, other))

    def answer(self: "Dim", other: Any) -> bool:
        if isinstance(other, Estimate | Typical):
            return compare(self.typical, getattr(other, "typical", other))
        if isinstance(other, float | np.floating):
            if not math.isfinite(other):
                return compare(0, other)
            other = math.ceil(other) if sign > 0 else math.floor(other)
        difference = (self - other) * sign
        negative = self.trace.is_negative(difference.terms) if isinstance(difference, Dim) else difference < 0
        return negative == strict

    return method


def _floor_quotient(trace: Trace, p: Polynomial, q: Polynomial) -> Polynomial:
    variable_part, size = polynomial.split_constant(q)
    if variable_part or size <= 0:
        exact = polynomial.exact_quotient(p, q) if q else None
        return trace.apply(FLOOR_QUOTIENT, (dim_of(trace, p), dim_of(trace, q))) if exact is None else exact
    part, offset = polynomial.split_constant(p)
    whole = polynomial.total([((), offset // size), *[(each, c // size) for each, c in part if c % size == 0]])
    part, offset = tuple([term for term in part if term[1] % size]), offset % size
    if not part:
        return whole
    unit, factor = polynomial.primitive(part)
    if factor < 0:  # so that both ways to round up get one form
        rounded_up = polynomial.subtract(polynomial.constant(size - 1 - offset), part)
        return polynomial.subtract(whole, _floor_quotient(trace, rounded_up, q))
    common = math.gcd(factor, size)
    part, offset, size = polynomial.scale(unit, factor // common), offset // common, size // common
    inner = trace.variables[part[0][0][0]]
    if part == polynomial.variable(part[0][0][0]) and inner.formula is FLOOR_QUOTIENT:
        dividend, divisor = inner.arguments
        if isinstance(divisor, int) and divisor > 0:  # strides compose
            merged = polynomial.add(dividend.terms, polynomial.constant(offset * divisor))
            return polynomial.add(whole, _floor_quotient(trace, merged, polynomial.constant(size * divisor)))
    rest = polynomial.add(part, polynomial.constant(offset))
    low, high = (bound // size if math.isfinite(bound) else bound for bound in trace.bounds(rest))
    if low == high:
        return polynomial.add(whole, polynomial.constant(int(low)))
    quotient = trace.apply(FLOOR_QUOTIENT, (Dim(trace, rest), size), (low, high))
    remainder = polynomial.subtract(rest, polynomial.scale(quotient, size))
    trace.state_not_negative(remainder)
    trace.state_not_negative(polynomial.subtract(polynomial.constant(size - 1), remainder))
    return polynomial.add(whole, quotient)


def _remainder(trace: Trace, p: Polynomial, q: Polynomial) -> Polynomial:
    return polynomial.subtract(p, polynomial.multiply(q, _floor_quotient(trace, p, q)))


class Dim(Symbolic):
    """A whole number that depends on the open dimensions. It is no subclass of int, so no use of it goes unseen."""

    __slots__ = ()
    __array_priority__ = 1  # so that a numpy scalar on the left defers to the reflected operators

    @property
    def typical(self) -> Typical:
        """At least 1, since it stands for an extent or a count."""
        key, results = ("typical", self.terms), self.trace.results
        if key not in results:
            results[key] = Typical(max(self.trace.typical_of(self.terms), 1))
        return results[key]

    __add__ = __radd__ = _arithmetic(lambda _, p, q: polynomial.add(p, q), operator.add)
    __mul__ = __rmul__ = _arithmetic(lambda _, p, q: polynomial.multiply(p, q), operator.mul)
    __sub__ = _arithmetic(lambda _, p, q: polynomial.subtract(p, q), operator.sub)
    __rsub__ = _arithmetic(lambda _, p, q: polynomial.subtract(p, q), operator.sub, swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_quotient), _arithmetic(_floor_quotient, swap=True)
    __mod__, __rmod__ = _arithmetic(_remainder), _arithmetic(_remainder, swap=True)
    __truediv__, __rtruediv__ = estimating(operator.truediv), estimating(operator.truediv, swap=True)
    __lt__, __ge__ = _comparison(operator.lt, 1, True), _comparison(operator.ge, 1, False)
    __gt__, __le__ = _comparison(operator.gt, -1, True), _comparison(operator.le, -1, False)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __eq__(self, other: object) -> bool:
        if type(other) is int and -1 <= other <= 1:
            key, answers = (self.terms, other), self.trace.answers
            return answers[key] if key in answers else answers.setdefault(key, self._equals(other))
        return self._equals(other)

    def _equals(self, other: object) -> bool:
        terms = _terms_of(other)
        if terms is None or (isinstance(other, Dim) and other.trace is not self.trace):
            return False
        own = self.trace.simplified(self.terms)
        if own == terms:
            return True
        is_special = any(abs(offset) <= 1 and not part for part, offset in map(polynomial.split_constant, (own, terms)))
        return (is_special or _deciding.get()) and self.trace.is_zero(polynomial.subtract(own, terms))

    def __hash__(self) -> int:
        terms = self.trace.simplified(self.terms)
        part, offset = polynomial.split_constant(terms)
        return hash(terms if part else offset)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        value: int = self.example
        self.trace.note_pinned(self.trace.simplified(self.terms))
        bool(self - value)  # for its guard
        return value

    def __getattr__(self, name: str) -> Any:
        if name not in ("bit_length", "bit_count"):
            raise AttributeError(name)
        return getattr(int(self), name)


class Real(Symbolic):
    """An exact float. Kernels take it as a parameter, and a `formula` computes with it. Any other use pins it."""

    __slots__ = ()

    @property
    def typical(self) -> Typical:
        return Typical(self.trace.typical_of(self.terms))

    def __float__(self) -> float:
        value = float(self.example)
        self.trace.note_pinned(self.terms)
        self._compare(_has_bits, bits_of(value))  # for its guard
        return value

    def _compare(self, compare: Callable[[Any, Any], bool], other: Any) -> bool:
        return bool(Dim(self.trace, self.trace.apply(Formula.of(compare), (self, other))))

    def __lt__(self, other: Any) -> bool:
        return self._compare(operator.lt, other)

    def __le__(self, other: Any) -> bool:
        return self._compare(operator.le, other)

    def __gt__(self, other: Any) -> bool:
        return self._compare(operator.gt, other)

    def __ge__(self, other: Any) -> bool:
        return self._compare(operator.ge, other)

    def __bool__(self) -> bool:
        return self._compare(operator.ne, 0)


def _has_bits(value: float, bits: int) -> bool:
    return bits_of(value) == bits


def _terms_of(value: Any) -> Polynomial | None:
    if isinstance(value, Dim):
        return value.trace.simplified(value.terms)
    return polynomial.constant(int(value)) if isinstance(value, int | np.integer) else None


def dim_of(trace: Trace, terms: Polynomial) -> Any:
    """A plain int wherever the value is the same over the whole range."""
    terms = trace.simplified(terms)
    part, offset = polynomial.split_constant(terms)
    return Dim(trace, terms) if part else offset


def equal(a: int, b: int) -> bool:
    """Whether two numbers are equal, with a guard either way. Equal ones are one and the same from here on."""
    return not a - b


def smaller(first: Any, *others: Any) -> Any:
    for other in others:
        first = _extreme(_MIN, first, other)
    return first


def larger(first: Any, *others: Any) -> Any:
    for other in others:
        first = _extreme(_MAX, first, other)
    return first


_MIN, _MAX = (Formula(pick.__name__, functools.partial(extreme, pick.__name__), pick) for pick in (min, max))


def _extreme(formula: Formula, a: Any, b: Any) -> Any:
    pick = formula.on_numbers
    if type(a) is type(b) is int:
        return pick(a, b)
    if not isinstance(a, Symbolic) and not isinstance(b, Symbolic):
        return formula.function(a, b)
    difference = a - b
    if not isinstance(difference, Dim):
        return a if pick(difference, 0) == difference else b
    trace = difference.trace
    low, high = trace.bounds(difference.terms)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (pick is max) else b
    (a_low, a_high), (b_low, b_high) = (trace.bounds(_terms_of(each) or ()) for each in (a, b))
    return dim_of(trace, trace.apply(formula, (a, b), (pick(a_low, b_low), pick(a_high, b_high))))


def least(value: int) -> int:
    """A number that the value is known never to fall below."""
    return int(max(value.trace.bounds(_terms_of(value) or ())[0], -(1 << 62))) if isinstance(value, Dim) else value


def divides(size: int, value: int) -> bool:
    """Whether the value is known to be a multiple of the size."""
    remainder = value % size
    return not isinstance(remainder, Dim) and not remainder


def reaches(value: int, bound: int) -> bool:
    """`value >= bound` where that guard would seldom fail, and otherwise False: for a quicker form of a kernel."""
    return (not isinstance(value, Dim) or value.typical >= 10 * bound or least(value) >= bound) and value >= bound
