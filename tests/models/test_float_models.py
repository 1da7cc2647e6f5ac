"""The public float models against LiteRT, under every kind of placement."""

import functools

import numpy as np
import pytest

import neurun_py
from neurun_py import frontends
from support.compare import assert_close, random_pins
from support.peers import random_feed, run_litert
from support.shared import FLOAT_MODELS, photo, seeds, shared_model


@functools.cache
def prepared(name):
    path = shared_model(name)
    model = frontends.read(path)
    feed = random_feed(model.inputs)
    return path, feed, run_litert(path, feed, "xnnpack"), len(model.subgraph.operators)


@pytest.mark.parametrize("backend", ["cpu", "acl_like", "reference"])
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_one_backend(name, backend):
    path, feed, expected, _ = prepared(name)
    results = neurun_py.load(path, {"backends": [backend]}).run(feed)
    assert list(results) == list(expected)
    assert_close(results, expected)


@pytest.mark.parametrize("share", [1.0, 0.3])
@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_random_pins(name, seed, share):
    path, feed, expected, node_count = prepared(name)
    config = random_pins(node_count, seed, ("cpu", "acl_like", "reference"), share)
    assert_close(neurun_py.load(path, config).run(feed), expected)


def test_resnet8_sees_a_cat():
    session = neurun_py.load(shared_model("resnet8_f32"))
    (scores,) = session.run(photo("cat.jpg", (1, 32, 32, 3)).astype(np.float32)).values()
    assert scores.argmax() == 3


@pytest.mark.parametrize("shape", [(3, 32, 32, 3), (1, 36, 33, 3)])
def test_a_resized_input(shape):
    path = shared_model("resnet8_f32")
    feed = {frontends.read(path).inputs[0].name: np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)}
    session = neurun_py.load(path, shapes=dict.fromkeys(feed, shape))
    assert_close(session.run(feed), run_litert(path, feed))


def test_an_unknown_custom_operator_is_refused_and_can_be_cut_off():
    path = shared_model("refused/posenet_custom_op")
    with pytest.raises(neurun_py.UnsupportedError, match=r"custom operator PosenetDecoderOp \(node \d+\)"):
        neurun_py.load(path)
    subgraph = frontends.read(path).subgraph
    names = [subgraph.tensors[index].name for index in subgraph.operators[-1].inputs]
    assert [spec.name for spec in neurun_py.load(path, outputs=names).outputs] == names
