"""Operators of one subgraph as a `Model`: the main ones, what a stage leaves of them, or the body of an IF or a WHILE.

Stages and bodies hand tensors and variables on by name. A variable to which nothing has been assigned goes as an
empty sequence.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from neurun_py.errors import ModelError, UnsupportedError
from neurun_py.executable.controls import Body, Branch, Control, Loop
from neurun_py.frontends.model import Binding, Model, Stage
from neurun_py.frontends.stages import Counted, account_for_nodes, drop_unused, export, import_early, spec_of
from neurun_py.frontends.tflite.file import ABSENT, File, FileOperator, Subgraph
from neurun_py.frontends.tflite.importer import Caller, Importer, Value, Variables
from neurun_py.frontends.tflite.operators import CONVERTERS
from neurun_py.frontends.tflite.operators.control import SUBGRAPHS
from neurun_py.frontends.tflite.variables import READS, WRITES, reaches
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Constant, Graph, Source, TensorSpec, TensorType
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.tensor import FLOAT32

# What a tensor is known to be before any run: a constant, or the handle of the variable with this name.
Fixed = tuple[TensorType, Constant] | str


@dataclass(eq=False)
class Part(Model):
    origin: str
    file: File
    subgraph: Subgraph
    operators: Sequence[FileOperator]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    every_source: Sequence[Source]  # of the whole model
    resources: tuple[str, ...]  # the resource variables of the whole model
    is_carried: bool  # whether other runs may have come before
    initialised: frozenset[int]  # the subgraphs that CALL_ONCE has run
    pruned: Sequence[Source] = ()  # the operators that no output needs
    fixed: Mapping[int, Fixed] = field(default_factory=dict)
    callers: tuple[Caller, ...] = ()
    is_first: bool = False  # of the whole model

    def first_stage(self, binding: Binding) -> Stage:
        try:
            return _Staging(self, binding).stage()
        except InvalidOperation as error:
            raise ModelError(f"{self.origin}: {error}") from None


def untyped(name: str) -> TensorSpec:
    """Of a value about which nothing is known until it comes."""
    return TensorSpec(name, (), FLOAT32)


class _Staging:
    """Imports every operator that needs no result of a run, and leaves the others to controls and to a later stage."""

    def __init__(self, part: Part, binding: Binding) -> None:
        self._part, self._tensors = part, {tensor.name: tensor for tensor in part.subgraph.tensors}
        self._graph = graph = Graph(part.origin, len(part.subgraph.tensors))
        variables = Variables(initialised=set(part.initialised), carried=part.is_carried)
        self._importer = importer = Importer(part.file, graph, CONVERTERS, binding.values, variables, part.callers)
        self._values: dict[int, Value] = {}
        self._unassigned: dict[str, Sequence[str]] = {}
        self._models: list[Model] = []
        for index, fixed in part.fixed.items():
            tensor = part.subgraph.tensors[index]
            if isinstance(fixed, str):
                operand = importer.handle(fixed)
            else:
                operand = graph.new_operand(tensor.holding(fixed[0]), "", fixed[1])
            self._values[index] = importer.named(operand, tensor)
        for spec in part.inputs:
            if spec.name in binding.shapes or spec.name not in part.resources:
                self._add_input(spec, binding)
        self._given = dict(graph.inputs)

    def stage(self) -> Stage:
        part, graph, importer = self._part, self._graph, self._importer
        late, left = import_early(part.operators, self._needs, self._gives, self._add, self._control)
        importer.raise_missing()
        waiting = [operator for operator, control in left if not control]
        if waiting and len(waiting) == len(part.operators):
            title = importer.title(part.subgraph, waiting[0])
            raise UnsupportedError(f"{part.origin}: {title}: a setting of it depends on the data")
        for name in (spec.name for spec in part.outputs):
            value = self._value(name)
            if name not in part.resources:
                if value or name not in late:
                    export(graph, name, value or importer.value(self._tensors[name], self._values))
            elif not part.is_first:
                self._export(name, value)
            elif value:
                self._hand_on([name])
        rest = self._rest(waiting, [operator for operator, control in left if control])
        inner = [*self._models, rest] if rest else self._models
        controls = [control for _, control in left if control]
        stage = Stage(graph, controls, inner, len(self._models) if rest else None, self._unassigned)
        drop_unused(graph, inputs=not (stage.is_whole and part.is_first))
        own = {importer.source(part.subgraph, operator) for operator in part.operators}
        own -= {importer.source(part.subgraph, operator) for operator, _ in left}
        account_for_nodes(graph, part.every_source, set() if part.callers else {*own, *part.pruned})
        return stage

    def _add_input(self, spec: TensorSpec, binding: Binding) -> None:
        shape, dtype = tuple(binding.shapes.get(spec.name, spec.shape)), binding.dtypes.get(spec.name, spec.dtype)
        quantization = spec.quantization if dtype == spec.dtype else None
        given = TensorType(shape, dtype, quantization)  # type: ignore[arg-type]
        if spec.name in self._part.resources:
            self._importer.variables.values[spec.name] = self._graph.add_input(spec.name, given)
        else:
            tensor = self._tensors[spec.name]
            operand = self._graph.add_input(spec.name, tensor.holding(given))
            self._values[tensor.index] = self._importer.named(operand, tensor)

    def _value(self, name: str) -> Value | None:
        if name in self._part.resources:
            return self._importer.variables.values.get(name)
        return self._values.get(self._tensors[name].index)

    def _names(self, indices: Iterable[int]) -> list[str]:
        return [self._part.subgraph.tensors[index].name for index in indices if index != ABSENT]

    def _resources(self, operator: FileOperator) -> tuple[str, ...]:
        """A use of any variable counts as reading and writing all, which keeps the uses in their order."""
        part = self._part
        return (
            part.resources if part.resources and reaches(part.file, part.subgraph, [operator], READS | WRITES) else ()
        )

    def _needs(self, operator: FileOperator) -> list[str]:
        return [*self._names(operator.inputs), *self._resources(operator)]

    def _gives(self, operator: FileOperator) -> list[str]:
        states = [name for name in self._names(operator.inputs) if self._tensors[name].is_variable]
        return [*self._names(operator.outputs), *states, *self._resources(operator)]

    def _add(self, operator: FileOperator) -> list[str]:
        self._importer.add(self._part.subgraph, operator, self._values)
        return self._names(index for index in operator.outputs if isinstance(self._values[index], Counted))

    def _export(self, name: str, value: Value | None) -> None:
        if value:
            export(self._graph, name, value)
        else:
            self._unassigned[name] = ()

    def _hand_on(self, names: Iterable[str]) -> None:
        """See that the arrays hold these, as they are now, once the stage has run."""
        for name in names:
            value = self._value(name)
            if not value and name not in self._part.resources:
                value = self._importer.value(self._tensors[name], self._values)
            if not value or value is not self._given.get(name):
                self._export(name, value)

    def _fixed(self, value: Value) -> Fixed | None:
        if isinstance(value, Counted):
            return None
        return (value.type, value.constant) if value.constant else self._importer.variables.handles.get(value)

    def _spec(self, name: str) -> TensorSpec:
        return spec_of(name, value) if (value := self._value(name)) else untyped(name)

    def _inner(self, inputs: Iterable[TensorSpec], outputs: Iterable[str], fixed: Mapping[int, Fixed]) -> Part:
        return replace(
            self._part,
            inputs=tuple({spec.name: spec for spec in inputs}.values()),
            outputs=tuple(map(untyped, dict.fromkeys(outputs))),
            initialised=frozenset(self._importer.variables.initialised),
            fixed=fixed,
            pruned=(),
            is_first=False,
        )

    def _rest(self, waiting: Sequence[FileOperator], controlled: Sequence[FileOperator]) -> Part | None:
        made = {name for operator in waiting for name in self._gives(operator)}
        outputs = [spec.name for spec in self._part.outputs if spec.name in made]
        if not outputs:
            return None
        from_controls = {name for operator in controlled for name in self._names(operator.outputs)}
        inputs, fixed = [], {}
        for name in dict.fromkeys(name for operator in waiting for name in self._needs(operator)):
            value, is_resource = self._value(name), name in self._part.resources
            if value and not is_resource and (known := self._fixed(value)):
                fixed[self._tensors[name].index] = known
            elif value or is_resource:
                self._hand_on([name])
                inputs.append(self._spec(name))
            elif name in from_controls:
                inputs.append(self._tensors[name].open_spec)
        return replace(self._inner(inputs, outputs, fixed), operators=waiting)

    def _control(self, operator: FileOperator) -> Control | None:
        """What runs an operator whose subgraphs could not be written out in place."""
        if operator.key not in SUBGRAPHS:
            return None
        with self._importer.blaming(self._part.subgraph, operator):
            return self._call(operator)
        return None  # what it lacks has been noted

    def _call(self, operator: FileOperator) -> Control:
        part, importer, is_loop = self._part, self._importer, operator.key == "WHILE"
        condition = self._names(operator.inputs[: operator.key == "IF"])
        given = [part.subgraph.tensors[index] for index in operator.inputs[len(condition) :]]
        results = [part.subgraph.tensors[index] for index in operator.outputs]
        callees = {
            role: importer.callee(operator.options.get(option, 0), len(given))
            for role, option in SUBGRAPHS[operator.key].items()
        }
        self._check_call(operator, callees)
        values = [importer.value(tensor, self._values) for tensor in given]
        fixed = {position: known for position, value in enumerate(values) if (known := self._fixed(value))}
        if is_loop:  # only what its body leaves alone
            body = callees["body"]
            fixed = {
                position: x
                for position, x in fixed.items()
                if body.inputs[position] == body.outputs[position]
                and results[position].holding(values[position].type) == values[position].type
            }
            self._values.update({results[position].index: values[position] for position in fixed})
        taken = [position for position in range(len(given)) if position not in fixed]
        returned = taken if is_loop else range(len(results))
        if any(results[position].is_resource for position in returned):
            raise Unsupported(f"{operator.kind} on data that chooses between handles")
        variables = self._resources(operator)
        inputs = (*(given[position].name for position in taken), *variables)
        self._hand_on([*condition, *inputs])
        callers = (*part.callers, importer.caller(part.subgraph, operator))

        def as_body(role: str, callee: Subgraph) -> Body:
            arguments = [*(callee.tensors[callee.inputs[position]].name for position in taken), *variables]
            specs = [replace(self._spec(outer), name=name) for outer, name in zip(inputs, arguments, strict=True)]
            places, kept = ([0], ()) if role == "condition" else (returned, variables)
            outputs = [*(callee.tensors[callee.outputs[position]].name for position in places), *kept]
            inner = self._inner(specs, outputs, {callee.inputs[position]: x for position, x in fixed.items()})
            self._models.append(replace(inner, subgraph=callee, operators=callee.operators, callers=callers))
            return Body(role, len(self._models) - 1, tuple(arguments), tuple(outputs))

        title, bodies = importer.title(part.subgraph, operator), tuple(as_body(role, x) for role, x in callees.items())
        outputs = (*(results[position].name for position in returned), *variables)
        if is_loop:
            return Loop(title, inputs, outputs, bodies)
        return Branch(title, inputs, outputs, bodies, "".join(condition))

    def _check_call(self, operator: FileOperator, callees: Mapping[str, Subgraph]) -> None:
        file, own = self._part.file, self._part.subgraph
        require(self._values.keys().isdisjoint(operator.outputs), "it writes to a tensor that already has a value")
        require(
            operator.key != "WHILE" or len(operator.inputs) == len(operator.outputs), "it changes its state's count"
        )
        wanted = [own.tensors[index].dtype for index in operator.outputs]
        for role, callee in callees.items():
            if role == "condition":
                require(len(callee.outputs) == 1, "its condition is not a single value")
                if reaches(file, callee, callee.operators, WRITES):
                    raise Unsupported("WHILE on data with a condition that assigns a variable")
            else:
                require([callee.tensors[index].dtype for index in callee.outputs] == wanted, "its outputs do not fit")
        if reaches(file, own, [operator], {"CALL_ONCE"}):
            raise Unsupported(f"CALL_ONCE within {operator.kind} on data")
