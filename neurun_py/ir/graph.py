"""Operands, nodes and the graph that holds them, before lowering and after."""

import heapq
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from neurun_py.errors import ModelError, printable
from neurun_py.executable.specs import Quantization
from neurun_py.ir.constant import Constant
from neurun_py.ir.layout import Layout
from neurun_py.ir.ops.base import InvalidOperation, Op
from neurun_py.ir.symbolic import Dim, Trace, settled
from neurun_py.ir.tensor import Shape, TensorType

HOST = "host"


@dataclass(frozen=True, slots=True)
class Source:
    """A node of the model file."""

    index: int
    name: str
    module: str = ""  # the path of the PyTorch module that it was exported from, as `encoder.layer.3.output`


@dataclass(frozen=True, slots=True)
class Pin:
    """A backend that the config demands for a node, and the key that demands it."""

    backend: str
    key: str


@dataclass(frozen=True, slots=True)
class Placement:
    backend: str
    layout: Layout
    reason: str = field(default="", compare=False)
    refusals: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # (backend, why not)


@dataclass(eq=False, slots=True, repr=False)
class Operand:
    index: int
    name: str
    type: TensorType
    constant: Constant | None = None
    producer: "Node | None" = None
    consumers: dict["Node", None] = field(default_factory=dict)  # an ordered set
    output_names: tuple[str, ...] = ()  # the model outputs that this operand is
    memory: str = HOST

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.type.quantization

    @property
    def data(self) -> np.ndarray:
        """A constant's value. A large one may be computed on each access: see `Constant`."""
        assert self.constant is not None, f"{self!r} is not constant"
        return self.constant.array()

    @property
    def sole_consumer(self) -> "Node | None":
        """The one node that needs this operand, where neither another node nor the caller does."""
        return next(iter(self.consumers)) if len(self.consumers) == 1 and not self.output_names else None

    def __repr__(self) -> str:
        return f"%{self.index}:{self.type}"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One use of an operation. Change `inputs` and `outputs` only through the graph."""

    op: Op
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    sources: tuple[Source, ...] = ()  # its own first, then those that it absorbed
    position: int = 0  # nodes run in this order as far as their operands allow
    implied: bool = False  # an importer's adapter around the file's node, such as a transpose; pins pass it by
    pin: Pin | None = None
    placement: Placement | None = None  # None before lowering, and on a PermuteNode
    precision: str = "f32"  # the narrowest arithmetic that the config allows for a float product

    @property
    def output(self) -> Operand:
        (output,) = self.outputs
        return output

    def __str__(self) -> str:
        return describe_node(self.op.name, self.sources)

    def __repr__(self) -> str:
        return f"{list(self.outputs)} = {self.op.name}{list(self.inputs)}"


def describe_node(operation: str, sources: Sequence[Source]) -> str:
    """How every message names a node: `node 12 (Conv2D "block1/conv")`."""
    if not sources:
        return f"an inserted {operation}"
    name = f' "{printable(sources[0].name)}"' if sources[0].name else ""
    module = f" in {printable(sources[0].module)}" if sources[0].module else ""
    return f"node {sources[0].index} ({printable(operation)}{name}{module})"


class Graph:
    """A DAG in which every edit takes constant time. The order of the nodes is worked out on demand."""

    def __init__(self, origin: str = "graph", first_free_index: int = 0) -> None:
        """`origin` names the file in errors. Indices below `first_free_index` are left for the file's tensors."""
        self.origin = origin
        self.inputs: dict[str, Operand] = {}
        self.outputs: dict[str, Operand] = {}
        self.folded: list[Source] = []  # nodes of the file that became constants or had no effect
        self.elsewhere: list[Source] = []  # those of the model's other stages
        # Outputs whose length depends on the data: the axis that is cut, and the output that says how long it is.
        self.counts: dict[str, tuple[int, str]] = {}
        self.trace: Trace | None = None  # where there are open dimensions
        self._nodes: dict[Node, None] = {}
        self._order: list[Node] | None = None
        self._indices = itertools.count(first_free_index)
        self._positions = itertools.count()

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    @property
    def nodes(self) -> list[Node]:
        """The nodes in running order: a snapshot, which later edits leave alone."""
        if self._order is None:
            self._order = self._sorted()
        return self._order

    def new_operand(self, type: TensorType, name: str = "", constant: Constant | None = None) -> Operand:
        return Operand(next(self._indices), name, type, constant)

    def add_input(self, name: str, type: TensorType) -> Operand:
        self.inputs[name] = self.new_operand(type, name)
        return self.inputs[name]

    def add_constant(self, array: np.ndarray, name: str = "", quantization: Quantization | None = None) -> Operand:
        array = np.asarray(array)
        return self.new_operand(TensorType(array.shape, array.dtype, quantization), name, Constant.of(array))

    def set_output(self, name: str, operand: Operand) -> None:
        if previous := self.outputs.get(name):
            previous.output_names = tuple(other for other in previous.output_names if other != name)
        self.outputs[name] = operand
        operand.output_names += (name,)

    def add(
        self,
        op: Op,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand | TensorType] | None = None,
        *,
        sources: Sequence[Source] = (),
        implied: bool = False,
        like: Node | None = None,
    ) -> Node:
        """Add a node. Its outputs are inferred, or new operands of the given types, or given operands.

        `like` is a node whose position, sources, pin, placement and precision the new one takes on.
        """
        sources = tuple(sources) or (like.sources if like else ())
        if outputs is None:
            try:
                outputs = op.result_types([operand.type for operand in inputs])
            except InvalidOperation as error:
                raise ModelError(f"{self.origin}: {describe_node(op.name, sources)}: {error}") from None
        results = tuple([out if isinstance(out, Operand) else self.new_operand(out) for out in outputs])
        if like:
            node = Node(op, tuple(inputs), results, sources, like.position, like.implied, like.pin, like.placement)
            node.precision = like.precision
        else:
            node = Node(op, tuple(inputs), results, sources, next(self._positions), implied)
        for operand in node.inputs:
            operand.consumers[node] = None
        for operand in results:
            operand.producer = node
        self._nodes[node] = None
        self._order = None
        return node

    def remove(self, node: Node) -> None:
        """Take a node out. Its outputs keep their consumers, so that a new node can produce them instead."""
        del self._nodes[node]
        for operand in node.inputs:
            operand.consumers.pop(node, None)
        for operand in node.outputs:
            if operand.producer is node:
                operand.producer = None
        self._order = None

    def set_inputs(self, node: Node, inputs: Iterable[Operand]) -> None:
        inputs = tuple(inputs)
        for operand in node.inputs:
            operand.consumers.pop(node, None)
        node.inputs = inputs
        for operand in inputs:
            operand.consumers[node] = None
        self._order = None

    def replace_uses(self, old: Operand, new: Operand) -> None:
        """Make every consumer of `old`, and the caller, read `new`."""
        for node in list(old.consumers):
            self.set_inputs(node, [new if operand is old else operand for operand in node.inputs])
        for name in old.output_names:
            self.set_output(name, new)

    def settle(self) -> None:
        """Turn each open dimension that has been pinned into a plain int, and find typical sizes that fit all."""
        for node in self._nodes:
            node.op = settled(node.op)
        operands = [*self.inputs.values(), *[each for node in self._nodes for each in node.outputs]]
        for operand in operands:
            operand.type = operand.type.with_shape(settled(operand.shape))
        if self.trace:
            extents: list[Any] = [extent for operand in operands for extent in operand.shape]
            self.trace.enlarge_typical(dict.fromkeys([each.terms for each in extents if isinstance(each, Dim)]))

    def _sorted(self) -> list[Node]:
        waiting = {node: len({o.producer for o in node.inputs if o.producer}) for node in self._nodes}
        serial = {node: number for number, node in enumerate(self._nodes)}
        ready = [(node.position, serial[node], node) for node, count in waiting.items() if not count]
        heapq.heapify(ready)
        order = []
        while ready:
            node = heapq.heappop(ready)[2]
            order.append(node)
            for consumer in {c for operand in node.outputs for c in operand.consumers}:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    heapq.heappush(ready, (consumer.position, serial[consumer], consumer))
        if len(order) < len(waiting):
            stuck = next(node for node, count in waiting.items() if count)
            raise ModelError(f"{self.origin}: {stuck}: it depends on a cycle")
        return order


def is_bytes(operand: Operand) -> bool:
    return operand.dtype.kind in "iu" and operand.dtype.itemsize == 1
