"""Any convolution or matrix product of 16-bit inputs: pixels down a tile's rows, channels along its vectors.

The inputs are read where they lie, two at a time, and a tap that meets padding reads a line of zero points. A tile sums
in 32 bits for as many steps as cannot overflow, and then adds that to totals of float64. Weights of 16 bits go through
twice, a byte at a time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import buffer
from neurun_py.ir.symbolic import clamped, is_open, typical
from neurun_py.ir.tensor import FLOAT64, INT16, INT32, INT64
from neurun_py.kernels import budgets
from neurun_py.kernels.int16.finish import DEEPEST, INSTRUCTIONS_TO_FINISH, WideFinish, wide_finish
from neurun_py.kernels.matmul.quantized.product import QuantizedProduct
from neurun_py.kernels.matmul.tiles import Tile
from neurun_py.kernels.rule import BYTES_PER_SECOND, INSTRUCTIONS_PER_SECOND, STEP_SECONDS, Context
from neurun_py.semantics.quantized.rescaling import zero_point
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    aligned,
    ceil_div,
    convert,
    fma,
    join,
    load,
    local,
    parameters,
    reinterpret,
    routine,
    share,
    splat,
    static,
    store,
    store_partial,
    unrolled,
    where,
    zeros,
)
from neurun_py.simd.integer import PAIRS, dot

_ROWS, _VECTORS = 6, 2
COLUMNS = _VECTORS * LANES
_SAFE_STEPS = 128  # of two products each, which are at most 32,768 times 255


@parameters
class WideAxis:
    extent: int  # of the input
    pitch: int  # in elements
    taps: int
    stride: int
    dilation: int
    before: int
    y_pitch: int


def wide_axes(product: QuantizedProduct) -> list[WideAxis]:
    depth, steps = product.groups * product.depth, product.steps or (product.size[1], 1)
    return [
        WideAxis(
            extent=product.image[axis],
            pitch=pitch,
            taps=product.window[axis],
            stride=product.stride[axis],
            dilation=product.dilation[axis],
            before=product.before[axis],
            y_pitch=steps[axis] * product.channels,
        )
        for axis, pitch in enumerate((product.image[1] * depth, depth))
    ]


@parameters
class WideProduct(Kernel):
    rows: int = static()  # of a tile
    x: Pointer
    padding: Pointer
    weights: Pointer  # [matrices, groups, panels, taps, steps, COLUMNS, 2]
    pairs: tuple[Pointer, Pointer] | None  # which input each image takes, and which matrix of weights
    y: Pointer
    finish: WideFinish
    down: WideAxis
    across: WideAxis
    images: int
    y_pitch: int  # from one image to the next
    pixels: int  # of an image of the output
    width: int
    groups: int
    depth: int  # of a group, as are the next two
    channels: int
    panels: int
    block: int  # the panels that stay in the cache while the pixels pass

    def run(self, worker: int, workers: int) -> None:
        places, totals = _room(self)
        panels, panel_size = self.groups * self.panels, self.down.taps * self.across.taps * _steps(self) * 2 * COLUMNS
        tiles, blocks = ceil_div(self.pixels, self.rows), ceil_div(panels, self.block)
        first, last = share(self.images * blocks * tiles, worker, workers)
        for number in range(first, last):
            pixel, start = number % tiles * self.rows, number // tiles % blocks * self.block
            image = number // tiles // blocks
            source, matrix = _sides(self, image)
            x = self.x + source * self.down.extent * self.down.pitch
            _locate(self, places, pixel)
            for panel in range(start, min(start + self.block, panels)):
                group, column = panel // self.panels, panel % self.panels * COLUMNS
                weights = self.weights + (matrix * panels + panel) * panel_size
                _sum(self, totals, places, x + group * self.depth, weights)
                y = self.y + (image * self.y_pitch + group * self.channels + column)
                for row in range(min(self.rows, self.pixels - pixel)):
                    values = _finished(self, totals + row * COLUMNS, panel * COLUMNS)
                    store_partial(y + places[3 * row + 2], values, self.channels - column)


@unrolled
def _room(k: WideProduct) -> tuple[Pointer, Pointer]:
    return local(3 * k.rows, INT64), local(k.rows * COLUMNS, FLOAT64)


@unrolled
def _steps(k: WideProduct) -> Any:
    return (k.depth + 1) >> 1


@unrolled
def _weight_bytes(k: WideProduct) -> int:
    return k.weights.dtype.itemsize


@unrolled
def _sides(k: WideProduct, image: Any) -> tuple[Any, Any]:
    return (image, convert(0, INT64)) if k.pairs is None else (k.pairs[0][image], k.pairs[1][image])


@unrolled
def _locate(k: WideProduct, places: Pointer, pixel: Any) -> None:
    """For each row of a tile: the top and the left of its window, and its place in the output."""
    line, column = pixel // k.width, pixel % k.width
    for row in range(k.rows):
        places[3 * row] = line * k.down.stride - k.down.before
        places[3 * row + 1] = column * k.across.stride - k.across.before
        places[3 * row + 2] = line * k.down.y_pitch + column * k.across.y_pitch
        column += where(pixel + row + 1 < k.pixels, 1, 0)  # spare rows repeat the last pixel
        line, column = where(column == k.width, line + 1, line), where(column == k.width, 0, column)


@routine
def _sum(k: WideProduct, totals: Pointer, places: Pointer, x: Pointer, panel: Pointer) -> None:
    _clear(k, totals)
    for byte in range(_weight_bytes(k)):
        tile, weights, left = _no_sums(k), panel, _SAFE_STEPS
        for down in range(k.down.taps):
            for across in range(k.across.taps):
                inputs, step = _inputs(k, places, x, down, across), 0
                while step < _steps(k):
                    if left == 0:
                        _add(totals, tile, byte)
                        tile, left = _no_sums(k), _SAFE_STEPS
                    stop = min(step + left, _steps(k))
                    left -= stop - step
                    while step < stop:
                        tile = _multiply(tile, inputs, step, weights, byte)
                        weights += 2 * COLUMNS
                        step += 1
        _add(totals, tile, byte)


@unrolled
def _clear(k: WideProduct, totals: Pointer) -> None:
    store(totals, zeros(k.rows * COLUMNS, FLOAT64))


@unrolled
def _no_sums(k: WideProduct) -> Tile:
    return [[zeros(LANES, INT32)] * _VECTORS] * k.rows


@unrolled
def _inputs(k: WideProduct, places: Pointer, x: Pointer, down: Any, across: Any) -> list[Pointer]:
    def within(index: Any, axis: WideAxis) -> Any:
        return convert(index, np.uint64) < convert(axis.extent, np.uint64)

    def source(row: int) -> Pointer:
        line, column = places[3 * row] + down * k.down.dilation, places[3 * row + 1] + across * k.across.dilation
        pixel = x + (line * k.down.pitch + column * k.across.pitch)
        return reinterpret(where(within(line, k.down) & within(column, k.across), pixel, k.padding), INT32)

    return [source(row) for row in range(k.rows)]


@unrolled
def _multiply(tile: Tile, inputs: Sequence[Pointer], step: Any, weights: Pointer, byte: Any) -> Tile:
    factors = [convert(load(weights + 2 * LANES * vector, 2 * LANES), INT16) for vector in range(_VECTORS)]
    if weights.dtype == INT16:
        factors = [(factor >> 8 * byte) & where(byte == 0, 255, -1) for factor in factors]
    return [
        [dot(PAIRS, total, splat(words[step]), factor) for total, factor in zip(row, factors, strict=True)]
        for words, row in zip(inputs, tile, strict=True)
    ]


@unrolled
def _add(totals: Pointer, tile: Tile, byte: Any) -> None:
    unit = convert(1 << 8 * byte, FLOAT64)
    for number, sums in enumerate(vector for row in tile for vector in row):
        store(totals + number * LANES, fma(convert(sums, FLOAT64), unit, load(totals + number * LANES)))


@unrolled
def _finished(k: WideProduct, totals: Pointer, column: Any) -> Any:
    return join([k.finish.apply(load(totals + start), column + start) for start in range(0, COLUMNS, LANES)])


def depth_refusal(product: QuantizedProduct) -> str | None:
    is_too_deep = product.window[0] * product.window[1] * product.depth > DEEPEST
    return f"for 16 bits it sums at most {DEEPEST} products" if is_too_deep else None


def panel_count(product: QuantizedProduct) -> int:
    """Of one group."""
    return ceil_div(product.channels // product.groups, COLUMNS)


def _tile_rows(product: QuantizedProduct) -> int:
    return 1 if typical(product.size[0] * product.size[1]) <= 2 else _ROWS


def product_seconds(product: QuantizedProduct) -> float:
    rows, taps = _tile_rows(product), product.window[0] * product.window[1]
    step = max(2 * rows * _VECTORS + _VECTORS, 8)
    summing = product.weights.dtype.itemsize * taps * (ceil_div(product.depth, 2) * step + 10 * rows)
    tiles = product.batch * ceil_div(product.size[0] * product.size[1], rows) * product.groups * panel_count(product)
    instructions = tiles * (summing + rows * _VECTORS * INSTRUCTIONS_TO_FINISH + 40)
    return STEP_SECONDS + instructions / INSTRUCTIONS_PER_SECOND + product.weights.type.nbytes / BYTES_PER_SECOND


def _column_channels(product: QuantizedProduct) -> np.ndarray:
    """The channel of each column of each panel. The last of a group fills its panel up."""
    if is_open(product.channels):
        return np.zeros(COLUMNS, int)
    channels = product.channels // product.groups
    within = np.minimum(np.arange(panel_count(product) * COLUMNS), channels - 1)
    return np.add.outer(np.arange(product.groups) * channels, within).ravel()


def packed_weights(product: QuantizedProduct, context: Context) -> Pointer:
    def pack(weights: np.ndarray) -> np.ndarray:
        even = np.pad(product.arrange(weights)[_column_channels(product)], [(0, 0)] * 3 + [(0, product.depth % 2)])
        words = np.ascontiguousarray(even).view(f"u{2 * weights.itemsize}").reshape(len(even) // COLUMNS, COLUMNS, -1)
        return np.ascontiguousarray(words.swapaxes(1, 2)).view(weights.dtype)

    return context.weights.packed(product.key("wide panels"), pack, product.weights)


def product_kernel(
    product: QuantizedProduct, x: Pointer, weights: Pointer, context: Context, pairs: Sequence[Pointer] | None = None
) -> WideProduct:
    (down, across), rows, pixels = wide_axes(product), _tile_rows(product), product.size[0] * product.size[1]
    panels, tiles = product.groups * panel_count(product), product.batch * ceil_div(pixels, rows)
    panel_bytes = typical(down.taps * across.taps * product.depth) * COLUMNS * weights.dtype.itemsize
    # With few tiles, workers share out the panels.
    most = budgets.WEIGHT_BLOCK // panel_bytes if typical(tiles) >= 4 * context.options.threads else 1
    block = clamped(ceil_div(typical(panels), ceil_div(typical(panels), max(most, 1))), 1)
    # Only a matrix has an open depth, and it has no padding.
    padding = np.full(1 if is_open(product.depth) else product.depth, zero_point(product.x), INT16)
    return WideProduct(
        rows=rows,
        x=x,
        padding=aligned(padding),
        weights=weights,
        pairs=None if pairs is None else (pairs[0], pairs[1]),
        y=buffer(product.y, product.first * product.channels),
        finish=wide_finish(product, _column_channels(product), context),
        down=down,
        across=across,
        images=product.batch,
        y_pitch=product.y.type.size // product.batch,
        pixels=pixels,
        width=product.size[1],
        groups=product.groups,
        depth=product.depth,
        channels=product.channels // product.groups,
        panels=panel_count(product),
        block=block,
        parts=context.parts(product_seconds(product), tiles * ceil_div(panels, block)),
    )
