"""Files, open dimensions, control flow, functions, and what is refused."""

import pickle
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import neurun_py
from neurun_py import ConfigError, InputError, ModelError, UnsupportedError, frontends
from neurun_py.compat import InferenceSession
from neurun_py.frontends.unsupported import STRINGS
from support.compare import assert_close, assert_equal
from support.onnx_builder import REFERENCE, OnnxBuilder, operations
from support.peers import run_onnxruntime


@pytest.fixture
def external(tmp_path):
    """A model whose weights lie beside it, its builder, and a function that points the weights elsewhere."""
    b = OnnxBuilder()
    model = b.model(b.Add(b.MatMul(b.input((2, 40)), b.noise(40, 30)), b.noise(30)))
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)

    def change(**entries):
        model = onnx.load(path, load_external_data=False)
        for entry in model.graph.initializer[0].external_data:
            entry.value = entries.get(entry.key, entry.value)
        path.write_bytes(model.SerializeToString())

    return path, b, change


def test_external_data(external):
    path, b, _ = external
    assert_close(neurun_py.load(path, REFERENCE).run(b.feed), run_onnxruntime(path, b.feed))
    with pytest.raises(ModelError, match="loaded from its path"):
        neurun_py.load(path.read_bytes())


def test_external_data_in_a_cache_of_links(external, tmp_path):
    path, b, _ = external
    expected, blobs = run_onnxruntime(path, b.feed), tmp_path / "blobs"
    blobs.mkdir()
    for number, file in enumerate([path, path.with_name("weights.bin")]):
        file.rename(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")
    session = neurun_py.load(path, REFERENCE)
    assert_close([each.run(b.feed) for each in (session, pickle.loads(pickle.dumps(session)))], [expected] * 2)
    (blobs / "1").symlink_to((blobs / "1").rename(tmp_path / "outside.bin"))
    with pytest.raises(ModelError, match="outside the model's folder"):
        neurun_py.load(path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_cannot_leave_the_models_folder(external, way):
    path, _, change = external
    outside = (path.parent / "weights.bin").rename(path.parent.parent / "outside.bin")
    (path.parent / "link.bin").symlink_to(outside)
    change(location={"parent": "../outside.bin", "absolute": str(outside), "link": "link.bin"}[way])
    with pytest.raises(ModelError, match="outside the model's folder"):
        neurun_py.load(path)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone.bin"}, '"gone.bin" is missing'),
        ({"location": "nul\0.bin"}, "null"),
        ({"offset": "4000"}, "too short"),
        ({"offset": "-4"}, "too short"),
        ({"length": "8"}, "8 bytes"),
        ({"length": "many"}, "many"),
    ],
)
def test_broken_external_data_names_the_tensor(external, entries, cause):
    path, _, change = external
    change(**entries)
    with pytest.raises(ModelError, match=f'model.onnx: tensor "tc0": .*{cause}'):
        neurun_py.load(path)


def test_large_weights_are_not_copied_and_keep_their_key():
    b = OnnxBuilder()
    data = b.model(b.Conv(b.input((1, 32, 4, 4), declared=["n", 32, 4, 4]), b.noise(16, 32, 3, 3))).SerializeToString()
    model = frontends.read(data)
    graphs = [model.build(frontends.Binding({"input0": (batch, 32, 4, 4)})) for batch in (1, 2)]
    first, second = (next(node.inputs[1] for node in graph.nodes if node.op.name == "Conv2D") for graph in graphs)
    assert first.constant.key == second.constant.key
    assert np.shares_memory(first.data, np.frombuffer(data, np.uint8))


def test_every_cut_of_a_file_is_refused():
    b = OnnxBuilder()
    data = b.model(b.MatMul(b.input((2, 40)), b.noise(40, 30))).SerializeToString()
    for length in [*range(1, 200), *range(len(data) - 100, len(data))]:
        with pytest.raises(ModelError):
            neurun_py.load(data[:length])


def test_tensors_in_every_encoding():
    b = OnnxBuilder()
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(np.float32([5, 7]), "sparse"), numpy_helper.from_array(np.int64([1, 4])), [2, 3]
    )
    parts = [
        b.Constant(value=helper.make_tensor("typed", TensorProto.FLOAT, [3], [1, 2, 3])),
        b.Cast(b.Constant(value=helper.make_tensor("half", TensorProto.FLOAT16, [3], [0.5, 2, 3])), to=1),
        b.Constant(value_floats=[4.0, 5.0, 6.0]),
        b.Cast(b.Constant(value_int=3), to=1),
        b.Constant(sparse_value=sparse),
    ]
    b.check(b.Sum(b.input((2, 3)), *parts))


