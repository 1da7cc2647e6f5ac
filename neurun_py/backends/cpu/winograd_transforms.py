"""Winograd's F(2x2, 3x3) and F(4x4, 3x3): the transforms of weights, input tiles and output tiles."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from neurun_py.backends.cpu.winograd_marks import Marker, as_bits, mark, weighed
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.winograd import input_line, output_line, weight_line
from neurun_py.simd import (
    LANES,
    Pointer,
    Subkernel,
    Vector,
    load,
    minimum,
    parameters,
    static,
    store,
    unrolled,
    where,
    zeros,
)


def weight_transform(size: int) -> np.ndarray:
    """[positions, 9]: from a 3x3 window to its (size + 2) ** 2 factors."""
    return np.kron(weight_line(size), weight_line(size)).astype(np.float32)


@parameters
class TileGrid:
    tile_height: int = static()  # in outputs
    tile_width: int = static()
    down: int  # tiles in an image
    across: int
    channels: int
    height: int
    width: int
    tile_pitch: int  # in the transformed buffer
    position_pitch: int

    def corner(self, tile: Any) -> tuple[Any, Any, Any]:
        """The image, row and column of a tile's first output."""
        row = tile // self.across
        return row // self.down, row % self.down * self.tile_height, tile % self.across * self.tile_width


@parameters
class InputTransform(Subkernel):
    tiling: TileGrid
    groups: int
    marker: Marker
    padding: Pointer  # a pixel of zeros
    top: int
    left: int

    def run(self, x: Pointer, transformed: Pointer, first: int, last: int) -> None:
        tiling, depth = self.tiling, self.tiling.channels // self.groups
        for tile in range(first, last):
            pixels, present = _input_pixels(self, x, tile)
            target = transformed + (tile - first) * tiling.tile_pitch
            for group in range(self.groups):
                energies, stop = _no_energies(tiling), (group + 1) * depth
                for start in range(stop - depth, stop, LANES):
                    energies = _transform_input(self, pixels, target, min(start, stop - LANES), energies)
                mark(self.marker, tile * self.groups + group, energies, present)


@unrolled
def _input_pixels(kernel: InputTransform, x: Pointer, tile: Any) -> tuple[list[list[Pointer]], Any]:
    """A tile's pixels, and a bit for each of its blocks that meets the image, column by column."""
    tiling = kernel.tiling
    image, top, left = tiling.corner(tile)
    rows = [top - kernel.top + step for step in range(tiling.tile_height + 2)]
    columns = [left - kernel.left + step for step in range(tiling.tile_width + 2)]
    insides = [(column >= 0) & (column < tiling.width) for column in columns]
    pixels = []
    for row in rows:
        start, present = (
            x + (image * tiling.height + row) * tiling.width * tiling.channels,
            (row >= 0) & (row < tiling.height),
        )
        pairs = zip(columns, insides, strict=True)
        pixels.append([where(present & inside, start + c * tiling.channels, kernel.padding) for c, inside in pairs])
    down = as_bits([(row >= -1) & (row < tiling.height) for row in rows[::2]])
    across = [where((column >= -1) & (column < tiling.width), down, 0) for column in columns[::2]]
    return pixels, sum(bits << number * len(across) for number, bits in enumerate(across))


@unrolled
def _no_energies(tiling: TileGrid) -> list[Vector]:
    """For each block of 2x2 pixels. Every window holds a whole one."""
    return [zeros()] * (tiling.tile_width // 2 + 1) ** 2


@unrolled
def _transform_input(
    kernel: InputTransform, pixels: Sequence[Sequence[Pointer]], target: Pointer, channel: Any, energies: Any
) -> list[Vector]:
    side, columns, totals = len(pixels), list[list[Vector]](), list[Vector]()
    for left in range(0, side, 2):
        pair = [[load(row[column] + channel) for row in pixels] for column in (left, left + 1)]
        blocks = [[*pair[0][top : top + 2], *pair[1][top : top + 2]] for top in range(0, side, 2)]
        totals += weighed(kernel.marker, energies[len(totals) :][: len(blocks)], blocks, channel)
        columns += map(input_line, pair)
    target += channel
    for row in zip(*columns, strict=True):
        for value in input_line(row):
            store(target, value)
            target += kernel.tiling.position_pitch
    return totals


# From the products of a tile, which a function reads by their position, and the bias, to its rows from the last up.
TileOutputs = Callable[[Any, Callable[[int], Vector], Vector], Iterable[Sequence[Vector]]]


def square_outputs(size: int, read: Callable[[int], Vector], bias: Vector) -> Iterable[Sequence[Vector]]:
    side = size + 2
    # Every output takes the product at (1, 1) exactly once.
    columns = [
        output_line([read(n) + bias if n == side + 1 else read(n) for n in range(first, side * side, side)])
        for first in range(side)
    ]
    return map(output_line, reversed(list(zip(*columns, strict=True))))


@parameters
class OutputTransform(Subkernel):
    outputs: TileOutputs = static()
    method: Any = static()  # the first argument of `outputs`
    tiling: TileGrid
    bias: Pointer
    epilogue: Epilogue

    def run(self, transformed: Pointer, y: Pointer, first: int, last: int) -> None:
        tiling = self.tiling
        for tile in range(first, last):
            rows, columns = _output_pixels(tiling, tile)
            source = transformed + (tile - first) * tiling.tile_pitch
            for start in range(0, tiling.channels, LANES):
                _transform_output(self, source, y, rows, columns, min(start, tiling.channels - LANES))


@unrolled
def _output_pixels(tiling: TileGrid, tile: Any) -> tuple[list[Any], list[Any]]:
    """What hangs over the image's edge is sent to the edge, where the right value then overwrites it."""
    image, top, left = tiling.corner(tile)
    rows = [minimum(top + step, tiling.height - 1) for step in range(tiling.tile_height)]
    columns = [minimum(left + step, tiling.width - 1) for step in range(tiling.tile_width)]
    return [(image * tiling.height + row) * tiling.width for row in rows], columns


@unrolled
def _transform_output(
    kernel: OutputTransform, source: Pointer, y: Pointer, rows: Any, columns: Any, channel: Any
) -> None:
    tiling, bias = kernel.tiling, load(kernel.bias + channel)
    lines = kernel.outputs(kernel.method, lambda number: load(source + channel + number * tiling.position_pitch), bias)
    for row, line in zip(reversed(rows), lines, strict=True):
        for column, value in reversed(list(zip(columns, line, strict=True))):
            pixel = row + column
            store(y + pixel * tiling.channels + channel, kernel.epilogue.interleaved(value, pixel, channel))
