"""Weights that are quantised in blocks. They stay as narrow as the file has them."""

import functools
import math

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.matrix import multiply, swapped
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.ir import Constant, Operand, ops
from neurun_py.ir.arithmetic import Span, ceil_div
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import INT32, UINT8
from neurun_py.semantics import products

INT8_ACCURACY = 4
# What the levels of bitsandbytes stand for, by `quant_type`: 4-bit floats, and quantiles of the normal distribution.
_FP4 = 0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4
_CODES = {
    0: (*_FP4, *(-code for code in _FP4)),
    1: (
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
}


def unpacked(node: Builder, packed: Operand, bits: int, count: int) -> Operand:
    """The first `count` numbers in the bytes along the last axis, which they fill from the lowest bit up."""
    *outer, width = packed.shape
    require(packed.dtype == UINT8 and width * 8 >= count * bits, f"{packed.type} does not hold {count} numbers a row")
    if bits < 8:
        shifts = node.constant(range(0, 8, bits), INT32)
        shifted = node.emit(ops.ShiftRight(), node.cast(node.reshape(packed, (*packed.shape, 1)), INT32), shifts)
        packed = node.reshape(node.emit(ops.BitwiseAnd(), shifted, (1 << bits) - 1), (*outer, width * 8 // bits))
    return node.slice(packed, {len(outer): Span(0, count)})


@converts("com.microsoft.MatMulNBits")
def matmul_bits(
    node: Builder,
    x: Operand,
    levels: Operand,
    scales: Operand,
    zeros: Operand | None = None,
    groups: Operand | None = None,
    bias: Operand | None = None,
    choices: Operand | None = None,
) -> Operand:
    """From `routing` come `choices` among the weights of so many "experts"."""
    bits, block, channels = node.choose("bits", {2: 2, 4: 4, 8: 8}, 4), node["block_size"], node["N"]
    require(block > 0 and channels > 0, "its block_size or its N is not positive")
    require(x.shape[-1:] == (node["K"],), f"its input {x.type} does not have K = {node['K']} columns")
    outer = (node["experts"], channels) if choices else (channels,)
    shape, bias = (*outer, ceil_div(node["K"], block)), bias or node.full(outer, 0, x.dtype)
    if not levels.type.size:  # a projection that is left out
        return node.expand(bias, (*x.shape[:-1], channels))
    if not zeros:
        zeros = node.constant(1 << (bits - 1), x.dtype)
    elif zeros.dtype == UINT8:
        zeros = unpacked(node, node.reshape(zeros, (*outer, ceil_div(shape[-1] * bits, 8))), bits, shape[-1])
    levels, scales = node.reshape(levels, (*shape, block * bits // 8)), node.reshape(scales, shape)
    zeros = node.cast(node.reshape(zeros, shape) if zeros.shape else zeros, x.dtype)
    if groups:
        require(len(groups.shape) == 1 and groups.shape[0] >= node["K"], "its g_idx lacks a block for each input")
        groups = node.slice(groups, {0: Span(0, node["K"])})
        if not (groups.constant and levels.constant) or (np.sort(groups.data) != np.arange(node["K"]) // block).any():
            return _scattered_blocks(node, x, (levels, scales, zeros), groups, bits, bias)
        if (np.diff(groups.data) < 0).any():
            x, levels = _in_block_order(node, x, levels, groups, bits)
    # ONNX Runtime does not round the input where there is a g_idx.
    rounds = node.get("accuracy_level") == INT8_ACCURACY and not groups
    if choices:
        op = ops.RoutedBlockFullyConnected(bits=bits, block=block, int8_inputs=rounds)
        return node.emit(op, x, levels, scales, zeros, bias, choices)
    return node.emit(
        ops.BlockFullyConnected(bits=bits, block=block, int8_inputs=rounds), x, levels, scales, zeros, bias
    )


def _in_block_order(node: Builder, x: Operand, levels: Operand, groups: Operand, bits: int) -> tuple[Operand, Operand]:
    """The input and the weights, with the members of each block brought together."""
    order = node.constant(np.argsort(groups.data, kind="stable"), INT32)
    x = node.emit(ops.Gather(axis=len(x.shape) - 1), x, order)
    assert levels.constant and order.constant
    sort = functools.partial(_sorted_levels, bits)
    constant = Constant.derive(
        f"sorted {levels.type} {bits}", sort, [levels.constant, order.constant], levels.type.nbytes
    )
    return x, node.graph.new_operand(levels.type, levels.name, constant)


def _sorted_levels(bits: int, packed: np.ndarray, order: np.ndarray) -> np.ndarray:
    levels = products.unpacked(packed.reshape(len(packed), -1), bits)
    levels[:, : len(order)] = levels[:, order]
    shifts = range(0, 8, bits)
    parts = [levels[:, place :: len(shifts)] << np.uint8(shift) for place, shift in enumerate(shifts)]
    return functools.reduce(np.bitwise_or, parts).reshape(packed.shape)


def _scattered_blocks(
    node: Builder, x: Operand, weights: tuple[Operand, ...], groups: Operand, bits: int, bias: Operand
) -> Operand:
    """Blocks of unequal sizes, or an order that comes at run time, need the weights as floats."""
    levels, *tables = weights
    levels = unpacked(node, node.reshape(levels, (levels.shape[0], math.prod(levels.shape[1:]))), bits, x.shape[-1])
    scales, zeros = (node.emit(ops.Gather(axis=1, from_end=False), t, groups) if t.shape else t for t in tables)
    real = node.emit(ops.Mul(), node.emit(ops.Sub(), node.cast(levels, x.dtype), zeros), scales)
    return node.emit(ops.Add(), multiply(node, x, swapped(node, real, True)), bias)


@converts("com.microsoft.MatMulBnb4")
def matmul_codes(node: Builder, x: Operand, levels: Operand, scales: Operand) -> Operand:
    """The blocks run on from row to row, and a byte's first level is in its upper half."""
    codes, block, (channels, depth) = node.choose("quant_type", _CODES), node["block_size"], (node["N"], node["K"])
    require(min(block, channels, depth) > 0, "its block_size, its N or its K is not positive")
    size, is_forward = channels * depth, node.get("transB", 1)
    fits = levels.dtype == UINT8 and levels.type.size == ceil_div(size, 2) and scales.type.size == ceil_div(size, block)
    require(fits, "its weights or its scales do not fit its N and K")
    levels, scales = (node.reshape(each, (each.type.size,)) for each in (levels, scales))
    levels = node.emit(ops.BitwiseOr(), node.emit(ops.ShiftLeft(), levels, 4), node.emit(ops.ShiftRight(), levels, 4))
    part = math.gcd(block, depth)  # so many levels lie in one row and in one block
    owners = node.emit(ops.FloorDiv(), node.positions((size // part,), 0), block // part)
    shape = channels, depth // part
    scales = node.reshape(scales if part == block else node.emit(ops.Gather(), scales, owners), shape)
    if is_forward and part % 16 == 0:
        op, zero = ops.BlockFullyConnected(bits=4, block=part, codes=codes), node.constant(0, x.dtype)
        return node.emit(
            op, x, node.reshape(levels, (*shape, part // 2)), scales, zero, node.full(shape[:1], 0, x.dtype)
        )
    real = node.emit(ops.Gather(), node.constant(codes, x.dtype), unpacked(node, levels, 4, size))
    real = node.emit(ops.Mul(), node.reshape(real, (*shape, part)), node.reshape(scales, (*shape, 1)))
    return multiply(node, x, swapped(node, node.reshape(real, (channels, depth)), is_forward))


@converts("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    node: Builder, levels: Operand, indices: Operand, scales: Operand, zeros: Operand | None = None
) -> Operand:
    """Only the rows that are picked are widened."""
    rank, block = len(levels.shape), node.get("block_size", 128)
    axis, blocked = node.axis(node.get("gather_axis", 0), rank), node.axis(node.get("quantize_axis", 1), rank)
    require(block > 0 and len(scales.shape) == rank, "its block_size is not positive, or its scales differ in rank")
    # Elements of 4 bits come widened. Bytes hold several numbers each, along the last axis.
    is_packed = not node.scope.was_4_bit(node.node.inputs[0])
    bits = node.choose("bits", {2: 2, 4: 4, 8: 8}, 4) if is_packed else 8
    require(not is_packed or (axis == 0 and blocked == rank - 1 > 0), "its bytes are not rows of blocks")
    shape = (*levels.shape[:-1], levels.shape[-1] * 8 // bits)
    blocks = tuple(ceil_div(extent, block) if each == blocked else extent for each, extent in enumerate(shape))
    require(scales.shape == blocks, "it lacks a scale for each block")

    def picked(table: Operand) -> Operand:
        return node.emit(ops.Gather(axis=axis), table, indices)

    def spread(table: Operand, is_bytes: bool) -> Operand:
        """A block's value for each of its elements that is picked."""
        owners = node.emit(ops.FloorDiv(), node.positions((shape[blocked],), 0), block)
        if blocked == axis:
            return node.emit(ops.Gather(axis=axis), table, node.emit(ops.Gather(), owners, indices))
        rows = unpacked(node, picked(table), bits, blocks[-1]) if is_bytes else picked(table)
        return node.emit(ops.Gather(axis=blocked + (len(indices.shape) - 1) * (blocked > axis)), rows, owners)

    values = node.cast(unpacked(node, picked(levels), bits, shape[-1]) if is_packed else picked(levels), scales.dtype)
    if zeros or is_packed:
        offsets = node.cast(spread(zeros, is_packed), scales.dtype) if zeros else 1 << (bits - 1)
        values = node.emit(ops.Sub(), values, offsets)
    return node.emit(ops.Mul(), values, spread(scales, False))
