"""Copies of nodes with a number in place of each open dimension."""

from collections.abc import Iterable

from neurun_py.ir.graph import Graph, Node, Operand
from neurun_py.ir.symbolic import Dim, ValueOf, is_open, substituted


def has_open_sizes(node: Node) -> bool:
    return is_open((node.op, *(operand.shape for operand in (*node.inputs, *node.outputs))))


class FixedCopy:
    def __init__(self, nodes: Iterable[Node], value_of: ValueOf, origin: str = "graph") -> None:
        self._value_of = value_of
        self.graph = Graph(origin)
        self.operands: dict[Operand, Operand] = {}
        self.nodes: dict[Node, Node] = {}
        for node in nodes:
            inputs, outputs = ([self.operand(each) for each in side] for side in (node.inputs, node.outputs))
            self.nodes[node] = self.graph.add(substituted(node.op, value_of), inputs, outputs, like=node)

    @classmethod
    def of(cls, graph: Graph, value_of: ValueOf) -> "FixedCopy":
        copy = cls(graph.nodes, value_of, graph.origin)
        copy.graph.inputs = {name: copy.operand(each) for name, each in graph.inputs.items()}
        copy.graph.outputs = {name: copy.operand(each) for name, each in graph.outputs.items()}
        copy.graph.folded, copy.graph.counts = graph.folded, graph.counts
        return copy

    def operand(self, x: Operand) -> Operand:
        if x not in self.operands:
            fixed, shape = x.type, x.type.shape
            if Dim in map(type, shape):  # `substituted` takes twice as long, and a plug-in needs copies for each shape
                fixed = fixed.with_shape(tuple([self._value_of(n) if isinstance(n, Dim) else n for n in shape]))
            self.operands[x] = Operand(x.index, x.name, fixed, x.constant, output_names=x.output_names, memory=x.memory)
        return self.operands[x]
