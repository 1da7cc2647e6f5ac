"""Give every node a placement."""

from neurun_py.ir import Graph, Placement
from neurun_py.lowering.candidates import find_candidates
from neurun_py.lowering.support import Support


def lower(graph: Graph, support: Support) -> list[str]:
    """Returns warnings."""
    candidates, warnings = find_candidates(graph, support, all_that_fit=False)
    for node, found in candidates.items():
        backend = found.backends[0]
        node.placement = Placement(backend, support.layout(backend, node), found.reason, found.refusals)
    return warnings
