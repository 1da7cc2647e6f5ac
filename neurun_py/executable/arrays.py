"""Arrays as kernels take them: they start on a cache line, and have `SLACK` on both sides."""

import ctypes
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from neurun_py.executable.calling import ALIGNMENT, SLACK


def address_of(array: np.ndarray) -> int:
    try:  # several times quicker, where the array can be written
        return ctypes.addressof(ctypes.c_char.from_buffer(cast(bytearray, array)))
    except (TypeError, ValueError):
        return int(array.__array_interface__["data"][0])


def aligned_empty(shape: Sequence[int], dtype: Any, allocate: Callable[[int], np.ndarray] | None = None) -> np.ndarray:
    """`allocate` gives so many bytes."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT + 2 * SLACK
    space = allocate(nbytes) if allocate else np.zeros(nbytes, np.uint8)
    return aligned_view(space[SLACK + -address_of(space) % ALIGNMENT :], shape, dtype)


def aligned_view(memory: np.ndarray, shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array at the start of `memory`, which is aligned and has its slack."""
    data = address_of(memory), not memory.flags.writeable
    interface = {"version": 3, "shape": tuple(shape), "typestr": np.dtype(dtype).str, "data": data}
    # With an owner that is no array, views of the array keep the array itself alive, and with it a weak reference.
    return np.asarray(SimpleNamespace(__array_interface__=interface, memory=memory))


def aligned(values: np.ndarray, allocate: Callable[[int], np.ndarray] | None = None) -> np.ndarray:
    """A contiguous copy."""
    values = np.asarray(values)
    copy = aligned_empty(values.shape, values.dtype, allocate)
    copy[...] = values
    return copy


def aligned_whole(array: np.ndarray) -> np.ndarray | None:
    """The array from this module that `array` is, or is a view of."""
    while isinstance(owner := getattr(array.base, "obj", array.base), np.ndarray):  # a memoryview has an `obj`
        array = owner
    return array if type(array.base) is SimpleNamespace else None


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
