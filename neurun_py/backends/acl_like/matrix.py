"""Choosing a product's tile, dense or sparse, and laying out its weights for it."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from neurun_py.backends.acl_like.dropped_terms import AddDropped
from neurun_py.backends.acl_like.geometry import Geometry
from neurun_py.backends.acl_like.product import StripeProduct
from neurun_py.backends.acl_like.sparse_steps import ROWS, sparse_steps
from neurun_py.contract import Options
from neurun_py.ir import Operand
from neurun_py.ir.symbolic import OpenTable, clamped, is_open, typical
from neurun_py.kernels import budgets
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.geometry import lanes_within
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.kernels.outliers import Finish
from neurun_py.kernels.rule import MACS_PER_SECOND
from neurun_py.simd import LANES, REGISTERS, Fixed, Pointer, aligned, ceil_div, round_up, scratch

# (rows, vectors). A later one is chosen only for a clear gain, since each costs a compilation.
DENSE_TILES = {16: ((4, 3), (6, 2), (8, 1), (2, 4)), 32: ((6, 4), (8, 3), (8, 2), (8, 1), (2, 4))}[REGISTERS]
SPARSE_TILES = tuple((ROWS, vectors) for vectors in (6, 12, 9, 5, 4, 3, 2, 1) if ROWS * vectors + 3 < REGISTERS)
CLEAR_GAIN = 0.96
LEAST_ZEROS = 0.4

_LARGEST_PASS = 1.25 * budgets.PLANAR_SPARSE_PASS
_SPARSE_SLOTS = 0.9  # for a multiply-add, of which some share their load
_SAMPLED_CHANNELS = 64
_REMEMBERED_DENSITIES = 4096
_densities: dict[bytes, float] = {}


class PlanarTiling(NamedTuple):
    rows: int
    vectors: int
    lanes: int
    pixels: int  # fewer than its vectors hold only where a plane has fewer
    density: float = 1.0  # the share of the weights that it multiplies by
    may_be_short: bool = False  # whether it serves blocks of any size, as an open plane needs

    @property
    def sparse(self) -> bool:
        return bool(self.density < 1)

    @property
    def least_pixels(self) -> int:
        """Of a block, where the plane has that many."""
        return self.lanes if self.may_be_short else self.pixels

    def step_slots(self, vectors: int) -> float:
        """For one term. Counted in issue slots for a multiply-add or a load, of which a cycle has two."""
        totals = self.rows * vectors
        return max(
            _SPARSE_SLOTS * totals + 1.4 * self.rows if self.sparse else max(totals, 1.2 * (self.rows + vectors)), 8
        )

    @property
    def longest_rest(self) -> int:
        """The most pixels for which single vectors beat one more tile. An addition's latency is 8 slots."""
        return self.lanes * min(self.vectors - 1, int(self.step_slots(self.vectors) / max(8, self.step_slots(1))))

    def stripes(self, geometry: Geometry) -> int:
        """The stripes in one group. A stripe is a tile's height of output channels."""
        return ceil_div(ceil_div(geometry.channels, geometry.groups), self.rows)

    def passes(self, geometry: Geometry) -> int:
        """A dense tile loads so little that the second cache keeps up with it. Sparse ones must all sum alike."""
        nbytes = 4 * geometry.terms * SPARSE_TILES[0][1] * LANES
        return ceil_div(nbytes, budgets.PLANAR_SPARSE_PASS) if self.sparse and nbytes > _LARGEST_PASS else 1

    def fits_the_cache(self, geometry: Geometry) -> bool:
        nbytes = 4 * geometry.terms * self.vectors * self.lanes
        return not self.sparse or nbytes <= _LARGEST_PASS * self.passes(geometry)

    def seconds(self, geometry: Geometry, run: int = 0) -> float:
        """For blocks of `run` pixels."""
        usual = geometry.usual
        if self.may_be_short:
            # The rest is not known. On average it wastes half a vector, and half of what single vectors cannot save.
            along = (usual.plane + (self.pixels - self.longest_rest) / 2) / self.pixels
        else:
            run = run or usual.plane
            along = usual.plane // run * ceil_div(run, self.pixels) + ceil_div(usual.plane % run, self.pixels)
        tiles = usual.batch * usual.groups * self.stripes(usual) * along
        slots = usual.terms * self.density * self.step_slots(self.vectors)
        slots += (4 * self.rows * self.vectors + 12) * self.passes(usual)
        return geometry.scaled(tiles * slots * LANES / MACS_PER_SECOND)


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


def fit_tiling(geometry: Geometry, density: float, run: Callable[[PlanarTiling], int] = lambda _: 0) -> PlanarTiling:
    """The best tile of the kind that `density` implies. `run` gives the pixels of a block, where they are not free."""
    if geometry.has_open_plane:
        return _best_tiling(geometry.usual, density, True)
    return _best_tiling(geometry.usual, density, False, lambda tiling: typical(run(tiling)))


