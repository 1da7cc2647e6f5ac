"""3x3 convolutions by Winograd's method, with a third of the multiplications."""

import math
from typing import NamedTuple

import numpy as np

from neurun_py.backends.acl_like.blocks import (
    Blocks,
    band_or_span,
    blocks_of,
    choose_band,
    choose_span,
    locate,
    worker_pitch,
)
from neurun_py.backends.acl_like.geometry import Geometry, WindowAxis, lanes_over
from neurun_py.backends.acl_like.matrix import Destination, Filters, PlanarTiling, fit_tiling, product_of
from neurun_py.backends.acl_like.product import StripeProduct
from neurun_py.backends.acl_like.reader import masked_taps, reader_of
from neurun_py.backends.acl_like.winograd_transforms import (
    BLOCKS,
    POSITIONS,
    TILE_HEIGHT,
    TILE_WIDTH,
    Panel,
    PlanarInputTransform,
    PlanarOutputTransform,
)
from neurun_py.ir import ops
from neurun_py.ir.symbolic import is_open, larger, typical
from neurun_py.kernels import budgets
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.kernels.outliers import Finish, PlainTiles, TiledLayer, channel_gains, factors_of, plain_tiles
from neurun_py.kernels.rule import MACS_PER_SECOND, MEMORY_BYTES_PER_SECOND, Context
from neurun_py.kernels.winograd import weight_line
from neurun_py.simd import LANES, Kernel, Pointer, aligned, call, ceil_div, parameters, round_up, scratch, share
from neurun_py.simd.kernel import odd_lines

LEAST_BLOCK = 12 * LANES  # tiles: a block passes over all the weights
TRANSFORM_SLOTS = 130  # for one vector of tiles in one channel


@parameters
class PlanarWinograd(Kernel):
    to_positions: PlanarInputTransform
    product: StripeProduct  # a position is a group to it, and a thread's results an image
    to_pixels: PlanarOutputTransform
    plain: PlainTiles
    blocks: Blocks
    energies: Pointer
    energies_size: int
    input_pitch: int  # between two positions
    outputs: Pointer
    outputs_size: int
    channels: int
    stripe_channels: int

    def run(self, worker: int, workers: int, thread: int) -> None:
        blocks = self.blocks
        inputs, outputs = blocks.panels + thread * blocks.panel_size, self.outputs + thread * self.outputs_size
        first, stop = share(blocks.count, worker, workers)
        for number in range(first, stop):
            image, _, first_stripe, stop_stripe, row, rows, column, columns = locate(blocks, number)
            call(
                self.to_positions,
                inputs,
                self.energies + thread * self.energies_size,
                image,
                row,
                rows,
                column,
                columns,
            )
            for position in range(POSITIONS):
                panel, base = inputs + position * self.input_pitch, position * blocks.stripes
                call(self.product, panel, thread, thread, base + first_stripe, base + stop_stripe, 0, rows * columns)
            low, high = first_stripe * self.stripe_channels, min(stop_stripe * self.stripe_channels, self.channels)
            call(self.to_pixels, outputs, image, low, high, row, rows, column, columns)
            for line in range(image * blocks.height + row, image * blocks.height + row + rows):
                tile = line * blocks.width + column
                call(self.plain, thread, tile, tile + columns, low, high)


class PlanarScheme(NamedTuple):
    grid: Geometry  # of the tiles, as windows over the input
    tiling: PlanarTiling
    shape: tuple[int, int]  # of a block, in tiles

    @property
    def products(self) -> Geometry:
        return _products(self.grid)

    @property
    def seconds(self) -> float:
        grid, (band, span) = self.grid.usual, typical(self.shape)
        vectors = grid.batch * grid.rows.size * ceil_div(grid.columns.size, lanes_over(self.grid.columns.size))
        transforms = vectors * (grid.depth + grid.channels) * TRANSFORM_SLOTS * LANES / MACS_PER_SECOND
        loading = 4 * POSITIONS * grid.depth * grid.channels / MEMORY_BYTES_PER_SECOND
        return self.grid.scaled(transforms + self.tiling.seconds(_products(grid), band * span) + loading / 2)


def _products(grid: Geometry) -> Geometry:
    line = WindowAxis(grid.plane, grid.plane)
    return Geometry(grid.batch, POSITIONS * grid.depth, POSITIONS * grid.channels, POSITIONS, WindowAxis(1, 1), line)


