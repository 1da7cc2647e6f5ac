"""Channels that the next layers ignore are not computed."""

import numpy as np
import pytest

import neurun_py
from neurun_py.ir import ops
from neurun_py.session import inside
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder, compiled
from support.peers import run_litert, run_onnxruntime
from support.tflite_builder import RELU, SAME, Scale, TfliteBuilder

READ = np.arange(0, 72, 4)  # 18 of 72


def widths(session, feed):
    """The output channels of each layer."""
    nodes = inside(session).program_for(feed).lowered.graph.nodes
    return [node.inputs[2].shape[0] for node in nodes if isinstance(node.op, ops.Convolution | ops.FullyConnected)]


def ignoring(weights, axis, factor=0.0):
    shape = [-1 if number == axis else 1 for number in range(weights.ndim)]
    return (weights * np.where(np.isin(np.arange(72), READ), 1, factor).reshape(shape)).astype(weights.dtype)


def block(b, x, before=1.0, after=0.0, activation="Relu"):
    wide = b.node(activation, b.Conv(x, ignoring(b.noise(72, 8, 1, 1), 0, before), b.noise(72)))
    wide = b.node(activation, b.Conv(wide, b.noise(72, 1, 3, 3), b.noise(72), group=72, pads=[1] * 4))
    return wide, b.Conv(wide, ignoring(b.noise(10, 72, 3, 3), 1, after), b.noise(10))


@pytest.mark.parametrize("backend", ["cpu", "acl_like"])
@pytest.mark.parametrize(
    ("before", "after", "width"),
    [
        (1, 0, 32),
        (1e-30, 1e-30, 32),
        (1, 1e-30, 72),  # an input of 1e30 would come through
        (1e-30, 1, 72),
    ],
)
def test_a_float_block_keeps_what_any_input_could_bring_out(before, after, width, backend):
    b = OnnxBuilder()
    _, y = block(b, b.input((2, 8, 6, 7), declared=["n", 8, "h", "w"]), before, after)
    assert widths(b.check(y, config=compiled(backend)), b.feed) == [width, width, 10]


def test_all_readers_count_and_means_and_reshapes_are_passed():
    b = OnnxBuilder()
    wide, y = block(b, b.input((2, 8, 6, 7)), activation="HardSwish")
    weights = np.zeros((72, 3), np.float32)
    weights[1:60:4] = b.noise(15, 3)
    other = b.MatMul(b.Flatten(b.GlobalAveragePool(wide)), weights)
    assert sorted(widths(b.check(y, other, config=compiled()), b.feed)) == [3, 10, 48, 48]


@pytest.mark.parametrize("see", [lambda b, x: x, lambda b, x: b.Softmax(x, axis=1), lambda b, x: b.ReduceMean(x)])
def test_channels_that_something_else_sees_stay(see):
    b = OnnxBuilder()
    wide, y = block(b, b.input((1, 8, 6, 7)))
    assert widths(b.check(y, see(b, wide), config=compiled()), b.feed) == [72, 72, 10]


def test_channels_that_only_dropped_ones_read_go_too():
    b = OnnxBuilder()
    second = b.noise(72, 72)
    second[:, READ] = ignoring(second[:, READ], 0)
    second[:, 1::4] = 0  # these fill the vectors
    x = b.Relu(b.MatMul(b.input((5, 8)), b.noise(8, 72)))
    y = b.MatMul(b.Relu(b.MatMul(x, second)), ignoring(b.noise(72, 4), 0))
    assert widths(b.check(y, config=compiled()), b.feed) == [32, 32, 4]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spreads_as_before(bad):
    b = OnnxBuilder()
    x, first, second = b.noise(3, 8), b.noise(8, 72), b.noise(72, 4)
    x[1, 2], first[:, 70], second[32:] = bad, 0, 0
    y = b.MatMul(b.Clip(b.MatMul(b.input(x), first), 0.0, 6.0), second)
    session = b.load(y, config=compiled())
    assert widths(session, b.feed) == [48, 4]
    with np.errstate(invalid="ignore"):
        assert_close(session.run(b.feed)[y], np.clip(x @ first, 0, 6) @ second)
    assert_close(session.run(b.feed)[y][::2], run_onnxruntime(b.model(y), b.feed)[y][::2])


@pytest.mark.parametrize("backend", ["cpu", "acl_like", "reference"])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantised_block_stays_to_the_bit(dtype, backend):
    builder, rng, zero = TfliteBuilder(), np.random.default_rng(0), 0 if dtype == "int8" else 121
    scale = Scale(0.05, zero - 7)

    def layer(kind, x, shape, axis, unread=False):
        levels, channels = rng.integers(-99, 99, shape), shape[axis]
        levels = ignoring(levels, 3) if unread else levels
        steps = rng.uniform(0.002, 0.004, channels if dtype == "int8" else 1)
        weights = builder.constant((levels + zero).astype(dtype), Scale(steps, [zero] * len(steps), axis))
        bias = builder.constant(rng.integers(-999, 999, channels, np.int32), Scale(0.05 * steps, [0] * len(steps)))
        options = {"strideH": 1, "strideW": 1, "padding": SAME, "fusedActivationFunction": RELU}
        return builder.op(kind, x, weights, bias, out=builder.tensor((1, 6, 7, channels), dtype, scale), **options)

    x = layer("CONV_2D", builder.input((1, 6, 7, 8), dtype, scale, "x"), (72, 1, 1, 8), 0)
    x = layer("DEPTHWISE_CONV_2D", x, (1, 3, 3, 72), 3)
    model = builder.finish(layer("CONV_2D", x, (10, 1, 1, 72), 0, unread=True))
    feed = {"x": rng.integers(0, 256, (1, 6, 7, 8)).astype(dtype)}
    session, expected = neurun_py.load(model, compiled(backend)), run_litert(model, feed)
    assert widths(session, feed) == [32, 32, 10]
    assert_equal(session.run(feed), expected)
    assert len(np.unique(*expected.values())) > 20
