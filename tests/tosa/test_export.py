"""`neurun export-tosa`, and what asking for TOSA says without the extra."""

import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

import neurun_py
from support.commands import DIGITS, neurun, refusal
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder
from support.peers import random_feed, run_litert, run_onnxruntime
from support.shared import shared_model
from support.tosa import ON_TOSA, needs_tosa

ON_REFERENCE = {"backends": ["reference"]}


@needs_tosa
def test_an_export_keeps_the_names_of_inputs_and_outputs(tmp_path):
    neurun("export-tosa", DIGITS, "-o", tmp_path / "digits.tosa")
    session = neurun_py.load(tmp_path / "digits.tosa", ON_REFERENCE)
    feed = random_feed(session.inputs)
    assert_close(session.run(feed), run_litert(DIGITS, feed))


@needs_tosa
def test_a_cast_to_float16_rounds_in_the_export_and_on_the_reference_model(tmp_path):
    b = OnnxBuilder()
    x = b.input(np.float32([[1 + 2**-11, 1 + 3 * 2**-11, -0.1], [65519, 65520, 1e-7]]))
    half = b.Transpose(b.Cast(x, to=TensorProto.FLOAT16))
    model = b.model(
        b.Cast(half, to=TensorProto.FLOAT), helper.make_tensor_value_info(half, TensorProto.FLOAT16, [3, 2])
    )
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    neurun("export-tosa", tmp_path / "model.onnx", "-o", tmp_path / "model.tosa")
    for name, config in (("model.tosa", ON_REFERENCE), ("model.onnx", ON_TOSA)):
        assert_equal(neurun_py.load(tmp_path / name, config).run(b.feed), run_onnxruntime(model, b.feed))


@needs_tosa
def test_a_failed_export_gives_the_reason_and_leaves_the_folder_as_it_was(tmp_path):
    target = tmp_path / "model.tosa"
    target.write_bytes(b"earlier")
    assert "GatherNd has no mapping to TOSA" in refusal("export-tosa", shared_model("movenet_int8"), "-o", target)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_without_the_extra_asking_for_tosa_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tosa_tools.tosa_serializer", None)
    with pytest.raises(neurun_py.BackendError, match=r"neurun-py\[tosa\]"):
        neurun_py.load(DIGITS, ON_TOSA)
    assert "neurun-py[tosa]" in refusal("export-tosa", DIGITS, "-o", tmp_path / "digits.tosa")
    assert not list(tmp_path.iterdir())
    assert neurun_py.load(DIGITS).describe()["steps"]
