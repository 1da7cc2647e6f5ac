"""TensorScatter: new rows for a cache of a fixed length."""

import math
from collections.abc import Sequence

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, ops
from neurun_py.kernels.attention.heads import copy_exactly
from neurun_py.kernels.movement.copy import as_bytes
from neurun_py.kernels.movement.slicing import takes_any_type
from neurun_py.kernels.rule import Context, Rule, memory_seconds
from neurun_py.semantics.attention import OUTSIDE
from neurun_py.simd import Kernel, Pointer, parameters, share


@parameters
class ScatterRows(Kernel):
    """The operands are matrices of bytes."""

    past: Pointer
    update: Pointer
    starts: Pointer
    present: Pointer
    batch: int
    matrices: int  # for each of the batch
    length: int
    count: int  # of the new rows
    width: int
    circular: bool

    def run(self, worker: int, workers: int) -> int:
        length, count, width = self.length, self.count, self.width
        begin, end = share(self.batch * self.matrices, worker, workers)
        for matrix in range(begin, end):
            start = self.starts[matrix // self.matrices] + 0 * matrix
            if start < 0 or (start > length - count and not self.circular):
                return 1
            present, update = self.present + matrix * length * width, self.update + matrix * count * width
            copy_exactly(self.past + matrix * length * width, present, length * width)
            unwrapped = min(count, length - start % length)
            copy_exactly(update, present + start % length * width, unwrapped * width)
            copy_exactly(update + unwrapped * width, present, (count - unwrapped) * width)
        return 0


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), address = nodes, context.weights.address
    assert isinstance(node.op, ops.TensorScatter)
    (past, update, starts), axis = node.inputs, node.op.axis
    kernel = ScatterRows(
        past=as_bytes(address(past)),
        update=as_bytes(address(update if update.type.size else past)),
        starts=address(starts),
        present=as_bytes(buffer(node.output)),
        batch=past.shape[0],
        matrices=math.prod(past.shape[1:axis]),
        length=past.shape[axis],
        count=update.shape[axis],
        width=math.prod(past.shape[axis + 1 :]) * past.dtype.itemsize,
        circular=node.op.circular,
        parts=context.parts(memory_seconds(node), math.prod(past.shape[:axis])),
    )
    return CompiledStep([kernel], borrows=[past] if past is not update else [], failure=OUTSIDE)


RULE = Rule(operations=(ops.TensorScatter,), build=_build, refusal=takes_any_type, takes_empty=True)
