"""Finds the plans behind a first stage: those of later stages, of bodies, and of a stream's variables.

Their shapes come from data, so no range names them. Placeholders go from plan to plan instead, with a number drawn for
each count, condition and size that only a run would give.
"""

import contextlib
import itertools
import random
from collections.abc import Callable

import numpy as np

from neurun_py.errors import NeurunError, UnsupportedError
from neurun_py.executable.controls import Control, Loop
from neurun_py.executable.ranges import Feed
from neurun_py.runtime import chain, controls
from neurun_py.runtime.controls import Arrays, Call
from neurun_py.runtime.plans import Plan, Plans
from neurun_py.session.loaded import LoadedModel

MOST_PLANS_OF_A_STAGE = 128
LARGEST_DRAW = 1 << 17
_SMALL_DRAWS = 40
_TRIALS_WITHOUT_NEWS = 150  # after so many in a row, the search ends
_MOST_PASSES = 70  # of a loop or a stream whose state grows


class _TooManyPlans(Exception):
    """No NeurunError, which a sketch would take for data that does not fit."""


class _EnoughPasses(Exception):
    pass


class Explorer:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._random = random.Random(0)
        self._found: dict[tuple[tuple[str, ...], str], Plan] = {}  # by the stage's path and the executable's name

    @property
    def plans(self) -> list[Plan]:
        return list(self._found.values())

    def explore(self, first: Plan, feed_at: Callable[[int], Feed], indices: np.ndarray) -> None:
        """`feed_at` gives a feed that `first` serves for each of the `indices`."""
        self._found[("stage 1",), first.executable.name] = first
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
        except _TooManyPlans as error:
            raise UnsupportedError(f"{self._loaded.origin}: {error}") from None

    def _sweep(self, feed: Feed) -> None:
        """With one number for all draws: each small one, and between the larger ones wherever the plans change."""
        numbers = [*range(_SMALL_DRAWS), *(1 << bits for bits in range(6, LARGEST_DRAW.bit_length()))]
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
        met = self._pass(loaded.plans, dict(feed), draw)[0]
        state = loaded.variables.initial(feed) if loaded.variables else {}
        for _ in range(_MOST_PASSES if loaded.variables else 0):
            assert loaded.variables
            plans, arrays = loaded.variables.holding(state), {**state, **feed}
            more, results = self._pass(
                plans, {name: arrays[name] for name in plans.specs}, draw, ",".join(sorted(state))
            )
            met |= more
            following = state | {name: results[name] for name in loaded.interface.variables if name in results}
            if _types(following) == _types(state):
                break
            state = following
        return frozenset(met)

    def _pass(
        self, plans: Plans, feed: Arrays, draw: Callable[[], int], state: str | None = None
    ) -> tuple[set[object], Arrays]:
        sketch, results = _Trial(draw), {}
        with contextlib.suppress(NeurunError):
            results = sketch.model(plans, feed, () if state is None else (f"a stream with [{state}]",))
        met: set[object] = set()
        names: dict[int, str] = {}  # of the plan that each stage lies in
        for section in sketch.found:
            if chosen := section.chosen:
                name = names.get(id(section.plans), "") + chosen.plan.executable.name
                names.update(dict.fromkeys(map(id, chosen.plan.inner), name))
                met.add(key := (section.path, name))
                if key not in self._found:
                    self._found[key] = chosen.plan
                    self._check_count(section.path, name)
        return met, results

    def _check_count(self, path: tuple[str, ...], name: str) -> None:
        outer = name[:-32]
        if len(path) > 1 or outer:
            count = sum(each == path and other[:-32] == outer for each, other in self._found)
            if count > MOST_PLANS_OF_A_STAGE:
                raise _TooManyPlans(f"{', '.join(path)} needs a plan for each size or value that the data gives it")


class _Trial(chain.Sketch):
    def __init__(self, draw: Callable[[], int]) -> None:
        super().__init__(draw, takes_latest=False)

    def controlled(self, control: Control, arrays: Arrays, bodies: Call, origin: str) -> Arrays:
        """Each body is sketched, and then the control goes the way that the drawn data steers it."""
        sketched = controls.sketch(control, arrays, bodies, origin, passes=self.draw())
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


def _types(arrays: Arrays) -> object:
    return {name: len(x) if type(x) is list else x is not None and (x.shape, x.dtype) for name, x in arrays.items()}
