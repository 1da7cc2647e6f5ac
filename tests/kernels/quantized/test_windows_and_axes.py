"""Quantised pooling, resizing, sums and softmax against their definitions."""

import math

import numpy as np
import pytest

from neurun_py.ir import Rounding, ops
from support.compare import FAST_BACKENDS
from support.quantized_graphs import BYTE_TYPES, QuantizedNet
from support.shared import seeds
from support.shared_kernels import check_graph

on_both = pytest.mark.parametrize("backend", FAST_BACKENDS)


@on_both
@pytest.mark.parametrize("kind", [ops.MaxPool2D, ops.AveragePool2D], ids=lambda kind: kind.name)
def test_pooling(backend, kind):
    for seed in seeds(30):
        net = QuantizedNet(seed)
        image, window, attributes = net.window()
        if kind is ops.AveragePool2D:
            attributes["counted_padding"] = net.pick(ops.NO_PADDING, attributes["padding"])
        op = kind(window=window, clamp=net.pick(ops.NO_CLAMP, (3, 110)), **attributes)
        net(op, net.tensor(net.between(1, 2), *image, net.between(1, 40)))
        net.check(backend)


@on_both
@pytest.mark.parametrize("window", [(1, 2), (2, 3), (7, 7), (10, 10)])
def test_a_global_average_takes_ties_away_from_zero(backend, window):
    net = QuantizedNet()
    net(ops.AveragePool2D(window=window), net.tensor(2, *window, 333, dtype=np.int8))
    net.check(backend)


@on_both
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize(backend, mode):
    for seed in seeds(30):
        net = QuantizedNet(seed)
        op = ops.Resize(
            size=net.pair(1, 40), mode=mode, coordinates=net.pick("asymmetric", "align_corners", "half_pixel")
        )
        net(op, net.tensor(net.between(1, 2), *net.pair(1, 16), net.between(1, 40)))
        net.check(backend)


@pytest.mark.parametrize("kind", [ops.Mean, ops.ReduceSum], ids=lambda kind: kind.name)
def test_sums(kind):
    for seed in seeds(10):
        net = QuantizedNet(seed)
        x, axes = net.tensor(2, 7, 9, 35, dtype=BYTE_TYPES[0]), net.pick((1, 2), (3,), (0, 2))
        rescale = net.rescale(Rounding.DOUBLE, 1, math.prod(x.shape[axis] for axis in axes) / 10_000)
        net.apply(kind(axes=axes, keep_dims=bool(seed % 2), rescale=rescale), x)
        net.check()


def test_totals_of_32_bits_are_requantised():
    for seed in seeds(6):
        net = QuantizedNet(seed)
        op = ops.Requantize(dtype=net.pick(*BYTE_TYPES), rescale=net.rescale(Rounding.DOUBLE, 1, 1e-4))
        net.apply(op, net.input(203, dtype=np.int32))
        net.check()


@pytest.mark.parametrize("kind", [ops.Softmax, ops.LogSoftmax], ids=lambda kind: kind.name)
def test_softmax(kind):
    for seed in seeds(20):
        net = QuantizedNet(seed)
        x = net.tensor(3, net.pick(1, 2, 10, 1001, 9000), 4, scale=net.pick(None, None, 1e-7, 40))
        net.apply(kind(axis=net.pick(1, 1, 2)), x)
        net.apply(kind(axis=1), net.tensor(9, net.pick(48, 64, 197, 9000), scale=net.pick(None, None, 1e-7, 0.3, 40)))
        net.check()


@pytest.mark.parametrize("kind", [ops.ArgMax, ops.ArgMin], ids=lambda kind: kind.name)
def test_the_index_of_an_extreme_among_equals(kind):
    for seed in seeds(12):
        net = QuantizedNet(seed)
        x = net.tensor(700, net.pick(1, 2, 21, 32))
        y = net(kind(axes=(1,), last=bool(seed % 2)), x)
        few_values = net.rng.choice([0, 127, 128, 255], x.shape).astype(x.dtype)
        check_graph(net.done(y), {"x0": few_values})


def test_products_along_axes():
    for seed in seeds(20):
        net = QuantizedNet(seed)
        x = net.tensor(2, 30, 3, 2, scale=net.pick(0.02, 0.02, None))
        net.apply(ops.ReduceProd(axes=net.pick((2,), (0, 3), (1,), ())), x, scale=net.pick(0.1, 0.1, None))
        net.check()


def test_l2_normalization():
    for seed in seeds(20):
        net = QuantizedNet(seed)
        net(ops.L2Normalization(axis=1), net.tensor(net.between(1, 9), net.pick(1, 2, 40, 40_000), net.pick(1, 3)))
        net.check()
