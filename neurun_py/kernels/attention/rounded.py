"""`precision: int8` for attention with many queries, in the order of `prompt`. Without QUADS it takes 16 bits.

Each query and each key has a scale. The keys first lose their mean, which moves all of a query's scores alike. Each
channel of the values has a scale for each chunk, and a chunk's weights are shares of its own highest.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import FLOAT32, INT8, INT32, UINT8
from neurun_py.kernels.attention.heads import LOWEST, MINUS_INFINITY, Heads, before_any_key, row_part
from neurun_py.kernels.attention.prompt import (
    CHUNK,
    AttendBlocks,
    Rows,
    begin_block,
    end_block,
    highest_score,
    mask_chunk,
    room_for_limits,
    row_of,
)
from neurun_py.kernels.lanes import lane_sum
from neurun_py.kernels.matmul.strided import TILE_COLUMNS, TILE_ROWS, TILE_VECTORS, row_starts
from neurun_py.kernels.matmul.tiles import Tile, panel_vectors
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    ceil_div,
    convert,
    elementary,
    fma,
    join,
    keep_order,
    load,
    local,
    maximum,
    parameters,
    reinterpret,
    round_up,
    routine,
    scratch,
    share,
    splat,
    store,
    unrolled,
    where,
    zeros,
)
from neurun_py.simd.integer import PAIRS, QUADS, dot
from neurun_py.simd.levels import MOST_LEVEL, WHOLE, greater_size, inverse_of, rounded_bits, whole_peak
from neurun_py.simd.vector import as_factor, as_summed

LEAST_KEYS = 192  # with fewer, rounding the keys and values costs most of what the products gain
_DOT = QUADS or PAIRS
_IN_A_WORD = _DOT.depth
_LEVEL, _WEIGHT_LEVEL = (MOST_LEVEL, 255.0) if QUADS else (1023.0, 4095.0)
# What brings the queries and the weights into the instruction's type.
_QUERY_OFFSET, _WEIGHT_OFFSET = 128 * (_DOT.activation == UINT8), -128 * (_DOT.activation == INT8)


def is_long(node: Node) -> bool:
    """Whether `precision: int8` would round an Attention. The keys' mean must have no effect."""
    op, (queries, keys, _, _, last, sinks, *history) = node.op, node.inputs
    assert isinstance(op, ops.Attention)
    is_plain = not (history or op.softcap or op.fill or last.type.size or sinks.type.size) and keys.dtype == FLOAT32
    return is_plain and keys.shape[3] % 4 == 0 and queries.shape[2] > 1 and keys.shape[2] >= LEAST_KEYS


@parameters
class Levels:
    """Rounded keys or values. Each line has a scale, and what its totals start from."""

    words: Pointer
    scales: Pointer
    starts: Pointer


@unrolled
def _key_words(keys: Rows) -> int:
    return round_up(keys.depth, LANES) // _IN_A_WORD


@unrolled
def _channels(values: Rows) -> int:
    return round_up(round_up(values.depth, TILE_ROWS), LANES)


def _word(bits: Sequence[Vector]) -> Vector:
    """Joins `rounded_bits` lane by lane."""
    width = 32 // _IN_A_WORD
    word = bits[-1] << 32 - width
    for number, each in enumerate(bits[:-1]):
        word |= (each & (1 << width) - 1) << number * width
    return word


def _sums(total: Vector, words: Vector) -> Vector:
    """Adds up the signed levels in each lane."""
    return dot(_DOT, total, splat(np.ones(_IN_A_WORD, _DOT.activation).view(INT32)[0]), words)


