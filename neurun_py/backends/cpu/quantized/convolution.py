"""The rule for convolutions of 8-bit NHWC images."""

from collections.abc import Sequence

from neurun_py.backends.cpu.quantized.whole_window import has_whole_window, whole_window_kernels, whole_window_seconds
from neurun_py.backends.cpu.quantized.winograd import best_patching
from neurun_py.contract import CompiledStep, Options
from neurun_py.ir import Node, ops
from neurun_py.kernels.matmul.quantized.methods import DIRECT, Method, plain_method
from neurun_py.kernels.matmul.quantized.product import (
    QuantizedProduct,
    convolution_products,
    convolution_refusal,
    with_epilogue,
)
from neurun_py.kernels.quantized.epilogue import byte_epilogue_nodes
from neurun_py.kernels.rule import Context, Rule

_WHOLE_WINDOW = Method("depthwise, whole window", whole_window_seconds, whole_window_kernels)


def best_method(product: QuantizedProduct, options: Options) -> Method:
    if (plain := plain_method(product)) is not DIRECT:
        return _WHOLE_WINDOW if has_whole_window(product) else plain
    if options.winograd and (best := best_patching(product, plain.seconds(product))):
        name = f"Winograd F({best.size}x{best.size})"
        return Method(name, lambda _: best.seconds, lambda _, context: best.kernels(context))
    return plain


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    products = [with_epilogue(product, nodes[1:], context) for product in convolution_products(nodes[0])]
    method = best_method(products[0], context.options)
    return CompiledStep([kernel for p in products for kernel in method.kernels(p, context)], method=method.name)


def _cost(node: Node, options: Options) -> float:
    return sum(best_method(product, options).seconds(product) for product in convolution_products(node))


RULE = Rule(
    operations=(ops.Convolution,),
    build=_build,
    refusal=convolution_refusal,
    cost=_cost,
    extend=byte_epilogue_nodes,
    priority=2,
)
