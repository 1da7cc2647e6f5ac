"""Pooling over regions of interest."""

import math
from typing import Any

import numpy as np

from neurun_py.errors import InputError
from neurun_py.executable import limits
from neurun_py.ir import ops
from neurun_py.semantics.registry import defines

BAD_REGION = f"a region names no image of the batch, or a side of it is not within {limits.WINDOW_EXTENT} pixels"


def _taps(op: ops.RoiAlign, low: Any, high: Any, bins: int, extent: int) -> tuple[int, list[tuple[Any, Any]]]:
    """Along one axis: the samples in a bin, and for each bin the pixels and weights of those near the image."""
    number = low.dtype.type
    step = (high - low if op.half_pixel else max(high - low, number(1))) / number(bins)
    count, taps = op.samples or max(math.ceil(step), 0), []
    for index in range(bins):
        places = low + number(index) * step + (np.arange(count, dtype=number) + 0.5) * step / number(count)
        places = places[(places >= -1) & (places <= extent)].clip(0, extent - 1)
        first, share = places.astype(np.int64), places - np.floor(places)
        taps.append((np.concatenate([first, np.minimum(first + 1, extent - 1)]), np.concatenate([1 - share, share])))
    return count, taps


@defines(ops.RoiAlign)
def roi_align(op: ops.RoiAlign, x: np.ndarray, regions: np.ndarray, images: np.ndarray) -> np.ndarray:
    regions = regions * x.dtype.type(op.scale) - x.dtype.type(0.5 * op.half_pixel)
    if not ((np.abs(regions) <= limits.WINDOW_EXTENT).all() and ((images >= 0) & (images < len(x))).all()):
        raise InputError(BAD_REGION)
    result = np.zeros((len(regions), *op.size, x.shape[3]), x.dtype)
    for bins, (left, top, right, bottom), image in zip(result, regions, images, strict=True):
        down, rows = _taps(op, top, bottom, op.size[0], x.shape[1])
        across, columns = _taps(op, left, right, op.size[1], x.shape[2])
        for row, column in np.ndindex(op.size) if down * across else ():
            (ys, y_weights), (xs, x_weights) = rows[row], columns[column]
            weights = np.outer(y_weights, x_weights)[..., None]
            terms = np.where(weights == 0, 0, x[image][np.ix_(ys, xs)]) * weights
            floor = -np.inf if len(ys) * len(xs) == 4 * down * across else 0  # a sample outside counts as 0
            bins[row, column] = terms.max((0, 1), initial=floor) if op.largest else terms.sum((0, 1)) / (down * across)
    return result
