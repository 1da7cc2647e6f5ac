"""The integer divisions that have no result. Every backend checks for them before it divides."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neurun_py.errors import InputError
from neurun_py.ir import Node, ops

NO_QUOTIENT = "it divides an integer by zero, or the least integer by -1"


class Faults(NamedTuple):
    zero: int  # the stored divisor that stands for 0
    least: int | None  # the dividend that overflows over -1. As in C, a remainder or a narrow integer has none

    def found(self, dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
        """Where a pair has no quotient. A kernel's vectors serve as arrays do."""
        by_zero = divisor == self.zero
        return by_zero if self.least is None else by_zero | ((dividend == self.least) & (divisor == -1))


def faults_of(node: Node) -> Faults | None:
    """None for a node that is no integer division, or whose constant divisor suits every dividend."""
    op = node.op
    if not isinstance(op, ops.Div | ops.FloorDiv | ops.Mod | ops.FloorMod) or node.inputs[1].dtype.kind not in "iu":
        return None
    divisor = node.inputs[1]
    zero = divisor.quantization.zero_points[0] if divisor.quantization and isinstance(op, ops.Div) else 0
    overflows = isinstance(op, ops.Div | ops.FloorDiv) and divisor.dtype.kind == "i" and divisor.dtype.itemsize >= 4
    faults = Faults(zero, int(np.iinfo(divisor.dtype).min) if overflows else None)
    if divisor.constant and not faults.found(np.array(faults.least or 0), divisor.data).any():
        return None
    return faults


def has_no_quotient(node: Node, inputs: Sequence[np.ndarray]) -> bool:
    faults = faults_of(node)
    return faults is not None and bool(np.broadcast(*inputs).size and faults.found(*inputs).any())


def require_quotient(node: Node, inputs: Sequence[np.ndarray]) -> None:
    if has_no_quotient(node, inputs):
        raise InputError(NO_QUOTIENT)
