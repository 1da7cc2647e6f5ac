"""Convolutions of any window. A block's input is unfolded so that each tap sees its pixels one after another.

A strip of the panel holds one channel as one column of taps sees it: padded, strided, and as wide as the output.
Taps that lie whole output rows apart share a strip, so a 3x3 window copies its input three times, not nine.
"""

from typing import Any

import numpy as np

from neurun_py.backends.acl_like.blocks import Blocks, blocks_of, choose_band, choose_span, locate, odd_lines
from neurun_py.backends.acl_like.geometry import Axis, Geometry
from neurun_py.backends.acl_like.matrix import Filters, Target, Tiling, product_of
from neurun_py.backends.acl_like.product import Product
from neurun_py.backends.acl_like.reader import Reader, reader_of
from neurun_py.kernels.dense.packing import Packer
from neurun_py.simd import LANES, Kernel, Pointer, aligned, call, parameters, routine, share, store, unrolled

PANEL_BYTES = 96 << 10
LEAST_TILES = 4  # in a block, however deep the input is


@parameters
class Unfolding(Kernel):
    product: Product
    blocks: Blocks
    reader: Reader
    x: Pointer
    depth: int  # of a group
    pitch: int  # between two channels of the panel
    row_stride: int
    strips: int
    # For each strip: where it starts in the panel, its first pixel from the block's, and its lines beyond the band.
    offsets: Pointer
    tops: Pointer
    lefts: Pointer
    extra_lines: Pointer

    def run(self, worker: int, workers: int) -> None:
        blocks, size = self.blocks, self.reader.height * self.reader.width
        panel = blocks.panels + worker * blocks.panel_size
        first, stop = share(blocks.count, worker, workers)
        for number in range(first, stop):
            image, group, first_stripe, stop_stripe, row, rows, column, columns = locate(blocks, number)
            planes = self.x + (image * blocks.groups + group) * self.depth * size
            for channel in range(self.depth):
                _unfold(self, planes + channel * size, panel + channel * self.pitch, row, rows, column, columns)
            pixel = row * blocks.width + column
            call(self.product, panel, worker, image, first_stripe, stop_stripe, pixel, rows * columns)


@unrolled
def _copy(reader: Reader, plane: Pointer, row: Any, column: Any, target: Pointer) -> None:
    store(target, reader.ordered(reader.from_column(column)(reader.row(plane, row))))


@routine
def _unfold(kernel: Unfolding, plane: Pointer, panel: Pointer, row: int, rows: int, column: int, columns: int) -> None:
    """Where a line is shorter than a vector, the rest of the vector lands on what is written next."""
    reader = kernel.reader
    for strip in range(kernel.strips):
        top, lines = row * kernel.row_stride + kernel.tops[strip], rows + kernel.extra_lines[strip]
        for next_place in range(0, columns, reader.lanes):
            place = max(0, min(next_place, columns - reader.lanes))
            left = (column + place) * reader.stride + kernel.lefts[strip]
            target = panel + (kernel.offsets[strip] + place)
            for line in range(lines):
                _copy(reader, plane, top + line * kernel.row_stride, left, target + line * kernel.blocks.span)


def _row_strips(rows: Axis, band: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each strip's first input row and extra lines; and each tap's line, counted through the strips end to end."""
    tops: list[int] = []
    extras: list[int] = []
    latest: dict[int, int] = {}
    homes = []
    for top in range(-rows.before, rows.taps * rows.dilation - rows.before, rows.dilation):
        strip = latest.get(top % rows.stride)
        if strip is None or (top - tops[strip]) // rows.stride > extras[strip] + band:
            strip = latest[top % rows.stride] = len(tops)
            tops.append(top)
            extras.append(0)
        extras[strip] = (top - tops[strip]) // rows.stride
        homes.append((strip, extras[strip]))
    firsts = np.cumsum([0, *[band + extra for extra in extras]])
    return np.array(tops, np.int64), np.array(extras, np.int64), np.array([firsts[s] + n for s, n in homes], np.int64)


def unfolded_vectors(geometry: Geometry) -> float:
    """About how many vectors the unfolding of a whole input stores."""
    rows, columns = geometry.rows, geometry.columns
    lines = rows.size * min(rows.taps, rows.stride + 0.3)
    return geometry.batch * geometry.depth * lines * columns.taps * -(-columns.size // LANES)


def _block_shape(geometry: Geometry, tiling: Tiling, parts: int) -> tuple[int, int]:
    rows, width = geometry.rows, geometry.columns.size
    strips = max(1, geometry.terms // max(1, rows.taps) * min(rows.taps, rows.stride))
    pixels = max(PANEL_BYTES // (4 * strips), LEAST_TILES * tiling.pixels)
    if width > 2 * pixels or rows.size == 1:
        return 1, choose_span(geometry, tiling, pixels, parts)
    halo = (rows.taps - 1) * 4 / (tiling.stripes(geometry) * tiling.rows)
    return choose_band(geometry, tiling, -(-pixels // width), parts, halo), width


def unfolding_kernel(
    geometry: Geometry, tiling: Tiling, x: Pointer, filters: Filters, target: Target, parts: int, packer: Packer
) -> Kernel:
    columns, depth = geometry.columns, geometry.depth // geometry.groups
    band, span = _block_shape(geometry, tiling, parts)
    tops, extras, tap_lines = _row_strips(geometry.rows, band)
    lines = band + extras
    column_pitch = -(-int(lines.sum()) * span // LANES) * LANES
    column_offsets = np.arange(columns.taps) * column_pitch
    pitch = odd_lines(columns.taps * column_pitch + LANES)
    terms = np.add.outer(np.arange(depth) * pitch, np.add.outer(tap_lines * span, column_offsets))
    product = product_of(geometry, tiling, filters, terms.ravel(), target, packer)
    return Unfolding(
        product=product,
        blocks=blocks_of(geometry, tiling, (band, span), depth * pitch, parts),
        reader=reader_of(geometry),
        x=x,
        depth=depth,
        pitch=pitch,
        row_stride=geometry.rows.stride,
        strips=columns.taps * len(tops),
        offsets=aligned(np.add.outer(column_offsets, (np.cumsum(lines) - lines) * span)),
        tops=aligned(np.tile(tops, columns.taps)),
        lefts=aligned(np.repeat(np.arange(columns.taps) * columns.dilation - columns.before, len(tops))),
        extra_lines=aligned(np.tile(extras, columns.taps)),
        parts=parts,
    )
