"""Seeded random ONNX graphs give ONNX Runtime's results, however they are placed and optimised."""

import pytest

from support.compare import random_pins
from support.onnx_builder import REFERENCE
from support.random_onnx import random_graph
from support.shared import seeds


@pytest.mark.parametrize("seed", seeds(40))
def test_on_reference(seed):
    b, outputs = random_graph(seed)
    b.check(*outputs, config={**REFERENCE, "optimize": seed % 4 > 0}, tolerance=1e-4)


@pytest.mark.parametrize("seed", seeds(1))
def test_under_random_placement(seed):
    b, outputs = random_graph(seed)
    b.check(*outputs, config={**random_pins(len(b.nodes), seed), "fallback": True}, tolerance=1e-4)
