"""Equal permutes, transposes or reshapes of one operand become one, the earliest.

x -> Transpose -> a        x -> Transpose -> a, b
x -> Transpose -> b
"""

from collections.abc import Hashable

from neurun_py.ir import Node, Operand, ops
from neurun_py.passes.engine import Pass, Worklist
from neurun_py.passes.rewriter import Rewriter
from neurun_py.passes.views import VIEWS, permutation_of


def _run(worklist: Worklist, rewriter: Rewriter) -> int:
    squashed = 0
    while worklist:
        operands = dict.fromkeys([node.inputs[0] for node in worklist if node in rewriter.graph])
        worklist.clear()
        squashed += sum(_squash(operand, rewriter) for operand in operands if len(operand.consumers) > 1)
    return squashed


squash_equal_siblings = Pass("squash_equal_siblings", VIEWS, "duplicates dropped: {}", _run)


def _squash(operand: Operand, rewriter: Rewriter) -> int:
    earliest: dict[Hashable, Node] = {}
    squashed = 0
    for node in sorted([n for n in operand.consumers if isinstance(n.op, VIEWS)], key=lambda n: n.position):
        permutation = None if isinstance(node.op, ops.Reshape) else permutation_of(node)
        kept = earliest.setdefault((permutation, node.output.type, node.output.memory), node)
        if kept is not node and not (kept.pin and node.pin and kept.pin.backend != node.pin.backend):
            rewriter.bypass(node, kept.output)
            squashed += 1
    return squashed
