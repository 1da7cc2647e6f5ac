"""Rows of a table that are weighted and reduced as they are gathered: WeightedGather and EmbeddingBag."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import FLOAT16, INT64
from neurun_py.kernels.functions import greater_of
from neurun_py.kernels.movement.gather import out_of_range
from neurun_py.kernels.rule import BYTES_PER_SECOND, CYCLE, STEP_SECONDS, Context, Rule
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    ceil_div,
    convert,
    fma,
    load,
    maximum,
    minimum,
    parameters,
    share,
    static,
    store_partial,
    unrolled,
    where,
    zeros,
)

MOST_VECTORS = 8


@parameters
class Bounds:
    starts: Pointer
    ends: Pointer


@unrolled
def _members(kernel: "ReduceBags", bag: Any) -> tuple[Any, Any, Any]:
    """The range of a bag's places among the indices."""
    if kernel.bounds is None:
        return bag, kernel.count, kernel.bags
    start, end = (
        minimum(maximum(where(bound < 0, bound + kernel.count, bound), 0), kernel.count)
        for bound in (kernel.bounds.starts[bag], kernel.bounds.ends[bag])
    )
    return start, end, convert(1, INT64)


@unrolled
def _row(kernel: "ReduceBags", place: Any) -> Any:
    index = convert(kernel.indices[place], INT64)
    return index if kernel.bounds is None else where(index < 0, index + kernel.rows, index)


@unrolled
def _start(kernel: "ReduceBags") -> list[Vector]:
    return [zeros(kernel.lanes, kernel.y.dtype) - (math.inf if kernel.reduction == "max" else 0.0)] * kernel.vectors


@unrolled
def _with_row(kernel: "ReduceBags", totals: Sequence[Vector], row: Pointer, weight: Any) -> list[Vector]:
    values = [load(row + number * kernel.lanes, kernel.lanes) for number in range(kernel.vectors)]
    if kernel.reduction == "max":
        return [greater_of(total, value * weight) for total, value in zip(totals, values, strict=True)]
    return [fma(value, weight, total) for total, value in zip(totals, values, strict=True)]


@unrolled
def _finish(kernel: "ReduceBags", y: Pointer, totals: Sequence[Vector], members: Any, columns: Any) -> None:
    for number, total in enumerate(totals):
        value = total / maximum(members, 1) if kernel.reduction == "mean" else total
        store_partial(y + number * kernel.lanes, value, columns - number * kernel.lanes)


@parameters
class ReduceBags(Kernel):
    table: Pointer
    indices: Pointer
    weights: Pointer
    bounds: Bounds | None  # without them, the bags take the indices in turn, and a negative one adds nothing
    y: Pointer
    rows: int
    columns: int
    count: int  # of the indices
    bags: int
    reduction: Literal["sum", "mean", "max"] = static()
    lanes: int = static()
    vectors: int = static()  # at a time
    is_bounded: bool = static()

    def run(self, worker: int, workers: int) -> int:
        first, last = share(self.bags, worker, workers)
        for bag in range(first, last):
            start, end, step = _members(self, bag)
            for column in range(0, self.columns, self.vectors * self.lanes):
                totals, place = _start(self), start
                while place < end:
                    row = _row(self, place)
                    if 0 <= row < self.rows:
                        totals = _with_row(
                            self, totals, self.table + (row * self.columns + column), self.weights[place]
                        )
                    elif row >= 0 or self.is_bounded:
                        return 1
                    place += step
                _finish(self, self.y + (bag * self.columns + column), totals, end - start, self.columns - column)
        return 0


def _vectors(columns: int) -> tuple[int, int]:
    """The lanes of a vector, and the vectors of a turn. Only a turn's last vector may reach beyond the row."""
    if is_open(columns):
        return LANES, 1
    if columns <= LANES:
        return 1 << (columns - 1).bit_length(), 1
    return LANES, math.gcd(ceil_div(columns, LANES), MOST_VECTORS)


def _cost(node: Node, options: Options) -> float:
    table, indices, *_ = node.inputs
    moving = indices.type.size * (3 + table.shape[1] / 8) * CYCLE
    return STEP_SECONDS + moving + node.output.type.nbytes / BYTES_PER_SECOND


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    table, indices, weights, *bounds = map(context.weights.address, node.inputs)
    (rows, columns), bags = node.inputs[0].shape, math.prod(node.output.shape[:-1])
    lanes, vectors = _vectors(columns)
    kernel = ReduceBags(
        table=table,
        indices=indices,
        weights=weights,
        bounds=Bounds(starts=bounds[0], ends=bounds[1]) if bounds else None,
        y=buffer(node.output),
        rows=rows,
        columns=columns,
        count=node.inputs[1].type.size,
        bags=bags,
        reduction=node.op.reduction if isinstance(node.op, ops.EmbeddingBag) else "sum",
        lanes=lanes,
        vectors=vectors,
        is_bounded=bool(bounds),
        parts=context.parts(_cost(node, context.options), bags),
    )
    return CompiledStep([kernel], failure=out_of_range(rows))


def _refusal(node: Node) -> str | None:
    return f"it has no {node.op.name} on float16" if node.output.dtype == FLOAT16 else None


RULES = (
    Rule(
        operations=(ops.WeightedGather, ops.EmbeddingBag), build=_build, refusal=_refusal, cost=_cost, takes_empty=True
    ),
)
