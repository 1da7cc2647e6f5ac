"""The step of an Attention or a CachedAttention."""

from collections.abc import Sequence

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import FLOAT32, INT64
from neurun_py.kernels.attention import prompt, rotary, token
from neurun_py.kernels.attention.heads import VIEW_WORDS, Cache, Fill, Heads, Source, Survey
from neurun_py.kernels.matmul.strided import TILE_COLUMNS
from neurun_py.kernels.nest import dense_strides
from neurun_py.kernels.rule import CYCLE, MACS_PER_SECOND, Context, Rule, memory_seconds
from neurun_py.semantics.attention import MISPLACED
from neurun_py.simd import LANES, Kernel, ceil_div, scratch
from neurun_py.simd.kernel import Capacity

# A row of queries, keys or values is unrolled.
DEEPEST = 1024


def _refusal(node: Node) -> str | None:
    queries, keys, values = node.inputs[:3]
    if queries.dtype != FLOAT32:
        return f"it has no {node.op.name} on {queries.dtype}"
    if 0 in (*queries.shape, *keys.shape, *values.shape):
        return "it takes no empty queries, keys or values"
    return None if keys.shape[3] <= DEEPEST else f"it takes no heads of more than {DEEPEST} elements"


def _seconds(node: Node, options: Options | None = None) -> float:
    queries, keys, values = node.inputs[:3]
    length = getattr(node.op, "length", keys.shape[2])
    scores = queries.type.size // queries.shape[3] * length
    return memory_seconds(node) + 2 * scores * (keys.shape[3] + values.shape[3]) / MACS_PER_SECOND


def _heads(node: Node, context: Context) -> Heads:
    op, (queries, keys, values, bias, *history), address = node.op, node.inputs, context.weights.address
    assert isinstance(op, ops.Attention)
    (batch, heads, count, _), held = queries.shape, node.outputs[1:] or (keys, values)
    caches = [Cache(data=address(x), capacity=Capacity(x), depth=int(x.shape[3])) for x in held]
    return Heads(
        queries=address(queries),
        keys=caches[0],
        values=caches[1],
        last=address(history[2]) if history and history[2].type.size else None,
        past=history[0].shape[2] if history else 0,
        new=keys.shape[2],
        bias=address(bias),
        bias_strides=dense_strides(bias.shape),  # type: ignore[arg-type]
        views=scratch(batch * bias.shape[1] * count * VIEW_WORDS, INT64),
        view_heads=bias.shape[1],
        y=buffer(node.outputs[0]),
        batch=batch,
        heads=heads,
        groups=keys.shape[1],
        count=count,
        length=held[0].shape[2],
        scale=float(op.scale),
        softcap=float(op.softcap) or None,
        nan_as_zero=op.nan_as_zero,
    )


def _for_token(node: Node, heads: Heads, fill: Fill | None, context: Context) -> list[Kernel]:
    chunks, size = ceil_div(heads.length, token.CHUNK), token.partial_size(heads.values.depth)
    partials = scratch(heads.batch * heads.heads * chunks * size, FLOAT32)
    origins = (
        [(x.past, x.capacity) for x in fill.sources]
        if fill
        else [(x.data, x.capacity) for x in (heads.keys, heads.values)]
    )
    parts = context.parts(_seconds(node), heads.batch * heads.groups * chunks)
    return [
        token.AttendChunks(
            heads=heads, fill=fill, origins=tuple(origins), partials=partials, partial_size=size, parts=parts
        ),
        token.JoinChunks(heads=heads, partials=partials, partial_size=size),
    ]


def _for_prompt(node: Node, heads: Heads, fill: Fill | None, context: Context) -> list[Kernel]:
    parts = context.parts(_seconds(node), heads.batch * heads.heads * ceil_div(heads.count, TILE_COLUMNS))
    size = prompt.space_size(heads.keys.depth, heads.values.depth)
    kernels: list[Kernel] = []
    if fill:
        groups, copiers = heads.batch * heads.groups, context.parts(memory_seconds(node))
        kernels.append(prompt.FillCaches(fill=fill, groups=groups, length=heads.length, parts=copiers))
    return [
        *kernels,
        prompt.AttendBlocks(heads=heads, space=scratch(parts * size, FLOAT32), space_size=size, parts=parts),
    ]


def _may_have_room(cache: Operand) -> bool:
    """Whether all that reads a cache would skip spare rows."""
    return all(type(user.op) is ops.Attention and cache not in user.inputs[::3] for user in cache.consumers)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), address = nodes, context.weights.address
    heads, news, pasts, fill = _heads(node, context), node.inputs[1:3], node.inputs[4:6], None
    if pasts:
        keys, values = (
            Source(past=address(past if past.type.size else new), capacity=Capacity(past), new=address(new))
            for past, new in zip(pasts, news, strict=True)
        )
        fill = Fill(heads=heads, sources=(keys, values))
    survey = Survey(
        heads=heads,
        pasts=(fill.sources[0].past, fill.sources[1].past) if fill else None,
        causal=getattr(node.op, "causal", False),
        window=getattr(node.op, "window", 0),
        parts=context.parts(node.inputs[3].type.size * CYCLE),
    )
    is_token = not is_open(heads.count) and heads.count == 1
    borrowed = pasts or [x for x in news if x.shape[3] % LANES == 0]
    return CompiledStep(
        [survey, *(_for_token if is_token else _for_prompt)(node, heads, fill, context)],
        borrows=[x for x in borrowed if node.inputs.count(x) == 1],
        extends=[pair for pair in zip(node.outputs[1:], pasts, strict=True) if _may_have_room(pair[0])],
        method="one query" if is_token else "blocks of queries",
        failure=MISPLACED,
    )


RULES = (
    Rule(operations=(ops.Attention,), build=_build, refusal=_refusal, cost=_seconds, takes_empty=True),
    rotary.RULE,
)
