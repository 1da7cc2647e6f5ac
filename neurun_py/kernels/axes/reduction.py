"""Reductions, in one pass for each run of neighbouring axes."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, Shape, ops
from neurun_py.ir.symbolic import divides, typical
from neurun_py.ir.tensor import BOOL, FLOAT32, INT64
from neurun_py.kernels.axes.lines import Fold, Group, Lines, fold_lines, group_at, lines_of
from neurun_py.kernels.elementwise.chains import cone_of, expression_of
from neurun_py.kernels.elementwise.kernel import input_of
from neurun_py.kernels.functions import entry_of, greater_of, lesser_of, quotient
from neurun_py.kernels.rule import BYTES_PER_SECOND, CYCLE, Context, IsFree, Rule
from neurun_py.semantics.reduction import highest, lowest
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    convert,
    parameters,
    round_up,
    scratch,
    share,
    splat,
    unrolled,
)

SECONDS_PER_GROUP = 11 * CYCLE
# A long axis with few lines is first reduced in up to this many pieces, which threads and lanes can share.
MOST_PIECES = 16
LEAST_ELEMENTS_TO_CUT = 1 << 14


@unrolled
def _finish(kernel: "Reduce", group: Group, total: Vector) -> None:
    if kernel.divisor is not None:
        total = quotient(total, splat(convert(kernel.divisor, total.dtype), total.lanes))
    kernel.lines.write_result(kernel.y, group, total)


@parameters
class Reduce(Kernel):
    x: Pointer
    y: Pointer
    lines: Lines
    fold: Fold
    divisor: int | None

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.lines.groups, worker, workers)
        for number in range(first, last):
            group = group_at(self.lines, number)
            _finish(self, group, fold_lines(self.fold, self.lines, self.x, group, None))


def parts_for(lines: Lines, nbytes: float, context: Context) -> int:
    """For a kernel that takes as long as it would to read `nbytes` for each element."""
    seconds = lines.groups * SECONDS_PER_GROUP + lines.count * lines.extent * nbytes / BYTES_PER_SECOND
    return context.parts(seconds, lines.groups)


def _passes(shape: Shape, axes: Sequence[int]) -> list[Shape]:
    """For each pass, the tensor as (outer, reduced, inner)."""
    marked = [(axis in axes, extent) for axis, extent in enumerate(shape) if extent != 1]
    runs = [(mark, math.prod(n for _, n in run)) for mark, run in itertools.groupby(marked, lambda item: item[0])]
    extents, passes = [extent for _, extent in runs], []
    for run in sorted((run for run, (mark, _) in enumerate(runs) if mark), key=lambda run: -typical(extents[run])):
        passes += _in_pieces(math.prod(extents[:run]), extents[run], math.prod(extents[run + 1 :]))
        extents[run] = 1
    return passes or [(1, 1, math.prod(shape))]


def _in_pieces(outer: int, extent: int, inner: int) -> list[Shape]:
    """Short rows are joined until they fill a step, and no further: a step should read on where the last one ended."""

    def counts(length: int) -> list[int]:
        return [n for n in range(1, MOST_PIECES + 1) if n == 1 or (typical(length) >= 8 * n and divides(n, length))]

    if typical(extent * inner) < LEAST_ELEMENTS_TO_CUT:
        return [(outer, extent, inner)]
    row, step = typical(inner), 2 * LANES
    joined = min(counts(extent), key=lambda n: round_up(n * row, step) / n) if 1 < row < step else 1
    pieces = counts(extent // joined)[-1] if typical(outer) < MOST_PIECES else 1
    if joined * pieces == 1:
        return [(outer, extent, inner)]
    return [(outer * pieces, extent // (joined * pieces), joined * inner), (outer, pieces * joined, inner)]


def reduce_kernels(
    x: Pointer, y: Pointer, shape: Shape, axes: Sequence[int], fold: Fold, context: Context, mean: bool = False
) -> list[Kernel]:
    """The fold's term and formula apply in the first pass only."""
    passes, count = _passes(shape, axes), math.prod(shape[axis] for axis in axes)
    kernels: list[Kernel] = []
    for number, view in enumerate(passes, 1):
        last = number == len(passes)
        lines = lines_of(
            view, 1, fold.dtype.itemsize if isinstance(x, tuple) else max(x.dtype.itemsize, fold.dtype.itemsize)
        )
        target = y if last else scratch(lines.count, fold.dtype)
        divisor = (count if last else 1) if mean else None
        parts = parts_for(lines, fold.dtype.itemsize, context)
        kernels.append(Reduce(x=x, y=target, lines=lines, fold=fold, divisor=divisor, parts=parts))
        x, fold = target, Fold(combine=fold.combine, neutral=fold.neutral, dtype=fold.dtype)
    return kernels


