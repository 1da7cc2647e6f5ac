"""How operands are stored in TOSA, whose integers are all signed: uint8 becomes int8, less 128."""

import numpy as np

from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.tensor import BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, INT64, UINT8
from neurun_py.tosa import operators as tosa
from neurun_py.tosa.graph import Tensor

_DTYPES = {BOOL: BOOL, INT8: INT8, UINT8: INT8, INT16: INT16, INT32: INT32, FLOAT16: FLOAT16, FLOAT32: FLOAT32}


def dtype_of(operand: Operand) -> np.dtype:
    tosa.require(operand.dtype in _DTYPES, f"the TOSA mapping does not take {operand.dtype}")
    tosa.require(not (operand.quantization and operand.dtype == INT16), "the TOSA mapping takes no quantised int16")
    return _DTYPES[operand.dtype]


def offset(operand: Operand) -> int:
    """What a stored value gains on its way into TOSA."""
    return -128 if operand.dtype == UINT8 else 0


def signed(array: np.ndarray) -> np.ndarray:
    return (array ^ np.uint8(128)).view(INT8) if array.dtype == UINT8 else array


def tensor_for(operand: Operand) -> Tensor:
    """A constant, or else an input."""
    if (
        operand.constant
        and operand.dtype == INT64
        and np.array_equal(narrow := operand.data.astype(INT32), operand.data)
    ):
        return tosa.checked(tosa.constant(narrow))  # indices, most often
    dtype = dtype_of(operand)
    data = np.asarray(signed(operand.data)) if operand.constant else None
    return tosa.checked(Tensor(operand.shape, dtype, data=data, name=operand.name))


def zero_point(operand: Operand) -> int:
    zero_points = set(operand.quantization.zero_points) if operand.quantization else {0}
    tosa.require(len(zero_points) == 1, "TOSA takes one zero point a tensor")
    return zero_points.pop() + offset(operand)


def zero_point_tensor(operand: Operand) -> Tensor:
    return tosa.constant([zero_point(operand)], dtype_of(operand))


def clamp(x: Tensor, bounds: ops.Clamp, operand: Operand) -> Tensor:
    """Bounds in the operand's stored values."""
    return tosa.clamp(x, bounds[0] + offset(operand), bounds[1] + offset(operand))


def widened(x: Tensor, operand: Operand) -> Tensor:
    """The operand's own stored values, as int32."""
    wide = tosa.cast(x, INT32)
    return tosa.sub(wide, offset(operand)) if offset(operand) else wide


def require_computable(node: Node) -> None:
    """Plain arithmetic in TOSA is 32 bits wide, so it cannot wrap as narrow integers do."""
    dtype = node.inputs[0].dtype
    tosa.require(dtype in (BOOL, INT32, FLOAT32), f"TOSA has no {node.op.name} of plain {dtype}")
