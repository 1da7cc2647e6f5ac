"""Compute no channel that the next layers ignore. Weight decay leaves many in a small network, and so does pruning.

Conv2D -> DepthwiseConv2D -> Conv2D, whose weights for some inputs are 0: all three lose those channels.

Quantised results stay to the bit. In float, a tiny weight counts as 0 only if no finite input could make it matter.
"""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from neurun_py.ir import Graph, Node, Operand, ops
from neurun_py.ir.arithmetic import round_up
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import FLOAT32
from neurun_py.passes.constants import derived
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter
from neurun_py.semantics.digits import remembered
from neurun_py.semantics.quantized.rescaling import centred, real

_Item = TypeVar("_Item")

_MULTIPLE = 16  # fewer channels than fill a vector save nothing
_MOST_BETWEEN = 8  # nodes between a layer and those that read it
_NEGLIGIBLE = 2.0**-40  # of the bias, from which a sum starts
# None of these gives a float that is larger in size than those of its channel.
_SHRINKING = (ops.MaxPool2D, ops.AveragePool2D, ops.HardSwish, ops.Swish, ops.Gelu)


@rule(ops.Conv2D, ops.FullyConnected, outcome="layers narrowed to the channels that are read: {}")
def drop_unread_channels(node: Node, rewriter: Rewriter) -> bool:
    source = _source(node) if _mixes_channels(node) else None
    found = source and _users(source)
    if not (source and found and _may_ignore_channels(node)):
        return False
    between, readers = found
    if any(reader.output.dtype == FLOAT32 and not rewriter.may_round_differently(reader) for reader in readers):
        return False
    kept = _kept_channels(source, between, readers)
    if len(kept) == source.output.shape[-1]:
        return False
    graph, narrow, replacements = rewriter.graph, dict[Operand, Operand](), dict[Node, Node]()
    for old in (source, *between):
        shape = (*old.output.shape[:-1], len(kept))
        narrow[old.output] = graph.new_operand(old.output.type.with_shape(shape), old.output.name)
        constants = [_picked(graph, each, getattr(old.op, "channel_axis", 0), kept) for each in old.inputs[1:]]
        inputs = narrow.get(old.inputs[0], old.inputs[0]), *constants
        op = ops.Reshape(shape=shape) if isinstance(old.op, ops.Reshape) else _with_rescale_of(old.op, kept)
        replacements[old] = replace(old, op=op, inputs=inputs, outputs=(narrow[old.output],))
    for old in readers:
        x, weights, bias = old.inputs
        replacements[old] = replace(old, inputs=(narrow[x], _picked(graph, weights, weights.type.rank - 1, kept), bias))
    if not all(
        rewriter.support.takes(new, old) and rewriter.support.stays(new, old) for old, new in replacements.items()
    ):
        return False
    for old, new in replacements.items():
        graph.remove(old)
        rewriter.add(new.op, new.inputs, new.outputs, like=old)
    return True


def _has_constants(layer: Node) -> bool:
    is_usual = layer.inputs[0].dtype == FLOAT32 or layer.inputs[0].dtype.kind in "iu"
    return is_usual and all(each.constant and each.type.size for each in layer.inputs[1:])


def _mixes_channels(node: Node) -> bool:
    is_dense = isinstance(node.op, ops.FullyConnected) or (isinstance(node.op, ops.Conv2D) and node.op.groups == 1)
    return is_dense and _has_constants(node)


def _keeps_channels(node: Node) -> bool:
    """Whether each channel of the result comes from the same one of the input, and from no other."""
    op = node.op
    if not isinstance(op, (*_SHRINKING, ops.DepthwiseConv2D, ops.Mean, ops.Reshape, ops.Lookup)):
        return False
    x, last = node.inputs[0], node.output.shape[-1:]
    if is_open(last) or last != x.shape[-1:] or (isinstance(op, ops.Mean) and x.type.rank - 1 in op.axes):
        return False
    return not isinstance(op, ops.DepthwiseConv2D) or _has_constants(node)


def _source(reader: Node) -> Node | None:
    node = reader.inputs[0].producer
    for _ in range(_MOST_BETWEEN):
        node = node.inputs[0].producer if node and _keeps_channels(node) else node
    return node if node and _mixes_channels(node) and node.output.shape[-1] > _MULTIPLE else None


