"""Drop a copy between backends that share memory.

FullyConnected [acl_like] -> Permute(Copy) -> Softmax [cpu]
FullyConnected [acl_like] -> Softmax [cpu]
"""

from neurun_py.ir import Node, ops
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter


@rule(ops.Permute, outcome="copies dropped: {}")
def permutation_elimination(node: Node, rewriter: Rewriter) -> bool:
    assert isinstance(node.op, ops.Permute)
    if node.op.type is not ops.PermuteType.COPY or node.inputs[0].memory != node.output.memory:
        return False
    rewriter.bypass(node, node.inputs[0])
    return True
