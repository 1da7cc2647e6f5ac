"""Arm's i8mm. One instruction multiplies eight bytes of two rows by those of two columns, at a dot product's rate.

Its four totals are those of two rows and two columns. So while a tile is summed it is `crossed`: of each two rows, the
first holds the lower columns of both, and the second the upper ones. A last single row stays as it is.
"""

from collections.abc import Sequence

import numpy as np

from neurun_py.simd.integer import Dot
from neurun_py.simd.target import TARGET
from neurun_py.simd.values import Pointer, Vector, call_intrinsic
from neurun_py.simd.vector import finished, join, load, reinterpret, shuffle, zeros

# A column's eight weights lie together.
OCTETS = Dot(8, np.dtype(np.int8), np.dtype(np.int8)) if TARGET.has("i8mm") and TARGET.tiles == "neon" else None

Tile = Sequence[Sequence[Vector]]


def crossed(tile: Tile) -> list[list[Vector]]:
    """It is its own inverse."""
    rows = [list(row) for row in tile]
    for top in range(0, len(rows) - 1, 2):
        pairs = list(zip(rows[top], rows[top + 1], strict=True))
        rows[top : top + 2] = ([shuffle(a, b, picks) for a, b in pairs] for picks in ((0, 1, 4, 5), (2, 3, 6, 7)))
    return rows


def _multiply_add(total: Vector, rows: Vector, columns: Vector) -> Vector:
    factors = (reinterpret(each, np.int8).llvm for each in (rows, columns))
    return total.like(call_intrinsic("llvm.aarch64.neon.smmla.v4i32.v16i8", total.llvm.type, total.llvm, *factors))


def add_octets(tile: Tile, inputs: Sequence[Vector], weights: Sequence[Pointer]) -> list[list[Vector]]:
    """One step of a crossed tile. An input is two int32, and each vector of totals has 32 bytes of weights."""
    pairs = [join(inputs[top : top + 2]) for top in range(0, len(inputs) - 1, 2)]
    rows, nothing = [list(row) for row in tile], zeros(2, np.int32)
    for number, place in enumerate(weights):
        for half in (0, 1):
            columns = load(reinterpret(place, np.int32) + 4 * half, 4)
            for pair, both in enumerate(pairs):
                rows[2 * pair + half][number] = _multiply_add(rows[2 * pair + half][number], both, columns)
            if len(rows) % 2:  # beside a row of zeros, each half adds to its own two lanes
                alone = join([nothing, inputs[-1]] if half else [inputs[-1], nothing])
                rows[-1][number] = _multiply_add(rows[-1][number], alone, columns)
        for row in rows:  # or all the weights would be loaded first, and spilled
            row[number] = finished(row[number])
    return rows
