"""Kernels made callable: machine code, and parameter blocks with every address filled in."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from neurun_py.simd import Buffer, Kernel, cache
from neurun_py.simd.block import flatten

# Calls through this type release the GIL.
_STEP = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def resolve(words: Sequence[Any], offsets: Mapping[Hashable, int]) -> np.ndarray:
    """The block that compiled code reads. It holds addresses of the arrays in `words`, which must outlive it."""
    numbers = [
        word if type(word) is int else offsets[word.owner] + word.offset if type(word) is Buffer else address_of(word)
        for word in words
    ]
    return np.array(numbers, np.int64)


def callable_of(kernel: Kernel, worker: int = 0) -> Callable[[], int]:
    """A kernel that uses no arena, as a Python function."""
    words: list[Any] = []
    (address,) = cache.addresses([flatten(kernel, words)])
    block = resolve(words, {})
    arguments = ctypes.c_void_p(address_of(block)), None, ctypes.c_int64(worker), ctypes.c_int64(1)
    call = functools.partial(_STEP(address), *arguments)
    call.keeps_alive = words, block  # type: ignore[attr-defined]
    return call
