"""Depthwise convolutions of 8-bit NHWC images with a small window, where 32 wide registers can hold all of it.

A word joins one channel of four rows, so a dot product takes a column of the window. The words slide along two output
rows at once, and each column is read and joined only once for both.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun_py.ir.symbolic import is_open, typical
from neurun_py.kernels.matmul.quantized.product import INSTRUCTIONS_TO_FINISH, QuantizedProduct
from neurun_py.kernels.quantized.bytewise import Bytewise
from neurun_py.kernels.quantized.encoding import table_of
from neurun_py.kernels.quantized.rescaling import Finish, finish_of
from neurun_py.kernels.rule import INSTRUCTIONS_PER_SECOND, STEP_SECONDS, Context
from neurun_py.simd import (
    LANES,
    TARGET,
    Kernel,
    Pointer,
    Vector,
    ceil_div,
    finished,
    join,
    load,
    minimum,
    parameters,
    reinterpret,
    routine,
    share,
    shuffle,
    static,
    store,
    take,
    unrolled,
    where,
)
from neurun_py.simd.integer import BYTES, QUADS, dot

_DEPTH = 4  # the rows of a word
_LARGEST_WINDOW = 5
_PIXELS = 2  # of a row, in one step

Column = list[list[Vector]]  # for each word, a vector for each few channels


class Window(NamedTuple):
    height: int
    width: int
    stride: int

    @property
    def words(self) -> list[list[int]]:
        """The input rows of each word, counted from the top of the first output row's window."""
        reach = self.stride + self.height
        if reach > _DEPTH >= self.height:
            return [list(range(top, top + self.height)) for top in (0, self.stride)]
        return [list(range(top, min(top + _DEPTH, reach))) for top in range(0, reach, _DEPTH)]

    @property
    def terms(self) -> list[tuple[int, int]]:
        """Each output row with each word that it takes."""
        if self.stride + self.height > _DEPTH >= self.height:
            return [(0, 0), (1, 1)]
        taken = [range(row * self.stride, row * self.stride + self.height) for row in (0, 1)]
        return [(row, n) for row in (0, 1) for n, word in enumerate(self.words) if set(word) & set(taken[row])]


@parameters
class SlideWindows(Kernel):
    window: Window = static()
    vectors: int = static()  # of a block of channels; the last block overlaps the one before
    digits: int = static()  # weights less a zero point take nine bits, and are then the sum of two bytes
    x: Pointer
    y: Pointer
    weights: Pointer  # [blocks, 1 + digits * terms * window width, vectors], where the first is what totals start from
    finish: Finish
    padding: Pointer
    flip: int
    batch: int
    height: int
    width: int
    channels: int
    output_height: int
    output_width: int
    top: int
    left: int
    dilation: int  # with it, rows and columns that lie so far apart are an image of their own

    def run(self, worker: int, workers: int) -> None:
        gap, lanes = self.dilation, self.vectors * LANES
        pairs = ceil_div(self.output_height, 2 * gap) * gap
        first, last = share(self.batch * pairs, worker, workers)
        for number in range(first, last):
            image, pair = number // pairs, number % pairs
            row = pair // gap * 2 * gap + pair % gap
            if row < self.output_height:
                for block in range(ceil_div(self.channels, lanes)):
                    for phase in range(min(gap, self.output_width)):
                        _slide(self, image, row, block, phase)


@routine
def _slide(kernel: SlideWindows, image: int, row: int, block: int, phase: int) -> None:
    rows, targets = _rows(kernel, image, row, block)
    held, column = _first_columns(kernel, rows, _first_column(kernel, phase))
    place = phase * kernel.channels
    while place < kernel.output_width * kernel.channels:
        held, column = _step(kernel, rows, held, column, block, targets, place)
        place += _PIXELS * kernel.dilation * kernel.channels


@unrolled
def _first_column(kernel: SlideWindows, phase: Any) -> Any:
    return (phase * kernel.window.stride - kernel.left) * kernel.channels


