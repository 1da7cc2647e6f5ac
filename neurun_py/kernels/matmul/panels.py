"""The outer loop of the products with integer weights: experts, bands of rows, panels, and then tiles.

A first kernel has laid the input out in tiles of `tile_rows`. Subkernels multiply those by one panel at a time.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.ir.symbolic import formula, is_open
from neurun_py.ir.symbolic.terms import select
from neurun_py.kernels import budgets
from neurun_py.kernels.matmul.routes import Routes
from neurun_py.kernels.rule import Context
from neurun_py.simd import (
    Kernel,
    Pointer,
    Subkernel,
    call,
    ceil_div,
    minimum,
    parameters,
    prefetch,
    reinterpret,
    share,
    static,
    unrolled,
    when,
    where,
)
from neurun_py.simd.kernel import CACHE_LINE

_SHORT_SHARE = 3  # so many short tiles make a tall one
_MOST_FITTED_ROWS = 96  # beyond this, the spare rows of one tile do not repay compiling a short one
_LEAST_TILES_OF_A_PART = 8  # that hide the fetching of all the weights
_LEAST_PANELS_OF_A_PART = 8  # the first of which nothing has fetched
_FETCHING_TILES = 4  # so many tiles are enough to fetch all of the next panel


@parameters
class PanelTiles(Subkernel):
    height: int = static()  # the rows of a tile; spare ones are computed and not stored
    streams: int = static()  # its panels

    def run(self, first: int, stop: int, panel: int, gap: int, last: int, expert: int, thread: int) -> None:
        """The rows from `first` to `stop`, times an expert's `spread_panels`."""


@parameters
class FittedTiles:
    tall: PanelTiles
    short: PanelTiles | None  # for the rows that would leave much of a tall tile empty
    tile_rows: int = static()
    streams: int = static()


def fitted_tiles(tall: PanelTiles, rows: int | None) -> FittedTiles:
    """None stands for a count of rows that comes with the data."""
    height = tall.height
    has_rest = rows is None or is_open(rows) or (rows < _MOST_FITTED_ROWS and 0 < rows % height < height - 1)
    short = replace(tall, height=height // _SHORT_SHARE) if has_rest and height > 1 else None
    return FittedTiles(tall=tall, short=short, tile_rows=height, streams=tall.streams)


@unrolled
def multiply_panel(tiles: FittedTiles, first: Any, stop: Any, others: tuple[Any, ...]) -> None:
    """It takes the arguments of `PanelTiles.run`. `first` begins a tile."""
    if tiles.short is None:
        call(tiles.tall, first, stop, *others)
        return
    rest = (stop - first) % tiles.tile_rows
    cut = where(rest <= tiles.tile_rows - 2, stop - rest, stop)
    with when(first < cut):
        call(tiles.tall, first, cut, *others)
    with when(cut < stop):
        call(tiles.short, cut, stop, *others)


@parameters
class PanelProduct(Kernel):
    tiles: FittedTiles
    prepare: Subkernel | None  # `run(panel, expert, thread)`, before the tiles pass a panel
    routes: Routes | None  # then the rows are its slots, and `rows` is not used
    rows: int
    panels: int
    band: int  # the rows that stay in the cache while the panels pass
    by_rows: bool  # workers divide the rows rather than the panels

    def run(self, worker: int, workers: int, thread: int) -> None:
        first, last = share(self.panels, 0 if self.by_rows else worker, 1 if self.by_rows else workers)
        gap = ceil_div(last - first, self.tiles.streams)
        for expert in range(_experts(self)):
            start, stop = _rows_of(self, expert, worker, workers)
            for top in range(start, stop, self.band):
                for panel in range(first, first + gap):
                    _prepare(self, panel, expert, thread)
                    multiply_panel(self.tiles, top, min(top + self.band, stop), (panel, gap, last, expert, thread))


@unrolled
def _prepare(product: PanelProduct, panel: Any, expert: Any, thread: Any) -> None:
    if product.prepare is not None:
        call(product.prepare, panel, expert, thread)


@unrolled
def _experts(product: PanelProduct) -> Any:
    return 1 if product.routes is None else product.routes.experts


@unrolled
def _rows_of(product: PanelProduct, expert: Any, worker: Any, workers: Any) -> tuple[Any, Any]:
    if product.routes is not None:
        return product.routes.starts[expert], product.routes.stops[expert]
    height, is_divided = product.tiles.tile_rows, product.by_rows != 0
    first, last = share(ceil_div(product.rows, height), worker, workers)
    return where(is_divided, first * height, 0), where(is_divided, minimum(last * height, product.rows), product.rows)


def _fetches(nbytes: int) -> int:
    return ceil_div(nbytes, _FETCHING_TILES * CACHE_LINE)


def start_fetching(panel: Pointer, span_bytes: int, rows: Any, height: int) -> tuple[Pointer, Any]:
    """Where the tiles of so many rows begin to ask for a panel, and the step that spreads it over their spans."""
    turns = ceil_div(rows, height) * _fetches(span_bytes)
    return reinterpret(panel, np.uint8), minimum(ceil_div(span_bytes, turns), CACHE_LINE)


def go_on_fetching(ahead: Pointer, step: Any, span_bytes: int) -> Pointer:
    """Once for each span of each tile."""
    for number in range(_fetches(span_bytes)):
        prefetch(ahead + number * step)
    return ahead + _fetches(span_bytes) * step


def tile_rows_for(rows: int, tallest: int) -> int:
    return 1 if not is_open(rows) and rows == 1 else tallest


@formula
def _sharing(tiles: int, panels: int, threads: int) -> tuple[bool, int]:
    """Whether workers divide the rows, and into how many efficient parts."""
    by_rows = (tiles >= _LEAST_TILES_OF_A_PART * threads) | ((panels < threads) & (tiles > panels))
    return by_rows, select(by_rows, tiles // (2 * _LEAST_TILES_OF_A_PART), panels // _LEAST_PANELS_OF_A_PART)


def panel_product(
    tall: PanelTiles,
    rows: int,
    row_bytes: int,
    panels: int,
    seconds: float,
    context: Context,
    routes: Routes | None = None,
    prepare: Subkernel | None = None,
) -> PanelProduct:
    tile_rows = tall.height
    by_rows, pieces = _sharing(1 if routes else ceil_div(rows, tile_rows), panels, context.options.threads)
    return PanelProduct(
        tiles=fitted_tiles(tall, None if routes else rows),
        prepare=prepare,
        routes=routes,
        rows=rows,
        panels=panels,
        band=max(1, budgets.MATMUL_BAND // (row_bytes * tile_rows)) * tile_rows,
        by_rows=by_rows,
        parts=context.finer(context.parts(seconds), seconds, pieces),
    )
