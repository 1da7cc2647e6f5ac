"""Batches of matrices with any strides, and the register tiles that multiply them."""

from collections.abc import Container, Sequence
from typing import Any, Literal, NamedTuple

from neurun_py.ir import Node, Operand, Shape, ops
from neurun_py.ir.layout import inverse, permute
from neurun_py.kernels.matmul.tiles import Tile, multiply_add
from neurun_py.kernels.nest import Nest, dense_strides, merged_axes, nest_of
from neurun_py.kernels.rule import IsFree, needs_float32
from neurun_py.simd import (
    LANES,
    REGISTERS,
    Pointer,
    Vector,
    join,
    load,
    minimum,
    parameters,
    routine,
    shuffle,
    static,
    store,
    store_partial,
    unrolled,
    vector_of,
    when,
    zeros,
)

SQUARE = 4
TILE_VECTORS = 2
TILE_COLUMNS = TILE_VECTORS * LANES
TILE_ROWS = 6 if REGISTERS == 16 else 8


class Strided(NamedTuple):
    """A strided view of an operand's values."""

    operand: Operand
    shape: Shape
    strides: tuple[int, ...]

    def swapped(self, swap: bool = True) -> "Strided":
        *batch, rows, columns = range(len(self.shape))
        order = (*batch, columns, rows) if swap else (*batch, rows, columns)
        return self._replace(shape=permute(self.shape, order), strides=permute(self.strides, order))


def batches_of(shape: Shape, tensors: Sequence[Strided]) -> Nest:
    """The walk over all but the last two axes of `shape`, to which the tensors broadcast."""
    strides = [(0,) * (len(shape) - len(tensor.shape)) + tensor.strides[:-2] for tensor in tensors]
    return nest_of(merged_axes(shape[:-2], strides), len(tensors))


def leading_transposes(operand: Operand, user: Node, is_free: IsFree) -> list[Node]:
    """The transposes that `user` can apply while it reads the operand."""
    nodes = []
    while (maker := operand.producer) and operand.sole_consumer is user and user.inputs.count(operand) == 1:
        if not isinstance(maker.op, ops.Transpose) or not is_free(maker) or needs_float32(maker):
            break
        nodes.append(maker)
        operand, user = maker.inputs[0], maker
    return nodes


def read_through(operand: Operand, nodes: Container[Node]) -> Strided:
    """Where an operand's values lie, if its `leading_transposes` are among the nodes."""
    maker = operand.producer
    if maker is None or maker not in nodes:
        return Strided(operand, operand.shape, dense_strides(operand.shape))
    assert isinstance(maker.op, ops.Transpose)
    source = read_through(maker.inputs[0], nodes)
    return source._replace(shape=operand.shape, strides=permute(source.strides, maker.op.permutation))


def trailing_transpose(result: Operand, is_free: IsFree) -> list[Node]:
    """A transpose that can be applied while the result is written, since it leaves the rows whole."""
    user = result.sole_consumer
    keeps_rows = user and isinstance(user.op, ops.Transpose) and user.op.permutation[-1] == len(result.shape) - 1
    return [user] if user and keeps_rows and is_free(user) else []


def written_through(result: Operand, nodes: Container[Node]) -> Strided:
    user = result.sole_consumer
    if user is None or user not in nodes:
        return Strided(result, result.shape, dense_strides(result.shape))
    assert isinstance(user.op, ops.Transpose)
    return Strided(user.output, result.shape, permute(dense_strides(user.output.shape), inverse(user.op.permutation)))


@parameters
class Matrix:
    """A strided matrix as a kernel sees it. In a batch, `data` points to the first one."""

    data: Pointer
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    dense: Literal["rows", "columns"] | None = static()  # what is contiguous, where vectors are read


def matrix_of(tensor: Strided, data: Pointer, for_vectors: bool = False) -> Matrix:
    (rows, columns), (row_stride, column_stride) = tensor.shape[-2:], tensor.strides[-2:]
    dense: Literal["rows", "columns"] | None = None
    if for_vectors:
        dense = (
            "rows" if column_stride == 1 or columns == 1 else "columns" if row_stride == 1 and rows >= SQUARE else None
        )
    return Matrix(
        data=data, rows=rows, columns=columns, row_stride=row_stride, column_stride=column_stride, dense=dense
    )