@unrolled
def _rows(kernel: SlideWindows, image: Any, row: Any, block: Any) -> Any:
    """Each input row with its length, which is 0 for padding, and the two output rows, which at the end are one."""
    window, lanes, pitch = kernel.window, kernel.vectors * LANES, kernel.width * kernel.channels
    channel, rows = minimum(block * lanes, kernel.channels - lanes), []
    for number in range(window.stride + window.height):
        own = row * window.stride - kernel.top + number * kernel.dilation
        length = where((own >= 0) & (own < kernel.height), pitch, 0)
        rows.append((kernel.x + ((image * kernel.height + own) * pitch + channel), length))
    output_pitch = kernel.output_width * kernel.channels
    upper = kernel.y + ((image * kernel.output_height + row) * output_pitch + channel)
    down = where(row + kernel.dilation < kernel.output_height, kernel.dilation * output_pitch, 0)
    return rows, (upper, upper + down)


def _column(kernel: SlideWindows, rows: Sequence[Any], offset: Any) -> Column:
    @functools.cache
    def read(number: int) -> Vector:
        start, length = rows[number]
        is_inside = reinterpret(offset, np.uint64) < reinterpret(length, np.uint64)
        return load(where(is_inside, start + offset, kernel.padding), kernel.vectors * LANES)

    column = []
    for word in kernel.window.words:
        joined = join([read(number) for number in (*word, *word[-1:] * _DEPTH)[:_DEPTH]])
        # Whole registers first, or LLVM takes twice as many shuffles.
        parts = [finished(take(joined, start, BYTES) ^ kernel.flip) for start in range(0, joined.lanes, BYTES)]
        picks = [row * kernel.vectors * LANES + lane for lane in range(LANES) for row in range(_DEPTH)]
        own = [shuffle(parts[0], parts[-1], [pick + n * LANES for pick in picks]) for n in range(kernel.vectors)]
        column.append([reinterpret(vector, np.int32) for vector in own])
    return column


def _columns(kernel: SlideWindows, rows: Sequence[Any], offset: Any, count: int) -> tuple[list[Column], Any]:
    step = kernel.dilation * kernel.channels
    return [_column(kernel, rows, offset + number * step) for number in range(count)], offset + count * step


@unrolled
def _first_columns(kernel: SlideWindows, rows: Sequence[Any], offset: Any) -> Any:
    return _columns(kernel, rows, offset, kernel.window.width - kernel.window.stride)


@unrolled
def _step(kernel: SlideWindows, rows: Any, held: Any, offset: Any, block: Any, targets: Any, place: Any) -> Any:
    """Two rows by `_PIXELS`. Fewer would wait for their long chains of rescaling."""
    assert QUADS
    window, finish, vectors = kernel.window, kernel.finish, kernel.vectors
    further, offset = _columns(kernel, rows, offset, _PIXELS * window.stride)
    columns, rescaled, terms = [*held, *further], [], window.terms * kernel.digits
    weights = kernel.weights + block * ((1 + len(terms) * window.width) * vectors * LANES)
    for vector in range(vectors):
        totals = [load(weights + vector * LANES)] * (2 * _PIXELS)
        for number, ((row, word), tap) in enumerate(itertools.product(terms, range(window.width)), 1):
            factors = load(weights + (number * vectors + vector) * LANES)
            for pixel in range(_PIXELS):
                inputs = columns[pixel * window.stride + tap][word][vector]
                totals[2 * pixel + row] = dot(QUADS, totals[2 * pixel + row], inputs, factors)
        rescaled.append(finish.rescale(totals, finish.across(block * vectors + vector)))
    # Backwards, since what lies beyond the image is stored where a true result then covers it.
    for number, result in reversed(list(enumerate(finish.encode(list(zip(*rescaled, strict=True)))))):
        own = place + number // 2 * kernel.dilation * kernel.channels
        store(targets[number % 2] + where(own < kernel.output_width * kernel.channels, own, place), result)
    return columns[_PIXELS * window.stride :], offset


