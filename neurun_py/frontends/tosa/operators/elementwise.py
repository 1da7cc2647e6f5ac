"""Elementwise operators that the IR has too, or nearly."""

import numpy as np

from neurun_py.frontends.tosa.importer import Importer, converts, every_byte
from neurun_py.frontends.tosa.operators.integer import rounding_shift
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import FLOAT64, INT8, INT16, INT32, INT64
from neurun_py.tosa.graph import Tensor
from neurun_py.tosa.mapping.unary import DIRECT

_DIRECT: dict[str, type[ops.Op]] = {
    **{operator: operation for operation, operator in DIRECT.items()},
    "ADD": ops.Add,
    "SUB": ops.Sub,
    "INTDIV": ops.Div,
    "POW": ops.Pow,
    "MAXIMUM": ops.Maximum,
    "MINIMUM": ops.Minimum,
    "EQUAL": ops.Equal,
    "GREATER": ops.Greater,
    "GREATER_EQUAL": ops.GreaterEqual,
    "LOGICAL_AND": ops.LogicalAnd,
    "LOGICAL_OR": ops.LogicalOr,
    "LOGICAL_XOR": ops.NotEqual,
}


@converts(*_DIRECT)
def direct(importer: Importer, tensor: Tensor) -> Operand:
    return importer.add(_DIRECT[tensor.operator](), *importer.values(tensor))


@converts("IDENTITY")
def identity(importer: Importer, tensor: Tensor) -> Operand:
    return importer.values(tensor)[0]


@converts("SELECT")
def select(importer: Importer, tensor: Tensor) -> Operand:
    condition, *choices = importer.values(tensor)
    return importer.add(ops.Where(), condition, *[importer.relabelled(choice, None) for choice in choices])


@converts("MUL")
def multiply(importer: Importer, tensor: Tensor) -> Operand:
    factors = importer.values(tensor, 2)
    ops.require_same_dtype(*[factor.type for factor in factors])
    (shift,) = importer.known(tensor.inputs[2], "shift", 1, INT8).tolist()
    require(shift == 0 or (factors[0].dtype == INT32 and 0 < shift < 64), f"it cannot shift by {shift}")
    if factors[0].dtype.kind == "f":
        return importer.add(ops.Mul(), *factors)
    product = importer.add(ops.Mul(), *[importer.cast(factor, INT64 if shift else INT32) for factor in factors])
    return (
        importer.cast(rounding_shift(importer, product, importer.constant(shift, INT64)), INT32) if shift else product
    )


@converts("NEGATE")
def negate(importer: Importer, tensor: Tensor) -> Operand:
    (x,) = importer.values(tensor, 1)
    before, after = (importer.zero_point(each, x.dtype) for each in tensor.inputs[1:])
    if x.dtype == INT8:
        table = np.clip(before + after - every_byte(INT8).astype(INT32), -128, 127).astype(INT8)
        return importer.lookup(x, table, importer.wanted(tensor))
    return importer.add(ops.Neg(), importer.add(ops.Clip(low=-32767), x) if x.dtype == INT16 else x)


@converts("CLAMP")
def clamp(importer: Importer, tensor: Tensor) -> Operand:
    x = importer.value(tensor.inputs[0])
    zero_point = x.quantization.zero_point if x.quantization else 0
    scale = x.quantization.scale if x.quantization else 1
    low, high = ((float(tensor.attributes[bound]) - zero_point) * scale for bound in ("min_val", "max_val"))
    return importer.add(ops.Clip(low=low, high=high), x)


@converts("CAST")
def cast(importer: Importer, tensor: Tensor) -> Operand:
    (x,) = importer.values(tensor)
    if x.dtype.kind == "f" and tensor.dtype.kind == "i":
        # TOSA rounds and saturates. The largest int32 is no float32.
        x, bounds = importer.add(ops.Round(), x), np.iinfo(tensor.dtype)
        x = x if tensor.dtype == INT8 else importer.cast(x, FLOAT64)
        x = importer.add(ops.Clip(low=bounds.min, high=bounds.max), x)
    return importer.cast(x, tensor.dtype)
