"""A window that slides over each plane on its own: depthwise convolution and pooling.

A tile is one vector wide and several rows high, so that neighbouring output rows share their loads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from neurun_py.backends.acl_like.geometry import Geometry, lanes_over
from neurun_py.backends.acl_like.reader import Reader, reader_of
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.rule import BYTES_PER_SECOND, MACS_PER_SECOND, STEP_SECONDS, Context
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Subkernel,
    Vector,
    call,
    fma,
    load,
    parameters,
    share,
    splat,
    sqrt,
    static,
    store_partial,
    unrolled,
    where,
)

TALLEST_SHARED_WINDOW = 7
TILE_HEIGHTS = (6, 8, 7)


class Fold(NamedTuple):
    """How a window's pixels become one value."""

    combine: Callable[[Vector, Vector, Any], Vector]  # of the total, a pixel and its weight
    padding: float = 0.0
    finish: Callable[[Vector], Vector] = lambda total: total


WEIGHTED_SUM = Fold(lambda total, pixel, weight: fma(pixel, weight, total))
SUM = Fold(lambda total, pixel, _: total + pixel)
ROOT_OF_SQUARES = Fold(lambda total, pixel, _: fma(pixel, pixel, total), finish=sqrt)
LARGEST = Fold(lambda total, pixel, _: where((pixel > total) | (pixel != pixel), pixel, total), -math.inf)


@parameters
class Window(Subkernel):
    fold: Fold = static()
    tile_rows: int = static()
    kept: int = static()  # the lanes that are stored: fewer than all where a row is shorter than a vector
    # The taps down a column that are taken at once, and how many lines of input lie between two rows of the tile.
    span: int = static()
    line_step: int = static()
    reader: Reader
    x: Pointer
    weights: Pointer | None = None  # [channels, column taps, row taps]
    bias: Pointer | None = None
    scales: Pointer | None = None  # one for each output pixel
    epilogue: Epilogue
    depth: int
    multiplier: int
    height: int
    width: int
    row_taps: int
    row_stride: int
    row_dilation: int
    top: int
    column_taps: int
    column_dilation: int
    left: int

    @property
    def passes(self) -> Any:
        return self.row_taps if self.span == 1 else 1

    def run(self, y: Pointer, pitch: int, image: int, first: int, stop: int, first_row: int, stop_row: int) -> None:
        """Write some rows, a tile's worth at least, of channels `first` to `stop`, whose planes lie `pitch` apart."""
        reader = self.reader
        for channel in range(first, stop):
            source = channel if self.multiplier == 1 else channel // self.multiplier
            plane = self.x + (image * self.depth + source) * reader.height * reader.width
            for next_row in range(first_row, stop_row, self.tile_rows):
                row = min(next_row, stop_row - self.tile_rows)
                for next_column in range(0, self.width, reader.lanes):
                    column = max(0, min(next_column, self.width - reader.lanes))
                    totals = _start(self, channel)
                    for row_tap in range(self.passes):
                        lines = _lines(self, plane, row, row_tap)
                        place = column * reader.stride - self.left
                        weight = channel * self.column_taps * self.row_taps + row_tap
                        for _ in range(self.column_taps):
                            totals = _take_in(self, totals, lines, place, weight)
                            place += self.column_dilation
                            weight += self.row_taps
                    _finish(self, totals, image, channel, row * self.width + column, y + channel * pitch)


@unrolled
def _start(window: Window, channel: Any) -> list[Vector]:
    first = window.fold.padding if window.bias is None else window.bias[channel]
    return [splat(first, window.reader.lanes)] * window.tile_rows


@unrolled
def _lines(window: Window, plane: Pointer, row: Any, tap: Any) -> list[Pointer]:
    first = row * window.row_stride + tap * window.row_dilation - window.top
    gap = window.row_stride if window.span == 1 else 1
    count = (window.tile_rows - 1) * window.line_step + window.span
    return [window.reader.row(plane, first + line * gap) for line in range(count)]


@unrolled
def _take_in(
    window: Window, totals: Sequence[Vector], lines: Sequence[Pointer], column: Any, weight: Any
) -> list[Vector]:
    read, totals = window.reader.from_column(column), list(totals)
    factors = [None if window.weights is None else window.weights[weight + tap] for tap in range(window.span)]
    for number, line in enumerate(lines):
        pixels = read(line)
        for row in range(window.tile_rows):
            if 0 <= (tap := number - row * window.line_step) < window.span:
                totals[row] = window.fold.combine(totals[row], pixels, factors[tap])
    return totals


