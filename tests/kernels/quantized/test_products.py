"""Quantised convolutions and matrix products against their definitions."""

import numpy as np
import pytest

from neurun_py.backends import Options
from neurun_py.errors import UnsupportedError
from neurun_py.ir import Quantization, Rescale, Rounding, TensorType, ops
from neurun_py.simd import LANES
from neurun_py.simd.integer import SATURATING
from support.compare import FAST_BACKENDS
from support.quantized_graphs import QuantizedNet, permutes_as_copies
from support.shared import seeds
from support.shared_kernels import guarded_program

on_both = pytest.mark.parametrize("backend", FAST_BACKENDS)


@on_both
@pytest.mark.parametrize("pointwise", [False, True])
def test_convolutions(backend, pointwise):
    for seed in seeds(30):
        net = QuantizedNet(seed)
        sizes = net.pick(1, 3, net.between(1, 40)), net.between(1, 50), net.pick(1, 1, 1, 2, 3)
        net.convolution(ops.Conv2D, *sizes, centred=seed % 2, pointwise=pointwise)
        net.check(backend)


@on_both
def test_depthwise_convolutions(backend):
    for seed in seeds(50):
        net = QuantizedNet(seed)
        multiplier, channels = net.pick(1, 1, 1, 1, 2, 9), net.pick(8, 16, *net.pair(1, 70))
        net.convolution(ops.DepthwiseConv2D, 1, multiplier, channels, centred=seed % 2, pointwise=seed % 13 == 0)
        net.check(backend)


@pytest.mark.parametrize(("window", "stride"), [((3, 3), 1), ((3, 3), 2), ((5, 5), 1), ((5, 5), 2), ((2, 4), 1)])
def test_depthwise_convolutions_with_the_usual_windows(window, stride):
    for seed in seeds(10):
        net = QuantizedNet(seed)
        gap, channels = net.pick(1, 1, 2, 7) if stride == 1 else 1, net.pick(LANES, 2 * LANES, net.between(17, 80))
        padding = net.pick(ops.NO_PADDING, (0, 1, 0, 1), (*net.pair(0, 8), *net.pair(0, 8)))
        reach = [(window[a] - 1) * gap + 1 - sum(padding[2 * a : 2 * a + 2]) for a in (0, 1)]
        x = net.tensor(net.pick(1, 2), *[max(extent, 1) + net.between(0, 9) for extent in reach], channels)
        attributes = {"stride": (stride, stride), "dilation": (gap, gap), "padding": padding}
        net.product(ops.DepthwiseConv2D, x, net.weights((1, *window, channels), 3, seed % 2), channels, **attributes)
        net.check("cpu")


def test_depthwise_convolutions_over_the_whole_image():
    for seed in seeds(12):
        net = QuantizedNet(seed)
        window, channels = net.pair(1, 6), net.between(2, 70)
        x, weights = net.tensor(net.pick(1, 3), *window, channels), net.weights((1, *window, channels), 3, seed % 2)
        net.product(ops.DepthwiseConv2D, x, weights, channels)
        net.check("cpu")


@on_both
def test_transposed_convolutions(backend):
    for seed in seeds(25):
        net = QuantizedNet(seed)
        net.convolution(ops.TransposeConv2D, *net.pair(1, 20), net.pick(1, 1, 3), centred=seed % 2)
        net.check(backend)


@on_both
@pytest.mark.parametrize("rectified", [False, True])
@pytest.mark.parametrize("rounding", [*Rounding, None])
def test_every_rounding(backend, rounding, rectified):
    for seed in seeds(6):
        net = QuantizedNet(seed)
        x, weights = net.tensor(1, 12, 16, 3), net.weights((12 * LANES, 1, 1, 3), 0, centred=True)
        net.product(ops.Conv2D, x, weights, 12 * LANES, rounding, rectified)
        net.check(backend)


