"""Attention, written out as exporters write it, so that `fuse_attention` finds it."""

import math
from collections.abc import Sequence

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.matrix import multiply, swapped
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.onnx.messages import pb
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import deciding, equal
from neurun_py.ir.tensor import FLOAT64, INT64


def split_heads(node: Builder, x: Operand, heads: int) -> Operand:
    """[batch, positions, heads * depth] as [batch, heads, positions, depth]."""
    require(len(x.shape) == 3 and heads > 0 and x.shape[2] % heads == 0, f"{x.type} does not hold {heads} heads")
    return node.transpose(node.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(node: Builder, x: Operand) -> Operand:
    batch, heads, count, depth = x.shape
    return node.reshape(node.transpose(x, (0, 2, 1, 3)), (batch, count, heads * depth))


def _repeated(node: Builder, x: Operand, heads: int) -> Operand:
    batch, groups, *rest = x.shape
    require(groups > 0 and heads % groups == 0, f"{groups} heads of keys do not serve {heads} heads of queries")
    if groups == heads:
        return x
    spaced = node.reshape(x, (batch, groups, 1, *rest))
    return node.reshape(node.expand(spaced, (batch, groups, heads // groups, *rest)), (batch, heads, *rest))


def scores_of(node: Builder, queries: Operand, keys: Operand) -> tuple[Operand, Operand]:
    """Scaled, and then capped."""
    keys, scale = _repeated(node, keys, queries.shape[1]), node.get("scale") or 1 / math.sqrt(queries.shape[3])
    scaled = node.emit(ops.Mul(), multiply(node, queries, swapped(node, keys, True)), scale)
    if (cap := node.get("softcap", 0)) > 0:
        return scaled, node.emit(ops.Mul(), node.emit(ops.Tanh(), node.emit(ops.Div(), scaled, cap)), cap)
    return scaled, scaled


def attend(
    node: Builder, queries: Operand, keys: Operand, values: Operand, biases: Sequence[Operand], guarded: bool = False
) -> list[Operand]:
    """The result, and then the scores: scaled, capped, with the biases, and as weights."""
    require(len(queries.shape) == len(keys.shape) == len(values.shape) == 4, "its inputs differ in rank")
    scaled, capped = scores_of(node, queries, keys)
    scores, values = capped, _repeated(node, values, queries.shape[1])
    for bias in biases:
        scores = node.emit(ops.Add(), scores, bias)
    with deciding():
        require(scores.shape == scaled.shape, "its mask or its bias is larger than its scores")
    wide = node.cast(scores, FLOAT64) if node.get("softmax_precision") == pb.TensorProto.DOUBLE else scores
    weights = node.cast(node.emit(ops.Softmax(axis=3), wide), scores.dtype)
    if guarded:
        weights = node.emit(ops.Where(), node.emit(ops.IsNaN(), weights), 0, weights)
    return [multiply(node, weights, values), scaled, capped, scores, weights]


def hiding(node: Builder, hidden: Operand, dtype: np.dtype, low: float = -math.inf) -> Operand:
    return node.emit(ops.Where(), hidden, node.constant(low, dtype), node.constant(0, dtype))


def key_positions(node: Builder, length: int, dtype: np.dtype = INT64) -> Operand:
    return node.positions((1, 1, 1, length), 3, dtype)


def outside_window(
    node: Builder, queries: Operand, length: int, offset: Operand | int, behind: int, ahead: int
) -> Operand:
    """A bias that hides the keys which lie farther from a query's position, `offset` on. -1 is no limit."""
    key = "window", queries.shape[2], queries.dtype, length, offset, behind, ahead
    if key not in node.scope.shared:
        own = node.emit(ops.Add(), node.positions((1, 1, queries.shape[2], 1), 2), offset)
        limits = [(ops.Less(), -behind)] * (behind >= 0) + [(ops.Greater(), ahead)] * (ahead >= 0)
        keys = key_positions(node, length)
        hidden = [node.emit(op, keys, node.emit(ops.Add(), own, distance)) for op, distance in limits]
        either = node.emit(ops.LogicalOr(), *hidden) if hidden[1:] else hidden[0]
        node.scope.shared[key] = hiding(node, either, queries.dtype)
    return node.scope.shared[key]


def padded_keys(node: Builder, bias: Operand, length: int, value: float = 0.0) -> Operand:
    """A bias that covers the keys in use, for a cache that is longer."""
    if not bias.shape or equal(bias.shape[-1], length):
        return bias
    require(bias.shape[-1] < length, "its mask or its bias is longer than its keys")
    pads = ((0, 0),) * (len(bias.shape) - 1) + ((0, length - bias.shape[-1]),)
    return node.emit(ops.Pad(pads=pads, value=value), bias)


def after(node: Builder, past: Operand | None, new: Operand) -> Operand:
    return node.concat([past, new], 2) if past else new


@converts("Attention")
def attention(
    node: Builder,
    queries: Operand,
    keys: Operand,
    values: Operand,
    mask: Operand | None = None,
    past_keys: Operand | None = None,
    past_values: Operand | None = None,
    lengths: Operand | None = None,
) -> list[Operand]:
    require(bool(past_keys) == bool(past_values), "it has a past for only one of keys and values")
    require(not (past_keys and lengths), "it has both a past and the lengths of an outer cache")
    if is_flat := len(queries.shape) == 3:
        queries = split_heads(node, queries, node["q_num_heads"])
        keys, values = (split_heads(node, x, node["kv_num_heads"]) for x in (keys, values))
    keys, values = after(node, past_keys, keys), after(node, past_values, values)
    count, length, biases = queries.shape[2], keys.shape[2], []
    if mask:
        if mask.dtype.kind == "b":
            mask = node.emit(ops.Where(), mask, 0, node.constant(-math.inf, queries.dtype))
        biases.append(node.cast(padded_keys(node, mask, length, -math.inf), queries.dtype))
    offset: Operand | int = past_keys.shape[2] if past_keys else 0
    if lengths:
        lengths = node.along(lengths, 0, 4)
        offset = node.emit(ops.Sub(), lengths, count)
        biases.append(hiding(node, node.emit(ops.GreaterEqual(), key_positions(node, length), lengths), keys.dtype))
    behind, ahead = node.get("left_window_size", -1), node.get("right_window_size", -1)
    require(min(behind, ahead) >= -1, "a size of its window is below -1")
    ahead = 0 if node["is_causal"] else ahead
    if max(behind, ahead) >= 0:
        biases.append(outside_window(node, queries, length, offset, behind, ahead))
    guarded = bool(mask or lengths or behind >= 0)
    result, *scores = attend(node, queries, keys, node.cast(values, queries.dtype), biases, guarded)
    shown = node.choose("qk_matmul_output_mode", dict(enumerate(scores)))
    return [join_heads(node, result) if is_flat else result, keys, values, shown]


@converts("TensorScatter")
def tensor_scatter(node: Builder, cache: Operand, update: Operand, starts: Operand | None = None) -> Operand:
    is_circular = node.choose("mode", {"linear": False, "circular": True})
    op = ops.TensorScatter(axis=node.axis(node["axis"], len(cache.shape)), circular=is_circular)
    return node.emit(op, cache, update, starts or node.full(cache.shape[:1], 0, INT64))
