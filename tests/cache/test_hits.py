"""What a process gets from the cache of executables, and what it then leaves unimported."""

import json
import shutil

import numpy as np
import onnx
import pytest

import neurun_py
from neurun_py import compat
from support.commands import DIGITS, attempt, neurun, python
from support.compare import assert_close, assert_equal
from support.decoders import Decoder
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime
from support.stored_models import dense, staged, summing

pytestmark = [pytest.mark.caches, pytest.mark.usefixtures("cache")]

START = "import json, sys, numpy as np, neurun_py, neurun_py.compat as compat\n"
END = """
heavy = ("llvmlite", "numba", "onnx", "google", "flatbuffers", "circle_schema", "elftools")
ours = [f"neurun_py.{name}" for name in ("ir", "frontends", "passes", "simd", "kernels", "backends", "compiler")]
print(json.dumps([result, [name for name in (*heavy, *ours) if name in sys.modules]]))
"""


def here_and_in_a_new_process(program, later=""):
    """The `result` of the program here, after a new process has given the same without the compiler."""
    scope = {}
    exec(START + program, scope)
    outcome = python("-c", START + (later or program) + END)
    assert outcome.status == 0, outcome.err
    result, imported = json.loads(outcome.out)
    assert imported == []
    assert later or result == json.loads(json.dumps(scope["result"]))
    return result


def test_load_gives_the_same_bits_and_the_same_plan():
    result = here_and_in_a_new_process(f"""
session = neurun_py.load({str(DIGITS)!r}, {{"nodes": {{2: "acl_like"}}, "backends": ["cpu"]}})
(y,) = session.run(np.linspace(0, 1, 784, dtype="f").reshape(session.inputs[0].shape)).values()
result = y.tolist(), session.lir(), session.describe(), repr(session.outputs), session.labels, session.metadata
""")
    assert "Permute" in result[1]


def test_a_size_that_no_process_has_used_needs_no_compiler(tmp_path):
    model = dense(tmp_path / "m.onnx")
    program = f"""
session = neurun_py.load({str(tmp_path / "m.onnx")!r})
result = session.run(np.ones((ROWS, 64), "f"))["y"].tolist(), session.describe()
"""
    y, description = here_and_in_a_new_process(program.replace("ROWS", "20"), program.replace("ROWS", "27"))
    assert_close(np.float32(y), run_onnxruntime(model, {"x": np.ones((27, 64), "f")})["y"])
    fresh = neurun_py.load(model)
    fresh.run(np.ones((27, 64), "f"))
    assert description == fresh.describe()


def test_stages_branches_and_loops(tmp_path):
    staged(tmp_path / "m.onnx")
    here_and_in_a_new_process(f"""
session = neurun_py.load({str(tmp_path / "m.onnx")!r})
result = [session.run(np.float32(x))["y"].tolist() for x in ([1, -2, 3, 4], [-1, -2, -3, 1], [5, 6, 0, -1])]
result += [session.lir()]
""")


def test_a_later_stage_is_compiled_behind_a_cached_one(tmp_path, compiled):
    model = staged(tmp_path / "m.onnx")
    for x in ([1, -2, 3, 4], [-1, -2, -3, 1], [0, 0, 0, 0], [1, -2, 3, 4]):
        before, feed = len(compiled), {"x": np.float32(x)}
        assert_close(neurun_py.load(tmp_path / "m.onnx").run(feed), run_onnxruntime(model, feed))
    assert len(compiled) == before > 0


def test_a_decoder_in_a_stream(tmp_path):
    onnx.save(Decoder("grouped").model(), tmp_path / "m.onnx")
    here_and_in_a_new_process(f"""
stream = neurun_py.load({str(tmp_path / "m.onnx")!r}).stream()
result = [stream.run([ids])["logits"].tolist() for ids in ([1, 2, 3], [4], [5])]
""")


def test_variables_in_a_stream_and_in_the_interpreter(tmp_path):
    (tmp_path / "m.tflite").write_bytes(summing())
    result = here_and_in_a_new_process(f"""
path, x = {str(tmp_path / "m.tflite")!r}, np.ones(3, "f")
stream, interpreter = neurun_py.load(path).stream(), compat.Interpreter(path)
interpreter.allocate_tensors()
(given,), (taken,) = interpreter.get_input_details(), interpreter.get_output_details()
result = []
for _ in range(6):
    interpreter.set_tensor(given["index"], x)
    interpreter.invoke()
    result.append([stream.run(x)["y"].tolist(), interpreter.get_tensor(taken["index"]).tolist()])
""")
    assert result[-1] == [[7, 8, 9]] * 2


