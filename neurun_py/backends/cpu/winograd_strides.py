"""Strided convolutions by Winograd's method, phase by phase.

With a stride of 2, the even taps meet only even pixels, and the odd ones odd pixels. So along each axis a layer is the
sum of two of stride 1, with half the taps. Four outputs of a window of 3 take 5 + 4 products in place of 12.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun_py.backends.cpu.toom_cook import to_outputs, to_positions, weight_matrix
from neurun_py.backends.cpu.winograd import Chunks, Scheme, has_plain_weights, packed_weights
from neurun_py.backends.cpu.winograd_marks import Marker, as_bits, mark, weighed
from neurun_py.backends.cpu.winograd_transforms import OutputTransform, TileGrid
from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, ops
from neurun_py.kernels.epilogue import build_epilogue
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.kernels.matmul.planning import Gemm
from neurun_py.kernels.outliers import MOST_TAPS, TiledLayer
from neurun_py.kernels.rule import Context
from neurun_py.simd import (
    LANES,
    Pointer,
    Subkernel,
    Vector,
    aligned,
    ceil_div,
    load,
    parameters,
    static,
    store,
    unrolled,
    where,
    zeros,
)

TILE_SHAPES = ((1, 4), (2, 2), (2, 4), (4, 4))
MOST_PHASE_TAPS = 4  # more would lose digits
MOST_POSITIONS = 81  # the transforms are unrolled
TRANSFORM_MACS = 6  # for one transformed value; many are only copied


class Axis(NamedTuple):
    """A tile along one axis. Each pixel that it reads has a position, in the same phase."""

    outputs: int
    window: int
    stride: int

    @property
    def pixels(self) -> int:
        return (self.outputs - 1) * self.stride + self.window

    @property
    def phases(self) -> list[range]:
        return [range(phase, self.pixels, self.stride) for phase in range(self.stride)]

    @property
    def weights(self) -> np.ndarray:
        """[positions, taps]."""
        matrix, step = np.zeros((self.pixels, self.window)), self.stride
        for phase in range(step):
            matrix[phase::step, phase::step] = weight_matrix(self.outputs, len(range(phase, self.window, step)))
        return matrix

    def block(self, pixel: int) -> int:
        """An output whose window holds the pixel. Those of one output are weighed together."""
        return min(pixel // self.stride, self.outputs - 1)

    def summed(self, products: Sequence[Vector]) -> list[Vector]:
        phases = [to_outputs([products[position] for position in phase], self.outputs) for phase in self.phases]
        return [functools.reduce(operator.add, terms) for terms in zip(*phases, strict=True)]


@parameters
class StridedInput(Subkernel):
    axes: tuple[tuple[int, int, int], ...] = static()  # each an `Axis`
    grid: TileGrid
    marker: Marker
    padding: Pointer  # a pixel of zeros
    output_height: int
    output_width: int
    top: int
    left: int

    def run(self, x: Pointer, transformed: Pointer, first: int, last: int) -> None:
        grid = self.grid
        for tile in range(first, last):
            pixels, present, energies = _input_pixels(self, x, tile)
            target = transformed + (tile - first) * grid.tile_pitch
            for start in range(0, grid.channels, LANES):
                energies = _transform_input(self, pixels, target, min(start, grid.channels - LANES), energies)
            mark(self.marker, tile, energies, present)


@unrolled
def _input_pixels(kernel: StridedInput, x: Pointer, tile: Any) -> tuple[list[list[Pointer]], Any, list[Vector]]:
    """A tile's pixels, a bit for each block that has an output or reaches into the image, and no energy for each."""
    grid, (vertical, horizontal) = kernel.grid, map(Axis._make, kernel.axes)
    image, top, left = grid.corner(tile)
    tops, lefts = [top + n for n in range(vertical.outputs)], [left + n for n in range(horizontal.outputs)]
    columns = [lefts[0] * horizontal.stride - kernel.left + step for step in range(horizontal.pixels)]
    pixels = []
    for step in range(vertical.pixels):
        row = tops[0] * vertical.stride - kernel.top + step
        start = x + (image * grid.height + row) * grid.width * grid.channels
        width = where((row >= 0) & (row < grid.height), grid.width, 0)
        pixels.append([where((c >= 0) & (c < width), start + c * grid.channels, kernel.padding) for c in columns])
    down = [(top < kernel.output_height) | (top * vertical.stride - kernel.top < grid.height) for top in tops]
    across = [(left < kernel.output_width) | (left * horizontal.stride - kernel.left < grid.width) for left in lefts]
    exist = [row & column for row in down for column in across]
    return pixels, as_bits(exist), [zeros()] * len(exist)


