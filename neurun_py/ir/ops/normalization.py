"""Normalisations whose statistics come from the input."""

from dataclasses import replace
from typing import Self

from neurun_py.ir.layout import Permutation
from neurun_py.ir.ops.base import (
    AxisBearing,
    Spatial,
    broadcast,
    family,
    operation,
    require,
    require_axes,
    require_extents,
    require_same_dtype,
)
from neurun_py.ir.ops.reduction import AlongAxis
from neurun_py.ir.tensor import TensorType


@family
class Normalization(AxisBearing):
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset` over `axes`. Scale and offset broadcast to `x`."""

    axes: tuple[int, ...]  # ascending
    epsilon: float = 1e-5

    roles = ("Input", "Scale", "Offset")

    def infer(self, *inputs: TensorType) -> TensorType:
        x = inputs[0]
        require_axes(self.axes, x)
        require_same_dtype(*inputs)
        require(x.dtype.kind == "f", "it needs floats")
        require(broadcast(*[tensor.shape for tensor in inputs]) == x.shape, "its scale or offset exceeds its input")
        return x

    def transposed(self, permutation: Permutation) -> Self:
        return replace(self, axes=tuple(sorted(permutation.index(axis) for axis in self.axes)))


@operation
class LayerNorm(Normalization):
    pass


@operation
class InstanceNorm(Normalization):
    pass


@operation
class RMSNorm(Normalization):
    """With a mean of zero, so that the variance is the mean of the squares."""


@operation
class GroupNorm(Spatial):
    """Normalise each image over groups of adjacent channels. Scale and offset have one value a channel."""

    groups: int
    epsilon: float = 1e-5

    roles = ("IFM", "Scale", "Offset")

    def infer(self, *inputs: TensorType) -> TensorType:
        x, scale, offset = inputs
        channels = self.nhwc(x.shape)[3]
        require_same_dtype(*inputs)
        require(x.dtype.kind == "f", "it needs floats")
        require(self.groups > 0 and channels % self.groups == 0, "its groups do not divide its channels")
        require(scale.shape == offset.shape == (channels,), "its scale and offset need one value a channel")
        return x


@operation
class L2Normalization(AlongAxis):
    """`x / max(sqrt(sum of squares), epsilon)`."""

    epsilon: float = 1e-6


@operation
class LRN(AlongAxis):
    """`x / (bias + alpha * sum of squares) ** beta`, summed from `before` places below to `after` above."""

    before: int
    after: int
    bias: float
    alpha: float
    beta: float

    def infer(self, *inputs: TensorType) -> TensorType | list[TensorType]:
        require_extents("window", (self.before, self.after), 0)
        require(inputs[0].dtype.kind == "f", "it needs floats")
        return super().infer(*inputs)
