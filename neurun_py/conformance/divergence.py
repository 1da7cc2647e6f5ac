"""The first operation at which two placements of one model give different values."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from neurun_py.compiler.program import Program, build_program
from neurun_py.config import Config
from neurun_py.conformance.difference import difference, largest_deviation
from neurun_py.dump import facts
from neurun_py.ir import Graph, Node, Source, ops

Feed = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Parting:
    node: Node  # as imported
    tensor: str
    difference: str
    places: tuple[str, ...]  # where each placement runs it
    only_when_fused: bool


@dataclass(frozen=True)
class Comparison:
    outputs: Mapping[str, str | None]  # how each output differs
    largest_deviation: float
    tensors: int  # how many inner ones were compared
    parting: Parting | None


def compare(
    stages: Sequence[tuple[Callable[[], Graph], Feed]],
    results: Sequence[Feed],
    configs: Sequence[Config],
    tolerance: float,
) -> Comparison:
    """Compare the `results` of the two real plans, and then every inner tensor of each stage that ran.

    A stage is its feed, and a function that gives a new graph each time.
    """
    first, second = results
    outputs = {name: difference(first[name], second[name], tolerance) for name in first}
    tensors, parting = 0, None
    for imported, feed in stages:
        count, parting = _parting(imported, configs, feed, tolerance, any(outputs.values()))
        tensors += count
        if parting:
            break
    return Comparison(outputs, largest_deviation(first, second), tensors, parting)


def _parting(
    imported: Callable[[], Graph], configs: Sequence[Config], feed: Feed, tolerance: float, outputs_differ: bool
) -> tuple[int, Parting | None]:
    """Looking at every tensor undoes all fusion, and so hides the fault of a fused step. Where it does, a second
    look keeps to the tensors at which steps of both plans end.
    """
    programs = [build_program(imported(), config) for config in configs]

    def look(at: Collection[Source] | None) -> tuple[int, Parting | None]:
        graphs = [imported() for _ in configs]
        tensors, *_ = (_expose(graph, at) for graph in graphs)
        ours, theirs = (build_program(graph, config).run(feed) for graph, config in zip(graphs, configs, strict=True))
        for key, (node, name) in tensors.items():
            if problem := difference(ours[key], theirs[key], tolerance):
                places = tuple(_place(program, node) for program in programs)
                return len(tensors), Parting(node, name, problem, places, at is not None)
        return len(tensors), None

    count, parting = look(None)
    if parting is None and outputs_differ:
        parting = look(set.intersection(*map(_step_ends, programs)))[1]
    return count, parting


def _expose(graph: Graph, at: Collection[Source] | None) -> dict[str, tuple[Node, str]]:
    """Make outputs of these nodes' results. Returns each one's node, as it is now, and name, in running order."""
    tensors: dict[str, tuple[Node, str]] = {}
    for node in graph.nodes:
        if node.sources and not node.implied and (at is None or node.sources[0] in at):
            axes = node.op.counted_axes if isinstance(node.op, ops.Selection) else {}
            count = f"\0{len(tensors) + len(node.outputs) - 1}"
            for place, operand in enumerate(node.outputs):
                key = f"\0{len(tensors)}"
                tensors[key] = Node(node.op, (), (), node.sources), operand.name
                graph.set_output(key, operand)
                if place in axes:
                    graph.counts[key] = axes[place], count
    return tensors


def _step_ends(program: Program) -> set[Source]:
    fused = (facts.sources(step) for step in program.plan.steps if step.backend)
    return {max(sources, key=lambda source: source.index) for sources in fused if sources}


def _place(program: Program, node: Node) -> str:
    for step in program.plan.steps:
        if step.backend and not step.node.implied and node.sources[0] in facts.sources(step):
            return ", ".join(filter(None, [facts.place(step.node), facts.step_title(step), step.method]))
    return "folded away"
