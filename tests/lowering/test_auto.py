"""`placement: auto` against brute force."""

import functools
import itertools

import numpy as np
import pytest

from neurun_py.compiler import compile_graph
from neurun_py.config import Config
from neurun_py.ir import Layout, ops
from neurun_py.lowering import auto, solver
from neurun_py.lowering.costs import CostModel, GreedyCosts
from neurun_py.lowering.support import Support
from support.ir_graphs import TO_NCHW, TO_NHWC, Net, listing, only, stand_in, stand_ins
from support.random_ir import random_graph
from support.shared import seeds

LAYOUTS = {"cpu": Layout.NHWC, "acl_like": Layout.NCHW, "device": Layout.NCHW}
MICROSECOND = 1e-6


class Table(CostModel):
    """Kernel costs from `table[node index, backend]`, in microseconds."""

    def __init__(self, table, fused=()):
        self.table, self.fused = table, fused

    def kernel(self, node, backend):
        return self.table[node.sources[0].index, backend.name] * MICROSECOND

    def absorbs(self, producer, consumer, backend):
        return (producer.sources[0].index, consumer.sources[0].index, backend.name) in self.fused

    def permute(self, tensor):
        return (1 + tensor.size % 7) * MICROSECOND

    def copy(self, tensor):
        return (1 + tensor.size % 3) * MICROSECOND


def random_table(rng, count, names):
    return {(index, name): int(rng.integers(12)) for index in range(count) for name in names}


def totals(graph, choices, costs, support):
    """The cost of every placement, as an array with an axis for each node. It knows nothing of the solver."""
    nodes = graph.nodes

    def along(node, values):
        return np.reshape(values, [-1 if each is node else 1 for each in nodes])

    def on(node, backend):
        return along(node, [name == backend for name in choices[node]])

    def planar(node, operand):
        turned = [support.layout(name, node) is Layout.NCHW for name in choices[node]]
        return along(node, turned) & (operand.constant is None)

    def kinds(flags):
        return functools.reduce(np.logical_or, flags) & ~functools.reduce(np.logical_and, flags)

    total = 0
    for node in nodes:
        for name in choices[node]:
            paid = on(node, name)
            for producer in {x.producer for x in node.inputs if x.producer}:
                if costs.absorbs(producer, node, support.backends[name]):
                    same_layout = support.layout(name, producer) is support.layout(name, node)
                    paid = paid & ~(on(producer, name) & same_layout)
            total = total + paid * costs.kernel(node, support.backends[name])
    for operand in (*graph.inputs.values(), *(x for node in nodes for x in node.outputs)):
        ends = [node for node in (operand.producer, *operand.consumers) if node]
        caller = [np.False_] * bool(operand.output_names or not operand.producer)
        total = total + kinds([on(node, "device") for node in ends] + caller) * costs.copy(operand.type)
        # NCHW puts the last axis before the two that precede it.
        *_, height, width, channels = (1, 1, 1, *operand.shape)
        if channels > 1 and height * width > 1:
            reduced = len(operand.shape) < 4 and operand.producer
            flags = [np.False_ if reduced and node is operand.producer else planar(node, operand) for node in ends]
            total = total + kinds(flags + caller) * costs.permute(operand.type)
    return np.broadcast_to(total, [len(choices[node]) for node in nodes])


@pytest.mark.parametrize("names", [("cpu", "acl_like"), ("acl_like", "device"), ("cpu", "acl_like", "device")])
def test_equals_brute_force_with_pins_refusals_and_fusion(names):
    for seed in seeds(150):
        rng = np.random.default_rng(seed)
        graph = next(g for s in itertools.count(seed * 50) if len(g := random_graph(s, 3 + seed % 10)) <= 12)
        nodes = graph.nodes
        refused = {node.sources[0]: str(rng.choice(names)) for node in nodes if rng.random() < 0.2}
        pins = {n.sources[0].index: str(rng.choice(names)) for n in nodes if rng.random() < 0.2 and not n.implied}
        pins = {index: name for index, name in pins.items() if nodes[index].sources[0] not in refused}
        fused = {
            (node.inputs[0].producer.sources[0].index, node.sources[0].index, name)
            for node in nodes
            for name in names
            if node.inputs[0].producer and rng.random() < 0.2
        }

        def refusal(self, node, refused=refused):
            return "no" if node.sources and refused.get(node.sources[0]) == self.name else None

        kinds = [stand_in(n, LAYOUTS[n], memory="device" if n == "device" else None, refusal=refusal) for n in names]
        backends, costs = stand_ins(*kinds), Table(random_table(rng, len(nodes), names), fused)
        config = Config(backends=names, placement="auto", nodes=pins, optimize=False)
        choices = {
            node: [pins[index]] if index in pins else [n for n in names if n != refused.get(node.sources[0])]
            for index, node in enumerate(nodes)
        }
        table = totals(graph, choices, costs, Support(config, backends, "net"))
        compile_graph(graph, config, backends, costs=costs)
        chosen = tuple(choices[node].index(node.placement.backend) for node in nodes)
        assert table[chosen] == pytest.approx(table.min(), abs=1e-12), f"seed {seed}"


