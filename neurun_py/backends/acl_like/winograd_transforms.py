"""Winograd's transforms on planes, with the vector along a row of tiles.

A tile is four outputs high and two wide: rows cost nothing to pick apart, and one shuffle tells two columns apart.
"""

import contextlib
import functools
import operator
from typing import Any

from neurun_py.backends.acl_like.reader import Reader
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.outliers import is_dwarfed, sum_of_squares
from neurun_py.kernels.winograd import input_line, output_line
from neurun_py.simd import (
    Pointer,
    Subkernel,
    convert,
    fma,
    iota,
    load,
    maximum,
    parameters,
    shuffle,
    static,
    store,
    store_partial,
    unrolled,
    when,
    where,
)

TILE_HEIGHT, TILE_WIDTH = 4, 2
POSITIONS = (TILE_HEIGHT + 2) * (TILE_WIDTH + 2)
# Of the 2x2 blocks that are weighed to find an outlier: see `kernels/outliers.py`.
_CORNERS = tuple((row, column) for row in range(0, TILE_HEIGHT + 2, 2) for column in range(0, TILE_WIDTH + 2, 2))
BLOCKS = len(_CORNERS)


@parameters
class Panel:
    """Transformed values, as [positions, channels, tile rows, tile columns]."""

    position_pitch: int
    channel_pitch: int
    row_pitch: int


@parameters
class PlanarInputTransform(Subkernel):
    reader: Reader
    panel: Panel
    x: Pointer
    depth: int
    top: int
    left: int
    gains: Pointer
    marks: Pointer  # [images, down, across]
    down: int
    across: int

    def run(
        self, target: Pointer, energies: Pointer, image: int, row: int, rows: int, column: int, columns: int
    ) -> None:
        """Where a row of tiles is shorter than a vector, the rest of the vector lands on what is written next.

        `energies` has room for the `BLOCKS` of each vector of tiles.
        """
        reader = self.reader
        for channel in range(self.depth):
            plane = self.x + (image * self.depth + channel) * reader.height * reader.width
            blocks = energies
            for line in range(rows):
                for next_place in range(0, columns, reader.lanes):
                    place = max(0, min(next_place, columns - reader.lanes))
                    offset = channel * self.panel.channel_pitch + line * self.panel.row_pitch + place
                    _to_positions(self, plane, channel, row + line, column + place, target + offset, blocks)
                    blocks += BLOCKS * reader.lanes
        for line in range(rows):
            for next_place in range(0, columns, reader.lanes):
                place = max(0, min(next_place, columns - reader.lanes))
                _mark(self, energies, image, row + line, column + place, columns - place)
                energies += BLOCKS * reader.lanes


@unrolled
def _mark(kernel: PlanarInputTransform, blocks: Pointer, image: Any, row: Any, column: Any, count: Any) -> None:
    reader = kernel.reader
    energies = [reader.ordered(load(blocks + number * reader.lanes, reader.lanes)) for number in range(BLOCKS)]
    largest, marks = functools.reduce(maximum, energies), []
    for (down, across), energy in zip(_CORNERS, energies, strict=True):
        top = row * TILE_HEIGHT - kernel.top + down
        left = iota(reader.lanes) * TILE_WIDTH + convert(column * TILE_WIDTH - kernel.left + across, "int32")
        is_present = (left >= -1) & (left < convert(reader.width, "int32")) & ((top >= -1) & (top < reader.height))
        marks.append(is_dwarfed(energy, largest) & is_present)
    target = kernel.marks + ((image * kernel.down + row) * kernel.across + column)
    store_partial(target, convert(functools.reduce(operator.or_, marks), "uint8"), count)


@unrolled
def _to_positions(
    kernel: PlanarInputTransform, plane: Pointer, channel: Any, row: Any, column: Any, target: Pointer, blocks: Pointer
) -> None:
    reader, left = kernel.reader, column * TILE_WIDTH - kernel.left
    pairs = [reader.neighbours(left + tap, (True, True)) for tap in (0, 2)]
    lines = [reader.row(plane, row * TILE_HEIGHT - kernel.top + line) for line in range(TILE_HEIGHT + 2)]
    pixels = [[vector for read in pairs for vector in read(line)] for line in lines]
    for number, (top, start) in enumerate(_CORNERS):
        squares = sum_of_squares([*pixels[top][start : start + 2], *pixels[top + 1][start : start + 2]])
        block = blocks + number * reader.lanes
        store(block, fma(squares, kernel.gains[channel], where(channel > 0, load(block, reader.lanes), 0.0)))
    for down in zip(*map(input_line, pixels), strict=True):
        for value in input_line(down):
            store(target, reader.ordered(value))
            target += kernel.panel.position_pitch


@parameters
class PlanarOutputTransform(Subkernel):
    lanes: int = static()
    may_be_short: bool = static()  # whether a row may be shorter than a vector
    panel: Panel
    y: Pointer
    bias: Pointer
    epilogue: Epilogue
    channels: int
    height: int
    width: int

    def run(
        self, source: Pointer, image: int, first: int, stop: int, row: int, rows: int, column: int, columns: int
    ) -> None:
        for channel in range(first, stop):
            for line in range(rows):
                for next_place in range(0, columns, self.lanes):
                    place = max(0, min(next_place, columns - self.lanes))
                    offset = channel * self.panel.channel_pitch + line * self.panel.row_pitch + place
                    _to_pixels(self, source + offset, image, channel, row + line, column + place)


@unrolled
def _to_pixels(kernel: PlanarOutputTransform, source: Pointer, image: Any, channel: Any, row: Any, column: Any) -> None:
    lanes, plane, left = kernel.lanes, kernel.height * kernel.width, column * TILE_WIDTH
    products = [load(source + position * kernel.panel.position_pitch, lanes) for position in range(POSITIONS)]
    # Every output takes the product at (1, 1) exactly once.
    products[TILE_HEIGHT + 3] += kernel.bias[channel]
    down = [output_line(products[first : first + TILE_HEIGHT + 2]) for first in range(0, POSITIONS, TILE_HEIGHT + 2)]
    target = kernel.y + (image * kernel.channels + channel) * plane
    for line, across in enumerate(zip(*down, strict=True)):
        even, odd = output_line(across)
        with when(row * TILE_HEIGHT + line < kernel.height):
            for start in (0, lanes):
                pixel = (row * TILE_HEIGHT + line) * kernel.width + left + start
                total = shuffle(even, odd, [place // 2 + place % 2 * lanes for place in range(start, start + lanes)])
                # In any other row, only the second vector can pass the end, and it starts within reach of it.
                count = kernel.width - left - start if start or kernel.may_be_short else lanes
                with when(count > 0) if start and kernel.may_be_short else contextlib.nullcontext():
                    store_partial(target + pixel, kernel.epilogue.planar(total, image, channel, pixel, plane), count)
