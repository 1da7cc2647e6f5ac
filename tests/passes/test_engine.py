"""A faulty pass is named, and the model is not blamed."""

import pytest

from neurun_py import compiler
from neurun_py.config import Config
from neurun_py.errors import ModelError, NeurunError
from neurun_py.ir import ops
from neurun_py.passes.engine import Pass, rule
from support.ir_graphs import Net, compile_checked, stand_ins


def build():
    net = Net()
    return net.done(net(ops.Relu(), net(ops.Neg(), net.conv(net.input(1, 4, 4, 3)))))


@rule(ops.Neg, outcome="{}")
def wrong_shape(node, rewriter):
    node.output.type = node.output.type.with_shape((7,))
    return True


@rule(ops.Neg, outcome="{}")
def dangling(node, rewriter):
    rewriter.graph.remove(node)
    return True


@rule(ops.Neg, outcome="{}")
def cyclic(node, rewriter):
    rewriter.graph.set_inputs(node, node.outputs)
    return True


@rule(ops.Neg, outcome="{}")
def crashing(node, rewriter):
    return node.inputs[1]


@rule(ops.Relu, outcome="{}")
def bystander(node, rewriter):
    """It raises on a graph that an earlier pass has broken."""
    assert node.inputs[0].producer.output.shape == node.output.shape
    return False


@pytest.mark.parametrize("stage", ["BEFORE_LOWERING", "AFTER_LOWERING"])
@pytest.mark.parametrize("later", [(), (bystander,)])
@pytest.mark.parametrize("faulty", [wrong_shape, dangling, cyclic, crashing], ids=lambda each: each.name)
def test_the_error_names_the_faulty_pass(monkeypatch, stage, later, faulty):
    monkeypatch.setattr(compiler, stage, (faulty, *later))
    with pytest.raises(NeurunError, match=rf"^the pass {faulty.name} (broke|raised).*not a fault of net$") as caught:
        compiler.compile_graph(build(), Config(backends=["acl_like"]), stand_ins(), rebuild=build)
    assert not isinstance(caught.value, ModelError)


def test_sound_passes_are_not_replayed_and_do_not_warn():
    lowered = compiler.compile_graph(
        build(), Config(), stand_ins(), rebuild=lambda: pytest.fail("the graph was built again")
    )
    assert not lowered.warnings


def test_passes_that_never_settle_are_named_in_a_warning(monkeypatch):
    def touch(worklist, rewriter):
        node, _ = worklist.popitem()
        rewriter.set_inputs(node, node.inputs)
        return 1

    monkeypatch.setattr(compiler, "BEFORE_LOWERING", (Pass("restless", (ops.Neg,), "{}", touch), bystander))
    lowered = compile_checked(build())
    (warning,) = lowered.warnings
    assert "did not settle in 8 rounds; still changing the graph: restless." in warning