def extreme(dtype: np.dtype, largest: bool) -> Fold:
    """A NaN is the extreme at both ends."""
    if largest:
        return Fold(combine=greater_of, neutral=lowest(dtype), dtype=dtype)
    return Fold(combine=lesser_of, neutral=highest(dtype), dtype=dtype)


_FOLDS: dict[type[ops.Op], Callable[[np.dtype], Fold]] = {
    ops.ReduceSum: lambda dtype: Fold(dtype=INT64 if dtype == BOOL else dtype),
    ops.Mean: lambda dtype: Fold(dtype=dtype if dtype.kind == "f" else np.promote_types(dtype, f"{dtype.kind}8")),
    ops.ReduceProd: lambda dtype: Fold(combine=_multiply, neutral=1, dtype=dtype),
    ops.ReduceMax: lambda dtype: extreme(dtype, largest=True),
    ops.ReduceMin: lambda dtype: extreme(dtype, largest=False),
    ops.ReduceAny: lambda dtype: extreme(BOOL, largest=True),
    ops.ReduceAll: lambda dtype: extreme(BOOL, largest=False),
}


def _multiply(a: Vector, b: Vector) -> Vector:
    return a * b


def working_type(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, FLOAT32) if dtype.kind == "f" else dtype


def _formula(node: Node, is_free: IsFree) -> list[Node]:
    """The elementwise nodes whose result only the reduction needs, so that it need not be stored."""
    (x,) = node.inputs

    def joins(other: Node) -> bool:
        alike = all(operand.type == x.type for operand in (*other.inputs, *other.outputs))
        return alike and is_free(other) and entry_of(other.op) is not None

    worth_it = x.dtype == FLOAT32 and typical(x.type.size) >= LEAST_ELEMENTS_TO_CUT and x.sole_consumer is node
    return cone_of(x.producer, joins) if worth_it and x.producer and joins(x.producer) else []


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, *formula = nodes
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.Reduction)
    fold = _FOLDS[type(op)](working_type(x.dtype))
    source: Pointer
    if formula:
        program = expression_of(formula)
        source, fold.stages = tuple(input_of(operand, context).data for operand in program.sources), program.stages
    else:
        source = context.weights.address(x)
    mean = isinstance(op, ops.Mean)
    return CompiledStep(reduce_kernels(source, buffer(node.output), x.shape, op.axes, fold, context, mean))


def reduction_refusal(node: Node) -> str | None:
    op, (x,) = node.op, node.inputs
    if x.dtype.kind == "c" or (x.dtype == BOOL and isinstance(op, ops.Mean)):
        return f"it has no {op.name} on {x.dtype}"
    # Picking a value needs no arithmetic, so stored values serve as well as real ones.
    picks = isinstance(op, ops.ArgReduction) or (
        isinstance(op, ops.ReduceMax | ops.ReduceMin) and x.quantization == node.output.quantization
    )
    if getattr(op, "rescale", None) or (x.quantization and not (picks and x.quantization.axis is None)):
        return f"it has no {op.name} on these quantised operands"
    return None


RULES = (
    Rule(
        operations=tuple(_FOLDS), build=_build, refusal=reduction_refusal, extend=_formula, priority=1, takes_empty=True
    ),
)
