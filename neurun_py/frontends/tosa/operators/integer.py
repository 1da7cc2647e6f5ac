"""Shifts, bit counts and tables. The IR has no operations on bits, so these are arithmetic in 64 bits."""

import numpy as np

from neurun_py.frontends.tosa.importer import Importer, converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import INT8, INT16, INT32, INT64
from neurun_py.tosa.graph import Tensor

_STEP = 128  # between the entries of a 16-bit table


def _with_number(importer: Importer, op: ops.Op, x: Operand, number: np.ndarray | int) -> Operand:
    return importer.add(op, x, importer.constant(number, x.dtype))


def rounding_shift(importer: Importer, x: Operand, shift: np.ndarray | int) -> Operand:
    """`x >> shift` of an int64, with ties upward. The shift is at least 1."""
    halves = _with_number(importer, ops.FloorDiv(), x, np.int64(1) << (np.asarray(shift, INT64) - 1))
    return _with_number(importer, ops.FloorDiv(), _with_number(importer, ops.Add(), halves, 1), 2)


def _unsigned(importer: Importer, x: Operand) -> Operand:
    return _with_number(importer, ops.FloorMod(), importer.cast(x, INT64), 1 << 8 * x.dtype.itemsize)


@converts("LOGICAL_LEFT_SHIFT", "LOGICAL_RIGHT_SHIFT", "ARITHMETIC_RIGHT_SHIFT")
def shift(importer: Importer, tensor: Tensor) -> Operand:
    x, count = importer.values(tensor)
    ops.require_same_dtype(x.type, count.type)
    count = importer.add(ops.Clip(low=0, high=31), importer.cast(count, INT64))  # TOSA defines no other
    power = importer.add(ops.Gather(), importer.constant(1 << np.arange(32, dtype=INT64)), count)
    wide = _unsigned(importer, x) if tensor.operator == "LOGICAL_RIGHT_SHIFT" else importer.cast(x, INT64)
    if tensor.attributes.get("round"):
        wide = importer.add(ops.Add(), wide, _with_number(importer, ops.FloorDiv(), power, 2))
    op = ops.Mul() if tensor.operator == "LOGICAL_LEFT_SHIFT" else ops.FloorDiv()
    return importer.cast(importer.add(op, wide, power), x.dtype)


@converts("BITWISE_NOT")
def complement(importer: Importer, tensor: Tensor) -> Operand:
    (x,) = importer.values(tensor)
    return importer.add(ops.Sub(), importer.constant(-1, x.dtype), importer.relabelled(x, None))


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
