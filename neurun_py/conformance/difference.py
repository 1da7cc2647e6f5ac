"""Whether two results are the same, and if not, where they differ most."""

import math
from collections.abc import Mapping

import numpy as np


def deviations(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """How far apart each pair of values is: infinite where only one is NaN. Floats count relative to the largest."""
    if expected.dtype.kind not in "fc":
        return np.where(actual == expected, 0, np.abs(actual.astype(float) - expected.astype(float)).clip(1))
    with np.errstate(all="ignore"):
        scale = max(1.0, float(np.abs(expected[np.isfinite(expected)]).max(initial=0)))
        apart = np.nan_to_num(np.abs(actual - expected).astype(float) / scale, nan=math.inf, posinf=math.inf)
    return np.where((actual == expected) | (np.isnan(actual) & np.isnan(expected)), 0, apart)


def largest_deviation(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> float:
    """Among the results that have the same shape."""
    alike = [name for name in actual if actual[name].shape == expected[name].shape]
    return max((float(deviations(actual[name], expected[name]).max(initial=0)) for name in alike), default=0.0)


def difference(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    """Integers must be equal, and floats within `tolerance` of max(1, the largest expected value)."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype}{list(actual.shape)} against {expected.dtype}{list(expected.shape)}"
    apart = deviations(actual, expected)
    wrong = np.count_nonzero(apart > (tolerance if expected.dtype.kind in "fc" else 0))
    if not wrong:
        return None
    worst = np.unravel_index(apart.argmax(), apart.shape)
    where = list(map(int, worst))
    return f"{wrong} of {apart.size} values differ; most at {where}: {actual[worst]!s} against {expected[worst]!s}"
