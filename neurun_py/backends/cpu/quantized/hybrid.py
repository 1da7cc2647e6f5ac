"""A hybrid model's convolution, by the kernels for 8-bit ones.

The levels of each image become bytes with a zero point of its own, padding included. The totals then lose what that
zero point has added, and become floats, band by band.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from neurun_py.backends.cpu.direct import direct_gemm
from neurun_py.backends.cpu.quantized.convolution import best_method
from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, Operand, TensorType, ops
from neurun_py.ir.symbolic import typical
from neurun_py.ir.tensor import FLOAT32, INT32, UINT8
from neurun_py.kernels.elementwise.dynamic_quantize import Extremes, extremes_of, high_and_low
from neurun_py.kernels.epilogue import Epilogue, build_epilogue, channel_epilogue_nodes
from neurun_py.kernels.matmul.hybrid import has_levels
from neurun_py.kernels.matmul.quantized.product import QuantizedProduct, convolution_products
from neurun_py.kernels.rule import BYTES_PER_SECOND, STEP_SECONDS, Context, Rule
from neurun_py.semantics.digits import lower_bound
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Subkernel,
    Vector,
    convert,
    load,
    minimum,
    parameters,
    reinterpret,
    scratch,
    share,
    splat,
    store_partial,
    unrolled,
)
from neurun_py.simd.integer import BYTES, narrow

_MOST_PADDED = 4  # times the image
_MOST_DEPTH = 1 << 16  # whose totals fit 32 bits


@parameters
class FindZeroPoints(Kernel):
    x: Pointer
    zero_points: Pointer
    images: int
    size: int

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.images, worker, workers)
        for image in range(first, last):
            self.zero_points[image] = _zero_point(extremes_of(self.x + image * self.size, self.size))


@unrolled
def _zero_point(extremes: Extremes) -> Any:
    return convert(-high_and_low(extremes)[1][0], INT32)


@parameters
class LevelsAsBytes(Kernel):
    x: Pointer
    zero_points: Pointer
    y: Pointer
    images: int
    height: int
    length: int  # of a row
    padded_height: int
    padded_length: int
    top: int
    left: int

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.images * self.padded_height, worker, workers)
        for line in range(first, last):
            image, row = line // self.padded_height, line % self.padded_height - self.top
            source, target = self.x + (image * self.height + row) * self.length, self.y + line * self.padded_length
            zero, length = self.zero_points[image], self.length if 0 <= row < self.height else 0
            for index in range(0, self.left, BYTES):
                store_partial(target + index, _padding(zero), self.left - index)
            for index in range(0, length, BYTES):
                store_partial(target + (self.left + index), _as_bytes(source, index, length, zero), length - index)
            for index in range(self.left + length, self.padded_length, BYTES):
                store_partial(target + index, _padding(zero), self.padded_length - index)


@unrolled
def _padding(zero: Any) -> Vector:
    return splat(convert(zero, UINT8), BYTES)


@unrolled
def _as_bytes(row: Pointer, index: Any, length: Any, zero: Any) -> Vector:
    places = [row + minimum(index + start, length) for start in range(0, BYTES, LANES)]
    return narrow([convert(load(place), INT32) for place in places], zero)[0]


@parameters
class TotalsAsFloats(Subkernel):
    zero_points: Pointer
    sums: Pointer  # of each channel's weights
    channels: int
    plane: int
    epilogue: Epilogue

    def run(self, x: Pointer, y: Pointer, start: int, stop: int) -> None:
        """In place, from byte `start` to `stop`, which lie between pixels."""
        pixel, last = start // (4 * self.channels), stop // (4 * self.channels)
        while pixel < last:
            image = pixel // self.plane
            zero, end = self.zero_points[image], min(last, (image + 1) * self.plane)
            for each in range(pixel, end):
                for channel in range(0, self.channels, LANES):
                    _finish(self, y, zero, each, channel)
            pixel = end


@unrolled
def _finish(kernel: TotalsAsFloats, y: Pointer, zero: Any, pixel: Any, channel: Any) -> None:
    place = reinterpret(y, INT32) + (pixel * kernel.channels + channel)
    totals = convert(load(place) - load(kernel.sums + channel) * zero, FLOAT32)
    value = kernel.epilogue.interleaved(totals, pixel, channel)
    store_partial(reinterpret(place, FLOAT32), value, kernel.channels - channel)


def _on_bytes(node: Node) -> QuantizedProduct:
    assert isinstance(node.op, ops.Conv2D)
    (images, height, width, channels), (top, bottom, left, right) = node.inputs[0].shape, node.op.padding
    image = height + top + bottom, width + left + right
    x = Operand(-1, "", TensorType((images, *image, channels), UINT8))
    y = Operand(-1, "", TensorType(node.output.shape, INT32))
    return replace(*convolution_products(node), x=x, y=y, bias=None, clamp=ops.NO_CLAMP, image=image, before=(0, 0))


def _seconds(node: Node, options: Options) -> float:
    product = _on_bytes(node)
    moved = node.inputs[0].type.nbytes + node.output.type.nbytes
    return best_method(product, options).seconds(product) + 2 * STEP_SECONDS + moved / BYTES_PER_SECOND / 2


def _refusal(node: Node) -> str | None:
    if not has_levels(node):
        return "it has no levels to multiply"
    is_modest = typical(_on_bytes(node).x.type.size) <= _MOST_PADDED * typical(node.inputs[0].type.size)
    gemm = direct_gemm(node)
    pays = is_modest and gemm.depth < _MOST_DEPTH and _seconds(node, Options()) < gemm.seconds
    return None if pays else "it has no use for bytes in such a layer"


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, product = nodes[0], _on_bytes(nodes[0])
    assert isinstance(node.op, ops.Conv2D)
    x, weights, _ = node.inputs
    (images, height, width, depth), seconds = x.shape, x.type.nbytes / BYTES_PER_SECOND
    levels = context.weights.address(x)
    zero_points, source = scratch(images, INT32), scratch(product.x.type.size, UINT8)
    # Behind a ReLU no level is negative, so there is nothing to look at.
    size = 0 if x.producer and lower_bound(x.producer.inputs[0]) >= 0 else height * width * depth
    parts = context.parts(4 * size / BYTES_PER_SECOND, images)
    find = FindZeroPoints(x=levels, zero_points=zero_points, images=images, size=size, parts=parts)
    as_bytes = LevelsAsBytes(
        x=levels,
        zero_points=zero_points,
        y=source,
        images=images,
        height=height,
        length=width * depth,
        padded_height=product.image[0],
        padded_length=product.image[1] * depth,
        top=node.op.padding[0],
        left=node.op.padding[2] * depth,
        parts=context.parts(seconds),
    )
    epilogue, result = build_epilogue(nodes, -1, context.weights)
    as_floats = TotalsAsFloats(
        zero_points=zero_points,
        sums=context.weights.packed("sums", lambda data: data.sum(axis=(1, 2, 3), dtype=INT32), weights),
        channels=product.channels,
        plane=product.size[0] * product.size[1],
        epilogue=epilogue,
    )
    product = replace(product, source=source, sink=buffer(result, dtype=UINT8), epilogue=as_floats)
    method = best_method(product, context.options)
    return CompiledStep([find, as_bytes, *method.kernels(product, context)], method=f"hybrid product, {method.name}")


RULE = Rule(
    operations=(ops.Conv2D,), refusal=_refusal, cost=_seconds, extend=channel_epilogue_nodes, build=_build, priority=2
)
