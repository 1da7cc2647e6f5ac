"""RoiAlign, with the channels of a pixel in the lanes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.executable import limits
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import divides
from neurun_py.ir.tensor import FLOAT32, INT64
from neurun_py.kernels.functions import greater_of
from neurun_py.kernels.rule import CYCLE, STEP_SECONDS, Context, Rule
from neurun_py.semantics.roi_align import BAD_REGION
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    absolute,
    aligned,
    ceil,
    convert,
    fma,
    load,
    maximum,
    minimum,
    parameters,
    routine,
    share,
    splat,
    static,
    store_partial,
    unrolled,
    where,
)

_MOST_VECTORS = 8
_ZEROS = aligned(np.zeros(_MOST_VECTORS * LANES, FLOAT32))
_FARTHEST = float(limits.WINDOW_EXTENT)
# Along one axis of a region: where it starts, the length of a bin, and the samples in a bin.
Grid = tuple[Any, Any, Any]


@unrolled
def _sides(kernel: "PoolRegions", region: Any) -> tuple[Any, list[Any]]:
    """Whether the region is valid, and its sides in pixels."""
    shift = where(kernel.half_pixel != 0, 0.5, 0.0)
    sides = [kernel.regions[4 * region + side] * kernel.scale - shift for side in range(4)]
    is_valid = (kernel.images[region] >= 0) & (kernel.images[region] < kernel.batch)
    for side in sides:
        is_valid = is_valid & (absolute(side) <= _FARTHEST)
    return is_valid, sides


@unrolled
def _grid(kernel: "PoolRegions", low: Any, high: Any, bins: Any) -> Grid:
    step = where(kernel.half_pixel != 0, high - low, maximum(high - low, 1.0)) / bins
    return low, step, where(kernel.samples > 0, kernel.samples, maximum(convert(ceil(step), INT64), 0))


@unrolled
def _place(grid: Grid, index: Any, sample: Any) -> Any:
    start, step, count = grid
    return start + step * index + (convert(sample, FLOAT32) + 0.5) * step / count


@routine
def _near_image(grid: Grid, index: int, extent: int) -> tuple[int, int]:
    """The range of a bin's samples that count. The others are 0."""
    first, last = 0, grid[2]
    while first < last and not -1 <= _place(grid, index, first) <= extent:
        first += 1
    while first < last and not -1 <= _place(grid, index, last - 1) <= extent:
        last -= 1
    return first, last


@unrolled
def _taps(place: Any, extent: Any, pitch: Any) -> list[tuple[Any, Any]]:
    """The offsets and the weights of the two pixels around a place."""
    place = minimum(maximum(place, 0.0), convert(extent - 1, FLOAT32))
    first = minimum(convert(place, INT64), extent - 1)
    return [(first * pitch, 1.0 - (place - first)), (minimum(first + 1, extent - 1) * pitch, place - first)]


@unrolled
def _start(kernel: "PoolRegions", is_whole: Any) -> list[Vector]:
    return [splat(where(is_whole, -math.inf, 0.0) if kernel.largest else 0.0)] * kernel.vectors


@unrolled
def _pooled(kernel: "PoolRegions", totals: Sequence[Vector], x: Pointer, rows: Any, columns: Any) -> Sequence[Vector]:
    for row, row_weight in rows:
        for column, column_weight in columns:
            weight = row_weight * column_weight
            # A pixel of weight 0 takes no part, even if it is not finite.
            source = where(weight == 0, kernel.zeros, x + (row + column))
            pairs = [(total, load(source + number * LANES)) for number, total in enumerate(totals)]
            totals = [greater_of(total, p * weight) if kernel.largest else fma(p, weight, total) for total, p in pairs]
    return totals


@unrolled
def _finish(kernel: "PoolRegions", y: Pointer, totals: Sequence[Vector], samples: Any, channels: Any) -> None:
    for number, total in enumerate(totals):
        store_partial(y + number * LANES, total if kernel.largest else total / samples, channels - number * LANES)


@parameters
class PoolRegions(Kernel):
    x: Pointer
    regions: Pointer
    images: Pointer
    y: Pointer
    zeros: Pointer  # for `vectors` of channels
    batch: int
    height: int
    width: int
    channels: int
    count: int
    rows: int
    columns: int
    samples: int
    scale: float
    half_pixel: bool
    largest: bool = static()
    vectors: int = static()  # of channels at a time

    def run(self, worker: int, workers: int) -> int:
        first, last = share(self.count * self.rows, worker, workers)
        for line in range(first, last):
            region, row = line // self.rows, line % self.rows
            is_valid, (left, top, right, bottom) = _sides(self, region)
            if not is_valid:
                return 1
            image = self.x + self.images[region] * self.height * self.width * self.channels
            down, across = _grid(self, top, bottom, self.rows), _grid(self, left, right, self.columns)
            highest, lowest = _near_image(down, row, self.height)
            samples = max(down[2] * across[2], 1)
            for column in range(self.columns):
                leftmost, rightmost = _near_image(across, column, self.width)
                y = self.y + (line * self.columns + column) * self.channels
                for channel in range(0, self.channels, self.vectors * LANES):
                    totals = _start(self, (lowest - highest) * (rightmost - leftmost) == samples)
                    for v in range(highest, lowest):
                        rows = _taps(_place(down, row, v), self.height, self.width * self.channels)
                        for u in range(leftmost, rightmost):
                            columns = _taps(_place(across, column, u), self.width, self.channels)
                            totals = _pooled(self, totals, image + channel, rows, columns)
                    _finish(self, y + channel, totals, samples, self.channels - channel)
        return 0


def _cost(node: Node, options: Options) -> float:
    assert isinstance(node.op, ops.RoiAlign)
    return STEP_SECONDS + 8 * CYCLE / LANES * (node.op.samples or 2) ** 2 * node.output.type.size


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), op = nodes, nodes[0].op
    assert isinstance(op, ops.RoiAlign)
    x, regions, images = map(context.weights.address, node.inputs)
    (batch, height, width, channels), count = node.inputs[0].shape, node.output.shape[0]
    kernel = PoolRegions(
        x=x,
        regions=regions,
        images=images,
        y=buffer(node.output),
        zeros=_ZEROS,
        batch=batch,
        height=height,
        width=width,
        channels=channels,
        count=count,
        rows=op.size[0],
        columns=op.size[1],
        samples=op.samples,
        scale=float(op.scale),
        half_pixel=op.half_pixel,
        largest=op.largest,
        vectors=_MOST_VECTORS if divides(_MOST_VECTORS * LANES, channels) else 2 if divides(2 * LANES, channels) else 1,
        parts=context.parts(_cost(node, context.options), count * op.size[0]),
    )
    return CompiledStep([kernel], failure=BAD_REGION)


def _refusal(node: Node) -> str | None:
    return None if node.output.dtype == FLOAT32 else f"it has no RoiAlign on {node.output.dtype}"


RULES = (Rule(operations=(ops.RoiAlign,), build=_build, refusal=_refusal, cost=_cost),)
