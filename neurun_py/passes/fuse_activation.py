"""Fold an activation that only clips into the operation that feeds it.

Conv2D -> Relu6        Conv2D(clamp=(0, 6))
"""

import math
from dataclasses import replace

import numpy as np

from neurun_py import semantics
from neurun_py.ir import Node, Operand, ops
from neurun_py.passes.constants import scalar
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter

_CLAMPING = (ops.Convolution, ops.FullyConnected, ops.Pooling, ops.Arithmetic)


@rule(ops.Clip, ops.Lookup, ops.Maximum, ops.Minimum, outcome="activations fused: {}")
def fuse_activation(node: Node, rewriter: Rewriter) -> bool:
    x = node.inputs[0]
    producer = x.producer
    if not producer or not isinstance(producer.op, _CLAMPING) or x.sole_consumer is not node:
        return False
    bounds = _bounds(node) if x.type == node.output.type else None
    if not bounds:
        return False
    low, high = (min(max(bound, bounds[0]), bounds[1]) for bound in producer.op.clamp)
    return rewriter.replace(node, replace(producer.op, clamp=(low, high)), producer.inputs, principal=producer)


def _bounds(node: Node) -> ops.Clamp | None:
    """The bounds in stored values, if the node does no more than clip its first input."""
    x = node.inputs[0]
    if x.dtype.kind != "f":
        return _quantized_bounds(node, x) if len(node.inputs) == 1 and x.quantization else None
    if isinstance(node.op, ops.Clip):
        return node.op.low, node.op.high
    bound = scalar(node.inputs[1])
    if bound is None or math.isnan(bound):
        return None
    return (bound, math.inf) if isinstance(node.op, ops.Maximum) else (-math.inf, bound)


def _quantized_bounds(node: Node, x: Operand) -> ops.Clamp | None:
    """Found by trying every stored value, so that the fusion cannot change a bit."""
    assert x.quantization
    if x.dtype.itemsize > 2 or x.quantization.axis is not None or semantics.refusal(node):
        return None
    stored = np.arange(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max + 1, dtype=x.dtype)
    (results,) = semantics.evaluate(node, [stored])
    low, high = int(results.min()), int(results.max())
    return (low, high) if np.array_equal(results, stored.clip(low, high)) else None
