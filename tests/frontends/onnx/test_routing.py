"""Mixtures of experts as PyTorch's exporter writes them out, against ONNX Runtime."""

import pytest

from neurun_py.session import inside
from support.compare import assert_close
from support.decoder_layers import written_out_mixture
from support.onnx_builder import OnnxBuilder, compiled, operations
from support.peers import run_onnxruntime


@pytest.mark.parametrize("settings", [{}, {"bits": 4}, {"reduces": True}], ids=["floats", "blocks", "a reduction"])
def test_every_routing_has_the_same_plan(settings):
    b = OnnxBuilder(opset=18)
    y = written_out_mixture(b, **settings)
    session = b.load(y, config=compiled())
    for tokens in (3, 2, 30, 3):
        feed = {"x": b.noise(tokens, 32)}
        assert_close(session.run(feed), run_onnxruntime(b.model(y), feed), 1e-5)
    assert len(inside(session).plans.plans) == 1 and "NonZero" not in operations(session)


@pytest.mark.parametrize(
    "settings",
    [
        {"used": (0, 1, 3)},
        {"used": (0, 1, 1, 2)},
        {"activations": ("Sigmoid", "Sigmoid", "Tanh", "Sigmoid")},
        {"activations": ("Softmax",) * 4},
        {"factors": (1.0, 1.0, 1.0, 2.0)},
    ],
)
def test_a_sum_that_is_something_else_stays_as_it_is(settings):
    b = OnnxBuilder(opset=18)
    assert "NonZero" in b.check(written_out_mixture(b, **settings)).lir()


def test_experts_in_another_order_and_a_sum_that_is_needed_halfway():
    b = OnnxBuilder(opset=18)
    y = written_out_mixture(b, used=(2, 0, 3, 1))
    halfway = [node.input[0] for node in b.nodes if node.output[0] == y]
    assert "RoutedFullyConnected" in b.check(y, *halfway).lir()
