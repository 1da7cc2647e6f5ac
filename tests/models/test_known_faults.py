"""Kinds of fault that other runtimes have shipped, on every backend and mixed."""

import numpy as np
import pytest

import neurun_py
from support.compare import assert_close
from support.peers import random_feed, run_litert
from support.tflite_builder import SAME, VALID, Scale, TfliteBuilder

UNIT_STRIDE = {"strideH": 1, "strideW": 1}
PADS = [[0, 0], [1, 1], [1, 1], [0, 0]]


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def dilation(b):
    options = {"padding": SAME, "dilationHFactor": 2, "dilationWFactor": 3, **UNIT_STRIDE}
    x = b.op("CONV_2D", b.input((1, 9, 11, 3)), noise(4, 3, 3, 3), noise(4), **options)
    return [b.op("DEPTHWISE_CONV_2D", x, noise(1, 3, 3, 4), noise(4), depthMultiplier=1, **options)]


def resizes(b, kind, side, size):
    x = b.input((1, side, side, 2))
    modes = ((False, False), (True, False), (False, True))
    return [b.op(kind, x, size, alignCorners=aligned, halfPixelCenters=centred) for aligned, centred in modes]


def bilinear_corners_and_centres(b):
    return resizes(b, "RESIZE_BILINEAR", 5, [12, 3])


def nearest_from_26_to_64(b):
    return resizes(b, "RESIZE_NEAREST_NEIGHBOR", 26, [64, 64])


def pooled(b, kind, x):
    return [b.op(kind, b.op("PAD", x, PADS), padding=VALID, filterHeight=3, filterWidth=3, **UNIT_STRIDE)]


def zero_pad_before_a_max_pool_of_negatives(b):
    return pooled(b, "MAX_POOL_2D", b.op("SUB", b.input((1, 5, 5, 3)), 2.0))


def zero_pad_counts_in_an_average(b):
    return pooled(b, "AVERAGE_POOL_2D", b.input((1, 5, 5, 3)))


def int8_mean_then_rsqrt(b):
    x = b.op("ABS", b.input((4, 6, 7, 8), "int8", Scale(0.03, 3)), out=b.tensor((), "int8", Scale(0.015, -128)))
    mean = b.op("MEAN", x, [1, 2], out=b.tensor((), "int8", Scale(0.011, -128)), keepDims=True)
    return [mean, b.op("RSQRT", mean, out=b.tensor((), "int8", Scale(0.004, -128)))]


def the_same_layer_twice(b):
    """A quarter of every int8 value, as a convolution, which rounds twice, and fully connected, which rounds once."""
    x = b.input((1, 64, 64, 1), "int8", Scale(1))
    one, bias = np.ones((1, 1, 1, 1), np.int8), b.constant([0], Scale(0.25))
    return [
        b.op("CONV_2D", x, b.constant(one, Scale(0.25)), bias, **UNIT_STRIDE),
        b.op("FULLY_CONNECTED", x, b.constant(one[0, 0], Scale(0.25)), bias, keepNumDims=True),
    ]


@pytest.mark.parametrize(
    "config",
    [
        {"backends": ["cpu"]},
        {"backends": ["acl_like"]},
        {"backends": ["reference"]},
        {"backends": ["cpu"], "nodes": {1: "acl_like"}},
        {"backends": ["acl_like"], "nodes": {1: "cpu"}},
    ],
    ids=["cpu", "acl_like", "reference", "mostly cpu", "mostly acl_like"],
)
@pytest.mark.parametrize(
    "build",
    [
        dilation,
        bilinear_corners_and_centres,
        nearest_from_26_to_64,
        zero_pad_before_a_max_pool_of_negatives,
        zero_pad_counts_in_an_average,
        int8_mean_then_rsqrt,
        the_same_layer_twice,
    ],
)
def test_equals_litert(build, config):
    builder = TfliteBuilder()
    model = builder.finish(*build(builder))
    session = neurun_py.load(model, config)
    feed = random_feed(session.inputs)
    assert_close(session.run(feed), run_litert(model, feed))


def test_convolution_rounds_twice_and_fully_connected_once():
    builder = TfliteBuilder()
    session = neurun_py.load(builder.finish(*the_same_layer_twice(builder)))
    results = session.run(np.resize(np.array([1, 2, 5, -1, -2, -6], np.int8), (1, 64, 64, 1))).values()
    assert [result.ravel()[:6].tolist() for result in results] == [[1, 1, 2, 0, -1, -2], [0, 1, 1, 0, -1, -2]]
