"""Quantised Mean and ReduceSum, and any other 32-bit totals that need a rescale."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py import semantics
from neurun_py.contract import CompiledStep, Options
from neurun_py.ir import Node, Rescale, ops
from neurun_py.ir.graph import is_bytes
from neurun_py.ir.tensor import INT32
from neurun_py.kernels.axes.lines import Fold
from neurun_py.kernels.axes.reduction import reduce_kernels
from neurun_py.kernels.quantized.encoding import bytes_of, defined_on_bytes, flip_of, needs_bytes, zero_of
from neurun_py.kernels.quantized.rescaling import Finish, finish_of, rescale_refusal
from neurun_py.kernels.rule import BYTES_PER_SECOND, STEP_SECONDS, Context, Rule
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    ceil_div,
    load,
    parameters,
    scratch,
    share,
    store_partial,
    unrolled,
)

_LANES = min(2 * LANES, 16)  # no more than a kernel may read past a buffer


@parameters
class RescaleTotals(Kernel):
    totals: Pointer
    start: int  # added to each
    finish: Finish
    y: Pointer
    size: int

    def run(self, worker: int, workers: int) -> None:
        first, last = share(ceil_div(self.size, _LANES), worker, workers)
        for index in range(first * _LANES, last * _LANES, _LANES):
            store_partial(self.y + index, _rescaled(self, index), self.size - index)


@unrolled
def _rescaled(kernel: RescaleTotals, index: Any) -> Vector:
    totals = [load(kernel.totals + index + start) + kernel.start for start in range(0, _LANES, LANES)]
    return kernel.finish.encode([kernel.finish.rescale(totals, kernel.finish.across(0))])[0]


def _rescale_kernel(totals: Pointer, start: int, node: Node, finish: Finish, context: Context) -> Kernel:
    y, size = bytes_of(node.output, context.weights), node.output.type.size
    parts = context.parts(20 * size / BYTES_PER_SECOND)
    return RescaleTotals(totals=totals, start=start, finish=finish, y=y, size=size, parts=parts)


def uniform_finish(rescale: Rescale | None, node: Node, zero: int | None = None) -> Finish:
    return finish_of(rescale, node.output, getattr(node.op, "clamp", ops.NO_CLAMP), np.zeros((1, LANES), int), zero)


def summing_step(node: Node, axes: Sequence[int], start: int, finish: Finish, context: Context) -> CompiledStep:
    (x,) = node.inputs
    totals = scratch(node.output.type.size, INT32)
    sums = reduce_kernels(context.weights.address(x), totals, x.shape, axes, Fold(dtype=INT32), context)
    return CompiledStep([*sums, _rescale_kernel(totals, start, node, finish, context)])


def summing_seconds(node: Node, options: Options) -> float:
    return 2 * STEP_SECONDS + (2 * node.inputs[0].type.size + 40 * node.output.type.size) / BYTES_PER_SECOND


def _build_sum(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.Summation)
    start = (flip_of(x) - zero_of(x)) * math.prod(x.shape[axis] for axis in op.axes)
    return summing_step(node, op.axes, start, uniform_finish(op.rescale, node), context)


def _build_requantize(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    assert isinstance(node.op, ops.Requantize)
    totals, finish = context.weights.address(node.inputs[0]), uniform_finish(node.op.rescale, node)
    return CompiledStep([_rescale_kernel(totals, 0, node, finish, context)])


def _sum_refusal(node: Node) -> str | None:
    return defined_on_bytes(node) or rescale_refusal(getattr(node.op, "rescale", None))


def _requantize_refusal(node: Node) -> str | None:
    (x,) = node.inputs
    if x.dtype != INT32 or not is_bytes(node.output):
        return f"it has no Requantize from {x.dtype} to {node.output.dtype}"
    refusal = needs_bytes(node, [node.output]) or semantics.refusal(node)
    if not refusal and x.quantization and x.quantization.zero_point:
        return "it takes no zero point on 32 bits"
    return refusal or rescale_refusal(getattr(node.op, "rescale", None))


RULES = (
    Rule(operations=(ops.Summation,), build=_build_sum, refusal=_sum_refusal, cost=summing_seconds),
    Rule(operations=(ops.Requantize,), build=_build_requantize, refusal=_requantize_refusal),
)
