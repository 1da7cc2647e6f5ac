"""From a traced graph to ONNX. The exporter traces it again, and may assume more of the open sizes than Dynamo did."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from neurun_py.files.exported import Converted, Shelf, convert, exporting, nodes_of
from neurun_py.pytorch.traced import EXAMPLE, Traced

# Of one graph. The numbers that an export is fixed for may differ at each call, and a search opens every entry.
MOST_STORED = 16


class Export(NamedTuple):
    graph: bytes  # an ONNX model
    inputs: dict[str, int]  # the place of each of its inputs among the arguments
    mutated: list[int]  # the arguments that it writes to; their new values are its last outputs
    guard: str  # on the open sizes, as PyTorch writes its guards
    floats: list[str]

    def serves(self, sizes: Sequence[int], floats: Sequence[str]) -> bool:
        names = {f"t{number}": size for number, size in enumerate(sizes)}
        return list(self.floats) == list(floats) and eval(self.guard, dict(SYMPY_INTERP), {"L": names})


def exported(
    traced: Traced, arguments: Sequence[Any], sizes: Sequence[int], floats: Sequence[str], may_cache: bool
) -> Export:
    """From the cache, or else from the exporter."""
    facts = traced.open, traced.floats, torch.is_autocast_enabled("cpu")
    shelf = Shelf(traced.module, EXAMPLE, facts, may_cache)
    found = next((export for entry in shelf.entries() if (export := Export(*entry)).serves(sizes, floats)), None)
    if found:
        return found
    with torch.inference_mode(False), torch.no_grad():
        made = _export(traced, arguments, floats, [])
        if made.mutated:
            made = _export(traced, arguments, floats, made.mutated)
    if sum(1 for _ in shelf.entries()) < MOST_STORED:
        shelf.add(*made)
    return made


def _export(traced: Traced, arguments: Sequence[Any], floats: Sequence[str], mutated: list[int]) -> Export:
    # The exporter sees no value of a tensor.
    examples = [torch.empty_like(x, requires_grad=False) if isinstance(x, Tensor) else x for x in arguments]
    for place, text in zip(traced.floats, floats, strict=True):
        examples[place] = float(text)
    dynamic: list[Any] = [{} if isinstance(x, Tensor) else None for x in examples]
    for place, axis in traced.open:
        dynamic[place] = torch.export.Dim.AUTO if axis is None else dynamic[place] | {axis: torch.export.Dim.AUTO}
    module = _also_returning(traced.module, mutated) if mutated else traced.module
    with exporting(traced.origin):
        program = torch.export.export(module, tuple(examples), dynamic_shapes=tuple(dynamic), strict=False)
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind == torch.export.graph_signature.InputKind.USER_INPUT]
    # A graph may give only views of its inputs.
    is_idle = not (traced.computed or any(map(_writes, nodes_of(program.graph_module))))
    converted = Converted(b"", []) if is_idle else convert(program, (), traced.origin)
    values = [nodes[name].meta["val"] for name in names]
    sizes = [values[place] if axis is None else values[place].shape[axis] for place, axis in traced.open]
    inputs = {name: place for place, name in enumerate(names)}
    written = sorted(inputs[name] for name in converted.mutated)
    return Export(converted.graph, inputs, written, _guard(sizes), list(floats))


def _also_returning(module: torch.fx.GraphModule, places: Sequence[int]) -> torch.fx.GraphModule:
    graph = torch.fx.Graph()
    outputs: Any = graph.graph_copy(module.graph, {})
    inputs = graph.find_nodes(op="placeholder")
    graph.output((*outputs, *(graph.call_method("clone", (inputs[place],)) for place in places)))
    return torch.fx.GraphModule(module, graph)


def _writes(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _guard(sizes: Sequence[Any]) -> str:
    symbolic = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    if symbolic is None:
        return " and ".join([f"L['t{number}'] == {size}" for number, size in enumerate(sizes)] or ["True"])
    return symbolic.node.shape_env.produce_guards_expression(sizes, ignore_static=False) or "True"
