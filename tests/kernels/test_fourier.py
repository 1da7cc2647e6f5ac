import math

import numpy as np
import pytest

from neurun_py.ir import ops
from support.shared_kernels import check_node, values


@pytest.mark.parametrize(("shape", "rank"), [((19, 1, 512), 1), ((1,), 1), ((3, 2), 1), ((3, 8, 16), 2), ((1, 4), 2)])
def test_transforms(shape, rank):
    check_node(ops.RealFFT(rank=rank), values(*shape), tolerance=1e-6)


@pytest.mark.parametrize("op", [ops.ComplexAbs(), ops.Real(), ops.Imag()])
def test_parts_of_complex_numbers(op):
    z = values(37, 2).view(np.complex64)
    z[0], z[1] = complex(math.inf, math.nan), complex(1, math.nan)
    check_node(op, z, tolerance=1e-7)
