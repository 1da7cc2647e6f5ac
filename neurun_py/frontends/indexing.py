"""Indexing that several formats have, written in the IR's operations."""

from neurun_py.frontends.emitter import Emitter
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal


def reversed_sequences(node: Emitter, x: Operand, lengths: Operand, time: int, batch: int) -> Operand:
    """Along `time`, the first `lengths` of each index along `batch` in reverse."""
    require(len(lengths.shape) == 1 and equal(*lengths.shape, x.shape[batch]), "it needs one length for each sequence")
    steps = node.positions(x.shape, time, lengths.dtype)
    mirrored = node.emit(ops.Sub(), node.emit(ops.Sub(), node.along(lengths, batch, len(x.shape)), 1), steps)
    indices = node.emit(ops.Where(), node.emit(ops.Less(), mirrored, 0), steps, mirrored)
    if (batch, time) == (0, 1):
        return node.emit(ops.Gather(axis=1, batch_dims=1), x, node.reshape(indices, x.shape[:2]))
    return node.emit(ops.GatherElements(axis=time), x, node.expand(indices, x.shape))
