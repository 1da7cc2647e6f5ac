"""A dynamically quantised layer in one step: the product of bytes, the input's zero point, and the float epilogue.

    totals = FullyConnected(x, weights);  y = epilogue(Cast(totals - Cast(zero) * share))

The totals are exact. x86 without VNNI multiplies bytes twice as fast as 16-bit values, but into sums of 16 bits. One
scale for a whole tensor leaves most inputs near the zero point, so a span of them seldom could overflow those. The
first kernel finds the spans that could, and lists each of them twice, as two digits that cannot.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, buffer
from neurun_py.executable.arrays import aligned_empty
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.pieces import pieces
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import FLOAT32, INT8, INT32, UINT8
from neurun_py.kernels import budgets
from neurun_py.kernels.epilogue import Epilogue, build_epilogue, channel_epilogue_nodes
from neurun_py.kernels.matmul.tiles import STREAMS, Tile, fetch_next_panel, fetch_stream, spread_panels, whole_panels
from neurun_py.kernels.rule import CYCLE, MACS_PER_SECOND, Context, IsFree, memory_seconds
from neurun_py.semantics.products import channel_sums
from neurun_py.simd import (
    LANES,
    REGISTERS,
    TARGET,
    Kernel,
    Pointer,
    Vector,
    any_lane,
    ceil_div,
    convert,
    fold_lanes,
    iota,
    keep_order,
    load,
    maximum,
    minimum,
    parameters,
    reinterpret,
    round_up,
    scratch,
    share,
    splat,
    static,
    store,
    store_partial,
    take,
    unrolled,
    when,
    where,
    zeros,
)
from neurun_py.simd.integer import PAIRS, QUADS, byte_pair_products, dot
from neurun_py.simd.vector import as_summed

VECTORS = 4 if QUADS and REGISTERS == 32 else 2  # of a panel
COLUMNS = VECTORS * LANES
ROWS = 6 if QUADS or REGISTERS == 32 else 3  # of a tile
SPAN = 32  # inputs
STEPS = SPAN // 4
TERMS = 3  # what a total starts from, and what it gains times the zero point and times the row's sum
# Each 16-bit sum has half of a span's inputs, and weights of -128 to 127. Two neighbours meet weights of 0 to 255.
_MOST_IN_A_SUM, _MOST_IN_A_PAIR = 255, 127
_BASE = 32  # of the digits, which lie within -15 to 16
# What a dot product of bytes takes off each input.
_SHIFT = 128 if QUADS and QUADS.activation == INT8 else 0

# The words of an entry, which is one span of a tile's rows. After these come, for each row, the start of its two
# sums and its inputs.
PLACE, FACTOR, ENTRY_HEAD = range(3)
ROW_WORDS = 1 + STEPS


@parameters
class Lists:
    """The input, as the product reads it. A tile has the count of its entries, each row's sum, and the entries."""

    words: Pointer
    pitch: int  # from tile to tile
    rows: int
    tile_rows: int = static()
    zero: Pointer


@unrolled
def _first_entry(lists: Lists, tile: Any) -> Pointer:
    return lists.words + (tile * lists.pitch + 1 + lists.tile_rows)


@unrolled
def _next_entry(lists: Lists, entry: Pointer) -> Pointer:
    return entry + (ENTRY_HEAD + lists.tile_rows * ROW_WORDS)


@parameters
class ListSpans(Kernel):
    x: Pointer
    depth: int
    lists: Lists

    def run(self, worker: int, workers: int) -> None:
        lists = self.lists
        first, last = share(ceil_div(lists.rows, lists.tile_rows), worker, workers)
        for tile in range(first, last):
            head, entry = lists.words + tile * lists.pitch, _first_entry(lists, tile)
            for word in range(1 + lists.tile_rows):
                head[word] = 0
            for start in range(0, self.depth, SPAN):
                entry = _list(self, head, entry, tile, start)


