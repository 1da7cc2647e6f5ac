"""The minimum cut that chooses regions for `move_permute_up` and backends for `placement: auto`."""

import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Charge(NamedTuple):
    """`weight` is paid once if any of the variables takes `label`."""

    weight: int
    label: bool
    variables: Sequence[int]


def cheapest_labels(count: int, charges: Iterable[Charge]) -> list[bool]:
    """Labels for `count` variables with the least total charge. Among equals, it has the fewest that are True."""
    network = _Network(count)
    for weight, label, variables in charges:
        # False is the source's side. The charge falls on one vertex, which the others force to take the label.
        if len(variables) <= 2:
            payer, *others = variables
        else:
            payer, others = network.add_vertex(), list(variables)
        network.excess[payer] += weight if label else -weight
        for other in others:
            network.add_edge(*((payer, other) if label else (other, payer)), weight)
    return network.sink_side()[:count]


class _Network:
    """Push-relabel. An edge from the source is a vertex's excess, and one to the sink a negative excess."""

    def __init__(self, count: int) -> None:
        self.excess = [0] * count
        self._edges: list[list[int]] = [[] for _ in range(count)]
        # Edge `e ^ 1` is the reverse of edge `e`.
        self._heads: list[int] = []
        self._room: list[int] = []

    def add_vertex(self) -> int:
        self.excess.append(0)
        self._edges.append([])
        return len(self.excess) - 1

    def add_edge(self, tail: int, head: int, capacity: int) -> None:
        self._edges[tail].append(len(self._heads))
        self._edges[head].append(len(self._heads) + 1)
        self._heads += (head, tail)
        self._room += (capacity, 0)

    def sink_side(self) -> list[bool]:
        unreachable = len(self.excess)
        for climb in itertools.cycle((2, unreachable)):
            heights = self._distances_to_sink()
            active = [(-h, v) for v, h in enumerate(heights) if self.excess[v] > 0 and h < unreachable]
            if not active:
                break
            self._push(active, heights, climb)
        return [height < unreachable for height in heights]

    def _distances_to_sink(self) -> list[int]:
        unreachable = len(self.excess)
        distances = [0 if excess < 0 else unreachable for excess in self.excess]
        reached = [vertex for vertex, distance in enumerate(distances) if not distance]
        for vertex in reached:
            for edge in self._edges[vertex]:
                tail = self._heads[edge]
                if self._room[edge ^ 1] and distances[tail] == unreachable:
                    distances[tail] = distances[vertex] + 1
                    reached.append(tail)
        return distances

    def _push(self, active: list[tuple[int, int]], heights: list[int], climb: int) -> None:
        """Push excess downhill for about as long as it takes to measure all heights afresh.

        The highest vertex goes first, so that on a chain one wave gathers all the excess. Excess that is cut
        off from the sink climbs for ever and takes all that time, so a vertex rests once it has risen by `climb`.
        """
        heapq.heapify(active)
        excess, heads, room = self.excess, self._heads, self._room
        unreachable = len(excess)
        limits = [min(height + climb, unreachable) for height in heights]
        work = 2 * len(heads) + 1
        while active and work > 0:
            vertex = heapq.heappop(active)[1]
            edges = self._edges[vertex]
            work -= len(edges) + 1
            lowest = unreachable
            for edge in edges:
                head = heads[edge]
                if room[edge] and heights[head] < heights[vertex]:
                    flow = min(excess[vertex], room[edge])
                    room[edge] -= flow
                    room[edge ^ 1] += flow
                    excess[vertex] -= flow
                    excess[head] += flow
                    if 0 < excess[head] <= flow and heights[head] < limits[head]:
                        heapq.heappush(active, (-heights[head], head))
                    if not excess[vertex]:
                        break
                elif room[edge]:
                    lowest = min(lowest, heights[head])
            else:
                heights[vertex] = min(lowest + 1, unreachable)
                if heights[vertex] < limits[vertex]:
                    heapq.heappush(active, (-heights[vertex], vertex))
