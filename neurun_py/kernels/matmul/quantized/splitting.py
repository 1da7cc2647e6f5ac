"""Exact products by x86's byte multiply, whose sums of 16 bits saturate.

Inputs are at most 255, so a sum fits if its positive weights total at most 128, and its negative ones too. A step of a
panel that breaks this anywhere is split into several that keep it. With one scale for a tensor or with weights of 7
bits, as is usual in ONNX files, few steps do.
"""

import numpy as np

from neurun_py.executable.calling import ALIGNMENT
from neurun_py.simd import LANES, round_up
from neurun_py.simd.integer import Dot

_LARGEST_SUM = 127


def by_words(panels: np.ndarray, dot: Dot) -> np.ndarray:
    """[panels, steps, columns * depth] in the order that `dot` takes: [panels, steps, vectors, words, lanes * 4]."""
    words = panels.view(np.uint64).reshape(*panels.shape[:2], -1, LANES, dot.depth // 4)
    return np.ascontiguousarray(words.swapaxes(3, 4)).view(np.int16)


def _largest_sums(magnitudes: np.ndarray) -> np.ndarray:
    pairs = magnitudes.view(np.uint32)
    sums = pairs[..., 0, :] if pairs.shape[-2] == 1 else pairs[..., 0, :] + pairs[..., 1, :]
    return (sums * 0x10001).max(axis=(-2, -1)) >> 16  # the upper half of the product is the sum of the two halves


def parts_of(words: np.ndarray) -> np.ndarray:
    """Into how many steps each step of each panel must be split, for int16 weights from `by_words`."""
    parts = np.ones(words.shape[:2], np.int32)
    doubtful = _largest_sums(np.abs(words)) > _LARGEST_SUM
    sums = np.maximum(*(_largest_sums(np.maximum(sign * words[doubtful], 0)) for sign in (1, -1))).astype(np.int32)
    # Rounding may add one to each of a part's four weights.
    parts[doubtful] = np.where(sums > _LARGEST_SUM, -(-sums // (_LARGEST_SUM - 4)), 1)
    return parts


def split(words: np.ndarray) -> list[np.ndarray]:
    """The weights of all usual steps and then of all further ones, and the two tables of `FurtherSteps`.

    Part `n` of `count` is `(weight + n) // count`, and those add up to the weight.
    """
    parts, usual = parts_of(words), words.astype(np.int8)
    places = np.flatnonzero(parts > 1)
    counts, large = parts.ravel()[places], words.reshape(parts.size, -1)[places]
    usual.reshape(parts.size, -1)[places] = large // counts[:, None]
    owners, numbers = np.nonzero(np.arange(1, counts.max(initial=1)) < counts[:, None])
    further = (large[owners] + (numbers + 1)[:, None]) // counts[owners, None]
    firsts = np.append(0, (parts - 1).sum(axis=1).cumsum())
    data = np.concatenate([usual.ravel(), further.astype(np.int8).ravel()])
    return [data, firsts.astype(np.int32), (places[owners] % parts.shape[1]).astype(np.int32)]


def joined(arrays: list[np.ndarray]) -> np.ndarray:
    """Several arrays as the one that a `WeightStore` keeps, after a line that gives their sizes."""
    pieces = [np.array([array.nbytes for array in arrays], np.int64), *arrays]
    padding = np.zeros(ALIGNMENT, np.uint8)
    return np.concatenate(
        [part for x in pieces for part in (x.ravel().view(np.uint8), padding[: -x.nbytes % ALIGNMENT])]
    )


def parted(whole: np.ndarray, *dtypes: type) -> list[np.ndarray]:
    """Views of the first of the arrays that were `joined`."""
    arrays: list[np.ndarray] = []
    start = ALIGNMENT
    for dtype, size in zip(dtypes, whole[:ALIGNMENT].view(np.int64).tolist(), strict=False):
        arrays.append(whole[start : start + size].view(dtype))
        start += round_up(size, ALIGNMENT)
    return arrays
