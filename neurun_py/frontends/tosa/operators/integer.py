"""Operators on bits, and tables."""

import numpy as np

from neurun_py.frontends.tosa.importer import Importer, converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import INT8, INT16, INT32, INT64
from neurun_py.tosa.graph import Tensor

_STEP = 128  # between the entries of a 16-bit table
_BITWISE: dict[str, type[ops.Op]] = {
    "BITWISE_NOT": ops.BitwiseNot,
    "BITWISE_AND": ops.BitwiseAnd,
    "BITWISE_OR": ops.BitwiseOr,
    "BITWISE_XOR": ops.BitwiseXor,
    "LOGICAL_LEFT_SHIFT": ops.ShiftLeft,
}


def _with_number(importer: Importer, op: ops.Op, x: Operand, number: np.ndarray | int) -> Operand:
    return importer.add(op, x, importer.constant(number, x.dtype))


def rounding_shift(importer: Importer, x: Operand, count: Operand) -> Operand:
    """`x >> count` in int64, with ties upward."""
    half = _with_number(
        importer, ops.ShiftRight(), importer.add(ops.ShiftLeft(), importer.constant(1, INT64), count), 1
    )
    return importer.add(ops.ShiftRight(), importer.add(ops.Add(), x, half), count)


def _unsigned(importer: Importer, x: Operand) -> Operand:
    return _with_number(importer, ops.BitwiseAnd(), importer.cast(x, INT64), (1 << 8 * x.dtype.itemsize) - 1)


@converts(*_BITWISE)
def bitwise(importer: Importer, tensor: Tensor) -> Operand:
    return importer.add(_BITWISE[tensor.operator](), *[importer.relabelled(x, None) for x in importer.values(tensor)])


@converts("LOGICAL_RIGHT_SHIFT", "ARITHMETIC_RIGHT_SHIFT")
def shift_right(importer: Importer, tensor: Tensor) -> Operand:
    x, count = importer.values(tensor)
    ops.require_same_dtype(x.type, count.type)
    wide = _unsigned(importer, x) if tensor.operator == "LOGICAL_RIGHT_SHIFT" else importer.cast(x, INT64)
    count = importer.cast(count, INT64)
    if tensor.attributes.get("round"):
        shifted = rounding_shift(importer, wide, count)
    else:
        shifted = importer.add(ops.ShiftRight(), wide, count)
    return importer.cast(shifted, x.dtype)


@converts("CLZ")
def leading_zeros(importer: Importer, tensor: Tensor) -> Operand:
    (x,) = importer.values(tensor)
    column = importer.reshaped(_unsigned(importer, x), (x.type.size, 1))
    below = importer.cast(_with_number(importer, ops.Less(), column, 1 << np.arange(32, dtype=INT64)), INT32)
    return importer.reshaped(importer.add(ops.ReduceSum(axes=(1,)), below), x.shape)


@converts("TABLE")
def table(importer: Importer, tensor: Tensor) -> Operand:
    x = importer.value(tensor.inputs[0])
    require(x.dtype in (INT8, INT16), f"it does not take {x.dtype}")
    if x.dtype == INT8:
        return importer.lookup(x, importer.known(tensor.inputs[1], "table", 256, INT8), importer.wanted(tensor))
    entries = importer.known(tensor.inputs[1], "table", 513, INT16).astype(INT32)
    position = _with_number(importer, ops.Add(), importer.cast(x, INT32), 1 << 15)
    index, fraction = (_with_number(importer, op, position, _STEP) for op in (ops.FloorDiv(), ops.FloorMod()))
    base, slope = (importer.add(ops.Gather(), importer.constant(v), index) for v in (entries * _STEP, np.diff(entries)))
    return importer.add(ops.Add(), base, importer.add(ops.Mul(), slope, fraction))
