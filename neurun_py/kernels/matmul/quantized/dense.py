"""Dense products of interleaved channels: NHWC convolutions, fully connected layers and matrix products."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.ir.symbolic import divides, larger, smaller, typical
from neurun_py.kernels.matmul.quantized.offsets import Grid
from neurun_py.kernels.matmul.quantized.packing import pack_at_run_time, packing_seconds
from neurun_py.kernels.matmul.quantized.product import QuantizedProduct
from neurun_py.kernels.matmul.quantized.splitting import by_words, joined, parted, parts_of, split
from neurun_py.kernels.matmul.quantized.tiles import FurtherSteps
from neurun_py.kernels.matmul.quantized.tiling import QuantizedTiling, Staging, tiled_kernels
from neurun_py.kernels.matmul.tiles import STREAMS, TileShape
from neurun_py.kernels.rule import BYTES_PER_SECOND, Context
from neurun_py.simd import (
    LANES,
    REGISTERS,
    Kernel,
    Pointer,
    Subkernel,
    Vector,
    ceil_div,
    convert,
    load,
    parameters,
    reinterpret,
    splat,
    static,
    store,
    unrolled,
)
from neurun_py.simd.integer import BYTES, SATURATING, Dot

# Totals, one step's weights, a broadcast and a product must fit the registers.
SHAPES = {
    16: (TileShape(6, 2), TileShape(5, 2), TileShape(3, 3), TileShape(8, 1)),
    32: (TileShape(6, 4), TileShape(5, 4), TileShape(8, 3), TileShape(8, 2), TileShape(8, 1)),
}[REGISTERS]
# A saturating dot product needs registers for its partial sums, and for two words of everything.
_SATURATING_SHAPES = {
    16: {4: (TileShape(5, 2), TileShape(4, 2), TileShape(8, 1)), 8: (TileShape(3, 2), TileShape(6, 1))},
    32: {4: SHAPES[1:], 8: (TileShape(4, 4), TileShape(6, 3), *SHAPES[-2:])},
}[REGISTERS]
_FURTHER_STEP = 1.5  # in usual steps: their count varies, so their loop is mispredicted
_SAMPLED_CHANNELS = 96
_MANY_PIXELS = math.lcm(*[shape.rows for shape in SHAPES])
# A shape that is not listed first must save this much, since each one costs a compilation.
_WORTH_ANOTHER_SHAPE = 0.96
_WORTH_ANOTHER_DOT = 0.92


@parameters
class StageRows(Subkernel):
    """A staged row is `before` bytes of padding, `used` bytes from `skip` into an input row, and padding to `pitch`."""

    dot: Dot = static()
    lanes: int = static()
    x: Pointer
    images: Pointer | None  # which one to read for each of the result, if not its own
    height: int
    length: int  # of an input row
    top: int
    stride: int
    reach: int
    before: int
    skip: int
    used: int
    pitch: int
    padding: int
    flip: int

    def run(self, staged: Pointer, image: int, first: int, count: int) -> None:
        """Each run is written in whole vectors, and the next one covers the excess."""
        top = first * self.stride - self.top
        bottom = top + (count - 1) * self.stride + self.reach
        row, stop, done = max(top, 0), min(bottom, self.height), 0
        together = stop - row if self.used == self.pitch == self.length else 1
        while row < stop:
            start = (row - top) * self.pitch + self.before
            for index in range(done, start, self.lanes):
                _stage_padding(self, staged, index)
            source = self.x + ((_input_image(self, image) * self.height + row) * self.length + self.skip)
            for index in range(0, together * self.used, self.lanes):
                _stage(self, staged, start + index, load(source + index, self.lanes))
            row, done = row + together, start + together * self.used
        for index in range(done, (bottom - top) * self.pitch, self.lanes):
            _stage_padding(self, staged, index)


@unrolled
def _input_image(rows: StageRows, image: Any) -> Any:
    return image if rows.images is None else rows.images[image]


@unrolled
def _stage(rows: StageRows, staged: Pointer, index: Any, values: Vector) -> None:
    factors = convert(values ^ rows.flip, f"u{rows.dot.activation.itemsize}")
    store(reinterpret(staged, factors.dtype) + index, factors)


@unrolled
def _stage_padding(rows: StageRows, staged: Pointer, index: Any) -> None:
    _stage(rows, staged, index, splat(convert(rows.padding, np.uint8), rows.lanes))


def _runs(product: QuantizedProduct) -> tuple[int, int]:
    """A window as runs of adjacent inputs: how many, and how long."""
    rows, columns = product.window
    if product.groups == 1 and product.dilation[1] == 1:
        return rows, columns * product.depth
    return rows * columns, product.depth


def _fastest(usual: QuantizedTiling, *others: QuantizedTiling) -> QuantizedTiling:
    best = min(usual, *others, key=lambda tiling: tiling.seconds)
    return best if best.seconds < usual.seconds * _WORTH_ANOTHER_SHAPE else usual


def _tiling(product: QuantizedProduct) -> QuantizedTiling:
    """The panels do not depend on the pixels, so that plans for other input shapes share the packed weights."""
    dot, (runs, length), channels = product.dot, _runs(product), product.channels // product.groups
    sizes = product.groups, channels, runs * ceil_div(length, dot.depth)
    choices = _SATURATING_SHAPES[dot.depth] if dot.saturates else SHAPES
    widest = _fastest(*[QuantizedTiling(dot, shape, _MANY_PIXELS, *typical(sizes)) for shape in choices]).shape
    shapes = [*[shape for shape in choices if shape.vectors == widest.vectors], TileShape(1, widest.vectors)]
    if (STREAMS > 1 or widest.vectors < 4) and divides(2 * widest.columns, channels):
        shapes.append(TileShape(1, 2 * widest.vectors, panels=2))
    best = _fastest(*[QuantizedTiling(dot, shape, typical(product.pixels), *typical(sizes)) for shape in shapes])
    return QuantizedTiling(dot, best.shape, product.pixels, *sizes)


def _as_dense(product: QuantizedProduct) -> QuantizedProduct:
    """Summing a pixel's inputs pays where many channels share the sum."""
    may_sum_inputs = product.groups == 1 and typical(product.channels) > LANES
    return replace(product, may_sum_inputs=may_sum_inputs, may_pair_rows=True)


