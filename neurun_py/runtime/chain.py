"""A model as a chain of stages: each runs, then its branches and loops, and their results bind the next."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from neurun_py.errors import NeurunError
from neurun_py.executable.controls import Control, item_name
from neurun_py.executable.ranges import Feed
from neurun_py.executable.tuples import Record
from neurun_py.runtime import controls
from neurun_py.runtime.caches import Caches
from neurun_py.runtime.controls import Arrays, Call
from neurun_py.runtime.plans import Chosen, Plan, Plans, placeholder

# It is told of each stage that is about to run.
Watcher = Callable[[Chosen, Feed], None]

_MOST_DRAWN_ELEMENTS = 8


def _likely_count() -> int:
    return 32


def run(plans: Plans, feed: Arrays, watch: Watcher | None = None, caches: Caches | None = None) -> Arrays:
    """The outputs of a model, for a checked feed."""
    plan, results = _run_stage(plans, feed, watch, caches)
    return results if plan.is_whole else finish(plans, plan, feed, results, watch, caches)


def finish(
    plans: Plans, plan: Plan, feed: Arrays, results: Arrays, watch: Watcher | None = None, caches: Caches | None = None
) -> Arrays:
    """The outputs of a model whose first stage has given these results."""
    arrays = feed
    while True:
        arrays = _joined(arrays, results, plan)
        for control in plan.executable.controls:
            sketch = Sketch(takes_latest=False).bodies(plan)
            arrays |= controls.run(control, arrays, _caller(plan, watch), sketch, plans.origin)
        if plan.executable.rest is None:
            return _outputs(plans, arrays)
        plan, results = _run_stage(plan.inner[plan.executable.rest], arrays, watch, caches)


def _run_stage(plans: Plans, arrays: Arrays, watch: Watcher | None, caches: Caches | None) -> tuple[Plan, Arrays]:
    feed, latest = _feed_of(plans, arrays), plans.latest
    if latest and not watch and (results := latest.plan.repeat(feed, caches)) is not None:
        return latest.plan, results
    chosen = plans.choose(feed)
    if watch:
        watch(chosen, feed)
    return chosen.plan, chosen.plan.run(feed, chosen.sizes, caches)


class Section(Record):
    """A stage for the dump. Where it cannot be planned without data, `chosen` is None and `problem` says why."""

    path: tuple[str, ...]  # such as ("stage 1", 'node 3 (Loop "steps")', "body", "stage 1")
    plans: Plans
    chosen: Chosen | None
    problem: str = ""


def sections(plans: Plans, feed: Arrays) -> list[Section]:
    """Every stage and body, without running any. Each comes with its latest plan, or else with one for likely data."""
    sketch = Sketch()
    try:
        sketch.model(plans, feed, ())
    except NeurunError:
        if not sketch.found[0].chosen:
            raise
    return sketch.found


def likely_results(chosen: Chosen, draw: Callable[[], int] = _likely_count) -> Iterator[tuple[str, np.ndarray]]:
    """Arrays of the shapes that a plan gives. They have its values too, where the shapes alone decide those.

    `draw` gives a count, and any other integer that only a run would give.
    """
    executable = chosen.plan.executable
    last = max((slot for y in executable.outputs for slot in (*y.shape, *(y.elements or ()))), default=0)
    # Instructions stand in the order of their results' slots.
    slots = executable.formulas.evaluate(chosen.sizes, int(executable.formulas.code[:, 1].searchsorted(last, "right")))
    assert slots is not None
    for output in executable.outputs:
        shape = list(map(slots.item, output.shape))
        if output.counted:
            axis, _ = output.counted
            shape[axis] = min(shape[axis], max(draw(), 0))
        if output.constant is not None:
            yield output.name, output.constant
        elif output.elements is not None:
            numbers = slots.view(np.float64) if output.dtype.kind == "f" else slots
            yield output.name, numbers[list(output.elements)].astype(output.dtype).reshape(shape)
        elif output.dtype.kind in "iu" and math.prod(shape) <= _MOST_DRAWN_ELEMENTS:
            yield output.name, np.array([draw() for _ in range(math.prod(shape))]).astype(output.dtype).reshape(shape)
        else:
            yield output.name, placeholder(shape, output.dtype, draw())


class Sketch:
    """Passes placeholders of the right shapes from plan to plan."""

    def __init__(self, draw: Callable[[], int] = _likely_count, takes_latest: bool = True) -> None:
        self.found: list[Section] = []
        self.draw, self._takes_latest = draw, takes_latest

    def model(self, plans: Plans, feed: Arrays, path: tuple[str, ...]) -> Arrays:
        arrays, stage, number = feed, plans, 1
        while True:
            here = (*path, f"stage {number}")
            try:
                chosen = (self._takes_latest and stage.latest) or self.choose(stage, _feed_of(stage, arrays))
            except NeurunError as error:
                self.found.append(Section(here, stage, None, str(error)))
                raise
            self.found.append(Section(here, stage, chosen))
            plan = chosen.plan
            arrays = _joined(arrays, self.results(chosen), plan)
            for control in plan.executable.controls:
                arrays |= self.controlled(control, arrays, self.bodies(plan, (*here, control.title)), plans.origin)
            if plan.executable.rest is None:
                return _outputs(plans, arrays)
            stage, number = plan.inner[plan.executable.rest], number + 1

    def choose(self, stage: Plans, feed: Feed) -> Chosen:
        return stage.choose(feed)

    def results(self, chosen: Chosen) -> Arrays:
        return dict(likely_results(chosen, self.draw))

    def controlled(self, control: Control, arrays: Arrays, bodies: Call, origin: str) -> Arrays:
        return controls.sketch(control, arrays, bodies, origin)

    def bodies(self, plan: Plan, path: tuple[str, ...] = ()) -> Call:
        def sketch(model: int, feed: Arrays) -> Arrays:
            bodies = (body for control in plan.executable.controls for body in control.bodies)
            role = next(body.role for body in bodies if body.model == model)
            return self.model(plan.inner[model], feed, (*path, role))

        return sketch


def _caller(plan: Plan, watch: Watcher | None) -> Call:
    return lambda model, feed: run(plan.inner[model], feed, watch)


def _feed_of(plans: Plans, arrays: Arrays) -> dict[str, np.ndarray]:
    feed = {}
    for spec in plans.interface.inputs:
        value = arrays[spec.name]
        if type(value) is list:
            feed.update({item_name(spec.name, index): item for index, item in enumerate(value)})
        else:
            feed[spec.name] = value
    return feed


def _joined(arrays: Arrays, results: Arrays, plan: Plan) -> Arrays:
    sequences = plan.executable.sequences
    return arrays | results | {name: [results[item] for item in items] for name, items in sequences.items()}


def _outputs(plans: Plans, arrays: Arrays) -> Arrays:
    assigned = [name for name in plans.interface.carried if type(arrays.get(name)) is np.ndarray]
    return {name: arrays[name] for name in (*[spec.name for spec in plans.interface.outputs], *assigned)}
