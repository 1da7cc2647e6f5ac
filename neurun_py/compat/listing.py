"""What an `Interpreter` knows of its file. It comes from the cache, so that a run need not parse the file."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from neurun_py.errors import NeurunError, printable
from neurun_py.executable.interface import Variant
from neurun_py.executable.specs import Quantization, Shape
from neurun_py.executable.tuples import Record
from neurun_py.interrupts import imported
from neurun_py.session.catalog import Catalog
from neurun_py.session.variables import State

if TYPE_CHECKING:
    from neurun_py.frontends.tflite.file import Subgraph


class Tensor(Record):
    index: int  # type: ignore[assignment]
    name: str  # unique in its subgraph
    written_name: str
    shape: Shape
    shape_signature: Shape
    dtype: np.dtype
    stated_quantization: Quantization | None
    is_variable: bool

    def __str__(self) -> str:
        return f'tensor {self.index} ("{printable(self.name)}")'


class Signature(Record):
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


class Listing:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.origin = catalog, catalog.origin
        signatures, self.subgraphs = catalog.fact(["outline"], lambda: _reader().outline(catalog.compiler.tflite.file))
        self.signatures = {key: Signature(*fields) for key, fields in signatures.items()}
        # At first only those that a run uses.
        self._tensors = [{fields[0]: Tensor(*fields) for fields in used} for *_, used in self.subgraphs]

    def parsed(self, subgraph: int) -> "Subgraph":
        return self.catalog.compiler.tflite.file.subgraphs[subgraph]

    def tensor(self, subgraph: int, index: int) -> Tensor:
        if index not in self._tensors[subgraph]:
            listed = self.catalog.fact(["tensors", subgraph], lambda: _reader().tensors(self.parsed(subgraph)))
            self._tensors[subgraph] = {fields[0]: Tensor(*fields) for fields in listed}
        return self._tensors[subgraph][index]

    def indices(self, subgraph: int) -> dict[str, int]:
        """By name, of the tensors that have been asked for."""
        return {tensor.name: index for index, tensor in self._tensors[subgraph].items()}

    def computed_tensors(self, subgraph: int) -> tuple[str, ...]:
        """The outputs, and then all that operators give."""
        indices = [*self.subgraphs[subgraph][1], *_reader().inner_tensors(self.parsed(subgraph))]
        return tuple(self.tensor(subgraph, index).name for index in indices)

    def inner_shapes(self, subgraph: int, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
        """Those that follow from resized inputs. Those that depend on data are left out."""
        from neurun_py.frontends import Binding, ValueNeeded

        model = self.catalog.compiler.tflite.as_interpreted(subgraph, self.computed_tensors(subgraph), None)
        try:
            graph = model.build(Binding(inputs))
        except (NeurunError, ValueNeeded):
            return {}
        return {name: operand.shape for name, operand in graph.outputs.items() if name not in graph.counts}

    def initial_tensors(self, variant: Variant) -> State:
        if not self.catalog.interface(variant).variables:
            return {}
        return self.catalog.fact(["initial tensors", variant], lambda: self._model(variant).initial_tensors())

    def initialise(self, variant: Variant, state: State, done: set[int]) -> None:
        """Run those of the CALL_ONCE subgraphs on `state` that are not `done`, and add them to that."""

        def from_nothing() -> tuple[State, frozenset[int]]:
            values: State = {}
            calls: set[int] = set()
            self._model(variant).initialise(values, calls)
            return values, frozenset(calls)

        if not self.catalog.interface(variant).variables:
            return
        if not (state or done):
            values, calls = self.catalog.fact(["initialised", variant], from_nothing)
            state.update({name: value.copy() for name, value in values.items()})
            done |= calls
        elif not done >= self.catalog.fact(["initialisers", variant], lambda: self._initialisers(variant)):
            self._model(variant).initialise(state, done)

    def _initialisers(self, variant: Variant) -> frozenset[int]:
        assert variant.subgraph is not None
        return _reader().initialising_subgraphs(self.catalog.compiler.tflite.file, self.parsed(variant.subgraph))

    def _model(self, variant: Variant) -> Any:
        return self.catalog.compiler.model(variant)


def _reader() -> Any:
    return imported("neurun_py.frontends.tflite.listing")
