"""The factors of `cross_sums`, brought to one size: a sum keeps the digits of both terms only where they are alike.

Rows are scaled by powers of two, and so are channels of weights that differ much. What no scale suits is multiplied
plainly. A row's scale and kind depend on that row alone.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.ir.pieces import pieces
from neurun_py.ir.tensor import FLOAT32, INT32
from neurun_py.kernels.matmul.patches import Patches, gather_tile
from neurun_py.simd import (
    LANES,
    Pointer,
    Subkernel,
    Vector,
    convert,
    fma,
    load,
    minimum,
    parameters,
    reinterpret,
    round_up,
    sqrt,
    static,
    store,
    take,
    unrolled,
    where,
    zeros,
)
from neurun_py.simd.vector import fold_each, lane_bits

SIGNS = (1, 0, 0, -1, 0, 0)  # of the pairs that begin at the inputs of one turn
SPAN = 96  # the inputs whose weights stay in the first-level cache together

# These bound sums of squares. The rounding grows with the root of each.
_MOST_SPREAD = 2.0**7  # between the weights of two channels, unless they are scaled
_MOST_WASTE = 2.0**6  # of a row, over the same row with each input counted by its weights
_MOST_CONTRAST = 2.0**14  # of a row so counted, over its inputs in one lane, for that to count as strong
_FAINT, _RUN, _FAINT_RUN = 2.0**-10, 16, 2.0**-8  # shares of the expected square: of one weight, and of a run of them
_LARGEST = 2.0**60  # and its inverse is the smallest
_LEAST_EXPONENT = -100  # of a channel's factor, whose inverse must be finite

# The parts of a layer's terms. For each input there are its weights' share of the squares, and its sign. For each
# channel there are what its pairs take off the totals, and the factor that undoes its scale.
HEAD, GAINS, PAIR_SIGNS, OFFSETS, FACTORS = range(5)
# The head has the sum of squares that rows are scaled to, or 0 if the weights do not suit, and the most weights of one
# channel that are near 0.
LENGTH, MOST_IGNORED = range(2)


def part_start(part: int, inputs: Any, channels: Any) -> Any:
    """`inputs` is the depth in whole vectors."""
    return sum([LANES, inputs, inputs, channels][:part])


def _is_even(shares: np.ndarray) -> bool:
    """Whether no channel has a run of faint weights, or many, as a filter bank has. A row may be large there."""
    depth = shares.shape[1]
    runs = shares[:, : depth // _RUN * _RUN].reshape(len(shares), -1, _RUN) @ np.ones(_RUN, FLOAT32)
    faint = (shares < _FAINT).sum(axis=1, dtype=INT32)
    return bool(runs.min() > _RUN * _FAINT_RUN and faint.max() < _RUN + depth // 6)


def layer_terms(matrix: np.ndarray) -> np.ndarray:
    """Of weights as [channels, depth]. One that is not finite puts its channel's squares out of range."""
    (channels, depth), turns = matrix.shape, matrix.shape[1] // len(SIGNS)
    inputs = round_up(depth, LANES)
    terms = np.zeros(part_start(FACTORS, inputs, channels) + channels, FLOAT32)
    head, gains, signs, offsets, factors = np.split(terms, [part_start(n, inputs, channels) for n in range(1, 5)])
    signs[: turns * len(SIGNS)], factors[:] = SIGNS * turns, 1
    squares = np.concatenate([np.square(matrix[rows], dtype=np.float64).sum(axis=1) for rows in pieces(matrix, 64)])
    if not 1 / _LARGEST < (most := squares.max()) < _LARGEST:
        return terms
    if squares.min() * _MOST_SPREAD < most:
        factors[:] = np.where(squares, np.ldexp(1.0, np.frexp(np.sqrt(squares / most))[1].clip(_LEAST_EXPONENT, 0)), 0)
    scales, total = 1 / np.where(factors, factors, 1)[:, None], np.zeros(depth)
    squares *= scales[:, 0].astype(np.float64) ** 2
    for rows in pieces(matrix, 64):
        piece = matrix[rows] * scales[rows]
        firsts, seconds = (piece[:, start : turns * len(SIGNS) : 3] for start in (0, 1))
        offsets[rows] = (firsts * seconds) @ -signs[: turns * len(SIGNS) : 3]
        total += np.einsum("ck,ck->k", piece, piece)
    gains[:depth] = total / total.mean()
    most_small, is_even = 0, True
    for rows in pieces(matrix, 64):
        # Each weight's square, over what its channel and its input would lead one to expect.
        expected = np.outer(np.float32(squares[rows] / depth), gains[:depth])
        shares = np.divide(np.square(matrix[rows] * scales[rows]), expected, np.ones_like(expected), where=expected > 0)
        most_small = max(most_small, (shares < 1 / depth**2).sum(axis=1, dtype=INT32).max())
        is_even = is_even and _is_even(shares)
    if is_even and most_small < LANES:
        head[LENGTH] = np.sqrt(max(squares[squares > 0].min(), most / _MOST_SPREAD) * most)
        head[MOST_IGNORED] = most_small
    return terms


