"""Turn written-out activations into their operations.

x * sigmoid(x)                                          Swish
relu6(x + 3) / 6, and x times that                      HardSigmoid, HardSwish
x / 2 * (1 + erf(x / sqrt 2)), or its form with tanh    Gelu
exp(x) / sum(exp(x)), x - log(sum(exp(x)))              Softmax, LogSoftmax; x may be less its maximum
"""

import math
from collections.abc import Iterator

from neurun_py.ir import Node, Operand, ops
from neurun_py.passes.engine import rule
from neurun_py.passes.patterns import Match, both_ways, near
from neurun_py.passes.rewriter import Rewriter


@rule(ops.Mul, outcome="swishes fused: {}")
def fuse_swish(node: Node, rewriter: Rewriter) -> bool:
    for match, coefficient, x, gate in _gated(node):
        if near(coefficient, 1) and match.argument(gate, ops.Sigmoid) is x:
            return match.fuse(rewriter, node, ops.Swish(), [x])
    return False


@rule(ops.Mul, ops.Div, outcome="hard swishes and hard sigmoids fused: {}")
def fuse_hard_swish(node: Node, rewriter: Rewriter) -> bool:
    for match, coefficient, x, gate in _gated(node):
        if near(coefficient, 1) and (sigmoid := match.producer(gate, ops.HardSigmoid)):
            assert isinstance(sigmoid.op, ops.HardSigmoid)
            if sigmoid.inputs[0] is x and near(sigmoid.op.alpha, 1 / 6) and near(sigmoid.op.beta, 0.5):
                return match.fuse(rewriter, node, ops.HardSwish(), [x])
        elif near(coefficient, 1 / 6) and _under_ramp(match, gate) is x:
            return match.fuse(rewriter, node, ops.HardSwish(), [x])
    match = Match()
    coefficient, factors = match.product(node.output)
    argument = _under_ramp(match, factors[0]) if len(factors) == 1 and near(coefficient, 1 / 6) else None
    return bool(argument and match.fuse(rewriter, node, ops.HardSigmoid(), [argument]))


@rule(ops.Mul, ops.Div, outcome="Gelus fused: {}")
def fuse_gelu(node: Node, rewriter: Rewriter) -> bool:
    for match, coefficient, x, gate in _gated(node):
        curve = match.plus(gate, 1) if near(coefficient, 0.5) else None
        if match.is_multiple(match.argument(curve, ops.Erf), math.sqrt(0.5), [x]):
            return match.fuse(rewriter, node, ops.Gelu(), [x])
        if _is_cubic(match, match.argument(curve, ops.Tanh), x):
            return match.fuse(rewriter, node, ops.Gelu(approximate=True), [x])
    return False


@rule(ops.Div, ops.Sub, outcome="softmaxes fused: {}")
def fuse_softmax(node: Node, rewriter: Rewriter) -> bool:
    match, (lhs, rhs), is_log = Match(), node.inputs, isinstance(node.op, ops.Sub)
    denominator = match.argument(rhs, ops.Log) if is_log else rhs
    total = match.producer(denominator, ops.ReduceSum) if denominator else None
    if not total or not match.producer(node.output, ops.Arithmetic):
        return False
    assert isinstance(total.op, ops.ReduceSum)
    axes, x = total.op.axes, match.argument(total.inputs[0], ops.Exp)
    if not x or not total.op.keep_dims or len(axes) != 1 or lhs is not (x if is_log else total.inputs[0]):
        return False
    shift = Match()
    less = shift.producer(x, ops.Sub)
    peak = shift.producer(less.inputs[1], ops.ReduceMax) if less else None
    if less and peak and peak.inputs[0] is less.inputs[0] and peak.op == ops.ReduceMax(axes=axes, keep_dims=True):
        x, match = less.inputs[0], Match(*match.nodes, *shift.nodes)
    return match.fuse(rewriter, node, (ops.LogSoftmax if is_log else ops.Softmax)(axis=axes[0]), [x])


def _gated(node: Node) -> Iterator[tuple[Match, float, Operand, Operand]]:
    """Each way to read the result as `coefficient * x * gate`."""
    match = Match()
    coefficient, factors = match.product(node.output)
    if len(factors) == 2:
        for x, gate in (factors, factors[::-1]):
            if len(x.consumers) > 1:
                yield Match(*match.nodes), coefficient, x, gate


def _under_ramp(match: Match, operand: Operand) -> Operand | None:
    """`x`, where the operand is `relu6(x + 3)`."""
    if clip := match.producer(operand, ops.Clip):
        assert isinstance(clip.op, ops.Clip)
        return match.plus(clip.inputs[0], 3) if (clip.op.low, clip.op.high) == (0, 6) else None
    return match.plus(operand, 3, clamp=(0, 6))


def _is_cubic(match: Match, operand: Operand | None, x: Operand) -> bool:
    """Whether the operand is `sqrt(2 / pi) * (x + 0.044715 * x ** 3)`."""
    coefficient, factors = match.product(operand) if operand else (0, [])
    add = match.producer(factors[0], ops.Add) if len(factors) == 1 else None
    if not add or not near(coefficient, math.sqrt(2 / math.pi)):
        return False
    return any(first is x and match.is_multiple(cube, 0.044715, [x] * 3) for first, cube in both_ways(add))
