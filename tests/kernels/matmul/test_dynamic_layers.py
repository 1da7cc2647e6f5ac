"""A dynamically quantised layer is one step, and its totals are exact however far its inputs lie from their zero."""

import numpy as np
import pytest
from onnx import TensorProto

import neurun_py
from neurun_py.simd import TARGET
from support.commands import call_with
from support.compare import assert_equal
from support.onnx_builder import OnnxBuilder

CPU = {"backends": ["cpu"]}


def layer(weights, weight_zeros):
    b = OnnxBuilder()
    x, zero = b.input(np.zeros((2, len(weights)), np.uint8), "x", ["rows", len(weights)]), b.input(np.uint8(0), "zero")
    model = b.model(b.Cast(b.MatMulInteger(x, weights, zero, weight_zeros), to=TensorProto.FLOAT))
    session = neurun_py.load(model.SerializeToString(), CPU, threads=2)

    def check(x, zero):
        (result,) = session.run({"x": x.astype(np.uint8), "zero": np.uint8(zero)}).values()
        assert_equal(
            result, ((x.astype(np.int64) - zero) @ (weights.astype(np.int64) - weight_zeros)).astype(np.float32)
        )
        assert "dynamic product" in session.lir(verbose=True)

    return check


@pytest.mark.parametrize(("depth", "channels"), [(32, 32), (77, 45), (320, 531)])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_any_inputs_and_zero_points(dtype, depth, channels):
    rng = np.random.default_rng(depth)
    weights, zeros = (rng.integers(0, 256, shape).astype(dtype) for shape in ((depth, channels), channels))
    check = layer(weights, zeros if depth > 32 else zeros[0])
    for rows, zero, spread in [(1, 0, 300), (1, 130, 9), (2, 255, 20), (19, 117, 12), (700, 64, 40)]:
        check(rng.normal(zero, spread, (rows, depth)).clip(0, 255).astype(int), zero)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_on_either_side_of_each_bound(sign):
    check = layer(np.tile(np.int8([-128, 127]), (32, 16)), np.int8(0))
    rows = [np.full(32, size) for size in range(256)]
    rows += [np.r_[first, total - first, np.zeros(30, int)] for total in (127, 128, 129) for first in (0, 64)]
    rows += [np.r_[100, 0, 0, 0, 100, 0, 0, 0, last, np.zeros(23, int)] for last in (55, 56, 57)]
    for row in rows:
        zero = 0 if sign > 0 else 255
        check(zero + sign * row[None], zero)


def check_sums_of_small_weights():
    """Inputs along the weights reach the bound that their lengths give."""
    check = layer(np.tile(np.int8([-40, 40]), (32, 16)), np.int8(0))
    for size in (16, 50, 51, 52, 63):  # 16 * 40 * 51 is the last that fits
        check(np.full((1, 32), size), 0)


def check_one_of_each():
    test_any_inputs_and_zero_points(np.uint8, 77, 45)
    test_the_largest_sums_on_either_side_of_each_bound(1)
    check_sums_of_small_weights()


def test_without_vnni():
    if not TARGET.has("avx2"):
        pytest.skip("this machine has no AVX2")
    call_with({"NEURUN_TARGET": "x86-64-v3"}, check_one_of_each)
