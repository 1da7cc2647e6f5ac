"""Turn written-out attention into one operation.

softmax(q @ repeat(k).T * scale + mask) @ repeat(v)         Attention(q, k, v, mask)
Attention(q, concat(past k, k), concat(past v, v), mask)    CachedAttention(q, k, v, mask, past k, past v)
"""

import math
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from neurun_py.ir import Node, Operand, Permutation, Shape, ops
from neurun_py.ir.layout import identity, permute
from neurun_py.ir.tensor import FLOAT32, INT32
from neurun_py.passes.constants import expanded, scalar
from neurun_py.passes.engine import rule
from neurun_py.passes.patterns import Match, both_ways
from neurun_py.passes.rewriter import Rewriter

# Added to any score, a number this low comes out as itself.
_ABSORBS = -1e30
_LONGEST_CHAIN = 10


@dataclass(frozen=True)
class _Scores:
    product: Node
    scale: float = 1.0
    gain: Operand | None = None  # a further factor, which is the same for all keys
    softcap: float = 0.0
    fill: float = 0.0
    masks: tuple[tuple[Node, Operand], ...] = ()  # the nodes from the first mask on, each with the scores that it reads
    nodes: tuple[Node, ...] = ()


@dataclass
class _Heads:
    """Queries, keys or values: `source`, transposed by `order`, is [..., heads, positions, depth]."""

    source: Operand
    order: Permutation  # of at least four axes, the first of which `source` may lack
    factor: float = 1.0
    nodes: list[Node] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return permute(expanded(self.source.shape, 4), self.order)


@dataclass(frozen=True)
class _Adapters:
    """Adds the nodes that bring operands into the form that Attention takes."""

    rewriter: Rewriter
    like: Node
    scores: Shape  # [..., heads, queries, keys]

    def emit(self, op: ops.Op, *inputs: Operand) -> Operand:
        node = self.rewriter.add(op, inputs, None, self.like)
        node.implied, node.pin = True, None
        return node.output

    def reshaped(self, x: Operand, shape: Shape) -> Operand:
        return x if x.shape == shape else self.emit(ops.Reshape(shape=shape), x)

    def of_rank_4(self, x: Operand, rank: int) -> Operand:
        """An operand that broadcasts to `rank` axes. Where those are three, the batch and the heads share one."""
        *batch, heads, rows, columns = shape = expanded(x.shape, len(self.scores))
        if rank == 3 and heads != 1:
            return self.reshaped(x, (*self.scores[:2], rows, columns))
        if math.prod(batch) != 1 and tuple(batch) != self.scores[:-3]:
            x = self.emit(ops.Expand(shape=(*self.scores[:-3], *shape[-3:])), self.reshaped(x, shape))
        return self.reshaped(x, (math.prod(x.shape[:-3]), heads, rows, columns))

    def in_order(self, heads: _Heads) -> Operand:
        x = self.reshaped(heads.source, expanded(heads.source.shape, 4))
        x = x if heads.order == identity(len(x.shape)) else self.emit(ops.Transpose(permutation=heads.order), x)
        return self.of_rank_4(x, 4)

    def bias(self, masks: tuple[tuple[Node, Operand], ...]) -> Operand:
        """What the masks make of scores that are all 0."""
        bias = zero = self.rewriter.graph.add_constant(np.zeros((1, 1, 1, 1), FLOAT32))
        for node, scores in masks:
            inputs = [bias if x is scores else self.of_rank_4(x, len(scores.shape)) for x in node.inputs]
            is_first_term = bias is zero and node.op == ops.Add()
            bias = inputs[inputs[0] is zero] if is_first_term else self.emit(node.op, *inputs)
        return bias


