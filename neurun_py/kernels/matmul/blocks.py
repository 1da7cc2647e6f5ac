"""BlockFullyConnected and its routed form. The levels stay packed in memory, and are taken apart in registers.

A first kernel cuts each row of the input into spans that lie within one block, rounds them to bytes where the
operation allows it, and notes each span's scale and sum. The product then adds up levels times inputs over a span,
and only that total meets the zero point and the scales.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.executable.arrays import aligned_empty
from neurun_py.ir import Node, ops
from neurun_py.ir.pieces import pieces
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import FLOAT32, INT8
from neurun_py.kernels import budgets
from neurun_py.kernels.epilogue import Epilogue, build_epilogue, channel_epilogue_nodes
from neurun_py.kernels.matmul import experts
from neurun_py.kernels.matmul.routes import Routes, input_row, most_slots, sorting
from neurun_py.kernels.matmul.tiles import (
    STREAM_LEAD,
    STREAMS,
    Tile,
    fetch,
    fetch_next_panel,
    spread_panels,
    whole_panels,
)
from neurun_py.kernels.rule import CYCLE, MACS_PER_SECOND, Context, Rule, memory_seconds
from neurun_py.semantics.products import NO_SUCH_EXPERT, unpacked
from neurun_py.simd import (
    LANES,
    REGISTERS,
    TARGET,
    Kernel,
    Pointer,
    Vector,
    absolute,
    aligned,
    ceil_div,
    convert,
    fma,
    fold_lanes,
    gather,
    iota,
    join,
    keep_order,
    load,
    maximum,
    minimum,
    parameters,
    reinterpret,
    round_even,
    round_up,
    scratch,
    share,
    splat,
    static,
    store,
    store_partial,
    unrolled,
    when,
    where,
    zeros,
)
from neurun_py.simd.lookup import gather_close
from neurun_py.simd.widening import MOST_STEPS, SIGNED_LEVELS, WIDEST_LEVELS, LevelProducts, narrowest, widened

VECTORS = 2  # of a panel
COLUMNS = VECTORS * LANES
ROWS = 6 if REGISTERS == 32 else 3  # of a tile; each has totals for the span, and for the whole depth
LONGEST_SPAN = 4 * MOST_STEPS
# For one row. With several streams, the arithmetic leaves the processor too little time to run ahead by itself.
_STREAMS = STREAMS if STREAM_LEAD else min(STREAMS, 2)
_FETCH_AHEAD = 256  # words
_SETS = 4 if REGISTERS == 32 else 2
# Where one instruction looks up 16 floats, that is quicker than a mask and a conversion.
_PLAIN_CODES = tuple(range(16)) if LANES == 16 and TARGET.has("avx512f") else ()


@parameters
class Spans:
    """The input, as the product reads it."""

    values: Pointer  # [tiles, count, tile_rows, length]: int8 or float32, with zeros beyond the depth
    notes: Pointer  # [tiles, count, tile_rows, 2]: a span's scale, and its real sum times `-zero`
    length: int = static()
    tile_rows: int = static()  # spare ones repeat the last row
    count: int
    in_block: int
    rows: int
    routes: Routes | None  # then the rows are its slots, and `rows` is not used


@unrolled
def _row_count(spans: Spans) -> Any:
    """With the spare ones."""
    return round_up(spans.rows, spans.tile_rows) if spans.routes is None else spans.routes.starts[spans.routes.experts]


@unrolled
def _source_row(spans: Spans, row: Any) -> Any:
    return minimum(row, spans.rows - 1) if spans.routes is None else input_row(spans.routes, row)


@unrolled
def _experts(spans: Spans) -> Any:
    return 1 if spans.routes is None else spans.routes.experts


@unrolled
def _rows_of(spans: Spans, expert: Any) -> tuple[Any, Any]:
    if spans.routes is None:
        return 0 * expert, spans.rows
    return spans.routes.starts[expert], spans.routes.stops[expert]


@parameters
class CutSpans(Kernel):
    x: Pointer
    depth: int
    spans: Spans
    zero: float  # that of all weights, or 1 where each block has its own

    def run(self, worker: int, workers: int) -> None:
        spans = self.spans
        first, last = share(_row_count(spans), worker, workers)
        for row in range(first, last):
            x = self.x + _source_row(spans, row) * self.depth
            for block in range(0, spans.count, spans.in_block):
                peaks = zeros()
                for span in range(block, block + spans.in_block):
                    peaks = _peaks(self, peaks, x, span)
                for span in range(block, block + spans.in_block):
                    _cut(self, peaks, x, row, span)


def _span_vectors(kernel: CutSpans, x: Pointer, span: Any) -> list[Vector]:
    vectors = []
    for offset in range(0, kernel.spans.length, LANES):
        start = minimum(span * kernel.spans.length + offset, kernel.depth)
        vector = load(x + start)
        vectors.append(where(iota() < convert(kernel.depth - start, np.int32), vector, 0.0))
    return vectors


@unrolled
def _peaks(kernel: CutSpans, peaks: Vector, x: Pointer, span: Any) -> Vector:
    for vector in _span_vectors(kernel, x, span):
        peaks = maximum(peaks, absolute(vector))
    return peaks


@unrolled
def _cut(kernel: CutSpans, peaks: Vector, source: Pointer, row: Any, span: Any) -> None:
    spans, vectors, scale = kernel.spans, _span_vectors(kernel, source, span), 1.0
    stored = vectors
    if spans.values.dtype == INT8:
        peak = fold_lanes(peaks, maximum)
        # A block whose reciprocal would overflow counts as zeros. A NaN or an infinity reaches the result by the sum.
        scale, reciprocal = peak / 127.0, where(peak > 1e-36, 127.0 / peak, 0.0)
        vectors = [round_even(vector * reciprocal) for vector in vectors]
        stored = [convert(convert(where(x == x, x, 0.0), np.int32), INT8) for x in vectors]
    place = (row // spans.tile_rows * spans.count + span) * spans.tile_rows + row % spans.tile_rows
    for number, vector in enumerate(stored):
        store(spans.values + (place * spans.length + number * LANES), vector)
    total = fold_lanes(sum(vectors[1:], vectors[0]), lambda a, b: a + b)
    spans.notes[2 * place], spans.notes[2 * place + 1] = scale, total * scale * -kernel.zero


@parameters
class BlockProduct(Kernel):
    spans: Spans
    # [experts, panels, blocks], each with a row of scales, perhaps one of zero points, and its levels: see `_words`
    weights: Pointer
    has_zeros: bool = static()
    codes: Pointer | None
    bias: Pointer
    y: Pointer
    channels: int
    blocks: int
    band: int  # the rows that stay in the cache while the panels pass
    epilogue: Epilogue
    bits: int = static()  # 4 or 8
    streams: int = static()  # the panels of a tile
    room: Pointer | None  # for each worker, a panel with a byte for each level: many rows repay taking it apart once

    def run(self, worker: int, workers: int) -> None:
        spans, count = self.spans, ceil_div(self.channels, COLUMNS)
        first, last = share(count, worker, workers)
        gap = ceil_div(last - first, self.streams)
        for expert in range(_experts(spans)):
            (start, stop), base = _rows_of(spans, expert), expert * count
            for top in range(start, stop, self.band):
                for panel in range(base + first, base + first + gap):
                    panels = spread_panels(panel, gap, base + last, self.streams)
                    for span in range(_spans_to_unpack(self)):
                        _unpack(self, panel, span, worker)
                    for row in range(top, min(top + self.band, stop), spans.tile_rows):
                        tile, block, left = _initial(self, panels), 0, spans.in_block
                        for span in range(spans.count):
                            tile = _add_span(self, tile, row, span, panels, block, worker)
                            left -= 1
                            if left == 0:
                                block, left = block + 1, spans.in_block
                        _finish(self, tile, row, stop, panels, base)


def _columns(table: Pointer, index: Any) -> list[Vector]:
    return [widened(load(table + (index * COLUMNS + number * LANES))) for number in range(VECTORS)]


def _span_at(kernel: BlockProduct, table: Pointer, bits: int, panel: Any, span: Any) -> Pointer:
    return table + (panel * kernel.spans.count + span) * (kernel.spans.length * bits // 32 * COLUMNS)


def _scales_at(kernel: BlockProduct, panel: Any, block: Any) -> Pointer:
    levels = kernel.spans.in_block * (kernel.spans.length * kernel.bits // 8 // kernel.weights.dtype.itemsize)
    return kernel.weights + (panel * kernel.blocks + block) * (1 + kernel.has_zeros + levels) * COLUMNS


def _levels_at(kernel: BlockProduct, panel: Any, block: Any, span: Any) -> Pointer:
    first = reinterpret(_scales_at(kernel, panel, block) + (1 + kernel.has_zeros) * COLUMNS, np.int32)
    return _span_at(kernel, first, kernel.bits, 0, span - block * kernel.spans.in_block)


def _four_levels(levels: Pointer, bits: int, step: int) -> list[Vector]:
    word, half = divmod(step, 8 // bits)
    vectors = [load(levels + (word * COLUMNS + number * LANES)) for number in range(VECTORS)]
    return [vector >> 4 * half & 0x0F0F0F0F if bits == 4 else vector for vector in vectors]


@unrolled
def _spans_to_unpack(kernel: BlockProduct) -> Any:
    return 0 if kernel.room is None else kernel.spans.count


@unrolled
def _unpack(kernel: BlockProduct, panel: Any, span: Any, worker: Any) -> None:
    if kernel.room is not None:
        source = _levels_at(kernel, panel, span // kernel.spans.in_block, span)
        target = _span_at(kernel, kernel.room, 8, worker, span)
        for step in range(kernel.spans.length // 4):
            store(target + step * COLUMNS, join(_four_levels(source, 4, step)))


@unrolled
def _initial(kernel: BlockProduct, panels: Sequence[Any]) -> Tile:
    """A row for each of the input's, panel after panel."""
    return [_columns(kernel.bias, panel) for panel in panels for _ in range(kernel.spans.tile_rows)]


