"""A permute that keeps the order of all dimensions above 1 is a reshape, and a reshape moves no data.

[1,1,1,C] -> Permute(NHWC to NCHW) -> [1,C,1,1]        [1,1,1,C] -> Reshape -> [1,C,1,1]
"""

from neurun_py.ir import HOST, Node, ops
from neurun_py.ir.layout import moves_data
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter
from neurun_py.passes.views import REORDERINGS, add_permute, add_view, backend_of, is_plain_view, permutation_of


@rule(*REORDERINGS, outcome="permutes that move no data: {}")
def permute_as_reshape(node: Node, rewriter: Rewriter) -> bool:
    source, result = node.inputs[0], node.output
    copies = isinstance(node.op, ops.Permute) and node.op.type is ops.PermuteType.COPY
    if copies or moves_data(source.shape, permutation_of(node)) or not is_plain_view(node):
        return False
    reshape = ops.Reshape(shape=result.shape)
    if source.memory == result.memory:
        if source.type == result.type:
            rewriter.bypass(node, source)
        elif source.memory == HOST:
            rewriter.graph.remove(node)
            add_view(rewriter, reshape, source, node, result)
        else:
            return bool(node.placement) and rewriter.replace(node, reshape, [source])
        return True

    # Between two memories a copy remains, and the reshape happens on the host's side.
    if source.type != result.type and HOST not in (source.memory, result.memory):
        return False
    rewriter.graph.remove(node)
    if source.type != result.type and source.memory == HOST:
        source = add_view(rewriter, reshape, source, node)
    last = source.type == result.type
    copied = add_permute(
        rewriter, ops.PermuteType.COPY, source, backend_of(node), node.position, result if last else None
    )
    if not last:
        add_view(rewriter, reshape, copied, node, result)
    return True
