"""Winograd's method adds up a whole tile and cancels what an output does not need, which fails beside an outlier.

So the input transforms weigh the blocks of each tile. Where one dwarfs another or is not finite, they mark the tile,
and `PlainTiles` computes it again as the definition has it. The mark depends on the tile's own inputs alone.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.ir import Operand
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.simd import (
    LANES,
    Pointer,
    Subkernel,
    Vector,
    absolute,
    aligned,
    any_lane,
    call,
    convert,
    fma,
    gather,
    iota,
    load,
    local,
    minimum,
    parameters,
    routine,
    scratch,
    static,
    store,
    store_partial,
    unrolled,
    where,
    zeros,
)

# Of two blocks' energies, which are squares. Below it, a tile's rounding stays near 1e-4 of its smallest outputs.
MOST_CONTRAST = 2.0**10
# A tap that is recovered as less than this share of its window's absolute sum was 0.
_ROUNDING = 2.0**-21
_TOGETHER = 4  # outputs that share a pass over the weights; a tile has a multiple of it
MOST_TAPS = 25  # in a piece of a window
_ROOM_FOR_TAPS = MOST_TAPS * LANES
_ZERO = aligned(np.zeros(1, np.float32))


def channel_gains(weights: Operand, packer: Packer, groups: int = 1) -> Pointer:
    """For each input channel, its weights' mean square. Times an input's square, that is its energy in the outputs."""

    def mean_squares(values: np.ndarray) -> np.ndarray:
        share, values = groups * values.shape[-1] / values.size, values.reshape(groups, -1, *values.shape[1:])
        return np.einsum("gkhwc,gkhwc->ghwc", values, values).sum((1, 2)).ravel() * np.float32(share)

    return packer.floats(("mean squares", groups), mean_squares, weights)


def sum_of_squares(values: Sequence[Vector]) -> Vector:
    return functools.reduce(lambda total, value: fma(value, value, total), values[1:], values[0] * values[0])


def is_dwarfed(energy: Vector, largest: Any) -> Vector:
    """Also where either is not finite. A block of zeros has no scale of its own, and counts as 1."""
    return ~(where(energy == 0, 1.0, energy) * MOST_CONTRAST > largest)


@parameters
class Finish(Subkernel):
    """Applies the epilogue to a vector of channels of one pixel, and stores them."""

    planar: bool = static()
    epilogue: Epilogue
    y: Pointer
    channels: int
    plane: int

    def run(self, totals: Pointer, image: int, pixel: int, first: int, stop: int) -> None:
        for channel in range(first, min(stop, first + LANES), 1 if self.planar else LANES):
            _finish(self, totals + (channel - first), image, pixel, channel, stop)


@unrolled
def _finish(finish: Finish, total: Pointer, image: Any, pixel: Any, channel: Any, stop: Any) -> None:
    if finish.planar:
        value = finish.epilogue.planar(load(total, 1), image, channel, pixel, finish.plane)
        store(finish.y + ((image * finish.channels + channel) * finish.plane + pixel), value)
    else:
        pixel += image * finish.plane
        value = finish.epilogue.interleaved(load(total), pixel, channel)
        store_partial(finish.y + (pixel * finish.channels + channel), value, stop - channel)


@parameters
class TiledLayer:
    """A convolution. A signal is an image as wide as its dilation, with the window running down it."""

    down: int  # tiles in an image
    across: int
    tile_height: int
    tile_width: int
    window_height: int
    window_width: int
    depth: int  # of a group
    input_width: int
    input_plane: int
    before: int  # the pixels of padding above the image
    left: int
    pixel_pitch: int  # in the input
    channel_pitch: int
    channels: int
    output_width: int
    output_plane: int
    groups: int = 1
    stride_down: int = 1
    stride_across: int = 1
    # A transposed convolution has a set of channels for each phase. Those from `whole_phases` on lack the first tap.
    phases: int = 1
    whole_phases: int = 1
    crop: int = 0


@parameters
class Factors:
    """The transformed weights. Some of their positions give the taps back, so no second copy is kept."""

    values: Pointer
    channel_starts: Pointer  # for each phase and channel
    term_pitch: int  # a term is an input channel of a piece
    taps: int  # in a piece of the window
    pieces: int
    positions: Pointer  # where so many positions start
    inverse: Pointer  # [taps, taps]: from those to the taps


def factors_of(
    values: Pointer, transform: np.ndarray, channel_starts: np.ndarray, term_pitch: int, pieces: int = 1
) -> Factors:
    """`transform` is [positions, taps], and `values` holds its positions one after another."""
    positions, inverse = _inverse(tuple(map(tuple, transform.tolist())))
    return Factors(
        values=values,
        channel_starts=aligned(channel_starts.astype(np.int64)),
        term_pitch=term_pitch,
        taps=len(positions),
        pieces=pieces,
        positions=aligned(np.array(positions, np.int64) * (values.size // len(transform))),
        inverse=inverse,
    )


@functools.cache
def _inverse(rows: tuple[tuple[float, ...], ...]) -> tuple[list[int], np.ndarray]:
    """The positions that mix the fewest taps give them back with the least rounding."""
    transform, chosen = np.array(rows), list[int]()
    for position in np.argsort(np.count_nonzero(transform, axis=1), kind="stable").tolist():
        if np.linalg.matrix_rank(transform[[*chosen, position]], rtol=1e-5) > len(chosen):
            chosen.append(position)
    return chosen, aligned(np.linalg.inv(transform[chosen]).astype(np.float32))


@parameters
class PlainTiles(Subkernel):
    layer: TiledLayer
    factors: Factors
    finish: Finish
    x: Pointer
    bias: Pointer
    marks: Pointer  # for each tile and group; a tile also reads the inputs of the one below for each further piece
    space: Pointer  # for each thread, the weights of a vector of channels
    space_size: int
    zero: Pointer

    def run(self, thread: int, first_tile: int, stop_tile: int, first_channel: int, stop_channel: int) -> None:
        layer, weights = self.layer, self.space + thread * self.space_size
        width = layer.channels // layer.groups
        for group in range(layer.groups):
            marked, stop = first_tile, min(stop_channel, (group + 1) * width)
            while marked < stop_tile and not _is_marked(self, marked, group):
                marked += 1
            for phase in range(layer.phases if marked < stop_tile else 0):
                for channel in range(max(first_channel, group * width), stop, LANES):
                    _recover(self.factors, layer.depth, _lanes_from(channel, stop) + phase * layer.channels, weights)
                    for tile in range(marked, stop_tile):
                        if _is_marked(self, tile, group):
                            for output in range(0, layer.tile_height * layer.tile_width, _TOGETHER):
                                _convolve(self, weights, tile, output, phase, channel, stop)


def plain_tiles(
    layer: TiledLayer, factors: Factors, finish: Finish, x: Pointer, bias: Pointer, marks: Pointer, parts: int
) -> PlainTiles:
    size = factors.pieces * factors.taps * layer.depth * LANES
    space = scratch(parts * size, np.float32)
    return PlainTiles(
        layer=layer,
        factors=factors,
        finish=finish,
        x=x,
        bias=bias,
        marks=marks,
        space=space,
        space_size=size,
        zero=_ZERO,
    )


@routine
def _is_marked(kernel: PlainTiles, tile: int, group: int) -> bool:
    marks = 0
    for piece in range(kernel.factors.pieces):
        marks += kernel.marks[(tile + piece * kernel.layer.across) * kernel.layer.groups + group]
    return marks != 0


@unrolled
def _lanes_from(first: Any, stop: Any) -> Vector:
    return minimum(convert(iota(), np.int64) + first, stop - 1)


@unrolled
def _are_adjacent(places: Vector) -> Any:
    return ~any_lane(places != convert(iota(), np.int64) + places[0])


@unrolled
def _without_noise(tap: Vector, total: Vector) -> Vector:
    return where(absolute(tap) < total * _ROUNDING, 0.0, tap)


@routine
def _recover(factors: Factors, depth: int, channels: Vector, weights: Pointer) -> None:
    """Write `weights` as [taps, depth, lanes]."""
    starts, taps, known = gather(factors.channel_starts, channels), factors.taps, local(_ROOM_FOR_TAPS)
    are_adjacent = _are_adjacent(starts)
    for term in range(factors.pieces * depth):
        for number in range(taps):
            position = factors.values + (factors.positions[number] + term * factors.term_pitch)
            store(known + number * LANES, load(position + starts[0]) if are_adjacent else gather(position, starts))
        target, total = weights + (term // depth * taps * depth + term % depth) * LANES, zeros()
        for tap in range(taps):
            value = zeros()
            for number in range(taps):
                value = fma(load(known + number * LANES), factors.inverse[tap * taps + number], value)
            store(target + tap * depth * LANES, value)
            total += absolute(value)
        for tap in range(taps):
            store(target + tap * depth * LANES, _without_noise(load(target + tap * depth * LANES), total))


@unrolled
def _place(layer: TiledLayer, tile: Any, output: Any) -> tuple[Any, Any]:
    """The row and the column of one of a tile's outputs."""
    row = tile // layer.across % layer.down * layer.tile_height + output // layer.tile_width
    return row, tile % layer.across * layer.tile_width + output % layer.tile_width


