"""Which of a graph's nodes are needed, and in what order."""

import graphlib
from collections.abc import Sequence
from dataclasses import replace

from neurun_py.errors import printable
from neurun_py.frontends.onnx.file import FileGraph, FileNode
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
    """The graph with these outputs, and only the nodes that they need."""
    needed = set(outputs) - {""}
    kept, dropped = [], []
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            dropped += all_sources(node)
        else:
            kept.append(node)
            needed.update(node.needs)
    return replace(
        graph,
        nodes=tuple(reversed(kept)),
        outputs=tuple(outputs),
        captures=tuple(name for name in graph.captures if name in needed),
        folded=(*graph.folded, *reversed(dropped)),
    )


def all_sources(node: FileNode) -> list[Source]:
    """The node's sources, and those of every node in its subgraphs."""
    sources = list(node.sources)
    for subgraph in node.subgraphs:
        for graph in subgraph.walk():
            sources += graph.folded
            sources += [source for inner in graph.nodes for source in inner.sources]
    return sources
