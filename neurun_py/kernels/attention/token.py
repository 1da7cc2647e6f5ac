"""Attention with one query a head. Its time is that of reading the cache, and of copying it where it must move.

The cache is cut into chunks, each of which serves all heads of its group, and is copied, while it is at hand.
Each chunk has a softmax of its own, and a second kernel joins those. So workers can share a single head, and the
order of the sums does not depend on how many they are.
"""

import operator
from collections.abc import Sequence
from typing import Any

from neurun_py.kernels.attention.heads import (
    FIRST,
    LOWEST,
    MINUS_INFINITY,
    PLAIN,
    STOP,
    Cache,
    Fill,
    Heads,
    Update,
    before_any_key,
    bias_row,
    biased,
    end_of,
    head_at,
    kept_past,
    normalised,
    row_part,
    scaled,
    view_of,
)
from neurun_py.kernels.matmul.tiles import STREAMS, fetch
from neurun_py.simd import (
    LANES,
    REGISTERS,
    Kernel,
    Pointer,
    Vector,
    call,
    ceil_div,
    convert,
    elementary,
    fma,
    fold_lanes,
    iota,
    load,
    local,
    maximum,
    minimum,
    parameters,
    round_up,
    routine,
    share,
    splat,
    static,
    store,
    store_partial,
    unrolled,
    when,
    where,
    zeros,
)
from neurun_py.simd.control import address_in
from neurun_py.simd.kernel import LINE_FLOATS
from neurun_py.simd.vector import drain_stores, fold_each, store_past_cache
from neurun_py.simd.widening import widened

CHUNK = 64  # positions
# What a chunk leaves for a head: its highest score, the total of its weights, and from VALUES on its weighted values.
PEAK, TOTAL, VALUES = 0, 1, LINE_FLOATS
_AT_ONCE = REGISTERS // 2 * LANES  # of a value's elements
# A group's keys or values: where they are read, where they were before this run, and where they are after it.
Rows = tuple[Pointer, Pointer, Pointer]


def partial_size(depth: int) -> int:
    return VALUES + round_up(depth, LINE_FLOATS)


@unrolled
def _products(cache: Cache, query: Pointer, keys: Pointer, first: Any, stop: Any) -> Vector:
    """Of a query and a vector's worth of keys. Spare lanes repeat the last."""
    rows = [keys + minimum(first + lane, stop - 1) * cache.depth for lane in range(LANES)]
    totals = [zeros()] * LANES
    for start in range(0, cache.depth, LANES):
        part = row_part(query, start, cache.depth)
        totals = [fma(part, row_part(row, start, cache.depth), total) for row, total in zip(rows, totals, strict=True)]
    return fold_each(totals, operator.add)


@unrolled
def _within(scores: Vector, count: Any) -> Vector:
    return where(iota() < convert(count, "int32"), scores, MINUS_INFINITY)


@unrolled
def _highest(vector: Vector) -> Any:
    return fold_lanes(vector, maximum)


@unrolled
def _sum(vector: Vector) -> Any:
    return fold_lanes(vector, lambda a, b: a + b)


@unrolled
def _exp(x: Vector) -> Vector:
    return elementary.exp_of_negative(x)


@unrolled
def _no_totals(cache: Cache) -> list[Vector]:
    return [zeros()] * ceil_div(min(cache.depth, _AT_ONCE), LANES)


@unrolled
def _weighted(cache: Cache, totals: Sequence[Vector], weight: Any, row: Pointer, column: Any) -> list[Vector]:
    """Beyond the row's end, it reads its last vector again."""
    last = round_up(cache.depth, LANES) - LANES
    places = [
        number * LANES if last < _AT_ONCE else minimum(column + number * LANES, last) for number in range(len(totals))
    ]
    return [fma(weight, widened(load(row + place)), total) for place, total in zip(places, totals, strict=True)]


@unrolled
def _store_totals(cache: Cache, totals: Sequence[Vector], target: Pointer, column: Any) -> None:
    for number, total in enumerate(totals):
        store(target + minimum(column + number * LANES, round_up(cache.depth, LANES) - LANES), total)


