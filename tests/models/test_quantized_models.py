"""The public quantised models against LiteRT's reference kernels, to the bit. Final outputs alone hide faults."""

import functools

import numpy as np
import pytest

import neurun_py
from neurun_py import frontends
from support.compare import assert_close, assert_equal, random_pins
from support.peers import random_feed, run_litert
from support.shared import QUANTIZED_MODELS, photo, seeds, shared_model


@functools.lru_cache(maxsize=1)
def prepared(name):
    """The model, and for noise and for a photograph the value of every tensor."""
    path = shared_model(name)
    model = frontends.read(path)
    (spec,) = model.inputs
    feeds = [random_feed(model.inputs)]
    if 3 in spec.shape:
        pixels = photo("grace_hopper.jpg", spec.shape)
        feeds.append({spec.name: pixels if spec.dtype == np.uint8 else (pixels ^ 128).view(np.int8)})
    return model, [(feed, run_litert(path, feed, all_tensors=True)) for feed in feeds]


@pytest.fixture(scope="module", params=QUANTIZED_MODELS)
def name(request):
    return request.param


def check(name, config, inner_share):
    """Compare the outputs and a share of the inner tensors. Those that are not asked for can still be fused."""
    model, runs = prepared(name)
    rng = np.random.default_rng(len(str(config)))
    outputs = [spec.name for spec in model.outputs] + [inner for inner in runs[0][1] if rng.random() < inner_share]
    session = neurun_py.load(shared_model(name), config, outputs=outputs)
    for feed, tensors in runs:
        assert_equal(session.run(feed), {output: tensors[output] for output in outputs})
    return session


@pytest.mark.parametrize("backend", ["cpu", "acl_like", "reference"])
def test_every_tensor_unoptimised(name, backend):
    check(name, {"backends": [backend], "optimize": False}, 1)


@pytest.mark.parametrize("backend", ["cpu", "acl_like"])
def test_optimised(name, backend):
    check(name, {"backends": [backend]}, 0.15)


def test_nothing_falls_to_reference_by_default(name):
    steps = check(name, {}, 0).describe()["steps"]
    assert "reference" not in {step.get("backend") for step in steps}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("seed", seeds(1))
def test_random_pins(name, seed, optimize):
    node_count = len(prepared(name)[0].subgraph.operators)
    check(name, random_pins(node_count, [seed, optimize]) | {"optimize": optimize}, 0.3)


@pytest.mark.parametrize("backend", ["cpu", "acl_like", "reference"])
def test_hybrid(backend):
    path = shared_model("keywords_hybrid")
    session = neurun_py.load(path, {"backends": [backend]})
    for seed in seeds(5):
        feed = random_feed(session.inputs, seed)
        assert_close(session.run(feed), run_litert(path, feed), 2e-3)  # a value may round to the next level
