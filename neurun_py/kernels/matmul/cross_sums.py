"""Winograd's inner product, which gives a third of a product's work to adders that would otherwise be idle.

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms belong to one row or to one channel, so they are summed once. Of every three inputs, two go this way
and one plainly, which keeps two adders and two multipliers busy. Every other pair takes the rule for -x0 and -w0, or
the inputs' mean would pile up in the totals.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import formula, is_open, smaller, typical
from neurun_py.ir.symbolic.terms import select
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.epilogue import Epilogue, build_epilogue
from neurun_py.kernels.matmul.bfloat import uses_pairs
from neurun_py.kernels.matmul.cross_rows import (
    FACTORS,
    LENGTH,
    OFFSETS,
    SIGNS,
    SPAN,
    Scaled,
    ScaleRows,
    layer_terms,
)
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.kernels.matmul.patches import patches_of
from neurun_py.kernels.matmul.planning import Gemm, Layer
from neurun_py.kernels.matmul.product import Division, divide
from neurun_py.kernels.matmul.skipping import has_many_zeros, is_rectified
from neurun_py.kernels.matmul.tiles import Tile, multiply_add, panel_vectors, store_tile
from neurun_py.kernels.rule import BYTES_PER_SECOND, Context
from neurun_py.semantics.digits import may_sum_exactly, remembered
from neurun_py.simd import (
    LANES,
    TARGET,
    Kernel,
    Pointer,
    Subkernel,
    Vector,
    call,
    ceil_div,
    finished,
    fma,
    load,
    maximum,
    parameters,
    prefetch,
    reinterpret,
    round_up,
    scratch,
    share,
    splat,
    static,
    store,
    table,
    unrolled,
    when,
    where,
)
from neurun_py.simd.kernel import CACHE_LINE, whole_lines
from neurun_py.simd.widening import widened

# On other processors, the adders are the multipliers, or compete with them for operands.
HAS_SPARE_ADDERS = TARGET.tuning == "znver5" and LANES == 16
LEAST_DEPTH, LEAST_CHANNELS, LEAST_ROWS = 48, 64, 8
_TILE_ROWS = {4: 4, 3: 5, 2: 8}  # by the vectors of a panel
_BAND_ROWS = 200  # that pass over a span of weights; whole tiles of each height
_TURN = len(SIGNS)
# In multiply-adds of a plain product: one of them here, scaling an input, copying it first, and finishing a total.
_SHARE, _SCALING, _COPYING, _FINISHING = 0.77, 12, 3, 6
_MARGIN, _MARGIN_OVER_SKIPPING = 0.95, 0.85


@parameters
class CrossTiles(Subkernel):
    vectors: int = static()
    scaled: Scaled
    weights: Pointer  # as for `PackedProduct`
    copies_weights: bool  # to widen them or to scale their channels; other plans share them as they are
    panel_outputs: Pointer
    depth: int
    bias: Pointer
    y: Pointer
    epilogue: Epilogue

    def run(self, first: int, stop: int, band: Pointer, panel: int, room: Pointer) -> None:
        """`room` takes a span of copied weights, and then the totals between two spans."""
        columns, height, is_plain, any_plain = self.vectors * LANES, self.scaled.height, 0 * first, 0 * first
        # A tile with rows of both kinds is computed twice.
        while is_plain <= any_plain:
            for start in range(0, self.depth, SPAN):
                count = min(SPAN, self.depth - start)
                paired = 0 if is_plain else count // _TURN * _TURN
                stored = self.weights + (panel * self.depth + start) * columns
                weights, ahead, step, further = _weights(self, stored, count, room, stop - first)
                if self.copies_weights:
                    scales = _channel_scales(self, panel)
                    for index in range(0, count * columns, columns):
                        _copy_weights(stored + index, scales, room + index)
                        ahead = _fetched(ahead, step)
                for top in range(first, stop, height):
                    plain, inputs = _rows(self.scaled, band, top, start)
                    any_plain |= min(plain, 1)
                    if plain == (0 if is_plain else (1 << height) - 1):
                        continue
                    totals = room + (SPAN + top - first) * columns
                    tile = _loaded(self, totals) if start else _initial(self, band, top, panel, is_plain)
                    for index in range(0, paired, _TURN):
                        tile, ahead = _add_turn(tile, inputs, weights, index, ahead, step)
                        for _ in range(further):
                            ahead = _fetched(_fetched(ahead, step), step)
                    for index in range(paired, count):
                        tile = multiply_add(tile, inputs, index, (weights + index * columns,))
                    if start + count < self.depth:
                        store_tile(totals, tile)
                    else:
                        wanted = (plain if is_plain else ~plain) & (1 << min(height, stop - top)) - 1
                        _finish(self, tile, band, top, panel, wanted)
            is_plain += 1


@unrolled
def _channel_scales(tiles: CrossTiles, panel: Any) -> list[Vector]:
    factors = panel_vectors([tiles.scaled.part(FACTORS) + tiles.panel_outputs[panel]], tiles.vectors)
    return [1 / where(each == 0, 1.0, each) for each in factors]


@unrolled
def _copy_weights(stored: Pointer, scales: Sequence[Vector], target: Pointer) -> None:
    for number, scale in enumerate(scales):
        store(target + number * LANES, widened(load(stored + number * LANES)) * scale)


@unrolled
def _weights(tiles: CrossTiles, stored: Pointer, count: Any, room: Pointer, rows: Any) -> tuple[Any, ...]:
    """A span's weights as floats, and where those of the next begin.

    Those are fetched a step apart: once for each row that is copied, twice in each turn of each tile, and where tiles
    are few, a further so many times twice.
    """
    columns, copies = tiles.vectors * LANES, tiles.copies_weights != 0
    nbytes, in_copy = _TURN * columns * stored.dtype.itemsize, where(copies, _TURN, 0)
    in_tiles = 2 * ceil_div(rows, tiles.scaled.height)
    times = maximum(ceil_div(nbytes // CACHE_LINE - in_copy, in_tiles), 1)
    floats, ahead = where(copies, room, reinterpret(stored, FLOAT32)), reinterpret(stored + count * columns, np.uint8)
    return floats, ahead, ceil_div(nbytes, in_copy + times * in_tiles), times - 1


@unrolled
def _rows(scaled: Scaled, band: Pointer, top: Any, start: Any) -> tuple[Any, list[Pointer]]:
    return scaled.head(band, top)[0][0], [scaled.row(band, top, start) + row * SPAN for row in range(scaled.height)]


@unrolled
def _initial(tiles: CrossTiles, band: Pointer, top: Any, panel: Any, is_plain: Any) -> Tile:
    scaled, weight = tiles.scaled, where(is_plain != 0, np.float32(0), np.float32(1))
    offsets = panel_vectors([scaled.part(OFFSETS) + tiles.panel_outputs[panel]], tiles.vectors)
    return [[fma(each, weight, scaled.head(band, top)[1][row]) for each in offsets] for row in range(scaled.height)]


@unrolled
def _loaded(tiles: CrossTiles, totals: Pointer) -> Tile:
    return [panel_vectors([totals + row * tiles.vectors * LANES], tiles.vectors) for row in range(tiles.scaled.height)]


@unrolled
def _add_turn(tile: Tile, inputs: Any, weights: Pointer, index: Any, ahead: Pointer, step: Any) -> tuple[Tile, Pointer]:
    vectors = len(tile[0])
    inputs, weights = [row + index for row in inputs], weights + index * vectors * LANES
    for first in np.flatnonzero(SIGNS).tolist():
        both, result = panel_vectors([weights + first * vectors * LANES], 2 * vectors), []
        for row, totals in zip(inputs, tile, strict=True):
            x0, x1, pairs = splat(row[first]), splat(row[first + 1]), zip(both[:vectors], both[vectors:], strict=True)
            factors = ((x0 + w1, x1 + w0) if SIGNS[first] > 0 else (w1 - x0, x1 - w0) for w0, w1 in pairs)
            result.append([finished(fma(*each, total), *each) for each, total in zip(factors, totals, strict=True)])
        tile = multiply_add(result, inputs, first + 2, [weights + (first + 2) * vectors * LANES])
        tile = [list(map(finished, totals)) for totals in tile]
        ahead = _fetched(ahead, step)
    return tile, ahead


@unrolled
def _fetched(ahead: Pointer, step: Any) -> Pointer:
    prefetch(ahead)
    return ahead + step


@unrolled
def _finish(tiles: CrossTiles, tile: Tile, band: Pointer, top: Any, panel: Any, wanted: Any) -> None:
    scaled, first = tiles.scaled, tiles.panel_outputs[panel]
    factors, bias = (panel_vectors([each + first], tiles.vectors) for each in (scaled.part(FACTORS), tiles.bias))
    for below, totals in enumerate(tile):
        with when(wanted & 1 << below != 0):
            row, factor = top + below, scaled.head(band, top)[2][below]
            for number, total in enumerate(totals):
                value, channel = fma(total * factor, factors[number], bias[number]), first + number * LANES
                store(tiles.y + (row * scaled.channels + channel), tiles.epilogue.interleaved(value, row, channel))


@parameters
class CrossProduct(Kernel):
    """Workers that divide the rows scale each band as they come to it. Otherwise they first scale all, together."""

    only_scales: bool
    scale: ScaleRows
    tiles: CrossTiles
    division: Division
    is_shared: bool
    bands: Pointer
    band_size: int
    rooms: Pointer
    room_size: int

    def run(self, worker: int, workers: int, thread: int) -> None:
        rows, height = self.division.pixels, self.division.unit
        if self.only_scales:
            first, last = share(ceil_div(rows, height) if self.is_shared else 0, worker, workers)
            call(self.scale, first * height, min(last * height, rows), self.bands, thread)
            return
        first, last, first_panel, last_panel = divide(self.division, worker, workers)
        while first < last:
            stop, band = min(last, first + _even_band(last - first, height)), self.bands
            if not self.is_shared:
                band += thread * self.band_size - first * SPAN
                call(self.scale, first, stop, band, thread)
            for panel in range(first_panel, last_panel):
                call(self.tiles, first, stop, band, panel, self.rooms + thread * self.room_size)
            first = stop


@unrolled
def _even_band(rows: Any, height: Any) -> Any:
    return round_up(ceil_div(rows, ceil_div(rows, _BAND_ROWS)), height)


def _gemm(node: Node) -> Gemm:
    channels = node.inputs[1].shape[0]
    return Gemm(node.output.type.size // channels, channels, node.inputs[1].type.size // channels)


def share_of_time(node: Node, options: Options) -> float:
    """Of a plain product's, for a FullyConnected or a convolution: 1 where this method is not worth a try."""
    x, weights, bias = node.inputs
    is_dense = isinstance(node.op, ops.FullyConnected) or (isinstance(node.op, ops.Conv2D) and node.op.groups == 1)
    if not (HAS_SPARE_ADDERS and options.winograd and is_dense and weights.dtype == FLOAT32) or uses_pairs(node):
        return 1
    if not (weights.constant and bias.constant and weights.type.size):
        return 1
    gemm = _gemm(node)
    if gemm.depth < LEAST_DEPTH or gemm.channels < LEAST_CHANNELS or typical(gemm.pixels) < LEAST_ROWS:
        return 1
    is_copied = gemm.depth != weights.shape[-1] or gemm.depth % LANES != 0
    share = _SHARE + (_SCALING + is_copied * _COPYING) / gemm.channels + _FINISHING / gemm.depth
    # Skipping zeros gains more, unless they are few and the layer is large.
    skips = options.sparse_kernels and is_rectified(x)
    if skips and (has_many_zeros(x) or typical(gemm.pixels) < _BAND_ROWS // 2):
        return 1
    return share if share < (_MARGIN_OVER_SKIPPING if skips else _MARGIN) and gemm.tile.vectors in _TILE_ROWS else 1


def suits_weights(node: Node) -> bool:
    """For a small layer, since it works out all of its terms."""
    weights = node.inputs[1]
    return remembered(
        "suits", (), weights, lambda: bool(layer_terms(weights.data.reshape(weights.shape[0], -1))[LENGTH])
    )


@formula
def _sharing(by_panels: bool, parts: int, rows: int, threads: int) -> tuple[bool, int, int]:
    """Whether workers share the scaled rows; then the rows of a buffer, and the count of buffers."""
    is_shared = by_panels & (parts > 1)
    return is_shared, select(is_shared, rows, smaller(rows, _BAND_ROWS)), select(is_shared, 1, smaller(parts, threads))


def build_crossed(nodes: Sequence[Node], layer: Layer, context: Context) -> CompiledStep | None:
    """None where the method does not pay, or does not suit the weights."""
    node, store = nodes[0], context.weights
    if share_of_time(node, context.options) == 1 or may_sum_exactly(node):
        return None
    gemm, threads = _gemm(node), context.options.threads
    terms = store.packed("cross terms", lambda data: layer_terms(data.reshape(gemm.channels, -1)), layer.weights)
    if not terms[LENGTH]:
        return None
    weights = layer.panels(gemm, Packer(context))
    height, columns, patches = _TILE_ROWS[gemm.tile.vectors], gemm.tile.columns, patches_of(node, LANES, context)
    parts, division = gemm.division(context, height)
    is_shared, rows, copies = _sharing(division.by_panels, parts, round_up(gemm.pixels, height), threads)
    scaled = Scaled(height=height, terms=terms, inputs=patches.depth, channels=gemm.channels, span_size=rows * SPAN)
    patch_room = 0 if patches.in_place else whole_lines(height * patches.depth + LANES)
    band_size, room_size = (1 + ceil_div(gemm.depth, SPAN)) * rows * SPAN, (SPAN + _BAND_ROWS) * columns
    epilogue, result = build_epilogue(nodes, -1, store)
    kernel = CrossProduct(
        parts=parts,
        only_scales=False,
        scale=ScaleRows(
            patches=patches, scaled=scaled, rooms=scratch(threads * patch_room, FLOAT32), room_size=patch_room
        ),
        tiles=CrossTiles(
            vectors=gemm.tile.vectors,
            scaled=scaled,
            weights=weights,
            copies_weights=bool(weights.dtype != FLOAT32 or terms[-gemm.channels :].min() < 1),
            panel_outputs=table(gemm.panel_starts),
            depth=gemm.depth,
            bias=store.address(layer.bias),
            y=buffer(result),
            epilogue=epilogue,
        ),
        division=division,
        is_shared=is_shared,
        bands=scratch(copies * band_size, FLOAT32),
        band_size=band_size,
        rooms=scratch(threads * room_size, FLOAT32),
        room_size=room_size,
    )
    kernels = [kernel]
    if is_open(is_shared) or is_shared:
        scaling = context.parts(8 * gemm.pixels * gemm.depth / BYTES_PER_SECOND)
        kernels.insert(0, replace(kernel, only_scales=True, parts=scaling))
    return CompiledStep(kernels, method=f"cross sums, tile {height}x{columns}")
