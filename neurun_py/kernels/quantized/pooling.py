"""Max and average pooling of 8-bit and 16-bit images in either layout.

For each output row, a window's rows are combined into one line, then its columns within that line. Both run along
memory whatever a pixel holds. The stride is taken last.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options
from neurun_py.ir import Layout, Node, Rescale, Rounding, ops
from neurun_py.ir.graph import is_bytes
from neurun_py.ir.symbolic import formula
from neurun_py.ir.tensor import INT16
from neurun_py.kernels.quantized.encoding import (
    ByteInput,
    Encoder,
    defined_on_narrow,
    encoder_of,
    flip_of,
    source_of,
    unsigned_of,
)
from neurun_py.kernels.quantized.images import planes_of
from neurun_py.kernels.quantized.rescaling import away_from_zero
from neurun_py.kernels.quantized.sums import summing_seconds, summing_step, uniform_finish
from neurun_py.kernels.rule import INSTRUCTIONS_PER_SECOND, STEP_SECONDS, Context, Rule
from neurun_py.semantics.pooling import window_count
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    aligned,
    ceil_div,
    computed_table,
    convert,
    load,
    maximum,
    minimum,
    parameters,
    scratch,
    share,
    splat,
    static,
    store,
    store_partial,
    unrolled,
    vector_of,
    zeros,
)
from neurun_py.simd.integer import BYTES

_NO_COUNTS = aligned(np.zeros(0))


@parameters
class QuantizedPool(Kernel):
    averages: bool = static()
    lanes: int = static()
    gathers: bool = static()  # whether a vector of results runs along the pixels, or else within one
    x: ByteInput
    y: Pointer
    encoder: Encoder
    counts: Pointer  # float64: the divisor for each output pixel
    lines: Pointer  # one for each worker
    line_size: int
    planes: int
    plane_size: int
    height: int  # of the output
    width: int
    inner: int
    # In elements:
    length: int  # of an input row
    before: int  # the padding on the left
    used: int  # of a line, by the windows' first taps
    top: int  # the padding above
    window_step: int  # from one output row's window to the next
    reach: int  # from a window's first row to past its last
    row_step: int
    tap_step: int
    taps: int
    pixel_step: int

    def run(self, worker: int, workers: int) -> None:
        line = self.lines + worker * self.line_size
        first, last = share(self.planes * self.height, worker, workers)
        for position in range(first, last):
            plane, row = position // self.height * self.plane_size, position % self.height
            start = row * self.window_step - self.top
            stop = min(start + self.reach, self.plane_size)
            if start < 0:
                start += ceil_div(-start, self.row_step) * self.row_step
            for index in range(0, self.before, self.lanes):
                store(line + index, _nothing(self))
            for index in range(0, self.length, self.lanes):
                total, source = _nothing(self), start
                while source < stop:
                    total = _combined(self, total, _read(self, plane + source + index))
                    source += self.row_step
                store(line + self.before + index, total)
            for index in range(self.before + self.length, self.used + self.taps * self.tap_step, self.lanes):
                store(line + index, _nothing(self))
            for index in range(0, self.used, self.lanes):
                total = load(line + index, self.lanes)
                for tap in range(1, self.taps):
                    total = _combined(self, total, load(line + index + tap * self.tap_step, self.lanes))
                store(line + index, total)
            y, room = self.y + position * self.width * self.inner, (last - position) * self.width * self.inner
            for pixel in range(0, self.width, LANES if self.gathers else 1):
                for index in range(pixel * self.inner, (pixel + 1) * self.inner, self.lanes):
                    store_partial(y + index, _finished(self, line, row, pixel, index), room - index)


@unrolled
def _nothing(pool: QuantizedPool) -> Vector:
    return zeros(pool.lanes, pool.lines.dtype)


@unrolled
def _read(pool: QuantizedPool, offset: Any) -> Vector:
    flipped = pool.x.read(offset, pool.lanes)
    return convert(flipped, np.int32) - pool.x.zero if pool.averages else flipped


@unrolled
def _combined(pool: QuantizedPool, total: Vector, value: Vector) -> Vector:
    return total + value if pool.averages else maximum(total, value)


@unrolled
def _finished(pool: QuantizedPool, line: Pointer, row: Any, pixel: Any, index: Any) -> Vector:
    if pool.gathers:
        totals = vector_of(line[minimum(pixel + lane, pool.width - 1) * pool.pixel_step] for lane in range(LANES))
    else:
        totals = load(line + pixel * (pool.pixel_step - pool.inner) + index, pool.lanes)
    if not pool.averages:
        return pool.encoder.clamp(totals)
    first = pool.counts + row * pool.width + pixel
    counts = load(first, LANES) if pool.gathers else splat(first[0], LANES)
    means = (convert(totals, np.float64) + counts * convert(pool.x.zero - pool.x.flip, np.float64)) / counts
    return pool.encoder.encode_as([convert(away_from_zero(means), np.int32)], pool.y.dtype)


def _is_global_average(node: Node) -> bool:
    op = node.op
    whole = isinstance(op, ops.AveragePool2D) and op.window == op.nhwc(node.inputs[0].shape)[1:3]
    return whole and getattr(op, "padding", None) == ops.NO_PADDING and is_bytes(node.output)


@formula
def _reciprocal(count: int) -> float:
    """A factor that is a hair too large takes ties away from zero, and moves nothing else."""
    return (1 + 2**-40) / count


def _global_average(node: Node, op: ops.Pooling, context: Context) -> CompiledStep:
    rescale = Rescale((), (), Rounding.FLOAT64_AWAY, exact_scales=(_reciprocal(math.prod(op.window)),))
    finish = uniform_finish(rescale, node, zero=flip_of(node.output))
    return summing_step(node, (1, 2) if op.layout is Layout.NHWC else (2, 3), 0, finish, context)


def _cost(node: Node, options: Options) -> float:
    op = node.op
    assert isinstance(op, ops.Pooling)
    if _is_global_average(node):
        return summing_seconds(node, options)
    lanes = LANES if isinstance(op, ops.AveragePool2D) else BYTES // node.output.dtype.itemsize
    instructions = node.output.type.size * (6 * op.stride[1] * sum(op.window) + 24) / lanes
    return STEP_SECONDS + instructions / INSTRUCTIONS_PER_SECOND


def planar_pool_seconds(node: Node, options: Options) -> float:
    """Rows are short, and results are gathered one by one."""
    assert isinstance(node.op, ops.Pooling)
    rows = 0 if _is_global_average(node) else node.output.type.size // node.op.nhwc(node.output.shape)[2]
    return _cost(node, options) + (200 * rows + 6 * node.output.type.size) / INSTRUCTIONS_PER_SECOND


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    op, (x,), y = node.op, node.inputs, node.output
    assert isinstance(op, ops.Pooling)
    if _is_global_average(node):
        return _global_average(node, op, context)
    (planes, height, width, inner), result = planes_of(op, x.shape), planes_of(op, y.shape)
    averages, length = isinstance(op, ops.AveragePool2D), width * inner
    line_size = (width + sum(op.padding[2:]) + op.dilation[1]) * inner // 64 * 64 + 3 * 64
    parts = context.parts(_cost(node, context.options), planes * result.height)
    # With further rows, for a vector that starts in the last.
    counted = result.height + ceil_div(LANES, result.width), result.width
    kernel = QuantizedPool(
        averages=averages,
        lanes=LANES if averages else BYTES // x.dtype.itemsize,
        gathers=inner == 1,
        x=source_of(x, context.weights),
        y=unsigned_of(y, context.weights),
        encoder=encoder_of(y, op.clamp, zero=flip_of(y)),
        counts=computed_table(window_count, counted, np.float64, op, (height, width)) if averages else _NO_COUNTS,
        lines=scratch(parts * line_size, np.int32 if averages else f"u{x.dtype.itemsize}"),
        line_size=line_size,
        planes=planes,
        plane_size=height * length,
        height=result.height,
        width=result.width,
        inner=inner,
        length=length,
        before=op.padding[2] * inner,
        used=((result.width - 1) * op.stride[1] + 1) * inner,
        top=op.padding[0] * length,
        window_step=op.stride[0] * length,
        reach=((op.window[0] - 1) * op.dilation[0] + 1) * length,
        row_step=op.dilation[0] * length,
        tap_step=op.dilation[1] * inner,
        taps=op.window[1],
        pixel_step=op.stride[1] * inner,
        parts=parts,
    )
    return CompiledStep([kernel])


def _refusal(node: Node) -> str | None:
    assert isinstance(node.op, ops.Pooling)
    if isinstance(node.op, ops.MaxPool2D) and (is_bytes(node.output) or node.output.dtype == INT16):
        return None  # plain integers too
    too_large = math.prod(node.op.window) > 1 << 31 - 8 * min(node.output.dtype.itemsize, 2)  # for a total of 32 bits
    return defined_on_narrow(node) or ("it takes no window this large" if too_large else None)


RULE = Rule(operations=(ops.MaxPool2D, ops.AveragePool2D), build=_build, refusal=_refusal, cost=_cost)
