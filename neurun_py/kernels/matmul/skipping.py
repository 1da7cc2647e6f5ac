"""A product behind a ReLU passes over the inputs that are zero in all pixels of a tile, which changes no sum.

About half of such values are zero, and in neighbouring pixels mostly the same ones.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.ir import Operand, ops
from neurun_py.semantics.digits import lower_bound
from neurun_py.simd import LANES, Pointer, convert, load, reinterpret, routine, unrolled, where
from neurun_py.simd.integer import trailing_zeros
from neurun_py.simd.vector import lane_bits

MARK_BITS = 64  # a mark is a word with a bit for each input that counts
MOST_MARKS = 256  # for a tile
# With fewer, finding the zeros takes about as long as multiplying them.
LEAST_CHANNELS, LEAST_DEPTH = 3 * LANES, 32
_LONGEST_WAY = 4  # nodes from the ReLU
_KEEP_ZEROS = (ops.MaxPool2D, ops.Reshape, ops.Transpose, ops.Permute, ops.Pad)


def _rectifier(x: Operand) -> ops.Op | None:
    for _ in range(_LONGEST_WAY):
        if not x.producer:
            break
        op = x.producer.op
        if lower_bound(x) == 0:
            return op
        if not isinstance(op, _KEEP_ZEROS):
            break
        x = x.producer.inputs[0]
    return None


def is_rectified(x: Operand) -> bool:
    return _rectifier(x) is not None


def has_many_zeros(x: Operand) -> bool:
    """A residual sum has few, since one of its terms has been through a ReLU already."""
    return not isinstance(_rectifier(x), ops.Add | None)


@unrolled
def _nonzero(sources: Sequence[Pointer], index: Any) -> Any:
    bits = functools.reduce(operator.or_, [reinterpret(load(source + index), np.int32) for source in sources])
    return lane_bits(bits != 0)


@unrolled
def _lowest(mark: Any, count: Any) -> Any:
    return where(count < MARK_BITS, mark & ~(convert(-1, np.int64) << (count & MARK_BITS - 1)), mark)


@routine
def mark_inputs(sources: Sequence[Pointer], depth: int, marks: Pointer) -> Pointer:
    """Write the marks of one run of inputs, and return where those of the next belong."""
    for first in range(0, depth, MARK_BITS):
        mark = 0 * first
        for bit in range(0, min(depth - first, MARK_BITS), LANES):
            mark |= _nonzero(sources, first + bit) << bit
        marks[0] = _lowest(mark, depth - first)
        marks += 1
    return marks


@unrolled
def take_lowest(mark: Any) -> tuple[Any, Any]:
    """The number of a mark's lowest bit, and the mark without it."""
    return trailing_zeros(mark), mark & mark - 1
