"""Polynomials with whole coefficients, in a normal form: equal ones are equal tuples."""

import functools
import math
from collections.abc import Iterable

Monomial = tuple[int, ...]  # the numbers of its variables, in order and repeated for powers
Polynomial = tuple[tuple[Monomial, int], ...]  # in order, so the constant term is first; none has a coefficient of 0


def constant(value: int) -> Polynomial:
    return (((), value),) if value else ()


def variable(number: int) -> Polynomial:
    return (((number,), 1),)


def sole_variable(p: Polynomial) -> int | None:
    """Its number, if `p` is just one variable."""
    return p[0][0][0] if len(p) == 1 and p[0][1] == 1 and len(p[0][0]) == 1 else None


def split_constant(p: Polynomial) -> tuple[Polynomial, int]:
    return (p[1:], p[0][1]) if p and not p[0][0] else (p, 0)


def total(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return tuple(sorted([term for term in sums.items() if term[1]]))


@functools.lru_cache(maxsize=4096)
def add(p: Polynomial, q: Polynomial) -> Polynomial:
    return total(p + q)


def scale(p: Polynomial, factor: int) -> Polynomial:
    return tuple([(monomial, coefficient * factor) for monomial, coefficient in p]) if factor else ()


def subtract(p: Polynomial, q: Polynomial) -> Polynomial:
    return add(p, scale(q, -1))


@functools.lru_cache(maxsize=4096)
def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    return total((tuple(sorted(m + n)), a * b) for m, a in p for n, b in q)


def primitive(p: Polynomial) -> tuple[Polynomial, int]:
    """`p`, which is not 0, as a factor times a polynomial with coprime coefficients, the last of them positive."""
    factor = math.gcd(*[coefficient for _, coefficient in p]) * (1 if p[-1][1] > 0 else -1)
    return tuple([(monomial, coefficient // factor) for monomial, coefficient in p]), factor


def exact_quotient(p: Polynomial, q: Polynomial) -> Polynomial | None:
    """By long division. None where a remainder is left."""

    def leading(terms: Polynomial) -> tuple[Monomial, int]:
        return max(terms, key=lambda term: (len(term[0]), term[0]))

    divisor, factor = leading(q)
    quotient: Polynomial = ()
    while p:
        monomial, coefficient = leading(p)
        rest = list(monomial)
        for number in divisor:
            if number not in rest:
                return None
            rest.remove(number)
        if coefficient % factor:
            return None
        term = ((tuple(rest), coefficient // factor),)
        quotient, p = add(quotient, term), subtract(p, multiply(term, q))
    return quotient
