"""Pixels times packed weights, one register tile at a time."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.matmul.bfloat import multiply_add_pairs
from neurun_py.kernels.matmul.skipping import MARK_BITS, MOST_MARKS, mark_inputs, take_lowest
from neurun_py.kernels.matmul.tiles import (
    STREAMS,
    Tile,
    fetch,
    fetch_stream,
    multiply_add,
    panel_vectors,
    spread_panels,
)
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Subkernel,
    call,
    ceil_div,
    finished,
    fma,
    keep_order,
    local,
    maximum,
    minimum,
    parameters,
    prefetch,
    reinterpret,
    routine,
    share,
    static,
    store,
    store_partial,
    take,
    unrolled,
    where,
    zeros,
)
from neurun_py.simd.kernel import CACHE_LINE


class Walk(Protocol):
    """How a product finds its pixels. Where they run out, a tile overlaps the one before or repeats its last pixel."""

    def begin(self, first: Any) -> Any:
        """The walk's state at pixel `first`."""

    def next_tile(self, rows: int, x: Pointer, start: Any, place: Any, last: Any) -> Any:
        """A tile's input pointers and output pixels, and then the next tile's `start` and `place`."""


@parameters
class RowWalk:
    """Pixels are the rows of a matrix, and `x` is row 0."""

    pitch: int
    may_be_short: bool = static()  # a call's last pixel may have less than a tile of valid pixels before it

    def begin(self, first: Any) -> Any:
        return 0

    def next_tile(self, rows: int, x: Pointer, start: Any, place: Any, last: Any) -> Any:
        if self.may_be_short:
            pixels = [minimum(start + row, last - 1) for row in range(rows)]
        else:
            pixels = [minimum(start, last - rows) + row for row in range(rows)]
        return [x + pixel * self.pitch for pixel in pixels], pixels, start + rows, place


@parameters
class PackedProduct(Subkernel):
    rows: int = static()
    vectors: int = static()  # of a panel
    span: int = static()  # the panels of a tile, which belong to one group
    unroll: int = static()  # it divides `depth`
    narrow: bool = static()  # a group has fewer channels than a panel has columns
    halved: bool = static()  # then half of the last vector is enough, which some processors do twice as fast
    # What it fetches into the cache as it goes: the next block of weights, or the floats that its caller wants next.
    # With one row, that is what lies further on in its "streams".
    # Two calls may each take a "part" of that block. `wanted_size` is then the other's tiles: negative if it was first.
    fetches: Literal["nothing", "streams", "weights", "part", "wanted"] = static()
    skips: bool = static()  # inputs that are zero throughout a tile
    walk: Walk
    epilogue: Epilogue
    weights: Pointer  # [panels, segments, depth, columns]: floats of 32 or 16 bits, 8-bit integers or pairs of bfloat16
    bias: Pointer  # [panels, columns]
    scales: Pointer | None  # like the bias, for 8-bit weights
    # Each pixel reads `segments` runs of `depth` inputs, at the same offsets. None stands for one run, at 0.
    offsets: Pointer | None
    segments: int
    depth: int
    panel_inputs: Pointer | None  # each panel's first input channel, where there are groups
    panel_outputs: Pointer  # and first output channel
    panels: int
    block: int  # the panels that stay in the cache together
    output_pitch: int
    group_channels: int
    finite: Pointer | None = None  # only held
    # A panel has a part of the depth, and those that do not start at input 0 add to the results. Tiles may not overlap.
    continues: bool = static(default=False)

    def run(
        self,
        x: Pointer,
        y: Pointer,
        first: int,
        last: int,
        first_panel: int,
        last_panel: int,
        wanted: Pointer,
        wanted_size: int,
    ) -> None:
        """Pixels `first` to `last`. The walk says what `x` points to, and `fetches` what is `wanted`."""
        ahead, step = _first_fetch(self, last - first, last_panel - first_panel, wanted, wanted_size)
        block, marks = first_panel, _room_for_marks(self)
        while block < last_panel:
            block_end = min(block + self.block, last_panel)
            ahead, step = _block_fetch(self, ahead, step, block_end, wanted_size)
            gap = ceil_div(block_end - block, self.span)
            start, place = first, _begin(self, first)
            while start < last:
                inputs, pixels, start, place = _next_tile(self, x, start, place, last)
                if self.skips:
                    _mark(self, inputs, marks)
                for panel in range(block, block + gap):
                    panels = spread_panels(panel, gap, block_end, self.span)
                    tile, weights = _initial(self, panels, y, pixels), _weights(self, panels)
                    if self.skips:
                        tile, ahead = _add_marked(self, tile, inputs, marks, weights, ahead, step)
                    else:
                        for segment in range(self.segments):
                            sources = _segment(self, inputs, panel, segment)
                            for index in range(0, self.depth, self.unroll):
                                tile, weights, ahead = _accumulate(self, tile, sources, index, weights, ahead, step)
                    _finish(self, tile, y, pixels, panels)
            block = block_end


