"""Compose adjacent permutes, or adjacent reshapes, and cancel inverses.

x -> Transpose(0,3,1,2) -> Permute(NCHW to NHWC) -> y        x is y
x -> Reshape -> Reshape -> y                                 x -> Reshape -> y
"""

from neurun_py.ir import Node, ops
from neurun_py.ir.layout import compose, moves_data
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter
from neurun_py.passes.views import (
    REORDERINGS,
    VIEWS,
    add_permute,
    backend_of,
    is_plain_view,
    permutation_of,
    permute_type,
)


@rule(*VIEWS, outcome="pairs composed or cancelled: {}")
def compose_permutes(node: Node, rewriter: Rewriter) -> bool:
    first = node.inputs[0].producer
    if not first or not is_plain_view(first) or not is_plain_view(node):
        return False
    if isinstance(first.op, REORDERINGS) and isinstance(node.op, REORDERINGS):
        return _compose_reorderings(first, node, rewriter)
    if not (isinstance(first.op, ops.Reshape) and isinstance(node.op, ops.Reshape)):
        return False
    if first.inputs[0].type == node.output.type:
        rewriter.bypass(node, first.inputs[0])
        return True
    return _merge(first, node, node.op, rewriter)


def _compose_reorderings(first: Node, second: Node, rewriter: Rewriter) -> bool:
    source, between, result = first.inputs[0], first.output, second.output
    permutation = compose(permutation_of(first), permutation_of(second))
    is_free = not moves_data(between.shape, permutation_of(second))
    if is_free and not between.sole_consumer and moves_data(source.shape, permutation):
        return False
    kind = permute_type(permutation)
    crossings = (source.memory != between.memory) + (between.memory != result.memory)
    if crossings > 1 or (crossings and not kind):
        return False
    if kind is ops.PermuteType.COPY and not crossings:
        rewriter.bypass(second, source)
    elif kind and (isinstance(first.op, ops.Permute) or isinstance(second.op, ops.Permute)):
        rewriter.graph.remove(second)
        add_permute(rewriter, kind, source, backend_of(second), second.position, result)
        rewriter.prune([between])
    else:
        return _merge(first, second, ops.Transpose(permutation=permutation), rewriter)
    return True


def _merge(first: Node, second: Node, op: ops.Op, rewriter: Rewriter) -> bool:
    """The result stands for whichever is a node of the file, rather than an adapter or a PermuteNode."""
    own = [node for node in (second, first) if not isinstance(node.op, ops.Permute)]
    principal = next((node for node in own if not node.implied), own[0])
    return rewriter.replace(second, op, first.inputs, principal=principal)
