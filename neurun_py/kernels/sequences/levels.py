"""The product of a time step where the weights are integers, and the state is rounded to bytes."""

from typing import Any

import numpy as np

from neurun_py.ir import Operand, ops
from neurun_py.ir.symbolic import typical
from neurun_py.ir.tensor import FLOAT32, INT8
from neurun_py.kernels.elementwise.dynamic_quantize import extremes_of
from neurun_py.kernels.elementwise.quantize_items import round_run, scaling
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.matmul.byte_tiles import byte_tiles, packed_bytes
from neurun_py.kernels.matmul.lists import MULTIPLIES_BYTES, ROWS, SPAN, Lists, list_levels, longest_safe, new_lists
from neurun_py.kernels.matmul.panels import FittedTiles, fitted_tiles, multiply_panel
from neurun_py.kernels.rule import Context
from neurun_py.semantics.digits import remembered
from neurun_py.simd import (
    LANES,
    Pointer,
    Subkernel,
    ceil_div,
    load,
    parameters,
    round_up,
    scratch,
    static,
    store,
    store_partial,
    zeros,
)
from neurun_py.simd.integer import QUADS


@parameters
class LevelProduct(Subkernel):
    levels: ops.Levels = static()
    shares_scale: bool = static()  # among all rows of a call, which must then be the whole batch
    source: Pointer  # [batch, depth]
    depth: int
    room: Pointer  # [batch, padded]
    padded: int
    lists: Lists
    tiles: FittedTiles
    panels: int
    row_scales: Pointer
    scales: Pointer
    totals: Pointer  # [batch, columns]
    columns: int

    def run(self, time: int, first: int, last: int) -> None:
        """`first` begins a tile."""
        depth, height, gap = self.depth, self.lists.tile_rows, ceil_div(self.panels, self.tiles.streams)
        scaled = scaling(self, extremes_of(self.source + first * depth, (last - first) * depth * self.shares_scale))
        for row in range(first, last):
            x, levels = self.source + row * depth, self.room + row * self.padded
            if not self.shares_scale:
                scaled = scaling(self, extremes_of(x, depth))
            for index in range(self.padded - SPAN, self.padded, LANES):
                store(levels + index, zeros())
            round_run(self, x, levels, depth, scaled)
            self.row_scales[row] = scaled[0][0]
        for row in range(first, last, height):
            list_levels(self.lists, row // height, self.room + row * self.padded, min(height, last - row), self.padded)
        for turn in range(gap):
            # To and fro, so that each time step begins with the weights that are still in the cache.
            multiply_panel(self.tiles, first, last, (gap - 1 - turn if time & 1 else turn, gap, self.panels, 0, 0))
        for row in range(first, last):
            totals = self.totals + row * self.columns
            for index in range(0, self.columns, LANES):
                real = load(totals + index) * (load(self.scales + index) * self.row_scales[row])
                store_partial(totals + index, real, self.columns - index)


def _zero_points(weights: np.ndarray) -> np.ndarray:
    """Those that bring each channel into int8."""
    return np.clip(0, -128 - weights.min(axis=1), 127 - weights.max(axis=1)).astype(np.int64)


def _as_int8(weights: np.ndarray) -> np.ndarray:
    return (weights + _zero_points(weights)[:, None]).astype(INT8)


def takes_weights(weights: Operand) -> bool:
    """Whether they are constant whole numbers that span at most 255 in each channel."""

    def are_levels() -> bool:
        data = weights.data
        return bool((data == np.rint(data)).all() and (np.ptp(data, axis=1) <= 255).all())

    return MULTIPLIES_BYTES and weights.constant is not None and remembered("levels", (), weights, are_levels)


def level_product(
    op: ops.Recurrent, source: Any, weights: Operand, scales: Pointer, totals: Any, batch: int, context: Context
) -> LevelProduct:
    assert op.levels
    (columns, depth), packed = weights.shape, context.weights.packed
    panels = packed(
        "state", lambda data: packed_bytes(_as_int8(data), zero_points=_zero_points(data).tolist()), weights
    )
    safe = None if QUADS else packed("safe state", lambda data: longest_safe(_as_int8(data)), weights)
    lists, padded = (
        new_lists(batch, depth, is_rounded=False, has_sums=True, safe=safe, tallest=ROWS if typical(batch) > 1 else 1),
        round_up(depth, SPAN),
    )
    tiles = byte_tiles(lists, panels, Epilogue(clamp=ops.NO_CLAMP), totals, columns)
    return LevelProduct(
        levels=op.levels,
        shares_scale=op.shares_scale,
        source=source,
        depth=depth,
        room=scratch(batch * padded, FLOAT32),
        padded=padded,
        lists=lists,
        tiles=fitted_tiles(tiles, batch),
        panels=len(panels),
        row_scales=scratch(batch, FLOAT32),
        scales=scales,
        totals=totals,
        columns=columns,
    )
