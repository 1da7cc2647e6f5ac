"""Operators that are composed of others, in compiled steps, against ONNX Runtime or else ONNX's reference."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import neurun_py
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder, operations
from support.peers import run_onnxruntime

CPU = {"backends": ["cpu"]}


def check_with_onnx(b, *outputs, tolerance=1e-5):
    """For the forms that ONNX Runtime lacks."""
    expected = dict(zip(outputs, ReferenceEvaluator(b.model(*outputs)).run(None, b.feed), strict=True))
    assert_close(b.load(*outputs, config=CPU).run(b.feed), expected, tolerance)


@pytest.mark.parametrize(("given", "length"), [(16, None), (9, 15), (700, None), (600, 1021)])
@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 1), (2, 0, 0), (1, 1, 0), (2, 1, 0), (2, 1, 1)])
def test_dft(given, length, parts, inverse, onesided):
    b = OnnxBuilder(20)
    check_with_onnx(b, b.DFT(b.input((2, given, 3, parts)), length, 1, inverse=inverse, onesided=onesided))


@pytest.mark.parametrize(
    ("size", "hop", "parts"), [(20, 5, 1), (1024, 256, 1), (512, 77, 1), (2304, 100, 1), (512, 600, 2)]
)
def test_stft_of_an_open_length(size, hop, parts):
    b = OnnxBuilder()
    x = b.input((2, 3000, parts), "x", ["batch", "samples", parts])
    y = b.STFT(x, hop, np.hanning(size).astype(np.float32), size, onesided=int(parts == 1))
    session = b.load(y, config=CPU)
    for feed in (b.feed["x"], b.noise(3, 4321, parts)):
        frames = np.lib.stride_tricks.sliding_window_view(feed @ [1, 1j][:parts], size, 1)[:, ::hop]
        spectra = np.fft.fft(frames * np.hanning(size))[..., : size // 2 + 1 if parts == 1 else None]
        assert_close(session.run(feed)[y], np.stack([spectra.real, spectra.imag], -1).astype(np.float32), 1e-5)


@pytest.mark.parametrize(
    "settings", [(8, 16, 8192, 0.0, 4096.0), (80, 400, 16000, 20.0, 7600.0), (128, 2048, 22050, 0.0, 8e3)]
)
def test_mel_weights(settings):
    b = OnnxBuilder()
    b.check(b.Mul(b.MelWeightMatrix(*settings), b.input(np.float32(1))))


@pytest.mark.parametrize(
    ("image", "block", "places", "attributes"),
    [
        ((8, 7), (3, 2), 24, {"pads": [1, 0, 1, 0], "strides": [2, 1]}),
        ((3, 21), (2, 3), 38, {}),
        ((1, 40), (1, 16), 7, {"strides": [1, 4]}),
        ((9, 9), (2, 2), 6, {"dilations": [3, 2], "strides": [4, 3]}),
        ((4, 5, 3), (2, 2, 2), 32, {"pads": [0, 0, 0, 1, 0, 0]}),
    ],
)
def test_columns_to_image(image, block, places, attributes):
    b = OnnxBuilder(18)
    b.check(b.Col2Im(b.input((2, 3 * np.prod(block), places)), image, block, **attributes), config=CPU)


@pytest.mark.parametrize(
    ("group", "offset_group", "masked", "size", "attributes"),
    [
        (1, 1, True, (7, 8), {"pads": [1, 1, 1, 0]}),
        (2, 4, True, (3, 3), {"strides": [2, 3]}),
        (8, 2, False, (5, 7), {"dilations": [2, 1], "pads": [0, 0, 2, 0]}),
    ],
)
def test_deformable_convolution(group, offset_group, masked, size, attributes):
    b = OnnxBuilder(19)
    x, offsets = b.noise(2, 8, 7, 8), b.input(3 * b.noise(2, offset_group * 12, *size))
    mask = b.input((2, offset_group * 6, *size)) if masked else None
    inputs = b.input(x), b.noise(16, 8 // group, 3, 2), offsets, b.noise(16), mask
    y = b.DeformConv(*inputs, group=group, offset_group=offset_group, **attributes)
    b.check(y, config=CPU)


@pytest.mark.parametrize("rank", [1, 3])
def test_whole_offsets_shift_a_convolution_of_any_rank(rank):
    b, peer = OnnxBuilder(19), OnnxBuilder(19)
    x, weights = b.noise(1, 3, *[5] * rank), b.noise(4, 3, *[2] * rank)
    offsets = np.zeros((1, 2**rank * rank, *[4] * rank), np.float32)
    offsets[:, ::rank] = -1
    y = b.DeformConv(b.input(x), weights, b.input(offsets))
    shifted = peer.Conv(peer.input(x), weights, pads=[1] + [0] * (2 * rank - 1))
    assert_close(b.load(y, config=CPU).run(b.feed)[y], run_onnxruntime(peer.model(shifted), x)[shifted][:, :, :4], 1e-5)


@pytest.mark.parametrize(
    ("kind", "channels", "weights", "attributes"),
    [
        ("Conv", 16, (5, 16, 3, 3, 3), {"pads": [1] * 6}),
        ("Conv", 4, (8, 1, 2, 3, 1), {"group": 4, "strides": [2, 1, 2], "auto_pad": "SAME_UPPER"}),
        ("ConvTranspose", 4, (4, 5, 2, 2, 2), {"strides": [2, 2, 2]}),
        ("ConvTranspose", 16, (16, 3, 3, 3, 3), {"strides": [2, 2, 2], "pads": [1] * 6, "output_padding": [1, 1, 1]}),
        ("ConvTranspose", 4, (4, 3, 3, 2, 1), {"group": 2, "dilations": [2, 1, 1], "pads": [3, 0, 0, 1, 1, 0]}),
        ("ConvTranspose", 4, (4, 3, 2, 2, 2), {"strides": [3, 1, 1]}),  # no tap reaches every third slice
        ("ConvTranspose", 4, (4, 3, 4, 3, 3), {"strides": [2, 2, 2], "auto_pad": "SAME_LOWER"}),
    ],
)
def test_convolutions_of_volumes_of_open_size(kind, channels, weights, attributes):
    b = OnnxBuilder()
    x = b.input((2, channels, 4, 5, 6), "x", ["batch", channels, "depth", "height", "width"])
    outputs = weights[0] if kind == "Conv" else weights[1] * attributes.get("group", 1)
    y = b.node(kind, x, b.noise(*weights), b.noise(outputs), **attributes)
    session, other = b.check(y, config=CPU), b.noise(3, channels, 7, 4, 5)
    assert_close(session.run(other), run_onnxruntime(b.model(y), other), 1e-5)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 9, 8), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((2, 3, 9, 8), {"kernel_shape": [3, 2], "dilations": [2, 3], "pads": [1, 1, 2, 1], "storage_order": 1}),
        ((2, 3, 9, 8), {"kernel_shape": [1, 1], "strides": [1, 2]}),
        ((2, 3, 11), {"kernel_shape": [4], "strides": [3], "ceil_mode": 1}),
        ((1, 2, 5, 4, 6), {"kernel_shape": [2, 3, 2], "strides": [2, 1, 2], "storage_order": 1}),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_the_first_of_equal_maxima_gives_its_index(shape, attributes, dtype):
    b = OnnxBuilder()
    b.check(*b.MaxPool(b.input(b.rng.integers(-4, 0, shape).astype(dtype)), outputs=2, **attributes), config=CPU)


@pytest.mark.parametrize("sized", [False, True])
def test_unpooling(sized):
    b, window = OnnxBuilder(), {"kernel_shape": [3, 2], "strides": [2, 2]}
    x = b.input((2, 3, 9, 8 + sized), declared=["batch", 3, "height", "width"])
    b.check(b.MaxUnpool(*b.MaxPool(x, outputs=2, **window), *[b.Shape(x)] * sized, **window), config=CPU)


@pytest.mark.parametrize(("padding", "aligned"), list(itertools.product(["zeros", "border", "reflection"], [0, 1])))
def test_cubic_grid_sample(padding, aligned):
    b = OnnxBuilder(20)
    inputs = b.input((2, 3, 6, 7)), b.input(2.5 * b.noise(2, 9, 5, 2))
    b.check(b.GridSample(*inputs, mode="cubic", padding_mode=padding, align_corners=aligned), config=CPU)


def test_cubic_grid_sample_of_a_volume():
    b = OnnxBuilder(20)
    check_with_onnx(b, b.GridSample(b.input((1, 2, 4, 3, 5)), b.input((1, 2, 2, 3, 3)), mode="cubic"))


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "linear"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "cubic_coeff_a": -0.5},
        {"mode": "cubic", "exclude_outside": 1},
        *[{"nearest_mode": each} for each in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")],
    ],
)
def test_crop_and_resize_with_a_region_that_changes(attributes):
    b = OnnxBuilder(19)
    x, region = b.input((2, 3, 9, 11)), b.input(np.float32([0, 0, 0.125, -0.25, 1, 1, 0.75, 0.875]), "roi")
    settings = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0, **attributes}
    y = b.Resize(x, region, None, [2, 3, 5, 13], **settings)
    check_with_onnx(b, y)
    b.feed["roi"] = np.float32([0, 0, 1, 0.25, 1, 1, 0, 1.25])
    check_with_onnx(b, y)


def test_a_crop_to_its_own_size_and_to_one_row():
    b = OnnxBuilder(19)
    settings = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear", "axes": [3, 2]}
    check_with_onnx(b, b.Resize(b.input((1, 2, 5, 6)), [0.25, 0.5, 0.75, 0.625], None, [6, 1], **settings))


def test_casts_to_bfloat16_round_to_even():
    b = OnnxBuilder(21)
    edges = np.uint32(
        [0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0xFF800000, 0x7F800001, 0xFFFFFFFF, 0x8000, 0x18000]
    )
    rounded = b.Cast(b.input(np.concatenate([edges.view(np.float32), b.noise(40)])), to=TensorProto.BFLOAT16)
    like = b.CastLike(b.input(np.int32([257, -259, 1 << 30])), b.Identity(rounded))
    b.check(*[b.Cast(x, to=TensorProto.FLOAT) for x in (rounded, like)], config=CPU, tolerance=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.float32])
def test_shrink_keeps_the_fractions_of_its_attributes(dtype):
    b = OnnxBuilder(19)
    b.check(b.Shrink(b.input(np.arange(-6, 7).astype(dtype)), bias=2.5, lambd=1.5), config=CPU)


def test_celu_with_an_alpha_of_zero():
    b = OnnxBuilder()
    b.check(b.Celu(b.input(np.float32([-np.inf, -3, -1e-3, 0, 2, np.nan])), alpha=0.0), config=CPU)


@pytest.mark.parametrize(("scale", "zero"), [(np.inf, np.int8(7)), ([np.inf, 0.5], np.uint8([0, 9]))])
def test_an_infinite_scale(scale, zero):
    b = OnnxBuilder()
    levels = b.QuantizeLinear(b.input(np.float32([[-np.inf, 1], [-3, 2], [0, 3], [np.inf, 4]])), scale, zero)
    b.check(levels, b.Relu(b.DequantizeLinear(levels, scale, zero)), config=CPU)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatters_with_a_reduction(reduction):
    b = OnnxBuilder(18)
    x, updates, rows = b.input((5, 6)), b.input((20, 6)), b.input(b.rng.integers(-5, 5, (20, 1)))
    results = (
        b.ScatterND(x, rows, updates, reduction=reduction),
        b.ScatterElements(x, b.Expand(rows, [20, 6]), updates, reduction=reduction),
        b.ScatterElements(x, b.input(b.rng.integers(-6, 6, (4, 9))), b.input((4, 9)), axis=1, reduction=reduction),
    )
    assert sorted(operations(b.check(*results, config=CPU))) == ["ScatterElements", "ScatterNd", "ScatterNd"]


def test_the_mean_of_scattered_integers_rounds_down_and_does_not_overflow():
    b = OnnxBuilder(29)
    y = b.ScatterND(b.input(np.int8([120, -3, 5])), [[0], [0], [1]], np.int8([127, 126, 0]), reduction="mean")
    assert_equal(b.load(y, config=CPU).run(b.feed)[y], np.int8([124, -2, 5]))


def test_an_index_beyond_an_unpooled_image_is_an_error():
    b = OnnxBuilder()
    session = b.load(b.MaxUnpool(b.input((1, 1, 2)), b.input(np.int64([[[0, 4]]])), kernel_shape=[2], strides=[2]))
    with pytest.raises(neurun_py.InputError, match=r"node 0 .*out of range"):
        session.run(b.feed)
