"""The same calls on our InferenceSession and on ONNX Runtime's."""

import logging
import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from neurun_py import InputError, NeurunError, compat
from neurun_py.session import config_of
from support.compare import assert_close
from support.onnx_builder import REFERENCE, OnnxBuilder
from support.shared import shared_path

ort = pytest.importorskip("onnxruntime")


@pytest.fixture
def path(tmp_path):
    b = OnnxBuilder()
    x, ids = b.input((2, 4), "x", declared=["batch", 4]), b.input(np.int64([0]), "ids", declared=[None])
    scores = b.Softmax(b.MatMul(x, b.noise(4, 3)))
    model = b.model(
        helper.make_tensor_value_info(scores, TensorProto.FLOAT, ["batch", 3]),
        helper.make_tensor_value_info(b.Greater(b.ReduceSum(ids, keepdims=0), 4), TensorProto.BOOL, []),
    )
    helper.set_model_props(model, {"character": "a\nb"})
    model.producer_name, model.doc_string, model.domain, model.model_version = "tests", "A model.", "org.example", 3
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


FEED = {"x": np.arange(12, dtype=np.float32).reshape(3, 4) / 10, "ids": np.int64([1, 2, 3])}


def signature(session):
    return [[(arg.name, arg.type, arg.shape) for arg in args] for args in (session.get_inputs(), session.get_outputs())]


def metadata(session):
    names = "custom_metadata_map description domain graph_description graph_name producer_name version"
    return {name: getattr(session.get_modelmeta(), name) for name in names.split()}


@pytest.mark.parametrize("source", [str, lambda path: path, lambda path: path.read_bytes()])
def test_description(path, source):
    ours, theirs = (
        runtime.InferenceSession(source(path), providers=["CPUExecutionProvider"]) for runtime in (compat, ort)
    )
    assert signature(ours) == signature(theirs)
    assert metadata(ours) == metadata(theirs)
    for method in ("get_providers", "get_provider_options", "get_overridable_initializers"):
        assert getattr(ours, method)() == getattr(theirs, method)()


@pytest.mark.parametrize("name", ["ocr_direction.onnx", "ocr_detection.onnx", "tasks/silero_vad.onnx"])
def test_description_of_published_models(name):
    ours, theirs = (runtime.InferenceSession(shared_path(f"models/{name}")) for runtime in (compat, ort))
    assert signature(ours)[0] == signature(theirs)[0]
    assert metadata(ours) == metadata(theirs)
    # ONNX Runtime may infer a name for a dimension of an output that the file leaves without one.
    for mine, other in zip(ours.get_outputs(), theirs.get_outputs(), strict=True):
        assert (mine.name, mine.type) == (other.name, other.type)
        assert all(a == b or (a is None and isinstance(b, str)) for a, b in zip(mine.shape, other.shape, strict=True))


@pytest.mark.parametrize("names", [None, [], ["t3"], ["t3", "t1"]])
def test_run(path, names):
    ours, theirs = compat.InferenceSession(path, config=REFERENCE), ort.InferenceSession(path)
    assert_close(ours.run(names, FEED), theirs.run(names, FEED))
    assert_close(ours.run(names, FEED, compat.RunOptions()), theirs.run(names, FEED, ort.RunOptions()))
    lists = {name: array.tolist() for name, array in FEED.items()}
    assert_close(ours.run(output_names=names, input_feed=lists), theirs.run(output_names=names, input_feed=lists))


@pytest.mark.parametrize(
    ("names", "feed", "culprit"),
    [
        (["missing"], FEED, "missing"),
        (None, {"x": FEED["x"]}, "ids"),
        (None, {**FEED, "extra": FEED["x"]}, "extra"),
        (None, {**FEED, "x": FEED["x"].T}, "x"),
    ],
)
def test_both_refuse_the_same_calls(path, names, feed, culprit):
    with pytest.raises(InputError, match=f'"{culprit}"'):
        compat.InferenceSession(path, config=REFERENCE).run(names, feed)
    with pytest.raises(Exception, match=culprit):
        ort.InferenceSession(path).run(names, feed)


