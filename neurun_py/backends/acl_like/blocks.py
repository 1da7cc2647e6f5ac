"""Cutting a convolution into blocks of output pixels, whose inputs fit a worker's panel."""

from typing import Any

from neurun_py.backends.acl_like.geometry import Geometry
from neurun_py.backends.acl_like.matrix import PlanarTiling
from neurun_py.backends.acl_like.product import StripeProduct
from neurun_py.ir.symbolic import formula, is_open, larger, search, smaller
from neurun_py.ir.symbolic.terms import cheapest, select
from neurun_py.simd import Pointer, ceil_div, maximum, minimum, parameters, round_up, scratch, unrolled
from neurun_py.simd.kernel import LINE_FLOATS, whole_lines

WORKER_GAP = 64 * LINE_FLOATS
# How many heights of a band are compared. Open sizes repeat the search for each new shape.
BANDS_TRIED, OPEN_BANDS_TRIED = 32, 3


@parameters
class Blocks:
    """A block is a band of whole rows, or a span of one row. Workers may also slice a block's stripes."""

    count: int  # of slices, in all blocks of all groups and images
    groups: int
    stripes: int  # in a group
    slices: int
    height: int
    band: int
    bands: int
    least_rows: int
    width: int
    span: int
    spans: int
    least_columns: int
    panels: Pointer
    panel_size: int


@unrolled
def locate(blocks: Blocks, number: Any) -> tuple[Any, ...]:
    """Image, group, first and last-plus-one stripe, first row, rows, first column and columns of a slice."""
    digits = []
    for base in (blocks.slices, blocks.spans, blocks.bands, blocks.groups):
        digits.append(number % base)
        number = number // base
    part, span, band, group = digits
    first, stop = (group * blocks.stripes + blocks.stripes * end // blocks.slices for end in (part, part + 1))
    row = minimum(band * blocks.band, blocks.height - blocks.least_rows)
    column = maximum(0, minimum(span * blocks.span, blocks.width - blocks.least_columns))
    rows, columns = minimum(blocks.band, blocks.height - row), minimum(blocks.span, blocks.width - column)
    return number, group, first, stop, row, rows, column, columns


def writes_once(blocks: Blocks, product: StripeProduct) -> bool:
    """Whether no block, tile or stripe overlaps another, so that an output may take the place of an addend."""
    if product.may_be_short or is_open((blocks.band, blocks.span)):
        return False
    pixels, rest = product.vectors * product.lanes, blocks.height % blocks.band
    whole_tiles = all(
        count % pixels == 0 for count in (blocks.band * blocks.span, blocks.band * blocks.width, rest * blocks.width)
    )
    return whole_tiles and not 0 < rest < blocks.least_rows and product.stripes * product.rows == product.channels


def worker_pitch(count: int, parts: int) -> int:
    """For `count` floats of scratch each: so far apart that one core's prefetcher does not reach the next's."""
    return whole_lines(count) + WORKER_GAP * smaller(1, count, parts - 1)


def choose_band(geometry: Geometry, tiling: PlanarTiling, most: int, parts: int, halo: float = 0, unit: int = 1) -> int:
    """The rows of a block, in whole `unit`s, that give the busiest worker least to do. Each costs `halo` more."""
    sizes = geometry.rows.size, geometry.columns.size, geometry.batch * geometry.groups, parts
    # Single vectors make up for a tile that is not whole, but at a lower rate.
    grain = min(tiling.pixels, 2 * tiling.lanes) if tiling.may_be_short else tiling.pixels
    return _best_band(*sizes, grain, most, halo, unit, OPEN_BANDS_TRIED if is_open(sizes) else BANDS_TRIED)


@search
def _best_band(
    height: int, width: int, outer: int, parts: int, grain: int, most: int, halo: float, unit: int, tried: int
) -> int:
    least = ceil_div(grain, width * unit) * unit

    def work(band: int) -> float:
        band = smaller(band, height)
        whole, rest = height // band, height % band
        full, last = (round_up(rows * width, grain) + halo * width + 2 for rows in (band, rest))
        blocks = outer * (whole + (rest > 0))
        sliced = full / larger(parts // blocks, 1) + full / 4
        many_planes = outer * (whole * full + (rest > 0) * last) / parts
        one_plane = larger(blocks // parts * full, (blocks - 1) // parts * full + select(rest > 0, last, full))
        return select(blocks < parts, sliced, select(outer > 1, many_planes, one_plane))

    # A short search starts from one worker's share.
    share = ceil_div(height, ceil_div(parts, outer)) if tried < BANDS_TRIED else height
    further = larger(0, smaller(most, share + unit - 1) - least) // unit
    return smaller(height, cheapest(work, least + further * unit, -unit, further + 1, tried))


def choose_span(geometry: Geometry, tiling: PlanarTiling, most: int, parts: int) -> int:
    """The columns of a block within a row: whole tiles, and about equally many blocks for each worker."""
    lines = geometry.batch * geometry.groups * geometry.rows.size
    return _even_span(geometry.columns.size, lines, parts, tiling.pixels, most)


@formula
def _even_span(width: int, lines: int, parts: int, pixels: int, most: int) -> int:
    tiles = ceil_div(width, pixels)
    spans = ceil_div(tiles, larger(1, most // pixels))
    shares_a_row = (lines < parts) & ((tiles >= 2 * parts) | (tiles % parts == 0))
    return smaller(width, ceil_div(tiles, select(shares_a_row, round_up(spans, parts), spans)) * pixels)


@formula
def band_or_span(band: int, span: int, width: int, widest: int) -> tuple[int, int]:
    """The rows and columns of a block. A row that is longer than `widest` is cut."""
    return select(width > widest, 1, band), select(width > widest, span, width)


@formula
def _slices(count: int, stripes: int, parts: int, enough: int) -> int:
    return select((count % parts == 0) | (count >= enough * parts), 1, smaller(stripes, parts))


def blocks_of(
    geometry: Geometry,
    tiling: PlanarTiling,
    shape: tuple[int, int],
    panel_size: int,
    parts: int,
    least_rows: int = 1,
    enough: int = 3,
) -> Blocks:
    """`shape` is the rows and columns of a block. With `enough` blocks for each worker, none is sliced."""
    height, width = geometry.rows.size, geometry.columns.size
    bands, spans = ceil_div(height, shape[0]), ceil_div(width, shape[1])
    count, stripes = geometry.batch * geometry.groups * bands * spans, tiling.stripes(geometry)
    slices = _slices(count, stripes, parts, enough)
    panel_size = worker_pitch(panel_size, parts)
    return Blocks(
        count=count * slices,
        groups=geometry.groups,
        stripes=stripes,
        slices=slices,
        height=height,
        band=shape[0],
        bands=bands,
        least_rows=least_rows if tiling.may_be_short else max(least_rows, ceil_div(tiling.pixels, width)),
        width=width,
        span=shape[1],
        spans=spans,
        least_columns=tiling.least_pixels,
        panels=scratch(parts * panel_size, "float32"),
        panel_size=panel_size,
    )
