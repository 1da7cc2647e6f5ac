"""Hybrid operators round their inputs as LiteRT does. With real weights and floats they would be 1e-3 away."""

import numpy as np
import pytest

import neurun_py
from support.compare import FAST_BACKENDS, assert_close
from support.peers import random_feed, run_litert
from support.tflite_builder import Scale, TfliteBuilder

RELU, TANH = 1, 4
either_way = pytest.mark.parametrize("asymmetric", [False, True], ids=["symmetric", "asymmetric"])


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def weights(b, *shape, axis=None, seed=0):
    rng = np.random.default_rng([seed, *shape])
    scale = Scale(rng.uniform(1e-3, 3e-3)) if axis is None else Scale(rng.uniform(1e-3, 3e-3, shape[axis]), axis=axis)
    return b.constant(rng.integers(-127, 128, shape, np.int8), scale)


def check(b, *outputs, backends=("reference", "cpu")):
    """It gives the LIR on `cpu`."""
    model, texts = b.finish(*outputs), {}
    for backend in backends:
        session = neurun_py.load(model, {"backends": [backend]}, threads=2)
        feed = {name: x + 0.4 for name, x in random_feed(session.inputs).items()}
        assert_close(session.run(feed), run_litert(model, feed), 2e-6, backend)
        texts[backend] = session.lir(verbose=True)
    return texts["cpu"]


@either_way
def test_fully_connected(asymmetric):
    b = TfliteBuilder()
    options = {"keepNumDims": True, "fusedActivationFunction": RELU, "asymmetricQuantizeInputs": asymmetric}
    x = b.input((2, 4, 77))
    large = b.op("FULLY_CONNECTED", x, weights(b, 70, 77, axis=0 if asymmetric else None), noise(70), **options)
    small = b.op("FULLY_CONNECTED", x, weights(b, 5, 77), None, **options)
    assert check(b, large, small).count("hybrid product") == 1


def test_a_value_is_rounded_before_its_zero_point_is_added():
    """The sum would be rounded too, and land on a tie."""
    b, x = TfliteBuilder(), np.float32([[-27, 228, 0.499999, -0.5, 1.5, 2.499999, -3.5, 100.5]])
    identity = b.constant(np.eye(8, dtype=np.int8), Scale(1.0))
    model = b.finish(b.op("FULLY_CONNECTED", b.input(x.shape, name="x"), identity, None, asymmetricQuantizeInputs=True))
    for backend in ("reference", *FAST_BACKENDS):
        assert_close(neurun_py.load(model, {"backends": [backend]}).run(x), run_litert(model, {"x": x}), 0)


def test_convolutions():
    b = TfliteBuilder()
    x, options = b.input((2, 7, 6, 8)), {"strideH": 1, "strideW": 1, "padding": 0}
    dense = [
        b.op("CONV_2D", x, weights(b, n, 3, 3, 8, axis=axis), noise(n), **options) for n, axis in ((64, 0), (9, None))
    ]
    depthwise = b.op("DEPTHWISE_CONV_2D", x, weights(b, 1, 3, 3, 8, axis=3), noise(8), depthMultiplier=1, **options)
    transposed = b.op(
        "TRANSPOSE_CONV", np.int32([2, 7, 6, 5]), weights(b, 5, 3, 3, 8, axis=0), x, noise(5), out=b.tensor(), **options
    )
    assert "hybrid product" in check(b, *dense, depthwise, transposed, backends=("reference", *FAST_BACKENDS))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("shape", "channels", "window", "stride", "dilation"),
    [
        ((3, 21, 18, 70), 48, 3, 1, 1),
        ((2, 9, 13, 33), 40, 3, 2, 1),
        ((1, 6, 5, 90), 250, 3, 1, 2),
        ((2, 9, 9, 97), 96, 1, 1, 1),
    ],
)
def test_large_convolutions_with_and_without_negative_inputs(shape, channels, window, stride, dilation, per_channel):
    b, axis = TfliteBuilder(), 0 if per_channel else None
    options = {"strideH": stride, "strideW": stride, "dilationHFactor": dilation, "dilationWFactor": dilation}
    x = b.op("ADD", b.input(shape), np.float32([0, 0.5, -1][: shape[0]]).reshape(-1, 1, 1, 1))
    kernel = weights(b, channels, window, window, shape[3], axis=axis)
    results = [b.op("CONV_2D", each, kernel, noise(channels), padding=0, **options) for each in (x, b.op("RELU", x))]
    assert check(b, *results).count("hybrid product") == 2


@either_way
def test_batch_matmul(asymmetric):
    b = TfliteBuilder()
    x, options = b.input((2, 8, 5)), {"adjointLhs": True, "asymmetricQuantizeInputs": asymmetric}
    check(b, *(b.op("BATCH_MATMUL", x, weights(b, *batch, 8, 4), **options) for batch in ((), (2,))))


@either_way
def test_lstm_with_a_projection_and_no_input_gate(asymmetric):
    b, units, width = TfliteBuilder(), 21, 9
    gates = [[None, *(weights(b, units, depth, seed=gate) for gate in range(3))] for depth in (7, width)]
    biases, states = [None, *(noise(3, units)[gate] for gate in range(3))], [b.variable((2, n)) for n in (width, units)]
    inputs = [*gates[0], *gates[1], *[None] * 3, *biases, weights(b, width, units), noise(width), *states, *[None] * 4]
    options = {"fusedActivationFunction": TANH, "asymmetricQuantizeInputs": asymmetric}
    check(b, b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", b.input((2, 4, 7)), *inputs, **options))


@either_way
def test_rnn_and_svdf(asymmetric):
    b, options = TfliteBuilder(), {"asymmetricQuantizeInputs": asymmetric}
    inputs = weights(b, 6, 5), weights(b, 6, 6), noise(6), b.variable((2, 6))
    rnn = b.op("UNIDIRECTIONAL_SEQUENCE_RNN", b.input((2, 4, 5)), *inputs, fusedActivationFunction=TANH, **options)
    inputs = weights(b, 6, 5), weights(b, 6, 4), noise(3), b.variable((2, 24))
    check(b, rnn, b.op("SVDF", b.input((2, 5)), *inputs, rank=2, fusedActivationFunction=0, **options))