@unrolled
def _is_moving(kernel: "AttendChunks", group: Any, stop: Any) -> Any:
    """Whether a chunk is read from the past, and copied meanwhile. Any other is first put in its place."""
    heads, update = kernel.heads, kernel.update
    if update is None or any(cache.depth % LANES or cache.data.dtype.kind != "f" for cache in kernel.caches):
        return stop < 0  # never
    moves = stop <= end_of(heads, group // heads.groups) - update.new
    for cache, source in zip(kernel.caches, update.sources, strict=True):
        moves &= (address_in(source.past) != address_in(cache.data)) & (address_in(cache.data) % (4 * LANES) == 0)
    return moves


@unrolled
def _rows(kernel: "AttendChunks", which: int, group: Any, is_moving: Any) -> Rows:
    target = head_at(kernel.caches[which], group)
    origin = target if kernel.update is None else kept_past(kernel.heads, kernel.update, which, group)
    return where(is_moving, origin, target), origin, target


@unrolled
def _pass_on(cache: Cache, rows: Rows, position: Any, is_moving: Any) -> None:
    """Copy one row, and ask for that of the next chunk."""
    _, origin, target = (start + position * cache.depth for start in rows)
    if STREAMS > 1:  # otherwise the processor runs ahead better by itself
        fetch(origin + CHUNK * cache.depth, cache.depth)
    with when(is_moving):
        for start in range(0, cache.depth // LANES * LANES, LANES):
            store_past_cache(target + start, load(origin + start))


@unrolled
def _fill(kernel: "AttendChunks", group: Any, first: Any, stop: Any, is_moving: Any) -> None:
    if kernel.fill is not None:
        with when(~is_moving):
            call(kernel.fill, group, first, stop)


@routine
def _weigh(heads: Heads, item: int, head: int, first: int, stop: int, weights: Pointer, partial: Pointer) -> None:
    bias = bias_row(heads, item, head, 0)
    for key in range(max(first, view_of(heads, item, head, 0)[PLAIN]), stop):
        weights[key - first] = biased(heads, weights[key - first], bias[key * heads.bias_strides[3]])
    peaks, totals = splat(LOWEST), zeros()
    for index in range(0, stop - first, LANES):
        peaks = max(peaks, load(weights + index))
    peak = _highest(peaks)
    for index in range(0, stop - first, LANES):
        vector = _exp(load(weights + index) - peak)
        store(weights + index, vector)
        totals = totals + vector
    partial[PEAK], partial[TOTAL] = peak, _sum(totals)


@parameters
class AttendChunks(Kernel):
    heads: Heads
    queries: Pointer
    caches: tuple[Cache, Cache]
    update: Update | None
    fill: Fill | None
    partials: Pointer  # [batch, heads, chunks, partial_size]
    partial_size: int

    def run(self, worker: int, workers: int) -> None:
        heads, keys, values, weights = self.heads, self.caches[0], self.caches[1], local(CHUNK)
        chunks, group_size = ceil_div(heads.length, CHUNK), heads.heads // heads.groups
        begin, end = share(heads.batch * heads.groups * chunks, worker, workers)
        for number in range(begin, end):
            group, chunk = number // chunks, number % chunks
            item, low, high = group // heads.groups, chunk * CHUNK, min(chunk * CHUNK + CHUNK, heads.length)
            is_moving = _is_moving(self, group, high)
            _fill(self, group, low, high, is_moving)
            key_rows, value_rows = _rows(self, 0, group, is_moving), _rows(self, 1, group, is_moving)
            # Rows are passed on at an even pace, so that memory works while the heads do.
            next_key, next_value, key_credit, value_credit = low, low, 0, 0
            for head in range(group % heads.groups * group_size, (group % heads.groups + 1) * group_size):
                view = view_of(heads, item, head, 0)
                first, stop = max(low, view[FIRST]), min(high, view[STOP])
                if first >= stop:
                    continue
                query = self.queries + (item * heads.heads + head) * keys.depth
                for key in range(first, stop, LANES):
                    products = _products(keys, query, key_rows[0], key, stop)
                    store(weights + (key - first), _within(scaled(heads, products), stop - key))
                    key_credit += LANES
                    while key_credit >= group_size and next_key < high:
                        _pass_on(keys, key_rows, next_key, is_moving)
                        next_key, key_credit = next_key + 1, key_credit - group_size
                partial = self.partials + ((item * heads.heads + head) * chunks + chunk) * self.partial_size
                _weigh(heads, item, head, first, stop, weights, partial)
                for column in range(0, values.depth, _AT_ONCE):
                    totals = _no_totals(values)
                    for key in range(first, stop):
                        row = value_rows[0] + key * values.depth
                        totals = _weighted(values, totals, weights[key - first], row, column)
                        value_credit += 1
                        if value_credit == group_size and next_value < high:
                            _pass_on(values, value_rows, next_value, is_moving)
                            next_value, value_credit = next_value + 1, 0
                    _store_totals(values, totals, partial + VALUES, column)
            for key in range(next_key, high if is_moving else low):
                _pass_on(keys, key_rows, key, is_moving)
            for key in range(next_value, high if is_moving else low):
                _pass_on(values, value_rows, key, is_moving)
        drain_stores()


@parameters
class JoinChunks(Kernel):
    heads: Heads
    partials: Pointer
    partial_size: int
    y: Pointer
    depth: int = static()

    def run(self, worker: int, workers: int) -> None:
        heads, depth, chunks = self.heads, self.depth, ceil_div(self.heads.length, CHUNK)
        begin, end = share(heads.batch * heads.heads, worker, workers)
        for row in range(begin, end):
            view = view_of(heads, row // heads.heads, row % heads.heads, 0)
            first = self.partials + (row * chunks + view[FIRST] // CHUNK) * self.partial_size
            size = (ceil_div(view[STOP], CHUNK) - view[FIRST] // CHUNK) * self.partial_size
            sink, weight = before_any_key(heads, row % heads.heads, LANES)
            peak = sink[0]
            for place in range(0, size, self.partial_size):
                peak = max(peak, first[place + PEAK])
            total = (weight * _exp(sink - peak))[0]
            for place in range(0, size, self.partial_size):
                factor = _exp(splat(first[place + PEAK] - peak))[0]
                first[place + PEAK], total = factor, fma(factor, first[place + TOTAL], total)
            for column in range(0, depth, LANES):
                weighted = zeros()
                for place in range(0, size, self.partial_size):
                    weighted = fma(first[place + PEAK], load(first + (place + VALUES + column)), weighted)
                result = normalised(heads, weighted, (1.0 / splat(total))[0])
                store_partial(self.y + (row * depth + column), result, depth - column)
