"""Written-out formulas become their operations, and near misses do not."""

import math

import pytest

from neurun_py.ir import ops
from support.ir_graphs import Net, compile_checked, listing, stand_in, stand_ins

ADD, SUB, MUL, DIV = ops.Add(), ops.Sub(), ops.Mul(), ops.Div()


def ramp(net, x, shift=3):
    return net(ops.Relu6(), net(ADD, x, shift))


def erf_gate(net, x, divisor=2**0.5):
    return net(ADD, net(ops.Erf(), net(DIV, x, divisor)), 1)


def tanh_gate(net, x, cube):
    return net(ADD, 1, net(ops.Tanh(), net(MUL, math.sqrt(2 / math.pi), net(ADD, x, net(MUL, 0.044715, cube)))))


def mean(net, x, axis):
    return net(ops.Mean(axes=(axis,), keep_dims=True), x)


def layer_norm(net, x, axis=2, variance_axis=None):
    centred = net(SUB, x, mean(net, x, axis))
    variance = mean(net, net(ops.Pow(), centred, 2), variance_axis or axis)
    normal = net(DIV, centred, net(ops.Sqrt(), net(ADD, variance, 1e-3)))
    shape = (4,) + (1,) * (2 - axis)
    return net(ADD, net(MUL, normal, net.random(*shape)), net.random(*shape))


def tensorflow_layer_norm(net, x):
    average = mean(net, x, 2)
    variance = mean(net, net(ops.SquaredDifference(), x, average), 2)
    factor = net(MUL, net(ops.Rsqrt(), net(ADD, variance, 1e-3)), net.random(4))
    return net(ADD, net(MUL, x, factor), net(SUB, net.random(4), net(MUL, average, factor)))


def rms_norm(net, x):
    root = net(ops.Sqrt(), net(ADD, mean(net, net(MUL, x, x), 2), 1e-3))
    return net(MUL, net.random(4), net(MUL, x, net(ops.Reciprocal(), root)))


def softmax(net, x, log=False, peak_axis=1):
    shifted = net(SUB, x, net(ops.ReduceMax(axes=(peak_axis,), keep_dims=True), x))
    powers = net(ops.Exp(), shifted)
    total = net(ops.ReduceSum(axes=(1,), keep_dims=True), powers)
    return net(SUB, shifted, net(ops.Log(), total)) if log else net(DIV, powers, total)


def compiled(formula):
    net = Net()
    graph = net.done(formula(net, net(MUL, net.input(2, 4, 4), 3)))
    compile_checked(graph)
    return listing(graph)[1:]


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("Swish", lambda net, x: net(MUL, net(ops.Sigmoid(), x), x)),
        ("HardSigmoid", lambda net, x: net(DIV, ramp(net, x), 6)),
        ("HardSwish", lambda net, x: net(DIV, net(MUL, x, ramp(net, x)), 6)),
        ("HardSwish", lambda net, x: net(MUL, x, net(MUL, net(ops.Add(clamp=(0, 6)), x, 3), 1 / 6))),
        ("HardSwish", lambda net, x: net(MUL, x, net(ops.HardSigmoid(), x))),
        ("Gelu", lambda net, x: net(MUL, net(MUL, x, erf_gate(net, x)), 0.5)),
        ("Gelu", lambda net, x: net(MUL, net(MUL, x, 0.5), erf_gate(net, x))),
        ("Gelu", lambda net, x: net(MUL, net(MUL, x, 0.5), tanh_gate(net, x, net(ops.Pow(), x, 3)))),
        ("Gelu", lambda net, x: net(MUL, x, net(MUL, 0.5, tanh_gate(net, x, net(MUL, x, net(MUL, x, x)))))),
        ("LayerNorm", layer_norm),
        ("LayerNorm", lambda net, x: layer_norm(net, x, axis=1)),
        ("LayerNorm", tensorflow_layer_norm),
        ("RMSNorm", rms_norm),
        ("Softmax", softmax),
        ("LogSoftmax", lambda net, x: softmax(net, x, log=True)),
    ],
)
def test_a_formula_becomes_one_operation(name, formula):
    assert compiled(formula) == [name]


@pytest.mark.parametrize(
    ("kept", "formula"),
    [
        ("Sigmoid", lambda net, x: net(MUL, net(ops.Sigmoid(), net(ops.Neg(), x)), x)),
        ("Sigmoid", lambda net, x: net(ops.Mul(clamp=(0, 1)), net(ops.Sigmoid(), x), x)),
        ("Div", lambda net, x: net(DIV, net(MUL, x, ramp(net, x, shift=2)), 6)),
        ("HardSigmoid", lambda net, x: net(MUL, x, net(ops.HardSigmoid(alpha=0.2), x))),
        ("Erf", lambda net, x: net(MUL, net(MUL, x, erf_gate(net, x, 1.42)), 0.5)),
        ("Sub", lambda net, x: layer_norm(net, x, variance_axis=1)),
        ("ReduceMax", lambda net, x: softmax(net, x, peak_axis=2)),
    ],
)
def test_a_near_miss_stays_as_written(kept, formula):
    assert kept in compiled(formula)


def test_a_log_softmax_is_fused_for_its_accuracy_even_if_only_the_last_resort_takes_it():
    net = Net()
    graph = net.done(softmax(net, net.input(2, 4), log=True))
    compile_checked(graph, stand_ins(stand_in("cpu", refuses=["LogSoftmax"])), allowed=["cpu", "reference"])
    assert [(node.op.name, node.placement.backend) for node in graph.nodes if node.placement] == [
        ("LogSoftmax", "reference")
    ]
