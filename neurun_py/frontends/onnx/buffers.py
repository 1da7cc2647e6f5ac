"""The inputs that are caches with room to spare; see `TensorSpec.is_buffer`."""

from neurun_py.frontends.onnx.file import FileGraph

# The positions of each cache among the operator's inputs and among its outputs.
_CACHES = {"com.microsoft.GroupQueryAttention": ((3, 1), (4, 2)), "TensorScatter": ((0, 0),)}
# A sliding cache that starts empty gets room for half its window again, and at least for so many more positions.
LEAST_SLACK = 128


def room_for(window: int) -> int:
    return window + max(window // 2, LEAST_SLACK)


def buffers_of(graph: FileGraph) -> dict[str, int]:
    """Those that pass through such an operator, and through nothing that could change their length.

    Each comes with its `TensorSpec.window_room`.
    """
    origins = {name: name for name in graph.inputs}
    written: dict[str, int] = {}
    for node in graph.nodes:
        window = node.attributes.get("local_window_size", 0) if node.attributes.get("sliding_window_cache") else 0
        for source, result in ((0, 0),) if node.kind in ("Cast", "Identity") else _CACHES.get(node.kind, ()):
            if source < len(node.inputs) and result < len(node.outputs) and node.inputs[source] in origins:
                if node.outputs[result]:
                    origins[node.outputs[result]] = origins[node.inputs[source]]
                if node.kind in _CACHES or node.inputs[source] in written:
                    room = room_for(window) if isinstance(window, int) and window > 0 else 0
                    written[node.outputs[result]] = written.get(node.inputs[source], room)
    return {origins[name]: written[name] for name in graph.outputs if name in written}
