"""3x3 convolutions by Winograd's method: transform tiles, multiply at each position, transform back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from neurun_py.backends.cpu.winograd_marks import Marker
from neurun_py.backends.cpu.winograd_transforms import (
    InputTransform,
    OutputTransform,
    TileGrid,
    square_outputs,
    weight_transform,
)
from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import least, reaches, smaller, typical
from neurun_py.ir.tensor import FLOAT32, UINT8
from neurun_py.kernels import budgets
from neurun_py.kernels.epilogue import Epilogue, build_epilogue
from neurun_py.kernels.loop import MOST_PARTS_OF_A_THREAD
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.kernels.matmul.planning import Gemm
from neurun_py.kernels.matmul.product import PackedProduct, RowWalk
from neurun_py.kernels.outliers import Finish, PlainTiles, TiledLayer, channel_gains, factors_of, plain_tiles
from neurun_py.kernels.rule import MACS_PER_SECOND, MEMORY_BYTES_PER_SECOND, Context
from neurun_py.simd import (
    LANES,
    Fixed,
    Kernel,
    Pointer,
    Subkernel,
    aligned,
    call,
    ceil_div,
    parameters,
    round_up,
    routine,
    scratch,
    share,
    table,
    unrolled,
)
from neurun_py.simd.kernel import odd_lines

# A chunk passes over all the weights, so it needs enough tiles to hide their loading.
LEAST_CHUNK_TILES = 24
# One transformed value costs about as much as this many multiply-adds.
TRANSFORM_MACS = 7

MOST_CUT_TILES, LEAST_SPAN = 32, 32

TILE_SIZES = (2, 4)

ALL_PHASES, INPUTS, PRODUCTS, OUTPUTS = range(4)


@parameters
class Winograd(Kernel):
    """Workers take chunks of tiles through all phases; or, where tiles are few, share one phase at a time."""

    phase: int
    to_positions: Subkernel
    product: PackedProduct
    to_pixels: Subkernel
    plain: Subkernel
    channels: int
    x: Pointer
    y: Pointer
    inputs: Pointer  # [threads, positions, chunk, channels], with padded pitches
    outputs: Pointer
    input_tile_pitch: int
    output_tile_pitch: int
    input_pitch: int  # from one position to the next
    output_pitch: int
    positions: int
    panels: int  # for each position
    tiles: int
    chunk: int
    rows: int
    tiling: TileGrid | None  # of an input that is worth prefetching

    def run(self, worker: int, workers: int, thread: int) -> None:
        first, last = share(self.positions if self.phase == PRODUCTS else self.tiles, worker, workers)
        if self.phase == INPUTS:
            call(self.to_positions, self.x, self.inputs + first * self.input_tile_pitch, first, last)
        elif self.phase == PRODUCTS:
            _multiply(self, self.inputs, self.outputs, self.tiles, first, last, self.tiles)
        elif self.phase == OUTPUTS:
            call(self.to_pixels, self.outputs + first * self.output_tile_pitch, self.y, first, last)
            call(self.plain, thread, first, last, 0, self.channels)
        else:
            inputs = self.inputs + thread * self.positions * self.input_pitch
            outputs = self.outputs + thread * self.positions * self.output_pitch
            while first < last:
                even = ceil_div(last - first, ceil_div(last - first, self.chunk))
                stop = min(last, first + min(self.chunk, round_up(even, self.rows)))
                # A short chunk takes on tiles from before it, to fill the product's registers.
                first = max(0, min(first, stop - self.rows))
                stop = min(self.tiles, max(stop, first + self.rows))
                call(self.to_positions, self.x, inputs, first, stop)
                _multiply(self, inputs, outputs, stop - first, worker * 0, self.positions, stop)
                call(self.to_pixels, outputs, self.y, first, stop)
                call(self.plain, thread, first, stop, 0, self.channels)
                first = stop


@routine
def _multiply(
    kernel: Winograd, inputs: Pointer, outputs: Pointer, tiles: int, first: int, last: int, following: int
) -> None:
    for position in range(first, last):
        source, target = inputs + position * kernel.input_pitch, outputs + position * kernel.output_pitch
        panel = position * kernel.panels
        wanted, size = _piece_of_input(kernel, following, position)
        call(kernel.product, source, target, 0, tiles, panel, panel + kernel.panels, wanted, size)


@unrolled
def _piece_of_input(kernel: Winograd, tile: Any, position: Any) -> tuple[Pointer, Any]:
    """One position's share of about the pixels that a chunk from `tile` on reads. It is only ever prefetched."""
    if kernel.tiling is None:
        return kernel.x, tile * 0
    tiling, side = kernel.tiling, kernel.tiling.tile_width + 2
    image, top, left = tiling.corner(tile)
    size = kernel.chunk * tiling.tile_width * tiling.channels // side
    pixel = (image * tiling.height + top - 1 + position // side) * tiling.width + left
    return kernel.x + (pixel * tiling.channels + position % side * size), size


@dataclass(frozen=True)
class Scheme:
    """One way to run a layer. At each position, a tile's product reads the inputs of `offsets` further tiles."""

    name: str
    positions: int
    gemm: Gemm  # of one position, over all tiles
    build: Callable[["Scheme", Sequence[Node], Context], CompiledStep]
    offsets: tuple[int, ...] = (0,)
    transform_macs: float = TRANSFORM_MACS

    @property
    def inputs(self) -> int:
        """The channels of a transformed tile."""
        return self.gemm.groups * self.gemm.depth // len(self.offsets)

    @property
    def outputs(self) -> int:
        return self.gemm.groups * self.gemm.channels

    @property
    def weight_bytes(self) -> int:
        return 4 * self.positions * self.outputs * self.gemm.depth

    @property
    def seconds(self) -> float:
        gemm = self.gemm
        values = self.inputs + self.outputs + (1 + gemm.groups) * LANES
        transforms = gemm.pixels * values * self.transform_macs / MACS_PER_SECOND
        loading = self.weight_bytes / MEMORY_BYTES_PER_SECOND if self.weight_bytes > budgets.COLD_WEIGHTS else 0
        return self.positions * transforms + max(self.positions * gemm.seconds, loading)


class Chunks:
    """The buffers of transformed tiles, and how the workers share them."""

    def __init__(self, scheme: Scheme, node: Node, context: Context) -> None:
        self._scheme, gemm = scheme, scheme.gemm
        self._x, self._bias = (context.weights.address(node.inputs[number]) for number in (0, 2))
        marks = scratch((gemm.pixels + scheme.offsets[-1]) * gemm.groups, UINT8)
        gains = channel_gains(node.inputs[1], Packer(context), gemm.groups)
        self.marker = Marker(gains=gains, marks=marks)
        tiles, rows = gemm.pixels, gemm.tile.rows
        self._parts = context.parts(scheme.seconds)
        usual, workers = typical((tiles, self._parts))
        self._by_phase = workers > 1 and (
            usual < workers * rows
            or (usual < workers * 2 * LEAST_CHUNK_TILES and scheme.weight_bytes > budgets.SHARED_WINOGRAD_WEIGHTS)
        )
        fitting = budgets.WINOGRAD_CHUNK // (4 * scheme.positions * (scheme.inputs + scheme.outputs))
        fewest = LEAST_CHUNK_TILES * (3 if scheme.weight_bytes > budgets.COLD_WEIGHTS else 1)
        self._tiles = tiles if self._by_phase else smaller(tiles, max(fitting, fewest) // rows * rows)
        # As many chunks in all as without the finer parts.
        chunks = ceil_div(tiles, self._parts * self._tiles)
        each = ceil_div(chunks, ceil_div(chunks, MOST_PARTS_OF_A_THREAD))
        pieces = scheme.positions if self._by_phase else self._parts * each
        self._finer_parts = context.finer(self._parts, scheme.seconds, pieces)
        # From tile to tile, and from position to position.
        self.input_pitches = self._pitches(scheme.inputs, self._tiles + scheme.offsets[-1])
        self.output_pitches = self._pitches(scheme.outputs, self._tiles)

    @staticmethod
    def _pitches(channels: int, tiles: int) -> dict[str, int]:
        pitch = round_up(channels, LANES)
        return {"tile_pitch": pitch, "position_pitch": odd_lines(tiles * pitch)}

    def grids(self, node: Node, tile_height: int, tile_width: int) -> list[TileGrid]:
        """Of the input and of the result."""
        down, across = ceil_div(node.output.shape[1], tile_height), ceil_div(node.output.shape[2], tile_width)
        tiles = {"tile_height": tile_height, "tile_width": tile_width, "down": down, "across": across}
        return [
            TileGrid(height=x.shape[1], width=x.shape[2], channels=x.shape[3], **tiles, **pitches)
            for x, pitches in ((node.inputs[0], self.input_pitches), (node.output, self.output_pitches))
        ]

    def plain(
        self, layer: TiledLayer, weights: Pointer, transform: np.ndarray, epilogue: Epilogue, y: Pointer
    ) -> PlainTiles:
        """`weights` are as `packed_weights` gives them for the `transform`."""
        gemm, columns = self._scheme.gemm, self._scheme.gemm.tile.panel_columns
        group, channel = np.divmod(np.arange(self._scheme.outputs), gemm.channels)
        panel = group * len(gemm.panel_starts) + channel // columns
        starts = panel * gemm.depth * columns + channel - np.take(gemm.panel_starts, channel // columns)
        factors = factors_of(weights, transform, starts, columns, len(self._scheme.offsets))
        finish = Finish(planar=False, epilogue=epilogue, y=y, channels=layer.channels, plane=layer.output_plane)
        return plain_tiles(layer, factors, finish, self._x, self._bias, self.marker.marks, self._parts)

    def _spans(self) -> int:
        """Few tiles leave the second-level cache no time to take in weights, unless they read a span from the first."""
        scheme, gemm = self._scheme, self._scheme.gemm
        is_plain = len(scheme.offsets) == gemm.groups == gemm.tile.panels == 1 and gemm.channels >= gemm.tile.columns
        are_few = gemm.tile.rows < typical(self._tiles) <= MOST_CUT_TILES
        if not (is_plain and are_few and scheme.weight_bytes > budgets.COLD_WEIGHTS):
            return 1
        counts = range(ceil_div(4 * gemm.depth * gemm.tile.columns, budgets.WEIGHT_SPAN), gemm.depth // LEAST_SPAN + 1)
        return next((count for count in counts if gemm.depth % count == 0), 1)

    def _product(self, weights: Pointer) -> PackedProduct:
        """For all positions, whose panels follow each other."""
        scheme, gemm, pitch = self._scheme, self._scheme.gemm, self.input_pitches["tile_pitch"]
        spans = self._spans()
        whole = replace(gemm, depth=gemm.depth // spans, groups=scheme.positions * gemm.groups * spans)
        no_bias = aligned(np.zeros(whole.panels * gemm.tile.panel_columns, np.float32))
        is_short = not reaches(gemm.pixels if gemm.is_worth_fixing else least(gemm.pixels), gemm.tile.rows)
        walk = RowWalk(pitch=pitch, may_be_short=is_short or spans > 1)
        offsets = tuple(offset * pitch for offset in scheme.offsets) if scheme.offsets[1:] else ()
        product = whole.product(weights, no_bias, Epilogue(clamp=ops.NO_CLAMP), walk, offsets)
        group, panel, span = np.indices((gemm.groups, len(gemm.panel_starts), spans)).reshape(3, -1)
        outputs, inputs = group * gemm.channels + np.take(gemm.panel_starts, panel), (group + span) * whole.depth
        product.panel_outputs = table(np.tile(outputs, scheme.positions))
        product.panel_inputs = table(np.tile(inputs, scheme.positions)) if inputs.any() else None
        product.output_pitch = self.output_pitches["tile_pitch"]
        return replace(product, continues=True, block=1) if spans > 1 else product

    def step(self, transforms: tuple[Subkernel, Subkernel], plain: PlainTiles, grid: TileGrid | None) -> CompiledStep:
        """With the input's `grid`, the products fetch the pixels of the next chunk."""
        scheme, gemm, positions = self._scheme, self._scheme.gemm, self._scheme.positions
        (input_tile_pitch, input_pitch), (output_tile_pitch, output_pitch) = (
            pitches.values() for pitches in (self.input_pitches, self.output_pitches)
        )
        product = self._product(plain.factors.values)
        if grid:
            product.fetches = "wanted"
        copies = 1 if self._by_phase else self._parts
        kernel = Winograd(
            parts=self._parts,
            phase=ALL_PHASES,
            to_positions=transforms[0],
            product=product,
            to_pixels=transforms[1],
            plain=plain,
            channels=plain.layer.channels,
            x=self._x,
            y=plain.finish.y,
            inputs=scratch(copies * positions * input_pitch, FLOAT32),
            outputs=scratch(copies * positions * output_pitch, FLOAT32),
            input_tile_pitch=input_tile_pitch,
            output_tile_pitch=output_tile_pitch,
            input_pitch=input_pitch,
            output_pitch=output_pitch,
            positions=positions,
            panels=product.panels // positions,
            tiles=gemm.pixels,
            chunk=self._tiles,
            rows=gemm.tile.rows,
            tiling=grid,
        )
        kernels = [replace(kernel, phase=PRODUCTS if self._by_phase else ALL_PHASES, parts=self._finer_parts)]
        if self._by_phase:
            kernels = [replace(kernel, phase=INPUTS), *kernels, replace(kernel, phase=OUTPUTS)]
        return CompiledStep(kernels, method=f"Winograd {scheme.name}")


def packed_weights(scheme: Scheme, transform: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weights of [channels, taps, ...] as [positions, panels, ...]. `transform` is [positions, taps]."""
    panels = scheme.gemm.pack(weights).reshape(scheme.gemm.panels, -1)
    packed = np.empty((scheme.positions, len(panels), panels[0].size // transform.shape[1]), np.float32)
    for number, panel in enumerate(panels):
        packed[:, number] = transform @ panel.reshape(transform.shape[1], -1)
    return packed


def has_plain_weights(node: Node, groups: int = 1) -> bool:
    """Whether a convolution has constant float weights in so many groups, whose channels fill a vector."""
    weights = node.inputs[1]
    is_wide = min(weights.shape[0] // groups, weights.shape[3]) >= LANES
    return is_wide and getattr(node.op, "groups", 0) == groups and bool(weights.constant) and weights.dtype == FLOAT32


def image_schemes(node: Node) -> list[Scheme]:
    op, (channels, *window, depth) = node.op, node.inputs[1].shape
    if not (isinstance(op, ops.Conv2D) and has_plain_weights(node, op.groups)):
        return []
    if (op.stride, op.dilation, window) != ((1, 1), (1, 1), [3, 3]):
        return []
    images, height, width, _ = node.output.shape
    return [
        Scheme(
            f"F({size}x{size}, 3x3)",
            (size + 2) ** 2,
            Gemm(images * ceil_div(height, size) * ceil_div(width, size), channels // op.groups, depth, op.groups),
            functools.partial(_build, size),
        )
        for size in TILE_SIZES
    ]


def _build(size: int, scheme: Scheme, nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, chunks = nodes[0], Chunks(scheme, nodes[0], context)
    assert isinstance(node.op, ops.Conv2D)
    x, weights, bias = node.inputs
    before, after = chunks.grids(node, size, size)
    epilogue, result = build_epilogue(nodes, -1, context.weights)
    recipe = "winograd", size, scheme.gemm.tile.panel_columns
    packed = Packer(context).floats(recipe, functools.partial(packed_weights, scheme, weight_transform(size)), weights)
    zeros = aligned(np.zeros(scheme.inputs, np.float32))
    transforms = (
        InputTransform(
            tiling=before,
            groups=node.op.groups if node.op.groups > 1 else Fixed(1),
            marker=chunks.marker,
            padding=zeros,
            top=node.op.padding[0],
            left=node.op.padding[2],
        ),
        OutputTransform(
            outputs=square_outputs, method=size, tiling=after, bias=context.weights.address(bias), epilogue=epilogue
        ),
    )
    is_cold = typical(x.type.nbytes) >= budgets.COLD_INPUT and scheme.weight_bytes <= budgets.COLD_WEIGHTS
    layer = TiledLayer(
        down=after.down,
        across=after.across,
        tile_height=size,
        tile_width=size,
        window_height=3,
        window_width=3,
        depth=scheme.gemm.depth,
        groups=node.op.groups,
        input_width=before.width,
        input_plane=before.height * before.width,
        before=node.op.padding[0] * before.width,
        left=node.op.padding[2],
        pixel_pitch=before.channels,
        channel_pitch=1,
        channels=after.channels,
        output_width=after.width,
        output_plane=after.height * after.width,
    )
    plain = chunks.plain(layer, packed, weight_transform(size), epilogue, buffer(result))
    return chunks.step(transforms, plain, before if is_cold else None)
