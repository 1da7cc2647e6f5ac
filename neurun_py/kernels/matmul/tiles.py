"""The register tile of a matrix product: broadcast scalars down its rows, vectors along its columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun_py.executable.arrays import aligned_empty
from neurun_py.ir.pieces import pieces
from neurun_py.simd import (
    LANES,
    REGISTERS,
    TARGET,
    Pointer,
    Vector,
    finished,
    fma,
    load,
    minimum,
    prefetch,
    reinterpret,
    round_up,
    store,
    take,
    unrolled,
)
from neurun_py.simd.kernel import CACHE_LINE
from neurun_py.simd.matrices import add_octets
from neurun_py.simd.vector import as_factor
from neurun_py.simd.widening import widened

Tile = Sequence[Sequence[Vector]]

# A product of one row reads so many panels at once, to keep the path to memory busy. On an AMD with AVX-512 they come
# quickest as one stream, which runs on from layer to layer and has no table beside it.
STREAMS = 1 if LANES == 16 and not TARGET.is_intel else 4
# A Xeon runs ahead too little by itself, so there each stream asks for its weights this many bytes early.
STREAM_LEAD = 2048 if LANES == 16 and TARGET.is_intel else 0
_ROWS_AT_ONCE = 32  # of a matrix that is packed: so many lie far apart, and stay in the cache


class TileShape(NamedTuple):
    rows: int
    vectors: int
    efficiency: float = 1.0  # the share of the peak that its inner loop reaches
    # A tile of few rows needs more totals than one panel gives, so its vectors are spread over several.
    panels: int = 1

    @property
    def columns(self) -> int:
        return self.vectors * LANES

    @property
    def panel_columns(self) -> int:
        return self.columns // self.panels


# Totals, one row of the right-hand side and one broadcast must fit the registers.
TILE_SHAPES = {
    16: (TileShape(6, 2), TileShape(4, 3), TileShape(8, 1, 0.75)),
    32: (TileShape(6, 4), TileShape(8, 3), TileShape(8, 2, 0.95), TileShape(8, 1, 0.75)),
}[REGISTERS]


def padded_work(shape: TileShape, rows: int, columns: int) -> float:
    """The totals that tiles of this shape compute to cover a result, weighted by how slowly."""
    return round_up(rows, shape.rows) * round_up(columns, shape.columns) / shape.efficiency


def pack_panels(matrix: np.ndarray, columns: int, starts: Sequence[int]) -> np.ndarray:
    """[..., channels, depth] as [..., panels, depth, columns]. A panel begins at each start, and is padded with 0."""
    *outer, channels, depth = matrix.shape
    panels = aligned_empty((*outer, len(starts), depth, columns), matrix.dtype, lambda size: np.empty(size, np.uint8))
    regular = next((n for n, start in enumerate(starts) if start != n * columns or start + columns > channels), None)
    regular = len(starts) if regular is None else regular
    if regular and matrix.strides[-2] == matrix.itemsize:
        # A panel's row is one item to numpy, which copies those far quicker than rows of a few numbers.
        row = np.dtype((np.void, columns * matrix.itemsize))
        source, target = matrix[..., : regular * columns, :].mT.view(row).mT, panels.view(row)[..., :regular, :, 0]
        for rows in pieces(np.moveaxis(source, -1, 0), _ROWS_AT_ONCE):
            target[..., rows] = source[..., rows]
    else:
        panels[..., :regular, :, :] = matrix[..., : regular * columns, :].reshape(*outer, regular, columns, depth).mT
    panels[..., regular:, :, :] = 0
    for number, start in enumerate(starts[regular:], regular):
        part = matrix[..., start : start + columns, :].mT
        panels[..., number, :, : part.shape[-1]] = part
    return panels


def whole_panels(matrix: np.ndarray, columns: int) -> np.ndarray:
    """`pack_panels` with no overlap."""
    return pack_panels(matrix, columns, range(0, len(matrix), columns))


@unrolled
def spread_panels(first: Any, gap: Any, stop: Any, count: int) -> list[Any]:
    """A tile's panels, `gap` apart so that the weights are read in long streams. A spare one repeats the last."""
    return [first, *[minimum(first + number * gap, stop - 1) for number in range(1, count)]]


def fetch(start: Pointer, count: int) -> None:
    """Ask for so many elements. Beside streams of weights, even a small table comes from main memory each time."""
    for offset in range(0, count, CACHE_LINE // start.dtype.itemsize):
        prefetch(start + offset)


def fetch_stream(start: Pointer, count: int) -> None:
    """Ask for what follows at some distance, as so many weights of a stream are read."""
    if STREAM_LEAD:
        fetch(start + STREAM_LEAD // start.dtype.itemsize, count)


def fetch_next_panel(start: Pointer, count: int, turn: Any) -> None:
    """Ask for an eighth of so many weights, or for one line. The tiles that pass a panel take turns."""
    turns = max(1, min(8, count * start.dtype.itemsize // CACHE_LINE))
    fetch(start + (turn & turns - 1) * (count // turns), count // turns)


def panel_vectors(panels: Sequence[Pointer], count: int, lanes: int = LANES) -> list[Vector]:
    """`count` vectors, equally many from each panel."""
    return [load(panel + number * lanes, lanes) for panel in panels for number in range(count // len(panels))]


@unrolled
def store_tile(target: Pointer, tile: Tile) -> None:
    """Its totals one after another, row by row."""
    for number, total in enumerate(total for row in tile for total in row):
        store(target + number * LANES, total)


@unrolled
def multiply_add(tile: Tile, rows: Sequence[Pointer], index: Any, panels: Sequence[Pointer]) -> Tile:
    """`tile[r] += rows[r][index] * (the vectors at the panels)`. A shorter total takes the first lanes."""
    vectors = [widened(vector) for vector in panel_vectors(panels, len(tile[0]))]
    result: list[list[Vector]] = []
    for row, totals in zip(rows, tile, strict=True):
        # Arm's scheduler would load the scalars of all rows first, and then spill.
        if TARGET.is_arm and len(result) == len(rows) // 2 and len(rows) * (len(totals) + 1) + len(totals) > REGISTERS:
            result = [list(map(finished, each)) for each in result]
        scalar, pairs = row[index], zip(vectors, totals, strict=True)
        result.append([fma(as_factor(scalar, each.lanes), take(vector, 0, each.lanes), each) for vector, each in pairs])
    return result


def octet_products(tile: Tile, rows: Sequence[Pointer], weights: Pointer, steps: int) -> Tile:
    """Adds so many words of each row to a crossed tile. Each column's words of two steps lie together."""
    for step in range(0, steps, 2):
        first = weights + step * len(tile[0]) * LANES
        inputs = [load(reinterpret(row, np.int32) + step, 2) for row in rows]
        tile = add_octets(tile, inputs, [first + 2 * LANES * number for number in range(len(tile[0]))])
    return tile