def _best_tiling(
    usual: Geometry, density: float, may_be_short: bool, run: Callable[[PlanarTiling], int] = lambda _: 0
) -> PlanarTiling:
    # A tile for an open plane is whole vectors, so it suits any plane that is at least one.
    plane = round_up(clamped(usual.plane, 1), LANES) if may_be_short else usual.plane
    lanes = lanes_within(plane)
    choices = [
        PlanarTiling(rows, vectors, lanes, min(vectors * lanes, plane), density, may_be_short)
        for rows, vectors in (SPARSE_TILES if density < 1 else DENSE_TILES)
        if (vectors - 1) * lanes < plane
    ]
    choices = [choice for choice in choices if choice.fits_the_cache(usual)]
    best, least = choices[0], np.inf
    for choice in choices:
        if (seconds := choice.seconds(usual, run(choice))) < CLEAR_GAIN * least:
            best, least = choice, seconds
    return best


def choose_tiling(geometry: Geometry, density: float) -> PlanarTiling:
    return _dense_or_sparse(geometry.usual, density, geometry.has_open_plane)


@functools.lru_cache(maxsize=1024)
def _dense_or_sparse(usual: Geometry, density: float, may_be_short: bool) -> PlanarTiling:
    densities = (1.0, density) if density <= 1 - LEAST_ZEROS else (1.0,)
    tilings = [_best_tiling(usual, share, may_be_short) for share in densities]
    return min(tilings, key=lambda tiling: tiling.seconds(usual))


def _in_stripes(order: np.ndarray, rows: int) -> np.ndarray:
    """The channels of each group, [groups, channels], as [stripes, rows]."""
    count = order.shape[1]
    return order[:, np.minimum(np.arange(round_up(count, rows)), count - 1)].reshape(-1, rows)


class Destination(NamedTuple):
    """Where a product's results go, and what is done to them on the way."""

    y: Pointer
    plane: int
    bias: Pointer
    epilogue: Epilogue


def _narrowed(offsets: Any) -> Pointer:
    if is_open(offsets):
        return offsets
    return aligned(offsets.astype(np.int32 if offsets.max(initial=0) < 1 << 31 else np.int64))


def product_of(
    geometry: Geometry, tiling: PlanarTiling, filters: Filters, offsets: Any, target: Destination, packer: Packer
) -> StripeProduct:
    """`offsets` says where each term lies in the panel: a table, or the pitch of terms that are evenly spaced."""
    spacing: int = 1 if tiling.may_be_short else Fixed(1)
    if not isinstance(offsets, np.ndarray | OpenTable):
        pitch, offsets = offsets, np.arange(geometry.terms)
        offsets, spacing = (offsets, pitch) if tiling.may_be_short or is_open(pitch) else (offsets * pitch, spacing)
    passes = tiling.passes(geometry)
    recipe = ("stripes", filters.recipe, geometry.groups, tiling.rows, tiling.sparse, passes)
    if tiling.sparse:
        steps = sparse_steps(filters.as_matrix(filters.operand.data != 0), geometry.groups, passes)
        starts, shared, members, terms, channels = steps
        weights = packer.floats(recipe, lambda values: filters.as_matrix(values)[channels, terms], filters.operand)
        every_offset, offsets = offsets, offsets.take(terms)
    else:
        members = _in_stripes(np.arange(geometry.channels).reshape(geometry.groups, -1), tiling.rows)
        starts = np.arange(len(members) + 1) * geometry.terms
        weights = packer.floats(recipe, lambda values: filters.as_matrix(values)[members].mT, filters.operand)
    stripes = len(members)
    partials = packer.context.options.threads * stripes * tiling.rows * tiling.vectors * tiling.lanes
    chunk_bytes = budgets.PLANAR_SPARSE_CHUNK if tiling.sparse else budgets.PLANAR_CHUNK
    chunk_tiles = 1 if passes > 1 else max(1, chunk_bytes // (4 * max(1, geometry.terms) * tiling.pixels))
    product = StripeProduct(
        passes=passes if passes > 1 else Fixed(1),
        partials=scratch(partials, np.float32) if passes > 1 else None,
        stripes=stripes,
        rows=tiling.rows,
        vectors=tiling.vectors,
        lanes=tiling.lanes,
        sparse=tiling.sparse,
        may_be_short=tiling.may_be_short,
        longest_rest=tiling.longest_rest if tiling.may_be_short else Fixed(0),
        last_vector=(Fixed if tiling.pixels == tiling.vectors * tiling.lanes else int)(tiling.pixels - tiling.lanes),
        starts=aligned(starts.astype(np.int64)),
        members=aligned(members.astype(np.int32)),
        weights=weights,
        offsets=_narrowed(offsets),
        spacing=spacing,
        channels=geometry.channels,
        chunk=chunk_tiles * tiling.pixels,
        **target._asdict(),
    )
    if tiling.sparse:
        product.shared = aligned(shared.astype(np.int64))
        product.add_dropped = AddDropped(
            terms=geometry.terms,
            every_offset=_narrowed(every_offset),
            spacing=spacing + 0,  # the sum is no `Fixed`, so that layers share this kernel
            offsets=product.offsets,
            starts=product.starts,
            members=product.members,
            rows=tiling.rows,
            passes=passes,
            stripes=stripes,
            finish=Finish(
                planar=True, epilogue=target.epilogue, y=target.y, channels=geometry.channels, plane=target.plane
            ),
            nan=aligned(np.full(1, np.nan, np.float32)),
        )
    return product
