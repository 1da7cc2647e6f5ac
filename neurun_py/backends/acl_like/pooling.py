"""Max, average and L2 pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.backends.acl_like.fusion import epilogue_of, image_epilogue_nodes
from neurun_py.backends.acl_like.geometry import geometry_of, is_always, lanes_over
from neurun_py.backends.acl_like.sliding import sliding_kernel, sliding_parts, window_of, window_seconds
from neurun_py.backends.acl_like.window import LARGEST, ROOT_OF_SQUARES, SUM, WindowFold
from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import formula, is_open
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.rule import CYCLE, Context, Rule, memory_seconds
from neurun_py.semantics.pooling import window_count
from neurun_py.simd import (
    Kernel,
    Pointer,
    Vector,
    computed_table,
    convert,
    fold_lanes,
    iota,
    load,
    parameters,
    share,
    splat,
    static,
    store,
    unrolled,
    where,
)

# With each fold, the one that merges its partial totals.
FOLDS = {ops.MaxPool2D: (LARGEST, LARGEST), ops.AveragePool2D: (SUM, SUM), ops.L2Pool2D: (ROOT_OF_SQUARES, SUM)}
CHAINS = 4  # independent totals, to hide the latency of an addition


@parameters
class WholePlanes(Kernel):
    """A window that covers its plane."""

    fold: WindowFold = static()
    merge: WindowFold = static()
    lanes: int = static()
    x: Pointer
    y: Pointer
    epilogue: Epilogue
    batch: int
    channels: int
    plane: int
    scale: float

    def run(self, worker: int, workers: int) -> None:
        first, stop = share(self.channels, worker, workers)
        whole = self.plane - self.plane % (CHAINS * self.lanes)
        for image in range(self.batch):
            for channel in range(first, stop):
                pixels = self.x + (image * self.channels + channel) * self.plane
                totals = _start(self)
                for place in range(0, whole, CHAINS * self.lanes):
                    totals = _take_in(self, totals, pixels + place)
                total = _merged(self, totals)
                for place in range(whole, self.plane, self.lanes):
                    total = _take_in_part(self, total, pixels + place, self.plane - place)
                _finish(self, total, image, channel)


@unrolled
def _start(kernel: WholePlanes) -> list[Vector]:
    return [splat(kernel.fold.padding, kernel.lanes)] * CHAINS


@unrolled
def _take_in(kernel: WholePlanes, totals: Sequence[Vector], pixels: Pointer) -> list[Vector]:
    lanes = kernel.lanes
    return [kernel.fold.combine(total, load(pixels + i * lanes, lanes), None) for i, total in enumerate(totals)]


@unrolled
def _merged(kernel: WholePlanes, totals: Sequence[Vector]) -> Vector:
    while len(totals) > 1:
        totals = [kernel.merge.combine(a, b, None) for a, b in zip(totals[::2], totals[1::2], strict=True)]
    return totals[0]


@unrolled
def _take_in_part(kernel: WholePlanes, total: Vector, pixels: Pointer, count: Any) -> Vector:
    present = iota(kernel.lanes) < convert(count, "int32")
    return kernel.fold.combine(total, where(present, load(pixels, kernel.lanes), kernel.fold.padding), None)


@unrolled
def _finish(kernel: WholePlanes, total: Vector, image: Any, channel: Any) -> None:
    value = splat(fold_lanes(total, lambda a, b: kernel.merge.combine(a, b, None)) * kernel.scale, 1)
    value = kernel.epilogue.planar(kernel.fold.finish(value), image, channel, 0, 1)
    store(kernel.y + (image * kernel.channels + channel), value)


def _covers_plane(node: Node) -> bool:
    """Whether there is one window, and it is the whole input. Only such a window can stay open."""
    op: Any = node.op
    if not is_open(op.window):
        return geometry_of(node).covers_plane
    sizes = zip((*op.window, *op.padding), (*op.nhwc(node.inputs[0].shape)[1:3], *ops.NO_PADDING), strict=True)
    return all(is_always(a, b) for a, b in sizes)


@formula
def _reciprocal(count: int) -> float:
    return 1 / count


def _window_scale(row: Any, column: Any, op: ops.Pooling, image: ops.Pair) -> Any:
    return 1 / window_count(row, column, op, image)


def _scaling(node: Node) -> dict[str, Any]:
    """What turns sums into means: one factor if all padding counts, or else one for each window."""
    op: Any = node.op
    if all(map(is_always, op.padding, getattr(op, "counted_padding", ops.NO_PADDING))):
        return {"scale": _reciprocal(math.prod(op.window))}
    return {"scales": computed_table(_window_scale, node.output.shape[2:], np.float32, op, node.inputs[0].shape[2:])}


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    op: Any = nodes[0].op
    batch, channels, height, width = nodes[0].inputs[0].shape
    fold, merge = FOLDS[type(op)]
    x = context.weights.address(nodes[0].inputs[0])
    epilogue, result = epilogue_of(nodes, context)
    scaling = _scaling(nodes[0]) if merge is SUM else {}
    if not _covers_plane(nodes[0]):
        geometry = geometry_of(nodes[0]).flattened()
        parts = sliding_parts(geometry, context)
        window = window_of(geometry, fold, x, epilogue, parts, **scaling)
        return CompiledStep([sliding_kernel(window, buffer(result), geometry, parts)])
    kernel = WholePlanes(
        fold=fold,
        merge=merge,
        lanes=lanes_over(height * width),
        x=x,
        y=buffer(result),
        epilogue=epilogue,
        batch=batch,
        channels=channels,
        plane=height * width,
        scale=scaling["scales"].item() if "scales" in scaling else scaling.get("scale", 1.0),
        parts=context.parts(_cost(nodes[0], context.options), channels),
    )
    return CompiledStep([kernel])


def _cost(node: Node, options: Options) -> float:
    if _covers_plane(node):
        return memory_seconds(node) / 2 + node.output.type.size * 8.25 * CYCLE
    return window_seconds(geometry_of(node).flattened())


RULE = Rule(operations=tuple(FOLDS), build=_build, cost=_cost, extend=image_epilogue_nodes, priority=1)
