"""What the importers share for cutting a model into stages."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from neurun_py.executable.controls import Control
from neurun_py.frontends.known import NotKnown
from neurun_py.ir import Graph, Operand, Source, TensorSpec
from neurun_py.ir.symbolic import is_open, settled

# A short loop is unrolled, which lets the passes see through it.
MOST_UNROLLED = 16
MOST_UNROLLED_NODES = 1024  # which bounds the time to load loops within loops

FileNode = TypeVar("FileNode")
Names = Callable[[FileNode], Iterable[str]]


@dataclass(frozen=True)
class Counted:
    """A result whose length depends on the data: the first `count` along an axis of one with room for the most.

    It ends a stage. The next one gets it as an input of an open length.
    """

    padded: Operand
    axis: int
    count: Operand  # one integer


def import_early(
    nodes: Iterable[FileNode],
    needs: Names[FileNode],
    gives: Names[FileNode],
    add: Names[FileNode],
    control: Callable[[FileNode], Control | None],
) -> tuple[set[str], list[tuple[FileNode, Control | None]]]:
    """`add` each node that needs no result of a run. That returns the node's counted outputs, or raises `NotKnown`.

    The results are the tensors that no node of this stage can read, and the nodes that are left, each with the control
    that runs it, or else with None, to wait for a later stage.
    """
    late: set[str] = set()
    left: list[tuple[FileNode, Control | None]] = []
    for node in nodes:
        if late and not late.isdisjoint(needs(node)):
            left.append((node, None))
        else:
            try:
                late.update(add(node))
                continue
            except NotKnown:
                left.append((node, control(node)))
        late.update(filter(None, gives(node)))
    return late, left


def account_for_nodes(graph: Graph, every_source: Sequence[Source], own: Container[Source]) -> None:
    """Note where the model's nodes are that the graph lacks, given those that belong to this stage."""
    used = {source for node in graph.nodes for source in node.sources}
    graph.folded = [source for source in every_source if source in own and source not in used]
    graph.elsewhere = [source for source in every_source if source not in own]


def export(graph: Graph, name: str, value: Operand | Counted) -> None:
    """Make a value an output of the stage."""
    if isinstance(value, Counted):
        graph.counts[name] = value.axis, f"{name}\0count"
        graph.set_output(f"{name}\0count", value.count)
    graph.set_output(name, value.padded if isinstance(value, Counted) else value)


def spec_of(name: str, value: Operand | Counted) -> TensorSpec:
    """A value as an input of a later stage or of a body. Open dimensions that are equal get one name."""
    operand = value.padded if isinstance(value, Counted) else value
    shape = [str(extent) if is_open(extent) else extent for extent in settled(operand.shape)]
    if isinstance(value, Counted):
        sources = value.count.producer.sources if value.count.producer else ()
        shape[value.axis] = f"count{sources[0].index if sources else ''}"
    return TensorSpec(name, tuple(shape), operand.dtype, operand.quantization)


def drop_unused(graph: Graph, inputs: bool) -> None:
    """Drop the nodes that only served to find a shape, and perhaps the inputs that only a later stage reads."""
    for node in reversed(graph.nodes):
        if not any(operand.consumers or operand.output_names for operand in node.outputs):
            graph.remove(node)
    if inputs:
        graph.inputs = {name: x for name, x in graph.inputs.items() if x.consumers or x.output_names}
