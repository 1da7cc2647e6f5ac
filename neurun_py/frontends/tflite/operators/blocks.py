"""Weights of 2 or 4 bits with a scale for each block along their rows. They stay packed."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from neurun_py.frontends.tflite import scaling
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Constant, Operand, TensorType, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import FLOAT32, INT32, UINT8

_BITS = {"int2": 2, "int4": 4}


class BlockWeights(NamedTuple):
    levels: Operand  # [rows, blocks, bytes], unsigned
    scales: Operand  # [rows, blocks]
    block: int
    bits: int

    @property
    def zero(self) -> int:
        """A stored number is its level less this."""
        return 1 << (self.bits - 1)


def block_weights(site: Site, results: Collection[np.dtype] = (FLOAT32,)) -> BlockWeights | None:
    """The operator's second input, if it is quantised in blocks. `results` are the types that the operator can give."""
    tensor, tensors = site.input_tensor(1), site.subgraph.tensors
    if not tensor.blocks:
        return None
    scales, zero_points, block = tensor.blocks
    bits = _BITS.get(tensor.type_name)
    if not bits or len(tensor.shape) != 2 or tensor.sparsity or block * bits % 8:
        raise Unsupported("block quantisation other than of a dense int2 or int4 matrix, in blocks of whole bytes")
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
    packed = TensorType((*shape, block * bits // 8), UINT8)
    stored = tensor.part(packed.shape, UINT8)
    signs = np.uint8(sum(1 << place for place in range(bits - 1, 8, bits)))
    levels = Constant(b"levels" + tensor.constant.key, lambda: stored.array() ^ signs)
    return BlockWeights(
        site.importer.graph.new_operand(packed, tensor.name, levels),
        site.add(ops.Cast(dtype=FLOAT32), site.reshape(values, shape), implied=True),
        block,
        bits,
    )


def block_product(site: Site, x: Operand, weights: BlockWeights, bias: Operand) -> Operand:
    if weights.block % 16:
        raise Unsupported("FULLY_CONNECTED with blocks that are no multiple of 16")
    op, zero = ops.BlockFullyConnected(bits=weights.bits, block=weights.block), site.constant(weights.zero, FLOAT32)
    y = site.add(op, x, weights.levels, weights.scales, zero, bias)
    low, high = clamp = scaling.fused_clamp(site)
    return y if clamp == ops.NO_CLAMP else site.result(ops.Clip(low=low, high=high), y)


def block_rows(site: Site, weights: BlockWeights, indices: Operand) -> Operand:
    """Only the rows that are picked are widened."""

    def picked(table: Operand) -> Operand:
        rows = site.add(ops.Gather(from_end=False), table, indices)
        return site.reshape(rows, (*rows.shape, 1))

    packed = site.add(ops.Cast(dtype=INT32), picked(weights.levels))
    shifted = site.add(ops.ShiftRight(), packed, site.constant(range(0, 8, weights.bits), INT32))
    masked = site.add(ops.BitwiseAnd(), shifted, site.constant(2 * weights.zero - 1, INT32))
    levels = site.add(ops.Cast(dtype=FLOAT32), masked)
    levels = site.reshape(levels, (*levels.shape[:-2], weights.block))
    rows = site.add(
        ops.Mul(), site.add(ops.Sub(), levels, site.constant(weights.zero, FLOAT32)), picked(weights.scales)
    )
    return site.reshape(rows, (*indices.shape, rows.shape[-2] * weights.block))
