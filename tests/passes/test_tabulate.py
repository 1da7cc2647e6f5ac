"""Functions of one byte give way to tables, with the results of ONNX Runtime and LiteRT."""

import numpy as np
import pytest
from onnx import TensorProto

import neurun_py
from support.compare import assert_equal
from support.onnx_builder import OnnxBuilder, operations
from support.peers import run_litert, run_onnxruntime
from support.tflite_builder import Scale, TfliteBuilder

CPU = {"backends": ["cpu"]}


def every_byte(b, dtype):
    return b.input(np.arange(512).astype(dtype).reshape(2, 4, 64))


def real(b, x, dtype, scale=0.043, zero=101):
    return b.DequantizeLinear(x, scale, dtype(zero + np.iinfo(dtype).min))


def stored(b, x, dtype, scale=0.031, zero=37):
    return b.QuantizeLinear(x, scale, dtype(zero + np.iinfo(dtype).min))


def swish(b, x, dtype):
    return b.Mul(x, real(b, stored(b, b.Sigmoid(x), dtype, 1 / 255, 0), dtype, 1 / 255, 0))


def gelu(b, x, dtype):
    return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, 2**0.5)), 1.0)), 0.5)


def choice(b, x, dtype):
    return b.Where(b.Greater(x, 1.0), b.Sqrt(x), b.Neg(x))


def checked(b, *outputs, config=CPU):
    session = b.load(*outputs, config=config)
    assert_equal(session.run(b.feed), run_onnxruntime(b.model(*outputs), b.feed))
    return [name for name in operations(session) if name != "Cast"]  # that gives an input its scale


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("function", [swish, gelu, choice, lambda b, x, dtype: x])
def test_a_function_of_one_byte(function, dtype):
    b = OnnxBuilder()
    assert checked(b, stored(b, function(b, real(b, every_byte(b, dtype), dtype), dtype), dtype)) == ["Lookup"]


def test_an_image_that_is_cast_and_scaled():
    b = OnnxBuilder()
    x = b.Div(b.Cast(every_byte(b, np.uint8), to=TensorProto.FLOAT), 255.0)
    assert checked(b, stored(b, x, np.int8, 0.0047)) == ["Lookup"]


def test_floats_that_are_needed_elsewhere_stay():
    b = OnnxBuilder()
    x = b.Abs(real(b, every_byte(b, np.uint8), np.uint8))
    assert sorted(checked(b, x, stored(b, x, np.uint8))) == ["Dequantize", "Lookup"]


@pytest.mark.parametrize("other", ["bytes", "floats", "channels"])
def test_a_second_variable_rules_out_a_table(other):
    b = OnnxBuilder()
    x = real(b, every_byte(b, np.uint8), np.uint8)
    terms = {"bytes": real(b, b.input(b.noise(2, 4, 64, dtype=np.uint8)), np.uint8), "floats": b.input((1,))}
    assert "Lookup" not in checked(b, stored(b, b.Max(x, terms.get(other, b.noise(64))), np.uint8))


def test_a_concat_of_several_scales_moves_bytes():
    b = OnnxBuilder()
    first, second = real(b, every_byte(b, np.uint8), np.uint8), real(b, every_byte(b, np.int8), np.int8, 0.02)
    y = stored(b, b.Concat(first, second, b.input((2, 3, 64)), first, b.noise(2, 1, 64), axis=1), np.uint8)
    assert sorted(checked(b, y)) == ["Concat", "Lookup", "Lookup", "Quantize"]


@pytest.mark.parametrize(
    ("mode", "value"), [("constant", 0.0), ("constant", 1.7), ("constant", -99.0), ("reflect", 0.0)]
)
@pytest.mark.parametrize(("scale", "expected"), [(0.043, ["Pad"]), (0.05, ["Lookup", "Pad"])])
def test_a_pad_moves_bytes(mode, value, scale, expected):
    b = OnnxBuilder()
    padded = b.Pad(real(b, every_byte(b, np.int8), np.int8), [0, 1, 2, 0, 3, 1], value, mode=mode)
    assert checked(b, stored(b, padded, np.int8, scale, 101)) == expected


def test_a_table_serves_every_length_and_keeps_a_pin():
    b = OnnxBuilder()
    x = b.input(np.zeros((2, 7), np.uint8), "x", [2, "length"])
    model = b.model(stored(b, swish(b, real(b, x, np.uint8), np.uint8), np.uint8))
    session = neurun_py.load(model.SerializeToString(), {"ops": {"Sigmoid": "reference"}})
    for length in (128, 200):
        feed = {"x": np.arange(2 * length).astype(np.uint8).reshape(2, -1)}
        assert_equal(session.run(feed), run_onnxruntime(model, feed))
    assert [step["backend"] for step in session.describe()["steps"] if step["op"] == "Lookup"] == ["reference"]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_swish_in_integers(dtype):
    builder, low = TfliteBuilder(), np.iinfo(dtype).min

    def result(scale, zero):
        return builder.tensor((2, 256), dtype, Scale(scale, low + zero))

    x = builder.input((2, 256), dtype, Scale(0.06, low + 120), "x")
    gate = builder.op("LOGISTIC", x, out=result(1 / 256, 0))
    model = builder.finish(builder.op("MUL", x, gate, out=result(0.03, 9)))
    session, feed = neurun_py.load(model, CPU), {"x": np.arange(512).astype(dtype).reshape(2, 256)}
    assert_equal(session.run(feed), run_litert(model, feed))
    assert operations(session) == ["Lookup"]
