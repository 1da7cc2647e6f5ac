"""Listed rows of bytes times 8-bit weights. The totals are exact, and end as floats."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import buffer
from neurun_py.executable.arrays import aligned_empty
from neurun_py.ir import Operand
from neurun_py.ir.pieces import pieces
from neurun_py.ir.tensor import FLOAT32, INT32, UINT8
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.matmul.lists import (
    FACTOR,
    SHIFT,
    SPAN,
    SPAN_NUMBER,
    STEPS,
    Lists,
    count_of,
    first_entry,
    inputs_of,
    next_entry,
    row_bytes,
    start_of,
)
from neurun_py.kernels.matmul.panels import PanelProduct, PanelTiles, go_on_fetching, panel_product, start_fetching
from neurun_py.kernels.matmul.tiles import STREAMS, Tile, fetch_stream, octet_products, spread_panels, whole_panels
from neurun_py.kernels.rule import BYTES_PER_SECOND, MACS_PER_SECOND, STEP_SECONDS, Context
from neurun_py.semantics.products import channel_sums
from neurun_py.simd import (
    LANES,
    REGISTERS,
    Pointer,
    Vector,
    ceil_div,
    convert,
    fma,
    keep_order,
    load,
    minimum,
    parameters,
    reinterpret,
    round_up,
    splat,
    static,
    store_partial,
    unrolled,
    when,
    zeros,
)
from neurun_py.simd.integer import PAIRS, QUADS, byte_pair_products, dot
from neurun_py.simd.matrices import OCTETS, crossed
from neurun_py.simd.vector import as_factor, as_summed

VECTORS = 4 if QUADS and REGISTERS == 32 else 2  # of a panel
COLUMNS = VECTORS * LANES
# What a total starts from, and two more. For rows with zero points, those are what it gains times the zero point and
# times the row's sum. For rows with scales, they are the channel's scale and bias, as floats.
TERMS = 3
_SPAN_WORDS = STEPS * COLUMNS


@parameters
class ByteTiles(PanelTiles):
    lists: Lists
    # [panels, steps + TERMS, COLUMNS]. A step has words of four weights, with 128 added unless there are QUADS.
    # With OCTETS, each column's words of two steps lie together.
    weights: Pointer
    panel_words: int
    y: Pointer
    channels: int
    is_ragged: bool = static()  # whether the channels end within a panel
    epilogue: Epilogue

    def run(self, first: int, stop: int, panel: int, gap: int, last: int, expert: int, thread: int) -> None:
        lists, panels = self.lists, spread_panels(panel, gap, last, self.streams)
        ahead, step = _start_fetching(self, panel, stop - first)
        for row in range(first, stop, self.height):
            totals, entry = _no_totals(self), first_entry(lists, row // lists.tile_rows)
            for _ in range(count_of(lists, row // lists.tile_rows)[0]):
                totals, ahead = _add_entry(self, totals, entry, panels, row, ahead, step)
                entry = next_entry(lists, entry)
            _finish(self, totals, row, stop, panels)


@unrolled
def _start_fetching(tiles: ByteTiles, panel: Any, rows: Any) -> tuple[Pointer, Any]:
    return start_fetching(tiles.weights + (panel + 1) * tiles.panel_words, 4 * _SPAN_WORDS, rows, tiles.height)


@unrolled
def _no_totals(tiles: ByteTiles) -> Tile:
    return [[zeros(LANES, INT32)] * (tiles.streams * VECTORS)] * tiles.height


@unrolled
def _add_entry(
    tiles: ByteTiles, tile: Tile, entry: Pointer, panels: Sequence[Any], row: Any, ahead: Pointer, step: Any
) -> tuple[Tile, Pointer]:
    lists = tiles.lists
    result: list[list[Vector]] = [[] for _ in tile]
    first = 0 if tiles.height == lists.tile_rows else row % lists.tile_rows
    for number, panel in enumerate(panels):
        weights = tiles.weights + (panel * tiles.panel_words + entry[SPAN_NUMBER] * _SPAN_WORDS)
        if lists.tile_rows > 1:
            ahead = go_on_fetching(ahead, step, 4 * _SPAN_WORDS)
        else:
            fetch_stream(weights, _SPAN_WORDS)
        totals = [each[number * VECTORS : (number + 1) * VECTORS] for each in tile]
        for own, added in zip(result, _added(lists, totals, entry, first, weights), strict=True):
            own += added
    return result, ahead


def _added(lists: Lists, tile: Tile, entry: Pointer, first: Any, weights: Pointer) -> Tile:
    def step_on(total: Vector, inputs: Vector, vector: Vector) -> Vector:
        return as_summed(dot(QUADS, total, inputs, vector) if QUADS else total + byte_pair_products(vector, inputs))

    rows = [first + number for number in range(len(tile))]
    if OCTETS:
        return octet_products(tile, [inputs_of(entry, row) for row in rows], weights, STEPS)
    sums = tile if QUADS else [[reinterpret(splat(start_of(lists, entry, row)[0]), np.int16)] * VECTORS for row in rows]
    for step in range(STEPS):
        vectors = [load(weights + (step * COLUMNS + number * LANES)) for number in range(VECTORS)]
        sums = [
            [step_on(total, as_factor(inputs_of(entry, row)[step]), w) for total, w in zip(own, vectors, strict=True)]
            for row, own in zip(rows, sums, strict=True)
        ]
        keep_order()
    if QUADS:
        return sums
    return [[dot(PAIRS, total, each, splat(entry[FACTOR])) for total, each in own] for own in map(zip, tile, sums)]


@unrolled
def _finish(tiles: ByteTiles, tile: Tile, first: Any, stop: Any, panels: Sequence[Any]) -> None:
    for number, column in enumerate(zip(*(crossed(tile) if OCTETS else tile), strict=True)):
        panel, offset = panels[number // VECTORS], number % VECTORS * LANES
        channel = panel * COLUMNS + offset
        terms = tiles.weights + ((panel + 1) * tiles.panel_words + offset - TERMS * COLUMNS)
        start, *factors = (load(terms + n * COLUMNS) for n in range(TERMS))
        with when(channel < tiles.channels) if tiles.is_ragged else contextlib.nullcontext():
            # Spare rows are stored in the last row's place, and then overwritten.
            for below, total in reversed(list(enumerate(column))):
                row = minimum(first + below, stop - 1)
                value = tiles.epilogue.interleaved(_real(tiles.lists, total + start, factors, row), row, channel)
                count = tiles.channels - channel if tiles.is_ragged else LANES
                store_partial(tiles.y + (row * tiles.channels + channel), value, count)


def _real(lists: Lists, total: Vector, factors: Sequence[Vector], row: Any) -> Vector:
    if lists.scales is not None:
        return fma(convert(total, FLOAT32) * lists.scales[row], *(reinterpret(each, FLOAT32) for each in factors))
    total += factors[0] * lists.zeros[row]
    return convert(total if lists.sums is None else total + factors[1] * lists.sums[row], FLOAT32)


def _words(stored: np.ndarray) -> np.ndarray:
    """Bytes of [channels, depth], joined in the order in which they lie, since a transposed copy of bytes is slow."""
    if stored.strides[0] > 1 or stored.shape[1] % SPAN:
        return np.ascontiguousarray(np.pad(stored, ((0, 0), (0, -stored.shape[1] % SPAN)))).view(np.uint32)
    low, high = (stored.T[n + 1 :: 4].astype(np.uint16) << 8 | stored.T[n::4] for n in (0, 2))
    return (high.astype(np.uint32) << 16 | low).T


def packed_bytes(
    weights: np.ndarray,
    bias: np.ndarray | int = 0,
    taken: np.ndarray | None = None,
    zero_points: Sequence[int] = (0,),
    input_zero: int = 0,
    affine: Sequence[np.ndarray] = (),
) -> np.ndarray:
    """`ByteTiles.weights`, for totals of `bias + sum((weights - zero_points) * x) - zero * taken`.

    Without `taken`, the totals are those of `x - zero`. `input_zero` is the zero point of rows that list none,
    and `affine` the scales and the bias for rows with scales.
    """
    (channels, depth), flip = weights.shape, 0x80808080 if (weights.dtype == UINT8) == bool(QUADS) else 0
    panels = aligned_empty((ceil_div(channels, COLUMNS), round_up(depth, SPAN) // 4 + TERMS, COLUMNS), INT32)
    sums = np.empty(channels, np.int64)
    for rows in pieces(weights, 512):
        words, sums[rows] = whole_panels(_words(weights[rows].view(UINT8)), COLUMNS), channel_sums(weights[rows])
        if OCTETS:
            words = words.reshape(len(words), -1, 2, COLUMNS).swapaxes(2, 3).reshape(words.shape)
        target = panels[rows.start // COLUMNS : rows.stop // COLUMNS, :-TERMS]
        np.bitwise_xor(words, np.uint32(flip), out=target.view(np.uint32))
    start, for_zero, for_sum = _terms(zero_points, weights, sums, bias, taken)
    terms = np.zeros((channels, TERMS), INT32)
    further = [each.view(INT32) for each in affine] or [for_zero, for_sum]
    for number, term in enumerate([start + for_zero * input_zero, *further]):
        terms[:, number] = np.asarray(term).astype(INT32)
    panels[:, -TERMS:] = whole_panels(terms, COLUMNS)
    return panels


def _terms(zero_points: Sequence[int], weights: np.ndarray, sums: np.ndarray, bias: Any, taken: Any) -> tuple[Any, ...]:
    """With `w` for the weights as int8, `z` for their zero point likewise, and `d = x - zero`:

    sum((w - z) * x) - zero * taken = sum(w * d) - z * sum(d) + zero * (sum(w - z) - taken)
    """
    depth, offset = weights.shape[1], 128 if weights.dtype == UINT8 else 0
    own, sums = np.array(zero_points, np.int64) - offset, sums - offset * depth
    start, for_zero = bias, 0 if taken is None else sums - own * depth - taken.reshape(-1)
    if QUADS:  # it multiplies `d + zero - SHIFT`, also where the depth is padded with stored zeros
        sums = sums - offset * (-depth % SPAN)
        start, for_zero = start + SHIFT * sums, for_zero - sums
    return start, for_zero, -own


def needs_sums(dtype: np.dtype, zero_points: Sequence[int]) -> bool:
    """Whether the weights have a zero point once they are int8."""
    return any(zero != (128 if dtype == UINT8 else 0) for zero in zero_points)


def product_seconds(rows: int, channels: int, depth: int) -> float:
    return STEP_SECONDS + channels * depth * (1 / BYTES_PER_SECOND + rows / (3 * MACS_PER_SECOND))


def byte_tiles(lists: Lists, weights: np.ndarray, epilogue: Epilogue, y: Pointer, channels: int) -> ByteTiles:
    return ByteTiles(
        height=lists.tile_rows,
        streams=STREAMS if lists.tile_rows == 1 else 1,
        lists=lists,
        weights=weights,
        panel_words=weights.shape[1] * COLUMNS,
        y=y,
        channels=channels,
        is_ragged=bool(channels % COLUMNS),
        epilogue=epilogue,
    )


def byte_product(
    lists: Lists, weights: np.ndarray, epilogue: Epilogue, result: Operand, context: Context
) -> PanelProduct:
    channels, depth = result.shape[-1], 4 * (weights.shape[1] - TERMS)
    tiles = byte_tiles(lists, weights, epilogue, buffer(result), channels)
    seconds = product_seconds(lists.rows, channels, depth)
    return panel_product(tiles, lists.rows, row_bytes(lists, depth), len(weights), seconds, context)


def describe_tile(product: PanelProduct) -> str:
    return f"tile {product.tiles.tile_rows}x{product.tiles.streams * COLUMNS}"
