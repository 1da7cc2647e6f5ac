import numpy as np
import pytest

from neurun_py.ir import ops
from support.ir_graphs import Net, feed_for
from support.shared_kernels import check_graph, check_node, values

HEADS_FIRST = (0, 2, 1, 3)


@pytest.mark.parametrize("swaps", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        ((13, 7), (7, 37)),
        ((2, 1, 20, 33), (3, 33, 5)),
        ((3, 1, 9), (9, 70)),
        ((40, 9), (2, 9, 1)),
        ((200, 700), (700, 3)),
    ],
)
def test_products(lhs, rhs, swaps):
    arrays = [
        values(*shape).mT.copy() if swap else values(*shape) for shape, swap in zip((lhs, rhs), swaps, strict=True)
    ]
    check_node(ops.BatchMatMul(transpose_lhs=swaps[0], transpose_rhs=swaps[1]), *arrays, constant=(1,) * swaps[0])


def test_transposes_become_strides():
    net = Net()
    lhs, rhs = net.transpose(net.input(2, 9, 3, 5), HEADS_FIRST), net.transpose(net.input(5, 20, 2, 3), (2, 3, 0, 1))
    assert len(check_graph(net.done(net.transpose(net(ops.BatchMatMul(), lhs, rhs), (2, 0, 1, 3))))) == 1


def test_one_transpose_on_both_sides():
    net = Net()
    x = net.transpose(net.input(7, 7), (1, 0))
    check_graph(net.done(net(ops.BatchMatMul(), x, x)))


def attention(queries, keys, depth, width, adjust):
    net = Net()
    q = net(ops.Mul(), net.transpose(net.input(2, queries, 3, depth), HEADS_FIRST), 0.7)
    k = net.transpose(net.input(2, keys, 3, depth), (0, 2, 3, 1))
    v = net.transpose(net.input(2, keys, 3, width), HEADS_FIRST)
    weights = net(ops.Softmax(axis=3), adjust(net, net(ops.BatchMatMul(), q, k)))
    return net, weights, net.transpose(net(ops.BatchMatMul(), weights, v), HEADS_FIRST)


def padding_mask(net, scores):
    return net(ops.Add(), net(ops.Div(), scores, 3), net.input(2, 1, 1, scores.shape[3]))


def causal_mask(net, scores):
    return net(ops.Where(), np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)


@pytest.mark.parametrize("adjust", [padding_mask, causal_mask])
@pytest.mark.parametrize("sizes", [(5, 5, 32, 32), (37, 50, 7, 3), (64, 9, 20, 45)])
def test_attention_is_one_step(sizes, adjust):
    net, _, y = attention(*sizes, adjust)
    (step,) = check_graph(net.done(y))
    assert step.method == "attention"


def test_a_nan_spoils_only_the_rows_that_it_reaches():
    net, _, y = attention(20, 20, 8, 8, padding_mask)
    feed = feed_for(net.done(y))
    feed["x0"][0, 3, 1, 2] = feed["x2"][1, 4, 2, 7] = np.nan
    check_graph(net.graph, feed)


def test_weights_that_are_needed_outside_are_not_fused():
    net, weights, y = attention(9, 77, 8, 8, lambda net, scores: scores)
    assert len(check_graph(net.done(y, weights))) > 1
