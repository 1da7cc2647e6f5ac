"""The commands on models with open dimensions, several stages and loops."""

import json

import numpy as np
import pytest

import neurun_py
from neurun_py.simd import cache
from support.commands import attempt, install_toy, neurun, refusal
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime


def saved(folder, b, *outputs):
    (folder / "model.onnx").write_bytes(b.model(*outputs).SerializeToString())
    return folder / "model.onnx"


@pytest.fixture
def looping(tmp_path):
    b, body = OnnxBuilder(), OnnxBuilder(prefix="body")
    state, item = body.input((2, 8), "state"), body.input((2, 8), "item")
    state = body.Relu(body.Add(body.MatMul(state, body.noise(8, 8) / 3), item))
    x = b.Neg(b.input((40, 2, 8), "x", ["steps", 2, 8]))
    y = b.Abs(b.Scan(b.noise(2, 8), x, body=body.graph(state), num_scan_inputs=1))
    return saved(tmp_path, b, y), b.feed, run_onnxruntime(b.model(y), b.feed)


def test_a_dump_needs_no_shape_and_shows_every_stage(looping):
    path, *_ = looping
    text = neurun("dump", path)
    assert "float32[steps,2,8]" in text and '(Scan "t1"), body, stage 1' in text and "# stage 2" in text
    assert "Range    : 2 <= steps <= 63" in neurun("dump", path, "--verbose")
    described = json.loads(neurun("dump", path, "--format", "json"))
    assert sum(stage["steps"] for stage in described["stages"]) == len(described["steps"])
    for form in ("dot", "html"):
        assert all(name in neurun("dump", path, "--format", form) for name in ("Neg", "FullyConnected", "Abs"))


def test_a_profile_covers_the_body_of_a_loop(looping):
    report = json.loads(neurun("bench", looping[0], "--shape", "40x2x8", "--runs", "3", "--profile", "--json"))
    assert {"Neg", "FullyConnected", "Abs"} <= {step["op"] for step in report["steps"]}


def test_tune_pins_the_nodes_of_a_body(looping, tmp_path):
    path, feed, expected = looping
    neurun("tune", path, "--shape", "40x2x8", "--seconds", "0", "--output", tmp_path / "tuned.yaml")
    assert_close(neurun_py.load(path, tmp_path / "tuned.yaml").run(feed), expected)


def test_a_plug_in_runs_in_a_body_and_compare_finds_its_fault_in_a_loop(looping, tmp_path, monkeypatch):
    path, feed, expected = looping
    install_toy(tmp_path, monkeypatch)
    session = neurun_py.load(path, {"backends": ["toy", "cpu"]})
    assert_close(session.run(feed), expected)
    assert "Exact    :" not in session.lir(verbose=True)
    assert "toy" in {step.get("backend") for step in session.describe()["steps"]}
    assert "agree" in neurun("compare", path, "--shape", "40x2x8", "--backend", "toy,cpu")
    (tmp_path / "other").mkdir()
    install_toy(tmp_path / "other", monkeypatch, "faulty", ("x @ weights.T + bias", "x @ weights.T + bias + 1"))
    outcome = attempt("compare", path, "--shape", "40x2x8", "--backend", "faulty,cpu")
    assert outcome.status == 1 and "They part at node 3 (" in outcome.out


def test_after_a_warmup_over_ranges_no_shape_in_them_compiles(tmp_path):
    b = OnnxBuilder()
    x = b.Conv(b.input((1, 3, 8, 8), "x", ["batch", 3, 8, "width"]), b.noise(16, 3, 3, 3), pads=[1] * 4)
    halved = b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    path = saved(tmp_path, b, b.Add(x, b.Resize(halved, None, [1.0, 1.0, 2.0, 2.0])))  # it fits even widths alone
    neurun("warmup", path, "--shape", "1..3x3x8x1..60", "--backend", "cpu", "--threads", "2")
    forms, session = len(cache._by_form), neurun_py.load(path, {"backends": ["cpu"]}, threads=2)
    for batch in (1, 2, 3):
        for width in range(2, 61, 2):
            session.run(np.zeros((batch, 3, 8, width), np.float32))
    assert len(cache._by_form) == forms


def test_bad_ranges_are_refused(looping):
    assert "take ranges" in refusal("run", looping[0], "--shape", "2..9x2x8")
    assert "it takes the shape [steps, 2, 8]" in refusal("warmup", looping[0], "--shape", "2..9x2..3x8")
    assert attempt("warmup", looping[0], "--shape", "9..2x2x8").status == 2


def test_an_export_needs_fixed_shapes(looping, tmp_path):
    assert "give --shape" in refusal("export-tosa", looping[0], "-o", tmp_path / "model.tosa")


def test_compare_passes_over_the_unused_room_of_a_selection(tmp_path):
    b = OnnxBuilder()
    values, *_ = b.Unique(b.Round(b.input((200,), "x")), outputs=4)
    assert attempt("compare", saved(tmp_path, b, b.Neg(values)), "-b", "cpu", "reference").status == 0
