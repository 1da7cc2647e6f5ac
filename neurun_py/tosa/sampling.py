"""Where TOSA's RESIZE samples an axis, and whether one of our Resizes does the same."""

from typing import NamedTuple

import numpy as np

from neurun_py.ir import ops
from neurun_py.ir.tensor import INT8
from neurun_py.semantics.quantized.resampling import FRACTION_BITS, bilinear_taps
from neurun_py.semantics.resampling import resize_taps

MAX_EXTENT = 16383


class Sampling(NamedTuple):
    """Output `i` lies at the input position `(i * step + offset) / unit`."""

    unit: int
    step: int
    offset: int

    def border(self, extent: int, size: int) -> int:
        return (size - 1) * self.step + self.offset - (extent - 1) * self.unit

    def is_valid(self, extent: int, size: int) -> bool:
        unit, step, offset = self
        return (
            0 < unit <= 2048
            and 0 < step < 16 * unit
            and -unit <= offset < 16 * unit
            and -16 * unit <= self.border(extent, size) < unit
            and max(extent, size) <= MAX_EXTENT
        )

    def neighbours(self, extent: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The pixels before and after each position, and the weight of the latter in parts of `unit`."""
        before, weights = np.divmod(np.arange(size) * self.step + self.offset, self.unit)
        return np.maximum(before, 0), np.minimum(before + 1, extent - 1), weights

    def nearest(self, extent: int, size: int) -> np.ndarray:
        before, after, weights = self.neighbours(extent, size)
        return np.where(2 * weights >= self.unit, after, before)

    def agrees_with(self, op: ops.Resize, axis: int, extent: int) -> bool:
        indices, weights = resize_taps(op, axis, extent)
        if op.mode == "nearest":
            return np.array_equal(indices[:, 0], self.nearest(extent, op.size[axis]))
        if indices.shape[1] != 2:
            return False
        before, after, parts = self.neighbours(extent, op.size[axis])
        positions = indices[:, 0] + (indices[:, 1] - indices[:, 0]) * weights[:, 1].astype(np.float64)
        # Ours are float32, and so a few units in the last place off.
        return np.allclose(positions, before + (after - before) * parts / self.unit, rtol=4e-7, atol=4e-7)


def fixed_point_sampling(op: ops.Resize, axis: int, extent: int) -> Sampling:
    """That of a bilinear Resize of int8, whose positions are whole numbers of parts."""
    indices, weights = bilinear_taps(op, axis, extent, INT8)
    unit = 1 << FRACTION_BITS
    positions = (indices[:, 0] * unit + weights[:, 1]).tolist()
    return Sampling(unit, positions[1] - positions[0] if len(positions) > 1 else unit, positions[0])
