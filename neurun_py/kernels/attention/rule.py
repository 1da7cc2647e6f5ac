"""The step of an Attention or a CachedAttention."""

from collections.abc import Sequence
from typing import Any

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.symbolic import is_open, smaller, typical
from neurun_py.ir.tensor import FLOAT32, INT64
from neurun_py.kernels.attention import linear, prompt, rotary, rounded, scatter, token
from neurun_py.kernels.attention.heads import VIEW_WORDS, Cache, Fill, Heads, Source, Survey, Update
from neurun_py.kernels.matmul.strided import (
    TILE_COLUMNS,
    Strided,
    leading_transposes,
    read_through,
    trailing_transpose,
    written_through,
)
from neurun_py.kernels.nest import dense_strides
from neurun_py.kernels.rule import CYCLE, MACS_PER_SECOND, Context, IsFree, Rule, memory_seconds
from neurun_py.semantics.attention import MISPLACED
from neurun_py.simd import LANES, Fixed, Kernel, Pointer, ceil_div, round_up, scratch
from neurun_py.simd.kernel import Capacity

# A row of queries, keys or values is unrolled.
DEEPEST = 1024
# From so many keys on, moving each head's rows together pays.
LEAST_LONG = 512


def _refusal(node: Node) -> str | None:
    queries, keys, values, bias = node.inputs[:4]
    if queries.dtype != FLOAT32:
        return f"it has no {node.op.name} on {queries.dtype}"
    if 0 in (*queries.shape, *keys.shape, *values.shape):
        return "it takes no empty queries, keys or values"
    if bias.shape[2] != 1 and bias.shape[3] != _keys_and_values(node)[0].shape[2]:
        return "it takes no bias that differs only from query to query"
    return None if keys.shape[3] <= DEEPEST else f"it takes no heads of more than {DEEPEST} elements"


def _keys_and_values(node: Node) -> Sequence[Operand]:
    """Those that the queries meet."""
    return node.outputs[1:] or node.inputs[1:3]


def _is_token(node: Node) -> bool:
    count = node.inputs[0].shape[2]
    return not is_open(count) and count == 1


def _is_rounded(node: Node) -> bool:
    return node.precision == "int8" and rounded.is_long(node)


def _transposes(node: Node, is_free: IsFree) -> list[Node]:
    """Those that leave the rows whole, which the kernel for many queries reads and writes through."""
    if _is_token(node):
        return []
    is_short = type(node.op) is ops.Attention and typical(node.inputs[1].shape[2]) < LEAST_LONG
    nodes = trailing_transpose(node.outputs[0], is_free)
    for operand in node.inputs[: 3 if is_short or _is_rounded(node) else 1]:
        before = leading_transposes(operand, node, is_free)
        nodes += before if read_through(operand, before).strides[3] == 1 else []
    return nodes


def _seconds(node: Node, options: Options | None = None) -> float:
    queries, keys, values = node.inputs[:3]
    length = getattr(node.op, "length", keys.shape[2])
    scores = queries.type.size // queries.shape[3] * length
    return memory_seconds(node) + 2 * scores * (keys.shape[3] + values.shape[3]) / MACS_PER_SECOND


def _optional(operand: Operand, context: Context) -> Pointer | None:
    return context.weights.address(operand) if operand.type.size else None


def _heads(node: Node, context: Context) -> Heads:
    op, (queries, keys, _, bias, last, sinks, *history) = node.op, node.inputs
    assert isinstance(op, ops.Attention)
    batch, heads, count, _ = queries.shape
    view_count = count if op.causal else bias.shape[2]
    return Heads(
        last=_optional(last, context),
        end=keys.shape[2] + (history[0].shape[2] if history else 0),
        sinks=_optional(sinks, context),
        bias=context.weights.address(bias),
        bias_strides=dense_strides(bias.shape),  # type: ignore[arg-type]
        views=scratch(batch * bias.shape[1] * view_count * VIEW_WORDS, INT64),
        view_heads=bias.shape[1],
        view_count=view_count,
        batch=batch,
        heads=heads,
        groups=keys.shape[1],
        count=count,
        length=_keys_and_values(node)[0].shape[2],
        scale=float(op.scale),
        softcap=float(op.softcap) or None,
        fill=float(op.fill) or None,
        nan_as_zero=op.nan_as_zero,
    )


def _caches(node: Node, context: Context) -> tuple[Cache, Cache]:
    keys, values = (
        Cache(data=context.weights.address(x), capacity=Capacity(x), depth=int(x.shape[3]))
        for x in _keys_and_values(node)
    )
    return keys, values


def _update(node: Node, context: Context) -> Update:
    news, (*pasts, evicted), address = node.inputs[1:3], node.inputs[6:], context.weights.address
    keys, values = (
        Source(past=address(past if past.type.size else new), capacity=Capacity(past), new=address(new))
        for past, new in zip(pasts, news, strict=True)
    )
    return Update(
        caches=_caches(node, context),
        sources=(keys, values),
        evicted=_optional(evicted, context),
        past=pasts[0].shape[2],
        new=news[0].shape[2],
    )


