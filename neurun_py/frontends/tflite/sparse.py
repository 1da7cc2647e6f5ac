"""TFLite's sparse format: a tree with one level for each axis, and one for each axis of a block."""

import math
from dataclasses import dataclass

import numpy as np

from neurun_py.ir import Shape
from neurun_py.ir.ops import require


@dataclass(frozen=True)
class Level:
    """A dense level gives each parent `dense_size` children. Otherwise `segments` cut `indices` among the parents."""

    dense_size: int | None
    segments: np.ndarray
    indices: np.ndarray


@dataclass(frozen=True)
class Sparsity:
    traversal_order: tuple[int, ...]  # the axis of each level; those of the block follow those of the tensor
    block_map: tuple[int, ...]  # the tensor's axis for each axis of the block
    levels: tuple[Level, ...]

    def positions(self, shape: Shape, count: int) -> np.ndarray:
        """The flat index in the dense tensor of each of the `count` stored values."""
        positions = np.zeros(1, np.int64)
        for level, (extent, stride) in zip(self.levels, self._extents_and_strides(shape), strict=True):
            if level.dense_size is not None:
                require(level.dense_size == extent, "a dense level does not fit its shape")
                require(positions.size * extent <= 64 * count + (1 << 20), "it has too few values for its levels")
                positions = (positions[:, None] + np.arange(extent) * stride).ravel()
                continue
            children: np.ndarray = np.diff(level.segments.astype(np.int64))
            fits = children.size == positions.size and children.min(initial=0) >= 0
            require(fits and children.sum() == level.indices.size, "its sparse segments do not fit its indices")
            require(((level.indices >= 0) & (level.indices < extent)).all(), "a sparse index is out of range")
            positions = np.repeat(positions, children) + level.indices.astype(np.int64) * stride
        require(positions.size == count, f"its sparse indices need {positions.size} values, but it has {count}")
        return positions

    def _extents_and_strides(self, shape: Shape) -> list[tuple[int, int]]:
        rank, order = len(shape), self.traversal_order
        complete = sorted(order) == list(range(rank + len(self.block_map))) and len(order) == len(self.levels)
        require(complete and set(self.block_map) <= set(range(rank)), "its sparse levels do not fit its shape")
        axes = [(extent, math.prod(shape[axis + 1 :])) for axis, extent in enumerate(shape)]
        for block_axis, axis in enumerate(self.block_map, rank):
            block = self.levels[order.index(block_axis)].dense_size or 0
            extent, stride = axes[axis]
            require(block > 0 and extent % block == 0, "its sparse blocks do not divide its shape")
            axes[axis] = (extent // block, stride * block)
            axes.append((block, stride))
        return [axes[axis] for axis in order]
