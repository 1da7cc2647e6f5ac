"""Exact 3x3 convolutions with 16 products for 2x2 outputs where the plain sum has 36: Winograd's F(2x2, 3x3).

Doubling the weights' transform along each axis keeps it whole, so every step is exact in integers and the result is
four times the total. The transforms need 16 bits, so this pays only where the dot product takes no bytes anyway.
Weights stay 8-bit in memory, and are transformed for each band.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.ir.symbolic import formula, larger, smaller, typical
from neurun_py.ir.symbolic.terms import select
from neurun_py.kernels import budgets
from neurun_py.kernels.matmul.quantized.bands import Cut, banded_kernels
from neurun_py.kernels.matmul.quantized.dense import rows_of
from neurun_py.kernels.matmul.quantized.product import INSTRUCTIONS_FOR_A_DOT, QuantizedProduct
from neurun_py.kernels.matmul.quantized.tiles import Panels
from neurun_py.kernels.matmul.quantized.tiling import QuantizedTiling
from neurun_py.kernels.matmul.tiles import Tile, TileShape
from neurun_py.kernels.quantized.rescaling import Finish
from neurun_py.kernels.rule import INSTRUCTIONS_PER_SECOND, STEP_SECONDS, Context
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Subkernel,
    Vector,
    ceil_div,
    convert,
    load,
    parameters,
    reinterpret,
    round_up,
    routine,
    splat,
    store,
    unrolled,
    when,
    zeros,
)
from neurun_py.simd.integer import PAIRS, dot
from neurun_py.simd.kernel import odd_lines

_SHAPE = TileShape(4, 2)  # patches by vectors
_PATCHES, _COLUMNS = _SHAPE.rows, _SHAPE.columns
_CHUNK = 8  # the words of inputs that are transformed together
_MOST_PATCHES = 56  # of a band


@parameters
class QuantizedWinograd(Subkernel):
    """A patch is the 4x4 inputs of 2x2 outputs. Its transform has 16 points, with a matrix product for each."""

    panels: Panels
    finish: Finish
    steps: int  # a multiple of a chunk
    depth: int
    row_pitch: int  # of the staged rows
    width: int
    pixel_pitch: int
    # Where things lie in the room, in words: transformed inputs, a row of points of a panel, and the totals.
    inputs_start: int
    inputs_pitch: int  # from point to point
    weights_start: int
    totals_start: int
    totals_pitch: int

    def run(self, room: Pointer, band: Pointer, image: int, pixels: int, first: int, last: int) -> None:
        words, rows, across = reinterpret(room, np.int32), pixels // self.width, ceil_div(self.width, 2)
        inputs, weights, totals = words + self.inputs_start, words + self.weights_start, words + self.totals_start
        steps, patches = self.steps, ceil_div(rows, 2) * across
        for patch in range(patches):
            corner = reinterpret(room, np.int16) + 2 * (patch // across * self.row_pitch + patch % across * self.depth)
            for step in range(0, steps, _CHUNK):
                _transform_inputs(self, corner + 2 * step, inputs + (patch * steps + step))
        for panel in range(first, last):
            for point in range(16):
                if point % 4 == 0:
                    _transform_panel(self, panel, point // 4, weights)
                source, factors = inputs + point * self.inputs_pitch, weights + point % 4 * steps * _COLUMNS
                for patch in range(0, patches, _PATCHES):
                    tile, step = _nothing(), 0
                    while True:
                        tile = _multiply(self, tile, source + patch * steps, factors, step)
                        step += 1
                        if step == steps:
                            break
                    _keep(tile, totals + (point * self.totals_pitch + patch * _COLUMNS))
            outputs = reinterpret(band, np.uint8) + self.panels.places[2 * panel + 1]
            for row in range(0, rows, 2):
                for column in range(0, self.width, 2):
                    source = totals + (row // 2 * across + column // 2) * _COLUMNS
                    _write(self, _transform_totals(self, source, panel), outputs, row, column, rows)


def _both_ways(transform: Any, square: Sequence[Sequence[Vector]]) -> list[Vector]:
    """The transform of each column and then of each row, row by row."""
    columns = [transform(*column) for column in zip(*square, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


@unrolled
def _transform_inputs(kernel: QuantizedWinograd, corner: Pointer, target: Pointer) -> None:
    patch = [[load(corner + r * kernel.row_pitch + c * kernel.depth, 2 * _CHUNK) for c in range(4)] for r in range(4)]
    for point, value in enumerate(_both_ways(lambda a, b, c, d: (a - c, b + c, c - b, b - d), patch)):
        store(target + point * kernel.inputs_pitch, reinterpret(value, np.int32))


def _spread_taps(a: Vector, b: Vector, c: Vector) -> tuple[Vector, ...]:
    return a + a, a + c + b, a + c - b, c + c


@unrolled
def _transform_step(kernel: QuantizedWinograd, panel: Any, row: int, step: Any, target: Pointer) -> None:
    steps, lanes, panels = kernel.steps, 2 * LANES, kernel.panels
    for vector in range(_SHAPE.vectors):
        first = panels.data + ((panel * steps + step) * 9 * _SHAPE.vectors + vector) * lanes
        taps = [convert(load(first + tap * _SHAPE.vectors * lanes, lanes), np.int16) for tap in range(9)]
        if panels.zeros is not None:
            zeros = load(panels.zeros + (panel * panels.constants_step * _SHAPE.vectors + vector) * lanes, lanes)
            taps = [tap - zeros for tap in taps]
        for point, value in enumerate(_spread_taps(*[_spread_taps(*taps[column::3])[row] for column in range(3)])):
            store(target + ((point * steps + step) * _COLUMNS + vector * LANES), reinterpret(value, np.int32))


@unrolled
def _transform_any_step(kernel: QuantizedWinograd, panel: Any, row: Any, step: Any, target: Pointer) -> None:
    for known in range(4):
        with when(row == known):
            _transform_step(kernel, panel, known, step, target)


@routine
def _transform_panel(kernel: QuantizedWinograd, panel: int, row: int, target: Pointer) -> None:
    """One row of points at a time, which the cache can hold."""
    for step in range(kernel.steps):
        _transform_any_step(kernel, panel, row, step, target)


@unrolled
def _nothing() -> Tile:
    return [[zeros(LANES, np.int32)] * _SHAPE.vectors] * _PATCHES


@unrolled
def _multiply(kernel: QuantizedWinograd, tile: Tile, inputs: Pointer, factors: Pointer, step: Any) -> Tile:
    weights = [load(factors + step * _COLUMNS + vector * LANES) for vector in range(_SHAPE.vectors)]
    words = [splat((inputs + patch * kernel.steps)[step]) for patch in range(_PATCHES)]
    return [
        [dot(PAIRS, total, word, w) for total, w in zip(row, weights, strict=True)]
        for word, row in zip(words, tile, strict=True)
    ]


@unrolled
def _keep(tile: Tile, target: Pointer) -> None:
    for number, total in enumerate(total for row in tile for total in row):
        store(target + number * LANES, total)


@unrolled
def _transform_totals(kernel: QuantizedWinograd, source: Pointer, panel: Any) -> list[Vector]:
    """The bytes of a patch's four outputs."""
    columns = []
    for vector in range(_SHAPE.vectors):
        number, first = panel * _SHAPE.vectors + vector, source + vector * LANES
        points = [[load(first + (4 * r + c) * kernel.totals_pitch) for c in range(4)] for r in range(4)]
        fourfold = _both_ways(lambda a, b, c, d: (a + b + c, b - c - d), points)
        totals = [(total >> 2) + load(kernel.panels.starts + number * LANES) for total in fourfold]
        constants = kernel.finish.across(panel * kernel.panels.constants_step * _SHAPE.vectors + vector)
        columns.append(kernel.finish.rescale(totals, constants))
    return kernel.finish.encode(list(zip(*columns, strict=True)))