@rule(ops.Softmax, outcome="attentions fused: {}")
def fuse_attention(node: Node, rewriter: Rewriter) -> bool:
    shape, match = node.output.shape, Match(node)
    if node.op != ops.Softmax(axis=len(shape) - 1) or node.output.dtype != FLOAT32:
        return False
    guarded = _without_nan(match, node.output)
    weights = guarded or node.output
    if (merge := weights.sole_consumer) and _is_merging(merge):
        match.nodes.append(merge)
        weights = merge.output
    product, scores = weights.sole_consumer, _scores(node.inputs[0], _LONGEST_CHAIN)
    if not scores or not product or not isinstance(product.op, ops.BatchMatMul) or product.op.transpose_lhs:
        return False
    if product.inputs[0] is not weights or product.inputs[1] is weights or product.inputs[1].dtype != FLOAT32:
        return False
    first, (queries, keys, values) = scores.product, _operands(scores.product, product)
    whole = (*queries.shape[:-1], keys.shape[-2])
    others = [(x, len(own.shape)) for mask, own in scores.masks for x in mask.inputs if x is not own]
    others += [(scores.gain, len(first.output.shape))] if scores.gain else []
    if any(x.shape[:-3] != whole[:-3] for x in (keys, values)) or not all(_fits(*each, whole) for each in others):
        return False
    scale = scores.scale * queries.factor * keys.factor
    op = ops.Attention(scale=scale, softcap=scores.softcap, fill=scores.fill, nan_as_zero=bool(guarded))
    match.nodes += [*scores.nodes, *queries.nodes, *keys.nodes, *values.nodes]
    adapters = _Adapters(rewriter, first, whole)
    inputs = [adapters.in_order(x) for x in (queries, keys, values)]
    if scores.gain:
        inputs[0] = adapters.emit(ops.Mul(), inputs[0], adapters.of_rank_4(scores.gain, len(first.output.shape)))
    inputs += [adapters.bias(scores.masks), *(rewriter.graph.add_constant(np.empty(0, x)) for x in (INT32, FLOAT32))]
    fused = _replace(product, op, inputs, [first, *match.nodes], rewriter)
    rewriter.prune(() if fused else inputs)
    return fused


def _operands(first: Node, second: Node) -> tuple[_Heads, _Heads, _Heads]:
    """The queries, keys and values of two products."""
    assert isinstance(first.op, ops.BatchMatMul) and isinstance(second.op, ops.BatchMatMul)
    ways = [
        (first.inputs[0], first.op.transpose_lhs, True),
        (first.inputs[1], not first.op.transpose_rhs, True),
        (second.inputs[1], second.op.transpose_rhs, False),
    ]
    same_ranks = all(len(each.inputs[0].shape) == len(each.inputs[1].shape) for each in (first, second))
    queries, keys, values = (_heads(*way, unmerges=same_ranks) for way in ways)
    if any(len(x.source.shape) < 4 for x in (queries, keys, values)):
        queries, keys, values = (_heads(*way, unmerges=False) for way in ways)
    grouped = _ungrouped(keys), _ungrouped(values)
    return (queries, *grouped) if grouped[0].shape[1] == grouped[1].shape[1] else (queries, keys, values)


def _replace(product: Node, op: ops.Op, inputs: list[Operand], absorbed: list[Node], rewriter: Rewriter) -> bool:
    try:
        (result,) = op.result_types([x.type for x in inputs])
    except ops.InvalidOperation:  # the products broadcast in some other way
        return False
    written, output = product.output, rewriter.graph.new_operand(result)
    if result.size != written.type.size or result.shape[2:] != written.shape[-2:]:
        return False
    if not rewriter.support.stays(Node(op, tuple(inputs), (output,)), product):
        return False
    if result == written.type:
        return rewriter.replace(product, op, inputs, absorbed, absorbed[0])
    # The product first moves to rank 4, where it can be replaced.
    rewriter.graph.remove(product)
    wide = rewriter.graph.add(product.op, product.inputs, [output], like=product)
    if not rewriter.replace(wide, op, inputs, absorbed, absorbed[0]):
        rewriter.graph.remove(wide)
        rewriter.graph.add(product.op, product.inputs, [written], like=product)
        return False
    attention, user = output.producer, written.sole_consumer
    assert attention
    if user and isinstance(user.op, ops.Transpose) and result.shape == expanded(written.shape, 4):
        rewriter.graph.remove(user)  # it comes first, so that the kernel can write through it
        written, turn = user.output, ops.Transpose(permutation=_widened(user.op.permutation))
        output = rewriter.add(turn, [output], None, like=user).output
    rewriter.add(ops.Reshape(shape=written.shape), [output], [written], like=attention).implied = True
    return True


