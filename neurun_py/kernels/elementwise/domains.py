"""The check that runs before an integer operation which may have no result."""

from dataclasses import replace
from typing import Any

from neurun_py.contract import CompiledStep
from neurun_py.ir import Node
from neurun_py.ir.tensor import BOOL, UINT8
from neurun_py.kernels.elementwise.kernel import Stage, elementwise_kernel, input_of
from neurun_py.kernels.movement.copy import retyped
from neurun_py.kernels.rule import Context
from neurun_py.semantics.domains import Faults
from neurun_py.simd import SLACK, Kernel, Pointer, any_lane, convert, iota, load, parameters, scratch, unrolled


@unrolled
def _has_flag(flags: Pointer, count: Any) -> Any:
    return any_lane((load(flags, SLACK) != 0) & (iota(SLACK) < convert(count, "int32")))


@parameters
class FailIfAny(Kernel):
    flags: Pointer
    count: int

    def run(self, worker: int, workers: int) -> int:
        for start in range(0, self.count, SLACK):
            if _has_flag(self.flags + start, min(self.count - start, SLACK)):
                return 1
        return 0


def with_check(step: CompiledStep, node: Node, faults: Faults, context: Context) -> CompiledStep:
    y, inputs = node.output, [input_of(x, context) for x in node.inputs]
    flags = scratch(y.type.size, BOOL)
    marking = elementwise_kernel(
        [Stage(Faults.found, faults, tuple(range(len(inputs))), BOOL)], inputs, flags, y.shape, context
    )
    failing = FailIfAny(flags=retyped(flags, UINT8), count=y.type.size)
    return replace(step, kernels=[marking, failing, *step.kernels], failure=faults.problem, borrows=())
