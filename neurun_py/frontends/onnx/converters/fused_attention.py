"""ONNX Runtime's operators for attention with a head of keys for each head of queries."""

import math
from collections.abc import Callable, Sequence

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.attention import (
    after,
    attend,
    hiding,
    join_heads,
    key_positions,
    outside_window,
    padded_keys,
    split_heads,
)
from neurun_py.frontends.onnx.converters.integer_products import matmul_to_float
from neurun_py.frontends.onnx.converters.matrix import multiply
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import deciding, equal
from neurun_py.ir.tensor import INT32


def _padding(node: Builder, queries: Operand, mask: Operand, length: int) -> Operand:
    """The bias for a mask: flags for the keys, or where each sequence ends and perhaps where it starts."""
    batch, _, count, _ = queries.shape
    if len(mask.shape) > 1:
        with deciding():
            fits = mask.shape[1:-1] in ((), (count,)) and mask.shape[0] in (batch, 1)
        if not fits:
            raise Unsupported(f"a mask of {mask.type} is not supported")
        flags = node.reshape(mask, (mask.shape[0], 1, math.prod(mask.shape[1:-1]), mask.shape[-1]))
        hidden = node.emit(ops.LessEqual(), flags, 0)
    else:
        # The longest form goes on with the offsets of packed sequences, which say nothing more.
        parts = next((n for n, extra in ((1, 0), (2, 0), (3, 2)) if equal(mask.type.size, n * batch + extra)), 0)
        require(parts and mask.shape, f"its mask {mask.type} does not fit its batch")
        keys = key_positions(node, length, mask.dtype)
        hidden = node.emit(ops.GreaterEqual(), keys, node.along(node.slice(mask, {0: Span(0, batch)}), 0, 4))
        if parts == 2:
            early = node.emit(ops.Less(), keys, node.along(node.slice(mask, {0: Span(batch, batch)}), 0, 4))
            hidden = node.emit(ops.LogicalOr(), hidden, early)
    return hiding(node, hidden, queries.dtype, node.get("mask_filter_value", -10000))


def _attend(
    node: Builder, heads: Sequence[Operand], mask: Operand | None, bias: Operand | None, past: Operand | int
) -> list[Operand]:
    """The result, and the scores before the softmax. `past` counts the keys before the first query's own."""
    queries, keys, values = heads
    biases = [_padding(node, queries, mask, keys.shape[2])] if mask else []
    if node.get("unidirectional") and queries.shape[2] > 1:
        biases.append(outside_window(node, queries, keys.shape[2], past, -1, 0))
    result, *_, scores, _ = attend(node, queries, keys, values, [*biases, *filter(None, [bias])])
    return [join_heads(node, result), scores]


def _projected_attention(
    node: Builder,
    x: Operand,
    weights: Operand,
    project: Callable[[range], Operand],
    mask: Operand | None,
    past: Operand | None,
    score_bias: Operand | None,
) -> list[Operand]:
    """`project` gives the product of the input and some columns of the weights."""
    require(len(x.shape) == 3 and len(weights.shape) == 2, "it needs a 3-D input and 2-D weights")
    widths = node.get("qkv_hidden_sizes") or (weights.shape[1] // 3,) * 3
    require(len(widths) == 3 and sum(widths) == weights.shape[1], "its weights do not hold queries, keys and values")
    require(all(width > 0 for width in widths), "its queries, keys or values are empty")
    require(past is None or (len(past.shape) == 5 and past.shape[0] == 2), "its past does not hold keys and values")

    def projected(part: int) -> Operand:
        values = split_heads(node, project(range(sum(widths[:part]), sum(widths[: part + 1]))), node["num_heads"])
        return after(node, node.pick(past, 0, part - 1), values) if past and part else values

    heads = list(map(projected, range(3)))
    result = _attend(node, heads, mask, score_bias, past.shape[3] if past else 0)[0]
    return [result, *([node.stack(heads[1:])] if node.wants(1) else [])]


@converts("com.microsoft.Attention")
def projected_attention(
    node: Builder,
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
    past: Operand | None = None,
    score_bias: Operand | None = None,
    past_length: Operand | None = None,
) -> list[Operand]:
    require(bias is None or bias.shape == weights.shape[1:], "its bias does not fit its weights")

    def project(columns: range) -> Operand:
        values = multiply(node, x, node.slice(weights, {1: columns}))
        return node.emit(ops.Add(), values, node.slice(bias, {0: columns})) if bias else values

    return _projected_attention(node, x, weights, project, mask, past, score_bias)


@converts("com.microsoft.QAttention")
def quantized_attention(
    node: Builder,
    x: Operand,
    weights: Operand,
    bias: Operand,
    x_scale: Operand,
    weight_scale: Operand,
    mask: Operand | None = None,
    x_zero: Operand | None = None,
    weight_zero: Operand | None = None,
    past: Operand | None = None,
) -> list[Operand]:
    require(bias.shape == weights.shape[1:], "its bias does not fit its weights")
    require(all(each.type.size == 1 for each in (x_scale, x_zero) if each), "its input has several scales or zeros")

    def own(values: Operand, columns: range) -> Operand:
        require(values.type.size == 1 or values.shape == bias.shape, f"{values.type} does not fit its weights")
        return values if values.type.size == 1 else node.slice(values, {0: columns})

    def project(columns: range) -> Operand:
        part, zero = node.slice(weights, {1: columns}), weight_zero and own(weight_zero, columns)
        return matmul_to_float(node, x, part, x_scale, own(weight_scale, columns), x_zero, zero, own(bias, columns))

    return _projected_attention(node, x, weights, project, mask, past, None)


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    node: Builder,
    queries: Operand,
    keys: Operand | None = None,
    values: Operand | None = None,
    bias: Operand | None = None,
    mask: Operand | None = None,
    score_bias: Operand | None = None,
    past_keys: Operand | None = None,
    past_values: Operand | None = None,
    past_length: Operand | None = None,
    beams: Operand | None = None,
) -> list[Operand]:
    if not keys or not values:
        raise Unsupported("packed queries, keys and values are not supported")
    require(bool(past_keys) == bool(past_values), "it has a past for only one of keys and values")
    width = queries.shape[-1]
    require(bias is None or len(bias.shape) == 1, "its bias is not 1-D")

    def heads(x: Operand, start: int) -> Operand:
        if len(x.shape) == 4 and start:  # an encoder's, which have their bias
            return x
        if bias:
            require(start + x.shape[-1] <= bias.shape[0], "its bias is too short")
            x = node.emit(ops.Add(), x, node.slice(bias, {0: range(start, start + x.shape[-1])}))
        return split_heads(node, x, node["num_heads"])

    queries, keys, values = heads(queries, 0), heads(keys, width), heads(values, 2 * width)
    if past_keys and past_values and past_length:
        return _in_fixed_cache(
            node, queries, (keys, values), (past_keys, past_values), past_length, beams, mask, score_bias
        )
    keys, values = after(node, past_keys, keys), after(node, past_values, values)
    result, scores = _attend(node, (queries, keys, values), mask, score_bias, past_keys.shape[2] if past_keys else 0)
    return [result, keys, values, scores]


