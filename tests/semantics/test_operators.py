"""Each TFLite operator alone, in each type that LiteRT has it, through the importer and its definition."""

import numpy as np
import pytest

import neurun_py
from support.compare import assert_close, assert_equal
from support.peers import run_litert
from support.random_tflite import random_operator, recipes_for
from support.shared import seeds
from support.tflite_builder import Scale, TfliteBuilder
from support.tflite_recipes import ALL

REFERENCE = {"backends": ["reference"]}


@pytest.mark.parametrize(("dtype", "name"), [(dtype, name) for dtype in ALL for name in recipes_for(dtype)])
def test_equals_litert(dtype, name):
    for seed in seeds(5):
        case = random_operator(name, dtype, seed)
        assert_close(neurun_py.load(case.model, REFERENCE).run(case.feed), case.expected, label=case.summary)


def check(builder, outputs, feed):
    model = builder.finish(*outputs)
    assert_equal(neurun_py.load(model, REFERENCE).run(feed), run_litert(model, feed))


@pytest.mark.parametrize("kind", ["ABS", "RELU", "LEAKY_RELU", "MUL"])
def test_multipliers_come_from_float64(kind):
    """With all 16-bit values, a multiplier worked out in float32 shows in nearly every draw."""
    for first, second in np.random.default_rng(0).uniform(0.5, 1, (4, 2)):
        b = TfliteBuilder()
        x = b.input((1 << 16,), "int16", Scale(first / 32768))
        options = {"LEAKY_RELU": {"alpha": 0.7}}.get(kind, {})
        y = b.op(kind, *[x] * (1 + (kind == "MUL")), out=b.tensor((), "int16", Scale(second / 32768)), **options)
        check(b, [y], np.arange(-32768, 32768, dtype=np.int16))


@pytest.mark.parametrize("kind", ["ADD", "SUB"])
@pytest.mark.parametrize("scales", [(2.0**-12, 2.0**-15), (2.0**-13, 2.0**-12), (2.0**-12, 2.0**-12)])
def test_int16_with_scales_that_are_powers_of_two(kind, scales):
    b = TfliteBuilder()
    inputs = [b.input((5000,), "int16", Scale(scale)) for scale in scales]
    y = b.op(kind, *inputs, out=b.tensor((), "int16", Scale(2.0**-12)), potScaleInt16=True)
    rng = np.random.default_rng(0)
    check(b, [y], {x.name: rng.integers(-32768, 32768, 5000, np.int16) for x in inputs})


def test_a_scale_for_each_channel():
    b = TfliteBuilder()
    x = b.input((4, 3, 50))
    stored = b.op("QUANTIZE", x, out=b.tensor((4, 3, 50), "int8", Scale([0.5, 0.02, 0.1], [3, -100, 0], axis=1)))
    feed = np.random.default_rng(0).integers(-80, 80, (4, 3, 50)).astype(np.float32) / 4
    check(b, [stored, b.op("DEQUANTIZE", stored, out=b.tensor())], feed)


def test_softmax_from_8_to_16_bits():
    b = TfliteBuilder()
    y = b.op(
        "SOFTMAX", b.input((9, 30), "int8", Scale(0.05)), out=b.tensor((), "int16", Scale(2.0**-16, -32768)), beta=1.0
    )
    check(b, [y], np.random.default_rng(0).integers(-128, 128, (9, 30), np.int8))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_integers_without_a_scale_are_rounded_too(dtype):
    b = TfliteBuilder()
    x = b.input((1, 7, 9, 3), dtype)
    window = {"filterHeight": 2, "filterWidth": 3, "strideH": 1, "strideW": 1}
    outputs = [b.op("RESIZE_BILINEAR", x, [10, 4], halfPixelCenters=True), b.op("AVERAGE_POOL_2D", x, **window)]
    check(b, outputs, np.random.default_rng(0).integers(0, 256, x.shape).astype(dtype))


def test_a_quotient_below_one_step_is_rounded():
    """LiteRT shifts by more than 31 bits here, and gives 127, 1 and -128."""
    b = TfliteBuilder()
    divisor = b.constant(np.array([-128, 94, -98], np.int8), Scale(1))
    y = b.op("DIV", b.input((3,), "int8", Scale(16.6)), divisor, out=b.tensor((), "int8", Scale(1)))
    assert neurun_py.load(b.finish(y), REFERENCE).run(np.array([-1, 0, 1], np.int8))[y.name].tolist() == [0, 0, 0]
