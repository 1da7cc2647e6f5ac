"""Any convolution as a product over a sliding window. Padding is made in the cache, a band of rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import formula, is_open, larger, reaches, smaller, typical
from neurun_py.ir.symbolic.terms import select
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels import budgets
from neurun_py.kernels.epilogue import Epilogue, build_epilogue
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.kernels.matmul.planning import Gemm, Layer, at_precision
from neurun_py.kernels.matmul.product import Division, PackedProduct, describe_tile, divide
from neurun_py.kernels.matmul.skipping import is_rectified
from neurun_py.kernels.rule import Context
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    call,
    ceil_div,
    load,
    minimum,
    parameters,
    routine,
    scratch,
    static,
    store,
    where,
    zeros,
)
from neurun_py.simd.kernel import whole_lines


@parameters
class WindowWalk:
    """Pixels are the places of a sliding window. A call stays within one image, and `x` is that image."""

    # Tiles do not cross from one row of places to the next, and calls take whole rows. Otherwise any run will do.
    within_rows: bool = static()
    width: int
    plane: int
    row_step: int  # in the input, in floats
    column_step: int
    first_output: int  # in the output, in pixels
    output_image_step: int
    output_row_step: int
    output_column_step: int

    def begin(self, first: Any) -> Any:
        """A pixel's column, and where its row starts in the input and in the output."""
        image, within = first // self.plane, first % self.plane
        row = within // self.width
        output = self.first_output + image * self.output_image_step + row * self.output_row_step
        return within % self.width, row * self.row_step, output

    def next_tile(self, rows: int, x: Pointer, start: Any, place: Any, last: Any) -> Any:
        column, source, output = place
        if self.within_rows:
            shifted, taken = minimum(column, self.width - rows), minimum(self.width - column, rows)
            places = [(shifted + row, source, output) for row in range(rows)]
            start, place = start + taken, self._moved(place, taken)
        else:
            places = []
            for row in range(rows):
                places.append(place)
                place = self._moved(place, where(start + row + 1 < last, 1, 0))
            start += rows
        inputs = [x + source + column * self.column_step for column, source, _ in places]
        return inputs, [output + column * self.output_column_step for column, _, output in places], start, place

    def _moved(self, place: Any, columns: Any) -> Any:
        column, source, output = place
        wraps = column + columns == self.width
        down = where(wraps, self.row_step, 0), where(wraps, self.output_row_step, 0)
        return where(wraps, 0, column + columns), source + down[0], output + down[1]


@parameters
class Convolve(Kernel):
    product: PackedProduct
    division: Division
    x: Pointer
    y: Pointer
    height: int
    row_size: int  # of the input, in floats
    width: int  # of the places that the window takes
    plane: int
    stride: int  # down the rows
    reach: int  # the rows from a window's top to its bottom
    top: int
    left: int  # in floats
    band_pixels: int
    bands: Pointer
    band_size: int  # for each thread; 0 where no padding is needed
    band_pitch: int

    def run(self, worker: int, workers: int, thread: int) -> None:
        first, last, first_panel, last_panel = divide(self.division, worker, workers)
        while first < last:
            image = first // self.plane
            stop = min(min(last, first + self.band_pixels), (image + 1) * self.plane)
            source = self.x + image * self.height * self.row_size
            if self.band_size:
                band = self.bands + thread * self.band_size
                first_row = first % self.plane // self.width * self.stride
                last_row = (stop - 1) % self.plane // self.width * self.stride + self.reach
                for row in range(first_row, last_row):
                    _pad_row(self, source, row - self.top, band + (row - first_row) * self.band_pitch)
                source = band - first_row * self.band_pitch
            call(self.product, source, self.y, first, stop, first_panel, last_panel, source, 0)
            first = stop


@routine
def _pad_row(kernel: Convolve, image: Pointer, row: int, target: Pointer) -> None:
    """Left to right in whole vectors: each part overwrites what the part before wrote in excess."""
    start = min(max(kernel.left, 0), kernel.band_pitch)
    stop = max(start, min(kernel.left + kernel.row_size, kernel.band_pitch)) if 0 <= row < kernel.height else start
    source = image + row * kernel.row_size - kernel.left
    for index in range(0, start, LANES):
        store(target + index, zeros())
    for index in range(start, stop, LANES):
        store(target + index, load(source + index))
    for index in range(stop, kernel.band_pitch, LANES):
        store(target + index, zeros())


@dataclass(frozen=True)
class Sweep:
    """A window's way over the input. Place (row, column) gives output pixel `first + row * down + column * across`."""

    image: ops.Pair
    size: ops.Pair  # the places
    window: ops.Pair
    stride: ops.Pair
    dilation: ops.Pair
    top: int  # padding, which may be negative
    left: int
    first: int
    down: int
    across: int
    image_step: int


