"""Convolutions and matrix products: sums of products, then a bias and a clamp."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.errors import InputError
from neurun_py.ir import ops
from neurun_py.semantics.elementwise import clamp
from neurun_py.semantics.registry import defines, plain_definition
from neurun_py.semantics.windows import taps

NO_SUCH_EXPERT = "it is told to use an expert that it does not have"


def _mix_channels(pixels: np.ndarray, weights: np.ndarray, groups: int) -> np.ndarray:
    """[..., depth] times one tap's weights of [channels, depth / groups] gives [..., channels]."""
    channels, depth = weights.shape
    by_group = pixels.reshape(-1, groups, depth).transpose(1, 0, 2)
    mixed = by_group @ weights.reshape(groups, channels // groups, depth).transpose(0, 2, 1)
    return mixed.transpose(1, 0, 2).reshape(*pixels.shape[:-1], channels)


def _zero_totals(op: ops.Convolution, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    size = op.output_size((x.shape[1], x.shape[2]), (weights.shape[1], weights.shape[2]))
    return np.zeros((x.shape[0], *size, weights.shape[op.channel_axis]), x.dtype)


def _conv2d(op: ops.Conv2D, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    totals = _zero_totals(op, x, weights)
    for tap in taps(x.shape[1:3], totals.shape[1:3], weights.shape[1:3], op.stride, op.dilation, op.padding):
        totals[tap.places] += _mix_channels(x[tap.pixels], weights[:, tap.row, tap.column], op.groups)
    return totals


def _depthwise_conv2d(op: ops.DepthwiseConv2D, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    totals = _zero_totals(op, x, weights)
    x = np.repeat(x, weights.shape[3] // x.shape[3], axis=3)
    for tap in taps(x.shape[1:3], totals.shape[1:3], weights.shape[1:3], op.stride, op.dilation, op.padding):
        totals[tap.places] += x[tap.pixels] * weights[0, tap.row, tap.column]
    return totals


def _transpose_conv2d(op: ops.TransposeConv2D, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The window slides over the output, with one place for each input pixel."""
    totals = _zero_totals(op, x, weights)
    for tap in taps(totals.shape[1:3], x.shape[1:3], weights.shape[1:3], op.stride, op.dilation, op.padding):
        totals[tap.pixels] += _mix_channels(x[tap.places], weights[:, tap.row, tap.column], op.groups)
    return totals


def _batch_matmul(op: ops.BatchMatMul, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    return (lhs.mT if op.transpose_lhs else lhs) @ (rhs.mT if op.transpose_rhs else rhs)


SUMS_OF_PRODUCTS: dict[type[ops.Op], Callable[[Any, np.ndarray, np.ndarray], np.ndarray]] = {
    ops.Conv2D: _conv2d,
    ops.DepthwiseConv2D: _depthwise_conv2d,
    ops.TransposeConv2D: _transpose_conv2d,
    ops.FullyConnected: lambda op, x, weights: x @ weights.T,
    ops.BatchMatMul: _batch_matmul,
}


@defines(*SUMS_OF_PRODUCTS)
def product(op: ops.Op, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | int = 0) -> np.ndarray:
    # Narrow types add up in 32 bits.
    wide = np.promote_types(x.dtype, np.float32) if x.dtype.kind == "f" else np.int32 if x.itemsize < 4 else x.dtype
    if isinstance(op, ops.Conv2D | ops.DepthwiseConv2D) and not np.isfinite(weights).all():
        # Padding is zeros, as in ONNX Runtime. Only such weights can tell that from leaving it out.
        x, op = np.pad(x, ((0, 0), op.padding[:2], op.padding[2:], (0, 0))), replace(op, padding=ops.NO_PADDING)
    totals = SUMS_OF_PRODUCTS[type(op)](op, x.astype(wide, copy=False), weights.astype(wide, copy=False))
    return clamp(totals + bias, getattr(op, "clamp", ops.NO_CLAMP))


def unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Bytes as the unsigned numbers that fill them from the lowest bit up, along the last axis."""
    levels = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8((1 << bits) - 1)
    return levels.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


@defines(ops.BlockFullyConnected)
def block_product(
    op: ops.BlockFullyConnected,
    x: np.ndarray,
    levels: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    bias: np.ndarray,
) -> np.ndarray:
    levels = unpacked(levels, op.bits)
    weights = ((np.array(op.codes, x.dtype)[levels] if op.codes else levels) - zeros[..., None]) * scales[..., None]
    return x @ weights.reshape(len(bias), scales.shape[1] * op.block)[:, : x.shape[-1]].T + bias


@defines(ops.Routed)
def routed_product(op: ops.Routed, x: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    (*tables, choices), (experts, channels) = inputs, inputs[-2].shape
    if ((choices < 0) | (choices >= experts)).any():
        raise InputError(NO_SUCH_EXPERT)
    x, result = np.broadcast_to(x, (*choices.shape, x.shape[2])), np.empty((*choices.shape, channels), x.dtype)
    for expert in np.unique(choices):
        own = [table[expert] if table.ndim else table for table in tables]
        result[choices == expert] = plain_definition(op.plain)(op.plain, x[choices == expert], *own)
    return result


def channel_sums(weights: np.ndarray) -> np.ndarray:
    """Of 8-bit weights of [channels, depth], as int64. 16 bits hold the sum of 128, and are several times quicker."""
    sums = np.zeros(len(weights), np.int64)
    for start in range(0, weights.shape[1], 128):
        sums += weights[:, start : start + 128].sum(axis=1, dtype=np.int16)
    return sums
