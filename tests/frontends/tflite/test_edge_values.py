"""Values and scales at the edges, where the obvious arithmetic is not LiteRT's."""

import numpy as np
import pytest

import neurun_py
from support.compare import assert_equal
from support.peers import random_feed, run_litert
from support.shared import shared_model
from support.tflite_builder import VALID, Scale, TfliteBuilder

UNIT_STRIDE = {"strideH": 1, "strideW": 1}


@pytest.fixture(params=["reference", "cpu", "acl_like"])
def backend(request):
    return request.param


def levels(*shape, dtype=np.int8):
    bounds = np.iinfo(dtype)
    return np.random.default_rng(1).integers(bounds.min + 1, bounds.max, shape, dtype, endpoint=True)


def check(b, y, backend, feed=None, alone=True):
    """`alone` demands that the backend needs no help from `reference`."""
    model = b.finish(y)
    session = neurun_py.load(model, {"backends": list({backend: 0} if alone else {backend: 0, "reference": 0})})
    feed = random_feed(session.inputs) if feed is None else feed
    assert_equal(session.run(feed), run_litert(model, feed))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "uint32", "int64"])
def test_a_cast_from_float_saturates(dtype, backend):
    edges = [0.9, 1.5, 127.9, 128, 255.5, 256, 300.7, 32768, 2**31 - 128, 2**31, 2**32, 2**63, 1e30, np.inf]
    values = np.float32([np.nan, *edges, *np.negative(edges)])
    b = TfliteBuilder()
    check(b, b.op("CAST", b.input(values.shape), out=b.tensor((), dtype)), backend, values)


@pytest.mark.parametrize("kind", ["EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"])
def test_comparisons_of_int16(kind, backend):
    b = TfliteBuilder()
    x, bound = b.input((100,), "int16", Scale(1e-4)), b.constant(np.int16([3]), Scale(1e-4))
    check(b, b.op(kind, x, bound, out=b.tensor((), "bool")), backend, np.arange(-50, 50, dtype=np.int16), False)


def test_floor_div_floors_the_quotient_in_float64(backend):
    b = TfliteBuilder()
    y = b.op("FLOOR_DIV", b.input((41, 1)), np.float32([0.1, 0.2, -0.1, 0.3, 7]))
    check(b, y, backend, np.arange(-10, 10.5, 0.5, dtype=np.float32)[:, None])


@pytest.mark.parametrize(("rows", "per_channel", "activation"), [(1, False, 0), (203, False, 1), (6, True, 0)])
@pytest.mark.parametrize(("dtype", "scale"), [(np.int16, 4e-5), (np.int8, 0.01)])
def test_fully_connected_on_int16(dtype, scale, rows, per_channel, activation, backend):
    b, scales = TfliteBuilder(), scale * np.linspace(0.5, 4, 19) if per_channel else scale
    x, weights = b.input((rows, 37), "int16", Scale(0.001)), b.constant(levels(19, 37, dtype=dtype), Scale(scales))
    bias = b.constant(levels(19, dtype=np.int16).astype(np.int64) * np.iinfo(dtype).max, Scale(scales * 0.001))
    options = {"fusedActivationFunction": activation, "quantizedBiasType": 4}
    check(b, b.op("FULLY_CONNECTED", x, weights, bias, out=b.tensor((), "int16", Scale(0.0071)), **options), backend)


@pytest.mark.parametrize("kind", ["FLOOR_DIV", "FLOOR_MOD", "RIGHT_SHIFT", "BITWISE_XOR"])
def test_integer_operators_take_no_notice_of_a_scale(kind, backend):
    b = TfliteBuilder()
    y = b.op(kind, b.input((50, 3), "int8", Scale(0.1, 4)), b.constant(np.int8([1, 3, 7]), Scale(0.3)))
    check(b, y, backend, alone=False)


def test_prelu_of_int16_with_int8_slopes(backend):
    b = TfliteBuilder()
    y = b.op(
        "PRELU",
        b.input((50, 4), "int16", Scale(0.001)),
        b.constant(levels(4), Scale(0.002)),
        out=b.tensor((), "int16", Scale(0.0007)),
    )
    check(b, y, backend)


