"""Random .tflite graphs, placed at random, against LiteRT: floats closely, and quantised graphs to the bit."""

import pytest

import neurun_py
from neurun_py.session import inside
from support.compare import assert_close, random_pins
from support.random_tflite import random_graph, with_open_inputs
from support.shared import seeds


@pytest.mark.parametrize(
    ("dtype", "seed"),
    [
        (dtype, seed)
        for dtype, count in (("float32", 20), ("int8", 12), ("uint8", 6), ("int16", 2))
        for seed in seeds(count)
    ],
)
def test_any_placement_gives_the_same_answer(dtype, seed):
    case = random_graph(dtype, seed)
    configs = [
        {},
        random_pins(case.node_count, seed),
        random_pins(case.node_count, seed, ("cpu", "acl_like", "reference"), 0.5) | {"optimize": seed % 2 == 0},
    ]
    for config in configs:
        session = neurun_py.load(case.model, config | {"fallback": True})
        assert_close(session.run(case.feed), case.expected, label=f"{case.summary}\n{config}\n")


@pytest.mark.parametrize(("dtype", "seed"), [(dtype, seed) for dtype in ("float32", "int8") for seed in seeds(12)])
def test_open_dimensions_give_the_same_answer_from_a_range_plan(dtype, seed):
    case = random_graph(dtype, seed)
    session = neurun_py.load(with_open_inputs(case.model), {"backends": ["reference"]})
    assert_close(session.run(case.feed), case.expected, label=case.summary)
    assert not inside(session).plans.latest.plan.executable.why_exact
