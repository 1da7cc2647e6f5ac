"""Values and tables that no polynomial expresses. `terms` has what their functions are written in."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np

from neurun_py.executable.formulas import index_grids
from neurun_py.ir.symbolic.dim import Dim, Real, dim_of
from neurun_py.ir.symbolic.estimates import Estimate, Typical, unwrapped
from neurun_py.ir.symbolic.nested import is_open, settled
from neurun_py.ir.symbolic.terms import Formula, extreme, truncated
from neurun_py.ir.symbolic.trace import Symbolic

Function = TypeVar("Function", bound=Callable[..., Any])

_LARGEST = 2.0**62


def formula(function: Function, cached: bool = False, spell: Callable[..., str] | None = None) -> Function:
    """Let a function of numbers take open ones too, with no guard. It gives a number, or a tuple of numbers.

    With plain arguments it is simply called. Otherwise its results are open, and a tape records it once for all sizes.
    What it computes from an estimate is an estimate.
    """
    recorded = Formula.of(function, cached)._replace(spell=spell)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        kinds = set(map(type, arguments))
        if kinds.isdisjoint((Dim, Real, Estimate, Typical)):
            return recorded.on_numbers(*arguments)
        return _of_kind(_applied(recorded, arguments), is_estimate=Estimate in kinds or Typical in kinds)

    return cast(Function, call)


def search(function: Function) -> Function:
    """A formula that is slow enough for its plain results to be remembered."""
    return formula(function, cached=True)


def clamped(estimate: Any, low: int, *highs: int) -> int:
    """An estimate as a whole number, for a caller to whom any from `low` to the least of `highs` is right.

    The result is open if the estimate or a bound is. Where the bounds cross, it is `low`.
    """
    if type(estimate) in (int, float) and type(low) is int and not highs and low <= estimate <= _LARGEST:
        return int(estimate)  # the passes and the placement ask this for each operand
    if not {Estimate, Typical}.isdisjoint(map(type, (low, *highs))):
        raise TypeError("an estimate is no bound")
    return _of_kind(_applied(_CLAMPED, (estimate, low, *highs)), is_estimate=False)


def _clamped(estimate: Any, low: int, *highs: int) -> Any:
    whole = truncated(extreme("min", extreme("max", low, estimate), _LARGEST))  # `low` for NaN
    for high in highs:
        whole = extreme("min", whole, high)
    return extreme("max", whole, low)


def _item(items: Any, index: int) -> Any:
    return items[index]


_CLAMPED, _ITEM = Formula.of(_clamped), Formula.of(_item)._replace(spell="{}[{}]".format)


def _applied(recorded: Formula, arguments: tuple[Any, ...]) -> Any:
    """The plain result, or else its variable."""
    arguments = tuple([dim_of(x.trace, x.terms) if type(x) is Dim else unwrapped(x) for x in arguments])
    for argument in arguments:
        if isinstance(argument, Symbolic):
            return Symbolic(argument.trace, argument.trace.apply(recorded, arguments))
    return recorded.on_numbers(*arguments)


def _of_kind(result: Any, is_estimate: bool) -> Any:
    example = result.example if isinstance(result, Symbolic) else result
    if isinstance(example, tuple):
        items = [_of_kind(_applied(_ITEM, (result, index)), is_estimate) for index in range(len(example))]
        return type(example)(*items) if hasattr(example, "_fields") else tuple(items)
    if not isinstance(result, Symbolic):
        return Typical(result) if is_estimate else result
    if is_estimate:
        return Estimate(result.trace, result.terms)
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
