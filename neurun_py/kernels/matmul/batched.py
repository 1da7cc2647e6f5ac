"""BatchMatMul. Each panel of the right-hand side is packed, and then meets a band of rows of the left."""

import math
from collections.abc import Sequence

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import clamped, typical
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels import budgets
from neurun_py.kernels.matmul.dots import MatrixTimesVector
from neurun_py.kernels.matmul.strided import (
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_VECTORS,
    Matrix,
    Strided,
    batches_of,
    leading_transposes,
    matrix_of,
    pack_panel,
    read_through,
    row_starts,
    store_tile,
    tile_product,
    trailing_transpose,
    written_through,
)
from neurun_py.kernels.nest import Nest, offsets_at
from neurun_py.kernels.rule import MACS_PER_SECOND, Context, IsFree, memory_seconds
from neurun_py.simd import Kernel, Pointer, ceil_div, parameters, round_up, scratch, share, static

LEAST_TILES_IN_A_BAND = 16


@parameters
class MatMul(Kernel):
    lhs: Matrix
    rhs: Matrix
    y: Pointer
    y_stride: int
    batches: Nest
    band: int
    panels: Pointer  # one for each thread
    tile_rows: int = static()

    def run(self, worker: int, workers: int, thread: int) -> None:
        lhs, rhs = self.lhs, self.rhs
        bands, panels = ceil_div(lhs.rows, self.band), ceil_div(rhs.columns, TILE_COLUMNS)
        panel = self.panels + thread * rhs.rows * TILE_COLUMNS
        first, last = share(self.batches.count * bands * panels, worker, workers)
        for number in range(first, last):
            lhs_offset, rhs_offset, y_offset = offsets_at(self.batches, number // (bands * panels))
            top, column = number // panels % bands * self.band, number % panels * TILE_COLUMNS
            pack_panel(rhs, rhs.data + rhs_offset, column, panel)
            for row in range(top, min(top + self.band, lhs.rows), self.tile_rows):
                rows = row_starts(lhs.data + lhs_offset, lhs.row_stride, row, lhs.rows - 1, self.tile_rows)
                tile = tile_product(rows, lhs.column_stride, panel, TILE_COLUMNS, rhs.rows, TILE_VECTORS)
                y = self.y + (y_offset + row * self.y_stride + column)
                store_tile(tile, y, self.y_stride, lhs.rows - row, rhs.columns - column)


def product_seconds(node: Node) -> float:
    assert isinstance(node.op, ops.BatchMatMul)
    *batch, rows, columns = node.output.shape
    rows, columns = (1, rows) if columns == 1 else (rows, columns)
    depth = node.inputs[0].shape[-2 if node.op.transpose_lhs else -1]
    padded = round_up(rows, TILE_ROWS) * round_up(columns, TILE_COLUMNS)
    return memory_seconds(node) + math.prod(batch) * padded * (depth + 4) / MACS_PER_SECOND


def with_transposes(node: Node, is_free: IsFree) -> list[Node]:
    before = [fused for operand in node.inputs for fused in leading_transposes(operand, node, is_free)]
    return before + trailing_transpose(node.output, is_free)


def _dot_products(node: Node, matrix: Strided, vector: Strided, y: Strided, context: Context) -> CompiledStep:
    kernel = MatrixTimesVector(
        matrix=matrix_of(matrix, context.weights.address(matrix.operand)),
        vector=context.weights.address(vector.operand),
        y=buffer(y.operand),
        batches=batches_of(y.shape, [matrix, vector, y]),
        parts=context.parts(memory_seconds(node)),
    )
    return CompiledStep([kernel], method="dot products")


def build_product(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, op = nodes[0], nodes[0].op
    assert isinstance(op, ops.BatchMatMul)
    lhs = read_through(node.inputs[0], nodes).swapped(op.transpose_lhs)
    rhs = read_through(node.inputs[1], nodes).swapped(op.transpose_rhs)
    y = written_through(node.output, nodes)
    if y.shape[-1] == 1 and y.strides[-2] == 1:  # a column of results fills the lanes better as a row
        lhs, rhs, y = rhs.swapped(), lhs.swapped(), y.swapped()
    if y.shape[-2] == 1 and lhs.strides[-1] == rhs.strides[-2] == 1:
        return _dot_products(node, rhs.swapped(), lhs, y, context)
    batches = batches_of(y.shape, [lhs, rhs, y])
    (rows, depth), panels = lhs.shape[-2:], ceil_div(y.shape[-1], TILE_COLUMNS)
    band = clamped(budgets.MATMUL_BAND // (4 * typical(depth) * TILE_ROWS), LEAST_TILES_IN_A_BAND) * TILE_ROWS
    seconds, pieces = product_seconds(node), batches.count * ceil_div(rows, band) * panels
    parts = context.parts(seconds, pieces)
    kernel = MatMul(
        lhs=matrix_of(lhs, context.weights.address(lhs.operand)),
        rhs=matrix_of(rhs, context.weights.address(rhs.operand), for_vectors=True),
        y=buffer(y.operand),
        y_stride=y.strides[-2],
        batches=batches,
        band=band,
        panels=scratch(parts * depth * TILE_COLUMNS, FLOAT32),
        tile_rows=1 if rows == 1 else TILE_ROWS,
        parts=context.finer(parts, seconds, pieces),
    )
    return CompiledStep([kernel])
