"""Run a 1x1 convolution before the Resize that enlarges its input, on the smaller image.

    Resize -> Conv2D 1x1 (clamp)        Conv2D 1x1 -> Resize -> Clip

Resize mixes pixels, with weights that sum to 1, and the convolution mixes channels, so they commute.
"""

from dataclasses import replace

from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import typical
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter

# The Resize then works on the convolution's output channels, which must not cost more than is saved.
_MOST_CHANNEL_GROWTH = 2


@rule(ops.Conv2D, outcome="convolutions moved to the smaller image: {}")
def convolve_before_resize(node: Node, rewriter: Rewriter) -> bool:
    op, (enlarged, weights, bias), result = node.op, node.inputs, node.output
    resize = enlarged.producer
    if not resize or not isinstance(resize.op, ops.Resize) or resize.op.mode == "cubic" or not enlarged.sole_consumer:
        return False
    assert isinstance(op, ops.Conv2D)
    (small,) = resize.inputs
    is_pointwise = weights.shape[1:3] == op.stride == (1, 1) and not any(op.padding) and weights.constant is not None
    pays = (
        typical(enlarged.type.size) >= typical(2 * small.type.size)
        and result.shape[3] <= _MOST_CHANNEL_GROWTH * small.shape[3]
    )
    same_pin = (node.pin and node.pin.backend) == (resize.pin and resize.pin.backend)
    if not (is_pointwise and pays and same_pin and rewriter.may_round_differently(node)):
        return False

    graph = rewriter.graph
    clips = op.clamp != ops.NO_CLAMP and resize.op.mode != "nearest"
    convolved = graph.new_operand(result.type.with_shape((*small.shape[:3], result.shape[3])), result.name)
    resized = graph.new_operand(result.type, result.name) if clips else result
    early = replace(op, clamp=ops.NO_CLAMP) if clips else op
    steps = [
        replace(node, op=early, inputs=(small, weights, bias), outputs=(convolved,)),
        replace(resize, inputs=(convolved,), outputs=(resized,)),
    ]
    if clips:
        steps.append(replace(node, op=ops.Clip(low=op.clamp[0], high=op.clamp[1]), inputs=(resized,)))
    if not all(rewriter.support.takes(step, node) for step in steps):
        return False
    graph.remove(node)
    graph.remove(resize)
    for step in steps:
        rewriter.add(step.op, step.inputs, step.outputs, like=step)
    return True