def wrapped_convolutions(seed):
    net = Net(seed)
    pool = [net.input(*net.rng.choice([1, 2, 3, 3], 4).tolist())]
    for _ in range(4):
        x = pool[net.rng.integers(len(pool))]
        x = net.transpose(x, TO_NHWC) if net.rng.random() < 0.5 else x
        x = net.conv(x, int(net.rng.integers(1, 4)))
        pool.append(net.transpose(x, TO_NCHW) if net.rng.random() < 0.5 else x)
    return net.done(*[x for x in pool[1:] if not x.consumers])


def test_equals_brute_force_over_the_plans_that_really_run():
    """Here permutes cancel against the model's Transposes or turn into reshapes, and the cost is read off the plan."""
    names = ("cpu", "acl_like")

    def cost_of_plan(seed, costs, **config):
        graph, backends = wrapped_convolutions(seed), stand_ins()
        compile_graph(graph, Config(backends=names, **config), backends, costs=costs)
        kernels = [costs.kernel(n, backends[n.placement.backend]) for n in graph.nodes if n.op.name == "Conv2D"]
        permutes = [costs.permute(n.output.type) for n in graph.nodes if n.op.name in ("Permute", "Transpose")]
        return sum(kernels) + sum(permutes)

    for seed in seeds(40):
        costs = Table(random_table(np.random.default_rng(seed), 12, names))
        indices = [node.sources[0].index for node in wrapped_convolutions(seed).nodes if node.op.name == "Conv2D"]
        every = [dict(zip(indices, each, strict=True)) for each in itertools.product(names, repeat=4)]
        best = min(cost_of_plan(seed, costs, nodes=pins) for pins in every)
        assert cost_of_plan(seed, costs, placement="auto") == pytest.approx(best, abs=1e-12), f"seed {seed}"


def backends_of_chain(gains, costs=lambda table: table, between=None, **config):
    """A chain of convolutions, each faster on acl_like by its gain. A permute costs 4."""
    net = Net()
    x = net.input(1, 2, 2, 6)
    for index in range(len(gains)):
        x = net(between, x) if between and index % 2 else net.conv(x)
    graph = net.done(x)
    table = {(i, name): 20 - gain * (name == "acl_like") for i, gain in enumerate(gains) for name in LAYOUTS}
    compile_graph(graph, Config(**config), stand_ins(), costs=costs(Table(table)))
    return "".join(node.placement.backend[0] for node in graph.nodes if node.placement), graph


@pytest.mark.parametrize(("gains", "expected"), [((5, -1, 5, -9), "aaac"), ((3, -1, 3), "ccc"), ((0, 0), "cc")])
def test_auto_is_the_default_and_weighs_permutes(gains, expected):
    assert backends_of_chain(gains)[0] == expected


def test_greedy_costs_ignore_permutes():
    assert backends_of_chain((3, -1, 3), GreedyCosts)[0] == "aca"


def test_a_pinned_elementwise_node_costs_no_permute_if_it_can_turn():
    chosen, graph = backends_of_chain((5, 0, 5), between=ops.Tanh(), nodes={1: "cpu"})
    assert (chosen, listing(graph)[1:-1]) == ("aca", ["Conv2D", "Tanh", "Conv2D"])
    assert backends_of_chain((5, 0, 5), between=ops.Tanh(), nodes={1: "cpu"}, **only())[0] == "ccc"


def test_the_reason_gives_each_estimate():
    graph = backends_of_chain((5, -1, 5))[1]
    assert graph.nodes[2].placement.reason.endswith("(alone, 20 us on cpu, 21 us on acl_like)")


def test_past_its_budget_the_search_says_so_and_still_places_every_node(monkeypatch):
    monkeypatch.setattr(auto, "solve", functools.partial(solver.solve, budget=100))
    net = Net()
    x = net.input(1, 2, 2, 2)
    graph = net.done(net(ops.Concat(axis=3), *[net.conv(x) for _ in range(12)]))
    costs = Table(random_table(net.rng, 13, LAYOUTS))
    lowered = compile_graph(graph, Config(backends=list(LAYOUTS), placement="auto"), stand_ins(), costs=costs)
    assert "ran out of time" in lowered.warnings[0]
    assert all(node.placement for node in graph.nodes if not isinstance(node.op, ops.Permute))
