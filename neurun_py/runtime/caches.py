"""A stream's key-value caches. Each has room to grow, so a run adds its rows to those that are there."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from neurun_py.executable.arrays import address_of
from neurun_py.executable.calling import ALIGNMENT, SLACK
from neurun_py.executable.specs import Shape

# A cache gets room for half as many positions again, and at least for so many more.
LEAST_SPARE_ROWS = 128


def stack_bytes(count: int, shape: Shape, dtype: np.dtype) -> int:
    """The memory that `stacked` needs."""
    return count * _pitch(shape, dtype) + 2 * SLACK + ALIGNMENT


def stacked(memory: np.ndarray, count: int, shape: Shape, dtype: np.dtype) -> tuple[np.ndarray, list[int]]:
    """So many aligned arrays in `memory`, as one, and the address of each."""
    address, pitch = address_of(memory), _pitch(shape, dtype)
    offset = SLACK + -address % ALIGNMENT
    rows = np.ndarray((count, math.prod(shape)), dtype, memory, offset, (pitch, dtype.itemsize))
    return rows.reshape(count, *shape), [address + offset + number * pitch for number in range(count)]


def _pitch(shape: Shape, dtype: np.dtype) -> int:
    nbytes = math.prod(shape) * dtype.itemsize
    return nbytes + -nbytes % ALIGNMENT


class Rooms(NamedTuple):
    """For caches of one shape."""

    whole: np.ndarray
    addresses: list[int]
    filled: list[np.ndarray]  # the parts that the latest run has given as its results


class Caches:
    def __init__(self, outputs: Collection[str]) -> None:
        self.outputs = frozenset(outputs)
        self._rooms: dict[tuple[str, ...], Rooms] = {}  # by outputs

    def extended(self, names: tuple[str, ...], pasts: Sequence[np.ndarray], shape: Shape) -> Rooms:
        """Rooms whose filled parts have that shape, and begin with the pasts.

        Any pasts but the latest move to new rooms, so the state that a stream had before a failed run stays whole.
        """
        rooms, rows = self._rooms.get(names), shape[-2]
        if rooms and rows <= rooms.whole.shape[-2] and all(map(operator.is_, pasts, rooms.filled)):
            whole, addresses = rooms.whole, rooms.addresses
        else:
            roomy, dtype = (*shape[:-2], rows + max(rows // 2, LEAST_SPARE_ROWS), shape[-1]), pasts[0].dtype
            memory = np.empty(stack_bytes(len(names), roomy, dtype), np.uint8)
            whole, addresses = stacked(memory, len(names), roomy, dtype)
            for room, past in zip(whole, pasts, strict=True):
                room[..., : past.shape[-2], :] = past
        rooms = self._rooms[names] = Rooms(whole, addresses, list(whole[..., :rows, :]))
        return rooms
