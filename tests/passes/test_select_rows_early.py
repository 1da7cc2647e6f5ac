"""Rows that nobody reads are not computed. `compile_checked` also compares the results."""

import numpy as np
import pytest

import neurun_py
from neurun_py.ir import Quantization, Rescale, ops
from neurun_py.session import inside
from support.compare import assert_close
from support.ir_graphs import Net, compile_checked, only
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime

NONE = np.empty(0, np.int32), np.empty(0, np.float32)


def rows(net, x, start, count=1, axis=1, step=1):
    def spliced(values, value):
        return (*values[:axis], value, *values[axis + 1 :])

    rank = len(x.shape)
    op = ops.Slice(starts=spliced((0,) * rank, start), sizes=spliced(x.shape, count), steps=spliced((1,) * rank, step))
    return net(op, x)


def block(net, x, causal=False):
    """A transformer's layer on [2, 12, 8], with a bias for each query."""
    queries, keys, values = (net.transpose(net.reshape(net.dense(x, 8), 2, 12, 2, 4), (0, 2, 1, 3)) for _ in range(3))
    queries = net(ops.Rotary(width=4), queries, net.random(12, 2), net.random(12, 2))
    attended = net(ops.Attention(scale=0.5, causal=causal), queries, keys, values, net.random(1, 2, 12, 12), *NONE)
    x = net(ops.Add(), x, net.dense(net.reshape(net.transpose(attended, (0, 2, 1, 3)), 2, 12, 8), 8))
    x = net(ops.LayerNorm(axes=(2,)), x, net.random(8), net.random(8))
    return net(ops.Add(), x, net.dense(net(ops.Gelu(), net.dense(x, 16)), 8))


def computed(graph):
    """The count of rows of each fully connected layer, from the greatest down."""
    compile_checked(graph, **only("select_rows_early"))
    layers = [node.output for node in graph.nodes if isinstance(node.op, ops.FullyConnected)]
    return sorted((y.type.size // y.shape[-1] for y in layers), reverse=True)


@pytest.mark.parametrize(
    ("read", "count"),
    [
        (lambda net, y: [rows(net, y, 0)], 1),
        (lambda net, y: [rows(net, y, 10, 3, step=-4)], 3),
        (lambda net, y: [rows(net, rows(net, y, 2, 4), 1, 3, axis=2)], 4),
        (lambda net, y: [rows(net, y, 3), rows(net, y, 5, 2)], 4),
        (lambda net, y: [net(ops.Gather(axis=1), y, np.int64([[7, -1], [7, 0]]))], 4),
        (lambda net, y: [net(ops.Gather(axis=1), y, np.array(5))], 1),
    ],
)
def test_only_keys_and_values_are_computed_for_all_rows(read, count):
    net = Net()
    assert computed(net.done(*read(net, block(net, net.input(2, 12, 8))))) == [24, 24, *[2 * count] * 4]


@pytest.mark.parametrize(("start", "queries"), [(10, 4), (9, 24)])
def test_causal_attention_is_passed_only_by_its_last_rows(start, queries):
    net = Net()
    graph = net.done(rows(net, block(net, net.input(2, 12, 8), causal=True), start, 2))
    assert computed(graph) == [24, 24, queries, 4, 4, 4]


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_are_followed_into_a_merged_axis(axis):
    net = Net()
    y = net(ops.Add(), net.dense(net.input(36, 8), 5), net.random(36, 1))
    assert computed(net.done(rows(net, net.reshape(y, 6, 6, 5), 4, axis=axis))) == [6]


@pytest.mark.parametrize(
    ("between", "count"),
    [
        (lambda net, y: net(ops.Softmax(axis=2), y), 2),
        (lambda net, y: net(ops.Sub(), y, net(ops.Mean(axes=(2,), keep_dims=True), y)), 2),
        (lambda net, y: net(ops.Concat(axis=2), rows(net, y, 6, 6, axis=2), rows(net, y, 0, 6, axis=2)), 2),
        (lambda net, y: net(ops.BatchMatMul(), y, net.random(2, 12, 3)), 2),
        (lambda net, y: net(ops.BatchMatMul(transpose_lhs=True), net.transpose(y, (0, 2, 1)), net.random(12, 3)), 2),
        (lambda net, y: net(ops.BatchMatMul(transpose_lhs=True), y, net.random(12, 3)), 24),
        (lambda net, y: net(ops.BatchMatMul(), y, y), 24),
        (lambda net, y: net(ops.Add(), y, net.transpose(y, (0, 2, 1))), 24),
        (lambda net, y: net(ops.Softmax(axis=1), y), 24),
        (lambda net, y: net(ops.CumSum(axis=1), y), 24),
        (lambda net, y: rows(net, y, 11, 12, step=-1), 24),
        (lambda net, y: net(ops.Sub(), y, net(ops.Mean(axes=(1,), keep_dims=True), y)), 24),
        (lambda net, y: net(ops.LayerNorm(axes=(1, 2)), y, net.random(12), net.random(12)), 24),
        (lambda net, y: net(ops.DynamicQuantize(), y)[0], 24),
        (lambda net, y: net.reshape(y, 2, 9, 16), 24),
    ],
)
def test_it_stops_where_rows_are_mixed(between, count):
    net = Net()
    assert computed(net.done(rows(net, between(net, net.dense(net.input(2, 12, 8), 12)), 3))) == [count]


def test_a_result_that_another_reads_stays_whole():
    net = Net()
    hidden = net.dense(net.input(2, 12, 8), 8)
    assert computed(net.done(rows(net, net.dense(hidden, 8), 0), hidden)) == [24, 2]


def test_a_quantised_layer_keeps_its_bits():
    net, quantization = Net(), Quantization((0.1,), (-7,))
    x = net.input(2, 12, 8, dtype=np.int8, quantization=quantization)
    weights, bias = net.rng.integers(-99, 99, (4, 8), np.int8), net.rng.integers(-99, 99, 4, np.int32)
    y = net(ops.FullyConnected(rescale=Rescale.from_scales([0.01])), x, weights, bias)
    assert computed(net.done(rows(net, y, 5))) == [2]


@pytest.mark.parametrize("reader", ["first", "last", "chosen"])
def test_one_plan_serves_open_sizes_that_a_reshape_merges(reader):
    b = OnnxBuilder()
    x = b.input((2, 9, 8), "x", ["batch", "tokens", 8])
    flat = b.Gemm(b.Reshape(x, np.int64([-1, 8])), b.noise(8, 8), b.noise(8))
    y = b.Add(x, b.Reshape(b.Relu(flat), b.Shape(x)))
    index = b.input(np.int64([3, 1]), "at") if reader == "chosen" else np.int64(-(reader == "last"))
    model = b.model(b.Gather(y, index, axis=1)).SerializeToString()
    session, plans = neurun_py.load(model, threads=1), set()
    for shape in ((2, 9, 8), (3, 4, 8), (5, 30, 8)):
        feed = {**b.feed, "x": b.noise(*shape)}
        assert_close(session.run(feed), run_onnxruntime(model, feed))
        plans.add(inside(session).plans.latest.plan)
    (layer,) = (node for node in inside(session).current().lowered.graph.nodes if node.op.name == "FullyConnected")
    assert layer.output.type.size == 5 * (2 if reader == "chosen" else 1) * 8 and len(plans) == 1
    if reader == "chosen":
        with pytest.raises(neurun_py.InputError, match=r"node \d+ \(Gather"):
            session.run({**feed, "at": np.int64([0, 30])})