@converts("com.microsoft.DecoderMaskedMultiHeadAttention")
def masked_multi_head_attention(
    node: Builder,
    queries: Operand,
    keys: Operand | None = None,
    values: Operand | None = None,
    mask: Operand | None = None,
    score_bias: Operand | None = None,
    past_keys: Operand | None = None,
    past_values: Operand | None = None,
    past_length: Operand | None = None,
    beam_width: Operand | None = None,
    beams: Operand | None = None,
    bias: Operand | None = None,
) -> list[Operand]:
    """The same operator, as Whisper's decoder has it for a beam search. `beams` tell their own width."""
    if past_keys and past_values and not keys and not values:  # an encoder's
        keys, values, past_keys, past_values = past_keys, past_values, None, None
    cache = past_keys, past_values, past_length, beams
    return multi_head_attention(node, queries, keys, values, bias, mask, score_bias, *cache)


def _in_fixed_cache(
    node: Builder,
    queries: Operand,
    news: Sequence[Operand],
    pasts: Sequence[Operand],
    past_length: Operand,
    beams: Operand | None,
    mask: Operand | None,
    bias: Operand | None,
) -> list[Operand]:
    require(past_length.type.size == 1 and past_length.dtype == INT32, "its past_sequence_length is not one int32")
    (batch, _, count, depth), start = queries.shape, node.reshape(past_length, ())
    starts = node.expand(start, (batch,))
    caches = [node.emit(ops.TensorScatter(axis=2), past, new, starts) for past, new in zip(pasts, news, strict=True)]
    seen, length = caches, caches[0].shape[2]
    if beams and count == 1 and len(beams.shape) == 3 and beams.shape[1] != 1:
        seen = _along_beams(node, caches, beams, start)
    if node.wants(3):  # the scores cover only the keys in use, so a shape depends on their count
        past = node.number(past_length)
        require(0 <= past <= length - news[0].shape[2], "its past_sequence_length lies outside its cache")
        seen = [node.slice(x, {2: Span(0, past + news[0].shape[2])}) for x in seen]
        result, scores = _attend(node, (queries, *seen), mask, bias, past)
        return [result, *caches, scores]
    total = node.full((1, 1, 1, 1), 0, queries.dtype)
    for term in filter(None, [mask and _padding(node, queries, mask, length), bias]):
        total = node.emit(ops.Add(), total, padded_keys(node, term, length))
    op = ops.Attention(scale=node.get("scale") or 1 / math.sqrt(depth), causal=bool(node.get("unidirectional")))
    last = node.emit(ops.Add(), starts, node.constant(news[0].shape[2] - 1, INT32))
    return [join_heads(node, node.emit(op, queries, *seen, total, last, node.full((0,), 0, queries.dtype))), *caches]


def _along_beams(node: Builder, caches: Sequence[Operand], beams: Operand, start: Operand) -> list[Operand]:
    """Each position before `start` comes from the beam that `beams`, of [sequences, beams, positions], names."""
    (batch, heads, length, _), (sequences, width, _) = caches[0].shape, beams.shape
    require(equal(sequences * width, batch) and equal(beams.shape[2], length), "its beams do not fit its cache")
    shape = sequences, width, heads, length
    positions = node.positions(shape, 3, INT32)
    named = node.reshape(beams, (sequences, width, 1, length))
    source = node.emit(ops.Where(), node.emit(ops.Less(), positions, start), named, node.positions(shape, 1, INT32))
    indices = node.stack([node.expand(x, shape) for x in (source, node.positions(shape, 2, INT32), positions)], 4)
    op = ops.GatherNd(batch_dims=1, from_end=False)
    return [node.reshape(node.emit(op, node.reshape(x, (*shape, x.shape[3])), indices), x.shape) for x in caches]
