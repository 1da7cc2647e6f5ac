"""Finds the plans behind a first stage: those of later stages, of bodies, and of a stream's variables.

Their shapes come from data, so no range names them. Placeholders go from plan to plan instead, with a number drawn for
each count, condition and size that only a run would give.
"""

import contextlib
import functools
import itertools
import logging
import random
from collections import Counter
from collections.abc import Callable, Collection

import numpy as np

from neurun_py.compiler.stages import holds
from neurun_py.errors import NeurunError, UnfitInputError, UnsupportedError
from neurun_py.executable.controls import Control, Loop
from neurun_py.executable.ranges import Feed, signature
from neurun_py.ir import Graph, Operand
from neurun_py.runtime import chain, controls
from neurun_py.runtime.controls import Arrays, Call
from neurun_py.runtime.plans import Chosen, Plan, Plans, placeholder
from neurun_py.session.loaded import LoadedModel

logger = logging.getLogger("neurun_py.compile")

MOST_PLANS_OF_A_STAGE = 256
LARGEST_DRAW = 1 << 17
_SMALL_DRAWS = 40
_TRIALS_WITHOUT_NEWS = 150  # after so many in a row, the search ends
_MOST_PASSES = 70  # of a loop or a stream whose state grows
_PLANS_TO_A_LINE = 10  # of progress
_FIRST = ("stage 1",)

_Failures = dict[tuple[Plans, object], list[UnfitInputError]]  # by the stage and the signature


class _TooManyPlans(Exception):
    """No NeurunError, which a sketch would take for data that does not fit."""


class _EnoughPasses(Exception):
    pass


class Explorer:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._random = random.Random(0)
        self._found: dict[Plan, tuple[str, ...]] = {}  # with the path of the stage
        self._failures: _Failures = {}
        self._entered: list[tuple[Plan, Plans, Feed]] = []  # later stages that lead on to others, each with a feed

    @property
    def plans(self) -> list[Plan]:
        return list(self._found)

    def explore(self, first: Plan, feed_at: Callable[[int], Feed], indices: np.ndarray) -> None:
        """`feed_at` gives a feed that `first` serves for each of the `indices`."""
        self._add(first, _FIRST)
        if first.is_whole and not self._loaded.variables:
            return
        try:
            for index in dict.fromkeys(indices[[0, -1]].tolist()):
                self._sweep(feed_at(index))
            quiet = 0
            while quiet < _TRIALS_WITHOUT_NEWS:
                before = len(self._found)
                self._trial(feed_at(int(indices[self._draw_below(len(indices))])), self._draw)
                quiet = quiet + 1 if len(self._found) == before else 0
            # Few trials from the start get far, so each plan's next stage has trials of its own.
            while self._entered:
                plan, stage, feed = self._entered.pop()
                for _ in range(_TRIALS_WITHOUT_NEWS):
                    self._follow(
                        _Trial(self._draw, self._failures, [stage, *plan.inner]), stage, feed, self._found[plan]
                    )
        except _TooManyPlans as error:
            raise UnsupportedError(f"{self._loaded.origin}: {error}") from None

    def _sweep(self, feed: Feed) -> None:
        """With one number for all draws: each small one, and between the larger ones wherever the plans change."""
        numbers = [
            -LARGEST_DRAW,
            *range(-2, _SMALL_DRAWS),
            *(1 << bits for bits in range(6, LARGEST_DRAW.bit_length())),
        ]
        outcomes = {number: self._trial(feed, itertools.repeat(number).__next__) for number in numbers}
        gaps = list(itertools.pairwise(numbers))
        for low, high in gaps:
            if high - low > 1 and outcomes[low] != outcomes[high]:
                middle = (low + high) // 2
                outcomes[middle] = self._trial(feed, itertools.repeat(middle).__next__)
                gaps += [(low, middle), (middle, high)]

    def _draw(self) -> int:
        return self._draw_below(self._random.choice([3, _SMALL_DRAWS, LARGEST_DRAW]))

    def _draw_below(self, stop: int) -> int:
        """Each number of digits is as likely as any other."""
        return min(int((stop + 1) ** self._random.random()), stop) - 1

    def _trial(self, feed: Feed, draw: Callable[[], int]) -> frozenset[object]:
        """The plans that it meets."""
        loaded = self._loaded
        met = self._follow(_Trial(draw, self._failures), loaded.plans, feed, ())[0]
        state = loaded.variables.initial(feed) if loaded.variables else {}
        for _ in range(_MOST_PASSES if loaded.variables else 0):
            assert loaded.variables
            plans, arrays = loaded.variables.holding(state), {**state, **feed}
            own, path = {name: arrays[name] for name in plans.specs}, (f"a stream with [{','.join(sorted(state))}]",)
            more, results = self._follow(_Trial(draw, self._failures), plans, own, path)
            met |= more
            following = state | {name: results[name] for name in loaded.interface.variables if name in results}
            if _types(following) == _types(state):
                break
            state = following
        return frozenset(met)

    def _follow(self, trial: "_Trial", plans: Plans, feed: Feed, path: tuple[str, ...]) -> tuple[set[Plan], Arrays]:
        results = {}
        with contextlib.suppress(NeurunError):
            results = trial.model(plans, dict(feed), path)
        met = set()
        for place, stage, chosen, _ in trial.found:
            if chosen:
                met.add(plan := chosen.plan)
                if (
                    plan not in self._found
                    and plan.inner
                    and stage.interface.name
                    and not _has_sequences(stage, chosen)
                ):
                    self._entered.append((plan, stage, chosen.example.feed()))
                self._add(plan, place)
        return met, results

    def _add(self, plan: Plan, path: tuple[str, ...]) -> None:
        if plan not in self._found:
            self._found[plan] = path
            if path != _FIRST and Counter(self._found.values())[path] > MOST_PLANS_OF_A_STAGE:
                raise _TooManyPlans(f"{', '.join(path)} needs a plan for each size or value that the data gives it")
            if path != _FIRST and len(self._found) % _PLANS_TO_A_LINE == 0:
                logger.info("%d plans so far, with later stages and bodies", len(self._found))


