"""Convolutions of any window. A block's input is unfolded so that each tap sees its pixels one after another.

A strip of the panel holds one channel as one column of taps sees it: padded, strided, and as wide as the output.
Taps that lie whole output rows apart share a strip, so a 3x3 window copies its input three times, not nine.
"""

import itertools
from typing import Any

import numpy as np

from neurun_py.backends.acl_like.blocks import Blocks, band_or_span, blocks_of, choose_band, choose_span, locate
from neurun_py.backends.acl_like.geometry import Geometry, WindowAxis, is_always
from neurun_py.backends.acl_like.matrix import Destination, Filters, PlanarTiling, product_of
from neurun_py.backends.acl_like.product import StripeProduct
from neurun_py.backends.acl_like.reader import Reader, masked_taps, reader_of
from neurun_py.ir.symbolic import from_function, larger, typical
from neurun_py.ir.symbolic.terms import item_at
from neurun_py.kernels import budgets
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.simd import (
    LANES,
    Fixed,
    Kernel,
    Pointer,
    call,
    ceil_div,
    parameters,
    routine,
    share,
    static,
    store,
    table,
    unrolled,
)
from neurun_py.simd.kernel import odd_lines

MOST_UNROLLED_TAPS = 8
LEAST_TILES = 4  # in a block, however deep the input is


@parameters
class Unfolding(Kernel):
    product: StripeProduct
    blocks: Blocks
    reader: Reader
    x: Pointer
    depth: int  # of a group
    pitch: int  # between two channels of the panel
    row_stride: int
    # For each column of taps, whether it ever meets padding. Empty where they are not all taken at once.
    masked: tuple[bool, ...] = static()
    column_passes: int
    column_pitch: int
    column_dilation: int
    left: int
    strips: int  # for one column of taps
    # For each: its first input row from the block's, and its lines beyond the band.
    tops: Pointer
    extra_lines: Pointer

    def run(self, worker: int, workers: int, thread: int) -> None:
        blocks, size = self.blocks, self.reader.height * self.reader.width
        panel = blocks.panels + thread * blocks.panel_size
        first, stop = share(blocks.count, worker, workers)
        for number in range(first, stop):
            image, group, first_stripe, stop_stripe, row, rows, column, columns = locate(blocks, number)
            planes = self.x + (image * blocks.groups + group) * self.depth * size
            for channel in range(self.depth):
                _unfold(self, planes + channel * size, panel + channel * self.pitch, row, rows, column, columns)
            pixel = row * blocks.width + column
            call(self.product, panel, thread, image, first_stripe, stop_stripe, pixel, rows * columns)


@unrolled
def _copy(kernel: Unfolding, row: Pointer, column: Any, target: Pointer) -> None:
    reader = kernel.reader
    vectors = [] if kernel.masked else [reader.from_column(column)(row)]
    for tap in range(0, len(kernel.masked), reader.loads or 1):
        vectors += reader.neighbours(column + tap, kernel.masked[tap : tap + reader.loads])(row)
    for tap, pixels in enumerate(vectors):
        store(target + tap * kernel.column_pitch, reader.ordered(pixels))


@unrolled
def _row(reader: Reader, plane: Pointer, number: Any) -> Pointer:
    return reader.row(plane, number)


@routine
def _unfold(kernel: Unfolding, plane: Pointer, panel: Pointer, row: int, rows: int, column: int, columns: int) -> None:
    """Where a line is shorter than a vector, the rest of the vector lands on what is written next."""
    reader, span = kernel.reader, kernel.blocks.span
    last = max(0, columns - reader.lanes)
    for strip in range(kernel.strips):
        for line in range(rows + kernel.extra_lines[strip]):
            source = _row(reader, plane, (row + line) * kernel.row_stride + kernel.tops[strip])
            for tap in range(kernel.column_passes):
                left = column * reader.stride + tap * kernel.column_dilation - kernel.left
                target, place = panel + (tap * kernel.column_pitch + line * span), 0
                while place < last:
                    _copy(kernel, source, left + place * reader.stride, target + place)
                    place += reader.lanes
                _copy(kernel, source, left + last * reader.stride, target + last)
        panel += (kernel.blocks.band + kernel.extra_lines[strip]) * span


