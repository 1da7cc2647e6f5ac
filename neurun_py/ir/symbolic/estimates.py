"""Numbers that may steer a choice, but never a result.

Neither kind converts to an int or a float, and arithmetic on one gives another. So none reaches a shape, a kernel's
parameter or a `range`. There are two ways out: a comparison, which picks one of two paths that are both right, and
`clamped`, whose caller states the bounds within which any number is right.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from neurun_py.ir.symbolic.terms import Formula
from neurun_py.ir.symbolic.trace import Symbolic

_NUMBERS = (int, float, np.number)


def _on_typical(function: Callable[[Any, Any], Any], swap: bool = False, wrap: bool = True) -> Callable[..., Any]:
    def method(self: "Typical", other: Any) -> Any:
        if type(other) is Typical:
            other = other._value
        elif not isinstance(other, _NUMBERS):
            return NotImplemented
        result = function(other, self._value) if swap else function(self._value, other)
        return Typical(result) if wrap else result

    return method


class Typical:
    """What an open value is for typical shapes, or anything computed from that."""

    __slots__ = ("_value",)
    __array_ufunc__ = None

    def __init__(self, value: float) -> None:
        self._value = value

    __add__ = __radd__ = _on_typical(operator.add)
    __mul__ = __rmul__ = _on_typical(operator.mul)
    __sub__, __rsub__ = _on_typical(operator.sub), _on_typical(operator.sub, swap=True)
    __truediv__, __rtruediv__ = _on_typical(operator.truediv), _on_typical(operator.truediv, swap=True)
    __floordiv__, __rfloordiv__ = _on_typical(operator.floordiv), _on_typical(operator.floordiv, swap=True)
    __mod__, __rmod__ = _on_typical(operator.mod), _on_typical(operator.mod, swap=True)
    __lt__, __le__ = _on_typical(operator.lt, wrap=False), _on_typical(operator.le, wrap=False)
    __gt__, __ge__ = _on_typical(operator.gt, wrap=False), _on_typical(operator.ge, wrap=False)
    __eq__ = _on_typical(operator.eq, wrap=False)

    def __neg__(self) -> "Typical":
        return Typical(-self._value)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return f"Typical({self._value})"


def unwrapped(value: Any) -> Any:
    """For this package alone, which must wrap or clamp what it computes from the number."""
    return value._value if type(value) is Typical else value.item() if isinstance(value, np.number) else value


def estimating(function: Callable[[Any, Any], Any], swap: bool = False) -> Callable[..., Any]:
    """An operator whose result is an `Estimate`."""
    formula = Formula.of(function)

    def method(self: Symbolic, other: Any) -> Any:
        if not isinstance(other, (Symbolic, Typical, *_NUMBERS)):
            return NotImplemented
        other = unwrapped(other)
        return Estimate(self.trace, self.trace.apply(formula, (other, self) if swap else (self, other)))

    return method


def _by_typical(compare: Callable[[Any, Any], bool]) -> Callable[..., bool]:
    return lambda self, other: compare(self.typical, getattr(other, "typical", other))


class Estimate(Symbolic):
    """What a `Dim` gives with a float or a `Typical`: a cost, which follows the real sizes. It compares as typical."""

    __slots__ = ()
    __array_priority__ = 1

    @property
    def typical(self) -> Typical:
        return Typical(max(self.trace.typical_of(self.terms), 0))

    __add__ = __radd__ = estimating(operator.add)
    __mul__ = __rmul__ = estimating(operator.mul)
    __sub__, __rsub__ = estimating(operator.sub), estimating(operator.sub, swap=True)
    __truediv__, __rtruediv__ = estimating(operator.truediv), estimating(operator.truediv, swap=True)
    __lt__, __le__, __gt__, __ge__ = map(_by_typical, (operator.lt, operator.le, operator.gt, operator.ge))

    def __bool__(self) -> bool:
        return bool(self.typical)
