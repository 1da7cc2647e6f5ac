"""Quantised elementwise operations of one input."""

import math
from functools import partial

import numpy as np

from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import INT16
from neurun_py.semantics.elementwise import round_away
from neurun_py.semantics.quantized import fixed_point, tables
from neurun_py.semantics.quantized.rescaling import (
    centred,
    not_narrow,
    real,
    rescale_of,
    rescaled,
    scale,
    stored,
    zero_point,
)
from neurun_py.semantics.quantized.tables import RealFunction, from_c
from neurun_py.semantics.registry import defines, evaluate, plain_definition


def table_of(node: Node) -> np.ndarray:
    """A unary node's result for every value of its 8-bit or 16-bit input, from the least on."""
    limits = np.iinfo(node.inputs[0].dtype)
    return evaluate(node, [np.arange(limits.min, limits.max + 1, dtype=limits.dtype)], for_table=True)[0]


def _ratio(node: Node, slope: float = 1.0) -> float:
    return float(scale(node.inputs[0])) * slope / float(scale(node.output))


@defines(ops.Clip, quantized=True, unless=not_narrow)
def clip(node: Node, x: np.ndarray) -> np.ndarray:
    assert isinstance(node.op, ops.Clip)
    bounds = round_away(np.array([node.op.low, node.op.high], np.float32) / scale(node.output))
    low, high = stored(node.output, bounds).tolist()
    return stored(node.output, rescaled(centred(node.inputs[0], x), rescale_of(_ratio(node))), (low, high))


@defines(ops.Abs, quantized=True, unless=not_narrow)
def absolute(node: Node, x: np.ndarray) -> np.ndarray:
    return stored(node.output, rescaled(np.abs(centred(node.inputs[0], x)), rescale_of(_ratio(node))))


@defines(ops.LeakyRelu, quantized=True, unless=not_narrow)
def leaky_relu(node: Node, x: np.ndarray) -> np.ndarray:
    assert isinstance(node.op, ops.LeakyRelu)
    x = centred(node.inputs[0], x)
    below = rescale_of(_ratio(node, node.op.alpha))
    return stored(node.output, np.where(x < 0, rescaled(x, below), rescaled(x, rescale_of(_ratio(node)))))


@defines(ops.Sqrt, quantized=True, unless=not_narrow)
def square_root(node: Node, x: np.ndarray) -> np.ndarray:
    return stored(node.output, np.asarray(np.trunc(np.sqrt(real(node.inputs[0], x)) / scale(node.output))))


@defines(ops.Rsqrt, quantized=True, unless=not_narrow)
def inverse_square_root(node: Node, x: np.ndarray) -> np.ndarray:
    """Zero saturates."""
    if x.dtype == INT16:
        return tabulated(node, x)
    x, fraction_bits = centred(node.inputs[0], x), 20
    multiplier, shift = fixed_point.inverse_sqrt(x)
    root = fixed_point.multiply(1, multiplier, shift + fraction_bits)
    outer = rescale_of(1 / (math.sqrt(scale(node.inputs[0])) * float(scale(node.output))))
    steps = fixed_point.multiply(root, outer.multipliers[0], outer.shifts[0] - fraction_bits)
    return stored(node.output, np.where(x > 0, steps, fixed_point.INT32_MAX))


def _short_multiplier(factor: np.ndarray) -> tuple[int, int]:
    rescale = rescale_of(factor)
    return min((rescale.multipliers[0] + (1 << 15)) >> 16, 0x7FFF), rescale.shifts[0]


@defines(ops.HardSwish, quantized=True, unless=not_narrow)
def hard_swish(node: Node, x: np.ndarray) -> np.ndarray:
    """In 16-bit fixed point: the input, times a ramp that rises from 0 at -3 to 1 at 3."""
    if x.dtype == INT16:
        return tabulated(node, x)
    fine, fine_scale = centred(node.inputs[0], x) << 7, scale(node.inputs[0]) / np.float32(128)
    multiplier, shift = _short_multiplier(fine_scale / np.float32(3 / 32768))
    ramp = fixed_point.high_product(fixed_point.shift_left(fine, max(shift - 1, 0), 16), multiplier, 16)
    ramp = fixed_point.shift_left(ramp, 1, 16) if shift > 0 else fixed_point.shift_right(ramp, -shift)
    multiplier, shift = _short_multiplier(fine_scale / scale(node.output))
    product = ((ramp + (1 << 15)) >> 1) * fixed_point.high_product(fine, multiplier, 16)
    truncated = np.sign(product) * (np.abs(product) >> 15)
    return stored(node.output, fixed_point.shift_right(truncated << max(shift, 0), max(-shift, 0)))


