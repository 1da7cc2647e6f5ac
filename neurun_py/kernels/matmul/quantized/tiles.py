"""The integer product of interleaved channels: pixels down a tile's rows, channels along its vectors.

A worker first stages a band of input rows as the words that the dot product takes, padding included. A pixel's
words then lie at fixed offsets from its origin, whatever the window, so one loop serves every geometry.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neurun_py.kernels.matmul.tiles import Tile, panel_vectors
from neurun_py.kernels.quantized.rescaling import Finish
from neurun_py.simd import (
    LANES,
    TARGET,
    Pointer,
    Subkernel,
    Vector,
    convert,
    finished,
    join,
    load,
    local,
    parameters,
    prefetch,
    reinterpret,
    routine,
    static,
    store,
    store_partial,
    take,
    unrolled,
)
from neurun_py.simd.integer import BYTES, PAIRS, Dot, dot
from neurun_py.simd.matrices import OCTETS, add_octets, crossed
from neurun_py.simd.vector import as_factor


@parameters
class FurtherSteps:
    """What `splitting` adds to the usual steps of each panel."""

    start: int  # of their weights, in `Panels.data`
    firsts: Pointer  # each panel's first, and then the count of all
    steps: Pointer  # the usual step whose inputs each one takes


@parameters
class Panels:
    """Packed weights. A panel holds a tile's width of channels, step by step."""

    data: Pointer
    starts: Pointer  # of the totals
    zeros: Pointer | None  # what `data` must lose: as it is widened, or else times the sum of the inputs
    pitch: int  # the panels from one image to the next, where each has its own weights
    places: Pointer  # for each panel: where its input lies from a pixel's origin, and its first output channel
    width: int  # the channels that a panel gives
    constants_step: int  # through `zeros` and the output stage's constants, in panels: 0 where all share the first's
    further: FurtherSteps | None = None