def _row_strips(rows: WindowAxis, band: int) -> tuple[list[int], list[int], list[int]]:
    """Each strip's first input row and extra lines; and each tap's line, counted through the strips end to end."""
    tops: list[int] = []
    extras: list[int] = []
    latest: dict[int, int] = {}
    homes = []
    for top in range(0, rows.taps * rows.dilation, rows.dilation):
        strip = latest.get(top % rows.stride)
        if strip is None or (top - tops[strip]) // rows.stride > extras[strip] + typical(band):
            strip = latest[top % rows.stride] = len(tops)
            tops.append(top)
            extras.append(0)
        extras[strip] = (top - tops[strip]) // rows.stride
        homes.append((strip, extras[strip]))
    firsts = [0, *itertools.accumulate(band + extra for extra in extras)]
    return [top - rows.before for top in tops], extras, [firsts[strip] + line for strip, line in homes]


def _term_offset(channel: Any, row: Any, column: Any, pitch: int, row_offsets: list[int], column_pitch: int) -> Any:
    return channel * pitch + (item_at(row, row_offsets) + column * column_pitch)


def unfolded_vectors(geometry: Geometry) -> float:
    """About how many vectors the unfolding of a whole input stores."""
    rows, columns = geometry.rows, geometry.columns
    lines = rows.size * min(rows.taps, rows.stride + 0.3)
    return geometry.batch * geometry.depth * lines * columns.taps * ceil_div(columns.size, LANES)


def _block_shape(geometry: Geometry, tiling: PlanarTiling, parts: int) -> tuple[int, int]:
    rows, width = geometry.rows, geometry.columns.size
    strips = max(1, geometry.terms // max(1, rows.taps) * min(rows.taps, rows.stride))
    pixels = max(budgets.PLANAR_UNFOLDED_PANEL // (4 * strips), LEAST_TILES * tiling.pixels)
    span = choose_span(geometry, tiling, pixels, parts)
    if is_always(rows.size, 1):
        return 1, span
    halo = (rows.taps - 1) * 4 / (tiling.stripes(geometry) * tiling.rows)
    band = choose_band(geometry, tiling, ceil_div(pixels, width), parts, halo)
    return band_or_span(band, span, width, 2 * pixels)


def unfolding_kernel(
    geometry: Geometry,
    tiling: PlanarTiling,
    x: Pointer,
    filters: Filters,
    target: Destination,
    parts: int,
    packer: Packer,
) -> Unfolding:
    columns, depth = geometry.columns, geometry.depth // geometry.groups
    band, span = _block_shape(geometry, tiling, parts)
    tops, extras, tap_lines = _row_strips(geometry.rows, band)
    masked = masked_taps(columns, MOST_UNROLLED_TAPS)
    column_pitch = odd_lines(sum(band + extra for extra in extras) * span + larger(0, LANES - span))
    pitch = odd_lines(max(1, columns.taps) * column_pitch)
    shape, row_offsets = (depth, len(tap_lines), columns.taps), [line * span for line in tap_lines] or [0]
    terms = from_function(_term_offset, shape, np.int64, pitch, row_offsets, column_pitch)
    product = product_of(geometry, tiling, filters, terms, target, packer)
    return Unfolding(
        product=product,
        blocks=blocks_of(geometry, tiling, (band, span), depth * pitch, parts),
        reader=reader_of(geometry),
        x=x,
        depth=depth,
        pitch=pitch,
        row_stride=geometry.rows.stride,
        masked=masked,
        column_passes=Fixed(1) if masked else columns.taps,
        column_pitch=column_pitch,
        column_dilation=columns.dilation,
        left=columns.before,
        strips=len(tops),
        tops=table(tops),
        extra_lines=table(extras),
        parts=parts,
    )
