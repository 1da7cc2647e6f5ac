"""Reading a vector of evenly spaced pixels from an image row, with padding on either side."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neurun_py.backends.acl_like.geometry import Geometry, WindowAxis, is_always, lanes_over
from neurun_py.ir.symbolic import is_open, least
from neurun_py.simd import (
    SLACK,
    Fixed,
    Pointer,
    Vector,
    computed_table,
    convert,
    gather,
    iota,
    load,
    maximum,
    minimum,
    parameters,
    shuffle,
    static,
    where,
)

# AVX2 picks the even lanes of two vectors in one instruction, if they may come in this order. It is its own inverse.
PAIRED_HALVES = (0, 1, 4, 5, 2, 3, 6, 7)
MARGIN = SLACK // 4  # the pixels that may be read on either side of a row
LONGEST_SHARED_ROW = 8192  # of padding; a longer one is made for each new width


@parameters
class Reader:
    lanes: int = static()
    loads: int = static()  # the stride, where that many loads and a shuffle beat a gather; otherwise 0
    padding: float = static()
    clamps: bool = static()  # whether a load of `neighbours` may miss the row altogether, as where that is open
    stride: int
    height: int
    width: int
    blank: Pointer  # a row of padding, with MARGIN more on either side

    def row(self, plane: Pointer, number: Any) -> Pointer:
        exists = convert(number, "uint64") < convert(self.height, "uint64")
        return where(exists, plane + number * self.width, self.blank + MARGIN)

    def from_column(self, column: Any) -> Callable[[Pointer], Vector]:
        """A function from a row to its pixels from `column` on, in the order that `ordered` undoes."""
        lanes = self.lanes
        if self.loads:
            # A load that misses the row altogether is moved next to it, where memory may be read.
            starts = [minimum(maximum(column + part * lanes, -lanes), self.width) for part in range(self.loads)]

            def fetch(row: Pointer) -> Vector:
                return self._picked([load(row + start, lanes) for start in starts], 0)

            mask = self._inside(minimum(maximum(column, -self.loads * lanes), self.width))
        else:
            places = minimum(maximum(convert(iota(lanes), "int64") * self.stride + column, -1), self.width)

            def fetch(row: Pointer) -> Vector:
                return gather(row, places)

            mask = (places >= 0) & (places < self.width)
        return lambda row: where(mask, fetch(row), self.padding)

    def neighbours(self, column: Any, masked: Sequence[bool]) -> Callable[[Pointer], list[Vector]]:
        """As `from_column` for up to `stride` columns, from the same loads. These must lie within reach of the row."""
        starts = [column + part * self.lanes for part in range(self.loads)]
        starts = [minimum(start, self.width) for start in starts] if self.clamps else starts
        masks = [self._inside(column + first) if needed else None for first, needed in enumerate(masked)]

        def read(row: Pointer) -> list[Vector]:
            parts = [load(row + start, self.lanes) for start in starts]
            picked = [self._picked(parts, first) for first in range(len(masks))]
            return [x if mask is None else where(mask, x, self.padding) for x, mask in zip(picked, masks, strict=True)]

        return read

    def ordered(self, pixels: Vector) -> Vector:
        return shuffle(pixels, pixels, self._order())

    def _picked(self, parts: Sequence[Vector], first: int) -> Vector:
        return parts[0] if self.loads == 1 else shuffle(parts[0], parts[1], [2 * i + first for i in self._order()])

    def _inside(self, column: Any) -> Vector:
        """Which lanes of the pixels from `column` on lie in the row."""
        places = self.ordered(iota(self.lanes) * self.loads) + convert(column, "int32")
        return convert(places, "uint32") < convert(self.width, "uint32")

    def _order(self) -> Any:
        return PAIRED_HALVES if (self.loads, self.lanes) == (2, 8) else range(self.lanes)


def _stays_near(columns: WindowAxis) -> bool:
    """Whether the loads of the last taps end within MARGIN of the row."""
    room = columns.extent + MARGIN + columns.before - (columns.taps - 1) // columns.stride * columns.stride
    return all(least(room - count * columns.stride) >= 0 for count in (columns.size, lanes_over(columns.size)))


def masked_taps(columns: WindowAxis, most: int) -> tuple[bool, ...]:
    """For `Reader.neighbours`: whether each tap may meet padding. Empty for over `most` taps, or far-flung ones."""
    near = least(MARGIN - columns.before) >= 0 and (is_open(columns) or _stays_near(columns))
    if not (near and columns.dilation == 1 and columns.stride <= 2 and columns.taps <= most):
        return ()
    last_inside = columns.extent - 1 + columns.before - (columns.size - 1) * columns.stride
    return tuple(least(tap - columns.before) < 0 or least(last_inside - tap) < 0 for tap in range(columns.taps))


def _blank_row(width: int, padding: float) -> Pointer:
    return computed_table(lambda _: padding, (width + 2 * MARGIN,), np.float32)


_shared_blank_row = functools.lru_cache(maxsize=4)(functools.partial(_blank_row, LONGEST_SHARED_ROW))


def reader_of(geometry: Geometry, padding: float = 0.0, fixed: bool = False) -> Reader:
    columns = geometry.columns
    lanes = lanes_over(columns.size)
    is_signal = is_always(geometry.rows.extent, 1) and geometry.rows.is_identity  # then no row is padding
    shares = is_signal or least(LONGEST_SHARED_ROW - columns.extent) >= 0
    return Reader(
        lanes=lanes,
        loads=columns.stride if columns.stride <= 2 else 0,
        padding=padding,
        clamps=is_open(columns) and not _stays_near(columns),
        stride=(Fixed if columns.stride <= 2 else int)(columns.stride),
        height=geometry.rows.extent,
        width=Fixed(columns.extent) if fixed else columns.extent,
        blank=_shared_blank_row(padding) if shares else _blank_row(columns.extent, padding),
    )
