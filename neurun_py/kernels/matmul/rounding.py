"""`precision: int8`. Each row of the input and each channel of the weights is rounded to bytes, by a scale of its own.

One large value would leave the rest of its row few levels. So both are first mixed by a Hadamard matrix, which changes
no product and spreads such a value over 32 places. Without QUADS, the scales also keep the length of each run that
is summed in 16 bits so short that no sum can overflow.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options
from neurun_py.ir import Node, ops
from neurun_py.ir.pieces import pieces
from neurun_py.ir.tensor import FLOAT32, INT8
from neurun_py.kernels.epilogue import build_epilogue, channel_epilogue_nodes
from neurun_py.kernels.matmul.byte_tiles import COLUMNS, byte_product, describe_tile, packed_bytes, product_seconds
from neurun_py.kernels.matmul.lists import (
    MOST_IN_A_PAIR,
    SHIFT,
    SPAN,
    Lists,
    count_of,
    first_entry,
    new_lists,
    next_entry,
    squared_lengths,
    write_head,
    write_row,
)
from neurun_py.kernels.matmul.patches import Patches, gather_patch, patches_of
from neurun_py.kernels.rule import CYCLE, Context, Rule
from neurun_py.semantics.digits import has_finite_weights
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    absolute,
    ceil_div,
    fma,
    load,
    maximum,
    parameters,
    round_up,
    routine,
    scratch,
    share,
    shuffle,
    splat,
    sqrt,
    store,
    take,
    unrolled,
    vector_of,
    zeros,
)
from neurun_py.simd.integer import QUADS
from neurun_py.simd.kernel import whole_lines
from neurun_py.simd.levels import MOST_LEVEL, greater_size, inverse_of, rounded_to_int16, whole_peak
from neurun_py.simd.vector import fold_lanes

# In a smaller layer, rounding the input costs what the product gains. A window's pixels are rounded for each place.
LEAST_DEPTH, LEAST_CHANNELS, LEAST_WINDOW_CHANNELS = 128, 64, 128
# A row's parts are mixed, and then the lanes that lie these distances apart. Neighbours share a bound, and stay apart.
_PARTS, _DISTANCES = 8, (2, 4)
_RUN = 2 * max(_DISTANCES)  # the lanes that are mixed among themselves
_WIDTH = max(LANES, _RUN)
_ZERO = 128 if QUADS else 0  # of the rows
# The most length of the 16 inputs and of the 16 weights of a sum. Rounding adds up to 2 to each, and by the
# Cauchy-Schwarz inequality the sum is at most the product of the two.
_INPUTS_LENGTH = 169
_WEIGHTS_LENGTH = np.iinfo(np.int16).max // (_INPUTS_LENGTH + 2) - 2
_CYCLES_FOR_A_VECTOR = 7


def _mixed(parts: Sequence[Any]) -> list[Any]:
    """Vectors or arrays. Two parts change sign first, or a row's mean would gather in one part."""
    parts = [-part if number % 4 == 3 else part for number, part in enumerate(parts)]
    for _ in range(_PARTS.bit_length() - 1):
        pairs = list(zip(parts[::2], parts[1::2], strict=True))
        parts = [a + b for a, b in pairs] + [a - b for a, b in pairs]
    return parts


@parameters
class RoundRows(Kernel):
    patches: Patches
    lists: Lists
    room: Pointer  # two rows for each worker
    room_pitch: int

    def run(self, worker: int, workers: int) -> None:
        lists, depth = self.lists, self.patches.depth
        mixed, part = self.room + 2 * worker * self.room_pitch, depth // _PARTS
        first, last = share(ceil_div(lists.rows, lists.tile_rows), worker, workers)
        for tile in range(first, last):
            count_of(lists, tile)[0] = depth // SPAN
            for number in range(min(lists.tile_rows, lists.rows - tile * lists.tile_rows)):
                row = tile * lists.tile_rows + number
                x, peaks = gather_patch(self.patches, row, mixed + self.room_pitch), zeros(_WIDTH)
                for index in range(0, part, _WIDTH):
                    peaks = _mix(x, mixed, part, min(index, part - _WIDTH), peaks)
                scale = _scale(mixed, depth, peaks)
                lists.scales[row], inverse, entry = scale[0], inverse_of(scale), first_entry(lists, tile)
                for start in range(0, depth, SPAN):
                    write_head(entry, start, 1)
                    _round(lists, entry, number, mixed + start, inverse)
                    entry = next_entry(lists, entry)


@unrolled
def _mix(x: Pointer, mixed: Pointer, part: Any, index: Any, peaks: Vector) -> Vector:
    vectors = _mixed([load(x + (number * part + index), _WIDTH) for number in range(_PARTS)])
    for distance in _DISTANCES:
        signs = vector_of([-1.0 if lane & distance else 1.0 for lane in range(_WIDTH)])
        vectors = [fma(vector, signs, _partners(vector, distance)) for vector in vectors]
    for number, vector in enumerate(vectors):
        store(mixed + (number * part + index), vector)
    while len(vectors) > 1:
        vectors = list(map(greater_size, vectors[::2], vectors[1::2]))
    return greater_size(peaks, vectors[0])


@routine
def _scale(mixed: Pointer, depth: int, peaks: Vector) -> Vector:
    """In every lane."""
    peak, pairs, squares = take(whole_peak(peaks), 0, LANES), zeros(), zeros(4)
    for start in range(0, _bounded_depth(depth), SPAN):
        pairs, squares = _bounds(mixed + start, inverse_of(peak), pairs, squares)
    return _within_bounds(peak, pairs, squares)


