"""Max, average and L2 pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.kernels.epilogue import Epilogue, build_epilogue, channel_epilogue_nodes
from neurun_py.kernels.functions import greater_of
from neurun_py.kernels.geometry import lanes_within
from neurun_py.kernels.rule import MACS_PER_SECOND, Context, Rule, memory_seconds
from neurun_py.semantics.pooling import axis_count
from neurun_py.simd import (
    Kernel,
    Pointer,
    Vector,
    ceil_div,
    computed_table,
    fma,
    load,
    parameters,
    routine,
    share,
    splat,
    sqrt,
    static,
    store,
    unrolled,
)

MOST_VECTORS = 4


@parameters
class PoolAxis:
    extent: int  # of the input
    pitch: int
    stride: int
    dilation: int
    reach: int  # from the first tap to past the last
    padding: int
    counts: Pointer  # this axis's factor of each window's divisor; None for a maximum


@routine
def _span(axis: PoolAxis, place: int) -> tuple[int, int]:
    """The offsets in the input of a window's first tap, and past its last."""
    start = place * axis.stride - axis.padding
    stop = min(start + axis.reach, axis.extent)
    if start < 0:
        start += ceil_div(-start, axis.dilation) * axis.dilation
    return start * axis.pitch, stop * axis.pitch


@parameters
class PoolKernel(Kernel):
    kind: type[ops.Pooling] = static()
    lanes: int = static()
    vectors: int = static()
    epilogue: Epilogue
    x: Pointer
    y: Pointer
    rows: PoolAxis
    columns: PoolAxis
    images: int
    image_size: int
    height: int  # of the output
    width: int
    channels: int

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.images * self.height, worker, workers)
        for position in range(first, last):
            row = position % self.height
            image = self.x + position // self.height * self.image_size
            top, bottom = _span(self.rows, row)
            for column in range(self.width):
                left, right = _span(self.columns, column)
                for start in range(0, self.channels, self.vectors * self.lanes):
                    channel = min(start, self.channels - self.vectors * self.lanes)
                    totals = _initial(self)
                    down = top
                    while down < bottom:
                        across = left
                        while across < right:
                            totals = _take_in(self, totals, image + down + across + channel)
                            across += self.columns.dilation * self.columns.pitch
                        down += self.rows.dilation * self.rows.pitch
                    _finish(self, totals, row, column, position * self.width + column, channel)


@unrolled
def _initial(pool: PoolKernel) -> list[Vector]:
    return [splat(-math.inf if pool.kind is ops.MaxPool2D else 0.0, pool.lanes)] * pool.vectors


@unrolled
def _take_in(pool: PoolKernel, totals: Sequence[Vector], pixel: Pointer) -> list[Vector]:
    combine = {
        ops.MaxPool2D: greater_of,
        ops.AveragePool2D: lambda total, value: total + value,
        ops.L2Pool2D: lambda total, value: fma(value, value, total),
    }[pool.kind]
    return [combine(total, load(pixel + number * pool.lanes, pool.lanes)) for number, total in enumerate(totals)]


@unrolled
def _finish(pool: PoolKernel, totals: Sequence[Vector], row: Any, column: Any, pixel: Any, first: Any) -> None:
    for number, total in enumerate(totals):
        channel = first + number * pool.lanes
        value = total if pool.kind is ops.MaxPool2D else total / (pool.rows.counts[row] * pool.columns.counts[column])
        value = sqrt(value) if pool.kind is ops.L2Pool2D else value
        store(pool.y + pixel * pool.channels + channel, pool.epilogue.interleaved(value, pixel, channel))


def vector_run(channels: int) -> tuple[int, int]:
    """The lanes and the count of vectors that cover the channels in the fewest steps."""
    lanes = lanes_within(channels)
    counts = range(min(MOST_VECTORS, channels // lanes), 0, -1)
    return lanes, min(counts, key=lambda count: ceil_div(channels, count * lanes) * (count + 2))


def _axis(op: ops.Pooling, axis: int, extent: int, size: int, pitch: int) -> PoolAxis:
    is_mean = not isinstance(op, ops.MaxPool2D)
    return PoolAxis(
        extent=extent,
        pitch=pitch,
        stride=op.stride[axis],
        dilation=op.dilation[axis],
        reach=(op.window[axis] - 1) * op.dilation[axis] + 1,
        padding=op.padding[2 * axis],
        counts=computed_table(axis_count, (size,), np.float32, op, axis, extent) if is_mean else None,
    )


def _cost(node: Node, options: Options) -> float:
    assert isinstance(node.op, ops.Pooling)
    return max(memory_seconds(node), 3 * node.output.type.size * math.prod(node.op.window) / MACS_PER_SECOND)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, op = nodes[0], nodes[0].op
    assert isinstance(op, ops.Pooling)
    images, height, width, channels = node.inputs[0].shape
    _, output_height, output_width, _ = node.output.shape
    epilogue, result = build_epilogue(nodes, -1, context.weights)
    lanes, vectors = vector_run(channels)
    kernel = PoolKernel(
        parts=context.parts(_cost(node, context.options), images * output_height),
        kind=type(op),
        lanes=lanes,
        vectors=vectors,
        epilogue=epilogue,
        x=context.weights.address(node.inputs[0]),
        y=buffer(result),
        rows=_axis(op, 0, height, output_height, width * channels),
        columns=_axis(op, 1, width, output_width, channels),
        images=images,
        image_size=height * width * channels,
        height=output_height,
        width=output_width,
        channels=channels,
    )
    return CompiledStep([kernel])


RULES = (Rule(operations=(ops.Pooling,), cost=_cost, extend=channel_epilogue_nodes, build=_build, priority=1),)
