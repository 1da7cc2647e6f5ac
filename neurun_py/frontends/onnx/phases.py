"""The phase of a spectrum, which PyTorch writes out because ONNX has no atan2.

    Where(re < 0, Where(im > 0, a + pi, a - pi), a), with a = Atan(im / re)

That gives -pi where `im` is 0, as in the first and the last bin of a real signal, and NaN in a silent frame.
PyTorch gives +pi and 0, and the model has learnt those. The sign of such a 0 is within a transform's rounding, so there
the formula counts as atan2. On any other operands it means what it says.
"""

import math
from collections.abc import Container

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.ir import Operand, ops

TRANSFORMS = ("DFT", "STFT")
_ROUNDING = 2.0**-23  # an imaginary part below this share of the real one counts as 0
_MOVES = (ops.Cast, ops.Concat, ops.Gather, ops.Neg, ops.Reshape, ops.Slice, ops.Split, ops.Transpose, ops.Unpack)


def as_atan2(node: Builder, result: Operand, spectra: Container[Operand]) -> Operand:
    """The result of a Where, mended if it is the phase of one of the `spectra`."""
    if not (outer := _inputs(result, ops.Where)) or not (inner := _inputs(outer[1], ops.Where)):
        return result
    (is_left, _, angle), (is_up, above, below) = outer, inner
    if not (slope := _inputs(angle, ops.Atan)) or not (parts := _inputs(slope[0], ops.Div)):
        return result
    imaginary, real = parts
    is_formula = (
        _number_beside(real, is_left, ops.Less) == 0
        and _number_beside(imaginary, is_up, ops.Greater) == 0
        and math.isclose(_number_beside(angle, above, ops.Add), math.pi, rel_tol=1e-3)
        and math.isclose(_number_beside(angle, below, ops.Sub), math.pi, rel_tol=1e-3)
    )
    if not (is_formula and _is_part_of(imaginary, spectra)):
        return result
    noise = node.emit(ops.Mul(), node.emit(ops.Abs(), real), _ROUNDING)
    is_real = node.emit(ops.LessEqual(), node.emit(ops.Abs(), imaginary), noise)
    return node.emit(ops.Where(), is_real, node.emit(ops.Where(), is_left, above, 0), result)


def _inputs(operand: Operand, kind: type[ops.Op] | tuple[type[ops.Op], ...]) -> tuple[Operand, ...]:
    return operand.producer.inputs if operand.producer and isinstance(operand.producer.op, kind) else ()


def _number_beside(x: Operand, result: Operand, kind: type[ops.Op]) -> float:
    """`c`, where the result is `kind(x, c)` for a single constant. Otherwise NaN."""
    inputs = _inputs(result, kind)
    fits = inputs and inputs[0] is x and inputs[1].constant and inputs[1].type.size == 1
    return float(inputs[1].data.item()) if fits else math.nan


def _is_part_of(x: Operand, spectra: Container[Operand]) -> bool:
    """Whether `x` holds values of a spectrum, which may have been moved and scaled."""
    while x not in spectra:
        inputs = _inputs(x, (*_MOVES, ops.Mul, ops.Div))
        if not (variables := [each for each in inputs if not each.constant]):
            return False
        x = variables[0]
    return True
