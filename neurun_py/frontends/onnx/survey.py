"""Finds at load what only converters can refuse, by trial imports in which all that a run decides is guessed.

A guess may be wrong, so a node counts as refused only where no trial imports it, and either two refuse it or nothing
was guessed. What a trial cannot reach is refused by the import that meets it.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from neurun_py.errors import NeurunError, UnsupportedError
from neurun_py.frontends.known import KnownValues, NotKnown
from neurun_py.frontends.model import ValueNeeded
from neurun_py.frontends.onnx.converters.control import ScanForm, number_shape
from neurun_py.frontends.onnx.converters.random import generators
from neurun_py.frontends.onnx.file import FileGraph, FileNode
from neurun_py.frontends.onnx.importer import Importer, function_body
from neurun_py.frontends.onnx.scope import Scope
from neurun_py.frontends.stages import Counted, Value
from neurun_py.ir import Graph, Operand, Shape, TensorSpec, TensorType
from neurun_py.ir.tensor import BOOL, FLOAT16, FLOAT32, INT64

# For a batch and for a value that decides a setting, and for any other open dimension.
_GUESSES = ((1, 64), (2, 224), (1, 4096))


class _Unreached(Exception):
    """The trial lacks one of the node's inputs."""


class _GuessedValues(KnownValues):
    def __init__(self, graph: Graph, guess: Callable[[], int]) -> None:
        super().__init__(graph, {})
        self._guess = guess

    def of(self, x: Operand) -> np.ndarray:
        try:
            return super().of(x)
        except (NotKnown, ValueNeeded):
            return np.full(x.shape, self._guess() % 2 if x.dtype == BOOL else self._guess(), x.dtype)


