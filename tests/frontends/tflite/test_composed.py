"""Operators that are composed of others, against LiteRT."""

import numpy as np
import pytest

import neurun_py
from neurun_py.compat import Interpreter
from support.compare import assert_close
from support.peers import invoke, litert_interpreter, run_litert
from support.shared import seeds
from support.tflite_builder import TfliteBuilder
from support.tflite_composed import USES, Draft


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize(("backend", "count"), [("reference", 40), ("cpu", 4)])
def test_random_uses(name, backend, count):
    for seed in seeds(count):
        model, feed = USES[name](seed)
        results = neurun_py.load(model, {"backends": [backend]}).run(feed)
        assert_close(results, run_litert(model, feed, "builtin"), 1e-5, f"seed {seed}")


@pytest.mark.parametrize("seed", seeds(6))
def test_a_seeded_sequence_goes_on_from_run_to_run(seed):
    model, feed = USES["seeded_numbers"](seed)
    ours, theirs, stream = (
        Interpreter(model_content=model),
        litert_interpreter(model, "builtin"),
        neurun_py.load(model).stream(),
    )
    ours.allocate_tensors()
    theirs.allocate_tensors()
    for _ in range(3):
        expected = invoke(theirs, feed)
        assert_close(invoke(ours, feed), expected, 1e-5)
        assert_close(stream.run(feed), expected, 1e-5)


@pytest.mark.parametrize("passes", [3, 20])
def test_a_seeded_sequence_goes_on_from_pass_to_pass(passes):
    b = TfliteBuilder()
    test, body = TfliteBuilder(b), TfliteBuilder(b)
    count, _ = test.input((), "int32"), test.input((5,))
    test.set_outputs(test.op("LESS", count, passes, out=test.tensor((), "bool")))
    count, total = body.input((), "int32"), body.input((5,))
    drawn = body.op("RANDOM_UNIFORM", [5], out=body.tensor((5,)), seed=3)
    body.set_outputs(body.op("ADD", count, 1), body.op("ADD", total, drawn))
    state = [b.tensor((), "int32"), b.tensor((5,))]
    b.op("WHILE", 0, b.input((5,)), out=state, condSubgraphIndex=test.index, bodySubgraphIndex=body.index)
    model, x = b.finish(state[1]), np.zeros(5, np.float32)
    assert_close(neurun_py.load(model).run(x), run_litert(model, x, "builtin"), 1e-6)


def test_without_a_seed_each_run_draws_anew():
    b = TfliteBuilder()
    noise = b.op("RANDOM_STANDARD_NORMAL", [4000], out=b.tensor(name="noise"), seed=0)
    session = neurun_py.load(b.finish(noise))
    first, second = (session.run({})["noise"] for _ in range(2))
    assert abs(first.std() - 1) < 0.1
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_a_segment_beyond_the_last_is_an_error():
    d = Draft(0)
    model = d.finish(d.op("UNSORTED_SEGMENT_SUM", d.fed(d.noise(2, 3)), d.fed(np.int32([0, 4])), 4))
    with pytest.raises(neurun_py.InputError, match=r"node 0 .*out of range"):
        neurun_py.load(model).run(d.feed)


def test_a_body_that_is_no_reduction_is_refused():
    d = Draft(0)
    options = {"windowDimensions": [2], "bodySubgraphIndex": d.body("SUB")}
    with pytest.raises(neurun_py.UnsupportedError, match="a body other than a sum"):
        neurun_py.load(d.finish(d.op("STABLEHLO_REDUCE_WINDOW", d.input((4,)), np.float32(0), **options)))
