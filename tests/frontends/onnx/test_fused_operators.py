"""What ONNX Runtime's optimisers leave in a model."""

import numpy as np
import pytest

from neurun_py import ModelError, UnsupportedError
from support.onnx_builder import OnnxBuilder


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Sigmoid", []), ("LeakyRelu", [0.3]), ("Clip", [-0.5, 0.7]), ("HardSigmoid", [0.4, 0.3])],
)
def test_a_convolution_with_its_activation(activation, parameters):
    b = OnnxBuilder()
    inputs = b.input((1, 4, 7, 6)), b.noise(6, 2, 3, 3), b.noise(6)
    attributes = {"activation": activation, "activation_params": parameters or None, "group": 2, "pads": [1, 0, 1, 2]}
    b.check(*[b.node("com.microsoft.FusedConv", *inputs, *more, **attributes) for more in ([], [b.noise(1, 6, 7, 6)])])


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation": "Relu"},
        {"activation": "LeakyRelu", "activation_alpha": 0.3, "alpha": 2.0},
        {"activation": "HardSigmoid", "activation_alpha": 0.4, "activation_beta": 0.3, "beta": 0.5},
    ],
)
def test_a_product_with_its_activation(attributes):
    b = OnnxBuilder()
    b.check(b.node("com.microsoft.FusedGemm", b.input((3, 5)), b.noise(4, 5), b.noise(4), transB=1, **attributes))


def test_the_start_of_an_optimised_bert():
    b = OnnxBuilder()
    ids, segments, mask = (
        b.input(np.int32(x)) for x in ([[3, 1, 4], [1, 5, 0]], [[0, 0, 1]] * 2, [[1] * 3, [1, 1, 0]])
    )
    tables = b.noise(6, 8), b.noise(5, 8), b.noise(2, 8)
    x, lengths = b.node(
        "com.microsoft.EmbedLayerNormalization", ids, segments, *tables, *b.noise(2, 8), mask, outputs=2
    )
    b.check(x, lengths, b.node("com.microsoft.Attention", x, b.noise(8, 24), b.noise(24), lengths, num_heads=2))


@pytest.mark.parametrize("mask", [None, [[1, 0, 1], [1, 1, 0]], [np.eye(3), np.tri(3)]])
def test_attention_with_a_mask_and_a_bias_on_its_scores(mask):
    b = OnnxBuilder()
    inputs = (
        b.input((2, 3, 5)),
        b.noise(5, 14),
        b.noise(14),
        mask and b.input(np.int32(mask)),
        None,
        b.noise(1, 2, 3, 3),
    )
    b.check(b.node("com.microsoft.Attention", *inputs, num_heads=2, qkv_hidden_sizes=[4, 4, 6], scale=0.7))


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [({"num_heads": 2, "do_rotary": 1}, UnsupportedError, "do_rotary"), ({"num_heads": 3}, ModelError, "heads")],
)
def test_attention_refuses(attributes, error, message):
    b = OnnxBuilder()
    with pytest.raises(error, match=message):
        b.load(b.node("com.microsoft.Attention", b.input((2, 3, 8)), b.noise(8, 24), b.noise(24), **attributes))


@pytest.mark.parametrize(
    "flags", [("transBatchA", "transB"), ("transBatchB", "transA"), ("transBatchA", "transBatchB")]
)
def test_a_product_with_transposed_batches(flags):
    b = OnnxBuilder()
    lhs, rhs = (b.input((4, 2, 3, 4) if f"transBatch{side}" in flags else (2, 3, 4, 4)) for side in "AB")
    b.check(b.node("com.microsoft.FusedMatMul", lhs, rhs, alpha=0.5, **dict.fromkeys(flags, 1)))


@pytest.mark.parametrize("kind", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_statistics_of_a_normalised_sum(kind):
    b = OnnxBuilder()
    outputs = b.node(f"com.microsoft.{kind}", b.input((2, 3, 8)), b.input((2, 3, 8)), b.noise(8), outputs=4)
    b.check(*map(b.typed, outputs))
