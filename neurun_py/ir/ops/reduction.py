"""Operations along axes: reductions, softmax, running sums and ranking."""

import math
from dataclasses import replace
from typing import Self

import numpy as np

from neurun_py.ir.layout import Permutation
from neurun_py.ir.ops.base import AxisBearing, InvalidOperation, family, operation, require, require_axes
from neurun_py.ir.quantization import Rescale
from neurun_py.ir.tensor import INT64, TensorType


@family
class Reduction(AxisBearing):
    axes: tuple[int, ...]  # ascending
    keep_dims: bool = False

    kinds = "bfiu"  # numpy's letters for the types that it takes

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        if x.dtype.kind not in self.kinds:
            raise InvalidOperation(f"it does not take {x.dtype}")
        require_axes(self.axes, x)
        if self.keep_dims:
            return x.with_shape(tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape)))
        return x.with_shape(tuple(n for axis, n in enumerate(x.shape) if axis not in self.axes))

    def transposed(self, permutation: Permutation) -> Self:
        return replace(self, axes=tuple(sorted(permutation.index(axis) for axis in self.axes)))

    def result_permutation(self, permutation: Permutation) -> Permutation:
        if self.keep_dims:
            return permutation
        kept = [axis for axis in permutation if axis not in self.axes]
        return tuple(sorted(kept).index(axis) for axis in kept)


@family
class Summation(Reduction):
    """On quantised inputs, `rescale` takes the sum of the inputs less their zero point to the output."""

    rescale: Rescale | None = None

    kinds = "fiu"


@operation
class Mean(Summation):
    pass


@operation
class ReduceSum(Summation):
    pass


@operation
class ReduceMax(Reduction):
    pass


@operation
class ReduceMin(Reduction):
    pass


@operation
class ReduceProd(Reduction):
    pass


@operation
class ReduceAny(Reduction):
    kinds = "b"


@operation
class ReduceAll(Reduction):
    kinds = "b"


@family
class ArgReduction(Reduction):
    """The index of the first extreme along one axis, or with `last` of the last."""

    dtype: np.dtype = INT64
    last: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        shape = super().infer(*inputs).shape
        require(len(self.axes) == 1 and inputs[0].shape[self.axes[0]], "it needs one axis that is not empty")
        require(self.dtype.kind == "i" and self.dtype.itemsize >= 4, "its indices are neither int32 nor int64")
        return TensorType(shape, self.dtype)


@operation
class ArgMax(ArgReduction):
    pass


@operation
class ArgMin(ArgReduction):
    pass


@family
class AlongAxis(AxisBearing):
    axis: int

    def infer(self, *inputs: TensorType) -> TensorType | list[TensorType]:
        require_axes([self.axis], inputs[0])
        return inputs[0]

    def transposed(self, permutation: Permutation) -> Self:
        return replace(self, axis=permutation.index(self.axis))


def _require_real(x: TensorType, axis: int) -> None:
    require_axes([axis], x)
    require(x.dtype.kind == "f" or x.quantization, "it needs floats or quantised integers")


@operation
class Softmax(AlongAxis):
    beta: float = 1.0
    dtype: np.dtype | None = None  # of a quantised output, where that is not the input's

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        _require_real(x, self.axis)
        require(math.isfinite(self.beta), "its beta is not finite")
        if self.dtype is None:
            return x
        require(x.quantization and self.dtype.kind in "iu", "only a quantised softmax changes its type")
        return TensorType(x.shape, self.dtype)


@operation
class LogSoftmax(AlongAxis):
    def infer(self, *inputs: TensorType) -> TensorType:
        _require_real(inputs[0], self.axis)
        return inputs[0]


@operation
class CumSum(AlongAxis):
    exclusive: bool = False
    reverse: bool = False

    def infer(self, *inputs: TensorType) -> TensorType | list[TensorType]:
        require(inputs[0].dtype.kind in "fiu", "it needs numbers")
        return super().infer(*inputs)


@operation
class TopK(AlongAxis):
    """The `k` extreme values, sorted, and their indices. Among equals the lower index comes first."""

    k: int
    largest: bool = True
    index_dtype: np.dtype = INT64

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        (x,) = inputs
        require_axes([self.axis], x)
        require(x.dtype.kind in "fiu" and self.index_dtype.kind == "i", "it needs numbers, and gives integer indices")
        require(0 <= self.k <= x.shape[self.axis], f"it cannot take {self.k} of {x.shape[self.axis]} values")
        shape = (*x.shape[: self.axis], self.k, *x.shape[self.axis + 1 :])
        return [x.with_shape(shape), TensorType(shape, self.index_dtype)]
