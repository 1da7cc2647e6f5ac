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
    Kernel,
    Pointer,
    Subkernel,
    Vector,
    aligned,
    call,
    ceil_div,
    fma,
    keep_order,
    load,
    local,
    parameters,
    routine,
    share,
    static,
    store,
    unrolled,
    where,
)

TALLEST_WINDOW = 32
# A window's row is unrolled up to this many taps. A wider one begins with a loop over pieces.
MOST_TAPS, PIECE = 9, 8
# From this size on, a layer gains enough from constant offsets to get a kernel of its own.
LEAST_FIXED_OUTPUTS = 16_000
RUN_LENGTHS = (8, 7, 6, 5, 4, 3, 2, 1)


@parameters
class DepthwiseRows(Subkernel):
    lanes: int = static()
    pixels: int = static()  # in a run
    may_be_short: bool = static()  # an open row may be shorter than a run
    taps: int = static()  # across, after the pieces
    is_wide: bool = static()
    stride: int = static()
    dilation: int = static()
    margin: int = static()  # no more columns than this are padding on either side, unless it is wide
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
    window_width: int
    row_stride: int
    row_dilation: int
    top: int
    left: int

    def run(self, x: Pointer, y: Pointer, image: int, first: int, last: int, ring: int, begin: int, end: int) -> None:
        """Output rows `first` to `last`, columns `begin` to `end`. Input row `r` is row `r % ring` at `x`."""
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
            weights = self.weights + skipped * self.lanes * self.window_width
            if self.may_be_short and self.output_width < self.pixels:
                _sweep_row(self, 1, x, y, row_offsets, rows, weights, row_pixel, begin, end)
            else:
                _sweep_row(self, self.pixels, x, y, row_offsets, rows, weights, row_pixel, begin, end)


@routine
def _sweep_row(
    kernel: DepthwiseRows,
    pixels: int,
    x: Pointer,
    y: Pointer,
    offsets: Pointer,
    rows: int,
    taps: Pointer,
    first: int,
    begin: int,
    end: int,
) -> None:
    for start in range(begin, end, pixels):
        # The last run, like the last vector, overlaps the one before.
        column = min(start, kernel.output_width - pixels)
        left = column * kernel.stride - kernel.left
        for vector in range(0, kernel.channels, kernel.lanes):
            channel = min(vector, kernel.channels - kernel.lanes)
            weights = taps + vector * kernel.window_height * kernel.window_width
            totals = _initial(kernel, pixels, channel)
            for tap in range(rows):
                row, place = x + offsets[tap] + channel, left
                if kernel.is_wide:
                    for _ in range(0, kernel.window_width - kernel.taps, PIECE):
                        totals = _add_row(kernel, totals, row, place, weights, PIECE)
                        place, weights = place + PIECE * kernel.dilation, weights + PIECE * kernel.lanes
                totals = _add_row(kernel, totals, row, place, weights, kernel.taps)
                weights += kernel.taps * kernel.lanes
            _finish(kernel, totals, y, first + column, channel)


@unrolled
def _initial(kernel: DepthwiseRows, pixels: int, channel: Any) -> list[Vector]:
    return [load(kernel.bias + channel, kernel.lanes)] * pixels


@unrolled
def _add_row(
    kernel: DepthwiseRows, totals: Sequence[Vector], row: Pointer, left: Any, weights: Pointer, count: int
) -> list[Vector]:
    """Each input is loaded once, and added to every total that it belongs to."""
    totals = list(totals)
    taps = [load(weights + tap * kernel.lanes, kernel.lanes) for tap in range(count)]
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel, tap in np.ndindex(len(totals), count):
        uses.setdefault(pixel * kernel.stride + tap * kernel.dilation, []).append((pixel, tap))
    row += left * kernel.channels
    for column in sorted(uses):
        source = row + column * kernel.channels
        if kernel.is_wide or column < kernel.margin:
            source = where(left + column < 0, kernel.padding, source)
        if kernel.is_wide or column > max(uses) - kernel.margin:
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


@parameters
class DepthwiseSignal(Kernel):
    """An image of one row, which workers divide in whole runs."""

    rows: DepthwiseRows
    x: Pointer
    y: Pointer
    images: int
    image_size: int
    height: int  # of the input
    width: int  # of the result
    pixels: int  # in a run

    def run(self, worker: int, workers: int) -> None:
        runs = max(self.width // self.pixels, 1)
        first, last = share(runs, worker, workers)
        end = self.width if last == runs else last * self.pixels
        for image in range(self.images):
            source = self.x + image * self.image_size
            call(self.rows, source, self.y, image, 0, 1, self.height, first * self.pixels, end)


def is_signal(node: Node) -> bool:
    """Whether it has too few rows for workers to share, and a long one."""
    images, height, width, _ = node.output.shape
    return not is_open(height) and typical(images) == height == 1 and typical(width) >= 4 * RUN_LENGTHS[0]


def has_row_kernel(node: Node) -> bool:
    """Whether `DepthwiseRows` takes the node. If not, it runs as a grouped convolution."""
    _, height, _, channels = node.inputs[1].shape
    return isinstance(node.op, ops.DepthwiseConv2D) and height <= TALLEST_WINDOW and channels == node.inputs[0].shape[3]


def _run_length(width: int) -> int:
    if is_open(width):
        return RUN_LENGTHS[0] if typical(width) >= 2 * RUN_LENGTHS[0] else RUN_LENGTHS[2]
    return min((n for n in RUN_LENGTHS if n <= width), key=lambda n: ceil_div(width, n) * (n + 2))


def depthwise_seconds(node: Node) -> float:
    batch, height, width, channels = node.output.shape
    run, (_, rows, taps, _) = _run_length(width), node.inputs[1].shape
    rows = min(rows, typical(node.inputs[0].shape[1]))  # those that are padding are skipped
    lanes = ceil_div(channels, lanes_within(channels)) * LANES
    work = (
        batch * height * ceil_div(width, run) * lanes * (run * (rows * taps + 2) + 4 * rows * ceil_div(taps, MOST_TAPS))
    )
    traffic = node.inputs[0].type.nbytes + node.output.type.nbytes
    return STEP_SECONDS + max(work / MACS_PER_SECOND, traffic / BYTES_PER_SECOND / 2)


def depthwise_rows(node: Node, epilogue: Epilogue, packer: Packer) -> DepthwiseRows:
    op, (x, weights, bias) = node.op, node.inputs
    assert isinstance(op, ops.DepthwiseConv2D)
    _, height, width, channels = x.shape
    _, window_height, taps, _ = weights.shape
    is_wide = taps > MOST_TAPS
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
        taps=(taps - 1) % PIECE + 1 if is_wide else taps,
        is_wide=is_wide,
        stride=op.stride[1],
        dilation=op.dilation[1],
        margin=0 if is_wide else max(*map(margin, op.padding[2:]), taps // 2),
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
        window_width=taps if is_wide else Fixed(taps),
        row_stride=op.stride[0],
        row_dilation=op.dilation[0],
        top=op.padding[0],
        left=op.padding[2],
    )


ZERO_VECTOR = aligned(np.zeros(LANES, np.float32))
