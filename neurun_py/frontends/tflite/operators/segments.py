"""Reductions over the rows that have the same number."""

import numpy as np

from neurun_py.frontends.tflite.importer import Site, Value
from neurun_py.frontends.tflite.operators.selection import counted
from neurun_py.frontends.tflite.operators.table import converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import INT64

_REDUCTIONS: dict[str, ops.ScatterReduction] = {
    "UNSORTED_SEGMENT_SUM": "add",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
}


def _reduced(site: Site, numbers: Operand, count: int, reduction: ops.ScatterReduction) -> Operand:
    x, node = site.input(), site.emitter
    require(x.dtype.kind in "fi" and not x.quantization, f"it does not take {x.type}")
    bounds = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    empty = {"add": 0, "mul": 1, "max": bounds.min, "min": bounds.max}[reduction]
    start = node.full((count, *x.shape[numbers.type.rank :]), np.array(empty).item(), x.dtype)
    op = ops.ScatterNd(reduction=reduction, from_end=False)
    return node.emit(op, start, node.reshape(numbers, (*numbers.shape, 1)), x)


@converts(*_REDUCTIONS)
def unsorted_segments(site: Site) -> Operand:
    """Rows with a negative number go to one more segment in front, which is dropped."""
    (count,), node = site.sizes(2, 1), site.emitter
    require(count >= 0, "its count of segments is negative")
    numbers = node.emit(ops.Add(), node.emit(ops.Maximum(), site.input(1), -1), 1)
    return node.slice(_reduced(site, numbers, count + 1, _REDUCTIONS[site.operator.kind]), {0: Span(1, count)})


@converts("SEGMENT_SUM")
def segment_sum(site: Site) -> list[Value]:
    """The numbers rise without a gap, so there are no more segments than rows."""
    numbers, node = site.input(1), site.emitter
    require(numbers.type.rank == 1, "its segments' numbers are no vector")
    sums = _reduced(site, numbers, numbers.shape[0], "add")
    if not numbers.shape[0]:
        return [sums]
    count = node.emit(ops.Add(), node.cast(node.emit(ops.ReduceMax(axes=(0,)), numbers), INT64), 1)
    return [counted(site, sums, count)]
