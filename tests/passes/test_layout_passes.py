"""Each layout pass alone: the operations before and after. `compile_checked` also compares the results."""

import numpy as np
import pytest

import neurun_py
from neurun_py.ir import Layout, Quantization, ops
from support.compare import assert_close
from support.ir_graphs import TO_NCHW, TO_NHWC, Net, compile_checked, listing, only
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime

CONVS_ON_ACL = {"Conv2D": "acl_like"}


def test_inverses_cancel_and_others_compose():
    net = Net()
    x = net.transpose(net.input(2, 3, 4, 5), TO_NCHW)
    graph = net.done(net(ops.Abs(), net.transpose(x, TO_NHWC)), net.transpose(x, (1, 0, 2, 3)))
    compile_checked(graph, **only("compose_permutes"))
    assert listing(graph) == ["Abs", "Transpose"]


@pytest.mark.parametrize(
    ("shape", "there", "between", "back", "cancels"),
    [
        ((2, 12, 5), (0, 2, 1), (2, 5, 3, 4), TO_NHWC, True),
        ((2, 3, 4, 5), TO_NCHW, (2, 5, 12), (0, 2, 1), True),
        ((1, 2, 6, 5), TO_NCHW, (5, 4, 1, 3), (1, 3, 2, 0), True),
        ((2, 12, 5), (0, 2, 1), (2, 5, 3, 4), (0, 3, 2, 1), False),
        ((2, 12, 5), (0, 2, 1), (2, 4, 3, 5), TO_NHWC, False),
        ((2, 4, 4), (0, 2, 1), (4, 2, 4), (0, 2, 1), False),
    ],
)
def test_inverses_cancel_across_a_reshape(shape, there, between, back, cancels):
    net = Net()
    graph = net.done(net.transpose(net.reshape(net.transpose(net.input(*shape), there), *between), back))
    compile_checked(graph, **only("compose_permutes"))
    assert listing(graph) == (["Reshape"] if cancels else ["Transpose", "Reshape", "Transpose"])


def test_tokens_of_any_count_pass_through_a_convolution_unmoved():
    b = OnnxBuilder()
    tokens = b.input((1, 24, 8), "x", [1, "tokens", 8])
    image = b.Conv(b.Reshape(b.Transpose(tokens, perm=[0, 2, 1]), [1, 8, -1, 4]), b.noise(8, 8, 3, 3), pads=[1] * 4)
    model = b.model(b.Transpose(b.Reshape(image, [1, 8, -1]), perm=[0, 2, 1]))
    session = neurun_py.load(model.SerializeToString(), {"backends": ["cpu"]})
    for count in (24, 40):
        feed = {"x": b.noise(1, count, 8)}
        assert_close(session.run(feed), run_onnxruntime(model, feed))
        assert "* Transpose" not in session.lir() and "* Reshape" in session.lir()


def test_reshapes_compose():
    net = Net()
    graph = net.done(net.reshape(net.reshape(net.input(2, 6), 3, 4), 12))
    compile_checked(graph, **only("compose_permutes"))
    assert listing(graph) == ["Reshape"]


@pytest.mark.parametrize(
    ("backend", "permutation", "expected"),
    [
        ("acl_like", TO_NHWC, ["Conv2D"]),
        ("acl_like", TO_NCHW, ["NCHW_TO_NHWC", "Conv2D"]),
        ("acl_like", (0, 2, 1, 3), ["Transpose", "Conv2D"]),
        ("device", TO_NHWC, ["COPY", "Conv2D", "COPY"]),
        ("device", (0, 2, 1, 3), ["Transpose", "NHWC_TO_NCHW", "Conv2D", "COPY"]),
    ],
)
def test_a_models_transpose_composes_with_an_inserted_permute(backend, permutation, expected):
    net = Net()
    graph = net.done(net.transpose(net.conv(net.transpose(net.input(2, 3, 4, 5), permutation)), TO_NCHW))
    compile_checked(graph, ops={"Conv2D": backend}, **only("compose_permutes"))
    assert listing(graph) == expected


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("acl_like", ["Reshape", "Conv2D", "Reshape"]), ("device", ["Reshape", "COPY", "Conv2D", "COPY", "Reshape"])],
)
def test_a_permute_that_keeps_the_order_is_a_reshape(backend, expected):
    net = Net()
    graph = net.done(net.conv(net.input(1, 1, 1, 8)))
    compile_checked(graph, ops={"Conv2D": backend}, **only("permute_as_reshape"))
    assert listing(graph) == expected


def test_equal_siblings_become_the_earliest():
    net = Net()
    x = net.input(2, 2, 2)
    views = [net.transpose(x, (1, 0, 2)), net.reshape(x, 8), net.transpose(x, (1, 0, 2)), net.transpose(x, (0, 2, 1))]
    graph = net.done(*views, net.reshape(x, 8))
    compile_checked(graph, **only("squash_equal_siblings"))
    assert [node.sources[0].index for node in graph.nodes] == [0, 1, 3]


def test_a_whole_residual_chain_turns_and_keeps_its_backend():
    net = Net()
    x = net.conv(net.input(1, 4, 5, 3))
    for _ in range(3):
        x = net(ops.Tanh(), net(ops.Add(), x, net.conv(x)))
    graph = net.done(net.conv(x))
    lowered = compile_checked(graph, ops=CONVS_ON_ACL, **only("move_permute_up"))
    assert listing(graph) == ["NHWC_TO_NCHW", "Conv2D", *["Conv2D", "Add", "Tanh"] * 3, "Conv2D", "NCHW_TO_NHWC"]
    assert (lowered.permutes_before.count, lowered.permutes_after.count) == (9, 2)
    turned = {(node.placement.backend, node.placement.layout) for node in graph.nodes if node.op.name == "Add"}
    assert turned == {("cpu", Layout.NCHW)}


