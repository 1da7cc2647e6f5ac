import math

import numpy as np
import pytest

from neurun_py.ir import ops
from support.ir_graphs import Net
from support.shared_kernels import check_graph, check_node, guarded_program, node_graph, values

# Lines that are long, short, short enough to be gathered, and across.
LINES = [((5, 77), 1), ((11, 21), 1), ((70, 3), 1), ((2, 9, 21), 1)]


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 7, 7, 40), (1, 2)),
        ((2, 40, 7, 7), (2, 3)),
        ((1, 96, 96, 3), (1, 2)),
        ((1, 64, 64, 24), (1, 2)),
        ((3, 17, 5, 19), (1, 3)),
        ((3, 1, 20), (1,)),
        ((100, 2), (1,)),
        ((4, 0, 20), (1,)),
        ((6, 11), (0, 1)),
    ],
)
def test_mean(shape, axes):
    check_node(ops.Mean(axes=axes), values(*shape), tolerance=1e-6)


def test_a_formula_is_reduced_without_being_stored():
    net = Net()
    a, b = net.input(1, 64, 64, 24), net.input(1, 64, 64, 24)
    mean = net(ops.Mean(axes=(1, 2)), net(ops.Abs(), net(ops.Sub(), a, b)))
    assert len(check_graph(net.done(mean))) == 1


def test_a_long_sum_stays_accurate():
    check_node(ops.ReduceSum(axes=(0,)), np.full(1_000_003, 0.1, np.float32), tolerance=1e-5)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        (ops.ReduceSum, "i8"),
        (ops.Mean, "i4"),
        (ops.Mean, "f2"),
        (ops.ReduceProd, "i4"),
        (ops.ReduceMin, "i1"),
        (ops.ReduceAny, "?"),
        (ops.ReduceAll, "?"),
    ],
)
def test_other_types(op, dtype):
    x = values(30, 5, dtype=dtype)
    check_node(op(axes=(1,), keep_dims=True), x | 1 if op is ops.ReduceProd else x, tolerance=1e-3)


def with_ties_and_gaps(shape):
    x = np.rint(values(*shape))
    x.flat[3::41], x.flat[5::37], x.flat[7::53] = math.inf, -math.inf, math.nan
    return x


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_extremes(shape, axis):
    x = with_ties_and_gaps(shape)
    check_node(ops.ReduceMax(axes=(axis,)), x, tolerance=0)
    check_node(ops.ArgMax(axes=(axis,)), x)


@pytest.mark.parametrize("extent", [21, 255, 300])
def test_indices_of_bytes(extent):
    x = values(9, extent, dtype=np.uint8)
    x[0, -1] = 0
    check_node(ops.ArgMin(axes=(1,), last=extent == 255, dtype=np.dtype(np.int32)), x)


@pytest.mark.parametrize(("shape", "axis"), [*LINES, ((3, 64), 1)])
def test_softmax(shape, axis):
    x = values(*shape) * 30
    x.flat[0], x.flat[-1], x.flat[x.size // 2] = -math.inf, math.nan, 1e30
    check_node(ops.Softmax(axis=axis, beta=0.5), x, tolerance=1e-6)


def test_log_softmax():
    check_node(ops.LogSoftmax(axis=1), values(5, 77) * 50, tolerance=1e-6)


def test_log_softmax_is_exact_near_zero():
    graph, feed = node_graph(ops.LogSoftmax(axis=1), np.float32([[0, -50] + [-math.inf] * 75] * 5))
    assert guarded_program(graph).run(feed)["y0"][0, 0] == pytest.approx(-math.exp(-50), rel=1e-6, abs=0)
