"""A plan: the steps in running order, and where each operand lies in the arena."""

import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

from neurun_py.backends.registry import BackendSet, blamed_on
from neurun_py.compiler.arena import Arena, plan_arena
from neurun_py.compiler.offsets import Allocation
from neurun_py.compiler.permute import permute_step
from neurun_py.compiler.shaped_steps import ShapedSteps, copied
from neurun_py.contract import CompiledStep, Group, Memory, Options, Step, WeightStore
from neurun_py.errors import BackendError, ModelError
from neurun_py.executable import limits
from neurun_py.ir import HOST, Graph, Node, Operand, ops
from neurun_py.ir.fixing import FixedCopy, has_open_sizes
from neurun_py.ir.symbolic import ShapeRange, Sizes, example_of, substituted


@dataclass(frozen=True)
class PlannedStep:
    group: Group
    backend: str | None  # None for a PermuteNode
    step: Step
    device: Memory | None = None  # where its results lie, unless that is the host

    @property
    def node(self) -> Node:
        """The node that the step is named for."""
        return self.group.nodes[0]

    @property
    def method(self) -> str:
        return self.step.method if isinstance(self.step, CompiledStep) else ""


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: Sequence[PlannedStep]
    arena: Arena
    threads: int
    range: ShapeRange | None = None  # the shapes that it serves, where there are open dimensions
    weights: WeightStore | None = None  # keeps its uploads, and its backends, alive
    shaped: ShapedSteps | None = None  # replaces the Python steps that have open dimensions

    @property
    def arena_bytes(self) -> int:
        return self.arena.nbytes

    @property
    def live_bytes(self) -> int:
        """The most bytes that are live at once, alignment and scratch included: no arena can be smaller."""
        return self.arena.live_bytes

    @property
    def blocks(self) -> Sequence[Allocation]:
        return self.arena.blocks

    def offset(self, operand: Operand) -> int | None:
        """None for an operand that is constant, stays inside a step, or lives in a backend's own memory."""
        block, within = self.arena.homes.get(operand, (None, 0))
        return None if block is None else self.blocks[block].offset + within

    def at(self, sizes: Sizes) -> "Plan":
        """The plan as it stands for one set of shapes: to look at, not to run."""
        assert self.graph.trace
        value_of = self.graph.trace.evaluator(sizes)
        copy = FixedCopy.of(self.graph, value_of)
        steps = [replace(step, group=copied(step.group, copy)) for step in self.steps]
        arena = self.arena.resized(substituted(self.arena.sizes, value_of))
        blocks = [replace(block, operand=block.operand and copy.operand(block.operand)) for block in arena.blocks]
        homes = {copy.operands[x]: substituted(home, value_of) for x, home in arena.homes.items() if x in copy.operands}
        return Plan(copy.graph, steps, replace(arena, blocks=blocks, homes=homes), self.threads)  # type: ignore[arg-type]


def make_plan(graph: Graph, backends: BackendSet, options: Options, weights: WeightStore) -> Plan:
    weights, placed = weights._for_plan(backends), _placed(graph)

    def compiled(name: str | None, group: Group, store: WeightStore) -> Step:
        if name is None:
            return permute_step(group.nodes[0], backends, options, store)
        with blamed_on(name, f"failed to compile {group.nodes[0]} of {graph.origin}"):
            return backends[name].compile(group, store)

    # Backends that know no open dimensions are shown a copy of the graph, as it stands for the shapes at hand.
    fixed = [name for name in placed if graph.trace and not backends[name]._takes_open_shapes]
    example = FixedCopy.of(graph, example_of) if fixed else None
    parts = {
        name: _partition(graph, backends, name, placed[name], example if name in fixed else None) for name in placed
    }
    groups: list[tuple[str | None, Group]] = [(None, Group((n,))) for n in graph.nodes if isinstance(n.op, ops.Permute)]
    groups += [(name, Group(nodes)) for name in placed for nodes in parts[name]]

    def groups_alike(copy: FixedCopy) -> bool:
        return all(_partition(graph, backends, name, placed[name], copy) == parts[name] for name in fixed)

    steps, late, first = [], {}, {}
    for name, group in _schedule(graph, groups):
        node = group.nodes[0]
        is_copy = name is None and {node.inputs[0].memory, node.output.memory} != {HOST}
        if example and (name in fixed or is_copy):
            step = first[group] = compiled(name, copied(group, example), weights)
            assert not isinstance(step, CompiledStep), f"{name} gave kernels that serve one shape alone"
        else:
            step = compiled(name, group, weights)
        if graph.trace and not isinstance(step, CompiledStep) and any(map(has_open_sizes, group.nodes)):
            late[group] = name
        owner = node.op.target if isinstance(node.op, ops.Permute) else str(name)
        steps.append(PlannedStep(group, name, step, backends[owner].memory if _is_queued(group) else None))
    arena = plan_arena(graph, [(step.group, step.step) for step in steps])
    if not graph.trace:
        _check_size(arena.nbytes, graph)
        return Plan(graph, steps, arena, options.threads, weights=weights)
    shaped = None
    if late or graph.trace.checks:
        new_weights = functools.partial(weights._for_plan, backends)
        shaped = ShapedSteps(graph, late, compiled, new_weights, groups_alike if fixed else None)
        if example:
            shaped.start_with(example, first)
    return Plan(graph, steps, arena, options.threads, ShapeRange(graph.trace), weights, shaped)