@pytest.mark.parametrize(
    "between",
    [
        lambda net, x: net(ops.Floor(), x),
        lambda net, x: net(ops.FakeQuant(low=-1, high=1), x),
        lambda net, x: net(ops.Mul(), x, net.random(5, 1)),
        lambda net, x: net(ops.Add(), x, net.input(5)),
        lambda net, x: net(ops.Concat(axis=1), x, net.random(2, 1, 5, 5)),
        lambda net, x: net(ops.Add(), *net(ops.Split(axis=1, sizes=(2, 1)), x)),
        lambda net, x: net(ops.Pad(pads=((0, 0), (1, 0), (0, 2), (0, 0))), x),
        lambda net, x: net(ops.Slice(starts=(0, 2, 1, 0), sizes=(2, 3, 2, 5), steps=(1, -1, 2, 1)), x),
        lambda net, x: net(ops.ReduceMax(axes=(2,), keep_dims=True), x),
        lambda net, x: net(ops.Softmax(axis=1), x),
    ],
)
def test_transposes_cancel_through(between):
    net = Net()
    graph = net.done(net.transpose(between(net, net.transpose(net.input(2, 5, 5, 3), TO_NCHW)), TO_NHWC))
    compile_checked(graph, **only("move_permute_up"))
    assert "Transpose" not in listing(graph)


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ops.Tanh(), ["Tanh", "Transpose"]),
        (ops.Pad(pads=((1, 1), (0, 0))), ["Transpose", "Pad"]),
        (ops.Cast(dtype=np.dtype(np.int8)), ["Cast", "Transpose"]),
    ],
)
def test_a_permute_moves_only_where_it_shrinks(op, expected):
    net = Net()
    graph = net.done(net.transpose(net(op, net.input(3, 4)), (1, 0)))
    compile_checked(graph, **only("move_permute_up"))
    assert listing(graph) == expected


def test_transposes_cancel_through_dimensions_of_one():
    net = Net()
    x = net.input(1, 3, 9)
    for _ in range(2):
        x = net.conv(net.transpose(net.reshape(x, 1, 3, 1, 9), TO_NHWC))
        x = net(ops.Relu(), net(ops.Mul(), net.reshape(net.transpose(x, TO_NCHW), 1, 3, 9), net.random(3, 1)))
    graph = net.done(x)
    compile_checked(graph, allowed=["acl_like"])
    assert listing(graph) == ["Reshape", "Conv2D", "Conv2D", "Reshape"]


def test_a_quantised_axis_follows_its_operand():
    net = Net()
    x = net.input(2, 3, 4, dtype=np.int8, quantization=Quantization((0.1, 0.2, 0.3, 0.4), (0, 1, 2, 3), axis=2))
    graph = net.done(net.transpose(net(ops.Dequantize(), x), (2, 0, 1)))
    compile_checked(graph, **only("move_permute_up"))
    assert listing(graph) == ["Transpose", "Dequantize"]
    assert graph.nodes[0].output.quantization.axis == 0


def test_an_activation_is_lifted_to_its_producer():
    net = Net()
    x = net.reshape(net.transpose(net.conv(net.input(1, 4, 5, 3)), TO_NCHW), 3, 20)
    graph = net.done(net(ops.PRelu(), x, net.random(3, 1)))
    compile_checked(graph, **only("lift_elementwise"))
    assert listing(graph) == ["Conv2D", "PRelu", "Transpose", "Reshape"]


@pytest.mark.parametrize("batch", [1, 2])
def test_a_permute_folds_into_a_fully_connected_layer(batch):
    net = Net()
    graph = net.done(net.dense(net.reshape(net.conv(net.input(batch, 4, 5, 3)), batch, 60), 7))
    compile_checked(graph, ops=CONVS_ON_ACL, **only("fold_permute_into_weights"))
    assert listing(graph) == ["NHWC_TO_NCHW", "Conv2D", "Reshape", "FullyConnected"]


def test_a_permute_moves_to_where_it_folds():
    net = Net()
    graph = net.done(net.dense(net.reshape(net(ops.Tanh(), net.conv(net.input(1, 4, 5, 3))), 1, 60), 7))
    compile_checked(graph, ops=CONVS_ON_ACL)
    assert listing(graph) == ["NHWC_TO_NCHW", "Conv2D", "Tanh", "Reshape", "FullyConnected"]


def test_a_permute_that_mixes_rows_stays():
    net = Net()
    graph = net.done(net.dense(net.reshape(net.transpose(net.input(2, 2, 3), (1, 0, 2)), 2, 6), 7))
    compile_checked(graph)
    assert listing(graph) == ["Transpose", "Reshape", "FullyConnected"]


def test_transposes_of_the_last_two_axes_become_flags():
    net = Net()
    lhs, rhs = net.transpose(net.input(2, 3, 4), (0, 2, 1)), net.transpose(net.input(3, 5), (1, 0))
    graph = net.done(net(ops.BatchMatMul(transpose_rhs=True), lhs, rhs))
    compile_checked(graph, **only("fold_transpose_into_matmul"))
    assert [node.op for node in graph.nodes] == [ops.BatchMatMul(transpose_lhs=True)]
