"""The integer product of NCHW planes: output channels down a tile's rows, pixels along its vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.kernels.matmul.quantized.tiles import in_registers, store_rows
from neurun_py.kernels.matmul.tiles import Tile
from neurun_py.kernels.quantized.rescaling import Finish
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Subkernel,
    call,
    ceil_div,
    convert,
    load,
    parameters,
    reinterpret,
    routine,
    share,
    splat,
    static,
    store,
    store_partial,
    unrolled,
)
from neurun_py.simd.integer import BYTES, Dot, dot


@parameters
class PlanarTiles(Subkernel):
    dot: Dot = static()
    rows: int = static()
    vectors: int = static()
    weights: Pointer  # int8: for each channel, the factors of each step
    zeros: Pointer
    starts: Pointer
    steps: int
    offsets: Pointer  # of each step's words, in bytes
    finish: Finish
    result_pitch: int  # from channel to channel, in bytes

    def run(self, words: Pointer, factors: Pointer, results: Pointer, channel: int, pixels: int) -> None:
        """A tile's height of channels. `factors` is room for their weights as the dot product takes them."""
        for row in range(self.rows):
            for step in range(0, self.steps, LANES):
                _stage_weights(self, factors, channel, row, step)
        for pixel in range(0, pixels, self.vectors * LANES):
            tile, step = _start(self, channel), 0
            while True:
                tile = _multiply(self, tile, reinterpret(words, np.uint8) + 4 * pixel, factors, step)
                step += 1
                if step == self.steps:
                    break
            _finish(self, tile, reinterpret(results, np.uint8), channel, pixel)


@unrolled
def _stage_weights(tiles: PlanarTiles, factors: Pointer, channel: Any, row: Any, step: Any) -> None:
    weights = load(tiles.weights + ((channel + row) * tiles.steps + step) * tiles.dot.depth, LANES * tiles.dot.depth)
    centred = convert(weights, tiles.dot.weight) - tiles.zeros[channel + row]
    store(reinterpret(factors, np.int32) + (row * tiles.steps + step), reinterpret(centred, np.int32))


@unrolled
def _start(tiles: PlanarTiles, channel: Any) -> Tile:
    return [[splat(tiles.starts[channel + row])] * tiles.vectors for row in range(tiles.rows)]


@unrolled
def _multiply(tiles: PlanarTiles, tile: Tile, origin: Pointer, factors: Pointer, step: Any) -> Tile:
    words = reinterpret(origin + tiles.offsets[step], np.int32)
    inputs = [load(words + vector * LANES) for vector in range(tiles.vectors)]

    def updated(row: int, totals: Sequence[Any]) -> list[Any]:
        weights = splat((reinterpret(factors, np.int32) + row * tiles.steps)[step])
        return [dot(tiles.dot, total, x, weights) for total, x in zip(totals, inputs, strict=True)]

    return [updated(row, totals) for row, totals in enumerate(tile)]


@unrolled
def _finish(tiles: PlanarTiles, tile: Tile, results: Pointer, channel: Any, pixel: Any) -> None:
    finish = tiles.finish
    rows = finish.encode([finish.rescale(totals, finish.within(channel + row)) for row, totals in enumerate(tile)])
    store_rows(results + pixel * tiles.finish.itemsize, tiles.result_pitch, list(map(in_registers, rows)))


@parameters
class ByteDestination:
    """Where results go, all in bytes."""

    y: Pointer
    plane_size: int
    row_pitch: int
    pixel_pitch: int
    itemsize: int
    row_size: int  # what a row of results holds
    padded_size: int  # and with the columns that only pad it


@routine
def _write_rows(target: ByteDestination, results: Pointer, place: int, rows: int) -> None:
    y, size = target.y + place, target.row_size
    if target.pixel_pitch != target.itemsize or target.row_pitch != size:
        for row in range(rows):
            for part in range(target.itemsize):
                column = row * target.row_pitch + part
                for index in range(part, size, target.itemsize):
                    y[column] = results[row * target.padded_size + index]
                    column += target.pixel_pitch
        return
    room = rows * size
    if size == target.padded_size:
        rows, size = 1, room
    # A row's last vector runs on into the next row, which then overwrites that.
    for _ in range(rows):
        for index in range(0, size, BYTES):
            store_partial(y + index, load(results + index, BYTES), room - index)
        y, results, room = y + size, results + target.padded_size, room - size


@parameters
class PlanarProduct(Kernel):
    """Workers share out units: one band of rows, of a block of groups, for a part of that block's panels."""

    stage: Subkernel
    tiles: PlanarTiles
    epilogue: Subkernel  # called only where `has_epilogue`
    has_epilogue: bool
    target: ByteDestination
    panels: Pointer  # for each panel of a group: its first channel, and how many of its rows the last panel gave
    panel_count: int  # of a group
    tile_rows: int
    batch: int
    groups: int
    depth: int  # of a group
    channels: int
    block: int  # groups
    height: int
    band: int  # rows
    cuts: int
    width: int
    pitch: int
    room: Pointer  # for each worker: padded planes, words, factors and results
    room_size: int
    words_start: int
    group_size: int
    factors_start: int
    results_start: int
    result_pitch: int

    def run(self, worker: int, workers: int) -> None:
        room, target = self.room + worker * self.room_size, self.target
        blocks, bands = ceil_div(self.groups, self.block), ceil_div(self.height, self.band)
        first, last = share(self.batch * blocks * bands * self.cuts, worker, workers)
        for unit in range(first, last):
            number, row = unit // self.cuts // bands, unit // self.cuts % bands * self.band
            image, first_group = number // blocks, number % blocks * self.block
            groups, rows = min(self.block, self.groups - first_group), min(self.band, self.height - row)
            if unit == first or unit % self.cuts == 0:
                call(self.stage, room, (image * self.groups + first_group) * self.depth, groups, row, rows)
            first_panel, last_panel = share(self.panel_count, unit % self.cuts, self.cuts)
            results, pixels = room + self.results_start, (rows - 1) * self.pitch + self.width
            for group in range(groups):
                words = room + (self.words_start + group * self.group_size)
                for panel in range(first_panel, last_panel):
                    channel = (first_group + group) * self.channels + self.panels[2 * panel]
                    call(self.tiles, words, room + self.factors_start, results, channel, pixels)
                    for own in range(self.panels[2 * panel + 1], self.tile_rows):
                        plane = image * self.groups * self.channels + channel + own
                        place = plane * target.plane_size + row * target.row_pitch
                        _write_rows(target, results + own * self.result_pitch, place, rows)
                        if self.has_epilogue:
                            call(self.epilogue, target.y, target.y, place, place + rows * target.row_pitch)
