"""Transposes and permutes of any rank and element size."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from neurun_py.contract import CompiledStep, View, buffer
from neurun_py.ir import Node, Operand, Permutation, Shape, ops
from neurun_py.ir.layout import moves_data, permute
from neurun_py.ir.symbolic import clamped, is_open, least, typical
from neurun_py.kernels import budgets
from neurun_py.kernels.movement.copy import Region, copy_kernel, retyped
from neurun_py.kernels.nest import LoopAxis, Nest, dense_strides, merged_axes, nest_of, offsets_at
from neurun_py.kernels.rule import BYTES_PER_SECOND, Context, Rule, memory_seconds
from neurun_py.simd import (
    LANES,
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
    store_partial,
    take,
    unrolled,
)
from neurun_py.simd.kernel import CACHE_LINE

# Shuffles are cheap within this many bytes of a register, and dear across them.
SEGMENT_BYTES = 16
CACHE_WAYS = 8
LEAST_BORROWED_BYTES = 512 << 10  # a smaller input is copied in less time than it takes to point a kernel at it
FEW = 4  # up to this many rows or columns, LLVM finds good shuffles for a whole tile by itself


@parameters
class BlockedAxis:
    """An axis that is cut into blocks, and those into tiles."""

    extent: int
    tile: int
    block: int
    blocks: int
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
    is_tall: bool = static()  # then the columns lie far apart in `y`, and otherwise the rows in `x`
    may_be_short: bool = static()  # an open axis may be shorter than a tile
    x: Pointer
    y: Pointer
    x_pitch: int
    y_pitch: int
    rest: Nest
    stack: BlockedAxis  # of matrices, so that small ones make a block together
    outer: BlockedAxis
    inner: BlockedAxis

    def run(self, worker: int, workers: int) -> None:
        stack, outer, inner = self.stack, self.outer, self.inner
        first, stop = share(self.rest.count * stack.blocks * outer.blocks * inner.blocks, worker, workers)
        for number in range(first, stop):
            start, number = number % inner.blocks * inner.block, number // inner.blocks
            line, number = number % outer.blocks * outer.block, number // outer.blocks
            bottom, number = number % stack.blocks * stack.block, number // stack.blocks
            x_offset, y_offset = offsets_at(self.rest, number)
            for matrix in range(bottom, min(bottom + stack.block, stack.extent)):
                x, y = self.x + (x_offset + matrix * stack.x_stride), self.y + (y_offset + matrix * stack.y_stride)
                _move_block(self, x, y, line, start)


@routine
def _move_block(kernel: Transposing, x: Pointer, y: Pointer, line: int, start: int) -> None:
    """The last tile along each axis moves back to end with it."""
    outer, inner = kernel.outer, kernel.inner
    last_line, stop = min(line + outer.block, outer.extent), min(start + inner.block, inner.extent)
    if kernel.may_be_short and (outer.extent < outer.tile or inner.extent < inner.tile):
        for across in range(line, last_line):
            source, target = x + across * outer.x_stride, y + across * outer.y_stride
            for along in range(start, stop):
                target[along * inner.y_stride] = source[along * inner.x_stride]
        return
    while line < last_line:
        across = min(line, outer.extent - outer.tile)
        source, target, place = x + across * outer.x_stride, y + across * outer.y_stride, start
        while place < stop:
            along = min(place, inner.extent - inner.tile)
            _move_tile(kernel, source + along * inner.x_stride, target + along * inner.y_stride)
            place += inner.tile
        line += outer.tile


def _segments(size: int) -> int:
    """Of a register. Bytes take so many shuffles that the widest registers pay."""
    return 4 if size == 1 and LANES == 16 else 2 if LANES >= 8 else 1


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
    if min(rows, columns) < min(side, FEW + 1):
        whole = load(x, rows * columns) if kernel.packed_rows else join([load(line, columns) for line in lines])
        picks = np.arange(rows * columns).reshape(rows, columns).T
        for column, lanes in enumerate(picks.reshape(1, -1) if kernel.packed_columns else picks):
            store(y + column * kernel.y_pitch, shuffle(whole, whole, lanes.tolist()))
        return
    # A tile that is no whole number of squares reads too much: its last row again, or what follows its columns.
    lines += lines[-1:] * (-rows % side)
    segments = _segments(x.dtype.itemsize)
    if x.dtype.itemsize == 1 and len(lines) == side and columns == segments * side > side:  # squares side by side
        turned = _transposed_segments([load(line, columns) for line in lines])
        for column in range(columns):
            room = (columns - column) * rows if kernel.packed_columns else rows
            store_partial(y + column * kernel.y_pitch, take(turned[column % side], column // side * side, side), room)
        return
    height = min(len(lines), segments * side)
    tops, lefts = range(0, rows, height), range(0, columns, side)
    # Lines that are far apart may share a cache set, so the walk along them comes first, and uses each line up.
    for some_tops, left in itertools.product(
        [tops] if kernel.is_tall else [range(top, top + 1) for top in tops], lefts
    ):
        parts = [
            _transposed_segments([join([load(line + left, side) for line in part[row::side]]) for row in range(side)])
            for part in (lines[top : top + height] for top in some_tops)
        ]
        for column in range(left, min(left + side, columns)):
            room = (columns - column) * rows if kernel.packed_columns else rows
            for top, part in zip(some_tops, parts, strict=True):
                store_partial(y + (column * kernel.y_pitch + top), part[column - left], room - top)


def _tile_extent(extent: int, side: int, longest: int, packed: bool) -> int:
    """`packed` is whether the axis has no gaps on the side where it is contiguous."""
    if is_open(extent):
        return max(side, min(longest, 2 * side))
    if packed and extent < 2 * side:
        return extent
    fitting = [tile for tile in (4 * side, 2 * side, side) if tile <= min(extent, max(longest, side))]
    return min(
        fitting, key=lambda tile: ceil_div(extent, tile) * (tile + side / 2), default=1 << extent.bit_length() - 1
    )


def transpose_kernel(x: Pointer, y: Pointer, shape: Shape, permutation: Permutation, context: Context) -> Kernel:
    """A kernel that writes `x`, of `shape`, transposed to `y`. With the identity it is a copy."""
    size, result = y.dtype.itemsize, permute(shape, permutation)
    strides = permute(dense_strides(shape), permutation), dense_strides(result)
    axes = merged_axes(result, strides)
    if not axes or axes[-1].strides[0] == 1 or size > 8:
        return copy_kernel(Region(x, 0, strides[0]), Region(y, 0, strides[1]), result, context)
    rows = axes.pop()
    columns = axes.pop([axis.strides[0] for axis in axes].index(1))
    x_pitch, y_pitch, side = rows.strides[0], columns.strides[1], SEGMENT_BYTES // size
    row_count, column_count = typical((rows.extent, columns.extent))
    # Along the longer axis a tile takes whole cache lines. Across it, it touches no more of them than a set holds.
    along, across = CACHE_LINE // size, CACHE_WAYS if min(row_count, column_count) < 128 else 2 * CACHE_WAYS
    tall, widest = row_count > column_count, _segments(size) * side
    height = _tile_extent(rows.extent, side, min(along, max(32, widest)) if tall else across, y_pitch == rows.extent)
    wide = widest if size == 1 and FEW < height <= side else min(along, 16)
    width = _tile_extent(columns.extent, side, across if tall else wide, x_pitch == columns.extent)
    (short, short_tile), (long, long_tile) = [(rows, height), (columns, width)][:: -1 if tall else 1]
    fitting = budgets.TRANSPOSE_BLOCK // size  # elements
    shorter = clamped(min(row_count, column_count), 1, fitting)
    block = max(fitting // shorter, 4 * along) // long_tile * long_tile
    outer, inner = _walk(short, short_tile, min(shorter, 256)), _walk(long, long_tile, block)
    axes[-2:] = sorted(axes[-2:], key=lambda axis: typical(axis.extent))
    stack = _walk(axes.pop() if axes else LoopAxis(1, (0, 0)), 1, clamped(fitting // (row_count * column_count), 1))
    rest = nest_of(axes, 2)
    word = np.dtype(f"u{size}")  # so that one kernel serves all types of a size
    return Transposing(
        rows=height,
        columns=width,
        packed_rows=width < side and x_pitch == width,
        packed_columns=(height < side or height % side > 0 or width < side) and y_pitch == height,
        is_tall=tall or height % side > 0,
        may_be_short=least(rows.extent) < height or least(columns.extent) < width,
        x=retyped(x, word),
        y=retyped(y, word),
        x_pitch=x_pitch,
        y_pitch=y_pitch,
        rest=rest,
        stack=stack,
        outer=outer,
        inner=inner,
        parts=context.parts(
            2 * size * math.prod(shape) / BYTES_PER_SECOND, rest.count * stack.blocks * outer.blocks * inner.blocks
        ),
    )


def _walk(axis: LoopAxis, tile: int, block: int) -> BlockedAxis:
    extent, (x_stride, y_stride) = axis
    return BlockedAxis(
        extent=extent, tile=tile, block=block, blocks=ceil_div(extent, block), x_stride=x_stride, y_stride=y_stride
    )


def transpose_step(x: Operand, y: Operand, permutation: Permutation, context: Context) -> CompiledStep:
    kernel = transpose_kernel(context.weights.address(x), buffer(y), x.shape, permutation, context)
    is_large_input = not (x.producer or x.constant) and typical(x.type.nbytes) >= LEAST_BORROWED_BYTES
    borrows = is_large_input and isinstance(kernel, Transposing) and not _reads_beyond(kernel, x.dtype.itemsize)
    return CompiledStep([kernel], borrows=[x] * borrows)


def _reads_beyond(kernel: Transposing, size: int) -> bool:
    side = SEGMENT_BYTES // size
    return min(kernel.rows, kernel.columns) >= min(side, FEW + 1) and kernel.columns % side > 0


def _permutation(node: Node) -> Permutation | None:
    """None where the result has the same bytes as an input in the arena."""
    assert isinstance(node.op, ops.Transpose)
    (x,) = node.inputs
    return node.op.permutation if x.constant or moves_data(x.shape, node.op.permutation) else None


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (x,), y, permutation = nodes[0].inputs, nodes[0].output, _permutation(nodes[0])
    if permutation is None:
        return CompiledStep(views=[View(y, x)])
    return transpose_step(x, y, permutation, context)


RULES = (
    Rule(
        operations=(ops.Transpose,),
        build=_build,
        refusal=lambda node: None,
        cost=lambda node, options: 0.0 if _permutation(node) is None else 1.3 * memory_seconds(node),
    ),
)
