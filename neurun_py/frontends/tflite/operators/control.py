"""Calls, branches that are decided at load, and short loops: each is written out in place.

For any other these raise `NotKnown`, and a control runs its subgraphs.
"""

from neurun_py.frontends.known import NotKnown
from neurun_py.frontends.stages import MOST_UNROLLED, MOST_UNROLLED_NODES
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.table import converts
from neurun_py.frontends.tflite.variables import reached, reaches
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import is_open

# For each operator, the options that name its subgraphs, by their role.
SUBGRAPHS = {
    "IF": {"then": "thenSubgraphIndex", "else": "elseSubgraphIndex"},
    "WHILE": {"condition": "condSubgraphIndex", "body": "bodySubgraphIndex"},
    "STABLEHLO_COMPOSITE": {"body": "decompositionSubgraphIndex"},
}


def _inlined(site: Site, role: str, inputs: list[Operand]) -> list[Operand]:
    return site.importer.inline(site, site.option(SUBGRAPHS[site.operator.key][role]), inputs)


def _as_outputs(site: Site, results: list[Operand]) -> list[Operand]:
    return [site.passed(x, site.output_tensor(position)) for position, x in enumerate(results)]


def _single(condition: list[Operand]) -> Operand:
    require(len(condition) == 1 and condition[0].type.size == 1, "its condition is not a single value")
    return condition[0]


@converts("STABLEHLO_COMPOSITE")
def composite(site: Site) -> list[Operand]:
    return _as_outputs(site, _inlined(site, "body", site.inputs()))


@converts("IF")
def branch(site: Site) -> list[Operand]:
    condition, *inputs = site.inputs()
    return _as_outputs(site, _inlined(site, "then" if site.known(_single([condition])).item() else "else", inputs))


def _may_count_an_open_size(site: Site, state: list[Operand]) -> bool:
    """Unrolled, such a loop would need a plan for each size."""
    test = site.importer.callee(site.option("condSubgraphIndex"), len(state))
    if any(is_open(x.shape) for x in state) and reaches(site.importer.file, test, test.operators, {"SHAPE"}):
        return True
    return any(x.producer and isinstance(x.producer.op, ops.Sizes) for x in state)


@converts("WHILE")
def loop(site: Site) -> list[Operand]:
    _, *inner = reached(site.importer.file, site.subgraph, [site.operator])
    if any(owner.tensors[index].is_variable for owner, operator in inner for index in operator.inputs if index >= 0):
        raise Unsupported("WHILE around a layer with variable tensors")
    state, graph = site.inputs(), site.importer.graph
    most_nodes = len(graph) + MOST_UNROLLED_NODES
    for _step in range(MOST_UNROLLED + 1):
        if _may_count_an_open_size(site, state) or not (going := _single(_inlined(site, "condition", state))).constant:
            break
        if not going.data.item():
            return _as_outputs(site, state)
        if len(graph) > most_nodes:
            break
        state = _inlined(site, "body", state)
    raise NotKnown
