"""A hybrid fully connected layer. Its input is what QuantizeItems gives: floats that a zero point turns into bytes.

The float kernels give the same totals, and serve the layers that are too small for this.
"""

from collections.abc import Sequence
from typing import Any

from neurun_py.contract import CompiledStep, Options
from neurun_py.ir import Node, Operand, Quantization, ops
from neurun_py.ir.tensor import FLOAT32, INT8
from neurun_py.kernels.epilogue import build_epilogue, channel_epilogue_nodes
from neurun_py.kernels.matmul.byte_tiles import byte_product, describe_tile, packed_bytes, product_seconds
from neurun_py.kernels.matmul.lists import MULTIPLIES_BYTES, SPAN, Lists, list_levels, new_lists, safe_length
from neurun_py.kernels.matmul.patches import Patches, gather_tile, patches_of
from neurun_py.kernels.rule import CYCLE, Context, Rule
from neurun_py.simd import LANES, Kernel, Pointer, ceil_div, parameters, scratch, share
from neurun_py.simd.kernel import whole_lines

LEAST_DEPTH, LEAST_CHANNELS = 64, 48
_CYCLES_FOR_A_VECTOR = 4


@parameters
class ListLevels(Kernel):
    patches: Patches
    lists: Lists
    room: Pointer  # a tile's rows for each worker
    room_size: int

    def run(self, worker: int, workers: int) -> None:
        lists, depth, room = self.lists, self.patches.depth, self.room + worker * self.room_size
        first, last = share(ceil_div(lists.rows, lists.tile_rows), worker, workers)
        for tile in range(first, last):
            top = tile * lists.tile_rows
            count = min(lists.tile_rows, lists.rows - top)
            list_levels(lists, tile, gather_tile(self.patches, top, count, room), count, depth)


def _is_levels(x: Operand) -> bool:
    while (maker := x.producer) and isinstance(maker.op, ops.Reshape | ops.Permute):
        x = maker.inputs[0]
    return bool(maker and isinstance(maker.op, ops.QuantizeItems) and x is maker.outputs[0])


def has_levels(node: Node) -> bool:
    """Whether a layer multiplies levels by whole weights, and adds nothing."""
    x, weights, bias = node.inputs
    is_whole = weights.dtype == INT8 and weights.quantization == Quantization((1.0,), (0,))
    is_constant = is_whole and weights.constant and bias.constant
    return bool(MULTIPLIES_BYTES and is_constant and _is_levels(x) and not bias.data.any())


def _refusal(node: Node) -> str | None:
    if not has_levels(node):
        return "it has no levels to multiply"
    _, channels, depth = _sizes(node)
    return None if depth >= LEAST_DEPTH and channels >= LEAST_CHANNELS else "it has no use for bytes in such a layer"


def _sizes(node: Node) -> tuple[Any, int, int]:
    channels, depth = node.inputs[1].shape
    return node.output.type.size // channels, channels, depth


def _listing_seconds(node: Node) -> float:
    rows, _, depth = _sizes(node)
    return rows * depth * (_CYCLES_FOR_A_VECTOR * CYCLE / LANES)


def _seconds(node: Node, options: Options) -> float:
    return _listing_seconds(node) + product_seconds(*_sizes(node))


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, weights, patches = nodes[0], nodes[0].inputs[1], patches_of(nodes[0], SPAN, context)
    rows = _sizes(node)[0]
    lists = new_lists(rows, patches.depth, is_rounded=False, safe=safe_length(weights, context))
    parts = context.parts(_listing_seconds(node), ceil_div(rows, lists.tile_rows))
    size = whole_lines(lists.tile_rows * patches.depth + LANES)
    listing = ListLevels(patches=patches, lists=lists, room=scratch(parts * size, FLOAT32), room_size=size, parts=parts)
    panels = context.weights.packed("levels", packed_bytes, weights)
    product = byte_product(lists, panels, *build_epilogue(nodes, -1, context.weights), context)
    return CompiledStep([listing, product], method=f"hybrid product, {describe_tile(product)}")


RULE = Rule(
    operations=(ops.FullyConnected,),
    refusal=_refusal,
    cost=_seconds,
    extend=channel_epilogue_nodes,
    build=_build,
    priority=2,
)
