"""Compiled models give what `load` gives, with numpy alone."""

import os
import pickle
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import neurun_py
from neurun_py import InputError, ModelError, UnsupportedError, compat
from neurun_py.executable import encoding
from neurun_py.executable.targets import X86
from neurun_py.runtime import processor
from support.commands import DIGITS, MIXED, ROOT, SEVEN, neurun, python, refusal
from support.compare import assert_close, assert_equal
from support.decoders import Decoder
from support.onnx_builder import OnnxBuilder
from support.peers import random_feed, run_litert, run_onnxruntime
from support.stored_models import dense, staged, summing

ONE_THREAD = {"threads": 1}
ON_X86 = pytest.mark.skipif(processor.host().architecture != X86, reason="it needs an x86 processor")


def compiled(folder, model, config=ONE_THREAD, **arguments):
    neurun_py.compile(model, folder / "m.neurun", config, **arguments)
    return neurun_py.load_compiled(folder / "m.neurun")


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    path = tmp_path_factory.mktemp("compiled") / "digits.neurun"
    neurun("compile", DIGITS, "-o", path, "--config", MIXED)
    return path


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
@pytest.mark.parametrize("mmap", [False, True])
def test_any_count_of_threads_gives_the_bits_of_load(digits, threads, mmap):
    session, loaded = (
        neurun_py.load_compiled(digits, threads=threads, mmap=mmap),
        neurun_py.load(DIGITS, MIXED, threads=threads),
    )
    feed = random_feed(session.inputs)
    assert_equal(session.run(feed), loaded.run(feed))
    assert_close(session.run(feed), run_litert(DIGITS, feed))
    assert_equal(pickle.loads(pickle.dumps(session)).run(feed), loaded.run(feed))
    for member in ("inputs", "outputs", "labels", "metadata"):
        assert getattr(session, member) == getattr(loaded, member)
    if threads <= 2:
        assert (session.lir(), session.describe()) == (loaded.lir(), loaded.describe())
        assert loaded.lir(verbose=True).endswith(session.lir(verbose=True))


def test_every_shape_of_the_ranges_and_no_other(tmp_path):
    b = OnnxBuilder()
    x = b.input((1, 3, 8, 8), "x", ["batch", 3, 8, "width"])
    model = b.model(b.MaxPool(b.Conv(x, b.noise(8, 3, 3, 3), strides=[2, 2]), kernel_shape=[2, 2])).SerializeToString()
    session, loaded = compiled(tmp_path, model, shapes={"x": "1..2x3x8x5..40"}), neurun_py.load(model, ONE_THREAD)
    assert "width" in session.lir() or "Conv2D" in session.lir()
    for shape in [(batch, 3, 8, width) for batch in (1, 2) for width in range(5, 41)]:
        feed = {"x": b.noise(*shape)}
        assert_equal(session.run(feed), loaded.run(feed))
    assert_close(session.run(feed), run_onnxruntime(model, feed))
    for shape in ((3, 3, 8, 9), (1, 3, 8, 41), (1, 3, 8, 4), (3, 8, 8)):
        with pytest.raises(InputError, match=r'm\.neurun: input "x": it was compiled for 1\.\.2x3x8x5\.\.40, not for'):
            session.run(b.noise(*shape))


def test_stages_branches_and_loops(tmp_path):
    model = staged(tmp_path / "m.onnx")
    session, rng = compiled(tmp_path, model), np.random.default_rng(0)
    for x in [[0, 0, 0, 0], [-1, -2, -3, -4], *rng.integers(-9, 10, (40, 4))]:
        assert_close(session.run(np.float32(x)), run_onnxruntime(model, {"x": np.float32(x)}))


