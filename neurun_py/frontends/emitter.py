"""Adds operations to a graph on behalf of one node of a file, whatever its format."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neurun_py.frontends.known import KnownValues
from neurun_py.ir import Constant, Graph, Operand, Permutation, Shape, Source, TensorType, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.layout import identity
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import FLOAT32, FLOAT64, INT64
from neurun_py.semantics.folding import check_possible


@dataclass(eq=False, slots=True)
class Emitter:
    """Whatever has only constant inputs is folded, so a converter need not tell the two cases apart."""

    graph: Graph
    known: KnownValues
    sources: Sequence[Source]

    def emit_all(
        self, op: ops.Op, inputs: Sequence[Operand], types: Sequence[TensorType] = (), implied: bool = False
    ) -> Sequence[Operand]:
        """Add an operation. `types` are those of its outputs, where they differ from the inferred in quantisation."""
        inferred = op.result_types([operand.type for operand in inputs])
        types = [check_possible(result) for result in types or inferred]
        folded = self.known.folded(op, inputs, types, self.sources)
        return folded or self.graph.add(op, inputs, types, sources=self.sources, implied=implied).outputs

    def emit(self, op: ops.Op, *inputs: Operand | float, implied: bool = False) -> Operand:
        """Add an operation with one output. A number takes the type of the last operand."""
        dtype = next(x.dtype for x in reversed(inputs) if isinstance(x, Operand))
        operands = [x if isinstance(x, Operand) else self.constant(x, dtype) for x in inputs]
        return self.emit_all(op, operands, implied=implied)[0]

    def constant(self, value: Any, dtype: np.dtype = INT64) -> Operand:
        """Numbers as an operand. Where some are open, it is no constant."""
        return self.known.operand(value, dtype, self.sources)

    def computed(self, recipe: str, compute: Callable[[], np.ndarray], shape: Shape, dtype: np.dtype) -> Operand:
        """A constant that may be large. Equal recipes must compute equal values."""
        result = check_possible(TensorType(tuple(map(int, shape)), dtype))
        constant = Constant.derive(f"{recipe} {result}", lambda: compute().astype(dtype, copy=False), (), result.nbytes)
        return self.graph.new_operand(result, "", constant)

    def full(self, shape: Shape, value: float, dtype: np.dtype) -> Operand:
        if is_open(shape):
            return self.expand(self.full((), value, dtype), shape)
        return self.computed(f"full {value}", lambda: np.full(shape, value, dtype), shape, dtype)

    def positions(self, shape: Shape, axis: int, dtype: np.dtype = INT64) -> Operand:
        """0, 1, 2 and so on along `axis`, to broadcast against `shape`."""
        (indices,) = self.emit_all(ops.Range(start=0, step=1, count=shape[axis], dtype=dtype), [])
        return self.along(indices, axis, len(shape))

    def reshape(self, x: Operand, shape: Sequence[int], implied: bool = True) -> Operand:
        shape = tuple(shape)
        return x if shape == x.shape else self.emit_all(ops.Reshape(shape=shape), [x], implied=implied)[0]

    def along(self, vector: Operand, axis: int, rank: int) -> Operand:
        """A vector, shaped to broadcast along one axis."""
        return self.reshape(vector, [vector.type.size if index == axis else 1 for index in range(rank)])

    def around(self, x: Operand, axis: int) -> Operand:
        """`x` as an NHWC image of width 1, whose height is `axis`."""
        return self.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], 1, math.prod(x.shape[axis + 1 :])))

    def transpose(self, x: Operand, permutation: Permutation, implied: bool = True) -> Operand:
        if permutation == identity(len(x.shape)):
            return x
        return self.emit_all(ops.Transpose(permutation=permutation), [x], implied=implied)[0]

    def cast(self, x: Operand, dtype: np.dtype) -> Operand:
        return x if x.dtype == dtype else self.emit(ops.Cast(dtype=dtype), x)

    def floating(self, x: Operand) -> Operand:
        """Integers as floats that hold them exactly, as far as any can."""
        return x if x.dtype.kind == "f" else self.cast(x, FLOAT32 if x.dtype.itemsize < 4 else FLOAT64)

    def saturated(self, x: Operand, dtype: np.dtype) -> Operand:
        """Whole floats as integers, the nearest that the type has."""
        require(dtype.kind in "iu", f"it cannot give {dtype}")
        return self.cast(self.emit(ops.Clip(low=np.iinfo(dtype).min, high=np.iinfo(dtype).max), x), dtype)

    def retyped(self, x: Operand, result: TensorType) -> Operand:
        """The same stored values, under another quantisation or none."""
        if x.type == result:
            return x
        if x.constant:
            return self.graph.new_operand(result, x.name, x.constant)
        return self.emit_all(ops.Cast(dtype=x.dtype), [x], [result], implied=True)[0]

    def expand(self, x: Operand, shape: Shape) -> Operand:
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        return x if x.shape == shape else self.emit(ops.Expand(shape=shape), x)

    def concat(self, parts: Sequence[Operand], axis: int) -> Operand:
        parts = [part for part in parts if part.type.size] or parts
        return parts[0] if len(parts) == 1 else self.emit_all(ops.Concat(axis=axis), parts)[0]

    def stack(self, parts: Sequence[Operand], axis: int = 0) -> Operand:
        return self.concat([self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)

    def slice(self, x: Operand, spans: Mapping[int, Span | range]) -> Operand:
        """The elements whose index along each of the given axes is in its span."""
        kept = whole = [Span(0, extent) for extent in x.shape]
        for axis, span in spans.items():
            span = Span(span.start, len(span), span.step) if isinstance(span, range) else span
            span = Span(span.start if span.size else 0, span.size, span.step if span.size > 1 else 1)
            kept = [*kept[:axis], span, *kept[axis + 1 :]]
        if kept == whole:
            return x
        starts, sizes, steps = zip(*kept, strict=True)
        return self.emit(ops.Slice(starts=starts, sizes=sizes, steps=steps), x)

    def pick(self, x: Operand, axis: int, index: int) -> Operand:
        """One index of an axis, without that axis."""
        return self.reshape(self.slice(x, {axis: Span(index, 1)}), x.shape[:axis] + x.shape[axis + 1 :])
