import math

import numpy as np
import pytest

from neurun_py.ir import ops
from support.shared_kernels import check_node, values


@pytest.mark.parametrize(
    ("shape", "rank"), [((19, 1, 512), 1), ((1,), 1), ((3, 2), 1), ((3, 8, 16), 2), ((1, 4), 2), ((2, 2048), 1)]
)
def test_transforms(shape, rank):
    check_node(ops.RealFFT(rank=rank), values(*shape), tolerance=1e-6)


@pytest.mark.parametrize(
    ("lines", "given", "length"),
    [
        (19, 1, 1),
        (19, 30, 24),
        (19, 400, 400),
        (17, 50, 77),
        (1, 700, 1000),  # too few lines to fill the lanes
        (9, 6144, 6144),  # too long for the cache
        (9, 131, 131),  # a prime
        (2, 900, 2 * 257),
    ],
)
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, False, True), (2, False, False), (2, True, False), (2, True, True)]
)
def test_transforms_of_any_length(lines, given, length, parts, inverse, onesided):
    x = values(lines, given, parts) * np.float32(length**0.5 if inverse else 1)
    check_node(ops.DFT(length=length, inverse=inverse, onesided=onesided), x, tolerance=2e-6)


@pytest.mark.parametrize("op", [ops.ComplexAbs(), ops.Real(), ops.Imag()])
def test_parts_of_complex_numbers(op):
    z = values(37, 2).view(np.complex64)
    z[0], z[1] = complex(math.inf, math.nan), complex(1, math.nan)
    check_node(op, z, tolerance=1e-7)
