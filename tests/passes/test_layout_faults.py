"""Layout faults that other runtimes shipped, on the real backends, against ONNX Runtime without its optimiser."""

import numpy as np
import pytest

from support.onnx_builder import OnnxBuilder

TO_NCHW, TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def conv(b, x, channels):
    return b.Conv(x, b.noise(channels, channels, 1, 1))


def broadcast_across_ranks(b):
    return [b.Add(b.input((1, 2, 3, 4)), b.input((3, 4))), b.Add(conv(b, b.input((1, 2, 3, 4)), 2), b.noise(3, 4))]


def argmax(b):
    x = conv(b, b.input((2, 4, 4, 4)), 4)
    return [b.ArgMax(x, axis=axis, keepdims=0) for axis in (1, 2)]


def depthwise_weights_that_are_not_constant(b):
    return [b.Conv(b.input((1, 3, 5, 5)), b.Neg(b.input((3, 1, 3, 3))), group=3)]


def convolution_pooling_fully_connected(b):
    pooled = b.MaxPool(conv(b, b.input((1, 4, 8, 8)), 4), kernel_shape=[2, 2], strides=[2, 2])
    return [b.Gemm(b.Flatten(pooled), b.noise(64, 5))]


def reshape_of_equal_dimensions(b):
    return [b.Reshape(conv(b, b.input((1, 20, 20, 20)), 20), [1, 400, 20])]


def transpose_with_dimensions_of_one(b):
    return [b.Transpose(b.input((2, 2, 1, 1)), perm=TO_NHWC), b.Transpose(b.input((2, 2, 1, 1)), perm=[1, 2, 3, 0])]


def identity_transpose_before_gemm(b):
    return [b.Gemm(b.Transpose(b.input((4, 4)), perm=[0, 1]), b.Transpose(b.input((4, 4)), perm=[0, 1]))]


def transposes_around_a_nearest_resize(b):
    x = b.Resize(b.Transpose(b.input((1, 4, 4, 4)), perm=TO_NCHW), None, [1.0, 1.0, 2.0, 1.5], mode="nearest")
    return [b.Transpose(x, perm=TO_NHWC)]


def output_that_is_also_an_input_to_a_node(b):
    x = conv(b, b.input((1, 4, 4, 4)), 4)
    return [x, conv(b, b.Relu(x), 4)]


def input_that_is_an_output(b):
    x = b.input((1, 4, 4, 4))
    return [b.Identity(x), conv(b, x, 4), b.Transpose(b.Transpose(x, perm=TO_NHWC), perm=TO_NCHW)]


def operand_used_twice(b):
    x = conv(b, b.input((4, 4, 1, 1)), 4)
    y = conv(b, b.input((1, 4, 4, 4)), 4)
    return [b.Conv(x, x), b.Concat(y, b.Mul(y, y), y, axis=1)]


def zero_pad_before_a_max_pool_over_negative_values(b):
    x = b.input(-1 - np.abs(b.noise(1, 4, 4, 4)))
    return [b.MaxPool(b.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]), kernel_shape=[2, 2], strides=[2, 2])]


def pad_before_an_average_pool(b):
    x = b.Pad(b.input((1, 4, 4, 4)), [0, 0, 1, 1, 0, 0, 1, 1])
    return [b.AveragePool(x, kernel_shape=[3, 3], pads=[1, 1, 1, 1])]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "case",
    [
        broadcast_across_ranks,
        argmax,
        depthwise_weights_that_are_not_constant,
        convolution_pooling_fully_connected,
        reshape_of_equal_dimensions,
        transpose_with_dimensions_of_one,
        identity_transpose_before_gemm,
        transposes_around_a_nearest_resize,
        output_that_is_also_an_input_to_a_node,
        input_that_is_an_output,
        operand_used_twice,
        zero_pad_before_a_max_pool_over_negative_values,
        pad_before_an_average_pool,
    ],
)
def test_on_every_backend_and_mixed(case, optimize):
    builder = OnnxBuilder()
    outputs = case(builder)
    alone = [{"backends": [backend]} for backend in ("cpu", "acl_like", "reference")]
    alternating = [
        {"nodes": {index: pair[index % 2] for index in range(len(builder.nodes))}}
        for pair in (("cpu", "acl_like"), ("acl_like", "cpu"))
    ]
    for config in (*alone, *alternating, {}):
        builder.check(*outputs, config={**config, "optimize": optimize})