def test_open_dimensions_and_shape_arithmetic():
    b = OnnxBuilder()
    x = b.input((2, 3, 4), "x", declared=["batch", None, 4])
    length = b.Gather(b.Shape(x), 1)
    steps = b.Cast(b.Unsqueeze(b.Range(0, length, 1), [1]), to=TensorProto.FLOAT)
    y = b.Reshape(b.Add(x, steps), b.Concat([0], b.Mul(b.Unsqueeze(length, [0]), 4), axis=0))
    session = b.load(y)
    assert session.inputs[0].shape == ("batch", None, 4)
    for shape in [(2, 3, 4), (1, 7, 4), (0, 2, 4)]:
        feed = {"x": b.noise(*shape)}
        assert_close(session.run(feed), run_onnxruntime(b.model(y), feed))
    session.run(b.feed)
    assert operations(session) == ["Range", "Cast", "Add"]
    assert operations(b.load(y, shapes={"x": (2, 3, 4)})) == ["Add"]


def test_an_input_that_decides_a_shape_is_bound_by_its_value():
    b = OnnxBuilder()
    session = b.load(b.Reshape(b.input((2, 6), "x"), b.Neg(b.input(np.int64([0, 0]), "shape"))))
    for shape in ([3, 4], [12, 1], [3, 4]):
        (result,) = session.run({**b.feed, "shape": -np.int64(shape)}).values()
        assert_equal(result, b.feed["x"].reshape(shape))
    with pytest.raises(InputError, match=r'cannot take the shape .*"shape"'):
        session.run({**b.feed, "shape": np.int64([-5, -5])})


def test_an_input_of_unknown_rank_takes_any_shape():
    b = OnnxBuilder()
    b.inputs.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, None))
    session = b.load(b.Neg("x"))
    for x in (b.noise(3), b.noise(2, 2)):
        assert_equal(session.run(x)["t0"], -x)


def test_selected_outputs_drop_what_they_do_not_need():
    b = OnnxBuilder()
    boxes, scores = b.Abs(b.input((1, 300, 4))), b.Sigmoid(b.input((1, 1, 300)))
    session = b.load(b.node("unknown.Suppress", boxes, scores), outputs=[boxes])
    assert [(spec.name, spec.shape) for spec in session.inputs] == [("input0", (1, 300, 4))]
    assert_equal(session.run(b.feed), {boxes: np.abs(b.feed["input0"])})


def test_selected_outputs_have_their_types_before_a_run():
    b = OnnxBuilder()
    places = b.ArgMax(b.input((2, 5), declared=["n", 5]), axis=1)
    hidden = b.Cast(b.node("com.microsoft.Gelu", "input0"), to=TensorProto.INT32)
    session = b.load(b.Neg(places), b.Neg(hidden), outputs=[places])
    assert (session.outputs[0].shape, session.outputs[0].dtype) == (("n", 1), np.int64)
    assert b.load(places, outputs=[hidden]).outputs[0].dtype == np.int32
    with pytest.raises(ConfigError, match='no tensor "missing"'):
        b.load(places, outputs=["missing"])


def test_float16_computes_in_float32_and_keeps_its_types():
    b = OnnxBuilder()
    x = b.input(np.float16([[300, 2]]))
    y = b.Div(b.MatMul(x, np.float16([[300], [1]])), x)  # the product overflows float16
    (result,) = b.load(helper.make_tensor_value_info(y, TensorProto.FLOAT16, [1, 2])).run(b.feed).values()
    assert_equal(result, np.float16([[90002 / 300, 45001]]))


def test_a_cast_to_float16_and_back_rounds():
    b = OnnxBuilder()
    b.check(b.Cast(b.Cast(b.input((9,)), to=TensorProto.FLOAT16), to=TensorProto.FLOAT), tolerance=0)


@pytest.mark.parametrize("config", [REFERENCE, None])
def test_a_cast_to_float16_rounds_whatever_follows_it(config):
    b = OnnxBuilder()
    x = b.input(np.float32([3e-11, 2049, 0.1, 7e4, -1e9, 1]))
    halves = (
        b.Cast(x, to=TensorProto.FLOAT16),
        b.CastLike(x, np.float16(1)),
        b.CastLike(x, b.Neg(b.input(np.float16(1)))),
    )
    outputs = [b.Cast(b.Reshape(half, [2, 3]), to=TensorProto.FLOAT) for half in halves]
    expected = np.float32([[0, 2048, np.float16(0.1)], [np.inf, -np.inf, 1]])
    assert_equal(list(b.load(*outputs, config=config).run(b.feed).values()), [expected] * 3)


