"""Resize in every mode, from tables of the taps along each axis."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open
from neurun_py.kernels.epilogue import Epilogue, build_epilogue, channel_epilogue_nodes
from neurun_py.kernels.geometry import lanes_within
from neurun_py.kernels.rule import Context, Rule, memory_seconds, needs_float32
from neurun_py.semantics.resampling import resize_taps, tap_count, tap_index, tap_weight
from neurun_py.simd import (
    Kernel,
    Pointer,
    Vector,
    computed_table,
    convert,
    fma,
    load,
    parameters,
    routine,
    share,
    static,
    store,
    unrolled,
    zeros,
)


@parameters
class Taps:
    count: int
    offsets: Pointer | None  # [outputs, count], in floats of the input
    weights: Pointer | None
    # Without tables, each input is repeated 2 ** shift times. That spares making them for each new size.
    shift: int = 0
    pitch: int = 0


@parameters
class ResizeKernel(Kernel):
    unrolled_taps: int = static()  # 1 for nearest, 2 for linear, and 0 where loops count them
    lanes: int = static()
    epilogue: Epilogue
    x: Pointer
    y: Pointer
    rows: Taps
    columns: Taps
    images: int
    image_size: int
    height: int  # of the output
    width: int
    channels: int

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.images * self.height, worker, workers)
        for position in range(first, last):
            image, row = self.x + position // self.height * self.image_size, position % self.height
            down = _read_taps(self, self.rows, row)
            for column in range(self.width):
                across = _read_taps(self, self.columns, column)
                for start in range(0, self.channels, self.lanes):
                    channel = min(start, self.channels - self.lanes)
                    if self.unrolled_taps:
                        value = _blend(self, image + channel, down, across)
                    else:
                        value = _blend_many(self, image + channel, row, column)
                    _finish(self, value, position * self.width + column, channel)


@unrolled
def _tap(taps: Taps, number: Any) -> tuple[Any, Any]:
    if taps.offsets is None or taps.weights is None:
        return (number >> taps.shift) * taps.pitch, convert(1, np.float32)
    return taps.offsets[number], taps.weights[number]


@unrolled
def _read_taps(kernel: ResizeKernel, taps: Taps, output: Any) -> list[tuple[Any, Any]]:
    count = max(1, kernel.unrolled_taps)
    return [_tap(taps, output * count + tap) for tap in range(count)]


@unrolled
def _blend(kernel: ResizeKernel, source: Pointer, down: Sequence[Any], across: Sequence[Any]) -> Vector:
    def mix(taps: Sequence[Any], values: Sequence[Vector]) -> Vector:
        return values[0] if len(taps) == 1 else fma(values[1], taps[1][1], values[0] * taps[0][1])

    lines = [[load(source + row + column, kernel.lanes) for column, _ in across] for row, _ in down]
    return mix(down, [mix(across, line) for line in lines])


@routine
def _blend_many(kernel: ResizeKernel, source: Pointer, row: int, column: int) -> Vector:
    rows, columns = kernel.rows, kernel.columns
    total = zeros(kernel.lanes)
    for down in range(row * rows.count, (row + 1) * rows.count):
        line = zeros(kernel.lanes)
        for across in range(column * columns.count, (column + 1) * columns.count):
            pixel = load(source + _tap(rows, down)[0] + _tap(columns, across)[0], kernel.lanes)
            line = fma(pixel, _tap(columns, across)[1], line)
        total = fma(line, _tap(rows, down)[1], total)
    return total


@unrolled
def _finish(kernel: ResizeKernel, value: Vector, pixel: Any, channel: Any) -> None:
    store(kernel.y + pixel * kernel.channels + channel, kernel.epilogue.interleaved(value, pixel, channel))


def _offset(output: Any, tap: Any, op: ops.Resize, axis: int, extent: int, pitch: int) -> Any:
    return tap_index(output, tap, op, axis, extent) * pitch


def _repeats(op: ops.Resize, axis: int, extent: int, times: int) -> bool:
    """Whether each input is just taken so many times. With a power of two, positions are exact and have that period."""
    if op.mode != "nearest" or op.coordinates == "align_corners" or is_open(times) or times.bit_count() != 1:
        return False
    if times * extent != op.size[axis] or (op.scales and op.scales[axis] != times):
        return False
    indices, _ = resize_taps(replace(op, size=(4 * times, 4 * times), scales=None), axis, 4)
    return indices.ravel().tolist() == [index // times for index in range(4 * times)]


def _taps(op: ops.Resize, axis: int, extent: int, pitch: int) -> Taps:
    times = op.size[axis] // extent
    if _repeats(op, axis, extent, times):
        return Taps(count=1, offsets=None, weights=None, shift=times.bit_length() - 1, pitch=pitch)
    shape = op.size[axis], tap_count(op, axis, extent)
    offsets = computed_table(_offset, shape, np.int64, op, axis, extent, pitch)
    return Taps(
        count=shape[1], offsets=offsets, weights=computed_table(tap_weight, shape, np.float32, op, axis, extent)
    )


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, op = nodes[0], nodes[0].op
    assert isinstance(op, ops.Resize)
    images, height, width, channels = node.inputs[0].shape
    rows, columns = _taps(op, 0, height, width * channels), _taps(op, 1, width, channels)
    epilogue, result = build_epilogue(nodes, -1, context.weights)
    kernel = ResizeKernel(
        parts=context.parts(memory_seconds(node), images * op.size[0]),
        unrolled_taps={"nearest": 1, "linear": 0 if op.antialias else 2, "cubic": 0}[op.mode],
        lanes=lanes_within(channels),
        epilogue=epilogue,
        x=context.weights.address(node.inputs[0]),
        y=buffer(result),
        rows=rows,
        columns=columns,
        images=images,
        image_size=height * width * channels,
        height=op.size[0],
        width=op.size[1],
        channels=channels,
    )
    return CompiledStep([kernel])


RULES = (
    Rule(operations=(ops.Resize,), refusal=needs_float32, extend=channel_epilogue_nodes, build=_build, priority=1),
)
