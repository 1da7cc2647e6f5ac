"""On random graphs, each pass alone and all together keep the result, end, and never add permuted bytes."""

import numpy as np
import pytest

from neurun_py.compiler import Permutes, compile_graph
from neurun_py.config import Config
from neurun_py.ir import HOST, ops, verify
from neurun_py.passes.pipeline import PASS_NAMES
from support.compare import assert_close, random_pins
from support.ir_graphs import feed_for, interpret, only, stand_ins
from support.random_ir import random_graph
from support.shared import seeds

BACKENDS = (("cpu", "acl_like"), ("acl_like",), ("cpu", "acl_like", "device"))


def check(seed, switches):
    graph = random_graph(seed, size=6 + seed % 17, quantized=seed % 5 == 4)
    feed = feed_for(graph)
    expected, quantizations = interpret(graph, feed), [x.quantization for x in graph.outputs.values()]
    pins = random_pins(len(graph), seed, BACKENDS[seed % 3], share=(1, 0.4, 0)[seed // 3 % 3])
    placement = {"placement": "auto"} if seed % 4 == 3 else {"backends": [BACKENDS[0][seed % 2]]}
    pin_of = {node.sources[0]: pins["nodes"].get(node.sources[0].index) for node in graph.nodes if not node.implied}
    permuted = [Permutes.of(graph).nbytes]

    def observe(name, graph, outcome):
        permuted.append(Permutes.of(graph).nbytes)
        if outcome != "no change":
            verify(graph)
        assert name == "permutation_insertion" or permuted[-1] <= permuted[-2], f"seed {seed}: {name} added bytes"

    backends = stand_ins()
    compile_graph(graph, Config(**pins, **placement, **switches), backends, observe)
    assert_close(interpret(graph, feed), expected, 2e-5, f"seed {seed}")
    assert [x.quantization for x in graph.outputs.values()] == quantizations
    assert all(x.memory == HOST for x in (*graph.inputs.values(), *graph.outputs.values()))
    for node in graph.nodes:
        assert (node.placement is None) == isinstance(node.op, ops.Permute)
        if node.placement:
            assert node.outputs[0].memory == backends[node.placement.backend].memory.name
            pinned = {pin_of.get(source) for source in node.sources} - {None}
            assert not node.pin or pinned == {node.placement.backend}, f"seed {seed}: {node} left its pin"


@pytest.mark.parametrize("name", PASS_NAMES)
def test_each_pass_alone(name):
    for seed in seeds(40):
        check(seed, only(name))


def test_no_pass():
    for seed in seeds(100):
        check(seed, only())


def test_all_passes():
    for seed in seeds(400):
        check(seed, {})


def test_random_sets_of_passes():
    for seed in seeds(200):
        rng = np.random.default_rng(seed)
        check(seed, only(*[name for name in PASS_NAMES if rng.random() < 0.6]))
