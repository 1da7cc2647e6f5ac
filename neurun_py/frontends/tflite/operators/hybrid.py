"""Products of floats and 8-bit weights. As in LiteRT, the input is rounded to 8 bits and the totals are scaled back."""

from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.frontends.tflite.importer import Site
from neurun_py.ir import Operand, Quantization, TensorType, ops
from neurun_py.ir.tensor import FLOAT32, INT8


def is_hybrid(x: Operand, weights: Operand, channel_axis: int = 0) -> bool:
    """LiteRT knows no zero point for such weights."""
    own = weights.quantization
    fits = own and own.axis in (None, channel_axis) and not any(own.zero_points)
    return bool(fits and x.dtype == FLOAT32 and weights.dtype == INT8 and weights.constant and x.type.size)


def levels_of(site: Site) -> ops.Levels:
    """Of the operators that leave it to an option."""
    return "asymmetric" if site.option("asymmetricQuantizeInputs") else "symmetric"


def apart(site: Site, weights: Operand) -> tuple[Operand, np.ndarray]:
    """The stored values, and one scale or one for each channel."""
    assert weights.quantization
    return site.emitter.retyped(weights, TensorType(weights.shape, INT8)), np.array(
        weights.quantization.scales, FLOAT32
    )


def hybrid_product(
    site: Site, op: Any, x: Operand, stored: Operand, scales: np.ndarray, bias: Operand | None, levels: ops.Levels
) -> Operand:
    """A convolution has a scale for each image, and any other product one for each row."""
    is_matrix = not isinstance(op, ops.Convolution)
    items = site.reshape(x, (x.type.size // x.shape[-1], x.shape[-1])) if is_matrix else x
    rounded, factor = site.emitter.emit_all(ops.QuantizeItems(levels=levels), [items], implied=True)
    if is_matrix:
        rounded, factor = site.reshape(rounded, x.shape), site.reshape(factor, (*x.shape[:-1], 1))
    whole = site.emitter.retyped(stored, TensorType(stored.shape, INT8, Quantization((1.0,), (0,))))
    clamp = getattr(op, "clamp", ops.NO_CLAMP)
    if isinstance(op, ops.BatchMatMul):
        totals = site.add(op, rounded, site.emitter.cast(stored, FLOAT32))
    else:
        no_bias = site.constant(np.zeros(stored.shape[getattr(op, "channel_axis", 0)], FLOAT32))
        totals = site.add(replace(op, clamp=ops.NO_CLAMP), rounded, whole, no_bias)
    if len(scales) == 1:
        y = site.add(ops.Mul(), totals, site.add(ops.Mul(), factor, site.constant(scales[0]), implied=True))
    else:
        y = site.add(ops.Mul(), site.add(ops.Mul(), totals, factor), site.constant(scales))
    return site.add(ops.Add(clamp=clamp), y, bias) if bias else y
