"""Layers with a state, followed over several runs beside LiteRT's interpreter."""

from dataclasses import replace

import numpy as np
import pytest

import neurun_py
from neurun_py.runtime import chain
from neurun_py.session import inside
from support.compare import assert_close
from support.peers import invoke, litert_interpreter, random_feed
from support.shared import seeds
from support.tflite_builder import RELU, Scale, TfliteBuilder
from support.tflite_layers import lstm_inputs

TANH = 4
BACKENDS = pytest.mark.parametrize("backend", ["cpu", "reference"])


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def follow(builder, outputs, backend="reference", tolerance=1e-4):
    model = builder.finish(*outputs)
    session = neurun_py.load(model, {"backends": [backend]})
    assert backend == "reference" or "reference" not in session.lir()
    stream, peer = session.stream(), litert_interpreter(model)
    peer.allocate_tensors()
    for step in range(6):
        feed = random_feed(session.inputs, step)
        expected = invoke(peer, feed)
        assert all(len(np.unique(values)) > 1 for values in expected.values())
        assert_close(stream.run(feed), expected, tolerance, f"step {step}")
        if step == 0:
            assert_close(session.run(feed), expected, tolerance)


def check_open_sizes(builder, output, operation):
    """One plan serves any batch and length, with this operation compiled, and equals plans of fixed shapes."""
    model = builder.finish(output)
    session = neurun_py.load(model, {"backends": ["reference"], "ops": {operation: "cpu"}}, threads=2)
    (spec,), plans = session.inputs, inside(session).plans
    for sizes in [(5, 7), (9, 4), (33, 6)]:
        shape = (*sizes[: len(spec.shape) - 1], spec.shape[-1])
        feed = random_feed([replace(spec, shape=shape)])
        fixed = neurun_py.load(model, {"backends": ["reference"]}, shapes={spec.name: shape})
        assert_close(chain.run(plans, feed), fixed.run(feed))
    assert len(plans.plans) == 2  # the first is for the declared shape


@BACKENDS
@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ({}, {}),
        ({"coupled": True}, {"timeMajor": True, "cellClip": 0.3}),
        ({"peepholes": True, "coupled": True}, {}),
        ({"peepholes": True, "projection": 3}, {"projClip": 0.4}),
    ],
)
def test_sequence_lstm(backend, parts, options):
    b = TfliteBuilder()
    weights, states = lstm_inputs(b, 4 if options.get("timeMajor") else 2, 5, 6, **parts)
    x = b.input((2, 4, 5))
    y = b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *weights, *states, *[None] * 4, fusedActivationFunction=TANH, **options)
    follow(b, [y], backend)


@BACKENDS
@pytest.mark.parametrize(
    ("kind", "parts"),
    [
        ("LSTM", {}),
        ("LSTM", {"coupled": True, "peepholes": True}),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", {"peepholes": True, "projection": 7}),
    ],
)
def test_normalised_lstm(backend, kind, parts):
    b = TfliteBuilder()
    weights, states = lstm_inputs(b, 2, 5, 19, **parts)
    scales = [None if parts.get("coupled") and gate == 0 else row for gate, row in enumerate(noise(4, 19))]
    x = b.input((2, 5) if kind == "LSTM" else (2, 3, 5))
    follow(b, [b.op(kind, x, *weights, *states, *scales, fusedActivationFunction=TANH)], backend)


def test_one_step_lstm():
    b = TfliteBuilder()
    weights, states = lstm_inputs(b, 2, 5, 6, projection=4)
    follow(b, [b.op("LSTM", b.input((2, 5)), *weights, *states, fusedActivationFunction=TANH)])


def test_basic_lstm():
    b = TfliteBuilder()
    inputs = b.input((2, 5)), b.variable((2, 3)), noise(12, 8), noise(12), b.variable((2, 3))
    outputs = b.op("LSTM", *inputs, out=[b.tensor() for _ in range(4)], fusedActivationFunction=TANH, kernelType=1)
    follow(b, outputs)


