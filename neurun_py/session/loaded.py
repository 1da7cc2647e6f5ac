"""The inside of a `Session`, which the command and the adapters work with too."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from neurun_py.errors import ConfigError, InputError, ModelError, UnfitInputError, printable
from neurun_py.executable.interface import LOGITS, Variant
from neurun_py.executable.specs import TensorSpec, shape_problem
from neurun_py.runtime import chain
from neurun_py.runtime.plans import Chosen, placeholder
from neurun_py.session.catalog import Catalog
from neurun_py.session.feed import FeedChecker
from neurun_py.session.variables import Variables

if TYPE_CHECKING:
    from neurun_py.compiler.program import Program
    from neurun_py.frontends import Model

MOST_VARIANTS = 8  # sets of overridden constants whose plans are kept
# An open batch and any other open size, tried in turn for a look at the plan before any input has come.
LIKELY_SIZES = ((2, 64), (2, 320), (1, 64), (1, 320), (1, 512), (1, 16000))


class LoadedModel:
    def __init__(
        self,
        catalog: Catalog,
        shapes: Mapping[str, Sequence[int]] | None = None,
        outputs: Sequence[str] | None = None,
        overridden: tuple[str, ...] = (),
    ) -> None:
        self.catalog, self.origin = catalog, catalog.origin
        self.variant = Variant(None if outputs is None else _checked_names(self.origin, outputs), overridden)
        self.interface = interface = catalog.interface(self.variant)
        self.checker = FeedChecker(interface, self.origin)
        self.shapes = self.checker.shapes({} if shapes is None else shapes)
        self.inputs = tuple(_bound(spec, self.shapes) for spec in interface.inputs)
        for spec in self.inputs:
            if problem := shape_problem([n if isinstance(n, int) else 1 for n in spec.shape], spec.dtype):
                raise ModelError(f'{self.origin}: input "{printable(spec.name)}": {problem}')
        self.outputs = interface.outputs
        # A dimension that the file leaves open stays open to `run`, even where `shapes` has bound it.
        self._accepted = tuple(map(_reopened, interface.accepted, self.inputs))
        self.plans = catalog.plans(self.variant, self.inputs)
        self.variables = Variables(catalog, self.variant, self.inputs) if interface.variables else None
        self._overridable = frozenset(spec.name for spec in interface.overridable)
        self._overridden: dict[tuple[str, ...], LoadedModel] = {}
        self._with_last_logits: LoadedModel | None = None
        self._likely = self.inputs  # for a look at the plan before any input has come
        self._plan_declared_shapes()

    @property
    def model(self) -> "Model":
        """The parsed file. Asking for it imports the compiler."""
        return self.catalog.compiler.model(self.variant)

    def run(self, inputs: Any) -> dict[str, np.ndarray]:
        variant = self.taking(inputs)
        return chain.run(variant.plans, variant.checked(inputs))

    def taking(self, feed: Any) -> "LoadedModel":
        """This model or, where the feed overrides constants, one that has those as inputs and shares the weights."""
        if not (self._overridable and isinstance(feed, Mapping)):
            return self
        if not (names := tuple(sorted(self._overridable.intersection(feed)))):
            return self
        if (variant := self._overridden.get(names)) is None:
            variant = LoadedModel(self.catalog, self.shapes, self.variant.outputs, names)
            self._overridden = dict([*self._overridden.items(), (names, variant)][-MOST_VARIANTS:])
        return variant

    @property
    def has_logits(self) -> bool:
        """Whether it takes tokens, and may give logits for each. A file need not declare their shape."""
        takes_tokens = any(spec.dtype.kind == "i" or spec.name == "inputs_embeds" for spec in self.inputs)
        return takes_tokens and any(x.name == LOGITS and len(x.shape) not in (1, 2) for x in self.interface.outputs)

    def with_last_logits(self) -> "LoadedModel":
        """The same with plans of its own, which all streams that ask for that share."""
        if not self._with_last_logits:
            other = copy.copy(self)
            other.variant = variant = self.variant._replace(last_logits=True)
            other.plans = self.catalog.plans(variant, self.inputs)
            other.variables = self.variables and Variables(self.catalog, variant, self.inputs)
            self._with_last_logits = other
        return self._with_last_logits

    def checked(self, feed: Any, resized: Collection[str] = ()) -> dict[str, np.ndarray]:
        """`resized` inputs may have any sizes."""
        accepted: Sequence[TensorSpec] = self._accepted
        if resized:
            accepted = [replace(x, shape=(None,) * len(x.shape)) if x.name in resized else x for x in accepted]
        return self.checker.arrays(accepted, feed)

    def sections(self) -> list[chain.Section]:
        """The stages for the latest inputs, or before any run for likely ones."""
        if self.plans.latest:
            return self.sections_for(self.plans.latest.example.feed())
        if example := self.interface.example:
            shapes = [(x.name, example[x.name], x.dtype) for x in self.inputs]
            return self.sections_for({n: placeholder(x, dtype) if type(x) is tuple else x for n, x, dtype in shapes})
        errors, found = [], []
        for batch, size in LIKELY_SIZES:
            try:
                found = self.sections_for(self._likely_feed(batch, size))
            except UnfitInputError as error:
                errors.append(error)
                continue
            if not self._dropped_as_empty(found[0].chosen):
                break
        if found:
            return found
        raise InputError(f"{errors[0]}; to see its plan, give `shapes` (--shape), or run it once first")

    def sections_for(self, feed: dict[str, np.ndarray]) -> list[chain.Section]:
        return chain.sections(self.plans, feed)

    def program_for(self, feed: Any) -> "Program":
        """The compiler's view of the first stage, as it stands for these inputs."""
        plan, sizes, _ = self.plans.choose(self.checked(feed))
        return plan.compiled.get().at(sizes)

    def current(self) -> "Program":
        """The compiler's view of the first of `sections`."""
        chosen = self.plans.latest or self.sections()[0].chosen
        assert chosen
        return chosen.plan.compiled.get().at(chosen.sizes)

    def _likely_feed(self, batch: int = 1, size: int = 1) -> dict[str, np.ndarray]:
        def shape(spec: TensorSpec) -> list[int]:
            usual = [batch, *[size] * len(spec.shape)] if len(spec.shape) > 1 else [size]
            return [extent if isinstance(extent, int) else n for extent, n in zip(spec.shape, usual, strict=False)]

        return {spec.name: placeholder(shape(spec), spec.dtype) for spec in self._likely}

    @property
    def is_bound(self) -> bool:
        """Whether every input has one shape."""
        return all(map(self._is_bound, self._likely))

    def _is_bound(self, spec: TensorSpec) -> bool:
        ranked = spec.name in self.shapes or spec.name not in self.interface.any_rank
        return ranked and all(isinstance(extent, int) for extent in spec.shape)

    def _plan_declared_shapes(self) -> None:
        if not self.is_bound:
            return
        # A converter writes 1 for an open dimension, even where the model cannot run on that.
        may_misfit = not self.shapes and self._accepted != self.inputs
        if may_misfit and not self.catalog.fact(("fits", self.variant), self._fits_declared_shapes):
            self._likely = self._accepted
        else:
            known = self.catalog.known_outputs([self.variant], self.plans, self._likely_feed())
            self.outputs = tuple(known.get(spec.name, spec) for spec in self.outputs)

    def _fits_declared_shapes(self) -> bool:
        try:
            chosen = self.plans.choose_by_shapes(self._likely_feed())
        except ModelError:
            return False
        return not self._dropped_as_empty(chosen)

    def _dropped_as_empty(self, chosen: Chosen | None) -> bool:
        """A window that exceeds its input is no error. But such made-up shapes leave no plan worth showing."""
        sizes = [y.size for _, y in chain.likely_results(chosen)] if chosen else []
        if not sizes or any(sizes):
            return False
        self.plans.latest = None
        return True


def _bound(spec: TensorSpec, shapes: Mapping[str, tuple[int, ...]]) -> TensorSpec:
    return replace(spec, shape=shapes[spec.name]) if spec.name in shapes else spec


def _reopened(declared: TensorSpec, bound: TensorSpec) -> TensorSpec:
    if declared == bound or len(declared.shape) != len(bound.shape):
        return bound
    pairs = zip(declared.shape, bound.shape, strict=True)
    return replace(bound, shape=tuple(given if isinstance(extent, int) else extent for extent, given in pairs))


def _checked_names(origin: str, outputs: Sequence[str]) -> tuple[str, ...]:
    names = (outputs,) if isinstance(outputs, str) else tuple(outputs) if isinstance(outputs, Sequence) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{origin}: outputs: it takes a list of one or more tensor names")
    return tuple(dict.fromkeys(names))
