"""Plug-ins and `opencl` see fixed shapes alone, yet share one plan across a range of them."""

import itertools
import sys

import numpy as np
import pytest

from neurun_py import BackendError
from neurun_py.compiler.stages import StageCompiler
from neurun_py.session import inside
from support.backends import config_for
from support.commands import install_plug_in, install_toy
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.open_shapes import check_open_graph
from support.peers import run_onnxruntime
from support.shared import seeds

# It checks all that it is shown, and takes its limits from its options.
STRICT = """
    import json
    import numpy as np
    from neurun_py import semantics
    from neurun_py.backends import Backend, Memory
    from neurun_py.ir import ops

    COMPILED = []

    def width(node):
        for x in (*node.inputs, *node.outputs):
            for near in filter(None, (x.producer, *x.consumers)):
                json.dumps([each.shape for each in (*near.inputs, *near.outputs)])
        json.dumps(getattr(node.op, "padding", ()))
        return max(node.output.shape)

    class Own(Memory):
        name = "strict"

        def transposer(self, tensor, permutation):
            json.dumps(tensor.shape)
            return lambda x: [x.reshape(tensor.shape).transpose(permutation)]

    class Plug(Backend):
        name, memory = "strict", Own()
        option_defaults = {"multiple": 1, "widest": 9999, "fuses_to": 9999, "fails_at": 0, "fast_from": 0}

        def refusal(self, node):
            own = self.options.own
            if not isinstance(node.op, ops.Conv2D | ops.Tanh | ops.MaxPool2D):
                return "it has no such thing"
            if width(node) % own["multiple"] or width(node) > own["widest"]:
                return f"it takes no {width(node)}"

        def cost(self, node):
            assert self.refusal(node) is None
            return 0.0 if width(node) >= self.options.own["fast_from"] else 1.0

        def absorbs(self, producer, consumer):
            assert consumer in producer.output.consumers and consumer.inputs[0].producer is producer
            return width(consumer) <= self.options.own["fuses_to"]

        def partition(self, graph, nodes):
            self.graph, groups = graph, []
            for node in nodes:
                if groups and node.inputs[0].producer is groups[-1][-1] and self.absorbs(groups[-1][-1], node):
                    groups[-1].append(node)
                else:
                    groups.append([node])
            return groups

        def compile(self, group, weights):
            assert all(node in self.graph and self.refusal(node) is None for node in group.nodes)
            assert len(group.nodes) == 1 or width(group.nodes[-1]) <= self.options.own["fuses_to"]
            assert width(group.nodes[0]) != self.options.own["fails_at"], "not that width"
            COMPILED.append(width(group.nodes[0]))

            def step(*arrays):
                values = dict(zip(group.inputs, arrays, strict=True))
                assert all(x.shape == array.shape for x, array in values.items())
                for node in group.nodes:
                    inputs = [x.data if x.constant else values[x] for x in node.inputs]
                    (values[node.output],) = semantics.evaluate(node, inputs)
                return [values[y] for y in group.outputs]

            return step
"""


class Lines:
    """A small recogniser of text lines. The first convolution's result is needed inside its step and outside."""

    def __init__(self, config):
        b = self.b = OnnxBuilder()
        x = b.Conv(b.input((1, 3, 8, 20), "x", [1, 3, 8, "width"]), b.noise(4, 3, 3, 3), auto_pad="SAME_UPPER")
        y = b.MaxPool(b.Tanh(x), kernel_shape=[8, 1], strides=[8, 1])
        self.outputs = b.Softmax(b.MatMul(b.Transpose(b.Squeeze(y, [2]), perm=[0, 2, 1]), b.noise(4, 5))), b.Neg(x)
        self.session = b.load(*self.outputs, config=config)

    def run(self, width):
        """Returns the backends of its steps, by their first operations."""
        feed = {"x": np.random.default_rng(width).uniform(-1, 1, (1, 3, 8, width)).astype(np.float32)}
        assert_close(self.session.run(feed), run_onnxruntime(self.b.model(*self.outputs), feed), label=str(width))
        return {step["op"]: step["backend"] for step in self.session.describe()["steps"] if "backend" in step}

    @property
    def plans(self):
        plans = inside(self.session).plans.plans
        assert not any(plan.executable.why_exact for plan in plans)
        return len(plans)


@pytest.fixture
def strict(tmp_path, monkeypatch):
    install_plug_in(tmp_path, monkeypatch, "strict", STRICT)
    return lambda placement=None, **options: Lines(
        {"backends": ["strict", "cpu" if placement else "reference"], "options": {"strict": options}}
        | ({"placement": placement} if placement else {})
    )


@pytest.mark.parametrize("backend", ["toy", "opencl"])
def test_a_hundred_widths_repeat_no_import_pass_or_placement(backend, tmp_path, monkeypatch):
    install_toy(tmp_path, monkeypatch)
    lines = Lines(config_for(backend))
    assert lines.run(10)["Conv2D"] == backend
    monkeypatch.setattr(StageCompiler, "compile", lambda *_: pytest.fail("it plans again"))
    assert {lines.run(width)["Conv2D"] for width in range(11, 311, 3)} == {backend} and lines.plans == 1


@pytest.mark.parametrize("seed", seeds(3))
def test_random_graphs_with_open_sizes_on_opencl(seed):
    config_for("opencl")
    check_open_graph(seed, "opencl", [(2, 16, 24), (3, 9, 31), (2, 1, 8), (2, 16, 24)])


def test_a_step_is_compiled_once_for_each_shape(strict):
    lines = strict()
    for width in (20, 30, 20, 31, 30):
        lines.run(width)
    assert sys.modules["plug_in_strict"].COMPILED == [20, 30, 31]


@pytest.mark.parametrize("widths", [(16, 17, 24, 99, 32), (99, 32, 17, 16, 24)])
def test_each_refusal_holds_for_its_own_shape_in_any_order(strict, widths):
    lines = strict(multiple=8, widest=24)
    assert {width for width in widths if lines.run(width)["Conv2D"] == "strict"} == {16, 24} and lines.plans == 2


def test_other_groups_get_another_plan(strict):
    lines = strict(fuses_to=25)
    assert ["Tanh" in lines.run(width) for width in (20, 26, 25, 40)] == [False, True, False, True] and lines.plans == 2


def test_auto_places_alike_whatever_came_first(strict):
    for first, second in itertools.permutations((20, 3000)):
        lines = strict("auto", fast_from=1000)
        assert lines.run(first) == lines.run(second) and lines.run(first)["Conv2D"] == "cpu" and lines.plans == 1


def test_auto_asks_no_cost_for_a_typical_size_that_is_refused(strict):
    lines = strict("auto", widest=300)
    assert [lines.run(width)["Conv2D"] == "cpu" for width in (301, 3000)] == [True, True]
    lines.run(200), lines.run(201)
    assert lines.plans == 2


def test_a_failure_for_one_shape_names_the_node_and_spares_the_others(strict):
    lines = strict(fails_at=33)
    lines.run(20)
    with pytest.raises(BackendError, match=r"backend strict .* failed to compile node 0 \(Conv2D.*not that width"):
        lines.run(33)
    assert lines.run(20) == lines.run(34) and lines.plans == 1
