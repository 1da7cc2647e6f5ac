"""A dynamically quantised layer in one step: the product of bytes, the input's zero point, and the float epilogue.

totals = FullyConnected(x, weights);  y = epilogue(Cast(totals - Cast(zero) * share))
"""

import functools
from collections.abc import Sequence

from neurun_py.contract import CompiledStep
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.tensor import FLOAT32, INT32, UINT8
from neurun_py.kernels.epilogue import build_epilogue, channel_epilogue_nodes
from neurun_py.kernels.matmul.byte_tiles import byte_product, describe_tile, needs_sums, packed_bytes
from neurun_py.kernels.matmul.lists import MULTIPLIES_BYTES, SPAN, ListBytes, new_lists, safe_length
from neurun_py.kernels.rule import CYCLE, Context, IsFree
from neurun_py.simd import ceil_div


def _plain_zero_points(operand: Operand) -> Sequence[int]:
    return operand.quantization.zero_points if operand.quantization else (0,)


def rest_of_layer(node: Node, is_free: IsFree) -> list[Node]:
    """The other nodes of the layer whose product is `node`; none if it is no such product."""
    if node.op != ops.FullyConnected() or node.output.dtype != INT32 or not MULTIPLIES_BYTES:
        return []
    x, weights, bias = node.inputs
    if x.dtype != UINT8 or any(_plain_zero_points(x)) or not (weights.constant and bias.constant):
        return []
    less = node.output.sole_consumer
    if not (less and less.op == ops.Sub() and less.inputs[0] is node.output and less.output.shape == node.output.shape):
        return []
    times, real = less.inputs[1].producer, less.output.sole_consumer
    if not (times and times.op == ops.Mul() and real and real.op == ops.Cast(dtype=FLOAT32)):
        return []
    (zero, taken), (channels, depth) = times.inputs, weights.shape
    if not (zero.producer and zero.producer.op == ops.Cast(dtype=INT32) and zero.producer.inputs[0].dtype == UINT8):
        return []
    fits = zero.type.size == 1 and taken.constant and taken.shape[-1:] == (channels,) and taken.type.size == channels
    nodes = [times, less, real, *[zero.producer] * (zero.sole_consumer is times)]
    if not (fits and times.output.sole_consumer and all(map(is_free, nodes)) and min(channels, depth) >= SPAN):
        return []
    return [*nodes, *channel_epilogue_nodes(real, is_free)]


def build_layer(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node, times, _, real, *rest), store = nodes, context.weights
    (x, weights, bias), (zero, taken) = node.inputs, times.inputs
    assert zero.producer
    depth, zero_points, is_wide = weights.shape[1], _plain_zero_points(weights), zero.producer not in rest
    has_sums, safe = needs_sums(weights.dtype, zero_points), safe_length(weights, context)
    lists = new_lists(x.type.size // depth, depth, is_rounded=False, has_sums=has_sums, safe=safe)
    listing = ListBytes(
        x=store.address(x),
        zero=store.address(zero if is_wide else zero.producer.inputs[0]),
        depth=depth,
        lists=lists,
        parts=context.parts(x.type.size * CYCLE / 4, ceil_div(lists.rows, lists.tile_rows)),
    )
    pack = functools.partial(packed_bytes, zero_points=zero_points)
    panels = store.packed(("words", weights.dtype, zero_points), pack, weights, bias, taken)
    product = byte_product(lists, panels, *build_epilogue([real, *rest[not is_wide :]], -1, store), context)
    return CompiledStep([listing, product], method=f"dynamic product, {describe_tile(product)}")
