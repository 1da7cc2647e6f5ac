"""How TFLite derives each operator's multipliers and activation bounds.

The last bit of a multiplier shows in the results: each is worked out in float64, in the order written here.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, Rescale, Rounding, TensorType, ops
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.symbolic import formula, larger, smaller
from neurun_py.ir.symbolic.terms import exponent_of, power_of_two, truncated
from neurun_py.ir.tensor import INT16
from neurun_py.semantics.elementwise import round_away
from neurun_py.semantics.quantized.rescaling import LARGEST_FACTOR, for_wide_totals

_ACTIVATIONS: dict[int, ops.Clamp] = {0: ops.NO_CLAMP, 1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
_ALMOST_ONE = (1 << 31) - 1


def scale_of(tensor: Operand | TensorType) -> float:
    if not tensor.quantization:
        raise InvalidOperation("it is quantised, but one of its tensors has no scale")
    if tensor.quantization.axis is not None:
        raise InvalidOperation("only its weights may have a scale for each channel")
    return tensor.quantization.scale


def rescale(factors: list[float], rounding: Rounding = Rounding.DOUBLE) -> Rescale:
    _require_below(factors, LARGEST_FACTOR)
    return Rescale.from_scales(factors, rounding)


def _product_rescale(factors: list[float], rounding: Rounding = Rounding.DOUBLE) -> Rescale:
    """A result that was always zero in calibration gets a scale such as 1e-35, and so a shift of more than 31 bits.

    LiteRT leaves that shift to the processor, which takes its count modulo 32.
    """
    _require_below(factors, float(np.finfo(np.float32).max))
    if rounding is not Rounding.DOUBLE:
        return rescale([min(max(factor, -LARGEST_FACTOR / 2), LARGEST_FACTOR / 2) for factor in factors], rounding)
    exact = Rescale.from_scales(factors)
    return replace(exact, shifts=tuple(shift % 32 if shift > 0 else shift for shift in exact.shifts))


def _require_below(factors: list[float], limit: float) -> None:
    if not (largest := max(map(abs, factors))) < limit:
        raise InvalidOperation(f"its scales differ by a factor of {largest:.3g}, which no multiplier holds")


def fused_clamp(site: Site) -> ops.Clamp:
    """The bounds of the fused activation, in the output's stored values."""
    code = site.option("fusedActivationFunction")
    if code not in _ACTIVATIONS:
        raise Unsupported(f"{site.operator.kind} with the fused activation {code}")
    output = site.output_tensor().type
    if not output.quantization or not code:
        return _ACTIVATIONS[code]
    limits = np.iinfo(output.dtype)
    steps = round_away(np.array(_ACTIVATIONS[code], np.float32) / scale_of(output)).astype(np.float64)
    low, high = np.clip(steps + output.quantization.zero_point, limits.min, limits.max)
    return int(low), int(high)


def convolution_rescale(site: Site, x: Operand, weights: Operand) -> Rescale | None:
    if x.dtype.kind == "f":
        return None
    output = site.output_tensor().type
    factors = _channel_factors(x, weights, output)
    narrow_totals = site.option("quantizedBiasType") == 2 or _has_int32_bias(site)
    return for_wide_totals(rescale(factors)) if x.dtype == INT16 and not narrow_totals else _product_rescale(factors)


def _has_int32_bias(site: Site) -> bool:
    position = 3 if site.operator.kind == "TRANSPOSE_CONV" else 2
    return site.has_input(position) and site.input(position).dtype.itemsize == 4


def fully_connected_rescale(site: Site, x: Operand, weights: Operand) -> Rescale | None:
    if x.dtype.kind == "f":
        return None
    factors = _channel_factors(x, weights, site.output_tensor().type)
    if weights.dtype == INT16:
        return for_wide_totals(rescale(factors))
    return _product_rescale(factors, Rounding.FLOAT64_AWAY)


def matmul_rescale(lhs: Operand, rhs: Operand, output: TensorType) -> Rescale | None:
    if lhs.dtype.kind == "f" or output.dtype.itemsize >= 4:
        return None
    factors = [scale_of(lhs) * scale_of(rhs) / scale_of(output)]
    return for_wide_totals(rescale(factors)) if lhs.dtype == INT16 else _product_rescale(factors)


def _channel_factors(x: Operand, weights: Operand, output: TensorType) -> list[float]:
    if not weights.quantization:
        raise InvalidOperation("its input is an integer, but its weights have no scale")
    input_scale, output_scale = scale_of(x), scale_of(output)
    return [input_scale * scale / output_scale for scale in weights.quantization.scales]


def arithmetic_fields(site: Site, kind: type[ops.Arithmetic], lhs: Operand, rhs: Operand) -> dict[str, Any]:
    """The attributes that a quantised Add, Sub, Mul, Div or SquaredDifference has beyond a plain one."""
    output = site.output_tensor().type
    if not (lhs.quantization or rhs.quantization or output.quantization):
        return {}
    if output.dtype != lhs.dtype:
        raise Unsupported(f"{site.operator.kind} from {lhs.dtype} to {output.dtype}")
    first, second, result = scale_of(lhs), scale_of(rhs), scale_of(output)
    if kind is ops.Mul:
        return {"rescale": _product_rescale([first * second / result])}
    require(second if kind is ops.Div else max(first, second) > 0, "its constant has a scale that is not positive")
    if kind is ops.Div:
        return {"rescale": rescale([first / (second * result)])}
    may_shift = kind is not ops.SquaredDifference and output.dtype == INT16 and site.option("potScaleInt16")
    if may_shift and (fields := _power_of_two_fields(first, second, result)):
        return fields
    common = 2 * max(first, second)
    if kind is ops.SquaredDifference:
        shift = 0 if output.dtype == INT16 else 7
        factor = common * common / (result * 4**shift)
    else:
        shift = 15 if output.dtype == INT16 else 20
        factor = common / (result * 2**shift)
    inputs = (rescale([first / common]), rescale([second / common]))
    return {"left_shift": shift, "input_rescales": inputs, "rescale": rescale([factor])}


def _power_of_two_fields(*scales: float) -> dict[str, Any] | None:
    """Where all scales are powers of two, 16-bit inputs are only shifted right, to the output's scale."""
    exponents = np.log2(scales)
    if np.abs(exponents - np.rint(exponents)).max() >= 1e-3:
        return None
    shifts = [int(shift) for shift in np.rint(exponents[:2]) - np.rint(exponents[2])]
    if max(shifts) != 0 or min(shifts) < -31:
        return None
    inputs = tuple(Rescale((_ALMOST_ONE,), (shift,)) for shift in shifts)
    return {"input_rescales": inputs, "rescale": rescale([1])}


def summation_rescale(x: Operand, output: TensorType, count: int) -> Rescale | None:
    """For a sum that is divided by `count`. TFLite divides the finished multiplier, and truncates."""
    if not (x.quantization or output.quantization):
        return None
    require(x.dtype == output.dtype, "its input and output differ in type")
    whole = rescale([scale_of(x) / scale_of(output)])
    multiplier, shift = _divided(whole.multipliers[0], whole.shifts[0], count)
    return Rescale((multiplier,), (shift,))


@formula
def _divided(multiplier: int, shift: int, count: int) -> tuple[int, int]:
    count = larger(count, 1)
    headroom = smaller(exponent_of(count), 32, 31 + shift)
    return multiplier * truncated(power_of_two(headroom)) // count, shift - headroom
