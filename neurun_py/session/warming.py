"""Plans, and their kernels, for every shape in some ranges."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from neurun_py.compiler.symbols import sizes_at
from neurun_py.errors import ConfigError, UnfitInputError
from neurun_py.executable.ranges import Feed, fixed_sizes
from neurun_py.ir.symbolic import ShapeRange
from neurun_py.runtime import chain
from neurun_py.runtime.plans import Plans, placeholder

MOST_SHAPES = 1 << 28
# What a later stage may be given for a size that comes from the data: one of each class, and the smallest.
_COUNTS = (0, 1, 2, 32, 320, 5000)


@dataclass(frozen=True, eq=False)
class Sweep:
    """The sizes `first` to `last`. Axes that hold the very same one move together."""

    first: int
    last: int


Ranges = Mapping[str, Sequence[int | Sweep]]


def at_end(ranges: Ranges, end: str) -> dict[str, tuple[int, ...]]:
    """The shapes with each sweep at its "first" or its "last"."""
    return {
        name: tuple(getattr(n, end) if isinstance(n, Sweep) else n for n in shape) for name, shape in ranges.items()
    }


def compile_ranges(plans: Plans, ranges: Ranges, others: Feed) -> dict[str, tuple[int, ...]]:
    """Compile a plan for the first shape that has none, strike out all that it serves, and so on.

    `others` has the inputs without a range. Shapes that the model does not fit are passed over, unless all are such.
    Returns the first shapes that it fits.
    """
    sweeps = list(dict.fromkeys(extent for shape in ranges.values() for extent in shape if isinstance(extent, Sweep)))
    counts = [sweep.last + 1 - sweep.first for sweep in sweeps]
    if math.prod(counts) > MOST_SHAPES:
        raise ConfigError(f"--shape: the ranges hold {math.prod(counts)} shapes; the limit is {MOST_SHAPES}")
    grid = dict(zip(sweeps, np.ix_(*[np.arange(each.first, each.last + 1) for each in sweeps]), strict=True))
    waiting, fitting, errors = np.ones(counts, bool), [], []
    while waiting.any():
        place = np.unravel_index(waiting.argmax(), counts)
        sizes = {sweep: sweep.first + int(index) for sweep, index in zip(sweeps, place, strict=True)}
        shapes = {name: tuple(sizes[n] if isinstance(n, Sweep) else n for n in shape) for name, shape in ranges.items()}
        feed = {
            name: others[name] if name in others else placeholder(shapes[name], spec.dtype)
            for name, spec in plans.specs.items()
        }
        try:
            served = _compile(plans, feed)
            fitting.append(shapes)
        except UnfitInputError as error:
            served = cast(ShapeRange, error.shapes)
            errors.append(error)
        waiting &= ~_served(plans, served, feed, ranges, grid)
        waiting[place] = False
    if not fitting:
        raise errors[0]
    return fitting[0]


def _compile(plans: Plans, feed: Feed) -> ShapeRange:
    first = plans.choose(feed).plan
    for count in _COUNTS[: 1 if first.is_whole else None]:
        for section in chain.sections(plans, dict(feed), count):
            if section.chosen:
                section.chosen.plan.executable.code.get()
    return first.compiled.get().range


def _served(plans: Plans, shapes: ShapeRange, feed: Feed, ranges: Ranges, grid: Mapping[Any, Any]) -> np.ndarray:
    """Which shapes of the grid have this feed's signature, and lie in the range."""
    sizes, alike = dict(sizes_at(shapes.trace.inputs, feed)), np.True_
    for name, extents in ranges.items():
        spec, shape = plans.specs[name], feed[name].shape
        for axis, (extent, fixed) in enumerate(zip(extents, fixed_sizes(spec, shape), strict=True)):
            if isinstance(extent, Sweep):
                declared = spec.shape[axis] if len(spec.shape) == len(shape) else None
                is_open = (grid[extent] > 1) & (grid[extent] != (declared if isinstance(declared, int) else -1))
                alike = alike & (is_open if fixed is None else grid[extent] == fixed)
                sizes[name, axis, False] = grid[extent]
    return alike & shapes.holds_for_each(sizes)
