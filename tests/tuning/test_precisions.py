"""`neurun tune --tolerance`, with a clock by which int8 beats float32."""

import numpy as np
import pytest
import yaml

import neurun_py
from neurun_py.session.visits import Visit
from support.commands import neurun, refusal
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """Of the two layers that are added, the second has the far larger share of the result."""

    def seconds(visit, _):
        return [1 if "int8" in step.method else 3 for step in visit.program.plan.steps]

    monkeypatch.setattr(Visit, "profile", seconds)
    monkeypatch.setattr("neurun_py.tuning.precisions.PRECISIONS", ("f32", "int8"))
    b = OnnxBuilder()
    x = b.input((6, 128), "x")
    model = b.model(b.Add(b.MatMul(x, b.noise(128, 64) / 100), b.MatMul(x, b.noise(128, 64))))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "samples").mkdir()
    for number in range(6):
        np.save(tmp_path / "samples" / f"{number}.npy", b.noise(6, 128))

    def tune(tolerance, *words, command=neurun):
        given = "--tolerance", tolerance, "-i", tmp_path / "samples", "--seconds", 0, "-t", 1, "-b", "cpu"
        return command("tune", tmp_path / "m.onnx", *given, *words)

    return tune


@pytest.mark.parametrize(("tolerance", "expected"), [(0.1, {0: "int8", 1: "int8"}), (1e-3, {0: "int8"}), (0, None)])
def test_it_rounds_what_the_tolerance_allows(tuned, tmp_path, tolerance, expected):
    config = yaml.safe_load(tuned(tolerance))
    assert config.get("precisions") == expected and "precision" not in config
    model, unseen = tmp_path / "m.onnx", np.float32(np.random.default_rng(7).uniform(-1, 1, (6, 128)))
    assert_close(neurun_py.load(model, config).run(unseen), run_onnxruntime(model, unseen), tolerance or 1e-5)


def test_the_users_exceptions_stay(tuned, tmp_path):
    (tmp_path / "base.yaml").write_text("precision: int8\nprecisions: {0: f32}")
    assert yaml.safe_load(tuned(0.1, "-c", tmp_path / "base.yaml"))["precisions"] == {0: "f32", 1: "int8"}
    (tmp_path / "base.yaml").write_text("precisions: {1: int8}")
    assert "these alone use up the tolerance" in tuned(1e-4, "-c", tmp_path / "base.yaml", command=refusal)


def test_it_needs_samples(tuned, tmp_path):
    assert "needs real samples" in refusal("tune", tmp_path / "m.onnx", "--tolerance", 0.1)