def _pair_sums(values: Vector) -> Vector:
    return dot(PAIRS, zeros(SPAN // 2, INT32), values, splat(np.int16(1), SPAN))


def _two_sums(values: Vector) -> Vector:
    """Of the first two of each four values, and of the last two."""
    sums = _pair_sums(values)
    while sums.lanes > 2:
        sums = take(sums, 0, sums.lanes // 2) + take(sums, sums.lanes // 2, sums.lanes // 2)
    return sums


def _write(entry: Pointer, start: Any, factor: int, rows: Sequence[Vector]) -> None:
    entry[PLACE], entry[FACTOR] = convert(start * (COLUMNS // 4), INT32), np.int32(factor * 0x10001)
    for number, values in enumerate(rows):
        own = entry + (ENTRY_HEAD + number * ROW_WORDS)
        if not QUADS:  # the weights are stored with 128 added
            store(reinterpret(own, np.int16), convert(_two_sums(values) * -128, np.int16))
        store(reinterpret(own + 1, INT8), convert(values, INT8))


@unrolled
def _list(kernel: ListSpans, head: Pointer, entry: Pointer, tile: Any, start: Any) -> Pointer:
    lists, rows = kernel.lists, []
    zero, is_within = convert(lists.zero[0], np.int16), iota(SPAN) < convert(kernel.depth - start, INT32)
    for number in range(lists.tile_rows):
        row = minimum(tile * lists.tile_rows + number, lists.rows - 1)
        rows.append(where(is_within, convert(load(kernel.x + (row * kernel.depth + start), SPAN), np.int16) - zero, 0))
        head[1 + number] += fold_lanes(_pair_sums(rows[-1]), lambda a, b: a + b)
    _write(entry, start, 1, [values + (zero - _SHIFT) for values in rows] if QUADS else rows)
    head[0] += 1
    following = _next_entry(lists, entry)
    if QUADS:
        return following
    sizes = [maximum(values, -values) for values in rows]
    excess = [any_lane(_pair_sums(x) > _MOST_IN_A_PAIR) | any_lane(_two_sums(x) > _MOST_IN_A_SUM) for x in sizes]
    could_overflow = functools.reduce(operator.or_, excess)
    with when(could_overflow):
        high = [(values + (_BASE // 2 - 1)) >> _BASE.bit_length() - 1 for values in rows]
        _write(entry, start, _BASE, high)
        _write(following, start, 1, [values - digit * _BASE for values, digit in zip(rows, high, strict=True)])
        head[0] += 1
    return where(could_overflow, _next_entry(lists, following), following)


@parameters
class DynamicProduct(Kernel):
    lists: Lists
    # [panels, steps + TERMS, COLUMNS]. A step has words of four weights, with 128 added unless there are QUADS.
    weights: Pointer
    panel_words: int
    y: Pointer
    channels: int
    band: int  # the tiles that stay in the cache while the panels pass
    epilogue: Epilogue
    streams: int = static()  # the panels of a tile

    def run(self, worker: int, workers: int) -> None:
        lists = self.lists
        first, last = share(ceil_div(self.channels, COLUMNS), worker, workers)
        gap, tiles = ceil_div(last - first, self.streams), ceil_div(lists.rows, lists.tile_rows)
        for top in range(0, tiles, self.band):
            for panel in range(first, first + gap):
                panels = spread_panels(panel, gap, last, self.streams)
                for tile in range(top, min(top + self.band, tiles)):
                    totals, entry = _no_totals(self), _first_entry(lists, tile)
                    for _ in range(lists.words[tile * lists.pitch]):
                        totals, entry = _add_entry(self, totals, entry, panels, tile), _next_entry(lists, entry)
                    _finish(self, totals, tile, panels)


@unrolled
def _no_totals(kernel: DynamicProduct) -> Tile:
    return [[zeros(LANES, INT32)] * (kernel.streams * VECTORS)] * kernel.lists.tile_rows


@unrolled
def _add_entry(kernel: DynamicProduct, tile: Tile, entry: Pointer, panels: Sequence[Any], turn: Any) -> Tile:
    rows = [entry + (ENTRY_HEAD + number * ROW_WORDS) for number in range(len(tile))]
    result: list[list[Vector]] = [[] for _ in tile]
    for number, panel in enumerate(panels):
        weights = kernel.weights + (panel * kernel.panel_words + entry[PLACE])
        if len(rows) > 1:
            fetch_next_panel(weights + kernel.panel_words, STEPS * COLUMNS, turn)
        else:
            fetch_stream(weights, STEPS * COLUMNS)
        totals = [each[number * VECTORS : (number + 1) * VECTORS] for each in tile]
        for own, added in zip(result, _added(totals, rows, weights, entry[FACTOR]), strict=True):
            own += added
    return result


def _added(tile: Tile, rows: Sequence[Pointer], weights: Pointer, factor: Any) -> Tile:
    def step_on(total: Vector, inputs: Vector, vector: Vector) -> Vector:
        return as_summed(dot(QUADS, total, inputs, vector) if QUADS else total + byte_pair_products(vector, inputs))

    sums = tile if QUADS else [[reinterpret(splat(row[0]), np.int16)] * VECTORS for row in rows]
    for step in range(STEPS):
        vectors = [load(weights + (step * COLUMNS + number * LANES)) for number in range(VECTORS)]
        sums = [
            [step_on(total, splat(row[1 + step]), vector) for total, vector in zip(own, vectors, strict=True)]
            for row, own in zip(rows, sums, strict=True)
        ]
        keep_order()
    if QUADS:
        return sums
    pairs = map(zip, tile, sums)
    return [[dot(PAIRS, total, each, splat(factor)) for total, each in own] for own in pairs]


@unrolled
def _finish(kernel: DynamicProduct, tile: Tile, index: Any, panels: Sequence[Any]) -> None:
    lists, zero = kernel.lists, convert(kernel.lists.zero[0], INT32)
    for number, column in enumerate(zip(*tile, strict=True)):
        panel, offset = panels[number // VECTORS], number % VECTORS * LANES
        channel = panel * COLUMNS + offset
        terms = kernel.weights + ((panel + 1) * kernel.panel_words + offset - TERMS * COLUMNS)
        start, for_zero, for_sum = (load(terms + n * COLUMNS) for n in range(TERMS))
        for row, total in enumerate(column):
            pixel = index * lists.tile_rows + row
            with when((channel < kernel.channels) & (pixel < lists.rows)):
                exact = total + (start + for_zero * zero) + for_sum * lists.words[index * lists.pitch + 1 + row]
                value = kernel.epilogue.interleaved(convert(exact, FLOAT32), pixel, channel)
                store_partial(kernel.y + (pixel * kernel.channels + channel), value, kernel.channels - channel)


def _words(stored: np.ndarray) -> np.ndarray:
    """Bytes of [channels, depth], joined in the order in which they lie, since a transposed copy of bytes is slow."""
    if stored.strides[0] > 1 or stored.shape[1] % SPAN:
        return np.ascontiguousarray(np.pad(stored, ((0, 0), (0, -stored.shape[1] % SPAN)))).view(np.uint32)
    low, high = (stored.T[n + 1 :: 4].astype(np.uint16) << 8 | stored.T[n::4] for n in (0, 2))
    return (high.astype(np.uint32) << 16 | low).T


def _packed(zero_points: Sequence[int], weights: np.ndarray, bias: np.ndarray, taken: np.ndarray) -> np.ndarray:
    (channels, depth), flip = weights.shape, 0x80808080 if (weights.dtype == UINT8) == bool(QUADS) else 0
    panels = aligned_empty((ceil_div(channels, COLUMNS), round_up(depth, SPAN) // 4 + TERMS, COLUMNS), INT32)
    sums = np.empty(channels, np.int64)
    for rows in pieces(weights, 512):
        words, sums[rows] = whole_panels(_words(weights[rows].view(UINT8)), COLUMNS), channel_sums(weights[rows])
        target = panels[rows.start // COLUMNS : rows.stop // COLUMNS, :-TERMS]
        np.bitwise_xor(words, np.uint32(flip), out=target.view(np.uint32))
    panels[:, -TERMS:] = whole_panels(_terms(zero_points, weights, sums, bias, taken), COLUMNS)
    return panels


def _terms(
    zero_points: Sequence[int], weights: np.ndarray, sums: np.ndarray, bias: np.ndarray, taken: np.ndarray
) -> np.ndarray:
    """With `w` for the weights as int8, `z` for their zero point likewise, and `d = x - zero`:

    sum((w - z) * x) - zero * taken = sum(w * d) - z * sum(d) + zero * (sum(w - z) - taken)
    """
    depth, offset = weights.shape[1], 128 if weights.dtype == UINT8 else 0
    own, sums = np.array(zero_points, np.int64) - offset, sums - offset * depth
    start, for_zero = bias, sums - own * depth - taken.reshape(-1)
    if QUADS:  # it multiplies `d + zero - _SHIFT`, also where the depth is padded with stored zeros
        sums = sums - offset * (-depth % SPAN)
        start, for_zero = start + _SHIFT * sums, for_zero - sums
    return np.stack(np.broadcast_arrays(start, for_zero, -own), axis=1).astype(INT32)


def _plain_zero_points(operand: Operand) -> Sequence[int]:
    return operand.quantization.zero_points if operand.quantization else (0,)


def rest_of_layer(node: Node, is_free: IsFree) -> list[Node]:
    """The other nodes of the layer whose product is `node`; none if it is no such product."""
    if node.op != ops.FullyConnected() or node.output.dtype != INT32 or not (QUADS or TARGET.has("ssse3")):
        return []
    x, weights, bias = node.inputs
    if x.dtype != UINT8 or any(_plain_zero_points(x)) or not (weights.constant and bias.constant):
        return []
    less = node.output.sole_consumer
    if not (less and less.op == ops.Sub() and less.inputs[0] is node.output and less.output.shape == node.output.shape):
        return []
    times, real = less.inputs[1].producer, less.output.sole_consumer
    if not (times and times.op == ops.Mul() and real and real.op == ops.Cast(dtype=FLOAT32)):
        return []
    (zero, taken), (channels, depth) = times.inputs, weights.shape
    if not (zero.producer and zero.producer.op == ops.Cast(dtype=INT32) and zero.producer.inputs[0].dtype == UINT8):
        return []
    fits = zero.type.size == 1 and taken.constant and taken.shape[-1:] == (channels,) and taken.type.size == channels
    nodes = [times, less, real, *[zero.producer] * (zero.sole_consumer is times)]
    if not (fits and times.output.sole_consumer and all(map(is_free, nodes)) and min(channels, depth) >= SPAN):
        return []
    return [*nodes, *channel_epilogue_nodes(real, is_free)]


def build_layer(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node, times, _, real, *rest), store = nodes, context.weights
    (x, weights, bias), (zero, taken) = node.inputs, times.inputs
    assert zero.producer
    (channels, depth), zero_points = weights.shape, _plain_zero_points(weights)
    rows, spans = x.type.size // depth, ceil_div(depth, SPAN)
    tile_rows = 1 if not is_open(rows) and rows == 1 else ROWS
    tiles, entry_words = ceil_div(rows, tile_rows), ENTRY_HEAD + tile_rows * ROW_WORDS
    pitch = round_up(1 + tile_rows + (1 if QUADS else 2) * spans * entry_words, 16)
    is_wide = zero.producer not in rest
    lists = Lists(
        words=scratch(tiles * pitch, INT32),
        pitch=pitch,
        rows=rows,
        tile_rows=tile_rows,
        zero=store.address(zero if is_wide else zero.producer.inputs[0]),
    )
    listing = ListSpans(x=store.address(x), depth=depth, lists=lists, parts=context.parts(x.type.size * CYCLE, tiles))
    epilogue, result = build_epilogue([real, *rest[not is_wide :]], -1, store)
    seconds, panels = (
        memory_seconds(node) + rows * channels * depth / (3 * MACS_PER_SECOND),
        ceil_div(channels, COLUMNS),
    )
    pack = functools.partial(_packed, zero_points)
    product = DynamicProduct(
        lists=lists,
        weights=store.packed(("words", weights.dtype, zero_points), pack, weights, bias, taken),
        panel_words=(spans * STEPS + TERMS) * COLUMNS,
        y=buffer(result),
        channels=channels,
        band=max(1, budgets.MATMUL_BAND // (5 * spans * entry_words)),
        epilogue=epilogue,
        streams=STREAMS if tile_rows == 1 else 1,
        parts=context.parts(seconds, panels),
    )
    return CompiledStep([listing, product], method=f"dynamic product, tile {tile_rows}x{product.streams * COLUMNS}")
