"""Tables of what an elementwise node gives for every input, filled from its definition, and planes that equal them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neurun_py import semantics
from neurun_py.ir import Node, Operand, TensorType, ops
from neurun_py.ir.graph import is_bytes
from neurun_py.ir.symbolic import typical
from neurun_py.ir.tensor import BOOL
from neurun_py.kernels.quantized.encoding import bounds_of, every_value, flip_of, needs_bytes

# Below this, fitting a plane takes longer than it will ever save.
LEAST_SIZE_FOR_A_PLANE = 2048


def elementwise_refusal(node: Node) -> str | None:
    if not is_bytes(node.output) and node.output.dtype != BOOL:
        return f"it has no {node.op.name} on {node.output.dtype}"
    if isinstance(node.op, ops.Lookup):
        return None
    numbers = [x for x in (*node.inputs, node.output) if x.dtype != BOOL]
    return needs_bytes(node, numbers) or semantics.refusal(node)


def sole_variable(node: Node) -> Operand | None:
    """The input that the node is a function of, where any other is that one again or a single constant."""
    variables = {x for x in node.inputs if not (x.constant and x.type.size == 1)} or {node.inputs[0]}
    return next((x for x in variables if len(variables) == 1 and x.type.size == node.output.type.size), None)


def table_through(nodes: Sequence[Node]) -> np.ndarray:
    """For a chain of nodes with a `sole_variable` each: the last one's bits for each value of the first one's."""
    unsigned = np.dtype(f"u{nodes[0].output.dtype.itemsize}")
    values = np.arange(1 << 8 * unsigned.itemsize, dtype=unsigned)
    for node in nodes:
        variable = sole_variable(node)
        inputs = [values.view(x.dtype) if x is variable else x.data.reshape(1) for x in node.inputs]
        values = np.ascontiguousarray(semantics.evaluate(node, inputs, for_table=True)[0]).view(unsigned)
    return values


def pair_table(node: Node) -> np.ndarray:
    """The result's byte for each pair of flipped input bytes."""
    first, second = map(every_value, node.inputs)
    (results,) = semantics.evaluate(node, [first[:, None], second[None]], for_table=True)
    return np.ascontiguousarray(results).view(np.uint8)


class Fit(NamedTuple):
    """`128 + ((first * slopes[0] + second * slopes[1] + intercept) >> shift)`, clamped, is the flipped result."""

    slopes: tuple[int, int]
    intercept: int
    shift: int


def broadcasts(node: Node) -> bool:
    return any(x.type.size != node.output.type.size for x in node.inputs)


def plane_of(node: Node) -> Fit | None:
    """A sum or difference as a single rounding, if one gives the same for all 65,536 pairs."""
    if not isinstance(node.op, ops.Add | ops.Sub) or sole_variable(node):
        return None
    if typical(node.output.type.size) < LEAST_SIZE_FOR_A_PLANE:
        return None
    return _fit(node.op, *[x.type.with_shape(()) for x in (*node.inputs, node.output)])


@functools.lru_cache(maxsize=256)
def _fit(op: ops.Add | ops.Sub, *types: TensorType) -> Fit | None:
    first, second, y = (Operand(0, "", kind) for kind in types)
    assert op.rescale
    factors = [rescale.scales[0] for rescale in op.input_rescales] if op.input_rescales else [1.0, 1.0]
    slopes = np.array(factors) * op.rescale.scales[0] * 2**op.left_shift * [1, -1 if isinstance(op, ops.Sub) else 1]
    results = (pair_table(Node(op, (first, second), (y,))) ^ np.uint8(flip_of(y))).astype(np.int64)
    low, high = bounds_of(y, op.clamp)
    real = np.add.outer(np.arange(256) * slopes[0], np.arange(256) * slopes[1])
    # Results that are not clamped lie within a step of the plane, which locates it well enough to size the shift.
    inside = (results > low) & (results < high)
    if not inside.any():
        return None
    reach = np.abs(real + (results - 128 - real)[inside][0]).max() + 2
    shift = 31 - math.ceil(math.log2(reach))
    if shift < 8:
        return None
    # Each result bounds the sum from below unless it is the lowest, and from above unless it is the highest.
    floors = np.where(results > low, results - 128 << shift, -(1 << 40))
    ceilings = np.where(results < high, (results - 127 << shift) - 1, 1 << 40)
    nearest = np.rint(slopes * 2**shift).astype(np.int64)
    for change in itertools.product((0, -1, 1), repeat=2):
        whole = nearest + change
        sums = np.add.outer(np.arange(256) * whole[0], np.arange(256) * whole[1])
        intercept = int((floors - sums).max())
        if intercept <= (ceilings - sums).min() and np.abs(sums + intercept).max() < 1 << 31:
            return Fit((int(whole[0]), int(whole[1])), intercept, shift)
    return None
