"""A catalog that compiles all it is asked for, and keeps it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from neurun_py.compiler.stages import CompiledStage, StageCompiler
from neurun_py.contract import CompiledStep
from neurun_py.errors import ConfigError, UnsupportedError, printable
from neurun_py.executable.interface import Variant
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Executable, Lazy, Range
from neurun_py.files import open_model
from neurun_py.files.writing import check_target
from neurun_py.session.catalog import Catalog
from neurun_py.session.compiling import ModelCompiler
from neurun_py.session.feed import FeedChecker
from neurun_py.session.loaded import LoadedModel
from neurun_py.session.ranges import Ranges, at_end, completed, is_fixed
from neurun_py.session.warming import with_decoder_inputs
from neurun_py.shipping.orders import Order


class RecordingCatalog(Catalog):
    def __init__(self, compiler: ModelCompiler, warned: set[str] | None = None) -> None:
        super().__init__()
        self._compiler, self._warned = compiler, set() if warned is None else warned
        self.origin, self.threads = compiler.files.origin, compiler.backends.options.threads
        self.recorded: dict[str, list[tuple[Executable, CompiledStage]]] = {}

    @property
    def compiler(self) -> ModelCompiler:
        return self._compiler

    @property
    def facts(self) -> dict[str, Any]:
        return self._facts

    def _recall(self, key: str, compute: Callable[[], Any]) -> Any:
        return compute()

    def _find(self, key: str, serves: Callable[[Range], bool]) -> Executable | None:
        return next((each for each, _ in self.recorded.get(key, ()) if each.range and serves(each.range)), None)

    def _compile(
        self, key: str, stage: Lazy[StageCompiler], feed: Feed, has_values: bool
    ) -> tuple[Executable, CompiledStage] | None:
        if made := self._compiler.compile(stage, feed, has_values):
            self.recorded.setdefault(key, []).append(made)
        return made


def compiler_for(order: Order, threads: int) -> ModelCompiler:
    files = open_model(order.model)
    compiler = ModelCompiler(files, files.configured(order.config), threads)
    if order.output:
        check_target(order.output, *[Path(files.folder or "", location) for location in files.data_files])
    return compiler


def loaded_for(order: Order, catalog: Catalog) -> tuple[LoadedModel, Ranges]:
    """With a range for each input. Fixed shapes are planned for as `load` does when it is given them."""
    outputs = None if order.outputs is None else LoadedModel(catalog, outputs=order.outputs).variant.outputs
    interface = catalog.interface(Variant(outputs))
    ranges = completed(order.shapes, interface.accepted, catalog.origin)
    first, last = (FeedChecker(interface, catalog.origin).shapes(at_end(ranges, end)) for end in (0, 1))
    loaded = LoadedModel(catalog, None, outputs)
    ranges = with_decoder_inputs(loaded, ranges)
    if first == last and ranges.keys() == first.keys():
        loaded = LoadedModel(catalog, first, outputs)
    for spec in loaded.inputs:
        if spec.name not in ranges and (
            not is_fixed(spec.shape) or (spec.name in interface.any_rank and spec.name not in order.values)
        ):
            example = "x".join(
                str(n) if isinstance(n, int) else "1..64" if axis else "1" for axis, n in enumerate(spec.shape)
            )
            raise ConfigError(
                f'{catalog.origin}: input "{printable(spec.name)}" has open dimensions; give it a shape or a range, '
                f"such as --shape {printable(spec.name)}={example or '1x8'}"
            )
    shapes = {name: np.shape(value) for name, value in order.values.items() if name in interface.any_rank}
    return loaded, {spec.name: ranges.get(spec.name, shapes.get(spec.name, spec.shape)) for spec in loaded.inputs}


def check_values_matter(order: Order, catalog: RecordingCatalog) -> None:
    deciding = {name for made in catalog.recorded.values() for _, compiled in made for name in compiled.by_value}
    any_rank = catalog.compiler.whole.any_rank  # the value of such an input gives its shape
    if unused := [printable(name) for name in order.values if name not in deciding and name not in any_rank]:
        raise ConfigError(f'{catalog.origin}: the value of "{unused[0]}" decides no plan; give it to each run instead')


def check_compiled(compiled: CompiledStage) -> None:
    """Refuse a plan with a step that needs Python."""
    for planned in compiled.program.plan.steps:
        if not isinstance(planned.step, CompiledStep):
            node = planned.node
            refusals = [f"{name}: {why}" for name, why in node.placement.refusals] if node.placement else []
            cause = f"it runs on {planned.backend}" if planned.backend else "it copies to or from a device"
            raise UnsupportedError(
                printable(
                    "; ".join([f"{compiled.program.plan.graph.origin}: {node}: {cause}, which needs Python", *refusals])
                )
            )
