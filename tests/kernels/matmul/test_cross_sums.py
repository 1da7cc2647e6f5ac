"""Winograd's inner product. It is switched on here whether or not this processor gains by it."""

import numpy as np
import pytest

from neurun_py.kernels.matmul import cross_sums
from neurun_py.simd import LANES
from support.compare import assert_equal
from support.decoders import as_bfloat16
from support.onnx_builder import OnnxBuilder, compiled

pytestmark = pytest.mark.skipif(LANES < 8, reason="a tile has more rows than a vector has lanes")

CPU = compiled() | {"cache": False}


@pytest.fixture(autouse=True)
def spare_adders(monkeypatch):
    monkeypatch.setattr(cross_sums, "HAS_SPARE_ADDERS", True)


def is_crossed(session):
    return "cross sums" in session.lir(verbose=True)


def product(x, weights, config=CPU):
    b = OnnxBuilder()
    session = b.load(b.MatMul(b.input(np.float32(x)), np.float32(weights)), config=config)
    (y,) = session.run(b.feed).values()
    return y, is_crossed(session)


def factors(rows=24, depth=256, channels=192):
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, depth), np.float32), rng.standard_normal((depth, channels), np.float32) / 30


def assert_rounded_like_a_plain_sum(y, x, weights, most=4e-6):
    """Each result against the length of its own terms."""
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    assert (np.abs(y - x @ weights) <= most * np.sqrt(x**2 @ weights**2)).all()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("rows", "depth", "channels"), [(9, 101, 192), (13, 96, 250), (450, 197, 128), (37, 1000, 144), (23, 130, 160)]
)
def test_layers_with_an_epilogue(rows, depth, channels, threads):
    b = OnnxBuilder()
    y = b.Add(b.MatMul(b.input((rows, depth)), b.noise(depth, channels)), b.noise(channels))
    assert is_crossed(b.check(b.Add(y, b.input((rows, channels))), config=CPU | {"threads": threads}))


@pytest.mark.parametrize(("window", "stride", "dilation"), [(1, 1, 1), (1, 2, 1), (3, 3, 1), (3, 1, 2)])
def test_convolutions(window, stride, dilation):
    b = OnnxBuilder()
    settings = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [window // 2] * 4}
    y = b.Conv(b.input((2, 100, 7, 9)), b.noise(192, 100, window, window), b.noise(192), **settings)
    assert is_crossed(b.check(y, config=CPU))


@pytest.mark.parametrize("stored", [as_bfloat16, lambda w: w.astype(np.float16).astype(np.float32)])
def test_weights_that_are_stored_in_16_bits(stored):
    x, weights = factors(depth=350)
    y, crossed = product(x, stored(weights))
    assert crossed
    assert_rounded_like_a_plain_sum(y, x, stored(weights))


def test_a_row_depends_on_neither_the_others_nor_the_threads():
    x, weights = factors(rows=420)
    x[5], x[6, 3], x[419, 0] = 0, 1e9, np.nan
    b = OnnxBuilder()
    y = b.MatMul(b.input(x[None], declared=[1, "rows", 256]), weights)
    whole = b.load(y, config=CPU | {"threads": 1}).run(b.feed)[y]
    session = b.load(y, config=CPU | {"threads": 3})
    for rows in (slice(420), slice(3, 5), slice(2, 31), slice(211, 420)):
        assert_equal(session.run({"input0": x[None, rows]})[y], whole[:, rows])
    assert is_crossed(session)


@pytest.mark.parametrize("mean", [0, 5])
def test_rows_and_channels_of_any_size_keep_their_digits(mean):
    x, weights = factors(depth=1536)
    x = (x + mean) * np.float32(np.geomspace(1e-18, 1e18, len(x))[:, None])
    weights *= np.float32(np.geomspace(1e-12, 1e4, 192))
    weights[:, 7] = 0
    y, crossed = product(x, weights)
    assert crossed
    assert_rounded_like_a_plain_sum(y, x, weights, 1e-5)


def test_large_inputs_with_small_weights_keep_their_digits():
    x, weights = factors()
    x[::2, :40] *= 1e6
    weights[:40] /= 1e6
    y, crossed = product(x, weights)
    assert crossed
    assert_rounded_like_a_plain_sum(y, x, weights)


@pytest.mark.parametrize(("count", "is_expected"), [(1, True), (LANES - 3, True), (40, False)])
def test_a_channel_that_ignores_outliers_keeps_its_digits(count, is_expected):
    x, weights = factors()
    x[3, :count], weights[:count, 9] = 1e8, 0
    weights[count:, 9] = np.abs(weights[count:, 9]) + 0.01
    y, crossed = product(x, weights)
    assert crossed == is_expected
    assert_rounded_like_a_plain_sum(y, x, weights)


@pytest.mark.parametrize("bank", [lambda gap: 1 / (1 + gap), lambda gap: np.maximum(1 - gap / 9, 2e-4)])
def test_a_filter_bank_keeps_the_digits_of_a_falling_spectrum(bank):
    weights = np.float32(bank(np.abs(np.arange(512)[:, None] - 2.0 * np.arange(256))))
    x = np.float32(np.random.default_rng(0).uniform(0.5, 1, (16, 512)) / (1 + np.arange(512) / 8) ** 2)
    np.testing.assert_allclose(product(x, weights)[0], x.astype(np.float64) @ weights, 1e-5)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_an_input_that_is_not_finite_gives_what_the_definition_does(bad):
    x, weights = factors()
    x[2, 0], x[7, -1], weights[0, 4] = bad, bad, 0
    y, crossed = product(x, weights)
    with np.errstate(invalid="ignore"):
        assert crossed
        np.testing.assert_array_equal(y[[2, 7]], x[[2, 7]] @ weights)
    assert_rounded_like_a_plain_sum(np.delete(y, [2, 7], 0), np.delete(x, [2, 7], 0), weights)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_weight_that_is_not_finite_keeps_its_layer_plain(bad):
    x, weights = factors()
    weights[3, 9] = bad
    y, crossed = product(x, weights)
    assert not crossed
    assert np.flatnonzero(~np.isfinite(y).all(axis=0)).tolist() == [9]


def test_weights_that_sum_exactly_and_a_config_without_winograd_stay_plain():
    x, weights = factors()
    assert not product(x, np.sign(weights))[1]
    assert not product(x, weights, CPU | {"passes": {"winograd": False}})[1]