def test_diagonal_lstm():
    b = TfliteBuilder()
    weights, states = lstm_inputs(b, 2, 5, 6)
    weights[4:8] = noise(4, 6)
    options = {"fusedActivationFunction": TANH, "diagonalRecurrentTensors": True}
    follow(b, [b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", b.input((2, 4, 5)), *weights, *states, **options)])


@pytest.mark.parametrize(("merged", "second"), [(True, None), (False, None), (True, "weighed"), (False, "backward")])
def test_bidirectional_lstm(merged, second):
    b = TfliteBuilder()
    (forward, forward_states), (backward, backward_states) = (lstm_inputs(b, 2, 5, 6) for _ in range(2))
    # LiteRT mixes up the states of a batch where outputs are both merged and batch-major.
    shape = (4, 2, 5) if merged else (2, 4, 5)
    auxiliary = [second and b.input(shape), *(noise(8, 6, 5) if second == "weighed" else [None] * 8)]
    inputs = b.input(shape), *forward, *backward, *forward_states, *backward_states, *auxiliary
    out = [b.tensor() for _ in range(2 - merged)]
    options = {"fusedActivationFunction": TANH, "mergeOutputs": merged, "timeMajor": merged}
    follow(b, b.op("BIDIRECTIONAL_SEQUENCE_LSTM", *inputs, out=out, **options))


@pytest.mark.parametrize(("kind", "shape"), [("RNN", (2, 5)), ("UNIDIRECTIONAL_SEQUENCE_RNN", (2, 4, 5))])
def test_rnn(kind, shape):
    b = TfliteBuilder()
    inputs = b.input(shape), noise(7, 5), noise(7, 7) / 2, noise(7), b.variable((2, 7))
    follow(b, [b.op(kind, *inputs, fusedActivationFunction=RELU)])


@pytest.mark.parametrize(("merged", "second"), [(False, None), (True, "weighed"), (True, "backward")])
def test_bidirectional_rnn(merged, second):
    # LiteRT gives the second input to the backward direction only where time is the first axis.
    b, shape = TfliteBuilder(), (4, 2, 5) if merged else (2, 4, 5)
    directions = [[noise(units, 5), noise(units, units), noise(units), b.variable((2, units))] for units in (3, 4)]
    weights = [-noise(3, 5), -noise(4, 5)] if second == "weighed" else [None, None]
    inputs = b.input(shape), *directions[0], *directions[1], second and b.input(shape), *weights
    out = [b.tensor() for _ in range(2 - merged)]
    options = {"fusedActivationFunction": TANH, "mergeOutputs": merged, "timeMajor": merged}
    follow(b, b.op("BIDIRECTIONAL_SEQUENCE_RNN", *inputs, out=out, **options))


@BACKENDS
@pytest.mark.parametrize("seed", seeds(16))
def test_int8_lstm(backend, seed):
    b, rng, batch, units = TfliteBuilder(), np.random.default_rng(seed), 3, 21
    coupled, peepholes, normalised, projected = (seed >> bit & 1 for bit in range(4))
    # LiteRT steps through its peepholes by the width of the output, so that must be the count of units.
    width, one_step = 10 if projected and not peepholes else units, seed % 5 == 0

    def integers(shape, dtype, scale):
        bound = np.iinfo(dtype).max
        return b.constant(rng.integers(-bound, bound, shape, dtype), Scale(scale * rng.uniform(0.3, 1) / bound))

    def gates(count, make, present=True):
        return [make() if present and (gate or not coupled) else None for gate in range(count)]

    hidden = Scale(rng.uniform(0.004, 0.008), rng.integers(-9, 9))
    inner = Scale(rng.uniform(0.004, 0.008), rng.integers(-9, 9)) if projected else hidden
    inputs = [
        b.input((batch, 5) if one_step else (batch, batch, 5), "int8", Scale(rng.uniform(0.01, 0.05), 7)),
        *gates(4, lambda: integers((units, 5), np.int8, 2)),
        *gates(4, lambda: integers((units, width), np.int8, 2)),
        *gates(3, lambda: integers(units, np.int16, 1), peepholes),
        *gates(4, lambda: rng.integers(-5000, 5000, units, np.int32)),
        *(
            [integers((width, units), np.int8, 1), rng.integers(-999, 999, width, np.int32)]
            if projected
            else [None] * 2
        ),
        b.variable((batch, width), "int8", hidden),
        b.variable((batch, units), "int16", Scale(2.0 ** (seed % 7 - 15))),
        *gates(4, lambda: integers(units, np.int16, 2), normalised),
    ]
    options = {"fusedActivationFunction": TANH, "cellClip": [0, 0.9, 10][seed % 3], "projClip": 0.4 * (seed % 3)}
    kind, order = ("LSTM", {}) if one_step else ("UNIDIRECTIONAL_SEQUENCE_LSTM", {"timeMajor": seed % 2})
    y = b.op(kind, *inputs, out=b.tensor((), "int8", hidden), **options, **order)
    sums = [b.tensor((0,), "int16", Scale(rng.uniform(2e-4, 9e-4))) for _ in range(4)]
    b.graph.operators[0].intermediates = [tensor.index for tensor in (*sums, b.tensor((0,), "int8", inner))]
    follow(b, [y], backend)
    if backend == "cpu" and seed in (0, 7, 14):
        check_open_sizes(b, y, "QuantizedProjectedLSTM" if projected else "QuantizedLSTM")


@BACKENDS
@pytest.mark.parametrize(("rank", "memory", "has_bias"), [(1, 4, True), (2, 19, False), (3, 1, True)])
def test_svdf(backend, rank, memory, has_bias):
    b, filters = TfliteBuilder(), 7 * rank
    weights = noise(filters, 5), noise(filters, memory), noise(7) if has_bias else None
    state = b.variable((2, filters * memory))
    follow(
        b, [b.op("SVDF", b.input((2, 5)), *weights, state, rank=rank, fusedActivationFunction=RELU * has_bias)], backend
    )


@pytest.mark.parametrize(("source", "target"), [("int16", "int8"), ("int16", "int32"), ("int8", "int16")])
def test_the_conversions_around_an_int8_svdf(source, target):
    b = TfliteBuilder()
    x = b.input((3, 37), source, Scale(0.003, 5 * (source == "int8")))
    y = b.tensor((), target, Scale(0.41, -7) if target == "int8" else Scale(0.00013))
    follow(b, [b.op("QUANTIZE", x, out=y)], "cpu")


@BACKENDS
@pytest.mark.parametrize(("rank", "memory"), [(1, 8), (2, 19), (3, 1), (1, 32)])
def test_int8_svdf(backend, rank, memory):
    b, rng, filters = TfliteBuilder(), np.random.default_rng(memory), 19 * rank
    inputs = (
        b.input((3, 5), "int8", Scale(0.031, 7)),
        b.constant(rng.integers(-127, 128, (filters, 5), np.int8), Scale(0.013)),
        b.constant(rng.integers(-3000, 3000, (filters, memory), np.int16), Scale(3.3e-4)),
        rng.integers(-(10**7), 10**7, 19, np.int32),
        b.variable((3, filters * memory), "int16", Scale(rng.uniform(2e-4, 6e-4))),
    )
    y = b.op("SVDF", *inputs, out=b.tensor((), "int8", Scale(0.11, -20)), rank=rank, fusedActivationFunction=RELU)
    follow(b, [y], backend)
    if backend == "cpu":
        check_open_sizes(b, y, "SVDF")
