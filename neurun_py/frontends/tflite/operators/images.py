"""Pooling, resizing, and moving pixels between space, depth and batch."""

import math

import numpy as np

from neurun_py.frontends.tflite import scaling
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.slicing import stored_zero
from neurun_py.frontends.tflite.operators.table import converts
from neurun_py.frontends.tflite.operators.windows import (
    is_same_padded,
    padding,
    require_image,
    stride_of,
    without_places,
)
from neurun_py.ir import Operand, Quantization, Shape, TensorType, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import INT32
from neurun_py.semantics.elementwise import round_away

_POOLS: dict[str, type[ops.Pooling]] = {
    "AVERAGE_POOL_2D": ops.AveragePool2D,
    "L2_POOL_2D": ops.L2Pool2D,
    "MAX_POOL_2D": ops.MaxPool2D,
}


def _rounded_as_quantized(site: Site, op: ops.Op) -> Operand:
    """TFLite averages small integers in the same way whether or not they have a scale, as raw pixels do not."""
    x = site.input()
    if x.quantization or x.dtype.kind not in "iu" or x.dtype.itemsize > 2:
        return site.result(op, x)
    relabel, unit = ops.Cast(dtype=x.dtype), TensorType((), x.dtype, Quantization((1.0,), (0,)))
    return site.result(relabel, site.add(op, site.add(relabel, x, like=unit, implied=True)))


@converts(*_POOLS)
def pool(site: Site) -> Operand:
    x, window, stride = site.input(), (site.option("filterHeight"), site.option("filterWidth")), stride_of(site)
    require_image(x)
    if empty := without_places(site, x, x.shape[3], window, stride):
        return empty
    sides = padding(is_same_padded(site), x.shape[1:3], window, stride)
    op = _POOLS[site.operator.kind](window=window, stride=stride, padding=sides, clamp=scaling.fused_clamp(site))
    return _rounded_as_quantized(site, op)


@converts("RESIZE_BILINEAR")
def resize_bilinear(site: Site) -> Operand:
    height, width = site.sizes(1, 2)
    aligned, centred = site.option("alignCorners"), site.option("halfPixelCenters")
    require(not (aligned and centred), "it has both aligned corners and half-pixel centres")
    coordinates: ops.Coordinates = "align_corners" if aligned else "half_pixel" if centred else "asymmetric"
    return _rounded_as_quantized(site, ops.Resize(size=(height, width), mode="linear", coordinates=coordinates))


@converts("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(site: Site) -> Operand:
    height, width = site.sizes(1, 2)
    aligned, centred = site.option("alignCorners"), site.option("halfPixelCenters")
    if aligned and centred:
        return _nearest_by_gathering(site, (height, width))
    op = ops.Resize(
        size=(height, width),
        mode="nearest",
        coordinates="align_corners" if aligned else "tf_half_pixel_for_nn" if centred else "asymmetric",
        nearest_rounding="round_prefer_ceil" if aligned else "floor",
    )
    return site.result(op, site.input())


def _nearest_by_gathering(site: Site, size: ops.Pair) -> Operand:
    """Aligned corners give the step, and half-pixel centres the offset. No other format has that mix."""
    x = site.input()
    require_image(x)
    ops.require_extents("size", size, 1)
    for axis, count in enumerate(map(int, size), 1):
        extent = int(x.shape[axis])
        step = np.float32((extent - 1) / (count - 1) if count > 1 else extent)
        picks = np.minimum(round_away((np.arange(count, dtype=np.float32) + 0.5) * step), extent - 1)
        x = site.result(ops.Gather(axis=axis), x, site.constant(picks, INT32))
    return x


@converts("DEPTH_TO_SPACE")
def depth_to_space(site: Site) -> Operand:
    return site.result(ops.DepthToSpace(block=site.option("blockSize")), site.input())


@converts("SPACE_TO_DEPTH")
def space_to_depth(site: Site) -> Operand:
    return site.result(ops.SpaceToDepth(block=site.option("blockSize")), site.input())


def _blocks_and_margins(site: Site) -> tuple[Shape, tuple[tuple[int, int], ...]]:
    """The block, which spans the axes between batch and depth, and the padding or crop of every axis."""
    block = site.integers(1)
    require(len(block) == site.input().type.rank - 2 and min(block, default=0) > 0, "its block does not fit its input")
    margins = site.sizes(2, 2 * len(block))
    return block, ((0, 0), *zip(margins[::2], margins[1::2], strict=True), (0, 0))


@converts("SPACE_TO_BATCH_ND")
def space_to_batch(site: Site) -> Operand:
    block, pads = _blocks_and_margins(site)
    padded = site.result(ops.Pad(pads=pads, value=stored_zero(site)), site.input())
    batch, *image, depth = padded.shape
    require(all(n % step == 0 for n, step in zip(image, block, strict=True)), "its block does not divide its image")
    coarse = [n // step for n, step in zip(image, block, strict=True)]
    split = (batch, *[n for pair in zip(coarse, block, strict=True) for n in pair], depth)
    last = len(split) - 1
    order = (*range(2, last, 2), 0, *range(1, last, 2), last)
    moved = site.add(ops.Transpose(permutation=order), site.reshape(padded, split))
    return site.reshape(moved, (batch * math.prod(block), *coarse, depth))


@converts("BATCH_TO_SPACE_ND")
def batch_to_space(site: Site) -> Operand:
    block, crops = _blocks_and_margins(site)
    batches, *coarse, depth = site.input().shape
    batch, left_over = divmod(batches, math.prod(block))
    require(not left_over, "its block does not divide its batch")
    axes = len(block)
    order = (axes, *[n for axis in range(axes) for n in (axes + 1 + axis, axis)], 2 * axes + 1)
    moved = site.add(ops.Transpose(permutation=order), site.reshape(site.input(), (*block, batch, *coarse, depth)))
    whole = (batch, *[n * step for n, step in zip(coarse, block, strict=True)], depth)
    sizes = tuple(n - sum(crop) for n, crop in zip(whole, crops, strict=True))
    op = ops.Slice(starts=tuple(crop[0] for crop in crops), sizes=sizes, steps=(1,) * len(whole))
    return site.result(op, site.reshape(moved, whole))
