"""Operations that are exactly one of numpy's: the rarer real functions and the bitwise ones."""

import numpy as np

from neurun_py.ir import ops
from neurun_py.semantics.registry import defines

_UFUNCS: dict[type[ops.Op], np.ufunc] = {
    ops.Tan: np.tan,
    ops.Asin: np.arcsin,
    ops.Acos: np.arccos,
    ops.Atan: np.arctan,
    ops.Atan2: np.arctan2,
    ops.Sinh: np.sinh,
    ops.Cosh: np.cosh,
    ops.Asinh: np.arcsinh,
    ops.Acosh: np.arccosh,
    ops.Atanh: np.arctanh,
    ops.Expm1: np.expm1,
    ops.Log1p: np.log1p,
    ops.BitwiseNot: np.invert,
    ops.BitwiseAnd: np.bitwise_and,
    ops.BitwiseOr: np.bitwise_or,
    ops.BitwiseXor: np.bitwise_xor,
    ops.ShiftLeft: np.left_shift,
    ops.ShiftRight: np.right_shift,
}


@defines(*_UFUNCS)
def ufunc(op: ops.Op, *inputs: np.ndarray) -> np.ndarray:
    return _UFUNCS[type(op)](*inputs)


@defines(ops.BitCast)
def bit_cast(op: ops.BitCast, x: np.ndarray) -> np.ndarray:
    return x.view(op.dtype)
