"""`cpu`'s float layers against their definitions, in a guarded arena and at several thread counts."""

import math

import numpy as np
import pytest

from neurun_py import ConfigError
from neurun_py.backends import Options
from neurun_py.backends.cpu import convolution, depthwise, separable, winograd
from neurun_py.compiler.program import build_program
from neurun_py.ir import Quantization, ops
from neurun_py.kernels import budgets
from neurun_py.kernels.matmul import planning
from support.compare import assert_close
from support.ir_graphs import Net, feed_for, interpret
from support.shared import seeds
from support.shared_kernels import check_graph, check_node, node_graph, values

SAME = (1, 1, 1, 1)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def pair(rng, *choices):
    return pick(rng, *choices), pick(rng, *choices)


def depthwise_layer(net, x, size=3, **attributes):
    channels = x.shape[3]
    return net(ops.DepthwiseConv2D(**attributes), x, net.random(1, size, size, channels), net.random(channels))


@pytest.fixture
def every_layer_is_fixed(monkeypatch):
    monkeypatch.setattr(planning, "LEAST_FIXED_PIXELS", 0)
    monkeypatch.setattr(depthwise, "LEAST_FIXED_OUTPUTS", 0)


@pytest.mark.parametrize("seed", seeds(16))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    groups, depth, channels = pick(rng, 1, 1, 2, 3), pick(rng, 1, 3, 8, 17), pick(rng, 1, 5, 16, 28, 70)
    op = ops.Conv2D(
        stride=pair(rng, 1, 2, 3),
        dilation=pair(rng, 1, 1, 2),
        padding=(*pair(rng, 0, 1, 4), *pair(rng, 0, 1, 4)),
        groups=groups,
    )
    x = values(pick(rng, 1, 2), *pair(rng, 5, 6, 13, 24), groups * depth)
    weights, bias = values(groups * channels, *pair(rng, 1, 2, 3), depth), values(groups * channels)
    check_node(op, x, weights, bias, constant=pick(rng, (1, 2), (1, 2), (), (0, 2)))