@pytest.mark.parametrize("runtime", [compat, ort])
def test_a_missing_input_is_a_value_error(path, runtime):
    with pytest.raises(ValueError, match="ids"):
        runtime.InferenceSession(path).run(None, {"x": FEED["x"]})


@pytest.mark.parametrize("runtime", [compat, ort])
def test_threads_and_optimisation_are_honoured_in_silence(path, runtime, caplog):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = 3, 1, 4
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    config = config_of(compat.InferenceSession(path, options, config=REFERENCE).session)
    assert (config.threads, config.optimize, list(config.backends)) == (3, False, ["reference"])
    assert not caplog.records


@pytest.mark.parametrize("runtime", [compat, ort])
def test_what_cannot_be_honoured_is_reported(path, runtime, caplog):
    options = runtime.SessionOptions()
    options.enable_profiling, options.execution_mode = True, runtime.ExecutionMode.ORT_PARALLEL
    providers = ["CUDAExecutionProvider", ("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    compat.InferenceSession(path, options, providers, config=REFERENCE, disabled_optimizers=["x"])
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    for named in ("enable_profiling", "ORT_PARALLEL", "CUDA", "arena_extend_strategy", "disabled_optimizers"):
        assert named in record.getMessage()


def test_silence_is_kept_where_the_program_asks_for_errors_only(path, caplog, monkeypatch):
    monkeypatch.setattr("neurun_py.compat.environment._default_severity", 2)
    caplog.set_level(logging.INFO, "neurun_py")
    options = compat.SessionOptions()
    options.enable_mem_pattern = False
    for default, own in [(2, -1), (2, 3), (3, -1), (3, 1)]:
        compat.set_default_logger_severity(default)
        options.log_severity_level = own
        compat.InferenceSession(path, options, config=REFERENCE)
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO", "INFO", "WARNING"]


def test_other_switches_are_reported_once(path, caplog, tmp_path):
    options, run_options = compat.SessionOptions(), compat.RunOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.add_session_config_entry("session.key", "1")
    options.add_provider("OtherExecutionProvider", {})
    options.register_custom_ops_library("mine.so")
    run_options.add_run_config_entry("run.key", "2")
    assert (options.get_session_config_entry("session.key"), run_options.get_run_config_entry("run.key")) == ("1", "2")
    session = compat.InferenceSession(path, options, config=REFERENCE)
    for _ in range(2):
        session.run(None, FEED, run_options)
    compat.enable_telemetry_events()
    compat.set_seed(3)
    for named in ("optimised.onnx", "session.key=1", "OtherExecution", "mine.so", "run.key=2", "telemetry", "set_seed"):
        assert caplog.text.count(named) == 1


@pytest.mark.parametrize("runtime", [compat, ort])
def test_what_clients_count_on(path, runtime):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = -1
    session = runtime.InferenceSession(path, options, enable_fallback=0)
    session.disable_fallback()
    assert (session._model_path, session.end_profiling()) == (str(path), "")
    lists = session.run(None, {"x": [[1, 2, 3, 4]], "ids": [2]})
    assert_close(lists, session.run(None, {"x": np.float32([[1, 2, 3, 4]]), "ids": np.int64([2])}))


def test_a_scalar_may_come_as_a_list_of_one():
    b = OnnxBuilder()
    model = b.model(b.Mul(b.input((3,), "x"), b.input(np.float32(0), "gain"))).SerializeToString()
    for gain in ([2], np.float32([2])):
        feed = {"x": b.feed["x"], "gain": gain}
        assert_close(*(runtime.InferenceSession(model).run(None, feed) for runtime in (compat, ort)))


def test_a_seeded_sampler_goes_on_from_run_to_run():
    b = OnnxBuilder()
    model = b.model(b.Multinomial(b.input(np.zeros((1, 10), np.float32), "x"), seed=1.0)).SerializeToString()
    ours, theirs = (runtime.InferenceSession(model) for runtime in (compat, ort))
    drawn = [[session.run(None, b.feed)[0].item() for _ in range(30)] for session in (ours, theirs)]
    assert drawn[0] == drawn[1] and len(set(drawn[0])) > 5
    assert pickle.loads(pickle.dumps(ours)).run(None, b.feed)[0].item() == drawn[0][0]


def test_a_seeded_model_takes_an_overridden_initializer():
    b = OnnxBuilder()
    y = b.Add(b.RandomUniformLike(b.input((3,), "x"), seed=2.0), b.input((3,), "offset"))
    model = b.model(y)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3, np.float32), "offset"))
    ours, theirs = (runtime.InferenceSession(model.SerializeToString()) for runtime in (compat, ort))
    for extra in ({}, {"offset": np.full(3, 100, np.float32)}) * 4:
        feed = {"x": b.feed["x"], **extra}
        assert_close(ours.run(None, feed), theirs.run(None, feed))


