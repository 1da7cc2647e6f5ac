"""What a converter works with: one node of the file, and the graph that it adds to."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neurun_py.errors import printable
from neurun_py.frontends.known import KnownValues, pinned
from neurun_py.frontends.onnx.file import FileGraph, FileNode
from neurun_py.frontends.onnx.scope import Scope
from neurun_py.frontends.stages import Counted, Value, Variables
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Constant, Graph, Operand, Permutation, Shape, TensorType, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.layout import identity
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import FLOAT32, FLOAT64, INT64
from neurun_py.semantics.folding import check_possible


@dataclass(eq=False, slots=True)
class Builder:
    """Whatever has only constant inputs is folded, so a converter need not tell the two cases apart."""

    graph: Graph
    known: KnownValues
    node: FileNode
    scope: Scope
    import_graph: Callable[[FileGraph, Sequence[Value], Scope], list[Value]]
    variables: Variables
    generator: str | None  # the variable that the node draws from, if it has a seed

    def inline(self, body: FileGraph, inputs: Sequence[Value]) -> list[Value]:
        """Import a branch or a loop's body, which may read the names around this node."""
        return self.import_graph(body, inputs, self.scope)

    def __getitem__(self, attribute: str) -> Any:
        if attribute not in self.node.attributes:
            raise InvalidOperation(f'it lacks the attribute "{attribute}"')
        return self.node.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.attributes.get(attribute, default)

    def choose(self, attribute: str, choices: dict[Any, Any], default: Any = None) -> Any:
        """What `choices` has for an attribute's value."""
        value = self.get(attribute, default)
        if value not in choices:
            raise Unsupported(f"{attribute} = {printable(str(value))} is not supported")
        return choices[value]

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    def emit_all(
        self, op: ops.Op, inputs: Sequence[Operand], types: Sequence[TensorType] = (), implied: bool = False
    ) -> Sequence[Operand]:
        """Add an operation. `types` are those of its outputs, where they differ from the inferred in quantisation."""
        inferred = op.result_types([operand.type for operand in inputs])
        types = [check_possible(result) for result in types or inferred]
        folded = self.known.folded(op, inputs, types, self.node.sources)
        return folded or self.graph.add(op, inputs, types, sources=self.node.sources, implied=implied).outputs

    def emit(self, op: ops.Op, *inputs: Operand | float, implied: bool = False) -> Operand:
        """Add an operation with one output. A number takes the type of the last operand."""
        dtype = next(x.dtype for x in reversed(inputs) if isinstance(x, Operand))
        operands = [x if isinstance(x, Operand) else self.constant(x, dtype) for x in inputs]
        return self.emit_all(op, operands, implied=implied)[0]

    def constant(self, value: Any, dtype: np.dtype = INT64) -> Operand:
        """Numbers as an operand. Where some are open, it is no constant."""
        return self.known.operand(value, dtype, self.node.sources)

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

    def value(self, x: Operand) -> np.ndarray:
        """A value that the plan must know. Where it comes from data, each value gets a plan of its own."""
        return pinned(self.known.of(x), x.dtype)

    def scalar(self, x: Operand) -> Any:
        self._require_one(x)
        return self.value(x).item()

    def number(self, x: Operand) -> Any:
        """As `scalar`, but it may be open."""
        self._require_one(x)
        return self.known.of(x).item()

    def _require_one(self, x: Operand) -> None:
        if x.type.size != 1:
            raise InvalidOperation(f"it needs one value, but has {x.type}")

    def integer(self, x: Operand) -> int:
        values = self.required_ints(x)
        require(len(values) == 1, f"it needs one integer, but has {len(values)}")
        return values[0]

    def sizes(self, x: Operand | None, attribute: str = "") -> list[int]:
        """Integers that may be open, which newer opsets give as an input, and older ones as an attribute."""
        if x is None:
            return list(self[attribute])
        if x.dtype.kind not in "iu":
            raise InvalidOperation(f"it needs integers, but has {x.type}")
        return self.known.of(x).reshape(-1).tolist()

    def required_ints(self, x: Operand | None, attribute: str = "") -> list[int]:
        """As `sizes`, but plain: for axes and other settings."""
        return list(map(int, self.sizes(x, attribute)))

    def ints(self, x: Operand | None, attribute: str = "") -> list[int] | None:
        return None if x is None and self.get(attribute) is None else self.required_ints(x, attribute)

    def counted(self, padded: Operand, axis: int, count: Operand) -> Operand | Counted:
        """The first `count` along an axis. Unless that is known, the stage ends here."""
        if count.constant:
            return self.slice(padded, {axis: Span(0, count.data.item())})
        return Counted(padded, axis, count)

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise InvalidOperation(f"axis {axis} is outside a rank of {rank}")
        return axis % rank

    def axes(self, axes: Sequence[int], rank: int) -> list[int]:
        result = [self.axis(axis, rank) for axis in axes]
        require(len(set(result)) == len(result), "it names an axis twice")
        return result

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
