"""A workspace as it stands for one feed. Every run goes through a binding, and a like feed goes through it again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neurun_py.errors import BackendError, ModelError
from neurun_py.executable.arrays import address_of
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Stretch
from neurun_py.runtime.caches import Caches
from neurun_py.runtime.threads import POOL
from neurun_py.runtime.workspace import Workspace

Results = dict[str, np.ndarray]


class Binding:
    """It holds until its workspace is bound again.

    A small model runs in a few microseconds, and numpy takes a tenth of one for each array that it copies. So a caller
    that keeps arrays from run to run may have compiled code copy those: see `keeping`.
    """

    __slots__ = ("_fed", "_is_plain", "_kept", "_loop", "_outputs", "_space", "_stretches", "_values")

    _kept: object  # what the compiled copies point to

    def __init__(self, space: Workspace, feed: Feed) -> None:
        executable = space.executable
        self._space = space
        views = {name: space.view(view) for name, view in executable.inputs.items()}
        self._fed = [(name, x.shape, x.dtype, views.get(name)) for name, x in feed.items()]
        by_value = executable.range.by_value if executable.range else ()
        self._values = [(name, feed[name].tobytes()) for name in by_value]
        self._outputs = [
            (y.name, space.view(y) if y.constant is None else y.constant)
            for y in executable.outputs
            if y.offset is not None or y.constant is not None
        ]
        self._stretches = [(steps, space.stretch(steps)) for steps in space.loaded.stretches]
        self._loop: Stretch = self._stretches[0][1]
        is_counted = any(y.counted for y in executable.outputs)
        self._is_plain = not (space.outside or space.callbacks or space.arena.guard or is_counted)

    def run(self, feed: Any, caches: Caches | None = None) -> Results | None:
        """The outputs, as new arrays. None if the feed differs from the first in a name, type, shape or bound value.

        The outputs among `caches` may be their inputs, extended in place.
        """
        fed = self._fed
        if type(feed) is not dict:
            feed = {fed[0][0] if fed else None: feed}
        if len(feed) != len(fed):
            return None
        for name, shape, dtype, view in fed:
            array = feed.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return None
            if view is not None:
                view[...] = array
        for name, value in self._values:
            if feed[name].tobytes() != value:
                return None
        try:
            if not self._is_plain:
                return self._run_in_stretches(feed, caches)
            pace = self._space.pace
            if pace and pace.start():
                POOL.wake(self._space.loaded.threads)
            if status := self._loop():
                raise self._space.loaded.failure(self._stretches[0][0], status, self._space.slots)
            if pace:
                pace.stop()
            results = {}  # a comprehension would cost as much as a small layer
            for name, view in self._outputs:
                results[name] = view.copy()
            return results
        except MemoryError:
            raise ModelError(f"{self._space.loaded.origin}: there is not enough memory for its results") from None

    def keeping(
        self, sources: Feed, targets: Sequence[tuple[str, np.ndarray]], returned: Sequence[str]
    ) -> "Binding | None":
        """A binding that takes these inputs from `sources`, copies these outputs to `targets`, and gives `returned`.

        A run that fails leaves the targets as they were. None unless all runs in one compiled loop.
        """
        if not self._is_plain or self._values:
            return None
        inputs = {name: view for name, _, _, view in self._fed if view is not None}
        outputs = {name: np.require(view, requirements="C") for name, view in self._outputs}
        before = [(array, inputs[name]) for name, array in sources.items() if name in inputs]
        after = [(outputs[name], array) for name, array in targets]
        tables = _copy_table(before), _copy_table(after)
        kept = Binding.__new__(Binding)
        kept._space, kept._stretches, kept._values, kept._is_plain = self._space, self._stretches, [], True
        kept._fed = [each for each in self._fed if each[0] not in sources]
        kept._outputs = [(name, outputs[name]) for name in returned]
        kept._loop = self._space.loop(self._stretches[0][0], [n for x in tables for n in (address_of(x), len(x))])
        kept._kept = before, after, tables
        return kept

    def fill(self, feed: Feed) -> object:
        """Ready a further run of the workspace's stretches. Keep the result while they run."""
        for name, _, _, view in self._fed:
            if view is not None:
                view[...] = feed[name]
        return self._space.point_outside(feed, None) if self._space.outside else None

    def _run_in_stretches(self, feed: Feed, caches: Caches | None) -> Results:
        space, pace = self._space, self._space.pace
        outside = space.point_outside(feed, caches) if space.outside else None
        try:
            shares = pace and pace.start()
            for steps, stretch in self._stretches:
                if shares:
                    POOL.wake(space.loaded.threads)
                if status := stretch():
                    raise space.loaded.failure(steps, status, space.slots)
            if pace:
                pace.stop()
        except BackendError as error:
            raise self._traced_back(error, feed) from error.__cause__
        finally:
            if space.callbacks:
                space.callbacks.release()
        if space.arena.guard:
            space.arena.guard.check()
        return self._results(outside.results if outside else {})

    def _results(self, outside: Mapping[str, np.ndarray]) -> Results:
        views, results = dict(self._outputs), {}
        for output in self._space.executable.outputs:
            name = output.name
            if name in outside:
                results[name] = outside[name]
            elif output.counted:
                axis, count = output.counted
                results[name] = views[name][(slice(None),) * axis + (slice(views[count].item()),)].copy()
            else:
                results[name] = views[name].copy()
        return results

    def _traced_back(self, error: BackendError, feed: Feed) -> BackendError:
        held = []

        def again() -> list[tuple[int, Stretch]]:
            held.append(self.fill(feed))
            return [(steps.start, stretch) for steps, stretch in self._stretches]

        assert self._space.callbacks
        return self._space.callbacks.traced_back(error, again)


def _copy_table(copies: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    for source, target in copies:
        is_dense = source.flags.c_contiguous and target.flags.c_contiguous
        if not is_dense or (source.shape, source.dtype) != (target.shape, target.dtype):  # kernels check no bounds
            raise ValueError("a compiled copy takes two contiguous arrays of one type and shape")
    return np.array([(address_of(x), address_of(y), x.nbytes) for x, y in copies], np.int64)
