"""Transposes and permutes of any rank and element size."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from neurun_py.ir import Node, Permutation, Shape, ops
from neurun_py.ir.layout import moves_data, permute
from neurun_py.kernels.movement.copy import Box, as_bytes, copy_kernel
from neurun_py.kernels.nest import Axis, Nest, dense_strides, merged_axes, nest_of, offsets_at
from neurun_py.kernels.rule import BYTES_PER_SECOND, Context, Rule, memory_seconds
from neurun_py.kernels.step import CompiledStep, View, buffer
from neurun_py.simd import (
    LANES,
    Buffer,
    Kernel,
    Pointer,
    Vector,
    ceil_div,
    join,
    load,
    parameters,
    routine,
    share,
    shuffle,
    static,
    store,
    unrolled,
)

# Shuffles are cheap within this many bytes of a register, and dear across them.
SEGMENT_BYTES = 16
SEGMENTS = 2 if LANES >= 8 else 1
LINE_BYTES = 64
BLOCK_BYTES = 16 << 10


@parameters
class Walk:
    """One of the two axes that a transpose exchanges."""

    extent: int
    tile: int
    block: int
    x_stride: int
    y_stride: int


@parameters
class Transposing(Kernel):
    """Matrices whose rows are contiguous in `x` and whose columns are contiguous in `y`, in blocks of tiles."""

    rows: int = static()  # of a tile
    columns: int = static()
    # Whether a tile is one run of `x`, or of `y`.
    packed_rows: bool = static()
    packed_columns: bool = static()
    x: Pointer
    y: Pointer
    x_pitch: int
    y_pitch: int
    matrices: Nest
    outer: Walk
    inner: Walk

    def run(self, worker: int, workers: int) -> None:
        outer, inner = self.outer, self.inner
        outers, inners = ceil_div(outer.extent, outer.block), ceil_div(inner.extent, inner.block)
        first, stop = share(self.matrices.count * outers * inners, worker, workers)
        for number in range(first, stop):
            x_offset, y_offset = offsets_at(self.matrices, number // (outers * inners))
            start = number // inners % outers * outer.block, number % inners * inner.block
            _move_block(self, self.x + x_offset, self.y + y_offset, start[0], start[1])


@routine
def _move_block(kernel: Transposing, x: Pointer, y: Pointer, line: int, start: int) -> None:
    """The last tile along each axis moves back to end with it."""
    outer, inner = kernel.outer, kernel.inner
    last_line, stop = min(line + outer.block, outer.extent), min(start + inner.block, inner.extent)
    while line < last_line:
        across = min(line, outer.extent - outer.tile)
        source, target, place = x + across * outer.x_stride, y + across * outer.y_stride, start
        while place < stop:
            along = min(place, inner.extent - inner.tile)
            _move_tile(kernel, source + along * inner.x_stride, target + along * inner.y_stride)
            place += inner.tile
        line += outer.tile


def _transposed_segments(vectors: Sequence[Vector]) -> Sequence[Vector]:
    """Transpose the squares that the segments of the vectors form, side by side, by repeated zipping."""
    side, lanes = len(vectors), vectors[0].lanes
    half = side // 2
    low = [lane - lane % side + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [shuffle(a, b, [lane + skip for lane in low]) for a, b in pairs for skip in (0, half)]
    return vectors


@unrolled
def _move_tile(kernel: Transposing, x: Pointer, y: Pointer) -> None:
    rows, columns, side = kernel.rows, kernel.columns, SEGMENT_BYTES // x.dtype.itemsize
    lines = [x + row * kernel.x_pitch for row in range(rows)]
    if min(rows, columns) < side:
        whole = load(x, rows * columns) if kernel.packed_rows else join([load(line, columns) for line in lines])
        picks = np.arange(rows * columns).reshape(rows, columns).T
        for column, lanes in enumerate(picks.reshape(1, -1) if kernel.packed_columns else picks):
            store(y + column * kernel.y_pitch, shuffle(whole, whole, lanes.tolist()))
        return
    height = min(rows, SEGMENTS * side)
    for left in range(0, columns, side):
        parts = [
            _transposed_segments(
                [
                    join([load(line + left, side) for line in lines[row : top + height : side]])
                    for row in range(top, top + side)
                ]
            )
            for top in range(0, rows, height)
        ]
        for column in range(side):
            for number, part in enumerate(parts):
                store(y + ((left + column) * kernel.y_pitch + number * height), part[column])


def _tile_extent(extent: int, side: int, longest: int, packed: bool) -> int:
    if extent < side:
        return extent if packed and extent <= 4 else 1 << extent.bit_length() - 1
    fitting = [tile for tile in (4 * side, 2 * side, side) if tile <= min(extent, longest)]
    return min(fitting, key=lambda tile: -(-extent // tile) * (tile + side / 2))


def _as_words(pointer: Pointer, size: int) -> Pointer:
    """So that one kernel serves all types of a size."""
    dtype = np.dtype(f"u{size}")
    return dataclasses.replace(pointer, dtype=dtype) if isinstance(pointer, Buffer) else as_bytes(pointer).view(dtype)


def transpose_kernel(x: Pointer, y: Pointer, shape: Shape, permutation: Permutation, context: Context) -> Kernel:
    """A kernel that writes `x`, of `shape`, transposed to `y`. With the identity it is a copy."""
    size, result = y.dtype.itemsize, permute(shape, permutation)
    strides = permute(dense_strides(shape), permutation), dense_strides(result)
    axes = merged_axes(result, strides)
    if not axes or axes[-1].strides[0] == 1 or size > 8:
        return copy_kernel(Box(x, 0, strides[0]), Box(y, 0, strides[1]), result, context)
    rows = axes.pop()
    columns = axes.pop([axis.strides[0] for axis in axes].index(1))
    x_pitch, y_pitch, side = rows.strides[0], columns.strides[1], SEGMENT_BYTES // size
    # Sixteen bytes a side already fill the registers.
    longest = max(side, min(LINE_BYTES // size, 16))
    height = _tile_extent(rows.extent, side, max(longest, SEGMENTS * side), y_pitch == rows.extent)
    width = _tile_extent(columns.extent, side, longest, x_pitch == columns.extent)
    narrow = min(height, width) < side
    outer, inner = _walks((rows, height), (columns, width), size)
    blocks = math.prod([axis.extent for axis in axes] + [-(-walk.extent // walk.block) for walk in (outer, inner)])
    return Transposing(
        rows=height,
        columns=width,
        packed_rows=narrow and x_pitch == width,
        packed_columns=narrow and y_pitch == height,
        x=_as_words(x, size),
        y=_as_words(y, size),
        x_pitch=x_pitch,
        y_pitch=y_pitch,
        matrices=nest_of(axes, 2),
        outer=outer,
        inner=inner,
        parts=context.parts(2 * size * math.prod(shape) / BYTES_PER_SECOND, blocks),
    )


def _walks(rows: tuple[Axis, int], columns: tuple[Axis, int], size: int) -> tuple[Walk, Walk]:
    """The outer and the inner walk, given each axis with its tile."""
    (short, short_tile), (long, long_tile) = sorted((rows, columns), key=lambda item: item[0].extent)
    block = max(BLOCK_BYTES // (size * short.extent), 4 * LINE_BYTES // size) // long_tile * long_tile
    return _walk(short, short_tile, min(short.extent, 256)), _walk(long, long_tile, block)


def _walk(axis: Axis, tile: int, block: int) -> Walk:
    return Walk(extent=axis.extent, tile=tile, block=block, x_stride=axis.strides[0], y_stride=axis.strides[1])


def _permutation(node: Node) -> Permutation | None:
    """None where the result has the same bytes as an input in the arena."""
    assert isinstance(node.op, ops.Transpose)
    (x,) = node.inputs
    return node.op.permutation if x.constant or moves_data(x.shape, node.op.permutation) else None


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (x,), y, permutation = nodes[0].inputs, nodes[0].output, _permutation(nodes[0])
    if permutation is None:
        return CompiledStep(views=[View(y, x)])
    return CompiledStep([transpose_kernel(context.weights.address(x), buffer(y), x.shape, permutation, context)])


RULES = (
    Rule(
        operations=(ops.Transpose,),
        build=_build,
        refusal=lambda node: None,
        cost=lambda node, options: 0.0 if _permutation(node) is None else 1.3 * memory_seconds(node),
    ),
)
