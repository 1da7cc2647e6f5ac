"""What LiteRT's `Interpreter` tells of a file, as plain data that the cache can hold."""

from collections.abc import Iterable
from typing import Any

from neurun_py.frontends.tflite.file import File, Subgraph
from neurun_py.frontends.tflite.variables import initialisers


def outline(file: File) -> tuple[Any, Any]:
    """The signatures; and for each subgraph its inputs, outputs, count of tensors, and those that a run uses."""
    signatures = {key: (each.subgraph, dict(each.inputs), dict(each.outputs)) for key, each in file.signatures.items()}
    subgraphs = []
    for each in file.subgraphs:
        used = [*each.inputs, *each.outputs, *(tensor.index for tensor in each.tensors if tensor.is_variable)]
        subgraphs.append((each.inputs, each.outputs, len(each.tensors), tensors(each, used)))
    return signatures, subgraphs


def tensors(subgraph: Subgraph, indices: Iterable[int] | None = None) -> list[tuple[Any, ...]]:
    """The fields of `compat.listing.Tensor`."""
    chosen = subgraph.tensors if indices is None else [subgraph.tensors[index] for index in indices]
    return [
        (x.index, x.name, x.written_name, x.shape, x.shape_signature, x.dtype, x.stated_quantization, x.is_variable)
        for x in chosen
    ]


def inner_tensors(subgraph: Subgraph) -> list[int]:
    return [index for each in subgraph.operators for index in each.outputs if not subgraph.tensors[index].is_resource]


def initialising_subgraphs(file: File, subgraph: Subgraph) -> frozenset[int]:
    return frozenset(call.options.get("initSubgraphIndex", 0) for call in initialisers(file, subgraph))