@unrolled
def _room_for_marks(product: PackedProduct) -> Any:
    return local(MOST_MARKS, "int64") if product.skips else 0


@routine
def _mark(product: PackedProduct, inputs: Sequence[Pointer], marks: Pointer) -> None:
    for segment in range(product.segments):
        marks = mark_inputs(_segment(product, inputs, 0, segment), product.depth, marks)


@routine
def _add_marked(
    product: PackedProduct, tile: Tile, inputs: Any, marks: Pointer, weights: Any, ahead: Pointer, step: int
) -> tuple[Tile, Pointer]:
    for segment in range(product.segments):
        for first in range(0, product.depth, MARK_BITS):
            sources = _moved(_segment(product, inputs, 0, segment), first)
            rows, mark = _moved(weights, (segment * product.depth + first) * product.vectors * LANES), marks[0]
            marks += 1
            while mark:
                index, mark = take_lowest(mark)
                own = _moved(rows, index * product.vectors * LANES)
                tile, _, ahead = _accumulate(product, tile, sources, index, own, ahead, step)
    return tile, ahead


@unrolled
def _moved(pointers: Sequence[Pointer], count: Any) -> list[Pointer]:
    return [pointer + count for pointer in pointers]


def _turn_bytes(product: PackedProduct) -> int:
    """The weights that one turn of the inner loop reads."""
    return product.unroll * product.vectors * LANES * product.weights.dtype.itemsize


def _fetches(product: PackedProduct) -> int:
    """Prefetches in one turn of the inner loop: for weights, enough for half of those that it reads."""
    for_weights = ceil_div(_turn_bytes(product), 2 * CACHE_LINE)
    return {"weights": for_weights, "part": for_weights, "wanted": product.unroll}.get(product.fetches, 0)


@unrolled
def _first_fetch(
    product: PackedProduct, pixels: Any, panels: Any, wanted: Pointer, wanted_size: Any
) -> tuple[Pointer, Any]:
    """Where prefetching starts, and the bytes from one to the next that spread it evenly over the work."""
    ahead, tiles = reinterpret(wanted, "uint8"), ceil_div(pixels, product.rows)
    if not _fetches(product):
        return ahead, 0
    if product.fetches != "wanted":
        nbytes, turns = (
            _turn_bytes(product),
            tiles + (maximum(wanted_size, -wanted_size) if product.fetches == "part" else 0),
        )
    else:
        nbytes, turns = 4 * wanted_size, tiles * panels * product.segments * product.depth // product.unroll
    nbytes = nbytes * 3 // 2 if product.skips else nbytes  # it takes fewer turns
    return ahead, minimum(ceil_div(nbytes, turns * _fetches(product)), CACHE_LINE)


@unrolled
def _block_fetch(product: PackedProduct, ahead: Pointer, step: Any, block_end: Any, other: Any) -> tuple[Pointer, Any]:
    if product.fetches not in ("weights", "part"):
        return ahead, step
    ahead = reinterpret(_weights(product, [block_end])[0], "uint8")
    if product.fetches == "part":
        ahead += maximum(-other, 0) * product.block * product.depth // product.unroll * _fetches(product) * step
    return ahead, where(block_end < product.panels, step, 0)


@unrolled
def _begin(product: PackedProduct, first: Any) -> Any:
    return product.walk.begin(first)


@unrolled
def _next_tile(product: PackedProduct, x: Pointer, start: Any, place: Any, last: Any) -> Any:
    return product.walk.next_tile(product.rows, x, start, place, last)


@unrolled
def _weights(product: PackedProduct, panels: Sequence[Any]) -> list[Pointer]:
    return [product.weights + panel * (product.segments * product.depth * product.vectors * LANES) for panel in panels]


@unrolled
def _segment(product: PackedProduct, inputs: Sequence[Pointer], panel: Any, segment: Any) -> list[Pointer]:
    offset = 0 if product.offsets is None else product.offsets[segment]
    offset += 0 if product.panel_inputs is None else product.panel_inputs[panel]
    return [pointer + offset for pointer in inputs]


