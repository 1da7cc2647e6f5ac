"""An outlier, a NaN or an infinity changes only the outputs that it changes on `reference`."""

import numpy as np
import pytest

from support.backends import config_for, every_backend
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder

VALUES = [-99999, 1e6, 3e38, np.inf, -np.inf, np.nan]


def weights(b, *shape, zeros=0.0):
    return np.where(b.rng.random(shape) < zeros, 0, b.noise(*shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def layer(shape, channels, window, zeros=0.0, is_open=False, **attributes):
    """A convolution with a bias and a residual, so that the epilogue counts too."""

    def build(b):
        x = b.input(shape, "x", declared=[shape[0], shape[1], *"hw"[: len(window)]] if is_open else None)
        depth = shape[1] // attributes.get("group", 1)
        y = b.Conv(x, weights(b, channels, depth, *window, zeros=zeros), b.noise(channels), **attributes)
        return b.Add(y, b.Tanh(x)) if channels == shape[1] else y

    return build


def transposed(window, stride, crop):
    def build(b):
        x = b.input((2, 48, 90), "x")
        return b.ConvTranspose(x, weights(b, 48, 40, window), b.noise(40), strides=[stride], pads=[crop, 0])

    return build


def separable(b):
    x = b.Conv(b.input((1, 32, 30, 30), "x"), weights(b, 32, 1, 3, 3), group=32, pads=[1] * 4)
    return b.Conv(x, weights(b, 48, 32, 1, 1, zeros=0.8))


SAME = {"pads": [1] * 4}
UNEVEN = {"pads": [0, 3, 1, 1]}
LAYERS = {
    "large tiles": ("cpu", "F(4x4", layer((2, 40, 29, 26), 40, (3, 3), **SAME)),
    "small tiles": ("cpu", "F(2x2", layer((1, 64, 7, 7), 64, (3, 3), **SAME)),
    "few tiles": ("cpu", "Winograd", layer((1, 200, 9, 11), 280, (3, 3), pads=[0, 2, 1, 0])),
    "pruned tiles": ("cpu", "Winograd", layer((1, 40, 29, 26), 40, (3, 3), zeros=0.7, **SAME)),
    "open tiles": ("cpu", "Winograd", layer((1, 40, 9, 14), 40, (3, 3), is_open=True, **SAME)),
    "groups": ("cpu", "Winograd", layer((2, 111, 21, 22), 111, (3, 3), group=3, **SAME)),
    "open groups": ("cpu", "Winograd", layer((1, 64, 9, 6), 144, (3, 3), is_open=True, group=2, **SAME)),
    "signal": ("cpu", "F(4, 3)", layer((2, 64, 301), 64, (3,), pads=[1, 1])),
    "pruned signal": ("cpu", "F(4, 5)", layer((1, 64, 301), 64, (5,), zeros=0.7, pads=[2, 2])),
    "pieces": ("cpu", "F(4, 4)", layer((2, 64, 301), 64, (9,), is_open=True, pads=[12, 12], dilations=[3])),
    "phases": ("cpu", "F(4, 3)", transposed(7, 3, 2)),
    "strided tiles": ("cpu", "4, 3x3) by phases", layer((2, 72, 45, 39), 104, (3, 3), strides=[2, 2], **SAME)),
    "open strides": ("cpu", "by phases", layer((1, 72, 11, 14), 104, (3, 4), 0.7, True, strides=[1, 2], **UNEVEN)),
    "strided signal": ("cpu", "F(1x4, 1x7)", layer((2, 72, 403), 104, (7,), strides=[3], pads=[4, 0])),
    "planar tiles": ("acl_like", "F(4x2", layer((2, 40, 29, 45), 40, (3, 3), **SAME)),
    "open planar tiles": ("acl_like", "F(4x2", layer((1, 40, 9, 14), 40, (3, 3), is_open=True, **SAME)),
    "sparse": ("acl_like", "sparse", layer((2, 64, 24, 32), 64, (1, 1), zeros=0.9)),
    "deep sparse": ("acl_like", "sparse", layer((1, 400, 9, 31), 64, (1, 1), zeros=0.9)),
    "open sparse": ("acl_like", "sparse", layer((1, 64, 3, 4), 64, (1, 1), zeros=0.9, is_open=True)),
    "sparse windows": ("acl_like", "sparse", layer((1, 32, 21, 20), 48, (3, 3), zeros=0.9, group=2, **SAME)),
    "sparse after depthwise": ("acl_like", "sparse", separable),
}


def spoilt_inputs(x, rng):
    """Single values at both ends and within, a region without data, and an outlier among zeros."""
    for value in VALUES:
        spoilt = x.copy()
        spoilt.flat[[0, rng.integers(x.size), -1]] = value
        yield spoilt
    spoilt = x.copy()
    spoilt[..., x.shape[-1] // 2 :] = -99999
    yield spoilt
    spoilt = np.zeros_like(x)
    spoilt.flat[rng.integers(x.size)] = -99999
    yield spoilt


@pytest.mark.parametrize("name", LAYERS)
def test_an_input_reaches_only_its_own_outputs(name):
    backend, method, build = LAYERS[name]
    b = OnnxBuilder()
    y, x = build(b), b.feed["x"]
    reference, (session, threaded) = b.load(y), (b.load(y, config={"backends": [backend]}, threads=n) for n in (1, 3))
    session.run(x)
    if not any(method in step.get("method", "") for step in session.describe()["steps"]):
        pytest.skip("this processor takes another method")
    for spoilt in spoilt_inputs(x, b.rng):
        expected, result = reference.run(spoilt)[y], session.run(spoilt)[y]
        is_untouched = expected == reference.run(np.where(np.abs(spoilt) <= 1, spoilt, 0))[y]
        assert_close(result[is_untouched], expected[is_untouched])
        assert_close(result, expected)
        assert_equal(threaded.run(spoilt)[y], result)


def test_an_outlier_is_found_in_a_group_of_small_inputs():
    b = OnnxBuilder()
    y = LAYERS["groups"][2](b)
    b.feed["x"][:, :74] *= 1e6
    b.feed["x"][0, 80, 5, 6] = 1e6
    result, expected = (b.load(y, config={"backends": [name]}).run(b.feed)[y] for name in ("cpu", "reference"))
    assert_close(result[0, 74:, 7:], expected[0, 74:, 7:], 1e-5)


def test_an_outlier_leaves_the_bits_of_other_tiles():
    b = OnnxBuilder()
    y = LAYERS["large tiles"][2](b)
    session = b.load(y, config={"backends": ["cpu"]})
    clean = session.run(b.feed)[y]
    b.feed["x"][0, 3, 2, 2] = np.nan
    result = session.run(b.feed)[y]
    assert_equal([result[0, :, 4:], result[1]], [clean[0, :, 4:], clean[1]])


@every_backend
@pytest.mark.parametrize(
    ("kind", "shape", "attributes"),
    [
        ("Conv", (64, 64, 3, 3), SAME),
        ("Conv", (64, 1, 3, 3), {"group": 64, **SAME}),
        ("Conv", (8, 64, 3, 3), {"dilations": [20, 1], "pads": [20, 1, 20, 1]}),
        ("ConvTranspose", (64, 8, 3, 3), {"strides": [2, 2]}),
    ],
)
def test_an_infinite_weight(kind, shape, attributes, backend):
    b = OnnxBuilder()
    taps = weights(b, *shape)
    taps[1, 0, 0, 0] = np.inf
    y = b.node(kind, b.Relu(b.input((1, 64, 14, 14))), taps, **attributes)
    b.check(y, config=config_for(backend), tolerance=1e-4)
