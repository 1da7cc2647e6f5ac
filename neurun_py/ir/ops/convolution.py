"""Convolutions. Weights keep the order given here in every layout; backends pack them at load."""

from neurun_py.executable import limits
from neurun_py.ir.ops.base import (
    NO_CLAMP,
    NO_PADDING,
    Clamp,
    InvalidOperation,
    Padding,
    Pair,
    Spatial,
    family,
    operation,
    pinned,
    product_type,
    require,
    require_bias,
    require_clamp,
    require_extents,
    slide,
)
from neurun_py.ir.quantization import Rescale
from neurun_py.ir.tensor import TensorType


@family
class Convolution(Spatial):
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding = NO_PADDING
    clamp: Clamp = NO_CLAMP
    rescale: Rescale | None = None

    roles = ("IFM", "Kernel", "Bias")
    channel_axis = 0  # of the weights' output channels

    def infer(self, *inputs: TensorType) -> TensorType:
        x, weights, bias = inputs
        batch, height, width, depth = self.nhwc(x.shape)
        require(weights.rank == 4 and weights.size, "its weights are not 4-D, or are empty")
        weights, depth = pinned(weights), int(depth)
        if not depth or not self.takes(weights, depth):
            raise InvalidOperation(f"its weights {weights} do not fit an input of {depth} channels")
        channels = weights.shape[self.channel_axis]
        require_bias(bias, x, weights, channels, self.channel_axis)
        require_clamp(self.clamp)
        size = self.output_size((height, width), (weights.shape[1], weights.shape[2]))
        return product_type(self.physical((batch, *size, channels)), x, weights, self.rescale, channels)

    def takes(self, weights: TensorType, depth: int) -> bool:
        raise NotImplementedError

    def output_size(self, image: Pair, window: Pair) -> Pair:
        return slide(image, window, self.stride, self.dilation, self.padding)


@family
class GroupedConvolution(Convolution):
    """Weights are [output channels, height, width, input channels / groups]."""

    groups: int = 1

    def takes(self, weights: TensorType, depth: int) -> bool:
        return self.groups > 0 and weights.shape[3] * self.groups == depth and weights.shape[0] % self.groups == 0


@operation
class Conv2D(GroupedConvolution):
    pass


@operation
class DepthwiseConv2D(Convolution):
    """Weights are [1, height, width, channels * multiplier]. Output channel `c` reads input `c // multiplier`."""

    channel_axis = 3

    def takes(self, weights: TensorType, depth: int) -> bool:
        return weights.shape[0] == 1 and weights.shape[3] % depth == 0


@operation
class TransposeConv2D(GroupedConvolution):
    """Input row `i` and tap `k` add to output row `i * stride + k * dilation - top`.

    So padding crops the full result, and negative padding extends it with rows that hold the bias alone.
    """

    def output_size(self, image: Pair, window: Pair) -> Pair:
        require_extents("stride and dilation", (*self.stride, *self.dilation), 1)
        require_extents("padding", self.padding, -limits.WINDOW_EXTENT)
        height, width = (
            (image[axis] - 1) * self.stride[axis]
            + (window[axis] - 1) * self.dilation[axis]
            + 1
            - sum(self.padding[2 * axis : 2 * axis + 2])
            for axis in (0, 1)
        )
        require(all(extent > 0 for extent in (height, width, *image)), "its padding leaves no output")
        return height, width
