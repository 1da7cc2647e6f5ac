"""Shapes, branches and loops that depend on the data."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

from neurun_py import InputError, ModelError, NeurunError
from neurun_py.executable import limits
from neurun_py.session import inside
from support.compare import assert_close
from support.onnx_builder import REFERENCE, OnnxBuilder
from support.peers import run_onnxruntime

CONFIGS = pytest.mark.parametrize("config", [REFERENCE, None], ids=["reference", "default"])


def check_feeds(b, outputs, feeds, config):
    session = b.load(*outputs, config=config)
    assert session.lir().count("# stage") > 1
    for feed in feeds:
        assert_close(session.run(feed), run_onnxruntime(b.model(*outputs), feed))
    return session


def positives(b, x):
    return b.ReduceSum(b.Cast(b.Greater(x, 0.0), to=TensorProto.INT64), keepdims=0)


@CONFIGS
def test_a_computed_count_binds_the_next_stage(config):
    b = OnnxBuilder()
    x = b.input((100,), "x")
    count = b.Unsqueeze(positives(b, x), [0])
    outputs = (
        b.Range(0, b.Squeeze(count), 1),
        b.Neg(b.Slice(x, [0], count)),
        b.Expand(b.ReduceMax(x), b.Concat(count, [3], axis=0)),
        b.TopK(x, count, outputs=2)[0],
        b.Abs(x),
    )
    feeds = [{"x": b.noise(100) + shift} for shift in (0, 0.2, -0.3, 0.5, 2)] + [{"x": np.float32(np.arange(100) - 98)}]
    session = check_feeds(b, outputs, feeds, config)
    assert len(inside(session).plans.plans) == 1


def test_a_computed_size_past_the_limit_is_a_clear_error():
    b = OnnxBuilder()
    session = b.load(b.Range(0, b.Mul(positives(b, b.input(np.ones(100, np.float32))), 1 << 40), 1))
    with pytest.raises(InputError, match=r"node 4 \(Range.*larger than the limit"):
        session.run(b.feed)


@CONFIGS
def test_a_branch_on_data_may_change_the_shape(config):
    b, then, otherwise = OnnxBuilder(), OnnxBuilder(prefix="then"), OnnxBuilder(prefix="else")
    x, weights = b.Neg(b.input((20, 8), "x", declared=["n", 8])), b.constant(b.noise(8, 4))
    graphs = {"then_branch": then.graph(then.MatMul(x, weights)), "else_branch": otherwise.graph(otherwise.Abs(x))}
    y = b.Tanh(b.If(b.Greater(b.ReduceSum(x, keepdims=0), 0.0), **graphs))
    session = check_feeds(b, [y], [{"x": b.noise(n, 8) + shift} for n in (20, 9) for shift in (-1, 1)], config)
    assert '(If "t3"), then, stage 1' in session.lir() and '(If "t3"), else, stage 1' in session.lir()


def doubling_loop(b, count):
    """It doubles a state, and joins it to a growing one, until its sum passes 1000."""
    body = OnnxBuilder(prefix="body")
    step, _ = body.input(np.int64(0), "step"), body.input(True, "going")
    state, grown = body.input((3,), "state"), body.input((3,), "grown", declared=[None])
    doubled = body.Add(body.Mul(state, "factor"), body.Cast(step, to=TensorProto.FLOAT))
    going = body.Less(body.ReduceSum(doubled, keepdims=0), 1000.0)
    collected = helper.make_tensor_value_info(body.Neg(doubled), TensorProto.FLOAT, [3])
    graph = body.graph(going, doubled, body.Concat(grown, doubled, axis=0), collected)
    b.input(np.float32(2), "factor")
    return b.Loop(count, True, b.input(np.ones(3, np.float32), "x"), "x", body=graph, outputs=3)


@CONFIGS
def test_a_loop_runs_until_its_data_stops_it(config):
    b = OnnxBuilder()
    outputs = doubling_loop(b, b.input(np.int64(50), "count"))
    feeds = [
        {**b.feed, "count": np.array(count), "factor": np.float32([f]).reshape(())}
        for count, f in [(50, 2), (3, 2), (0, 2), (40, 1)]
    ]
    session = check_feeds(b, outputs, feeds, config)
    (body,) = inside(session).plans.latest.plan.inner
    assert len(body.plans) <= 2


def test_a_loop_that_collects_without_end_meets_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "TENSOR_BYTES", 100_000)
    b = OnnxBuilder()
    session = b.load(doubling_loop(b, None)[2])
    with pytest.raises(NeurunError, match=r"Loop.*more than the limit"):
        session.run({**b.feed, "x": np.full(3, -1e9, np.float32)})


def test_ctrl_c_stops_a_loop_that_never_ends(tmp_path):
    b, body = OnnxBuilder(), OnnxBuilder(prefix="body")
    _, going, state = body.input(np.int64(0), "step"), body.input(True, "going"), body.input((3,), "state")
    y = b.Loop(None, True, b.input((3,)), body=body.graph(body.Identity(going), body.Neg(state)))
    (tmp_path / "model.onnx").write_bytes(b.model(y).SerializeToString())
    code = """if True:
        import _thread, signal, sys, threading, neurun_py
        signal.signal(signal.SIGINT, signal.default_int_handler)
        session = neurun_py.load(sys.argv[1], {"backends": ["reference"]})
        threading.Timer(0.3, _thread.interrupt_main).start()
        session.run([1.0, 2.0, 3.0])
    """
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "model.onnx"], capture_output=True, timeout=120)
    assert b"KeyboardInterrupt" in done.stderr and done.returncode in (1, -signal.SIGINT)


def scan(b, steps, declared=None):
    body = OnnxBuilder(prefix="body")
    state, item = body.input((2, 8), "state"), body.input((2, 8), "item")
    state = body.Tanh(body.Add(body.MatMul(state, body.noise(8, 8) / 3), item))
    settings = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1], "num_scan_inputs": 1}
    x = b.input((2, steps, 8), "x", declared)
    return b.Scan(b.noise(2, 8), x, body=body.graph(state, body.Neg(state)), outputs=2, **settings)


@CONFIGS
def test_a_scan_of_any_length_has_one_plan_for_its_body(config):
    b = OnnxBuilder()
    outputs = scan(b, 40, [2, "steps", 8])
    session = check_feeds(b, outputs, [{"x": b.noise(2, steps, 8)} for steps in (40, 2, 400)], config)
    assert len(session.describe()["steps"]) < 8


def test_pins_reach_into_a_loop():
    b = OnnxBuilder()
    pins = {"body0": "acl_like", "body2": "reference"}
    session = b.check(*scan(b, 40), config={"backends": ["cpu"], "nodes": pins, "optimize": False})
    steps = session.describe()["steps"]
    assert {step["name"]: step["backend"] for step in steps if step.get("name") in ("body0", "body2")} == pins
    assert any(step["op"] == "Permute" for step in steps)


def test_a_loop_on_data_carries_a_sequence():
    b, body = OnnxBuilder(), OnnxBuilder(prefix="body")
    step, going = body.input(np.int64(0), "step"), body.input(True, "going")
    body.inputs.append(helper.make_tensor_sequence_value_info("items", TensorProto.FLOAT, None))
    items = body.SequenceInsert("items", body.Slice("x", [0], body.Unsqueeze(body.Add(step, 1), [0])))
    looped = b.Loop(
        positives(b, b.input((100,), "x")), True, b.SequenceEmpty(), body=body.graph(body.Identity(going), items)
    )
    feeds = [{"x": np.float32(np.arange(100) - shift)} for shift in (94, 97)]
    check_feeds(b, [b.ConcatFromSequence(looped, axis=0)], feeds, REFERENCE)


def body_of_a_loop(prefix="body", step=np.int64(0)):  # noqa: B008
    body = OnnxBuilder(prefix=prefix)
    return body, body.input(step, f"{prefix} step"), body.Identity(body.input(True, f"{prefix} going"))


def test_a_loop_over_no_rows_need_not_fit_its_body():
    b, (body, step, going) = OnnxBuilder(), body_of_a_loop()
    x, first = b.input((3, 4), "x", ["rows", 4]), body.Unsqueeze(step, [0])
    row = body.Squeeze(body.Slice(x, first, body.Add(first, 1)), [0])
    graph = body.graph(going, helper.make_tensor_value_info(row, TensorProto.FLOAT, [4]))
    y = b.Loop(b.Gather(b.Shape(x), 0), True, body=graph)
    check_feeds(b, [y], [{"x": b.noise(rows, 4)} for rows in (0, 3)], REFERENCE)


@pytest.mark.parametrize("count", [3, 30])
def test_the_number_of_a_pass_has_the_rank_that_the_body_declares(count):
    b, (body, step, going) = OnnxBuilder(), body_of_a_loop(step=np.int64([0]))
    b.check(b.Loop(count, True, body=body.graph(going, body.Neg(step))))


def test_short_loops_within_loops_are_not_all_unrolled():
    def nested(outer, x, depth):
        body, _, going = body_of_a_loop(f"depth{depth}")
        state = body.input((3,), f"state{depth}")
        state = nested(body, state, depth - 1) if depth else body.Sin(state)
        return outer.Loop(12, True, x, body=body.graph(going, state))

    b = OnnxBuilder()
    session = b.check(nested(b, b.input((3,)), 2), tolerance=1e-4)
    assert len(session.describe()["steps"]) == 12 * 12


def test_a_branch_that_does_not_fit_the_shapes_hides_no_later_stage():
    b, then, otherwise = OnnxBuilder(), OnnxBuilder(prefix="then"), OnnxBuilder(prefix="else")
    x = b.input(-np.ones(100, np.float32))
    graphs = {"then_branch": then.graph(then.Reshape(x, [7, -1])), "else_branch": otherwise.graph(otherwise.Abs(x))}
    y = b.Tanh(b.If(b.Greater(b.ReduceSum(x, keepdims=0), 0.0), **graphs))
    assert "Tanh" in b.load(y).lir()


def test_a_scan_of_no_steps_checks_its_axes():
    b, body = OnnxBuilder(), OnnxBuilder(prefix="body")
    graph = body.graph(body.Neg(body.input((4,), "row")))
    y = b.Scan(b.input((0, 4)), body=graph, num_scan_inputs=1, scan_output_axes=[5])
    with pytest.raises(ModelError, match=r"Scan.*axis 5 is outside a rank of 2"):
        b.load(y).run(b.feed)


def test_float16_keeps_its_type_in_later_stages_and_in_bodies():
    b, (body, _, going), then = OnnxBuilder(19), body_of_a_loop(), OnnxBuilder(prefix="then")
    x = b.input(np.full(100, 2049, np.float32))
    half = b.Cast(x, to=TensorProto.FLOAT16)
    branch = then.graph(helper.make_tensor_value_info(then.Identity(half), TensorProto.FLOAT16, None))
    chosen = [
        b.If(condition, then_branch=branch, else_branch=branch)
        for condition in (True, b.Greater(b.ReduceSum(x, keepdims=0), 0.0))
    ]
    outputs = [b.Cast(b.CastLike(x, y), to=TensorProto.FLOAT) for y in (b.Compress(half, b.Greater(x, 0.0)), *chosen)]
    rounded = body.Cast(body.CastLike(x, half), to=TensorProto.FLOAT)
    b.check(*outputs, b.Loop(20, True, body=body.graph(going, rounded)))
