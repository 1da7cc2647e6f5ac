"""Reading a vector of evenly spaced pixels from an image row, with padding on either side."""

from collections.abc import Callable
from typing import Any

import numpy as np

from neurun_py.backends.acl_like.geometry import Axis, Geometry, lanes_over
from neurun_py.simd import (
    Pointer,
    Vector,
    aligned,
    convert,
    gather,
    iota,
    load,
    maximum,
    minimum,
    parameters,
    reinterpret,
    shuffle,
    static,
    where,
)

# AVX2 picks the even lanes of two vectors in one instruction, if they may come in this order. It is its own inverse.
PAIRED_HALVES = (0, 1, 4, 5, 2, 3, 6, 7)


@parameters
class Reader:
    lanes: int = static()
    loads: int = static()  # the stride, where that many loads and a shuffle beat a gather; otherwise 0
    padding: float = static()
    stride: int
    height: int
    width: int
    # Both are a row with `lanes` more on either side: a mask of its pixels, and a row of padding.
    inside: Pointer
    blank: Pointer

    def row(self, plane: Pointer, number: Any) -> Pointer:
        exists = convert(number, "uint64") < convert(self.height, "uint64")
        return where(exists, plane + number * self.width, self.blank + self.lanes)

    def from_column(self, column: Any) -> Callable[[Pointer], Vector]:
        """A function from a row to its pixels from `column` on, in the order that `ordered` undoes."""
        lanes = self.lanes
        if self.loads:
            # A load that misses the row altogether is moved next to it, where memory may be read.
            starts = [minimum(maximum(column + part * lanes, -lanes), self.width) for part in range(self.loads)]

            def fetch(row: Pointer) -> Vector:
                parts = [load(row + start, lanes) for start in starts]
                return parts[0] if self.loads == 1 else shuffle(parts[0], parts[1], [2 * i for i in self._order()])

        else:
            places = minimum(maximum(convert(iota(lanes), "int64") * self.stride + column, -1), self.width)

            def fetch(row: Pointer) -> Vector:
                return gather(row, places)

        mask = fetch(self.inside + lanes)
        if self.padding:
            return lambda row: where(mask < 0, fetch(row), self.padding)
        return lambda row: reinterpret(reinterpret(fetch(row), "int32") & mask, "float32")

    def ordered(self, pixels: Vector) -> Vector:
        return shuffle(pixels, pixels, self._order())

    def _order(self) -> Any:
        return PAIRED_HALVES if (self.loads, self.lanes) == (2, 8) else range(self.lanes)


def reader_of(geometry: Geometry, padding: float = 0.0, lanes: int = 0) -> Reader:
    columns: Axis = geometry.columns
    lanes = lanes or lanes_over(columns.size)
    inside = np.zeros(columns.extent + 2 * lanes, np.int32)
    inside[lanes:-lanes] = -1
    return Reader(
        lanes=lanes,
        loads=columns.stride if columns.stride <= 2 else 0,
        padding=padding,
        stride=columns.stride,
        height=geometry.rows.extent,
        width=columns.extent,
        inside=aligned(inside),
        blank=aligned(np.full(inside.size, padding, np.float32)),
    )
