"""A plan's Python steps for each set of shapes in its range. Those steps are compiled for fixed shapes alone."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from neurun_py.building import collection_paused
from neurun_py.contract import Group, Step, WeightStore
from neurun_py.executable.records import Sizes
from neurun_py.ir import Graph
from neurun_py.ir.fixing import FixedCopy
from neurun_py.ir.symbolic import ValueOf

MOST_SHAPES = 64  # the least recently used goes first


class Shaped(NamedTuple):
    steps: Mapping[Group, Step]
    weights: WeightStore  # keeps what these steps have uploaded


class ShapedSteps:
    def __init__(
        self,
        graph: Graph,
        groups: Mapping[Group, str | None],
        compile_group: Callable[[str | None, Group, WeightStore], Step],
        new_weights: Callable[[], WeightStore],
        groups_alike: Callable[[FixedCopy], bool] | None,
    ) -> None:
        """`groups` have open dimensions, each with its backend.

        Where a backend has been shown a copy of the whole graph, `groups_alike` says whether it would form the same
        groups in another copy.
        """
        assert graph.trace
        self._graph, self._trace, self._groups = graph, graph.trace, groups
        self._compile, self._new_weights, self._groups_alike = compile_group, new_weights, groups_alike
        self._made: OrderedDict[str, Shaped | None] = OrderedDict()

    def for_shapes(self, sizes: Sizes) -> Shaped | None:
        """For sizes within the guards. None where a backend would decide otherwise than it did for this plan."""
        key = _key(sizes)
        try:
            self._made.move_to_end(key)
            return self._made[key]
        except KeyError:
            pass
        made = self._made[key] = self._make(sizes)
        if len(self._made) > MOST_SHAPES:
            self._made.popitem(last=False)
        return made

    def start_with(self, example: FixedCopy, steps: Mapping[Group, Step]) -> None:
        """Take the steps that were compiled with the plan, so that no backend compiles one twice."""
        self._made[_key([self._trace.examples[n] for n in self._trace.inputs.values()])] = self._shaped(example, steps)

    def _make(self, sizes: Sizes) -> Shaped | None:
        value_of = self._trace.evaluator(dict(zip(self._trace.inputs, sizes, strict=True)))
        # The steps of `reference` alone are made so quickly that a run should not wait for another thread's compiler.
        with collection_paused() if self._groups_alike or self._trace.checks else contextlib.nullcontext():
            if not all(_passes(check, value_of) for check in self._trace.checks):
                return None
            if not self._groups_alike:
                return self._shaped(FixedCopy([node for group in self._groups for node in group.nodes], value_of), {})
            copy = FixedCopy.of(self._graph, value_of)
            return self._shaped(copy, {}) if self._groups_alike(copy) else None

    def _shaped(self, copy: FixedCopy, ready: Mapping[Group, Step]) -> Shaped:
        weights = self._new_weights()
        steps = {
            group: ready[group] if group in ready else self._compile(name, copied(group, copy), weights)
            for group, name in self._groups.items()
        }
        return Shaped(steps, weights)


def copied(group: Group, copy: FixedCopy) -> Group:
    return Group(tuple(copy.nodes[node] for node in group.nodes))


def _passes(check: Callable[[ValueOf], bool], value_of: ValueOf) -> bool:
    try:
        return check(value_of)
    except Exception:
        return False  # a new plan asks the backend again, and its error names the node


def _key(sizes: Sizes) -> str:
    return repr(list(sizes))  # which tells 0.0 from -0.0
