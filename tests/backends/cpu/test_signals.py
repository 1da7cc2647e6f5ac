"""Winograd's method along one axis, against ONNX Runtime."""

import math

import pytest

from neurun_py.backends.cpu import convolution
from neurun_py.session import inside
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime


@pytest.mark.parametrize(
    ("kind", "window", "settings"),
    [
        ("Conv", 3, {"pads": [1, 1]}),
        ("Conv", 5, {"dilations": [6], "pads": [12, 3]}),
        ("Conv", 7, {"dilations": [3], "pads": [9, 9]}),
        ("Conv", 11, {"pads": [10, 0]}),
        ("ConvTranspose", 16, {"strides": [8], "pads": [4, 4]}),
        ("ConvTranspose", 7, {"strides": [3], "pads": [0, 2], "output_padding": [1]}),
    ],
)
def test_one_plan_serves_every_length(kind, window, settings, monkeypatch):
    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")
    monkeypatch.setattr(convolution, "WINOGRAD_MARGIN", math.inf)
    b = OnnxBuilder()
    x = b.input((2, 24, 50), "x", ["batch", 24, "length"])
    weights = b.noise(*(40, 24)[:: 1 if kind == "Conv" else -1], window) / 8
    y = b.Relu(b.node(kind, x, weights, b.noise(40), **settings))
    session = b.load(y, config={"backends": ["cpu"]}, threads=2)
    for batch, length in [(2, 50), (3, 24), (2, 25), (5, 131), (2, 1003)]:
        feed = {"x": b.noise(batch, 24, length)}
        assert_close(session.run(feed), run_onnxruntime(b.model(y), feed), 1e-5)
    assert len(inside(session).plans.plans) == 1
    assert any(step.get("method", "").startswith("Winograd F(4, ") for step in session.describe()["steps"])
