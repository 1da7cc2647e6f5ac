import threading

import numpy as np
import pytest
from onnx import TensorProto, helper

import neurun_py
from neurun_py import ConfigError, InputError, ModelError
from neurun_py.backends.reference import ReferenceBackend
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder
from support.peers import invoke, litert_interpreter, run_onnxruntime
from support.shared import shared_path
from support.stored_models import summing
from support.tflite_builder import Scale, TfliteBuilder
from support.tflite_layers import assign, lstm_inputs, resource, running_sum

START = np.float32([1, 2, 3])
# Before and after a stream has moved into an arena of its own.
WARMTH = pytest.mark.parametrize("earlier", [1, 8])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def follow_litert(model, feeds, **options):
    stream, peer = neurun_py.load(model, **options).stream(), litert_interpreter(model)
    peer.allocate_tensors()
    for feed in feeds:
        assert_close(stream.run(feed), invoke(peer, feed))


def onnx_model(nodes, inputs, outputs):
    """Inputs and outputs map names to shapes. Those of a decoder's usual names are int64."""

    def described(tensors):
        whole = ("input_ids", "attention_mask", "position_ids", "mask", "positions")
        kinds = {name: TensorProto.INT64 if name in whole else TensorProto.FLOAT for name in tensors}
        return [helper.make_tensor_value_info(name, kinds[name], shape) for name, shape in tensors.items()]

    graph = helper.make_graph(nodes, "graph", described(inputs), described(outputs))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=8).SerializeToString()


def accumulator():
    nodes = [helper.make_node("Add", ["x", "before"], ["after"]), helper.make_node("Neg", ["after"], ["y"])]
    return onnx_model(nodes, {"x": ["n", 3], "before": ["n", 3]}, {"y": ["n", 3], "after": ["n", 3]})


def decoder():
    nodes = [
        helper.make_node("Cast", ["input_ids"], ["real"], to=TensorProto.FLOAT),
        helper.make_node("Unsqueeze", ["real"], ["key"], axes=[1, 3]),
        helper.make_node("Concat", ["past_key_values.0.key", "key"], ["present.0.key"], axis=2),
        helper.make_node("ReduceSum", ["present.0.key"], ["logits"], axes=[1, 2], keepdims=0),
        helper.make_node("Identity", ["attention_mask"], ["mask"]),
        helper.make_node("Identity", ["position_ids"], ["positions"]),
    ]
    inputs = {"input_ids": ["b", "n"], "attention_mask": ["b", "all"], "position_ids": ["b", "n"]}
    outputs = {"logits": ["b", 1], "mask": ["b", "all"], "positions": ["b", "n"], "present.0.key": ["b", 1, "all", 1]}
    return onnx_model(nodes, inputs | {"past_key_values.0.key": ["b", 1, "past", 1]}, outputs)


@pytest.mark.parametrize("backend", ["cpu", "acl_like", "reference"])
def test_a_variable_starts_from_call_once_and_carries_over(backend):
    follow_litert(summing(), [{"x": noise(3, seed=step)} for step in range(8)], config={"backends": [backend]})


@WARMTH
def test_streams_and_plain_runs_leave_each_other_alone(earlier):
    session, x = neurun_py.load(summing()), np.ones(3, np.float32)
    first, second = session.stream(), session.stream()
    kept = [first.run(x)["y"] for _ in range(earlier)]
    assert_equal([second.run(x)["y"], session.run(x)["y"], session.run(x)["y"]], [START + 1] * 3)
    first.run(x)["y"][:] = 0
    assert_equal(first.run(x.astype(np.float64))["y"], START + earlier + 2)
    assert_equal(first.run(x)["y"], START + earlier + 3)
    first.reset()
    assert_equal(first.run(x)["y"], START + 1)
    assert_equal(kept, [START + step + 1 for step in range(earlier)])


