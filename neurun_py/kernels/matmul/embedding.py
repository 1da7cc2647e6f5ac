"""Rows of a large table of floats. It is stored in 16 bits where that is exact, or is a product's packed weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.matmul.fully_connected import LEAST_NARROWED, packed_weights
from neurun_py.kernels.rule import BYTES_PER_SECOND, STEP_SECONDS, Context, Rule
from neurun_py.simd import LANES, Kernel, Pointer, convert, load, parameters, share, static, store_partial, unrolled
from neurun_py.simd.widening import narrowest, widened


@parameters
class LookUp(Kernel):
    table: Pointer  # [panels, depth, columns], where the last panel overlaps the one before
    indices: Pointer
    y: Pointer
    count: int
    rows: int
    depth: int
    columns: int = static()
    from_end: bool

    def run(self, worker: int, workers: int) -> int:
        first, last = share(self.count, worker, workers)
        for number in range(first, last):
            row = convert(self.indices[number], np.int64)
            row = row + self.rows if row < 0 and self.from_end else row
            if row < 0 or row >= self.rows:
                return 1
            panel = row // self.columns
            column = row - max(0, min(panel * self.columns, self.rows - self.columns))
            source, target = self.table + (panel * self.depth * self.columns + column), self.y + number * self.depth
            for index in range(0, self.depth, LANES if self.columns == 1 else 1):
                _move(self, source, target, index)
        return 0


@unrolled
def _move(kernel: LookUp, source: Pointer, target: Pointer, index: Any) -> None:
    if kernel.columns == 1:
        store_partial(target + index, widened(load(source + index)), kernel.depth - index)
    else:
        target[index] = widened(source[index * kernel.columns])


def _refusal(node: Node) -> str | None:
    op, table = node.op, node.inputs[0]
    assert isinstance(op, ops.Gather)
    is_table = table.constant and table.dtype == FLOAT32 and len(table.shape) == 2 and op.axis == 0
    fits = is_table and table.type.size >= LEAST_NARROWED and table.shape[1] >= 16
    return None if fits else "it has no table of embeddings here"


def _seconds(node: Node) -> float:
    return STEP_SECONDS + 2 * node.output.type.nbytes / BYTES_PER_SECOND


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    assert isinstance(node.op, ops.Gather)
    table, indices = node.inputs
    products = [user for user in table.consumers if isinstance(user.op, ops.FullyConnected) and user.inputs[1] is table]
    panels = packed_weights(products[0], context) if products else None
    kernel = LookUp(
        table=context.weights.packed("narrowest", narrowest, table) if panels is None else panels,
        indices=context.weights.address(indices),
        y=buffer(node.output),
        count=indices.type.size,
        rows=table.shape[0],
        depth=table.shape[1],
        columns=1 if panels is None else panels.shape[-1],
        from_end=node.op.from_end,
        parts=context.parts(_seconds(node), indices.type.size),
    )
    method = "" if panels is None else "from a product's weights"
    return CompiledStep([kernel], method=method, failure=f"an index is out of range for an axis of {table.shape[0]}")


RULE = Rule(operations=(ops.Gather,), refusal=_refusal, cost=lambda node, options: _seconds(node), build=_build)
