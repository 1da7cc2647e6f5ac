"""The forms of each operator that ONNX's node suite leaves out: constant weights, old opsets, awkward attributes."""

import itertools

import numpy as np
import pytest

from support.onnx_builder import OnnxBuilder, operations

CONVOLUTIONS = [
    ((2, 4, 9, 8), (6, 4, 3, 2), {"strides": [2, 1], "pads": [1, 0, 2, 1]}, "Conv2D"),
    ((1, 4, 9, 8), (6, 2, 3, 3), {"group": 2, "dilations": [2, 3], "pads": [2, 3, 2, 3]}, "Conv2D"),
    ((1, 4, 9, 8), (4, 1, 3, 3), {"group": 4, "auto_pad": "SAME_LOWER", "strides": [2, 2]}, "DepthwiseConv2D"),
    ((1, 3, 9, 8), (6, 1, 2, 3), {"group": 3, "auto_pad": "SAME_UPPER"}, "DepthwiseConv2D"),
    ((1, 1, 9, 8), (5, 1, 3, 3), {"auto_pad": "VALID"}, "Conv2D"),
    ((2, 3, 17), (5, 3, 4), {"strides": [3], "pads": [2, 1], "dilations": [2]}, "Conv2D"),
    ((2, 3, 17), (3, 1, 5), {"group": 3, "pads": [4, 0]}, "DepthwiseConv2D"),
]


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(("image", "weights", "attributes", "operation"), CONVOLUTIONS)
def test_convolution(image, weights, attributes, operation, constant):
    b = OnnxBuilder()
    kernel = b.noise(*weights) if constant else b.input(weights)
    assert operations(b.check(b.Conv(b.input(image), kernel, b.noise(weights[0]), **attributes))) == [operation]


@pytest.mark.parametrize(
    ("weights", "attributes"),
    [
        ((3, 4, 3, 3, 3), {"pads": [1, 1, 0, 2, 1, 1]}),
        ((6, 2, 2, 3, 1), {"group": 2, "strides": [2, 1, 2], "dilations": [3, 1, 1]}),
        ((4, 1, 3, 2, 2), {"group": 4, "strides": [3, 2, 2], "auto_pad": "SAME_LOWER"}),
        ((5, 4, 1, 1, 1), {}),
    ],
)
def test_convolution_of_a_volume(weights, attributes):
    b = OnnxBuilder()
    b.check(b.Conv(b.input((2, 4, 7, 5, 6)), b.noise(*weights), b.noise(weights[0]), **attributes))


def test_plain_bytes_are_resized_by_a_fast_backend():
    b = OnnxBuilder()
    resized = b.Resize(b.input(b.noise(1, 3, 5, 4, dtype=np.uint8)), None, [1.0, 1.0, 2.0, 1.5])
    b.check(resized, config={"backends": ["cpu"]})


@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((1, 4, 5, 6), (4, 3, 3, 2), {"strides": [2, 3], "pads": [1, 0, 0, 1], "output_padding": [1, 2]}),
        ((2, 4, 5, 6), (4, 3, 3, 3), {"group": 2, "dilations": [2, 1]}),
        ((1, 4, 5, 6), (4, 1, 4, 4), {"group": 4, "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((1, 2, 5, 6), (2, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((1, 2, 5, 6), (2, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 5, 6), (2, 3, 2, 2), {"strides": [3, 3], "auto_pad": "SAME_UPPER"}),
        ((1, 2, 5, 6), (2, 3, 3, 3), {"strides": [2, 2], "output_shape": [10, 12]}),
        ((1, 2, 7), (2, 3, 4), {"strides": [2], "pads": [1, 1]}),
    ],
)
def test_transposed_convolution(image, weights, attributes):
    b = OnnxBuilder()
    bias = b.noise(weights[1] * attributes.get("group", 1))
    b.check(b.ConvTranspose(b.input(image), b.noise(*weights), bias, **attributes))


