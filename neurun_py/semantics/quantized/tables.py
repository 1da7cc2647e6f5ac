"""Functions that TFLite tabulates, and the way in which it fills and reads the tables."""

import ctypes
import sys
from collections.abc import Callable

import numpy as np

from neurun_py.semantics.elementwise import round_away

RealFunction = Callable[[np.ndarray], np.ndarray]

INTERVALS = 512
INTERVAL_BITS = 7


def from_c(name: str, x: np.ndarray) -> np.ndarray:
    """A float32 function of the C library. LiteRT fills its tables from these, and their last bit can show."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, library))
    return np.vectorize(function, otypes=[np.float32])(x)


def sample(function: RealFunction, low: np.ndarray, high: np.ndarray, per_unit: np.ndarray) -> np.ndarray:
    """The table for 16 bits: samples from `low` to `high`, each moved to halve the error midway to the next."""
    step = (high - low) / INTERVALS
    edges = low + np.arange(INTERVALS + 1, dtype=step.dtype) * step
    values, midway = function(edges) * per_unit, round_away(function(edges[:-1] + step / 2) * per_unit)
    samples = round_away(values[:-1])
    error = round_away((values[1:] + samples) / 2) - midway
    table = np.append(samples - round_away(error / 2), round_away(function(np.asarray(high)) * per_unit))
    return np.clip(np.nan_to_num(table), -(1 << 15), (1 << 15) - 1).astype(np.int64)


def interpolate(table: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Look 16-bit values up in a table from `sample`."""
    interval, offset = np.divmod(x.astype(np.int64) + (1 << 15), 1 << INTERVAL_BITS)
    slope = (table[interval + 1] - table[interval]).astype(np.int16)
    return (table[interval] + ((slope * offset + (1 << (INTERVAL_BITS - 1))) >> INTERVAL_BITS)).astype(np.int16)
