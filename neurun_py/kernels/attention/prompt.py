"""Attention with many queries. A vector holds one score each of several queries, so the softmax never crosses lanes.

The keys and values pass in chunks that stay in the cache. Where a chunk raises the highest score, the results so far
are scaled down to match.
"""

from typing import Any

import numpy as np

from neurun_py.kernels.attention.heads import (
    FIRST,
    MINUS_INFINITY,
    PLAIN,
    STOP,
    Fill,
    Heads,
    before_any_key,
    bias_row,
    biased,
    normalised,
    scaled,
    view_of,
)
from neurun_py.kernels.matmul.strided import (
    SQUARE,
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_VECTORS,
    across,
    row_starts,
    tile_product,
)
from neurun_py.kernels.matmul.tiles import Tile
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    call,
    ceil_div,
    convert,
    elementary,
    fma,
    join,
    load,
    local,
    parameters,
    round_up,
    routine,
    share,
    splat,
    static,
    store,
    store_partial,
    take,
    unrolled,
    when,
    where,
    zeros,
)
from neurun_py.simd.widening import widened

CHUNK = 96  # keys, in whole tiles
# An encoder's scores stay in the second-level cache, which is as quick and spares the rounding of a rescale.
LONGEST_CHUNK = 16 * CHUNK
_FILLED_AT_ONCE = 64  # positions


@parameters
class Rows:
    """[batch, heads, positions, depth], where only a row need be contiguous."""

    data: Pointer
    strides: tuple[int, int]  # of the batch and the heads, to be multiplied by `capacity`
    capacity: Any  # the `Capacity` of a cache, or 1
    pitch: int
    depth: int = static()


@unrolled
def space_size(keys: Rows, values: Rows, chunk: int) -> int:
    """For a thread: a block's queries, its results and its scores of one chunk, each with a column for a query.

    Then comes a chunk of keys or values as floats, where those are bytes.
    """
    floats = chunk * round_up(max(keys.depth, values.depth), LANES) if keys.data.dtype.kind != "f" else 0
    return (round_up(keys.depth, SQUARE) + values.depth + chunk) * TILE_COLUMNS + floats


