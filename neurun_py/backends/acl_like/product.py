"""The matrix product at the heart of every convolution: broadcast weights times vectors of pixels.

The pixels lie in a panel, where a table gives the offset of each term of the sum. The rows of a dense tile share
their terms. Each row of a sparse tile has terms of its own: those whose weights are not zero.
"""

from collections.abc import Sequence
from typing import Any

from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.gemm import Tile
from neurun_py.simd import Pointer, Subkernel, convert, fma, load, minimum, parameters, splat, static, store, unrolled


@parameters
class Product(Subkernel):
    rows: int = static()
    vectors: int = static()
    lanes: int = static()
    sparse: bool = static()
    # A stripe is the `rows` output channels of a tile. Its steps are numbered from its start to the next stripe's.
    starts: Pointer  # [stripes + 1]
    members: Pointer  # [stripes, rows]; the last stripe of a group may name a channel twice
    weights: Pointer  # [steps, rows]
    offsets: Pointer  # [steps, rows] if sparse, else [steps of one stripe]
    bias: Pointer
    epilogue: Epilogue
    y: Pointer
    channels: int
    plane: int  # between two channels of `y`
    chunk: int  # the pixels that all stripes use before the next are touched

    @property
    def pixels(self) -> int:
        return self.vectors * self.lanes

    def run(self, panel: Pointer, image: int, first_stripe: int, stop_stripe: int, pixel: int, count: int) -> None:
        """Write `count` pixels, a vector's worth at least, from `pixel` on in the channels of some stripes."""
        done = 0
        while done < count:
            stop = min(done + self.chunk, count)
            for stripe in range(first_stripe, stop_stripe):
                first = self.starts[stripe]
                steps = self.starts[stripe + 1] - first
                for position in range(done, stop, self.pixels):
                    places = _places(self, position, count)
                    tile = _start(self, stripe)
                    for step in range(steps):
                        tile = _step(self, tile, panel, places, first, step)
                    _finish(self, tile, image, stripe, pixel, places)
            done = stop

    def stripe_channels(self, stripe: Any) -> list[Any]:
        return [convert(self.members[stripe * self.rows + row], "int64") for row in range(self.rows)]


@unrolled
def _places(product: Product, first: Any, count: Any) -> list[Any]:
    """Where a tile's vectors start. Any that would pass the end move back, and compute some pixels again."""
    return [minimum(first + vector * product.lanes, count - product.lanes) for vector in range(product.vectors)]


@unrolled
def _start(product: Product, stripe: Any) -> Tile:
    biases = [splat(product.bias[channel], product.lanes) for channel in product.stripe_channels(stripe)]
    return [[bias] * product.vectors for bias in biases]


@unrolled
def _step(product: Product, tile: Tile, panel: Pointer, places: Sequence[Any], first: Any, step: Any) -> Tile:
    def pixels(offset: Any) -> list[Any]:
        return [load(panel + place + offset, product.lanes) for place in places]

    shared = None if product.sparse else pixels(product.offsets[step])
    result = []
    for row, totals in enumerate(tile):
        index = step * product.rows + row
        vectors = shared or pixels((product.offsets + first * product.rows)[index])
        weight = (product.weights + first * product.rows)[index]
        result.append([fma(weight, vector, total) for vector, total in zip(vectors, totals, strict=True)])
    return result


@unrolled
def _finish(product: Product, tile: Tile, image: Any, stripe: Any, pixel: Any, places: Sequence[Any]) -> None:
    for channel, totals in zip(product.stripe_channels(stripe), tile, strict=True):
        values = [
            product.epilogue.planar(total, image, channel, pixel + place, product.plane)
            for total, place in zip(totals, places, strict=True)
        ]
        target = product.y + ((image * product.channels + channel) * product.plane + pixel)
        for value, place in zip(values, places, strict=True):
            store(target + place, value)
