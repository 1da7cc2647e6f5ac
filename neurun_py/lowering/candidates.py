"""The backends among which each node's placement is chosen, or one error that lists every node without any."""

from collections.abc import Container, Sequence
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
    names, passed_over, usual = support.allowed, set(support.allowed), "the first listed backend that takes it"
    if all_that_fit:
        names = tuple(sorted(names, key=support.is_last_resort))
        usual = "auto: no other backend has a kernel of its own for it"
        passed_over = {*filter(support.is_last_resort, names), *support.redundant_backends(graph)}
    for node in graph.nodes:
        refusals: Refusals = ()
        if pin := node.pin:
            refusal = support.refusal(pin.backend, node)
            if refusal is None:
                found[node] = Candidates((pin.backend,), f'pinned by "{pin.key}"')
                continue
            refusals = ((pin.backend, refusal),)
            broken_pins.append((node, f'"{pin.key}" pins it to {pin.backend}, which cannot take it ({refusal})'))
        fitting, refusals = _unpinned(node, support, names, passed_over, refusals)
        reason, problem = usual, "; ".join([f"{backend}: {why}" for backend, why in refusals])
        if not fitting:
            unsupported.append((node, problem))
        elif problem and support.is_last_resort(fitting[0]):
            reason = "nothing faster takes it"
            slow.append((node, f"it runs on {fitting[0]}, which is slow ({problem})"))
        found[node] = Candidates(fitting, f'{reason}, in place of "{pin.key}"' if pin else reason, refusals)

    if unsupported:
        raise UnsupportedError(f"{graph.origin}: no allowed backend takes {_listing(unsupported)}")
    if broken_pins and not support.config.fallback:
        raise ConfigError(
            f"{graph.origin}: {_listing(broken_pins)}; change the pin in {support.config.origin} or set fallback: true"
        )
    return found, [_listing(group) for group in (broken_pins, slow) if group]


def _unpinned(
    node: Node, support: Support, names: Sequence[str], passed_over: Container[str], refusals: Refusals
) -> tuple[tuple[str, ...], Refusals]:
    """The backends that take the node. Once one does, those that are `passed_over` are not asked."""
    fitting: tuple[str, ...] = ()
    for backend in names:
        if (fitting and backend in passed_over) or (node.pin and backend == node.pin.backend):
            continue
        refusal = support.refusal(backend, node)
        if refusal is None:
            fitting += (backend,)
        else:
            refusals += ((backend, refusal),)
    return fitting, refusals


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
