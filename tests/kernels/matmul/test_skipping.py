"""Products behind a ReLU, which pass over zeros."""

import numpy as np
import pytest

from support.compare import assert_equal
from support.decoders import as_bfloat16
from support.onnx_builder import OnnxBuilder

CPU = {"backends": ["cpu"], "threads": 2, "passes": {"winograd": False}}
DENSE = CPU | {"passes": {"winograd": False, "sparse_kernels": False}}


def check_skips(b, y):
    session = b.check(y, config=CPU)
    assert "skips zeros" in session.lir(verbose=True)
    dense = b.load(y, config=DENSE)
    assert "skips zeros" not in dense.lir(verbose=True)
    assert_equal(session.run(b.feed), dense.run(b.feed))


@pytest.mark.parametrize("shift", [-2.0, -0.8, 2.0])  # all zeros, most, and none
@pytest.mark.parametrize(("rows", "depth"), [(1, 64), (1, 333), (3, 33), (25, 127), (25, 129)])
def test_fully_connected(rows, depth, shift):
    b = OnnxBuilder()
    check_skips(b, b.MatMul(b.Relu(b.input(b.noise(rows, depth) + np.float32(shift))), b.noise(depth, 75)))


@pytest.mark.parametrize(("window", "stride", "dilation"), [(1, 1, 1), (1, 2, 1), (3, 2, 1), (3, 1, 2)])
def test_convolution(window, stride, dilation):
    b = OnnxBuilder()
    x = b.Relu(b.Conv(b.input((2, 3, 11, 13)), b.noise(37, 3, 1, 1), b.noise(37) - 1))
    settings = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [window // 2] * 4}
    check_skips(b, b.Conv(x, b.noise(70, 37, window, window), **settings))


def test_an_input_that_is_no_number_is_not_passed_over():
    b = OnnxBuilder()
    x = -np.ones((1, 64), np.float32)
    x[0, 63] = np.nan
    (y,) = b.load(b.MatMul(b.Relu(b.input(x)), b.noise(64, 64)), config=CPU).run(b.feed).values()
    assert np.isnan(y).all()


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("stored", [np.asarray, as_bfloat16])
def test_zero_times_a_weight_that_is_not_finite_is_nan(stored, bad):
    b = OnnxBuilder()
    weights = stored(b.noise(256, 256)).copy()
    weights[5, 9] = bad
    (y,) = b.load(b.MatMul(b.Relu(b.input(-np.ones((1, 256), np.float32))), weights), config=CPU).run(b.feed).values()
    assert np.flatnonzero(np.isnan(y)).tolist() == [9]
