"""Quantised plans that serve a range of shapes, equal to the peers in every bit."""

import pytest

from neurun_py.session import inside
from support.compare import assert_equal, random_pins
from support.onnx_builder import REFERENCE
from support.peers import run_onnxruntime
from support.random_quantized_onnx import open_quantized_graph
from support.shared import seeds

# No map becomes as small as one pixel, so one plan must serve these. Large ones come first, to leave stale values.
ORDINARY = [(3, 70, 90), (2, 65, 83), (2, 81, 81)]
# Sizes of 0 and 1, and sizes that are equal to each other or to a count of channels by chance.
SPECIAL = [(2, 9, 11), (3, 3, 3), (1, 17, 17), (2, 8, 32), (0, 5, 6), (2, 1, 7), (8, 8, 8)]


def config_for(placement, node_count, seed):
    return {**random_pins(node_count, seed), "fallback": True} if placement == "mixed" else {"backends": [placement]}


@pytest.mark.parametrize("placement", ["cpu", "acl_like", "mixed"])
@pytest.mark.parametrize("seed", seeds(2))
def test_random_onnx_graphs_in_the_guarded_arena(seed, placement, monkeypatch):
    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")
    b, outputs, feed = open_quantized_graph(seed)
    session = b.load(*outputs, config=config_for(placement, len(b.nodes), seed), threads=2)
    plans = inside(session).plans.plans
    for shape in ORDINARY:
        given = feed(*shape)
        assert_equal(session.run(given), run_onnxruntime(b.model(*outputs), given))
    assert len(plans) == 1
    reference = b.load(*outputs, config=REFERENCE)
    for shape in SPECIAL:
        given = feed(*shape)
        expected = run_onnxruntime(b.model(*outputs), given) if shape[0] else reference.run(given)
        assert_equal(session.run(given), expected)
    assert [plan.executable.why_exact for plan in plans if plan.executable.why_exact] == []
