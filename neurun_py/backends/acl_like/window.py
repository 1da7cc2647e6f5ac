"""A window that slides over each plane on its own: depthwise convolution and pooling.

A tile is one vector wide and several rows high, so that neighbouring output rows share their loads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from neurun_py.backends.acl_like.geometry import Axis, Geometry, lanes_over
from neurun_py.backends.acl_like.reader import MARGIN, Reader, reader_of
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.rule import BYTES_PER_SECOND, MACS_PER_SECOND, STEP_SECONDS, Context
from neurun_py.simd import (
    LANES,
    Fixed,
    Kernel,
    Pointer,
    Subkernel,
    Vector,
    call,
    fma,
    load,
    parameters,
    prefetch,
    share,
    splat,
    sqrt,
    static,
    store_partial,
    unrolled,
    where,
)

TALLEST_SHARED_WINDOW = 7
TILE_HEIGHTS = {1: (8, 6, 7), 2: (4, 6, 7)}  # by the stride, by preference
FIXED = 16
FETCH = 1
UNROLL = 3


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
    # Where a row of taps is taken at once too: for each, whether it ever meets padding. Otherwise empty.
    masked: tuple[bool, ...] = static()
    edge_lines: int = static()  # at either end of a tile's lines, those that may lie outside the image
    fetches: int = static(default=0)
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
    least_columns: int
    row_taps: int
    row_stride: int
    row_dilation: int
    top: int
    column_taps: int
    column_dilation: int
    left: int

    @property
    def row_passes(self) -> Any:
        return self.row_taps if self.span == 1 else 1

    @property
    def column_passes(self) -> Any:
        return 1 if self.masked else self.column_taps

    def run(self, y: Pointer, pitch: int, image: int, first: int, stop: int, first_row: int, stop_row: int) -> None:
        """Write some rows, a tile's worth at least, of channels `first` to `stop`, whose planes lie `pitch` apart."""
        reader = self.reader
        for channel in range(first, stop):
            source = channel if self.multiplier == 1 else channel // self.multiplier
            plane = self.x + (image * self.depth + source) * reader.height * reader.width
            next_row = first_row
            while True:
                row, next_column = min(next_row, stop_row - self.tile_rows), 0
                ahead = plane + (reader.height + row * self.row_stride - self.top) * reader.width
                while True:
                    column = min(next_column, self.width - self.least_columns)
                    ahead = _fetch(self, ahead)
                    totals = _start(self, channel)
                    for row_tap in range(self.row_passes):
                        lines = _lines(self, plane, row, row_tap)
                        place = column * reader.stride - self.left
                        weight = channel * self.column_taps * self.row_taps + row_tap
                        for _ in range(self.column_passes):
                            totals = _take_in(self, totals, lines, place, weight)
                            place += self.column_dilation
                            weight += self.row_taps
                    _finish(self, totals, image, channel, row * self.width + column, y + channel * pitch)
                    next_column += reader.lanes
                    if next_column >= self.width:
                        break
                next_row += self.tile_rows
                if next_row >= stop_row:
                    break


@unrolled
def _fetch(window: Window, ahead: Pointer) -> Pointer:
    for line in range(window.fetches):
        prefetch(ahead + 16 * line)
    return ahead + 16 * window.fetches


@unrolled
def _start(window: Window, channel: Any) -> list[Vector]:
    first = window.fold.padding if window.bias is None else window.bias[channel]
    return [splat(first, window.reader.lanes)] * window.tile_rows


@unrolled
def _lines(window: Window, plane: Pointer, row: Any, tap: Any) -> list[Pointer]:
    first = row * window.row_stride + tap * window.row_dilation - window.top
    gap = window.row_stride if window.span == 1 else 1
    count = (window.tile_rows - 1) * window.line_step + window.span
    reader, inner = window.reader, range(window.edge_lines, count - window.edge_lines)
    origin = plane + first * reader.width
    return [
        origin + line * gap * reader.width if line in inner else reader.row(plane, first + line * gap)
        for line in range(count)
    ]


