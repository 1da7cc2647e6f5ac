"""Exact 3x3 convolutions by Winograd's method: 36 products for 4x4 outputs in place of 144, or 16 for 2x2 of 36.

The transforms need 16 bits, which halves the gain where the dot product takes bytes. Weights stay 8-bit in memory, and
are transformed for each band.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from neurun_py.backends.cpu.quantized.winograd_lines import LOST_BITS, input_line, output_line, total_of, weight_line
from neurun_py.ir.symbolic import formula, larger, smaller, typical
from neurun_py.ir.symbolic.terms import select
from neurun_py.kernels.matmul.quantized.bands import Cut, banded_kernels
from neurun_py.kernels.matmul.quantized.dense import rows_of
from neurun_py.kernels.matmul.quantized.product import INSTRUCTIONS_FOR_A_DOT, QuantizedProduct
from neurun_py.kernels.matmul.quantized.tiles import Panels, in_registers, store_rows
from neurun_py.kernels.matmul.quantized.tiling import QuantizedTiling
from neurun_py.kernels.matmul.tiles import Tile, TileShape, store_tile
from neurun_py.kernels.quantized.rescaling import Finish
from neurun_py.kernels.rule import INSTRUCTIONS_PER_SECOND, STEP_SECONDS, Context
from neurun_py.semantics.digits import remembered
from neurun_py.simd import (
    LANES,
    REGISTERS,
    TARGET,
    Kernel,
    Pointer,
    Subkernel,
    Vector,
    ceil_div,
    convert,
    load,
    parameters,
    prefetch,
    reinterpret,
    round_up,
    routine,
    splat,
    static,
    store,
    unrolled,
    when,
    zeros,
)
from neurun_py.simd.integer import BYTES, PAIRS, QUADS, Dot, dot
from neurun_py.simd.kernel import CACHE_LINE, odd_lines

SIZES = (2, 4)
MARGIN = 0.85  # threads share a small image less well than with the direct method
# Patches by vectors.
_SHAPES = (TileShape(4, 4), TileShape(4, 3), TileShape(8, 2)) if REGISTERS == 32 else (TileShape(4, 2),)
_MOST_PATCHES = 56  # of a band
# Arm multiplies 16 bits at a quarter of the rate of its dot product of bytes.
_INSTRUCTIONS_FOR_PAIRS = INSTRUCTIONS_FOR_A_DOT * (4 if TARGET.tiles == "neon" and QUADS else 1)
_AS_BYTES = Dot(4, np.dtype(np.uint8), np.dtype(np.int8))  # how rows are staged


@parameters
class QuantizedWinograd(Subkernel):
    """A patch is the inputs of `size` by `size` outputs. Its transform has points, with a matrix product for each.

    Patches may hang over the staged rows. Whatever bytes they find there cancel out of the outputs that count.
    """

    size: int = static()
    rows: int = static()
    vectors: int = static()
    panels: Panels
    finish: Finish
    steps: int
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

    @property
    def side(self) -> int:
        """Of a patch."""
        return self.size + 2

    def run(self, room: Pointer, band: Pointer, image: int, pixels: int, first: int, last: int) -> None:
        words, rows, across = reinterpret(room, np.int32), pixels // self.width, ceil_div(self.width, self.size)
        inputs, weights, totals = words + self.inputs_start, words + self.weights_start, words + self.totals_start
        steps, patches, columns = self.steps, ceil_div(rows, self.size) * across, self.vectors * LANES
        for patch in range(patches):
            place = self.size * (patch // across * self.row_pitch + patch % across * self.depth)
            for step in range(0, steps, LANES):
                _transform_inputs(self, reinterpret(room, np.uint8) + (place + 2 * step), inputs + patch * steps + step)
        for panel in range(first, last):
            ahead = _stored(self, panel + 1, 0)
            for row in range(self.side):
                for step in range(steps):
                    ahead = _transform_any_step(self, panel, row, step, weights + step * columns, ahead)
                # Each row of points leaves `size` rows of totals, and the next overwrites the rest.
                own = totals + row * self.size * self.totals_pitch
                for column in range(self.side):
                    source = inputs + (row * self.side + column) * self.inputs_pitch
                    for patch in range(0, patches, self.rows):
                        target = own + (column * self.totals_pitch + patch * columns)
                        _multiply(self, source + patch * steps, weights + column * steps * columns, target)
                for index in range(0, patches * columns, LANES):
                    _transform_across(self, own + index)
            outputs = reinterpret(band, np.uint8) + self.panels.places[2 * panel + 1]
            for row in range(0, rows, self.size):
                for column in range(self.width):
                    patch = row // self.size * across + column // self.size
                    source = totals + (column % self.size * self.totals_pitch + patch * columns)
                    _write(self, source, panel, outputs + (row * self.width + column) * self.pixel_pitch, rows - row)


@unrolled
def _transform_inputs(kernel: QuantizedWinograd, corner: Pointer, target: Pointer) -> None:
    def line(column: int) -> list[Vector]:
        places = [corner + (row * kernel.row_pitch + column * kernel.depth) for row in range(kernel.side)]
        return input_line([convert(load(place, 2 * LANES), np.int16) for place in places])

    for row in zip(*map(line, range(kernel.side)), strict=True):
        for value in input_line(row):
            store(target, reinterpret(value, np.int32))
            target += kernel.inputs_pitch


@unrolled
def _stored(kernel: QuantizedWinograd, panel: Any, step: Any) -> Pointer:
    return kernel.panels.data + (panel * kernel.steps + step) * (9 * kernel.vectors * 2 * LANES)


def _transform_step(kernel: QuantizedWinograd, panel: Any, row: int, step: Any, target: Pointer) -> None:
    lanes, panels, vectors = 2 * LANES, kernel.panels, kernel.vectors
    for vector in range(vectors):
        first = _stored(kernel, panel, step) + vector * lanes
        taps = [convert(load(first + tap * vectors * lanes, lanes), np.int16) for tap in range(9)]
        if panels.zeros is not None:
            zeros = load(panels.zeros + (panel * panels.constants_step * vectors + vector) * lanes, lanes)
            taps = [tap - zeros for tap in taps]
        line = [weight_line(kernel.size, *taps[column::3])[row] for column in range(3)]
        for point, value in enumerate(weight_line(kernel.size, *line)):
            store(target + (point * kernel.steps * vectors + vector) * LANES, reinterpret(value, np.int32))


@unrolled
def _transform_any_step(
    kernel: QuantizedWinograd, panel: Any, row: Any, step: Any, target: Pointer, ahead: Pointer
) -> Pointer:
    """One row of points at a time, which the cache can hold. It fetches a share of the next panel."""
    for known in range(kernel.side):
        with when(row == known):
            _transform_step(kernel, panel, known, step, target)
    nbytes = 9 * kernel.vectors * 2 * LANES // kernel.side
    for offset in range(0, nbytes, CACHE_LINE):
        prefetch(ahead + offset)
    return ahead + nbytes


@routine
def _multiply(kernel: QuantizedWinograd, inputs: Pointer, factors: Pointer, target: Pointer) -> None:
    tile, step = _nothing(kernel), 0
    while True:
        tile = _add_step(kernel, tile, inputs, factors, step)
        step += 1
        if step == kernel.steps:
            break
    store_tile(target, tile)


@unrolled
def _nothing(kernel: QuantizedWinograd) -> Tile:
    return [[zeros(LANES, np.int32)] * kernel.vectors] * kernel.rows


@unrolled
def _add_step(kernel: QuantizedWinograd, tile: Tile, inputs: Pointer, factors: Pointer, step: Any) -> Tile:
    weights = [load(factors + (step * kernel.vectors + vector) * LANES) for vector in range(kernel.vectors)]
    words = [splat((inputs + patch * kernel.steps)[step]) for patch in range(kernel.rows)]
    return [
        [dot(PAIRS, total, word, w) for total, w in zip(row, weights, strict=True)]
        for word, row in zip(words, tile, strict=True)
    ]


@unrolled
def _transform_across(kernel: QuantizedWinograd, first: Pointer) -> None:
    places = [first + column * kernel.totals_pitch for column in range(kernel.side)]
    for place, value in zip(places, output_line([load(place) for place in places]), strict=False):
        store(place, value)


@unrolled
def _write(kernel: QuantizedWinograd, source: Pointer, panel: Any, target: Pointer, rows: Any) -> None:
    """One column of a patch's outputs, as far as the band has `rows`."""
    columns = []
    for vector in range(kernel.vectors):
        points = [
            load(source + (row * kernel.size * kernel.totals_pitch + vector * LANES)) for row in range(kernel.side)
        ]
        start = load(kernel.panels.starts + (panel * kernel.vectors + vector) * LANES)
        constants = kernel.finish.across(panel * kernel.panels.constants_step * kernel.vectors + vector)
        totals = [total_of(kernel.size, multiple) + start for multiple in output_line(points)]
        columns.append(kernel.finish.rescale(totals, constants))
    for row, result in enumerate(map(in_registers, kernel.finish.encode(list(zip(*columns, strict=True))))):
        with when(row < rows):
            store_rows(target + row * kernel.width * kernel.pixel_pitch, 0, [result])


