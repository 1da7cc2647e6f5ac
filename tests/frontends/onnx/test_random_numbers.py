"""ONNX's random operators."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

from neurun_py import InputError, ModelError
from neurun_py.session import inside
from support.compare import assert_close
from support.onnx_builder import REFERENCE, OnnxBuilder, operations
from support.peers import onnxruntime_session, run_onnxruntime

CONFIGS = pytest.mark.parametrize("config", [REFERENCE, {"backends": ["cpu", "reference"]}], ids=["reference", "cpu"])


@CONFIGS
def test_a_seed_gives_the_first_run_of_onnx_runtime_every_time(config):
    b = OnnxBuilder()
    x = b.input((3, 50), "x", declared=["rows", "columns"])
    outputs = (
        b.RandomNormalLike(x, seed=7.0, mean=1.5, scale=0.25),
        b.RandomUniformLike(x, seed=0.0, low=-2.0, high=3.0),
        b.RandomNormal(shape=[5, 201], seed=123456.7),
        b.RandomNormal(shape=[9], seed=1.0, dtype=TensorProto.DOUBLE),
        b.RandomUniform(shape=[33], seed=3e9, dtype=TensorProto.DOUBLE),
        b.Multinomial(b.Log(b.Relu(b.Add(x, 0.9))), seed=5.0, sample_size=11),
    )
    session = b.load(*outputs, config=config)
    for shape in [(3, 50), (3, 50), (7, 33), (2, 3), (20, 300)]:
        feed = {"x": b.noise(*shape)}
        assert_close(session.run(feed), run_onnxruntime(b.model(*outputs), feed))
    assert len(inside(session).plans.plans) == 1
    assert operations(session).count("RandomNormal") == 3


@CONFIGS
def test_without_a_seed_each_node_run_and_thread_draws_afresh(config):
    b = OnnxBuilder()
    session = b.load(b.RandomNormal(shape=[20_000]), b.RandomNormal(shape=[20_000]), config=config)
    with ThreadPoolExecutor(4) as pool:
        draws = np.array([y for results in pool.map(session.run, [{}] * 8) for y in results.values()])
    np.testing.assert_allclose(np.cov(draws), np.eye(16), atol=0.07)  # seven standard errors
    assert abs(draws.mean()) < 0.013


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@CONFIGS
def test_a_forked_child_draws_other_values(config):
    b = OnnxBuilder()
    session = b.load(b.RandomUniform(shape=[8]), config=config)
    session.run({})
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, session.run({})["t0"].tobytes())
        finally:
            os._exit(0)
    os.close(writer)
    theirs = os.read(reader, 32)
    os.close(reader)
    os.waitpid(child, 0)
    assert len(theirs) == 32 and theirs != session.run({})["t0"].tobytes()


@CONFIGS
def test_bernoulli_gives_one_with_the_given_probability(config):
    b = OnnxBuilder()
    chances = np.float32([0, 0.1, 0.8, 1])
    y = b.Bernoulli(b.input(np.tile(chances, (10_000, 1))), seed=2.0, dtype=TensorProto.INT32)
    drawn = b.load(y, config=config).run(b.feed)[y]
    assert drawn.dtype == np.int32
    np.testing.assert_allclose(drawn.mean(0), chances, atol=0.02)


@CONFIGS
def test_multinomial_needs_a_finite_logit(config):
    b = OnnxBuilder()
    session = b.load(b.Multinomial(b.input(np.float32([[0, 1], [-np.inf, np.nan]]))), config=config)
    with pytest.raises(InputError, match=r"Multinomial.*no finite logit"):
        session.run(b.feed)


def check_stream(b, outputs, feeds, config):
    """A stream follows one session of ONNX Runtime. `run` and a reset stream give that session's first run."""
    session, peer = b.load(*outputs, config=config), onnxruntime_session(b.model(*outputs))
    stream = session.stream()
    expected = [run_onnxruntime(peer, feed) for feed in feeds]
    for feed, wanted in zip(feeds, expected, strict=True):
        assert_close(stream.run(feed), wanted)
    assert_close(session.run(feeds[0]), expected[0])
    stream.reset()
    assert_close(stream.run(feeds[0]), expected[0])
    return session


@CONFIGS
def test_a_stream_goes_on_through_each_sequence(config):
    b = OnnxBuilder()
    x = b.input((3, 50), "x", declared=["rows", "columns"])
    outputs = (
        b.RandomNormalLike(x, seed=7.0, mean=1.5, scale=0.25),
        b.RandomUniformLike(x, seed=7.0, low=-2.0, high=3.0),
        b.RandomNormal(shape=[1], seed=0.0),
        b.RandomNormal(shape=[1], seed=0.0),
        b.RandomNormal(shape=[9], seed=1.0, dtype=TensorProto.DOUBLE),
        b.RandomUniform(shape=[33], seed=3e9, dtype=TensorProto.DOUBLE),
        b.Multinomial(b.Concat(b.Reshape(x, [1, -1]), np.zeros((1, 4), np.float32), axis=1), seed=5.0, sample_size=3),
    )
    shapes = [(3, 50)] * 8 + [(7, 33), (0, 5), (1, 1), (20, 300), (3, 50)]
    check_stream(b, outputs, [{"x": b.noise(*shape)} for shape in shapes], config)


