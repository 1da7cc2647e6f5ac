"""Calls of other subgraphs. Each is written out in place, so its condition must be known at import."""

from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.table import converts
from neurun_py.ir import Operand
from neurun_py.ir.ops import require


def _holds(site: Site, condition: list[Operand]) -> bool:
    require(len(condition) == 1 and condition[0].type.size == 1, "its condition is not a single value")
    return bool(site.known(condition[0]).item())


@converts("STABLEHLO_COMPOSITE")
def composite(site: Site) -> list[Operand]:
    return site.importer.inline(site, site.option("decompositionSubgraphIndex"), site.inputs())


@converts("IF")
def branch(site: Site) -> list[Operand]:
    condition, *inputs = site.inputs()
    taken = "thenSubgraphIndex" if _holds(site, [condition]) else "elseSubgraphIndex"
    return site.importer.inline(site, site.option(taken), inputs)


@converts("WHILE")
def loop(site: Site) -> list[Operand]:
    state = site.inputs()
    while _holds(site, site.importer.inline(site, site.option("condSubgraphIndex"), state)):
        state = site.importer.inline(site, site.option("bodySubgraphIndex"), state)
    return state
