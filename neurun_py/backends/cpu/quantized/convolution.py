"""The rule for convolutions of 8-bit NHWC images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from neurun_py.backends.cpu.quantized.depthwise import depthwise_kernels, depthwise_seconds
from neurun_py.backends.cpu.quantized.sliding import has_sliding, sliding_kernels, sliding_seconds
from neurun_py.backends.cpu.quantized.whole_window import has_whole_window, whole_window_kernels, whole_window_seconds
from neurun_py.backends.cpu.quantized.winograd import has_winograd, winograd_kernels, winograd_seconds
from neurun_py.contract import CompiledStep, Options
from neurun_py.ir import Node, ops
from neurun_py.kernels.matmul.quantized.dense import dense_kernels, dense_seconds
from neurun_py.kernels.matmul.quantized.product import (
    QuantizedProduct,
    convolution_products,
    convolution_refusal,
    with_epilogue,
)
from neurun_py.kernels.quantized.epilogue import byte_epilogue_nodes
from neurun_py.kernels.rule import Context, Rule
from neurun_py.simd import Kernel


class Method(NamedTuple):
    name: str
    seconds: Callable[[QuantizedProduct], float]
    kernels: Callable[[QuantizedProduct, Context], list[Kernel]]


def _plain_kernels(product: QuantizedProduct, context: Context) -> list[Kernel]:
    if product.is_pointwise:  # as one image with a row for each pixel, so that bands can be cut anywhere
        product = replace(product, batch=1, image=(product.pixels, 1), size=(product.pixels, 1))
    return dense_kernels(product, context)


_DEPTHWISE = Method("depthwise", depthwise_seconds, depthwise_kernels)
_SLIDING = Method("depthwise, sliding", sliding_seconds, sliding_kernels)
_WHOLE_WINDOW = Method("depthwise, whole window", whole_window_seconds, whole_window_kernels)
_DENSE = Method("direct", dense_seconds, _plain_kernels)
_WINOGRAD = Method("Winograd F(2x2)", winograd_seconds, winograd_kernels)


def _method(product: QuantizedProduct, options: Options) -> Method:
    if product.is_depthwise and product.is_constant and not product.steps:
        return _WHOLE_WINDOW if has_whole_window(product) else _SLIDING if has_sliding(product) else _DEPTHWISE
    if options.winograd and has_winograd(product) and winograd_seconds(product) < dense_seconds(product):
        return _WINOGRAD
    return _DENSE


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    products = [with_epilogue(product, nodes[1:], context) for product in convolution_products(nodes[0])]
    method = _method(products[0], context.options)
    return CompiledStep([kernel for p in products for kernel in method.kernels(p, context)], method=method.name)


def _cost(node: Node, options: Options) -> float:
    return sum(_method(product, options).seconds(product) for product in convolution_products(node))


RULE = Rule(
    operations=(ops.Convolution,),
    build=_build,
    refusal=convolution_refusal,
    cost=_cost,
    extend=byte_epilogue_nodes,
    priority=2,
)
