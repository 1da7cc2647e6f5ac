"""Operations that change an image's resolution."""

import math
from typing import Literal

from neurun_py.executable.limits import RESIZE_EXTENT
from neurun_py.ir.ops.base import Pair, Spatial, operation, require, require_extents
from neurun_py.ir.tensor import TensorType

Coordinates = Literal[
    "asymmetric", "align_corners", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"
]
NearestRounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


@operation
class Resize(Spatial):
    size: Pair
    mode: Literal["nearest", "linear", "cubic"]
    coordinates: Coordinates = "asymmetric"
    nearest_rounding: NearestRounding = "floor"
    scales: tuple[float, float] | None = None  # output over input, where the file gives them instead of a size
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    # TFLite multiplies a position by input / output and ONNX divides it by output / input: floats tell them apart.
    arithmetic: Literal["tflite", "onnx"] = "tflite"

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        batch, height, width, channels = self.nhwc(x.shape)
        require_extents("size", (*self.size, height, width), 1, RESIZE_EXTENT)
        require(all(0 < scale < math.inf for scale in self.scales or ()), "its scales are not positive and finite")
        return x.with_shape(self.physical((batch, *self.size, channels)))


@operation
class DepthToSpace(Spatial):
    """Channels split as (row, column, channel), or with `channel_major` as (channel, row, column)."""

    block: int
    channel_major: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        batch, height, width, channels = self.nhwc(x.shape)
        block = self.block
        require(block > 0 and channels % block**2 == 0, f"{channels} channels do not divide into blocks of {block}")
        return x.with_shape(self.physical((batch, height * block, width * block, channels // block**2)))


@operation
class SpaceToDepth(Spatial):
    """The inverse of DepthToSpace."""

    block: int
    channel_major: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        batch, height, width, channels = self.nhwc(x.shape)
        block = self.block
        require(block > 0 and height % block == width % block == 0, f"the image does not divide into blocks of {block}")
        return x.with_shape(self.physical((batch, height // block, width // block, channels * block**2)))
