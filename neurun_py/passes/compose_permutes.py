"""Compose adjacent permutes, or adjacent reshapes, and cancel inverses.

x -> Transpose(0,3,1,2) -> Permute(NCHW to NHWC) -> y        x is y
x -> Reshape -> Reshape -> y                                 x -> Reshape -> y
[N,HW,C] -> Transpose -> Reshape -> Transpose -> [N,H,W,C]   [N,HW,C] -> Reshape -> [N,H,W,C]
"""

import math

from neurun_py.ir import HOST, Node, Permutation, Shape, ops
from neurun_py.ir.layout import compose, inverse, moves_data
from neurun_py.ir.symbolic import is_open
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter
from neurun_py.passes.views import (
    REORDERINGS,
    VIEWS,
    add_permute,
    add_view,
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
    if not isinstance(first.op, ops.Reshape):
        return False
    if not isinstance(node.op, ops.Reshape):
        return _cancel_across(first, node, rewriter)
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


def _cancel_across(reshape: Node, second: Node, rewriter: Rewriter) -> bool:
    """Where a permute undoes one on the other side of a reshape, as when tokens pass through a convolution."""
    first = reshape.inputs[0].producer
    if not (first and isinstance(first.op, REORDERINGS) and is_plain_view(first)):
        return False
    source, result = first.inputs[0], second.output
    if any(operand.memory != HOST for operand in (source, reshape.inputs[0], reshape.output, result)):
        return False
    if source.quantization and source.quantization.axis is not None:
        return False
    there, back = _walk(source.shape, permutation_of(first)), _walk(result.shape, inverse(permutation_of(second)))
    if len(there) != len(back) or not all(map(_always_equal, sum(there, ()), sum(back, ()))):
        return False
    rewriter.graph.remove(second)
    add_view(rewriter, ops.Reshape(shape=result.shape), source, reshape, result)
    rewriter.prune([reshape.output])
    return True


def _walk(shape: Shape, permutation: Permutation) -> list[tuple[int, int]]:
    """The order in which a permute reads a tensor, as the extents and strides of the fewest loops."""
    loops: list[tuple[int, int]] = []
    for axis in permutation:
        extent, stride = shape[axis], math.prod(shape[axis + 1 :])
        if loops and _always_equal(loops[-1][1], extent * stride):
            extent *= loops.pop()[0]
        if not _always_equal(extent, 1):
            loops.append((extent, stride))
    return loops


def _always_equal(a: int, b: int) -> bool:
    """It adds no guard, which would narrow the plan's range."""
    return not is_open(a - b) and not a - b


def _merge(first: Node, second: Node, op: ops.Op, rewriter: Rewriter) -> bool:
    """The result stands for whichever is a node of the file, rather than an adapter or a PermuteNode."""
    own = [node for node in (second, first) if not isinstance(node.op, ops.Permute)]
    principal = next((node for node in own if not node.implied), own[0])
    return rewriter.replace(second, op, first.inputs, principal=principal)
