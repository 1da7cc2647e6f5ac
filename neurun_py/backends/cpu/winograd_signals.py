"""Convolutions along one axis by Winograd's method, with any window and dilation, and transposed ones.

A tile is four outputs that lie a dilation apart. A long window is cut into pieces of four taps: the second piece reads
what the next tile has transformed anyway, so it only deepens the product. A transposed convolution is an ordinary one
with a set of channels for each phase of its stride.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun_py.backends.cpu.toom_cook import to_outputs, to_positions, weight_matrix
from neurun_py.backends.cpu.winograd import Chunks, Scheme, has_plain_weights, packed_weights
from neurun_py.backends.cpu.winograd_marks import Marker, as_bits, mark, weighed
from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open
from neurun_py.kernels.epilogue import Epilogue, build_epilogue
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.kernels.matmul.planning import Gemm
from neurun_py.kernels.outliers import TiledLayer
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
    when,
    where,
    zeros,
)

OUTPUTS = 4
MOST_TAPS = 5  # in one piece, which then has 8 positions. More would lose digits.
TRANSFORM_MACS = 4  # for one transformed value


@parameters
class SignalGrid:
    taps: int = static()  # in a piece
    rows: int
    row_tiles: int
    width: int
    channels: int
    dilation: int
    shift: int  # the input's padding, or what is cropped from the output
    tile_pitch: int  # in the transformed buffer
    position_pitch: int

    def start(self, tile: Any) -> tuple[Any, Any]:
        """A tile's row, and the place in it of its first output."""
        number = tile % self.row_tiles
        return tile // self.row_tiles, number // self.dilation * (OUTPUTS - 1) * self.dilation + number


@parameters
class SignalInput(Subkernel):
    grid: SignalGrid
    marker: Marker
    padding: Pointer  # a pixel of zeros
    further: int  # the tiles after the last that the product reads

    def run(self, x: Pointer, transformed: Pointer, first: int, last: int) -> None:
        grid = self.grid
        for tile in range(first, last + self.further):
            pixels, present = _input_pixels(self, x, tile)
            target = transformed + (tile - first) * grid.tile_pitch
            energies = _no_energies(pixels)
            for start in range(0, grid.channels, LANES):
                energies = _transform_input(self, pixels, target, min(start, grid.channels - LANES), energies)
            mark(self.marker, tile, energies, present)


@unrolled
def _input_pixels(kernel: SignalInput, x: Pointer, tile: Any) -> tuple[list[Pointer], Any]:
    """A tile's pixels, and a bit for each that is no padding."""
    grid = kernel.grid
    row, place = grid.start(tile)
    columns = [place - grid.shift + step * grid.dilation for step in range(OUTPUTS + grid.taps - 1)]
    width = where(row < grid.rows, grid.width, 0)
    insides = [(column >= 0) & (column < width) for column in columns]
    pairs = zip(columns, insides, strict=True)
    pixels = [where(inside, x + (row * width + column) * grid.channels, kernel.padding) for column, inside in pairs]
    return pixels, as_bits(insides)


@unrolled
def _no_energies(pixels: Sequence[Pointer]) -> list[Vector]:
    """Each pixel is a block, since the last piece of a window may be that short."""
    return [zeros()] * len(pixels)


@unrolled
def _transform_input(
    kernel: SignalInput, pixels: Sequence[Pointer], target: Pointer, channel: Any, energies: Any
) -> list[Vector]:
    grid = kernel.grid
    values = [load(pixel + channel) for pixel in pixels]
    for position, value in enumerate(to_positions(values, OUTPUTS)):
        store(target + channel + position * grid.position_pitch, value)
    return weighed(kernel.marker, energies, [[value] for value in values], channel)


@parameters
class SignalOutput(Subkernel):
    grid: SignalGrid
    phases: int
    bias: Pointer
    epilogue: Epilogue

    def run(self, transformed: Pointer, y: Pointer, first: int, last: int) -> None:
        grid = self.grid
        for tile in range(first, last):
            row, place = _start(grid, tile)
            for phase in range(self.phases):
                source = transformed + ((tile - first) * grid.tile_pitch + phase * grid.channels)
                column = place * self.phases + phase - grid.shift
                for start in range(0, grid.channels, LANES):
                    _transform_output(self, source, y, row, column, min(start, grid.channels - LANES))


@unrolled
def _start(grid: SignalGrid, tile: Any) -> tuple[Any, Any]:
    return grid.start(tile)


@unrolled
def _transform_output(kernel: SignalOutput, source: Pointer, y: Pointer, row: Any, first: Any, channel: Any) -> None:
    grid = kernel.grid
    values = [load(source + channel + position * grid.position_pitch) for position in range(OUTPUTS + grid.taps - 1)]
    bias = load(kernel.bias + channel)
    for step, value in enumerate(to_outputs(values, OUTPUTS)):
        column = first + step * grid.dilation * kernel.phases
        with when((column >= 0) & (column < grid.width)):
            pixel = row * grid.width + column
            store(y + pixel * grid.channels + channel, kernel.epilogue.interleaved(value + bias, pixel, channel))


