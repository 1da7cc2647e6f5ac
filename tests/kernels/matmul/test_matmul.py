import pytest

from neurun_py.ir import ops
from support.ir_graphs import Net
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