def _widened(permutation: Permutation) -> Permutation:
    """For a tensor that has got leading axes of 1, up to rank 4."""
    added = max(4 - len(permutation), 0)
    return (*range(added), *(axis + added for axis in permutation))


def _without_nan(match: Match, weights: Operand) -> Operand | None:
    """The result of `where(isnan(weights), 0, weights)`, if nothing else reads the weights."""
    test = next((user for user in weights.consumers if isinstance(user.op, ops.IsNaN)), None)
    choice = test.output.sole_consumer if test and len(weights.consumers) == 2 and not weights.output_names else None
    if not test or not choice or not isinstance(choice.op, ops.Where) or choice.output.type != weights.type:
        return None
    if choice.inputs[::2] != (test.output, weights) or scalar(choice.inputs[1]) != 0:
        return None
    match.nodes += [test, choice]
    return choice.output


def _scaling(node: Node | None) -> tuple[Operand, float] | None:
    """`x` and the factor, where the node only scales `x`."""
    if not node or node.op not in (ops.Mul(), ops.Div()):
        return None
    for x, constant in both_ways(node) if isinstance(node.op, ops.Mul) else [node.inputs]:
        if (value := scalar(constant)) and 1e-6 < abs(value) < 1e6 and x.type == node.output.type:
            return x, value if isinstance(node.op, ops.Mul) else 1 / value
    return None


def _merges_heads(merged: Shape, apart: Shape) -> bool:
    return len(apart) == 4 and merged == (apart[0] * apart[1], *apart[2:])


def _is_merging(node: Node) -> bool:
    return isinstance(node.op, ops.Reshape) and _merges_heads(node.output.shape, node.inputs[0].shape)


def _scores(operand: Operand, budget: int) -> _Scores | None:
    """How the operand comes from a product: by factors, then a softcap, then masks, or by masks and factors."""
    node = operand.producer
    if not node or not budget or not operand.sole_consumer or operand.dtype != FLOAT32:
        return None
    if isinstance(node.op, ops.BatchMatMul):
        return _Scores(node) if all(x.dtype == FLOAT32 for x in node.inputs) else None
    if scaled := _scaling(node):
        x, factor = scaled
        tanh = x.producer if x.producer and isinstance(x.producer.op, ops.Tanh) and x.sole_consumer else None
        found = _scores(tanh.inputs[0] if tanh else x, budget - 1)
        if not found or found.softcap or found.fill or (tanh and found.masks) or ((tanh or found.masks) and factor < 0):
            return None
        masks, nodes = (*found.masks, (node, x)) if found.masks else (), (*found.nodes, *filter(None, [tanh]), node)
        return replace(found, scale=found.scale * factor, softcap=factor if tanh else 0.0, masks=masks, nodes=nodes)
    if isinstance(node.op, ops.Reshape) and _merges_heads(*sorted((operand.shape, node.inputs[0].shape), key=len)):
        found = _scores(node.inputs[0], budget - 1)
        return found and replace(found, nodes=(*found.nodes, node))
    for x, other in _ways_to_mask(node):
        if x.type != operand.type or x is other or not (found := _scores(x, budget - 1)) or found.fill:
            continue
        found, low = replace(found, nodes=(*found.nodes, node)), scalar(other) or 0.0
        if node.op == ops.Mul():
            if other.shape[-1:] in ((), (1,)) and found.nodes == (node,):
                return replace(found, gain=other)
        elif not isinstance(node.op, ops.Where) or low <= _ABSORBS:
            return replace(found, masks=(*found.masks, (node, x)))
        elif low < 0 and not found.masks:
            return replace(found, fill=low, masks=((node, x),))
    return None


def _ways_to_mask(node: Node) -> list[tuple[Operand, Operand]]:
    """Each input that could be the scores, with what is added to them, multiplies them or is put in their place."""
    if node.op in (ops.Add(), ops.Mul()):
        return list(both_ways(node))
    if isinstance(node.op, ops.Where):
        return [(node.inputs[1], node.inputs[2]), (node.inputs[2], node.inputs[1])]
    return [(node.inputs[0], node.inputs[1])] if node.op == ops.Sub() else []