def test_every_mix_of_counts_in_a_chain_of_stages(tmp_path):
    """As PyTorch exports `y[mask] = y[mask] * y[mask] - 4`, thrice, with an index for each use of the mask."""
    b = OnnxBuilder()
    y = b.input((4,), "x")
    for limit in (0.5, -3.0, 0.0):
        first, second, target = (b.Transpose(b.NonZero(b.Greater(y, limit))) for _ in range(3))
        y = b.ScatterND(y, target, b.Sub(b.Mul(b.GatherND(y, first), b.GatherND(y, second)), 4.0))
    model = b.model(y).SerializeToString()
    session = compiled(tmp_path, model)
    for x in np.random.default_rng(0).choice(np.float32([-5, -1, 0.2, 0.9, 3]), (60, 4)):
        assert_close(session.run(x), run_onnxruntime(model, {"x": x}))


def test_a_size_that_the_data_gives_may_be_large(tmp_path):
    b = OnnxBuilder()
    count = b.Cast(b.ReduceSum(b.Relu(b.input((100,), "x"))), to=onnx.TensorProto.INT64)
    model = b.model(b.Softmax(b.Expand(np.float32([1]), count))).SerializeToString()
    session = compiled(tmp_path, model)
    for size in (1, 2, 3, 17, 4095, 4096, 1_000_000):
        feed = {"x": np.float32([size, *[0] * 99])}
        assert_close(session.run(feed), run_onnxruntime(model, feed))


def test_values_that_choose_a_branch_are_found_and_a_setting_must_be_given(tmp_path):
    b, low, high = OnnxBuilder(), OnnxBuilder(prefix="low"), OnnxBuilder(prefix="high")
    x, rate = b.input((2, 3, 4), "x"), b.input(np.int64(0), "rate")
    y = b.If(b.Equal(rate, 16000), then_branch=high.graph(high.Neg(x)), else_branch=low.graph(low.Abs(x)))
    model = b.model(b.ReduceSum(y, b.input(np.int64([2]), "axis"))).SerializeToString()
    with pytest.raises(neurun_py.ConfigError, match="--input axis=VALUE"):
        compiled(tmp_path, model)
    session = compiled(tmp_path, model, values={"axis": 2})
    for rate in (8000, 16000, 44100):
        feed = {**b.feed, "rate": np.array(rate)}
        assert_close(session.run(feed), run_onnxruntime(model, feed))
    with pytest.raises(InputError, match=r'no plan for .*"axis" = 1'):
        session.run({**feed, "axis": np.int64([1])})


def test_negative_values_are_found_and_too_many_must_be_given(tmp_path):
    b = OnnxBuilder()
    model = b.model(b.Slice(b.input((6,), "x"), b.input(np.int64([2]), "start"), [6])).SerializeToString()
    session = compiled(tmp_path, model)
    for start in (-5000, -7, -6, -2, -1, 0, 1, 5, 6, 5000):
        feed = {**b.feed, "start": np.int64([start])}
        assert_equal(session.run(feed), run_onnxruntime(model, feed))
    with pytest.raises(neurun_py.ConfigError, match='the value of "x" decides no plan'):
        compiled(tmp_path, model, values={"x": 1.0})
    b = OnnxBuilder()
    y = b.Slice(b.input((6,), "x"), b.Neg(b.ReduceSum(b.input(np.ones(6, np.int64), "mask"))), [6])
    with pytest.raises(neurun_py.ConfigError, match="--input mask=VALUE"):
        compiled(tmp_path, b.model(y).SerializeToString())


def test_no_input_is_overwritten_and_wrong_arguments_are_named(tmp_path):
    dense(model := tmp_path / "m.onnx", external=True)
    (config := tmp_path / "c.yaml").write_text("threads: 1")
    for output in (tmp_path / "weights", config):
        assert "would be overwritten" in refusal("compile", model, "--shape", "1x64", "-c", config, "-o", output)
    for wrong in ({"targets": None}, {"values": {"x": [[1], []]}}, {"shapes": {"x": f"1..{10**20}x64"}}):
        with pytest.raises(neurun_py.ConfigError, match=next(iter(wrong))):
            compiled(tmp_path, model, **wrong)


