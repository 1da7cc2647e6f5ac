"""Scales, sizes and settings at the edges of what ONNX Runtime takes."""

import numpy as np
import pytest

import neurun_py
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder, operations
from support.peers import run_onnxruntime


@pytest.fixture(params=["reference", "cpu", "acl_like"])
def config(request):
    return {"backends": [request.param]}


def quantized_layer(b, kind, x, weights, scales, bias, scale=0.05):
    scales, zeros = np.float32(scales), np.zeros(len(weights), np.int8)
    inputs = (
        b.DequantizeLinear(b.input(x), 0.05, np.uint8(0)),
        b.DequantizeLinear(weights, scales, zeros, axis=0),
        b.DequantizeLinear(np.int32(bias), scales * np.float32(0.05), axis=0),
    )
    y = b.node(kind, *inputs, **({"transB": 1} if kind == "Gemm" else {}))
    return b.QuantizeLinear(y, scale, np.uint8(128))


@pytest.mark.parametrize(("kind", "image"), [("Conv", (1, 1)), ("Gemm", ())])
def test_a_bias_at_the_32_bit_limit_does_not_wrap(kind, image, config):
    b = OnnxBuilder()
    x, weights = b.noise(9, 8, *image, dtype=np.uint8), b.noise(3, 8, *image, dtype=np.int8)
    b.check(quantized_layer(b, kind, x, weights, [2e-8, 2e-8, 2e-3], [2**31 - 1, -(2**31), 9]), config=config)


def test_a_very_deep_product_does_not_wrap():
    b = OnnxBuilder()
    x, weights = np.full((1, 70_000), 255, np.uint8), np.full((2, 70_000), 127, np.int8)
    b.check(quantized_layer(b, "Gemm", x, weights, [1e-8, 2e-8], [0, 0]))


def test_channels_with_scales_of_zero_tiny_or_negative_stay_integers(config):
    b = OnnxBuilder()
    x, weights = b.noise(1, 8, 3, 3, dtype=np.uint8), b.noise(4, 8, 1, 1, dtype=np.int8)
    y = quantized_layer(b, "Conv", x, weights, [0, 3e-35, -1e-3, 2e-3], [0, 5, 70, -9])
    assert operations(b.check(y, config=config)).count("Dequantize") == 0


@pytest.mark.parametrize("scale", [-0.5, 0.0, [-1.0, 0.0, 2.0]])
def test_dequantize_takes_any_finite_scale(scale, config):
    b = OnnxBuilder()
    b.check(b.DequantizeLinear(b.input(b.noise(2, 3, dtype=np.int8)), scale), config=config)


def test_a_negative_scale_turns_the_order_of_stored_values_round(config):
    b = OnnxBuilder()
    real = b.DequantizeLinear(b.QuantizeLinear(b.input((1, 2, 4, 4)), -0.01, np.int8(3)), -0.01, np.int8(3))
    b.check(b.QuantizeLinear(b.MaxPool(real, kernel_shape=[2, 2]), -0.01, np.int8(3)), config=config)


def test_nothing_is_quantised_with_a_scale_of_zero():
    b = OnnxBuilder()
    with pytest.raises(neurun_py.ModelError, match=r"node 0 .*scale 0\.0"):
        b.load(b.QuantizeLinear(b.input((3,)), 0.0))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.float32])
def test_an_old_resize_rounds_each_axis_by_its_own_scale(dtype, config):
    b = OnnxBuilder(10)
    y = b.Resize(b.input(np.arange(20, dtype=dtype).reshape(1, 1, 4, 5)), [1, 1, 0.5, 2.5])
    b.check(y, config=config | {"backends": list(dict.fromkeys([*config["backends"], "reference"]))})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_long_signal_is_resized(mode, config):
    b = OnnxBuilder()
    b.check(b.Resize(b.input((1, 1, 600_000)), None, [1.0, 1.0, 2.0], mode=mode), config=config)


@pytest.mark.parametrize("gate", ["Sigmoid", "HardSigmoid"])
def test_a_coupled_forget_gate_is_one_less_the_input_gate(gate, config):
    b = OnnxBuilder()
    settings = {"activations": [gate, "Tanh", "Tanh"], "activation_alpha": [0.2], "activation_beta": [0.3]}
    weights = b.noise(1, 12, 2), b.noise(1, 12, 3), b.noise(1, 24), None, None, None, b.noise(1, 9)
    b.check(b.LSTM(b.input((5, 2, 2)), *weights, hidden_size=3, input_forget=1, **settings), config=config)


@pytest.mark.parametrize(("size", "aligned"), [((1, 1, 2, 3), 1), ((2, 3, 1, 4), 0), ((1, 1, 2, 1, 3), 0)])
def test_affine_grid_with_extents_of_one(size, aligned):
    b = OnnxBuilder(20)
    b.check(b.AffineGrid(b.input((size[0], len(size) - 2, len(size) - 1)), size, align_corners=aligned))


def test_the_length_of_integers_does_not_overflow_in_their_squares():
    b = OnnxBuilder()
    b.check(b.ReduceL2(b.input(np.int32([300_000, 400_000]))))


def test_stft_of_a_signal_without_an_axis_of_parts():
    b = OnnxBuilder()
    b.check(b.STFT(b.input((1, 16)), 4, b.noise(8)))


def test_no_bin_of_a_steady_signal_is_zero_in_both_parts():
    """A vocoder takes the phase as atan(imaginary / real), and ONNX Runtime gives it no 0 / 0."""
    b, window = OnnxBuilder(), np.hanning(21)[:-1].astype(np.float32)
    signal = np.repeat(b.noise(1, 20_000), 20, axis=1)
    (spectrum,) = b.check(b.STFT(b.input(signal), np.int64(20), window, np.int64(20)), config=None).run(b.feed).values()
    assert spectrum.any(axis=-1).all()


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}), ("LpPool", {})],
)
def test_a_pool_whose_window_exceeds_the_image(kind, attributes, config):
    b = OnnxBuilder(opset=19)
    results = [
        b.node(kind, b.input((2, 3, *image)), kernel_shape=window, strides=strides, **attributes, **more)
        for image, window, strides, more in [
            ([3], [4], [2], {}),
            ([3], [4], [1], {}),
            ([3, 8], [6, 3], [4, 2], {"pads": [1, 1, 0, 0]}),
            ([3, 8], [6, 3], [2, 2], {"ceil_mode": 1}),
            ([2, 3, 4], [3, 2, 5], [2, 1, 3], {}),
        ]
    ]
    b.check(*results, config=config)


def test_an_open_image_may_shrink_below_the_window_by_less_than_two_strides():
    b = OnnxBuilder()
    y = b.MaxPool(b.input((1, 2, 9), "x", declared=["n", 2, "length"]), kernel_shape=[5], strides=[2])
    session = b.load(y, config=None)
    for length in (9, 4, 3, 2, 5):
        feed = {"x": b.noise(2, 2, length)}
        assert_close(session.run(feed), run_onnxruntime(b.model(y), feed))
    with pytest.raises(neurun_py.NeurunError, match="does not fit"):
        session.run(b.noise(2, 2, 1))


def test_a_mean_of_int64_whose_sum_overflows(config):
    b = OnnxBuilder(opset=18)
    large = np.int64([[3, 5, 7], [-3, -5, -7]]) << 60
    x = b.input(np.concatenate([large, [[3, 4, -9], [-4, -4, -4], [1, 1, 2], [-5, -5, -1]]]))
    b.check(b.ReduceMean(x, [1], keepdims=0), config=config)