class _Layer(NamedTuple):
    window: int
    phases: int
    dilation: int
    padding: int
    crop: int

    @property
    def taps(self) -> int:
        return self.window if self.window <= MOST_TAPS else OUTPUTS

    @property
    def pieces(self) -> int:
        return ceil_div(self.window, self.taps)

    def row_tiles(self, width: int) -> int:
        """They include those that only the later pieces read."""
        places = ceil_div(width + self.crop, self.phases)
        return (ceil_div(places, OUTPUTS * self.dilation) + self.pieces - 1) * self.dilation


def _layer(node: Node) -> _Layer | None:
    op, (_, height, window, _) = node.op, node.inputs[1].shape
    assert isinstance(op, ops.Convolution)
    (_, stride), (_, dilation), (top, bottom, left, _) = op.stride, op.dilation, op.padding
    if not has_plain_weights(node) or (height, op.stride[0]) != (1, 1) or is_open((top, bottom)) or top or bottom:
        return None
    if isinstance(op, ops.Conv2D):
        return _Layer(window, 1, dilation, left, 0) if stride == 1 and window > 1 else None
    taps = ceil_div(window, stride)
    return _Layer(taps, stride, 1, taps - 1, left) if dilation == 1 and taps > 1 and left >= 0 else None


def signal_schemes(node: Node) -> list[Scheme]:
    if not (layer := _layer(node)):
        return []
    images, height, width, channels = node.output.shape
    depth = layer.pieces * node.inputs[1].shape[3]
    gemm = Gemm(images * height * layer.row_tiles(width), layer.phases * channels, depth)
    name, offsets = f"F({OUTPUTS}, {layer.taps})", tuple(range(0, layer.pieces * layer.dilation, layer.dilation))
    return [Scheme(name, OUTPUTS + layer.taps - 1, gemm, functools.partial(_build, layer), offsets, TRANSFORM_MACS)]


def _arranged(layer: _Layer, is_transposed: bool, weights: np.ndarray) -> np.ndarray:
    """[channels, 1, window, depth] as [phases * channels, taps, pieces, depth]."""
    channels, _, window, depth = weights.shape
    taps = np.pad(weights[:, 0], ((0, 0), (0, layer.window * layer.phases - window), (0, 0)))
    if is_transposed:
        taps = taps.reshape(channels, layer.window, layer.phases, depth)[:, ::-1].transpose(2, 0, 1, 3)
    taps = np.pad(taps.reshape(-1, layer.window, depth), ((0, 0), (0, -layer.window % layer.taps), (0, 0)))
    return taps.reshape(-1, layer.pieces, layer.taps, depth).swapaxes(1, 2)


def _build(layer: _Layer, scheme: Scheme, nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, chunks = nodes[0], Chunks(scheme, nodes[0], context)
    x, weights, bias = node.inputs
    is_transposed, transform = isinstance(node.op, ops.TransposeConv2D), weight_matrix(OUTPUTS, layer.taps)

    def grid(shape: Sequence[int], shift: int, pitches: dict[str, int]) -> SignalGrid:
        images, height, width, channels = shape
        sizes = {"rows": images * height, "row_tiles": layer.row_tiles(node.output.shape[2]), "width": width}
        return SignalGrid(taps=layer.taps, channels=channels, dilation=layer.dilation, shift=shift, **sizes, **pitches)

    def pack(data: np.ndarray) -> np.ndarray:
        return packed_weights(scheme, transform, _arranged(layer, is_transposed, data))

    epilogue, result = build_epilogue(nodes, -1, context.weights)
    recipe = "winograd signal", is_transposed, layer.phases, scheme.gemm.tile.panel_columns
    before, after = (
        grid(x.shape, layer.padding, chunks.input_pitches),
        grid(node.output.shape, layer.crop, chunks.output_pitches),
    )
    transforms = (
        SignalInput(
            grid=before,
            marker=chunks.marker,
            padding=aligned(np.zeros(scheme.inputs, np.float32)),
            further=scheme.offsets[-1],
        ),
        SignalOutput(grid=after, phases=layer.phases, bias=context.weights.address(bias), epilogue=epilogue),
    )
    packed = Packer(context).floats(recipe, pack, weights)
    tiled = TiledLayer(
        down=before.row_tiles // layer.dilation,
        across=layer.dilation,
        tile_height=OUTPUTS,
        tile_width=1,
        window_height=layer.window,
        window_width=1,
        depth=before.channels,
        input_width=layer.dilation,
        input_plane=before.width,
        before=layer.padding,
        left=0,
        pixel_pitch=before.channels,
        channel_pitch=1,
        channels=after.channels,
        output_width=layer.dilation,
        output_plane=after.width,
        phases=layer.phases,
        whole_phases=weights.shape[2] - (layer.window - 1) * layer.phases,
        crop=layer.crop,
    )
    return chunks.step(transforms, chunks.plain(tiled, packed, transform, epilogue, buffer(result)), None)
