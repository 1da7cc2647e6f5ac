"""An integer operation without a result is an error that names its node, as it is in ONNX Runtime and LiteRT."""

import numpy as np
import pytest

import neurun_py
from support.backends import config_for, every_backend
from support.compare import assert_equal
from support.onnx_builder import OnnxBuilder
from support.peers import run_litert, run_onnxruntime
from support.tflite_builder import Scale, TfliteBuilder


def fails(name):
    return pytest.raises(neurun_py.InputError, match=f'"{name}".*divides an integer by zero')


@every_backend
@pytest.mark.parametrize(
    ("kind", "fmod", "dtype"), [("Div", None, "int32"), ("Div", None, "uint8"), ("Mod", 0, "int64"), ("Mod", 1, "int8")]
)
def test_a_zero_anywhere_in_a_computed_divisor(kind, fmod, dtype, backend):
    b = OnnxBuilder()
    x, steps = b.input(b.noise(3, 67, dtype=dtype)), b.input(np.full(67, 4, dtype), "steps")
    quotient = b.node(kind, x, b.Sub(steps, np.ones((), dtype)), fmod=fmod)
    session = b.check(b.Add(quotient, x), config=config_for(backend))
    for place in (0, 66):
        feed = b.feed | {"steps": np.where(np.arange(67) == place, 1, 4).astype(dtype)}
        with fails(quotient):
            session.run(feed)
    assert session.run(b.feed)


@every_backend
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_least_integer_over_minus_one(dtype, backend):
    b, least = OnnxBuilder(), np.iinfo(dtype).min
    x, divisor = b.input(np.array([least + 1, least], dtype), "x"), np.array([-1, 1], dtype)
    y = b.Div(x, divisor)
    session = b.check(y, b.Mod(x, divisor[::-1]), config=config_for(backend))
    with fails(y):
        session.run(b.feed["x"][::-1])


@every_backend
@pytest.mark.parametrize("size", [2, 5000])
def test_constants_are_not_folded_into_a_number(size, backend):
    b = OnnxBuilder()
    quotient = b.Div(np.ones(size, np.int32), np.arange(size, dtype=np.int32))
    y = b.Add(b.input(np.ones(size, np.int32)), quotient)
    with fails(quotient):
        b.load(y, config=config_for(backend)).run(b.feed)


@pytest.mark.parametrize("gives_a_shape", [False, True])
@pytest.mark.parametrize("lengths", [(3, 5), (5, 3)])
def test_arithmetic_on_shapes(gives_a_shape, lengths):
    b = OnnxBuilder()
    x = b.input((5,), "x", declared=["n"])
    quotient = b.Div([12], b.Sub(b.Shape(x), [3]))
    y = b.ConstantOfShape(quotient) if gives_a_shape else quotient
    session = b.load(y, config=None)
    for length in lengths:
        feed = {"x": b.noise(length)}
        if length == 3:
            with fails(y):
                session.run(feed)
        else:
            assert_equal(session.run(feed), run_onnxruntime(b.model(y), feed))


@every_backend
@pytest.mark.parametrize(
    ("kind", "scale", "constant"),
    [("FLOOR_DIV", None, False), ("FLOOR_MOD", None, False), *[("DIV", Scale(0.5, 3), each) for each in (False, True)]],
)
def test_tflite(kind, scale, constant, backend):
    """A constant dividend makes a table of the quantised Div."""
    b = TfliteBuilder()
    divisor = b.input((4,), "int8", scale)
    dividend = b.constant(np.int8([100] if constant else [100, -90, 80, 70]), scale)
    y = b.op(kind, dividend, divisor, out=b.tensor((), "int8", scale, "quotient"))
    model = b.finish(y)
    session, good = neurun_py.load(model, config_for(backend)), np.int8([7, 9, -5, 1])
    assert_equal(session.run(good), run_litert(model, good))
    with fails("quotient"):
        session.run(np.int8([7, 9, 3 if scale else 0, 1]))


@every_backend
@pytest.mark.parametrize("kind", ["SQRT", "RSQRT"])
@pytest.mark.parametrize(("dtype", "zero"), [("int8", -20), ("int16", 0)])
def test_the_root_of_a_negative_quantised_value(kind, dtype, zero, backend):
    """The Add before it could take the root's table into its own step."""
    b, scale = TfliteBuilder(), Scale(0.25, zero)
    x = b.input((3,), dtype, scale)
    twice = b.op("ADD", x, x, out=b.tensor((), dtype, scale))
    model = b.finish(b.op(kind, twice, out=b.tensor((), dtype, Scale(0.05, zero), "root")))
    session = neurun_py.load(model, config_for(backend))
    good, bad = (np.array([9, last, 30], dtype) + zero for last in (0, -1))
    assert_equal(session.run(good), run_litert(model, good))
    with pytest.raises(RuntimeError):
        run_litert(model, bad)
    with pytest.raises(neurun_py.InputError, match=r'"root".*root of a negative'):
        session.run(bad)