def test_variables(tmp_path):
    session = compiled(tmp_path, summing())
    stream = session.stream()
    for step in range(1, 8):
        assert_equal(stream.run(np.ones(3, "f"))["y"], np.float32([1, 2, 3]) + step)
    assert_equal(session.run(np.ones(3, "f"))["y"], np.float32([2, 3, 4]))


@pytest.mark.parametrize("style", ["written", "grouped"])
def test_a_decoder_needs_only_the_range_of_its_tokens(tmp_path, style):
    model = Decoder(style, layers=1).model().SerializeToString()
    session = compiled(tmp_path, model, shapes={"input_ids": "1x1..20", "attention_mask": "1x1..60"})
    for last_logits in (False, True):
        ours, loaded = (each.stream(last_logits=last_logits) for each in (session, neurun_py.load(model, ONE_THREAD)))
        for count in (1, 1, 5, *[1] * 30, 20, 1):
            ids = np.arange(count)[None]
            assert_equal(ours.run(ids), loaded.run(ids))
    with pytest.raises(InputError, match="it was compiled for"):
        ours.run(np.arange(5)[None])


def test_what_cannot_be_compiled_is_named_and_nothing_is_written(tmp_path):
    dense(tmp_path / "m.onnx")
    output = ("-o", tmp_path / "m.neurun")
    assert 'input "x" has open dimensions' in refusal("compile", tmp_path / "m.onnx", *output)
    assert "unknown target 'pentium'" in refusal("compile", DIGITS, *output, "--target", "pentium")
    assert "would be overwritten" in refusal("compile", tmp_path / "m.onnx", "-o", tmp_path / "m.onnx")
    (tmp_path / "c.yaml").write_text("nodes: {2: reference}\nthreads: 1")
    message = refusal("compile", DIGITS, *output, "--config", tmp_path / "c.yaml")
    assert 'node 2 (Conv2D "conv2"): it runs on reference, which needs Python' in message
    assert sorted(os.listdir(tmp_path)) == ["c.yaml", "m.onnx"]


@ON_X86
def test_the_best_target_that_the_processor_can_run_is_chosen(tmp_path, monkeypatch):
    b = OnnxBuilder()
    model = b.model(b.Floor(b.input((9,), "x"))).SerializeToString()
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "")  # the processes that compile lack what they compile for
    neurun_py.compile(model, tmp_path / "m.neurun", ONE_THREAD, ["armv8-a", "x86-64-v4", "x86-64-v2"])
    own = processor.host()
    for features, has_avx512 in ((own.features, "avx512vl" in own.features), (own.features - {"avx512f"}, False)):
        monkeypatch.setattr(processor, "host", lambda features=features: own._replace(features=features))
        session = neurun_py.load_compiled(tmp_path / "m.neurun")
        assert_equal(*session.run(b.feed).values(), np.floor(b.feed["x"]))
        assert ("avx512f" in session._loaded.catalog.needs.features) == has_avx512
    monkeypatch.setattr(processor, "host", lambda: own._replace(features=frozenset()))
    with pytest.raises(
        UnsupportedError, match=r"armv8-a needs aarch64; .*x86-64-v2 needs sse4.1, ssse3; .*--target x86-64$"
    ):
        neurun_py.load_compiled(tmp_path / "m.neurun")


@pytest.mark.parametrize("mmap", [False, True])
def test_a_damaged_or_cut_file(digits, tmp_path, mmap):
    whole, rng, path = digits.read_bytes(), np.random.default_rng(0), tmp_path / "m.neurun"
    places = [*range(0, 400, 3), *rng.integers(0, len(whole), 60), len(whole) - 1]
    flipped = (whole[:n] + bytes([whole[n] ^ 1 << rng.integers(8)]) + whole[n + 1 :] for n in places)
    for content in (*flipped, *(whole[:n] for n in places), whole + b"\0"):
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        with pytest.raises(
            neurun_py.NeurunError, match=r"m\.neurun: it (is cut|is damaged|is not a compiled|has version)"
        ):
            neurun_py.load_compiled(path, mmap=mmap)


