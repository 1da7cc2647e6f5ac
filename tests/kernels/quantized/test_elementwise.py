"""Quantised elementwise operations against their definitions."""

import numpy as np
import pytest

from neurun_py.ir import Graph, Rescale, Rounding, TensorType, ops
from neurun_py.kernels.quantized.tabulation import plane_of
from support.quantized_graphs import BYTE_TYPES, QuantizedNet
from support.shared import seeds
from support.shared_kernels import check_graph

UNARY = [
    ops.Abs(),
    ops.Elu(),
    ops.Exp(),
    ops.Gelu(),
    ops.HardSwish(),
    ops.LeakyRelu(alpha=0.2),
    ops.Log(),
    ops.Relu6(),
    ops.Rsqrt(),
    ops.Sigmoid(),
    ops.Tanh(),
]


@pytest.mark.parametrize("op", UNARY, ids=lambda op: op.name)
def test_unary_operations(op):
    for seed in seeds(3):
        net = QuantizedNet(seed)
        unsigned = {"dtype": np.int8, "zero_point": -128} if op == ops.Rsqrt() else {}
        net.apply(op, net.tensor(net.pick(1, 31, 2001), **unsigned))
        net.check()


def test_a_chain_is_one_table():
    net = QuantizedNet()
    x = net.tensor(3, 1001, dtype=np.int8, scale=0.05, zero_point=0)
    x = net.apply(ops.Requantize(dtype=BYTE_TYPES[1], rescale=Rescale.from_scales([0.75])), x, zero_point=100)
    x = net.apply(ops.Lookup(dtype=BYTE_TYPES[0], table=tuple(net.rng.permutation(256) - 128)), x, zero_point=0)
    x = net.arithmetic(ops.Sub, net.tensor(1, 1, constant=True, dtype=x.dtype, scale=x.quantization.scale), x)
    net.arithmetic(ops.Mul, x, x)
    assert len(net.check()) == 1


def test_sums_of_every_pair_of_values():
    planes = 0
    for seed in seeds(24):
        net = QuantizedNet(seed)
        dtype = BYTE_TYPES[seed % 2]
        a, b = (net.tensor(256, 256, dtype=dtype, scale=scale) for scale in net.rng.uniform(0.02, 0.1, 2))
        y = net.arithmetic(net.pick(ops.Add, ops.Sub), a, b)
        planes += plane_of(y.producer) is not None
        feed = dict(zip(net.graph.inputs, np.indices((256, 256)).astype(dtype), strict=True))
        check_graph(net.done(y), feed, tolerance=0)
    assert planes > len(seeds(24)) // 2


def test_no_plane_serves_inputs_that_are_rounded_coarsely():
    net = QuantizedNet()
    a, b = (net.tensor(64, 64, dtype=np.int8, scale=1, zero_point=0) for _ in range(2))
    half = Rescale.from_scales([0.5])
    op = ops.Add(input_rescales=(half, half), rescale=Rescale.from_scales([1]))
    assert plane_of(net.apply(op, a, b, scale=2, zero_point=0).producer) is None
    net.check()


@pytest.mark.parametrize(
    "kind", [ops.Add, ops.Sub, ops.Mul, ops.SquaredDifference, ops.Div], ids=lambda kind: kind.name
)
@pytest.mark.parametrize("rounding", [Rounding.DOUBLE, Rounding.SINGLE])
def test_arithmetic_broadcasts(kind, rounding):
    for seed in seeds(6):
        net = QuantizedNet(seed)
        dtype, shapes = BYTE_TYPES[kind in (ops.Sub, ops.Div)], net.pick(((5, 64), (64,)), ((3, 1, 80), (7, 80)))
        a, b = (net.tensor(*shape, dtype=dtype) for shape in shapes)
        if kind is ops.Div:  # no divisor may stand for 0
            zero = b.quantization.zero_point
            table = tuple(value ^ 1 if value == zero else value for value in range(256))
            b = net.apply(ops.Lookup(dtype=b.dtype, table=table), b, scale=b.quantization.scale, zero_point=zero)
        net.arithmetic(kind, a, b, rounding)
        net.check()


@pytest.mark.parametrize("op", [ops.PRelu(), ops.Maximum(), ops.Less(), ops.Equal()], ids=lambda op: op.name)
def test_other_functions_of_two_inputs(op):
    for seed in seeds(4):
        net = QuantizedNet(seed)
        dtype, scale = BYTE_TYPES[seed % 2], net.pick(None, 1e-4)
        inputs = (
            net.tensor(9, 64, dtype=dtype, scale=scale),
            net.tensor(*net.pick((64,), ()), dtype=dtype, constant=True),
        )
        (net if isinstance(op, ops.Comparison) else net.apply)(op, *inputs)
        net.check()


@pytest.mark.parametrize("rounding", [Rounding.SINGLE, Rounding.DOUBLE])
@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_requantize_from_32_bits(rounding, dtype):
    rng = np.random.default_rng(0)
    totals = rng.integers(-(2**31), 2**31, 999, np.int32) >> rng.integers(31, size=999, dtype=np.int32)
    for factor in (3e-8, 0.001, 0.5, 1.7):
        op = ops.Requantize(dtype=np.dtype(dtype), rescale=Rescale.from_scales([factor], rounding))
        graph = Graph("requantize")
        graph.set_output("y", graph.add(op, [graph.add_input("x", TensorType((999,), np.dtype(np.int32)))]).output)
        check_graph(graph, {"x": totals})
