"""A session's door to the compiler. A process whose executables are all cached never imports it."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from neurun_py import frontends
from neurun_py.backends.registry import BackendSet
from neurun_py.building import collection_paused
from neurun_py.cache.store import Weights
from neurun_py.compiler import check_config
from neurun_py.compiler.program import options_of
from neurun_py.compiler.stages import CompiledStage, StageCompiler
from neurun_py.config import Config, operators
from neurun_py.contract import WeightStore
from neurun_py.dump.report import report_of
from neurun_py.errors import ModelError
from neurun_py.executable.interface import Interface, Variant
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Executable, Lazy
from neurun_py.executable.specs import TensorSpec
from neurun_py.files import ModelFiles
from neurun_py.frontends import Model, ValueNeeded
from neurun_py.frontends.last_logits import LastLogits
from neurun_py.lowering.pins import matching_keys

if TYPE_CHECKING:
    from neurun_py.frontends.tflite import TfliteModel


class ModelCompiler:
    """One parsed file under one config. All its variants and stages share the backends and the packed weights."""

    def __init__(self, files: ModelFiles, config: Config, threads: int, stored: Weights | None = None) -> None:
        self.files, self.config, self.has_custom_operators = files, config, False
        with self._reading():
            self.whole = frontends.parse(files)
        self.backends = BackendSet(options_of(replace(config, threads=threads)), config)
        check_config(config, self.backends)
        self.weights = WeightStore(stored.shared) if stored else WeightStore()
        self._models = {Variant(): self.whole}

    def for_threads(self, threads: int) -> "ModelCompiler":
        """One that shares the parsed model and the weights."""
        other = copy.copy(self)
        other.backends = BackendSet(replace(self.backends.options, threads=threads), self.config)
        return other

    def for_config(self, config: Config) -> "ModelCompiler":
        """Likewise, for a config with the same threads."""
        other = copy.copy(self)
        other.config = config
        other.backends = BackendSet(options_of(replace(config, threads=self.backends.options.threads)), config)
        return other

    @property
    def tflite(self) -> "TfliteModel":
        if not hasattr(self.whole, "subgraph"):
            raise ModelError(f"{self.whole.origin}: an Interpreter takes a .tflite or .circle model")
        return cast("TfliteModel", self.whole)

    def model(self, variant: Variant) -> Model:
        if variant not in self._models:
            with self._reading():
                self._models[variant] = self._derived(variant)
        return self._models[variant]

    def interface(self, variant: Variant) -> Interface:
        model, whole = self.model(variant), self.model(Variant(overridden=variant.overridden))
        with self._reading():
            model.check_support()
            for section in ("nodes", "precisions"):
                if getattr(self.config, section) and model.sources is not None and variant.subgraph is None:
                    matching_keys(model.sources, self.config, section, model.origin)
        used = {spec.name for spec in model.inputs}
        return Interface(
            inputs=model.inputs,
            outputs=model.outputs,
            carried=model.carried,
            accepted=model.accepted,
            unused=tuple(spec for spec in whole.inputs if spec.name not in used),
            overridable=whole.overridable,
            any_rank=tuple(sorted(model.any_rank | whole.any_rank)),
            resizable=model.resizable,
            variables=model.variables,
            labels=self.whole.labels,
            metadata=dict(self.whole.metadata),
            header=getattr(self.whole, "header", {}),
        )

    def first_stage(self, variant: Variant, specs: Sequence[TensorSpec]) -> StageCompiler:
        model = self.model(variant._replace(last_logits=False))
        model = LastLogits(model) if variant.last_logits else model
        return StageCompiler(model, self.config, self.backends, self.weights, specs)

    def compile(
        self, stage: Lazy[StageCompiler], feed: Feed, has_values: bool
    ) -> tuple[Executable, CompiledStage] | None:
        """None if the feed's values are made up, and the plan would depend on them."""
        try:
            with self._reading():
                compiled = stage.get().compile(feed, has_values)
                executable = compiled.executable()
        except ValueNeeded:
            return None
        return executable._replace(report=Lazy(lambda: report_of(compiled.program, compiled.range))), compiled

    def _derived(self, variant: Variant) -> Model:
        state = None if variant.state is None else {name: np.empty((), dtype) for name, dtype in variant.state}
        if variant.subgraph is not None:
            return self.tflite.as_interpreted(variant.subgraph, variant.outputs, state or {})
        if state is not None:
            return self.model(variant._replace(state=None)).with_state(state)
        if variant.outputs is not None:
            return self.model(variant._replace(outputs=None)).select(variant.outputs)
        return self.whole.overriding(variant.overridden)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with collection_paused():
            before = operators.uses
            try:
                yield
            finally:
                self.has_custom_operators |= operators.uses != before
