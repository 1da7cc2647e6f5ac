"""A table of embeddings that equals a layer's weights becomes the same operand, so that a backend keeps it once."""

import numpy as np

from neurun_py.cache.snapshots import release_pages
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.pieces import pieces
from neurun_py.ir.tensor import FLOAT32
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter

LEAST_ELEMENTS = 1 << 16
# One of the two is usually transposed. A copy of so many columns stays in the cache, and has no awkward stride.
_ROWS_AT_ONCE = 112
_MOST_VERDICTS = 256

# By the keys of two constants, since each plan of a model asks again.
_verdicts: dict[tuple[bytes, bytes], bool] = {}


@rule(ops.Gather, outcome="tables tied to a layer's weights: {}")
def tie_weights(node: Node, rewriter: Rewriter) -> bool:
    table, indices = node.inputs
    if not table.constant or table.dtype != FLOAT32 or len(table.shape) != 2 or table.type.size < LEAST_ELEMENTS:
        return False
    layers = [other.inputs[1] for other in rewriter.graph.nodes if isinstance(other.op, ops.FullyConnected)]
    weights = table not in layers and next((x for x in layers if x.type == table.type and _are_same(x, table)), None)
    if weights:
        rewriter.set_inputs(node, [weights, indices])
    return bool(weights)


def _are_same(a: Operand, b: Operand) -> bool:
    if not (a.constant and b.constant):
        return False
    key = a.constant.key, b.constant.key
    if (verdict := _verdicts.get(key)) is None:
        first, second = a.data.view(np.uint32), b.data.view(np.uint32)
        if len(_verdicts) >= _MOST_VERDICTS:
            _verdicts.clear()
        verdict = _verdicts[key] = all(
            np.array_equal(first[rows].copy("K"), second[rows].copy("K")) for rows in pieces(first, _ROWS_AT_ONCE)
        )
        release_pages()
    return verdict
