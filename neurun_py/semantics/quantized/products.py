"""Quantised convolutions and matrix products."""

import numpy as np

from neurun_py.ir import Node, ops
from neurun_py.semantics.products import SUMS_OF_PRODUCTS, product
from neurun_py.semantics.quantized.fixed_point import wrapped
from neurun_py.semantics.quantized.rescaling import centred, real, rescaled, saturated, stored
from neurun_py.semantics.registry import defines


def _too_wide(node: Node) -> str | None:
    x, weights = node.inputs[:2]
    if x.dtype.kind != "f" and max(x.dtype.itemsize, weights.dtype.itemsize) > 2:
        return f"its quantised {node.op.name} takes 8 or 16 bits"
    return None


@defines(*SUMS_OF_PRODUCTS, quantized=True, unless=_too_wide)
def quantized_product(node: Node, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | int = 0) -> np.ndarray:
    op = node.op
    if x.dtype.kind == "f":
        return product(op, x, real(node.inputs[1], weights), bias)
    # float64 holds these sums exactly, and multiplies matrices far faster than integers do.
    factors = (centred(node.inputs[0], x).astype(np.float64), centred(node.inputs[1], weights).astype(np.float64))
    totals = SUMS_OF_PRODUCTS[type(op)](op, *factors).astype(np.int64) + bias
    if x.itemsize == 1:
        totals = wrapped(totals)
    bounds, rescale = getattr(op, "clamp", ops.NO_CLAMP), getattr(op, "rescale", None)
    if rescale is None:
        return saturated(node.output, totals, bounds)
    return stored(node.output, rescaled(totals, rescale), bounds)
