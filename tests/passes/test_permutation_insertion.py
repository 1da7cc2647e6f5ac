from dataclasses import replace

import numpy as np
import pytest

from neurun_py.ir import Layout, Quantization, ops
from neurun_py.passes.permutation_insertion import check_permutes
from support.ir_graphs import Net, compile_checked, listing, only, stand_in, stand_ins


def permutes(graph):
    return [(n.op.type.value, n.op.source, n.op.target) for n in graph.nodes if isinstance(n.op, ops.Permute)]


def mixed_graph():
    net = Net()
    x = net.conv(net.input(1, 4, 5, 3), 2)
    return net.done(net(ops.Tanh(), x), net(ops.Sigmoid(), x), net.dense(net.reshape(x, 1, 40), 3))


def test_one_permute_serves_each_placement_that_differs():
    graph = mixed_graph()
    compile_checked(graph, ops=dict.fromkeys(["Conv2D", "Reshape", "FullyConnected"], "acl_like"), **only())
    assert sorted(permutes(graph)) == [
        ("COPY", "acl_like", "cpu"),
        ("NCHW_TO_NHWC", "acl_like", "acl_like"),
        ("NCHW_TO_NHWC", "acl_like", "cpu"),
        ("NHWC_TO_NCHW", "cpu", "acl_like"),
    ]


@pytest.mark.parametrize(("backend", "copies"), [("acl_like", 0), ("device", 2)])
def test_a_copy_is_dropped_only_where_memory_is_shared(backend, copies):
    net = Net()
    graph = net.done(net.dense(net.input(2, 3), 4))
    lowered = compile_checked(graph, allowed=[backend])
    assert (lowered.permutes_before.count, listing(graph).count("COPY")) == (2, copies)


@pytest.mark.parametrize("fault", [{"type": ops.PermuteType.NCHW_TO_NHWC}, {"source": "acl_like"}, {"target": "cpu"}])
def test_the_check_finds_a_permute_that_disagrees_with_a_placement(fault):
    net = Net()
    graph = net.done(net.conv(net.input(1, 3, 3, 3)))
    compile_checked(graph, allowed=["acl_like"], **only())
    check_permutes(graph)
    graph.nodes[0].op = replace(graph.nodes[0].op, **fault)
    with pytest.raises(AssertionError, match="does not reach"):
        check_permutes(graph)


def test_constants_are_laid_out_at_load_with_their_quantised_axis():
    net = Net()
    scales = Quantization((0.1, 0.2, 0.3), (0, 1, 2), axis=1)
    table = net.graph.add_constant(np.arange(15, dtype=np.int8).reshape(5, 3), quantization=scales)
    whole = net.graph.add_constant(np.ones((1, 4, 5, 3), np.int8), quantization=replace(scales, axis=3))
    x = net(ops.Add(), net(ops.Dequantize(), whole), net.input(1, 4, 5, 3))
    graph = net.done(net(ops.Mul(), x, net.random(5, 3)), net(ops.Dequantize(), table))
    compile_checked(graph, allowed=["acl_like"], **only())
    assert not any(node.inputs[0].constant for node in graph.nodes if isinstance(node.op, ops.Permute))
    assert graph.nodes[0].inputs[0].quantization.axis == 1


@pytest.mark.parametrize(("refuses", "layout"), [((), Layout.NCHW), (("Reshape",), Layout.NHWC)])
def test_a_lower_rank_is_expanded_if_the_backend_can_reshape(refuses, layout):
    net = Net()
    graph = net.done(net(ops.Add(), net.input(1, 2, 3, 4), net.input(3, 4)))
    compile_checked(graph, stand_ins(stand_in("acl_like", Layout.NCHW, refuses)), allowed=["acl_like"], **only())
    assert [node.placement.layout for node in graph.nodes if isinstance(node.op, ops.Add)] == [layout]


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (3,), (1, 2), (0, 3), (1, 2, 3)])
def test_a_reduction_that_drops_axes_keeps_the_order_of_the_rest(axes):
    net = Net()
    graph = net.done(net(ops.Mean(axes=axes), net.input(3, 3, 3, 3)))
    compile_checked(graph, allowed=["acl_like"], **only())
    assert "Transpose" not in listing(graph)
