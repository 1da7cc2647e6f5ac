"""The backends among which each node's placement is chosen, or one error that lists every node without any."""

from collections.abc import Sequence
from dataclasses import dataclass

from neurun_py.errors import ConfigError, UnsupportedError
from neurun_py.ir import Graph, Node
from neurun_py.lowering.support import Support

Refusals = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Candidates:
    backends: tuple[str, ...]  # by preference
    reason: str  # why the first of them would be taken
    refusals: Refusals = ()


def find_candidates(graph: Graph, support: Support, all_that_fit: bool) -> tuple[dict[Node, Candidates], list[str]]:
    """Each node's candidates, and the warnings that they call for. Without `all_that_fit`, just the first."""
    found: dict[Node, Candidates] = {}
    broken_pins, unsupported, slow = [], [], []
    for node in graph.nodes:
        refusals: Refusals = ()
        if pin := node.pin:
            refusal = support.refusal(pin.backend, node)
            if refusal is None:
                found[node] = Candidates((pin.backend,), f'pinned by "{pin.key}"')
                continue
            refusals = ((pin.backend, refusal),)
            broken_pins.append((node, f'"{pin.key}" pins it to {pin.backend}, which cannot take it ({refusal})'))
        found[node] = candidates = _unpinned(node, support, refusals, all_that_fit)
        problem = "; ".join([f"{backend}: {why}" for backend, why in candidates.refusals])
        if not candidates.backends:
            unsupported.append((node, problem))
        elif problem and support.is_last_resort(candidates.backends[0]):
            slow.append((node, f"it runs on {candidates.backends[0]}, which is slow ({problem})"))

    if unsupported:
        raise UnsupportedError(f"{graph.origin}: no allowed backend takes {_listing(unsupported)}")
    if broken_pins and not support.config.fallback:
        raise ConfigError(
            f"{graph.origin}: {_listing(broken_pins)}; change the pin in {support.config.origin} or set fallback: true"
        )
    return found, [f"{graph.origin}: {_listing(group)}" for group in (broken_pins, slow) if group]


def _unpinned(node: Node, support: Support, refusals: Refusals, all_that_fit: bool) -> Candidates:
    fitting: list[str] = []
    names = sorted(support.allowed, key=support.is_last_resort) if all_that_fit else support.allowed
    for backend in names:
        if fitting and (not all_that_fit or support.is_last_resort(backend)):
            break
        if node.pin and backend == node.pin.backend:
            continue
        refusal = support.refusal(backend, node)
        if refusal is None:
            fitting.append(backend)
        else:
            refusals += ((backend, refusal),)
    reason = "the only backend that takes it" if all_that_fit else "the first listed backend that takes it"
    if fitting and support.is_last_resort(fitting[0]) and refusals:
        reason = "nothing faster takes it"
    return Candidates(tuple(fitting), f'{reason}, in place of "{node.pin.key}"' if node.pin else reason, refusals)


def _listing(problems: Sequence[tuple[Node, str]]) -> str:
    """One line for each distinct problem, which names the first node that has it."""
    alike: dict[tuple[str, str], list[Node]] = {}
    for node, problem in problems:
        alike.setdefault((node.op.name, problem), []).append(node)
    lines = [
        f"{nodes[0]}{f' and {len(nodes) - 1} more like it' if nodes[1:] else ''}: {problem}"
        for (_, problem), nodes in alike.items()
    ]
    return lines[0] if len(lines) == 1 else "\n  ".join([f"these {len(problems)} operations:", *lines])
