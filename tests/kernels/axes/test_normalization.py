import math

import numpy as np
import pytest

from neurun_py.ir import ops
from support.shared_kernels import check_node, values


@pytest.mark.parametrize(
    ("op", "shape", "affine"),
    [
        (ops.LayerNorm(axes=(2,)), (2, 5, 77), (77,)),
        (ops.LayerNorm(axes=(1, 2)), (3, 5, 7), ()),
        (ops.RMSNorm(axes=(1,)), (2, 9, 21), (9, 1)),
        (ops.InstanceNorm(axes=(1, 2)), (2, 6, 5, 19), (19,)),
        (ops.RMSNorm(axes=(0, 2)), (3, 4, 21), (4, 21)),
    ],
)
def test_normalizations_of_values_far_from_zero(op, shape, affine):
    check_node(op, values(*shape) + 100, values(*affine), values(*affine, seed=1), constant=(1, 2), tolerance=2e-5)


@pytest.mark.parametrize("backend", ["cpu", "acl_like"])
def test_group_norm(backend):
    check_node(ops.GroupNorm(groups=3), values(2, 5, 7, 18), values(18), values(18, seed=1), backend=backend)


def test_l2_normalization():
    x = values(6, 21)
    x[2] = 0
    check_node(ops.L2Normalization(axis=1), x)


@pytest.mark.parametrize(("shape", "before", "beta"), [((4, 37), 2, 0.75), ((4, 37), 99, 0.75), ((2, 7, 20), 1, 0.6)])
def test_local_response(shape, before, beta):
    check_node(ops.LRN(axis=1, before=before, after=before + 1, bias=2, alpha=0.1, beta=beta), values(*shape))


@pytest.mark.parametrize(("shape", "dtype"), [((2, 30), "i8"), ((19, 30), "f4"), ((2, 9, 21), "f4")])
def test_running_sums(shape, dtype):
    for exclusive, reverse in ((False, False), (True, True)):
        check_node(ops.CumSum(axis=1, exclusive=exclusive, reverse=reverse), values(*shape, dtype=dtype), tolerance=0)


@pytest.mark.parametrize("dtype", ["f4", "i8"])
@pytest.mark.parametrize(("k", "largest"), [(1, True), (7, False), (20, True), (50, True)])
def test_top_k(dtype, k, largest):
    x = np.rint(values(3, 50, 2) * 3).astype(dtype)
    if dtype == "f4":
        x.flat[::17], x.flat[1::29], x.flat[2::31] = math.nan, math.inf, -math.inf
    check_node(ops.TopK(axis=1, k=k, largest=largest), x, tolerance=0)