@WARMTH
@pytest.mark.parametrize("wrong", [{"x": noise(4)}, {"x": np.ones(3, bool)}, {}, {"x": noise(3), "z": noise(3)}])
def test_a_wrong_input_leaves_the_state(earlier, wrong):
    stream, x = neurun_py.load(summing()).stream(), np.ones(3, np.float32)
    for _ in range(earlier):
        stream.run(x)
    with pytest.raises(InputError):
        stream.run(wrong)
    assert_equal(stream.run(x)["y"], START + earlier + 1)


@WARMTH
def test_a_kernel_that_fails_leaves_the_state(earlier):
    b = TfliteBuilder()
    _, total = running_sum(b)
    y = b.op("GATHER", total, b.input((1,), "int32", name="index"), out=b.tensor(name="picked"), axis=0)
    stream, x = neurun_py.load(b.finish(y)).stream(), np.ones(3, np.float32)
    for _ in range(earlier):
        stream.run({"x": x, "index": np.int32([0])})
    with pytest.raises(InputError, match="Gather"):
        stream.run({"x": x, "index": np.int32([9])})
    assert_equal(stream.run({"x": x, "index": np.int32([2])})["picked"], START[2:] + earlier + 1)


def test_an_interrupt_in_a_python_step_leaves_the_state(monkeypatch):
    compile_step, interrupts = ReferenceBackend.compile, []

    def compile_interruptible(*arguments):
        def step(*inputs, run=compile_step(*arguments)):  # noqa: B008
            if interrupts:
                raise interrupts.pop()
            return run(*inputs)

        return step

    monkeypatch.setattr(ReferenceBackend, "compile", compile_interruptible)
    stream, x = neurun_py.load(summing(), {"backends": ["reference"]}).stream(), np.ones(3, np.float32)
    stream.run(x)
    interrupts.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        stream.run(x)
    assert_equal(stream.run(x)["y"], START + 2)


def test_an_interrupt_that_arrives_during_the_compiled_call_leaves_the_state(monkeypatch):
    monkeypatch.delenv("NEURUN_GUARD_ARENA", raising=False)
    stream, x = neurun_py.load(summing(), threads=1).stream(), np.ones(3, np.float32)
    for _ in range(8):
        stream.run(x)
    binding, loop = stream._now.binding, stream._now.binding._loop

    def interrupted():
        binding._loop = loop
        assert loop() == 0
        raise KeyboardInterrupt

    binding._loop = interrupted
    with pytest.raises(KeyboardInterrupt):
        stream.run(x * 100)
    assert_equal(stream.run(x)["y"], START + 9)


