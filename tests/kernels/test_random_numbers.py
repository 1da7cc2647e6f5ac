"""The generator's kernels, against its definition."""

import numpy as np
import pytest

from neurun_py.ir import ops
from neurun_py.ir.tensor import FLOAT32, FLOAT64
from support.shared_kernels import check_node, guarded_program, node_graph


@pytest.mark.parametrize(
    ("kind", "dtype"), [(ops.RandomUniform, FLOAT32), (ops.RandomUniform, FLOAT64), (ops.RandomNormal, FLOAT32)]
)
def test_a_draw_gives_its_values_and_the_next_state(kind, dtype):
    for count, state in [(1, 0), (2, 1), (31, 77), (32, (1 << 31) - 2), (1001, 1 << 40)]:
        check_node(kind(shape=(count,), dtype=dtype), np.array(state, np.int64))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_generator_without_a_seed_stays_without_one(backend):
    graph, feed = node_graph(ops.RandomUniform(shape=(9,)), np.array(-1, np.int64))
    _, state = guarded_program(graph, backend).run(feed).values()
    assert state == -1
