"""Transposes and permutes."""

import numpy as np

from neurun_py.ir import Permutation, Shape
from neurun_py.kernels.rule import Context
from neurun_py.simd import Kernel, Pointer, aligned, parameters


@parameters
class Transpose(Kernel):
    x: Pointer
    y: Pointer
    extents: Pointer
    strides: Pointer
    rank: int
    size: int

    def run(self, worker: int, workers: int) -> None:
        for index in range(self.size):
            rest, source = index, 0
            for axis in range(self.rank - 1, -1, -1):
                source += rest % self.extents[axis] * self.strides[axis]
                rest //= self.extents[axis]
            self.y[index] = self.x[source]


def transpose_kernel(x: Pointer, y: Pointer, shape: Shape, permutation: Permutation, context: Context) -> Kernel:
    """A kernel that writes `x`, of `shape`, transposed to `y`. With the identity it is a copy."""
    strides = [int(np.prod(shape[axis + 1 :])) for axis in permutation]
    extents = [shape[axis] for axis in permutation]
    tables = (aligned(np.array(values, np.int64)) for values in (extents, strides))
    return Transpose(x=x, y=y, extents=next(tables), strides=next(tables), rank=len(shape), size=int(np.prod(shape)))
