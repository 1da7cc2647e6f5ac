"""QuantizeItems. One pass finds each item's extremes, and a second rounds with the scale that follows from them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open, typical
from neurun_py.kernels.elementwise.dynamic_quantize import (
    Extremes,
    extremes_of,
    find_extremes,
    found_extremes,
    high_and_low,
)
from neurun_py.kernels.rule import Context, Rule, memory_seconds, needs_float32
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    ceil_div,
    copysign,
    load,
    maximum,
    minimum,
    parameters,
    round_even,
    routine,
    share,
    static,
    store_partial,
    truncate,
    unrolled,
    where,
    zeros,
)

_BELOW_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))

# In every lane: the scale, what a value is multiplied by, and the zero point.
Scaling = tuple[Vector, Vector, Vector]


def _round_away(x: Vector) -> Vector:
    return truncate(x + copysign(_BELOW_HALF, x))


def _within(x: Vector, low: Any, high: Any) -> Vector:
    """A NaN gives `low`."""
    return minimum(where(x > low, x, low), high)


@unrolled
def scaling(owner: Any, extremes: Extremes) -> Scaling:
    """`owner.levels` says which kind."""
    high, low = high_and_low(extremes)
    if owner.levels == "symmetric":
        peak = where(low == low, maximum(high, -low), low)
        return where(peak == 0, 1.0, peak / 127.0), where(peak == 0, 1.0, 127.0 / peak), zeros()
    scale = where(high == low, 1.0, (high - low) / 255.0)
    if owner.levels == "unsigned":
        return scale, scale, round_even(_within(-low / scale, 0.0, 255.0))
    return scale, 1.0 / scale, _round_away(_within(-128.0 - low / scale, -128.0, 127.0))


@unrolled
def _levels(owner: Any, x: Vector, scaled: Scaling) -> Vector:
    scale, inverse, zero = scaled
    if owner.levels == "symmetric":
        return _round_away(_within(x * inverse, -127.0, 127.0))
    if owner.levels == "unsigned":
        return round_even(_within(x / scale, -zero, 255.0 - zero))
    return _round_away(_within(x * inverse, -128.0 - zero, 127.0 - zero))


@routine
def round_run(owner: Any, x: Pointer, y: Pointer, count: int, scaled: Scaling) -> None:
    for index in range(0, count, LANES):
        store_partial(y + index, _levels(owner, load(x + index), scaled), count - index)


@parameters
class QuantizeItems(Kernel):
    levels: ops.Levels = static()
    x: Pointer
    y: Pointer
    scales: Pointer
    items: int
    size: int

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.items, worker, workers)
        for item in range(first, last):
            x = self.x + item * self.size
            scaled = scaling(self, extremes_of(x, self.size))
            round_run(self, x, self.y + item * self.size, self.size, scaled)
            self.scales[item] = scaled[0][0]


@parameters
class QuantizeOneItem(Kernel):
    """Workers share it, once they have found its extremes together."""

    levels: ops.Levels = static()
    x: Pointer
    y: Pointer
    scales: Pointer
    size: int
    found: Pointer
    pieces: int

    def run(self, worker: int, workers: int) -> None:
        scaled = scaling(self, found_extremes(self.found, self.pieces))
        first, last = share(ceil_div(self.size, LANES), worker, workers)
        start, stop = first * LANES, min(last * LANES, self.size)
        round_run(self, self.x + start, self.y + start, stop - start, scaled)
        if worker == 0:
            self.scales[0] = scaled[0][0]


def _refusal(node: Node) -> str | None:
    assert isinstance(node.op, ops.QuantizeItems)
    return "it takes items only along the first axis" if node.op.axis else needs_float32(node)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    assert isinstance(node.op, ops.QuantizeItems)
    (x,), (y, scales) = node.inputs, node.outputs
    source, items, size = context.weights.address(x), x.shape[0], math.prod(x.shape[1:])
    shared: dict[str, Any] = {
        "levels": node.op.levels,
        "x": source,
        "y": buffer(y),
        "scales": buffer(scales),
        "size": size,
    }
    kernels: list[Kernel] = [QuantizeItems(items=items, parts=context.parts(2 * memory_seconds(node), items), **shared)]
    if not is_open(items) and items == 1 and typical(parts := context.parts(memory_seconds(node) / 2)) > 1:
        finding = find_extremes(source, size, parts)
        kernels = [finding, QuantizeOneItem(found=finding.found, pieces=parts, parts=parts, **shared)]
    return CompiledStep(kernels, overwrites=[(y, x)])


RULES = (Rule(operations=(ops.QuantizeItems,), build=_build, refusal=_refusal),)
