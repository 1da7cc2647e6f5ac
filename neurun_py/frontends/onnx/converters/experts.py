"""Mixtures of experts. The choice of experts is data, so one plan serves every routing."""

import functools
import math
from collections.abc import Callable, Sequence

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.blocks import INT8_ACCURACY, unpacked
from neurun_py.frontends.onnx.converters.matrix import swapped
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span, ceil_div, round_up
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal
from neurun_py.ir.tensor import FLOAT32, UINT8

# One layer of all experts: given an input, the choices and some of its channels, it gives those.
Layer = Callable[[Operand, Operand, Span | None], Operand]

_ACTIVATIONS = {"relu": ops.Relu(), "gelu": ops.Gelu(approximate=True), "silu": ops.Swish(), "identity": ops.Identity()}


def _channels(node: Builder, x: Operand, span: Span | None) -> Operand:
    return node.slice(x, {1: span}) if span and x.shape else x


def _float_layer(
    node: Builder, weights: Operand, bias: Operand | None, x: Operand, choices: Operand, span: Span | None
) -> Operand:
    require(len(weights.shape) == 3, "its weights are not 3-D")
    bias = bias or node.full(weights.shape[:2], 0, x.dtype)
    weights, bias = _channels(node, weights, span), _channels(node, bias, span)
    if weights.constant and bias.constant and x.dtype == FLOAT32:
        return node.emit(ops.RoutedFullyConnected(), x, weights, bias, choices)
    weights, bias = (node.emit(ops.Gather(from_end=False), table, choices) for table in (weights, bias))
    rows = node.reshape(x, (*x.shape[:2], 1, x.shape[2]))
    products = node.emit(ops.BatchMatMul(transpose_rhs=True), rows, weights)
    return node.emit(ops.Add(), node.reshape(products, bias.shape), bias)