def _integer_totals(length: int, rows: Sequence[Pointer], levels: Pointer, bits: int) -> Tile:
    sums = [[LevelProducts(zeros(LANES, np.int32)) for _ in range(VECTORS)] for _ in rows]
    for step in range(length // 4):
        vectors = _four_levels(levels, bits, step)
        for row, totals in zip(rows, sums, strict=True):
            inputs = reinterpret(row, np.int32)[step]
            for total, vector in zip(totals, vectors, strict=True):
                total.add(vector, inputs)
        if len(rows) > 1 and (step + 1) % (8 // bits) == 0:
            keep_order()
    return [[convert(total.total(), np.float32) for total in totals] for totals in sums]


def _decoded(levels: Vector, codes: Pointer | None) -> Vector:
    if codes is None:
        return convert(levels, np.float32)
    if LANES == 8:
        return where(levels < 8, gather_close(codes, levels & 7), gather_close(codes + 8, levels & 7))
    return (gather_close if LANES == 16 else gather)(codes, levels)


def _float_totals(length: int, rows: Sequence[Pointer], levels: Pointer, bits: int, codes: Pointer | None) -> Tile:
    # One row has too few totals to hide the latency of a multiply-add, so several sets of them take turns.
    sets = [[[zeros()] * VECTORS] * len(rows)] * (_SETS if len(rows) == 1 else 1)
    for index in range(length):
        word, place = divmod(index, 32 // bits)
        shift = place % 4 * 8 + place // 4 * 4
        words = [load(levels + (word * COLUMNS + number * LANES)) for number in range(VECTORS)]
        vectors = [_decoded(each >> shift & (1 << bits) - 1, codes) for each in words]
        sets[index % len(sets)] = [
            [fma(row[index], vector, total) for vector, total in zip(vectors, totals, strict=True)]
            for row, totals in zip(rows, sets[index % len(sets)], strict=True)
        ]
        if len(rows) > 1 and place % 4 == 3:
            keep_order()
    return [[sum(rest, first) for first, *rest in zip(*totals, strict=True)] for totals in zip(*sets, strict=True)]


@unrolled
def _add_span(
    kernel: BlockProduct, tile: Tile, row: Any, span: Any, panels: Sequence[Any], block: Any, worker: Any
) -> Tile:
    spans, result = kernel.spans, []
    places = [row * spans.count + span * spans.tile_rows + number for number in range(spans.tile_rows)]
    rows = [spans.values + place * spans.length for place in places]
    for number, panel in enumerate(panels):
        levels, bits = _levels_at(kernel, panel, block, span), kernel.bits
        if len(rows) > 1:
            following = _levels_at(kernel, panel + 1, block, span)
            fetch_next_panel(following, spans.length * bits // 32 * COLUMNS, row // len(rows))
        elif len(panels) > 1:
            fetch(levels + _FETCH_AHEAD, spans.length * bits // 32 * COLUMNS)
        if kernel.room is not None:
            levels, bits = _span_at(kernel, kernel.room, 8, worker, span), 8
        if spans.values.dtype == INT8:
            sums = _integer_totals(spans.length, rows, levels, bits)
        else:
            sums = _float_totals(spans.length, rows, levels, bits, kernel.codes)
        head = _scales_at(kernel, panel, block)
        scales, offsets = _columns(head, 0), _columns(head, 1) if kernel.has_zeros else None
        for place, products, totals in zip(places, sums, tile[number * len(rows) :], strict=False):
            scale, shift = (splat(spans.notes[2 * place + n]) for n in (0, 1))
            real = [fma(x, scale, shift * offsets[n] if offsets else shift) for n, x in enumerate(products)]
            result.append(list(map(fma, real, scales, totals)))
        keep_order()
    return result


@unrolled
def _finish(kernel: BlockProduct, tile: Tile, first: Any, stop: Any, panels: Sequence[Any], base: Any) -> None:
    routes = kernel.spans.routes
    for index, totals in enumerate(tile):
        panel, row = panels[index // kernel.spans.tile_rows] - base, first + index % kernel.spans.tile_rows
        pixel = row if routes is None else routes.rows[row]
        for number, total in enumerate(totals):
            channel = panel * COLUMNS + number * LANES
            with when((channel < kernel.channels) & (row < stop)):
                value = kernel.epilogue.interleaved(total, pixel, channel)
                store_partial(kernel.y + (pixel * kernel.channels + channel), value, kernel.channels - channel)


def _words(packed: np.ndarray, bits: int, signed: bool) -> np.ndarray:
    """[channels, words]. A word's bytes are four levels, or hold four in their lower halves and the next four above."""
    packed = packed.reshape(len(packed), -1)
    if bits == 8:
        return np.ascontiguousarray(packed ^ np.uint8(128) if signed else packed).view(np.int32)
    if bits == 2:
        levels = unpacked(packed, 2)
        packed = levels[:, ::2] | levels[:, 1::2] << 4
    # Levels 0 to 7 go to the order 0 4 1 5 2 6 3 7, by two swaps of bit fields.
    words = np.array(packed, order="C").view(np.uint32)
    for distance, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
        swap = (words >> distance ^ words) & mask
        words ^= swap | swap << distance
    return words.view(np.int32)


def _packed(bits: int, signed: bool, levels: np.ndarray, scales: np.ndarray, zero_points: np.ndarray) -> np.ndarray:
    """`BlockProduct.weights`, in the type that holds the scales and the zero points."""
    (channels, blocks), tables = scales.shape, [scales, zero_points - 128 * signed] if zero_points.shape else [scales]
    heads = narrowest(np.stack(tables, axis=2).reshape(channels, -1))
    rows = len(tables) + levels[0].size // blocks * max(bits, 4) // bits // heads.itemsize
    panels = aligned_empty((ceil_div(channels, COLUMNS), blocks, rows * COLUMNS), heads.dtype)
    head, words = panels[..., : len(tables) * COLUMNS], panels[..., len(tables) * COLUMNS :].view(np.int32)
    for part in pieces(levels, COLUMNS):
        own = slice(part.start // COLUMNS, part.stop // COLUMNS)
        head[own] = whole_panels(heads[part], COLUMNS).reshape(head[own].shape)
        words[own] = whole_panels(_words(levels[part], bits, signed), COLUMNS).reshape(words[own].shape)
    return panels


def _as_one_layer(table: np.ndarray) -> np.ndarray:
    """[experts, channels, ...] as [channels, ...], where each expert begins a panel."""
    if table.ndim and (spare := -table.shape[1] % COLUMNS):
        table = np.pad(table, [(0, 0), (0, spare), *[(0, 0)] * (table.ndim - 2)])
    return table.reshape(-1, *table.shape[2:]) if table.ndim else table


def _refusal(node: Node) -> str | None:
    if node.inputs[0].dtype != FLOAT32:
        return f"it has no {node.op.name} on {node.inputs[0].dtype}"
    return None if all(x.constant for x in node.inputs[1:]) else "it takes only constant weights"


def _seconds(node: Node, options: Options | None = None) -> float:
    return memory_seconds(node) + node.output.type.size * node.inputs[0].shape[-1] / MACS_PER_SECOND


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, packed = nodes[0], context.weights.packed
    op = node.op.plain if isinstance(node.op, ops.Routed) else node.op
    assert isinstance(op, ops.BlockFullyConnected)
    x, levels, scales, zero_points, bias, *choices = node.inputs
    (channels, blocks), depth, bits = scales.shape[-2:], x.shape[-1], max(op.bits, 4)
    rows, length = x.shape[0] if choices else x.type.size // depth, LONGEST_SPAN if op.block % LONGEST_SPAN == 0 else 16
    dtype = INT8 if op.int8_inputs and bits <= WIDEST_LEVELS and not op.codes else FLOAT32
    signed = dtype == INT8 and bits == 8 and SIGNED_LEVELS
    count = blocks * op.block // length
    tile_rows = 1 if not is_open(rows) and rows == 1 else ROWS
    sort = sorting(node, tile_rows, context) if choices else None
    room = most_slots(node, tile_rows) if sort else round_up(rows, tile_rows)
    parts = context.parts((experts.seconds if sort else _seconds)(node), ceil_div(channels, COLUMNS))
    spans = Spans(
        values=scratch(room * count * length, dtype),
        notes=scratch(room * count * 2, FLOAT32),
        length=length,
        tile_rows=tile_rows,
        count=count,
        in_block=op.block // length,
        rows=rows,
        routes=sort.routes if sort else None,
    )
    cut = CutSpans(
        x=context.weights.address(x),
        depth=depth,
        spans=spans,
        zero=1.0 if zero_points.shape else zero_points.data.item() - 128.0 * signed,
        parts=context.parts((room if sort else rows) * depth * CYCLE / 2, rows),
    )
    unpacks, flat = tile_rows > 1 and bits == 4 and dtype == INT8, _as_one_layer if sort else np.asarray
    epilogue, result = build_epilogue(nodes, -1, context.weights)
    tables, codes = (
        (levels, scales, zero_points),
        op.codes or (_PLAIN_CODES if (bits, dtype, tile_rows) == (4, FLOAT32, 1) else ()),
    )
    product = BlockProduct(
        spans=spans,
        weights=packed(("blocks", op.bits, signed), lambda *data: _packed(op.bits, signed, *map(flat, data)), *tables),
        has_zeros=bool(zero_points.shape),
        codes=aligned(np.array(codes, FLOAT32)) if codes else None,
        bias=packed("block bias", lambda data: whole_panels(flat(data)[:, None], COLUMNS), bias),
        y=buffer(result),
        channels=channels,
        band=max(1, budgets.MATMUL_BAND // (count * (length * dtype.itemsize + 8) * tile_rows)) * tile_rows,
        epilogue=epilogue,
        bits=bits,
        blocks=blocks,
        streams=_STREAMS if tile_rows == 1 else 1,
        room=scratch(parts * count * length // 4 * COLUMNS, np.int32) if unpacks else None,
        parts=parts,
    )
    method = f"{op.bits}-bit blocks, {dtype} inputs, tile {tile_rows}x{COLUMNS}"
    return CompiledStep([*filter(None, [sort]), cut, product], method=method, failure=NO_SUCH_EXPERT if sort else "")


RULES = (
    Rule(
        operations=(ops.BlockFullyConnected,),
        refusal=_refusal,
        cost=_seconds,
        extend=channel_epilogue_nodes,
        build=_build,
        priority=2,
    ),
    Rule(operations=(ops.RoutedBlockFullyConnected,), refusal=experts.refusal, cost=experts.seconds, build=_build),
)
