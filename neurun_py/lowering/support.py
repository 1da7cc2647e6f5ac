"""Which backends may take a node, and in which layout."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from neurun_py.backends.compiled import CompiledBackend
from neurun_py.backends.registry import BackendSet, blamed_on
from neurun_py.config import Config
from neurun_py.contract import Backend
from neurun_py.errors import UnsupportedError
from neurun_py.ir import HOST, Graph, Layout, Node, Operand, Pin, Placement, ops
from neurun_py.ir.layout import NHWC_TO_NCHW, identity
from neurun_py.ir.symbolic import Trace
from neurun_py.lowering.fixed_shapes import WithFixedShapes
from neurun_py.lowering.pins import type_pin
from neurun_py.passes.constants import expanded
from neurun_py.passes.permutation_insertion import needs_expanding

Answer = TypeVar("Answer")

DEFAULT_BACKENDS = ("cpu", "acl_like", "reference")


class Support:
    """The backends as a config allows them. It is the passes' `Target`."""

    def __init__(self, config: Config, backends: BackendSet, origin: str, trace: Trace | None = None) -> None:
        self.config = config
        self.backends = backends
        self.origin = origin
        self._trace = trace
        self.allowed = tuple(config.backends or DEFAULT_BACKENDS)

    def refusal(self, backend: str, node: Node) -> str | None:
        return self.ask(backend, node, lambda instance: instance.refusal(node))

    def ask(self, backend: str, node: Node, question: Callable[[Backend], Answer]) -> Answer:
        """Put a question about a node to a backend, which takes the blame for whatever it raises."""
        instance = self.backends[backend]
        if self._trace and not instance._takes_open_shapes:
            instance = WithFixedShapes(instance, self._trace)
        try:
            return question(instance)
        except Exception:
            with blamed_on(backend, f"failed on {node} of {self.origin}"):
                raise

    def is_last_resort(self, backend: str) -> bool:
        return self.backends[backend].last_resort

    def redundant_backends(self, graph: Graph) -> set[str]:
        """Those that no node is pinned to, and that would run this whole graph on the kernels of an earlier one."""
        kinds = {type(node.op) for node in graph.nodes}
        if any(issubclass(kind, ops.Spatial) for kind in kinds):
            return set()  # one rule may serve two layouts
        redundant, seen = set(), []
        for name in self.allowed:
            backend = self.backends[name]
            if isinstance(backend, CompiledBackend):
                rules = [rule for rule in backend.rules if any(issubclass(kind, rule.operations) for kind in kinds)]
                if rules in seen:
                    redundant.add(name)
                seen.append(rules)
        return redundant - {node.pin.backend for node in graph.nodes if node.pin}

    def memory_of(self, backend: str) -> str:
        return self.backends[backend].memory.name

    def layout(self, backend: str, node: Node) -> Layout:
        """The backend's preferred layout, unless the node needs the order as written."""
        preferred = self.backends[backend].layouts[0]
        if preferred is Layout.NHWC or self.can_be_planar(backend, node):
            return preferred
        return Layout.NHWC

    def can_be_planar(self, backend: str, node: Node) -> bool:
        """Whether insertion can turn the node to NCHW, given that the backend takes spatial operations so."""
        op = node.op
        if isinstance(op, ops.Spatial):
            return True
        if isinstance(op, ops.OrderSensitive) or max(len(operand.shape) for operand in node.inputs) != 4:
            return False
        if isinstance(op, ops.AxisBearing):
            result = op.result_permutation(NHWC_TO_NCHW)
            if len(result) < 4 and result != identity(len(result)):
                return False
        return not any(needs_expanding(x) and self.refusal(backend, _expansion(x)) for x in node.inputs)

    def type_pin(self, op: ops.Op) -> Pin | None:
        return type_pin(self.config, op)

    def takes(self, node: Node, instead_of: Node) -> bool:
        if bound := node.placement or node.pin:
            return self.refusal(bound.backend, node) is None
        for backend in self.allowed:
            if self.refusal(backend, node) is None:
                if not self.is_last_resort(backend):
                    return True
                return all(self.is_last_resort(other) or self.refusal(other, instead_of) for other in self.allowed)
        return False

    def stays(self, node: Node, instead_of: Node) -> bool:
        backends = [instead_of.pin.backend] if instead_of.pin else sorted(self.allowed, key=self.is_last_resort)
        first = next((backend for backend in backends if self.refusal(backend, instead_of) is None), None)
        return first is None or self.refusal(first, node) is None

    def host_placement(self, node: Node, nearby: Iterable[str]) -> Placement:
        named = sorted(dict.fromkeys([*nearby, *self.allowed]), key=self.is_last_resort)
        for backend in (*named, *DEFAULT_BACKENDS):
            if self.memory_of(backend) == HOST and self.refusal(backend, node) is None:
                return Placement(backend, Layout.NHWC, "made by a layout pass")
        raise UnsupportedError(f"{self.origin}: {node}: no backend in host memory takes it")


def _expansion(operand: Operand) -> Node:
    op = ops.Reshape(shape=expanded(operand.shape, 4))
    return Node(op, (operand,), (Operand(-1, "", op.infer(operand.type)),))
