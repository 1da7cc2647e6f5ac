"""Give every node a placement."""

from neurun_py.ir import Graph, Placement
from neurun_py.lowering.auto import place_optimally
from neurun_py.lowering.candidates import find_candidates
from neurun_py.lowering.costs import CostModel
from neurun_py.lowering.support import Support


def lower(graph: Graph, support: Support, costs: CostModel) -> list[str]:
    """Place every node, and return the warnings for the user."""
    config = support.config
    is_auto = config.placement == "auto" or not (config.placement or config.backends)
    candidates, warnings = find_candidates(graph, support, all_that_fit=is_auto)
    if all(len(found.backends) == 1 for found in candidates.values()):
        for node, found in candidates.items():
            backend = found.backends[0]
            node.placement = Placement(backend, support.layout(backend, node), found.reason, found.refusals)
    elif not place_optimally(graph, candidates, support, costs):
        warnings.append("`placement: auto` ran out of time; its plan is the best that it had found")
    return warnings
