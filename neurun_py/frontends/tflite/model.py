"""One subgraph of a file, as a `Model`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from neurun_py.errors import ConfigError, ModelError, UnsupportedError, printable
from neurun_py.frontends.known import NotKnown
from neurun_py.frontends.model import Binding, Model, Stage
from neurun_py.frontends.stages import unknown
from neurun_py.frontends.tflite import metadata
from neurun_py.frontends.tflite.file import File, FileOperator
from neurun_py.frontends.tflite.importer import Importer, Resources, source_of
from neurun_py.frontends.tflite.operators import CONVERTERS
from neurun_py.frontends.tflite.parts import TflitePart
from neurun_py.frontends.tflite.support import survey
from neurun_py.frontends.tflite.variables import READS, WRITES, generators, initialisers, reaches, resource_variables
from neurun_py.frontends.unsupported import MissingFeatures
from neurun_py.ir import Graph, Shape, Source, TensorSpec
from neurun_py.ir.graph import describe_node


class TfliteModel(Model):
    resizable = True

    def __init__(
        self,
        file: File,
        subgraph: int = 0,
        selected: Sequence[int] | None = None,
        state: Mapping[str, np.ndarray] | None = None,
        whole: bool = False,
    ) -> None:
        """`selected` are tensors to compute in place of the subgraph's outputs. For `state`, see `with_state`.

        With `whole`, variables are written even where `selected` needs none of them.
        """
        self.file = file
        self.origin = file.origin
        self._subgraph_index, self._selected, self._carried = subgraph, selected, state is not None
        self.subgraph = main = file.subgraphs[subgraph]
        outputs = main.outputs if selected is None else selected
        if not outputs and not self._carried:
            raise ModelError(f"{self.origin}: it has no outputs")
        self._operators, needed = _needed_for(main.operators, outputs, lambda operator: False)
        if whole or selected is None or reaches(file, main, self._operators, READS):
            self._operators, needed = _needed_for(main.operators, outputs, self._has_effect)
        tensors = [main.tensors[index] for index in sorted(needed) if index >= 0]
        self._variable_tensors = {tensor.name: tensor for tensor in tensors if tensor.is_variable}
        self._generators = generators(file, main, self._operators)
        self._resources = resource_variables(file, main, self._operators) | dict.fromkeys(self._generators)
        self._inputs = [main.tensors[i] for i in dict.fromkeys(main.inputs) if selected is None or i in needed]
        self._outputs = [main.tensors[index] for index in dict.fromkeys(outputs)]
        self.variables = (*self._variable_tensors, *self._resources)
        self.carried = self.variables if self._carried else ()
        self.inputs = tuple(tensor.spec for tensor in self._inputs)
        self.outputs = tuple(tensor.spec for tensor in self._outputs)
        held = (state or {}).keys() - {tensor.name for tensor in self._inputs}
        self._held = [self._spec(name, state[name]) for name in self.variables if state and name in held]
        self.inputs += tuple(self._held)

    @cached_property
    def metadata(self) -> Mapping[str, str]:  # type: ignore[override]
        return metadata.texts(self.file)

    @cached_property
    def labels(self) -> tuple[str, ...]:  # type: ignore[override]
        return metadata.labels(self.file)

    @cached_property
    def sources(self) -> list[Source]:
        return [source_of(self.subgraph, operator) for operator in self.subgraph.operators]

    @property
    def accepted(self) -> tuple[TensorSpec, ...]:
        return (*(tensor.open_spec for tensor in self._inputs), *self._held)

    def select(self, outputs: Sequence[str]) -> "TfliteModel":
        indices = {tensor.name: tensor.index for tensor in self.subgraph.tensors}
        for name in outputs:
            if name not in indices:
                import difflib

                close = difflib.get_close_matches(str(name), indices, 1)
                hint = f'; did you mean "{printable(close[0])}"?' if close else ""
                raise ConfigError(f'{self.origin}: outputs: no tensor is called "{printable(str(name))}"{hint}')
        return TfliteModel(self.file, self._subgraph_index, [indices[name] for name in outputs])

    def makers(self) -> dict[str, str]:
        made = [(each, self.subgraph.tensors[index]) for each in self._operators for index in each.outputs]
        return {y.name: describe_node(x.kind, [source_of(self.subgraph, x)]) for x, y in made if not y.is_resource}

    def initial_state(self, shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
        """A resized layer decides the batch of its state, which therefore has no value until the first run."""
        is_resized = any(shapes.get(tensor.name, tensor.shape) != tensor.shape for tensor in self._inputs)
        state = {} if is_resized else self.initial_tensors()
        self.initialise(state, set())
        return state

    def initial_tensors(self) -> dict[str, np.ndarray]:
        return {name: np.array(x.constant.array()) for name, x in self._variable_tensors.items() if x.constant}

    def initialise(self, state: dict[str, np.ndarray], done: set[int]) -> None:
        """Run those of the CALL_ONCE subgraphs on `state` that are not `done`, and add them to that."""
        for name in self._generators:
            state.setdefault(name, np.zeros((), np.int64))
        if not (self._resources and (calls := initialisers(self.file, self.subgraph))):
            return
        self.check_support()
        graph = Graph(self.origin)
        before = {name: graph.add_constant(state[name]) for name in self._resources if name in state}
        variables = Resources(dict(before), initialised=set(done))
        importer, is_known = Importer(self.file, graph, CONVERTERS, {}, variables), True
        try:
            for call in calls:
                importer.add(self.subgraph, call, {})
        except NotKnown:
            is_known = False
        importer.raise_missing()
        written = {name: value for name, value in variables.values.items() if value is not before.get(name)}
        if not (is_known and all(value.constant for value in written.values())):
            raise UnsupportedError(f"{self.origin}: it needs a CALL_ONCE whose results cannot be computed at load")
        state.update({name: np.array(value.data) for name, value in written.items()})
        done |= variables.initialised

    def with_state(self, state: Mapping[str, np.ndarray]) -> "TfliteModel":
        return TfliteModel(self.file, self._subgraph_index, self._selected, state)

    def as_interpreted(
        self, subgraph: int, selected: Sequence[str] | None, state: Mapping[str, np.ndarray] | None
    ) -> "TfliteModel":
        """A subgraph that writes its variables whatever is `selected`."""
        indices = {tensor.name: tensor.index for tensor in self.file.subgraphs[subgraph].tensors}
        return TfliteModel(
            self.file, subgraph, None if selected is None else [indices[x] for x in selected], state, whole=True
        )

    def check_support(self) -> None:
        self._missing.raise_any()

    @cached_property
    def _missing(self) -> MissingFeatures:
        missing = survey(self.file, self.subgraph, self._operators, CONVERTERS)
        for tensor in (*self._inputs, *self._outputs):
            missing.add(tensor.lack, str(tensor))
        importer = Importer(self.file, Graph(self.origin), CONVERTERS, {}, Resources())
        importer.look_for_more(self.subgraph, self._operators, missing)
        return missing

    def first_stage(self, binding: Binding) -> Stage:
        self.check_support()
        kept, main = {operator.index for operator in self._operators}, self.subgraph
        calls = initialisers(self.file, main) if self._carried else []
        part = TflitePart(
            origin=self.origin,
            nodes=self._operators,
            inputs=self.inputs,
            outputs=(*self.outputs, *map(unknown, self.carried)),
            every_source=self.sources,
            variable_names=tuple(self._resources),
            folded=[source_of(main, operator) for operator in main.operators if operator.index not in kept],
            file=self.file,
            subgraph=main,
            is_carried=self._carried,
            initialised=frozenset(call.options.get("initSubgraphIndex", 0) for call in calls),
        )
        return part.first_stage(binding)

    def _has_effect(self, operator: FileOperator) -> bool:
        return not operator.outputs or reaches(self.file, self.subgraph, [operator], WRITES)

    def _spec(self, name: str, value: np.ndarray) -> TensorSpec:
        """With the shape that the file declares, so that a plan does not depend on which state came first."""
        if name in self._variable_tensors:
            return self._variable_tensors[name].spec
        read = self._resources[name]
        if read and read.dtype == value.dtype and (not read.quantization or read.quantization.axis is None):
            return TensorSpec(name, read.shape, read.dtype, read.quantization)
        return TensorSpec(name, (), value.dtype)


def _needed_for(
    operators: Sequence[FileOperator], outputs: Sequence[int], stays: Callable[[FileOperator], bool]
) -> tuple[list[FileOperator], set[int]]:
    """The operators and the tensors that lead to `outputs`, or to an operator that `stays`."""
    kept, needed = [], set(outputs)
    for operator in reversed(operators):
        if not needed.isdisjoint(operator.outputs) or stays(operator):
            kept.append(operator)
            needed.update(operator.inputs)
    return kept[::-1], needed
