import math

import numpy as np
import pytest

from neurun_py.ir import ops
from support.shared_kernels import guarded_program, node_graph

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0, 1e-45, 3e38, -3e38]
TINY = np.finfo(np.float32).tiny


def sweep(seed, span):
    """Special values, floats of every magnitude, and many within the span where the function bends."""
    rng = np.random.default_rng(seed)
    anywhere = rng.integers(0, 0x7F800000, 50_000, np.int32).view(np.float32) * rng.choice([-1, 1], 50_000)
    return np.concatenate([SPECIAL, anywhere, rng.uniform(-span, span, 100_000)]).astype(np.float32)


def worst_ulp(op, exact, *inputs, floor=0.0):
    """Errors below `floor` do not count. NaNs and infinities must be where they belong."""
    graph, feed = node_graph(op, *inputs)
    actual = guarded_program(graph).run(feed)["y0"]
    with np.errstate(all="ignore"):
        wanted = exact(*[x.astype(np.float64) for x in inputs])
        rounded = wanted.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        return (np.maximum(np.abs(actual - wanted) - floor, 0) / np.spacing(np.abs(rounded)))[finite].max()


@pytest.mark.parametrize(
    ("op", "exact", "span", "floor"),
    [
        (ops.Exp(), np.exp, 110, 0),
        (ops.Log(), np.log, 4, 0),
        (ops.Tanh(), np.tanh, 10, 0),
        (ops.Erf(), np.vectorize(math.erf), 5, 0),
        (ops.Sin(), np.sin, 20, TINY),
        (ops.Cos(), np.cos, 20, 0),
        (ops.Tan(), np.tan, 9, TINY),
        (ops.Asin(), np.arcsin, 1, 0),
        (ops.Acos(), np.arccos, 1, 0),
        (ops.Atan(), np.arctan, 9, 0),
        (ops.Sinh(), np.sinh, 92, 0),
        (ops.Cosh(), np.cosh, 92, 0),
        (ops.Asinh(), np.arcsinh, 9, 0),
        (ops.Acosh(), np.arccosh, 9, 0),
        (ops.Atanh(), np.arctanh, 1, 0),
        (ops.Expm1(), np.expm1, 3, 0),
        (ops.Log1p(), np.log1p, 2, 0),
        (ops.Sigmoid(), lambda x: 1 / (1 + np.exp(-x)), 30, TINY),
        (ops.Softplus(), lambda x: np.logaddexp(x, 0), 30, TINY),
        (ops.Elu(), lambda x: np.where(x > 0, x, np.expm1(x)), 10, 0),
        (ops.Gelu(), lambda x: x / 2 * np.vectorize(math.erfc)(x / -math.sqrt(2)), 8, 1e-6),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_functions_are_within_a_few_ulp(op, exact, span, floor):
    assert worst_ulp(op, exact, sweep(0, span), floor=floor) < 6


def test_power_is_within_a_few_ulp():
    bases, exponents = (grid.ravel() for grid in np.meshgrid(np.float32(SPECIAL), np.float32(SPECIAL)))
    random = sweep(1, 4), np.random.default_rng(2).permutation(sweep(2, 60))
    whole = random[0], np.rint(random[1])
    inputs = [np.concatenate(parts) for parts in zip((bases, exponents), random, whole, strict=True)]
    assert worst_ulp(ops.Pow(), np.power, *inputs) < 4
