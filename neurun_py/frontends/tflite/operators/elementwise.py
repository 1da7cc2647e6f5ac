"""Elementwise operators."""

import functools
from dataclasses import replace

from neurun_py.frontends.tflite import scaling
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.table import converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.tensor import INT8, INT16

_WITHOUT_OPTIONS: dict[str, ops.Op] = {
    "ABS": ops.Abs(),
    "ATAN2": ops.Atan2(),
    "BITWISE_XOR": ops.BitwiseXor(),
    "CEIL": ops.Ceil(),
    "COS": ops.Cos(),
    "ELU": ops.Elu(),
    "EQUAL": ops.Equal(),
    "EXP": ops.Exp(),
    "FLOOR": ops.Floor(),
    "FLOOR_DIV": ops.FloorDiv(),
    "FLOOR_MOD": ops.FloorMod(),
    "HARD_SWISH": ops.HardSwish(),
    "LOG": ops.Log(),
    "LOGICAL_AND": ops.LogicalAnd(),
    "LOGICAL_NOT": ops.LogicalNot(),
    "LOGICAL_OR": ops.LogicalOr(),
    "LOGISTIC": ops.Sigmoid(),
    "MAXIMUM": ops.Maximum(),
    "MINIMUM": ops.Minimum(),
    "NEG": ops.Neg(),
    "NOT_EQUAL": ops.NotEqual(),
    "POW": ops.Pow(),
    "RELU": ops.Relu(),
    "RELU6": ops.Relu6(),
    "RELU_0_TO_1": ops.Clip(low=0.0, high=1.0),
    "RELU_N1_TO_1": ops.Clip(low=-1.0, high=1.0),
    "RIGHT_SHIFT": ops.ShiftRight(),
    "ROUND": ops.Round(),
    "RSQRT": ops.Rsqrt(),
    "SELECT_V2": ops.Where(),
    "SIGN": ops.Sign(),
    "SIN": ops.Sin(),
    "SQRT": ops.Sqrt(),
    "SQUARE": ops.Square(),
    "TANH": ops.Tanh(),
    "custom FlexErf": ops.Erf(),
}
_ORDERINGS: dict[str, ops.Op] = {
    "GREATER": ops.Greater(),
    "GREATER_EQUAL": ops.GreaterEqual(),
    "LESS": ops.Less(),
    "LESS_EQUAL": ops.LessEqual(),
}
_ARITHMETIC: dict[str, type[ops.Arithmetic]] = {
    "ADD": ops.Add,
    "DIV": ops.Div,
    "MUL": ops.Mul,
    "SQUARED_DIFFERENCE": ops.SquaredDifference,
    "SUB": ops.Sub,
}


@converts(*_WITHOUT_OPTIONS)
def without_options(site: Site) -> Operand:
    return site.result(_WITHOUT_OPTIONS[site.operator.key], *site.inputs())


@converts(*_ORDERINGS)
def ordering(site: Site) -> Operand:
    """TFLite orders 16-bit tensors by their stored values, though it tests them for equality by their real ones."""
    sides = [
        site.add(ops.Cast(dtype=INT16), x, implied=True) if x.dtype == INT16 and x.quantization else x
        for x in site.inputs()
    ]
    return site.result(_ORDERINGS[site.operator.kind], *sides)


@converts("PRELU")
def prelu(site: Site) -> Operand:
    x, slopes = site.input(0), site.input(1)
    if (x.dtype, slopes.dtype) == (INT16, INT8):
        slopes = site.add(ops.Cast(dtype=INT16), slopes, like=replace(slopes.type, dtype=INT16), implied=True)
    return site.result(ops.PRelu(), x, slopes)


@converts(*_ARITHMETIC)
def arithmetic(site: Site) -> Operand:
    kind, lhs, rhs = _ARITHMETIC[site.operator.kind], site.input(0), site.input(1)
    if kind is ops.Mul and lhs.dtype.kind == "b":
        return site.result(ops.LogicalAnd(), lhs, rhs)
    fields = scaling.arithmetic_fields(site, kind, lhs, rhs)
    return site.result(kind(clamp=scaling.fused_clamp(site), **fields), lhs, rhs)


@converts("ADD_N")
def add_n(site: Site) -> Operand:
    if any(operand.quantization for operand in site.inputs()):
        raise Unsupported("a quantised ADD_N")
    return functools.reduce(functools.partial(site.result, ops.Add()), site.inputs())


@converts("LEAKY_RELU")
def leaky_relu(site: Site) -> Operand:
    return site.result(ops.LeakyRelu(alpha=site.option("alpha")), site.input())


@converts("GELU")
def gelu(site: Site) -> Operand:
    return site.result(ops.Gelu(approximate=bool(site.option("approximate"))), site.input())


@converts("SELECT")
def select(site: Site) -> Operand:
    """Unlike SELECT_V2, it lays a condition of rank 1 along the first axis."""
    condition, chosen = site.input(0), site.input(1)
    if condition.type.rank == 1 and chosen.type.rank > 1:
        condition = site.reshape(condition, condition.shape + (1,) * (chosen.type.rank - 1))
    return site.result(ops.Where(), condition, chosen, site.input(2))


@converts("ONE_HOT")
def one_hot(site: Site) -> Operand:
    indices, (depth,) = site.input(0), site.sizes(1, 1)
    rank, axis = indices.type.rank, site.option("axis")
    ops.require(0 <= depth <= 1 << 24 and -1 <= axis <= rank, "its depth or axis is out of range")
    ops.require(indices.dtype.kind == "i", "its indices are not integers")
    axis %= rank + 1
    classes = site.add(ops.Range(start=0, step=1, count=depth, dtype=indices.dtype))
    classes = site.reshape(classes, (depth, *[1] * (rank - axis)))
    hot = site.add(ops.Equal(), site.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:])), classes)
    return site.result(ops.Where(), hot, site.reshape(site.input(2), ()), site.reshape(site.input(3), ()))