def test_a_stream_of_bernoulli_gives_one_where_onnx_runtime_gives_zero():
    b = OnnxBuilder()
    y = b.Bernoulli(b.input(np.full(50, 0.3, np.float32)), seed=2.0)
    stream, peer = b.load(y).stream(), onnxruntime_session(b.model(y))
    for _ in range(3):
        np.testing.assert_array_equal(stream.run(b.feed)[y], 1 - run_onnxruntime(peer, b.feed)[y])


def test_a_run_that_fails_leaves_the_generator_of_a_stream():
    b = OnnxBuilder()
    y = b.Multinomial(b.input((1, 10), "x"), seed=1.0, sample_size=20)
    stream, peer = b.load(y, config=None).stream(), onnxruntime_session(b.model(y))
    for _ in range(6):
        assert_close(stream.run(b.feed), run_onnxruntime(peer, b.feed))
        with pytest.raises(InputError):
            stream.run(np.full((1, 10), np.nan, np.float32))


def test_a_seed_must_be_finite():
    b = OnnxBuilder()
    with pytest.raises(ModelError, match=r"RandomUniform.*seed is not finite"):
        b.load(b.RandomUniform(shape=[2], seed=np.inf))


def in_a_loop(b, count, prefix, draw):
    body = OnnxBuilder(prefix=prefix)
    body.input(np.int64(0), f"{prefix} step")
    return b.Loop(count, True, body=body.graph(body.Identity(body.input(True, f"{prefix} going")), draw(body)))


def normal(b):
    return b.RandomNormal(shape=[5], seed=3.0)


def in_a_branch(b):
    then, otherwise = OnnxBuilder(prefix="then"), OnnxBuilder(prefix="else")
    branches = {"then_branch": then.graph(normal(then)), "else_branch": otherwise.graph(normal(otherwise))}
    return b.If(b.Greater(b.ReduceSum("x", keepdims=0), 0.0), **branches)


def in_a_later_stage(b):
    positives = b.Compress("x", b.Greater("x", 0.0))
    return b.Add(b.ReduceSum(b.RandomUniformLike(positives, seed=1.0)), normal(b))


def in_a_scan(b):
    body = OnnxBuilder(prefix="scan")
    state, row = body.input((5,), "state"), body.input(np.float32(0), "row")
    graph = body.graph(body.Add(state, normal(body)), body.Mul(row, normal(body)))
    last, rows = b.Scan(np.zeros(5, np.float32), "x", body=graph, num_scan_inputs=1, outputs=2)
    return b.Add(last, rows)


def positive_and_negative(b):
    b.input((100,), "x")
    return [{"x": b.noise(100) + shift} for shift in (0.5, -0.5, -0.5, 0.5, 0.5)]


@CONFIGS
@pytest.mark.parametrize("draw", [in_a_branch, in_a_later_stage, in_a_scan])
def test_a_generator_goes_on_in_bodies_and_later_stages(config, draw):
    b = OnnxBuilder()
    check_stream(b, [normal(b), draw(b)], positive_and_negative(b), config)


@CONFIGS
@pytest.mark.parametrize("draw", [normal, in_a_branch, in_a_later_stage])
@pytest.mark.parametrize("counts", [(3, 4), (2, 17), (17, 2)])
def test_a_generator_goes_on_from_pass_to_pass(config, draw, counts):
    b = OnnxBuilder()
    y = in_a_loop(b, counts[0], "outer", lambda outer: in_a_loop(outer, counts[1], "inner", draw))
    check_stream(b, [y], positive_and_negative(b), config)


def test_a_loop_that_makes_no_pass_draws_nothing():
    b = OnnxBuilder()
    y = in_a_loop(b, b.input(np.int64(0), "count"), "body", normal)
    check_stream(b, [y], [{"count": np.array(count)} for count in (0, 2, 0, 3)], REFERENCE)


def test_a_branch_that_the_shapes_decide_draws_only_when_it_is_taken():
    b, then, otherwise = OnnxBuilder(), OnnxBuilder(prefix="then"), OnnxBuilder(prefix="else")
    x = b.input((5,), "x", declared=["n"])
    branches = {"then_branch": then.graph(normal(then)), "else_branch": otherwise.graph(otherwise.Neg(x))}
    y = b.If(b.Greater(b.Size(x), 6), **branches)
    check_stream(b, [y], [{"x": b.noise(n)} for n in (9, 5, 5, 5, 5, 5, 9, 9, 5, 9)], None)


def test_each_call_of_a_function_has_generators_of_its_own():
    b, inside_it = OnnxBuilder(), OnnxBuilder(prefix="f")
    total = inside_it.Add(inside_it.Add("a", normal(inside_it)), inside_it.RandomUniform(shape=[5], seed=9.0))
    b.functions.append(
        helper.make_function("own", "Noisy", ["a"], [total], inside_it.nodes, [helper.make_opsetid("", 17)])
    )
    y = b.node("own.Noisy", b.node("own.Noisy", b.input((5,), "x")))
    check_stream(b, [y], [b.feed] * 3, REFERENCE)