def test_a_feed_overrides_the_initializers_that_are_listed_as_inputs():
    b = OnnxBuilder()
    x, weights, shape = b.input((2, 3)), b.input((3, 4), "weights"), b.input(np.int64([4, 2]), "shape")
    b.initializers += [numpy_helper.from_array(b.feed.pop(name), name) for name in (weights, shape)]
    model = b.model(b.Reshape(b.MatMul(x, weights), shape))
    session = neurun_py.load(model.SerializeToString(), REFERENCE)
    assert [spec.name for spec in session.inputs] == [x]
    for more in ({}, {weights: b.noise(3, 4)}, {}, {shape: np.int64([1, 8])}, {weights: b.noise(3, 4)}):
        assert_close(session.run(b.feed | more), run_onnxruntime(model, b.feed | more))
    with pytest.raises(InputError, match='input "weights": it takes the shape'):
        session.run(b.feed | {weights: b.noise(3, 5)})
    listed = InferenceSession(model.SerializeToString(), config=REFERENCE).get_overridable_initializers()
    assert [(each.name, each.shape) for each in listed] == [(weights, [3, 4]), (shape, [2])]
    model.ir_version = 3
    with pytest.raises(InputError, match='no input "weights"'):
        neurun_py.load(model.SerializeToString(), REFERENCE).run(b.feed | {weights: b.noise(3, 4)})


def branches(b, x):
    then, otherwise = OnnxBuilder(prefix="then"), OnnxBuilder(prefix="else")
    then_branch, else_branch = then.graph(then.Add(x, then.Relu(x))), otherwise.graph(otherwise.Mul(x, 3.0))
    return {"then_branch": then_branch, "else_branch": else_branch}


def test_if_is_decided_by_a_shape_or_by_an_input():
    b = OnnxBuilder()
    x = b.Neg(b.input((2, 3), "x", declared=["n", 3]))
    by_shape = b.If(b.Greater(b.Size(x), 3), **branches(b, x))
    outputs = by_shape, b.If(b.Equal(b.input(np.int64(0), "rate"), 16000), **branches(b, by_shape))
    session = b.load(*outputs)
    for rows, rate in [(1, 16000), (2, 16000), (2, 8000)]:
        feed = {"x": b.noise(rows, 3), "rate": np.array(rate)}
        assert_close(session.run(feed), run_onnxruntime(b.model(*outputs), feed))


def test_a_branch_may_lack_an_operator_until_it_is_taken():
    b, other = OnnxBuilder(), OnnxBuilder(prefix="other")
    x = b.input((2, 2))
    graphs = {**branches(b, x), "else_branch": other.graph(other.Det(x))}
    session = b.load(b.If(b.input(True, "taken"), **graphs))
    session.run(b.feed)
    with pytest.raises(UnsupportedError, match='Det "other0"'):
        session.run({**b.feed, "taken": np.array(False)})


def test_a_loop_is_unrolled():
    b, body = OnnxBuilder(), OnnxBuilder(prefix="body")
    step, going, state = body.input(np.int64(0), "step"), body.input(True, "going"), body.input((3,), "state")
    grown = body.Add(body.Mul(state, b.input((3,))), body.Cast(step, to=TensorProto.FLOAT))
    graph = body.graph(body.And(going, body.Less(step, 3)), grown, body.Neg(grown))
    b.check(*b.Loop(100, True, b.input((3,)), body=graph, outputs=2))
    assert "stages" not in b.load(b.nodes[-1].output[0]).describe()


def test_sequences_within_a_model():
    b = OnnxBuilder()
    parts = b.SplitToSequence(b.input((2, 7)), 3, axis=1)
    joined = b.ConcatFromSequence(b.SequenceInsert(b.SequenceErase(parts, 0), b.SequenceAt(parts, -1), 0), axis=1)
    b.check(joined, b.SequenceLength(parts))


def function(name, nodes, **more):
    return helper.make_function("local", name, ["x"], ["y"], nodes, [helper.make_opsetid("", 17)], **more)


def test_local_functions_take_attributes_and_count_as_their_caller():
    b = OnnxBuilder()
    leaky = helper.make_node("LeakyRelu", ["x"], ["inner"])
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    nodes = [leaky, helper.make_node("Exp", ["inner"], ["y"])]
    b.functions.append(function("Block", nodes, attribute_protos=[helper.make_attribute("slope", 0.5)]))
    session = b.check(
        b.node("local.Block", b.node("local.Block", b.input((4,)), slope=0.1)), b.node("local.Block", "input0")
    )
    assert [step["node"] for step in session.describe()["steps"]] == [0, 0, 1, 1, 2, 2]


