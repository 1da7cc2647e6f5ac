"""A pixel of weight 0 takes no part in a sum, even if it is not finite."""

import numpy as np
import pytest

from support.backends import config_for, every_backend
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime


def check(b, y, backend, place, value=np.inf):
    """ONNX Runtime shows by a finite value which outputs the place counts in. Just those must take `value`."""
    x, model = b.feed["input0"], b.model(y)
    (clean,) = run_onnxruntime(model, b.feed).values()
    x[place] = 1e30
    counts = np.abs(run_onnxruntime(model, b.feed)[y]) > 1e20
    assert counts.any() and not counts.all()
    x[place] = value
    result = b.load(y, config=config_for(backend)).run(b.feed)[y]
    assert_close(result, np.where(counts, np.float32(value), clean))


@every_backend
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_grid_sample(backend, padding, mode):
    b = OnnxBuilder(opset=20)
    line = np.float32([-3, -1.125, -1, -0.875, -0.5, 0, 0.5, 1, 1.125, 2.5])
    grid = np.stack(np.meshgrid(line, line), -1)[None]
    y = b.GridSample(b.input((1, 2, 5, 5)), b.input(grid), mode=mode, padding_mode=padding, align_corners=1)
    check(b, y, backend, np.s_[0, 0, :, ::4])


@every_backend
@pytest.mark.parametrize(
    ("mode", "size", "coordinates", "value"),
    [
        ("linear", (5, 16), "asymmetric", np.inf),
        ("linear", (9, 15), "align_corners", -np.inf),
        ("linear", (10, 16), "half_pixel", np.inf),
        ("cubic", (5, 16), "asymmetric", np.nan),
    ],
)
def test_resize(backend, mode, size, coordinates, value):
    b = OnnxBuilder(opset=19)
    x = b.input((1, 3, 5, 8))
    y = b.Resize(x, None, None, [1, 3, *size], mode=mode, coordinate_transformation_mode=coordinates)
    check(b, y, backend, np.s_[0, 1, 1::3, 1::6], value)


@every_backend
@pytest.mark.parametrize(("mode", "value"), [("avg", np.inf), ("max", np.inf), ("max", np.nan)])
def test_roi_align(backend, mode, value):
    b = OnnxBuilder()
    regions = np.float32([[0, 0, 6, 6], [1, 1, 4, 4], [4, 4, 7, 7], [-4, -4, 2, 2]])
    x = b.input((1, 3, 6, 6))
    y = b.RoiAlign(x, b.input(regions), [0] * 4, mode=mode, output_height=3, output_width=3, sampling_ratio=1)
    check(b, y, backend, np.s_[0, 1, 2::3, 2::3], value)
