"""Where a session gets its executables, and the facts that it needs of its model."""

import functools
import json
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from neurun_py.errors import warn
from neurun_py.executable.interface import Interface, Variant
from neurun_py.executable.ranges import Feed, signature
from neurun_py.executable.records import Executable, Lazy, Range
from neurun_py.executable.specs import TensorSpec
from neurun_py.interrupts import imported
from neurun_py.runtime import chain
from neurun_py.runtime.plans import Chosen, Example, Plan, Plans
from neurun_py.runtime.ranges import RangeTest

if TYPE_CHECKING:
    from neurun_py.compiler.stages import CompiledStage, StageCompiler
    from neurun_py.session.compiling import ModelCompiler

Value = TypeVar("Value")
# Names a stage. It begins with the variant and its planned shapes, and for each body within has an executable's name
# and a number. It ends with the name of a later stage, or with "" for the first.
Path = tuple[Any, ...]


def key_of(*parts: Any) -> str:
    return json.dumps(parts, separators=(",", ":"), default=str)


class Catalog(ABC):
    origin: str
    threads: int

    def __init__(self) -> None:
        self._facts: dict[str, Any] = {}
        self._inner: weakref.WeakValueDictionary[str, Plans] = weakref.WeakValueDictionary()
        self._warned: set[str] = set()  # a session has many plans, but gives each warning once

    @property
    @abstractmethod
    def compiler(self) -> "ModelCompiler": ...

    @abstractmethod
    def _recall(self, key: str, compute: Callable[[], Any]) -> Any: ...

    @abstractmethod
    def _find(self, key: str, serves: Callable[[Range], bool]) -> Executable | None: ...

    @abstractmethod
    def _compile(
        self, key: str, stage: Lazy["StageCompiler"], feed: Feed, has_values: bool
    ) -> "tuple[Executable, CompiledStage] | None": ...

    def explained(self, chosen: Chosen, with_passes: bool = True) -> str:
        """The verbose LIR of a plan."""
        watched_on = chosen.example.feed() if with_passes else None
        return imported("neurun_py.dump.report").verbose(chosen.plan.compiled.get(), chosen.sizes, watched_on)

    def fact(self, name: Sequence[Any], compute: Callable[[], Value]) -> Value:
        """Plain data that follows from the model, the config and the `name`. It is never None."""
        key = key_of(*name)
        if key not in self._facts:
            self._facts[key] = self._recall(key, compute)
        return self._facts[key]

    def interface(self, variant: Variant) -> Interface:
        """It raises what is wrong with the model, or with the config for it."""
        variant = variant._replace(last_logits=False)
        return self.fact(("interface", variant), lambda: self.compiler.interface(variant))

    def plans(self, variant: Variant, specs: Sequence[TensorSpec] = ()) -> Plans:
        """`specs` replace those of the model's inputs that have their names: see `Plans`."""
        interface, given = self.interface(variant), {spec.name: spec for spec in specs}
        planned = [given.get(spec.name, spec) for spec in interface.inputs]
        changed = [(new.name, new.shape) for new, old in zip(planned, interface.inputs, strict=True) if new != old]
        stage = Lazy(lambda: self.compiler.first_stage(variant, planned))
        supply = functools.partial(self._plan, (variant, changed, ""), stage)
        return Plans(interface, supply, self.origin, self.threads, planned)

    def known_outputs(self, name: Sequence[Any], plans: Plans, feed: Feed) -> dict[str, TensorSpec]:
        """As `shaped_outputs`, with the plan's warnings. It is a fact, since a plan that never runs is not stored."""

        def plan() -> tuple[dict[str, TensorSpec], Sequence[str]]:
            chosen = plans.choose_by_shapes(feed)
            return shaped_outputs(chosen), chosen.plan.executable.warnings if chosen else ()

        outputs, warnings = self.fact(("outputs", *name, [array.shape for array in feed.values()]), plan)
        self._warn(warnings)
        return outputs

    def _warn(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                warn(f"{self.origin}: {warning}", "neurun_py.lowering")

    def _plan(
        self, path: Path, stage: Lazy["StageCompiler"], plans: Plans, feed: Feed, has_values: bool
    ) -> Plan | None:
        def serves(candidate: Range) -> bool:
            # With made-up values, any plan that depends on values shows that the right one would.
            is_telling = bool(candidate.by_value) and not has_values
            return is_telling or RangeTest(candidate, plans.specs).sizes_of(feed) is not None

        key = key_of(path, signature(plans.specs, feed))
        if executable := self._find(key, serves):
            assert executable.range
            if executable.range.by_value and not has_values:
                return None
            example, why = Example.of(feed, executable.range.by_value), executable.why_exact
            compiled = Lazy(lambda: stage.get().again(example.feed(), why))
        elif made := self._compile(key, stage, feed, has_values):
            executable, fresh = made
            compiled = Lazy(lambda: fresh)
        else:
            return None
        self._warn(executable.warnings)
        inner = []
        for number, interface in enumerate(executable.inner):
            own = (*path[:-1], interface.name) if interface.name else (*path, executable.name, number, "")
            supply = functools.partial(self._plan, own, _inner_stage(compiled, number))
            inner.append(self._inner.setdefault(key_of(own), Plans(interface, supply, self.origin, self.threads)))
        return Plan(executable, plans, inner, compiled)


def shaped_outputs(chosen: Chosen | None) -> dict[str, TensorSpec]:
    """Those outputs of a plan whose shapes are known before it runs."""
    if not chosen:
        return {}
    shapes = {name: array.shape for name, array in chain.likely_results(chosen)}
    outputs = [y for y in chosen.plan.executable.outputs if not y.counted]
    return {y.name: TensorSpec(y.name, shapes[y.name], y.dtype, y.quantization) for y in outputs}


def _inner_stage(compiled: Lazy["CompiledStage"], number: int) -> Lazy["StageCompiler"]:
    return Lazy(lambda: compiled.get().inner(number))
