"""Run a 1x1 convolution before the Resize that enlarges its input, on the smaller image.

    Resize -> Conv2D 1x1 (clamp)        Conv2D 1x1 -> Resize -> Clip

Resize mixes pixels, with weights that sum to 1, and the convolution mixes channels, so they commute. Where the
Resize is one part of a Concat of channels, as in a feature pyramid, that part first gets a convolution of its own.

    Concat(Resize, b) -> Conv2D 1x1     Add(Conv2D 1x1(b), Conv2D 1x1(Resize))
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.symbolic import is_open, typical
from neurun_py.passes.constants import derived
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter

# The Resize then works on the convolution's output channels, which must not cost more than is saved.
_MOST_CHANNEL_GROWTH = 2


@rule(ops.Conv2D, outcome="convolutions moved to the smaller image: {}")
def convolve_before_resize(node: Node, rewriter: Rewriter) -> bool:
    op, (enlarged, weights, bias), result = node.op, node.inputs, node.output
    assert isinstance(op, ops.Conv2D)
    is_pointwise = weights.shape[1:3] == op.stride == (1, 1) and not any(op.padding) and weights.constant is not None
    if not (is_pointwise and enlarged.sole_consumer and rewriter.may_round_differently(node)):
        return False
    if (join := enlarged.producer) and join.op == ops.Concat(axis=3):
        return _part_by_part(node, join, rewriter)
    if not (resize := _worthwhile_resize(enlarged, node)):
        return False
    assert isinstance(resize.op, ops.Resize)
    (small,) = resize.inputs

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


def _worthwhile_resize(enlarged: Operand, convolution: Node) -> Node | None:
    resize = enlarged.producer
    if not resize or not isinstance(resize.op, ops.Resize) or resize.op.mode == "cubic" or not enlarged.sole_consumer:
        return None
    (small,) = resize.inputs
    pays = (
        typical(enlarged.type.size) >= typical(2 * small.type.size)
        and convolution.output.shape[3] <= _MOST_CHANNEL_GROWTH * small.shape[3]
    )
    same_pin = (convolution.pin and convolution.pin.backend) == (resize.pin and resize.pin.backend)
    return resize if pays and same_pin else None


def _part_by_part(node: Node, join: Node, rewriter: Rewriter) -> bool:
    op, (_, weights, bias), graph = node.op, node.inputs, rewriter.graph
    assert isinstance(op, ops.Conv2D)
    depths = [x.shape[3] for x in join.inputs]
    if op.groups > 1 or weights.quantization or node.pin or join.pin or is_open(depths):
        return False
    resized = [n for n, x in enumerate(join.inputs) if join.inputs.count(x) == 1 and _worthwhile_resize(x, node)]
    rest = [number for number in range(len(depths)) if number not in resized]
    if not resized:
        return False
    starts, steps = list(itertools.accumulate(depths, initial=0)), []

    def step(like: Node, op: ops.Op, *inputs: Operand) -> Operand:
        output = graph.new_operand(op.result_types([x.type for x in inputs])[0], like.output.name)
        steps.append(replace(like, op=op, inputs=inputs, outputs=(output,)))
        return output

    def convolved(numbers: Sequence[int], bias: Operand) -> Operand:
        parts = [join.inputs[number] for number in numbers]
        x = step(join, join.op, *parts) if parts[1:] else parts[0]
        spans = [(starts[number], starts[number + 1]) for number in numbers]
        channels, shape = np.concatenate([np.arange(*span) for span in spans]), (*weights.shape[:3], x.shape[3])
        own = derived(graph, weights.type.with_shape(shape), f"inputs {spans}", lambda w: w[..., channels], [weights])
        return step(node, replace(op, clamp=ops.NO_CLAMP), x, own, bias)

    *others, last = [[number] for number in resized] + [rest] * bool(rest)
    if not others:
        return False
    # The convolution of the large parts comes last, so that it can add the others as it writes.
    terms = [convolved(numbers, graph.add_constant(np.zeros(bias.shape, bias.dtype))) for numbers in others]
    total = convolved(last, bias)
    for term in terms:
        total = step(node, ops.Add(clamp=op.clamp if term is terms[-1] else ops.NO_CLAMP), total, term)
    steps[-1].outputs = node.outputs
    if not all(rewriter.support.takes(each, node) and rewriter.support.stays(each, node) for each in steps):
        return False
    graph.remove(node)
    graph.remove(join)
    for each in steps:
        rewriter.add(each.op, each.inputs, each.outputs, like=each)
    return True
