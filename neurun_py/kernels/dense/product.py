"""Pixels times packed weights, one register tile at a time."""

from collections.abc import Sequence
from typing import Any

from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.gemm import Tile, multiply_add
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Subkernel,
    call,
    ceil_div,
    fma,
    load,
    minimum,
    parameters,
    prefetch,
    reinterpret,
    routine,
    share,
    static,
    store,
    store_partial,
    unrolled,
    where,
    zeros,
)

CACHE_LINE = 64


@parameters
class Window:
    """Where a convolution's pixels lie. Each reads `segments` runs of the input, at the same offsets for all."""

    segments: int
    offsets: Pointer
    width: int  # of the places that the window takes
    plane: int
    row_step: int  # in the input, in floats
    column_step: int
    first_output: int  # in the output, in pixels
    output_image_step: int
    output_row_step: int
    output_column_step: int


@parameters
class Product(Subkernel):
    rows: int = static()
    vectors: int = static()
    narrow: bool = static()  # a group has fewer channels than a tile has columns
    window: Window | None  # None where pixels are consecutive rows of `depth` floats
    epilogue: Epilogue
    weights: Pointer  # [panels, segments, depth, columns]
    bias: Pointer  # [panels, columns]
    scales: Pointer | None  # like the bias, for 8-bit weights
    panel_inputs: Pointer  # each panel's first input channel
    panel_outputs: Pointer  # and first output channel
    panels: int
    panel_size: int
    block: int  # the panels that stay in the cache together
    depth: int
    input_pitch: int
    output_pitch: int
    group_channels: int

    def run(self, x: Pointer, y: Pointer, first: int, last: int, first_panel: int, last_panel: int) -> None:
        """Pixels `first` to `last`, of one image if there is a window. `x` is then that image, and else pixel 0."""
        tiles = ceil_div(last - first, self.rows)
        # The next block of weights is fetched evenly over the work on this one.
        fetch_step = min(CACHE_LINE, ceil_div(_panel_row_bytes(self), tiles))
        for block in range(first_panel, last_panel, self.block):
            block_end = min(block + self.block, last_panel)
            ahead = _as_bytes(self.weights + block_end * self.panel_size)
            step = fetch_step if block_end < self.panels else 0
            place = _first_place(self, first)
            for start in range(first, last, _advance(self, first, last)):
                inputs, pixels, place = _locate(self, x, place, start, first, last)
                for panel in range(block, block_end):
                    tile = _initial(self, panel)
                    weights = self.weights + panel * self.panel_size
                    for segment in range(_segments(self)):
                        offset = _segment_offset(self, panel, segment)
                        for index in range(offset, offset + self.depth):
                            tile = multiply_add(tile, inputs, index, weights)
                            weights += self.vectors * LANES
                            prefetch(ahead)
                            ahead += step
                    _finish(self, tile, y, pixels, panel)


@unrolled
def _as_bytes(pointer: Pointer) -> Pointer:
    return reinterpret(pointer, "uint8")


@unrolled
def _panel_row_bytes(product: Product) -> int:
    return product.vectors * LANES * product.weights.dtype.itemsize


@unrolled
def _segments(product: Product) -> Any:
    return 1 if product.window is None else product.window.segments


@unrolled
def _segment_offset(product: Product, panel: Any, segment: Any) -> Any:
    if product.window is None:
        return 0
    return product.window.offsets[segment] + product.panel_inputs[panel]


@unrolled
def _advance(product: Product, first: Any, last: Any) -> Any:
    return product.rows if product.window else where(last - first < product.rows, 1, product.rows)


@unrolled
def _first_place(product: Product, first: Any) -> tuple[Any, Any, Any]:
    """A pixel's column, its offset in the input and its pixel in the output."""
    window = product.window
    if window is None:
        return 0, 0, 0
    image, within = first // window.plane, first % window.plane
    row, column = within // window.width, within % window.width
    output = image * window.output_image_step + row * window.output_row_step + column * window.output_column_step
    return column, row * window.row_step + column * window.column_step, window.first_output + output


@unrolled
def _locate(product: Product, x: Pointer, place: Any, start: Any, first: Any, last: Any) -> tuple[Any, Any, Any]:
    """A tile's input pointers and output pixels, and the next tile's place. Spare rows repeat earlier pixels."""
    window = product.window
    if window is None:
        enough = last - first >= product.rows
        start, step = where(enough, minimum(start, last - product.rows), start), where(enough, 1, 0)
        pixels = [start + row * step for row in range(product.rows)]
        return [x + pixel * product.input_pitch for pixel in pixels], pixels, place
    column, source, pixel = place
    inputs, pixels = [], []
    for row in range(product.rows):
        inputs.append(x + source)
        pixels.append(pixel)
        more, wraps = start + row + 1 < last, column + 1 == window.width
        back = window.width - 1
        source += where(more, where(wraps, window.row_step - back * window.column_step, window.column_step), 0)
        output_wrap = window.output_row_step - back * window.output_column_step
        pixel += where(more, where(wraps, output_wrap, window.output_column_step), 0)
        column = where(wraps, 0, column + 1)
    return inputs, pixels, (column, source, pixel)


def _panel_vectors(product: Product, table: Pointer, panel: Any) -> list[Any]:
    return [load(table + (panel * product.vectors + number) * LANES) for number in range(product.vectors)]


@unrolled
def _initial(product: Product, panel: Any) -> Tile:
    if product.scales is not None:
        return [[zeros()] * product.vectors] * product.rows
    return [_panel_vectors(product, product.bias, panel)] * product.rows


@unrolled
def _finish(product: Product, tile: Tile, y: Pointer, pixels: Sequence[Any], panel: Any) -> None:
    channel = product.panel_outputs[panel]
    for totals, pixel in zip(tile, pixels, strict=True):
        if product.scales is not None:
            scales, bias = (_panel_vectors(product, table, panel) for table in (product.scales, product.bias))
            totals = list(map(fma, totals, scales, bias))
        target = y + pixel * product.output_pitch + channel
        for number, total in enumerate(totals):
            value = product.epilogue.interleaved(total, pixel, channel + number * LANES)
            if product.narrow and number == product.vectors - 1:
                store_partial(target + number * LANES, value, product.group_channels - number * LANES)
            else:
                store(target + number * LANES, value)


@parameters
class Division:
    """How workers divide a product: by pixels, or by panels where the weights are the larger operand."""

    pixels: int
    rows: int
    panels: int
    by_panels: bool


@routine
def divide(division: Division, worker: int, workers: int) -> tuple[int, int, int, int]:
    """A worker's first and last pixel and panel."""
    if division.by_panels:
        first, last = share(division.panels, worker, workers)
        return worker * 0, division.pixels, first, last
    first, last = share(ceil_div(division.pixels, division.rows), worker, workers)
    return first * division.rows, min(last * division.rows, division.pixels), worker * 0, division.panels


@parameters
class Pointwise(Kernel):
    product: Product
    division: Division
    x: Pointer
    y: Pointer

    def run(self, worker: int, workers: int) -> None:
        first, last, first_panel, last_panel = divide(self.division, worker, workers)
        if first < last:
            call(self.product, self.x, self.y, first, last, first_panel, last_panel)
