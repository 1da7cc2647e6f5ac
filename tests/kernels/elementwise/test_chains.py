import math

import numpy as np
import pytest

from neurun_py.ir import Quantization, ops
from neurun_py.ir.quantization import Rounding
from support.ir_graphs import Net
from support.shared_kernels import check_graph, check_node, values

EDGES = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1.0, -1.0, 7.0, math.inf, -math.inf, math.nan]
BINARY = [ops.Add(clamp=(0, 6)), ops.Sub(), ops.Mul(), ops.Div(), ops.SquaredDifference(), ops.Maximum(), ops.Minimum()]
BINARY += [ops.Mod(), ops.FloorMod(), ops.FloorDiv(), ops.PRelu()]
COMPARISONS = [ops.Equal(), ops.NotEqual(), ops.Less(), ops.LessEqual(), ops.Greater(), ops.GreaterEqual()]
BITWISE = [ops.BitwiseAnd(), ops.BitwiseOr(), ops.BitwiseXor(), ops.ShiftLeft(), ops.ShiftRight()]
UNARY = [ops.Abs(), ops.Neg(), ops.Sign(), ops.Square(), ops.Relu6(), ops.Clip(low=-1e300, high=2)]
REAL = [ops.Round(), ops.Floor(), ops.Ceil(), ops.Sqrt(), ops.Rsqrt(), ops.Reciprocal(), ops.HardSwish(), ops.Swish()]
REAL += [ops.LeakyRelu(alpha=0.1), ops.HardSigmoid(), ops.Gelu(approximate=True), ops.Elu(alpha=2, gain=3, width=0.5)]


def check_each(operations, *arrays, tolerance=1e-6):
    """Compiling is slow, so one kernel computes up to six operations, and a selector picks each in turn."""
    for start in range(0, len(operations), 6):
        net, batch = Net(), operations[start : start + 6]
        inputs = [net.input(len(batch), *x.shape, dtype=x.dtype) for x in arrays]
        result = net(batch[0], *inputs)
        for number, op in enumerate(batch[1:], 1):
            result = net(ops.Where(), np.arange(len(batch))[:, None] == number, net(op, *inputs), result)
        feed = {f"x{n}": np.tile(x, (len(batch), 1)) for n, x in enumerate(arrays)}
        check_graph(net.done(result), feed, tolerance)


def pairs(numbers, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(numbers, dtype)] * 2)]


def test_floats_at_their_edges():
    check_each(BINARY, *pairs(EDGES, np.float32))
    check_each(COMPARISONS, *pairs(EDGES, np.float32))
    check_each(UNARY + REAL, np.float32(EDGES))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8])
def test_integers_at_their_edges(dtype):
    bounds = np.iinfo(dtype)
    numbers = [n for n in (bounds.min, -7, -2, -1, 0, 1, 2, 3, 7, bounds.max) if n >= bounds.min]
    a, b = pairs(numbers, dtype)
    divisions = [ops.Div(), ops.Mod(), ops.FloorMod(), ops.FloorDiv()]
    check_each([op for op in (*BINARY, ops.Pow(), *BITWISE) if op not in divisions], a, b)
    has_quotient = (b != 0) & ((a != bounds.min) | (b != -1))
    check_each(divisions, a[has_quotient], b[has_quotient])
    check_each(UNARY, np.array(numbers, dtype))


def test_bools():
    net = Net()
    a, b, x = net.input(37, dtype=bool), net.input(37, dtype=bool), net.input(37)
    either = net(ops.LogicalOr(), net(ops.LogicalAnd(), a, net(ops.LogicalNot(), b)), net(ops.IsNaN(), x))
    feed = {"x0": values(37, dtype=bool), "x1": values(37, dtype=bool, seed=1), "x2": np.resize(np.float32(EDGES), 37)}
    assert len(check_graph(net.done(either), feed)) == 1


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((), ()),
        ((1000,), ()),
        ((2, 9, 14, 3), (3,)),
        ((1, 13, 1, 5), (5,)),
        ((1, 6, 6, 24), (24,)),
        ((2, 5, 7, 7), (5, 1, 1)),
        ((2, 5, 5, 32), (2, 1, 1, 32)),
        ((3, 1, 5, 1, 19), (4, 1, 2, 19)),
        ((70, 1), (1, 3)),
    ],
)
def test_broadcasts(first, second, constant):
    check_node(ops.Sub(), values(*first), values(*second, seed=1), constant=constant, tolerance=0)


