"""The input of a product of bytes: for each tile of rows, a list of spans along the depth.

x86 without VNNI multiplies bytes twice as fast as 16-bit values, but into sums of 16 bits. Most inputs lie near their
zero point, so a span of them seldom could overflow those. A span that could is listed twice, as two digits that cannot.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.ir import Operand
from neurun_py.ir.pieces import pieces
from neurun_py.ir.tensor import FLOAT32, INT8, INT32, UINT8
from neurun_py.kernels.matmul.panels import tile_rows_for
from neurun_py.kernels.rule import Context
from neurun_py.simd import (
    LANES,
    REGISTERS,
    TARGET,
    Kernel,
    Pointer,
    Vector,
    any_lane,
    ceil_div,
    convert,
    fold_lanes,
    iota,
    load,
    maximum,
    minimum,
    parameters,
    reinterpret,
    round_up,
    routine,
    scratch,
    share,
    splat,
    static,
    store,
    take,
    unrolled,
    when,
    where,
    zeros,
)
from neurun_py.simd.integer import PAIRS, QUADS, dot

MULTIPLIES_BYTES = bool(QUADS) or TARGET.has("ssse3")
ROWS = 6 if QUADS or REGISTERS == 32 else 3  # of a tile
SPAN = 32  # inputs
STEPS = SPAN // 4
# Each 16-bit sum has half of a span's inputs, and weights of -128 to 127. Two neighbours meet weights of 0 to 255.
_MOST_IN_A_SUM, MOST_IN_A_PAIR = 255, 127
_BASE = 32  # of the digits, which lie within -15 to 16
# What a dot product of bytes takes off each input.
SHIFT = 128 if QUADS and QUADS.activation == INT8 else 0

# The words of an entry, which is one span of a tile's rows. After these come each row's inputs, and then, unless there
# are QUADS, the start of each row's two sums.
SPAN_NUMBER, FACTOR, ENTRY_HEAD = range(3)


@parameters
class Lists:
    """A tile has the count of its entries, and then the entries."""

    words: Pointer
    pitch: int  # from tile to tile
    rows: int
    tile_rows: int = static()
    # Pointers to a value for each row, or None where the product needs none.
    zeros: Any  # int32
    sums: Any  # of the inputs less their zero point
    scales: Any
    # The most squared length of a sum's inputs that the weights are known to leave within 16 bits. See `safe_length`.
    safe: Pointer | None


def _entry_words(tile_rows: int) -> int:
    return ENTRY_HEAD + tile_rows * (STEPS if QUADS else STEPS + 1)


def row_bytes(lists: Lists, depth: int) -> int:
    return ceil_div(depth, SPAN) * 4 * _entry_words(lists.tile_rows) // lists.tile_rows


def new_lists(
    rows: int, depth: int, is_rounded: bool, has_sums: bool = False, safe: Pointer | None = None, tallest: int = ROWS
) -> Lists:
    """Rounded rows have a scale each, and are never listed as digits. Other rows have a zero point each."""
    tile_rows = tile_rows_for(rows, tallest)
    entries = ceil_div(depth, SPAN) * (1 if QUADS or is_rounded else 2)
    pitch, slots = round_up(1 + entries * _entry_words(tile_rows), 16), round_up(rows, tile_rows)
    return Lists(
        words=scratch(ceil_div(rows, tile_rows) * pitch, INT32),
        pitch=pitch,
        rows=rows,
        tile_rows=tile_rows,
        zeros=None if is_rounded else scratch(slots, INT32),
        sums=scratch(slots, INT32) if has_sums else None,
        scales=scratch(slots, FLOAT32) if is_rounded else None,
        safe=safe,
    )


def squared_lengths(weights: np.ndarray) -> np.ndarray:
    """Of [depth, channels], the greatest that each channel has among the runs that are summed in 16 bits."""
    padded = np.pad(weights, ((0, -len(weights) % SPAN), (0, 0)))
    return np.square(padded).reshape(-1, STEPS, 2, 2, weights.shape[1]).sum(axis=(1, 3)).max(axis=(0, 1))


def longest_safe(weights: np.ndarray) -> np.ndarray:
    """By the Cauchy-Schwarz inequality, a sum is at most the product of the lengths of its inputs and its weights."""
    middle = 128 if weights.dtype == UINT8 else 0
    matrix = weights.reshape(len(weights), -1)
    longest = max(squared_lengths(matrix[rows].T.astype(FLOAT32) - middle).max() for rows in pieces(matrix, 64))
    return np.array([np.iinfo(np.int16).max ** 2 // max(1, int(longest))], INT32)


def safe_length(weights: Operand, context: Context) -> Pointer | None:
    return None if QUADS else context.weights.packed(("safe length", weights.dtype), longest_safe, weights)


@unrolled
def count_of(lists: Lists, tile: Any) -> Pointer:
    return lists.words + tile * lists.pitch


@unrolled
def first_entry(lists: Lists, tile: Any) -> Pointer:
    return count_of(lists, tile) + 1


@unrolled
def next_entry(lists: Lists, entry: Pointer) -> Pointer:
    return entry + _entry_words(lists.tile_rows)


def inputs_of(entry: Pointer, row: Any) -> Pointer:
    return entry + (ENTRY_HEAD + row * STEPS)


def start_of(lists: Lists, entry: Pointer, row: Any) -> Pointer:
    return inputs_of(entry, lists.tile_rows) + row


def _pair_sums(values: Vector, factors: Vector | None = None) -> Vector:
    return dot(PAIRS, zeros(SPAN // 2, INT32), values, splat(np.int16(1), SPAN) if factors is None else factors)


def _two_sums(values: Vector, factors: Vector | None = None) -> Vector:
    """Of the first two of each four values, and of the last two."""
    sums = _pair_sums(values, factors)
    while sums.lanes > 2:
        sums = take(sums, 0, sums.lanes // 2) + take(sums, sums.lanes // 2, sums.lanes // 2)
    return sums


@unrolled
def write_head(entry: Pointer, start: Any, factor: int) -> None:
    entry[SPAN_NUMBER], entry[FACTOR] = convert(start // SPAN, INT32), np.int32(factor * 0x10001)


def write_row(lists: Lists, entry: Pointer, row: Any, values: Vector) -> None:
    """A span of int16. With QUADS they are as the instruction takes them, and otherwise less their zero point."""
    if not QUADS:  # the weights are stored with 128 added
        store(reinterpret(start_of(lists, entry, row), np.int16), convert(_two_sums(values) * -128, np.int16))
    store(reinterpret(inputs_of(entry, row), INT8), convert(values, INT8))


def _write(lists: Lists, entry: Pointer, start: Any, factor: int, rows: Sequence[Vector]) -> None:
    write_head(entry, start, factor)
    for number, values in enumerate(rows):
        write_row(lists, entry, number, values)


def _list(lists: Lists, tile: Any, entry: Pointer, start: Any, rows: Sequence[Vector]) -> Pointer:
    """Lists a span of each row, less its zero point, and gives the next free entry."""
    first = tile * lists.tile_rows
    for number, values in enumerate(rows if lists.sums is not None else ()):
        lists.sums[first + number] += fold_lanes(_pair_sums(values), operator.add)
    count_of(lists, tile)[0] += 1
    following = next_entry(lists, entry)
    if QUADS:
        offsets = [convert(lists.zeros[first + number] - SHIFT, np.int16) for number in range(len(rows))]
        _write(lists, entry, start, 1, list(map(operator.add, rows, offsets)))
        return following
    _write(lists, entry, start, 1, rows)
    assert lists.safe is not None
    sizes = [maximum(values, -values) for values in rows]
    pairs = functools.reduce(maximum, map(_pair_sums, sizes))
    sums = [(_two_sums(x) > _MOST_IN_A_SUM) & (_two_sums(x, x) > lists.safe[0]) for x in sizes]
    could_overflow = any_lane(pairs > MOST_IN_A_PAIR) | any_lane(functools.reduce(operator.or_, sums))
    with when(could_overflow):
        high = [(values + (_BASE // 2 - 1)) >> _BASE.bit_length() - 1 for values in rows]
        _write(lists, entry, start, _BASE, high)
        _write(lists, following, start, 1, [values - digit * _BASE for values, digit in zip(rows, high, strict=True)])
        count_of(lists, tile)[0] += 1
    return where(could_overflow, next_entry(lists, following), following)


@unrolled
def _begin_row(lists: Lists, row: Any, zero: Any) -> None:
    lists.zeros[row] = zero
    if lists.sums is not None:
        lists.sums[row] = 0


@parameters
class ListBytes(Kernel):
    """Rows of uint8 with one zero point."""

    x: Pointer
    zero: Pointer
    depth: int
    lists: Lists

    def run(self, worker: int, workers: int) -> None:
        lists = self.lists
        first, last = share(ceil_div(lists.rows, lists.tile_rows), worker, workers)
        for tile in range(first, last):
            for row in range(tile * lists.tile_rows, (tile + 1) * lists.tile_rows):
                _begin_row(lists, row, self.zero[0])
            count_of(lists, tile)[0], entry = 0, first_entry(lists, tile)
            for start in range(0, self.depth, SPAN):
                entry = _list_bytes(self, tile, entry, start)


@unrolled
def _list_bytes(kernel: ListBytes, tile: Any, entry: Pointer, start: Any) -> Pointer:
    lists, rows = kernel.lists, []
    zero, is_within = convert(kernel.zero[0], np.int16), iota(SPAN) < convert(kernel.depth - start, INT32)
    for number in range(lists.tile_rows):
        row = minimum(tile * lists.tile_rows + number, lists.rows - 1)
        rows.append(where(is_within, convert(load(kernel.x + (row * kernel.depth + start), SPAN), np.int16) - zero, 0))
    return _list(lists, tile, entry, start, rows)


@routine
def list_levels(lists: Lists, tile: int, rows: Pointer, count: int, depth: int) -> None:
    """`count` rows of whole spans. They hold whole floats, and none spans more than 255 together with 0."""
    for number in range(lists.tile_rows):
        row, lowest = rows + min(number, count - 1) * depth, zeros()
        for index in range(0, _depth_for_zero(depth), LANES):
            lowest = min(lowest, load(row + index))
        _begin_row(lists, tile * lists.tile_rows + number, _zero_for(lowest))
    count_of(lists, tile)[0], entry = 0, first_entry(lists, tile)
    for start in range(0, depth, SPAN):
        entry = _list_floats(lists, tile, entry, start, rows, count, depth)


@unrolled
def _depth_for_zero(depth: Any) -> Any:
    """Only QUADS take the zero point back."""
    return depth if QUADS else 0


@unrolled
def _zero_for(lowest: Vector) -> Any:
    return convert(-fold_lanes(lowest, minimum), INT32)


@unrolled
def _list_floats(lists: Lists, tile: Any, entry: Pointer, start: Any, rows: Pointer, count: Any, depth: Any) -> Pointer:
    spans = [rows + (minimum(number, count - 1) * depth + start) for number in range(lists.tile_rows)]
    return _list(lists, tile, entry, start, [convert(convert(load(span, SPAN), INT32), np.int16) for span in spans])
