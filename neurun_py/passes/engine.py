"""The rewrite engine. Each pass has a worklist of the nodes of its types, which edits refill."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from neurun_py.ir import Graph, Node, ops
from neurun_py.passes.rewriter import Rewriter, Target

Observer = Callable[[str, Graph, str], None]
Worklist = dict[Node, None]
Rule = Callable[[Node, Rewriter], bool]

# Passes make work for each other. Real models settle in three rounds.
MOST_ROUNDS = 8


@dataclass(frozen=True)
class Pass:
    name: str
    operations: tuple[type[ops.Op], ...]
    outcome: str  # what it did, with `{}` for the count
    run: Callable[[Worklist, Rewriter], int]  # empties the worklist, and counts its changes


def rule(*operations: type[ops.Op], outcome: str) -> Callable[[Rule], Pass]:
    """Declare a pass, named after a function that rewrites one node and says whether it did."""

    def declare(rewrite: Rule) -> Pass:
        def run(worklist: Worklist, rewriter: Rewriter) -> int:
            changes = 0
            while worklist:
                for node in list(worklist):
                    del worklist[node]
                    changes += node in rewriter.graph and rewrite(node, rewriter)
            return changes

        return Pass(rewrite.__name__, operations, outcome, run)

    return declare


def run_passes(
    graph: Graph, passes: Sequence[Pass], target: Target, lowered: bool, observe: Observer | None = None
) -> None:
    """Run the passes in order, and again on what they changed, until none has work left."""
    worklists: list[tuple[Pass, Worklist]] = [(each, {}) for each in passes]
    interested: dict[type[ops.Op], list[Worklist]] = {}

    def revisit(node: Node) -> None:
        kind = type(node.op)
        if kind not in interested:
            interested[kind] = [worklist for each, worklist in worklists if issubclass(kind, each.operations)]
        for worklist in interested[kind]:
            worklist[node] = None

    rewriter = Rewriter(graph, target, lowered, {each.name for each in passes}, revisit)
    for node in graph.nodes:
        revisit(node)
    for round_number in range(MOST_ROUNDS):
        for each, worklist in worklists:
            changes = each.run(worklist, rewriter) if worklist else 0
            if observe and (changes or not round_number):
                observe(each.name, graph, each.outcome.format(changes) if changes else "no change")
