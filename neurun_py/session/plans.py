"""The plans of a model's first stage, each for a range of shapes. Each plan holds those of what follows it."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from neurun_py.backends import WeightStore
from neurun_py.backends.registry import BackendSet
from neurun_py.compiler.program import Program, build_program
from neurun_py.config import Config
from neurun_py.errors import InputError, ModelError, printable
from neurun_py.frontends import Model, ValueNeeded
from neurun_py.frontends.model import Stage
from neurun_py.ir import Graph, TensorSpec
from neurun_py.ir.symbolic import ShapeRange, Sizes, Trace
from neurun_py.lowering.support import DEFAULT_BACKENDS
from neurun_py.passes.engine import Observer
from neurun_py.session.classes import Symbols, fixed_sizes, sizes_at
from neurun_py.simd.building import collection_paused

logger = logging.getLogger("neurun_py.plans")

MOST_PLANS = 64  # the least recently used goes first
# Beyond this, all plans but the latest give up their arenas.
MOST_ARENA_BYTES = 256 << 20

Feed = Mapping[str, np.ndarray]

_caches: "weakref.WeakSet[PlanCache]" = weakref.WeakSet()


class UnfitInputError(InputError, ModelError):
    """The model is not valid for the shapes or values that the caller chose. Either of the two may be at fault."""

    shapes: ShapeRange  # those for which it fails alike


@dataclass(eq=False)
class StagePlan:
    signature: Hashable
    range: ShapeRange
    by_value: tuple[str, ...]  # the inputs whose values it depends on
    stage: Stage
    program: Program
    why_exact: str  # why it serves one shape where a range was wanted
    inner: list["PlanCache"] = field(default_factory=list)  # for the bodies of its controls, and for the rest

    @property
    def held_bytes(self) -> int:
        return self.program.held_bytes + sum(cache.held_bytes for cache in self.inner)

    def release_arenas(self) -> None:
        self.program.release_arenas()
        for plan in [plan for cache in self.inner for plan in cache.plans]:
            plan.release_arenas()


class Chosen(NamedTuple):
    """A plan, and the sizes that bind it to a feed."""

    plan: StagePlan
    sizes: Sizes | None  # None for a plan of fixed shapes
    # What of the feed decided that: each input's shape and type, and the bytes of those that are bound by value.
    types: list[tuple[str, tuple[int, ...], np.dtype]]
    values: list[bytes]

    def placeholders(self) -> dict[str, np.ndarray]:
        """A feed that gets this plan."""
        values = dict(zip(self.plan.by_value, self.values, strict=True))
        return {
            name: np.frombuffer(values[name], dtype).reshape(shape) if name in values else placeholder(shape, dtype)
            for name, shape, dtype in self.types
        }


def placeholder(shape: Sequence[int], dtype: np.dtype, value: int = 1) -> np.ndarray:
    """An array that takes no memory."""
    return np.broadcast_to(np.array(value).astype(dtype), tuple(shape))


class PlanCache:
    def __init__(
        self,
        model: Model,
        config: Config,
        backends: BackendSet,
        weights: WeightStore | None = None,
        inputs: Sequence[TensorSpec] | None = None,
    ) -> None:
        """A size that `inputs` state, by default the model's, is planned for as a plain number."""
        self.model, self.config, self.backends = model, config, backends
        self.weights = weights or WeightStore()
        self.plans: list[StagePlan] = []  # the latest last
        self.latest: Chosen | None = None
        self.lock = threading.RLock()
        self.specs = {spec.name: spec for spec in (model.inputs if inputs is None else inputs)}
        # The shapes for which tracing has failed, and why: each gets an exact plan without another try.
        self._failures: list[tuple[Hashable, ShapeRange, str]] = []
        _caches.add(self)

    @property
    def held_bytes(self) -> int:
        return sum(plan.held_bytes for plan in list(self.plans))

    def choose(self, feed: Feed, has_values: bool = True) -> Chosen:
        """The plan for a checked feed. If that has no real values and the plan needs some, `ValueNeeded` says so."""
        types, latest = [(name, array.shape, array.dtype) for name, array in feed.items()], self.latest
        if latest and latest.types == types and latest.values == [feed[n].tobytes() for n in latest.plan.by_value]:
            return latest
        signature = self.signature(feed)
        with self.lock:
            for plan in reversed(self.plans):
                if plan.signature == signature and (sizes := _sizes_within(plan.range, feed)) is not None:
                    self.plans.remove(plan)
                    break
            else:
                with collection_paused():
                    plan = self._new_plan(signature, feed, has_values)
                sizes = sizes_at(plan.range.trace.inputs, feed)
            self.plans.append(plan)
            del self.plans[:-MOST_PLANS]
            for older in self.plans[:-1] if self.held_bytes > MOST_ARENA_BYTES else ():
                older.release_arenas()
            for older in self.plans[-3:-2]:  # a decoder takes turns between two plans
                older.program.release_spare_outputs()
            values = [feed[name].tobytes() for name in plan.by_value]
            self.latest = Chosen(plan, sizes if plan.program.plan.range else None, types, values)
            return self.latest

    def signature(self, feed: Feed) -> Hashable:
        """All that decides a plan beside its guards: the types, the ranks, and the sizes that are not open."""
        parts: list[Hashable] = []
        kind = fixed = None
        for name, x in feed.items():
            spec = self.specs.get(name)
            if kind != (kind := (spec and spec.shape, x.shape)):  # a decoder's many caches are all alike
                fixed = fixed_sizes(spec, x.shape)
            parts.append((name, x.dtype, fixed))
        return tuple(parts)

    def importer(self, feed: Feed) -> Callable[[], Graph]:
        """A source of new graphs of the first stage, with this feed's shapes fixed."""
        return lambda: self._import(Symbols(self.specs, feed, exact=True)).graph

    def replan(self, chosen: Chosen, observe: Observer) -> Program:
        """Build a plan again, to watch the passes."""
        symbols = Symbols(self.specs, chosen.placeholders(), exact=bool(chosen.plan.why_exact))
        return self._plan(chosen.plan.signature, symbols, chosen.plan.why_exact, observe).program

    def _new_plan(self, signature: Hashable, feed: Feed, has_values: bool) -> StagePlan:
        named = {*(self.config.backends or DEFAULT_BACKENDS), *self.config.ops.values(), *self.config.nodes.values()}
        reasons = [
            f"{name} takes only fixed shapes" for name in sorted(named) if not self.backends[name]._takes_open_shapes
        ]
        reasons += [
            why for each, shapes, why in self._failures if each == signature and _sizes_within(shapes, feed) is not None
        ]
        symbols = Symbols(self.specs, feed, bool(reasons), has_values)
        try:
            return self._plan(signature, symbols, reasons[0] if reasons else "")
        except Exception as error:
            if not symbols.is_open or isinstance(error, ValueNeeded):
                raise self._blamed(error, feed, symbols, symbols.trace) from error.__cause__
            # If the feed itself is at fault, this raises the error again, with plain numbers in it.
            plan = self._exact_plan(signature, feed, f"with open dimensions, {error}", symbols.trace)
            logger.info("%s: each new shape needs a new plan: %s", self.model.origin, plan.why_exact, exc_info=error)
            self._failures[:] = [*self._failures[-MOST_PLANS:], (signature, ShapeRange(symbols.trace), plan.why_exact)]
            return plan

    def _exact_plan(self, signature: Hashable, feed: Feed, why: str, failed: Trace) -> StagePlan:
        symbols = Symbols(self.specs, feed, exact=True)
        try:
            return self._plan(signature, symbols, why)
        except (ModelError, MemoryError) as error:
            raise self._blamed(error, feed, symbols, failed) from error.__cause__

    def _plan(self, signature: Hashable, symbols: Symbols, why: str, observe: Observer | None = None) -> StagePlan:
        with collection_paused():
            stage = self._import(symbols)
            program = build_program(
                stage.graph, self.config, self.backends, self.weights, observe, lambda: self._import(symbols).graph
            )
        shapes = program.plan.range or ShapeRange(symbols.trace)
        plan = StagePlan(signature, shapes, tuple(symbols.binding.values), stage, program, why)
        plan.inner = [PlanCache(model, self.config, self.backends, self.weights) for model in stage.inner]
        return plan

    def _import(self, symbols: Symbols) -> Stage:
        while True:
            try:
                stage = self.model.first_stage(symbols.binding)
                break
            except ValueNeeded as needed:
                if not symbols.has_values:
                    raise
                for name in needed.names:
                    symbols.bind_value(name)
        if symbols.is_open:
            stage.graph.trace = symbols.trace
            stage.graph.settle()
        return stage

    def _blamed(self, error: Exception, feed: Feed, symbols: Symbols, failed: Trace) -> Exception:
        if isinstance(error, MemoryError):
            return ModelError(f"{self.model.origin}: there is not enough memory to load it")
        declared = {spec.name: spec.shape for spec in self.model.inputs}
        given = [f'"{printable(n)}" of shape {list(x.shape)}' for n, x in feed.items() if x.shape != declared.get(n)]
        given += [f'this value of "{printable(name)}"' for name in symbols.binding.values]
        if not given or not isinstance(error, ModelError):
            return error
        unfit = UnfitInputError(f"{error} (with {', '.join(given)})")
        unfit.shapes = ShapeRange(failed)
        return unfit


def _sizes_within(shapes: ShapeRange, feed: Feed) -> Sizes | None:
    try:
        sizes = sizes_at(shapes.trace.inputs, feed)
    except IndexError:  # an input that is bound by value has fewer elements
        return None
    return sizes if shapes.holds(sizes) else None


def _renew_locks() -> None:
    """A thread that held a lock at the fork does not exist in the child."""
    for cache in _caches:
        cache.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