@unrolled
def _transform_input(
    kernel: StridedInput, pixels: Sequence[Sequence[Pointer]], target: Pointer, channel: Any, energies: Any
) -> list[Vector]:
    vertical, horizontal = map(Axis._make, kernel.axes)
    energies = list(energies)
    for rows, columns in itertools.product(vertical.phases, horizontal.phases):
        lines = []
        for column in columns:
            values = [load(pixels[row][column] + channel) for row in rows]
            for row, value in zip(rows, values, strict=True):
                block = vertical.block(row) * horizontal.outputs + horizontal.block(column)
                (energies[block],) = weighed(kernel.marker, [energies[block]], [[value]], channel)
            lines.append(to_positions(values, vertical.outputs))
        for row, line in zip(rows, zip(*lines, strict=True), strict=True):
            for column, value in zip(columns, to_positions(line, horizontal.outputs), strict=True):
                store(target + channel + (row * horizontal.pixels + column) * kernel.grid.position_pitch, value)
    return energies


def _outputs(axes: Any, read: Callable[[int], Vector], bias: Vector) -> Iterable[Sequence[Vector]]:
    vertical, horizontal = map(Axis._make, axes)
    places = np.arange(vertical.pixels * horizontal.pixels).reshape(vertical.pixels, -1).T.tolist()
    lines = [vertical.summed(list(map(read, line))) for line in places]
    return ([value + bias for value in horizontal.summed(line)] for line in reversed(list(zip(*lines, strict=True))))


def strided_schemes(node: Node) -> list[Scheme]:
    op, (channels, *window, depth) = node.op, node.inputs[1].shape
    if not (isinstance(op, ops.Conv2D) and has_plain_weights(node)) or op.stride == (1, 1) or op.dilation != (1, 1):
        return []
    fits = all(stride <= size <= MOST_PHASE_TAPS * stride for size, stride in zip(window, op.stride, strict=True))
    if not fits or window[0] * window[1] > MOST_TAPS:
        return []
    (images, height, width, _), schemes = node.output.shape, []
    for shape in TILE_SHAPES:
        vertical, horizontal = map(Axis, shape, window, op.stride)
        # A single row of outputs saves nothing down the columns.
        if (shape[0] == 1) == (window[0] == 1) and (positions := vertical.pixels * horizontal.pixels) <= MOST_POSITIONS:
            gemm = Gemm(images * ceil_div(height, shape[0]) * ceil_div(width, shape[1]), channels, depth)
            name = f"F({shape[0]}x{shape[1]}, {window[0]}x{window[1]}) by phases"
            build = functools.partial(_build, vertical, horizontal)
            schemes.append(Scheme(name, positions, gemm, build, transform_macs=TRANSFORM_MACS))
    return schemes


def _build(vertical: Axis, horizontal: Axis, scheme: Scheme, nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, chunks = nodes[0], Chunks(scheme, nodes[0], context)
    assert isinstance(node.op, ops.Conv2D)
    (x, weights, bias), (top, _, left, _) = node.inputs, node.op.padding
    (_, height, width, depth), (_, output_height, output_width, channels) = x.shape, node.output.shape
    (before, after), axes = chunks.grids(node, vertical.outputs, horizontal.outputs), (vertical[:], horizontal[:])
    epilogue, result = build_epilogue(nodes, -1, context.weights)
    transforms = (
        StridedInput(
            axes=axes,
            grid=before,
            marker=chunks.marker,
            padding=aligned(np.zeros(depth, np.float32)),
            output_height=output_height,
            output_width=output_width,
            top=top,
            left=left,
        ),
        OutputTransform(
            outputs=_outputs, method=axes, tiling=after, bias=context.weights.address(bias), epilogue=epilogue
        ),
    )
    transform = np.kron(vertical.weights, horizontal.weights).astype(np.float32)
    recipe = "winograd by phases", tuple(vertical), tuple(horizontal), scheme.gemm.tile.panel_columns
    packed = Packer(context).floats(recipe, functools.partial(packed_weights, scheme, transform), weights)
    layer = TiledLayer(
        down=after.down,
        across=after.across,
        tile_height=vertical.outputs,
        tile_width=horizontal.outputs,
        window_height=vertical.window,
        window_width=horizontal.window,
        depth=depth,
        input_width=width,
        input_plane=height * width,
        before=top * width,
        left=left,
        pixel_pitch=depth,
        channel_pitch=1,
        channels=channels,
        output_width=output_width,
        output_plane=output_height * output_width,
        stride_down=vertical.stride,
        stride_across=horizontal.stride,
    )
    return chunks.step(transforms, chunks.plain(layer, packed, transform, epilogue, buffer(result)), None)
