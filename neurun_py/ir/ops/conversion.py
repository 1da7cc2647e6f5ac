"""Elementwise changes of type or scale. Scales and zero points are those of the operands."""

import math
from dataclasses import replace
from typing import Literal, Self

import numpy as np

from neurun_py.ir.layout import Permutation
from neurun_py.ir.ops.base import AxisBearing, Elementwise, OrderSensitive, family, operation, require, require_axes
from neurun_py.ir.quantization import Rescale, Rounding
from neurun_py.ir.tensor import FLOAT32, UINT8, TensorType


@family
class Conversion(Elementwise):
    dtype: np.dtype

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].shape, self.dtype)


@operation
class Cast(Conversion):
    """Stored values convert as in numpy's `astype`.

    With `saturate`, a float that an integer cannot hold gives the nearest that it can, and NaN gives the largest.
    """

    saturate: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        to_integers = inputs[0].dtype.kind == "f" and self.dtype.kind in "iu"
        require(to_integers or not self.saturate, "it saturates only from floats to integers")
        return super().infer(*inputs)


@operation
class BitCast(Conversion):
    """The same bits, as another type of the same width."""

    def infer(self, *inputs: TensorType) -> TensorType:
        source = inputs[0].dtype
        require(source.kind in "fiu" and self.dtype.kind in "fiu", "it takes and gives integers and floats")
        require(source.itemsize == self.dtype.itemsize, f"{source} and {self.dtype} differ in width")
        return super().infer(*inputs)


@operation
class Quantize(Conversion):
    """`round(x / scale) + zero_point`, saturated, with an IEEE division."""

    rounding: Rounding = Rounding.FLOAT_AWAY

    def infer(self, *inputs: TensorType) -> TensorType:
        require(inputs[0].dtype.kind == "f" and self.dtype.kind in "iu", "it must turn floats into integers")
        return super().infer(*inputs)


@operation
class Dequantize(Conversion):
    dtype: np.dtype = FLOAT32

    def infer(self, *inputs: TensorType) -> TensorType:
        require(inputs[0].quantization and self.dtype.kind == "f", "it must turn quantised integers into floats")
        return super().infer(*inputs)


@operation
class Requantize(Conversion):
    """`rescale(x - input zero point) + output zero point`, saturated. A plain integer has the zero point 0."""

    rescale: Rescale

    def infer(self, *inputs: TensorType) -> TensorType:
        require(inputs[0].dtype.kind in "iu" and self.dtype.kind in "iu", "it takes and gives integers")
        require(len(self.rescale.multipliers) == 1, "it takes one scale")
        return super().infer(*inputs)


@operation
class Lookup(Conversion):
    """An 8-bit input picks from 256 entries, which begin at the least value of its type."""

    table: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        require(inputs[0].dtype.kind in "iu" and inputs[0].dtype.itemsize == 1, "it needs an 8-bit input")
        require(len(self.table) == 256, "its table does not have 256 entries")
        return super().infer(*inputs)


@operation
class FakeQuant(Elementwise):
    """Floats, rounded to the levels that `bits` bits give between `low` and `high`."""

    low: float
    high: float
    bits: int = 8
    narrow_range: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        require(inputs[0].dtype == FLOAT32, "it needs float32")
        require(-math.inf < self.low < self.high < math.inf and 2 <= self.bits <= 16, "its range is not valid")
        return inputs[0]


@operation
class DynamicQuantize(OrderSensitive):
    """Quantise to uint8 over the input's own range. The outputs are the values, the scale and the zero point."""

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        require(inputs[0].dtype == FLOAT32, "it needs float32")
        return [TensorType(inputs[0].shape, UINT8), TensorType((), FLOAT32), TensorType((), UINT8)]


# How floats are rounded to 8 bits over their own range. TFLite has the first two, in which ties go away from zero.
# "unsigned" is the way of DynamicQuantize.
Levels = Literal["symmetric", "asymmetric", "unsigned"]


@operation
class QuantizeItems(AxisBearing):
    """Round each item along `axis` to 8 bits over its own range.

    The outputs are the levels less their zero point, as floats, and the scales, whose other axes are 1.
    """

    levels: Levels = "symmetric"
    axis: int = 0

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        (x,) = inputs
        require(x.dtype == FLOAT32, "it needs float32")
        require_axes([self.axis], x)
        return [x, x.with_shape(tuple(extent if axis == self.axis else 1 for axis, extent in enumerate(x.shape)))]

    def transposed(self, permutation: Permutation) -> Self:
        return replace(self, axis=permutation.index(self.axis))
