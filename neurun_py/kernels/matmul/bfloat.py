"""`precision: bf16`. Inputs and weights are rounded and paired, so a product sees half the depth in 32-bit words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.ir import Node, Operand
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.kernels.matmul.tiles import Tile, panel_vectors
from neurun_py.kernels.rule import BYTES_PER_SECOND
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    ceil_div,
    load,
    parameters,
    reinterpret,
    scratch,
    share,
    splat,
    store,
    unrolled,
)
from neurun_py.simd.bfloat import dot_pairs, to_bfloat16

# With fewer channels on either side, rounding the input costs what the product gains.
LEAST_CHANNELS = 32


def is_wide(node: Node) -> bool:
    """Whether `precision: bf16` would round a layer."""
    weights = node.inputs[1]
    channels, depth = weights.shape[0], weights.shape[-1]
    wide = depth % 2 == 0 and min(channels, depth) >= LEAST_CHANNELS
    return wide and weights.constant is not None and weights.dtype == FLOAT32


def uses_pairs(node: Node) -> bool:
    return node.precision == "bf16" and is_wide(node)


@parameters
class RoundToPairs(Kernel):
    x: Pointer
    pairs: Pointer
    vectors: int

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.vectors, worker, workers)
        for number in range(first, last):
            _round_vector(self, number * LANES)


@unrolled
def _round_vector(kernel: RoundToPairs, start: Any) -> None:
    store(reinterpret(kernel.pairs, np.uint16) + start, to_bfloat16(load(kernel.x + start)))


def paired_input(x: Operand, packer: Packer) -> Pointer:
    context, vectors = packer.context, ceil_div(x.type.size, LANES)
    pairs = scratch(vectors * LANES // 2, FLOAT32)
    parts = context.parts(x.type.nbytes / BYTES_PER_SECOND)
    packer.kernels.append(RoundToPairs(parts=parts, x=context.weights.address(x), pairs=pairs, vectors=vectors))
    return pairs


def multiply_add_pairs(tile: Tile, rows: Sequence[Pointer], index: Any, panels: Sequence[Pointer]) -> Tile:
    vectors = panel_vectors(panels, len(tile[0]))
    inputs = (splat(reinterpret(row, np.uint32)[index]) for row in rows)
    return [
        [dot_pairs(total, pair, vector) for vector, total in zip(vectors, totals, strict=True)]
        for pair, totals in zip(inputs, tile, strict=True)
    ]
