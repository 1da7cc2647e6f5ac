"""OverlapAdd. Each worker takes whole planes, so the order of the sums is fixed."""

from collections.abc import Sequence

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import FLOAT16
from neurun_py.kernels.rule import Context, Rule, memory_seconds
from neurun_py.semantics.indexing import RUN_OUTSIDE
from neurun_py.simd import LANES, Kernel, Pointer, convert, load, parameters, share, store


@parameters
class AddRuns(Kernel):
    x: Pointer
    starts: Pointer
    y: Pointer
    planes: int
    runs: int
    length: int  # of a run
    step: int
    size: int  # of a plane of the result

    def run(self, worker: int, workers: int) -> int:
        first, last = share(self.planes, worker, workers)
        in_vectors = self.length & -LANES if self.step == 1 else 0
        for plane in range(first, last):
            x, y = self.x + plane * self.runs * self.length, self.y + plane * self.size
            for index in range(self.size):
                y[index] = 0
            for run in range(self.runs):
                start = convert(self.starts[run], "int64")
                if not 0 <= start < self.size - (self.length - 1) * self.step:
                    return 1
                for index in range(0, in_vectors, LANES):
                    store(y + (start + index), load(y + (start + index)) + load(x + index))
                for index in range(in_vectors, self.length):
                    y[start + index * self.step] += x[index]
                x += self.length
        return 0


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), op = nodes, nodes[0].op
    assert isinstance(op, ops.OverlapAdd)
    (x, starts), (planes, runs, length) = map(context.weights.address, node.inputs), node.inputs[0].shape
    kernel = AddRuns(
        x=x,
        starts=starts,
        y=buffer(node.output),
        planes=planes,
        runs=runs,
        length=length,
        step=op.step,
        size=op.size,
        parts=context.parts(memory_seconds(node), planes),
    )
    return CompiledStep([kernel], failure=RUN_OUTSIDE)


def _refusal(node: Node) -> str | None:
    return "it has no OverlapAdd on float16" if node.output.dtype == FLOAT16 else None


RULES = (Rule(operations=(ops.OverlapAdd,), build=_build, refusal=_refusal),)
