"""`placement: auto`: the placements with the least total cost of kernels and permutes.

Each node is a variable, and its labels are its possible placements. The model's own Transposes are not variables:
a value pays for each order in which it is needed, so a permute that cancels against one of them costs nothing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial

from neurun_py.backends.interface import Backend
from neurun_py.ir import HOST, Graph, Layout, Node, Operand, Placement, ops
from neurun_py.ir.layout import NHWC_TO_NCHW
from neurun_py.lowering.candidates import Candidates
from neurun_py.lowering.costs import CostModel
from neurun_py.lowering.solver import Toll, solve
from neurun_py.lowering.support import Support
from neurun_py.passes.fold_permutes import flattens_into_weights, fold_permute_into_weights
from neurun_py.passes.move_permute_up import move_permute_up
from neurun_py.passes.permutation_insertion import CALLER, Side
from neurun_py.passes.values import Order, Value, Values, only_reorders, order_of
from neurun_py.passes.views import backend_of

# Costs are whole numbers. Their lowest digits only break ties: first for fewer changes of backend, then by preference.
_UNITS_PER_PICOSECOND = 1 << 32
_CHANGE_OF_BACKEND = 1 << 8


def place_optimally(graph: Graph, candidates: dict[Node, Candidates], support: Support, costs: CostModel) -> bool:
    """Place every node. False where the search ran out of time and settled for the best that it had found."""
    problem = _Problem(graph, candidates, support, costs)
    labels, is_optimal = solve(problem.own_costs, problem.tolls())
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
    estimates = ", ".join([f"{value * 1e6:.3g} us on {backend}" for backend, value in seconds.items()])
    if seconds[chosen] <= min(seconds.values()):
        return f"auto: none is faster ({estimates})"
    return f"auto: cheapest with its neighbours and their permutes (alone, {estimates})"


def _units(seconds: float) -> int:
    return round(seconds * 1e12) * _UNITS_PER_PICOSECOND


class _Problem:
    def __init__(self, graph: Graph, candidates: dict[Node, Candidates], support: Support, costs: CostModel) -> None:
        self._graph = graph
        self._support = support
        self._costs = costs
        names = dict.fromkeys([backend for found in candidates.values() for backend in found.backends])
        self._memories = {CALLER.backend: HOST, **{backend: support.memory_of(backend) for backend in names}}
        self._permutes_move = support.config.enabled(move_permute_up.name)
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
            seconds = float(self._costs.kernel(node, backend))
            if not 0 <= seconds < math.inf:
                raise ValueError(f"its cost is {seconds} seconds")
            return seconds

        return {backend: self._support.ask(backend, node, estimate) for backend in found.backends}

    def tolls(self) -> list[Toll]:
        return [*self._absorptions(), *self._crossings()]

    def _toll(self, weight: int, triggers: dict[Node, set[int]]) -> list[Toll]:
        """The toll, unless it is paid always or never."""
        if any(len(labels) == len(self.sides[node]) for node, labels in triggers.items()):
            return []
        variable = {self.variables[node]: labels for node, labels in triggers.items() if labels}
        return [Toll(weight, variable)] if variable and weight else []

    def _absorptions(self) -> list[Toll]:
        """A node that its producer absorbs earns its cost back: as a toll, it pays again wherever it is not."""
        tolls = []
        for node, sides in self.sides.items():
            for side in sides:
                producer = self._absorber(node, side)
                if producer:
                    apart = {
                        each: {i for i, s in enumerate(self.sides[each]) if s != side} for each in (producer, node)
                    }
                    tolls += self._toll(_units(self.seconds[node][side.backend]), apart)
        return tolls

    def _absorber(self, node: Node, side: Side) -> Node | None:
        """The latest producer that would take the node into its own step."""
        producers = [o.producer for o in node.inputs if o.producer and side in self.sides.get(o.producer, ())]
        for producer in sorted(producers, key=lambda each: -each.position):
            if self._support.ask(side.backend, node, partial(self._costs.absorbs, producer, node)):
                return producer
        return None

    def _crossings(self) -> list[Toll]:
        """A value pays for each order and each memory in which it is made or needed."""
        triggers: defaultdict[tuple[Value, int, Hashable], defaultdict[Node, set[int]]]
        triggers = defaultdict(lambda: defaultdict(set))
        paid_anyway = set()
        for operand in (*self._graph.inputs.values(), *self._graph.outputs.values()):
            value = self._values[operand]
            paid_anyway |= {(value, *need) for need in self._needs(value.orders[operand], CALLER.backend)}
        folds = self._permutes_move and self._support.config.enabled(fold_permute_into_weights.name)
        for node, sides in self.sides.items():
            takes_any_order = folds and flattens_into_weights(node)
            for index, operand in enumerate((*node.inputs, *node.outputs)):
                if operand.constant:
                    continue
                value, is_input = self._values[operand], index < len(node.inputs)
                stays = isinstance(node.op, ops.Spatial) and is_input and index > 0
                for label, (backend, layout) in enumerate(sides):
                    order = self._order(node, operand, Layout.NHWC if stays else layout)
                    for need in self._needs(None if takes_any_order and is_input else order, backend):
                        triggers[value, *need][node].add(label)
        prices: tuple[Callable[[Operand], int], ...] = (
            lambda _: _CHANGE_OF_BACKEND,
            lambda root: _units(self._costs.copy(root.type)),
            lambda root: _units(self._costs.permute(root.type)),
        )
        tolls = []
        for key, nodes in triggers.items():
            if key not in paid_anyway and (toll := self._toll(1, nodes)):
                tolls.append(Toll(prices[key[1]](key[0].root), toll[0].triggers))
        return tolls

    def _needs(self, order: Order | None, backend: str) -> list[tuple[int, Hashable]]:
        needs: list[tuple[int, Hashable]] = [(0, backend), (1, self._memories[backend])]
        return needs if order is None else [*needs, (2, order)]

    def _order(self, node: Node, operand: Operand, layout: Layout) -> Order:
        if layout is Layout.NHWC:
            return self._values[operand].orders[operand]
        return order_of(self._values.port(node, operand, 4).axes, NHWC_TO_NCHW)
