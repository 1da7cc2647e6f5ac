"""`placement: auto`: the placements with the least total cost of kernels and permutes.

Each node is a variable, and its labels are its possible placements. The model's own Transposes are not variables:
a value pays for each order in which it is needed, so a permute that cancels against one of them costs nothing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from neurun_py.contract import Backend
from neurun_py.ir import HOST, Graph, Layout, Node, Operand, Placement, TensorType, ops
from neurun_py.ir.layout import NHWC_TO_NCHW
from neurun_py.ir.symbolic import clamped, typical
from neurun_py.lowering.candidates import Candidates
from neurun_py.lowering.costs import CostModel
from neurun_py.lowering.solver import Penalty, solve
from neurun_py.lowering.support import Support
from neurun_py.passes.fold_permutes import flattens_into_weights, fold_permute_into_weights
from neurun_py.passes.move_permute_up import move_permute_up
from neurun_py.passes.permutation_insertion import CALLER, Side
from neurun_py.passes.values import Order, Value, Values, only_reorders, order_of
from neurun_py.passes.views import backend_of

# Costs are whole numbers. Their lowest digits only break ties, in favour of the backend that is listed first.
_UNITS_PER_PICOSECOND = 1 << 24


def place_optimally(graph: Graph, candidates: dict[Node, Candidates], support: Support, costs: CostModel) -> bool:
    """Place every node. False where the search ran out of time and settled for the best that it had found."""
    problem = _Problem(graph, candidates, support, costs)
    labels, is_optimal = solve(problem.own_costs, problem.penalties())
    for node, found in candidates.items():
        if node in problem.views:
            nearby = (backend_of(node.inputs[0].producer), *found.backends)
            side = Side(next(backend for backend in nearby if backend in found.backends), Layout.NHWC)
            reason = found.reason if len(found.backends) == 1 else "auto: it follows its input"
        else:
            side = problem.sides[node][labels[problem.variables[node]] if node in problem.variables else 0]
            reason = found.reason if len(found.backends) == 1 else _reason(side.backend, problem.seconds[node])
        node.placement = Placement(*side, reason, found.refusals)
    return is_optimal


def _reason(chosen: str, seconds: dict[str, float]) -> str:
    estimates = ", ".join([f"{_microseconds(value)} us on {backend}" for backend, value in seconds.items()])
    if seconds[chosen] <= min(seconds.values()):
        return f"auto: none is faster ({estimates})"
    return f"auto: cheapest with its neighbours and their permutes (alone, {estimates})"


def _microseconds(seconds: float) -> str:
    return f"{float(f'{seconds * 1e6:.3g}'):.10g}"  # three digits, and no exponent


def _units(seconds: float) -> int:
    return _picoseconds(seconds) * _UNITS_PER_PICOSECOND


def _picoseconds(seconds: float) -> int:
    return clamped(typical(seconds) * 1e12 + 0.5, 0)


class _Problem:
    def __init__(self, graph: Graph, candidates: dict[Node, Candidates], support: Support, costs: CostModel) -> None:
        self._graph = graph
        self._support = support
        self._costs = costs
        names = dict.fromkeys([backend for found in candidates.values() for backend in found.backends])
        self._memories = {CALLER.backend: HOST, **{backend: support.memory_of(backend) for backend in names}}
        self._permutes_move = support.config.enabled(move_permute_up.name)
        self._folds_permutes = self._permutes_move and support.config.enabled(fold_permute_into_weights.name)
        self.views = {node for node, found in candidates.items() if self._may_cancel(node, found)}
        self._values = Values(self.views)
        self.sides = {node: self._sides(node, found) for node, found in candidates.items() if node not in self.views}
        self.variables = {node: index for index, node in enumerate(n for n in self.sides if len(self.sides[n]) > 1)}
        self.seconds = {node: self._kernel_seconds(node, candidates[node]) for node in self.sides}
        self.own_costs = [
            [
                _units(self.seconds[node][backend]) + candidates[node].backends.index(backend)
                for backend, _ in self.sides[node]
            ]
            for node in self.variables
        ]

    def _may_cancel(self, node: Node, found: Candidates) -> bool:
        return self._permutes_move and only_reorders(node) and all(self._memories[b] == HOST for b in found.backends)

    def _sides(self, node: Node, found: Candidates) -> list[Side]:
        """Its possible placements. NHWC backends come first, which lets a minimum cut solve the usual case."""
        support, (first, *others) = self._support, found.backends
        is_turnable = self._permutes_move and not isinstance(node.op, ops.Spatial) and self._memories[first] == HOST
        if not others and is_turnable and support.can_be_planar(first, node):
            return [Side(first, Layout.NHWC), Side(first, Layout.NCHW)]
        backends = sorted(found.backends, key=lambda backend: support.backends[backend].layouts[0] is Layout.NCHW)
        return [Side(backend, support.layout(backend, node)) for backend in backends]

    def _kernel_seconds(self, node: Node, found: Candidates) -> dict[str, float]:
        def estimate(backend: Backend) -> float:
            seconds = typical(self._costs.kernel(node, backend))
            if not 0 <= seconds < math.inf:
                raise ValueError(f"its cost is {seconds} seconds")
            return _picoseconds(seconds) / 1e12

        return {backend: self._support.ask(backend, node, estimate) for backend in found.backends}

    def penalties(self) -> list[Penalty]:
        return [*self._absorptions(), *self._permutes(), *self._copies()]

    def _penalty(self, weight: int, triggers: dict[Node, set[int]]) -> list[Penalty]:
        """The penalty, unless it is paid always or never."""
        if any(len(labels) == len(self.sides[node]) for node, labels in triggers.items()):
            return []
        variable = {self.variables[node]: labels for node, labels in triggers.items() if labels}
        return [Penalty(weight, variable)] if variable and weight else []

    def _absorptions(self) -> list[Penalty]:
        """A node that its producer absorbs earns its cost back: as a penalty, it pays again wherever it is not."""
        penalties = []
        for node, sides in self.sides.items():
            for side in sides:
                producer = self._absorber(node, side)
                if producer:
                    apart = {
                        each: {i for i, s in enumerate(self.sides[each]) if s != side} for each in (producer, node)
                    }
                    penalties += self._penalty(_units(self.seconds[node][side.backend]), apart)
        return penalties

    def _absorber(self, node: Node, side: Side) -> Node | None:
        """The latest producer that would take the node into its own step."""
        producers = [o.producer for o in node.inputs if o.producer and side in self.sides.get(o.producer, ())]
        for producer in sorted(producers, key=lambda each: -each.position):
            if self._support.ask(side.backend, node, partial(self._costs.absorbs, producer, node)):
                return producer
        return None

    def _permutes(self) -> list[Penalty]:
        """A value pays for each order in which it is made or needed."""
        turning = [node for node, sides in self.sides.items() if any(layout is Layout.NCHW for _, layout in sides)]
        values = dict.fromkeys([self._values[x] for n in turning for x in (*n.inputs, *n.outputs) if not x.constant])
        price = self._costs.permute
        return [penalty for v in values for penalty in self._penalties_on(v, self._orders, v.orders.__getitem__, price)]

    def _copies(self) -> list[Penalty]:
        """A value pays for each memory in which it is made or needed."""
        if set(self._memories.values()) == {HOST}:
            return []
        values = dict.fromkeys([self._values[x] for node in self.sides for x in (*node.inputs, *node.outputs)])
        return [
            penalty
            for value in values
            if not value.root.constant
            for penalty in self._penalties_on(
                value, lambda node, _, side: [self._memories[side.backend]], lambda _: HOST, self._costs.copy
            )
        ]

    def _penalties_on(
        self,
        value: Value,
        needs: Callable[[Node, Operand, Side], Sequence[Hashable]],
        caller_needs: Callable[[Operand], Hashable],
        price: Callable[[TensorType], float],
    ) -> list[Penalty]:
        root = value.root
        paid_anyway = {caller_needs(x) for x in value.orders if x.output_names or not x.producer}
        triggers: defaultdict[Hashable, dict[Node, set[int]]] = defaultdict(dict)
        for node, operand in [(root.producer, root), *value.uses] if root.producer else value.uses:
            for label, side in enumerate(self.sides[node]):
                for need in needs(node, operand, side):
                    triggers[need].setdefault(node, set()).add(label)
        weight = _units(price(root.type))
        return [
            penalty for need in triggers if need not in paid_anyway for penalty in self._penalty(weight, triggers[need])
        ]

    def _orders(self, node: Node, operand: Operand, side: Side) -> list[Order]:
        is_input = operand.producer is not node
        if is_input and self._folds_permutes and flattens_into_weights(node):
            return []
        written = self._values[operand].orders[operand]
        if side.layout is Layout.NHWC:
            return [written]
        planar = order_of(self._values.port(node, operand, 4).axes, NHWC_TO_NCHW)
        if not (is_input and isinstance(node.op, ops.Spatial)):
            return [planar]
        return [written if index else planar for index, each in enumerate(node.inputs) if each is operand]
