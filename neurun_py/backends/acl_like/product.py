"""The matrix product at the heart of every convolution: broadcast weights times vectors of pixels.

The pixels lie in a panel, where a table gives the offset of each term of the sum. The rows of a dense tile share
their terms. Each row of a sparse tile has terms of its own: those whose weights are not zero. Loads limit it, so
it begins with the terms that its two rows share.
"""

import itertools
from typing import Any

from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.matmul.tiles import Tile
from neurun_py.simd import (
    Pointer,
    Subkernel,
    call,
    convert,
    fma,
    load,
    parameters,
    prefetch,
    routine,
    splat,
    static,
    store,
    store_partial,
    unrolled,
)
from neurun_py.simd.kernel import LINE_FLOATS
from neurun_py.simd.ownership import claim

STRIPES_AHEAD = 2


@parameters
class StripeProduct(Subkernel):
    rows: int = static()
    vectors: int = static()
    lanes: int = static()
    sparse: bool = static()
    # For an open plane. What whole tiles leave over goes a vector at a time, if it is `longest_rest` pixels at most
    # or there is no whole tile.
    may_be_short: bool = static()
    longest_rest: int
    last_vector: int  # where it starts in a tile: sooner than its turn only where a plane is smaller than the tile
    # A stripe is the `rows` output channels of a tile. A step adds one term to each of them. Where a tile's part of
    # the panel would not stay in the first cache, all stripes take some of their steps before any takes the next.
    passes: int
    starts: Pointer  # the first step of each [pass, stripe], and one more
    partials: Pointer | None  # the tiles between two passes: [threads, stripes, rows, vectors, lanes]
    stripes: int
    members: Pointer  # [stripes, rows]; the last stripe of a group may name a channel twice
    weights: Pointer  # [steps, rows]
    offsets: Pointer  # [steps, rows] if sparse, else [steps of one stripe]
    spacing: int  # the unit of the offsets, so that one table serves a panel of any pitch
    bias: Pointer
    epilogue: Epilogue
    y: Pointer
    channels: int
    plane: int  # between two channels of `y`
    chunk: int  # the pixels that all stripes use before the next are touched
    # Only where it is sparse.
    shared: Pointer | None = None  # for each [pass, stripe], how many of the first steps have one term for both rows
    add_dropped: Subkernel | None = None

    def run(
        self, panel: Pointer, thread: int, image: int, first_stripe: int, stop_stripe: int, pixel: int, count: int
    ) -> None:
        """Write `count` pixels from `pixel` on in the channels of some stripes: a tile's worth, unless `may_be_short`.

        The last tile moves back to end with them, and so computes some again.
        """
        pixels, done, tiled = self.last_vector + self.lanes, 0, count
        if self.may_be_short and (count < pixels or count % pixels <= self.longest_rest):
            tiled -= count % pixels
        while done < count:
            stop = min(done + self.chunk, tiled)
            for turn in range(self.passes):
                for stripe in range(first_stripe, stop_stripe):
                    starts = self.starts + (turn * self.stripes + stripe)
                    first, end = starts[0], starts[1]
                    middle = first + _shared_steps(self, turn, stripe)
                    position = done
                    while not self.may_be_short or position < stop:
                        place = min(position, count - pixels)
                        if turn == self.passes - 1:
                            _fetch_ends(
                                self, image, stripe, min(stripe + STRIPES_AHEAD, stop_stripe - 1), pixel + place
                            )
                        tile = _resume(self, thread, stripe) if turn else _start(self, stripe)
                        if self.sparse:
                            for step in range(first, middle):
                                tile = _shared_step(self, tile, panel + place, step)
                        for step in range(middle, end):
                            tile = _step(self, tile, panel + place, first, step)
                        if turn == self.passes - 1:
                            _finish(self, tile, image, stripe, pixel + place)
                        else:
                            _suspend(self, tile, thread, stripe)
                        position += pixels
                        if position >= stop:
                            break
                    if self.may_be_short and turn == 0 and stop == tiled:
                        _single_vectors(self, panel, image, stripe, pixel, tiled, count)
            earliest = max(0, min(done, count - pixels))
            done = count if self.may_be_short and stop == tiled else stop
            if self.sparse:
                written = done - earliest
                call(self.add_dropped, panel + earliest, image, first_stripe, stop_stripe, pixel + earliest, written)

    @property
    def places(self) -> list[Any]:
        return [*range(0, (self.vectors - 1) * self.lanes, self.lanes), self.last_vector]

    def index(self, image: Any, channel: Any, pixel: Any) -> Any:
        return (image * self.channels + channel) * self.plane + pixel

    def stripe_channels(self, stripe: Any) -> list[Any]:
        return [convert(self.members[stripe * self.rows + row], "int64") for row in range(self.rows)]


