"""What all operations share, and the four kinds of layout behaviour."""

import math
from collections.abc import Sequence
from typing import ClassVar, Self, TypeVar, dataclass_transform

from neurun_py.executable import limits
from neurun_py.ir.layout import Layout, Permutation, permute
from neurun_py.ir.quantization import Rescale
from neurun_py.ir.records import is_ours, with_shared_methods
from neurun_py.ir.symbolic import deciding, equal
from neurun_py.ir.tensor import INT32, Shape, TensorType

Pair = tuple[int, int]  # height, width
Padding = tuple[int, int, int, int]  # top, bottom, left, right
# A fused activation's bounds, in the output's stored values: whole numbers where the output is quantised.
Clamp = tuple[float, float]

NO_PADDING: Padding = (0, 0, 0, 0)
NO_CLAMP: Clamp = (-math.inf, math.inf)

OPERATIONS: dict[str, type["Op"]] = {}
_Declared = TypeVar("_Declared", bound="Op")


class InvalidOperation(Exception):
    """Attributes or operands that do not fit an operation. Whoever catches it names the file and the node."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidOperation(problem)


class Op:
    """An operation and its attributes. Axes are never negative, and no input is optional."""

    name: ClassVar[str]
    roles: ClassVar[tuple[str, ...]] = ("Input",)  # one for each input, as the LIR names them
    variadic: ClassVar[bool] = False  # the last role may repeat
    result_role: ClassVar[str] = "Output"

    def result_types(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        """Check attributes and inputs, and infer the outputs. An importer may give these another quantisation."""
        count = len(self.roles)
        if len(inputs) != count and not (self.variadic and len(inputs) > count):
            raise InvalidOperation(f"it takes {count} inputs, but has {len(inputs)}")
        try:
            results = self.infer(*inputs)
        except InvalidOperation:
            with deciding():  # two open dimensions may have to be equal
                results = self.infer(*inputs)
        return [results] if isinstance(results, TensorType) else list(results)

    def infer(self, *inputs: TensorType) -> TensorType | Sequence[TensorType]:
        raise NotImplementedError


@dataclass_transform(frozen_default=True, kw_only_default=True)
def family(cls: type[_Declared]) -> type[_Declared]:
    """Declare attributes that several operations share."""
    return with_shared_methods(cls, frozen=True)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def operation(cls: type[_Declared]) -> type[_Declared]:
    """Declare an operation. Its class name is what configs and the LIR call it."""
    cls.name = cls.__name__
    # Building a dataclass is slow, and most operations add no attribute to their family.
    OPERATIONS[cls.name] = declared = family(cls) if cls.__annotations__ or not is_ours(cls) else cls
    return declared


@family
class Spatial(Op):
    """Its first input and its output are images in `layout`. Any other input keeps the order as written."""

    layout: Layout = Layout.NHWC

    roles: ClassVar[tuple[str, ...]] = ("IFM",)
    result_role = "OFM"

    def nhwc(self, shape: Shape) -> Shape:
        """An image's (batch, height, width, channels), whatever the layout."""
        if len(shape) != 4:
            raise InvalidOperation(f"it needs a 4-D input, but has {list(shape)}")
        return permute(shape, self.layout.to_nhwc)

    def physical(self, nhwc: Shape) -> Shape:
        return permute(nhwc, self.layout.from_nhwc)


@family
class Elementwise(Op):
    """Inputs broadcast as in numpy. It commutes with any transpose of inputs expanded to one rank."""


@family
class AxisBearing(Op):
    """It commutes with any transpose of inputs expanded to one rank, once its axes are remapped."""

    def transposed(self, permutation: Permutation) -> Self:
        """The operation that does the same to inputs transposed by `permutation`."""
        raise NotImplementedError

    def result_permutation(self, permutation: Permutation) -> Permutation:
        """How the outputs of `transposed(permutation)` are transposed. It differs where the rank drops."""
        return permutation


@family
class OrderSensitive(Op):
    """It needs its inputs in the order as written."""


def broadcast(*shapes: Shape) -> Shape:
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if result[axis] is extent or (type(extent) is int and extent == 1):
                continue
            if type(result[axis]) is int and result[axis] == 1:
                result[axis] = extent
            elif not equal(result[axis], extent) and extent != 1:
                if result[axis] != 1:
                    raise InvalidOperation(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
                result[axis] = extent
    return tuple(result)


def require_axes(axes: Sequence[int], tensor: TensorType) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < tensor.rank for axis in axes):
        raise InvalidOperation(f"axes {list(axes)} do not fit {tensor}")


def require_same_dtype(*tensors: TensorType) -> None:
    for tensor in tensors:
        if tensor.dtype != tensors[0].dtype:
            raise InvalidOperation(f"its inputs differ in type: {', '.join(map(str, tensors))}")


def require_clamp(clamp: Clamp) -> None:
    require(clamp[0] <= clamp[1], "its activation's lower bound is above the upper")


def require_extents(name: str, values: Sequence[int], least: int, most: int = limits.WINDOW_EXTENT) -> None:
    if not all(least <= value <= most for value in values):
        raise InvalidOperation(f"its {name} {list(values)} is outside {least} to {most}")


def slide(image: Pair, window: Pair, stride: Pair, dilation: Pair, padding: Padding) -> Pair:
    """The number of places that a window takes on a padded image."""
    for name, values in (("window", window), ("stride", stride), ("dilation", dilation)):
        require_extents(name, values, 1)
    require_extents("padding", padding, 0)
    height, width = (
        (image[axis] + sum(padding[2 * axis : 2 * axis + 2]) - (window[axis] - 1) * dilation[axis] - 1) // stride[axis]
        + 1
        for axis in (0, 1)
    )
    if any(extent < 1 for extent in (height, width, *image)):
        raise InvalidOperation(f"its window {list(window)} does not fit the padded image {list(image)}")
    return height, width


def product_type(
    shape: Shape, x: TensorType, weights: TensorType, rescale: Rescale | None, channels: int
) -> TensorType:
    """The result of summing products of `x` and `weights`.

    Floats give floats, and quantised weights then count as their real values (a hybrid model). Integers less
    their zero points give a 32-bit total, which `rescale`, where there is one, brings to the output's scale.
    """
    if x.dtype.kind == "f":
        require(weights.dtype == x.dtype or weights.quantization, "its weights differ in type from its input")
        require(rescale is None, "it rescales floats")
        return TensorType(shape, x.dtype)
    require(x.dtype.kind in "iu" and weights.dtype.kind in "iu", "its inputs are neither all floats nor all integers")
    require(not x.quantization or x.quantization.axis is None, "its input is quantised per channel")
    if rescale is None:
        return TensorType(shape, INT32 if x.dtype.itemsize < 4 else x.dtype)
    require(len(rescale.multipliers) == len(rescale.shifts) in (1, channels), "it has a wrong count of scales")
    return x.with_shape(shape)


def pinned(weights: TensorType) -> TensorType:
    """Kernels pack weights for one shape, so an open dimension of computed ones is kept to its present size."""
    return weights.with_shape(tuple(map(int, weights.shape)))


def require_bias(bias: TensorType, x: TensorType, weights: TensorType, channels: int, channel_axis: int) -> None:
    if bias.shape != (channels,):
        raise InvalidOperation(f"its bias is {bias}, but it has {channels} output channels")
    fits = bias.dtype == x.dtype if x.dtype.kind == "f" else bias.dtype.kind == "i" and bias.dtype.itemsize >= 4
    require(fits, "its bias does not suit the type of its input")
    if weights.quantization:
        require(weights.quantization.axis in (None, channel_axis), "its weights are quantised along a wrong axis")