@unrolled
def _sources(kernel: PlainTiles, x: Pointer, places: Sequence[Any], row: Any, column: Any) -> list[tuple[Pointer, Any]]:
    """For each place, the pixel that a tap meets, and the pitch of its channels."""
    layer, sources = kernel.layer, []
    for top, left in places:
        across = left * layer.stride_across + column - layer.left
        pixel = (top * layer.stride_down + row) * layer.input_width + across - layer.before
        exists = (across >= 0) & (across < layer.input_width) & (pixel >= 0) & (pixel < layer.input_plane)
        source = x + pixel * layer.pixel_pitch
        sources.append((where(exists, source, kernel.zero), where(exists, layer.channel_pitch, 0)))
    return sources


@unrolled
def _start(kernel: PlainTiles, tile: Any, output: Any, first: Any, stop: Any) -> tuple[list[Any], list[Vector]]:
    places = [_place(kernel.layer, tile, output + number) for number in range(_TOGETHER)]
    return places, [gather(kernel.bias, _lanes_from(first, stop))] * _TOGETHER


@unrolled
def _add(totals: Sequence[Vector], sources: Sequence[Any], channel: Any, weights: Pointer) -> list[Vector]:
    vector = load(weights)
    return [fma(pixel[channel * pitch], vector, total) for (pixel, pitch), total in zip(sources, totals, strict=True)]


