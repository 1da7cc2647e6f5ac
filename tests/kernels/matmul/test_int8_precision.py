"""`precision: int8` stays close to ONNX Runtime's floats, on any rows, and only where the config asks for it."""

import numpy as np
import pytest

import neurun_py
from neurun_py import ConfigError
from neurun_py.simd import TARGET
from support.commands import call_with
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime
from support.shared import sequence_model

INT8 = {"precision": "int8"}
MARK = "precision int8"


def errors(actual, expected):
    """Of each row, as a share of its length."""
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def layer(weights, config=INT8, threads=2):
    b = OnnxBuilder()
    x = b.input(np.zeros((2, len(weights)), np.float32), "x", ["rows", len(weights)])
    session = neurun_py.load(b.model(b.MatMul(x, weights)).SerializeToString(), config, threads=threads)
    return session, lambda rows: next(iter(session.run({"x": np.float32(rows)}).values()))


def check_rows(depth=200, channels=70):
    rng = np.random.default_rng(depth)
    weights = rng.normal(size=(depth, channels)).astype(np.float32)
    weights[:, 0], weights[:, 1] = 0, np.sign(weights[:, 1])
    session, run = layer(weights)
    x = (rng.normal(size=(130, depth)) * np.logspace(-25, 25, 130)[:, None]).astype(np.float32)
    x[:20, 5] *= 300  # a row's own outlier
    x[20:84] = weights.T[2:66]  # the largest sums that rows of their length can give
    x[84] = weights[:, 1]
    whole = run(x)
    assert errors(np.float64(whole), np.float64(x) @ weights).max() < 0.02 and not whole[:, 0].any()
    for rows in (1, 2, 5, 7, 9, 10):
        assert_equal(run(x[:rows]), whole[:rows])
    x[1], x[2, -1], x[3, 7] = 0, np.nan, np.inf
    spoilt = run(x[:5])
    assert not spoilt[1].any() and not np.isfinite(spoilt[2:4]).any()
    assert_equal(spoilt[::4], whole[:5:4])
    assert MARK in session.lir(verbose=True)


def check_attention(queries=70, keys=203):
    b, rng = OnnxBuilder(opset=23), np.random.default_rng(0)
    q, k, v = (np.float32(rng.normal(size=(2, *shape))) for shape in ((4, queries, 20), (2, keys, 20), (2, keys, 27)))
    mask = np.float32(rng.normal(size=(2, 1, queries, keys)))
    mask[0, ..., 150:], mask[1, ..., :101] = -np.inf, -np.inf
    feed = {"q": q, "k": k + 30, "v": v, "mask": mask}  # what all keys share must cost no accuracy
    model = b.model(b.Attention(*(b.input(array, name) for name, array in feed.items()))).SerializeToString()
    session = neurun_py.load(model, INT8, threads=2)
    (actual,), (expected,) = session.run(feed).values(), run_onnxruntime(model, feed).values()
    assert errors(actual, expected).max() < 0.05 and MARK in session.lir(verbose=True)
    q[0, 1, 3, 0] = mask[1, 0, 5, 120] = np.nan
    (actual,), (expected,) = session.run(feed).values(), neurun_py.load(model).run(feed).values()
    assert_equal(np.isnan(actual), np.isnan(expected))


def test_each_row_is_rounded_by_itself():
    check_rows()


def test_attention_with_masks_and_groups():
    check_attention()


@pytest.mark.parametrize("variables", [{"NEURUN_TARGET": "x86-64-v3"}, {"NEURUN_TILES": "neon"}], ids=["avx2", "neon"])
def test_other_dot_products(variables):
    if variables.get("NEURUN_TARGET") and not TARGET.has("avx2"):
        pytest.skip("this machine has no AVX2")
    call_with(variables, check_rows, check_attention)


def test_convolutions():
    b = OnnxBuilder()
    x = b.input((2, 17, 9, 11))
    y = b.Conv(x, b.noise(128, 17, 3, 3), b.noise(128), strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 3])
    y = b.Conv(y, b.noise(80, 128, 1, 1))
    session = b.check(y, config={**INT8, "backends": ["cpu"]}, tolerance=0.02)
    assert session.lir(verbose=True).count(MARK) == 2


def test_small_layers_and_weights_that_are_not_finite_stay_as_they_are():
    for weights in (np.ones((100, 500), np.float32), np.full((128, 64), np.inf, np.float32)):
        session, run = layer(weights)
        assert_close(run(np.ones((3, len(weights)))), np.tile(weights.sum(axis=0), (3, 1)))
        assert MARK not in session.lir(verbose=True)


def test_exceptions_for_single_nodes():
    b = OnnxBuilder()
    model = b.model(b.MatMul(b.MatMul(b.input((3, 128)), b.noise(128, 128)), b.noise(128, 128))).SerializeToString()

    def rounded(config):
        return [MARK in step["method"] for step in neurun_py.load(model, config).describe()["steps"]]

    assert rounded(None) == [False, False]
    assert rounded({**INT8, "precisions": {0: "f32"}}) == [False, True]
    assert rounded({"precisions": {0: "int8"}}) == [True, False]
    with pytest.raises(ConfigError, match=r"precisions: no node of .* matches 7"):
        rounded({"precisions": {7: "int8"}})


def test_minilm_keeps_its_embeddings():
    tokenizers = pytest.importorskip("tokenizers")
    path = sequence_model("minilm/model.onnx")
    tokenizer, session = (
        tokenizers.Tokenizer.from_file(str(path.with_name("tokenizer.json"))),
        neurun_py.load(path, INT8),
    )
    tokenizer.no_padding()
    for text in ("cat", "The train to the coast leaves early on Thursday morning."):
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        ours, peers = (
            each["last_hidden_state"][0].mean(axis=0) for each in (session.run(feed), run_onnxruntime(path, feed))
        )
        assert ours @ peers / np.linalg.norm(ours) / np.linalg.norm(peers) > 0.998
