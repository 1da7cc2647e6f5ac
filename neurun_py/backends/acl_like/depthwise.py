"""DepthwiseConv2D, alone or in one step with the 1x1 convolution that follows it."""

from collections.abc import Sequence
from dataclasses import replace

from neurun_py.backends.acl_like.blocks import Blocks, blocks_of, choose_band, locate
from neurun_py.backends.acl_like.convolution import convolution_kernels, operands_of, product_step, tiling_of
from neurun_py.backends.acl_like.fusion import epilogue_of, image_epilogue_nodes
from neurun_py.backends.acl_like.geometry import geometry_of
from neurun_py.backends.acl_like.matrix import PlanarTiling, fit_tiling, product_of
from neurun_py.backends.acl_like.product import StripeProduct
from neurun_py.backends.acl_like.sliding import sliding_kernel, sliding_parts, tile_height, window_of, window_seconds
from neurun_py.backends.acl_like.window import WEIGHTED_SUM, Window
from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.symbolic import is_open, typical
from neurun_py.kernels import budgets
from neurun_py.kernels.matmul.packing import Packer, needs_float_layer
from neurun_py.kernels.rule import Context, IsFree, Rule
from neurun_py.simd import Fixed, Kernel, call, parameters, scratch, share
from neurun_py.simd.kernel import odd_lines


@parameters
class PlanarSeparable(Kernel):
    """The window writes a band of rows of each channel to the panel, where the product finds them in the cache."""

    window: Window
    product: StripeProduct
    blocks: Blocks
    depth: int
    pitch: int

    def run(self, worker: int, workers: int, thread: int) -> None:
        blocks = self.blocks
        panel = blocks.panels + thread * blocks.panel_size
        first, stop = share(blocks.count, worker, workers)
        for number in range(first, stop):
            image, _, first_stripe, stop_stripe, row, rows, _, width = locate(blocks, number)
            call(self.window, panel - row * width, self.pitch, image, 0, self.depth, row, row + rows)
            call(self.product, panel, thread, image, first_stripe, stop_stripe, row * width, rows * width)


def _window(nodes: Sequence[Node], parts: int, packer: Packer) -> tuple[Window, Operand]:
    x, weights, bias = nodes[0].inputs
    geometry = geometry_of(nodes[0])
    recipe = ("planar depthwise", geometry.rows.picks, geometry.columns.picks)
    taps = packer.floats(recipe, lambda values: geometry.used_taps(values).T, weights)
    epilogue, result = epilogue_of(nodes, packer.context)
    address = packer.context.weights.address
    window = window_of(
        geometry.flattened(), WEIGHTED_SUM, address(x), epilogue, parts, weights=taps, bias=address(bias)
    )
    return window, result


def _separable(first: Sequence[Node], second: Sequence[Node], context: Context) -> CompiledStep:
    packer, sliding = Packer(context), geometry_of(first[0])
    geometry, tiling = tiling_of(second[0], context.options)
    filters, target = operands_of(second, geometry, context)
    seconds = window_seconds(sliding) + tiling.seconds(geometry)
    parts = context.parts(seconds)
    window, _ = _window(first, parts, packer)
    width, depth = geometry.columns.size, geometry.depth

    def band_for(tiling: PlanarTiling) -> int:
        return choose_band(
            geometry, tiling, budgets.PLANAR_SEPARABLE_BAND // (4 * depth * width), parts, unit=window.tile_rows
        )

    tiling = fit_tiling(geometry, tiling.density, lambda tiling: band_for(tiling) * width)
    band = band_for(tiling)
    pitch = odd_lines(band * width + window.reader.lanes - window.kept)
    # An open plane stays fused whatever its size, so only a worker that would be idle takes a slice.
    enough = 1 if tiling.may_be_short else 3
    blocks = blocks_of(geometry, tiling, (band, width), depth * pitch, parts, window.least_rows, enough)
    if typical(blocks.slices) > 1:
        # Too few bands to go round: each worker would have to slide over all channels.
        between = scratch(first[0].output.type.size, "float32")
        kernels = [*packer.kernels, sliding_kernel(window, between, sliding, parts)]
        kernels += convolution_kernels(geometry, tiling, between, filters, target, context)
        return product_step([*first, *second], kernels, tiling, "window, then {}")
    product = product_of(geometry, tiling, filters, pitch, target, packer)
    window = replace(window, kept=Fixed(window.reader.lanes), claims=False)
    parts = context.finer(parts, seconds, blocks.count)
    kernels = [
        *packer.kernels,
        PlanarSeparable(window=window, product=product, blocks=blocks, depth=depth, pitch=pitch, parts=parts),
    ]
    bands = "bands" if is_open(band) else f"bands of {band} rows"
    return product_step([*first, *second], kernels, tiling, f"window and {{}} in {bands}")


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    for index, node in enumerate(nodes):
        if isinstance(node.op, ops.Conv2D):
            return _separable(nodes[:index], nodes[index:], context)
    packer, geometry = Packer(context), geometry_of(nodes[0]).flattened()
    parts = sliding_parts(geometry, context)
    window, result = _window(nodes, parts, packer)
    return CompiledStep([*packer.kernels, sliding_kernel(window, buffer(result), geometry, parts)])


def _extend(node: Node, is_free: IsFree) -> list[Node]:
    chain = image_epilogue_nodes(node, is_free)
    result = [node, *chain][-1].output
    user = result.sole_consumer
    if not (user and is_free(user) and isinstance(user.op, ops.Conv2D) and result not in user.inputs[1:]):
        return chain
    sliding, mixing = geometry_of(node), geometry_of(user)
    usual = sliding.usual
    band_bytes = 4 * usual.channels * tile_height(sliding) * usual.columns.size
    keeps_rows = sliding.flattened().usual == usual
    fits = band_bytes <= budgets.LARGEST_PLANAR_SEPARABLE_BAND and keeps_rows and usual.plane > 1
    if not (fits and mixing.is_pointwise and mixing.groups == 1):
        return chain
    return [*chain, user, *image_epilogue_nodes(user, lambda other: is_free(other) and other not in chain)]


RULE = Rule(
    operations=(ops.DepthwiseConv2D,),
    build=_build,
    refusal=needs_float_layer,
    cost=lambda node, options: window_seconds(geometry_of(node).flattened()),
    extend=_extend,
    priority=3,
)
