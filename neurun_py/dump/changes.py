"""What each pass changed: the nodes that it took out, put in or altered."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from neurun_py.dump import facts, text
from neurun_py.dump.sizes import SizeNames
from neurun_py.ir import Graph, Node, TensorType, ops
from neurun_py.passes.engine import NO_CHANGE


class _State(NamedTuple):
    """A node as it stood at one time. Passes change nodes and operands in place."""

    node: Node  # a copy
    types: tuple[TensorType, ...]  # of its outputs


class _Line(NamedTuple):
    title: str
    results: str
    types: str
    attributes: str
    inputs: str
    sources: str
    place: str
    is_adapter: bool  # a Transpose that an importer put around a node. Most of those cancel

    def whole(self) -> str:
        parts = [f"{self.results}: {self.types} =", self.title, self.attributes, self.inputs]
        return self._commented(" ".join(filter(None, parts)))

    def since(self, before: "_Line") -> str:
        """The parts that differ, each as it was and as it is."""
        pairs = zip(before[2:5], self[2:5], strict=True)
        changes = [f"{old or 'defaults'} -> {new or 'defaults'}" for old, new in pairs if old != new]
        return self._commented(f"{self.results} = {self.title}{': ' * bool(changes)}{'; '.join(changes)}")

    def _commented(self, text: str) -> str:
        return f"{text}  # {self.sources}" if self.sources else text


class History:
    """An observer of the passes. It writes nothing until the plan stands, since sizes may yet turn out to be equal."""

    def __init__(self) -> None:
        self._graphs: list[tuple[str, str, list[_State]]] = []
        self._idle: list[str] = []

    def __call__(self, name: str, graph: Graph, outcome: str) -> None:
        if outcome == NO_CHANGE:
            self._idle.append(name)
        else:
            states = [_State(replace(node), tuple(y.type for y in node.outputs)) for node in graph.nodes]
            self._graphs.append((name, outcome, states))

    def lines(self, names: SizeNames) -> Iterator[str]:
        before = None
        for name, outcome, states in self._graphs:
            after = {state.node.outputs[0].index: _line(state, names) for state in states}
            if before is not None:
                yield f"== After {name}: {outcome} =="
                yield from _differences(before, after)
                yield from _placements(before, after)
                yield ""
            before = after
        active = {name for name, _, _ in self._graphs}
        if idle := [name for name in dict.fromkeys(self._idle) if name not in active]:
            yield from ("== Passes that changed nothing ==", *text.wrapped("  ", idle), "")


def _line(state: _State, names: SizeNames) -> _Line:
    node = state.node
    results, inputs = (", ".join(f"%{x.index}" for x in side) for side in (node.outputs, node.inputs))
    head = facts.title(node), results, ", ".join(str(names.within(each)) for each in state.types)
    if isinstance(node.op, ops.Permute):
        return _Line(*head, f"[{facts.place(node)}]", f"({inputs})", "", "", False)
    is_adapter = node.implied and isinstance(node.op, ops.Transpose)
    attributes = text.attributes(names.within(node.op))
    return _Line(*head, attributes, f"({inputs})", text.sources(node), facts.place(node), is_adapter)


def _differences(before: dict[int, _Line], after: dict[int, _Line]) -> Iterator[str]:
    """Both are in running order, by the index of a node's first result. What is gone stands before its replacement."""
    kept = {index for index, line in after.items() if index in before and before[index].title == line.title}
    earlier, passed, added = iter(before), set(), []

    def gone_before(stop: int | None) -> Iterator[str]:
        while stop not in passed and (index := next(earlier, None)) is not None:
            passed.add(index)
            if index not in kept and not before[index].is_adapter:
                yield f"- {before[index].whole()}"

    for index, line in after.items():
        if index not in kept:
            added.append(f"+ {line.whole()}")
            continue
        yield from (*gone_before(index), *added)
        added.clear()
        if line._replace(place="") != before[index]._replace(place=""):
            yield f"~ {line.since(before[index])}"
    yield from (*gone_before(None), *added)
    adapters = [line.results for index, line in before.items() if line.is_adapter and index not in kept]
    yield from text.wrapped("- Transposes of the import: ", adapters)


def _placements(before: dict[int, _Line], after: dict[int, _Line]) -> Iterator[str]:
    placed = defaultdict(list)
    for index, line in after.items():
        if line.place and (index not in before or before[index].place != line.place):
            placed[line.place].append(f"%{index}")
    for place, results in placed.items():
        yield from text.wrapped(f"  [{place}] ", results)