@parameters
class FillCaches(Kernel):
    fill: Fill
    groups: int  # in the whole batch
    length: int

    def run(self, worker: int, workers: int) -> None:
        chunks = ceil_div(self.length, _FILLED_AT_ONCE)
        begin, end = share(self.groups * chunks, worker, workers)
        for number in range(begin, end):
            first = number % chunks * _FILLED_AT_ONCE
            call(self.fill, number // chunks, first, min(first + _FILLED_AT_ONCE, self.length))


@unrolled
def _store_scores(heads: Heads, tile: Tile, scores: Pointer) -> None:
    for row, totals in enumerate(tile):
        store(scores + row * TILE_COLUMNS, scaled(heads, join(totals)))


@unrolled
def _exp(x: Vector) -> Vector:
    return elementary.exp_of_negative(x)


@unrolled
def row_of(rows: Rows, item: Any, head: Any, position: Any) -> Pointer:
    return rows.data + ((item * rows.strides[0] + head * rows.strides[1]) * rows.capacity + position * rows.pitch)


@unrolled
def _count_to_widen(rows: Rows, count: Any) -> Any:
    return 0 if rows.data.dtype.kind == "f" else count * rows.depth


@unrolled
def _widen(source: Pointer, target: Pointer) -> None:
    store(target, widened(load(source)))


@unrolled
def _either(first: Pointer, room: Pointer) -> Pointer:
    return first if first.dtype.kind == "f" else room


@routine
def _as_floats(rows: Rows, first: Pointer, count: int, room: Pointer) -> Pointer:
    """Rows of bytes follow each other without a gap."""
    for index in range(0, _count_to_widen(rows, count), LANES):
        _widen(first + index, room + index)
    return _either(first, room)


@unrolled
def _pack_queries(queries: Rows, first: Pointer, count: Any, index: Any, panel: Pointer) -> None:
    for line, vector in enumerate(across(first + index, queries.pitch, 0, count - 1)):
        store(panel + (index + line) * TILE_COLUMNS, vector)


@routine
def _score(heads: Heads, keys: Rows, first: Pointer, count: int, panel: Pointer, scores: Pointer) -> None:
    for key in range(0, count, TILE_ROWS):
        rows = row_starts(first, keys.pitch, key, count - 1, TILE_ROWS)
        tile = tile_product(rows, 1, panel, TILE_COLUMNS, keys.depth, TILE_VECTORS)
        _store_scores(heads, tile, scores + key * TILE_COLUMNS)


@unrolled
def _mask(kernel: "AttendBlocks", bias: Pointer, count: Any, key: Any, limits: Pointer, scores: Pointer) -> None:
    """For SQUARE keys and `count` queries. `limits` has where each of those starts to see, and then where it stops."""
    heads, strides = kernel.heads, kernel.heads.bias_strides
    if kernel.bias_varies:
        biases = across(bias + key, strides[2], 0, count - 1)
    else:
        biases = [splat(bias[(key + line) * strides[3]], TILE_COLUMNS) for line in range(SQUARE)]
    first, stop = load(limits, TILE_COLUMNS), load(limits + TILE_COLUMNS, TILE_COLUMNS)
    for line, vector in enumerate(biases):
        place, own = scores + line * TILE_COLUMNS, convert(key + line, np.int32)
        seen = (first <= own) & (stop > own)
        store(place, where(seen, biased(heads, load(place, TILE_COLUMNS), vector), MINUS_INFINITY))


@routine
def highest_score(scores: Pointer, count: int, peak: Vector) -> Vector:
    highest, other = peak, peak
    for index in range(0, count, 2):
        highest = max(highest, load(scores + index * TILE_COLUMNS, TILE_COLUMNS))
        other = max(other, load(scores + min(index + 1, count - 1) * TILE_COLUMNS, TILE_COLUMNS))
    return max(highest, other)


@routine
def _weigh(scores: Pointer, count: int, peak: Vector, total: Vector) -> tuple[Vector, Vector, Vector]:
    """Turn scores into weights. It gives the new peak and total, and the factor for all that was weighed before."""
    highest = highest_score(scores, count, peak)
    factor = _exp(peak - highest)
    total = total * factor
    for index in range(count):
        weights = _exp(load(scores + index * TILE_COLUMNS, TILE_COLUMNS) - highest)
        store(scores + index * TILE_COLUMNS, weights)
        total = total + weights
    return highest, total, factor


@unrolled
def _last_tile(values: Rows) -> int:
    return (values.depth - 1) // TILE_ROWS * TILE_ROWS


@unrolled
def _columns(values: Rows, start: Pointer, first: Any, is_last: bool) -> list[Pointer]:
    count = (values.depth - 1) % TILE_ROWS + 1 if is_last else TILE_ROWS
    return [start + (first + number) for number in range(count)]


@unrolled
def _add_tile(tile: Tile, results: Pointer, factor: Vector) -> None:
    for row, totals in enumerate(tile):
        place = results + row * TILE_COLUMNS
        store(place, fma(load(place, TILE_COLUMNS), factor, join(totals)))


@routine
def _add_values(values: Rows, start: Pointer, count: int, weights: Pointer, results: Pointer, factor: Vector) -> None:
    pitch, last = values.pitch, _last_tile(values)
    for first in range(0, last, TILE_ROWS):
        tile = tile_product(_columns(values, start, first, False), pitch, weights, TILE_COLUMNS, count, TILE_VECTORS)
        _add_tile(tile, results + first * TILE_COLUMNS, factor)
    rest = tile_product(_columns(values, start, last, True), pitch, weights, TILE_COLUMNS, count, TILE_VECTORS)
    _add_tile(rest, results + last * TILE_COLUMNS, factor)


@unrolled
def _normalise(heads: Heads, results: Pointer, reciprocals: Vector) -> None:
    store(results, normalised(heads, load(results, TILE_COLUMNS), reciprocals))


@unrolled
def _write(y: Rows, first: Pointer, results: Pointer, lane: Any, count: Any, column: Any) -> None:
    """A tile's width of the results of SQUARE queries, from `lane` on."""
    last = y.depth - 1 if y.depth % TILE_COLUMNS else column + TILE_COLUMNS
    for line, vector in enumerate(across(results + lane, TILE_COLUMNS, column, last)):
        with when(lane + line < count):
            for start in range(0, min(y.depth, TILE_COLUMNS), LANES):
                place, left = first + ((lane + line) * y.pitch + column + start), y.depth - column - start
                store_partial(place, take(vector, start, LANES), left if y.depth % TILE_COLUMNS else LANES)


@parameters
class AttendBlocks(Kernel):
    heads: Heads
    queries: Rows
    keys: Rows
    values: Rows
    y: Rows
    bias_varies: bool = static()  # from query to query
    chunk: int  # of the keys
    space: Pointer

    def run(self, worker: int, workers: int, thread: int) -> None:
        heads, keys, values = self.heads, self.keys, self.values
        panel, blocks = self.space + thread * space_size(keys, values, self.chunk), ceil_div(heads.count, TILE_COLUMNS)
        results = panel + round_up(keys.depth, SQUARE) * TILE_COLUMNS
        scores, limits = results + values.depth * TILE_COLUMNS, room_for_limits()
        room = scores + self.chunk * TILE_COLUMNS
        begin, end = share(heads.batch * heads.heads * blocks, worker, workers)
        for number in range(begin, end):
            block, first, stop = begin_block(self, number, limits, panel, results)
            item, head = block[0], block[1]
            group = head // (heads.heads // heads.groups)
            peak, total = before_any_key(heads, head, TILE_COLUMNS)
            for key in range(first, stop, self.chunk):
                size = min(stop - key, self.chunk)
                _score(heads, keys, _as_floats(keys, row_of(keys, item, group, key), size, room), size, panel, scores)
                mask_chunk(self, block, key, size, limits, scores)
                peak, total, factor = _weigh(scores, size, peak, total)
                chunk = _as_floats(values, row_of(values, item, group, key), size, room)
                _add_values(values, chunk, size, scores, results, factor)
            end_block(self, block, results, total)


# Its item, its head, its first query and its count of them. All see the keys from the fifth to the sixth with no bias.
Block = tuple[int, int, int, int, int, int]


@routine
def begin_block(
    kernel: AttendBlocks, number: int, limits: Pointer, panel: Pointer, results: Pointer
) -> tuple[Block, int, int]:
    """Packs a block's queries and clears its results. It gives the block, and the keys that any of its queries sees."""
    heads, queries = kernel.heads, kernel.queries
    blocks = ceil_div(heads.count, TILE_COLUMNS)
    row, query = number // blocks, number % blocks * TILE_COLUMNS
    item, head, count = row // heads.heads, row % heads.heads, min(heads.count - query, TILE_COLUMNS)
    first, stop, low, high = heads.length, 0 * query, 0 * query, heads.length
    for lane in range(TILE_COLUMNS):
        view = view_of(heads, item, head, query + min(lane, count - 1))
        first, stop = min(first, view[FIRST]), max(stop, view[STOP])
        low, high = max(low, view[FIRST]), min(high, view[PLAIN])
        limits[lane], limits[TILE_COLUMNS + lane] = view[FIRST], view[STOP]
    for index in range(0, queries.depth, SQUARE):
        _pack_queries(queries, row_of(queries, item, head, query), count, index, panel)
    for index in range(kernel.values.depth):
        store(results + index * TILE_COLUMNS, zeros(TILE_COLUMNS))
    return (item, head, query, count, low, high), first, stop


@routine
def mask_chunk(kernel: AttendBlocks, block: Block, key: int, size: int, limits: Pointer, scores: Pointer) -> None:
    item, head, query, count, low, high = block
    bias = bias_row(kernel.heads, item, head, query)
    for index in range(0, size, SQUARE):
        if key + index < low or key + min(index + SQUARE, size) > high:
            _mask(kernel, bias, count, key + index, limits, scores + index * TILE_COLUMNS)


@routine
def end_block(kernel: AttendBlocks, block: Block, results: Pointer, total: Vector) -> None:
    item, head, query, count, _, _ = block
    for index in range(kernel.values.depth):
        _normalise(kernel.heads, results + index * TILE_COLUMNS, 1.0 / total)
    for column in range(0, kernel.values.depth, TILE_COLUMNS):
        for lane in range(0, count, SQUARE):
            _write(kernel.y, row_of(kernel.y, item, head, query), results, lane, count, column)


@unrolled
def room_for_limits() -> Pointer:
    return local(2 * TILE_COLUMNS, np.int32)
