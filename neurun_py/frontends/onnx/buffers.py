"""The inputs that are caches with room to spare; see `TensorSpec.is_buffer`."""

from neurun_py.frontends.onnx.file import FileGraph

# The positions of each cache among the operator's inputs and among its outputs.
_CACHES = {"com.microsoft.GroupQueryAttention": ((3, 1), (4, 2)), "TensorScatter": ((0, 0),)}


def buffers_of(graph: FileGraph) -> set[str]:
    """Those that pass through such an operator, and through nothing that could change their length."""
    origins = {name: name for name in graph.inputs}
    written = set()
    for node in graph.nodes:
        for source, result in ((0, 0),) if node.kind in ("Cast", "Identity") else _CACHES.get(node.kind, ()):
            if source < len(node.inputs) and result < len(node.outputs) and node.inputs[source] in origins:
                if node.outputs[result]:
                    origins[node.outputs[result]] = origins[node.inputs[source]]
                if node.kind in _CACHES or node.inputs[source] in written:
                    written.add(node.outputs[result])
    return {origins[name] for name in graph.outputs if name in written}
