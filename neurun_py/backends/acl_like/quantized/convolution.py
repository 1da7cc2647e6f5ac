"""Plan convolutions of 8-bit NCHW images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from neurun_py.backends.acl_like.quantized.product import ByteDestination, PlanarProduct, PlanarTiles
from neurun_py.backends.acl_like.quantized.staging import StagedGeometry
from neurun_py.backends.acl_like.quantized.turning import can_turn, turned_kernels, turned_seconds
from neurun_py.contract import CompiledStep, Options
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import formula, larger, smaller, typical
from neurun_py.ir.symbolic.terms import select
from neurun_py.kernels import budgets
from neurun_py.kernels.matmul.quantized.offsets import offset_table
from neurun_py.kernels.matmul.quantized.product import (
    INSTRUCTIONS_FOR_A_DOT,
    INSTRUCTIONS_TO_FINISH,
    QuantizedProduct,
    convolution_products,
    convolution_refusal,
    with_epilogue,
)
from neurun_py.kernels.matmul.tiles import TileShape
from neurun_py.kernels.quantized.encoding import bytes_of, table_of
from neurun_py.kernels.quantized.epilogue import byte_epilogue_nodes
from neurun_py.kernels.quantized.rescaling import each_channel, finish_of
from neurun_py.kernels.rule import INSTRUCTIONS_PER_SECOND, STEP_SECONDS, Context, Rule
from neurun_py.simd import LANES, REGISTERS, Kernel, Pointer, ceil_div, round_up, scratch
from neurun_py.simd.integer import BYTES

SHAPES = {
    16: (TileShape(6, 2), TileShape(4, 2), TileShape(1, 4)),
    32: (TileShape(6, 4), TileShape(8, 2), TileShape(1, 4)),
}[REGISTERS]
LEAST_BAND_PIXELS = 24 * LANES


def _geometry(product: QuantizedProduct) -> StagedGeometry:
    pixels = (product.size[0] * product.size[1], 1)
    return StagedGeometry(replace(product, image=pixels, size=pixels) if product.is_pointwise else product)


def _seconds(geometry: StagedGeometry, shape: TileShape) -> float:
    product, steps = geometry.product, len(geometry.steps[1])
    height, flat = typical((product.size[0], (product.size[0] - 1) * geometry.pitch + product.size[1]))
    dots = shape.rows * shape.vectors
    loads, chain = shape.rows + shape.vectors + 1, 16 if product.dot.depth == 4 else 8
    step = max(dots * INSTRUCTIONS_FOR_A_DOT + 2 * shape.vectors, 2 * loads, chain)
    panel: float = ceil_div(flat, shape.columns) * (steps * step + dots * INSTRUCTIONS_TO_FINISH + 24)
    copied_rows = 0 if product.is_pointwise else height
    panel += 150 + shape.rows * (60 + 8 * steps / LANES + 14 * flat / BYTES + 16 * copied_rows)
    padded_rows = 0 if product.is_pointwise else geometry.phase_count * (height + geometry.halo)
    plane = padded_rows * 24 + geometry.phase_count * flat / LANES * (4 if geometry.joins_taps else 10)
    group = ceil_div(ceil_div(product.channels, product.groups), shape.rows) * panel + product.depth * plane
    images = product.pixels / typical(product.size[0] * product.size[1])  # of the typical size
    return STEP_SECONDS + images * (product.groups * group / INSTRUCTIONS_PER_SECOND)


def _shape(geometry: StagedGeometry) -> TileShape:
    fitting = [shape for shape in SHAPES if shape.rows <= geometry.product.channels // geometry.product.groups]
    return min(fitting, key=lambda shape: _seconds(geometry, shape))


class Units(NamedTuple):
    block: int  # groups
    band: int  # rows
    cuts: int  # of a block's panels


def _units(geometry: StagedGeometry, shape: TileShape, parts: int) -> Units:
    product, row_bytes = geometry.product, 4 * geometry.word_planes * geometry.phase_count * geometry.pitch
    sizes = product.batch, product.groups, product.size[0], geometry.pitch, geometry.halo
    return _cut(parts, *sizes, row_bytes, shape.columns if product.is_pointwise else 1)


@formula
def _cut(parts: int, batch: int, groups: int, height: int, pitch: int, halo: int, row_bytes: int, grain: int) -> Units:
    budget = budgets.PLANAR_QUANTIZED_BAND
    most = larger(budget // row_bytes - halo, ceil_div(LEAST_BAND_PIXELS, pitch), 2 * halo)
    bands, wholes = ceil_div(height, most), batch * groups
    bands = select((wholes < parts) & (height * pitch >= parts * LEAST_BAND_PIXELS), round_up(bands, parts), bands)
    band = smaller(round_up(ceil_div(height, bands), grain), height)
    block = larger(1, smaller(budget // (row_bytes * (band + halo)), groups // (4 * parts)))
    is_uneven = (wholes * bands < 4 * parts) & (wholes * ceil_div(height, band) % parts != 0)
    return Units(block, band, select(is_uneven, parts, 1))


def _tiles(
    geometry: StagedGeometry, shape: TileShape, offsets: Pointer, result_pitch: int, context: Context
) -> PlanarTiles:
    product, (_, indices) = geometry.product, geometry.steps
    dot, zeros = product.dot, product.weight_zeros

    def pack(weights: np.ndarray) -> np.ndarray:
        matrix = np.pad(product.centred(weights).reshape(product.channels, -1), ((0, 0), (0, 1)))
        return (matrix.take(indices.ravel(), axis=1) + zeros[:, None]).astype(np.int8)

    key = product.key("planar", dot, geometry.joins_taps, product.stride, product.dilation, product.staged_zero(dot))
    return PlanarTiles(
        dot=dot,
        rows=shape.rows,
        vectors=shape.vectors,
        weights=context.weights.packed(key, pack, product.weights),
        zeros=table_of(zeros, np.int16),
        starts=context.weights.packed(key, lambda *arrays: product.starts(dot, *arrays), *product.constants),
        steps=len(indices),
        offsets=offsets,
        finish=finish_of(product.rescale, product.y, product.clamp, each_channel(product.channels)),
        result_pitch=result_pitch,
    )


def _lines(nbytes: int) -> int:
    """Rounded up to cache lines, with room for the vectors that run past the end."""
    return (nbytes + 4 * BYTES) // 64 * 64 + 64


def _kernels(product: QuantizedProduct, context: Context) -> list[Kernel]:
    geometry = _geometry(product)
    product, shape = geometry.product, _shape(geometry)
    (height, width), channels, itemsize = product.size, product.channels // product.groups, product.y.dtype.itemsize
    parts = context.parts(_seconds(geometry, shape))
    block, band, cuts = _units(geometry, shape, parts)
    planes, steps, group_size = geometry.planes(band, block, context)
    offsets, fill_offsets = offset_table(steps)
    result_pitch = _lines(band * geometry.pitch * itemsize)
    factors_start = planes.words_start + _lines(block * group_size)
    results_start = factors_start + _lines(4 * shape.rows * steps.size)
    room_size = results_start + shape.rows * result_pitch
    tiles, (row_step, pixel_step) = _tiles(geometry, shape, offsets, result_pitch, context), product.steps or (width, 1)
    firsts = np.arange(0, channels, shape.rows)
    repeated = (firsts + shape.rows - channels).clip(0)
    target = ByteDestination(
        y=bytes_of(product.target, context.weights, product.first),
        plane_size=product.y.type.nbytes // (product.batch * product.channels),
        row_pitch=row_step * itemsize,
        pixel_pitch=pixel_step * itemsize,
        itemsize=itemsize,
        row_size=width * itemsize,
        padded_size=geometry.pitch * itemsize,
    )
    kernel = PlanarProduct(
        stage=planes,
        tiles=tiles,
        epilogue=product.epilogue or tiles,
        has_epilogue=product.epilogue is not None,
        target=target,
        panels=table_of(np.column_stack([firsts - repeated, repeated])),
        panel_count=len(firsts),
        tile_rows=shape.rows,
        batch=product.batch,
        groups=product.groups,
        depth=product.depth,
        channels=channels,
        block=block,
        height=height,
        band=band,
        cuts=cuts,
        width=width,
        pitch=geometry.pitch,
        room=scratch(parts * room_size, np.uint8),
        room_size=room_size,
        words_start=planes.words_start,
        group_size=group_size,
        factors_start=factors_start,
        results_start=results_start,
        result_pitch=result_pitch,
        parts=parts,
    )
    return [*fill_offsets, kernel]


def _planar_seconds(product: QuantizedProduct) -> float:
    geometry = _geometry(product)
    return _seconds(geometry, _shape(geometry))


def _turns(product: QuantizedProduct) -> bool:
    return can_turn(product) and turned_seconds(product) < _planar_seconds(product)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    products = [with_epilogue(product, nodes[1:], context) for product in convolution_products(nodes[0])]
    if _turns(products[0]):
        return CompiledStep(turned_kernels(products[0], context), method="with interleaved channels")
    return CompiledStep([kernel for product in products for kernel in _kernels(product, context)])


def _refusal(node: Node) -> str | None:
    is_constant = all(operand.constant for operand in node.inputs[1:])
    return convolution_refusal(node) or (None if is_constant else "it takes no dynamic weights of 8 bits")


def _cost(node: Node, options: Options) -> float:
    return sum((turned_seconds if _turns(each) else _planar_seconds)(each) for each in convolution_products(node))


RULE = Rule(
    operations=(ops.Convolution,), build=_build, refusal=_refusal, cost=_cost, extend=byte_epilogue_nodes, priority=2
)
