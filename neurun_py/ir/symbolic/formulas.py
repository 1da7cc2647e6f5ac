"""Values and tables that no polynomial expresses. `terms` has what their functions are written in."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np

from neurun_py.executable.formulas import index_grids
from neurun_py.ir.symbolic.dim import Real, dim_of
from neurun_py.ir.symbolic.nested import is_open, settled
from neurun_py.ir.symbolic.terms import Formula
from neurun_py.ir.symbolic.trace import Symbolic

Function = TypeVar("Function", bound=Callable[..., Any])


def formula(function: Function, cached: bool = False) -> Function:
    """Let a function of numbers take open ones too, with no guard. It gives a number, or a tuple of numbers.

    With plain arguments it is simply called. Otherwise its results are open, and a tape records it once for all sizes.
    """
    recorded = Formula.of(function, cached)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Symbolic):
                arguments = settled(arguments)
                break
        for argument in arguments:
            if isinstance(argument, Symbolic):
                return _of_kind(Symbolic(argument.trace, argument.trace.apply(recorded, arguments)))
        return recorded.on_numbers(*arguments)

    return cast(Function, call)


def search(function: Function) -> Function:
    """A formula that is slow enough for its plain results to be remembered."""
    return formula(function, cached=True)


@formula
def _item(items: Any, index: int) -> Any:
    return items[index]


def _of_kind(result: Symbolic) -> Any:
    example = result.example
    if isinstance(example, tuple):
        items = [_item(result, index) for index in range(len(example))]
        return type(example)(*items) if hasattr(example, "_fields") else tuple(items)
    return Real(result.trace, result.terms) if isinstance(example, float) else dim_of(result.trace, result.terms)


@dataclass(frozen=True, eq=False)
class OpenTable:
    """What `from_function` gives for open sizes. A kernel takes it as a pointer, and each binding fills it."""

    function: Callable[..., Any]
    shape: tuple[int, ...]
    stored: np.dtype
    arguments: tuple[Any, ...]
    dtype: np.dtype  # of the pointer
    picks: tuple[np.ndarray, ...] = ()

    def view(self, dtype: Any) -> "OpenTable":
        return replace(self, dtype=np.dtype(dtype))

    def take(self, indices: np.ndarray) -> "OpenTable":
        return replace(self, picks=(indices,))


def from_function(function: Callable[..., Any], shape: tuple[int, ...], dtype: Any, *arguments: Any) -> Any:
    """The array whose elements are the formula `function(*indices, *arguments)`, or an `OpenTable`."""
    shape, arguments = settled((shape, arguments))
    if is_open((shape, arguments)):
        return OpenTable(function, shape, np.dtype(dtype), arguments, np.dtype(dtype))
    values = np.empty(shape, dtype)
    with np.errstate(all="ignore"):
        values[...] = function(*index_grids(shape), *arguments)
    return values