def _check_size(nbytes: int, graph: Graph) -> None:
    if nbytes > limits.ARENA_BYTES:
        raise ModelError(f"{graph.origin}: it needs {nbytes} bytes at once; the limit is {limits.ARENA_BYTES}")


def _placed(graph: Graph) -> dict[str, list[Node]]:
    placed: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if not isinstance(node.op, ops.Permute):
            assert node.placement
            placed.setdefault(node.placement.backend, []).append(node)
    return placed


def _partition(
    graph: Graph, backends: BackendSet, name: str, nodes: list[Node], copy: FixedCopy | None
) -> list[tuple[Node, ...]]:
    """Given a copy of the graph, the backend sees that instead."""
    originals = {copy.nodes[node] if copy else node: node for node in nodes}
    with blamed_on(name, f"failed to partition {graph.origin}"):
        parts = [tuple(part) for part in backends[name].partition(copy.graph if copy else graph, list(originals))]
    taken = [node for part in parts for node in part]
    if len(taken) != len(nodes) or set(taken) != set(originals) or not all(parts):
        raise BackendError(f"{graph.origin}: {name} did not put each of its nodes in exactly one step")
    return [tuple(originals[node] for node in part) for part in parts]


def _schedule(graph: Graph, groups: list[tuple[str | None, Group]]) -> list[tuple[str | None, Group]]:
    """Each group runs where its last node stood, or as soon after that as its inputs allow, but see `_urgencies`."""
    position = {node: number for number, node in enumerate(graph.nodes)}
    groups = sorted(groups, key=lambda item: max(position[node] for node in item[1].nodes))
    owner = {node: number for number, (_, group) in enumerate(groups) for node in group.nodes}
    successors: list[list[int]] = [[] for _ in groups]
    waiting = []
    for number, (_, group) in enumerate(groups):
        producers = {owner[operand.producer] for operand in group.inputs if operand.producer}
        waiting.append(len(producers))
        for producer in producers:
            successors[producer].append(number)
    urgencies = _urgencies(graph, [group for _, group in groups])
    ready = sorted((urgencies[number], number) for number, count in enumerate(waiting) if not count)
    order = []
    while ready:
        _, number = heapq.heappop(ready)
        order.append(groups[number])
        for successor in successors[number]:
            waiting[successor] -= 1
            if not waiting[successor]:
                heapq.heappush(ready, (urgencies[successor], successor))
    if len(order) < len(groups):
        # A PermuteNode is a step of its own, so a cycle passes through a larger group.
        stuck = [item for item, count in zip(groups, waiting, strict=True) if count]
        name, group = next(item for item in stuck if len(item[1].nodes) > 1)
        raise BackendError(f"{graph.origin}: {group.nodes[0]}: the steps of {name} wait for each other")
    return order


def _is_queued(group: Group) -> bool:
    return group.nodes[0].outputs[0].memory != HOST


def _urgencies(graph: Graph, groups: Sequence[Group]) -> list[int]:
    """Devices get their work early, and are waited for late, so that the host works meanwhile.

    Of the steps that are ready, those of a device go first, then the host's that lead to a device, then its others.
    A copy out of a device waits for that device, so it comes last.
    """
    if not any(map(_is_queued, groups)):
        return [0] * len(groups)
    feeding: set[Node] = set()
    for node in reversed(graph.nodes):
        if any(x.memory != HOST or not feeding.isdisjoint(x.consumers) for x in node.outputs):
            feeding.add(node)

    def urgency(group: Group) -> int:
        if any(x.memory not in (HOST, group.nodes[0].outputs[0].memory) for x in group.inputs):
            return 3
        return 0 if _is_queued(group) else 2 if feeding.isdisjoint(group.nodes) else 1

    return list(map(urgency, groups))