@unrolled
def _bounded_depth(depth: Any) -> Any:
    return 0 if QUADS else depth


def _partners(vector: Vector, distance: int) -> Vector:
    return shuffle(vector, vector, [lane ^ distance for lane in range(vector.lanes)])


@unrolled
def _bounds(span: Pointer, inverse: Vector, pairs: Vector, squares: Vector) -> tuple[Vector, Vector]:
    """The largest sum of two neighbours, and the largest squared length of a sum's inputs, as shares of the peak."""
    total = zeros()
    for start in range(0, SPAN, LANES):
        vector = load(span + start) * inverse
        pairs, total = maximum(pairs, absolute(vector + _partners(vector, 1))), fma(vector, vector, total)
    while total.lanes > 4:
        total = take(total, 0, total.lanes // 2) + take(total, total.lanes // 2, total.lanes // 2)
    return pairs, maximum(squares, total + _partners(total, 1))


@unrolled
def _within_bounds(peak: Vector, pairs: Vector, squares: Vector) -> Vector:
    if QUADS:
        return peak / MOST_LEVEL
    # Rounding adds up to 1 to a pair.
    for_pairs = maximum(fold_lanes(pairs, maximum), 1.0) / (MOST_IN_A_PAIR - 1)
    return peak * splat(maximum(for_pairs, sqrt(fold_lanes(squares, maximum)) / _INPUTS_LENGTH))


@unrolled
def _round(lists: Lists, entry: Pointer, row: Any, span: Pointer, inverse: Vector) -> None:
    vectors = [load(span + start) for start in range(0, SPAN, LANES)]
    write_row(lists, entry, row, rounded_to_int16(vectors, inverse, _ZERO - SHIFT))


def _packed(weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    matrix = weights.reshape(len(weights), -1)
    (channels, depth), padded = matrix.shape, round_up(matrix.shape[1], _PARTS * _RUN)
    levels, scales = np.empty((padded, channels), INT8), np.empty(channels, FLOAT32)
    # With the channels along the last axis, numpy's loops are long.
    for rows in pieces(matrix, COLUMNS):
        piece = np.zeros((padded, len(scales[rows])), FLOAT32)
        piece[:depth] = matrix[rows].T / (_PARTS << len(_DISTANCES))
        mixed = np.concatenate(_mixed(np.split(piece, _PARTS)))
        for distance in _DISTANCES:
            low, high = np.moveaxis(mixed.reshape(-1, 2, distance * mixed.shape[1]), 1, 0)
            low[:], high[:] = low + high, low - high
        peaks = np.maximum(np.maximum(mixed.max(axis=0), -mixed.min(axis=0)), np.finfo(FLOAT32).tiny)
        mixed /= peaks
        step = np.float32(1 / MOST_LEVEL)
        if not QUADS:
            step = np.maximum(step, np.sqrt(squared_lengths(mixed)) / _WEIGHTS_LENGTH)
        levels[:, rows], scales[rows] = np.rint(mixed / step), peaks * step
    return packed_bytes(levels.T, input_zero=_ZERO, affine=(scales, bias))


def is_large(node: Node) -> bool:
    """Whether `precision: int8` would round a FullyConnected or a Conv2D."""
    x, weights, bias = node.inputs
    if not (x.dtype == weights.dtype == FLOAT32 and weights.constant and bias.constant):
        return False
    channels, depth = weights.shape[0], math.prod(weights.shape[1:])
    least = LEAST_CHANNELS if depth == weights.shape[-1] else LEAST_WINDOW_CHANNELS
    is_one_group = getattr(node.op, "groups", 1) == 1
    return is_one_group and depth >= LEAST_DEPTH and channels >= least and has_finite_weights(node)


def is_rounded(node: Node) -> bool:
    return node.precision == "int8" and is_large(node)


def _rounding_seconds(node: Node) -> float:
    channels, depth = node.inputs[1].shape[0], math.prod(node.inputs[1].shape[1:])
    return node.output.type.size // channels * depth * (_CYCLES_FOR_A_VECTOR * CYCLE / LANES)


def _seconds(node: Node, options: Options) -> float:
    channels, depth = node.inputs[1].shape[0], math.prod(node.inputs[1].shape[1:])
    return _rounding_seconds(node) + product_seconds(node.output.type.size // channels, channels, depth)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, (_, weights, bias) = nodes[0], nodes[0].inputs
    patches = patches_of(node, _PARTS * _RUN, context)
    lists = new_lists(node.output.type.size // weights.shape[0], patches.depth, is_rounded=True)
    parts = context.parts(_rounding_seconds(node), ceil_div(lists.rows, lists.tile_rows))
    pitch = whole_lines(patches.depth + LANES)
    room = scratch(2 * parts * pitch, FLOAT32)
    rounding = RoundRows(patches=patches, lists=lists, room=room, room_pitch=pitch, parts=parts)
    panels = context.weights.packed("rounded", _packed, weights, bias)
    product = byte_product(lists, panels, *build_epilogue(nodes, -1, context.weights), context)
    return CompiledStep([rounding, product], method=f"product, {describe_tile(product)}, precision int8")


def rule_for(operation: type[ops.Op]) -> Rule:
    return Rule(
        operations=(operation,),
        refusal=lambda node: None if is_rounded(node) else "it has no reason to round it",
        cost=_seconds,
        extend=channel_epilogue_nodes,
        build=_build,
        priority=2,
    )
