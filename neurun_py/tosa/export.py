"""A whole graph as a .tosa file."""

from neurun_py.errors import UnsupportedError, printable
from neurun_py.ir import Graph
from neurun_py.tosa.mapping import map_nodes
from neurun_py.tosa.operators import NoMapping
from neurun_py.tosa.serializer import serialize


def export(graph: Graph) -> bytes:
    """Inputs and outputs keep their names and their order."""
    if both := [name for name in graph.outputs if name in graph.inputs]:
        raise UnsupportedError(f'{graph.origin}: in TOSA, "{printable(both[0])}" cannot name an input and an output')
    try:
        return serialize(map_nodes(graph.nodes, graph.inputs, graph.outputs))
    except NoMapping as reason:
        raise UnsupportedError(f"{graph.origin}: {reason}") from None
