"""Symbolic values inside tuples, lists and dataclasses: shapes, tensor types and operations."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from neurun_py.ir.symbolic.dim import Dim, dim_of
from neurun_py.ir.symbolic.estimates import Typical
from neurun_py.ir.symbolic.trace import Symbolic

Value = TypeVar("Value")

_PLAIN = frozenset({int, float, bool, str, range, type(None), Typical})


def substituted(value: Value, replace: Callable[[Any], Any]) -> Value:
    """The value with `replace(x)` for each symbolic `x` in it. What holds none is returned as it is."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, Symbolic):
        return replace(value)
    if isinstance(value, tuple | list):
        if _PLAIN.issuperset(map(type, value)):
            return value
        items = [substituted(item, replace) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    result = value
    for name in getattr(kind, "__dataclass_fields__", ()):
        old = getattr(value, name, None)
        if (new := substituted(old, replace)) is not old:
            result = copy.copy(value) if result is value else result
            object.__setattr__(result, name, new)
    return result


def is_open(value: Any) -> bool:
    return substituted(value, lambda _: None) is not value


def typical(value: Value) -> Value:
    """The value with a `Typical` for each open number in it, for a choice that is right whichever way it goes.

    Typical shapes follow from the range alone, so such a choice needs no guard.
    """
    return substituted(value, lambda each: each.typical)


def settled(value: Value) -> Value:
    """The value with a plain int for each dimension that has been pinned."""
    return substituted(value, lambda each: dim_of(each.trace, each.terms) if isinstance(each, Dim) else each)
