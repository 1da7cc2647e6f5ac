"""The linear executor. Consecutive compiled steps run in one compiled loop, with no Python between them."""

import bisect
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Memory
from neurun_py.errors import BackendError, InputError, ModelError, NeurunError
from neurun_py.ir.symbolic import Sizes, substituted
from neurun_py.runtime.outside import Caches
from neurun_py.runtime.plan import Plan
from neurun_py.runtime.threads import POOL
from neurun_py.runtime.workspace import LinkedPlan, Workspace, wait_for


class Executor:
    """Safe to call from many threads: each run borrows a workspace of its own, and the rest never changes."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.linked = LinkedPlan(plan)
        self.threads = self.linked.threads
        self._has_devices = self.linked.has_devices
        self._counts = plan.graph.counts
        self._in_order: dict[str, Any] = dict.fromkeys(plan.graph.outputs)
        self._idle = [Workspace(self.linked, borrows=True)]

    @property
    def held_bytes(self) -> int:
        """Its arenas: one for each of the most runs that it has had at once."""
        return sum(space.touched_bytes for space in list(self._idle))

    def release_arenas(self) -> None:
        self._idle.clear()

    def release_spare_outputs(self) -> None:
        for space in list(self._idle):
            if space.placer:
                space.placer.release_spares()

    def run(
        self, arrays: Sequence[np.ndarray], sizes: Sizes | None = None, caches: Caches | None = None
    ) -> dict[str, np.ndarray]:
        """Take checked inputs in the graph's order, and their open `sizes`. The outputs are the caller's to keep.

        Those among `caches` may be their inputs, extended in place.
        """
        try:
            space = self._idle.pop()
        except IndexError:
            space = Workspace(self.linked, borrows=True)
        try:
            if sizes is not None and sizes != space.sizes:
                space.bind(sizes)
            if space.placer:
                placed = space.place(arrays, caches)
            else:
                placed = None
                for position, view in space.fed:
                    view[...] = arrays[position]
            shares = (pace := space.pace) and pace.start()
            for steps, stretch in space.stretches:
                if shares:
                    POOL.wake(self.threads)
                if failed := stretch():
                    raise self._failure(steps, failed, sizes)
            if pace:
                pace.stop()
            if space.guard:
                space.guard.check()
            results = {}  # a comprehension would cost as much as a small layer
            for name, view in self._cut(space) if self._counts else space.outputs:
                results[name] = view.copy()
            return self._in_order | results | placed.results if placed else results
        except MemoryError:
            raise ModelError(f"{self.plan.graph.origin}: there is not enough memory for its results") from None
        except BackendError as error:
            raise self._traced_back(error, space, arrays) from error.__cause__
        finally:
            if self._has_devices:
                space.handles.release_all()
            self._idle.append(space)

    def profile(
        self, arrays: Sequence[np.ndarray], repeats: int, sizes: Sizes | None = None, waits: bool = True
    ) -> list[float]:
        """The median seconds of each step, in whole runs so that the caches hold what they usually do.

        With `waits`, a device finishes each step before the next begins, so its time goes to the step that spent it.
        """
        space = Workspace(self.linked, borrows=True)
        if sizes is not None:
            space.bind(sizes)
        stretches = [space.stretch(range(number, number + 1)) for number in range(len(self.plan.steps))]
        stretches.append(space.stretch(range(0)))
        queued = {number for number, step in enumerate(self.plan.steps) if waits and step.device}
        samples: list[list[float]] = [[] for _ in stretches]
        for _ in range(repeats + 1):
            _placed = space.place(arrays, None)
            try:
                for number, stretch in enumerate(stretches):
                    POOL.wake(self.threads)
                    started = time.perf_counter()
                    failed = stretch()
                    if number in queued:
                        wait_for(self.plan.steps[number], self.plan.graph.origin)
                    samples[number].append(time.perf_counter() - started)
                    if failed:
                        raise self._failure(range(number, number + 1), failed, sizes)
            finally:
                space.handles.release_all()
        *seconds, empty_call = (statistics.median(times[1:] or times) for times in samples)
        return [max(0.0, step - empty_call) for step in seconds]

    def _traced_back(self, error: BackendError, space: Workspace, arrays: Sequence[np.ndarray]) -> BackendError:
        """Queued work fails at whichever later step waits for it. A second run, which waits after each, finds it."""
        if all(not step.device or type(step.device).wait is Memory.wait for step in self.plan.steps):
            return error
        space.handles.release_all()
        _placed = space.place(arrays, None)  # it keeps alive what the kernels point to
        for steps, stretch in space.stretches:
            try:
                if stretch():
                    break
            except NeurunError:
                break
            planned = self.plan.steps[steps[0]]
            try:
                wait_for(planned, self.plan.graph.origin)
            except BackendError as found:
                # A device that fails even to copy is lost, and can tell no more.
                return found if planned.backend else error
        return error

    def _cut(self, space: Workspace) -> list[tuple[str, np.ndarray]]:
        views = dict(space.outputs)
        for name, (axis, count) in self._counts.items():
            views[name] = views[name][(slice(None),) * axis + (slice(views[count].item()),)]
        return list(views.items())

    def _failure(self, steps: range, failed: int, sizes: Sizes | None) -> InputError:
        first_calls, trace = self.linked.first_calls, self.plan.graph.trace
        planned = self.plan.steps[bisect.bisect(first_calls, first_calls[steps.start] + failed - 1) - 1]
        assert isinstance(planned.step, CompiledStep)
        failure = planned.step.failure
        if trace and sizes:
            failure = substituted(failure, trace.evaluator(sizes))
        return InputError(f"{self.plan.graph.origin}: {planned.node}: {''.join(map(str, failure))}")