@parameters
class Tiles(Subkernel):
    dot: Dot = static()
    rows: int = static()
    vectors: int = static()
    span: int = static()  # the panels of `data` that a tile reads at once, and that count as one in all else
    # A depthwise product has a word of inputs for each lane, where a dense one has one for all.
    depthwise: bool = static()
    prefetches: bool = static()  # the next panel, while this one is multiplied
    panels: Panels
    steps: int
    offsets: Pointer  # of each step's words from a pixel's origin, in bytes
    origins: Pointer  # of each pixel in a staged band, in bytes
    finish: Finish
    pixel_pitch: int  # in the output, in bytes
    sums_start: int  # of the pixels' sums of inputs in the room, in words, where there are any

    @property
    def has_further_steps(self) -> bool:
        return self.panels.further is not None

    @property
    def has_second_panel(self) -> bool:
        return self.span == 2

    def run(self, staged: Pointer, band: Pointer, image: int, pixels: int, first: int, last: int) -> None:
        """The panels from `first` to `last` of a band."""
        is_whole = pixels >= self.rows and self.panels.width == self.vectors * LANES
        for panel in range(first, last):
            own, constants = image * self.panels.pitch + panel, panel * self.panels.constants_step
            inputs = reinterpret(staged, np.uint8) + self.panels.places[2 * panel]
            outputs = reinterpret(band, np.uint8) + self.panels.places[2 * panel + 1]
            next_pixel = 0
            while next_pixel < pixels:
                pixel = max(min(next_pixel, pixels - self.rows), 0)  # the last tile overlaps the one before
                next_pixel += self.rows
                start = _start(self, own, constants, reinterpret(staged, np.int32) + (self.sums_start + pixel))
                totals = _totals(self, start, _origins(self, inputs, pixel), own, constants, next_pixel // self.rows)
                results = _finished(self, totals, constants)
                if is_whole:
                    store_rows(outputs + pixel * self.pixel_pitch, self.pixel_pitch, results)
                else:
                    spill = _spilled(self, results)
                    for row in range(min(pixels, self.rows)):
                        _store_part(self, outputs + (pixel + row) * self.pixel_pitch, spill, row)


@routine
def _totals(tiles: Tiles, tile: Tile, origins: Sequence[Pointer], own: int, panel: int, turn: int) -> Tile:
    weights, step = tiles.panels.data + own * tiles.span * tiles.steps * _step_size(tiles), 0
    # Tiles take turns at the vectors of the next panel, so each step asks for one line only.
    ahead = tiles.steps * _step_size(tiles) + turn % tiles.vectors * LANES * tiles.dot.depth
    tile = _as_summed(tiles, tile)
    while True:
        if tiles.prefetches:
            prefetch(weights + ahead)
        tile = _multiply(tiles, tile, origins, tiles.offsets[step], weights, panel)
        weights += _step_size(tiles)
        step += 1
        if step == tiles.steps:
            break
    if tiles.has_further_steps:
        tile = _further(tiles, tiles.panels.further, tile, origins, own * tiles.span, 0)
        if tiles.has_second_panel:
            tile = _further(tiles, tiles.panels.further, tile, origins, own * tiles.span, 1)
    return _as_summed(tiles, tile)


@unrolled
def _as_summed(tiles: Tiles, tile: Tile) -> Tile:
    """To the order in which the instruction adds, and back."""
    return crossed(tile) if tiles.dot == OCTETS else tile


@routine
def _further(tiles: Tiles, further: Any, tile: Tile, origins: Sequence[Pointer], first: int, number: int) -> Tile:
    for step in range(further.firsts[first + number], further.firsts[first + number + 1]):
        weights = tiles.panels.data + (further.start + step * _step_size(tiles))
        tile = _multiply_one_panel(tiles, tile, origins, tiles.offsets[further.steps[step]], weights, number)
    return tile


@unrolled
def _start(tiles: Tiles, own: Any, panel: Any, sums: Pointer) -> Tile:
    def vectors_of(table: Pointer, number: Any) -> list[Vector]:
        return [load(table + (number * tiles.vectors + vector) * LANES) for vector in range(tiles.vectors)]

    starts = vectors_of(tiles.panels.starts, own)
    if tiles.panels.zeros is None or tiles.dot == PAIRS:
        return [starts] * tiles.rows
    zeros = vectors_of(tiles.panels.zeros, panel)
    return [[start - zero * sums[row] for start, zero in zip(starts, zeros, strict=True)] for row in range(tiles.rows)]


@unrolled
def _origins(tiles: Tiles, staged: Pointer, pixel: Any) -> list[Pointer]:
    return [staged + (tiles.origins + pixel)[row] for row in range(tiles.rows)]


@unrolled
def _step_size(tiles: Tiles) -> int:
    return tiles.vectors // tiles.span * LANES * tiles.dot.depth


@unrolled
def _multiply(tiles: Tiles, tile: Tile, origins: Sequence[Pointer], offset: Any, weights: Pointer, panel: Any) -> Tile:
    lanes, zeros = LANES * tiles.dot.depth, tiles.panels.zeros
    panels = [weights + number * _step_size(tiles) * tiles.steps for number in range(tiles.span)]
    if tiles.dot == OCTETS:
        inputs, count = (
            [load(reinterpret(origin + offset, np.int32), 2) for origin in origins],
            tiles.vectors // tiles.span,
        )
        return add_octets(tile, inputs, [panel + number * lanes for panel in panels for number in range(count)])
    factors = [convert(vector, tiles.dot.weight) for vector in panel_vectors(panels, tiles.vectors, lanes)]
    if zeros is not None and tiles.dot == PAIRS:
        factors = [w - load(zeros + (panel * tiles.vectors + v) * lanes, lanes) for v, w in enumerate(factors)]
    return _with_products(tiles, tile, origins, offset, dict(enumerate(factors)))


@unrolled
def _multiply_one_panel(
    tiles: Tiles, tile: Tile, origins: Sequence[Pointer], offset: Any, weights: Pointer, number: int
) -> Tile:
    count = tiles.vectors // tiles.span
    factors = panel_vectors([weights], count, LANES * tiles.dot.depth)
    return _with_products(tiles, tile, origins, offset, dict(enumerate(factors, number * count)))


def _with_products(
    tiles: Tiles, tile: Tile, origins: Sequence[Pointer], offset: Any, factors: Mapping[int, Vector]
) -> Tile:
    def inputs(origin: Pointer, vector: int) -> Vector:
        words = reinterpret(origin + offset, np.int32)
        if tiles.depthwise:
            return load(words + vector * LANES)
        return join([as_factor(words[number]) for number in range(tiles.dot.nbytes // 4)])

    result = [list(totals) for totals in tile]
    for origin, totals in zip(origins, result, strict=True):
        for vector, weights in factors.items():
            totals[vector] = dot(tiles.dot, totals[vector], inputs(origin, vector), weights)
            if TARGET.is_arm and tiles.dot == PAIRS:  # its partial products would pile up, and spill
                totals[vector] = finished(totals[vector])
    return result


@unrolled
def _finished(tiles: Tiles, tile: Tile, panel: Any) -> Tile:
    finish, columns = tiles.finish, enumerate(zip(*tile, strict=True))
    rescaled = [finish.rescale(column, finish.across(panel * tiles.vectors + number)) for number, column in columns]
    return list(map(in_registers, finish.encode(list(zip(*rescaled, strict=True)))))


def in_registers(row: Vector) -> list[Vector]:
    """Bytes in pieces. LLVM would carry three registers' worth across a branch lane by lane."""
    return [take(row, start, min(BYTES, row.lanes - start)) for start in range(0, row.lanes, BYTES)]


@unrolled
def _row_bytes(tiles: Tiles) -> int:
    return tiles.vectors * LANES * tiles.finish.itemsize


@unrolled
def store_rows(target: Pointer, pitch: Any, rows: Tile) -> None:
    for number, row in enumerate(rows):
        for piece, values in enumerate(row):
            store(target + (number * pitch + piece * BYTES), values)


@unrolled
def _spilled(tiles: Tiles, rows: Tile) -> Pointer:
    spill = local(len(rows) * _row_bytes(tiles), np.uint8)
    store_rows(spill, _row_bytes(tiles), rows)
    return spill


@unrolled
def _store_part(tiles: Tiles, target: Pointer, spill: Pointer, row: Any) -> None:
    lanes = _row_bytes(tiles)
    for start in range(0, lanes, BYTES):
        values = load(spill + (row * lanes + start), min(BYTES, lanes - start))
        store_partial(target + start, values, tiles.panels.width * tiles.finish.itemsize - start)
