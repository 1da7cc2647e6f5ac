"""The integers for which an operation has no result. Every backend checks for them first, as the peers do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neurun_py.errors import InputError
from neurun_py.ir import Node, ops

_PARTIAL = (ops.Div, ops.FloorDiv, ops.Mod, ops.FloorMod, ops.Sqrt, ops.Rsqrt)


class Faults(NamedTuple):
    """Of a division, or of the root of a quantised tensor."""

    zero: int  # the stored divisor or radicand that stands for 0
    least: int | None = None  # the dividend that overflows over -1. As in C, a remainder or a narrow integer has none
    is_root: bool = False

    @property
    def problem(self) -> str:
        if self.is_root:
            return "it takes the root of a negative quantised value"
        return "it divides an integer by zero, or the least integer by -1"

    def found(self, *inputs: np.ndarray) -> np.ndarray:
        """Where there is no result. A kernel's vectors serve as arrays do."""
        if self.is_root:
            return inputs[0] < self.zero
        dividend, divisor = inputs
        by_zero = divisor == self.zero
        return by_zero if self.least is None else by_zero | ((dividend == self.least) & (divisor == -1))


def faults_of(node: Node) -> Faults | None:
    """None where every input that the node can get has a result."""
    op = node.op
    if not isinstance(op, _PARTIAL) or node.inputs[-1].dtype.kind not in "iu":
        return None
    x = node.inputs[-1]
    zero, lowest = x.quantization.zero_points[0] if x.quantization else 0, int(np.iinfo(x.dtype).min)
    if isinstance(op, ops.Sqrt | ops.Rsqrt):
        return Faults(zero, is_root=True) if x.quantization and zero > lowest else None
    overflows = isinstance(op, ops.Div | ops.FloorDiv) and x.dtype.kind == "i" and x.dtype.itemsize >= 4
    # Only Div takes real values. The others work on stored ones.
    faults = Faults(zero if isinstance(op, ops.Div) else 0, lowest if overflows else None)
    return None if x.constant and not faults.found(np.array(lowest), x.data).any() else faults


def has_fault(node: Node, inputs: Sequence[np.ndarray]) -> bool:
    faults = faults_of(node)
    return faults is not None and all(x.size for x in inputs) and bool(faults.found(*inputs).any())


def require_result(node: Node, inputs: Sequence[np.ndarray]) -> None:
    if (faults := faults_of(node)) and has_fault(node, inputs):
        raise InputError(faults.problem)