def _band(size: int, rows: int, width: int) -> int:
    down, most = ceil_div(rows, size), larger(_MOST_PATCHES // ceil_div(width, size), 1)
    return size * ceil_div(down, ceil_div(down, most))


@formula
def _shares(size: int, parts: int, panels: int, batch: int, height: int, width: int) -> tuple[int, int]:
    """Whether workers share out the panels, and the rows of a band."""
    is_small = batch * height * width < parts * size * size * _MOST_PATCHES
    splits_panels = is_small & (panels >= parts) & (parts > batch)
    rows = select(splits_panels, height, smaller(height, ceil_div(batch * height, parts)))
    return splits_panels, _band(size, rows, width)


@dataclass(frozen=True)
class Patching:
    """One way to run a layer."""

    product: QuantizedProduct
    size: int
    shape: TileShape

    @property
    def tiling(self) -> QuantizedTiling:
        product = self.product
        return QuantizedTiling(PAIRS, self.shape, product.pixels, 1, product.channels, ceil_div(product.depth, 2))

    def patches(self, band: int, width: int) -> int:
        return round_up(band // self.size * ceil_div(width, self.size), self.shape.rows)

    @property
    def seconds(self) -> float:
        batch, height, width = typical((self.product.batch, *self.product.size))
        band, points, steps = _band(self.size, height, width), (self.size + 2) ** 2, self.tiling.steps
        patches = self.patches(band, width)
        vector = steps * (patches * (_INSTRUCTIONS_FOR_PAIRS + 0.1) + 10) + patches * 18
        instructions = points * (self.tiling.panel_count * self.shape.vectors * vector + patches * steps * 7 / LANES)
        usual = STEP_SECONDS + batch * max(height / band, 1) * instructions / INSTRUCTIONS_PER_SECOND
        return usual * (self.product.pixels / typical(self.product.pixels))

    def is_exact(self) -> bool:
        """Whether the bits that remain hold any total."""
        product = self.product

        def answer() -> bool:
            weights = product.centred(product.weights.data).reshape(product.channels, -1)
            sums = [np.maximum(each, 0).sum(axis=1, dtype=np.int64).max() for each in (weights, -weights)]
            return bool(255 * max(sums) < 1 << 31 - LOST_BITS[self.size])

        return remembered("totals fit", product.key(self.size), product.weights, answer)

    def kernels(self, context: Context) -> list[Kernel]:
        product, tiling, size, columns = self.product, self.tiling, self.size, self.shape.columns
        (height, width), side = product.size, size + 2
        rows = replace(rows_of(product, context), dot=_AS_BYTES, lanes=BYTES, flip=product.staged_flip(PAIRS))
        parts = context.parts(self.seconds, larger(product.batch * height // size, tiling.panel_count))
        splits_panels, band = _shares(size, parts, tiling.panel_count, product.batch, height, width)
        patches = self.patches(band, width)

        def pack(weights: np.ndarray) -> np.ndarray:
            taps = product.centred(weights).reshape(product.channels, 9, product.depth)
            taps = np.pad(taps, ((0, 0), (0, 0), (0, product.depth % 2)))
            pairs = (taps + product.weight_zeros[:, None, None]).astype(np.int8).view(np.uint16)
            return tiling.pack(np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(product.channels, -1).view(np.int8))

        inputs_start = odd_lines(((band + 2) * rows.pitch + size * product.depth) // 4 + 4 * LANES)
        inputs_pitch, totals_pitch = odd_lines(patches * tiling.steps + LANES), odd_lines(patches * columns)
        weights_start = inputs_start + side * side * inputs_pitch
        totals_start = weights_start + side * tiling.steps * columns
        data = context.weights.packed(product.key("winograd", columns), pack, product.weights)
        tiles = QuantizedWinograd(
            size=size,
            rows=self.shape.rows,
            vectors=self.shape.vectors,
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
        room_size = 4 * (totals_start + (side * size + 2) * totals_pitch)
        cut = Cut(parts, self.seconds, splits_panels, tiling.panel_count, band, width, room_size)
        return banded_kernels(product, rows, tiles, cut, context)


def best_patching(product: QuantizedProduct, most_seconds: float) -> Patching | None:
    plain = (product.window, product.stride, product.dilation, product.groups) == ((3, 3), (1, 1), (1, 1), 1)
    if not (plain and product.is_constant) or product.steps:
        return None
    shapes = [shape for shape in _SHAPES if shape.columns <= product.channels]
    shapes = sorted(shapes, key=lambda shape: round_up(product.channels, shape.columns))[:1]
    choices = [Patching(product, size, shape) for size in SIZES for shape in shapes]
    quicker = [each for each in choices if each.seconds < most_seconds * MARGIN]
    return next((each for each in sorted(quicker, key=lambda each: each.seconds) if each.is_exact()), None)
