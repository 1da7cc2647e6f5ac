import numpy as np

from support.commands import DIGITS, MIXED, SEVEN, attempt, install_toy, neurun, refusal
from support.onnx_builder import OnnxBuilder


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
