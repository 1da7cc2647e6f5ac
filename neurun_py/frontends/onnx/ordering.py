"""Which of a graph's nodes are needed, and in what order."""

import graphlib
import itertools
from collections.abc import Container, Sequence
from dataclasses import replace

from neurun_py.errors import printable
from neurun_py.frontends.onnx.file import FileGraph, FileNode, SchemaFunction
from neurun_py.ir import Source
from neurun_py.ir.ops import InvalidOperation


def ordered(graph: FileGraph) -> FileGraph:
    """The graph with its captures found, and its nodes sorted where the file did not sort them."""
    given = {"", *graph.inputs, *graph.tensors}
    producers: dict[str, FileNode] = {}
    outside: dict[str, None] = {}
    for node in graph.nodes:
        outside.update((name, None) for name in node.needs if name not in producers and name not in given)
        for name in filter(None, node.outputs):
            if name in producers or name in given:
                raise InvalidOperation(f'{node}: its output "{printable(name)}" is defined twice')
            producers[name] = node
    nodes = graph.nodes
    if not outside.keys().isdisjoint(producers):
        needs = {node: [producers[name] for name in node.needs if name in producers] for node in nodes}
        try:
            nodes = tuple(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            raise InvalidOperation(f"{error.args[1][0]}: it depends on a cycle") from None
    captures = [name for name in (*outside, *graph.outputs) if name not in producers and name not in given]
    return replace(graph, nodes=nodes, captures=tuple(captures))


def pruned(graph: FileGraph, outputs: Sequence[str]) -> FileGraph:
    """The graph with these outputs, and only the nodes that they need. An output that nothing reads is left out."""
    needed = set(outputs) - {""}
    kept, dropped = [], []
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            dropped += all_sources(node)
        else:
            kept.append(_giving_only(node, needed))
            needed.update(kept[-1].needs)
    return replace(
        graph,
        nodes=tuple(reversed(kept)),
        outputs=tuple(outputs),
        captures=tuple(name for name in graph.captures if name in needed),
        folded=(*graph.folded, *reversed(dropped)),
    )


def _giving_only(node: FileNode, needed: Container[str]) -> FileNode:
    """The node and its bodies, without the outputs that are not needed. A user's operator gives what it gives."""
    outputs = tuple(name if name in needed else "" for name in node.outputs)
    if node.custom or (outputs == node.outputs and not node.subgraphs):
        return node
    node = replace(node, outputs=outputs)
    if isinstance(node.body, SchemaFunction):
        return replace(node, body=SchemaFunction(node.body.node))
    if node.body:
        return replace(node, body=_for_outputs(node.body, outputs))
    attributes = dict(node.attributes)
    for key, graph in node.attributes.items():
        if isinstance(graph, FileGraph) and node.kind == "If" and len(graph.outputs) == len(outputs):
            attributes[key] = _for_outputs(graph, outputs)
    node = replace(node, attributes=attributes)
    return _collecting_only(node) if node.kind in ("Loop", "Scan") and not node.lacking else node


def _for_outputs(body: FileGraph, outputs: Sequence[str]) -> FileGraph:
    return pruned(body, [outer and inner for outer, inner in zip(outputs, body.outputs, strict=False)])


def _collecting_only(loop: FileNode) -> FileNode:
    """A loop without the outputs that it would collect for nobody. Its states stay, since the next pass reads them."""
    body, attributes, is_scan = loop.attributes["body"], dict(loop.attributes), loop.kind == "Scan"
    states = len(loop.inputs) - attributes["num_scan_inputs"] if is_scan else max(len(loop.inputs) - 2, 0)
    carried, wanted = states + (not is_scan), loop.outputs[states:]
    if states < 0 or len(wanted) > len(body.outputs) - carried:
        return loop  # its converter says what is wrong
    attributes["body"] = pruned(body, [*body.outputs[:carried], *itertools.compress(body.outputs[carried:], wanted)])
    for key in attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
        attributes[key] = tuple(itertools.compress(attributes[key], wanted))
    return replace(loop, outputs=(*loop.outputs[:states], *filter(None, wanted)), attributes=attributes)


def all_sources(node: FileNode) -> list[Source]:
    """The node's sources, and those of every node in its subgraphs."""
    sources = list(node.sources)
    for subgraph in node.subgraphs:
        for graph in subgraph.walk():
            sources += graph.folded
            sources += [source for inner in graph.nodes for source in inner.sources]
    return sources
