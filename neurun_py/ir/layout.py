"""Layouts and permutations. Permutations follow numpy: result axis `i` is source axis `permutation[i]`."""

from collections.abc import Sequence
from enum import StrEnum
from typing import TypeVar

Permutation = tuple[int, ...]
Item = TypeVar("Item")

NHWC_TO_NCHW: Permutation = (0, 3, 1, 2)
NCHW_TO_NHWC: Permutation = (0, 2, 3, 1)


class Layout(StrEnum):
    NHWC = "NHWC"
    NCHW = "NCHW"

    @property
    def from_nhwc(self) -> Permutation:
        return NHWC_TO_NCHW if self is Layout.NCHW else identity(4)

    @property
    def to_nhwc(self) -> Permutation:
        return NCHW_TO_NHWC if self is Layout.NCHW else identity(4)


def identity(rank: int) -> Permutation:
    return tuple(range(rank))


def permute(items: Sequence[Item], permutation: Permutation) -> tuple[Item, ...]:
    return tuple([items[axis] for axis in permutation])


def inverse(permutation: Permutation) -> Permutation:
    return tuple([permutation.index(axis) for axis in range(len(permutation))])


def compose(first: Permutation, then: Permutation) -> Permutation:
    return permute(first, then)


def moves_data(shape: Sequence[int], permutation: Permutation) -> bool:
    """False where all dimensions above 1 keep their order, so that the transpose is a reshape."""
    order = [axis for axis in permutation if shape[axis] != 1]
    return order != sorted(order)
