"""What a caller knows of a model's inputs and outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from neurun_py.executable import limits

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
    # For a cache that slides, the rows that it gets if it starts empty.
    window_room: int = field(default=0, repr=False, compare=False)


def spelled(shape: Sequence[int], dtype: np.dtype) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def shape_problem(shape: Sequence[int], dtype: np.dtype) -> str | None:
    """Why no tensor can have this shape, if none can."""
    if len(shape) > limits.RANK:
        return f"rank {len(shape)} is above the limit of {limits.RANK}"
    if any(extent < 0 for extent in shape):
        return f"its shape {list(shape)} has a negative dimension"
    if math.prod(filter(None, shape)) * dtype.itemsize > limits.TENSOR_BYTES:
        return f"{spelled(shape, dtype)} is larger than the limit of {limits.TENSOR_BYTES} bytes"
    return None
