"""The rule for convolutions of 8-bit NHWC images."""

from collections.abc import Sequence

from neurun_py.backends.cpu.quantized.depthwise import depthwise_kernels, depthwise_seconds
from neurun_py.ir import Node, ops
from neurun_py.kernels.quantized.dense import as_pixel_rows, dense_kernels, dense_seconds
from neurun_py.kernels.quantized.followers import followers, with_followers
from neurun_py.kernels.quantized.product import Product, convolution_products, product_refusal
from neurun_py.kernels.rule import Context, Options, Rule
from neurun_py.kernels.step import CompiledStep
from neurun_py.simd import Kernel


def _runs_depthwise(product: Product) -> bool:
    return product.is_depthwise and not product.steps and all(operand.constant for operand in product.constants)


def _kernels(product: Product, context: Context) -> list[Kernel]:
    if _runs_depthwise(product):
        return depthwise_kernels(product, context)
    return dense_kernels(as_pixel_rows(product) if product.is_pointwise else product, context)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    products = [with_followers(product, nodes[1:], context) for product in convolution_products(nodes[0])]
    return CompiledStep([kernel for product in products for kernel in _kernels(product, context)])


def _cost(node: Node, options: Options) -> float:
    return sum((depthwise_seconds if _runs_depthwise(p) else dense_seconds)(p) for p in convolution_products(node))


RULE = Rule(
    operations=(ops.Convolution,), build=_build, refusal=product_refusal, cost=_cost, extend=followers, priority=2
)
