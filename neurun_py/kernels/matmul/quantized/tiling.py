"""Plan the tiles of an interleaved product: their shape, the panels, the bands and the workers' shares."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from neurun_py.ir.symbolic import formula, from_function, is_open, larger, smaller, typical
from neurun_py.ir.symbolic.terms import select
from neurun_py.kernels import budgets
from neurun_py.kernels.matmul.quantized.bands import Cut, banded_kernels
from neurun_py.kernels.matmul.quantized.input_sums import InputSums
from neurun_py.kernels.matmul.quantized.offsets import Grid, offset_table
from neurun_py.kernels.matmul.quantized.product import INSTRUCTIONS_FOR_A_DOT, INSTRUCTIONS_TO_FINISH, QuantizedProduct
from neurun_py.kernels.matmul.quantized.tiles import Panels, Tiles
from neurun_py.kernels.matmul.tiles import TileShape
from neurun_py.kernels.quantized.rescaling import Finish, finish_of
from neurun_py.kernels.rule import INSTRUCTIONS_PER_SECOND, STEP_SECONDS, Context
from neurun_py.simd import LANES, Kernel, Pointer, Subkernel, aligned, ceil_div, computed_table, round_up
from neurun_py.simd.integer import BYTES, PAIRS, Dot
from neurun_py.simd.matrices import OCTETS

LEAST_BAND_PIXELS = 96  # a band must repay reading the weights
INSTRUCTIONS_FOR_SATURATING = {4: 3.2, 8: 5.4}  # by its depth, as timed beside `INSTRUCTIONS_FOR_A_DOT`


@dataclass(frozen=True)
class QuantizedTiling:
    """Tiles of one shape over `pixels` by `groups` times `channels` totals, each of `steps` dot products."""

    dot: Dot
    shape: TileShape
    pixels: int
    groups: int
    channels: int
    steps: int
    depthwise: bool = False
    joined: int = 1  # the adjacent pixels of a row that count as one

    @property
    def panel_count(self) -> int:
        return self.groups * ceil_div(self.channels, self.shape.columns)

    @property
    def columns(self) -> np.ndarray:
        """The channel of each column of each panel."""
        return from_function(
            _channel, (self.panel_count, self.shape.columns), np.int64, self.channels, self.shape.columns
        )

    def _shares_constants(self, product: QuantizedProduct) -> bool:
        """Whether all channels have one scale and one zero point, as an open count of them has."""
        if is_open(self.channels):
            return True
        rescale, zeros = product.rescale, product.weight_zeros
        has_one_scale = rescale is None or (not is_open(rescale) and len(rescale.multipliers) == 1)
        return has_one_scale and bool((zeros == zeros[0]).all())

    def _constant_columns(self, product: QuantizedProduct) -> np.ndarray:
        """As `columns`, for what is tabulated by channel."""
        columns = np.zeros((1, self.shape.columns), int) if self._shares_constants(product) else self.columns
        return columns % len(product.weight_zeros)

    @property
    def seconds(self) -> float:
        rows, vectors = self.shape.rows, self.shape.vectors
        loads = vectors + 1 + rows * (vectors if self.depthwise else 1)
        widening = vectors if self.dot.depth == 2 else 0
        # A load takes as long as two instructions, and a chain of totals waits for the one before.
        step = max(rows * vectors * INSTRUCTIONS_FOR_A_DOT + widening, 2 * loads, 16 if self.dot.depth == 4 else 8)
        if self.dot == OCTETS:
            step = max(round_up(rows, 2) * vectors * INSTRUCTIONS_FOR_A_DOT + rows, 4 * vectors + 2 * rows, 16)
        if self.dot.saturates:
            step = round(rows * vectors * INSTRUCTIONS_FOR_SATURATING[self.dot.depth]) + 2
        is_whole = typical(self.pixels) >= rows and typical(self.channels) >= self.shape.columns
        tile = self.steps * step + rows * (vectors * INSTRUCTIONS_TO_FINISH + (4 if is_whole else 24)) + 16
        return STEP_SECONDS + ceil_div(self.pixels, rows) * self.panel_count * tile / INSTRUCTIONS_PER_SECOND

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        """[channels, steps * depth] as [panels, steps, columns, depth]."""
        words = np.ascontiguousarray(matrix).view(f"V{matrix.itemsize * self.dot.depth}")
        return np.ascontiguousarray(words[self.columns.reshape(-1, self.shape.panel_columns)].swapaxes(1, 2)).view(
            matrix.dtype
        )

    def panels(self, data: Pointer, starts: Pointer, product: QuantizedProduct, pitch: int = 0) -> Panels:
        zeros = product.weight_zeros[self._constant_columns(product)]
        group_bytes = product.depth * self.dot.activation.itemsize if self.groups > 1 else 0
        steps = group_bytes, 4 if self.depthwise else 0, product.y.dtype.itemsize
        words = zeros.repeat(2, axis=1) if self.dot == PAIRS else zeros.astype(np.int32)
        return Panels(
            data=data,
            starts=starts,
            zeros=aligned(words) if zeros.any() and not (self.depthwise or self.dot.saturates) else None,
            pitch=pitch,
            places=computed_table(_place, (self.panel_count, 2), np.int64, self.channels, self.shape.columns, *steps),
            width=smaller(self.channels, self.shape.columns),
            constants_step=not self._shares_constants(product),
        )

    def finish(self, product: QuantizedProduct) -> Finish:
        channels = self._constant_columns(product)
        return finish_of(product.rescale, product.y, product.clamp, channels.reshape(-1, LANES))

    def packed_starts(self, product: QuantizedProduct, context: Context) -> np.ndarray:
        def pack(*arrays: np.ndarray) -> np.ndarray:
            return product.starts(self.dot, *arrays)[self.columns.ravel() % product.channels]

        key = product.key("starts", self.shape.panel_columns, self.channels, product.staged_zero(self.dot))
        return context.weights.packed(key, pack, *product.constants)


def _first_channel(panel: Any, channels: int, width: int) -> Any:
    """The last panel of a group overlaps the one before."""
    panels = ceil_div(channels, width)
    return panel // panels * channels + smaller(panel % panels * width, larger(channels - width, 0))


def _channel(panel: Any, column: Any, channels: int, width: int) -> Any:
    return _first_channel(panel, channels, width) + smaller(column, channels - 1)


def _place(
    panel: Any, side: Any, channels: int, width: int, group_bytes: int, channel_bytes: int, itemsize: int
) -> Any:
    """See `Panels.places`. An input lies so many bytes on for each group, or if depthwise for each channel."""
    first = _first_channel(panel, channels, width)
    return select(side, first * itemsize, first // channels * group_bytes + first * channel_bytes)


class Staging(NamedTuple):
    """What stages a band, and where that puts things, in bytes."""

    stage: Subkernel
    offsets: Grid  # of a window's words
    row_pitch: int  # from one input row to the next
    pixel_pitch: int  # from one output pixel's origin to the next
    least_rows: int = 1  # that repay staging the rows which two bands share


def tiled_kernels(
    product: QuantizedProduct, tiling: QuantizedTiling, panels: Panels, staging: Staging, context: Context
) -> list[Kernel]:
    height, width = product.size[0], product.size[1] // tiling.joined
    pixel_bytes = tiling.groups * tiling.channels * product.y.dtype.itemsize
    parts = context.parts(tiling.seconds, larger(product.batch * height, tiling.panel_count))
    sizes = parts, product.batch, height, width, tiling.shape.rows
    splits_panels = _splits_panels(*sizes, tiling.panel_count, 0 if tiling.depthwise else tiling.channels)
    row_bytes = staging.row_pitch * product.stride[0] + width * pixel_bytes
    band = 1 if product.steps else _band(*sizes, splits_panels, row_bytes, staging.least_rows)
    staged_rows = (band - 1) * product.stride[0] + product.reach[0]
    staged_bytes = (staged_rows * staging.row_pitch + 8 * BYTES) // 64 * 64
    pixels = Grid(band, product.stride[0] * staging.row_pitch, columns=width, column_pitch=staging.pixel_pitch)
    offsets, fill_offsets = offset_table(staging.offsets)
    origins, fill_origins = offset_table(pixels, spare=tiling.shape.rows)
    tiles = Tiles(
        dot=tiling.dot,
        rows=tiling.shape.rows,
        vectors=tiling.shape.vectors,
        span=tiling.shape.panels,
        depthwise=tiling.depthwise,
        prefetches=product.has_cold_weights and tiling.shape.rows > 1,
        panels=panels,
        steps=tiling.steps,
        offsets=offsets,
        origins=origins,
        finish=tiling.finish(product),
        sums_start=staged_bytes // 4,
        pixel_pitch=pixel_bytes * (product.steps[1] if product.steps else 1),
    )
    stage, room_size = staging.stage, staged_bytes
    if panels.zeros is not None and tiling.dot != PAIRS:
        stage = InputSums(
            words=tiling.dot.nbytes // 4,
            stage=stage,
            origins=origins,
            width=width,
            runs=staging.offsets.rows * len(staging.offsets.starts),
            run_length=staging.offsets.columns,
            offsets=offsets,
            start=tiles.sums_start,
        )
        room_size += (4 * (pixels.size + tiling.shape.rows) // 64 + 1) * 64
    cut = Cut(parts, tiling.seconds, splits_panels, tiling.panel_count, band, width, room_size)
    return [*fill_offsets, *fill_origins, *banded_kernels(product, stage, tiles, cut, context)]


@formula
def _splits_panels(parts: int, batch: int, height: int, width: int, tile_rows: int, panels: int, channels: int) -> int:
    """Rows stay in a worker's cache from layer to layer, so panels are shared out only where that clearly wins."""
    pixels = batch * height * width
    by_rows = ceil_div(ceil_div(batch * height, parts) * width, tile_rows) * panels
    by_panels = ceil_div(pixels, tile_rows) * ceil_div(panels, parts)
    weights_dominate = channels > 2 * pixels
    return by_panels < by_rows * select(weights_dominate, 1.02, 0.85)


@formula
def _band(
    parts: int, batch: int, height: int, width: int, tile_rows: int, splits_panels: int, row_bytes: int, least: int
) -> int:
    """The rows of even bands, of whole tiles where rows are short."""
    rows = select(splits_panels, height, smaller(height, ceil_div(batch * height, parts)))
    most = larger(budgets.QUANTIZED_BAND // row_bytes, least, ceil_div(LEAST_BAND_PIXELS, width))
    even = ceil_div(rows, ceil_div(rows, most))
    unit = tile_rows  # the fewest rows that are whole tiles
    for divisor in range(2, tile_rows + 1):
        if tile_rows % divisor == 0:
            unit = select(width % divisor == 0, tile_rows // divisor, unit)
    whole = round_up(even, unit)
    return smaller(rows, select(2 * whole < 3 * even, whole, even))