def test_a_session_pickles_and_one_of_the_first_release_opens():
    b = OnnxBuilder()
    session = compat.InferenceSession(b.model(b.Neg(b.input((1,), "x"))).SerializeToString(), config=REFERENCE)
    older = object.__new__(compat.InferenceSession)
    vars(older).update(session=session.session, _options=compat.SessionOptions(), _origin="model bytes")
    for each in (session, older):
        assert pickle.loads(pickle.dumps(each)).run(None, {"x": [2]}) == [-2]


def terminated(runtime):
    options = runtime.RunOptions()
    options.terminate = True
    return options


@pytest.mark.parametrize(
    "attempt",
    [
        lambda runtime, path: runtime.InferenceSession(path.with_name("absent.onnx")),
        lambda runtime, path: runtime.InferenceSession(path.read_bytes()[:50]),
        lambda runtime, path: runtime.InferenceSession(path.read_bytes().replace(b"Softmax", b"Softmix")),
        lambda runtime, path: runtime.InferenceSession(path).run(["missing"], FEED),
        lambda runtime, path: runtime.InferenceSession(path).run(None, {**FEED, "x": FEED["x"].T}),
        lambda runtime, path: runtime.InferenceSession(path).run(None, {**FEED, "x": FEED["x"] > 0}),
        lambda runtime, path: runtime.InferenceSession(path).run(None, FEED, terminated(runtime)),
        lambda runtime, path: runtime.RunOptions().get_run_config_entry("absent"),
    ],
)
def test_an_error_is_also_of_the_class_that_onnx_runtime_raises(path, attempt):
    with pytest.raises(Exception) as theirs:
        attempt(ort, path)
    with pytest.raises(NeurunError) as ours:
        attempt(compat, path)
    for error in (ours.value, pickle.loads(pickle.dumps(ours.value))):
        assert isinstance(error, theirs.type) and str(error) == str(ours.value)


def test_the_shapes_and_types_of_outputs_are_inferred():
    b = OnnxBuilder()
    x = b.input((2, 4), "x", declared=["batch", 4])
    vague = helper.make_tensor_value_info(b.MatMul(x, b.noise(4, 3)), TensorProto.FLOAT, ["batch", "classes"])
    model = b.model(vague, b.ArgMax(x, axis=1), b.Concat(x, x, axis=0)).SerializeToString()
    assert signature(compat.InferenceSession(model)) == signature(ort.InferenceSession(model))