def test_a_diamond_with_a_side_branch_is_one_step_in_place():
    net = Net()
    x, z = net.input(3, 50), net.input(3, 50)
    gate = net(ops.Relu6(), net(ops.Add(), x, 3))
    y = net(ops.Add(), net(ops.Div(), net(ops.Mul(), x, gate), 6), net(ops.Pow(), z, 3))
    (step,) = check_graph(net.done(y))
    assert step.step.overwrites


def test_a_result_that_is_needed_outside_ends_the_chain():
    net = Net()
    x = net.input(100)
    middle = net(ops.Sub(), x, 1)
    assert len(check_graph(net.done(net(ops.Sub(), middle, 2), middle, x))) == 2


def test_an_input_is_not_overwritten_while_a_view_of_it_is_read():
    net = Net()
    x = net.input(8, 64)
    check_graph(net.done(net(ops.Sub(), x, net(ops.Slice(starts=(0, 0), sizes=(1, 64), steps=(1, 1)), x))))


@pytest.mark.parametrize(
    ("source", "target"),
    [("f4", "i4"), ("f4", "u1"), ("f4", "?"), ("i8", "f4"), ("?", "f4"), ("i1", "i8"), ("f8", "f2")],
)
def test_casts(source, target):
    x = values(70, dtype=source)
    check_node(ops.Cast(dtype=np.dtype(target)), np.abs(x) if target == "u1" else x, tolerance=0)


def test_every_float16_converts_both_ways():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    check_node(ops.Cast(dtype=np.dtype("f4")), halves, tolerance=0)
    wide = halves[:0x7C00].astype(np.float32)
    ties = np.concatenate([(wide[1:] + wide[:-1]) / 2, np.float32([65519, 65520, 1e9, math.inf, math.nan])])
    check_node(ops.Cast(dtype=np.dtype("f2")), np.concatenate([ties, -np.nextafter(ties, 0)]), tolerance=0)


def test_fake_quant():
    check_node(ops.FakeQuant(low=-1.1, high=2.3, bits=4), values(333), tolerance=0)


@pytest.mark.parametrize(("rounding", "dtype"), [(Rounding.FLOAT_EVEN, "u1"), (Rounding.FLOAT_AWAY, "i1")])
def test_quantize_is_exact_at_ties_and_beyond_its_range(rounding, dtype):
    ties = (np.arange(-300, 300, dtype=np.float32) + 0.5) * np.float32(0.1)
    x = np.concatenate([ties, np.nextafter(ties, 0), np.float32([1e30, -1e30, *EDGES])])
    net = Net()
    op = ops.Quantize(dtype=np.dtype(dtype), rounding=rounding)
    y = net(op, net.input(len(x)), quantization=Quantization((float(np.float32(0.1)),), (3,)))
    check_graph(net.done(y), {"x0": x})


@pytest.mark.parametrize("axis", [1, 2])
def test_dequantize_operation_quantize_is_one_step(axis):
    net = Net()
    levels = Quantization((0.5, 0.3, 0.01, 0.2, 0.7), (0, -3, 4, 100, 1), axis)
    a = net.input(4, 5, 5, dtype=np.int8, quantization=levels)
    b = net.input(4, 5, 5, dtype=np.uint8, quantization=Quantization((0.03,), (128,)))
    total = net(ops.Add(), net(ops.Dequantize(), a), net(ops.Dequantize(), b))
    y = net(ops.Quantize(dtype=np.dtype(np.int8), rounding=Rounding.FLOAT_EVEN), total, quantization=levels)
    assert len(check_graph(net.done(y))) == 1


@pytest.mark.parametrize("x", [values(5, 77), np.abs(values(300)), np.zeros(9, np.float32), np.float32(EDGES)])
def test_dynamic_quantize(x):
    check_node(ops.DynamicQuantize(), x, tolerance=0)


@pytest.mark.parametrize("span", [1e-44, 3e-39, 1e-36, 0.7, 255, 1e30, 3.3e38])
def test_dynamic_quantize_beside_every_tie(span):
    low, high = np.float32(-0.3 * span), np.float32(0.7 * span)
    ties = (np.arange(-76, 178, dtype=np.float32) + 0.5) * ((high - low) / np.float32(255))
    near = (ties.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32).ravel()
    x = np.zeros((len(near), 67), np.float32)  # apart, so that no value is divided for its neighbour's sake
    x[:, 5], x[0, :2] = np.clip(np.nan_to_num(near), low, high), (low, high)
    check_node(ops.DynamicQuantize(), x, tolerance=0)


@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf, -np.inf])
def test_dynamic_quantize_with_one_value_that_is_not_finite(odd):
    x = values(1000)
    x[333] = odd
    check_node(ops.DynamicQuantize(), x, tolerance=0)
