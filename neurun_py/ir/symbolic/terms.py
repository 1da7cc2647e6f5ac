"""What a formula is written in: Python's arithmetic and the functions here.

Each works alike on plain numbers, on numpy arrays, and on the `Term`s with which a tape records a formula. A term has
no value yet, so a formula cannot branch on one: it uses `select`, and joins conditions with `&` and `|`.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from neurun_py.executable.formulas import FLOAT, OPCODES, OPERATIONS

_PLAIN = int, float


class Formula(NamedTuple):
    """A function that a tape can record, by calling it on terms."""

    name: str
    function: Callable[..., Any]
    on_numbers: Callable[..., Any]  # the function, perhaps behind a cache
    spell: Callable[..., str] | None = None  # from the texts of the arguments, where `name(a,b)` would read badly

    @classmethod
    def of(cls, function: Callable[..., Any], cached: bool = False) -> "Formula":
        on_numbers = functools.lru_cache(maxsize=4096)(function) if cached else function
        return cls(function.__name__.lstrip("_"), function, on_numbers)


class Recorder(Protocol):
    def record(self, name: str, arguments: Sequence[Any]) -> "Term":
        """The result of an operation on terms and plain numbers, each of the type that it takes."""


def _arithmetic(name: str, swap: bool = False) -> Callable[["Term", Any], "Term"]:
    def method(self: "Term", other: Any) -> "Term":
        a, b = (other, self) if swap else (self, other)
        return _apply(f"float_{name}" if _is_float(a) or _is_float(b) else name, a, b)

    return method


class Term:
    """A value in recorded code: an int64, of which a condition is 0 or 1, or a float64."""

    __slots__ = ("is_float", "recorder", "source")
    __array_ufunc__ = None  # so that a numpy scalar on the left defers to the reflected operators

    def __init__(self, recorder: Recorder, source: Any, is_float: bool = False) -> None:
        self.recorder = recorder
        self.source = source  # where the recorder keeps it
        self.is_float = is_float

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("floordiv", swap=True)
    __and__ = __rand__ = _arithmetic("min")
    __or__ = __ror__ = _arithmetic("max")
    __lt__, __gt__ = _arithmetic("less"), _arithmetic("less", swap=True)
    __eq__: Any = _arithmetic("equal")

    def __ne__(self, other: Any) -> Any:
        return 1 - (self == other)

    def __le__(self, other: Any) -> Any:
        return (self < other) | (self == other) if self.is_float or _is_float(other) else 1 - (self > other)

    def __ge__(self, other: Any) -> Any:
        return (self > other) | (self == other) if self.is_float or _is_float(other) else 1 - (self < other)

    def __truediv__(self, other: Any) -> Any:
        return quotient(self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return extreme("max", 0 - self, self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on an open value: use `select`, `smaller` or `larger`")


def _is_float(value: Any) -> bool:
    if type(value) is Term:
        return value.is_float
    return isinstance(value, float | np.floating) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")


def _apply(name: str, *arguments: Any) -> Any:
    operation = OPERATIONS[OPCODES[name]]
    if operation.takes is FLOAT:
        arguments = tuple(map(to_float, arguments))
    for argument in arguments:
        if type(argument) is Term:
            return argument.recorder.record(name, arguments)
    if np.ndarray in map(type, arguments):
        return operation.on_arrays(*arguments)
    return operation.on_numbers(*arguments)


def to_float(value: Any) -> Any:
    return float(value) if type(value) is int else value if _is_float(value) else _apply("to_float", value)


def truncated(value: Any) -> Any:
    """A float as an int, rounded toward zero. It must fit."""
    return _apply("truncate", value)


def float32(value: Any) -> Any:
    """The nearest float32. After each `+`, `-`, `*`, `/` or `sqrt`, it gives what float32 arithmetic does."""
    return _apply("float32", value)


def floor(value: Any) -> Any:
    """It stays a float."""
    return _apply("floor", value)


def ceil(value: Any) -> Any:
    return -floor(-value)


def sqrt(value: Any) -> Any:
    return _apply("sqrt", value)


def quotient(a: Any, b: Any) -> Any:
    """`a / b`, where `b` may be zero."""
    return _apply("float_div", a, b)


def row_sum(value: Any) -> Any:
    """In a table, the sum of floats along the second axis."""
    return _apply("sum", value)


def bits_of(value: Any) -> Any:
    """A float's 64 bits, as an int."""
    value = to_float(value)
    if type(value) is Term:
        return Term(value.recorder, value.source)
    return struct.unpack("q", struct.pack("d", value))[0]


def exponent_of(value: Any) -> Any:
    """The base-2 logarithm of a positive number, rounded down."""
    return bits_of(value) // (1 << 52) - 1023


def power_of_two(exponent: Any) -> Any:
    """As a float, for an exponent from -1022 to 1023."""
    if type(exponent) is not Term:
        return 2.0**exponent
    bits = (exponent + 1023) * (1 << 52)
    return Term(bits.recorder, bits.source, is_float=True)


def select(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise`. Both are computed, so neither may divide by zero."""
    if type(condition) is bool and type(chosen) is type(otherwise) is not Term:
        return chosen if condition else otherwise
    is_float = _is_float(chosen) or _is_float(otherwise)
    if is_float:
        chosen, otherwise = to_float(chosen), to_float(otherwise)
    if type(condition) is not Term:
        return np.where(condition, chosen, otherwise) if np.ndim(condition) else chosen if condition else otherwise
    result = condition.recorder.record("select", (condition, chosen, otherwise))
    return Term(result.recorder, result.source, is_float)


def extreme(name: str, a: Any, b: Any) -> Any:
    """The "min" or the "max". Where floats have no order, it is `a`."""
    if type(a) in _PLAIN and type(b) in _PLAIN:
        result = min(a, b) if name == "min" else max(a, b)
        return result if type(a) is type(b) else float(result)
    return _apply(f"float_{name}" if _is_float(a) or _is_float(b) else name, a, b)


def item_at(index: Any, values: Sequence[Any]) -> Any:
    """`values[index]`, for a few values."""
    result = values[0]
    for place, value in enumerate(values[1:], 1):
        result = select(index == place, value, result)
    return result


def cheapest(cost: Callable[[Any], Any], first: Any, step: int, count: Any, tried: int) -> Any:
    """Of `count` numbers from `first` on, `step` apart, the earliest with the least cost. It tries only so many."""
    best, least = first, cost(first)
    for number in range(1, tried if type(count) is Term else min(tried, count)):
        candidate = first + step * extreme("min", number, count - 1)
        price = cost(candidate)
        is_better = price < least
        best, least = select(is_better, candidate, best), select(is_better, price, least)
    return best