@unrolled
def _accumulate(
    product: PackedProduct, tile: Tile, sources: Any, index: Any, weights: Any, ahead: Pointer, step: Any
) -> Any:
    sources = [source + index for source in sources]
    for panel in weights if product.fetches == "streams" else ():
        fetch_stream(panel, product.unroll * product.vectors * LANES)
    for turn in range(product.unroll):
        tile = (multiply_add_pairs if product.weights.dtype == "uint32" else multiply_add)(tile, sources, turn, weights)
        weights = [panel + product.vectors * LANES for panel in weights]
        tile = [list(map(finished, totals)) for totals in tile]
        keep_order()
    for _ in range(_fetches(product)):
        prefetch(ahead)
        ahead += step
    return tile, weights, ahead


def _per_channel(product: PackedProduct, table: Pointer, panels: Sequence[Any]) -> list[Any]:
    starts = [table + panel * product.vectors * LANES for panel in panels]
    *vectors, last = panel_vectors(starts, product.span * product.vectors)
    return [*vectors, take(last, 0, LANES // 2) if product.halved else last]


@unrolled
def _initial(product: PackedProduct, panels: Sequence[Any], y: Pointer, pixels: Sequence[Any]) -> Tile:
    if product.continues:
        assert product.panel_inputs is not None
        first, is_first = y + product.panel_outputs[panels[0]], product.panel_inputs[panels[0]] == 0
        starts = [where(is_first, product.bias, first + pixel * product.output_pitch) for pixel in pixels]
        return [panel_vectors([start], product.vectors) for start in starts]
    for panel in panels if product.span == STREAMS > 1 else ():
        fetch(product.bias + (panel + 1) * product.vectors * LANES, product.vectors * LANES)
    starts = _per_channel(product, product.bias, panels)
    return [starts if product.scales is None else [zeros(start.lanes) for start in starts]] * product.rows


@unrolled
def _finish(product: PackedProduct, tile: Tile, y: Pointer, pixels: Sequence[Any], panels: Sequence[Any]) -> None:
    firsts = [product.panel_outputs[panel] for panel in panels]
    channels = [first + number * LANES for first in firsts for number in range(product.vectors)]
    for totals, pixel in zip(tile, pixels, strict=True):
        if product.scales is not None:
            scales, bias = (_per_channel(product, table, panels) for table in (product.scales, product.bias))
            totals = list(map(fma, totals, scales, bias))
        target = y + pixel * product.output_pitch
        for number, (total, channel) in enumerate(zip(totals, channels, strict=True)):
            value = product.epilogue.interleaved(total, pixel, channel)
            if product.narrow and number == product.vectors - 1:
                store_partial(target + channel, value, product.group_channels - number * LANES)
            else:
                store(target + channel, value)


@parameters
class Division:
    """How workers divide a product: by pixels, or by panels where the weights are the larger operand."""

    pixels: int
    unit: int  # the pixels that stay together
    panels: int
    by_panels: bool


@routine
def divide(division: Division, worker: int, workers: int) -> tuple[int, int, int, int]:
    """A worker's first and last pixel and panel."""
    if division.by_panels:
        first, last = share(division.panels, worker, workers)
        return worker * 0, division.pixels, first, last
    first, last = share(ceil_div(division.pixels, division.unit), worker, workers)
    return first * division.unit, min(last * division.unit, division.pixels), worker * 0, division.panels


@parameters
class Pointwise(Kernel):
    product: PackedProduct
    division: Division
    x: Pointer
    y: Pointer

    def run(self, worker: int, workers: int) -> None:
        first, last, first_panel, last_panel = divide(self.division, worker, workers)
        if first < last:
            call(self.product, self.x, self.y, first, last, first_panel, last_panel, self.x, 0)


@parameters
class FittedPointwise(Kernel):
    """With tiles of two heights, which together cover the rows exactly. A short text would waste much of its last."""

    taller: PackedProduct
    shorter: PackedProduct  # by one row
    rows: int  # of the taller
    block: int
    division: Division
    x: Pointer
    y: Pointer

    def run(self, worker: int, workers: int) -> None:
        first, last, first_panel, last_panel = divide(self.division, worker, workers)
        cut = max(first, last - (first - last) % self.rows * (self.rows - 1))
        for panel in range(first_panel, last_panel, self.block):
            stop = min(panel + self.block, last_panel)
            if first < cut:
                call(self.taller, self.x, self.y, first, cut, panel, stop, self.x, ceil_div(last - cut, self.rows - 1))
            if cut < last:
                call(self.shorter, self.x, self.y, cut, last, panel, stop, self.x, (first - cut) // self.rows)


_STORAGE = {"uint32": ", bf16", "uint16": ", weights stored as bfloat16", "float16": ", weights stored as float16"}


def describe_tile(product: PackedProduct) -> str:
    storage = _STORAGE.get(product.weights.dtype.name, "")
    return f"tile {product.rows}x{product.span * product.vectors * LANES}{storage}{', skips zeros' * product.skips}"