@parameters
class Scaled:
    """Tiles of scaled rows. Spare rows repeat the last."""

    height: int = static()
    terms: Pointer  # the layer's
    inputs: int
    channels: int
    # [1 + spans, tiles, height, SPAN]. In the first, a tile has a bit for each plain row, and then for each row what
    # its pairs take off the totals, and the factor that undoes its scale.
    span_size: int

    def part(self, part: int) -> Pointer:
        return self.terms + part_start(part, self.inputs, self.channels)

    def head(self, band: Pointer, top: Any) -> tuple[Pointer, Pointer, Pointer]:
        first = band + top * SPAN
        return reinterpret(first, INT32), first + 1, first + (1 + self.height)

    def row(self, band: Pointer, row: Any, start: Any) -> Pointer:
        return band + ((1 + start // SPAN) * self.span_size + row * SPAN)


@parameters
class ScaleRows(Subkernel):
    patches: Patches
    scaled: Scaled
    rooms: Pointer  # a tile's rows for each thread
    room_size: int

    def run(self, first: int, stop: int, band: Pointer, thread: int) -> None:
        """Row `r` of the input becomes row `r` of `band`."""
        depth, height = self.patches.depth, self.scaled.height
        for top in range(first, stop, height):
            count = min(height, stop - top)
            rows, sums = _start(
                self, gather_tile(self.patches, top, count, self.rooms + thread * self.room_size), count
            )
            for index in range(0, depth, LANES):
                sums = _add_to_sums(self.scaled, sums, rows, index)
            scales = _scales(self.scaled, sums, band, top)
            for start in range(0, depth, SPAN):
                for index in range(min(SPAN, depth - start) // LANES):
                    _scale(self.scaled, rows, scales, band, top, start, index * LANES)


@unrolled
def _start(kernel: ScaleRows, first: Pointer, count: Any) -> tuple[list[Pointer], list[list[Vector]]]:
    rows = [first + minimum(number, count - 1) * kernel.patches.depth for number in range(kernel.scaled.height)]
    return rows, [[zeros()] * 3] * len(rows)


@unrolled
def _add_to_sums(scaled: Scaled, sums: Any, rows: Sequence[Pointer], index: Any) -> list[list[Vector]]:
    gains, signs, result = load(scaled.part(GAINS) + index), load(scaled.part(PAIR_SIGNS) + index), []
    for row, (squares, counted, pairs) in zip(rows, sums, strict=True):
        values, partners = load(row + index), where(signs != 0, load(row + (index + 1)), 0.0)
        square = values * values
        result.append([squares + square, fma(square, gains, counted), fma(values * signs, partners, pairs)])
    return result


@unrolled
def _scales(scaled: Scaled, sums: Any, band: Pointer, top: Any) -> Vector:
    each_row = functools.partial(fold_each, combine=operator.add)
    squares, counted, pairs = map(each_row, zip(*sums, strict=True))
    strong = each_row([where(own[1] * _MOST_CONTRAST > counted[row], 1.0, zeros()) for row, own in enumerate(sums)])
    # Then no channel ignores all of the large inputs.
    suits = (strong > scaled.terms[MOST_IGNORED]) & (counted * _MOST_WASTE > squares)
    suits &= (squares > 1 / _LARGEST) & (squares < _LARGEST)
    nearest = reinterpret(reinterpret(sqrt(2 * scaled.terms[LENGTH] / squares), INT32) & 0x7F800000, FLOAT32)
    scales, (plain, offsets, factors) = where(suits, nearest, 1.0), scaled.head(band, top)
    plain[0] = convert(lane_bits(take(~suits, 0, scaled.height)), INT32)
    store(offsets, take(where(suits, -pairs * scales * scales, 0.0), 0, scaled.height))
    store(factors, take(1 / scales, 0, scaled.height))
    return scales


@unrolled
def _scale(
    scaled: Scaled, rows: Sequence[Pointer], scales: Vector, band: Pointer, top: Any, start: Any, index: Any
) -> None:
    for number, row in enumerate(rows):
        store(scaled.row(band, top + number, start) + index, load(row + (start + index)) * scales[number])
