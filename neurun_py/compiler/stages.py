"""Compiles a model's first stage for the range of shapes that a feed lies in."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from neurun_py.backends.registry import BackendSet
from neurun_py.building import collection_paused
from neurun_py.compiler.program import Program, build_program
from neurun_py.compiler.symbols import Symbols, sizes_at
from neurun_py.config import Config
from neurun_py.contract import WeightStore
from neurun_py.errors import ModelError, UnfitInputError, printable
from neurun_py.executable.interface import Interface
from neurun_py.executable.ranges import Feed, signature
from neurun_py.executable.records import Executable, Input, Range, Sizes
from neurun_py.frontends import Model, ValueNeeded
from neurun_py.frontends.model import Stage
from neurun_py.ir import Graph, TensorSpec, ops
from neurun_py.ir.symbolic import ShapeRange, Tape, Trace
from neurun_py.passes.engine import Observer

logger = logging.getLogger("neurun_py.plans")

_MOST_FAILURES = 64
# Nobody can foresee the sizes of a later stage, and each new class would need the compiler. So a stage of only these
# operations, which choose no algorithm by size, has one class.
_LIGHT = (
    *(ops.Elementwise, ops.Gather, ops.GatherNd, ops.GatherElements, ops.ScatterNd, ops.Concat, ops.Split, ops.Pack),
    *(ops.Unpack, ops.Slice, ops.StridedSlice, ops.Pad, ops.Tile, ops.Expand, ops.Reshape, ops.Transpose, ops.Sizes),
    *(ops.Range, ops.ReduceMax, ops.ReduceMin, ops.ArgMax, ops.ArgMin, ops.NonZero, ops.Compress, ops.TopK),
    ops.NonMaxSuppression,
)


@dataclass(frozen=True, eq=False)
class CompiledStage:
    """All that the compiler knows of an executable: for the verbose dump, a profile, and the stages within it."""

    compiler: "StageCompiler"
    signature: tuple[Input, ...]
    range: ShapeRange
    by_value: tuple[str, ...]  # the inputs whose values it depends on
    stage: Stage
    program: Program
    why_exact: str

    def executable(self) -> Executable:
        tape, stage = Tape(self.range.trace), self.stage
        inside = tape.guards()
        served = Range(self.signature, tuple(self.range.trace.inputs), self.by_value, tape.finish(), inside)  # type: ignore[arg-type]
        guards = served.guards.initial.tobytes() + served.guards.code.tobytes()
        return self.program.executable._replace(
            name=hashlib.sha256(repr((self.signature, served.places)).encode() + guards).hexdigest()[:32],
            range=served,
            controls=tuple(stage.controls),
            inner=tuple(Interface(model.inputs, model.outputs, model.carried, model.name) for model in stage.inner),
            rest=stage.rest,
            sequences={name: tuple(items) for name, items in stage.sequences.items()},
            why_exact=self.why_exact,
            warnings=tuple(self.program.lowered.warnings),
        )

    def inner(self, number: int) -> "StageCompiler":
        outer = self.compiler
        return StageCompiler(self.stage.inner[number], outer.config, outer.backends, outer.weights)

    def at(self, sizes: Sizes) -> Program:
        """The program as it stands for these sizes of the executable's."""
        return self.program.at(self.named(sizes))

    def named(self, sizes: Sizes) -> dict | None:
        """The sizes as a `Program` takes them."""
        return dict(zip(self.range.trace.inputs, sizes, strict=True)) if self.program.plan.range else None


class StageCompiler:
    def __init__(
        self,
        model: Model,
        config: Config,
        backends: BackendSet,
        weights: WeightStore,
        specs: Sequence[TensorSpec] | None = None,
    ) -> None:
        """A size that `specs` state, by default the model's inputs, is planned for as a plain number."""
        self.model, self.config, self.backends, self.weights = model, config, backends, weights
        self.specs = {spec.name: spec for spec in (model.inputs if specs is None else specs)}
        # The shapes for which tracing has failed, and why: each gets an exact plan without another try.
        self._failures: list[tuple[tuple[Input, ...], ShapeRange, str]] = []

    def compile(self, feed: Feed, has_values: bool = True) -> CompiledStage:
        """For a checked feed. If that has no real values and the plan needs some, `ValueNeeded` says so."""
        why = self._why_exact(feed)
        symbols = Symbols(self.specs, feed, bool(why), has_values)
        try:
            return self._compiled(feed, symbols, why)
        except Exception as error:
            if not symbols.is_open or isinstance(error, ValueNeeded):
                raise self._blamed(error, feed, symbols, symbols.trace) from error.__cause__
            # If the feed itself is at fault, this raises the error again, with plain numbers in it.
            why = f"with open dimensions, {error}".replace(f"{self.model.origin}: ", "")
            compiled = self._exact(feed, why, symbols.trace)
            logger.info("%s: each new shape needs a new plan: %s", self.model.origin, why, exc_info=error)
            self._failures = [*self._failures[-_MOST_FAILURES:], (compiled.signature, ShapeRange(symbols.trace), why)]
            return compiled

    def again(self, feed: Feed, why_exact: str, observe: Observer | None = None) -> CompiledStage:
        """What `compile` gave for a feed in the same range, in this process or another."""
        return self._compiled(feed, Symbols(self.specs, feed, exact=bool(why_exact)), why_exact, observe)

    def importer(self, feed: Feed) -> Callable[[], Graph]:
        """A source of new graphs of the first stage, with this feed's shapes fixed."""
        return lambda: self._import(Symbols(self.specs, feed, exact=True)).graph

    def _why_exact(self, feed: Feed) -> str:
        own = signature(self.specs, feed)
        return next((why for each, shapes, why in self._failures if each == own and holds(shapes, feed)), "")

    def _exact(self, feed: Feed, why: str, failed: Trace) -> CompiledStage:
        symbols = Symbols(self.specs, feed, exact=True)
        try:
            return self._compiled(feed, symbols, why)
        except (ModelError, MemoryError) as error:
            raise self._blamed(error, feed, symbols, failed) from error.__cause__

    def _compiled(self, feed: Feed, symbols: Symbols, why: str, observe: Observer | None = None) -> CompiledStage:
        with collection_paused():
            stage = self._import(symbols)
            if self.model.name and symbols.is_open and all(isinstance(node.op, _LIGHT) for node in stage.graph.nodes):
                symbols = Symbols(self.specs, feed, False, symbols.has_values, in_one_class=True)
                stage = self._import(symbols)
            if observe:
                observe("import", stage.graph, "")
            program = build_program(
                stage.graph, self.config, self.backends, self.weights, observe, lambda: self._import(symbols).graph
            )
        program.executable  # noqa: B018 (its formulas may overflow, and then the plan must be an exact one)
        shapes = program.plan.range or ShapeRange(symbols.trace)
        by_value = tuple(symbols.binding.values)
        return CompiledStage(self, signature(self.specs, feed), shapes, by_value, stage, program, why)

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


def holds(shapes: ShapeRange, feed: Feed) -> bool:
    try:
        return shapes.holds(sizes_at(shapes.trace.inputs, feed))
    except IndexError:  # an input that is bound by value has fewer elements
        return False