@unrolled
def _fetch_ends(product: StripeProduct, image: Any, stripe: Any, later_stripe: Any, pixel: Any) -> None:
    """Ask for lines that `_finish` reads and writes: they lie in too many planes for the processor to foresee."""
    terms = [term for stage in product.epilogue.stages for term in stage.terms if term and term.extent == "full"]
    requests = [(claim, product.y, later_stripe), *[(prefetch, term.data, stripe) for term in terms]]
    for request, data, which in requests:
        for channel in product.stripe_channels(which):
            for line in range(0, product.vectors * product.lanes, LINE_FLOATS):
                request(data + product.index(image, channel, pixel) + line)


@unrolled
def _start(product: StripeProduct, stripe: Any) -> Tile:
    biases = [splat(product.bias[channel], product.lanes) for channel in product.stripe_channels(stripe)]
    return [[bias] * product.vectors for bias in biases]


@unrolled
def _shared_steps(product: StripeProduct, turn: Any, stripe: Any) -> Any:
    return 0 if product.shared is None else product.shared[turn * product.stripes + stripe]


@unrolled
def _shared_step(product: StripeProduct, tile: Tile, panel: Pointer, step: Any) -> Tile:
    term = panel + convert(product.offsets[step * product.rows], "int64") * product.spacing
    weights, columns = [product.weights[step * product.rows + row] for row in range(product.rows)], []
    for place, *totals in zip(product.places, *tile, strict=True):
        vector = load(term + place, product.lanes)
        columns.append([fma(weight, vector, total) for weight, total in zip(weights, totals, strict=True)])
    return [list(totals) for totals in zip(*columns, strict=True)]


def _partials(product: StripeProduct, thread: Any, stripe: Any) -> list[Pointer]:
    size = product.rows * product.vectors * product.lanes
    tile = product.partials + (thread * product.stripes + stripe) * size
    return [tile + offset for offset in range(0, size, product.lanes)]


@unrolled
def _suspend(product: StripeProduct, tile: Tile, thread: Any, stripe: Any) -> None:
    if product.partials is not None:
        for place, total in zip(_partials(product, thread, stripe), itertools.chain(*tile), strict=True):
            store(place, total)


@unrolled
def _resume(product: StripeProduct, thread: Any, stripe: Any) -> Tile:
    if product.partials is None:
        return _start(product, stripe)
    totals = [load(place, product.lanes) for place in _partials(product, thread, stripe)]
    return [totals[first : first + product.vectors] for first in range(0, len(totals), product.vectors)]


@unrolled
def _step(product: StripeProduct, tile: Tile, panel: Pointer, first: Any, step: Any) -> Tile:
    def pixels(offset: Any) -> list[Any]:
        term = panel + convert(offset, "int64") * product.spacing
        return [load(term + place, product.lanes) for place in product.places[: len(tile[0])]]

    shared = None if product.sparse else pixels((product.offsets - first)[step])
    result = []
    for row, totals in enumerate(tile):
        index = step * product.rows + row
        vectors, weight = shared or pixels(product.offsets[index]), product.weights[index]
        result.append([fma(weight, vector, total) for vector, total in zip(vectors, totals, strict=True)])
    return result


@unrolled
def _finish(product: StripeProduct, tile: Tile, image: Any, stripe: Any, pixel: Any) -> None:
    for channel, totals in zip(product.stripe_channels(stripe), tile, strict=True):
        target = product.y + product.index(image, channel, pixel)
        for total, place in zip(totals, product.places, strict=True):
            store(target + place, product.epilogue.planar(total, image, channel, pixel + place, product.plane))


@unrolled
def _start_vector(product: StripeProduct, stripe: Any) -> Tile:
    return [totals[:1] for totals in _start(product, stripe)]


@unrolled
def _finish_vector(product: StripeProduct, tile: Tile, image: Any, stripe: Any, pixel: Any, count: Any) -> None:
    if product.may_be_short:
        for channel, (total,) in zip(product.stripe_channels(stripe), tile, strict=True):
            value = product.epilogue.planar(total, image, channel, pixel, product.plane)
            store_partial(product.y + product.index(image, channel, pixel), value, count)


@routine
def _single_vectors(
    product: StripeProduct, panel: Pointer, image: int, stripe: int, pixel: int, start: int, count: int
) -> None:
    for position in range(start, count, product.lanes):
        place = max(0, min(position, count - product.lanes))
        tile = _start_vector(product, stripe)
        for turn in range(product.passes):
            starts = product.starts + (turn * product.stripes + stripe)
            first = starts[0]
            for step in range(first, starts[1]):
                tile = _step(product, tile, panel + place, first, step)
        _finish_vector(product, tile, image, stripe, pixel + place, count - place)
