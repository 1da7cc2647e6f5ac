"""What a kernel does to results before it stores them: a clamp, a residual Add, an activation, a scale, an offset."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun_py.backends.opencl import quantization
from neurun_py.backends.opencl.programs import ELEMENTWISE
from neurun_py.backends.opencl.rules import is_float
from neurun_py.backends.opencl.steps import Buffer, Builder
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.graph import is_bytes

_PLAIN = (
    *(ops.Sigmoid, ops.Swish, ops.Tanh, ops.Abs, ops.Neg, ops.Sign, ops.Square, ops.Round, ops.Floor, ops.Ceil),
    *(ops.Exp, ops.Log, ops.Sqrt, ops.Rsqrt, ops.Reciprocal, ops.Sin, ops.Cos, ops.Erf, ops.Softplus),
)
# The name in floats.cl, and its parameters.
ACTIVATIONS: dict[type[ops.Op], Callable[[Any], tuple[Any, ...]]] = {
    **dict.fromkeys(_PLAIN, lambda op: (op.name.upper(),)),
    **dict.fromkeys((ops.Clip, ops.Relu, ops.Relu6), lambda op: ("CLIP", op.low, op.high)),
    ops.LeakyRelu: lambda op: ("LEAKY_RELU", op.alpha),
    ops.HardSigmoid: lambda op: ("HARD_SIGMOID", op.alpha, op.beta),
    ops.HardSwish: lambda op: ("HARD_SWISH",),
    ops.Gelu: lambda op: ("GELU_TANH" if op.approximate else "GELU",),
    ops.Elu: lambda op: ("ELU", op.alpha, op.gain, op.width),
}


def is_rare(op: ops.Op) -> bool:
    """Whether the activation is one that only the elementwise kernel has."""
    return ELEMENTWISE.enums[ACTIVATIONS[type(op)](op)[0]] >= ELEMENTWISE.enums["ABS"]


def is_residual(result: Operand, node: Node) -> bool:
    if not isinstance(node.op, ops.Add) or node.inputs[0] is node.inputs[1]:
        return False
    fits = all(map(is_bytes, (*node.inputs, node.output))) and node.op.rescale if is_bytes(result) else is_float(result)
    return bool(fits) and node.inputs[0].shape == node.inputs[1].shape


def is_activation(result: Operand, node: Node, has_channels: bool) -> bool:
    if is_bytes(result):
        return isinstance(node.op, ops.Unary | ops.Lookup) and is_bytes(node.output)
    if not is_float(result):
        return False
    if isinstance(node.op, ops.PRelu):
        slopes = node.inputs[1]
        is_per_channel = slopes.shape[-1:] == result.shape[-1:] == (slopes.type.size,)
        return has_channels and is_per_channel and bool(slopes.constant) and node.output.shape == result.shape
    return type(node.op) in ACTIVATIONS and not is_rare(node.op)


def _number(result: Operand, node: Node) -> float | None:
    """The single number that a plain Mul or Add applies to a float result."""
    if not (is_float(result) and isinstance(node.op, ops.Mul | ops.Add) and node.op.clamp == ops.NO_CLAMP):
        return None
    other = node.inputs[1 - node.inputs.index(result)]
    return (
        float(other.data.item())
        if other.constant and other.type.size == 1 and node.output.shape == result.shape
        else None
    )


def following(head: Node, is_free: Callable[[Node], bool]) -> list[Node]:
    """The free nodes after `head` that its epilogue can do."""
    tail: list[Node] = []
    has_channels = not isinstance(head.op, ops.Elementwise)
    stages: tuple[Callable[[Operand, Node], bool], ...] = (
        is_residual,
        lambda result, node: is_activation(result, node, has_channels),
        lambda result, node: isinstance(node.op, ops.Mul) and _number(result, node) is not None,
        lambda result, node: isinstance(node.op, ops.Add) and _number(result, node) is not None,
    )
    for fits in stages:
        result = (tail[-1] if tail else head).output
        if (node := result.sole_consumer) and is_free(node) and fits(result, node):
            tail.append(node)
    return tail


class Epilogue(NamedTuple):
    fields: dict[str, Any]
    buffers: list[Buffer | None]  # EPILOGUE_BUFFERS
    y: int


def epilogue(b: Builder, head: Node, tail: Sequence[Node], bias: Buffer | None = None) -> Epilogue:
    clamp, result = getattr(head.op, "clamp", ops.NO_CLAMP), head.output
    fields: dict[str, Any] = {"low": clamp[0], "high": clamp[1]}
    if not is_float(result):
        fields = {"range": quantization.value_range(result, clamp), "keeps_totals": not is_bytes(result)}
    residual: Buffer | None = None
    extra: Buffer | None = None
    for node in tail:
        op = node.op
        is_sum = node is tail[0] and is_residual(result, node)
        if not is_sum and isinstance(op, ops.Mul | ops.Add):
            fields = {"is_affine": True, "scale": 1.0, **fields}
            fields["scale" if isinstance(op, ops.Mul) else "offset"] = _number(result, node)
        elif isinstance(op, ops.Add):
            own = node.inputs.index(result)
            residual, fields["has_residual"] = b.read(node.inputs[1 - own]), True
            if is_float(result):
                fields["sum_low"], fields["sum_high"] = op.clamp
            else:
                fields["sum"] = quantization.combination(node, own)
                fields["residual_flip"] = quantization.flip_of(node.inputs[1 - own])
        elif is_bytes(result):
            extra, fields["has_table"] = b.table(quantization.byte_table(node)), True
        elif isinstance(op, ops.PRelu):
            extra, fields["activation"] = b.read(node.inputs[1]), {"function": "CHANNEL_PRELU"}
        else:
            fields["activation"] = dict(zip(("function", "a", "b", "c"), ACTIVATIONS[type(op)](op), strict=False))
        result = node.output
    return Epilogue(fields, [bias, residual, extra, *_channel_tables(b, head)], b.write(result))


def _channel_tables(b: Builder, head: Node) -> list[Buffer | None]:
    """For a quantised product: each channel's rescale, and its weights' zero point."""
    if is_float(head.output):
        return []
    rescale = getattr(head.op, "rescale", None)
    weights, channels = head.inputs[1], head.output.shape[-1]
    zeros = np.array(weights.quantization.zero_points if weights.quantization else 0) + quantization.flip_of(weights)
    return [
        rescale and b.table(quantization.rescale_table(rescale, channels)),
        b.table(np.full(channels, zeros, np.int32)),
    ]
