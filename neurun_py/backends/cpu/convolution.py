"""Which method runs a convolution: a plain product, Winograd's, or the direct one."""

from collections.abc import Sequence

from neurun_py.backends.cpu.direct import build_direct, direct_gemm
from neurun_py.backends.cpu.geometry import is_pointwise
from neurun_py.backends.cpu.winograd import Scheme, image_schemes
from neurun_py.backends.cpu.winograd_signals import signal_schemes
from neurun_py.backends.cpu.winograd_strides import strided_schemes
from neurun_py.contract import CompiledStep, Options
from neurun_py.ir import Node, ops
from neurun_py.kernels.epilogue import channel_epilogue_nodes
from neurun_py.kernels.matmul.cross_sums import build_crossed, share_of_time
from neurun_py.kernels.matmul.fully_connected import build_pointwise
from neurun_py.kernels.matmul.packing import needs_float_layer
from neurun_py.kernels.matmul.planning import Layer
from neurun_py.kernels.matmul.skipping import is_rectified
from neurun_py.kernels.rule import Context, Rule
from neurun_py.semantics.digits import has_finite_weights, may_sum_exactly

# Winograd's method costs memory and a little accuracy, so it must be clearly faster.
WINOGRAD_MARGIN = 0.85
# Of a direct product's time behind a ReLU. It matters only beside the small gains with a stride.
_WITHOUT_ZEROS = 0.9


def winograd_scheme(node: Node, options: Options, direct_seconds: float) -> Scheme | None:
    schemes = [*image_schemes(node), *signal_schemes(node), *strided_schemes(node)] if options.winograd else []
    scheme = min(schemes, key=lambda each: each.seconds, default=None)
    pays = scheme and scheme.seconds < WINOGRAD_MARGIN * direct_seconds
    return scheme if pays and has_finite_weights(node) and not may_sum_exactly(node) else None


def _product_seconds(node: Node, options: Options) -> float:
    return direct_gemm(node).seconds * share_of_time(node, options)


def _winograd_scheme(node: Node, options: Options) -> Scheme | None:
    assert isinstance(node.op, ops.Convolution)
    skips = options.sparse_kernels and node.op.stride != (1, 1) and is_rectified(node.inputs[0])
    return winograd_scheme(node, options, _product_seconds(node, options) * (_WITHOUT_ZEROS if skips else 1))


def _seconds(node: Node, options: Options) -> float:
    return scheme.seconds if (scheme := _winograd_scheme(node, options)) else _product_seconds(node, options)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    if scheme := _winograd_scheme(nodes[0], context.options):
        return scheme.build(scheme, nodes, context)
    build_plain = build_pointwise if is_pointwise(nodes[0]) else build_direct
    _, weights, bias = nodes[0].inputs
    return build_crossed(nodes, Layer(weights, bias), context) or build_plain(nodes, context)


RULES = (
    Rule(
        operations=(ops.Conv2D, ops.DepthwiseConv2D),
        refusal=needs_float_layer,
        cost=_seconds,
        extend=channel_epilogue_nodes,
        build=_build,
        priority=2,
    ),
)
