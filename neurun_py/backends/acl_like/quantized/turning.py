"""Small planes fill a vector badly, so their 8-bit convolutions turn to interleaved channels and back, in the cache."""

from dataclasses import replace

import numpy as np

from neurun_py.ir.symbolic import typical
from neurun_py.kernels.matmul.quantized.methods import plain_method
from neurun_py.kernels.matmul.quantized.product import QuantizedProduct
from neurun_py.kernels.quantized.bytewise import Bytewise
from neurun_py.kernels.quantized.encoding import bytes_of
from neurun_py.kernels.rule import BYTES_PER_SECOND, STEP_SECONDS, Context
from neurun_py.kernels.transpose import transpose_kernel
from neurun_py.simd import Kernel, scratch

_LARGEST_PLANE = 32 * 32


def can_turn(product: QuantizedProduct) -> bool:
    return (
        product.rescale is not None
        and not product.steps
        and typical(product.size[0] * product.size[1]) <= _LARGEST_PLANE
    )


def turned_seconds(product: QuantizedProduct) -> float:
    moved = product.x.type.nbytes + product.y.type.nbytes
    return plain_method(product).seconds(product) + 2 * STEP_SECONDS + 2 * moved / BYTES_PER_SECOND


def turned_kernels(product: QuantizedProduct, context: Context) -> list[Kernel]:
    x, y = bytes_of(product.x, context.weights), bytes_of(product.target, context.weights)
    source, sink = scratch(product.x.type.size, np.uint8), scratch(product.y.type.size, np.uint8)
    inner = replace(product, source=source, sink=sink, epilogue=None, epilogue_output=None)
    planes = product.batch, product.groups * product.depth, product.image[0] * product.image[1]
    pixels = product.batch, product.size[0] * product.size[1], product.channels
    kernels = [
        transpose_kernel(x, source, planes, (0, 2, 1), context),
        *plain_method(inner).kernels(inner, context),
        transpose_kernel(sink, y, pixels, (0, 2, 1), context),
    ]
    if product.epilogue:
        kernels.append(Bytewise(function=product.epilogue, x=y, y=y, size=product.y.type.size))
    return kernels
