"""Large files are mapped. What happens to one later gives an error, or makes no difference."""

import os
import pickle
import re
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import neurun_py
from neurun_py import frontends
from neurun_py.compat import Interpreter
from neurun_py.ir import mapped
from neurun_py.kernels.matmul import embedding
from neurun_py.session import inside
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.tflite_builder import TfliteBuilder

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows maps no files")


@pytest.fixture(params=["model.onnx", "weights", "model.tflite"])
def saved(request, tmp_path, monkeypatch):
    """A session that has no plan for one row yet, the file with its weights, and what it should compute."""
    monkeypatch.setattr(mapped, "LEAST_MAPPED_BYTES", 0)
    b = OnnxBuilder()
    weights = b.noise(512, 8192)
    path, x = tmp_path / request.param.replace("weights", "model.onnx"), b.noise(3, 512)
    if path.suffix == ".onnx":
        model = b.model(b.MatMul(b.input((1, 512), "x", ["rows", 512]), weights), b.Identity(weights[:8]))
        onnx.save(model, path, save_as_external_data=request.param == "weights", location="weights")
    else:
        t = TfliteBuilder()
        product, rows = t.tensor((2, 8192), name="t0"), t.constant(weights[:8], name="t1")
        given = t.input((2, 512))
        given.record.shapeSignature = [-1, 512]
        path.write_bytes(t.finish(t.op("FULLY_CONNECTED", given, weights.T.copy(), None, out=product), rows))
    return neurun_py.load(path), tmp_path / request.param, x, {"t0": x @ weights, "t1": weights[:8]}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_packed_weights_leave_none_of_their_file_in_memory(saved):
    session, path, x, expected = saved
    assert_close(session.run(x), expected)
    kilobytes = re.search(rf"(?s){re.escape(str(path))}\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    assert int(kilobytes[1]) << 10 < path.stat().st_size // 4


def test_a_file_may_be_deleted_or_replaced(saved):
    session, path, x, expected = saved
    assert_close(pickle.loads(pickle.dumps(session)).run(x), expected)
    path.unlink()
    assert_close(session.run(x), expected)
    path.write_bytes(b"another")
    assert_close(session.run(x[:1])["t0"], expected["t0"][:1])


@pytest.mark.parametrize("keeps_size", [False, True])
def test_a_file_that_is_overwritten_spoils_no_plan_and_makes_no_new_one(saved, keeps_size):
    session, path, x, expected = saved
    session.run(x)
    status = path.stat()
    path.write_bytes(bytes(status.st_size if keeps_size else 0))
    os.utime(path, ns=(0, status.st_mtime_ns + 10**9))
    assert_close(session.run(x), expected)
    with pytest.raises(neurun_py.ModelError, match=f"{path.name}: the file has changed since it was loaded"):
        session.run(np.ones((1, 512), np.float32))


def test_a_tflite_file_with_labels_is_not_copied_and_lends_no_view(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "LEAST_MAPPED_BYTES", 0)
    t, path, weights = TfliteBuilder(), tmp_path / "model.tflite", np.ones((2048, 1024), np.float32)
    stored = t.constant(weights)
    path.write_bytes(t.finish(t.op("FULLY_CONNECTED", t.input((1, 1024)), stored, None)))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    model = frontends.read(path)
    tracemalloc.start()
    labels, (_, peak) = model.labels, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert labels == ("cat", "dog") and peak < weights.nbytes // 2
    view = Interpreter(str(path)).tensor(stored.index)()
    path.write_bytes(bytes(path.stat().st_size))
    assert (view == 1).all()


def test_a_huge_table_is_read_where_it_lies(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "LEAST_MAPPED_BYTES", 0)
    monkeypatch.setattr(embedding, "LEAST_LEFT_IN_FILE", 0)
    b = OnnxBuilder()
    table = b.noise(1024, 64)
    model = b.model(b.Neg(b.Gather(table, b.input(np.int64([0]), "ids", ["count"]))))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    session = neurun_py.load(tmp_path / "model.onnx")
    for ids in ([5], [1023, -1024, 7], [3, 3]):
        assert_close(*session.run(np.int64(ids)).values(), -table[ids])
    assert not inside(session).plans.weights._arrays
    with pytest.raises(neurun_py.InputError, match=r"model.onnx.*Gather.*out of range"):
        session.run(np.int64([1024]))
    (tmp_path / "weights").write_bytes(b"")
    with pytest.raises(neurun_py.ModelError, match="weights: the file has changed since it was loaded"):
        session.run(np.int64([5]))
