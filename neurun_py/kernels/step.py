"""A compiled step, and the store of packed weights that a session's plans share."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from neurun_py.ir import Operand
from neurun_py.simd.kernel import Buffer, Kernel, aligned


@dataclass(frozen=True)
class View:
    """`part` is the bytes of `whole` from `offset` on."""

    part: Operand
    whole: Operand
    offset: int = 0


@dataclass(frozen=True)
class CompiledStep:
    """Kernels that run one after another, each finished on all workers before the next begins."""

    kernels: Sequence[Kernel] = ()
    # Outputs that are parts of an input, which is not constant. Always honoured, so no kernel need write them.
    views: Sequence[View] = ()
    # Inputs that had best be produced inside an output, each with the kernel that copies it there otherwise.
    placements: Sequence[tuple[View, Kernel]] = ()
    # (output, input) of equal size, where the output may overwrite an input that nothing else needs.
    overwrites: Sequence[tuple[Operand, Operand]] = ()
    method: str = ""  # the algorithm, for the verbose LIR
    failure: str = ""  # what it means when a kernel returns a status other than 0


class WeightStore:
    """Arrays derived from constants, kept for as long as a plan holds on to them."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()

    def packed(self, recipe: Hashable, pack: Callable[..., np.ndarray], *constants: Operand) -> np.ndarray:
        """`pack(*arrays)`, contiguous and aligned. `recipe` names the packing and all else that it depends on."""
        key = (recipe, *[(operand.constant.key, operand.shape) for operand in constants if operand.constant])
        array = self._arrays.get(key)
        if array is None:
            array = self._arrays[key] = aligned(pack(*[operand.data for operand in constants]))
        return array

    def array(self, constant: Operand) -> np.ndarray:
        """A constant as it is written."""
        return self.packed("as written", np.asarray, constant)

    def address(self, operand: Operand) -> Buffer | np.ndarray:
        """Any operand as a kernel's pointer argument."""
        return self.array(operand) if operand.constant else buffer(operand)


def buffer(operand: Operand, offset: int = 0, dtype: np.dtype | None = None) -> Buffer:
    """A pointer to an operand in the arena, `offset` elements of `dtype` from its start."""
    dtype = operand.dtype if dtype is None else np.dtype(dtype)
    return Buffer(operand, dtype, offset * dtype.itemsize)