class _Trial:
    def __init__(
        self, origin: str, guesses: tuple[int, int], inferred: Mapping[str, TensorSpec], seeded: Mapping[FileNode, str]
    ) -> None:
        self.refused: dict[tuple[str, str], FileNode] = {}  # by the node's title and the cause
        self.imported: set[str] = set()
        self.has_guessed = self.has_gaps = False
        self._guesses, self._inferred = guesses, inferred
        self._graph = Graph(origin)
        self._importer = Importer(self._graph, _GuessedValues(self._graph, self._guess), seeded)
        self._importer.variables.values.update({name: self._unknown((), INT64) for name in seeded.values()})

    def _guess(self, is_extent: bool = False) -> int:
        self.has_guessed = True
        return self._guesses[is_extent]

    def like(self, spec: TensorSpec) -> Operand:
        """A decoder's mask covers its past and its new tokens, which an empty past lets any guess meet."""
        shape = [
            extent
            if isinstance(extent, int)
            else self._guess(axis > 0 or len(spec.shape) == 1) * (not _is_past(extent))
            for axis, extent in enumerate(spec.shape)
        ]
        return self._unknown(tuple(shape), FLOAT32 if spec.dtype == FLOAT16 else spec.dtype)

    def _unknown(self, shape: Shape, dtype: np.dtype) -> Operand:
        return self._graph.new_operand(TensorType(shape, dtype))

    def run(self, graph: FileGraph, inputs: Sequence[Value], parent: Scope | None = None) -> list[Value]:
        """The outputs, with None for those that it cannot tell."""
        scope = Scope(self._graph, graph, parent)
        scope.update(dict.fromkeys(graph.inputs) | dict(zip(graph.inputs, inputs, strict=False)))
        for node in graph.nodes:
            try:
                self._add(node, scope)
            except (NeurunError, NotKnown, _Unreached) as error:
                if isinstance(error, UnsupportedError):
                    self.refused[str(node), str(error).removeprefix(f"{self._graph.origin}: {node}: ")] = node
                self.has_gaps = True
                for name in filter(None, node.outputs):
                    scope[name] = self.like(self._inferred[name]) if name in self._inferred else None
        return [scope.get(name) for name in graph.outputs]

    def _add(self, node: FileNode, scope: Scope) -> None:
        with self._importer.blaming(node):
            inputs = [scope[name] for name in node.inputs]
            if not node.lacking and any(x is None for name, x in zip(node.inputs, inputs, strict=True) if name):
                raise _Unreached
            if (node.body or node.subgraphs) and not (node.lacking or node.custom):
                scope.update(zip(node.outputs, self._through_bodies(node, inputs, scope), strict=False), **{"": None})
                return
        if node.custom:
            raise _Unreached  # a user's code sees real shapes only
        for name in self._importer.add(node, scope):
            counted = scope[name]
            assert isinstance(counted, Counted)
            shape = list(counted.padded.shape)
            shape[counted.axis] = self._guess()
            scope[name] = self._unknown(tuple(shape), counted.padded.dtype)
        self.imported.add(str(node))

    def _through_bodies(self, node: FileNode, inputs: list[Value], scope: Scope) -> list[Value]:
        if node.body:
            return self.run(function_body(node, inputs), inputs)
        if node.kind == "If":
            return self._branch(node, inputs[0], scope)
        body = node.attributes["body"]
        if node.kind == "Loop":
            states, axes = len(inputs) - 2, [0] * len(body.outputs)
            counters = self._unknown(number_shape(body), INT64), self._unknown((), BOOL)
            results = self.run(body, [*counters, *map(self._varied, inputs[2:])], scope)[1:]
        else:
            form = ScanForm.of(node)
            states, axes = form.states, [axis for axis, _ in form.outputs]
            pieces = [self._varied(x, drop=axis) for x, (axis, _) in zip(inputs[states:], form.inputs, strict=True)]
            results = self.run(body, [*map(self._varied, inputs[:states]), *pieces], scope)
        collected = (self._varied(x, add=axis) for x, axis in zip(results[states:], axes, strict=False))
        return [*map(self._varied, results[:states]), *collected]

    def _varied(self, x: Value, drop: int | None = None, add: int | None = None) -> Value:
        """What a loop makes of a value: one that is not known, and may have an axis less or more."""
        self.has_guessed = True
        if not isinstance(x, Operand):
            return x
        shape = list(x.shape)
        if drop is not None:
            del shape[drop]
        if add is not None:
            shape.insert(add % (len(shape) + 1), self._guess())
        return self._unknown(tuple(shape), x.dtype)

    def _branch(self, node: FileNode, condition: Value, scope: Scope) -> list[Value]:
        """A branch may hold what is refused until it is taken."""
        assert isinstance(condition, Operand)
        branches = [node.attributes["then_branch"], node.attributes["else_branch"]]
        if condition.constant:
            branches = branches if condition.data.all() else branches[::-1]
            if not self.has_guessed:
                return self.run(branches[0], [], scope)
        self.has_guessed, before, of_both = True, self.refused, dict[tuple[str, str], FileNode]()
        for graph in branches:
            self.refused = {}
            results = self.run(graph, [], scope)
            if not self.refused:
                self.refused = before
                return results
            of_both |= self.refused
        self.refused = before | of_both
        return results


def _is_past(extent: object) -> bool:
    return str(extent).startswith("past") and "+" not in str(extent)


def refused_nodes(
    origin: str, graph: FileGraph, inputs: Sequence[TensorSpec | None], inferred: Mapping[str, TensorSpec]
) -> list[tuple[FileNode, str]]:
    """Each with its cause. An input of unknown rank is None. Trials go on past a refused node with `inferred` types."""
    trials, seeded = [], generators(graph)
    for guesses in _GUESSES:
        trials.append(trial := _Trial(origin, guesses, inferred, seeded))
        trial.run(graph, [trial.like(spec) if spec else None for spec in inputs])
        if not (trial.has_gaps and trial.has_guessed):
            break
    counts = Counter(key for trial in trials for key in trial.refused)
    nodes = {key: node for trial in trials for key, node in trial.refused.items()}
    passed = {title for trial in trials for title in trial.imported - {title for title, _ in trial.refused}}
    return [
        (nodes[key], key[1]) for key, count in counts.items() if count >= min(2, len(trials)) and key[0] not in passed
    ]