def _fold_in(window: Window, totals: list[Vector], lines: Sequence[Pointer], read: Any, weights: Sequence[Any]) -> None:
    """`read` gives a line's pixels for some columns of taps, and `weights` the index of each column's first."""
    factors = [
        [None if window.weights is None else window.weights[first + tap] for tap in range(window.span)]
        for first in weights
    ]
    for number, line in enumerate(lines):
        for pixels, column_factors in zip(read(line), factors, strict=True):
            for row in range(window.tile_rows):
                if 0 <= (tap := number - row * window.line_step) < window.span:
                    totals[row] = window.fold.combine(totals[row], pixels, column_factors[tap])


@unrolled
def _take_in(
    window: Window, totals: Sequence[Vector], lines: Sequence[Pointer], column: Any, weight: Any
) -> list[Vector]:
    reader, totals = window.reader, list(totals)
    if not window.masked:
        read = reader.from_column(column)
        _fold_in(window, totals, lines, lambda line: [read(line)], [weight])
    for tap in range(0, len(window.masked), reader.loads or 1):
        masked = window.masked[tap : tap + reader.loads]
        weights = [weight + (tap + number) * window.row_taps for number in range(len(masked))]
        _fold_in(window, totals, lines, reader.neighbours(column + tap, masked), weights)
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


def tile_height(rows: Axis) -> int:
    fitting = [height for height in TILE_HEIGHTS[min(2, rows.stride)] if height <= rows.size] or [rows.size]
    return min(fitting, key=lambda height: -(-rows.size // height) * height)


def _masked_taps(columns: Axis, lanes: int) -> tuple[bool, ...]:
    """Empty where the taps are too many to unroll, or their loads stray too far from the row."""
    stride, taps = columns.stride, columns.taps
    reach = max(columns.size, lanes) * stride + (taps - 1) // stride * stride - columns.before
    near = -columns.before >= -MARGIN and reach <= columns.extent + MARGIN
    if not (near and columns.dilation == 1 and stride <= 2 and taps <= UNROLL * stride):
        return ()
    firsts = range(-columns.before, taps - columns.before)
    return tuple(first < 0 or first + (columns.size - 1) * stride >= columns.extent for first in firsts)


def window_of(geometry: Geometry, fold: Fold, x: Pointer, epilogue: Epilogue, **tables: Pointer) -> Window:
    rows, columns = geometry.rows, geometry.columns
    shares_lines = 1 < rows.taps <= TALLEST_SHARED_WINDOW and rows.dilation == 1 and rows.stride <= 2
    narrow = columns.size <= FIXED
    reader, tile_rows = reader_of(geometry, fold.padding, narrow), tile_height(rows)
    masked, kept = _masked_taps(columns, reader.lanes), min(reader.lanes, columns.size)
    after = (rows.size - 1) * rows.stride + rows.taps - rows.before - rows.extent
    multiplier = geometry.channels // geometry.depth
    lines = (tile_rows - 1) * rows.stride + rows.taps

    def fixed(value: int, when: object) -> int:
        return Fixed(value) if when else value

    return Window(
        fold=fold,
        tile_rows=tile_rows,
        kept=kept,
        span=rows.taps if shares_lines else 1,
        line_step=rows.stride if shares_lines else 1,
        masked=masked,
        edge_lines=max(rows.taps // 2, rows.before, after) if shares_lines else tile_rows,
        fetches=-(-lines * reader.lanes * columns.stride // 16) * (FETCH and shares_lines and not narrow),
        reader=reader,
        x=x,
        epilogue=epilogue,
        depth=geometry.depth,
        multiplier=fixed(multiplier, multiplier == 1),
        height=rows.size,
        width=fixed(columns.size, narrow),
        least_columns=Fixed(kept),
        row_taps=fixed(rows.taps, shares_lines),
        row_stride=fixed(rows.stride, shares_lines),
        row_dilation=rows.dilation,
        top=rows.before,
        column_taps=fixed(columns.taps, masked),
        column_dilation=columns.dilation,
        left=fixed(columns.before, narrow and masked),
        **tables,
    )


def window_seconds(geometry: Geometry) -> float:
    rows, columns = geometry.rows, geometry.columns
    tile_rows = tile_height(rows)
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
