"""What every reader returns: a parsed file, from which graphs are built for given shapes."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from neurun_py.executable.controls import Control
from neurun_py.ir import Graph, Shape, Source, TensorSpec


class ValueNeeded(Exception):
    """The value of these inputs decides a shape or a setting. Build again with them among the values."""

    def __init__(self, *names: str) -> None:
        super().__init__(*names)
        self.names = names


@dataclass(frozen=True)
class Binding:
    """A shape for every input, and the value of those that `ValueNeeded` has asked for. Both may be symbolic."""

    shapes: Mapping[str, Shape]
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    dtypes: Mapping[str, np.dtype] = field(default_factory=dict)  # for inputs whose type shows only at run time


@dataclass(frozen=True)
class Stage:
    """As much of a model as can be planned before any of it has run. `controls` run after it, and then the `rest`."""

    graph: Graph
    controls: Sequence[Control] = ()
    inner: Sequence["Model"] = ()  # the bodies of the controls, and the rest
    rest: int | None = None  # an index into `inner`
    sequences: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the graph's outputs that make up each

    @property
    def is_whole(self) -> bool:
        """Whether the graph's outputs are just the model's."""
        return not (self.inner or self.sequences or self.graph.counts)


class Model(ABC):
    """A parsed model. It is never changed, and gives the same weight the same `Constant.key` in every graph."""

    origin: str  # names the file in errors
    name: str = ""  # of a later stage: equal for equal ones within a model or a body
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    overridable: tuple[TensorSpec, ...] = ()  # constants for which a run may give other values
    # Whether an input may take a shape other than the one that the file declares.
    resizable: bool = False
    metadata: Mapping[str, str] = {}
    labels: tuple[str, ...] = ()
    any_rank: frozenset[str] = frozenset()  # inputs for which the file declares no shape at all
    variables: tuple[str, ...] = ()  # what the file keeps from run to run; a plain graph starts them afresh
    carried: tuple[str, ...] = ()  # those of them that a run gives back beside its outputs; see `with_state`

    @property
    def sources(self) -> Sequence[Source] | None:
        """The file's nodes, from a reader whose models may have to wait for `run` to build a graph."""
        return None

    def initial_state(self, shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
        """The `variables` that have a value before a first run on inputs of these shapes."""
        return {}

    def with_state(self, state: Mapping[str, np.ndarray]) -> "Model":
        """The model with a further input for each variable in `state`, and an output for each that a run writes.

        Both bear the variable's name.
        """
        return self

    @property
    def accepted(self) -> tuple[TensorSpec, ...]:
        """The inputs, with every dimension open that `run` lets vary."""
        return self.inputs

    def select(self, outputs: Sequence[str]) -> "Model":
        """The part of the model that computes these tensors, inner ones included, as its outputs."""
        raise NotImplementedError("only a whole file has parts")

    def makers(self) -> dict[str, str]:
        """The tensors that `select` can give, in running order, each with the description of its node."""
        raise NotImplementedError("only a whole file has parts")

    def overriding(self, names: Collection[str]) -> "Model":
        """The model with these of its `overridable` constants as further inputs."""
        raise NotImplementedError("it has no such constants")

    def check_support(self) -> None:  # noqa: B027 (a stage or a body was checked with its file)
        """Raise one UnsupportedError that lists all that is lacking, as far as that shows without shapes."""

    @abstractmethod
    def first_stage(self, binding: Binding) -> Stage:
        """Import the model, with shape arithmetic folded, as far as the binding decides all shapes."""

    def build(self, binding: Binding) -> Graph:
        return self.first_stage(binding).graph