def test_threads_that_share_a_stream_lose_no_step():
    stream, x = neurun_py.load(summing()).stream(), np.ones(3, np.float32)
    threads = [threading.Thread(target=lambda: [stream.run(x) for _ in range(200)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_equal(stream.run(x)["y"], START + 801)


def test_a_variable_is_written_in_a_branch_that_gets_its_handle():
    b = TfliteBuilder()
    x, total = running_sum(b)
    for cleared in (True, False):
        branch = TfliteBuilder(b)
        handle, value = branch.tensor(type_name="RESOURCE"), branch.input((3,))
        branch.graph.inputs.append(handle.index)
        if cleared:
            assign(branch, handle, [0.0] * 3)
        branch.set_outputs(branch.op("NEG", value, out=branch.tensor((3,))))
    inputs = b.input((1,), "bool", name="clear"), x, resource(b, "total")
    b.op("IF", *inputs, out=b.tensor((3,)), thenSubgraphIndex=2, elseSubgraphIndex=3)
    feeds = [{"x": noise(3, seed=step), "clear": np.array([step in (2, 7)])} for step in range(9)]
    follow_litert(b.finish(total), feeds)


def test_a_variable_may_grow():
    b = TfliteBuilder()
    init = TfliteBuilder(b)
    assign(init, resource(init, "log"), [5.0])
    b.op("CALL_ONCE", out=[], initSubgraphIndex=1)
    handle = resource(b, "log")
    parts = b.op("READ_VARIABLE", handle, out=b.tensor()), b.input((2,), name="x")
    assign(b, handle, log := b.op("CONCATENATION", *parts, out=b.tensor(name="log"), axis=0))
    stream, inputs = neurun_py.load(b.finish(log)).stream(), noise(5, 2)
    for step, x in enumerate(inputs):
        assert_equal(stream.run(x)["log"], np.append(np.float32(5), inputs[: step + 1]))


def test_a_variable_keeps_stored_values_whatever_their_scale():
    b = TfliteBuilder()
    handle = resource(b, "bytes")
    assign(b, handle, b.input((4,), "int8", Scale(0.5, 1), name="x"))
    y = b.op("DEQUANTIZE", b.op("READ_VARIABLE", handle, out=b.tensor((4,), "int8", Scale(2, -3))), out=b.tensor())
    follow_litert(b.finish(y), [{"x": np.int8([1, -7, 100, step])} for step in range(6)])


def test_a_variable_that_nothing_has_assigned_is_an_error():
    b = TfliteBuilder()
    y = b.op("READ_VARIABLE", resource(b, "lost"), out=b.tensor((3,)))
    with pytest.raises(ModelError, match=r"node 1 \(READ_VARIABLE .*variable 'lost', to which nothing"):
        neurun_py.load(b.finish(y))


def test_the_state_of_a_resized_layer_follows_its_batch():
    def lstm(batch):
        b = TfliteBuilder()
        weights, states = lstm_inputs(b, batch, 5, 6)
        x = b.input((batch, 2, 5), name="x")
        return b.finish(b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *weights, *states, fusedActivationFunction=4))

    stream, peer = neurun_py.load(lstm(1), shapes={"x": (3, 2, 5)}).stream(), litert_interpreter(lstm(3))
    peer.allocate_tensors()
    for step in range(7):
        feed = {"x": noise(3, 2, 5, seed=step)}
        assert_close(stream.run(feed), invoke(peer, feed))


def test_feedback_starts_at_zero_or_at_what_the_caller_gives():
    stream, total = neurun_py.load(accumulator()).stream(feedback={"after": "before"}), 0
    for step in range(12):
        x = noise(2, 3, seed=step)
        total = 2 * x if step == 6 else total + x
        results = stream.run({"x": x, "before": x} if step == 6 else x)
        assert_close(results, {"y": -total, "after": total})
        results["after"][:] = 0
    with pytest.raises(InputError):
        stream.run(noise(3, 3))
    assert_close(stream.run(x)["after"], total + x)
    stream.reset()
    assert_close(stream.run(noise(3, 3))["after"], noise(3, 3))


@pytest.mark.parametrize(
    ("feedback", "problem"),
    [
        ({"nope": "input_ids"}, 'it has no output "nope"; its outputs are "logits"'),
        ({"logits": "nope"}, 'it has no input "nope"'),
        ({"logits": "input_ids"}, "it is float32, not int64"),
        ({"logits": "past_key_values.0.key"}, "its shape is"),
        ({"mask": "input_ids", "positions": "input_ids"}, 'two outputs are fed to "input_ids"'),
        (["logits"], "it takes a dict"),
    ],
)
def test_feedback_that_cannot_be(feedback, problem):
    with pytest.raises(ConfigError, match=f"feedback: .*{problem}"):
        neurun_py.load(decoder()).stream(feedback=feedback)


def test_a_decoder_starts_from_an_empty_past_and_counts_its_positions():
    stream = neurun_py.load(decoder()).stream()
    for _ in range(2):
        mask = np.array([[1, 1, 1], [0, 1, 1]])
        results = stream.run({"input_ids": np.array([[1, 2, 3], [0, 5, 6]]), "attention_mask": mask})
        positions = np.array([[0, 1, 2], [0, 0, 1]])
        assert_equal(results, {"logits": np.float32([[6], [11]]), "mask": mask, "positions": positions})
        for step in range(1, 6):
            mask = np.hstack([mask, [[1], [1]]])
            expected = {"logits": np.float32([[6], [11]]) + step, "mask": mask, "positions": positions[:, 2:] + step}
            assert_equal(stream.run({"input_ids": np.ones((2, 1), np.int64)}), expected)
        stream.reset()


def test_a_stream_takes_an_override_of_an_initializer():
    b = OnnxBuilder()
    gain = b.input((3,), b.constant([2.0] * 3))
    total = b.Add(b.Mul(b.input((3,), "x"), gain), b.input((3,), "before"))
    stream, x = b.load(total, config=None).stream(feedback={total: "before"}), np.ones(3, np.float32)
    for _ in range(5):
        stream.run(x)
    assert_equal([stream.run({"x": x, gain: START})[total], stream.run(x)[total]], [10 + START, 12 + START])


def test_voice_detection_follows_onnx_runtime():
    path = shared_path("models/tasks/silero_vad.onnx")
    stream, state = neurun_py.load(path).stream(feedback={"stateN": "state"}), np.zeros((2, 1, 128), np.float32)
    for step in range(6):
        feed = {"input": noise(1, 576, seed=step), "sr": np.array(16000)}
        expected = run_onnxruntime(path, feed | {"state": state})
        assert_close(stream.run(feed), expected)
        state = expected["stateN"]


def trimming(rows="past", width="all", positions=("b", "n"), tokens="input_ids"):
    """A decoder that keeps its last four rows, and gives back the mask and the positions that it gets."""
    b = OnnxBuilder()
    ids = b.input(np.int64([[0]]), tokens, ["b", "n"]) if tokens == "input_ids" else None
    new = b.Unsqueeze(b.Cast(ids, to=1), [1, 3]) if ids else b.Unsqueeze(b.input((1, 1, 1), tokens, ["b", "n", 1]), [1])
    joined = b.Concat(b.input((1, 1, 0, 1), "past_key_values.0.key", ["b", 1, rows, 1]), new, axis=2)
    mask = b.Identity(b.input(np.int64([[0]]), "attention_mask", ["b", width]))
    seen = b.Identity(b.input(np.int64([[0]]), "position_ids", positions))
    return b.load(mask, seen, b.named(b.Slice(joined, [-4], [99], [2]), "present.0.key")).stream()


def test_positions_go_on_where_a_model_trims_its_cache():
    stream, whole = trimming(), np.array([[1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1]])
    stream.run({"input_ids": whole, "attention_mask": whole})
    for step in range(6):
        whole = np.hstack([whole, [[1], [step != 2]]])
        given = {"attention_mask": whole[:, -5:]} if step == 2 else {}
        mask, positions = stream.run({"input_ids": [[7], [7]], **given}).values()
        assert_equal([mask, positions], [whole[:, -5:], whole.sum(axis=1, keepdims=True) - 1])


@pytest.mark.parametrize(
    ("width", "masks"),
    [(5, [[0, 0, 0, 0, 1], [0, 0, 0, 1, 1]]), (4, [[1, 0, 0, 0], [1, 1, 0, 0]])],
    ids=["shifting", "static"],
)
def test_the_zeros_that_a_cache_of_a_fixed_length_starts_from_are_no_positions(width, masks):
    stream = trimming(rows=4, width=width)
    for step, expected in enumerate(masks):
        assert [x.tolist() for x in stream.run([[7]]).values()] == [[expected], [[step]]]


def test_positions_go_on_from_a_past_that_is_given():
    stream = trimming()
    stream.run(np.ones((1, 9), np.int64))
    mask, positions = stream.run({"input_ids": [[7]], "past_key_values.0.key": noise(1, 1, 2, 1)}).values()
    assert (mask.tolist(), positions.tolist()) == ([[1, 1, 1]], [[2]])


def test_embeddings_get_positions_for_time_height_and_width():
    stream = trimming(positions=(3, "b", "n"), tokens="inputs_embeds")
    stream.run(noise(1, 6, 1))
    assert list(stream.run(noise(1, 2, 1)).values())[1].tolist() == [[[6, 7]]] * 3
