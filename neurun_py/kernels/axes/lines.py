"""A tensor as lines along one axis, walked with vectors, so that one kernel serves any axis.

Lines are taken a group at a time, and a group in steps. How a step's vector lies depends on the shape:

    along     successive elements of one line, where lines are contiguous
    across    one element each of neighbouring lines, where the axis is not the last
    gathered  the same, for contiguous lines that are too short to fill a vector
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from neurun_py.ir import Shape
from neurun_py.kernels.elementwise.conversions import cast, widened
from neurun_py.simd import (
    LANES,
    SLACK,
    Pointer,
    Vector,
    convert,
    fold_lanes,
    iota,
    load,
    minimum,
    parameters,
    routine,
    splat,
    static,
    store,
    store_partial,
    unrolled,
    vector_of,
    where,
)

# A group's first element, the number of its first line, and how many lines there are from that one on.
Group = tuple[Any, Any, Any]

LONGEST_GATHERED = 4
STEPS_IN_A_BLOCK = 128


@parameters
class Lines:
    count: int
    extent: int
    inner: int  # the distance between a line's elements
    groups: int
    steps: int
    lie: Literal["along", "across", "gathered"] = static()
    lanes: int = static()
    ragged: bool = static()  # whether the last step runs past the end of a line

    def read(self, x: Pointer, group: Group, step: Any) -> Vector:
        if self.lie == "gathered":
            return widened(vector_of(place[0] for place in self._places(x + step, group)))
        return widened(load(x + (group[0] + step * self._stride), self.lanes))

    def read_shared(self, line: Pointer, step: Any) -> Vector:
        """From one contiguous line that goes with every line of the tensor."""
        return load(line + step * self.lanes, self.lanes) if self.lie == "along" else splat(line[step], self.lanes)

    def write(self, y: Pointer, group: Group, step: Any, value: Vector) -> None:
        value, place = cast(value, y.dtype), y + (group[0] + step * self._stride)
        if self.lie == "gathered":
            for lane, place in reversed(list(enumerate(self._places(y + step, group)))):
                place[0] = value[lane]
        elif self.lie == "across":
            store_partial(place, value, group[2])
        elif self.ragged:
            store_partial(place, value, self.extent - step * self.lanes)
        else:
            store(place, value)

    def write_result(self, y: Pointer, group: Group, value: Vector) -> None:
        """Store one value for each line."""
        if self.lie == "along":
            y[group[1]] = cast(value, y.dtype)[0]
        else:
            store_partial(y + group[1], cast(value, y.dtype), group[2])

    def positions(self, step: Any, dtype: Any) -> Vector:
        """Where in its line each lane is."""
        if self.lie == "along":
            return convert(iota(self.lanes), dtype) + step * self.lanes
        return splat(convert(step, dtype), self.lanes)

    def masked(self, step: Any, value: Vector, filler: Any) -> Vector:
        """The value, with the filler in lanes past the end of the line."""
        if not self.ragged:
            return value
        left = minimum(self.extent - step * self.lanes, self.lanes)
        return where(convert(iota(self.lanes), f"i{value.dtype.itemsize}") < left, value, filler)

    def combined(self, value: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """Give every lane the result of its whole line."""
        return splat(fold_lanes(value, combine), self.lanes) if self.lie == "along" else value

    @property
    def _stride(self) -> Any:
        return self.lanes if self.lie == "along" else self.inner

    def _places(self, x: Pointer, group: Group) -> list[Pointer]:
        return [x + (group[0] + minimum(group[2] - 1, lane) * self.extent) for lane in range(self.lanes)]


def lines_of(shape: Shape, axis: int, itemsize: int, in_order: bool = False) -> Lines:
    """`itemsize` is that of the widest type that is read. `in_order` gives each lane a whole line."""
    outer, extent, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    lanes = min(8 * LANES, SLACK) // itemsize
    lie: Literal["along", "across", "gathered"]
    if inner > 1:
        lanes //= 2 if inner <= lanes // 2 else 1
        lie, groups, steps = "across", outer * -(-inner // lanes), extent
    elif in_order or (extent <= LONGEST_GATHERED and outer >= 4 * LANES):
        lanes = min(lanes, LANES) if outer >= LANES else 1
        lie, groups, steps = "gathered", -(-outer // lanes), extent
    else:
        lanes //= 2 if extent <= lanes // 2 and outer > 1 else 1
        lie, groups, steps = "along", outer, -(-extent // lanes)
    ragged = lie == "along" and extent % lanes != 0
    count = outer * inner
    return Lines(
        count=count, extent=extent, inner=inner, groups=groups, steps=steps, lie=lie, lanes=lanes, ragged=ragged
    )


@unrolled
def group_at(lines: Lines, number: Any) -> Group:
    if lines.lie == "across":
        in_a_row = (lines.inner + (lines.lanes - 1)) // lines.lanes
        outer, column = number // in_a_row, number % in_a_row * lines.lanes
        return outer * lines.extent * lines.inner + column, outer * lines.inner + column, lines.inner - column
    first = number * (lines.lanes if lines.lie == "gathered" else 1)
    return first * lines.extent, first, lines.count - first


def element(x: Vector, given: Any, position: Callable[[], Vector]) -> Vector:
    return x


def add(a: Vector, b: Vector) -> Vector:
    return a + b


@parameters
class Fold:
    """Combines `term(x, given, position)` over a line, where `position()` says where in the line `x` is."""

    combine: Callable[[Vector, Vector], Vector] = static(default=add)
    neutral: float = static(default=0)
    dtype: np.dtype = static(default=np.dtype(np.float32))
    term: Callable[..., Vector] = static(default=element)


@unrolled
def _neutral(fold: Fold, lines: Lines) -> Vector:
    return splat(convert(fold.neutral, fold.dtype), lines.lanes)


@unrolled
def _with_step(fold: Fold, lines: Lines, total: Vector, x: Pointer, group: Group, step: Any, given: Any) -> Vector:
    term = fold.term(lines.read(x, group, step), given, lambda: lines.positions(step, fold.dtype))
    return fold.combine(total, lines.masked(step, convert(term, fold.dtype), fold.neutral))


@unrolled
def _with_block(fold: Fold, total: Vector, block: Vector) -> Vector:
    return fold.combine(total, block)


@unrolled
def _over_lanes(fold: Fold, lines: Lines, total: Vector) -> Vector:
    return lines.combined(total, fold.combine)


@routine
def fold_lines(fold: Fold, lines: Lines, x: Pointer, group: Group, given: Any) -> Vector:
    """The result of each lane's line. Summing in blocks keeps the rounding error of long lines small."""
    total, step = _neutral(fold, lines), 0
    while step < lines.steps:
        block, stop = _neutral(fold, lines), min(step + STEPS_IN_A_BLOCK, lines.steps)
        while step < stop:
            block = _with_step(fold, lines, block, x, group, step, given)
            step += 1
        total = _with_block(fold, total, block)
    return _over_lanes(fold, lines, total)