@parameters
class RoundKeys(Kernel):
    """And the values."""

    keys: Rows
    values: Rows
    # Keys are [groups, length, words]. Values are [groups, chunks, words, channels], with a line for each channel.
    levels: tuple[Levels, Levels]
    batch: int
    groups: int
    length: int

    def run(self, worker: int, workers: int) -> None:
        keys, values, length = self.keys, self.values, self.length
        begin, end = share(self.batch * self.groups, worker, workers)
        mean = _room_for_mean(keys)
        for number in range(begin, end):
            item, group = number // self.groups, number % self.groups
            for start in range(0, keys.depth, LANES):
                store(mean + start, zeros())
            for key in range(length):
                _add_to_mean(keys, row_of(keys, item, group, key), mean, length)
            for key in range(length):
                _round_key(keys, row_of(keys, item, group, key), mean, self.levels[0], number * length + key)
            for key in range(0, length, CHUNK):
                chunk, first = number * ceil_div(length, CHUNK) + key // CHUNK, row_of(values, item, group, key)
                for channel in range(0, values.depth, LANES):
                    _round_values(values, first, min(length - key, CHUNK), self.levels[1], chunk, channel)


def rounding(heads: Heads, keys: Rows, values: Rows, parts: int) -> RoundKeys:
    def levels(lines: int, words: int) -> Levels:
        return Levels(words=scratch(lines * words, INT32), scales=scratch(lines, FLOAT32), starts=scratch(lines, INT32))

    batch, groups, length = heads.batch, heads.groups, heads.length
    for_keys = levels(batch * groups * length, _key_words(keys))
    for_values = levels(batch * groups * ceil_div(length, CHUNK) * _channels(values), CHUNK // _IN_A_WORD)
    both = for_keys, for_values
    return RoundKeys(keys=keys, values=values, levels=both, batch=batch, groups=groups, length=length, parts=parts)


@unrolled
def _room_for_mean(keys: Rows) -> Pointer:
    return local(round_up(keys.depth, LANES))


@unrolled
def _add_to_mean(keys: Rows, row: Pointer, mean: Pointer, length: Any) -> None:
    for start in range(0, keys.depth, LANES):
        store(mean + start, fma(row_part(row, start, keys.depth), 1.0 / convert(length, FLOAT32), load(mean + start)))


@unrolled
def _round_key(keys: Rows, row: Pointer, mean: Pointer, levels: Levels, line: Any) -> None:
    vectors = [row_part(row, start, keys.depth) - load(mean + start) for start in range(0, keys.depth, LANES)]
    peaks, total = zeros(), zeros(LANES, INT32)
    for vector in vectors:
        peaks = greater_size(peaks, vector)
    scale = whole_peak(peaks) / _LEVEL
    target = reinterpret(levels.words + line * _key_words(keys), _DOT.weight)
    for number, vector in enumerate(vectors):
        rounded = convert(rounded_bits(vector, inverse_of(scale)), _DOT.weight)
        store(target + number * LANES, rounded)
        total += convert(rounded, INT32)
    levels.scales[line], levels.starts[line] = scale[0], lane_sum(total) * -_QUERY_OFFSET


@routine
def _round_values(values: Rows, first: Pointer, count: int, levels: Levels, chunk: int, channel: int) -> None:
    peaks, line = zeros(), chunk * _channels(values) + channel
    for key in range(count):
        peaks = greater_size(peaks, load(first + (key * values.pitch + channel)))
    scale, total = _scale_of(peaks), _no_sums()
    words = levels.words + (chunk * (CHUNK // _IN_A_WORD) * _channels(values) + channel)
    for key in range(0, count, _IN_A_WORD):
        total = _round_word(values, first + channel, key, count, inverse_of(scale), words, total)
        words += _channels(values)
    store(levels.scales + line, scale)
    store(levels.starts + line, total)


@unrolled
def _scale_of(peaks: Vector) -> Vector:
    return peaks / _LEVEL


@unrolled
def _no_sums() -> Vector:
    return zeros(LANES, INT32)


@unrolled
def _round_word(
    values: Rows, first: Pointer, key: Any, count: Any, inverse: Vector, words: Pointer, total: Vector
) -> Any:
    """Keys beyond the count repeat the last one, and get no weight."""
    rows = row_starts(first, values.pitch, key, count - 1, _IN_A_WORD)
    word = _word([rounded_bits(load(row), inverse) for row in rows])
    store(words, word)
    return total + _sums(_no_sums(), word) * -_WEIGHT_OFFSET


@unrolled
def space_size(keys: Rows, values: Rows) -> int:
    """For a thread: a block's queries, its results and its scores of one chunk, each with a column for a query."""
    return (keys.depth + round_up(values.depth, TILE_ROWS) + CHUNK) * TILE_COLUMNS


@parameters
class AttendRounded(AttendBlocks):
    levels: tuple[Levels, Levels]

    def run(self, worker: int, workers: int, thread: int) -> None:
        heads, keys, values = self.heads, self.keys, self.values
        panel, blocks = self.space + thread * space_size(keys, values), ceil_div(heads.count, TILE_COLUMNS)
        results = panel + keys.depth * TILE_COLUMNS
        scores, limits = results + round_up(values.depth, TILE_ROWS) * TILE_COLUMNS, room_for_limits()
        begin, end = share(heads.batch * heads.heads * blocks, worker, workers)
        for number in range(begin, end):
            block, first, stop = begin_block(self, number, limits, panel, results)
            group = block[0] * heads.groups + block[1] // (heads.heads // heads.groups)
            scales = _round_queries(keys, panel) * heads.scale
            peak, total = before_any_key(heads, block[1], TILE_COLUMNS)
            for key in range(first - first % CHUNK, stop, CHUNK):
                size = min(heads.length - key, CHUNK)  # the values' starts are those of whole chunks
                _score(keys, self.levels[0], group * heads.length + key, size, panel, scales, scores)
                mask_chunk(self, block, key, size, limits, scores)
                peak, total, factor, gain = _weigh(scores, size, peak, total)
                chunk = group * ceil_div(heads.length, CHUNK) + key // CHUNK
                _add_values(values, self.levels[1], chunk, size, scores, results, factor, gain)
            end_block(self, block, results, total)


@routine
def _round_queries(keys: Rows, panel: Pointer) -> Vector:
    """In place. It gives their scales."""
    peaks = zeros(TILE_COLUMNS)
    for index in range(keys.depth):
        peaks = greater_size(peaks, load(panel + index * TILE_COLUMNS, TILE_COLUMNS))
    for word in range(keys.depth // _IN_A_WORD):
        _round_query_word(panel, word, inverse_of(_scale_of(peaks)))
    return _scale_of(peaks)


def _lines(panel: Pointer, word: Any) -> list[Vector]:
    return [load(panel + (word * _IN_A_WORD + line) * TILE_COLUMNS, TILE_COLUMNS) for line in range(_IN_A_WORD)]


@unrolled
def _round_query_word(panel: Pointer, word: Any, inverse: Vector) -> None:
    bits = [rounded_bits(line, inverse, _QUERY_OFFSET) for line in _lines(panel, word)]
    store(reinterpret(panel, INT32) + word * TILE_COLUMNS, _word(bits))


@unrolled
def _starts(rows: Sequence[Pointer]) -> Tile:
    return [[splat(row[0])] * TILE_VECTORS for row in rows]


@unrolled
def _multiply_add(tile: Tile, rows: Sequence[Pointer], index: Any, panel: Pointer) -> Tile:
    vectors = panel_vectors([reinterpret(panel, INT32)], TILE_VECTORS)
    tile = [
        [
            as_summed(dot(_DOT, total, vector, as_factor(row[index])))
            for total, vector in zip(totals, vectors, strict=True)
        ]
        for row, totals in zip(rows, tile, strict=True)
    ]
    keep_order()
    return tile


@routine
def _score(keys: Rows, levels: Levels, line: int, count: int, panel: Pointer, scales: Vector, scores: Pointer) -> None:
    for key in range(0, count, TILE_ROWS):
        tile = _starts(row_starts(levels.starts + line, 1, key, count - 1, TILE_ROWS))
        rows = row_starts(levels.words + line * _key_words(keys), _key_words(keys), key, count - 1, TILE_ROWS)
        for word in range(keys.depth // _IN_A_WORD):
            tile = _multiply_add(tile, rows, word, panel + word * TILE_COLUMNS)
        own = row_starts(levels.scales + line, 1, key, count - 1, TILE_ROWS)
        _store_scores(tile, own, scales, scores + key * TILE_COLUMNS)


@unrolled
def _store_scores(tile: Tile, own: Sequence[Pointer], scales: Vector, scores: Pointer) -> None:
    for row, totals in enumerate(tile):
        store(scores + row * TILE_COLUMNS, convert(join(totals), FLOAT32) * own[row][0] * scales)


@routine
def _weigh(scores: Pointer, count: int, peak: Vector, total: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """Turn scores into words of weights, in place.

    It gives the new peak and total, the factor for all that was weighed before, and that for these weights.
    """
    own = highest_score(scores, count, splat(LOWEST, TILE_COLUMNS))
    for index in range(count, round_up(count, _IN_A_WORD)):
        store(scores + index * TILE_COLUMNS, splat(MINUS_INFINITY, TILE_COLUMNS))
    sums, probe = _no_weights()
    for word in range(ceil_div(count, _IN_A_WORD)):
        sums, probe = _weigh_word(scores, word, own, sums, probe)
    return _joined(peak, total, own, sums, probe, round_up(count, _IN_A_WORD))


@unrolled
def _no_weights() -> tuple[Vector, Vector]:
    return zeros(TILE_COLUMNS, INT32), zeros(TILE_COLUMNS)


@unrolled
def _weigh_word(scores: Pointer, word: Any, peak: Vector, sums: Vector, probe: Vector) -> tuple[Vector, Vector]:
    """`probe` turns NaN if a score is."""
    distances = [maximum(line - peak, -math.log(4 * _WEIGHT_LEVEL)) for line in _lines(scores, word)]
    weights = [elementary.rough_exp(each, _WEIGHT_LEVEL) + (WHOLE + _WEIGHT_OFFSET) for each in distances]
    words = _word([reinterpret(each, INT32) for each in weights])
    store(reinterpret(scores, INT32) + word * TILE_COLUMNS, words)
    ones = splat(np.ones(_IN_A_WORD, _DOT.weight).view(INT32)[0], TILE_COLUMNS)
    return dot(_DOT, sums, words, ones), probe + sum(distances[1:], distances[0])


@unrolled
def _joined(peak: Vector, total: Vector, own: Vector, sums: Vector, probe: Vector, count: Any) -> Any:
    highest = maximum(peak, own)
    factor, gain = elementary.exp_of_negative(peak - highest), elementary.exp_of_negative(own - highest)
    weight = convert(sums - convert(count * _WEIGHT_OFFSET, INT32), FLOAT32)
    return highest, fma(total, factor, where(probe == probe, weight * gain, probe)), factor, gain


@routine
def _add_values(
    values: Rows,
    levels: Levels,
    chunk: int,
    count: int,
    weights: Pointer,
    results: Pointer,
    factor: Vector,
    gain: Vector,
) -> None:
    words, line = levels.words + chunk * (CHUNK // _IN_A_WORD) * _channels(values), chunk * _channels(values)
    for channel in range(0, values.depth, TILE_ROWS):
        tile, rows = _starts(_neighbours(levels.starts + (line + channel))), _neighbours(words + channel)
        for word in range(ceil_div(count, _IN_A_WORD)):
            tile = _multiply_add(tile, rows, word * _channels(values), weights + word * TILE_COLUMNS)
        _add_tile(tile, levels.scales + (line + channel), results + channel * TILE_COLUMNS, factor, gain)


@unrolled
def _neighbours(first: Pointer) -> list[Pointer]:
    return [first + number for number in range(TILE_ROWS)]


@unrolled
def _add_tile(tile: Tile, scales: Pointer, results: Pointer, factor: Vector, gain: Vector) -> None:
    for row, totals in enumerate(tile):
        place = results + row * TILE_COLUMNS
        store(place, fma(load(place, TILE_COLUMNS), factor, convert(join(totals), FLOAT32) * scales[row] * gain))
