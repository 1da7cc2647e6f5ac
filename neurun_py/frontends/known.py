"""The values that an importer can know: constants, shapes, small inputs, and arithmetic on those.

Where they depend on open dimensions, they are object arrays of `Dim` and `Real`.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from neurun_py.errors import InputError
from neurun_py.frontends.elements import element, has_formula
from neurun_py.frontends.model import ValueNeeded
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Graph, Node, Operand, Source, TensorType, ops
from neurun_py.ir.symbolic import is_open, larger, settled, smaller
from neurun_py.semantics.folding import fold
from neurun_py.semantics.registry import evaluate, plain_definition, refusal

# Arithmetic is followed through tensors of up to this many elements, which is plenty for shapes and paddings.
LARGEST_FOLLOWED = 64
# Each element of an input that decides a shape is checked in each run.
LARGEST_BOUND_INPUT = 4096


class NotKnown(Exception):
    """A shape or a branch depends on data, so its node belongs to a later stage."""


def pinned(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Plain numbers. The plan then holds for these values alone."""
    if values.dtype != object:
        return values
    return np.array(list(map(float if dtype.kind == "f" else int, values.flat)), dtype).reshape(values.shape)


class KnownValues:
    def __init__(self, graph: Graph, inputs: Mapping[str, np.ndarray]) -> None:
        """`inputs` are those that are bound by value. They stay inputs, so nothing else is computed from them here."""
        self._graph = graph
        self._inputs = inputs
        self._values: dict[Operand, np.ndarray] = {}

    @property
    def has_bound_values(self) -> bool:
        return bool(self._inputs)

    def of(self, x: Operand) -> np.ndarray:
        if x.constant:
            return x.data
        nodes, roots = self._derivation(x)
        if missing := [root.name for root in roots if root.name not in self._inputs]:
            raise ValueNeeded(*missing)
        self._values.update((root, self._inputs[root.name]) for root in roots)
        for node in sorted(nodes, key=lambda node: node.position):
            self._values.update(zip(node.outputs, self._results(node), strict=True))
        return self._values[x]

    def operand(self, values: Any, dtype: np.dtype, sources: Sequence[Source]) -> Operand:
        """Numbers as a constant, or where some are open as the result of a `Sizes`."""
        if not (is_open(values) or getattr(values, "dtype", None) == np.dtype(object)):
            return self._graph.add_constant(np.asarray(values, dtype))
        array = np.array(values, object)
        op = ops.Sizes(values=settled(tuple(array.flat)), shape=array.shape, dtype=dtype)
        if not is_open(op.values):
            return self._graph.add_constant(np.array(op.values, dtype).reshape(op.shape))
        return self._graph.add(op, [], sources=sources).output

    def folded(
        self, op: ops.Op, inputs: Sequence[Operand], types: Sequence[TensorType], sources: Sequence[Source]
    ) -> list[Operand] | None:
        """The outputs of an operation, where constants and shapes alone decide them."""
        graph = self._graph
        if all(x.constant for x in inputs) or all(0 in result.shape for result in types):
            constants = fold(op, inputs, types)
            return constants and [graph.new_operand(t, "", c) for t, c in zip(types, constants, strict=True)]  # type: ignore[return-value]
        if not all(x.constant or (x.producer and isinstance(x.producer.op, ops.Sizes)) for x in inputs):
            return None
        node = Node(op, tuple(inputs), tuple(Operand(0, "", result) for result in types))
        if not _can_follow(node):
            return None
        try:
            results = self._results(node)
        except InputError:  # such as a division by zero, which the run that reaches the node raises
            return None
        return [self.operand(values, t.dtype, sources) for values, t in zip(results, types, strict=True)]

    def _derivation(self, x: Operand) -> tuple[set[Node], list[Operand]]:
        """The nodes and the inputs that give a value."""
        if x.producer is None and x not in self._values and int(x.type.size) > LARGEST_BOUND_INPUT:
            raise Unsupported(f"a shape or a setting of more than {LARGEST_BOUND_INPUT} values, which come from data")
        nodes: set[Node] = set()
        operands = [x]
        for operand in operands:
            node = operand.producer
            if node and node not in nodes and operand not in self._values:
                if not _can_follow(node):
                    raise NotKnown
                nodes.add(node)
                operands += node.inputs
        return nodes, [each for each in dict.fromkeys(operands) if not each.producer and not each.constant]

    def _results(self, node: Node) -> list[np.ndarray]:
        op = node.op
        if isinstance(op, ops.Sizes):
            return [np.array(op.values, object).reshape(op.shape)]
        inputs = [self.of(x) for x in node.inputs]
        if all(values.dtype != object for values in inputs):
            return evaluate(node, inputs)
        if isinstance(op, _MOVING):
            return _moved(node, inputs)
        if isinstance(op, ops.Reduction):
            combine = np.frompyfunc(_REDUCTIONS[type(op)], 2, 1)
            rows = np.moveaxis(inputs[0], op.axes, range(len(op.axes))).reshape(-1, node.output.type.size)
            return [combine.reduce(rows).reshape(node.output.shape)]
        columns = zip(*[values.astype(object).flat for values in np.broadcast_arrays(*inputs)], strict=True)
        return [np.array([element(node, values) for values in columns], object).reshape(node.output.shape)]


_INDEXING = (ops.Gather, ops.GatherElements, ops.GatherNd)
_MOVING = (
    *_INDEXING,
    *(ops.Concat, ops.Expand, ops.Pack, ops.Reshape, ops.Slice, ops.Split, ops.Tile, ops.Transpose, ops.Unpack),
)
_REDUCTIONS: dict[type[ops.Op], Callable[..., Any]] = {
    ops.ReduceSum: operator.add,
    ops.ReduceProd: operator.mul,
    ops.ReduceMax: larger,
    ops.ReduceMin: smaller,
}


def _can_follow(node: Node) -> bool:
    operands = (*node.inputs, *node.outputs)
    if any(is_open(x.shape) or x.type.size > LARGEST_FOLLOWED or x.quantization for x in operands):
        return False
    if isinstance(node.op, ops.Sizes):
        return True
    if is_open(node.op) or refusal(node) or any(x.dtype.kind == "c" for x in operands):
        return False
    if type(node.op) in _REDUCTIONS:
        return node.inputs[0].dtype.kind == "i" and node.inputs[0].type.size > 0
    return isinstance(node.op, _MOVING) or has_formula(node)


def _moved(node: Node, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run the operation on the places of the values, and then look those up."""
    count = 1 if isinstance(node.op, _INDEXING) else len(inputs)
    pool = np.concatenate([values.astype(object).ravel() for values in inputs[:count]])
    starts = itertools.accumulate([values.size for values in inputs], initial=0)
    places = [start + np.arange(x.size).reshape(x.shape) for start, x in zip(starts, inputs[:count], strict=False)]
    indices = [pinned(values, np.dtype(np.int64)) for values in inputs[count:]]
    results = plain_definition(node.op)(node.op, *places, *indices)
    return [pool[np.ravel(each)].reshape(np.shape(each)) for each in (results if type(results) is list else [results])]
