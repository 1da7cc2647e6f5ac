"""`load` refuses all that is lacking at once, whatever the shapes are, and nothing that no output needs."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import neurun_py
from neurun_py import UnsupportedError
from support.onnx_builder import OnnxBuilder
from support.tflite_builder import TfliteBuilder

OPEN = ["batch", 2, "a", "b", "c", "d"]


def hypervolume(b, x):
    """Only its converter refuses it."""
    return b.Conv(x, np.ones((2, 2, 1, 1, 1, 1), np.float32))


def graph_of(prefix, build):
    inner = OnnxBuilder(prefix=prefix)
    return inner.graph(*build(inner))


def test_one_error_lists_what_converters_refuse_under_open_shapes():
    b = OnnxBuilder(23)
    x = b.Dropout(b.Relu(hypervolume(b, b.input((1, 2, 3, 3, 3, 3), declared=OPEN))), 0.5, True)
    y = b.QuantizeLinear(x, 0.1, precision=TensorProto.FLOAT16)
    with pytest.raises(UnsupportedError, match=r"(?s)Det.*Conv.*spatial.*Dropout.*training.*precision = 10"):
        b.load(y, b.Det(b.input((2, 2))))


@pytest.mark.parametrize("place", ["a later stage", "a loop", "both branches"])
def test_what_waits_for_a_run_is_refused_at_load(place):
    b = OnnxBuilder()
    x = b.input((1, 2, 3, 3, 3, 3))
    if place == "a later stage":
        y = hypervolume(b, b.Compress(x, b.input(np.bool_([1, 0, 1])), axis=2))
    elif place == "a loop":
        body = OnnxBuilder(prefix="body")
        body.input(np.int64(0), "number")
        graph = body.graph(body.input(np.True_, "going"), hypervolume(body, body.input(b.feed[x], "state")))
        y = b.Loop(b.input(np.int64(2)), None, x, body=graph)
    else:
        branches = {f"{role}_branch": graph_of(role, lambda g: [hypervolume(g, x)]) for role in ("then", "else")}
        y = b.If(b.Greater(b.ReduceMax(x, keepdims=0), 0.0), **branches)
    with pytest.raises(UnsupportedError, match=r"Conv.*spatial"):
        b.load(y)


def test_a_branch_that_a_guessed_shape_takes_is_no_reason_to_refuse():
    b = OnnxBuilder()
    x = b.input((1, 2, 3, 3, 3, 3), declared=OPEN)
    branches = graph_of("then", lambda g: [g.Neg(x)]), graph_of("else", lambda g: [hypervolume(g, x)])
    y = b.If(b.Equal(b.Gather(b.Shape(x), 2), 3), then_branch=branches[0], else_branch=branches[1])
    np.testing.assert_array_equal(b.load(y).run(b.feed)[y], -b.feed[x])


def test_a_value_that_a_run_gives_is_no_reason_to_refuse():
    b = OnnxBuilder()
    b.check(b.Dropout(b.input((3,)), 0.5, b.input(np.False_)))


def test_tflite_refuses_at_load_what_a_later_stage_holds():
    b = TfliteBuilder()
    places = b.op("CAST", b.op("WHERE", b.input((4,), "bool"), out=b.tensor((1, 1), "int64")), out=b.tensor((1, 1)))
    y = b.op("FULLY_CONNECTED", places, np.ones((2, 1), np.float32), None, out=b.tensor((1, 2)), weightsFormat=1)
    with pytest.raises(UnsupportedError, match=r"shuffled weights \(node 2\).*different widths \(node 3\)"):
        neurun_py.load(b.finish(b.op("BITCAST", y, out=b.tensor((1, 2, 2), "int16"))))


def test_outputs_that_nothing_reads():
    b = OnnxBuilder(9)
    x, ones = b.input((2, 3, 4)), np.ones(3, np.float32)
    normalized, _, running_variance, *_ = b.BatchNormalization(x, ones, ones, ones, ones, outputs=5)
    statistics = b.node("com.microsoft.SkipLayerNormalization", x, x, b.noise(4), outputs=4)
    b.Neg(statistics[1])  # which leads to no output
    b.check(normalized, running_variance, statistics[0])


def test_what_only_unread_outputs_of_a_body_need():
    b = OnnxBuilder()
    x = b.input((20, 2, 2))
    branches = {f"{role}_branch": graph_of(role, lambda g: [g.Det(x), g.Neg(x)]) for role in ("then", "else")}
    chosen = b.If(b.Greater(b.ReduceMax(x, keepdims=0), 0.0), outputs=2, **branches)[1]
    body = OnnxBuilder(prefix="body")
    matrix = body.input((2, 2), "matrix")
    body.Det(matrix)
    settings = {"num_scan_inputs": 1, "scan_output_directions": [0, 1], "scan_output_axes": [0, 2]}
    scanned = b.Scan(x, body=body.graph(body.Det(matrix), body.Abs(matrix)), outputs=2, **settings)[1]
    nodes = [helper.make_node("Det", ["x"], ["a"]), helper.make_node("Exp", ["x"], ["b"])]
    b.functions.append(helper.make_function("mine", "Two", ["x"], ["a", "b"], nodes, [helper.make_opsetid("", 17)]))
    b.check(chosen, scanned, b.node("mine.Two", x, outputs=2)[1])


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda b, x: b.node("ai.onnx.ml.TreeEnsembleRegressor", x), "decision trees.*run the model in ONNX Runtime"),
        (lambda b, x: b.Cast(x, to=TensorProto.STRING), "string.*process the text in Python"),
        (lambda b, x: b.node("com.microsoft.Tokenizer", x), "process the text in Python"),
        (lambda b, x: b.Cast(x, to=TensorProto.FLOAT8E4M3FN), "float8e4m3fn.*export the model with float16"),
    ],
)
def test_what_stays_out_says_what_to_do(build, advice):
    b = OnnxBuilder(21)
    with pytest.raises(UnsupportedError, match=advice):
        b.load(build(b, b.input((2,))))


def test_an_ort_file_says_what_to_load(tmp_path):
    ort, b = pytest.importorskip("onnxruntime"), OnnxBuilder()
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 3
    ort.InferenceSession(b.model(b.Neg(b.input((2,)))).SerializeToString(), options)
    with pytest.raises(UnsupportedError, match=r"\.ort format.*load the \.onnx"):
        neurun_py.load(tmp_path / "model.ort")
