"""The 8-bit softmax, in the fixed-point arithmetic of its definition."""

from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import INT8, INT32
from neurun_py.semantics.quantized.fixed_point import constant
from neurun_py.semantics.quantized.softmax import SUM_BITS, exponentials
from neurun_py.tosa import operators as tosa
from neurun_py.tosa.graph import Tensor
from neurun_py.tosa.mapping.rescale import ONE, scale_by
from neurun_py.tosa.mapping.table import maps
from neurun_py.tosa.operators import Value, add, binary, sub


def _high_product(lhs: Value, rhs: Value) -> Tensor:
    return tosa.mul(lhs, rhs, shift=31)


def _shift_right(x: Tensor, amount: Value, *, round: bool) -> Tensor:
    return binary("ARITHMETIC_RIGHT_SHIFT", x, amount, round=round)


def _inverse(half: Tensor) -> Tensor:
    """`1 / (2 * half)` in Q0, for `half` from 0.5 to 1, by three steps of Newton's method in Q2."""
    estimate = add(_high_product(half, constant(-32 / 17, 2)), constant(48 / 17, 2))
    for _ in range(3):
        error = sub(constant(1, 2), _high_product(half, estimate))
        estimate = add(estimate, tosa.mul(_high_product(estimate, error), 4))
    return add(binary("MINIMUM", estimate, ONE), binary("MINIMUM", estimate, ONE - 1))  # doubled, and saturated


@maps(ops.Softmax, operands="quantized")
def softmax(op: ops.Softmax, node: Node, x: Tensor) -> Tensor:
    wide = tosa.cast(x, INT32)
    distances = sub(tosa.reduce("REDUCE_MAX", wide, [op.axis]), wide)
    weights = tosa.take(tosa.constant(exponentials(node), INT32), distances, 0)
    total = tosa.reduce("REDUCE_SUM", _shift_right(weights, SUM_BITS, round=True), [op.axis])
    zeros = tosa.unary("CLZ", total)
    shares = _high_product(weights, _inverse(binary("LOGICAL_LEFT_SHIFT", total, sub(zeros, 1))))
    # The whole shift, SUM_BITS + 23 - zeros, can pass the 31 that TOSA allows at once.
    shares = _shift_right(_shift_right(shares, SUM_BITS - 8, round=False), sub(31, zeros), round=True)
    return scale_by(shares, [ONE], [30], INT8, (0, -128))
