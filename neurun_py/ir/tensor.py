"""The type of a tensor."""

import math
from dataclasses import dataclass, replace

import numpy as np

from neurun_py.executable.specs import Quantization, Shape, spelled
from neurun_py.ir.layout import Permutation, permute

BOOL = np.dtype(np.bool_)
INT8 = np.dtype(np.int8)
UINT8 = np.dtype(np.uint8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
COMPLEX64 = np.dtype(np.complex64)


@dataclass(frozen=True, slots=True)
class TensorType:
    """A dense, row-major tensor. The shape is physical. An open dimension in it is a `Dim`, which acts as an int."""

    shape: Shape
    dtype: np.dtype
    quantization: Quantization | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def with_shape(self, shape: Shape) -> "TensorType":
        """The same elements under another shape. A per-channel axis keeps its number: see `reshaped`."""
        return TensorType(shape, self.dtype, self.quantization)

    def transposed(self, permutation: Permutation) -> "TensorType":
        quantization = self.quantization
        if quantization and quantization.axis is not None:
            quantization = replace(quantization, axis=permutation.index(quantization.axis))
        return TensorType(permute(self.shape, permutation), self.dtype, quantization)

    def reshaped(self, shape: Shape) -> "TensorType | None":
        """The type after a reshape, or None where that would split or merge the per-channel axis."""
        quantization = self.quantization
        if not quantization or quantization.axis is None:
            return self.with_shape(shape)
        outer, channels = math.prod(self.shape[: quantization.axis]), self.shape[quantization.axis]
        for axis, extent in enumerate(shape):
            if extent == channels and math.prod(shape[:axis]) == outer:
                return TensorType(shape, self.dtype, replace(quantization, axis=axis))
        return None

    def __str__(self) -> str:
        return spelled(self.shape, self.dtype)
