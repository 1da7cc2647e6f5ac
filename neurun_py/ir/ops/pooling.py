"""Pooling. Padding takes no part in a window, except as `counted_padding` says."""

from neurun_py.ir.ops.base import (
    NO_CLAMP,
    NO_PADDING,
    Clamp,
    Padding,
    Pair,
    Spatial,
    family,
    operation,
    require,
    require_clamp,
    slide,
)
from neurun_py.ir.tensor import TensorType


@family
class Pooling(Spatial):
    window: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding = NO_PADDING
    clamp: Clamp = NO_CLAMP

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        batch, height, width, channels = self.nhwc(x.shape)
        require(x.dtype.kind in "fiu", "it needs numbers")
        require_clamp(self.clamp)
        size = slide((height, width), self.window, self.stride, self.dilation, self.padding)
        return x.with_shape(self.physical((batch, *size, channels)))


@operation
class MaxPool2D(Pooling):
    pass


@operation
class AveragePool2D(Pooling):
    counted_padding: Padding = NO_PADDING  # the part of `padding`, next to the image, that the divisor counts

    def infer(self, *inputs: TensorType) -> TensorType:
        sides = zip(self.counted_padding, self.padding, strict=True)
        require(all(0 <= counted <= whole for counted, whole in sides), "it counts more padding than it has")
        return super().infer(*inputs)


@operation
class L2Pool2D(Pooling):
    """The root of the mean of the squares."""