class _Trial(chain.Sketch):
    def __init__(self, draw: Callable[[], int], failures: _Failures, only: Collection[Plans] | None = None) -> None:
        super().__init__(draw, takes_latest=False)
        self._failures, self._only = failures, only

    def choose(self, stage: Plans, feed: Feed) -> Chosen:
        """Many drawn sizes do not go together, and compiling would find that anew each time."""
        if self._only is not None and stage not in self._only:
            raise NeurunError("the trial ends here")
        failures = self._failures.setdefault((stage, signature(stage.specs, feed)), [])
        for error in failures:
            if holds(error.shapes, feed):  # type: ignore[arg-type]
                raise error.with_traceback(None)
        try:
            return stage.choose(feed)
        except UnfitInputError as error:
            failures.append(error)
            raise

    def results(self, chosen: Chosen) -> Arrays:
        """Counts that are computed alike are drawn once."""
        arrays, lengths = super().results(chosen), dict[int, int]()
        for y in chosen.plan.executable.outputs:
            if y.counted:
                (axis, count), shape = y.counted, list(arrays[y.name].shape)
                number = _value_numbers(chosen.plan.compiled.get().program.lowered.graph)[count]
                shape[axis] = lengths.setdefault(number, shape[axis])
                arrays[y.name] = placeholder(shape, y.dtype, self.draw())
        return arrays

    def controlled(self, control: Control, arrays: Arrays, bodies: Call, origin: str) -> Arrays:
        """Each body is sketched, and then the control goes the way that the drawn data steers it."""
        sketched = controls.sketch(control, arrays, bodies, origin, passes=max(self.draw(), 0))
        passes, latest = itertools.count(), dict[int, object]()

        def call(model: int, feed: Arrays) -> Arrays:
            number, is_repeat = next(passes), latest.get(model) == _types(feed)
            latest[model] = _types(feed)
            if number > _MOST_PASSES or (is_repeat and number > 2 * len(control.bodies)):
                raise _EnoughPasses
            return bodies(model, feed)

        with contextlib.suppress(_EnoughPasses):
            results = controls.run(control, arrays, call, bodies, origin)
            return sketched if isinstance(control, Loop) and self.draw() > _MOST_PASSES else results
        return sketched


@functools.lru_cache(maxsize=256)
def _value_numbers(graph: Graph) -> dict[str, int]:
    """For each output. Those that the same operations compute from the same inputs get the same number."""
    known: dict[object, int] = {}
    numbers: dict[Operand, int] = {}

    def number(x: Operand) -> int:
        return numbers[x] if x in numbers else known.setdefault(x.constant.key if x.constant else x, len(known))

    for node in graph.nodes:
        recipe = repr(node.op), *map(number, node.inputs)
        for index, y in enumerate(node.outputs):
            numbers[y] = known.setdefault((recipe, index, repr(y.shape)), len(known))
    return {name: number(y) for name, y in graph.outputs.items()}


def _has_sequences(stage: Plans, chosen: Chosen) -> bool:
    return stage.specs.keys() != {name for name, _, _ in chosen.example.types}


def _types(arrays: Arrays) -> object:
    return {name: len(x) if type(x) is list else x is not None and (x.shape, x.dtype) for name, x in arrays.items()}
