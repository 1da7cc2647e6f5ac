"""Where each window lies in a flat image: the indices of a MaxPool, and the ways back, MaxUnpool and Col2Im."""

import math
from collections.abc import Sequence

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters import windows
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.windows import Axis
from neurun_py.ir import Operand, Shape, TensorType, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal
from neurun_py.ir.tensor import INT32, INT64


def _offsets(node: Builder, coordinates: Sequence[Operand], strides: Sequence[int]) -> Operand:
    """From each axis's [places, taps], those of all axes together."""
    rank, total = len(coordinates), node.constant(0, INT32)
    for number, (along, stride) in enumerate(zip(coordinates, strides, strict=True)):
        shape = [extent if other == number else 1 for extent in along.shape for other in range(rank)]
        total = node.emit(ops.Add(), total, node.reshape(node.emit(ops.Mul(), along, stride), shape))
    return node.reshape(total, (math.prod(total.shape[:rank]), math.prod(total.shape[rank:])))


def _row_major(image: Sequence[int]) -> list[int]:
    return [math.prod(image[axis + 1 :]) for axis in range(len(image))]


def _within_image(node: Builder, axis: Axis, extent: int) -> Operand:
    """A tap in the padding repeats the nearest one in the image, so that the first of equal values is a real one."""
    coordinates = node.emit(ops.Sub(), axis.coordinates(node, axis.places(extent)), axis.before)
    first = node.emit(ops.FloorMod(), coordinates, axis.dilation)
    short = node.emit(ops.FloorMod(), node.emit(ops.Sub(), extent - 1, coordinates), axis.dilation)
    inside = node.emit(
        ops.Minimum(), node.emit(ops.Maximum(), coordinates, first), node.emit(ops.Sub(), extent - 1, short)
    )
    return node.emit(ops.Maximum(), inside, 0)  # for a window that misses the image


def indices_of_maxima(node: Builder, x: Operand, axes: Sequence[Axis], shape: Shape) -> Operand:
    """Where in all of `x` the first maximum of each window lies. `shape` is that of the pool's result."""
    (batch, channels, *image), places = x.shape, math.prod(shape[2:])
    if not places:
        return node.full(shape, 0, INT64)
    coordinates = [_within_image(node, axis, extent) for axis, extent in zip(axes, image, strict=True)]
    offsets = _offsets(node, coordinates, _row_major(image))
    by_columns = node.choose("storage_order", {0: False, 1: True}, 0)
    found = _offsets(node, coordinates, _row_major(image[::-1])[::-1]) if by_columns else offsets
    if offsets.shape[1] > 1:
        pixels = windows.channels_last(node, node.retyped(x, TensorType(x.shape, x.dtype)))
        values = node.emit(ops.Gather(axis=1), node.reshape(pixels, (batch, math.prod(image), channels)), offsets)
        best = node.emit(ops.ArgMax(axes=(2,), dtype=INT32), values)
        found = node.emit(ops.GatherElements(axis=2), node.expand(found, (batch, *found.shape)), best)
        found = node.transpose(found, (0, 2, 1))
    else:
        found = node.reshape(found, (places,))
    planes = node.reshape(node.positions((batch * channels,), 0), (batch, channels, 1))
    return node.reshape(
        node.emit(ops.Add(), node.cast(found, INT64), node.emit(ops.Mul(), planes, math.prod(image))), shape
    )


@converts("MaxUnpool")
def max_unpool(node: Builder, x: Operand, indices: Operand, size: Operand | None = None) -> Operand:
    axes = windows.declared_axes(node, node["kernel_shape"])
    require(len(axes) == len(x.shape) - 2, f"its window does not fit its input {x.type}")
    fits = len(indices.shape) == len(x.shape) and all(map(equal, indices.shape, x.shape))
    require(fits, f"its indices {indices.type} do not fit its input {x.type}")
    image = [axis.covered(extent) for axis, extent in zip(axes, x.shape[2:], strict=True)]
    shape = node.sizes(size) if size else [*x.shape[:2], *image]
    require(len(shape) == len(x.shape) and all(extent >= 0 for extent in shape), f"it cannot give the shape {shape}")
    zeros, count = node.full((math.prod(shape),), 0, x.dtype), x.type.size
    flat = node.emit(ops.ScatterNd(from_end=False), zeros, node.reshape(indices, (count, 1)), node.reshape(x, (count,)))
    return node.reshape(flat, shape)


@converts("Col2Im")
def columns_to_image(node: Builder, x: Operand, size: Operand, block: Operand) -> Operand:
    """For each tap, the blocks along the last axis are a run of pixels, which is added to the padded image."""
    image, axes = node.sizes(size), windows.declared_axes(node, tuple(node.required_ints(block)))
    require(len(x.shape) == 3 and len(image) == len(axes) > 0, "it needs a 3-D input, and a block for each axis")
    counts = [axis.places(extent) for axis, extent in zip(axes, image, strict=True)]
    (batch, depth, places), taps = x.shape, math.prod(axis.size for axis in axes)
    fits = all(count > 0 for count in (*counts, *image)) and equal(math.prod(counts), places) and depth % taps == 0
    require(fits, f"its input {x.type} is not the blocks of an image of {image}")
    padded = tuple(extent + axis.before + axis.after for axis, extent in zip(axes, image, strict=True))
    # Along the last axis, only the first place starts a run.
    coordinates = [axis.coordinates(node, count) for axis, count in zip(axes, [*counts[:-1], 1], strict=True)]
    starts = node.transpose(_offsets(node, coordinates, _row_major(padded)), (1, 0))
    runs = node.reshape(x, (batch * (depth // taps), starts.type.size, counts[-1]))
    op = ops.OverlapAdd(size=math.prod(padded), step=axes[-1].stride)
    sums = node.reshape(node.emit(op, runs, node.reshape(starts, (starts.type.size,))), (batch, depth // taps, *padded))
    return node.slice(sums, {2 + number: Span(axis.before, image[number]) for number, axis in enumerate(axes)})
