"""Depthwise convolutions of 8-bit NHWC images.

Staging joins the inputs of neighbouring taps into one word for each channel, so that a dot product takes two or four
taps at once. It also takes the stride, so a staged row is as flat as an output row.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.ir.symbolic import clamped, divides, is_open, typical
from neurun_py.kernels.matmul.quantized.offsets import Grid
from neurun_py.kernels.matmul.quantized.product import QuantizedProduct
from neurun_py.kernels.matmul.quantized.tiling import QuantizedTiling, Staging, tiled_kernels
from neurun_py.kernels.matmul.quantized.words import stage_words
from neurun_py.kernels.matmul.tiles import TileShape
from neurun_py.kernels.quantized.encoding import table_of
from neurun_py.kernels.rule import INSTRUCTIONS_PER_SECOND, Context
from neurun_py.simd import (
    LANES,
    REGISTERS,
    Kernel,
    Pointer,
    Subkernel,
    ceil_div,
    parameters,
    reinterpret,
    scratch,
    static,
    unrolled,
    where,
)
from neurun_py.simd.integer import Dot

SHAPES = {16: (TileShape(6, 2), TileShape(8, 1)), 32: (TileShape(6, 4), TileShape(8, 2), TileShape(8, 1))}[REGISTERS]
_LONGEST_SEGMENT = 4096, 1 << 22  # in bytes: enough to repay a turn of the loop over segments, and a limit on padding


@parameters
class FindSegments(Kernel):
    """Fill `Segments.table`. The staged pixels of a row are runs, each of which goes along the input by the stride."""

    table: Pointer
    runs: int
    length: int  # of a run
    first: int  # the input column of the first tap of the first run
    span: int  # from run to run
    stride: int
    taps: int
    dilation: int
    width: int
    channels: int
    longest: int

    def run(self, worker: int, workers: int) -> None:
        table, count, entry = self.table, 0, -self.taps
        for run in range(self.runs):
            for pixel in range(self.length):
                first = self.first + run * self.span + pixel * self.stride
                following, continues = entry + 1 + self.taps, count > 0 and table[entry] < self.longest
                for tap in range(self.taps):
                    column = first + tap * self.dilation
                    start = column * self.channels if 0 <= column < self.width else -1
                    table[following + 1 + tap] = start
                    if continues:
                        before = table[entry + 1 + tap]
                        continues = start == (before + table[entry] if before >= 0 else -1)
                if continues:
                    table[entry] += self.channels
                else:
                    table[following] = self.channels
                    count, entry = count + 1, following
        table[0] = count


@parameters
class Segments(Subkernel):
    """A staged row, in stretches whose every tap is either a run of the input row or padding."""

    dot: Dot = static()
    x: Pointer
    height: int
    length: int  # of an input row
    top: int
    stride: int
    reach: int
    table: Pointer  # the count of segments; then for each its length, and where each tap starts in the row, or -1
    padding: Pointer  # as long as the longest segment
    flip: int

    def run(self, staged: Pointer, image: int, first: int, count: int) -> None:
        target, top = reinterpret(staged, np.uint8), first * self.stride - self.top
        for row in range(top, top + (count - 1) * self.stride + self.reach):
            source, is_inside = self.x + (image * self.height + row) * self.length, 0 <= row < self.height
            for number in range(self.table[0]):
                length, taps = _taps(self, source, is_inside, number)
                stage_words(self.dot, target, taps, length, self.flip)
                target += 4 * length


@unrolled
def _taps(segments: Segments, row: Pointer, is_inside: Any, number: Any) -> tuple[Any, list[Pointer]]:
    entry = segments.table + (1 + number * (1 + segments.dot.depth))
    starts = [entry[1 + tap] for tap in range(segments.dot.depth)]
    return entry[0], [where(is_inside & (start >= 0), row + start, segments.padding) for start in starts]


def _words_in_a_row(product: QuantizedProduct) -> int:
    return ceil_div(product.window[1], product.dot.depth)


def _tiling(product: QuantizedProduct) -> QuantizedTiling:
    """Where channels are few, several adjacent pixels count as one."""
    steps = product.window[0] * _words_in_a_row(product)

    def tiling_of(shape: TileShape, joined: int, pixels: int) -> QuantizedTiling:
        return QuantizedTiling(product.dot, shape, pixels // joined, 1, product.channels * joined, steps, True, joined)

    tilings = [
        tiling_of(shape, joined, typical(product.pixels))
        for shape in SHAPES
        for joined in (1, 2, 3, 4, 8)
        if joined == 1 or (divides(joined, product.size[1]) and product.channels * joined <= 12 * LANES)
    ]
    best = min(tilings, key=lambda tiling: tiling.seconds * (1 + tiling.joined / 100))
    return tiling_of(best.shape, best.joined, product.pixels)


def _segments(product: QuantizedProduct) -> tuple[FindSegments, list[int]]:
    """What fills the table of segments, and the staged pixel of each word of the first window."""
    taps, stride, dilation = product.dot.depth, product.stride[1], product.dilation[1]
    words, span = range(_words_in_a_row(product)), taps * dilation
    # Words whose first taps lie a multiple of the stride apart can be read from one run of staged pixels.
    runs = min(len(words), stride // math.gcd(stride, span))
    shifts = [(word - word % runs) * span // stride for word in words]
    length = product.size[1] + max(shifts)
    finder = FindSegments(
        table=scratch(1 + runs * length * (1 + taps), np.int64),
        runs=runs,
        length=length,
        first=-product.before[1],
        span=span,
        stride=stride,
        taps=taps,
        dilation=dilation,
        width=product.image[1],
        channels=product.channels,
        longest=clamped(typical(runs * length) * product.channels, *_LONGEST_SEGMENT),
    )
    return finder, [word % runs * length + shift for word, shift in zip(words, shifts, strict=True)]


def _found_now(finder: FindSegments) -> Pointer:
    """The table for a fixed width, by the kernel's own code."""
    table = [0] * (1 + finder.runs * finder.length * (1 + finder.taps))
    replace(finder, table=table).run(0, 1)
    return table_of(table[: 1 + table[0] * (1 + finder.taps)])


