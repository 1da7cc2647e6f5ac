"""What is TFLite's own in cutting stages: tensors by index, resource variables, and its IF, WHILE and composites."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from neurun_py.executable.controls import Branch, Control, Loop
from neurun_py.frontends.model import Binding
from neurun_py.frontends.stages import Counted, Cutter, Fixed, Part
from neurun_py.frontends.tflite.file import ABSENT, File, FileOperator, Subgraph
from neurun_py.frontends.tflite.importer import Caller, Importer, Resources, Value
from neurun_py.frontends.tflite.operators import CONVERTERS
from neurun_py.frontends.tflite.operators.control import SUBGRAPHS
from neurun_py.frontends.tflite.variables import DRAWS, READS, WRITES, reaches
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Graph, Operand, Source, TensorSpec
from neurun_py.ir.ops import require


@dataclass(eq=False, kw_only=True)
class TflitePart(Part[FileOperator]):
    file: File
    subgraph: Subgraph  # to which the nodes belong
    is_carried: bool  # whether other runs may have come before
    initialised: frozenset[int]  # the subgraphs that CALL_ONCE has run
    callers: tuple[Caller, ...] = ()

    def cutter(self, binding: Binding) -> Cutter[FileOperator]:
        return _Cutter(self, binding)


class _TensorsByName:
    def __init__(self, subgraph: Subgraph, importer: Importer) -> None:
        self.declared = {tensor.name: tensor for tensor in subgraph.tensors}
        self.values: dict[int, Value] = {}
        self._importer = importer

    def __contains__(self, name: str) -> bool:
        return self.declared[name].index in self.values

    def __getitem__(self, name: str) -> Value:
        tensor = self.declared[name]
        return self.values.get(tensor.index) or self._importer.value(tensor, self.values)

    def __setitem__(self, name: str, operand: Operand) -> None:
        tensor = self.declared[name]
        operand.type = tensor.holding(operand.type)
        self.values[tensor.index] = self._importer.named(operand, tensor)


class _Cutter(Cutter[FileOperator]):
    _part: TflitePart
    _tensors: _TensorsByName

    def __init__(self, part: TflitePart, binding: Binding) -> None:
        graph = Graph(part.origin, len(part.subgraph.tensors))
        variables = Resources(initialised=set(part.initialised), carried=part.is_carried)
        self._importer = Importer(part.file, graph, CONVERTERS, binding.values, variables, part.callers)
        self._subgraph = part.subgraph
        super().__init__(part, binding, graph, _TensorsByName(part.subgraph, self._importer), variables)

    def needs(self, node: FileOperator) -> list[str]:
        """A use of any variable counts as reading and writing all, which keeps the uses in their order."""
        return [*self._names(node.inputs), *self._variables_if(self._subgraph, [node], READS | WRITES)]

    def gives(self, node: FileOperator) -> list[str]:
        states = [name for name in self._names(node.inputs) if self._tensors.declared[name].is_variable]
        return [*self._names(node.outputs), *states, *self._variables_if(self._subgraph, [node], READS | WRITES)]

    def add(self, node: FileOperator) -> list[str]:
        values = self._tensors.values
        self._importer.add(self._subgraph, node, values)
        return self._names(index for index in node.outputs if isinstance(values[index], Counted))

    def import_nodes(self) -> None:
        super().import_nodes()
        self._importer.raise_missing()

    def title(self, node: FileOperator) -> str:
        return self._importer.title(self._subgraph, node)

    def sources(self, node: FileOperator) -> list[Source]:
        return [] if self._part.callers else [self._importer.source(self._subgraph, node)]

    def context(self) -> dict[str, Any]:
        return {"initialised": frozenset(self._importer.variables.initialised)}

    def declared(self, name: str) -> TensorSpec:
        return self._tensors.declared[name].open_spec

    def control(self, node: FileOperator) -> Control | None:
        if node.key in SUBGRAPHS:
            with self._importer.blaming(self._subgraph, node):
                return self._call(node)
        return None  # also where `blaming` has noted what the node lacks

    def _call(self, node: FileOperator) -> Control:
        importer, tensors, is_loop = self._importer, self._subgraph.tensors, node.key == "WHILE"
        condition = tensors[node.inputs[0]].name if node.key == "IF" else ""
        given = [tensors[index] for index in node.inputs[1 if condition else 0 :]]
        options = SUBGRAPHS[node.key].items()
        callees = {role: importer.callee(node.options.get(option, 0), len(given)) for role, option in options}
        self._check_call(node, callees)
        values = [importer.value(tensor, self._tensors.values) for tensor in given]
        fixed = self._invariants(node, callees["body"], values) if is_loop else list(map(self.fixed, values))
        arguments = [known or self.spec(tensor.name) for tensor, known in zip(given, fixed, strict=True)]
        taken = [position for position, known in enumerate(fixed) if not known]
        returned = taken if is_loop else range(len(node.outputs))
        if any(tensors[node.outputs[position]].is_resource for position in returned):
            raise Unsupported(f"{node.kind} on data that chooses between handles")

        callers = (*self._part.callers, importer.caller(self._subgraph, node))
        caller = replace(self._part, **self.context(), callers=callers)
        bodies = []
        for role, callee in callees.items():
            names = [callee.tensors[index].name for index in callee.inputs]
            places = [0] if role == "condition" else returned
            body = self.body(
                role,
                replace(caller, subgraph=callee, nodes=callee.operators, folded=()),
                list(zip(names, arguments, strict=True)),
                results=[callee.tensors[callee.outputs[position]].name for position in places],
                captures=self._variables_if(callee, callee.operators, READS),
                assigns=self._variables_if(callee, callee.operators, WRITES),
            )
            bodies.append(body)
        inputs = tuple(given[position].name for position in taken)
        outputs = tuple(tensors[node.outputs[position]].name for position in returned)
        if is_loop:
            return Loop(self.title(node), inputs, outputs, tuple(bodies))
        return Branch(self.title(node), inputs, outputs, tuple(bodies), condition)

    def _invariants(self, loop: FileOperator, body: Subgraph, states: Sequence[Operand]) -> list[Fixed | None]:
        """For each state, its fixed value if the body leaves that alone. The state then is the loop's output too."""
        found: list[Fixed | None] = []
        for state, before, after, output in zip(states, body.inputs, body.outputs, loop.outputs, strict=True):
            is_kept = before == after and self._subgraph.tensors[output].holding(state.type) == state.type
            found.append(self.fixed(state) if is_kept else None)
            if found[-1]:
                self._tensors.values[output] = state
        return found

    def _check_call(self, node: FileOperator, callees: Mapping[str, Subgraph]) -> None:
        require(self._tensors.values.keys().isdisjoint(node.outputs), "it writes to a tensor that already has a value")
        require(node.key != "WHILE" or len(node.inputs) == len(node.outputs), "it changes its state's count")
        wanted = [self._subgraph.tensors[index].dtype for index in node.outputs]
        for role, callee in callees.items():
            if role == "condition":
                require(len(callee.outputs) == 1, "its condition is not a single value")
            else:
                require([callee.tensors[index].dtype for index in callee.outputs] == wanted, "its outputs do not fit")
        if reaches(self._part.file, self._subgraph, [node], {"CALL_ONCE"}):
            raise Unsupported(f"CALL_ONCE within {node.kind} on data")

    def _names(self, indices: Iterable[int]) -> list[str]:
        return [self._subgraph.tensors[index].name for index in indices if index != ABSENT]

    def _variables_if(self, owner: Subgraph, nodes: Sequence[FileOperator], kinds: frozenset[str]) -> list[str]:
        """All variables, if the nodes or their callees have an operator of these kinds, or one that draws."""
        names = self._part.variable_names
        return list(names) if names and reaches(self._part.file, owner, nodes, kinds | DRAWS) else []
