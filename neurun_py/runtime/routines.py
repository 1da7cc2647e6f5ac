"""The kernels that the runtime calls itself, as Python functions."""

import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neurun_py.executable.arrays import address_of
from neurun_py.executable.calling import CoreFunctions, EvaluateParameters
from neurun_py.executable.formulas import Formulas, as_int64
from neurun_py.executable.records import Sizes
from neurun_py.runtime.code import LoadedCode, c_library, callable_at


def routine(code: LoadedCode, offset: int, parameters: Sequence[int], worker: int = 0) -> Callable[[], int]:
    words = (ctypes.c_int64 * (1 + len(parameters)))(1, *parameters)
    call: Any = callable_at(code.address + offset, ctypes.addressof(words), worker)
    call.owners = code, words
    return call


@functools.cache
def yield_core_address() -> int:
    return _address(ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else c_library().sched_yield)


def core_functions() -> CoreFunctions | tuple[()]:
    """Nothing, unless this is Linux with a clock fine enough to tell at once whether a thread is running."""
    if sys.platform != "linux":
        return ()
    functions = [getattr(c_library(), name, None) for name in CoreFunctions._fields[1:]]
    if None in functions or len({time.thread_time_ns() for _ in range(4)}) < 4:
        return ()
    return CoreFunctions(len(os.sched_getaffinity(0)), *map(_address, functions))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Evaluator:
    """Formulas in machine code, on slots of its own. For one thread at a time."""

    def __init__(self, formulas: Formulas, code: LoadedCode, offset: int) -> None:
        self._instructions, self._slots = np.ascontiguousarray(formulas.code), formulas.initial.copy()
        parameters = EvaluateParameters(address_of(self._instructions), len(formulas.code), address_of(self._slots))
        self._call = routine(code, offset, parameters)

    def evaluate(self, sizes: Sizes) -> np.ndarray | None:
        """As `Formulas.evaluate`. The next call overwrites the result."""
        if float in map(type, sizes) or max(sizes, default=0) >= 1 << 63:
            sizes = [np.float64(size).view(np.int64) if type(size) is float else as_int64(size) for size in sizes]
        self._slots[: len(sizes)] = sizes
        return None if self._call() else self._slots