def test_a_function_that_calls_itself_is_refused():
    b = OnnxBuilder()
    b.functions.append(function("Again", [helper.make_node("Again", ["x"], ["y"], domain="local")]))
    with pytest.raises(ModelError, match="nest"):
        b.load(b.node("local.Again", b.input((4,))))


def test_nodes_out_of_order_are_sorted_and_a_cycle_is_refused():
    b = OnnxBuilder()
    y = b.Exp(b.Neg(b.Abs(b.input((4,)))))
    b.nodes.reverse()
    b.check(y)
    b.nodes[2].input[0] = y
    with pytest.raises(ModelError, match="cycle"):
        b.load(y)


def test_inputs_and_constants_as_outputs():
    b = OnnxBuilder()
    x = b.input((4,))
    y = b.Mul(x, x)
    b.check(b.inputs[0], y, b.Identity(y), b.Neg(y), b.Neg([1.0, 2.0]))


def test_a_chain_longer_than_the_recursion_limit():
    b = OnnxBuilder()
    x, count = b.input(np.int64([0])), 2 * sys.getrecursionlimit()
    for _ in range(count):
        x = b.Add(x, [1])
    (result,) = b.load(b.ConstantOfShape(x)).run(b.feed).values()
    assert result.shape == (count,)


def test_all_that_is_lacking_is_listed_at_once():
    b = OnnxBuilder()
    x = b.input((2, 2))
    b.inputs.append(helper.make_tensor_value_info("words", TensorProto.STRING, [1]))
    with pytest.raises(UnsupportedError) as caught:
        b.load(b.Det(x), b.Det(x), b.node("vendor.Magic\x1b", x), b.Cast(x, to=TensorProto.STRING))
    assert str(caught.value).splitlines()[1:] == [
        '  input "words": the element type string is not supported' + STRINGS,
        '  node 0 (Det "t0"): the operator is not supported (and 1 more like it)',
        '  node 2 (vendor.Magic\\x1b "t2"): the operator is not supported',
        '  node 3 (Cast "t3"): the element type string is not supported' + STRINGS,
    ]


@pytest.mark.parametrize(("opset", "cause"), [(6, "older than 7"), (1000, "newer than")])
def test_opsets_out_of_range(opset, cause):
    b = OnnxBuilder(opset)
    with pytest.raises(UnsupportedError, match=cause):
        b.load(b.Add(b.input((2,)), 1.0))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda b, x: b.Relu(x, x), "2 inputs"),
        (lambda b, x: b.Relu(x, slope=1.0), '"slope" is unknown'),
        (lambda b, x: b.Softmax(x, axis=1.0), '"axis" has the wrong type'),
        (lambda b, x: b.Concat(x, x), 'lacks the attribute "axis"'),
        (lambda b, x: b.Conv(x, None), "lacks an input"),
        (lambda b, x: b.TopK(x, [True], outputs=2)[0], "needs integers"),
        (lambda b, x: b.node("com.microsoft.QuickGelu", x, alpha="big"), '"alpha" has the wrong type'),
        (lambda b, x: b.Softmax(x, axis=4), "axis 4"),
        (lambda b, x: b.Conv(x, b.noise(2, 5, 1, 1)), "do not fit"),
        (lambda b, x: b.Conv(x, b.noise(2, 3, 1, 1), strides=[0, 1]), "strides"),
        (lambda b, x: b.Reshape(x, [5, -1]), "cannot take the shape"),
        (lambda b, x: b.Gather([1, 2], [0, 2]), "index 2 is out of range"),
        (lambda b, x: b.ConstantOfShape([1 << 20, 1 << 20]), "larger than the limit"),
        (lambda b, x: b.Range(0.0, float("inf"), 1.0), "not valid"),
    ],
)
def test_an_invalid_node_is_named_with_its_cause(make, cause):
    b = OnnxBuilder()
    with pytest.raises(ModelError, match=rf'model bytes: node 0 \(\w+ "t0"\): .*{cause}'):
        b.load(make(b, b.input((1, 3, 4, 4))))


def test_metadata():
    b = OnnxBuilder()
    model = b.model(b.Neg(b.input((2,))))
    helper.set_model_props(model, {"names": "{0: 'cat'}"})
    assert neurun_py.load(model.SerializeToString(), REFERENCE).metadata == {"names": "{0: 'cat'}"}


def test_a_signature_that_cannot_be_is_refused():
    b = OnnxBuilder()
    y = b.Neg(b.input((2,), "x", declared=["n", 2**62]))
    with pytest.raises(ModelError, match=r'input "x": .* larger than the limit'):
        b.load(y)
    with pytest.raises(ModelError, match="output has no name"):
        b.load(y, "")
    b.input((2,), "x")
    with pytest.raises(ModelError, match="two inputs have the same name"):
        b.load(y)
