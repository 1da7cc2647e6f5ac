"""Writing at indices. Workers divide the result, not the updates, so the updates of one place keep their order."""

from collections.abc import Callable, Sequence

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import FLOAT16
from neurun_py.kernels.functions import greater_of, lesser_of
from neurun_py.kernels.geometry import lanes_within
from neurun_py.kernels.movement.copy import SECONDS_PER_ROW, box_of, copy_kernel, retyped
from neurun_py.kernels.movement.gather import Picks, out_of_range, picked, picks_of
from neurun_py.kernels.nest import offsets_at
from neurun_py.kernels.rule import BYTES_PER_SECOND, Context, Rule, memory_seconds
from neurun_py.kernels.transpose import LEAST_BORROWED_BYTES
from neurun_py.simd import LANES, Kernel, Pointer, Vector, load, parameters, prefetch, share, static, store, unrolled
from neurun_py.simd.kernel import LINE_FLOATS

# Each worker reads every index and branches on it, which costs more than a shorter row does.
LEAST_SHARED_ROW_BYTES = 256
_LEAD = 12  # rows
_LONGEST_FETCHED = 1024  # the processor finds the rest of a longer row by itself

_COMBINE: dict[ops.ScatterReduction, Callable[[Vector, Vector], Vector]] = {
    "none": lambda old, update: update,
    "add": lambda old, update: old + update,
    "mul": lambda old, update: old * update,
    "max": greater_of,
    "min": lesser_of,
}


@unrolled
def _update(kernel: "ScatterKernel", target: Pointer, updates: Pointer, lanes: int) -> None:
    store(target, _COMBINE[kernel.reduction](load(target, lanes), load(updates, lanes)))


@parameters
class ScatterKernel(Kernel):
    updates: Pointer
    y: Pointer
    size: int
    picks: Picks
    reduction: ops.ScatterReduction = static()
    lanes: int = static()
    one_move: bool = static()
    fetches: bool = static()  # the rows that it will need
    skips_outside: bool

    def run(self, worker: int, workers: int) -> int:
        picks, updates = self.picks, self.updates
        low, high = share(self.size, worker, workers)
        run = self.lanes if self.one_move else picks.run
        whole = run & -self.lanes
        for plane in range(picks.planes.count):
            offset, index_offset = offsets_at(picks.planes, plane)
            indices = picks.indices + index_offset
            for row in range(picks.rows):
                if self.fetches and row + _LEAD < picks.rows:
                    _, later = picked(picks, offset + _LEAD * picks.stride, indices + _LEAD * picks.index_stride)
                    for column in range(0, run if low <= later < high else 0, LINE_FLOATS):
                        prefetch(self.y + (later + column))
                        prefetch(updates + (_LEAD * run + column))
                inside, target = picked(picks, offset, indices)
                if not inside:
                    if not self.skips_outside:
                        return 1
                elif low <= target < high:
                    for column in range(0, whole, self.lanes):
                        _update(self, self.y + (target + column), updates + column, self.lanes)
                    for column in range(whole, run):
                        _update(self, self.y + (target + column), updates + column, 1)
                offset, indices, updates = offset + picks.stride, indices + picks.index_stride, updates + run
        return 0


def _cost(node: Node, options: Options) -> float:
    return memory_seconds(node) + 2 * SECONDS_PER_ROW * node.inputs[1].type.size


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), op = nodes, nodes[0].op
    assert isinstance(op, ops.Scatter)
    (x, _, updates), y = node.inputs, node.output
    copy = copy_kernel(box_of(x, context), box_of(y, context), x.shape, context)
    if not updates.type.size:
        return CompiledStep([copy])
    # Where values only move, one kernel serves all types of a width.
    dtype = np.dtype(f"u{y.dtype.itemsize}") if op.reduction == "none" else y.dtype
    picks = picks_of(node, 1, context)
    lanes = LANES if is_open(picks.run) else lanes_within(picks.run)
    pieces = picks.run * dtype.itemsize // LEAST_SHARED_ROW_BYTES * picks.rows
    kernel = ScatterKernel(
        updates=retyped(context.weights.address(updates), dtype),
        y=buffer(y, 0, dtype),
        size=y.type.size,
        picks=picks,
        reduction=op.reduction,
        lanes=lanes,
        one_move=picks.run == lanes,
        fetches=is_open(picks.run) or LINE_FLOATS <= picks.run <= _LONGEST_FETCHED,
        skips_outside=op.skips_outside,
        parts=context.parts(2 * updates.type.nbytes / BYTES_PER_SECOND, pieces),
    )
    read_within = node.inputs[1:] if copy.copies[0].may_be_short else node.inputs
    given = [each for each in read_within if not (each.producer or each.constant) and node.inputs.count(each) == 1]
    return CompiledStep(
        [copy, kernel],
        failure=out_of_range(*[extent for extent, _ in picks.indexed]),
        borrows=[each for each in given if is_open(each.shape) or each.type.nbytes >= LEAST_BORROWED_BYTES],
    )


def _refusal(node: Node) -> str | None:
    assert isinstance(node.op, ops.Scatter)
    dtype = node.output.dtype
    is_number = dtype.kind in "fiu" and dtype != FLOAT16
    return None if is_number or node.op.reduction == "none" else f"it has no {node.op.reduction} reduction on {dtype}"


RULES = (Rule(operations=(ops.Scatter,), build=_build, refusal=_refusal, cost=_cost, takes_empty=True),)