def _logistic_samples() -> np.ndarray:
    """The logistic function at `i / 24` in 16 bits, each moved to halve the error midway to the next."""
    here, midway, onward = (65536 / (1 + np.exp(-(np.arange(256) + part) / 24)) for part in (0, 0.5, 1))
    samples = np.rint(here + (midway - (here + onward) / 2) / 2).astype(np.int64)
    samples[-1] = 0xFFFF
    return samples


@defines(ops.Sigmoid, ops.Tanh, quantized=True, unless=not_narrow)
def sigmoid_or_tanh(node: Node, x: np.ndarray) -> np.ndarray:
    """For 16 bits, both read one table, as `tanh(x) = 2 * sigmoid(2 * x) - 1`. The output's scale is `2 ** -15`."""
    if x.dtype != INT16:
        return tabulated(node, x)
    is_tanh = isinstance(node.op, ops.Tanh)
    factor = float(scale(node.inputs[0])) * 4096
    exponent = round(math.log2(factor))
    if abs(math.log2(factor) - exponent) < 1e-3 and 0 <= exponent <= is_tanh:
        factor = 2.0**exponent
    shift = next((shift for shift in range(31) if 3 * factor * 2**shift > 32767 / 2), 31)
    multiplier = int(min(3 * factor * 2**shift, fixed_point.INT32_MAX))
    position = (x.astype(np.int64) * multiplier + ((1 << shift) >> 1)) >> shift
    bits = 8 if is_tanh else 9
    interval, offset = np.divmod(np.abs(position), 1 << bits)
    samples, inside = _logistic_samples(), np.minimum(interval, 254)
    level = (samples[inside] << bits) + offset * (samples[inside + 1] - samples[inside])
    if is_tanh:
        level = np.where(interval == inside, level, 0xFFFF << 8)
        return np.where(position < 0, -1, 1) * fixed_point.shift_right(level - (1 << 23), 8)
    level = fixed_point.shift_right(np.where(interval == inside, level, 0x7FFF << 10), 10)
    return np.where(position < 0, (1 << 15) - level, level)


def _real_function(node: Node) -> RealFunction:
    """The operation on float32, rounded where TFLite's C++ rounds."""
    op, output = node.op, node.output
    limits = np.iinfo(output.dtype)
    lowest, highest = real(output, np.array([limits.min, limits.max]))
    in_steps: dict[ops.Op, RealFunction] = {
        ops.Sigmoid(): lambda x: 1 / (1 + from_c("expf", -x)),
        ops.Log(): lambda x: np.where(x > 0, from_c("logf", x), lowest),
        ops.Exp(): partial(from_c, "expf"),
        ops.Tanh(): partial(from_c, "tanhf"),
        ops.Elu(): lambda x: np.where(x < 0, from_c("expm1f", x), x),
        ops.Rsqrt(): lambda x: np.where(x > 0, 1 / np.sqrt(x), highest),
        ops.Gelu(): lambda x: 0.5 * x * from_c("erfcf", x * -math.sqrt(0.5)),
        ops.Gelu(approximate=True): lambda x: (
            0.5 * x * (1 + from_c("tanhf", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        ),
    }
    return in_steps.get(op) or (lambda x: plain_definition(op)(op, x.astype(np.float64)).astype(np.float32))


def _not_numeric(node: Node) -> str | None:
    return not_narrow(node) if node.output.dtype.kind in "iu" else f"it has no quantised definition of {node.op.name}"


@defines(ops.Unary, quantized=True, unless=_not_numeric)
def tabulated(node: Node, x: np.ndarray) -> np.ndarray:
    """Through real numbers: for each value of 8 bits, and between samples for 16."""
    function, (source,), output = _real_function(node), node.inputs, node.output
    if x.dtype != INT16 or zero_point(output):
        limits = np.iinfo(x.dtype)
        values = function(real(source, np.arange(limits.min, limits.max + 1)))
        return stored(output, round_away(values * (1 / scale(output))))[x.astype(np.intp) - limits.min]
    ends = np.array([-(1 << 15), (1 << 15) - 1])
    (low, high), (least, most) = real(source, ends), real(output, ends)
    return tables.interpolate(tables.sample(function, low, high, np.float32(1 << 16) / (most - least)), x)