@unrolled
def _write(
    kernel: QuantizedWinograd, results: Sequence[Vector], outputs: Pointer, row: Any, column: Any, rows: Any
) -> None:
    for number, result in enumerate(results):
        down, right = row + number // 2, column + number % 2
        with when((down < rows) & (right < kernel.width)):
            store(outputs + (down * kernel.width + right) * kernel.pixel_pitch, result)


def has_winograd(product: QuantizedProduct) -> bool:
    plain = (product.window, product.stride, product.dilation, product.groups) == ((3, 3), (1, 1), (1, 1), 1)
    largest_weight = 255 if product.weight_zeros.any() else 128
    fits_32_bits = 4 * 9 * product.depth * 255 * largest_weight < 1 << 31
    is_constant = product.is_constant and not product.steps
    return plain and fits_32_bits and is_constant and product.dot == PAIRS and product.channels >= _COLUMNS


def _tiling(product: QuantizedProduct) -> QuantizedTiling:
    return QuantizedTiling(
        PAIRS, _SHAPE, product.pixels, 1, product.channels, ceil_div(product.depth, 2 * _CHUNK) * _CHUNK
    )


def _band(steps: int, rows: int, width: int) -> int:
    patches = smaller(_MOST_PATCHES, budgets.WINOGRAD_CHUNK // (64 * steps))
    pairs, most = ceil_div(rows, 2), larger(patches // ceil_div(width, 2), 1)
    return 2 * ceil_div(pairs, ceil_div(pairs, most))


def _seconds(steps: int, panels: int, batch: int, height: int, width: int) -> float:
    band = _band(steps, height, width)
    patches = round_up(band // 2 * ceil_div(width, 2), _PATCHES)
    vector = steps * (18 * patches * INSTRUCTIONS_FOR_A_DOT + 120) + patches * 170
    instructions = panels * _SHAPE.vectors * vector + patches * steps * 14
    return STEP_SECONDS + batch * max(height / band, 1) * instructions / INSTRUCTIONS_PER_SECOND


def winograd_seconds(product: QuantizedProduct) -> float:
    tiling = _tiling(product)
    usual = _seconds(tiling.steps, tiling.panel_count, *typical((product.batch, *product.size)))
    return usual * (product.pixels / typical(product.pixels))


@formula
def _shares(parts: int, steps: int, panels: int, batch: int, height: int, width: int) -> tuple[int, int]:
    """Whether workers share out the panels, and the rows of a band."""
    splits_panels = (batch * height * width < parts * 4 * _MOST_PATCHES) & (panels >= parts) & (parts > batch)
    rows = select(splits_panels, height, smaller(height, ceil_div(batch * height, parts)))
    return splits_panels, _band(steps, rows, width)


def winograd_kernels(product: QuantizedProduct, context: Context) -> list[Kernel]:
    tiling, (height, width), rows = _tiling(product), product.size, rows_of(product, context)
    parts = context.parts(winograd_seconds(product), larger(product.batch * height // 2, tiling.panel_count))
    splits_panels, band = _shares(parts, tiling.steps, tiling.panel_count, product.batch, height, width)
    patches = round_up(band // 2 * ceil_div(width, 2), _PATCHES)

    def pack(weights: np.ndarray) -> np.ndarray:
        taps = product.centred(weights).reshape(product.channels, 9, product.depth)
        taps = np.pad(taps, ((0, 0), (0, 0), (0, 2 * tiling.steps - product.depth)))
        pairs = (taps + product.weight_zeros[:, None, None]).astype(np.int8).view(np.uint16)
        return tiling.pack(np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(product.channels, -1).view(np.int8))

    inputs_start = odd_lines(((band + 2) * rows.pitch + product.depth) // 2 + 4 * LANES)
    inputs_pitch, totals_pitch = odd_lines(patches * tiling.steps), odd_lines(patches * _COLUMNS)
    weights_start = inputs_start + 16 * inputs_pitch
    totals_start = weights_start + 4 * tiling.steps * _COLUMNS
    data = context.weights.packed(product.key("winograd"), pack, product.weights)
    tiles = QuantizedWinograd(
        panels=tiling.panels(data, tiling.packed_starts(product, context), product),
        finish=tiling.finish(product),
        steps=tiling.steps,
        depth=product.depth,
        row_pitch=rows.pitch,
        width=width,
        pixel_pitch=product.channels * product.y.dtype.itemsize,
        inputs_start=inputs_start,
        inputs_pitch=inputs_pitch,
        weights_start=weights_start,
        totals_start=totals_start,
        totals_pitch=totals_pitch,
    )
    room_size = 4 * (totals_start + 16 * totals_pitch)
    cut = Cut(parts, winograd_seconds(product), splits_panels, tiling.panel_count, band, width, room_size)
    return banded_kernels(product, rows, tiles, cut, context)