@unrolled
def _spilled(totals: Sequence[Vector]) -> Pointer:
    room = local(_TOGETHER * LANES)
    for number, total in enumerate(totals):
        store(room + number * LANES, total)
    return room


@routine
def _convolve(kernel: PlainTiles, weights: Pointer, tile: int, output: int, phase: int, first: int, stop: int) -> None:
    layer = kernel.layer
    image = tile // (layer.down * layer.across)
    group = first // (layer.channels // layer.groups)
    x = kernel.x + (image * layer.input_plane * layer.groups + group) * layer.depth
    places, totals = _start(kernel, tile, output, first, stop)
    for tap in range(0 if phase < layer.whole_phases else 1, layer.window_height * layer.window_width):
        sources = _sources(kernel, x, places, tap // layer.window_width, tap % layer.window_width)
        for channel in range(layer.depth):
            totals = _add(totals, sources, channel, weights + (tap * layer.depth + channel) * LANES)
    results = _spilled(totals)
    for number in range(_TOGETHER):
        row, column = _place(layer, tile, output + number)
        pixel = (row * layer.output_width + column) * layer.phases + phase - layer.crop
        if column < layer.output_width and 0 <= pixel < layer.output_plane:
            call(kernel.finish, results + number * LANES, image, pixel, first, stop)
