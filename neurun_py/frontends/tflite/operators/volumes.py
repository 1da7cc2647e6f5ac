"""Convolutions in three dimensions."""

from dataclasses import replace

from neurun_py.frontends.tflite import scaling
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.products import bias_of
from neurun_py.frontends.tflite.operators.table import converts
from neurun_py.frontends.tflite.operators.windows import is_same_padded, same_padding
from neurun_py.frontends.windows import Axis, convolve_volume, transpose_convolve_volume
from neurun_py.ir import Operand, Shape, ops
from neurun_py.ir.ops import require, require_extents
from neurun_py.ir.tensor import FLOAT32


def _operands(site: Site, position: int) -> tuple[Operand, Operand]:
    x, weights = site.input(position), site.input(1)
    require(all(each.type.rank == 5 and each.dtype == FLOAT32 for each in (x, weights)), "it needs 5-D float32")
    require(weights.type.size, "its weights are empty")
    return x, weights


def _axes(site: Site, volume: Shape, window: Shape) -> list[Axis]:
    axes = []
    strides = [site.option(name) for name in ("strideD", "strideH", "strideW")]
    dilations = [site.option(name, 1) for name in ("dilationDFactor", "dilationHFactor", "dilationWFactor")]
    for extent, size, stride, dilation in zip(volume, window, strides, dilations, strict=True):
        require_extents("stride and dilation", (stride, dilation), 1)
        sides = same_padding(extent, size, stride, dilation) if is_same_padded(site) else (0, 0)
        axes.append(Axis(size, stride, dilation, *sides))
    return axes


def _activated(site: Site, y: Operand) -> Operand:
    low, high = clamp = scaling.fused_clamp(site)
    return y if clamp == ops.NO_CLAMP else site.result(ops.Clip(low=low, high=high), y)


@converts("CONV_3D")
def convolution(site: Site) -> Operand:
    (x, weights), node = _operands(site, 0), site.emitter
    kernel, axes = node.transpose(weights, (4, 0, 1, 2, 3)), _axes(site, x.shape[1:4], weights.shape[:3])
    return _activated(site, convolve_volume(node, x, kernel, bias_of(site, 2, x, kernel.shape[0]), axes))


@converts("CONV_3D_TRANSPOSE")
def transpose_convolution(site: Site) -> Operand:
    """It starts where the convolution from its result to its input would, and is cut or extended to that result."""
    (x, weights), node, size = _operands(site, 2), site.emitter, site.sizes(0, 5)[1:4]
    axes = [
        replace(axis, after=axis.after + axis.covered(places) - extent)
        for axis, places, extent in zip(_axes(site, size, weights.shape[:3]), x.shape[1:4], size, strict=True)
    ]
    kernel = node.transpose(weights, (3, 0, 1, 2, 4))
    return _activated(site, transpose_convolve_volume(node, x, kernel, bias_of(site, 3, x, kernel.shape[0]), axes))
