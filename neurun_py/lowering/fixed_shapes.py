"""Questions about nodes with open dimensions, for a backend that knows only fixed ones.

It is asked about a copy. A refusal may depend on the sizes in any way, so it is asked for the shapes at hand, and left
as a check that each further shape must pass. A cost is asked for typical shapes, as those of all backends are.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from neurun_py.contract import Backend, Group, Step, WeightStore
from neurun_py.errors import ModelError
from neurun_py.ir import Node
from neurun_py.ir.fixing import FixedCopy, has_open_sizes
from neurun_py.ir.ops.base import InvalidOperation
from neurun_py.ir.symbolic import Trace, ValueOf, example_of
from neurun_py.ir.verifier import verify_node

Question = Callable[..., Any]  # it takes nodes


class WithFixedShapes(Backend):
    def __init__(self, backend: Backend, trace: Trace) -> None:
        super().__init__(backend.options)
        self._backend, self._trace = backend, trace
        self.name = backend.name  # type: ignore[misc]

    def refusal(self, node: Node) -> str | None:
        return self._checked(self._backend.refusal, [node], gist=lambda reason: reason is None)

    def cost(self, node: Node) -> float:
        return self._estimated(self._backend.cost, [node])

    def absorbs(self, producer: Node, consumer: Node) -> bool:
        return self._estimated(self._backend.absorbs, [producer, consumer])

    def compile(self, group: Group, weights: WeightStore) -> Step:
        raise TypeError("steps are made by `compiler.shaped_steps`")

    def _checked(self, question: Question, nodes: Sequence[Node], gist: Callable[[Any], Any] = lambda x: x) -> Any:
        """The answer for the shapes at hand. The plan serves only shapes that give one with the same gist."""
        # The passes go on to change the graph, so the check keeps a copy.
        kept = FixedCopy(_with_neighbours(nodes), lambda value: value)
        ask = functools.partial(_asked, question, list(kept.nodes.values()), [kept.nodes[node] for node in nodes])
        answer = ask(example_of)
        if any(map(has_open_sizes, kept.nodes)):
            self._trace.checks.append(lambda value_of: gist(ask(value_of)) == gist(answer))
        return answer

    def _estimated(self, question: Question, nodes: Sequence[Node]) -> Any:
        """A backend owes no estimate for a node that it refuses, or that makes no sense at typical shapes."""
        copy = FixedCopy(_with_neighbours(nodes), lambda value: self._trace.typical_of(value.terms))
        shown = [copy.nodes[node] for node in nodes]
        if all(_is_valid(node) and self._backend.refusal(node) is None for node in shown):
            return question(*shown)
        return self._checked(question, nodes)


def _with_neighbours(nodes: Sequence[Node]) -> list[Node]:
    producers = [x.producer for node in nodes for x in node.inputs if x.producer]
    consumers = [consumer for node in nodes for y in node.outputs for consumer in y.consumers]
    return list(dict.fromkeys([*producers, *nodes, *consumers]))


def _asked(question: Question, around: Sequence[Node], nodes: Sequence[Node], value_of: ValueOf) -> Any:
    copy = FixedCopy(around, value_of)
    return question(*[copy.nodes[node] for node in nodes])


def _is_valid(node: Node) -> bool:
    with contextlib.suppress(InvalidOperation, ModelError):
        verify_node(node)
        return True
    return False