def _for_token(nodes: Sequence[Node], heads: Heads, fill: Fill | None, context: Context) -> list[Kernel]:
    node, caches = nodes[0], _caches(nodes[0], context)
    chunks, size = ceil_div(heads.length, token.CHUNK), token.partial_size(caches[1].depth)
    partials = scratch(heads.batch * heads.heads * chunks * size, FLOAT32)
    attend = token.AttendChunks(
        heads=heads,
        queries=context.weights.address(node.inputs[0]),
        caches=caches,
        update=fill.update if fill else None,
        fill=fill,
        partials=partials,
        partial_size=size,
        parts=context.parts(_seconds(node), heads.batch * heads.groups * chunks),
    )
    y = buffer(node.outputs[0])
    return [attend, token.JoinChunks(heads=heads, partials=partials, partial_size=size, y=y, depth=caches[1].depth)]


def _strided_rows(tensor: Strided, context: Context) -> prompt.Rows:
    data, (item, head, pitch, _) = context.weights.address(tensor.operand), tensor.strides
    return prompt.Rows(data=data, strides=(item, head), capacity=1, pitch=pitch, depth=int(tensor.shape[3]))


def _cache_rows(cache: Operand, nodes: Sequence[Node], context: Context) -> prompt.Rows:
    if cache.producer in nodes[1:]:
        return _strided_rows(read_through(cache, nodes), context)
    data, groups, depth = context.weights.address(cache), cache.shape[1], int(cache.shape[3])
    strides = groups * depth, depth
    return prompt.Rows(data=data, strides=strides, capacity=Capacity(cache), pitch=Fixed(depth), depth=depth)


def _for_prompt(nodes: Sequence[Node], heads: Heads, fill: Fill | None, context: Context) -> list[Kernel]:
    node = nodes[0]
    blocks = heads.batch * heads.heads * ceil_div(heads.count, TILE_COLUMNS)
    parts = context.parts(_seconds(node), blocks)
    keys, values = (_cache_rows(x, nodes, context) for x in _keys_and_values(node))
    chunk = prompt.CHUNK if fill else smaller(round_up(heads.length, prompt.CHUNK), prompt.LONGEST_CHUNK)
    shared: dict[str, Any] = {
        "heads": heads,
        "queries": _strided_rows(read_through(node.inputs[0], nodes), context),
        "keys": keys,
        "values": values,
        "y": _strided_rows(written_through(node.outputs[0], nodes), context),
        "bias_varies": node.inputs[3].shape[2] != 1,
        "parts": context.finer(parts, _seconds(node), blocks),
    }
    if _is_rounded(node):
        workers = context.parts(memory_seconds(node), heads.batch * heads.groups)
        rounding = rounded.rounding(heads, keys, values, workers)
        space = scratch(parts * rounded.space_size(keys, values), FLOAT32)
        return [rounding, rounded.AttendRounded(levels=rounding.levels, chunk=prompt.CHUNK, space=space, **shared)]
    space = scratch(parts * prompt.space_size(keys, values, chunk), FLOAT32)
    attend = prompt.AttendBlocks(chunk=chunk, space=space, **shared)
    if not fill:
        return [attend]
    groups, copiers = heads.batch * heads.groups, context.parts(memory_seconds(node))
    return [prompt.FillCaches(fill=fill, groups=groups, length=heads.length, parts=copiers), attend]


def _may_have_room(cache: Operand) -> bool:
    """Whether all that reads a cache would skip spare rows."""
    return all(type(user.op) is ops.Attention and cache not in user.inputs[::3] for user in cache.consumers)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, op = nodes[0], nodes[0].op
    assert isinstance(op, ops.Attention)
    heads, pasts = _heads(node, context), node.inputs[6:8]
    update = _update(node, context) if pasts else None
    fill = Fill(heads=heads, update=update) if update else None
    parts = context.parts(node.inputs[3].type.size * CYCLE)
    survey = Survey(heads=heads, update=update, causal=op.causal, window=op.window, parts=parts)
    borrowed = pasts or [x for x in node.inputs[1:3] if x.shape[3] % LANES == 0 and x.producer not in nodes]
    return CompiledStep(
        [survey, *(_for_token if _is_token(node) else _for_prompt)(nodes, heads, fill, context)],
        borrows=[x for x in borrowed if node.inputs.count(x) == 1],
        extends=[pair for pair in zip(node.outputs[1:], pasts, strict=True) if _may_have_room(pair[0])],
        method="one query" if _is_token(node) else "blocks of queries" + ", precision int8" * _is_rounded(node),
        failure=MISPLACED,
    )


RULES = (
    Rule(
        operations=(ops.Attention,),
        build=_build,
        refusal=_refusal,
        cost=_seconds,
        extend=_transposes,
        priority=2,
        takes_empty=True,
    ),
    rotary.RULE,
    scatter.RULE,
    linear.RULE,
)