def sweep_kernel(
    x: Pointer, y: Pointer, sweep: Sweep, layer: Layer, gemm: Gemm, epilogue: Epilogue, packer: Packer
) -> Convolve:
    """`layer` gives its weights as [channels, window height, window width, input channels of a group]."""
    height, width = sweep.image
    depth = gemm.groups * gemm.depth // (sweep.window[0] * sweep.window[1])
    reach, span = ((extent - 1) * gap + 1 for extent, gap in zip(sweep.window, sweep.dilation, strict=True))
    rows, columns = (sweep.size[0] - 1) * sweep.stride[0] + reach, (sweep.size[1] - 1) * sweep.stride[1] + span
    overhangs = sweep.top, sweep.left, larger(rows - height, 0), larger(columns - width, 0)
    padded = is_open(overhangs) or any(overhangs)
    pitch = (columns if padded else width) * depth
    # Where a window's row is contiguous, it is one segment.
    whole_rows = gemm.groups == 1 and sweep.dilation[1] == 1
    taps = np.ndindex(sweep.window[0], 1 if whole_rows else sweep.window[1])
    offsets = tuple(row * sweep.dilation[0] * pitch + column * sweep.dilation[1] * depth for row, column in taps)
    plane = sweep.size[0] * sweep.size[1]
    tile_rows = gemm.tile.rows
    across = typical(sweep.size[1])
    spare = (tile_rows / 2 if is_open(sweep.size[1]) else -across % tile_rows) / across
    # Crossing rows wastes no pixel, but finding each pixel costs about one step along the depth.
    within_rows = spare < 10 / gemm.depth / len(gemm.panel_starts) and reaches(sweep.size[1], tile_rows)
    # Workers take whole rows of that form, and a signal has only one.
    within_rows = within_rows and (packer.context.options.threads == 1 or is_open(sweep.size[0]) or sweep.size[0] > 1)
    unit = sweep.size[1] if within_rows else tile_rows
    size = gemm.size if within_rows else int
    window = WindowWalk(
        within_rows=within_rows,
        width=sweep.size[1],
        plane=plane,
        row_step=sweep.stride[0] * pitch,
        column_step=size(sweep.stride[1] * depth),
        first_output=sweep.first,
        output_image_step=sweep.image_step,
        output_row_step=sweep.down,
        output_column_step=size(sweep.across),
    )
    # Each band passes over all the weights, so it may be as large as those.
    band_bytes = max(budgets.PADDED_BAND, 4 * gemm.groups * gemm.channels * gemm.depth)
    sizes = (*sweep.size, sweep.stride[0], reach, pitch, unit, band_bytes)
    band_pixels, band_size = _bands(*sizes) if padded else (plane, 0)
    parts, division = gemm.division(packer.context, unit)
    return Convolve(
        parts=parts,
        product=layer.product(gemm, epilogue, packer, window, offsets),
        division=division,
        x=x,
        y=y,
        height=height,
        row_size=width * depth,
        width=sweep.size[1],
        plane=plane,
        stride=sweep.stride[0],
        reach=reach,
        top=sweep.top,
        left=sweep.left * depth,
        band_pixels=band_pixels,
        bands=scratch(smaller(parts, packer.context.options.threads) * band_size, FLOAT32),
        band_size=band_size,
        band_pitch=pitch,
    )


@formula
def _bands(height: int, width: int, stride: int, reach: int, pitch: int, unit: int, nbytes: int) -> tuple[int, int]:
    """The output pixels of a band, and the floats of padded input that it reads."""
    rows = smaller(height, larger(reach, nbytes // (4 * pitch * stride)))
    pixels = select(rows == height, height * width, larger(1, rows * width // unit) * unit)
    spanned_rows = smaller(height, ceil_div(pixels - 1, width) + 1)
    return pixels, whole_lines(((spanned_rows - 1) * stride + reach) * pitch + LANES)


def direct_gemm(node: Node) -> Gemm:
    assert isinstance(node.op, ops.Convolution)
    x, weights, _ = node.inputs
    channels = weights.shape[node.op.channel_axis]
    groups = node.op.groups if isinstance(node.op, ops.GroupedConvolution) else x.shape[3]
    return Gemm(node.output.type.size // channels, channels // groups, weights.type.size // channels, groups)


def build_direct(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, op = nodes[0], nodes[0].op
    assert isinstance(op, ops.Convolution)
    x, weights, bias = node.inputs
    _, height, width, _ = node.output.shape
    sweep = Sweep(
        image=(x.shape[1], x.shape[2]),
        size=(height, width),
        window=(weights.shape[1], weights.shape[2]),
        stride=op.stride,
        dilation=op.dilation,
        top=op.padding[0],
        left=op.padding[2],
        first=0,
        down=width,
        across=1,
        image_step=height * width,
    )
    packer = Packer(context)
    layer = Layer(
        weights,
        bias,
        op.channel_axis,
        lambda data: np.swapaxes(data, 0, op.channel_axis),
        rectified=is_rectified(x),
    )
    source, gemm, layer = at_precision(node, direct_gemm(node), layer, packer)
    epilogue, result = build_epilogue(nodes, -1, context.weights)
    kernel = sweep_kernel(source, buffer(result), sweep, layer, gemm, epilogue, packer)
    return CompiledStep([*packer.kernels, kernel], method=f"direct, {describe_tile(kernel.product)}")
