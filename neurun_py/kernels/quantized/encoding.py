"""How kernels see 8-bit operands.

Every one is read and written as uint8. An int8 value has its top bit flipped on the way, which adds 128 to it and to
its zero point, so one compiled kernel serves both types in any mix. Kernels that take int16 too see it as uint16 in
the same way.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py import semantics
from neurun_py.contract import WeightStore, buffer
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.graph import is_bytes
from neurun_py.ir.symbolic import OpenTable
from neurun_py.ir.tensor import INT16, UINT8
from neurun_py.kernels.movement.copy import retyped
from neurun_py.simd import Pointer, Vector, aligned, convert, join, load, maximum, minimum, parameters, take
from neurun_py.simd.integer import STRAIGHT, narrow


def flip_of(operand: Operand) -> int:
    return 0 if operand.dtype.kind != "i" else 1 << 15 if operand.dtype == INT16 else 128


def zero_of(operand: Operand) -> int:
    """The zero point after the flip."""
    return (operand.quantization.zero_point if operand.quantization else 0) + flip_of(operand)


def stored_bounds(operand: Operand, clamp: ops.Clamp) -> tuple[int, int]:
    """A fused activation's bounds within the operand's type, which counts as 8 bits unless it is int16."""
    least = -flip_of(operand)
    low, high = (int(min(max(bound, least), least + (0xFFFF if operand.dtype == INT16 else 0xFF))) for bound in clamp)
    return low, high


def bounds_of(operand: Operand, clamp: ops.Clamp) -> tuple[int, int]:
    """A fused activation's bounds after the flip."""
    low, high = stored_bounds(operand, clamp)
    return low + flip_of(operand), high + flip_of(operand)


def every_value(operand: Operand) -> np.ndarray:
    """The 256 values of an operand's type, from the least up: in the order of their flipped bytes."""
    return (np.arange(256) - flip_of(operand)).astype(operand.dtype)


def bytes_of(operand: Operand, weights: WeightStore, offset: int = 0) -> Pointer:
    """Any operand as a pointer to uint8. Only one in the arena takes an offset."""
    if operand.constant:
        return weights.packed("as bytes", lambda data: np.ascontiguousarray(data).view(UINT8), operand)
    return buffer(operand, offset * operand.dtype.itemsize, UINT8)


def unsigned_of(operand: Operand, weights: WeightStore) -> Pointer:
    """An operand as a pointer to unsigned integers of its own size."""
    return retyped(weights.address(operand), np.dtype(f"u{operand.dtype.itemsize}"))


def table_of(values: Any, dtype: Any = np.int64) -> Pointer:
    """An open table must have that type already."""
    if isinstance(values, OpenTable):
        assert values.dtype == dtype
        return values
    return aligned(np.asarray(values).astype(dtype))


def needs_bytes(node: Node, operands: Sequence[Operand] | None = None) -> str | None:
    """The refusal of a rule for quantised operands of 8 bits, with one scale each."""
    operands = operands or (*node.inputs, *node.outputs)
    for operand in operands:
        if not is_bytes(operand):
            return f"it has no {node.op.name} on {operand.dtype}"
    if not any(operand.quantization for operand in operands) and not getattr(node.op, "rescale", None):
        return f"it has no {node.op.name} on plain {operands[0].dtype}"
    if any(operand.quantization and operand.quantization.axis is not None for operand in operands):
        return "it takes no activations that are quantised per channel"
    return None


def defined_on_bytes(node: Node) -> str | None:
    return needs_bytes(node) or semantics.refusal(node)


def defined_on_int16(node: Node) -> str | None:
    """The refusal of a rule for quantised operands of int16, with one scale each."""
    operands = (*node.inputs, *node.outputs)
    if other := next((x for x in operands if x.dtype != INT16), None):
        return f"it has no {node.op.name} on {other.dtype}"
    is_quantized = any(x.quantization for x in operands)
    return semantics.refusal(node) if is_quantized else f"it has no {node.op.name} on plain int16"


def defined_on_narrow(node: Node) -> str | None:
    return defined_on_int16(node) if node.output.dtype == INT16 else defined_on_bytes(node)


@parameters
class ByteInput:
    data: Pointer
    flip: int
    zero: int

    def read(self, offset: Any, lanes: int) -> Vector:
        return load(self.data + offset, lanes) ^ self.flip

    def value(self, offset: Any) -> Any:
        """One flipped byte, as int64."""
        return convert(self.data[offset], np.int64) ^ self.flip


def source_of(operand: Operand, weights: WeightStore) -> ByteInput:
    return ByteInput(data=unsigned_of(operand, weights), flip=flip_of(operand), zero=zero_of(operand))


@parameters
class Encoder:
    """Adds the zero point to rescaled values, clamps them and narrows them to the stored bytes."""

    zero: int
    low: int
    high: int
    flip: int

    def encode(self, steps: Sequence[Vector], order: Sequence[int] = STRAIGHT) -> list[Vector]:
        """Each four vectors of int32 give one of bytes."""
        return [self.clamp(values) for values in narrow(steps, self.zero, order)]

    def encode_as(self, steps: Sequence[Vector], dtype: np.dtype) -> Vector:
        """Up to a register of uint8 or uint16."""
        if dtype == UINT8:
            return take(self.encode(steps)[0], 0, sum(vector.lanes for vector in steps))
        return convert(self.clamp(join(steps) + self.zero), dtype)

    def clamp(self, flipped: Vector) -> Vector:
        return minimum(maximum(flipped, self.low), self.high) ^ self.flip


def encoder_of(operand: Operand, clamp: ops.Clamp = ops.NO_CLAMP, zero: int | None = None) -> Encoder:
    low, high = bounds_of(operand, clamp)
    return Encoder(zero=zero_of(operand) if zero is None else zero, low=low, high=high, flip=flip_of(operand))
