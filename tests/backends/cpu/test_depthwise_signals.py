"""A depthwise convolution along one long row, which workers divide by columns."""

import pytest

import neurun_py
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime


@pytest.mark.parametrize(("taps", "stride"), [(31, 1), (3, 2)])
def test_any_length_and_batch(taps, stride):
    b = OnnxBuilder()
    x = b.input((1, 40, 9), "x", ["batch", 40, "length"])
    y = b.Conv(x, b.noise(40, 1, taps), b.noise(40), group=40, pads=[taps - 1, 0], strides=[stride])
    model = b.model(b.Conv(b.Relu(y), b.noise(24, 40, 1)))
    session = neurun_py.load(model.SerializeToString(), {"backends": ["cpu"]}, threads=3)
    for batch, length in [(1, 3001), (1, 2048), (1, 83), (1, 17), (1, 5), (1, 2), (3, 901), (1, 4007)]:
        feed = {"x": b.noise(batch, 40, length)}
        assert_close(session.run(feed), run_onnxruntime(model, feed), 1e-5)
