"""Lift an elementwise node over the views between it and its producer, where it can then be fused.

    Conv2D -> Transpose -> Reshape -> Relu        Conv2D -> Relu -> Transpose -> Reshape

The same bytes move as before, so `move_permute_up` leaves this case alone.
"""

import math
from dataclasses import replace

from neurun_py.ir import Node, Operand, ops
from neurun_py.passes.constants import derived, expanded
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter
from neurun_py.passes.views import backend_of, is_plain_view, permutation_of

_LONGEST_CHAIN = 3
_FUSING = (ops.Spatial, ops.FullyConnected, ops.BatchMatMul, ops.Elementwise)


@rule(ops.Elementwise, outcome="operations lifted next to their producers: {}")
def lift_elementwise(node: Node, rewriter: Rewriter) -> bool:
    computed = [operand for operand in node.inputs if operand.constant is None]
    chain = _views_before(computed[0]) if len(computed) == 1 else []
    if not chain or (node.output.shape, node.output.dtype) != (computed[0].shape, computed[0].dtype):
        return False
    source = chain[-1].inputs[0]
    producer = source.producer
    if not producer or not isinstance(producer.op, _FUSING) or not source.sole_consumer:
        return False
    if backend_of(producer) != backend_of(node) or source.memory != node.output.memory:
        return False
    if any(operand.quantization and operand.quantization.axis is not None for operand in (*node.inputs, node.output)):
        return False
    lifted = [_lifted(operand, chain, rewriter) if operand.constant else source for operand in node.inputs]
    inputs = [operand for operand in lifted if operand]
    if len(inputs) < len(lifted):
        return False

    graph, result = rewriter.graph, node.output
    for old in (node, *chain):
        graph.remove(old)
    if node.placement and producer.placement:
        node.placement = replace(node.placement, layout=producer.placement.layout)
    for old in (node, *reversed(chain)):
        like = source if old is node else old.output
        output = result if old is chain[0] else graph.new_operand(result.type.with_shape(like.shape), result.name)
        output.memory = like.memory
        inputs = [rewriter.add(old.op, inputs, [output], like=old).output]
    rewriter.note_new_operand(next(iter(source.consumers)).output, like=result)
    return True


def _views_before(operand: Operand) -> list[Node]:
    """The views that lead to this operand alone, nearest first."""
    chain: list[Node] = []
    while operand.producer and is_plain_view(operand.producer) and operand.sole_consumer:
        chain.append(operand.producer)
        operand = operand.producer.inputs[0]
        if len(chain) == _LONGEST_CHAIN:
            break
    return chain


def _lifted(constant: Operand, chain: list[Node], rewriter: Rewriter) -> Operand | None:
    """A scalar, or a vector along an axis that the views keep whole, as it broadcasts above them."""
    size = constant.type.size
    shape: tuple[int, ...] = ()
    if size != 1:
        extents = expanded(constant.shape, len(chain[0].output.shape))
        axis = extents.index(size) if size and size in extents else None
        for view in chain:
            axis = None if axis is None else _axis_above(view, axis)
        if axis is None:
            return None
        shape = (size,) + (1,) * (len(chain[-1].inputs[0].shape) - axis - 1)
    if shape == constant.shape:
        return constant
    return derived(rewriter.graph, constant.type.with_shape(shape), "reshape", lambda a: a.reshape(shape), [constant])


def _axis_above(view: Node, axis: int) -> int | None:
    if not isinstance(view.op, ops.Reshape):
        return permutation_of(view)[axis]
    above, below = view.inputs[0].shape, view.output.shape
    place = (math.prod(below[:axis]), below[axis])
    return next((index for index, extent in enumerate(above) if (math.prod(above[:index]), extent) == place), None)
