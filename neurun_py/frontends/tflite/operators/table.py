"""The table of converters, and what several of them share."""

from collections.abc import Callable

from neurun_py.frontends.tflite.importer import Converter, Site
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import InvalidOperation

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


def as_real(site: Site, x: Operand) -> Operand:
    return site.add(ops.Dequantize(), x, implied=True) if x.quantization else x