@pytest.mark.parametrize("activation", [0, 1])
@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"])
def test_channels_with_scales_of_zero_tiny_or_negative(kind, activation, backend):
    b, scales = TfliteBuilder(), np.float32([0.002, 0, 3e-35, -0.001])
    shape, axis = {"CONV_2D": ((4, 3, 3, 4), 0), "DEPTHWISE_CONV_2D": ((1, 3, 3, 4), 3)}.get(kind, ((4, 4), 0))
    weights = b.constant(levels(*shape), Scale(scales, axis=axis))
    bias, x = b.constant([100, 0, -7, 5], Scale(scales * 0.05)), b.input((1, 6, 6, 4), "int8", Scale(0.05, -3))
    options = {"fusedActivationFunction": activation, **(UNIT_STRIDE if len(shape) == 4 else {})}
    check(b, b.op(kind, x, weights, bias, **options), backend)


def test_conversions_with_a_negative_scale(backend):
    b = TfliteBuilder()
    stored = b.op("QUANTIZE", b.input((50,)), out=b.tensor((), "int8", Scale(-0.01, 3)))
    check(b, b.op("DEQUANTIZE", stored, out=b.tensor()), backend)


@pytest.mark.parametrize("scale", [1e-9, 1e-12, 3e-35])
@pytest.mark.parametrize("kind", ["MUL", "CONV_2D"])
def test_a_tiny_output_scale(kind, scale, backend):
    b = TfliteBuilder()
    x, output = b.input((1, 4, 4, 4), "int8", Scale(0.1, 5)), b.tensor((), "int8", Scale(scale, 7))
    weights, bias = b.constant(levels(1, 1, 1, 4), Scale(0.1)), b.constant([0], Scale(0.01))
    y = b.op(kind, x, weights, out=output) if kind == "MUL" else b.op(kind, x, weights, bias, out=output, **UNIT_STRIDE)
    check(b, y, backend)


def test_a_public_model_with_tiny_scales():
    path, names = shared_model("streaming/traffic_uint8"), ["raw_outputs/lstm_c", "raw_outputs/lstm_h"]
    session = neurun_py.load(path, {"backends": ["cpu"]})
    feed = random_feed(session.inputs)
    results, expected = session.run(feed), run_litert(path, feed)
    assert_equal([results[name] for name in names], [expected[name] for name in names])


@pytest.mark.parametrize("kind", ["GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "SCATTER_ND"])
def test_a_negative_index_is_an_error(kind, backend):
    b, table = TfliteBuilder(), np.ones((3, 2), np.float32)
    indices = b.input((3, 1) if kind.endswith("_ND") else (3,), "int32")
    inputs = {"EMBEDDING_LOOKUP": (indices, table), "SCATTER_ND": (indices, table, [3, 2])}.get(kind, (table, indices))
    model, feed = b.finish(b.op(kind, *inputs, out=b.tensor())), np.int32([0, -1, 2]).reshape(indices.shape)
    with pytest.raises(RuntimeError):
        run_litert(model, feed)
    with pytest.raises(neurun_py.InputError, match=r"node 0 .* out of range"):
        neurun_py.load(model, {"backends": list({backend: 0, "reference": 0})}).run(feed)


@pytest.mark.parametrize("kind", ["MAX_POOL_2D", "AVERAGE_POOL_2D", "CONV_2D"])
@pytest.mark.parametrize("scale", [None, Scale(0.5, 3)])
def test_a_window_that_exceeds_the_image_gives_an_empty_result(kind, scale, backend):
    b, dtype = TfliteBuilder(), "int8" if scale else "float32"
    inputs, options = [b.input((2, 3, 7, 2), dtype, scale)], {"filterHeight": 4, "filterWidth": 2}
    if kind == "CONV_2D":
        weights = b.constant(levels(5, 4, 2, 2).astype(dtype), scale and Scale(0.5, 0))
        bias = b.constant(np.zeros(5, "int32" if scale else dtype), scale and Scale(0.25, 0))
        inputs, options = [*inputs, weights, bias], {}
    y = b.op(kind, *inputs, padding=VALID, strideH=2, strideW=2, out=b.tensor((), dtype, scale), **options)
    check(b, y, backend)


@pytest.mark.parametrize("scale", [Scale(0.0123, 0), Scale([0.01, 0.3, 700.0, 1e-6], [0] * 4, 0)])
def test_embedding_lookup_with_a_float16_result(scale, backend):
    b = TfliteBuilder()
    y = b.op("EMBEDDING_LOOKUP", b.input((5,), "int32"), b.constant(levels(4, 9), scale), out=b.tensor((), "float16"))
    check(b, y, backend, np.int32([3, 0, 2, 1, 2]))