def scheme_of(geometry: Geometry, parts: int = 1) -> PlanarScheme | None:
    axes = geometry.rows, geometry.columns
    if geometry.groups > 1 or any((axis.taps, axis.stride, axis.dilation) != (3, 1, 1) for axis in axes):
        return None
    rows, columns = (
        WindowAxis(axis.extent, ceil_div(axis.size, size), range(size + 2), size, 1, axis.before)
        for axis, size in zip(axes, (TILE_HEIGHT, TILE_WIDTH), strict=True)
    )
    if not masked_taps(columns, columns.taps):
        return None
    grid = geometry._replace(rows=rows, columns=columns)
    most = max(budgets.WINOGRAD_CHUNK // (4 * POSITIONS * (grid.depth + grid.channels)), LEAST_BLOCK)

    def shape_for(tiling: PlanarTiling) -> tuple[int, int]:
        band, span = choose_band(grid, tiling, most // columns.size, parts), choose_span(grid, tiling, most, parts)
        return band_or_span(band, span, columns.size, 2 * most)

    tiling = fit_tiling(_products(grid), 1.0, lambda tiling: math.prod(shape_for(tiling)))
    return PlanarScheme(grid, tiling, shape_for(tiling))


def _weight_transform() -> np.ndarray:
    """[positions, tap columns, tap rows]. Positions run down each column of a tile, as the transforms take them."""
    return np.kron(weight_line(TILE_WIDTH), weight_line(TILE_HEIGHT)).astype(np.float32).reshape(POSITIONS, 3, 3)


def _plain_tiles(
    geometry: Geometry, grid: Geometry, product: StripeProduct, x: Pointer, target: Destination, parts: int
) -> PlainTiles:
    rows, columns = geometry.rows, geometry.columns
    layer = TiledLayer(
        down=grid.rows.size,
        across=grid.columns.size,
        tile_height=TILE_HEIGHT,
        tile_width=TILE_WIDTH,
        window_height=3,
        window_width=3,
        depth=grid.depth,
        input_width=columns.extent,
        input_plane=rows.extent * columns.extent,
        before=rows.before * columns.extent,
        left=columns.before,
        pixel_pitch=1,
        channel_pitch=rows.extent * columns.extent,
        channels=grid.channels,
        output_width=columns.size,
        output_plane=geometry.plane,
    )
    stripe, member = np.divmod(np.arange(grid.channels), product.rows)
    transform = _weight_transform().mT.reshape(POSITIONS, 9)
    factors = factors_of(product.weights, transform, stripe * grid.depth * product.rows + member, product.rows)
    finish = Finish(planar=True, epilogue=target.epilogue, y=target.y, channels=grid.channels, plane=geometry.plane)
    return plain_tiles(layer, factors, finish, x, target.bias, scratch(grid.batch * grid.plane, np.uint8), parts)


def _transformed(filters: Filters) -> Filters:
    def view(weights: np.ndarray) -> np.ndarray:
        taps = filters.view(weights).transpose(2, 1, 0, 3).reshape(9, -1)
        return (_weight_transform().reshape(POSITIONS, 9) @ taps).reshape(POSITIONS * len(weights), 1, 1, -1)

    return Filters(filters.operand, ("winograd", filters.recipe), view)


def winograd_kernel(
    geometry: Geometry, scheme: PlanarScheme, x: Pointer, filters: Filters, target: Destination, context: Context
) -> Kernel:
    parts = context.parts(scheme.seconds)
    grid, tiling, (band, span) = scheme_of(geometry, parts) or scheme
    reader = reader_of(grid)
    # Odd counts of vectors and of channels, so that channels and positions spread over the cache's sets.
    pitch = (ceil_div(band * span + larger(0, reader.lanes - span), LANES) // 2 * 2 + 1) * LANES
    inputs = Panel(position_pitch=odd_lines(grid.depth * pitch), channel_pitch=pitch, row_pitch=span)
    slots = grid.channels | 1
    outputs = Panel(position_pitch=slots * pitch, channel_pitch=pitch, row_pitch=span)
    size = POSITIONS * outputs.position_pitch
    no_bias = aligned(np.zeros(POSITIONS * slots, np.float32))
    between = Destination(scratch(parts * size, np.float32), pitch, no_bias, Epilogue(clamp=ops.NO_CLAMP))
    product = product_of(scheme.products, tiling, _transformed(filters), pitch, between, Packer(context))
    position, channel = np.divmod(product.members, grid.channels)
    product.members, product.channels = aligned(position * slots + channel), POSITIONS * slots
    plain = _plain_tiles(geometry, grid, product, x, target, parts)
    blocks = blocks_of(grid, tiling, (band, span), POSITIONS * inputs.position_pitch, parts)
    energies_size = worker_pitch(band * round_up(span, reader.lanes) * BLOCKS, parts)
    return PlanarWinograd(
        to_positions=PlanarInputTransform(
            reader=reader,
            panel=inputs,
            x=x,
            depth=grid.depth,
            top=grid.rows.before,
            left=grid.columns.before,
            gains=channel_gains(filters.operand, Packer(context)),
            marks=plain.marks,
            down=grid.rows.size,
            across=grid.columns.size,
        ),
        plain=plain,
        energies=scratch(parts * energies_size, np.float32),
        energies_size=energies_size,
        product=product,
        to_pixels=PlanarOutputTransform(
            lanes=reader.lanes,
            may_be_short=is_open(grid.columns.size),
            panel=outputs,
            y=target.y,
            bias=target.bias,
            epilogue=target.epilogue,
            channels=grid.channels,
            height=geometry.rows.size,
            width=geometry.columns.size,
        ),
        blocks=blocks,
        input_pitch=inputs.position_pitch,
        outputs=between.y,
        outputs_size=size,
        channels=grid.channels,
        stripe_channels=tiling.rows,
        parts=context.finer(parts, scheme.seconds, blocks.count),
    )