def _fits(mask: Operand, rank: int, scores: Shape) -> bool:
    """Whether a mask that broadcasts to `rank` axes does so to the scores."""
    scores = (math.prod(scores[:-2]), *scores[-2:]) if rank == 3 and len(scores) == 4 else scores
    shape = expanded(mask.shape, len(scores))
    return len(shape) == len(scores) and all(own in (extent, 1) for own, extent in zip(shape, scores, strict=True))


def _heads(operand: Operand, swapped: bool, scaled: bool, unmerges: bool) -> _Heads:
    """With `unmerges`, it reads through a Reshape that puts the batch and the heads on one axis."""
    *outer, rows, columns = straight = identity(max(len(operand.shape), 4))
    heads = _Heads(operand, (*outer, columns, rows) if swapped else straight)
    while (node := heads.source.producer) and len(heads.nodes) < _LONGEST_CHAIN:
        rank, x = len(heads.source.shape), node.inputs[0] if node.inputs else None
        if scaled and heads.source.sole_consumer and (scaling := _scaling(node)):
            x, heads.factor = scaling[0], heads.factor * scaling[1]
        elif isinstance(node.op, ops.Transpose) and (rank < 4 or heads.order != straight):
            if unmerges and rank == 3 and node.op.permutation[0]:
                break
            heads.order = permute(_widened(node.op.permutation), heads.order)
        elif not (unmerges and _is_merging(node)):
            break
        assert x
        heads.nodes += [node] if heads.source.sole_consumer else []
        heads.source = x
    return heads


def _ungrouped(heads: _Heads) -> _Heads:
    """The heads before each was repeated for its group."""
    match, (batch, _, *rest) = Match(), heads.shape
    repeated = match.argument(heads.source, ops.Reshape) or heads.source
    spaced = match.argument(repeated, ops.Expand) or match.argument(repeated, ops.Tile)
    if not spaced or heads.order != identity(4) or len(heads.source.shape) != 4:
        return heads
    if repeated is heads.source:
        return replace(heads, source=spaced) if spaced.shape == (batch, 1, *rest) else heads
    x = match.argument(spaced, ops.Reshape)
    if not x or len(x.shape) != 4 or x.shape != (batch, x.shape[1], *rest) or len(repeated.shape) != 5:
        return heads
    fits = spaced.shape == (*x.shape[:2], 1, *rest) == (*repeated.shape[:2], 1, *repeated.shape[3:])
    return replace(heads, source=x, nodes=heads.nodes + match.nodes) if fits else heads


def _is_appended(x: Operand) -> bool:
    return bool(x.producer and x.producer.op == ops.Concat(axis=2) and len(x.producer.inputs) == 2)


@rule(ops.Attention, outcome="caches fused into attention: {}")
def fuse_cache(node: Node, rewriter: Rewriter) -> bool:
    if type(node.op) is not ops.Attention or node.op.causal or node.inputs[4].type.size:
        return False
    queries, keys, values, bias, last, sinks = node.inputs
    if not (_is_appended(keys) and _is_appended(values) and keys.producer and values.producer) or keys is values:
        return False
    joins = keys.producer, values.producer
    (past_keys, new_keys), (past_values, new_values) = (join.inputs for join in joins)
    inputs: tuple[Operand, ...] = (queries, new_keys, new_values, bias, last, sinks, past_keys, past_values)
    if past_keys.shape[2] != past_values.shape[2] or any(join.pin and join.pin != node.pin for join in joins):
        return False
    if not _later_than([keys, values], node).isdisjoint(inputs):
        return False
    op = ops.CachedAttention(**asdict(node.op), length=keys.shape[2])
    inputs = (*inputs, rewriter.graph.add_constant(np.empty(0, INT32)))
    sources = tuple(dict.fromkeys([source for each in (node, *joins) for source in each.sources]))
    fused = replace(node, op=op, inputs=inputs, outputs=(node.output, keys, values), sources=sources)
    if not rewriter.support.takes(fused, node):
        return False
    for each in (node, *joins):
        rewriter.graph.remove(each)
    rewriter.add(op, inputs, fused.outputs, like=fused)
    return True


def _later_than(operands: list[Operand], end: Node) -> set[Operand]:
    """These operands, and all that comes from them other than through `end`."""
    found = set(operands)
    while operands:
        for user in operands.pop().consumers:
            new = [] if user is end else [x for x in user.outputs if x not in found]
            found.update(new)
            operands += new
    return found