def depthwise_seconds(product: QuantizedProduct) -> float:
    staged = product.pixels * product.stride[0] * product.channels / LANES
    return _tiling(product).seconds + staged * 14 / INSTRUCTIONS_PER_SECOND


def depthwise_kernels(product: QuantizedProduct, context: Context) -> list[Kernel]:
    tiling, (finder, words) = _tiling(product), _segments(product)
    dot, is_fixed = tiling.dot, not is_open((finder.length, finder.first, finder.width))

    def pack(weights: np.ndarray) -> np.ndarray:
        taps = np.pad(product.centred(weights)[..., 0], ((0, 0), (0, 0), (0, -product.window[1] % dot.depth)))
        matrix = taps.reshape(product.channels, -1).astype(dot.weight)
        return tiling.pack(np.tile(matrix, (tiling.channels // product.channels, 1)))

    segments = Segments(
        dot=dot,
        x=product.input_bytes(context),
        height=product.image[0],
        length=product.image[1] * product.channels,
        top=product.before[0],
        stride=product.stride[0],
        reach=product.reach[0],
        table=_found_now(finder) if is_fixed else finder.table,
        padding=table_of(np.full(finder.longest + product.channels, product.padding_byte), np.uint8),
        flip=product.staged_flip(dot),
    )
    row_pitch = 4 * finder.runs * finder.length * product.channels
    offsets = Grid(product.window[0], product.dilation[0] * row_pitch, [4 * word * product.channels for word in words])
    least_rows = 3 * (product.reach[0] - product.stride[0]) // product.stride[0]
    staging = Staging(segments, offsets, row_pitch, 4 * tiling.channels, least_rows)
    key = product.key("depthwise", dot, tiling.shape.vectors, tiling.channels)
    data = context.weights.packed(key, pack, product.weights)
    panels = tiling.panels(data, tiling.packed_starts(product, context), product)
    return [*([] if is_fixed else [finder]), *tiled_kernels(product, tiling, panels, staging, context)]
