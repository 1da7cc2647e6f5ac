"""Attention without a cache, as exporters write it out, against ONNX Runtime and in a guarded arena."""

import numpy as np
import pytest

from support.onnx_builder import OnnxBuilder

HEADS_FIRST = [0, 2, 1, 3]


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")


def steps(b, *outputs):
    session = b.check(*outputs, config={"backends": ["cpu"], "threads": 2})
    return [step["op"] for step in session.describe()["steps"] if step["op"] != "Reshape"]


def attention(b, queries, keys, depth, width, adjust):
    q = b.Mul(b.Transpose(b.input((2, queries, 3, depth), "q"), perm=HEADS_FIRST), 0.7)
    k = b.Transpose(b.input((2, keys, 3, depth)), perm=[0, 2, 3, 1])
    v = b.Transpose(b.input((2, keys, 3, width), "v"), perm=HEADS_FIRST)
    weights = b.Softmax(adjust(b, b.MatMul(q, k), (queries, keys)))
    return weights, b.Transpose(b.MatMul(weights, v), perm=HEADS_FIRST)


def padding(b, scores, sizes):
    return b.Add(b.Div(scores, 3.0), b.input((2, 1, 1, sizes[1])))


def causal(b, scores, sizes):
    return b.Where(np.tri(*sizes, dtype=bool), scores, -np.inf)


@pytest.mark.parametrize("adjust", [padding, causal])
@pytest.mark.parametrize("sizes", [(5, 5, 32, 32), (37, 101, 7, 3), (64, 9, 20, 45)])
def test_it_is_one_step_with_its_transposes(sizes, adjust):
    b = OnnxBuilder()
    assert steps(b, attention(b, *sizes, adjust)[1]) == ["Attention"]


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize(
    "adjust",
    [
        lambda b, scores, sizes: b.Where(b.input(np.tri(*sizes, -1, dtype=bool)), scores, -2.0),
        lambda b, scores, sizes: b.Sub(scores, b.input((3, *sizes))),
        lambda b, scores, sizes: b.Add(b.Mul(scores, b.noise(3, 1, 1) * 5), b.noise(*sizes)),
    ],
    ids=["filled", "subtracted", "a gain for each head"],
)
def test_other_masks(adjust, count):
    b = OnnxBuilder()
    assert "Attention" in steps(b, attention(b, count, 9, 32, 32, adjust)[1])


@pytest.mark.parametrize(
    "adjust",
    [
        lambda b, scores, sizes: b.Where(np.tri(*sizes, dtype=bool), padding(b, scores, sizes), -2.0),
        lambda b, scores, sizes: b.Mul(b.Where(np.tri(*sizes, dtype=bool), scores, -2.0), 0.5),
        lambda b, scores, sizes: b.Mul(scores, b.noise(sizes[1])),
        lambda b, scores, sizes: b.Sub(b.noise(*sizes), scores),
        lambda b, scores, sizes: b.Add(scores, b.noise(sizes[0], 1)),
    ],
)
def test_scores_that_no_bias_describes(adjust):
    b = OnnxBuilder()
    assert "Softmax" in steps(b, attention(b, 6, 9, 32, 32, adjust)[1])


@pytest.mark.parametrize(("outer", "mask"), [((), (9,)), ((3,), (3, 6, 9)), ((2, 3, 2), (3, 1, 1, 9))])
def test_other_ranks(outer, mask):
    b = OnnxBuilder()
    scores = b.Add(b.MatMul(b.input((*outer, 6, 32)), b.input((*outer, 32, 9))), b.input(mask))
    assert "Attention" in steps(b, b.MatMul(b.Softmax(scores), b.input((*outer, 9, 32))))


def test_positions_first_as_in_pytorchs_own_module():
    b = OnnxBuilder()
    q, k, v = (b.Transpose(b.input((7, 6, 32)), perm=order) for order in ([1, 0, 2], [1, 2, 0], [1, 0, 2]))
    assert steps(b, b.Transpose(b.MatMul(b.Softmax(b.MatMul(q, k)), v), perm=[1, 0, 2])) == ["Attention"]


def test_a_nan_spoils_only_the_rows_that_it_reaches():
    b = OnnxBuilder()
    y = attention(b, 20, 20, 32, 32, padding)[1]
    b.feed["q"][0, 3, 1, 2] = b.feed["v"][1, 4, 2, 7] = np.nan
    assert steps(b, y) == ["Attention"]


def test_weights_that_are_needed_outside_are_not_fused():
    b = OnnxBuilder()
    assert "Softmax" in steps(b, *attention(b, 9, 77, 8, 8, padding))
