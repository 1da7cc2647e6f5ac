"""Conv2D."""

from collections.abc import Sequence
from typing import Any

from neurun_py.backends.acl_like.blocks import writes_once
from neurun_py.backends.acl_like.fusion import epilogue_of, image_epilogue_nodes
from neurun_py.backends.acl_like.geometry import Geometry, geometry_of
from neurun_py.backends.acl_like.matrix import Destination, Filters, PlanarTiling, choose_tiling, density_of, fit_tiling
from neurun_py.backends.acl_like.pointwise import pointwise_kernel
from neurun_py.backends.acl_like.sliding import LEAST_PIXELS_FOR_A_WORKER
from neurun_py.backends.acl_like.unfolding import unfolded_vectors, unfolding_kernel
from neurun_py.backends.acl_like.winograd import PlanarScheme, scheme_of, winograd_kernel
from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import least, typical
from neurun_py.kernels.matmul.packing import Packer, needs_float_layer
from neurun_py.kernels.matmul.planning import Gemm, Layer
from neurun_py.kernels.matmul.product import Pointwise
from neurun_py.kernels.rule import MACS_PER_SECOND, STEP_SECONDS, Context, Rule, memory_seconds
from neurun_py.semantics.digits import has_finite_weights, may_sum_exactly
from neurun_py.simd import LANES, Kernel, Pointer, ceil_div

# Winograd's method costs memory and a little accuracy, so it must be clearly faster.
WINOGRAD_MARGIN = 0.85


def convolution_seconds(geometry: Geometry, tiling: PlanarTiling) -> float:
    usual = geometry.usual
    copied = usual.batch * usual.depth * usual.plane / LANES
    slots = 2 * copied if geometry.is_pointwise else 5 * unfolded_vectors(usual)
    return geometry.scaled(STEP_SECONDS + tiling.seconds(usual) + slots * LANES / MACS_PER_SECOND)


def convolution_kernels(
    geometry: Geometry, tiling: PlanarTiling, x: Pointer, filters: Filters, target: Destination, context: Context
) -> list[Kernel]:
    geometry = geometry.flattened()
    seconds = convolution_seconds(geometry, tiling)
    parts = context.parts(seconds)
    usual, workers = geometry.usual, typical(parts)
    if usual.batch * usual.groups < workers and usual.plane >= workers * LEAST_PIXELS_FOR_A_WORKER:
        tiling = fit_tiling(geometry, tiling.density, lambda _: ceil_div(usual.plane, workers))
    plan = pointwise_kernel if geometry.is_pointwise else unfolding_kernel
    packer = Packer(context)
    kernel = plan(geometry, tiling, x, filters, target, parts, packer)
    kernel.parts = context.finer(parts, seconds, kernel.blocks.count)
    return [*packer.kernels, kernel]


def tiling_of(node: Node, options: Options) -> tuple[Geometry, PlanarTiling]:
    geometry = geometry_of(node)
    return geometry, choose_tiling(geometry, density_of(node.inputs[1], options))


def operands_of(nodes: Sequence[Node], geometry: Geometry, context: Context) -> tuple[Filters, Destination]:
    """The filters and the destination of a Conv2D with its epilogue."""
    _, weights, bias = nodes[0].inputs
    epilogue, result = epilogue_of(nodes, context)
    filters = Filters(weights, (geometry.rows.picks, geometry.columns.picks), geometry.used_taps)
    return filters, Destination(buffer(result), geometry.plane, context.weights.address(bias), epilogue)


def product_step(
    nodes: Sequence[Node], kernels: Sequence[Any], tiling: PlanarTiling, method: str = "{}"
) -> CompiledStep:
    """The step whose last kernel computes a Conv2D and its epilogue. `method` has a place for the product's name."""
    name = f"sparse product ({1 - tiling.density:.0%} zeros)" if tiling.sparse else "dense product"
    overwrites = []
    if writes_once(kernels[-1].blocks, kernels[-1].product):
        # An operand of another size is no view of the addend.
        result = nodes[-1].output
        spread = [x for node in nodes if not isinstance(node.op, ops.Elementwise) for x in node.inputs]
        sizes = [x.type.size for x in spread if not x.constant and x.producer not in nodes]
        if all(least(size - result.type.size) > 0 or least(result.type.size - size) > 0 for size in sizes):
            addends = [x for node in nodes for x in node.inputs if not x.constant and x.producer not in nodes]
            overwrites = [(result, x) for x in addends if x.shape == result.shape]
    return CompiledStep(kernels, overwrites=overwrites, method=method.format(name))


def _one_pixel_matrix(geometry: Geometry) -> Gemm | None:
    """Planes of one pixel give a vector nothing to run along but the channels, as in a fully connected layer."""
    fits = geometry.covers_plane and geometry.groups == 1
    return Gemm(geometry.batch, geometry.channels, geometry.terms) if fits else None


def _winograd_scheme(node: Node, geometry: Geometry, tiling: PlanarTiling, options: Options) -> PlanarScheme | None:
    scheme = scheme_of(geometry) if options.winograd and node.inputs[1].constant else None
    pays = scheme and scheme.seconds < WINOGRAD_MARGIN * convolution_seconds(geometry, tiling)
    return scheme if pays and has_finite_weights(node) and not may_sum_exactly(node) else None


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    geometry, tiling = tiling_of(nodes[0], context.options)
    x = context.weights.address(nodes[0].inputs[0])
    filters, target = operands_of(nodes, geometry, context)
    if matrix := _one_pixel_matrix(geometry):
        packer, bias = Packer(context), nodes[0].inputs[2]
        layer = Layer(filters.operand, bias, ("planar", filters.recipe), filters.as_matrix)
        product = layer.product(matrix, target.epilogue, packer, matrix.rows(matrix.pixels))
        parts, division = matrix.division(context)
        kernel = Pointwise(product=product, division=division, x=x, y=target.y, parts=parts)
        return CompiledStep([*packer.kernels, kernel], method="product along the channels")
    if scheme := _winograd_scheme(nodes[0], geometry, tiling, context.options):
        transforming = winograd_kernel(geometry, scheme, x, filters, target, context)
        return CompiledStep([transforming], method="Winograd F(4x2, 3x3)")
    return product_step(nodes, convolution_kernels(geometry, tiling, x, filters, target, context), tiling)


def _cost(node: Node, options: Options) -> float:
    geometry, tiling = tiling_of(node, options)
    if matrix := _one_pixel_matrix(geometry):
        return matrix.seconds
    # Its planes are many streams, of whose traffic the arithmetic hides only a part. Fitted on a Zen 4.
    memory, scheme = memory_seconds(node), _winograd_scheme(node, geometry, tiling, options)
    if scheme:
        return 1.2 * scheme.seconds + memory
    return max(convolution_seconds(geometry.flattened(), tiling) + memory / 4, memory)


RULE = Rule(
    operations=(ops.Conv2D,),
    build=_build,
    refusal=needs_float_layer,
    cost=_cost,
    extend=image_epilogue_nodes,
    priority=2,
)