@on_both
@pytest.mark.parametrize("rounding", [Rounding.DOUBLE, Rounding.SINGLE])
@pytest.mark.parametrize(
    ("zero", "clamp"), [(-128, ops.NO_CLAMP), (127, ops.NO_CLAMP), (3, ops.NO_CLAMP), (3, (3, 99))]
)
@pytest.mark.parametrize("most_shift", [13, 22])
def test_totals_on_either_side_of_a_step(backend, rounding, zero, clamp, most_shift):
    """Each channel's multiplier is the last, or the first, that takes its bias to some level."""
    net, count = QuantizedNet(), 4096
    right, level = net.rng.integers(1, most_shift + 1, count), net.rng.integers(-128, 128, count) - zero
    nudge = np.where(level > 0, 1 << 30, -(1 << 30)) * (rounding == Rounding.DOUBLE)
    edge = ((2 * level - 1) << 30 + right) - nudge
    totals = (edge / net.rng.uniform(1.2, 1.7, count) / 2**30).astype(np.int64)
    totals[:4] = 1 << 23, -(1 << 23), (1 << 31) - 200, 200 - (1 << 31)
    factors = (edge // np.where(totals, totals, 1) + net.rng.integers(0, 2, count)).clip(1 << 30, (1 << 31) - 1)
    rescale = Rescale(tuple(factors.tolist()), tuple((-right).tolist()), rounding)
    x = net.graph.add_constant(
        np.arange(-2, 2, dtype=np.int8).reshape(1, 2, 2, 1), quantization=Quantization((1.0,), (0,))
    )
    op = ops.Conv2D(rescale=rescale, clamp=clamp)
    y = net(op, x, np.ones((count, 1, 1, 1), np.int8), totals.astype(np.int32))
    y.type = net.type(y.shape, np.int8, zero_point=zero)
    net.check(backend)


@on_both
@pytest.mark.parametrize("value", [-128, 127])
def test_the_largest_products_do_not_saturate(backend, value):
    net = QuantizedNet()
    x = net.tensor(1, 12, 16, 64, dtype=np.uint8, zero_point=0)
    weights, bias = np.full((12 * LANES, 1, 1, 64), value, np.int8), np.zeros(12 * LANES, np.int32)
    graph = net.done(net(ops.Conv2D(), x, weights, bias))
    with permutes_as_copies():
        (y,) = guarded_program(graph, backend).run({"x0": np.full(x.shape, 255, np.uint8)}).values()
    assert (y == 64 * 255 * value).all()


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(("spread", "depth"), [(8, 8), (27, 4)])
def test_small_weights_with_outliers_are_exact_on_the_largest_inputs(spread, depth, rows):
    net, rng, shape = QuantizedNet(), np.random.default_rng(0), (4 * LANES, 403)
    centred = rng.normal(0, spread, shape).round().clip(-100, 100).astype(int)
    for channel, values in enumerate([[155] * 8, [-100] * 8, [128, 0], [64, 64], [32, 32, 0, 0, 32, 33], [-65, -64]]):
        centred[5 * channel % shape[0], 16 * channel :][: len(values)] = values
    weights = net.graph.add_constant((centred + 100).astype(np.uint8), quantization=Quantization((1.0,), (100,)))
    x = net.tensor(rows, shape[1], dtype=np.uint8, zero_point=0)
    program = guarded_program(net.done(net(ops.FullyConnected(), x, weights, np.zeros(shape[0], np.int32))), "cpu")
    if SATURATING:
        assert program.plan.steps[0].step.kernels[0].tiles.dot.depth == depth
    for inputs in (np.full(x.shape, 255), rng.choice([0, 255], x.shape), rng.integers(0, 256, x.shape)):
        (y,) = program.run({"x0": inputs.astype(np.uint8)}).values()
        np.testing.assert_array_equal(y, inputs @ centred.T)


def test_convolutions_with_small_weights():
    for seed in seeds(6):
        net = QuantizedNet(seed)
        (image, window, attributes), groups = net.window(), net.pick(1, 2)
        values = net.rng.laplace(0, net.pick(5, 12), (groups * net.pick(5, 21), *window, 45)).clip(-128, 127)
        weights = net.graph.add_constant(values.astype(np.int8), quantization=Quantization((1.0,), (0,)))
        net.product(ops.Conv2D, net.tensor(2, *image, 45 * groups), weights, len(values), groups=groups, **attributes)
        net.check("cpu")


@on_both
def test_layers_of_many_bands(backend):
    net = QuantizedNet()
    x = net.tensor(2, 61, 53, 24)
    net.product(ops.Conv2D, x, net.weights((16, 3, 3, 24), 0, True), 16, padding=(1, 1, 1, 1))
    net.product(ops.Conv2D, x, net.weights((32, 1, 1, 24), 0, True), 32)
    net.product(ops.DepthwiseConv2D, x, net.weights((1, 5, 5, 24), 3, True), 24, stride=(2, 2), padding=(2, 2, 2, 2))
    net.check(backend)


@pytest.mark.parametrize("constant", [True, False])
def test_fully_connected(constant):
    for seed in seeds(12):
        net = QuantizedNet(seed)
        depth, channels = net.between(1, 90), 12 * LANES - net.between(0, 3)
        x = net.tensor(*net.pick((), (1,), (2, 12)), depth)
        net.product(ops.FullyConnected, x, net.weights((channels, depth), 0, True, constant), channels)
        net.check()


def test_batch_matmul():
    for seed in seeds(24):
        net = QuantizedNet(seed)
        rows, depth = net.pick((32, 33), (47, 64))
        columns, flags = net.between(2 * LANES - 3, 2 * LANES), (seed % 2 == 1, seed % 4 > 1)
        left, right = net.pick(((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2,), (2,)))
        x = net.tensor(*left, *(rows, depth)[:: -1 if flags[0] else 1])
        shape = (*right, *(depth, columns)[:: -1 if flags[1] else 1])
        weights = net.weights(shape, -2 if flags[1] else -1, centred=False, constant=seed % 3 == 0)
        net.product(ops.BatchMatMul, x, weights, columns, transpose_lhs=flags[0], transpose_rhs=flags[1])
        net.check()


@pytest.mark.parametrize("kind", [ops.Conv2D, ops.DepthwiseConv2D, ops.TransposeConv2D])
def test_dynamic_weights_run_on_cpu_and_are_refused_by_acl_like(kind):
    def net_of(seed):
        net = QuantizedNet(seed)
        net.convolution(kind, 1 if kind is ops.DepthwiseConv2D else 5, 3, 2, centred=False, constant=False)
        return net

    for seed in seeds(4):
        net_of(seed).check()
    with pytest.raises(UnsupportedError, match="no dynamic weights"):
        net_of(0).check("acl_like")


@on_both
@pytest.mark.parametrize("shape", [(2, 12, 16, 4 * LANES), (1, 3, 4, 48 * LANES)])
def test_a_residual_sum_and_a_table_share_the_step_of_their_producer(backend, shape):
    net = QuantizedNet(1)
    x, channels = net.tensor(*shape, dtype=np.int8, scale=0.07, zero_point=3), shape[3]

    def convolved(source):
        y = net.product(ops.Conv2D, source, net.weights((channels, 1, 1, channels), 0, True), channels)
        y.type = TensorType(shape, x.dtype, Quantization((0.05,), (-7,)))
        y.producer.op = ops.Conv2D(rescale=y.producer.op.rescale)
        return y

    inputs = Rescale.from_scales([0.5]), Rescale.from_scales([0.05 / 0.14])
    add = ops.Add(left_shift=20, input_rescales=inputs, rescale=Rescale.from_scales([0.14 / 0.0913 / 2**20]))
    total = net.apply(add, x, convolved(x), scale=0.0913, zero_point=-5)
    net.apply(ops.Tanh(), net.apply(ops.HardSwish(), convolved(total), scale=0.03), scale=1 / 128, zero_point=0)
    steps = net.check(backend)
    fused = [[node.op.name for node in step.group.nodes] for step in steps if len(step.group.nodes) > 1]
    assert fused == [["Conv2D", "Add"], ["Conv2D", "HardSwish", "Tanh"]]


@on_both
@pytest.mark.parametrize(
    ("kind", "attributes", "cause"),
    [
        (ops.Conv2D, {"dilation": (9000, 9000), "padding": (9000,) * 4}, "padding or dilation"),
        (ops.TransposeConv2D, {"stride": (100, 100)}, "stride"),
    ],
)
def test_windows_out_of_all_proportion_are_refused(backend, kind, attributes, cause):
    net = QuantizedNet()
    net.product(kind, net.tensor(1, 2, 2, 1), net.weights((1, 3, 3, 1), 0, True), 1, **attributes)
    with pytest.raises(UnsupportedError, match=cause):
        net.check(backend)


@pytest.fixture(params=[2, 4])
def winograd_size(request, monkeypatch):
    monkeypatch.setattr("neurun_py.compiler.program.options_of", lambda config: Options(threads=config.threads))
    monkeypatch.setattr("neurun_py.backends.cpu.quantized.winograd.MARGIN", np.inf)
    monkeypatch.setattr("neurun_py.backends.cpu.quantized.winograd.SIZES", [request.param])
    return request.param


def test_winograd_is_exact(winograd_size):
    for seed in seeds(12):
        net = QuantizedNet(seed)
        depth, channels = net.pick(5, 32, 61, 96), net.pick(3, 4, 6) * LANES - net.pick(0, 3)
        x = net.tensor(net.between(1, 2), *net.pair(3, 40), depth)
        weights = net.weights((channels, 3, 3, depth), 0, centred=False)
        net.product(ops.Conv2D, x, weights, channels, padding=(*net.pair(0, 2), *net.pair(0, 2)))
        assert f"Winograd F({winograd_size}x" in net.check()[0].method


@pytest.mark.parametrize("beyond", [0, 1])
@pytest.mark.parametrize("weight", [-255, 255])
def test_winograd_stops_where_its_totals_could_overflow(winograd_size, weight, beyond):
    net, depth = QuantizedNet(), {2: 917, 4: 57}[winograd_size] + beyond
    x = net.tensor(1, 10, 10, depth, dtype=np.uint8, zero_point=0)
    stored = np.full((2 * LANES, 3, 3, depth), max(weight, 0), np.uint8)
    weights = net.graph.add_constant(stored, "", Quantization((1.0,), (max(-weight, 0),)))
    program = guarded_program(net.done(net(ops.Conv2D(), x, weights, np.zeros(2 * LANES, np.int32))))
    (y,) = program.run({"x0": np.full(x.shape, 255, np.uint8)}).values()
    assert (y == 9 * depth * 255 * weight).all()
    assert ("Winograd" in program.plan.steps[0].method) == (not beyond)


def test_winograd_takes_the_inputs_that_its_transform_enlarges_most(winograd_size):
    net, signs = QuantizedNet(), np.array([1, 1, -1, -1, 1, 1])
    x = net.tensor(2, 6, 6, 8, dtype=np.uint8, zero_point=0)
    weights = net.graph.add_constant(np.zeros((2 * LANES, 3, 3, 8), np.uint8), "", Quantization((1.0,), (255,)))
    program = guarded_program(net.done(net(ops.Conv2D(), x, weights, np.zeros(2 * LANES, np.int32))))
    images = 255 * (np.multiply.outer([1, -1], np.outer(signs, signs)) > 0)
    (y,) = program.run({"x0": images[..., None].repeat(8, 3).astype(np.uint8)}).values()
    sums = np.lib.stride_tricks.sliding_window_view(images, (3, 3), (1, 2)).sum((3, 4))
    assert "Winograd" in program.plan.steps[0].method
    assert (y == -255 * 8 * sums[..., None]).all()


@pytest.mark.parametrize("vectors", range(1, 9))
def test_a_single_row_writes_only_its_own_channels(vectors):
    """Its tile may be wider than a register of bytes, and end within the second."""
    net, channels = QuantizedNet(vectors), vectors * LANES
    net.product(ops.FullyConnected, net.tensor(1, 200), net.weights((channels, 200), 0, True), channels)
    net.check()
