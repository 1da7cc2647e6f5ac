"""Each elementwise float operation as a function of vectors: `function(op, *inputs)`."""

import math
from collections.abc import Callable
from typing import Any

from neurun_py.ir import ops
from neurun_py.simd import Vector, fma, maximum, minimum, where


def clamped(x: Vector, bounds: ops.Clamp) -> Vector:
    """Clamp to static bounds. A NaN stays."""
    low, high = bounds
    x = maximum(x, low) if low > -math.inf else x
    return minimum(x, high) if high < math.inf else x


FUNCTIONS: dict[type[ops.Op], Callable[..., Vector]] = {
    ops.Add: lambda op, a, b: clamped(a + b, op.clamp),
    ops.Mul: lambda op, a, b: clamped(a * b, op.clamp),
    ops.Clip: lambda op, x: clamped(x, (op.low, op.high)),
    ops.PRelu: lambda op, x, alpha: where(x < 0, x * alpha, x),
    ops.HardSwish: lambda op, x: x * clamped(fma(x, 1 / 6, 0.5), (0, 1)),
}


def function_of(op: Any) -> Callable[..., Vector] | None:
    return next((FUNCTIONS[kind] for kind in type(op).__mro__ if kind in FUNCTIONS), None)