@pytest.mark.parametrize(
    ("kind", "counted"), [("MaxPool", None), ("AveragePool", 0), ("AveragePool", 1), ("LpPool", None)]
)
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_pool(kind, counted, ceil_mode):
    b = OnnxBuilder(19)
    more = {"ceil_mode": ceil_mode} | ({} if counted is None else {"count_include_pad": counted})
    outputs = []
    for extent, size, stride, pad in itertools.product((6, 7), (2, 3), (2, 3), (0, 1)):
        window = {"kernel_shape": [size, 3], "strides": [stride, 2], "pads": [pad, 0, pad, 1]}
        outputs.append(b.node(kind, b.input((1, 2, extent, 8)), **window, **more))
        outputs.append(b.node(kind, b.input((1, 2, extent)), kernel_shape=[size], strides=[stride], **more))
    b.check(*outputs)


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
@pytest.mark.parametrize(
    "mode",
    [
        *({"nearest_mode": name} for name in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
        {"mode": "linear"},
        {"mode": "cubic"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ],
    ids=str,
)
def test_resize(coordinates, mode):
    b = OnnxBuilder(19)
    attributes = {"coordinate_transformation_mode": coordinates, **mode}
    sizes = [((26, 20), (64, 6)), ((7, 5), (1, 15)), ((6, 14), (9, 21)), ((10, 3), (4, 3))]
    outputs = [b.Resize(b.input((1, 2, *old)), None, None, [1, 2, *new], **attributes) for old, new in sizes]
    outputs += [b.Resize(b.input((1, 2, 10, 8)), None, [1, 1, *by], **attributes) for by in ((2.0, 3.0), (0.5, 1.5))]
    b.check(*outputs)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_on_other_axes_and_in_old_opsets(mode):
    b = OnnxBuilder(13)
    cases = [((1, 5, 6, 3), [1, 2, 1.5, 1]), ((2, 3, 7), [1, 1, 2.5]), ((1, 2, 3, 4, 5), [1, 1, 2, 0.5, 2.0])]
    b.check(*[b.Resize(b.input(shape), None, scales, mode=mode) for shape, scales in cases])
    b = OnnxBuilder(7)
    b.check(b.Upsample(b.input((1, 2, 3, 4)), scales=[1.0, 1.0, 2.0, 3.0], mode=mode))
    b = OnnxBuilder(10)
    b.check(*[b.Resize(b.input((1, 2, 9, 8)), [1, 1, *by], mode=mode) for by in ((2.5, 2), (0.6, 0.6), (0.6, 1.5))])


@pytest.mark.parametrize(
    ("lhs", "rhs"), [((5,), (5, 3)), ((2, 4, 5), (5, 3)), ((4, 5), (5,)), ((4, 5), (1, 1, 5, 3)), ((5,), (5,))]
)
def test_matmul_by_a_constant_is_fully_connected(lhs, rhs):
    b = OnnxBuilder()
    assert operations(b.check(b.MatMul(b.input(lhs), b.noise(*rhs)))) == ["FullyConnected"]


@pytest.mark.parametrize("bias", [None, (), (1,), (3,), (1, 3), (4, 1), (4, 3)])
@pytest.mark.parametrize(("swap_a", "swap_b"), [(0, 0), (1, 1)])
def test_gemm_with_constant_weights(bias, swap_a, swap_b):
    b = OnnxBuilder()
    a, weights = b.input((5, 4) if swap_a else (4, 5)), b.noise(*((3, 5) if swap_b else (5, 3)))
    more = [] if bias is None else [b.noise(*bias)]
    b.check(b.Gemm(a, weights, *more, transA=swap_a, transB=swap_b, alpha=0.5, beta=-2.0))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bchw,bnc->bnhw", [(2, 3, 4, 5), (2, 6, 3)]),
        ("i,j", [(3,), (4,)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        ("iij,k->j", [(3, 3, 2), (4,)]),
    ],
)
def test_einsum(equation, shapes):
    b = OnnxBuilder()
    b.check(b.Einsum(*map(b.input, shapes), equation=equation))


def test_operators_that_took_attributes_in_opset_9():
    b = OnnxBuilder(9)
    x = b.input((2, 3, 4, 5))
    b.check(
        b.Slice(x, starts=[1, -3], ends=[1000, -1], axes=[1, 3]),
        b.Pad(x, pads=[0, 0, 1, -1, 0, 1, 2, 0], value=1.5),
        b.Pad(x, pads=[0, 0, 1, 2, 0, 0, 2, 0], mode="reflect"),
        b.Clip(x, min=-0.5),
        b.Squeeze(b.Unsqueeze(x, axes=[0, 5]), axes=[5]),
        *b.Split(x, axis=3, split=[2, 3], outputs=2),
        *b.TopK(x, k=2, axis=2, outputs=2),
        b.ReduceSum(x, axes=[1, 3], keepdims=0),
        *[b.node(kind, x, axis=axis) for kind in ("Softmax", "LogSoftmax", "Hardmax") for axis in (1, 3)],
        b.Dropout(x, ratio=0.5),
    )


def test_slices_at_and_beyond_the_ends():
    b = OnnxBuilder()
    x, places = b.input((5, 2)), (-(1 << 63), -7, -5, -1, 0, 2, 5, 9)
    bounds = itertools.product(places, places, (1, 2, -1, -3))
    b.check(*[b.Slice(x, [start], [end], [0], [step]) for start, end, step in bounds])


def test_normalisations_of_every_rank():
    b = OnnxBuilder(21)
    outputs = []
    for shape in [(2, 6, 5), (2, 6, 4, 3), (1, 6, 2, 3, 4)]:
        x, scale, offset = b.input(shape), b.noise(6), b.noise(6)
        outputs += [
            b.BatchNormalization(x, scale, offset, b.noise(6), b.noise(6) + 1.5),
            b.InstanceNormalization(x, scale, offset),
            b.GroupNormalization(x, scale, offset, num_groups=3),
            b.LayerNormalization(x, b.noise(*shape[2:]), axis=2),
            b.LpNormalization(x, axis=1),
        ]
    b.check(*outputs, b.LRN(b.input((1, 7, 3, 3)), size=5, alpha=0.5))


def test_onnx_runtimes_own_float_operators():
    b = OnnxBuilder()
    x = b.input((2, 3, 8))
    normal, _, _, total = b.node(
        "com.microsoft.SkipLayerNormalization", x, b.input((2, 3, 8)), *b.noise(3, 8), outputs=4
    )
    b.nodes[-1].output[1:3] = ["", ""]
    b.check(
        normal,
        total,
        *[b.node(f"com.microsoft.{kind}", x) for kind in ("Gelu", "QuickGelu", "FastGelu")],
        b.node("com.microsoft.BiasGelu", x, b.noise(8)),
        b.node("com.microsoft.FusedMatMul", x, x, transB=1, alpha=0.25),
        b.SimplifiedLayerNormalization(x, b.noise(8)),
    )


def test_what_a_yolo_head_does_after_its_scores():
    b = OnnxBuilder()
    scores, boxes = b.input((1, 30, 7)), b.input((1, 30, 4))
    best, places = b.TopK(b.Flatten(scores), [5], outputs=2)
    anchors = b.Unsqueeze(b.Div(places, 7), [-1])
    chosen = b.GatherElements(boxes, b.Tile(anchors, [1, 1, 4]), axis=1)
    classes = b.Unsqueeze(b.Cast(b.Mod(places, 7), to=1), [-1])
    b.check(b.Concat(chosen, b.Unsqueeze(best, [-1]), classes, axis=-1), b.GatherND(boxes, anchors, batch_dims=1))


GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("LSTM", {}),
        ("LSTM", {"clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"activations": ["HardSigmoid", "Relu", "Tanh"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
    ],
    ids=str,
)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [5, 2, 4]])
def test_recurrent(kind, attributes, direction, lengths):
    b = OnnxBuilder()
    sides, rows = 1 + (direction == "bidirectional"), GATES[kind] * 6
    attributes = {key: value * sides if isinstance(value, list) else value for key, value in attributes.items()}
    weights = [b.noise(sides, rows, 4), b.noise(sides, rows, 6), b.noise(sides, 2 * rows)]
    states = [b.input((sides, 3, 6)), *([b.input((sides, 3, 6)), b.noise(sides, 18)] if kind == "LSTM" else [])]
    inputs = [b.input((5, 3, 4)), *weights, lengths and b.input(np.array(lengths, np.int32)), *states]
    b.check(*b.node(kind, *inputs, outputs=2 + (kind == "LSTM"), hidden_size=6, direction=direction, **attributes))


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(mode, padding):
    b = OnnxBuilder(20)
    cases = itertools.product([((2, 3, 5, 7), (2, 6, 9, 2)), ((1, 2, 3, 4, 5), (1, 2, 3, 4, 3))], (0, 1))
    outputs = [
        b.GridSample(
            b.input(image), b.input(3 * b.noise(*grid)), mode=mode, padding_mode=padding, align_corners=aligned
        )
        for (image, grid), aligned in cases
    ]
    b.check(*outputs)


def test_fourier_transforms():
    b = OnnxBuilder()
    real, both = b.input((2, 40, 1)), b.input((2, 6, 5, 2))
    b.check(
        b.STFT(real, 6, b.noise(16)),
        b.STFT(real, 5, None, 12, onesided=0),
        b.DFT(real, 32, onesided=1),
        b.DFT(both, 8, axis=2),
        b.DFT(both),
        tolerance=1e-4,
    )


def test_a_cast_of_bytes_to_float16_has_no_rounding_step():
    b = OnnxBuilder()
    y = b.Cast(b.Abs(b.Cast(b.input(np.arange(256).astype(np.int8)), to=10)), to=1)
    assert operations(b.check(y)) == ["Cast", "Abs"]
