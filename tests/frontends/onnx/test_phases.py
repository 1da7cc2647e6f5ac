"""PyTorch's written-out atan2."""

import numpy as np
import pytest

from support.backends import config_for, every_backend
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder


def atan2(b, y, x):
    angle = b.Atan(b.Div(y, x))
    turned = b.Where(b.Greater(y, 0.0), b.Add(angle, np.pi), b.Sub(angle, np.pi))
    return b.Where(b.Less(x, 0.0), turned, angle)


@every_backend
@pytest.mark.parametrize("kind", ["STFT", "DFT"])
@pytest.mark.parametrize("optimize", [True, False])
def test_the_phase_of_a_spectrum_is_its_true_angle(kind, optimize, backend):
    b = OnnxBuilder(opset=17)
    frames, window = b.noise(30, 20), np.hanning(21)[:20].astype(np.float32)
    frames[7] = 0
    if kind == "STFT":
        spectrum = b.Squeeze(b.STFT(b.input(frames.reshape(1, -1, 1)), 20, window, 20), [0])
    else:
        spectrum = b.Div(b.DFT(b.input((frames * window)[..., None]), axis=1, onesided=1), 20**0.5)
    real, imaginary = (b.Gather(b.Transpose(spectrum, perm=[1, 0, 2]), part, axis=2) for part in (0, 1))
    y = atan2(b, imaginary, real)
    expected = np.angle(np.fft.rfft(np.float64(frames * window)) + 0j).T.astype(np.float32)
    assert (expected[[0, -1]] > 3).any(axis=1).all()
    assert_close(b.load(y, config=config_for(backend) | {"optimize": optimize}).run(b.feed)[y], expected)


def test_on_other_operands_the_formula_means_what_it_says():
    b = OnnxBuilder(opset=17)
    spectrum = b.DFT(b.input((1, 4, 1)), axis=1)
    b.check(spectrum, atan2(b, b.input(np.float32([0, 0, 0, 1])), b.input(np.float32([-1, 0, 1, -1]))))