@pytest.mark.parametrize(
    ("image", "window", "stride", "dilation", "padding"),
    [((1, 50), (1, 31), 1, 1, (15, 15)), ((1, 5), (1, 16), 1, 1, (15, 0)), ((14, 41), (13, 10), 2, 2, (3, 22))],
)
def test_wide_depthwise(image, window, stride, dilation, padding):
    op = ops.DepthwiseConv2D(stride=(1, stride), dilation=(1, dilation), padding=(0, window[0] // 2, *padding))
    check_node(op, values(2, *image, 20), values(1, *window, 20), values(20), constant=(1, 2))


@pytest.mark.parametrize("seed", seeds(10))
def test_depthwise(seed):
    rng = np.random.default_rng(seed)
    depth, multiplier = pick(rng, 1, 3, 8, 20, 35), pick(rng, 1, 1, 1, 2)
    op = ops.DepthwiseConv2D(
        stride=pair(rng, 1, 2), dilation=pair(rng, 1, 1, 2), padding=(*pair(rng, 0, 1, 5), *pair(rng, 0, 1, 5))
    )
    x = values(pick(rng, 1, 2), *pair(rng, 9, 10, 23), depth)
    weights = values(1, *pair(rng, 1, 3, 5), depth * multiplier)
    check_node(op, x, weights, values(depth * multiplier), constant=pick(rng, (1, 2), (1, 2), ()))


@pytest.mark.parametrize("seed", seeds(10))
def test_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    groups, depth, channels = pick(rng, 1, 1, 2), pick(rng, 2, 9), pick(rng, 1, 6, 16)
    padding = (*pair(rng, -1, 0, 0, 1), *pair(rng, -1, 0, 0, 1))
    op = ops.TransposeConv2D(stride=pair(rng, 1, 2, 2, 3), dilation=pair(rng, 1, 1, 2), padding=padding, groups=groups)
    x, weights = (
        values(pick(rng, 1, 2), *pair(rng, 3, 8), groups * depth),
        values(groups * channels, *pair(rng, 1, 2, 4), depth),
    )
    check_node(op, x, weights, values(groups * channels), constant=pick(rng, (1, 2), (1, 2), ()))


def test_merged_phases_take_a_residual():
    net = Net()
    y = net(ops.TransposeConv2D(stride=(2, 2)), net.input(2, 3, 7, 5), net.random(6, 2, 2, 5), net.random(6))
    (step,) = check_graph(net.done(net(ops.Add(), y, net.input(*y.shape))))
    assert step.method == "direct, 2 phases"


@pytest.mark.parametrize("seed", seeds(8))
def test_pooling(seed):
    rng = np.random.default_rng(seed)
    kind, padding = pick(rng, ops.MaxPool2D, ops.AveragePool2D, ops.L2Pool2D), (*pair(rng, 0, 1), *pair(rng, 0, 1))
    extra = {"counted_padding": padding} if kind is ops.AveragePool2D and seed % 2 else {}
    op = kind(window=pair(rng, 2, 3), stride=pair(rng, 1, 2), dilation=pair(rng, 1, 2), padding=padding, **extra)
    check_node(op, values(2, *pair(rng, 5, 8), pick(rng, 1, 7, 36)))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode):
    for size, coordinates in ((9, 14), "half_pixel"), ((3, 1), "align_corners"):
        check_node(ops.Resize(size=size, mode=mode, coordinates=coordinates), values(2, 5, 6, 19))


@pytest.mark.parametrize(("rows", "depth", "channels"), [(1, 70, 131), (2, 9, 3), (4, 33, 16), (23, 300, 200)])
def test_fully_connected(rows, depth, channels):
    check_node(ops.FullyConnected(), values(rows, depth), values(channels, depth), values(channels), constant=(1, 2))


@pytest.mark.parametrize("zero_point", [0, 3])
def test_hybrid_weights_count_as_their_real_values(zero_point):
    net = Net()
    quantization = Quantization(tuple(np.linspace(0.01, 0.02, 20)), (zero_point,) * 20, axis=0)
    weights = net.graph.add_constant(values(20, 2, 2, 5, dtype=np.int8), quantization=quantization)
    check_graph(net.done(net(ops.Conv2D(), net.input(1, 6, 6, 5), weights, net.random(20))))


@pytest.mark.parametrize(
    ("shape", "channels", "padding", "size"),
    [
        ((1, 30, 27, 35), 41, SAME, 4),
        ((3, 14, 14, 48), 32, (0, 2, 3, 0), 4),
        ((1, 7, 7, 192), 192, SAME, 2),
        ((1, 2, 25, 390), 121, SAME, 2),  # few tiles take the depth in spans
    ],
)
def test_winograd(shape, channels, padding, size, monkeypatch):
    monkeypatch.setattr("neurun_py.compiler.program.options_of", lambda config: Options(threads=config.threads))
    monkeypatch.setattr(winograd, "TILE_SIZES", [size])
    monkeypatch.setattr(convolution, "WINOGRAD_MARGIN", math.inf)
    net = Net()
    y = net.conv(net.input(*shape), channels, 3, padding=padding)
    (step,) = check_graph(net.done(net(ops.Add(clamp=(0, math.inf)), y, net.input(*y.shape))), tolerance=2e-5)
    assert step.method == f"Winograd F({size}x{size}, 3x3)"


def test_bf16_is_the_float32_result_of_rounded_operands(monkeypatch):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    monkeypatch.setattr("neurun_py.compiler.program.PRECISIONS", ("f32", "bf16"))
    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")
    for op, x, weights in (
        (ops.FullyConnected(), values(7, 34), values(40, 34)),
        (ops.Conv2D(stride=(2, 2), padding=SAME, groups=2), values(2, 9, 7, 68), values(64, 3, 3, 34)),
    ):
        x[0, 1] = np.nan
        bias, rounded = values(len(weights)), [array.astype(bfloat16).astype(np.float32) for array in (x, weights)]
        graph, feed = node_graph(op, x, weights, bias, constant=(1, 2))
        expected = interpret(*node_graph(op, *rounded, bias))
        assert_close(build_program(graph, {"backends": ["cpu"], "precision": "bf16"}).run(feed), expected, 1e-5)


def test_bf16_is_refused_where_the_processor_lacks_it(monkeypatch):
    monkeypatch.setattr("neurun_py.compiler.program.PRECISIONS", ("f32",))
    with pytest.raises(ConfigError, match="precision: this processor has no bf16"):
        build_program(node_graph(ops.Relu(), values(2))[0], {"precision": "bf16"})


def test_winograd_can_be_switched_off_so_that_a_nan_stays_local():
    net = Net()
    graph = net.done(net.conv(net.input(1, 16, 16, 32), 32, 3, padding=SAME))
    feed = feed_for(graph)
    feed["x0"][0, 5, 5, 0] = np.nan
    expected = interpret(graph, feed)
    assert_close(build_program(graph, {"backends": ["cpu"], "passes": {"winograd": False}}).run(feed), expected)


@pytest.mark.parametrize("seed", seeds(6))
def test_an_inverted_residual_block_is_one_step(seed, monkeypatch):
    monkeypatch.setattr(budgets, "LEAST_FUSED_EXPANSION", 0)
    monkeypatch.setattr(separable, "LEAST_BAND_PIXELS", 8)
    monkeypatch.setattr(budgets, "SEPARABLE_BAND", 1)
    rng, net = np.random.default_rng(seed), Net(seed)
    x = net.input(pick(rng, 1, 2), pick(rng, 9, 14), pick(rng, 5, 8, 16), 6)
    wide = net(ops.HardSwish(), net.conv(x, 32))
    vertical = pair(rng, 0, 1, 6)
    y = depthwise_layer(
        net, wide, stride=(pick(rng, 1, 2, 4), 1), dilation=(pick(rng, 1, 2), 1), padding=(*vertical, 1, 1)
    )
    y = net.conv(y, 16)
    (step,) = check_graph(net.done(net(ops.Add(), net.input(*y.shape), y)))
    assert step.method == "expand, depthwise, project"


def test_a_channel_pad_and_prelu_join_their_producer(every_layer_is_fixed):
    net = Net()
    x = net.input(2, 9, 12, 20)
    y = net.conv(depthwise_layer(net, x, padding=SAME), 28)
    y = net(ops.Add(), y, net(ops.Pad(pads=((0, 0), (0, 0), (0, 0), (0, 8))), x))
    assert len(check_graph(net.done(net(ops.PRelu(), y, net.random(28))))) == 1


@pytest.mark.parametrize("channels", [3, 24])
def test_a_first_layer_with_its_sizes_fixed(channels, every_layer_is_fixed):
    net = Net()
    check_graph(net.done(net.conv(net.input(2, 21, 34, 3), channels, 3, stride=(2, 2), padding=(0, 1, 0, 1))))


def test_fetching_the_next_input_ahead_touches_nothing(monkeypatch):
    monkeypatch.setattr("neurun_py.compiler.program.options_of", lambda config: Options(threads=config.threads))
    monkeypatch.setattr(budgets, "COLD_INPUT", 0)
    net = Net()
    y = net.conv(depthwise_layer(net, net.input(2, 24, 24, 32), padding=SAME), 32)
    block, dense = check_graph(net.done(net.conv(y, 32, 3, padding=SAME)), tolerance=2e-5)
    assert block.step.kernels[0].project.fetches == dense.step.kernels[0].product.fetches == "wanted"


def test_a_result_that_is_needed_elsewhere_is_not_fused_away(monkeypatch):
    monkeypatch.setattr(budgets, "LEAST_FUSED_EXPANSION", 0)
    net = Net()
    wide = net.conv(net.input(1, 8, 8, 6), 16)
    middle = depthwise_layer(net, wide, padding=SAME)
    assert len(check_graph(net.done(wide, middle, net.conv(middle, 16)))) == 3


def test_nan_and_infinity_spread_as_defined():
    net = Net()
    x = net.input(1, 8, 8, 8)
    relu = {"clamp": (0, math.inf), "padding": SAME}
    graph = net.done(net.conv(x, 16, 2, **relu), depthwise_layer(net, x, **relu), net(ops.MaxPool2D(window=(2, 2)), x))
    feed = feed_for(graph)
    feed["x0"][0, 1, 1, 2], feed["x0"][0, 6, 7, 0] = np.nan, np.inf
    check_graph(graph, feed)
