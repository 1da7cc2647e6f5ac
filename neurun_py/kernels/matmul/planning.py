"""Choosing a product's tile, panels and division."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from neurun_py.ir import Node, Operand
from neurun_py.ir.symbolic import formula, is_open, least, reaches, smaller, typical
from neurun_py.ir.symbolic.terms import select
from neurun_py.kernels import budgets
from neurun_py.kernels.epilogue import Epilogue, with_sizes
from neurun_py.kernels.matmul.bfloat import paired_input, uses_pairs
from neurun_py.kernels.matmul.packing import Packer, stays_8_bit
from neurun_py.kernels.matmul.product import Division, PackedProduct, RowWalk, Walk
from neurun_py.kernels.matmul.skipping import LEAST_CHANNELS, LEAST_DEPTH, MARK_BITS, MOST_MARKS
from neurun_py.kernels.matmul.tiles import STREAM_LEAD, STREAMS, TILE_SHAPES, TileShape, pack_panels, padded_work
from neurun_py.kernels.rule import BYTES_PER_SECOND, MACS_PER_SECOND, STEP_SECONDS, Context
from neurun_py.simd import LANES, REGISTERS, Fixed, Pointer, aligned, ceil_div, round_up, table
from neurun_py.simd.bfloat import paired_array
from neurun_py.simd.widening import is_finite, narrowest

# Loading the bias and storing the totals take about as long as this many steps along the depth.
TILE_OVERHEAD = 3
# Each kernel takes a fraction of a second to compile, so only layers with much to gain get one of their own.
LEAST_FIXED_PIXELS = 1024
MOST_FIXED_DEPTH = 80
LEAST_UNROLLED_MACS = 200_000
LEAST_PIXELS_OF_A_PART = 96  # that hide the fetching of large weights


def _streams(shape: TileShape, channels: int) -> int:
    """How many panels a product of one row reads at once."""
    panels = ceil_div(channels, shape.columns)
    if STREAMS * shape.vectors <= REGISTERS // 2 and STREAMS > 1:
        if channels >= 3 * STREAMS * shape.columns:
            return STREAMS
        if STREAM_LEAD and panels > 2:
            return min((STREAMS, STREAMS - 1), key=lambda streams: round_up(panels, streams))
    # Two panels give enough totals to hide the latency of a multiply-add.
    return 2 if panels > 1 and (STREAMS > 1 or shape.vectors < 3) else 1


@functools.lru_cache(maxsize=4096)
def choose_tile(pixels: int, channels: int, groups: int) -> TileShape:
    """The panels follow from the channels alone, so that plans for other input shapes share the packed weights."""
    fitting = [shape for shape in TILE_SHAPES if shape.columns - LANES < channels]
    widest = min(fitting, key=lambda shape: padded_work(shape, shape.rows, channels) / shape.rows)
    if pixels <= 2:
        panels = _streams(widest, channels) if groups == 1 else 1
        vectors = panels * widest.vectors
        return TileShape(1, vectors, vectors / (vectors + 1) / 3, panels)  # it loads a weight for each multiply-add
    shorter = [widest._replace(rows=rows, efficiency=widest.efficiency * 0.95) for rows in (widest.rows - 1, 4)]
    enough_totals = [shape for shape in shorter if 8 <= shape.rows * shape.vectors < widest.rows * widest.vectors]
    return min([widest, *enough_totals], key=lambda shape: padded_work(shape, pixels, channels))


@formula
def _sharing(pixels: int, unit: int, outputs: int, panels: int, span: int, threads: int) -> tuple[bool, int]:
    """Whether workers divide the panels rather than the pixels, and into how many pieces at most."""

    def slowest_share(pieces: int) -> float:
        return ceil_div(pieces, threads) / pieces

    units, weights_are_larger = ceil_div(pixels, unit), outputs > 2 * pixels
    by_panels = slowest_share(panels) * select(weights_are_larger, 0.9, 1.2) < slowest_share(units)
    return by_panels, select(by_panels, ceil_div(panels, span), units)


@formula
def _efficient_parts(by_panels: bool, pieces: int, pixels: int, blocks: int) -> int:
    return smaller(pieces, select(by_panels, blocks, select(blocks > 1, pixels // LEAST_PIXELS_OF_A_PART, pieces)))


@dataclass(frozen=True)
class Gemm:
    """The sizes of a product. Each group has `channels` outputs, each a sum of `depth` terms."""

    pixels: int
    channels: int
    depth: int
    groups: int = 1

    @functools.cached_property
    def tile(self) -> TileShape:
        return choose_tile(typical(self.pixels), self.channels, self.groups)

    @functools.cached_property
    def panel_starts(self) -> tuple[int, ...]:
        """Within a group. The last panel overlaps the one before, so that all are whole."""
        columns = self.tile.panel_columns
        return tuple(max(0, min(start, self.channels - columns)) for start in range(0, self.channels, columns))

    @property
    def panels(self) -> int:
        return self.groups * len(self.panel_starts)

    @property
    def seconds(self) -> float:
        work = self.groups * padded_work(self.tile, self.pixels, self.channels) * (self.depth + TILE_OVERHEAD)
        weight_bytes = 4 * self.groups * self.channels * self.depth
        return STEP_SECONDS + max(work / MACS_PER_SECOND, weight_bytes / BYTES_PER_SECOND)

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        """[groups * channels, ...] as [groups, panels, depth, columns]."""
        return pack_panels(matrix.reshape(self.groups, self.channels, -1), self.tile.panel_columns, self.panel_starts)

    @property
    def is_worth_fixing(self) -> bool:
        """Whether tiles are so many and so shallow that sizes known at compile time pay for a kernel of its own."""
        return typical(self.pixels) >= LEAST_FIXED_PIXELS and self.depth <= MOST_FIXED_DEPTH

    def size(self, value: int) -> int:
        return Fixed(value) if self.is_worth_fixing else value

    def division(self, context: Context, unit: int | None = None) -> tuple[int, Division]:
        """A kernel's `parts`, and how they divide the work."""
        unit = unit or self.tile.rows
        sizes = self.pixels, unit, self.groups * self.channels, self.panels, self.tile.panels
        by_panels, pieces = _sharing(*sizes, context.options.threads)
        division = Division(pixels=self.pixels, unit=unit, panels=self.panels, by_panels=by_panels)
        # A part passes over all of the operand that is not divided, as each block of weights does over the pixels.
        blocks = 4 * self.groups * self.channels * self.depth // budgets.WEIGHT_BLOCK
        most = _efficient_parts(by_panels, pieces, self.pixels, blocks)
        return context.finer(context.parts(self.seconds, pieces), self.seconds, most), division

    def rows(self, fewest_pixels: int) -> RowWalk:
        is_full = reaches(fewest_pixels if self.is_worth_fixing else least(fewest_pixels), self.tile.rows)
        return RowWalk(pitch=self.size(self.depth), may_be_short=not is_full)

    def product(
        self,
        weights: np.ndarray,
        bias: np.ndarray,
        epilogue: Epilogue,
        walk: Walk,
        offsets: tuple[int, ...] = (),
        scales: np.ndarray | None = None,
    ) -> PackedProduct:
        """The subkernel for weights and a bias that have been through `pack`. Only a window has `offsets`."""
        tile, starts, groups = self.tile, self.panel_starts, range(self.groups)
        depth = self.depth // max(1, len(offsets))
        panel_bytes = self.depth * tile.panel_columns * weights.dtype.itemsize
        panel_inputs = table(group * depth for group in groups for _ in starts)
        block = max(1, budgets.WEIGHT_BLOCK // panel_bytes) if typical(self.pixels) > 1 else self.panels
        narrow = self.channels < tile.panel_columns
        may_halve = LANES == 16 and tile.rows > 1 and weights.dtype != np.uint32
        return PackedProduct(
            rows=tile.rows,
            vectors=tile.vectors // tile.panels,
            span=tile.panels,
            unroll=self._unroll(depth),
            narrow=narrow,
            halved=narrow and may_halve and self.channels <= tile.columns - LANES // 2,
            fetches=self._fetches(self.panels * panel_bytes, weights.dtype),
            skips=False,
            walk=walk,
            epilogue=with_sizes(epilogue, self.size),
            weights=weights,
            bias=bias,
            scales=scales,
            offsets=table(offsets) if offsets else None,
            segments=len(offsets) if offsets else Fixed(1),
            depth=self.size(depth),
            panel_inputs=panel_inputs if offsets and self.groups > 1 else None,
            panel_outputs=table(group * self.channels + start for group in groups for start in starts),
            panels=self.panels,
            block=round_up(block, tile.panels),
            output_pitch=self.size(self.groups * self.channels),
            group_channels=self.size(self.channels) if narrow else self.channels,
        )

    def _fetches(self, nbytes: int, dtype: np.dtype) -> Literal["nothing", "streams", "weights"]:
        if self.tile.rows == 1:
            # Weights are narrow where a model has many, so those come from memory however small the layer.
            is_far = nbytes > budgets.WEIGHT_BLOCK or dtype.itemsize < 4
            return "streams" if STREAM_LEAD and is_far else "nothing"
        return "weights" if nbytes > budgets.WEIGHT_BLOCK else "nothing"

    def _unroll(self, depth: int) -> int:
        if self.is_worth_fixing:
            return next(count for count in range(min(depth, 9), 0, -1) if depth % count == 0)
        return 4 if depth % 4 == 0 and typical(self.pixels) * self.channels * self.depth > LEAST_UNROLLED_MACS else 1


@dataclass(frozen=True)
class Layer:
    """A node's weights and bias, and how to see them as a matrix of [channels, ...] and a vector."""

    weights: Operand
    bias: Operand
    recipe: Hashable = ()  # names the two functions
    as_matrix: Callable[[np.ndarray], np.ndarray] = np.asarray
    per_channel: Callable[[np.ndarray], np.ndarray] = np.asarray
    may_narrow: bool = False  # whether weights that fit 16 bits are stored so
    rectified: bool = False  # whether many of its inputs are likely to be zero

    def panels(self, gemm: Gemm, packer: Packer) -> Pointer:
        """Float weights, packed."""

        def pack(weights: np.ndarray) -> np.ndarray:
            matrix = self.as_matrix(weights)
            return gemm.pack(narrowest(matrix) if self.may_narrow else matrix)

        recipe = "panels", self.recipe, gemm.groups, gemm.tile.panel_columns, self.may_narrow
        return packer.floats(recipe, pack, self.weights)

    def product(
        self, gemm: Gemm, epilogue: Epilogue, packer: Packer, walk: Walk, offsets: tuple[int, ...] = ()
    ) -> PackedProduct:
        recipe, store = (self.recipe, gemm.groups, gemm.tile.panel_columns), packer.context.weights

        def pack_vector(vector: np.ndarray) -> np.ndarray:
            return gemm.pack(self.per_channel(vector))

        bias = packer.floats(("panel bias", recipe), pack_vector, self.bias)
        if not stays_8_bit(self.weights):
            return self._skipping(gemm.product(self.panels(gemm, packer), bias, epilogue, walk, offsets), gemm, packer)
        assert self.weights.quantization
        scales = np.broadcast_to(np.array(self.weights.quantization.scales, np.float32), self.bias.shape)
        weights = store.packed(("8-bit panels", recipe), lambda data: gemm.pack(self.as_matrix(data)), self.weights)
        product = gemm.product(weights, bias, epilogue, walk, offsets, aligned(pack_vector(scales)))
        return self._skipping(product, gemm, packer)

    def _skipping(self, product: PackedProduct, gemm: Gemm, packer: Packer) -> PackedProduct:
        constant, context = self.weights.constant, packer.context
        if not (self.rectified and constant and context.options.sparse_kernels) or is_open((gemm.channels, gemm.depth)):
            return product
        fits = gemm.groups == 1 and product.segments * ceil_div(product.depth, MARK_BITS) <= MOST_MARKS
        if not fits or gemm.channels < LEAST_CHANNELS or product.depth < LEAST_DEPTH:
            return product
        # Zero times an infinite weight is NaN. The verdict is kept beside the weights, for later plans.
        key = "finite", constant.key, self.weights.quantization
        finite = context.weights.packed(key, lambda: np.array([is_finite(product.weights)]))
        return replace(product, skips=True, unroll=1, finite=finite) if finite[0] else product


def at_precision(node: Node, gemm: Gemm, layer: Layer, packer: Packer) -> tuple[Pointer, Gemm, Layer]:
    """The input, sizes and weights that a product works on: in pairs of bfloat16 where the config asks for that."""
    if not uses_pairs(node):
        return packer.context.weights.address(node.inputs[0]), gemm, layer
    paired = replace(layer, recipe=("pairs", layer.recipe), as_matrix=lambda data: paired_array(layer.as_matrix(data)))
    paired = replace(paired, rectified=False)
    return paired_input(node.inputs[0], packer), replace(gemm, depth=gemm.depth // 2), paired
