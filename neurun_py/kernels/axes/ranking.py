"""TopK, through a heap of the best entries so far."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import clamped, typical
from neurun_py.ir.tensor import INT64
from neurun_py.kernels.rule import CYCLE, STEP_SECONDS, Context, Rule
from neurun_py.simd import Kernel, Pointer, convert, parameters, reinterpret, routine, scratch, share, unrolled, where

_MOST = int(np.iinfo(INT64).max)


@unrolled
def rank_key(value: Any, largest: Any) -> Any:
    """An int64 that is less for a better value. A NaN is the worst at both ends, and the two zeros are equal."""
    if value.dtype.kind == "f":
        bits = reinterpret(convert(value, np.float64) + 0.0, INT64)
        key = bits ^ ((bits >> 63) & _MOST)
    else:
        key = convert(value, INT64) ^ (~_MOST if value.dtype == np.uint64 else 0)
    return where(value != value, _MOST, where(largest != 0, ~key, key))


# A heap is pairs of (key, index), the worst at its root. Among equal keys the higher index is the worse.
@unrolled
def _is_worse(heap: Pointer, place: Any, key: Any, index: Any) -> Any:
    return (heap[2 * place] > key) | ((heap[2 * place] == key) & (heap[2 * place + 1] > index))


@unrolled
def _worse_child(heap: Pointer, child: Any, size: Any) -> Any:
    other = where(child + 1 < size, child + 1, child)
    return where(_is_worse(heap, other, heap[2 * child], heap[2 * child + 1]), other, child)


@routine
def sink(heap: Pointer, size: int, place: int, key: int, index: int) -> None:
    """Put an entry in place of another, and move it down to where it belongs."""
    while 2 * place + 1 < size:
        child = _worse_child(heap, 2 * place + 1, size)
        if not _is_worse(heap, child, key, index):
            break
        heap[2 * place], heap[2 * place + 1] = heap[2 * child], heap[2 * child + 1]
        place = child
    heap[2 * place], heap[2 * place + 1] = key, index


@routine
def rank_best(x: Pointer, stride: int, extent: int, k: int, largest: int, heap: Pointer) -> None:
    """Leave the indices of the best `k` of a line, best first, at the odd places of `heap`."""
    for index in range(k - 1, -1, -1):
        sink(heap, k, index, rank_key(x[index * stride], largest), index)
    for index in range(k, extent):
        key = rank_key(x[index * stride], largest)
        if key < heap[0]:
            sink(heap, k, 0, key, index)
    for size in range(k - 1, 0, -1):
        worst = heap[1]
        sink(heap, size, 0, heap[2 * size], heap[2 * size + 1])
        heap[2 * size + 1] = worst


@parameters
class TopKKernel(Kernel):
    x: Pointer
    values: Pointer
    indices: Pointer
    lines: int
    extent: int
    inner: int
    k: int
    largest: bool
    heaps: Pointer

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.lines, worker, workers)
        heap = self.heaps + worker * 2 * self.k
        for line in range(first, last):
            outer, column = line // self.inner, line % self.inner
            x = self.x + (outer * self.extent * self.inner + column)
            rank_best(x, self.inner, self.extent, self.k, self.largest, heap)
            for rank in range(self.k):
                place, index = (outer * self.k + rank) * self.inner + column, heap[2 * rank + 1]
                self.values[place], self.indices[place] = x[index * self.inner], index


def _cost(node: Node, options: Options) -> float:
    assert isinstance(node.op, ops.TopK)
    depth = math.log2(clamped(typical(node.op.k), 0) + 1)
    return STEP_SECONDS + 2.75 * CYCLE * node.inputs[0].type.size + 55 * CYCLE * depth * node.outputs[0].type.size


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    op, (x,), (values, indices) = node.op, node.inputs, node.outputs
    assert isinstance(op, ops.TopK)
    lines = x.type.size // x.shape[op.axis]
    parts = context.parts(_cost(node, context.options), lines)
    kernel = TopKKernel(
        x=context.weights.address(x),
        values=buffer(values),
        indices=buffer(indices),
        lines=lines,
        extent=x.shape[op.axis],
        inner=math.prod(x.shape[op.axis + 1 :]),
        k=op.k,
        largest=op.largest,
        heaps=scratch(parts * 2 * op.k, INT64),
        parts=parts,
    )
    return CompiledStep([kernel])


def _refusal(node: Node) -> str | None:
    return "it has no TopK on float16" if node.inputs[0].dtype == np.float16 else None


RULES = (Rule(operations=(ops.TopK,), build=_build, refusal=_refusal, cost=_cost),)
