"""The linear executor. Consecutive compiled steps run in one compiled loop, with no Python between them."""

import time
from typing import Any

import numpy as np

from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Executable, Sizes
from neurun_py.runtime.binding import Binding, Results
from neurun_py.runtime.caches import Caches
from neurun_py.runtime.loader import Loaded
from neurun_py.runtime.threads import POOL
from neurun_py.runtime.workspace import Workspace


class Executor:
    """Safe to call from many threads: each run borrows a workspace of its own, and the rest never changes."""

    def __init__(self, executable: Executable, origin: str, threads: int) -> None:
        self.executable, self._origin, self._threads = executable, origin, threads
        self.loaded: Loaded | None = None  # from the first run on, so that looking at a plan compiles no kernel
        self._idle: list[tuple[Binding, Workspace]] = []

    @property
    def held_bytes(self) -> int:
        """Its arenas: one for each of the most runs that it has had at once."""
        return sum([space.touched_bytes for _, space in list(self._idle)])

    def release_arenas(self) -> None:
        self._idle.clear()

    def release_spare_outputs(self) -> None:
        for _, space in list(self._idle):
            if space.outside:
                space.outside.release_spares()

    def repeat(self, feed: Any, caches: Caches | None = None) -> Results | None:
        """As `run`, for a feed that nobody has checked. None unless it is like the latest."""
        try:
            idle = self._idle.pop()
        except IndexError:
            return None
        try:
            return idle[0].run(feed, caches)
        finally:
            self._idle.append(idle)

    def run(self, feed: dict[str, np.ndarray], sizes: Sizes, caches: Caches | None = None) -> Results:
        """Take a checked feed, and its sizes, which lie in the executable's range."""
        try:
            _, space = self._idle.pop()
        except IndexError:
            space = self._new_workspace()
        # Where this is cut short, the workspace is dropped.
        space.bind(sizes)
        binding = Binding(space, feed)
        try:
            results = binding.run(feed, caches)
            assert results is not None
            return results
        finally:
            self._idle.append((binding, space))

    def bound(self, feed: Feed, sizes: Sizes) -> tuple[Binding, Workspace]:
        """A workspace of the caller's own."""
        space = self._new_workspace()
        space.bind(sizes)
        return Binding(space, feed), space

    def profile(self, feed: Feed, sizes: Sizes, repeats: int, waits: bool = True) -> list[float]:
        """The median seconds of each step, in whole runs so that the caches hold what they usually do.

        With `waits`, a device finishes each step before the next begins, so its time goes to the step that spent it.
        """
        binding, space = self.bound(feed, sizes)
        steps = [range(number, number + 1) for number in range(len(self.executable.steps))]
        stretches = [(each, space.stretch(each)) for each in (*steps, range(0))]
        samples = np.zeros((repeats + 1, len(stretches)))
        for seconds in samples:
            _arrays = binding.fill(feed)  # the kernels point to them
            try:
                for number, (each, stretch) in enumerate(stretches):
                    if space.pace:
                        POOL.wake(space.loaded.threads)
                    started = time.perf_counter()
                    status = stretch()
                    if waits and each and space.callbacks:
                        space.callbacks.wait(number)
                    seconds[number] = time.perf_counter() - started
                    if status:
                        raise space.loaded.failure(each, status, space.slots)
            finally:
                if space.callbacks:
                    space.callbacks.release()
        *medians, empty_call = np.median(samples[1:] if repeats else samples, axis=0).tolist()
        return [max(0.0, median - empty_call) for median in medians]

    def _new_workspace(self) -> Workspace:
        self.loaded = loaded = self.loaded or Loaded(self.executable, self._origin, self._threads)
        return Workspace(loaded)
