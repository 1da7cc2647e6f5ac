"""Each quantised rule in one plan for open sizes, against the definitions at each size."""

import itertools

import numpy as np
import pytest

from neurun_py.backends import Options
from neurun_py.compiler.symbols import Symbols, sizes_at
from neurun_py.frontends.tflite.scaling import summation_rescale
from neurun_py.ir import Rounding, TensorSpec, ops
from neurun_py.simd import LANES
from support.compare import FAST_BACKENDS, assert_equal
from support.ir_graphs import feed_for, interpret
from support.open_shapes import with_typical_sizes
from support.quantized_graphs import BYTE_TYPES, QuantizedNet
from support.shared import seeds
from support.shared_kernels import guarded_program

# Batch, height and width. A large one comes first, to leave stale values behind.
SIZES = [(3, 41, 70), (2, 16, 16), (5, 17, 33), (2, 64, 19), (17, 17, 17)]


def convolution(net, batch, height, width):
    kind, (_, window, attributes) = net.pick(ops.Conv2D, ops.DepthwiseConv2D, ops.TransposeConv2D), net.window()
    depth, channels, centred = net.between(1, 40), net.between(1, 70), net.pick(True, False)
    if net.pick(True, False):
        window, attributes = (3, 3), {"padding": (1, 1, 1, 1)}
    if kind is ops.DepthwiseConv2D:
        depth, weights = channels, net.weights((1, *window, channels), 3, centred)
    else:
        weights = net.weights((channels, *window, depth), 0, centred)
    net.product(kind, net.tensor(batch, height, width, depth), weights, channels, **attributes)


def residual(net, batch, height, width):
    channels = net.pick(8, 40, 200)
    x, weights = net.tensor(batch, height, width, channels), net.weights((channels, 1, 1, channels), 0, True)
    y = net.product(ops.Conv2D, x, weights, channels)
    net.arithmetic(ops.Add, y, net.tensor(*y.shape, dtype=y.dtype, scale=y.quantization.scale * 0.7))


def pooling(net, batch, height, width):
    _, window, attributes = net.window()
    op = net.pick(ops.MaxPool2D, ops.AveragePool2D)(window=window, **attributes)
    x = net.tensor(batch, height, width, net.between(1, 40))
    net(op, x)
    net(ops.AveragePool2D(window=(height, width)), x)


def resize(net, batch, height, width):
    size = net.pick((2 * height, 2 * width), (height // 2, width + 3), (7, 30))
    coordinates = net.pick("asymmetric", "align_corners", "half_pixel")
    op = ops.Resize(size=size, mode=net.pick("nearest", "linear"), coordinates=coordinates)
    net(op, net.tensor(batch, height, width, net.between(1, 20)))


def matrices(net, batch, rows, length):
    depth, columns = net.pick((length, 24), (24, length), (length, rows))
    flags = {"transpose_lhs": net.pick(False, True), "transpose_rhs": net.pick(False, True)}
    lhs = net.tensor(batch, 2, *(rows, depth)[:: -1 if flags["transpose_lhs"] else 1])
    rhs = net.tensor(
        *net.pick((batch, 2), (2,), (batch, 1), ()), *(depth, columns)[:: -1 if flags["transpose_rhs"] else 1]
    )
    net.apply(ops.BatchMatMul(rescale=net.rescale(Rounding.DOUBLE, 1, 24), **flags), lhs, rhs, dtype=lhs.dtype)


def along_axes(net, batch, height, width):
    x = net.tensor(batch, height, width, dtype=BYTE_TYPES[0], scale=0.02)
    axis = net.between(0, 2)
    net.apply(net.pick(ops.Softmax, ops.LogSoftmax)(axis=axis), x)
    net.apply(ops.ReduceSum(axes=(axis,), rescale=net.rescale(Rounding.DOUBLE, 1, 0.003)), x)
    mean = summation_rescale(x, x.type, x.shape[axis])
    net(ops.Mean(axes=(axis,), rescale=mean), x)
    net.apply(ops.ReduceProd(axes=(0,)), x, scale=0.1)
    net(ops.L2Normalization(axis=axis), x)
    net(ops.ArgMax(axes=(axis,)), x)


def broadcasts(net, batch, height, width):
    x = net.tensor(batch, height, width)
    other = net.tensor(*net.pick((batch, 1, width), (height, 1), (width,)), dtype=x.dtype)
    net.arithmetic(
        net.pick(ops.Add, ops.Mul, ops.SquaredDifference), x, other, net.pick(Rounding.DOUBLE, Rounding.SINGLE)
    )


def dynamic_quantization(net, batch, height, width):
    for result in net(ops.DynamicQuantize(), net.input(batch, height, width)):
        net(ops.Cast(dtype=np.dtype(np.float32)), result)


def graph_of(layers, seed, sizes):
    net = QuantizedNet(seed)
    layers(net, *sizes)
    return net.done(*[y for node in net.graph.nodes for y in node.outputs if not y.consumers])


def check_open(layers, seed, backend, margins=(0, 0, 0)):
    """The graph's sizes are open ones less the `margins`."""

    def placeholder(sizes):
        return {"x": np.broadcast_to(np.uint8(0), np.add(sizes, margins))}

    symbols = Symbols({"x": TensorSpec("x", ("b", "h", "w"), np.dtype(np.uint8))}, placeholder(SIZES[0]), exact=False)
    graph = graph_of(
        layers, seed, [size - less for size, less in zip(symbols.binding.shapes["x"], margins, strict=True)]
    )
    graph.trace = symbols.trace
    graph.settle()
    program = guarded_program(graph, backend)
    for sizes in SIZES:
        fixed = graph_of(layers, seed, sizes)
        feed, values = feed_for(fixed), sizes_at(symbols.trace.inputs, placeholder(sizes))
        assert program.plan.range.holds(values)
        assert_equal(program.run(feed, values), interpret(fixed, feed))
    return program.plan.steps


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("layers", [convolution, residual, pooling, resize])
def test_images(layers, backend):
    for seed in seeds(4 if layers is convolution else 2):
        check_open(layers, seed, backend)


@pytest.mark.parametrize("layers", [matrices, along_axes, broadcasts, dynamic_quantization])
def test_the_rest(layers):
    for seed in seeds(3 if layers is matrices else 1):
        check_open(layers, seed, "cpu")


@pytest.mark.parametrize("typical_sizes", ["usual", "absurd"])
@pytest.mark.parametrize(
    ("layers", "backend"),
    [
        *itertools.product([convolution, residual, pooling, resize], FAST_BACKENDS),
        *itertools.product([matrices, along_axes, broadcasts, dynamic_quantization], ["cpu"]),
    ],
)
def test_crops_beyond_the_typical_sizes(layers, backend, typical_sizes):
    for seed in seeds(1):
        with with_typical_sizes(typical_sizes, seed):
            check_open(layers, seed, backend, margins=(30, 400, 700))


def test_winograd(monkeypatch):
    monkeypatch.setattr("neurun_py.compiler.program.options_of", lambda config: Options(threads=config.threads))
    monkeypatch.setattr("neurun_py.backends.cpu.quantized.winograd.MARGIN", np.inf)

    def layers(net, batch, height, width):
        depth, channels = net.pick(8, 61), net.pick(4, 6) * LANES - net.pick(0, 3)
        x, weights = net.tensor(batch, height, width, depth), net.weights((channels, 3, 3, depth), 0, centred=False)
        net.product(ops.Conv2D, x, weights, channels, padding=(*net.pair(0, 2), *net.pair(0, 2)))

    for seed in seeds(2):
        assert "Winograd" in check_open(layers, seed, "cpu")[0].method
