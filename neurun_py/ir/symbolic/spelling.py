"""Open values as text. The caller says how each variable is spelt: written out, or by a name."""

from collections.abc import Callable
from typing import Any

from neurun_py.ir.symbolic import polynomial
from neurun_py.ir.symbolic.polynomial import Polynomial

TextOf = Callable[[int], str]  # of a variable, by its number


def sum_text(terms: Polynomial, text_of: TextOf) -> str:
    words = []
    part, offset = polynomial.split_constant(terms)
    for monomial, coefficient in (*part, *polynomial.constant(offset)):
        factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
        words += ["-" if coefficient < 0 else "+", "*".join([*factors, *map(text_of, monomial)])]
    return "".join(words).removeprefix("+") or "0"


def condition_text(terms: Polynomial, low: float, high: float, beyond: int, text_of: TextOf) -> str | None:
    """That a value lies within bounds, less those that lie `beyond` any likely size."""
    if low == high:
        left = tuple(term for term in terms if term[1] > 0)
        right = polynomial.add(polynomial.subtract(left, terms), polynomial.constant(int(low)))
        return f"{sum_text(left, text_of)} = {sum_text(right, text_of)}"
    text = sum_text(terms, text_of)
    if max(-low, high) < beyond:
        return f"{low} <= {text} <= {high}"
    if min(-low, high) < beyond:
        return f"{text} <= {high}" if high < beyond else f"{text} >= {low}"
    return None


def quotient_text(dividend: str, divisor: str) -> str:
    return "floor({}/{})".format(*[x if x.removeprefix("$").isalnum() else f"({x})" for x in (dividend, divisor)])


def plain_text(argument: Any) -> str:
    """Of a formula's argument that is not open."""
    if isinstance(argument, tuple | list):
        return f"({','.join(map(plain_text, argument))})"
    if isinstance(argument, float):
        return f"{argument:.9g}"  # enough for a float32
    return argument.__name__ if callable(argument) else str(argument)
