"""The one mapping from our operations to TOSA operators. Where there is none, it gives the reason."""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence

from neurun_py.ir import Layout, Node, Operand, ops
from neurun_py.ir.tensor import UINT8
from neurun_py.tosa import operators as tosa
from neurun_py.tosa.graph import Tensor, TosaGraph
from neurun_py.tosa.mapping import stored
from neurun_py.tosa.mapping.rescale import flip_sign
from neurun_py.tosa.mapping.table import mapping_of

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["map_node", "map_nodes", "refusal"]


def refusal(node: Node) -> str | None:
    """Why the node has no mapping, or None if it has one."""
    try:
        mapping_of(node)
        map_node(node, [stored.tensor_for(operand) for operand in node.inputs])
    except tosa.NoMapping as reason:
        return str(reason)
    return None


def map_nodes(nodes: Sequence[Node], inputs: Mapping[str, Operand], outputs: Mapping[str, Operand]) -> TosaGraph:
    """Nodes in running order as one graph. Raises NoMapping where an input or an output has no form in TOSA."""
    arguments = {name: stored.tensor_for(operand) for name, operand in inputs.items()}
    tensors = {
        operand: flip_sign(arguments[name], to_unsigned=False) if operand.dtype == UINT8 else arguments[name]
        for name, operand in inputs.items()
    }

    def tensor(operand: Operand) -> Tensor:
        if operand not in tensors:
            tensors[operand] = stored.tensor_for(operand)
        return tensors[operand]

    for node in nodes:
        for operand, result in zip(node.outputs, map_node(node, [tensor(o) for o in node.inputs]), strict=True):
            _name_block(result, operand.name or (node.sources[0].name if node.sources else "") or node.op.name)
            tensors[operand] = result
    results: dict[str, Tensor] = {}
    for name, operand in outputs.items():
        stored.dtype_of(operand)
        result = flip_sign(tensor(operand), to_unsigned=True) if operand.dtype == UINT8 else tensor(operand)
        # An output is known by its tensor's name, so it needs a tensor of its own.
        shared = not result.operator or result in results.values()
        results[name] = tosa.unary("IDENTITY", result) if shared else result
    return TosaGraph(arguments, results)


def map_node(node: Node, inputs: list[Tensor]) -> list[Tensor]:
    """One node's results, given a tensor for each input."""
    for operand in node.outputs:
        stored.tensor_for(operand)
    layout = node.op.layout if isinstance(node.op, ops.Spatial) else None
    if layout is Layout.NCHW:
        inputs[0] = tosa.transpose(inputs[0], layout.to_nhwc)
    mapped = mapping_of(node)(node.op, node, *inputs)
    results = [mapped] if isinstance(mapped, Tensor) else mapped
    if layout is Layout.NCHW:
        results = [tosa.transpose(result, layout.from_nhwc) for result in results]
    for operand, result in zip(node.outputs, results, strict=True):
        assert (result.shape, result.dtype) == (operand.shape, stored.dtype_of(operand)), f"{node} gave {result}"
    return results


def _name_block(result: Tensor, name: str) -> None:
    """Name a node's result, and its inner tensors after it, so that globs in a config still find them."""
    pending = [(result, name)]
    while pending:
        tensor, label = pending.pop()
        if tensor.operator and not tensor.name:
            tensor.name = label
            pending += [(source, f"{name}/{source.operator.lower()}") for source in tensor.inputs]