def test_warmup_fills_it_for_load_and_the_adapters_under_any_name(tmp_path):
    dense(tmp_path / "m.onnx")
    neurun("warmup", tmp_path / "m.onnx", "--shape", "1..100x64")
    neurun("warmup", DIGITS)
    shutil.copy(tmp_path / "m.onnx", tmp_path / "copy.onnx")
    result = here_and_in_a_new_process(
        "",
        f"""
session = compat.InferenceSession({str(tmp_path / "copy.onnx")!r})
result = [session.run(None, {{"x": np.ones((rows, 64), "f")}})[0].shape for rows in (1, 2, 7, 63, 64, 100)]
result += [session.get_outputs()[0].shape]
interpreter = compat.Interpreter(model_content=open({str(DIGITS)!r}, "rb").read())
interpreter.allocate_tensors()
interpreter.invoke()
""",
    )
    assert result[-2:] == [[100, 48], ["rows", 48]]


def test_the_placement_warns_on_a_hit_too_and_names_the_file_as_it_is_called_now(tmp_path, caplog, compiled):
    b = OnnxBuilder()
    onnx.save(b.model(b.Relu(b.Conv(b.input((1, 2, 4, 4)), b.noise(2, 2, 1, 1)))), tmp_path / "a.onnx")
    shutil.copy(tmp_path / "a.onnx", tmp_path / "b.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("neurun_py.backends.acl_like.AclLikeBackend.refusal", lambda *_: "it is picky")
        for name in "ab":
            neurun_py.load(tmp_path / f"{name}.onnx", {"nodes": {0: "acl_like"}, "fallback": True}).run(b.feed)
    first, second = caplog.messages
    assert len(compiled) == 1 and "it is picky" in first and second == first.replace("a.onnx", "b.onnx")


def test_the_verbose_lir_of_a_cached_plan(tmp_path):
    dense(tmp_path / "m.onnx")
    sessions = [neurun_py.load(tmp_path / "m.onnx") for _ in range(2)]
    results = [session.run(np.ones((5, 64), "f")) for session in sessions]
    assert_equal(*results)
    assert sessions[0].lir(verbose=True) == sessions[1].lir(verbose=True)


@pytest.mark.usefixtures("either_size")
def test_plans_share_their_weights_whichever_session_made_them(tmp_path, cache):
    dense(tmp_path / "m.onnx")
    neurun_py.load(tmp_path / "m.onnx").run(np.ones((20, 64), "f"))
    session = neurun_py.load(tmp_path / "m.onnx")
    for rows in (20, 200):
        session.run(np.ones((rows, 64), "f"))
    first, second = (max(plan.executable.arrays, key=np.size) for plan in session._plans.plans)
    assert np.shares_memory(first, second)
    assert (len(list(cache.rglob("*.plan"))), len(list(cache.rglob("*.weights")))) == (2, 1)


def test_the_command_shows_and_clears_only_its_own_files(tmp_path, cache):
    dense(tmp_path / "m.onnx")
    session = compat.InferenceSession(tmp_path / "m.onnx")
    expected = session.run(None, {"x": np.ones((2, 64), "f")})
    (cache / "models" / "yolo").mkdir()
    mine = {cache / name for name in ("notes.txt", "face.weights", "2026-12.draft", "models/yolo/0.fact")}
    for path in mine:
        path.write_text("mine")
    assert neurun("cache").splitlines()[-1].split()[2::3] == ["1", str(tmp_path / "m.onnx")]
    assert "deleted" in neurun("cache", "--clear")
    assert {path for path in cache.rglob("*") if path.is_file()} == mine
    assert_equal(session.run(None, {"x": np.ones((2, 64), "f")}), expected)


def test_warmup_says_what_it_could_not_store(tmp_path):
    (tmp_path / "c.yaml").write_text("cache: false")
    assert "the cache is off" in attempt("warmup", DIGITS, "--config", tmp_path / "c.yaml").err
    assert "a step in Python" in attempt("warmup", DIGITS, "--backend", "reference").err


def test_a_light_later_stage_takes_any_count(tmp_path, compiled):
    b = OnnxBuilder()
    x = b.input((5000,), "x")
    onnx.save(b.model(b.Neg(b.Compress(x, b.Greater(x, 0.0), axis=0))), path := tmp_path / "m.onnx")
    for count in (2, 100, 5000):
        feed = {"x": np.float32(np.arange(5000) < count)}
        assert_close(neurun_py.load(path).run(feed), run_onnxruntime(path, feed))
    assert len(compiled) == 2


def test_plans_share_a_later_stage_only_where_they_leave_the_same_one(tmp_path, compiled):
    b = OnnxBuilder()
    x, mask = b.input((2,), "x", ["n"]), b.input((3,), "mask")
    length = b.Cast(b.Shape(x), to=onnx.TensorProto.FLOAT)  # a constant for the lengths 0 and 1
    onnx.save(b.model(b.Add(b.Compress(mask, b.Greater(mask, 0.0), axis=0), length)), path := tmp_path / "m.onnx")
    for size, plans in ((0, 2), (1, 2), (2, 2), (5000, 1), (0, 0), (1, 0), (7, 0), (6000, 0)):
        feed = {"x": np.ones(size, "f"), "mask": np.float32([1, -1, 2])}
        compiled.clear()
        assert_close(neurun_py.load(path).run(feed), run_onnxruntime(path, feed))
        assert len(compiled) == plans, size
