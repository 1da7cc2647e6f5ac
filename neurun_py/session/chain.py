"""A model as a chain of stages: each runs, then its branches and loops, and their results bind the next."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from neurun_py.errors import NeurunError
from neurun_py.executable.controls import item_name
from neurun_py.frontends import Model
from neurun_py.ir import Graph, ops
from neurun_py.runtime import controls
from neurun_py.runtime.controls import Arrays, Call
from neurun_py.runtime.outside import Caches
from neurun_py.session.plans import Chosen, Feed, PlanCache, StagePlan, placeholder

# It is told of each stage that is about to run.
Watcher = Callable[[PlanCache, Chosen, Feed], None]

# What a sketch takes for a count, and for any other integer that only a run would give.
_LIKELY_COUNT = 32


def run(cache: PlanCache, feed: Arrays, watch: Watcher | None = None, caches: Caches | None = None) -> Arrays:
    """The outputs of the cache's model, for a checked feed."""
    arrays, stages = feed, cache
    while True:
        own = _feed_of(stages.model, arrays)
        chosen = stages.choose(own)
        if watch:
            watch(stages, chosen, own)
        plan, stage = chosen.plan, chosen.plan.stage
        results = plan.program.run(own, chosen.sizes, caches) if stage.graph.outputs else {}
        if stages is cache and stage.is_whole:
            return results
        arrays = _joined(arrays, results, plan)
        for control in stage.controls:
            arrays |= controls.run(
                control, arrays, _caller(plan, watch), _Sketch(_LIKELY_COUNT).bodies(plan), cache.model.origin
            )
        if stage.rest is None:
            assigned = [name for name in cache.model.carried if type(arrays.get(name)) is np.ndarray]
            return {name: arrays[name] for name in (*(spec.name for spec in cache.model.outputs), *assigned)}
        stages = plan.inner[stage.rest]


class Section(NamedTuple):
    """A stage for the dump. Where it cannot be planned without data, `chosen` is None and `problem` says why."""

    path: tuple[str, ...]  # such as ("stage 1", 'node 3 (Loop "steps")', "body", "stage 1")
    cache: PlanCache
    chosen: Chosen | None
    problem: str = ""


def sections(cache: PlanCache, feed: Arrays, count: int | None = None) -> list[Section]:
    """Every stage and body, without running any.

    Each comes with its latest plan, or else with one for likely data. Given a `count`, that stands for every integer
    that only a run would give, and the latest plans play no part.
    """
    sketch = _Sketch(count)
    try:
        sketch.model(cache, feed, ())
    except NeurunError:
        if not sketch.found[0].chosen:
            raise
    return sketch.found


class _Sketch:
    """Passes placeholders of the right shapes from plan to plan."""

    def __init__(self, count: int | None) -> None:
        self.found: list[Section] = []
        self._takes_latest = count is None
        self._count = _LIKELY_COUNT if count is None else count

    def model(self, cache: PlanCache, feed: Arrays, path: tuple[str, ...]) -> Arrays:
        arrays, stages, number = feed, cache, 1
        while True:
            here = (*path, f"stage {number}")
            try:
                chosen = (self._takes_latest and stages.latest) or stages.choose(_feed_of(stages.model, arrays))
            except NeurunError as error:
                self.found.append(Section(here, stages, None, str(error)))
                raise
            self.found.append(Section(here, stages, chosen))
            plan, stage = chosen.plan, chosen.plan.stage
            arrays = _joined(arrays, dict(self._outputs(plan.program.at(chosen.sizes).plan.graph)), plan)
            for control in stage.controls:
                arrays |= controls.sketch(
                    control, arrays, self.bodies(plan, (*here, control.title)), cache.model.origin
                )
            if stage.rest is None:
                return {spec.name: arrays[spec.name] for spec in cache.model.outputs}
            stages, number = plan.inner[stage.rest], number + 1

    def bodies(self, plan: StagePlan, path: tuple[str, ...] = ()) -> Call:
        def sketch(model: int, feed: Arrays) -> Arrays:
            role = next(body.role for each in plan.stage.controls for body in each.bodies if body.model == model)
            return self.model(plan.inner[model], feed, (*path, role))

        return sketch

    def _outputs(self, graph: Graph) -> Iterator[tuple[str, np.ndarray]]:
        for name, operand in graph.outputs.items():
            source, shape = operand, list(operand.shape)
            while source.producer and isinstance(source.producer.op, ops.Permute):
                (source,) = source.producer.inputs
            if name in graph.counts:
                shape[graph.counts[name][0]] = min(shape[graph.counts[name][0]], self._count)
            if operand.constant:
                yield name, operand.data
            elif source.producer and isinstance(op := source.producer.op, ops.Sizes):
                yield name, np.array(op.values, operand.dtype).reshape(shape)
            else:
                yield name, placeholder(shape, operand.dtype, self._count)


def _caller(plan: StagePlan, watch: Watcher | None) -> Call:
    return lambda model, feed: run(plan.inner[model], feed, watch)


def _feed_of(model: Model, arrays: Arrays) -> Feed:
    feed = {}
    for spec in model.inputs:
        value = arrays[spec.name]
        if type(value) is list:
            feed.update({item_name(spec.name, index): item for index, item in enumerate(value)})
        else:
            feed[spec.name] = value
    return feed


def _joined(arrays: Arrays, results: Arrays, plan: StagePlan) -> Arrays:
    return arrays | results | {name: [results[item] for item in items] for name, items in plan.stage.sequences.items()}
