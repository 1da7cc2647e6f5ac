"""Choosing a product's tile, dense or sparse, and laying out its weights for it."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from neurun_py.backends.acl_like.geometry import Geometry, lanes_within
from neurun_py.backends.acl_like.product import Product
from neurun_py.ir import Operand
from neurun_py.kernels.dense.packing import Packer
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.rule import MACS_PER_SECOND, Options
from neurun_py.simd import LANES, REGISTERS, Pointer, aligned

# (rows, vectors). A later one is chosen only for a clear gain, since each costs a compilation.
DENSE_TILES = {16: ((4, 3), (6, 2), (8, 1), (2, 4)), 32: ((6, 4), (8, 3), (8, 2), (8, 1), (2, 4))}[REGISTERS]
SPARSE_TILES = ((2, 6), (2, 5), (2, 4), (4, 3))
CLEAR_GAIN = 0.92
LEAST_ZEROS = 0.4
CHUNK_BYTES = 16 << 10  # of a panel, to stay in the first cache beside the weights and the results

_SAMPLED_CHANNELS = 64
_REMEMBERED_DENSITIES = 4096
_densities: dict[bytes, float] = {}


class Tiling(NamedTuple):
    rows: int
    vectors: int
    lanes: int
    density: float = 1.0  # the share of the weights that it multiplies by

    @property
    def sparse(self) -> bool:
        return self.density < 1

    @property
    def pixels(self) -> int:
        return self.vectors * self.lanes

    def stripes(self, geometry: Geometry) -> int:
        """In one group."""
        return -(-geometry.channels // geometry.groups // self.rows)

    def seconds(self, geometry: Geometry) -> float:
        """Counted in issue slots for a multiply-add or a load, of which a cycle has two."""
        totals = self.rows * self.vectors
        step = 1.15 * (totals + self.rows) if self.sparse else max(totals, 1.2 * (self.rows + self.vectors), 8)
        tiles = geometry.batch * geometry.groups * self.stripes(geometry) * -(-geometry.plane // self.pixels)
        return tiles * (geometry.terms * self.density * step + 3 * totals + 12) * LANES / MACS_PER_SECOND


class Filters(NamedTuple):
    """Weights, and how to see them as [channels, row taps, column taps, depth of a group]."""

    operand: Operand
    recipe: Hashable
    view: Callable[[np.ndarray], np.ndarray]

    def as_matrix(self, weights: np.ndarray) -> np.ndarray:
        """[channels, terms], with a term for each input channel and, within it, each tap."""
        seen = self.view(weights)
        return seen.transpose(0, 3, 1, 2).reshape(len(seen), -1)


def density_of(weights: Operand, options: Options) -> float:
    """About the share of the weights that are not zero; 1 where zeros cannot be used."""
    quantization = weights.quantization
    if not (options.sparse_kernels and weights.constant) or (quantization and any(quantization.zero_points)):
        return 1.0
    if (density := _densities.get(weights.constant.key)) is None:
        sample = weights.data[:: weights.shape[0] // _SAMPLED_CHANNELS | 1]
        if len(_densities) > _REMEMBERED_DENSITIES:
            _densities.clear()
        density = _densities[weights.constant.key] = np.count_nonzero(sample) / sample.size
    return density


def choose_tiling(geometry: Geometry, density: float) -> Tiling:
    lanes = lanes_within(geometry.plane)
    choices = [Tiling(*shape, lanes) for shape in DENSE_TILES]
    if density <= 1 - LEAST_ZEROS:
        choices += [Tiling(*shape, lanes, density) for shape in SPARSE_TILES]
    best, least = choices[0], np.inf
    for choice in choices:
        if (seconds := choice.seconds(geometry)) < CLEAR_GAIN * least:
            best, least = choice, seconds
    return best


def _in_stripes(order: np.ndarray, rows: int) -> np.ndarray:
    """The channels of each group, [groups, channels], as [stripes, rows]."""
    count = order.shape[1]
    return order[:, np.minimum(np.arange(-(-count // rows) * rows), count - 1)].reshape(-1, rows)


def _sparse_tables(zero: np.ndarray, groups: int, rows: int) -> tuple[np.ndarray, ...]:
    """Starts, members, and the channel and term of each step's weights.

    Channels are sorted by their count of terms, so a stripe wastes few steps and its loop's end is predictable.
    """
    counts = zero.shape[1] - zero.sum(axis=1)
    firsts = np.arange(0, len(zero), len(zero) // groups)[:, None]
    members = _in_stripes(np.argsort(counts.reshape(groups, -1), kind="stable") + firsts, rows)
    steps = counts[members].max(axis=1)
    starts = np.concatenate([[0], np.cumsum(steps)])
    channels = np.repeat(members, steps, axis=0)
    ranks = np.arange(starts[-1]) - np.repeat(starts[:-1], steps)
    terms = np.argsort(zero, kind="stable")[channels, ranks[:, None]]
    return starts, members, channels, terms


class Target(NamedTuple):
    """Where a product's results go, and what is done to them on the way."""

    y: Pointer
    plane: int
    bias: Pointer
    epilogue: Epilogue


def product_of(
    geometry: Geometry, tiling: Tiling, filters: Filters, offsets: np.ndarray, target: Target, packer: Packer
) -> Product:
    """`offsets` says where each term lies in the panel."""
    recipe = ("stripes", filters.recipe, geometry.groups, tiling.rows, tiling.sparse)
    if tiling.sparse:
        zero = filters.as_matrix(filters.operand.data == 0)
        starts, members, channels, terms = _sparse_tables(zero, geometry.groups, tiling.rows)
        weights = packer.floats(recipe, lambda values: filters.as_matrix(values)[channels, terms], filters.operand)
        offsets = offsets[terms]
    else:
        members = _in_stripes(np.arange(geometry.channels).reshape(geometry.groups, -1), tiling.rows)
        starts = np.arange(len(members) + 1) * geometry.terms
        weights = packer.floats(recipe, lambda values: filters.as_matrix(values)[members].mT, filters.operand)
    return Product(
        rows=tiling.rows,
        vectors=tiling.vectors,
        lanes=tiling.lanes,
        sparse=tiling.sparse,
        starts=aligned(starts.astype(np.int64)),
        members=aligned(members.astype(np.int32)),
        weights=weights,
        offsets=aligned(offsets.astype(np.int32 if offsets.max(initial=0) < 1 << 31 else np.int64)),
        channels=geometry.channels,
        chunk=max(1, CHUNK_BYTES // (4 * max(1, geometry.terms) * tiling.pixels)) * tiling.pixels,
        **target._asdict(),
    )
