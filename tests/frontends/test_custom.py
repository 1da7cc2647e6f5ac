"""Operators that a user defines. The peers run the same arithmetic, spelled in their own operators."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from onnx import helper, numpy_helper

import neurun_py
from neurun_py import (
    BackendError,
    ConfigError,
    InputError,
    ModelError,
    NeurunError,
    UnsupportedError,
    register_operator,
)
from neurun_py.config import operators
from neurun_py.frontends import custom
from neurun_py.ir import TensorType
from neurun_py.session import inside
from support.commands import install_plug_in
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder
from support.peers import run_litert, run_onnxruntime
from support.shared import shared_model
from support.tflite_builder import Scale, TfliteBuilder

X = np.random.default_rng(0).uniform(-1, 1, (1, 5, 6, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def _nothing_registered(monkeypatch):
    monkeypatch.setattr(operators, "REGISTERED", {})


def same(attributes, x):
    return x


def onnx_model(kind, **attributes):
    b = OnnxBuilder()
    return b.model(b.node(kind, b.input(X, "x"), **attributes)).SerializeToString()


def tflite_model(kind, *others, scale=None, **options):
    b = TfliteBuilder()
    x = b.input(X.shape, "int8" if scale else "float32", scale, "x")
    return b.finish(b.op(kind, x, *others, out=b.tensor((), x.dtype, scale and Scale(0.05, 5), "y"), **options))


@pytest.mark.parametrize("backend", ["cpu", "acl_like"])
def test_onnx_with_attributes_an_absent_input_two_outputs_and_open_sizes(backend):
    def shape_rule(attributes, x, absent, offset):
        return [x, TensorType((x.shape[0], *x.shape[2:]), np.float32)]

    def function(attributes, x, absent, offset):
        assert absent is None and attributes["mode"] == "sum"
        return x * attributes["gain"] + offset, x.sum(1) * attributes["table"].astype(np.float64)

    def model(is_custom):
        b, table = OnnxBuilder(), np.arange(4, dtype=np.float32)
        x = b.MaxPool(b.input(X, "x", ["n", 5, "h", 4]), kernel_shape=[2, 1])
        if is_custom:
            settings = {"gain": 3.0, "mode": "sum", "table": numpy_helper.from_array(table)}
            y, z = b.node("com.example.Both", x, None, 2.0, outputs=2, **settings)
        else:
            y, z = b.Add(b.Mul(x, 3.0), 2.0), b.Mul(b.ReduceSum(x, [1], keepdims=0), table)
        return b.model(b.MaxPool(y, kernel_shape=[2, 2]), z).SerializeToString()

    register_operator("com.example.Both", shape_rule, function)
    session = neurun_py.load(model(True), {"backends": [backend, "reference"]})
    for x in (X.repeat(2, 0), X.repeat(3, 0).repeat(2, 2)):
        assert_close(list(session.run(x).values()), list(run_onnxruntime(model(False), x).values()))
    assert len(inside(session).plans.plans) == 1
    assert "operator=com.example.Both" in session.lir(verbose=True)


def test_tflite_with_options():
    def function(attributes, x):
        return np.where(x < 0, x * flexbuffers.Loads(attributes["options"])["slope"], x)

    model = tflite_model("Leak", custom_options=bytes(flexbuffers.Dumps({"slope": 0.25})))
    with pytest.raises(UnsupportedError, match="custom operator Leak"):
        neurun_py.load(model)
    register_operator("Leak", same, function)
    assert_equal(neurun_py.load(model).run(X), run_litert(tflite_model("LEAKY_RELU", alpha=0.25), X))


def test_tflite_on_stored_values_with_their_scales():
    def function(attributes, x, absent):
        before, after = attributes["inputs"][0].quantization, attributes["outputs"][0].quantization
        steps = (x.astype(int) - before.zero_point) * before.scale / after.scale
        return (np.round(steps) + after.zero_point).astype(np.int8)

    register_operator("Rescale", lambda _, x, absent: x, function)
    x, scale = (X * 50).astype(np.int8), Scale(0.1, -3)
    session = neurun_py.load(tflite_model("Rescale", None, scale=scale))
    assert_equal(session.run(x), run_litert(tflite_model("QUANTIZE", scale=scale), x))


def test_the_declared_outputs_serve_a_published_model():
    register_operator("PosenetDecoderOp", lambda attributes, *_: attributes["outputs"], same)
    session = neurun_py.load(shared_model("refused/posenet_custom_op"), {"backends": ["reference"]})
    assert len(session.outputs) == 4 and "Custom" in session.lir()


@pytest.mark.parametrize(("name", "model"), [("Mine", tflite_model), ("com.example.Mine", onnx_model)])
def test_by_an_entry_point(tmp_path, monkeypatch, name, model):
    source = "PAIR = (lambda attributes, x: x, lambda attributes, x: -x)"
    install_plug_in(tmp_path, monkeypatch, name, source, "PAIR", custom.ENTRY_POINT_GROUP)
    assert_equal(list(neurun_py.load(model(name)).run(X).values()), [-X])
    register_operator(name, same, lambda _, x: 2 * x)
    assert_equal(list(neurun_py.load(model(name)).run(X).values()), [2 * X])


@pytest.mark.parametrize(("source", "cause"), [("import absent", "ModuleNotFoundError"), ("PAIR = 3", "no pair")])
@pytest.mark.parametrize("model", [tflite_model, onnx_model])
def test_a_broken_entry_point_is_named(tmp_path, monkeypatch, source, cause, model):
    install_plug_in(tmp_path, monkeypatch, "a.Mine", source, "PAIR", custom.ENTRY_POINT_GROUP)
    with pytest.raises(ConfigError, match=rf"operator a.Mine \(plug_in_a_Mine\) could not be loaded: .*{cause}"):
        neurun_py.load(model("a.Mine"))


def test_only_a_call_replaces_a_built_in_operator(tmp_path, monkeypatch):
    install_plug_in(tmp_path, monkeypatch, "ai.onnx.Abs", "import absent", "PAIR", custom.ENTRY_POINT_GROUP)
    register_operator("Abs", same, same)  # a custom code of TFLite's
    assert_equal(list(neurun_py.load(onnx_model("Abs")).run(X).values()), [abs(X)])
    register_operator("ai.onnx.Abs", same, same)
    assert_equal(list(neurun_py.load(onnx_model("Abs")).run(X).values()), [X])


def test_a_backend_takes_it_like_any_other_operation(tmp_path, monkeypatch):
    source = """
        from neurun_py.backends import Backend
        from neurun_py.ir import ops

        class Plug(Backend):
            name = "gainer"

            def refusal(self, node):
                return None if isinstance(node.op, ops.Custom) and node.op.operator == "a.Gain" else "it has only Gain"

            def cost(self, node):
                return 0.0

            def compile(self, group, weights):
                return lambda x: [x * group.nodes[0].op.attributes["gain"]]
    """
    install_plug_in(tmp_path, monkeypatch, "gainer", source)
    register_operator("a.Gain", same, lambda *_: pytest.fail("the backend computes it"))
    for config in ({"backends": ["cpu", "gainer"]}, {"ops": {"Custom": "gainer"}}):
        assert_equal(list(neurun_py.load(onnx_model("a.Gain", gain=2.0), config).run(X).values()), [2 * X])


def _refuse(attributes, x):
    raise InputError("it is out of range")


def _overwrite(attributes, x):
    x[...] = 0


@pytest.mark.parametrize(
    ("shape_rule", "function", "error", "message"),
    [
        (lambda a, x: a["size"], same, ModelError, "the shape rule of a.Mine failed: KeyError: 'size'"),
        (lambda _, x: x.shape, same, ModelError, "it must give a TensorType for each output, not 1"),
        (lambda _, x: x.with_shape((1.5,)), same, ModelError, "the shape rule of a.Mine failed: TypeError"),
        (lambda _, x: x.with_shape((-1,)), same, ModelError, "has a negative dimension"),
        (lambda _, x: TensorType((), object), same, ModelError, "no tensor has the type object"),
        (lambda _, x: [], same, ModelError, "gives"),
        (same, lambda _, x: x[0], BackendError, r"a.Mine gave float32\[5,6,4\], but its shape rule says float32\[1,"),
        (same, lambda _, x: [x, x], BackendError, "but its shape rule says"),
        (lambda _, x: TensorType(x.shape, np.int8), same, NeurunError, "(rule says|inputs give) int8"),
        (same, lambda _, x: 1 / 0, BackendError, "a.Mine raised ZeroDivisionError"),
        (same, _overwrite, BackendError, "read-only"),
        (same, _refuse, InputError, "it is out of range"),
    ],
)
@pytest.mark.parametrize("model", [tflite_model, onnx_model])
def test_a_faulty_definition_is_named_with_its_node(shape_rule, function, error, message, model):
    register_operator("a.Mine", shape_rule, function)
    with pytest.raises(error, match=f"node 0 .*{message}"):
        neurun_py.load(model("a.Mine")).run(X)


def test_wrong_registrations_and_attributes():
    for arguments in (("", same, same), (None, same, same), ("a.Mine", same, None)):
        with pytest.raises(ConfigError, match=r"^register_operator: "):
            register_operator(*arguments)
    register_operator("a.Mine", same, same)
    with pytest.raises(UnsupportedError, match="cannot have a graph as an attribute"):
        neurun_py.load(onnx_model("a.Mine", body=helper.make_graph([], "body", [], []))).run(X)
