import itertools

import numpy as np
import pytest

import neurun_py
from neurun_py import ModelError
from neurun_py.backends.compiled import CompiledBackend
from neurun_py.backends.registry import BackendSet
from neurun_py.compiler.program import build_program
from neurun_py.contract import CompiledStep, buffer
from neurun_py.executable import limits
from neurun_py.ir import ops
from neurun_py.kernels.rule import Rule
from neurun_py.session import inside
from neurun_py.simd import Kernel, Pointer, parameters
from support.compare import assert_close
from support.ir_graphs import Net, feed_for, interpret
from support.shared import FLOAT_MODELS, QUANTIZED_MODELS, seeds, shared_model


def branching_graph(seed):
    rng, net = np.random.default_rng(seed), Net(seed)
    made = [net.input(4, 24)]
    for _ in range(40):
        x, other = (made[-rng.integers(1, min(len(made), 6) + 1)] for _ in range(2))
        kind = rng.integers(4)
        if kind == 0:
            made.append(net(ops.Concat(axis=1), x, other) if x.shape[1] < 200 else net(ops.Neg(), x))
        elif kind == 1:
            made.append(net(ops.Add(), x, other) if x.shape == other.shape else net(ops.Neg(), x))
        else:
            made.append(net(ops.Tanh(), net.dense(x, int(rng.choice([24, 48, 96, 240])))))
    return net.done(*[x for x in made[1:] if not x.consumers])


def assert_tight_and_disjoint(plan):
    live = [
        sum(block.padded_bytes for block in plan.blocks if block.first <= step <= block.last)
        for step in range(-1, len(plan.steps) + 1)
    ]
    assert plan.arena_bytes <= 1.2 * max(live)
    for a, b in itertools.combinations([block for block in plan.blocks if block.nbytes], 2):
        if a.first <= b.last and b.first <= a.last:
            assert a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
    assert all(block.offset % 64 == 0 and block.offset + block.nbytes <= plan.arena_bytes for block in plan.blocks)


@pytest.mark.parametrize("seed", seeds(30))
def test_blocks_that_are_live_together_lie_apart_in_a_tight_arena(seed):
    assert_tight_and_disjoint(build_program(branching_graph(seed), {"backends": ["cpu"]}).plan)


@pytest.mark.parametrize("backend", ["cpu", "acl_like", "reference"])
@pytest.mark.parametrize("name", FLOAT_MODELS + QUANTIZED_MODELS)
def test_real_models_get_a_tight_arena(name, backend):
    assert_tight_and_disjoint(inside(neurun_py.load(shared_model(name), {"backends": [backend]})).current().plan)


def test_hundreds_of_tensors_that_are_live_at_once_lie_apart():
    net = Net()
    x = net.input(1, 8)
    branches = [net(ops.Neg(), net(ops.Concat(axis=1), *[x] * (2 + number % 5))) for number in range(300)]
    plan = build_program(net.done(*branches), {"backends": ["reference"], "optimize": False}).plan
    assert_tight_and_disjoint(plan)


def test_a_concat_is_built_in_place_unless_a_part_is_needed_later():
    net = Net()
    x = net.input(1, 24)
    a, b = net.dense(x, 24), net.dense(x, 48)
    joined = net(ops.Concat(axis=1), a, b, a)
    graph = net.done(net(ops.Neg(), joined), net.dense(b, 24))
    feed = feed_for(graph)
    expected = interpret(graph, feed)
    program = build_program(graph, {"backends": ["cpu"]})
    assert program.plan.offset(a) == program.plan.offset(joined)
    assert program.plan.offset(b) != program.plan.offset(joined) + a.type.nbytes
    assert_close(program.run(feed), expected)


def test_an_arena_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "ARENA_BYTES", 1000)
    with pytest.raises(ModelError, match=r"net: it needs \d+ bytes at once; the limit is 1000"):
        build_program(branching_graph(0))


@parameters
class Overrun(Kernel):
    y: Pointer
    size: int

    def run(self, worker: int, workers: int) -> None:
        self.y[self.size] = 1.0


def test_the_guard_reports_a_write_past_an_output(monkeypatch):
    class Careless(CompiledBackend):
        name = "careless"
        rules = (
            Rule(
                operations=(ops.Neg,), build=lambda nodes, _: CompiledStep([Overrun(y=buffer(nodes[0].output), size=5)])
            ),
        )

    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")
    backends, net = BackendSet(), Net()
    backends.add(Careless(backends.options))
    program = build_program(net.done(net(ops.Neg(), net.input(5))), {"backends": ["careless"]}, backends)
    with pytest.raises(AssertionError, match="wrote outside"):
        program.run({"x0": np.zeros(5, np.float32)})