def test_a_later_version_and_other_files(digits, tmp_path):
    (tmp_path / "m.neurun").write_bytes(encoding.MAGIC + struct.pack("<Q", 2) + digits.read_bytes()[16:])
    with pytest.raises(UnsupportedError, match="version 2 of the format, and this release reads version 1"):
        neurun_py.load_compiled(tmp_path / "m.neurun")
    for path, cause in ((DIGITS, "not a compiled model"), (tmp_path, "not a regular file"), ("absent", "cannot read")):
        with pytest.raises(ModelError, match=cause):
            neurun_py.load_compiled(path)


def test_only_load_compiled_runs_code_from_a_file(digits, tmp_path):
    renamed = shutil.copy(digits, tmp_path / "model.onnx")
    for load in (neurun_py.load, compat.InferenceSession, compat.Interpreter, lambda x: neurun_py.load(x.read_bytes())):
        with pytest.raises(ModelError, match="it is a compiled model"):
            load(renamed)
    assert "--compiled" in refusal("run", digits)


def test_a_session_outlives_its_file(digits, tmp_path):
    session = neurun_py.load_compiled(path := shutil.copy(digits, tmp_path))
    Path(path).write_bytes(b"")
    feed = random_feed(session.inputs)
    assert_close(session.run(feed), run_litert(DIGITS, feed))


def test_a_file_of_version_1_runs():
    """`stored_models.staged` and `summing`, as release 0.2.0 compiled them for x86-64 and armv8-a, and 2 threads."""
    folder = Path(__file__).with_name("released")
    session = neurun_py.load_compiled(folder / "staged.neurun", threads=2)
    assert_equal(session.run(np.float32([1, -2, 3, 4]))["y"], np.float32([17, 49, 65, 2, -1, 4, 5]))
    assert "(Loop" in session.lir() and session.describe()["steps"]
    stream = neurun_py.load_compiled(folder / "summing.neurun").stream()
    assert [stream.run(np.ones(3, "f"))["y"][0] for _ in range(6)] == [2, 3, 4, 5, 6, 7]


@pytest.fixture(scope="module")
def with_numpy_alone(tmp_path_factory):
    """It runs Python where only numpy and this package can be imported."""
    folder = tmp_path_factory.mktemp("site")
    for path in (ROOT / "neurun_py", *Path(np.__file__).parents[1].glob("numpy*")):
        (folder / path.name).symlink_to(path)
    start = f"import sys; sys.path.insert(0, {str(folder)!r})\n"
    return lambda code: python("-I", "-S", "-c", start + code)


@pytest.mark.skipif(sys.platform == "win32", reason="it makes links")
def test_with_numpy_alone(digits, with_numpy_alone, tmp_path):
    def command(*words):
        return with_numpy_alone(f"from neurun_py.cli import main; sys.exit(main({list(map(str, words))}))")

    (tmp_path / "labels.txt").write_text("\n".join(f"número {n}" for n in range(10)), encoding="utf-8")
    for words in (["run", "--labels", tmp_path / "labels.txt"], ["dump", "--explain"], ["dump", "--format", "json"]):
        assert command(*words, "--compiled", digits).out == neurun(*words, "--compiled", digits) != ""
    assert "Conv2D" in command("bench", "--compiled", digits, "--runs", 2, "--profile").out
    assert "pip install pillow" in command("run", "--compiled", digits, "--input", SEVEN).err
    for words in (["run", DIGITS], ["compile", DIGITS, "-o", tmp_path / "m"], ["check", "cpu"], ["warmup", DIGITS]):
        outcome = command(*words)
        assert outcome.status == 2 and "this needs the compiler" in outcome.err, outcome
    outcome = with_numpy_alone(f"import neurun_py; neurun_py.load({str(DIGITS)!r})")
    assert "UnsupportedError: this needs the compiler" in outcome.err
