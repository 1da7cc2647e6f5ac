"""The plans of a model's first stage, each for a range of shapes. Each plan holds those of what follows it."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun_py.executable.interface import Interface
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Executable, Lazy, Sizes
from neurun_py.executable.specs import Shape, TensorSpec
from neurun_py.runtime.binding import Binding
from neurun_py.runtime.executor import Executor
from neurun_py.runtime.ranges import RangeTest

MOST_PLANS = 64  # the least recently used goes first
# Beyond this, all plans but the latest give up their arenas.
MOST_ARENA_BYTES = 256 << 20
# A plan that needs more runs so long that Python does not count, and had better share its arena.
MOST_OWN_ARENA_BYTES = 1 << 20

_all: "weakref.WeakSet[Plans]" = weakref.WeakSet()


class Plan(Executor):
    """An executable in its place in a model."""

    def __init__(self, executable: Executable, owner: "Plans", inner: Sequence["Plans"], compiled: Lazy[Any]) -> None:
        """`compiled` is what the compiler made on the way to the executable. The runtime never asks for it."""
        super().__init__(executable, owner.origin, owner.threads)
        assert executable.range
        self.by_value, self.is_whole = executable.range.by_value, executable.is_whole
        self.test = RangeTest(executable.range, owner.specs)
        self.inner, self.compiled = inner, compiled


def _with_inner(plans: Sequence[Plan]) -> set[Plan]:
    """These and all that may follow them. Plans share later stages, so each counts once."""
    found, waiting, seen = set(plans), list(plans), set()
    while waiting:
        for stage in waiting.pop().inner:
            if stage not in seen:
                seen.add(stage)
                found.update(own := list(stage.plans))
                waiting += own
    return found


class Example(NamedTuple):
    """All of a feed that decides its plan."""

    types: list[tuple[str, Shape, np.dtype]]
    values: dict[str, bytes]  # of the inputs that are bound by value

    @classmethod
    def of(cls, feed: Feed, by_value: Sequence[str]) -> "Example":
        return cls([(name, x.shape, x.dtype) for name, x in feed.items()], {n: feed[n].tobytes() for n in by_value})

    def feed(self) -> dict[str, np.ndarray]:
        values = self.values
        return {
            name: np.frombuffer(values[name], dtype).reshape(shape) if name in values else placeholder(shape, dtype)
            for name, shape, dtype in self.types
        }


class Chosen(NamedTuple):
    """A plan, and the sizes that bind it to a feed."""

    plan: Plan
    sizes: Sizes
    example: Example


def placeholder(shape: Sequence[int], dtype: np.dtype, value: int = 1) -> np.ndarray:
    """An array that takes no memory."""
    with np.errstate(over="ignore"):
        return np.broadcast_to(np.array(value).astype(dtype), tuple(shape))


# Gives the plan for a feed that has none yet. Told that the values are made up, it gives None if they would matter.
Supplier = Callable[["Plans", Feed, bool], Plan | None]


class Plans:
    def __init__(
        self,
        interface: Interface,
        supply: Supplier,
        origin: str,
        threads: int,
        specs: Sequence[TensorSpec] | None = None,
    ) -> None:
        """A size that `specs` state, by default the interface's inputs, is planned for as a plain number."""
        self.interface, self.supply, self.origin, self.threads = interface, supply, origin, threads
        self.specs: Mapping[str, TensorSpec] = {x.name: x for x in (interface.inputs if specs is None else specs)}
        self.plans: list[Plan] = []  # the latest last
        self.latest: Chosen | None = None
        self.lock = threading.RLock()
        _all.add(self)

    @property
    def held_bytes(self) -> int:
        return sum([plan.held_bytes for plan in _with_inner(list(self.plans))])

    def choose(self, feed: Feed) -> Chosen:
        """The plan for a checked feed."""
        chosen = self._choose(feed, has_values=True)
        assert chosen
        return chosen

    def choose_by_shapes(self, feed: Feed) -> Chosen | None:
        """For a feed of placeholders. None if the plan depends on values."""
        return self._choose(feed, has_values=False)

    def own_binding(self, feed: Feed) -> Binding | None:
        """A workspace of the caller's own, if the whole model is one plan with a small arena."""
        plan, sizes, _ = self.choose(feed)
        if not plan.is_whole or plan.executable.callbacks or plan.held_bytes > MOST_OWN_ARENA_BYTES:
            return None
        return plan.bound(feed, sizes)[0]

    def _choose(self, feed: Feed, has_values: bool) -> Chosen | None:
        with self.lock:
            plan, sizes = self._known(feed)
            if not plan:
                plan = self.supply(self, feed, has_values)
                sizes = plan.test.sizes_of(feed) if plan else None
            if not plan or (plan.by_value and not has_values):
                return None
            assert sizes is not None, "a plan does not serve the feed that it was made for"
            if self.plans != [plan]:
                self._make_latest(plan)
            self.latest = Chosen(plan, sizes if plan.executable.is_open else (), Example.of(feed, plan.by_value))
            return self.latest

    def _known(self, feed: Feed) -> tuple[Plan | None, Sizes | None]:
        for plan in reversed(self.plans):
            if plan.loaded:
                plan.test.use_machine_code(plan.loaded)
            sizes, in_python = plan.test.sizes_of(feed), plan.executable.callbacks
            if sizes is not None and (not in_python or in_python.serves(sizes)):
                return plan, sizes
        return None, None

    def _make_latest(self, plan: Plan) -> None:
        self.plans[:] = [*[other for other in self.plans if other is not plan], plan][-MOST_PLANS:]
        if self.held_bytes > MOST_ARENA_BYTES:
            for older in _with_inner(self.plans[:-1]) - _with_inner([plan]):
                older.release_arenas()
        for older in self.plans[-3:-2]:  # a decoder takes turns between two plans
            older.release_spare_outputs()


def _renew_locks() -> None:
    """A thread that held a lock at the fork does not exist in the child."""
    for plans in _all:
        plans.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