def has_sliding(product: QuantizedProduct) -> bool:
    (height, width), (stride, across), (dilation, sideways) = product.window, product.stride, product.dilation
    if not QUADS or TARGET.tiles != "avx512" or is_open(product.channels) or product.channels < LANES:
        return False
    is_even = stride == across and dilation == sideways and 1 in (stride, dilation)
    is_small = stride <= 2 and stride < min(height, width) and max(height, width) <= _LARGEST_WINDOW
    # A weight of 255 less a zero point of 0 is not the sum of two signed bytes.
    return is_even and is_small and product.rescale is not None and product.weight_zeros.min() > -128


def _form(product: QuantizedProduct) -> tuple[Window, int, int]:
    window = Window(*product.window, product.stride[0])
    vectors = 2 if product.channels >= 2 * LANES and len(window.words) * window.width <= 6 else 1
    return window, vectors, 2 if product.weight_zeros.any() else 1


def sliding_seconds(product: QuantizedProduct) -> float:
    (window, vectors, digits), (height, width) = _form(product), product.size
    joining = len(window.words) * window.stride * (2 * vectors + 4)
    step = joining + vectors * (2 * digits * len(window.terms) * window.width + 2 * INSTRUCTIONS_TO_FINISH)
    slides = product.batch * ceil_div(height, 2) * ceil_div(product.channels, vectors * LANES)
    return STEP_SECONDS + slides * (width + min(product.dilation[0], typical(width))) * step / INSTRUCTIONS_PER_SECOND


def _packed(product: QuantizedProduct, channels: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    assert QUADS
    (window, _, digits), centred = _form(product), product.centred(arrays[0])[..., 0]
    factors = np.zeros((product.channels, len(window.terms), window.width, _DEPTH), np.int16)
    for number, (row, word) in enumerate(window.terms):
        for place, source in enumerate(window.words[word]):
            if 0 <= (tap := source - row * window.stride) < window.height:
                factors[:, number, :, place] = centred[:, tap]
    first = factors.clip(-128, 127)
    words = np.stack([first, factors - first][:digits], axis=1).astype(np.int8).view(np.int32)
    table = np.column_stack([product.starts(QUADS, *arrays), words.reshape(product.channels, -1)])
    return table[channels].swapaxes(1, 2)


def sliding_kernels(product: QuantizedProduct, context: Context) -> list[Kernel]:
    assert QUADS
    window, vectors, digits = _form(product)
    lanes, y = vectors * LANES, product.result_bytes(context)
    channels = np.minimum(np.arange(0, product.channels, lanes), product.channels - lanes)[:, None] + np.arange(lanes)
    key = product.key("sliding", window, product.staged_zero(QUADS))
    seconds, pairs = sliding_seconds(product), product.batch * ceil_div(product.size[0], 2)
    parts = context.parts(seconds, pairs)
    kernel = SlideWindows(
        window=window,
        vectors=vectors,
        digits=digits,
        x=product.input_bytes(context),
        y=y,
        weights=context.weights.packed(key, functools.partial(_packed, product, channels), *product.constants),
        finish=finish_of(product.rescale, product.y, product.clamp, channels.reshape(-1, LANES)),
        padding=table_of(np.full(lanes, product.padding_byte), np.uint8),
        flip=product.staged_flip(QUADS),
        batch=product.batch,
        height=product.image[0],
        width=product.image[1],
        channels=product.channels,
        output_height=product.size[0],
        output_width=product.size[1],
        top=product.before[0],
        left=product.before[1],
        dilation=product.dilation[0],
        parts=context.finer(parts, seconds, pairs),
    )
    if not product.epilogue:
        return [kernel]
    return [kernel, Bytewise(function=product.epilogue, x=y, y=y, size=product.y.type.size, parts=parts)]
