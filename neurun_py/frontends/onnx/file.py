"""A parsed ONNX file, as plain Python objects that never change and are quick to walk."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from neurun_py.ir import Constant, Source, TensorSpec, TensorType
from neurun_py.ir.graph import describe_node
from neurun_py.ir.ops import CustomDefinition
from neurun_py.ir.tensor import FLOAT16

# Goes before the kind of an operator that a user defines, so that nothing takes it for a built-in one of that name.
CUSTOM = "custom"


@dataclass(frozen=True, slots=True)
class FileTensor:
    type: TensorType
    constant: Constant
    element: int  # the file's element type. One that we lack has no data; one below 8 bits is widened.


@dataclass(frozen=True, slots=True, eq=False)
class FileNode:
    """An empty name among the inputs or outputs is one left out."""

    kind: str  # "Conv", or with its domain "com.microsoft.QGemm"
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]  # defaults included
    sources: tuple[Source, ...]  # its own first
    opset: int
    body: "FileGraph | SchemaFunction | None" = None  # the function that stands in for a converter
    lacking: str | None = None  # why it cannot be imported, where that shows at once
    custom: CustomDefinition | None = None

    @property
    def subgraphs(self) -> list["FileGraph"]:
        return [value for value in self.attributes.values() if isinstance(value, FileGraph)]

    @property
    def needs(self) -> list[str]:
        """The tensors that it reads, those that its subgraphs read included."""
        return [name for name in self.inputs if name] + [name for graph in self.subgraphs for name in graph.captures]

    @property
    def half_outputs(self) -> list[str]:
        """The outputs that its subgraphs declare as float16. A Loop's body gives its condition first."""
        return [
            name
            for graph in self.subgraphs
            for name, inner in zip(self.outputs, graph.outputs[self.kind == "Loop" :], strict=False)
            if name and graph.declared[inner].dtype == FLOAT16
        ]

    def __str__(self) -> str:
        return describe_node(self.kind, self.sources)


@dataclass(frozen=True, slots=True, eq=False)
class FileGraph:
    nodes: tuple[FileNode, ...]  # each after those that it needs
    tensors: Mapping[str, FileTensor]  # initializers and Constant nodes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captures: tuple[str, ...] = ()  # the tensors of enclosing graphs that it reads
    folded: tuple[Source, ...] = ()  # nodes of the file that are not among `nodes`
    declared: Mapping[str, TensorSpec] = field(default_factory=dict)  # of the inputs and outputs, but for a function

    def walk(self, branches: bool = True) -> Iterator["FileGraph"]:
        """This graph and all within it, with or without the branches of an If."""
        pending = [self]
        while pending:
            graph = pending.pop()
            yield graph
            for node in graph.nodes:
                pending += node.subgraphs if branches or node.kind != "If" else []
                if isinstance(node.body, FileGraph):
                    pending.append(node.body)


def nodes_within(nodes: Iterable[FileNode]) -> Iterator[FileNode]:
    """These nodes, and those of their subgraphs and functions."""
    return (node for graph in FileGraph(tuple(nodes), {}, (), ()).walk() for node in graph.nodes)


@dataclass(frozen=True, slots=True, eq=False)
class SchemaFunction:
    """An operator that ONNX defines through others. Its body depends on the types of its inputs."""

    node: bytes  # the serialised NodeProto
    bodies: dict[tuple[TensorType | None, ...], FileGraph] = field(default_factory=dict)
