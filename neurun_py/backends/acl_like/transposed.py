"""TransposeConv2D. The outputs at one phase of the stride are a plain convolution; a last pass interleaves them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from neurun_py.backends.acl_like.convolution import convolution_kernels, convolution_seconds
from neurun_py.backends.acl_like.fusion import epilogue_of, image_epilogue_nodes
from neurun_py.backends.acl_like.geometry import Geometry, WindowAxis, row_lanes
from neurun_py.backends.acl_like.matrix import Destination, Filters, choose_tiling
from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open, larger, settled, smaller
from neurun_py.ir.symbolic.terms import select
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.matmul.packing import needs_float_layer
from neurun_py.kernels.rule import Context, Rule, memory_seconds
from neurun_py.semantics.digits import needs_finite_weights
from neurun_py.simd import (
    LANES,
    Fixed,
    Kernel,
    Pointer,
    aligned,
    ceil_div,
    computed_table,
    gather,
    load,
    parameters,
    scratch,
    share,
    shuffle,
    static,
    store_partial,
    unrolled,
)


@parameters
class Interleave(Kernel):
    lanes: int = static()
    pairs: bool = static()  # whether even and odd columns each run through one phase
    kept: int  # the lanes that are stored: fewer than all where an open row is shorter than a vector
    phases: Pointer
    y: Pointer
    bias: Pointer
    epilogue: Epilogue
    planes: int
    channels: int
    pitch: int  # between the phases of two channels
    height: int
    width: int
    row_offsets: Pointer
    column_offsets: Pointer

    def run(self, worker: int, workers: int) -> None:
        first, stop = share(self.height, worker, workers)
        for plane in range(self.planes):
            for row in range(first, stop):
                source = self.phases + (plane * self.pitch + self.row_offsets[row])
                for column in range(0, self.width, self.lanes):
                    _move(self, source, plane, row, min(column, self.width - self.kept))


@unrolled
def _move(kernel: Interleave, source: Pointer, plane: Any, row: Any, column: Any) -> None:
    lanes, size, pixel = kernel.lanes, kernel.height * kernel.width, row * kernel.width + column
    image, channel = plane // kernel.channels, plane % kernel.channels
    if kernel.pairs:
        even, odd = (load(source + kernel.column_offsets[column + parity], lanes // 2) for parity in (0, 1))
        totals = shuffle(even, odd, [lane // 2 + lane % 2 * (lanes // 2) for lane in range(lanes)])
    else:
        totals = gather(source, load(kernel.column_offsets + column, lanes))
    value = kernel.epilogue.planar(totals + kernel.bias[channel], image, channel, pixel, size)
    store_partial(kernel.y + (plane * size + pixel), value, kernel.kept)


class Phases(NamedTuple):
    """One axis. Output `i` lies at `i + crop`: `axes` has a convolution for each remainder of that by the stride."""

    axes: list[WindowAxis]
    remainders: tuple[int, ...]  # of the axes that have taps; one more axis serves all others
    size: int
    stride: int
    crop: int

    def offsets(self, phase_pitch: int, pitch: int) -> Pointer:
        """Where each output lies among the results of the phases."""
        period = smaller(self.stride, self.size)
        shape = ceil_div(larger(self.size, LANES), period), period  # a gather takes a whole vector of offsets
        last = (self.size - 1) // self.stride
        arguments = last, self.stride, self.crop, self.remainders, phase_pitch, pitch
        return computed_table(_offset, shape, np.int64, *arguments)

    @property
    def alike(self) -> bool:
        """Whether all phases read the same pixels, so that they can be more channels of one convolution."""
        return len({axis._replace(picks=range(axis.taps)) for axis in self.axes}) == 1


def _offset(
    turn: Any, step: Any, last: int, stride: int, crop: int, remainders: tuple[int, ...], phase_pitch: int, pitch: int
) -> Any:
    """Of output `turn * stride + step`."""
    place = step + crop % stride
    phase = len(remainders)
    for number, remainder in enumerate(remainders):
        phase = select(place % stride == remainder, number, phase)
    return smaller(turn, last) * pitch + (phase * phase_pitch + place // stride * pitch)


def _phases(extent: int, size: int, window: int, stride: int, dilation: int, crop: int) -> Phases:
    first = crop // stride
    count = (size - 1 + crop) // stride - first + 1
    period, used = stride // math.gcd(stride, dilation), stride if is_open(size) else min(stride, size)
    taps = [tap for tap in range(min(window, period)) if used == stride or (tap * dilation - crop) % stride < used]
    axes = [
        WindowAxis(extent, count, picks, 1, period * dilation // stride, picks[0] * dilation // stride - first)
        for picks in (range(tap, window, period)[::-1] for tap in taps)
    ]
    if len(axes) < used:
        axes.append(WindowAxis(extent, count, range(0)))
    return Phases(axes, tuple(tap * dilation % stride for tap in taps), size, stride, crop)


def _split(node: Node) -> tuple[Phases, Phases, list[list[Geometry]]]:
    """The phases of both axes, and the convolutions of all their pairs, gathered into those that run as one."""
    op: Any = settled(node.op)
    batch, *image, depth = op.nhwc(settled(node.inputs[0].shape))
    _, *size, channels = op.nhwc(settled(node.output.shape))
    rows, columns = (
        _phases(image[i], size[i], node.inputs[1].shape[1 + i], op.stride[i], op.dilation[i], op.padding[2 * i])
        for i in (0, 1)
    )
    pairs = [Geometry(batch, depth, channels, op.groups, *axes) for axes in itertools.product(rows.axes, columns.axes)]
    return rows, columns, [pairs] if rows.alike and columns.alike else [[pair] for pair in pairs]


def _joint(pairs: Sequence[Geometry]) -> Geometry:
    return pairs[0]._replace(channels=pairs[0].channels * len(pairs))


def _filters(node: Node, pairs: Sequence[Geometry]) -> Filters:
    def view(weights: np.ndarray) -> np.ndarray:
        stacked = np.stack([pair.used_taps(weights) for pair in pairs], axis=1)
        return stacked.reshape(len(weights) * len(pairs), *stacked.shape[2:])

    return Filters(node.inputs[1], tuple((pair.rows.picks, pair.columns.picks) for pair in pairs), view)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, address = nodes[0], context.weights.address
    rows, columns, runs = _split(node)
    batch, channels, height, width = node.output.shape
    plane = runs[0][0].plane
    pitch = len(rows.axes) * len(columns.axes) * plane
    phases = scratch(batch * channels * pitch, np.float32)
    kernels: list[Kernel] = []
    for number, pairs in enumerate(runs):
        geometry = _joint(pairs)
        y, no_bias = replace(phases, offset=4 * number * plane), aligned(np.zeros(geometry.channels, np.float32))
        target = Destination(y, pitch // len(pairs), no_bias, Epilogue(clamp=ops.NO_CLAMP))
        tiling = choose_tiling(geometry, density=1)
        kernels += convolution_kernels(
            geometry, tiling, address(node.inputs[0]), _filters(node, pairs), target, context
        )
    lanes = row_lanes(width)
    epilogue, result = epilogue_of(nodes, context)
    interleave = Interleave(
        lanes=lanes,
        pairs=lanes > 1 and columns.stride == 2,
        kept=Fixed(smaller(lanes, width)),
        phases=phases,
        y=buffer(result),
        bias=address(node.inputs[2]),
        epilogue=epilogue,
        planes=batch * channels,
        channels=channels,
        pitch=pitch,
        height=height,
        width=width,
        row_offsets=rows.offsets(len(columns.axes) * plane, columns.axes[0].size),
        column_offsets=columns.offsets(plane, 1),
        parts=context.parts(memory_seconds(node), height),
    )
    return CompiledStep([*kernels, interleave], method="a convolution for each phase")


def _cost(node: Node, options: Options) -> float:
    geometries = [_joint(pairs).flattened() for pairs in _split(node)[2]]
    products = sum(convolution_seconds(geometry, choose_tiling(geometry, density=1)) for geometry in geometries)
    return products + 1.5 * memory_seconds(node)


RULE = Rule(
    operations=(ops.TransposeConv2D,),
    build=_build,
    refusal=lambda node: needs_float_layer(node) or needs_finite_weights(node),
    cost=_cost,
    extend=image_epilogue_nodes,
    priority=2,
)