def _users(source: Node) -> tuple[list[Node], list[Node]] | None:
    """The nodes that pass its channels on, in order, and the layers that mix them. None if anything else sees them."""
    chain, readers = [source], list[Node]()
    for node in chain:
        result = node.output
        is_per_channel = result.quantization and result.quantization.axis is not None
        if result.output_names or is_per_channel or len(chain) > 1 + _MOST_BETWEEN:
            return None
        for user in result.consumers:
            if not (_mixes_channels(user) or _keeps_channels(user)):
                return None
            (readers if _mixes_channels(user) else chain).append(user)
    return chain[1:], readers


def _sizes(constant: Operand) -> np.ndarray:
    return np.abs(real(constant, constant.data) if constant.quantization else constant.data).astype(np.float64)


def _may_ignore_channels(reader: Node) -> bool:
    """A look at the first output's weights, which settles it for most layers."""

    def answer() -> bool:
        weights = reader.inputs[1]
        first = weights.data[0].reshape(-1, weights.shape[-1])
        zero = weights.quantization.zero_points[0] if weights.quantization else 0
        return bool((np.abs(first.astype(np.float64) - zero) < _NEGLIGIBLE).all(axis=0).any())

    return remembered("small weights", reader.inputs[1].quantization, reader.inputs[1], answer)


def _bounds(source: Node, between: list[Node]) -> dict[Operand, np.ndarray]:
    """The most size that each channel of each float result can have, unless the input is not finite."""
    bounds = dict[Operand, np.ndarray]()
    for node in (source, *between):
        bound = bounds.get(node.inputs[0], np.float64(np.finfo(FLOAT32).max))
        if node.inputs[1:]:
            weights = np.moveaxis(_sizes(node.inputs[1]), getattr(node.op, "channel_axis", 0), 0)
            bound = bound * weights.reshape(len(weights), -1).sum(axis=1) + _sizes(node.inputs[2])
        low, high = getattr(node.op, "clamp", ops.NO_CLAMP)
        clamped = np.abs(np.clip([-bound, bound], low, high)).max(axis=0)
        bounds[node.output] = np.where(np.isfinite(bound), clamped, np.nan)
    return bounds


def _kept_channels(source: Node, between: list[Node], readers: list[Node]) -> np.ndarray:
    channels, is_float = source.output.shape[-1], source.output.dtype == FLOAT32
    is_read = np.zeros(channels, bool)
    with np.errstate(all="ignore"):
        bounds = _bounds(source, between) if is_float else {}
        for reader in readers:
            x, weights, bias = reader.inputs
            if is_float:
                terms = _sizes(weights).reshape(bias.type.size, -1, channels).sum(axis=1) * bounds[x]
                is_read |= ~(terms <= _NEGLIGIBLE * _sizes(bias)[:, None]).all(axis=0)
            else:
                is_read |= centred(weights, weights.data).reshape(-1, channels).any(axis=0)
    # The unread float channel with the least weights stays: if those are 0, it makes NaN of an infinity.
    count = round_up(max(1, int(is_read.sum()) + is_float), _MULTIPLE)
    if count >= channels:
        return np.arange(channels)
    smallest_first = np.abs(source.inputs[1].data).reshape(channels, -1).max(axis=1)
    return np.sort(np.lexsort((smallest_first, ~is_read))[:count])


def _each(values: tuple[_Item, ...], kept: np.ndarray) -> tuple[_Item, ...]:
    """Of one value for each channel, those that are kept. One for all stays."""
    return tuple(values[channel] for channel in kept) if len(values) > 1 else values


def _with_rescale_of(op: Any, kept: np.ndarray) -> ops.Op:
    if not (rescale := getattr(op, "rescale", None)):
        return op
    fields = {name: _each(getattr(rescale, name), kept) for name in ("multipliers", "shifts", "exact_scales")}
    return replace(op, rescale=replace(rescale, **fields))


def _picked(graph: Graph, constant: Operand, axis: int, kept: np.ndarray) -> Operand:
    """Along `axis` of weights, or along a bias."""
    axis, quantization = min(axis, constant.type.rank - 1), constant.quantization
    if quantization and quantization.axis == axis:
        scales, zero_points = _each(quantization.scales, kept), _each(quantization.zero_points, kept)
        quantization = replace(quantization, scales=scales, zero_points=zero_points)
    shape = (*constant.shape[:axis], len(kept), *constant.shape[axis + 1 :])
    type = replace(constant.type, shape=shape, quantization=quantization)
    return derived(graph, type, f"channels {axis} {kept.tolist()}", lambda array: array.take(kept, axis), [constant])
