"""The table from an ONNX operator to its converter."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.file import Unsupported
from neurun_py.ir import Operand, TensorType
from neurun_py.ir.ops import InvalidOperation

Function = TypeVar("Function", bound=Callable[..., Any])

DATA_DEPENDENT = frozenset({"NonMaxSuppression", "Unique"})


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    required: int  # how many leading inputs cannot be left out
    quantized: slice
    sequences: bool

    def __call__(self, node: Builder, inputs: list[Any]) -> Sequence[Any]:
        if len(inputs) < self.required or None in inputs[: self.required]:
            raise InvalidOperation("it lacks an input")
        for position, x in enumerate(inputs):
            if isinstance(x, Operand):
                if x.type.quantization and position not in range(len(inputs))[self.quantized]:
                    inputs[position] = node.retyped(x, TensorType(x.shape, x.dtype))
            elif x is not None and not self.sequences:
                raise Unsupported("it does not take a sequence")
        results = self.function(node, *inputs)
        return [results] if isinstance(results, Operand) else results


CONVERTERS: dict[str, Converter] = {}

NONE, FIRST, ALL = slice(0), slice(1), slice(None)


def converts(*kinds: str, quantized: slice = NONE, sequences: bool = False) -> Callable[[Function], Function]:
    """Register `function(node, *inputs)`, which returns the output or a list of them. Optional inputs have defaults.

    In ONNX an integer has no scale of its own, so a converter sees plain integers, but for the `quantized` inputs:
    an operator that only moves values leaves those their scale, which spares a copy between two integer kernels.
    """

    def register(function: Function) -> Function:
        positional = len(inspect.getargs(function.__code__).args)
        required = positional - 1 - len(function.__defaults__ or ())
        CONVERTERS.update(dict.fromkeys(kinds, Converter(function, required, quantized, sequences)))
        return function

    return register


def why_lacking(kind: str) -> str:
    if kind in DATA_DEPENDENT:
        return "the shape of its output depends on the data"
    return "the operator is not supported"
