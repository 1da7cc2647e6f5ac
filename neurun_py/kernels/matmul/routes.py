"""The rows of a routed product, sorted by their experts."""

from typing import Any

import numpy as np

from neurun_py.ir import Node
from neurun_py.ir.symbolic import smaller
from neurun_py.kernels.rule import Context
from neurun_py.simd import Kernel, Pointer, parameters, round_up, scratch, unrolled


@parameters
class Routes:
    """Each expert has a run of slots, and each slot a row of the result: one choice of one token."""

    rows: Pointer  # for each slot
    starts: Pointer  # of each expert's slots, at a multiple of `unit`, and then the end of all
    stops: Pointer  # the slots from there to the next start repeat the row before
    experts: int
    unit: int
    shared: int  # so many rows of the result have one row of the input


@unrolled
def input_row(routes: Routes, slot: Any) -> Any:
    return routes.rows[slot] // routes.shared


@parameters
class SortByExpert(Kernel):
    routes: Routes
    choices: Pointer
    count: int

    def run(self, worker: int, workers: int) -> int:
        routes, starts, stops = self.routes, self.routes.starts, self.routes.stops
        for expert in range(routes.experts):
            stops[expert] = 0
        for row in range(self.count):
            if self.choices[row] < 0 or self.choices[row] >= routes.experts:
                return 1
            stops[self.choices[row]] += 1
        starts[0] = 0
        for expert in range(routes.experts):
            starts[expert + 1] = starts[expert] + round_up(stops[expert], routes.unit)
            stops[expert] = starts[expert]
        for row in range(self.count):
            routes.rows[stops[self.choices[row]]] = row
            stops[self.choices[row]] += 1
        for expert in range(routes.experts):
            for slot in range(stops[expert], starts[expert + 1]):
                routes.rows[slot] = routes.rows[slot - 1]
        return 0


def most_slots(node: Node, unit: int) -> int:
    count, experts = node.inputs[-1].type.size, node.inputs[-2].shape[0]
    return count + smaller(count, experts) * (unit - 1)


def sorting(node: Node, unit: int, context: Context) -> SortByExpert:
    x, *_, bias, choices = node.inputs
    experts = bias.shape[0]
    routes = Routes(
        rows=scratch(most_slots(node, unit), np.int64),
        starts=scratch(experts + 1, np.int64),
        stops=scratch(experts, np.int64),
        experts=experts,
        unit=unit,
        shared=choices.shape[1] if x.shape[1] == 1 else 1,
    )
    return SortByExpert(routes=routes, choices=context.weights.address(choices), count=choices.type.size)
