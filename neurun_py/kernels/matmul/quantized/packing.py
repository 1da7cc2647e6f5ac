"""Pack weights that are known only at run time, as the dense product takes them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from neurun_py.ir.symbolic import from_function, is_open
from neurun_py.ir.symbolic.terms import select
from neurun_py.kernels.matmul.quantized.product import QuantizedProduct
from neurun_py.kernels.matmul.quantized.tiling import QuantizedTiling
from neurun_py.kernels.quantized.encoding import ByteInput, bytes_of, flip_of, table_of
from neurun_py.kernels.rule import CYCLE, Context
from neurun_py.simd import Kernel, Pointer, convert, parameters, round_up, scratch, share, unrolled, where

_SECONDS_FOR_A_WEIGHT = 1.65 * CYCLE


@unrolled
def _weight(weights: ByteInput, offset: Any, index: Any, zero: Any) -> Any:
    """As int8 holds it. A negative index is padding, which takes the zero point."""
    stored = convert(weights.data[offset + where(index < 0, 0, index)], np.int64)
    return where(index < 0, zero, (stored ^ weights.flip) - 128)


@parameters
class PackWeights(Kernel):
    weights: ByteInput
    matrices: Pointer  # which one each image takes
    matrix_size: int
    images: int
    channels: Pointer  # of each column of each panel
    channel_step: int
    indices: Pointer  # of each factor, from its channel's first weight
    zeros: Pointer
    zero_step: int  # 0 where all channels share one
    bias: Pointer
    bias_step: int
    data: Pointer
    starts: Pointer
    panels: int
    columns: int
    steps: int
    depth: int

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.images * self.panels, worker, workers)
        for panel in range(first, last):
            matrix = self.matrices[panel // self.panels] * self.matrix_size
            for column in range(self.columns):
                channel = self.channels[panel % self.panels * self.columns + column]
                indices, zero, total = self.indices, self.zeros[channel * self.zero_step], 0
                target = self.data + (panel * self.steps * self.columns + column) * self.depth
                for _ in range(self.steps):
                    for factor in range(self.depth):
                        weight = _weight(self.weights, matrix + channel * self.channel_step, indices[factor], zero)
                        target[factor] = weight
                        total += weight - zero
                    indices += self.depth
                    target += self.columns * self.depth
                bias = self.bias[channel * self.bias_step]
                self.starts[panel * self.columns + column] = bias - self.weights.zero * total


def _index_along(factor: Any, depth: int, step: int) -> Any:
    return select(factor < depth, factor * step, -1)


def pack_at_run_time(
    product: QuantizedProduct,
    tiling: QuantizedTiling,
    matrix: Callable[[np.ndarray], np.ndarray],
    matrices: Pointer | None,
    context: Context,
) -> PackWeights:
    """`matrix` orders and pads arranged weights. `matrices` picks one of a batch of weights for each image."""
    shape = product.weights.shape if matrices is None else product.weights.shape[-2:]
    size, images = math.prod(shape), 1 if matrices is None else product.batch
    if is_open((product.depth, product.channels)):  # a plain matrix, by rows or by columns
        step = product.channels if product.channel_step == 1 else 1
        indices = from_function(
            _index_along, (round_up(product.depth, tiling.dot.depth),), np.int64, product.depth, step
        )
    else:
        indices = matrix(product.arrange(np.arange(1, size + 1).reshape(shape)))[0] - 1
    columns = images * tiling.panel_count * tiling.shape.columns
    weights = bytes_of(product.weights, context.weights)
    return PackWeights(
        weights=ByteInput(data=weights, flip=flip_of(product.weights), zero=product.staged_zero(tiling.dot)),
        matrices=table_of([0]) if matrices is None else matrices,
        matrix_size=size,
        images=images,
        channels=table_of(tiling.columns),
        channel_step=product.channel_step,
        indices=table_of(indices),
        zeros=table_of(product.weight_zeros),
        zero_step=len(product.weight_zeros) > 1,
        bias=context.weights.address(product.bias) if product.bias else table_of([0], np.int32),
        bias_step=product.bias is not None,
        data=scratch(columns * tiling.steps * tiling.dot.depth, np.int8),
        starts=scratch(columns, np.int32),
        panels=tiling.panel_count * tiling.shape.panels,
        columns=tiling.shape.panel_columns,
        steps=tiling.steps,
        depth=tiling.dot.depth,
        parts=context.parts(images * size * _SECONDS_FOR_A_WEIGHT),
    )


def packing_seconds(product: QuantizedProduct) -> float:
    return 0.0 if product.is_constant else product.weights.type.size * _SECONDS_FOR_A_WEIGHT
