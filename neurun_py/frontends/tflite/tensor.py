"""A tensor of the file: its type in the IR, and its value if it is a weight."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from circle_schema import circle

from neurun_py.errors import ModelError, printable
from neurun_py.frontends.tflite.sparse import Sparsity
from neurun_py.frontends.unsupported import advice_on
from neurun_py.ir import Constant, Quantization, Shape, TensorSpec, TensorType
from neurun_py.ir.arithmetic import ceil_div
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.tensor import UINT8
from neurun_py.ir.verifier import type_problem

_CIRCLE_TYPES = {code: name.lower() for name, code in vars(circle.TensorType.TensorType).items() if name.isupper()}
_TFLITE_TYPES = {code: name for code, name in _CIRCLE_TYPES.items() if code >= 0} | {
    18: "bfloat16",
    19: "int2",
    20: "uint4",
    21: "float8_e4m3fn",
    22: "float8_e5m2",
}
_WHOLE_TYPES = {"bool", "complex64", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# Weights of a few bits, lowest bits first, and the type that holds them once unpacked.
_PACKED_TYPES = {"int4": (4, "int8"), "uint4": (4, "uint8"), "int2": (2, "int8")}


def type_name(code: int, is_circle: bool) -> str:
    return (_CIRCLE_TYPES if is_circle else _TFLITE_TYPES).get(code, f"type {code}")


class Blocks(NamedTuple):
    """Quantisation in blocks along the last axis. The first two are indices of tensors, and are not checked yet."""

    scales: int
    zero_points: int
    size: int


@dataclass(frozen=True, eq=False)
class FileTensor:
    origin: str
    index: int
    name: str  # unique in its subgraph
    written_name: str
    shape: Shape
    shape_signature: Shape
    type_name: str
    stated_quantization: Quantization | None
    stored: np.ndarray  # a view of the file's bytes
    file: bytes
    sparsity: Sparsity | None
    is_variable: bool
    unknown_feature: str
    blocks: Blocks | None = None

    def __str__(self) -> str:
        return f'tensor {self.index} ("{printable(self.name)}")'

    @property
    def is_resource(self) -> bool:
        return self.type_name == "resource"

    @property
    def lack(self) -> str:
        """What we would need in order to hold this tensor, if anything."""
        if self.type_name in _WHOLE_TYPES or (self.type_name in _PACKED_TYPES and self.stored.size):
            return self.unknown_feature or ("block quantisation outside a layer's weights" if self.blocks else "")
        return f"tensors of {self.type_name}{advice_on(self.type_name)}"

    @cached_property
    def dtype(self) -> np.dtype:
        if self.type_name in _PACKED_TYPES:
            return np.dtype(_PACKED_TYPES[self.type_name][1])
        return np.dtype(self.type_name if self.type_name in _WHOLE_TYPES else object)

    @cached_property
    def quantization(self) -> Quantization | None:
        """The file's parameters, checked. Converters leave meaningless ones on floats."""
        stated = self.stated_quantization
        if not stated or self.dtype.kind not in "iu":
            return None
        scales, zero_points = stated.scales, stated.zero_points
        # A depthwise convolution's bias often carries the axis of its weights.
        axis = None if len(scales) == 1 else 0 if len(self.shape) == 1 else stated.axis
        quantization = Quantization(scales, zero_points * len(scales) if len(zero_points) == 1 else zero_points, axis)
        self._check(TensorType(self.shape, self.dtype, quantization))
        return quantization

    @cached_property
    def type(self) -> TensorType:
        """TFLite computes on 32 and 64 bits as on plain integers, so those carry no scale in the IR."""
        return self._check(TensorType(self.shape, self.dtype, self.quantization if self.dtype.itemsize < 4 else None))

    def holding(self, value: TensorType) -> TensorType:
        """Variables and subgraphs pass stored values on, which then take this tensor's scale, whatever theirs was."""
        is_scaled = value.dtype == self.dtype and self.dtype.kind in "iu"
        return replace(value, quantization=self.type.quantization) if is_scaled else value

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.shape, self.dtype, self.type.quantization)

    @property
    def open_spec(self) -> TensorSpec:
        """With the dimensions open for which `shape_signature` has a -1."""
        signature = self.shape_signature if len(self.shape_signature) == len(self.shape) else self.shape
        shape = tuple(None if stated == -1 else extent for stated, extent in zip(signature, self.shape, strict=True))
        return TensorSpec(self.name, shape, self.dtype, self.type.quantization)

    @cached_property
    def constant(self) -> Constant | None:
        """A weight's value. A variable, such as an LSTM's state, starts at zero: only int8 at its zero point."""
        tensor = self.type
        if not self.stored.size and not self.sparsity:
            if self.is_variable or not tensor.size:
                zero = tensor.quantization.zero_points[0] if tensor.quantization and tensor.dtype == np.int8 else 0
                return Constant.of(np.broadcast_to(np.array(zero, tensor.dtype), tensor.shape))
            return None
        try:
            return self._densified(self.sparsity) if self.sparsity else self._dense()
        except InvalidOperation as error:
            raise ModelError(f"{self.origin}: {self}: {error}") from None

    def part(self, shape: Shape, dtype: np.dtype) -> Constant:
        """The first of its stored bytes, as such an array."""
        array = self.stored[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
        return Constant.of(array)

    def _check(self, tensor: TensorType) -> TensorType:
        if problem := type_problem(tensor):
            raise ModelError(f"{self.origin}: {self}: {problem}")
        return tensor

    def _dense(self) -> Constant:
        tensor = self.type
        bits = _PACKED_TYPES[self.type_name][0] if self.type_name in _PACKED_TYPES else 8 * tensor.dtype.itemsize
        nbytes = ceil_div(tensor.size * bits, 8)
        require(self.stored.size >= nbytes, f"its data has {self.stored.size} bytes, but {tensor} needs {nbytes}")
        if bits >= 8 and tensor.dtype.kind != "b":
            return self.part(tensor.shape, tensor.dtype)
        stored = self.part((nbytes,), UINT8)
        if bits < 8:
            return Constant(os.urandom(16), lambda: _unpacked(stored.array(), bits, tensor))
        return Constant.of((stored.array() != 0).reshape(tensor.shape))

    def _densified(self, sparsity: Sparsity) -> Constant:
        tensor = self.type
        whole = self.type_name in _WHOLE_TYPES and self.stored.size % tensor.dtype.itemsize == 0
        require(whole, "its sparse data is not a whole number of values")
        count = self.stored.size // tensor.dtype.itemsize
        values, positions = self.part((count,), tensor.dtype), sparsity.positions(tensor.shape, count)

        def dense() -> np.ndarray:
            result = np.zeros(tensor.size, tensor.dtype)
            result[positions] = values.array()
            return result.reshape(tensor.shape)

        return Constant(os.urandom(16), dense)


def _unpacked(stored: np.ndarray, bits: int, tensor: TensorType) -> np.ndarray:
    at_top = stored[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return (at_top.view(tensor.dtype) >> (8 - bits)).ravel()[: tensor.size].reshape(tensor.shape)
