"""Large layers with an open count of rows, which two heights of tile cover."""

import pytest

from support.compare import assert_close
from support.onnx_builder import OnnxBuilder


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("depth", "channels"), [(700, 200), (2048, 40)])
def test_every_count_of_rows(depth, channels, threads, monkeypatch):
    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")
    b = OnnxBuilder()
    weights = b.noise(depth, channels)
    session = b.load(b.MatMul(b.input((2, depth), "x", ["rows", depth]), weights), config={"threads": threads})
    for rows in (*range(1, 45), 100, 101):
        x = b.noise(rows, depth)
        assert_close(*session.run(x).values(), x @ weights)
