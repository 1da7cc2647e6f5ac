"""BlockFullyConnected and its routed form. The levels stay packed in memory, and are taken apart in registers.

A first kernel cuts each row of the input into spans that lie within one block, rounds them to bytes where the
operation allows it, and notes each span's scale and sum. The product then adds up levels times inputs over a span,
and only that total meets the zero point and the scales.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.executable.arrays import aligned_empty
from neurun_py.ir import Node, ops
from neurun_py.ir.pieces import pieces
from neurun_py.ir.tensor import FLOAT32, INT8
from neurun_py.kernels.epilogue import Epilogue, build_epilogue, channel_epilogue_nodes
from neurun_py.kernels.matmul import experts
from neurun_py.kernels.matmul.lists import MULTIPLIES_BYTES
from neurun_py.kernels.matmul.panels import PanelTiles, go_on_fetching, panel_product, start_fetching, tile_rows_for
from neurun_py.kernels.matmul.routes import Routes, input_row, most_slots, sorting
from neurun_py.kernels.matmul.tiles import (
    STREAM_LEAD,
    STREAMS,
    Tile,
    fetch,
    octet_products,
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
    Subkernel,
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
    shuffle,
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
from neurun_py.simd.matrices import OCTETS, crossed
from neurun_py.simd.widening import MOST_STEPS, SIGNED_LEVELS, WIDEST_LEVELS, LevelProducts, narrowest, widened

VECTORS = 2  # of a panel
COLUMNS = VECTORS * LANES
ROWS = 6 if REGISTERS == 32 else 3  # of a tile; each has totals for the span, and for the whole depth
LONGEST_SPAN = 4 * MOST_STEPS
# For one row. With several streams, the arithmetic leaves the processor too little time to run ahead by itself.
_STREAMS = STREAMS if STREAM_LEAD else min(STREAMS, 2)
_FETCH_AHEAD = 256 if _STREAMS > 1 else 1024  # words. An expert's panels end before the processor gets ahead by itself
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
class Blocks:
    """The packed weights."""

    # [experts, panels, count], each with a row of scales, perhaps one of zero points, and its levels: see `_words`
    data: Pointer
    panels: int
    count: int
    has_zeros: bool = static()
    bits: int = static()  # 4 or 8
    room: Pointer | None  # for each thread, a panel with a byte for each 4 bits: many rows repay taking it apart once


@parameters
class UnpackPanel(Subkernel):
    spans: Spans
    blocks: Blocks

    def run(self, panel: int, expert: int, thread: int) -> None:
        for span in range(self.spans.count):
            _unpack(self, expert * self.blocks.panels + panel, span, thread)


@parameters
class BlockTiles(PanelTiles):
    spans: Spans
    blocks: Blocks
    codes: Pointer | None
    bias: Pointer
    y: Pointer
    channels: int
    epilogue: Epilogue

    def run(self, first: int, stop: int, panel: int, gap: int, last: int, expert: int, thread: int) -> None:
        spans, base = self.spans, expert * self.blocks.panels
        panels = spread_panels(base + panel, gap, base + last, self.streams)
        ahead, step = _start_fetching(self, base + panel, stop - first)
        for row in range(first, stop, self.height):
            tile, block, left = _initial(self, panels), 0, spans.in_block
            place = row // spans.tile_rows * spans.tile_rows * spans.count + row % spans.tile_rows
            for span in range(spans.count):
                ahead = _go_on_fetching(self, ahead, step)
                tile = _add_span(self, tile, place + span * spans.tile_rows, span, panels, block, thread)
                left -= 1
                if left == 0:
                    block, left = block + 1, spans.in_block
            _finish(self, tile, row, stop, panels, base)


def _columns(table: Pointer, index: Any) -> list[Vector]:
    return [widened(load(table + (index * COLUMNS + number * LANES))) for number in range(VECTORS)]


def _level_words(kernel: Any) -> int:
    """Of a span of a panel."""
    return kernel.spans.length * kernel.blocks.bits // 32 * COLUMNS


def _scales_at(kernel: Any, panel: Any, block: Any) -> Pointer:
    blocks = kernel.blocks
    levels = kernel.spans.in_block * (_level_words(kernel) * 4 // blocks.data.dtype.itemsize)
    return blocks.data + (panel * blocks.count + block) * ((1 + blocks.has_zeros) * COLUMNS + levels)


def _levels_at(kernel: Any, panel: Any, block: Any, span: Any) -> Pointer:
    first = reinterpret(_scales_at(kernel, panel, block) + (1 + kernel.blocks.has_zeros) * COLUMNS, np.int32)
    return first + (span - block * kernel.spans.in_block) * _level_words(kernel)


def _room_at(kernel: Any, thread: Any, span: Any) -> Pointer:
    return kernel.blocks.room + (thread * kernel.spans.count + span) * (2 * _level_words(kernel))


def _halves(levels: Pointer, word: int, half: int) -> list[Vector]:
    """The lower or the upper four bits of each byte of a panel's row."""
    return [load(levels + (word * COLUMNS + number * LANES)) >> 4 * half & 0x0F0F0F0F for number in range(VECTORS)]


