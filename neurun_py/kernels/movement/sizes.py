"""Tensors that follow from the open dimensions alone."""

from collections.abc import Sequence
from typing import Any, cast

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, Shape, ops
from neurun_py.ir.symbolic import Dim
from neurun_py.ir.symbolic.terms import item_at
from neurun_py.kernels.movement.copy import Region, box_of, copy_kernel
from neurun_py.kernels.movement.slicing import takes_any_type
from neurun_py.kernels.rule import Context, Rule
from neurun_py.semantics.movement import range_element
from neurun_py.simd import Kernel, Pointer, computed_table, parameters, table, unrolled


@parameters
class Integers(Kernel):
    """Those that are plain formulas in the sizes need no array for each binding, which a decoder would notice."""

    listed: Pointer | None
    start: int
    step: int
    count: int
    y: Pointer

    def run(self, worker: int, workers: int) -> None:
        for index in range(self.count):
            _put(self, index)


@unrolled
def _put(kernel: Integers, index: Any) -> None:
    kernel.y[index] = kernel.start + kernel.step * index if kernel.listed is None else kernel.listed[index]


def _are_whole(*values: Any) -> bool:
    return all(isinstance(value, Dim) or (type(value) is int and abs(value) < 1 << 63) for value in values)


def _values(op: ops.Op, count: int, dtype: Any) -> Pointer:
    if isinstance(op, ops.Sizes):
        return computed_table(item_at, (count,), dtype, op.values)
    return computed_table(range_element, (count,), dtype, op)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    op, y, count = node.op, buffer(node.output), node.output.type.size
    if y.dtype.kind == "i" and isinstance(op, ops.Range) and _are_whole(op.start, op.step):
        return CompiledStep(
            [Integers(listed=None, start=cast(int, op.start), step=cast(int, op.step), count=count, y=y)]
        )
    if y.dtype.kind == "i" and isinstance(op, ops.Sizes) and _are_whole(*op.values):
        return CompiledStep([Integers(listed=table(cast(Shape, op.values)), start=0, step=0, count=count, y=y)])
    target = box_of(node.output, context)
    source = Region(_values(op, count, y.dtype), 0, target.strides)
    return CompiledStep([copy_kernel(source, target, node.output.shape, context)])


RULES = (Rule(operations=(ops.FromSizes,), build=_build, refusal=takes_any_type),)
