"""Models that `onnxruntime.quantization` writes, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import neurun_py
from neurun_py import frontends
from support.compare import FAST_BACKENDS, assert_close, assert_equal
from support.onnx_builder import REFERENCE, OnnxBuilder, operations
from support.onnx_quantizer import PHOTOS, imagenet_input, quantize_dynamic, quantize_static, quantized_resnet18
from support.peers import run_onnxruntime

PRODUCTS = ("Conv2D", "DepthwiseConv2D", "FullyConnected", "BatchMatMul")


def saved(b, folder, *outputs):
    onnx.save(onnx.shape_inference.infer_shapes(b.model(*outputs)), folder / "float.onnx")
    return folder / "float.onnx"


def small_cnn(b):
    x = b.Relu(b.Conv(b.input((1, 3, 16, 16)), b.noise(8, 3, 3, 3), b.noise(8), pads=[1] * 4))
    x = b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = b.Clip(b.Conv(x, b.noise(8, 1, 3, 3), b.noise(8), group=8, pads=[1] * 4), 0.0, 6.0)
    y = b.LeakyRelu(b.Conv(y, b.noise(8, 8, 1, 1) / 4))
    x = b.Concat(b.Add(x, y), b.Mul(y, b.Sigmoid(y)), axis=1)
    x = b.AveragePool(b.Resize(x, None, [1, 1, 2.0, 2.0]), kernel_shape=[3, 3], strides=[2, 2])
    features = b.Flatten(b.GlobalAveragePool(x))
    logits = b.Gemm(features, b.noise(10, 16) / 4, b.noise(10), transB=1)
    return x, logits, b.Softmax(logits)


def small_attention(b):
    x = b.Gather(b.noise(50, 16), b.input(b.rng.integers(0, 50, (2, 7))))
    query, key = (b.Add(b.MatMul(x, b.noise(16, 16) / 2), b.noise(16)) for _ in range(2))
    weights = b.Softmax(b.MatMul(query, b.Transpose(key, perm=[0, 2, 1])))
    return (b.MatMul(b.MatMul(weights, x), b.noise(16, 5)),)


def product_types(path, feed):
    """The types of the inputs of the products in the graph as imported."""
    model = frontends.read(path)
    graph = model.build(frontends.Binding({name: x.shape for name, x in feed.items()}))
    return [x.dtype.name for node in graph.nodes if node.op.name in PRODUCTS for x in node.inputs[:2]]


@pytest.mark.parametrize("network", [small_cnn, small_attention])
@pytest.mark.parametrize(
    ("form", "activations", "weights", "options"),
    [
        ("QDQ", "QUInt8", "QInt8", {"per_channel": True}),
        ("QDQ", "QInt8", "QInt8", {"extra_options": {"ActivationSymmetric": True}}),
        ("QDQ", "QUInt8", "QUInt8", {"extra_options": {"UseQDQContribOps": True}}),
        ("QDQ", "QInt8", "QInt8", {"per_channel": True, "extra_options": {"AddQDQPairToWeight": True}}),
        ("QDQ", "QInt8", "QInt8", {"extra_options": {"QuantizeBias": False}}),
        ("QOperator", "QUInt8", "QInt8", {"per_channel": True, "reduce_range": True}),
        ("QOperator", "QUInt8", "QUInt8", {}),
        ("QOperator", "QInt8", "QInt8", {}),
    ],
    ids=str,
)
def test_static_quantisation_runs_on_integers(tmp_path, network, form, activations, weights, options):
    b = OnnxBuilder()
    source = saved(b, tmp_path, *network(b))
    path = quantize_static(source, tmp_path / "static.onnx", [b.feed], form, activations, weights, **options)
    assert set(product_types(path, b.feed)) in ({"int8"}, {"uint8"}, {"int8", "uint8"})
    results, expected = neurun_py.load(path, REFERENCE).run(b.feed), run_onnxruntime(path, b.feed)
    # A sum that lies on a tie may round the other way: few values differ, and by a step or two of 255.
    assert_close(results, expected, 0.02)
    assert np.mean(np.concatenate([np.isclose(results[name], expected[name]).ravel() for name in expected])) > 0.9


@pytest.mark.parametrize(("activations", "weights"), [("QUInt16", "QInt8"), ("QInt16", "QInt16"), ("QUInt8", "QInt4")])
def test_other_widths_run_through_floats(tmp_path, activations, weights):
    b = OnnxBuilder(21)
    source = saved(b, tmp_path, *small_cnn(b))
    path = quantize_static(source, tmp_path / "static.onnx", [b.feed], "QDQ", activations, weights)
    assert_close(neurun_py.load(path, REFERENCE).run(b.feed), run_onnxruntime(path, b.feed), 0.02)


@pytest.mark.parametrize(
    ("network", "options"),
    [
        (small_cnn, {"weights": "QUInt8"}),
        (small_attention, {"weights": "QUInt8"}),
        (small_attention, {"per_channel": True, "reduce_range": True}),
        (small_attention, {"weights": "QUInt8", "extra_options": {"MatMulConstBOnly": False}}),
    ],
)
def test_dynamic_quantisation_runs_on_integers(tmp_path, network, options):
    b = OnnxBuilder()
    path = quantize_dynamic(saved(b, tmp_path, *network(b)), tmp_path / "dynamic.onnx", **options)
    assert product_types(path, b.feed).count("uint8") >= 3
    assert_close(neurun_py.load(path, REFERENCE).run(b.feed), run_onnxruntime(path, b.feed), 2e-3)


@pytest.mark.parametrize(("per_channel", "weight_type"), [(False, "QUInt8"), (True, "QInt8")])
def test_dynamically_quantised_lstm(tmp_path, per_channel, weight_type):
    b = OnnxBuilder()
    weights = b.noise(2, 148, 35) / 4 + 0.05, b.noise(2, 148, 37) / 4 + 0.05, b.noise(2, 296)
    source = saved(b, tmp_path, b.LSTM(b.input((5, 2, 35)), *weights, hidden_size=37, direction="bidirectional"))
    path = quantize_dynamic(source, tmp_path / "dynamic.onnx", weight_type, reduce_range=True, per_channel=per_channel)
    assert "DynamicQuantizeLSTM" in [node.op_type for node in onnx.load(path).graph.node]
    for config in (REFERENCE, {"backends": ["cpu"]}):
        assert_close(neurun_py.load(path, config).run(b.feed), run_onnxruntime(path, b.feed), 1e-5)


@pytest.mark.parametrize("backend", ["reference", *FAST_BACKENDS])
def test_integer_products_equal_onnx_runtime_in_every_bit(backend):
    b = OnnxBuilder()
    x, rows = b.input(b.noise(1, 8, 9, 7, dtype=np.uint8)), b.input(b.noise(3, 5, 8, dtype=np.uint8))
    given, wanted = (0.5, np.uint8(120)), (8.0, np.uint8(131))
    # Powers of two give exact ties, which must go to even.
    kernel = b.noise(6, 8, 3, 3, dtype=np.uint8), np.float32(2.0 ** -np.arange(4, 10)), np.uint8(126)
    matrix = b.noise(8, 6, dtype=np.uint8), 2.0**-4, np.uint8(3)
    outputs = [
        b.QLinearConv(x, *given, *kernel, *wanted, b.noise(6, dtype=np.int16).astype(np.int32), pads=[1, 0, 2, 1]),
        b.QLinearMatMul(rows, *given, *matrix, *wanted),
        b.ConvInteger(x, kernel[0], b.input(np.uint8(77)), kernel[2], pads=[1] * 4),
        b.MatMulInteger(rows, matrix[0], given[1], matrix[2]),
    ]
    b.check(*outputs, config={"backends": [backend]}, tolerance=0)


def test_an_activation_before_the_quantisation_becomes_a_clamp():
    b = OnnxBuilder()
    x = b.DequantizeLinear(b.QuantizeLinear(b.input((1, 2, 6, 6)), 2.0**-6, np.int8(3)), 2.0**-6, np.int8(3))
    y = b.Clip(b.Conv(x, b.DequantizeLinear(b.noise(4, 2, 3, 3, dtype=np.int8), 2.0**-6)), -0.3, 1.1)
    assert operations(b.check(b.QuantizeLinear(y, 2.0**-5, np.int8(-7)), tolerance=0)) == ["Quantize", "Conv2D"]


def test_a_bias_in_another_scale_keeps_its_real_value():
    b = OnnxBuilder()
    x = b.DequantizeLinear(b.input(b.noise(1, 2, 6, 6, dtype=np.int8)), 2.0**-6, np.int8(3))
    weights = b.DequantizeLinear(b.noise(4, 2, 3, 3, dtype=np.int8), 2.0**-6, np.int8(0))
    y = b.Conv(x, weights, b.DequantizeLinear(np.int32([1, -2, 3, 4]), 0.5, np.int32(0)))
    b.check(b.QuantizeLinear(y, 2.0**-4, np.int8(0)), tolerance=0)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(
    ("weight", "step", "is_dead"), [(0, 2.0**-4, True), (100, 2.0**-4, True), (100, 2 / 100.5, False)]
)
def test_a_bias_that_nearly_fills_32_bits_stays_integer_where_its_channel_is_dead(weight, step, is_dead, sign):
    """The bias is about 2. Where that lies between two levels, the products decide."""
    b = OnnxBuilder()
    x = b.DequantizeLinear(b.input(b.noise(1, 8, 6, 6, dtype=np.int8)), 2.0**-6, np.int8(3))
    levels, scales = b.noise(2, 8, 3, 3, dtype=np.int8), np.float32([2.0**-6, 2.0**-24])
    levels[1] = weight
    weights = b.DequantizeLinear(levels, scales, np.int8([0, 0]), axis=0)
    bias = b.DequantizeLinear(np.int32([7, sign * (2**31 - 5000)]), scales * 2.0**-6, np.int32([0, 0]), axis=0)
    session = b.check(b.QuantizeLinear(b.Conv(x, weights, bias), step, np.int8(0)), tolerance=0)
    assert ("Dequantize" not in operations(session)) == is_dead


def test_an_inner_tensor_of_a_fused_group_can_be_selected(tmp_path):
    b = OnnxBuilder()
    x = b.DequantizeLinear(b.input(b.noise(3, 4, dtype=np.int8)), 0.25, np.int8(3))
    y = b.MatMul(x, b.DequantizeLinear(b.noise(4, 2, dtype=np.int8), 0.5, np.int8(0)))
    session = b.load(b.QuantizeLinear(y, 16.0, np.int8(0)), outputs=[y])
    assert_equal(session.run(b.feed), run_onnxruntime(b.model(y), b.feed))


@pytest.mark.parametrize(
    ("scale", "zero", "cause"),
    [
        (float("nan"), np.int8(0), "scale nan"),
        ([1.0, float("nan"), 1.0], np.int8([0, 0, 0]), "scale nan"),
        ([1.0, 1.0], np.int8([0, 0]), "2 scales"),
        (1.0, np.int32(300), "zero point 300|zero point is int32"),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_impossible_parameters_name_the_tensor(scale, zero, cause, constant):
    b = OnnxBuilder()
    levels = b.noise(2, 3, dtype=np.int8)
    x = b.constant(levels) if constant else b.input(levels)
    with pytest.raises(neurun_py.ModelError, match=f'node 0 .*tensor "{x}": .*({cause})'):
        b.load(b.DequantizeLinear(x, scale, zero))


def test_resnet18_keeps_onnx_runtimes_top_class(tmp_path):
    path = quantized_resnet18(tmp_path / "resnet18.onnx")
    session = neurun_py.load(path, {"backends": ["cpu"]})
    for photo in PHOTOS:
        image = imagenet_input(photo)
        assert session.run(image)["logits"].argmax() == run_onnxruntime(path, image)["logits"].argmax()