@unrolled
def _unpack(kernel: UnpackPanel, panel: Any, span: Any, thread: Any) -> None:
    source, target = _levels_at(kernel, panel, span // kernel.spans.in_block, span), _room_at(kernel, thread, span)
    for word in range(_level_words(kernel) // COLUMNS):
        low, high = (join(_halves(source, word, half)) for half in (0, 1))
        order = np.arange(2 * COLUMNS).reshape(2, COLUMNS)
        store(target + 2 * word * COLUMNS, shuffle(low, high, (order.T if OCTETS else order).ravel().tolist()))


def _span_bytes(tiles: BlockTiles) -> int:
    """Of a panel, with a block's scales."""
    return 4 * _level_words(tiles) + (1 + tiles.blocks.has_zeros) * COLUMNS * tiles.blocks.data.dtype.itemsize


@unrolled
def _start_fetching(tiles: BlockTiles, panel: Any, rows: Any) -> tuple[Pointer, Any]:
    return start_fetching(_scales_at(tiles, panel + 1, 0), _span_bytes(tiles), rows, tiles.height)


@unrolled
def _go_on_fetching(tiles: BlockTiles, ahead: Pointer, step: Any) -> Pointer:
    return go_on_fetching(ahead, step, _span_bytes(tiles)) if tiles.spans.tile_rows > 1 else ahead


@unrolled
def _initial(tiles: BlockTiles, panels: Sequence[Any]) -> Tile:
    """A row for each of the input's, panel after panel."""
    return [_columns(tiles.bias, panel) for panel in panels for _ in range(tiles.height)]


def _integer_sums(rows: Sequence[Pointer], steps: int, levels_of: Callable[[int], list[Vector]], run: int) -> Tile:
    """`run` steps share their loads."""
    sums = [[LevelProducts(zeros(LANES, np.int32)) for _ in range(VECTORS)] for _ in rows]
    for step in range(steps):
        vectors = levels_of(step)
        for row, totals in zip(rows, sums, strict=True):
            inputs = reinterpret(row, np.int32)[step]
            for total, vector in zip(totals, vectors, strict=True):
                total.add(vector, inputs)
        if len(rows) > 1 and (step + 1) % run == 0:
            keep_order()
    return [[total.total() for total in totals] for totals in sums]


def _integer_totals(tiles: BlockTiles, rows: Sequence[Pointer], levels: Pointer) -> Tile:
    """`levels` are those in the room, where there is one."""
    steps, is_unpacked = tiles.spans.length // 4, tiles.blocks.room is not None

    def whole(row: int) -> list[Vector]:
        return [load(levels + (row * COLUMNS + number * LANES)) for number in range(VECTORS)]

    def half(row: int) -> list[Vector]:
        return whole(row) if is_unpacked else _halves(levels, *divmod(row, 2))

    if OCTETS and is_unpacked:
        sums: Tile = crossed(octet_products([[zeros(LANES, np.int32)] * VECTORS] * len(rows), rows, levels, steps))
    elif tiles.blocks.bits == 4:
        sums = _integer_sums(rows, steps, half, 1 if is_unpacked else 2)
    elif WIDEST_LEVELS == 8:
        sums = _integer_sums(rows, steps, whole, 1)
    else:  # as two digits of four bits
        low = _integer_sums(rows, steps, lambda step: half(2 * step), 1)
        high = _integer_sums(rows, steps, lambda step: half(2 * step + 1), 1)
        sums = [[a + (b << 4) for a, b in pairs] for pairs in map(zip, low, high)]
    return [[convert(total, np.float32) for total in totals] for totals in sums]


def _decoded(levels: Vector, codes: Pointer | None) -> Vector:
    if codes is None:
        return convert(levels, np.float32)
    if LANES == 8:
        return where(levels < 8, gather_close(codes, levels & 7), gather_close(codes + 8, levels & 7))
    return (gather_close if LANES == 16 else gather)(codes, levels)


def _float_totals(tiles: BlockTiles, rows: Sequence[Pointer], levels: Pointer) -> Tile:
    length, bits, codes = tiles.spans.length, tiles.blocks.bits, tiles.codes
    # One row has too few totals to hide the latency of a multiply-add, so several sets of them take turns.
    sets = [[[zeros()] * VECTORS] * len(rows)] * (_SETS if tiles.spans.tile_rows == 1 else 1)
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
    kernel: BlockTiles, tile: Tile, first: Any, span: Any, panels: Sequence[Any], block: Any, thread: Any
) -> Tile:
    """`first` is the place of the first row's span."""
    spans, result = kernel.spans, []
    places = [first + number for number in range(kernel.height)]
    rows = [spans.values + place * spans.length for place in places]
    for number, panel in enumerate(panels):
        levels = (
            _levels_at(kernel, panel, block, span) if kernel.blocks.room is None else _room_at(kernel, thread, span)
        )
        if spans.tile_rows == 1:
            fetch(levels + _FETCH_AHEAD, _level_words(kernel))
        sums = (_integer_totals if spans.values.dtype == INT8 else _float_totals)(kernel, rows, levels)
        head = _scales_at(kernel, panel, block)
        scales, offsets = _columns(head, 0), _columns(head, 1) if kernel.blocks.has_zeros else None
        for place, products, totals in zip(places, sums, tile[number * len(rows) :], strict=False):
            scale, shift = (splat(spans.notes[2 * place + n]) for n in (0, 1))
            real = [fma(x, scale, shift * offsets[n] if offsets else shift) for n, x in enumerate(products)]
            result.append(list(map(fma, real, scales, totals)))
        keep_order()
    return result


@unrolled
def _finish(kernel: BlockTiles, tile: Tile, first: Any, stop: Any, panels: Sequence[Any], base: Any) -> None:
    routes = kernel.spans.routes
    for index, totals in enumerate(tile):
        panel, row = panels[index // kernel.height] - base, first + index % kernel.height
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
    """`Blocks.data`, in the type that holds the scales and the zero points."""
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
    may_round = (op.int8_inputs or node.precision == "int8") and not op.codes
    dtype = INT8 if may_round and (bits == 4 or MULTIPLIES_BYTES) else FLOAT32
    signed = dtype == INT8 and bits == 8 and SIGNED_LEVELS
    count = blocks * op.block // length
    tile_rows = tile_rows_for(rows, ROWS)
    sort = sorting(node, tile_rows, context) if choices else None
    room = most_slots(node, tile_rows) if sort else round_up(rows, tile_rows)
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
    flat, panels = _as_one_layer if sort else np.asarray, ceil_div(channels, COLUMNS)
    unpacks = tile_rows > 1 and dtype == INT8 and min(bits, WIDEST_LEVELS) == 4
    tables = levels, scales, zero_points
    weights = Blocks(
        data=packed(("blocks", op.bits, signed), lambda *data: _packed(op.bits, signed, *map(flat, data)), *tables),
        panels=panels,
        count=blocks,
        has_zeros=bool(zero_points.shape),
        bits=bits,
        room=scratch(context.options.threads * count * length * bits // 16 * COLUMNS, np.int32) if unpacks else None,
    )
    epilogue, result = build_epilogue(nodes, -1, context.weights)
    codes = op.codes or (_PLAIN_CODES if (bits, dtype, tile_rows) == (4, FLOAT32, 1) else ())
    tiles = BlockTiles(
        height=tile_rows,
        streams=_STREAMS if tile_rows == 1 else 1,
        spans=spans,
        blocks=weights,
        codes=aligned(np.array(codes, FLOAT32)) if codes else None,
        bias=packed("block bias", lambda data: whole_panels(flat(data)[:, None], COLUMNS), bias),
        y=buffer(result),
        channels=channels,
        epilogue=epilogue,
    )
    seconds, row_bytes = (experts.seconds if sort else _seconds)(node), count * (length * dtype.itemsize + 8)
    unpack = UnpackPanel(spans=spans, blocks=weights) if unpacks else None
    product = panel_product(tiles, rows, row_bytes, panels, seconds, context, spans.routes, unpack)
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
