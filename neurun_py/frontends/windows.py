"""Sliding windows, and convolutions of volumes as those of their slices. Volumes have their channels last."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from neurun_py.frontends.emitter import Emitter
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span, ceil_div
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import larger
from neurun_py.ir.tensor import INT32

# With fewer channels, one convolution of the slices side by side is faster than a sum of one for each slice.
_LEAST_SUMMED_CHANNELS = 16
_MOST_PHASES = 1024


@dataclass(frozen=True, slots=True)
class Axis:
    """How a window slides along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def places(self, extent: int) -> int:
        return (extent + self.before + self.after - self.span) // self.stride + 1

    def covered(self, places: int) -> int:
        """The extent that so many places cover, less the padding."""
        return (places - 1) * self.stride + self.span - self.before - self.after

    def coordinates(self, node: Emitter, places: int) -> Operand:
        """[places, taps], counted from the start of the padding."""
        corners = node.emit(ops.Mul(), node.positions((places, 1), 0, INT32), self.stride)
        taps = node.emit(ops.Mul(), node.positions((self.size,), 0, INT32), self.dilation)
        return node.emit(ops.Add(), corners, taps)


def geometry(axes: Sequence[Axis]) -> dict[str, Any]:
    """The attributes that the IR's convolutions and pools have in common."""
    rows, columns = [Axis(), *axes][-2:]
    return {
        "stride": (rows.stride, columns.stride),
        "dilation": (rows.dilation, columns.dilation),
        "padding": (rows.before, rows.after, columns.before, columns.after),
    }


def convolve_volume(
    node: Emitter, x: Operand, weights: Operand, bias: Operand, axes: Sequence[Axis], groups: int = 1
) -> Operand:
    """The weights are [output channels, depth, height, width, input channels / groups]."""
    deep, *plane = axes
    count = deep.places(x.shape[1])
    require(count > 0, "its window is deeper than its input")
    x = _padded(node, x, deep.before, deep.after)
    taps = {tap: Span(tap * deep.dilation, count, deep.stride) for tap in range(deep.size)}
    return _across_slices(node, ops.Conv2D(groups=groups, **geometry(plane)), x, weights, bias, taps)


def transpose_convolve_volume(
    node: Emitter, x: Operand, weights: Operand, bias: Operand, axes: Sequence[Axis], groups: int = 1
) -> Operand:
    """The weights are those of `convolve_volume`, and padding crops the result as in TransposeConv2D.

    The slices of the result that lie a stride apart are a phase. Each phase takes its own taps of the weights.
    """
    deep, *plane = axes
    op, depth = ops.TransposeConv2D(groups=groups, **geometry(plane)), x.shape[1]
    size = deep.covered(depth)
    require(size > 0, "its padding leaves no output")
    if deep.stride > _MOST_PHASES:
        raise Unsupported(f"a stride of more than {_MOST_PHASES} along the depth")
    count = ceil_div(size, deep.stride)
    shifts: list[dict[int, int]] = [{} for _ in range(deep.stride)]
    for tap in range(deep.size):
        steps, phase = divmod(tap * deep.dilation - deep.before, deep.stride)
        shifts[phase][tap] = -steps
    every_shift = [shift for taps in shifts for shift in taps.values()]
    before = max(-min(every_shift), 0)
    x = _padded(node, x, before, larger(max(every_shift) + count - depth, 0))
    phases = [
        _across_slices(node, op, x, weights, bias, {tap: Span(before + shift, count) for tap, shift in taps.items()})
        if taps
        else None
        for taps in shifts
    ]
    shape = next(filter(None, phases)).shape
    woven = node.stack([phase or node.expand(bias, shape) for phase in phases], 2)
    return node.slice(node.reshape(woven, (shape[0], count * deep.stride, *shape[2:])), {1: Span(0, size)})


def _padded(node: Emitter, x: Operand, before: int, after: int) -> Operand:
    return node.emit(ops.Pad(pads=((0, 0), (before, after), *[(0, 0)] * 3)), x) if before or after else x


def _across_slices(
    node: Emitter, op: ops.GroupedConvolution, x: Operand, weights: Operand, bias: Operand, taps: dict[int, Span]
) -> Operand:
    """The sum, over some taps along the depth, of a 2-D convolution of the slices that each tap reads."""
    batch, _, height, width, channels = x.shape
    count = next(iter(taps.values())).size
    images = [
        node.reshape(node.slice(x, {1: span}), (batch * count, height, width, channels)) for span in taps.values()
    ]
    kernels = [node.pick(weights, 1, tap) for tap in taps]
    layer: ops.Convolution = op
    if op.groups == 1 and channels < _LEAST_SUMMED_CHANNELS:
        images, kernels = [node.concat(images, 3)], [node.concat(kernels, 3)]
    elif isinstance(op, ops.Conv2D) and op.groups == channels:
        layer = ops.DepthwiseConv2D(stride=op.stride, dilation=op.dilation, padding=op.padding)
        kernels = [node.transpose(kernel, (3, 1, 2, 0)) for kernel in kernels]
    biases = [bias, *[node.full(bias.shape, 0, bias.dtype)] * (len(images) - 1)]
    terms = [node.emit(layer, *inputs) for inputs in zip(images, kernels, biases, strict=True)]
    total = functools.reduce(functools.partial(node.emit, ops.Add()), terms)
    return node.reshape(total, (batch, count, *total.shape[1:]))
