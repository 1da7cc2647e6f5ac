"""Indexing by data. Every index is checked as it is used."""

import math
from collections.abc import Sequence
from typing import Any

from neurun_py.contract import CompiledStep, Options
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import least
from neurun_py.kernels.movement.copy import SECONDS_PER_ROW, as_bytes, copy_run, width_for
from neurun_py.kernels.movement.slicing import takes_any_type
from neurun_py.kernels.nest import LoopAxis, Nest, dense_strides, merged_axes, nest_of, offsets_at
from neurun_py.kernels.rule import BYTES_PER_SECOND, STEP_SECONDS, Context, Rule
from neurun_py.simd import Kernel, Pointer, ceil_div, convert, parameters, share, static, unrolled, where


@parameters
class Picks:
    """Planes of rows. A row is the run of a tensor that a few indices pick."""

    indices: Pointer
    planes: Nest  # over the tensor, and the indices
    rows: int
    stride: int
    index_stride: int
    indexed: tuple[tuple[int, int], ...]  # the extent and the pitch of each axis
    run: int
    from_end: bool = static()


@unrolled
def picked(picks: Picks, offset: Any, indices: Pointer) -> tuple[Any, Any]:
    """Whether the indices are in range, and the offset of the row that they pick."""
    inside = convert(True, bool)
    for axis, (extent, pitch) in enumerate(picks.indexed):
        index = convert(indices[axis], "int64")
        index = where(index < 0, index + extent, index) if picks.from_end else index
        inside, offset = inside & (convert(index, "uint64") < convert(extent, "uint64")), offset + index * pitch
    return inside, offset


@parameters
class GatherKernel(Kernel):
    x: Pointer
    y: Pointer
    picks: Picks  # in bytes
    width: int = static()
    one_move: bool = static()
    may_be_short: bool = static()

    def run(self, worker: int, workers: int) -> int:
        picks = self.picks
        line, stop = share(picks.planes.count * picks.rows, worker, workers)
        for plane in range(line // picks.rows, ceil_div(stop, picks.rows)):
            offset, index_offset = offsets_at(picks.planes, plane)
            row = line - plane * picks.rows
            offset, y = offset + row * picks.stride, self.y + line * picks.run
            indices = picks.indices + (index_offset + row * picks.index_stride)
            count = min(picks.rows - row, stop - line)
            for _ in range(count):
                inside, source = picked(picks, offset, indices)
                if not inside:
                    return 1
                nbytes = self.width if self.one_move else picks.run
                copy_run(self.x + source, y, nbytes, self.width, 1, self.may_be_short)
                offset, y, indices = offset + picks.stride, y + picks.run, indices + picks.index_stride
            line += count
        return 0


def _walk(node: Node) -> tuple[list[LoopAxis], range, int]:
    """The axes over the input and the indices, the input's axes that are indexed, and the elements in a row."""
    x, indices, *_ = node.inputs
    op = node.op.gather if isinstance(node.op, ops.Scatter) else node.op
    if isinstance(op, ops.GatherElements):
        strides = [0 if axis == op.axis else stride for axis, stride in enumerate(dense_strides(x.shape))]
        return merged_axes(indices.shape, [strides, dense_strides(indices.shape)]), range(op.axis, op.axis + 1), 1
    assert isinstance(op, ops.Gather | ops.GatherNd)
    batch = op.batch_dims
    if isinstance(op, ops.Gather):
        indexed, count = range(op.axis, op.axis + 1), math.prod(indices.shape[batch:])
    else:
        indexed, count = range(batch, batch + indices.shape[-1]), math.prod(indices.shape[batch:-1])
    shape = math.prod(x.shape[:batch]), math.prod(x.shape[batch : indexed.start]), count
    x_strides = math.prod(x.shape[batch:]), math.prod(x.shape[indexed.start :]), 0
    index_strides = count * len(indexed), 0, len(indexed)
    return merged_axes(shape, [x_strides, index_strides]), indexed, math.prod(x.shape[indexed.stop :])


def _cost(node: Node, options: Options) -> float:
    rows = node.output.type.size // _walk(node)[2]
    return STEP_SECONDS + 2 * rows * SECONDS_PER_ROW + 2 * node.output.type.nbytes / BYTES_PER_SECOND


def picks_of(node: Node, size: int, context: Context) -> Picks:
    """The rows of a gather or a scatter, in units of which an element has `size`."""
    assert isinstance(node.op, ops.Indexing | ops.Scatter)
    (x, indices, *_), (axes, indexed, run) = node.inputs, _walk(node)
    scaled = [LoopAxis(extent, (along * size, index)) for extent, (along, index) in axes]
    *planes, rows = scaled or [LoopAxis(1, (0, 0))]
    return Picks(
        indices=context.weights.address(indices),
        planes=nest_of(planes, 2),
        rows=rows.extent,
        stride=rows.strides[0],
        index_stride=rows.strides[1],
        indexed=tuple((x.shape[axis], size * math.prod(x.shape[axis + 1 :])) for axis in indexed),
        run=run * size,
        from_end=node.op.from_end,
    )


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    picks = picks_of(node, node.output.dtype.itemsize, context)
    width = width_for(picks.run)
    kernel = GatherKernel(
        x=as_bytes(context.weights.address(node.inputs[0])),
        y=as_bytes(context.weights.address(node.output)),
        picks=picks,
        one_move=picks.run == width,
        width=width,
        may_be_short=least(picks.run) < width,
        parts=context.parts(_cost(node, context.options), picks.planes.count * picks.rows),
    )
    return CompiledStep([kernel], failure=out_of_range(*[extent for extent, _ in picks.indexed]))


def out_of_range(*extents: int) -> tuple[str | int, ...]:
    if len(extents) == 1:
        return "an index is out of range for an axis of ", extents[0]
    listed = [piece for extent in extents for piece in (", ", extent)]
    return "an index is out of range for axes of [", *listed[1:], "]"


RULES = (
    Rule(
        operations=(ops.Gather, ops.GatherNd, ops.GatherElements),
        build=_build,
        refusal=takes_any_type,
        cost=_cost,
        takes_empty=True,
    ),
)
