"""What the views say about a step, worked out once for all of them."""

import math

from neurun_py.backends.registry import blamed_on
from neurun_py.compiler.plan import PlannedStep
from neurun_py.compiler.program import Program
from neurun_py.config.backend_names import BUILT_IN
from neurun_py.ir import Node, Source, ops
from neurun_py.lowering.costs import CostModel

PERMUTE_TITLES = {
    ops.PermuteType.NHWC_TO_NCHW: "Permute(NHWC to NCHW)",
    ops.PermuteType.NCHW_TO_NHWC: "Permute(NCHW to NHWC)",
    ops.PermuteType.COPY: "Permute(Copy)",
}

# Light enough to carry black text, and apart for the colour-blind too.
PALETTE = ("#a9d3f5", "#9fe0c3", "#dcdcdc", "#d9c2f0", "#f5eda0", "#f7bdd4", "#c9d99a", "#e0c9b0")
PERMUTE_COLOUR = "#ffb066"


def title(node: Node) -> str:
    return PERMUTE_TITLES[node.op.type] if isinstance(node.op, ops.Permute) else node.op.name


def step_title(step: PlannedStep) -> str:
    return " + ".join(map(title, step.group.nodes))


def place(node: Node) -> str:
    if isinstance(node.op, ops.Permute):
        return f"{node.op.source} to {node.op.target}"
    return f"{node.placement.backend}, {node.placement.layout}" if node.placement else ""


def sources(step: PlannedStep) -> list[Source]:
    """The file's nodes that a step stands for: its own first, then those that it absorbed."""
    return list(dict.fromkeys(source for node in step.group.nodes for source in node.sources))


def only_moves_data(step: PlannedStep) -> bool:
    return all(isinstance(node.op, ops.Permute | ops.Transpose) for node in step.group.nodes)


def written_bytes(step: PlannedStep) -> int:
    return sum(operand.type.nbytes for operand in step.group.outputs)


def permuted_bytes(program: Program) -> int:
    return sum(written_bytes(step) for step in program.plan.steps if only_moves_data(step))


def flops(step: PlannedStep) -> int:
    """Two for each multiply-add of a step's matrix products, as defined: whatever its algorithm saves or skips."""
    return 2 * sum(map(_multiplies, step.group.nodes))


def _multiplies(node: Node) -> int:
    op, x = node.op, node.inputs[0].shape if node.inputs else ()
    if isinstance(op, ops.BatchMatMul):
        return node.output.type.size * x[-2 if op.transpose_lhs else -1]
    if isinstance(op, ops.Convolution):
        image = x if isinstance(op, ops.TransposeConv2D) else node.output.shape
        return math.prod(op.nhwc(image)[:3]) * node.inputs[1].type.size
    return math.prod(x[:-1]) * node.inputs[1].type.size if isinstance(op, ops.FullyConnected | ops.Recurrent) else 0


def estimates(program: Program, step: PlannedStep) -> dict[Node, float]:
    """The seconds that the cost model gives each node of a step, but for those that another absorbs."""
    nodes, costs = step.group.nodes, CostModel()
    if step.backend is None:
        source, target = step.node.inputs[0], step.node.output
        return {step.node: (costs.permute if source.memory == target.memory else costs.copy)(target.type)}
    backend = program.backends[step.backend]
    with blamed_on(step.backend, f"failed to estimate {step.node}"):
        pairs = [(x.producer, node) for node in nodes for x in node.inputs if x.producer and x.producer in nodes]
        absorbed = {node for producer, node in pairs if costs.absorbs(producer, node, backend)}
        return {node: costs.kernel(node, backend) for node in nodes if node not in absorbed}


def colours(program: Program) -> dict[str | None, str]:
    """One for each backend in the plan, and under None that of permutes. Built-in backends keep theirs."""
    used = {step.backend for step in program.plan.steps if step.backend}
    order = [*BUILT_IN, *sorted(used.difference(BUILT_IN))]
    chosen = {name: PALETTE[index % len(PALETTE)] for index, name in enumerate(order) if name in used}
    return {**chosen, None: PERMUTE_COLOUR}  # type: ignore[dict-item]
