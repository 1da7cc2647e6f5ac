"""Choosing a window's tile, and running a window as a step of its own."""

from typing import Any

from neurun_py.backends.acl_like.geometry import Geometry, WindowAxis, lanes_over
from neurun_py.backends.acl_like.reader import masked_taps, reader_of
from neurun_py.backends.acl_like.window import Window, WindowFold
from neurun_py.ir.symbolic import clamped, formula, is_open, larger, smaller, typical
from neurun_py.ir.symbolic.terms import select
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.rule import BYTES_PER_SECOND, MACS_PER_SECOND, STEP_SECONDS, Context
from neurun_py.simd import LANES, Fixed, Kernel, Pointer, call, ceil_div, parameters, round_up, share
from neurun_py.simd.kernel import LINE_FLOATS

TALLEST_SHARED_WINDOW = 7
TILE_HEIGHTS = {1: (8, 6, 7), 2: (4, 6, 7)}  # by the stride, in order of preference
# An open height takes the first where it is typically this many tiles, and otherwise a tile that wastes fewer rows.
LEAST_OPEN_TILES, LOW_TILE = 4, 4
MOST_UNROLLED_TERMS = 100
# Up to this width, finding the rows costs much beside the arithmetic, so each width gets code of its own.
WIDEST_FIXED_ROW = 16
LEAST_PIXELS_FOR_A_WORKER = 48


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
        for group in range(first // channels, ceil_div(stop, channels)):
            image, row = group // self.bands, min(group % self.bands * self.band, self.height - self.least_rows)
            first_channel, stop_channel = max(0, first - group * channels), min(channels, stop - group * channels)
            y, stop_row = self.y + image * channels * self.plane, min(row + self.band, self.height)
            call(self.window, y, self.plane, image, first_channel, stop_channel, row, stop_row)


@formula
def _rows_for_a_worker(batch: int, height: int, width: int, parts: int) -> int:
    """Workers divide the rows of an image where there are enough, so that each keeps its own from layer to layer."""
    rows = ceil_div(height, parts)
    return select((batch < parts) & (rows >= 4) & (rows * width >= LEAST_PIXELS_FOR_A_WORKER), rows, height)


def tile_height(geometry: Geometry, parts: int = 1) -> int:
    usual = geometry.usual
    if is_open(geometry.rows):
        tallest = TILE_HEIGHTS[min(2, usual.rows.stride)][0]
        return tallest if usual.rows.size >= LEAST_OPEN_TILES * tallest else LOW_TILE
    rows = _rows_for_a_worker(usual.batch, usual.rows.size, usual.columns.size, typical(parts))
    rows = clamped(rows, 1, geometry.rows.size)
    fitting = [height for height in TILE_HEIGHTS[min(2, geometry.rows.stride)] if height <= rows] or [rows]
    return min(fitting, key=lambda height: round_up(rows, height))


def _fixed(value: int, when: object) -> int:
    return Fixed(value) if when else value


def _inner_lines(rows: WindowAxis, tile_rows: int) -> range:
    """Of a tile's lines, those that lie in the image wherever the tile is."""
    lines = (tile_rows - 1) * rows.stride + rows.taps
    after = (rows.size - 1) * rows.stride + rows.taps - rows.before - rows.extent
    # Alike at both ends, so that paddings share their code.
    edge = 0 if tile_rows == rows.size else max(rows.taps // 2, rows.before, after)
    return range(max(edge, rows.before), lines - max(edge, after))


def window_of(
    geometry: Geometry, fold: WindowFold, x: Pointer, epilogue: Epilogue, parts: int, **tables: Any
) -> Window:
    rows, columns = geometry.rows, geometry.columns
    shares_lines = 1 < rows.taps <= TALLEST_SHARED_WINDOW and rows.dilation == 1 and rows.stride <= 2
    span, step = (rows.taps, rows.stride) if shares_lines else (1, 1)
    narrow, tile_rows = not is_open(columns) and columns.size <= WIDEST_FIXED_ROW, tile_height(geometry, parts)
    may_be_short = is_open(rows)
    is_one_tile = not may_be_short and tile_rows == rows.size
    reader, multiplier = reader_of(geometry, fold.padding, narrow), geometry.channels // geometry.depth
    masked = masked_taps(columns, MOST_UNROLLED_TERMS * columns.stride // (tile_rows * span))
    kept, lines = smaller(reader.lanes, columns.size), (tile_rows - 1) * step + span
    # A small plane that is one tile high follows the one before it, where the processor finds it unaided.
    fetches = shares_lines and reader.loads and not (narrow and is_one_tile)
    columns_read = columns.extent // ceil_div(columns.size, reader.lanes) if narrow else reader.lanes * reader.loads
    return Window(
        fold=fold,
        tile_rows=tile_rows,
        may_be_short=may_be_short,
        kept=Fixed(kept),
        span=span,
        line_step=step,
        masked=masked,
        inner_lines=_inner_lines(rows, tile_rows) if shares_lines and not may_be_short else range(0),
        is_whole_height=shares_lines and is_one_tile,
        fetches=ceil_div(lines * columns_read, LINE_FLOATS) if fetches else 0,
        reader=reader,
        x=x,
        epilogue=epilogue,
        depth=geometry.depth,
        multiplier=_fixed(multiplier, multiplier == 1),
        height=rows.size,
        width=_fixed(columns.size, narrow),
        least_columns=Fixed(kept),
        row_taps=_fixed(rows.taps, shares_lines),
        row_stride=_fixed(rows.stride, shares_lines),
        row_dilation=rows.dilation,
        top=rows.before,
        column_taps=_fixed(columns.taps, masked),
        column_dilation=columns.dilation,
        left=_fixed(columns.before, narrow and masked),
        **tables,
    )


def window_seconds(geometry: Geometry) -> float:
    """Counted as a product's are. The traffic is partly hidden, by the arithmetic or by a fused product."""
    usual, tile_rows = geometry.usual, tile_height(geometry)
    rows, columns = usual.rows, usual.columns
    tiles = ceil_div(rows.size, tile_rows) * ceil_div(columns.size, lanes_over(geometry.columns.size))
    taps = min(rows.taps, rows.extent) * columns.taps
    # A low tile has too few totals to hide the latency of their additions.
    slots = max(tile_rows, 3.5) * (taps * {1: 1.05, 2: 1.7}.get(columns.stride, LANES) + 1.5) + 10
    seconds = usual.batch * usual.channels * tiles * slots * LANES / MACS_PER_SECOND
    traffic = 4 * usual.batch * usual.depth * usual.input_plane / BYTES_PER_SECOND
    return STEP_SECONDS + geometry.scaled(max(seconds, traffic))


def sliding_parts(geometry: Geometry, context: Context) -> int:
    return context.parts(window_seconds(geometry), geometry.batch * geometry.channels * geometry.rows.size)


def sliding_kernel(window: Window, y: Pointer, geometry: Geometry, parts: int) -> Kernel:
    band = larger(window.least_rows, _rows_for_a_worker(geometry.batch, window.height, geometry.columns.size, parts))
    return Sliding(
        window=window,
        y=y,
        batch=geometry.batch,
        channels=geometry.channels,
        plane=geometry.plane,
        height=window.height,
        least_rows=window.least_rows,
        bands=ceil_div(window.height, band),
        band=band,
        parts=parts,
    )
