"""ONNX Runtime's GroupQueryAttention, whose cache may grow, have a fixed length, slide, or be another layer's."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neurun_py.frontends.onnx.buffers import room_for
from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.attention import (
    hiding,
    join_heads,
    key_positions,
    padded_keys,
    scores_of,
    split_heads,
)
from neurun_py.frontends.onnx.converters.blocks import unpacked
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.onnx.converters.rotary import angles_at
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal, larger
from neurun_py.ir.tensor import INT8, INT32, UINT8

_NIBBLE_ZERO = 8


@dataclass(frozen=True)
class _Step:
    """Where a run's tokens lie in the sequence. Each operand has an int32 for each of the batch.

    All layers of a decoder have the same step, and so share what is computed from it.
    """

    node: Builder
    last: Operand  # the position of the last token that is no padding
    counts: Operand | None  # of the tokens that are no padding
    count: int  # of all tokens
    is_first: bool  # then there is no past, and what lies beyond `last` is padding

    def emit(self, op: ops.Op, *inputs: Operand | int) -> Operand:
        key = op, *inputs
        if key not in self.node.scope.shared:
            operands = [x if isinstance(x, Operand) else self.node.constant(x, INT32) for x in inputs]
            self.node.scope.shared[key] = self.node.emit_all(op, operands)[0]
        return self.node.scope.shared[key]

    @functools.cached_property
    def total(self) -> Operand:
        return self.emit(ops.Add(), self.last, 1)

    @functools.cached_property
    def before(self) -> Operand:
        """The count of earlier tokens. It is negative, which attention refuses, where `counts` are out of range."""
        if self.counts is None:
            return self.emit(ops.Sub(), self.total, self.total if self.is_first else self.count)
        within = self.emit(ops.Minimum(), self.emit(ops.Maximum(), self.counts, 0), self.count)
        fits = self.emit(ops.Equal(), within, self.counts)
        return self.emit(ops.Where(), fits, self.emit(ops.Sub(), self.total, self.counts), -1)

    def evicted(self, tokens: Operand, capacity: int, window: int) -> Operand:
        """How many of so many tokens have left a sliding cache, which drops all beyond its window once it is full."""
        batch = capacity - window + 1
        excess = self.emit(ops.Maximum(), self.emit(ops.Sub(), tokens, window), 0)
        return self.emit(ops.Mul(), self.emit(ops.FloorDiv(), excess, batch), batch)

    def rows_from(self, first: Operand, count: int, limit: Operand | int) -> Operand:
        """[batch, count]: consecutive numbers, but none above `limit`."""
        rows = self.emit(ops.Add(), self.column(first), self.emit(ops.Range(start=0, step=1, count=count, dtype=INT32)))
        return self.emit(ops.Minimum(), rows, self.column(limit) if isinstance(limit, Operand) else limit)

    def column(self, x: Operand, rank: int = 2) -> Operand:
        return self.emit(ops.Reshape(shape=(x.shape[0], *[1] * (rank - 1))), x)

    def cleared(self, x: Operand, stop: Operand) -> Operand:
        """Keys or values, with zeros from row `stop` on."""
        kept = self.node.emit(ops.Less(), self.node.positions(x.shape, 2, INT32), self.column(stop, 4))
        return self.node.emit(ops.Where(), kept, x, 0)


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
    sinks: Operand | None = None,
    key_scale: Operand | None = None,
    value_scale: Operand | None = None,
    query_gain: Operand | None = None,
    key_gain: Operand | None = None,
    counts: Operand | None = None,
) -> list[Operand]:
    require(bool(keys) == bool(values) and bool(past_keys) == bool(past_values), "it has keys or values alone")
    queries, keys, values = _split(node, queries, keys, values)
    (batch, heads, count, depth), length = queries.shape, node.number(total)
    is_shared = count != 0 and keys.shape[2] == 0
    last, counts = _per_item(node, last, batch), counts and _per_item(node, counts, batch)
    step = _Step(node, last, counts, count, is_first=not counts and equal(length, count))
    op = ops.Attention(
        scale=node.get("scale") or 1 / math.sqrt(depth),
        softcap=max(node.get("softcap", 0.0), 0.0),
        causal=node.choose("causal", {0: False, 1: True}, 1),
        window=max(node.get("local_window_size", 0), 0),
    )
    require(op.causal or not counts, "it has query_seqlens, but is not causal")

    require(bool(query_gain) == bool(key_gain), "it normalises its queries or its keys alone")
    if query_gain and key_gain:
        queries = _normalised(node, queries, query_gain, "q_norm_epsilon")
        keys = keys if is_shared else _normalised(node, keys, key_gain, "k_norm_epsilon")
    if node.get("do_rotary"):
        require(cos and sin, "it rotates, but lacks its tables")
        assert cos and sin
        angles = angles_at(node, cos, sin, _token_positions(step, positions), count)
        turn = ops.Rotary(width=2 * cos.shape[1], interleaved=bool(node.get("rotary_interleaved")))
        queries, keys = node.emit(turn, queries, *angles), keys if is_shared else node.emit(turn, keys, *angles)

    news, pasts = [keys, values], [x for x in (past_keys, past_values) if x and x.type.size]
    bits, scales = _quantization(node, keys, key_scale, value_scale)
    if bits:
        # The scales move to the queries and the result, so attention multiplies the levels themselves.
        news = [_levels(node, x, scale, bits) for x, scale in zip(news, scales, strict=True)]
        pasts = [_from_nibbles(node, x, depth) for x in pasts] if bits == 4 else pasts
        queries = node.emit(ops.Mul(), queries, _for_each_head(node, scales[0], heads))
    if counts:
        news = [step.cleared(x, counts) for x in news]
    sinks = sinks or node.full((heads if node.get("smooth_softmax") == 1 else 0,), 0, queries.dtype)

    require(bias is None or len(bias.shape) == 4, "its bias is not 4-D")
    if node.get("sliding_window_cache"):
        require(op.window and not is_shared, "its cache slides, but it has no window or no new keys")
        result, caches, rows = _slide(step, op, queries, news, pasts, bias, sinks)
    else:
        result, caches, rows = _extend(step, op, queries, news, pasts, bias, sinks, length)
    scores = _shown_scores(step, op, queries, caches[0], bias, sinks, length)
    if bits:
        result = node.emit(ops.Mul(), result, _for_each_head(node, scales[1], heads))
        caches = [step.cleared(_to_nibbles(node, x), rows) for x in caches] if bits == 4 else caches
    return [join_heads(node, result), *caches, *scores]


def _split(node: Builder, queries: Operand, keys: Operand | None, values: Operand | None) -> Sequence[Operand]:
    heads, groups = node["num_heads"], node["kv_num_heads"]
    if keys and values:
        return [split_heads(node, *x) for x in ((queries, heads), (keys, groups), (values, groups))]
    packed = split_heads(node, queries, heads + 2 * groups)
    return node.emit_all(ops.Split(axis=1, sizes=(heads, groups, groups)), [packed])


def _per_item(node: Builder, x: Operand, batch: int) -> Operand:
    require(x.dtype == INT32 and equal(x.type.size, batch), "it lacks a sequence length for each of the batch")
    return node.scope.shared.setdefault(("per item", x), node.reshape(x, (batch,)))


def _normalised(node: Builder, x: Operand, gain: Operand, epsilon: str) -> Operand:
    op = ops.RMSNorm(axes=(3,), epsilon=node.get(epsilon, node.get("qk_norm_epsilon", 1e-6)))
    return node.emit(op, x, gain, node.full(gain.shape, 0, x.dtype))


def _token_positions(step: _Step, given: Operand | None) -> Operand | None:
    if step.is_first:  # ONNX Runtime reads only the first of those given
        return given and step.node.slice(step.node.reshape(given, (given.type.size,)), {0: Span(0, 1)})
    # Padding may reach beyond the tables.
    return given or (step.rows_from(step.before, step.count, step.last) if step.counts else step.before)


def _extend(
    step: _Step,
    op: ops.Attention,
    queries: Operand,
    news: Sequence[Operand],
    pasts: Sequence[Operand],
    bias: Operand | None,
    sinks: Operand,
    length: int,
) -> tuple[Operand, Sequence[Operand], Operand]:
    """Attend to a cache that holds every position. It gives the result, the cache, and its count of rows in use."""
    node, end = step.node, step.emit(ops.Add(), step.before, step.count)
    length, last = larger(length, pasts[0].shape[2]) if pasts else length, step.emit(ops.Sub(), end, 1)
    bias = padded_keys(node, bias, length) if bias else None
    if step.is_first:
        if (key := ("padding", step.total, length, queries.dtype)) not in node.scope.shared:
            beyond = node.emit(ops.GreaterEqual(), key_positions(node, length, INT32), step.column(step.total, 4))
            # With an infinite bias, a query of the padding might see no key, and its NaN would spread.
            node.scope.shared[key] = hiding(node, beyond, queries.dtype, float(np.finfo(queries.dtype).min))
        bias = node.emit(ops.Add(), bias, node.scope.shared[key]) if bias else node.scope.shared[key]
    bias = bias or node.full((1, 1, 1, 1), 0, queries.dtype)
    if pasts and news[0].shape[2] == 0:  # it reads the cache of an earlier layer
        require(equal(length, pasts[0].shape[2]), "it has no new keys, but its past is shorter than its total length")
        result = node.emit(op, queries, *pasts, bias, last, sinks)
        return result, [step.cleared(x, step.total) for x in pasts], step.total
    result, *caches = _cached(step, op, length, queries, news, pasts, bias, last, sinks)
    return result, caches, end if step.is_first else step.total


def _slide(
    step: _Step,
    op: ops.Attention,
    queries: Operand,
    news: Sequence[Operand],
    pasts: Sequence[Operand],
    bias: Operand | None,
    sinks: Operand,
) -> tuple[Operand, Sequence[Operand], Operand]:
    """As `_extend`, for a cache that holds the latest positions."""
    node, window = step.node, op.window
    capacity = pasts[0].shape[2] if pasts else room_for(window)
    require(capacity >= window, f"its cache is shorter than its window of {window}")
    earlier, evicted = (step.evicted(tokens, capacity, window) for tokens in (step.before, step.total))
    moved, rows = step.emit(ops.Sub(), evicted, earlier), step.emit(ops.Sub(), step.total, evicted)
    # Several queries may still see rows that the last of them evicts. They get a longer cache, which ends in zeros.
    is_staged = step.is_first or step.counts or step.count != 1
    first, length = (earlier, (0 if step.is_first else capacity) + step.count + 1) if is_staged else (evicted, capacity)
    last = step.emit(ops.Add(), step.emit(ops.Sub(), step.before, first), step.count - 1)
    if bias:
        bias = node.expand(bias, (queries.shape[0], *bias.shape[1:]))
        bias = node.emit(ops.Gather(axis=3, batch_dims=1), bias, step.rows_from(first, length, bias.shape[3] - 1))
    bias = bias or node.full((1, 1, 1, 1), 0, queries.dtype)
    result, *caches = _cached(step, op, length, queries, news, pasts, bias, last, sinks, None if is_staged else moved)
    if is_staged:
        kept = step.rows_from(moved, capacity, length - 1)
        caches = [node.emit(ops.Gather(axis=2, batch_dims=1, from_end=False), x, kept) for x in caches]
    return result, caches, rows


def _cached(
    step: _Step,
    op: ops.Attention,
    length: int,
    queries: Operand,
    news: Sequence[Operand],
    pasts: Sequence[Operand],
    bias: Operand,
    last: Operand,
    sinks: Operand,
    evicted: Operand | None = None,
) -> Sequence[Operand]:
    node = step.node
    if step.is_first or not pasts:
        pasts = [node.full((*x.shape[:2], 0, x.shape[3]), 0, x.dtype) for x in news]
    inputs = queries, *news, bias, last, sinks, *pasts, evicted or node.full((0,), 0, INT32)
    return node.emit_all(ops.CachedAttention(**vars(op), length=length), inputs)


def _shown_scores(
    step: _Step, op: ops.Attention, queries: Operand, keys: Operand, bias: Operand | None, sinks: Operand, length: int
) -> list[Operand]:
    """The scores or the weights, if the node has that output. Both are 0 for the keys that a query does not see."""
    node = step.node
    as_weights = node.choose("qk_output", {0: None, 1: False, 2: True}, 0)
    if as_weights is None or not node.wants(3):
        return []
    if node.get("sliding_window_cache"):
        raise Unsupported("qk_output is not supported where the cache slides")
    scores = scores_of(node, queries, node.cast(node.slice(keys, {2: Span(0, length)}), queries.dtype))[1]
    scores = node.emit(ops.Add(), scores, bias) if bias else scores
    own = step.rows_from(step.before, step.count, step.last) if op.causal else step.column(step.last)
    behind = node.emit(
        ops.Sub(), node.reshape(own, (own.shape[0], 1, own.shape[1], 1)), key_positions(node, length, INT32)
    )
    seen = node.emit(ops.GreaterEqual(), behind, 0)
    seen = node.emit(ops.LogicalAnd(), seen, node.emit(ops.Less(), behind, op.window)) if op.window else seen
    scores = node.emit(ops.Where(), seen, scores, -math.inf if as_weights else 0)
    if as_weights and sinks.type.size:
        scores = node.concat([scores, node.expand(node.along(sinks, 1, 4), (*scores.shape[:3], 1))], 3)
    return [node.slice(node.emit(ops.Softmax(axis=3), scores), {3: Span(0, length)}) if as_weights else scores]


def _quantization(node: Builder, keys: Operand, *scales: Operand | None) -> tuple[int, list[Operand]]:
    """The bits of the cache, or 0 for floats, and the scales of keys and values as [1, groups, 1, depth]."""
    shape = 1, keys.shape[1], 1, keys.shape[3]
    shapes = {"NONE": None, "PER_TENSOR": (1, 1, 1, 1), "PER_CHANNEL": shape}
    given = [node.choose(name, shapes, "NONE") for name in ("k_quant_type", "v_quant_type")]
    if not any(given):
        return 0, []
    if not all(given):
        raise Unsupported("a cache that has only its keys or only its values quantised is not supported")
    spread = []
    for scale, own in zip(scales, given, strict=True):
        require(scale and equal(scale.type.size, math.prod(own)), "its cache is quantised, but its scales do not fit")
        assert scale
        spread.append(node.expand(node.reshape(scale, own), shape))
    return node.choose("kv_cache_bit_width", {4: 4, 8: 8}), spread


def _for_each_head(node: Builder, scales: Operand, heads: int) -> Operand:
    _, groups, _, depth = scales.shape
    return node.reshape(node.expand(scales, (1, groups, heads // groups, depth)), (1, heads, 1, depth))


def _levels(node: Builder, x: Operand, scale: Operand, bits: int) -> Operand:
    """ONNX Runtime multiplies by the scale's reciprocal, or by 1 where there is none."""
    factor = node.emit(ops.Div(), 1, node.emit(ops.Where(), node.emit(ops.Equal(), scale, 0), 1, scale))
    limits = ops.Clip(low=-(1 << bits - 1), high=(1 << bits - 1) - 1)
    return node.cast(node.emit(limits, node.emit(ops.Round(), node.emit(ops.Mul(), x, factor))), INT8)


def _from_nibbles(node: Builder, packed: Operand, depth: int) -> Operand:
    return node.cast(node.emit(ops.Sub(), unpacked(node, packed, 4, depth), _NIBBLE_ZERO), INT8)


def _to_nibbles(node: Builder, levels: Operand) -> Operand:
    nibbles = node.emit(ops.Add(), node.cast(levels, INT32), _NIBBLE_ZERO)
    low, high = (node.slice(nibbles, {3: Span(first, levels.shape[3] // 2, 2)}) for first in (0, 1))
    return node.cast(node.emit(ops.Add(), low, node.emit(ops.Mul(), high, 16)), UINT8)
