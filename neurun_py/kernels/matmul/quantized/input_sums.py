"""The sum of each window's inputs, which lets weights with a zero point use the dot product of bytes.

Less its zero point a weight has nine bits, but `sum(x * (w - zero))` is `sum(x * w) - zero * sum(x)`.
"""

import operator
from typing import Any

import numpy as np

from neurun_py.simd import (
    LANES,
    Pointer,
    Subkernel,
    Vector,
    call,
    convert,
    fold_lanes,
    iota,
    load,
    parameters,
    reinterpret,
    splat,
    static,
    unrolled,
    where,
    zeros,
)
from neurun_py.simd.integer import QUADS, dot


@parameters
class InputSums(Subkernel):
    """Stage a band, and then write each pixel's sum behind it."""

    words: int = static()  # of a step
    stage: Subkernel
    origins: Pointer
    width: int
    runs: int  # of adjacent steps in a window
    run_length: int
    offsets: Pointer  # of each step
    start: int  # of the sums in the room, in words

    def run(self, room: Pointer, image: int, first: int, count: int) -> None:
        call(self.stage, room, image, first, count)
        sums = reinterpret(room, np.int32) + self.start
        for pixel in range(count * self.width):
            origin, total = reinterpret(room, np.uint8) + self.origins[pixel], zeros(LANES, np.int32)
            for run in range(self.runs):
                words = reinterpret(origin + self.offsets[run * self.run_length], np.int32)
                for word in range(0, self.run_length * self.words, LANES):
                    total = _with_words(total, words + word, self.run_length * self.words - word)
            sums[pixel] = _over_lanes(total)


@unrolled
def _with_words(total: Vector, words: Pointer, count: Any) -> Vector:
    ones = where(iota(LANES) < convert(count, np.int32), splat(convert(0x01010101, np.int32)), 0)
    assert QUADS
    return dot(QUADS, total, load(words), ones)


@unrolled
def _over_lanes(total: Vector) -> Any:
    return fold_lanes(total, operator.add)