@pytest.mark.parametrize("runtime", [compat, ort])
def test_private_attributes_node_args_as_keys_and_none_in_a_feed(path, runtime):
    session = runtime.InferenceSession(path)
    assert [(arg.name, arg.shape) for arg in session._inputs_meta] == [("x", ["batch", 4]), ("ids", [None])]
    assert [arg.name for arg in session._outputs_meta] == ["t1", "t3"]
    assert (session._model_meta.version, session._providers) == (3, ["CPUExecutionProvider"])
    numbers = {arg: n for n, arg in enumerate([*session.get_inputs(), *session.get_outputs()])}
    assert [numbers[arg] for arg in (*session.get_inputs(), *session.get_outputs())] == [0, 1, 2, 3]
    assert_close(session.run(None, {**FEED, "unused": None}), session.run(None, FEED))
    with pytest.raises(Exception, match="ids"):
        session.run(None, {**FEED, "ids": None})
    session._inputs_meta = []
    assert session._inputs_meta == []


@pytest.mark.parametrize("way", ["initializer", "constant node", "external", "file in memory", "none"])
def test_onnx_runtimes_own_options_replace_weights(way, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]> g(float[n] x) => (float[n] y)
        { c = Constant<value = float[2] {3, 4}>()  m = Mul(x, w)  y = Add(m, c) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2]), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=way != "initializer", location="w.bin", size_threshold=0)
    options, array = ort.SessionOptions(), np.float32([5, 6])
    value = ort.OrtValue.ortvalue_from_numpy(array)
    if way == "external":
        options.add_external_initializers(["w"], [value])
    elif way == "file in memory":
        options.add_external_initializers_from_files_in_memory(["w.bin"], [array], [8])
    elif way != "none":
        options.add_initializer("w" if way == "initializer" else "c", value)
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    options.enable_profiling, options.optimized_model_filepath = True, "optimised.onnx"
    feed = {"x": np.float32([1, 10])}
    ours = compat.InferenceSession("m.onnx", options, config=REFERENCE).run(None, feed)
    assert "session.set_denormal_as_zero=0" in caplog.text
    assert options.enable_profiling
    assert {file.name for file in tmp_path.iterdir()} <= {"m.onnx", "w.bin"}
    options.enable_profiling, options.optimized_model_filepath = False, ""
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert_close(ours, ort.InferenceSession("m.onnx", options).run(None, feed))
    assert (ours[0].tolist() == [4, 24]) == (way == "none")


def test_own_options_that_cannot_be_read_are_refused_and_run_entries_reported(path, caplog):
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    compat.InferenceSession(path, options, config=REFERENCE).run(None, FEED, run_options)
    assert "shrinkage=cpu:0" in caplog.text
    options.add_session_config_entry("session.load_model_format", "ORT")
    with pytest.raises(InputError, match="cannot read ONNX Runtime's own SessionOptions"):
        compat.InferenceSession(path, options)


@pytest.mark.parametrize("maker", [compat, ort])
def test_options_fix_open_dimensions_and_replace_initializers(path, maker):
    model = onnx.load(path)
    model.graph.input[1].type.tensor_type.shape.dim[0].denotation = "DATA_TIME"
    onnx.save(model, path)
    sessions, weights = [], np.arange(12, dtype=np.float32).reshape(4, 3)
    values = [runtime.OrtValue.ortvalue_from_numpy(weights) for runtime in (maker, ort)]
    for runtime, kind, value in zip((compat, ort), (maker, ort), values, strict=True):
        options = kind.SessionOptions()
        options.add_free_dimension_override_by_name("batch", 3)
        options.add_free_dimension_override_by_denotation("data_time", 3)
        options.add_initializer("tc0", value)
        sessions.append(runtime.InferenceSession(path, options))
    assert signature(sessions[0]) == signature(sessions[1])
    assert_close(*(session.run(None, FEED) for session in sessions))
    options = compat.SessionOptions()
    options.add_initializer("tc0", compat.OrtValue.ortvalue_from_numpy(weights.T))
    with pytest.raises(InputError, match='"tc0" has another type or shape'):
        compat.InferenceSession(path, options)
