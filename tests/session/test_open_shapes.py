"""Plans that serve a range of shapes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import neurun_py
from neurun_py import InputError
from neurun_py.session import inside
from neurun_py.simd import cache
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder
from support.open_shapes import check_open_graph
from support.peers import run_onnxruntime
from support.shared import resident_bytes, seeds

# Sizes of 0 and 1, and sizes that are equal to each other or to a count of channels by chance.
SHAPES = [(2, 9, 11), (3, 3, 3), (1, 17, 17), (2, 8, 32), (0, 5, 6), (2, 1, 7), (3, 21, 2), (8, 8, 8), (1, 40, 33)]


@pytest.mark.parametrize("seed", seeds(30))
def test_random_graphs_on_reference(seed):
    check_open_graph(seed, "reference", SHAPES)


@pytest.mark.parametrize("placement", ["cpu", "acl_like", "mixed"])
@pytest.mark.parametrize("seed", seeds(2))
def test_random_graphs_in_the_guarded_arena(seed, placement, monkeypatch):
    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")
    check_open_graph(seed, placement, SHAPES)


def encoder():
    b = OnnxBuilder()
    x = b.input((2, 5, 32), "x", declared=["batch", "length", 32])
    mask = b.Unsqueeze(b.input((2, 5), "mask", declared=["batch", "length"]), [1, 2])
    x = b.Add(x, b.Slice(b.noise(256, 32), [0], b.Shape(x, start=1, end=2)))
    heads = b.Concat(b.Shape(x, end=2), [2, 16], axis=0)
    q, k, v = (b.Reshape(b.MatMul(x, b.noise(32, 32) / 6), heads) for _ in range(3))
    scores = b.MatMul(b.Transpose(q, perm=[0, 2, 1, 3]), b.Transpose(k, perm=[0, 2, 3, 1]))
    mixed = b.MatMul(b.Softmax(b.Add(scores, mask)), b.Transpose(v, perm=[0, 2, 1, 3]))
    merged = b.Reshape(b.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
    y = b.LayerNormalization(b.Add(x, merged), *b.noise(2, 32))
    return b, y, lambda batch, length: {"x": b.noise(batch, length, 32), "mask": b.noise(batch, length)}


def test_one_plan_serves_every_length_and_compiles_nothing_more():
    b, y, feed = encoder()
    session = b.load(y, config=None, threads=2)
    session.run(b.feed)
    forms = len(cache._by_form)
    for shape in [(2, 4), (3, 3), (2, 16), (16, 32), (5, 131), (32, 7), (2, 256)]:
        given = feed(*shape)
        assert_close(session.run(given), run_onnxruntime(b.model(y), given))
    assert (len(inside(session).plans.plans), len(cache._by_form)) == (1, forms)
    assert "Range    : " in session.lir(verbose=True) and "float32[batch,length,32]" in session.lir()


def test_the_same_bits_whatever_ran_before_and_from_eight_threads():
    b, y, feed = encoder()
    feeds = [feed(1 + number % 3, 1 + number * 7 % 50) for number in range(16)]
    expected = [b.load(y, config=None, threads=1).run(each) for each in feeds]
    session = b.load(y, config=None, threads=2)

    def run_from(first):
        for number in range(first, first + 160, 5):
            assert_equal(session.run(feeds[number % 16]), expected[number % 16])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_from, range(8)))


def test_a_shape_that_the_model_does_not_fit_is_named_in_plain_numbers():
    b, y, feed = encoder()
    session = b.load(y, config=None)
    session.run(b.feed)
    with pytest.raises(InputError, match=r"shapes \[2, 300, 32\] and \[256, 32\] do not broadcast"):
        session.run(feed(2, 300))
    with pytest.raises(InputError, match=r"do not broadcast.*\"mask\" of shape \[2, 6\]"):
        session.run({**b.feed, "mask": b.noise(2, 6)})
    given = {**b.feed, "mask": b.noise(1, 5)}  # it broadcasts, though its dimension has the same name
    assert_close(session.run(given), run_onnxruntime(b.model(y), given))


def test_a_model_of_small_inputs_is_still_run_and_not_folded():
    b = OnnxBuilder()
    x, shape = b.input((6,), "x"), b.input(np.int64([2, 3]), "shape")
    session = b.load(b.Reshape(b.Neg(x), shape), b.Neg(shape), config=None)
    for sizes in ([2, 3], [3, 2], [6, 1]):
        results = session.run({**b.feed, "shape": np.int64(sizes)})
        assert_equal(list(results.values()), [-b.feed["x"].reshape(sizes), -np.int64(sizes)])
        assert [step["op"] for step in session.describe()["steps"]].count("Neg") == 2


def test_memory_stays_flat_over_five_thousand_shapes():
    b, y, feed = encoder()
    session, shapes = b.load(y, config=None), [(batch, length) for batch in range(2, 64) for length in range(2, 84)]
    largest = feed(*shapes[-1])

    def run(some):
        for batch, length in some:
            session.run({name: array[:batch, :length] for name, array in largest.items()})
        return resident_bytes()

    settled = run(shapes[::-50])
    assert run(shapes[:5000]) - settled < 8 << 20


def test_older_plans_give_up_their_arenas(monkeypatch):
    monkeypatch.setattr("neurun_py.runtime.plans.MOST_ARENA_BYTES", 1000)
    b, y, feed = encoder()
    session, feeds = b.load(y, config=None), [feed(2, 9), feed(1, 9), feed(2, 7)]
    for given in feeds:
        assert_close(session.run(given), run_onnxruntime(b.model(y), given))
    assert [plan.held_bytes > 0 for plan in inside(session).plans.plans] == [False, True]


def test_a_normalisation_along_an_open_axis_keeps_it_open():
    b = OnnxBuilder()
    x = b.input((1, 6, 40), "x", [1, 6, "time"])
    centred = b.Sub(x, b.ReduceMean(x, axes=[2]))
    spread = b.Sqrt(b.Add(b.ReduceMean(b.Mul(centred, centred), axes=[2]), np.float32(1e-5)))
    model = b.model(b.Div(centred, spread)).SerializeToString()
    session = neurun_py.load(model)
    for length in (40, 23, 301):
        feed = {"x": b.noise(1, 6, length)}
        assert_close(session.run(feed), run_onnxruntime(model, feed))
    assert "LayerNorm" in session.lir() and len(inside(session).plans.plans) == 1
