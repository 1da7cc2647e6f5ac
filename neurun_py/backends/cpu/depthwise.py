"""Depthwise convolution: a run of pixels along a row, for one vector of channels at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open, least, reaches, typical
from neurun_py.kernels.epilogue import Epilogue, with_sizes
from neurun_py.kernels.geometry import lanes_within
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.kernels.rule import BYTES_PER_SECOND, MACS_PER_SECOND, STEP_SECONDS
from neurun_py.simd import (
    LANES,
    Fixed,
    Pointer,
    Subkernel,
    Vector,
    aligned,
    ceil_div,
    fma,
    keep_order,
    load,
    local,
    parameters,
    routine,
    static,
    store,
    unrolled,
    where,
)

TALLEST_WINDOW = 32
WIDEST_WINDOW = 9
# From this size on, a layer gains enough from constant offsets to get a kernel of its own.
LEAST_FIXED_OUTPUTS = 16_000
RUN_LENGTHS = (8, 7, 6, 5, 4, 3, 2, 1)


@parameters
class DepthwiseRows(Subkernel):
    lanes: int = static()
    pixels: int = static()  # in a run
    may_be_short: bool = static()  # an open row may be shorter than a run
    taps: int = static()  # across
    stride: int = static()
    dilation: int = static()
    margin: int = static()  # no more columns than this are padding on either side
    epilogue: Epilogue
    weights: Pointer  # [vectors, window height, taps, lanes]
    bias: Pointer
    padding: Pointer  # a vector of zeros
    channels: int
    height: int
    width: int
    output_height: int
    output_width: int
    window_height: int
    row_stride: int
    row_dilation: int
    top: int
    left: int

    def run(self, x: Pointer, y: Pointer, image: int, first: int, last: int, ring: int) -> None:
        """Output rows `first` to `last` of an image, whose input row `r` is row `r % ring` at `x`."""
        row_offsets = local(TALLEST_WINDOW, np.int64)
        for row in range(first, last):
            rows = skipped = 0 * row  # a literal would have `_sweep_row` compiled for it too
            for tap in range(self.window_height):
                source = row * self.row_stride + tap * self.row_dilation - self.top
                if source < 0:
                    skipped += 1
                elif source < self.height:
                    row_offsets[rows] = source % ring * self.width * self.channels
                    rows += 1
            row_pixel = (image * self.output_height + row) * self.output_width
            weights = self.weights + skipped * self.lanes * self.taps
            if self.may_be_short and self.output_width < self.pixels:
                _sweep_row(self, 1, x, y, row_offsets, rows, weights, row_pixel)
            else:
                _sweep_row(self, self.pixels, x, y, row_offsets, rows, weights, row_pixel)


@routine
def _sweep_row(
    kernel: DepthwiseRows, pixels: int, x: Pointer, y: Pointer, offsets: Pointer, rows: int, taps: Pointer, first: int
) -> None:
    for start in range(0, kernel.output_width, pixels):
        # The last run, like the last vector, overlaps the one before.
        column = min(start, kernel.output_width - pixels)
        left = column * kernel.stride - kernel.left
        for vector in range(0, kernel.channels, kernel.lanes):
            channel = min(vector, kernel.channels - kernel.lanes)
            weights = taps + vector * kernel.window_height * kernel.taps
            totals = _initial(kernel, pixels, channel)
            for tap in range(rows):
                totals = _add_row(kernel, totals, x + offsets[tap] + channel, left, weights)
                weights += kernel.taps * kernel.lanes
            _finish(kernel, totals, y, first + column, channel)


@unrolled
def _initial(kernel: DepthwiseRows, pixels: int, channel: Any) -> list[Vector]:
    return [load(kernel.bias + channel, kernel.lanes)] * pixels


@unrolled
def _add_row(
    kernel: DepthwiseRows, totals: Sequence[Vector], row: Pointer, left: Any, weights: Pointer
) -> list[Vector]:
    """Each input is loaded once, and added to every total that it belongs to."""
    totals = list(totals)
    taps = [load(weights + tap * kernel.lanes, kernel.lanes) for tap in range(kernel.taps)]
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel, tap in np.ndindex(len(totals), kernel.taps):
        uses.setdefault(pixel * kernel.stride + tap * kernel.dilation, []).append((pixel, tap))
    row += left * kernel.channels
    for column in sorted(uses):
        source = row + column * kernel.channels
        if column < kernel.margin:
            source = where(left + column < 0, kernel.padding, source)
        if column > max(uses) - kernel.margin:
            source = where(left + column >= kernel.width, kernel.padding, source)
        value = load(source, kernel.lanes)
        for pixel, tap in uses[column]:
            totals[pixel] = fma(value, taps[tap], totals[pixel])
        keep_order()
    return totals


@unrolled
def _finish(kernel: DepthwiseRows, totals: Sequence[Vector], y: Pointer, first: Any, channel: Any) -> None:
    for number, total in enumerate(totals):
        pixel = first + number
        store(y + pixel * kernel.channels + channel, kernel.epilogue.interleaved(total, pixel, channel))


def has_row_kernel(node: Node) -> bool:
    """Whether `DepthwiseRows` takes the node. If not, it runs as a grouped convolution."""
    _, height, width, channels = node.inputs[1].shape
    small = height <= TALLEST_WINDOW and width <= WIDEST_WINDOW
    return isinstance(node.op, ops.DepthwiseConv2D) and small and channels == node.inputs[0].shape[3]


def _run_length(width: int) -> int:
    if is_open(width):
        return RUN_LENGTHS[0] if typical(width) >= 2 * RUN_LENGTHS[0] else RUN_LENGTHS[2]
    return min((n for n in RUN_LENGTHS if n <= width), key=lambda n: ceil_div(width, n) * (n + 2))


def depthwise_seconds(node: Node) -> float:
    batch, height, width, channels = node.output.shape
    run, (_, rows, taps, _) = _run_length(width), node.inputs[1].shape
    rows = min(rows, typical(node.inputs[0].shape[1]))  # those that are padding are skipped
    lanes = ceil_div(channels, lanes_within(channels)) * LANES
    work = batch * height * ceil_div(width, run) * lanes * (run * (rows * taps + 2) + 4 * rows)
    traffic = node.inputs[0].type.nbytes + node.output.type.nbytes
    return STEP_SECONDS + max(work / MACS_PER_SECOND, traffic / BYTES_PER_SECOND / 2)


def depthwise_rows(node: Node, epilogue: Epilogue, packer: Packer) -> DepthwiseRows:
    op, (x, weights, bias) = node.op, node.inputs
    assert isinstance(op, ops.DepthwiseConv2D)
    _, height, width, channels = x.shape
    _, window_height, taps, _ = weights.shape
    lanes, pixels = lanes_within(channels), _run_length(node.output.shape[2])
    size = Fixed if typical(node.output.type.size) >= LEAST_FIXED_OUTPUTS else int

    def margin(padding: int) -> int:
        most = min(-least(-padding), (taps - 1) * op.dilation[1])
        return most if is_open(padding) and padding <= most else int(padding)

    def pack(data: np.ndarray) -> np.ndarray:
        starts = np.minimum(np.arange(0, channels, lanes), channels - lanes)
        return data[0][:, :, starts[:, None] + np.arange(lanes)].transpose(2, 0, 1, 3)

    return DepthwiseRows(
        lanes=lanes,
        pixels=pixels,
        may_be_short=not reaches(node.output.shape[2], pixels),
        taps=taps,
        stride=op.stride[1],
        dilation=op.dilation[1],
        margin=max(*map(margin, op.padding[2:]), taps // 2),
        epilogue=with_sizes(epilogue, size),
        weights=packer.floats("depthwise vectors", pack, weights),
        bias=packer.context.weights.address(bias),
        padding=ZERO_VECTOR,
        channels=size(channels),
        height=height,
        width=width,
        output_height=node.output.shape[1],
        output_width=node.output.shape[2],
        window_height=window_height,
        row_stride=op.stride[0],
        row_dilation=op.dilation[0],
        top=op.padding[0],
        left=op.padding[2],
    )


ZERO_VECTOR = aligned(np.zeros(LANES, np.float32))
