"""ONNX Runtime's operators for a decoder's layer: grouped attention over a cache, and rotary positions."""

import math

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.attention import join_heads, split_heads
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal
from neurun_py.ir.tensor import INT32


def _angles(
    node: Builder, cos: Operand, sin: Operand, positions: Operand | None, count: int, shift: int
) -> list[Operand]:
    """Rows of the tables, as [batch, 1, count, pairs].

    2-D `positions` name each row. Otherwise the rows follow each other, from `shift` on, plus `positions` if any.
    """
    key = "angles", cos, sin, positions, count, shift
    if key not in node.scope.shared:
        require(len(cos.shape) == 2 and cos.shape == sin.shape, "its tables of cosines and sines are not 2-D and alike")
        if not positions or len(positions.shape) < 2:
            rows = node.emit(ops.Add(), node.positions((1, count), 1, positions.dtype if positions else INT32), shift)
            positions = node.emit(ops.Add(), rows, node.along(positions, 0, 2)) if positions else rows
        require(len(positions.shape) == 2 and equal(positions.shape[1], count), "it lacks a position for each token")
        indices = node.reshape(positions, (positions.shape[0], 1, count))
        node.scope.shared[key] = [node.emit(ops.Gather(from_end=False), table, indices) for table in (cos, sin)]
    return node.scope.shared[key]


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding(node: Builder, x: Operand, positions: Operand, cos: Operand, sin: Operand) -> Operand:
    if node.get("is_packed_batching") or node.get("scale", 1) != 1:
        raise Unsupported("packed batches and a scale are not supported")
    require(len(x.shape) in (3, 4) and len(cos.shape) == 2, "it needs an input of rank 3 or 4, and 2-D tables")
    is_flat, width = len(x.shape) == 3, node.get("rotary_embedding_dim") or 2 * cos.shape[1]
    angles = _angles(node, cos, sin, positions, x.shape[1 if is_flat else 2], 0)
    angles = [node.slice(table, {3: Span(0, width // 2)}) for table in angles]
    op = ops.Rotary(width=width, interleaved=bool(node.get("interleaved")))
    if not is_flat:
        return node.emit(op, x, *angles)
    depth = x.shape[2] // node["num_heads"] if node.get("rotary_embedding_dim") else width
    heads = node.reshape(x, (*x.shape[:2], x.shape[2] // depth, depth))
    angles = [node.reshape(table, (table.shape[0], x.shape[1], 1, table.shape[3])) for table in angles]
    return node.reshape(node.emit(op, heads, *angles), x.shape)


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    node: Builder,
    queries: Operand,
    keys: Operand | None,
    values: Operand | None,
    past_keys: Operand | None,
    past_values: Operand | None,
    last: Operand,
    total: Operand,
    cos: Operand | None = None,
    sin: Operand | None = None,
    positions: Operand | None = None,
    bias: Operand | None = None,
    *others: Operand | None,
) -> list[Operand]:
    _refuse_variants(node, any(others))
    heads, groups = node["num_heads"], node["kv_num_heads"]
    require(bool(keys) == bool(values) and bool(past_keys) == bool(past_values), "it has keys or values alone")
    if keys and values:
        queries, keys, values = (split_heads(node, *x) for x in ((queries, heads), (keys, groups), (values, groups)))
    else:
        packed = split_heads(node, queries, heads + 2 * groups)
        queries, keys, values = node.emit_all(ops.Split(axis=1, sizes=(heads, groups, groups)), [packed])
    batch, _, count, depth = queries.shape
    require(equal(last.type.size, batch), "it lacks a sequence length for each of the batch")
    length = node.number(total)
    is_first = equal(length, count)
    length = max(length, past_keys.shape[2]) if past_keys else length
    if is_first or not (past_keys and past_values):
        past_keys, past_values = (node.full((batch, groups, 0, x.shape[3]), 0, x.dtype) for x in (keys, values))
    last = node.constant(np.empty(0), INT32) if is_first else node.reshape(last, (batch,))
    if node.get("do_rotary"):
        require(cos and sin, "it rotates, but lacks its tables")
        assert cos and sin
        if positions and is_first:  # ONNX Runtime reads only the first of them
            positions = node.slice(node.reshape(positions, (positions.type.size,)), {0: Span(0, 1)})
        angles = _angles(
            node, cos, sin, *((positions, count, 0) if positions or is_first else (last, count, 1 - count))
        )
        op = ops.Rotary(width=2 * cos.shape[1], interleaved=bool(node.get("rotary_interleaved")))
        queries, keys = (node.emit(op, x, *angles) for x in (queries, keys))
    if bias and len(bias.shape) == 4 and bias.shape[3] < length:  # a cache of a fixed length
        bias = node.emit(ops.Pad(pads=((0, 0), (0, 0), (0, 0), (0, length - bias.shape[3]))), bias)
    attention = ops.CachedAttention(
        scale=node.get("scale") or 1 / math.sqrt(depth),
        softcap=max(node.get("softcap", 0.0), 0.0),
        length=length,
        causal=True,
        window=max(node.get("local_window_size", 0), 0),
    )
    bias = bias or node.full((1, 1, 1, 1), 0, queries.dtype)
    result, *cache = node.emit_all(
        attention,
        (
            queries,
            keys,
            values,
            bias,
            last,
            node.constant(np.empty(0), queries.dtype),
            past_keys,
            past_values,
            node.constant(np.empty(0), INT32),
        ),
    )
    return [join_heads(node, result), *cache]


def _refuse_variants(node: Builder, has_more_inputs: bool) -> None:
    usual = {"causal": 1, "sliding_window_cache": 0, "qk_output": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}
    for name, value in usual.items():
        node.choose(name, {value: None}, value)
    if has_more_inputs or node.get("smooth_softmax") == 1:
        raise Unsupported("sinks, a quantised cache, normalised heads and padded queries are not supported")