def _block_layer(
    node: Builder, own_bits: str, parts: Sequence[Operand | None], x: Operand, choices: Operand, span: Span | None
) -> Operand:
    levels, scales, bias, zeros = parts
    require(
        levels and scales and len(levels.shape) == 3 and levels.dtype == UINT8, "it lacks 3-D bytes or their scales"
    )
    assert levels and scales
    bits = node.choose(own_bits if node.get(own_bits) else "expert_weight_bits", {2: 2, 4: 4, 8: 8}, 4)
    (experts, channels, size), depth = levels.shape, x.shape[2]
    require(equal(size * 8, depth * bits), f"its weights {levels.type} do not fit an input of {depth} values")
    blocks = scales.shape[2] if len(scales.shape) == 3 else 1
    block = round_up(depth, 32) if blocks == 1 else node.get("block_size") or depth // blocks
    require(blocks == ceil_div(depth, block), "it lacks a scale for each block")
    shape = experts, channels, blocks
    if padding := blocks * block * bits // 8 - size:
        levels = node.emit(ops.Pad(pads=((0, 0), (0, 0), (0, padding))), levels)
    if zeros:
        zeros = node.reshape(unpacked(node, zeros, bits, blocks if len(zeros.shape) == 3 else channels), shape)
    tables = (
        node.reshape(levels, (*shape, block * bits // 8)),
        node.reshape(scales, shape),
        node.cast(zeros, x.dtype) if zeros else node.constant(1 << (bits - 1), x.dtype),
        bias or node.full(shape[:2], 0, x.dtype),
    )
    rounds = blocks > 1 and (bits == 8 or (bits == 4 and node.get("accuracy_level") == INT8_ACCURACY))
    op = ops.RoutedBlockFullyConnected(bits=bits, block=block, int8_inputs=rounds)
    return node.emit(op, x, *[_channels(node, table, span) for table in tables], choices)


def _best(node: Builder, scores: Operand) -> tuple[Operand, Operand]:
    """The `k` highest of each row, and their indices. Among equals ONNX Runtime takes the last."""
    require(len(scores.shape) == 2, "its router's scores are not 2-D")
    experts, count = int(scores.shape[1]), node.get("k", 1)
    require(count > 0, "its k is not positive")
    backwards = node.slice(scores, {1: Span(experts - 1, experts, -1)})
    best, indices = node.emit_all(ops.TopK(axis=1, k=count), [backwards])
    return best, node.emit(ops.Sub(), experts - 1, indices)


def _mixture(
    node: Builder,
    x: Operand,
    shares: Operand,
    choices: Operand,
    layers: tuple[Layer, Layer, Layer | None],
    channels: int,
) -> Operand:
    """`layers` are the first, of so many `channels`, the last, and perhaps one beside the first."""
    (first, last, beside), (tokens, count) = layers, choices.shape
    require(x.shape and equal(tokens * x.shape[-1], x.type.size), "its router lacks a row of scores for each token")
    rows, kind = node.reshape(x, (tokens, 1, x.shape[-1])), node.get("activation_type", "relu")
    if kind == "swiglu":
        half = channels // 2
        halves = {0: None, 1: (Span(0, half, 2), Span(1, half, 2)), 2: (Span(0, half), Span(half, half))}
        spans = node.choose("swiglu_fusion", halves, 0)
        require(bool(spans) != bool(beside) and (beside or channels % 2 == 0), "its weights do not fit swiglu_fusion")
        gate, linear = spans or (None, None)
        hidden = _swiglu(node, first(rows, choices, gate), (beside or first)(rows, choices, linear))
    else:
        hidden = node.emit(node.choose("activation_type", _ACTIVATIONS, "relu"), first(rows, choices, None))
        hidden = node.emit(ops.Mul(), hidden, beside(rows, choices, None)) if beside else hidden
    mixed = node.emit(ops.BatchMatMul(), node.reshape(shares, (tokens, 1, count)), last(hidden, choices, None))
    return node.reshape(mixed, x.shape)


def _swiglu(node: Builder, gate: Operand, linear: Operand) -> Operand:
    limit, alpha = node.get("swiglu_limit", math.inf), node.get("activation_alpha", 1.0)
    if limit != math.inf:
        gate = node.emit(ops.Minimum(), gate, limit)
        linear = node.emit(ops.Clip(low=-limit, high=limit), linear)
    gate = node.emit(ops.Mul(), gate, node.emit(ops.Sigmoid(), node.emit(ops.Mul(), gate, alpha)))
    return node.emit(ops.Mul(), gate, node.emit(ops.Add(), linear, node.get("activation_beta", 0.0)))


def _require_experts(scores: Operand, *weights: Operand | None) -> None:
    for each in filter(None, weights):
        require(len(each.shape) == 3 and equal(each.shape[0], scores.shape[-1]), "its weights do not fit its router")


@converts("com.microsoft.MoE")
def mixture_of_experts(
    node: Builder,
    x: Operand,
    scores: Operand,
    first: Operand,
    first_bias: Operand | None,
    last: Operand,
    last_bias: Operand | None = None,
    beside: Operand | None = None,
    beside_bias: Operand | None = None,
) -> Operand:
    _require_experts(scores, first, last, beside)
    if node.get("normalize_routing_weights"):
        best, choices = _best(node, scores)
        shares = node.emit(ops.Softmax(axis=1), best)
    else:
        shares, choices = _best(node, node.emit(ops.Softmax(axis=1), scores))
    layer = functools.partial(functools.partial, _float_layer, node)
    layers = layer(first, first_bias), layer(last, last_bias), layer(beside, beside_bias) if beside else None
    return _mixture(node, x, shares, choices, layers, first.shape[1])


@converts("com.microsoft.QMoE")
def quantized_mixture_of_experts(
    node: Builder, x: Operand, scores: Operand, first: Operand, *rest: Operand | None
) -> Operand:
    """Each layer has levels, scales and a bias. Then come the zero points of each, and the router's own weights."""
    inputs = [first, *rest, *[None] * 12]
    parts, given = [(*inputs[3 * n : 3 * n + 3], inputs[9 + n]) for n in range(3)], inputs[12]
    require(not any(inputs[13:]), "it has scales that only 4-bit and 8-bit floats take")
    _require_experts(scores, *[part[0] for part in parts])
    best, choices = _best(node, scores)
    if given:
        shares = node.emit(ops.GatherElements(axis=1), given, choices)
        if node.get("normalize_routing_weights"):
            total = node.emit(ops.ReduceSum(axes=(1,), keep_dims=True), shares)
            shares = node.emit(ops.Where(), node.emit(ops.Equal(), total, 0), 0, node.emit(ops.Div(), shares, total))
        shares = node.emit(ops.Relu(), shares)  # ONNX Runtime leaves out an expert whose share is not positive
    else:  # it normalises these whatever the attribute says
        shares = node.emit(ops.Softmax(axis=1), best)
    bits = "fc1_expert_weight_bits", "fc2_expert_weight_bits", "fc3_expert_weight_bits"
    layers = [functools.partial(_block_layer, node, *each) for each in zip(bits, parts, strict=True)]
    return _mixture(
        node, x, shares, choices, (layers[0], layers[1], layers[2] if parts[2][0] else None), first.shape[1]
    )


@converts("GroupedMatMul")
def grouped_matmul(
    node: Builder, x: Operand, weights: Operand, choices: Operand, bias: Operand | None = None
) -> Operand:
    """From `routing`, the input is 3-D, and may have a row for each choice."""
    require(len(x.shape) in (2, 3) and len(choices.shape) == 2, "its input and its indices are not 2-D")
    rows = node.reshape(x, (x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]))
    return _float_layer(node, swapped(node, weights, not node["transB"]), bias, rows, choices, None)
