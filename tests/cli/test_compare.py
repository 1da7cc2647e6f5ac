import re
import sys

import numpy as np
import onnx
import pytest

from neurun_py.cli import against
from support.commands import DIGITS, MIXED, SEVEN, attempt, install_toy, neurun, refusal
from support.onnx_builder import OnnxBuilder
from support.tflite_builder import Scale, TfliteBuilder


@pytest.fixture
def quick_timing(monkeypatch):
    monkeypatch.setattr(against, "TURN_SECONDS", 0)
    monkeypatch.setattr(against, "PAUSE_SECONDS", 0)


def test_sound_placements_agree_at_every_tensor():
    assert "All 9 tensors agree" in neurun("compare", DIGITS, "-i", SEVEN, "--config", MIXED, "--backend", "cpu")
    assert neurun("compare", DIGITS).startswith("default against reference\n")
    assert "two placements" in refusal("compare", DIGITS, "--backend", "cpu", "cpu", "cpu")


def test_it_names_the_first_operation_that_differs(tmp_path, monkeypatch):
    install_toy(tmp_path, monkeypatch, "faulty", (".max(axis=(4, 5))", ".mean(axis=(4, 5))"))
    (tmp_path / "faulty.yaml").write_text("backends: [cpu]\nnodes: {2: faulty, 3: faulty, 5: faulty}")
    outcome = attempt("compare", DIGITS, "-i", SEVEN, "--config", tmp_path / "faulty.yaml")
    assert outcome.status == 1 and 'They part at node 3 (MaxPool2D "pool2").' in outcome.out
    assert "faulty.yaml: faulty, NHWC" in outcome.out


def test_it_finds_a_fault_that_shows_only_in_a_fused_step(tmp_path, monkeypatch):
    install_toy(tmp_path, monkeypatch, "faulty", ("(node.op, *arrays))", "(node.op, *arrays) * len(group.nodes))"))
    b = OnnxBuilder()
    y = b.Softmax(b.Tanh(b.Gemm(b.input((2, 3)), b.noise(3, 4), np.zeros(4, np.float32))))
    (tmp_path / "m.onnx").write_bytes(b.model(y).SerializeToString())
    outcome = attempt("compare", tmp_path / "m.onnx", "--backend", "faulty,reference")
    assert outcome.status == 1 and 'node 1 (Tanh "t1"), and only when it is fused' in outcome.out


def test_against_litert_it_gives_the_outputs_and_both_times(quick_timing):
    pytest.importorskip("ai_edge_litert")
    report = neurun("compare", DIGITS, "-i", SEVEN, "--config", MIXED, "--against", "litert")
    assert "All 9 tensors agree" in report
    assert re.search(r"takes [\d.]+ .s on neurun-py and [\d.]+ .s on LiteRT", report)
    assert "runs only .onnx" in refusal("compare", DIGITS, "--against", "onnxruntime")
    assert "one placement" in refusal("compare", DIGITS, "-b", "cpu", "cpu", "--against", "litert")


def test_against_litert_it_names_a_node_that_the_manual_lists(tmp_path, quick_timing):
    pytest.importorskip("ai_edge_litert")
    b = TfliteBuilder()
    x = b.op("RESHAPE", b.input([2, 3], "int8", Scale(0.5, 7)), [6])
    (tmp_path / "m.tflite").write_bytes(b.finish(b.op("RESHAPE", b.op("NEG", x), [3, 2])))
    outcome = attempt("compare", tmp_path / "m.tflite", "--against", "litert")
    assert outcome.status == 1 and "They part at node 1 (NEG" in outcome.out, outcome


def test_against_onnx_runtime_it_names_a_node_that_the_manual_lists(tmp_path, quick_timing):
    pytest.importorskip("onnxruntime")
    b = OnnxBuilder()
    x = b.MatMul(b.input((2, 3)), b.noise(3, 6))
    onnx.save(b.model(x), tmp_path / "same.onnx", save_as_external_data=True, size_threshold=0)
    assert "All 1 tensors agree" in neurun("compare", tmp_path / "same.onnx", "--against", "onnxruntime")
    backwards = b.Slice(x, [3], [np.iinfo(np.int64).max], [1], [-1])
    onnx.save(b.model(b.Tanh(backwards)), tmp_path / "other.onnx")
    outcome = attempt("compare", tmp_path / "other.onnx", "--against", "onnxruntime")
    assert outcome.status == 1 and 'They part at node 1 (Slice "t1").' in outcome.out, outcome
    onnx.save(b.model(b.Mul(b.ReduceSum(backwards), 0.0)), tmp_path / "hidden.onnx")
    report = neurun("compare", tmp_path / "hidden.onnx", "--against", "onnxruntime")
    assert "but an inner tensor does not.\nThey part at node 1" in report


def test_a_peer_that_is_missing_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    assert "pip install ai-edge-litert" in refusal("compare", DIGITS, "--against", "litert")
