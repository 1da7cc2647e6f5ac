"""Published models on `opencl`, alone and split at random, against their peers. NEURUN_TEST_SCALE=2 takes them all."""

import functools
import itertools

import numpy as np
import pytest

import neurun_py
from neurun_py import frontends
from neurun_py.ir import HOST, ops
from neurun_py.session import inside
from support.compare import assert_close, random_pins
from support.opencl import ALONE, GPU_TILES, needed_bytes, pool_of
from support.peers import random_feed, run_litert, run_onnxruntime
from support.shared import FLOAT_MODELS, QUANTIZED_MODELS, TEST_SCALE, large_model, seeds, shared_model, shared_path

ONNX_SHAPES = {
    "ocr_direction": (1, 3, 48, 192),
    "ocr_detection": (1, 3, 320, 320),
    "resnet18": (1, 3, 224, 224),
    "resnet50": (1, 3, 224, 224),
    "minilm": (2, 19),
}
SOME = ("selfie_segmentation_f16", "ocr_direction", "minilm", "mobilenet_vww_int8", "mobilenet_v2_uint8")


@pytest.fixture(scope="module", params=SOME if TEST_SCALE == 1 else (*FLOAT_MODELS, *ONNX_SHAPES, *QUANTIZED_MODELS))
def name(request):
    return request.param


@functools.lru_cache(maxsize=1)
def prepared(name):
    """The file, a feed, what the peer gives, and the count of nodes. A quantised model shows inner tensors too."""
    rng = np.random.default_rng(0)
    if shape := ONNX_SHAPES.get(name):
        path = shared_path(f"models/{name}.onnx") if name.startswith("ocr") else large_model(f"{name}.onnx")
        model = frontends.read(path)
        feed = {model.inputs[0].name: rng.uniform(-1, 1, shape).astype(np.float32)}
        if name == "minilm":
            ids, mask = rng.integers(1000, 30000, shape), np.arange(shape[1]) < np.array([[19], [7]])
            feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}
        return path, feed, run_onnxruntime(path, feed), len(pytest.importorskip("onnx").load(path).graph.node)
    model = frontends.read(path := shared_model(name))
    feed = random_feed(model.inputs)
    expected = run_litert(path, feed, "reference" if name in QUANTIZED_MODELS else "xnnpack")
    if name in QUANTIZED_MODELS:
        expected |= {inner: x for inner, x in run_litert(path, feed, all_tensors=True).items() if rng.random() < 0.15}
    return path, feed, expected, len(model.subgraph.operators)


def checked(name, config):
    path, feed, expected, _ = prepared(name)
    session = neurun_py.load(path, config, outputs=list(expected))
    for _ in range(2):  # the second run finds used buffers
        assert_close(session.run(feed), expected)
    return session, inside(session).plans.plans[-1].compiled.get().program.plan


def test_alone_with_copies_only_at_its_ends(name):
    # The bound below is for the model as written. Without its unread channels, the least model needs half as much.
    session, plan = checked(name, ALONE | {"passes": {"drop_unread_channels": False}})
    assert {step.backend for step in plan.steps} == {"opencl", None}
    copies = [step.node for step in plan.steps if step.backend is None]
    assert all(node.inputs[0].producer is None or node.output.output_names for node in copies)
    assert pool_of(session).held_bytes <= 1.5 * needed_bytes(plan)


@pytest.mark.skipif(TEST_SCALE == 1, reason="it builds every program once more; set NEURUN_TEST_SCALE")
def test_with_the_tiles_of_a_gpu(name):
    checked(name, ALONE | {"options": {"opencl": GPU_TILES}})


@pytest.mark.parametrize("seed", seeds(1))
def test_split_at_random_with_a_typed_permute_at_each_border(name, seed):
    _, plan = checked(name, random_pins(prepared(name)[3], seed, ("opencl", "cpu", "acl_like")))
    types = set()
    for node in plan.graph.nodes:
        if not isinstance(node.op, ops.Permute):
            memories = {x.memory for x in itertools.chain(node.inputs, node.outputs) if not x.constant}
            assert memories == {"opencl" if node.placement.backend == "opencl" else HOST}
        elif "opencl" in (node.op.source, node.op.target):
            (x,), y = node.inputs, node.output
            order = node.op.type.permutation(x.type.rank)
            assert y.shape == tuple(x.shape[axis] for axis in order)
            assert x.memory != y.memory or order != tuple(sorted(order)), "a copy within the device"
            types.add(node.op.type)
    assert len(types) >= (1 if name in ("minilm", "autoencoder_f32") else 2)


def test_a_hybrid_model_computes_as_on_reference():
    path = shared_model("keywords_hybrid")
    feed = random_feed(frontends.read(path).inputs)
    results = neurun_py.load(path, ALONE).run(feed)
    assert_close(results, run_litert(path, feed), 2e-3)  # a value may round to the next level
    assert_close(results, neurun_py.load(path, {"backends": ["reference"]}).run(feed))
