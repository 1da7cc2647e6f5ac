"""The ways to run a convolution of interleaved channels."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from neurun_py.kernels.matmul.quantized.dense import dense_kernels, dense_seconds
from neurun_py.kernels.matmul.quantized.depthwise import depthwise_kernels, depthwise_seconds
from neurun_py.kernels.matmul.quantized.product import QuantizedProduct
from neurun_py.kernels.matmul.quantized.sliding import has_sliding, sliding_kernels, sliding_seconds
from neurun_py.kernels.rule import Context
from neurun_py.simd import Kernel


class Method(NamedTuple):
    name: str
    seconds: Callable[[QuantizedProduct], float]
    kernels: Callable[[QuantizedProduct, Context], list[Kernel]]


def _direct_kernels(product: QuantizedProduct, context: Context) -> list[Kernel]:
    if product.is_pointwise:  # as one image with a row for each pixel, so that bands can be cut anywhere
        product = replace(product, batch=1, image=(product.pixels, 1), size=(product.pixels, 1))
    return dense_kernels(product, context)


DIRECT = Method("direct", dense_seconds, _direct_kernels)
_DEPTHWISE = Method("depthwise", depthwise_seconds, depthwise_kernels)
_SLIDING = Method("depthwise, sliding", sliding_seconds, sliding_kernels)


def plain_method(product: QuantizedProduct) -> Method:
    if product.is_depthwise and product.is_constant and not product.steps:
        return _SLIDING if has_sliding(product) else _DEPTHWISE
    return DIRECT
