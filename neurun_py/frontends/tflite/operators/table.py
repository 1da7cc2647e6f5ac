"""The table of converters, and what several of them share."""

from collections.abc import Callable
from dataclasses import replace

from neurun_py.frontends.tflite.importer import Converter, Site
from neurun_py.ir import Operand, TensorType, ops
from neurun_py.ir.ops import InvalidOperation
from neurun_py.ir.tensor import INT8, UINT8

CONVERTERS: dict[str, Converter] = {}


def converts(*keys: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(keys, converter))
        return converter

    return register


def resolve_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidOperation(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def as_signed(site: Site, weights: Operand) -> Operand:
    """Early hybrid models declare their int8 weights as uint8 with no zero point."""
    if weights.dtype == UINT8 and weights.quantization and not any(weights.quantization.zero_points):
        return site.add(ops.Cast(dtype=INT8), weights, like=replace(weights.type, dtype=INT8), implied=True)
    return weights


def as_real(site: Site, x: Operand) -> Operand:
    return site.add(ops.Dequantize(), x, implied=True) if x.quantization else x


def as_stored(site: Site, position: int = 0) -> Operand:
    """An input without its scale, for an operator that works on the stored values."""
    x = site.input(position)
    return site.emitter.retyped(x, TensorType(x.shape, x.dtype))


def as_output(site: Site, stored: Operand) -> Operand:
    """Stored values, under the output's scale."""
    return site.emitter.retyped(stored, site.output_tensor().holding(stored.type))