@unrolled
def _finish(window: Window, totals: Sequence[Vector], image: Any, channel: Any, pixel: Any, origin: Pointer) -> None:
    for total in totals:
        total = window.reader.ordered(total)
        if window.scales is not None:
            total = total * load(window.scales + pixel, total.lanes)
        value = window.epilogue.planar(window.fold.finish(total), image, channel, pixel, window.height * window.width)
        store_partial(origin + pixel, value, window.kept)
        pixel = pixel + window.width


@parameters
class Sliding(Kernel):
    window: Window
    y: Pointer
    batch: int
    channels: int
    plane: int
    height: int
    bands: int
    band: int  # rows
    least_rows: int

    def run(self, worker: int, workers: int) -> None:
        channels = self.channels
        first, stop = share(self.batch * self.bands * channels, worker, workers)
        for group in range(first // channels, (stop + channels - 1) // channels):
            image, row = group // self.bands, min(group % self.bands * self.band, self.height - self.least_rows)
            first_channel, stop_channel = max(0, first - group * channels), min(channels, stop - group * channels)
            y, stop_row = self.y + image * channels * self.plane, min(row + self.band, self.height)
            call(self.window, y, self.plane, image, first_channel, stop_channel, row, stop_row)


def tile_height(height: int) -> int:
    fitting = [rows for rows in TILE_HEIGHTS if rows <= height] or [height]
    return min(fitting, key=lambda rows: -(-height // rows) * rows)


def window_of(geometry: Geometry, fold: Fold, x: Pointer, epilogue: Epilogue, **tables: Pointer) -> Window:
    rows, columns = geometry.rows, geometry.columns
    shares_lines = 1 < rows.taps <= TALLEST_SHARED_WINDOW and rows.dilation == 1 and rows.stride <= 2
    reader = reader_of(geometry, fold.padding)
    return Window(
        fold=fold,
        tile_rows=tile_height(rows.size),
        kept=min(reader.lanes, columns.size),
        span=rows.taps if shares_lines else 1,
        line_step=rows.stride if shares_lines else 1,
        reader=reader,
        x=x,
        epilogue=epilogue,
        depth=geometry.depth,
        multiplier=geometry.channels // geometry.depth,
        height=rows.size,
        width=columns.size,
        row_taps=rows.taps,
        row_stride=rows.stride,
        row_dilation=rows.dilation,
        top=rows.before,
        column_taps=columns.taps,
        column_dilation=columns.dilation,
        left=columns.before,
        **tables,
    )


def window_seconds(geometry: Geometry) -> float:
    rows, columns = geometry.rows, geometry.columns
    tile_rows = tile_height(rows.size)
    tiles = (
        geometry.batch * geometry.channels * -(-rows.size // tile_rows) * -(-columns.size // lanes_over(columns.size))
    )
    slots = tile_rows * (geometry.taps * (1.2 if columns.stride == 1 else 2.4) + 2) + 20
    moved = 4 * geometry.batch * (geometry.depth * geometry.input_plane + geometry.channels * geometry.plane)
    return STEP_SECONDS + max(tiles * slots * LANES / MACS_PER_SECOND, moved / BYTES_PER_SECOND)


def sliding_kernel(window: Window, y: Pointer, geometry: Geometry, context: Context) -> Kernel:
    tiles = -(-window.height // window.tile_rows)
    parts = context.parts(window_seconds(geometry), geometry.batch * geometry.channels * tiles)
    # A worker keeps its rows from layer to layer, where the rows divide well enough.
    by_rows = geometry.batch < parts and (tiles % parts == 0 or tiles >= 4 * parts or geometry.channels < parts)
    band = (-(-tiles // parts) if by_rows else tiles) * window.tile_rows
    return Sliding(
        window=window,
        y=y,
        batch=geometry.batch,
        channels=geometry.channels,
        plane=geometry.plane,
        height=window.height,
        least_rows=window.tile_rows,
        bands=-(-window.height // band),
        band=band,
        parts=parts,
    )
