"""The rewrite engine. Each pass has a worklist of the nodes of its types, which edits refill."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from neurun_py.errors import ModelError, NeurunError, printable
from neurun_py.executable import limits
from neurun_py.ir import Graph, Node, ops, verify
from neurun_py.passes.rewriter import BackendSupport, Rewriter

Observer = Callable[[str, Graph, str], None]
Worklist = dict[Node, None]
Rule = Callable[[Node, Rewriter], bool]

# Passes make work for each other. Real models settle in three rounds.
MOST_ROUNDS = 8
NO_CHANGE = "no change"  # the outcome that an observer is told


class PassError(NeurunError):
    """A pass raised, or left a graph that does not verify."""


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
    graph: Graph, passes: Sequence[Pass], support: BackendSupport, lowered: bool, observe: Observer | None = None
) -> list[str]:
    """Run the passes in order, and again on what they changed, until none has work left.

    Returns no names if they settle, and otherwise those of the passes that changed the graph in the last round.
    """
    worklists: list[tuple[Pass, Worklist]] = [(each, {}) for each in passes]
    interested: dict[type[ops.Op], list[Worklist]] = {}

    def revisit(node: Node) -> None:
        kind = type(node.op)
        if kind not in interested:
            interested[kind] = [worklist for each, worklist in worklists if issubclass(kind, each.operations)]
        for worklist in interested[kind]:
            worklist[node] = None

    rewriter = Rewriter(graph, support, lowered, {each.name for each in passes}, revisit)
    for node in graph.nodes:
        revisit(node)
    for round_number in range(MOST_ROUNDS):
        changing = []
        for each, worklist in worklists:
            try:
                changes = each.run(worklist, rewriter) if worklist else 0
            except (NeurunError, MemoryError):
                raise
            except Exception as error:
                raise _pass_error(graph, each.name, f"raised {error!r}") from error
            if changes:
                changing.append(each.name)
            if observe and (changes or not round_number):
                observe(each.name, graph, each.outcome.format(changes) if changes else NO_CHANGE)
    return changing if any(worklist for _, worklist in worklists) else []


def verify_after(name: str | None, graph: Graph) -> None:
    """Verify a graph that was valid before the named pass ran, or before several did."""
    try:
        verify(graph)
    except ModelError as error:
        if len(graph) > limits.NODES:  # a limit on the model's size, which sound passes can reach
            raise
        raise _pass_error(graph, name, f"broke the graph: {str(error).removeprefix(f'{graph.origin}: ')}") from None


def _pass_error(graph: Graph, name: str | None, problem: str) -> PassError:
    culprit = f"the pass {name}" if name else "a pass"
    return PassError(f"{culprit} {printable(problem)}. This is a bug in neurun-py, not a fault of {graph.origin}")
