"""The native evaluator of `executable.formulas.Formulas`."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from neurun_py.executable.formulas import FLOAT, INT, OPERATIONS
from neurun_py.simd import (
    Kernel,
    Pointer,
    absolute,
    convert,
    copysign,
    local,
    maximum,
    minimum,
    parameters,
    reinterpret,
    sqrt,
    unrolled,
    when,
    where,
)

_LEAST = -(1 << 63)


@parameters
class Evaluate(Kernel):
    """Runs the first `count` instructions on slots that hold the constants and the sizes. It gives 1 if one fails."""

    code: Pointer  # int32
    count: int
    slots: Pointer  # int64

    def run(self, worker: int, workers: int) -> int:
        for number in range(self.count):
            if _fails(self.code + 5 * number, self.slots):
                return 1
        return 0


@unrolled
def _fails(instruction: Pointer, slots: Pointer) -> Any:
    """Run one instruction."""
    opcode, result, *arguments = (convert(instruction[field], INT) for field in range(5))
    failed = local(1, INT)
    failed[0] = 0
    for number, operation in enumerate(OPERATIONS):
        with when(opcode == number):
            values = [reinterpret(slots, operation.takes)[slot] for slot in arguments[: operation.arity]]
            if operation.name in _CHECKED:
                value, failed[0] = _CHECKED[operation.name](*values)
            else:
                value = _UNCHECKED[operation.name](*values)
            reinterpret(slots, operation.gives)[result] = value
    return failed[0]


def _add(a: Any, b: Any) -> tuple[Any, Any]:
    total = a + b
    return total, ((a ^ total) & (b ^ total)) < 0


def _sub(a: Any, b: Any) -> tuple[Any, Any]:
    difference = a - b
    return difference, ((a ^ b) & (a ^ difference)) < 0


def _mul(a: Any, b: Any) -> tuple[Any, Any]:
    """A product that has wrapped is off by 2 ** 64 or more, which floats see."""
    product = a * b
    return product, absolute(convert(a, FLOAT) * convert(b, FLOAT) - convert(product, FLOAT)) > 2.0**62


def _floordiv(a: Any, b: Any) -> tuple[Any, Any]:
    fails = (b == 0) | ((a == _LEAST) & (b == -1))
    b = where(fails, 1, b)
    rounded_up = (a % b != 0) & ((a ^ b) < 0)
    return a // b - convert(rounded_up, INT), fails


def _truncate(x: Any) -> tuple[Any, Any]:
    fits = (x >= -(2.0**63)) & (x < 2.0**63)
    return convert(where(fits, x, 0.0), INT), ~fits


def _floor(x: Any) -> Any:
    """LLVM's own calls the C library on a processor without SSE4.1."""
    has_fraction = absolute(x) < 2.0**52
    whole = convert(convert(where(has_fraction, x, 0.0), INT), FLOAT)
    return where(has_fraction, copysign(where(whole > x, whole - 1.0, whole), x), x)


def _float32_word(x: Any) -> Any:
    return convert(reinterpret(convert(x, np.float32), np.uint32), INT) * ((1 << 32) + 1)


# Each gives its result, and whether it fails.
_CHECKED: dict[str, Callable[..., tuple[Any, Any]]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "floordiv": _floordiv,
    "truncate": _truncate,
}
_UNCHECKED: dict[str, Callable[..., Any]] = {
    "min": minimum,
    "max": maximum,
    "less": operator.lt,
    "equal": operator.eq,
    "select": lambda condition, a, b: where(condition != 0, a, b),
    "float_add": operator.add,
    "float_sub": operator.sub,
    "float_mul": operator.mul,
    "float_div": operator.truediv,
    "float_min": minimum,
    "float_max": maximum,
    "float_less": operator.lt,
    "float_equal": operator.eq,
    "sqrt": sqrt,
    "floor": _floor,
    "to_float": lambda x: convert(x, FLOAT),
    "float32": lambda x: convert(convert(x, np.float32), FLOAT),
    "float32_word": _float32_word,
    "sum": lambda x: x + 0.0,
}