def row_vectors(matrix: Matrix, start: Pointer, row: Any, column: Any) -> list[Any]:
    """A tile's width of one row. Lanes past its end hold anything."""
    line, last = start + row * matrix.row_stride, matrix.columns - 1
    if matrix.dense == "rows":
        return [load(line + minimum(column + first, last)) for first in range(0, TILE_COLUMNS, LANES)]
    scalars = [line[minimum(column + lane, last) * matrix.column_stride] for lane in range(TILE_COLUMNS)]
    return [vector_of(scalars[first : first + LANES]) for first in range(0, TILE_COLUMNS, LANES)]


@unrolled
def _rows_at_once(matrix: Matrix) -> int:
    return SQUARE if matrix.dense == "columns" else 1


@unrolled
def _pack_rows(matrix: Matrix, start: Pointer, row: Any, column: Any, panel: Pointer) -> None:
    if matrix.dense != "columns":
        store(panel + row * TILE_COLUMNS, join(row_vectors(matrix, start, row, column)))
        return
    row = minimum(row, matrix.rows - SQUARE)
    for line, vector in enumerate(across(start + row, matrix.column_stride, column, matrix.columns - 1)):
        store(panel + (row + line) * TILE_COLUMNS, vector)


def across(start: Pointer, stride: Any, first: Any, last: Any) -> list[Vector]:
    """The values of each of SQUARE neighbours in a tile's width of runs, from `first` on. Spares repeat `last`."""
    lines: list[list[Vector]] = [[] for _ in range(SQUARE)]
    # The squares of a vector are transposed side by side, which moves no value far within a register.
    for base in range(0, TILE_COLUMNS, LANES):
        order = [base + lane + square for lane in range(SQUARE) for square in range(0, LANES, SQUARE)]
        block = join([load(start + minimum(first + number, last) * stride, SQUARE) for number in order])
        for line, vectors in enumerate(lines):
            picks = [lane % SQUARE * LANES + lane - lane % SQUARE + line for lane in range(LANES)]
            vectors.append(shuffle(block, block, picks))
    return list(map(join, lines))


@routine
def pack_panel(matrix: Matrix, start: Pointer, column: int, panel: Pointer) -> None:
    """Copy a tile's width of columns, row after row."""
    for row in range(0, matrix.rows, _rows_at_once(matrix)):
        _pack_rows(matrix, start, row, column, panel)


@unrolled
def _zero_tile(rows: Any, vectors: int) -> Tile:
    return [[zeros()] * vectors] * len(rows)


@unrolled
def row_starts(start: Pointer, stride: Any, first: Any, last: Any, count: int) -> list[Pointer]:
    """`count` rows from `first` on. Spare ones repeat `last`."""
    return [start + minimum(first + row, last) * stride for row in range(count)]


@unrolled
def _panel_rows(first: Pointer, panel_size: Any, vectors: int) -> list[Pointer]:
    return [first + number * panel_size for number in range(vectors // TILE_VECTORS)]


@routine
def tile_product(rows: Any, stride: int, panel: Pointer, pitch: int, depth: int, vectors: int) -> Tile:
    """Rows whose elements lie `stride` apart, times as many consecutive panels as `vectors` fill."""
    tile = _zero_tile(rows, vectors)
    for index in range(depth):
        tile = multiply_add(tile, rows, index * stride, _panel_rows(panel + index * pitch, depth * pitch, vectors))
    return tile


@unrolled
def store_tile(tile: Tile, target: Pointer, stride: Any, rows: Any, columns: Any) -> None:
    """Store as much of the tile as is within so many rows and columns."""
    for row, totals in enumerate(tile):
        with when(rows > row):
            for number, total in enumerate(totals):
                store_partial(target + (row * stride + number * LANES), total, columns - number * LANES)
