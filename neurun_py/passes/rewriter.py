"""The edits that rules make. Each keeps pins and sources, and tells the engine which nodes to look at again."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Protocol

from neurun_py.ir import Graph, Node, Operand, Pin, Placement, ops

# A step stands for at most this many nodes of the file, which keeps long chains of fusions linear in time.
MOST_SOURCES = 64
_QUANTIZERS = (ops.Quantize, ops.FakeQuant)


class BackendSupport(Protocol):
    """What rules may ask about the backends."""

    def type_pin(self, op: ops.Op) -> Pin | None: ...

    def takes(self, node: Node, instead_of: Node) -> bool:
        """Whether a new node's own backend takes it or, if it has none, one as fast as that of `instead_of` does."""

    def stays(self, node: Node, instead_of: Node) -> bool:
        """Whether the first backend that takes `instead_of`, which may be a device, takes the new node too."""

    def host_placement(self, node: Node, nearby: Iterable[str]) -> Placement:
        """A placement in host memory for a Reshape or Transpose that a pass has made after lowering."""


class Rewriter:
    def __init__(
        self,
        graph: Graph,
        support: BackendSupport,
        lowered: bool,
        enabled: Container[str],
        revisit: Callable[[Node], None],
    ) -> None:
        self.enabled = enabled  # the names of the passes that run
        self.graph = graph
        self.support = support
        self.lowered = lowered
        self._revisit = revisit
        self._quantizer_inputs = _quantizer_inputs(graph)

    def add(self, op: ops.Op, inputs: Sequence[Operand], outputs: Sequence[Operand] | None, like: Node) -> Node:
        node = self.graph.add(op, inputs, outputs, like=like)
        self._revisit(node)
        for operand in node.outputs:
            self._revisit_consumers(operand)
        return node

    def set_inputs(self, node: Node, inputs: Iterable[Operand], prune: bool = True) -> None:
        previous = node.inputs
        self.graph.set_inputs(node, inputs)
        self._revisit(node)
        self.prune(previous if prune else ())

    def bypass(self, node: Node, operand: Operand) -> None:
        """Drop a node whose result equals `operand`."""
        self.substitute(node.output, operand)
        self.prune(node.outputs)

    def substitute(self, old: Operand, new: Operand) -> None:
        self._revisit_consumers(old)
        self.graph.replace_uses(old, new)

    def replace(
        self,
        node: Node,
        op: ops.Op,
        inputs: Sequence[Operand],
        absorbed: Sequence[Node] = (),
        principal: Node | None = None,
        allow_slower: bool = False,
    ) -> bool:
        """Compute `node`'s outputs by one operation that also does the work of `absorbed`, further up.

        The new node stands for `principal`, by default `node`. It fails where pins differ or no backend would take it.
        """
        principal = principal or node
        members = list(dict.fromkeys((principal, *absorbed, node)))
        pins = [member.pin for member in members if member.pin]
        own = [member for member in members if not member.implied]
        sources = dict.fromkeys([source for member in own or members[:1] for source in member.sources])
        bound = {each.backend for each in (*pins, principal.placement) if each}
        if len(bound) > 1 or len(sources) > MOST_SOURCES:
            return False
        implied = not own
        pin = pins[0] if pins else None if implied else self.support.type_pin(op)
        position, placement = principal.position, principal.placement
        fused = Node(op, tuple(inputs), node.outputs, tuple(sources), position, implied, pin, placement)
        if not self.support.takes(fused, fused if allow_slower else principal):
            return False
        self.graph.remove(node)
        self.add(op, inputs, node.outputs, like=fused)
        self.prune(node.inputs)
        return True

    def prune(self, operands: Iterable[Operand]) -> None:
        """Remove the producers of these operands that nothing needs any more, and so on upward."""
        stack = list(operands)
        while stack:
            operand = stack.pop()
            producer = operand.producer
            if producer and is_dead(producer):
                self.graph.remove(producer)
                stack.extend(producer.inputs)
            elif operand.constant is None and len(operand.consumers) <= 2:
                # With fewer consumers, it may have become the inside of a pattern.
                self._revisit_consumers(operand)
                if producer:
                    self._revisit(producer)

    def may_round_differently(self, node: Node) -> bool:
        """Whether this node's float arithmetic may be regrouped. Before a quantiser, one bit can move a whole step."""
        output = node.output
        return output.dtype.kind == "f" and output not in self._quantizer_inputs

    def note_new_operand(self, operand: Operand, like: Operand) -> None:
        """Record that a new operand feeds a quantiser if `like` does, for `may_round_differently`."""
        if like in self._quantizer_inputs:
            self._quantizer_inputs.add(operand)

    def _revisit_consumers(self, operand: Operand) -> None:
        for consumer in operand.consumers:
            self._revisit(consumer)


def is_dead(node: Node) -> bool:
    return not any(operand.consumers or operand.output_names for operand in node.outputs)


def _quantizer_inputs(graph: Graph) -> set[Operand]:
    """All floats that flow into a quantiser."""
    stack = [node.inputs[0] for node in graph.nodes if isinstance(node.op, _QUANTIZERS)]
    found = set()
    while stack:
        operand = stack.pop()
        if operand not in found and operand.dtype.kind in "fc":
            found.add(operand)
            stack.extend(operand.producer.inputs if operand.producer else ())
    return found