def dense_seconds(product: QuantizedProduct) -> float:
    product = _as_dense(product)
    moved = 2 * product.x.type.nbytes + product.weights.type.nbytes
    return _tiling(product).seconds + moved / BYTES_PER_SECOND + packing_seconds(product)


def rows_of(product: QuantizedProduct, context: Context, images: Pointer | None = None) -> StageRows:
    (height, width), (top, left), depth = product.image, product.before, product.groups * product.depth
    columns = (product.size[1] - 1) * product.stride[1] + product.reach[1]
    before, skip = smaller(larger(left, 0), columns), larger(-left, 0)
    return StageRows(
        dot=product.dot,
        lanes=BYTES // product.dot.activation.itemsize,
        x=product.input_bytes(context),
        images=images,
        height=height,
        length=width * depth,
        top=top,
        stride=product.stride[0],
        reach=product.reach[0],
        before=before * depth,
        skip=skip * depth,
        used=larger(smaller(width - skip, columns - before), 0) * depth,
        pitch=columns * depth,
        padding=product.padding_byte,
        flip=product.staged_flip(product.dot),
    )


def _matrix(product: QuantizedProduct, arranged: np.ndarray) -> np.ndarray:
    """A row for each channel, with each run padded to whole words."""
    (runs, length), depth = _runs(product), product.dot.depth
    split = arranged.reshape(len(arranged), runs, length)
    padded = np.pad(split, ((0, 0), (0, 0), (0, -length % depth))) if length % depth else split
    return padded.reshape(len(arranged), -1)


def _with_best_dot(product: QuantizedProduct, centred: np.ndarray) -> QuantizedProduct:
    """Judged by a sample of the channels, and for many pixels, so that all plans share the packed weights."""
    many = replace(product, batch=1, size=(_MANY_PIXELS, 1))

    def seconds(dot: Dot | None) -> float:
        tiling = _tiling(own := replace(many, saturating=dot))
        if not dot:
            return tiling.seconds * _WORTH_ANOTHER_DOT
        sample = centred[:: max(1, len(centred) // _SAMPLED_CHANNELS)]
        words = by_words(replace(tiling, groups=1, channels=len(sample)).pack(_matrix(own, sample)), dot)
        further = tiling.steps * (parts_of(words).mean() - 1)
        return replace(tiling, steps=tiling.steps + math.ceil(_FURTHER_STEP * further)).seconds

    return replace(product, saturating=min((None, *SATURATING), key=seconds)) if SATURATING else product


def _packed(product: QuantizedProduct, context: Context) -> tuple[QuantizedProduct, Pointer, FurtherSteps | None]:
    """Constant weights. The packed form records which dot product it is for, so later plans need not look at them."""

    def pack(weights: np.ndarray) -> np.ndarray:
        centred = product.centred(weights)
        own = _with_best_dot(product, centred)
        tiling, matrix, depth = _tiling(own), _matrix(own, centred), np.array([own.dot.depth], np.int32)
        if own.saturating:
            return joined([depth, *split(by_words(tiling.pack(matrix), own.dot))])
        return joined([depth, tiling.pack((matrix + product.weight_zeros[:, None]).astype(np.int8))])

    key = product.key("dense", product.dot, _tiling(product).shape.panel_columns, _runs(product))
    whole = context.weights.packed(key, pack, product.weights)
    (depth,), data, firsts, steps = parted(whole, np.int32, np.int8, np.int32, np.int32)
    if depth == product.dot.depth:
        return product, data, None
    product = replace(product, saturating=next(dot for dot in SATURATING if dot.depth == depth))
    start = len(data) - len(steps) * _tiling(product).shape.panel_columns * depth
    return product, data, FurtherSteps(start=start, firsts=firsts, steps=steps)


def dense_kernels(product: QuantizedProduct, context: Context, pairs: Sequence[Pointer] | None = None) -> list[Kernel]:
    """`pairs` says which input each image takes, and which weights."""
    product, further = _as_dense(product), None
    if is_packed := pairs is None and product.is_constant:
        product, data, further = _packed(product, context)
    tiling, (runs, length) = _tiling(product), _runs(product)
    dot, itemsize, depth = tiling.dot, tiling.dot.activation.itemsize, product.groups * product.depth

    kernels: list[Kernel] = []
    if is_packed:
        starts = tiling.packed_starts(product, context)
    else:
        matrix = functools.partial(_matrix, product)
        packer = pack_at_run_time(product, tiling, matrix, None if pairs is None else pairs[1], context)
        kernels, data, starts = [packer], packer.data, packer.starts

    rows = rows_of(product, context, None if pairs is None else pairs[0])
    row_pitch, pixel_pitch = rows.pitch * itemsize, depth * itemsize
    taps = [tap * product.dilation[1] * pixel_pitch for tap in range(runs // product.window[0])]
    offsets = Grid(product.window[0], product.dilation[0] * row_pitch, taps, ceil_div(length, dot.depth), dot.nbytes)
    staging = Staging(rows, offsets, row_pitch, product.stride[1] * pixel_pitch)
    panels = tiling.panels(data, starts, product, 0 if pairs is None else tiling.panel_count)
    return [*kernels, *tiled_kernels(product, tiling, replace(panels, further=further), staging, context)]
