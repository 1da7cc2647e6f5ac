"""From an imported graph to an executable. This module gives the LIR: verify, pin, optimise, lower, insert permutes,
optimise, verify. `plan` orders its steps and lays out the arena, and `linking` turns that into data.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from neurun_py.backends.registry import BackendSet
from neurun_py.config import Config
from neurun_py.config.schema import shown, suggestion
from neurun_py.errors import ConfigError, UnsupportedError
from neurun_py.ir import Graph, ops, verify
from neurun_py.lowering.costs import CostModel
from neurun_py.lowering.lower import lower
from neurun_py.lowering.pins import apply_pins, apply_precisions, match_precisions, notes_on_folded
from neurun_py.lowering.support import Support
from neurun_py.passes.engine import MOST_ROUNDS, Observer, Pass, run_passes, verify_after
from neurun_py.passes.permutation_insertion import PermutationInsertionPass
from neurun_py.passes.pipeline import AFTER_LOWERING, BEFORE_LOWERING, PASS_NAMES

# Switches under `passes:` that reach the backends through their `Options`.
BACKEND_SWITCHES = ("fuse_steps", "winograd", "sparse_kernels")


@dataclass(frozen=True)
class Permutes:
    """The PermuteNodes and Transposes of a graph, and the bytes that they write."""

    count: int
    nbytes: int

    @staticmethod
    def of(graph: Graph) -> "Permutes":
        sizes = [node.output.type.nbytes for node in graph.nodes if isinstance(node.op, ops.Permute | ops.Transpose)]
        return Permutes(len(sizes), sum(sizes))


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    warnings: list[str]  # for the session to give
    notes: list[str]
    permutes_before: Permutes  # right after insertion
    permutes_after: Permutes


def compile_graph(
    graph: Graph,
    config: Config,
    backends: BackendSet,
    observe: Observer | None = None,
    costs: CostModel | None = None,
    rebuild: Callable[[], Graph] | None = None,
) -> Lowered:
    """Lower the graph in place. `observe(pass name, graph, what it did)` is called after each pass.

    `rebuild` imports the graph again. After a failure, that copy is verified after each pass to name a faulty one.
    """
    check_config(config, backends)
    verify(graph)
    try:
        return _compile(graph, config, backends, observe, costs)
    except (ConfigError, UnsupportedError, MemoryError):
        raise
    except Exception:
        if rebuild:
            _compile(rebuild(), config, backends, lambda name, copy, _: verify_after(name, copy), costs)
        raise


def _compile(
    graph: Graph, config: Config, backends: BackendSet, observe: Observer | None, costs: CostModel | None
) -> Lowered:
    imported = dict.fromkeys([*graph.folded, *(source for node in graph.nodes for source in node.sources)])
    pins, precisions = apply_pins(graph, config), match_precisions(graph, config)
    support = Support(config, backends, graph.origin, graph.trace)
    unsettled_warnings: list[str] = []

    def optimise(passes: Sequence[Pass], lowered: bool) -> None:
        enabled = [each for each in passes if config.enabled(each.name)]
        if unsettled := ", ".join(run_passes(graph, enabled, support, lowered, observe)):
            warning = f"the passes did not settle in {MOST_ROUNDS} rounds; still changing the graph: {unsettled}"
            unsettled_warnings.append(f"{warning}. It runs correctly, but perhaps more slowly")
        apply_precisions(graph, config, precisions)

    optimise(BEFORE_LOWERING, lowered=False)
    warnings = lower(graph, support, costs or CostModel())
    if observe:
        counts = Counter(node.placement.backend for node in graph.nodes if node.placement)
        observe("lower", graph, ", ".join(f"{count} on {backend}" for backend, count in counts.items()))

    inserted = PermutationInsertionPass(graph, support.memory_of).run()
    if observe:
        observe(PermutationInsertionPass.name, graph, f"PermuteNodes inserted: {inserted}")
    before = Permutes.of(graph)
    if inserted:
        optimise(AFTER_LOWERING, lowered=True)
    verify_after(None, graph)

    remaining = {source for node in graph.nodes for source in node.sources}
    graph.folded = [source for source in imported if source not in remaining]
    notes = [*(f"{graph.origin}: {warning}" for warning in warnings), *notes_on_folded(graph, pins)]
    return Lowered(graph, [*unsettled_warnings, *warnings], notes, before, Permutes.of(graph))


def check_config(config: Config, backends: BackendSet) -> None:
    """Refuse the names of backends, options and passes that do not exist."""
    named = {"backends": config.backends or (), "ops": config.ops.values(), "nodes": config.nodes.values()}
    for key, names in (*named.items(), ("options", config.options)):
        for name in dict.fromkeys(names):
            if name not in backends:
                raise _unknown(config, key, "backend", name, backends.names())
    for name in config.options:
        backends.own_options(name)
    switches = (*PASS_NAMES, *BACKEND_SWITCHES)
    for name in config.passes:
        if name not in switches:
            raise _unknown(config, "passes", "pass", name, switches)


def _unknown(config: Config, key: str, kind: str, name: str, known: Sequence[str]) -> ConfigError:
    hint = suggestion(name, known) or f"; choose from {', '.join(known)}"
    return ConfigError(f"{config.origin}: {key}: unknown {kind} {shown(name)}{hint}")
