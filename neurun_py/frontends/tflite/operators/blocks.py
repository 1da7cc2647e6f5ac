"""Weights of 4 bits with a scale for each block along their rows. They stay packed."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from neurun_py.frontends.tflite import scaling
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Constant, Operand, TensorType, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import FLOAT32, INT32, UINT8

# A stored number is its level less this.
_ZERO = 8


class BlockWeights(NamedTuple):
    levels: Operand  # [rows, blocks, bytes], unsigned
    scales: Operand  # [rows, blocks]
    block: int


def block_weights(site: Site, results: Collection[np.dtype] = (FLOAT32,)) -> BlockWeights | None:
    """The operator's second input, if it is quantised in blocks. `results` are the types that the operator can give."""
    tensor, tensors = site.input_tensor(1), site.subgraph.tensors
    if not tensor.blocks:
        return None
    scales, zero_points, block = tensor.blocks
    if tensor.type_name != "int4" or len(tensor.shape) != 2 or tensor.sparsity or block % 16:
        raise Unsupported("block quantisation other than of a dense int4 matrix, in blocks of a multiple of 16")
    # Files without zero points have -1 or the default of 0 here.
    if zero_points > 0:
        raise Unsupported("block quantisation with zero points")
    if site.output_tensor().dtype not in results:
        raise Unsupported(f"block quantisation with a result of {site.output_tensor().type_name}")
    assert tensor.constant
    rows, depth = tensor.shape
    require(block > 0 and depth % block == 0, f"its blocks of {block} do not divide the rows of {tensor}")
    require(0 <= scales < len(tensors) and tensors[scales].type_name == "float16", f"{tensor} has no float16 scales")
    shape, values = (rows, depth // block), site.importer.value(tensors[scales], site.values)
    require(values.constant and values.type.size == rows * shape[1], f"{tensor} lacks a constant scale for each block")
    packed = TensorType((*shape, block // 2), UINT8)
    stored = tensor.part(packed.shape, UINT8)
    levels = Constant(b"levels" + tensor.constant.key, lambda: stored.array() ^ np.uint8(0x11 * _ZERO))
    return BlockWeights(
        site.importer.graph.new_operand(packed, tensor.name, levels),
        site.add(ops.Cast(dtype=FLOAT32), site.reshape(values, shape), implied=True),
        block,
    )


def block_product(site: Site, x: Operand, weights: BlockWeights, bias: Operand) -> Operand:
    op, zero = ops.BlockFullyConnected(bits=4, block=weights.block), site.constant(_ZERO, FLOAT32)
    y = site.add(op, x, weights.levels, weights.scales, zero, bias)
    low, high = clamp = scaling.fused_clamp(site)
    return y if clamp == ops.NO_CLAMP else site.result(ops.Clip(low=low, high=high), y)


def block_rows(site: Site, weights: BlockWeights, indices: Operand) -> Operand:
    """Only the rows that are picked are widened."""

    def picked(table: Operand) -> Operand:
        rows = site.add(ops.Gather(from_end=False), table, indices)
        return site.reshape(rows, (*rows.shape, 1))

    pairs = site.add(ops.Cast(dtype=INT32), picked(weights.levels))
    shifted = site.add(ops.ShiftRight(), pairs, site.constant([0, 4], INT32))
    levels = site.add(ops.Cast(dtype=FLOAT32), site.add(ops.BitwiseAnd(), shifted, site.constant(15, INT32)))
    levels = site.reshape(levels, (*levels.shape[:-2], weights.block))
    rows = site.add(ops.Mul(), site.add(ops.Sub(), levels, site.constant(_ZERO, FLOAT32)), picked(weights.scales))
    return site.reshape(rows, (*indices.shape, rows.shape[-2] * weights.block))
