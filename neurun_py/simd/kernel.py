"""How a kernel is declared: a class whose fields are its parameters and whose `run` numba compiles."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

import numpy as np

from neurun_py.executable.arrays import aligned
from neurun_py.ir.arithmetic import round_up
from neurun_py.ir.records import with_shared_methods
from neurun_py.ir.symbolic import from_function, is_open, settled

CACHE_LINE = 64  # bytes
LINE_FLOATS = CACHE_LINE // 4

_Class = TypeVar("_Class")


@dataclass(frozen=True, slots=True)
class Buffer:
    """A place in the arena: `offset` bytes into wherever the planner puts `owner`."""

    owner: Hashable
    dtype: np.dtype
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Capacity:
    """An int: the rows that each matrix of an operand has room for. Only in a stream's cache is that not its extent."""

    owner: Any


@dataclass(frozen=True, eq=False)
class Scratch:
    """Arena space that lives during one step, and holds garbage at its start."""

    nbytes: int


def scratch(count: int, dtype: Any) -> Buffer:
    dtype = np.dtype(dtype)
    return Buffer(Scratch(count * dtype.itemsize), dtype)


def whole_lines(floats: int) -> int:
    """Rounded up to cache lines, so that two workers never write to one."""
    return round_up(floats, LINE_FLOATS)


def odd_lines(floats: int) -> int:
    """Rounded up to an odd number of cache lines: a pitch at which consecutive rows fall into different cache sets."""
    return round_up(floats + LINE_FLOATS, 2 * LINE_FLOATS) - LINE_FLOATS


class Words(tuple[int, ...]):
    """A table of int64 in which some values are open. It lies among the parameters, and is bound as they are."""


def table(values: Iterable[int]) -> np.ndarray | Words:
    """A pointer to a short table of int64."""
    values = tuple(values)
    return Words(values) if is_open(values) else aligned(np.array(values, np.int64))


def computed_table(function: Callable[..., Any], shape: tuple[int, ...], dtype: Any, *arguments: Any) -> Any:
    """A pointer to what `from_function` gives."""
    values = from_function(function, shape, dtype, *arguments)
    return aligned(values) if isinstance(values, np.ndarray) else values


class Fixed(int):
    """A value of an ordinary `int` field that is static this time: for the few layers where a compilation pays."""

    def __new__(cls, value: int) -> Any:
        """An open dimension stays a parameter."""
        return value if is_open(value := settled(value)) else super().__new__(cls, value)


def static(**default: Any) -> Any:
    """Mark a field as known at compile time. Each distinct value costs one more compilation."""
    return field(metadata={"static": True}, **default)


@dataclass_transform(kw_only_default=True, field_specifiers=(static,))
def parameters(cls: type[_Class]) -> type[_Class]:
    """Declare a kernel, or a block of parameters nested in one.

    Compiled code sees an `int` or `bool` as int64, a `float` as float32, a `Buffer` or an aligned array as a
    pointer, and None, tuples and nested blocks as themselves. A `static` field is its Python value. Any other may
    be symbolic: a `Dim` for an int, a `Real` for a float, an `OpenTable` for an array.
    """
    return with_shared_methods(cls, frozen=False)


def unrolled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let compiled code call a function that runs at compile time and leaves straight-line code behind.

    Its Python loops and branches vanish; they may depend on static values only. It takes and returns scalars,
    vectors, pointers, parameter blocks and nested tuples or lists of those, by position. It may call any function.
    """
    function.compiled_as = "unrolled"  # type: ignore[attr-defined]
    return function


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let compiled code call a function with run-time loops and branches. numba compiles it, and it is inlined."""
    function.compiled_as = "routine"  # type: ignore[attr-defined]
    return function


@parameters
class Kernel:
    """Its `run(self, worker, workers)` does share `worker` of `workers`, and may return a status.

    Shares may run in any order or at once, and never wait for each other. `run` may take a third argument, `thread`,
    which is below the plan's count of threads and differs between shares that run at once. So a kernel with many more
    parts than threads needs scratch only for each thread.
    """

    # The most pieces worth cutting the work into. `workers` never exceeds it, and may be as low as 1.
    parts: int = 1


@parameters
class Subkernel:
    """Compiled on its own, and run by a kernel that holds it in a field, through `call`.

    So kernels combine without a compilation for each combination. Its `run` takes float32 pointers and `int`s.
    """
