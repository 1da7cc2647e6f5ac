"""What a caller knows of a model's inputs and outputs."""

from dataclasses import dataclass, field

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Quantization:
    """`real = scale * (stored - zero_point)`, with one pair in all, or one for each index along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None

    @property
    def scale(self) -> float:
        (scale,) = self.scales
        return scale

    @property
    def zero_point(self) -> int:
        (zero_point,) = self.zero_points
        return zero_point


@dataclass(frozen=True)
class TensorSpec:
    """A model's input or output. An open dimension is its name in the file, or None where it has no name."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: np.dtype
    quantization: Quantization | None = None
    # A cache whose operator is told where to write, so that the count of its rows says nothing of the positions.
    is_buffer: bool = field(default=False, repr=False, compare=False)
