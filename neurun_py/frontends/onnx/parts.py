"""A graph of the file as a `Model`: the main one, what a stage leaves of it, or the body of a branch or a loop."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from neurun_py.errors import ModelError, UnsupportedError, printable
from neurun_py.executable.controls import SEED_FACTOR, Body, Branch, Control, Loop, Scanned, item_name
from neurun_py.frontends.model import Binding, Model, Stage
from neurun_py.frontends.onnx.converters.control import ScanForm, number_shape
from neurun_py.frontends.onnx.file import FileGraph, FileNode, SchemaFunction
from neurun_py.frontends.onnx.importer import Importer
from neurun_py.frontends.onnx.ordering import all_sources
from neurun_py.frontends.onnx.parser import schema_body
from neurun_py.frontends.onnx.scope import Scope, Value
from neurun_py.frontends.stages import Counted, account_for_nodes, drop_unused, export, import_early, spec_of
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Constant, Graph, Operand, Source, TensorSpec, TensorType, ops
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import BOOL, FLOAT16, FLOAT32, INT64
from neurun_py.ir.verifier import type_problem


@dataclass(eq=False)
class Part(Model):
    origin: str
    graph: FileGraph
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    every_source: Sequence[Source]  # of the whole model
    # What the graph around it has computed at load. None is an argument that was left out.
    constants: Mapping[str, tuple[TensorType, Constant] | None] = field(default_factory=dict)
    # The element types of the model's own outputs, as far as the file states them. None for a body.
    declared: Mapping[str, np.dtype] | None = None
    halves: frozenset[str] = frozenset()  # what it is given as float32, but is float16 in the file

    def first_stage(self, binding: Binding) -> Stage:
        try:
            return _Staging(self, binding).stage()
        except Unsupported as error:
            raise UnsupportedError(f"{self.origin}: {error}") from None
        except InvalidOperation as error:
            raise ModelError(f"{self.origin}: {error}") from None


class _Staging:
    """Imports every node that needs no result of a run, and leaves the others to controls and to a later stage."""

    def __init__(self, part: Part, binding: Binding) -> None:
        self._part, self._binding = part, binding
        self._graph = graph = Graph(part.origin)
        self._importer = Importer(graph, binding.values)
        self._scope = Scope(graph, part.graph, None)
        self._scope.halves |= part.halves
        self._scope.update({name: x and graph.new_operand(x[0], name, x[1]) for name, x in part.constants.items()})
        self._scope.update({spec.name: self._input(spec) for spec in part.inputs})
        self._given = {spec.name for spec in part.inputs}
        self._importer.seed_factor = graph.inputs.get(SEED_FACTOR)
        self._sequences: dict[str, list[str]] = {}
        self._models: list[Model] = []

    def stage(self) -> Stage:
        part, graph, scope = self._part, self._graph, self._scope
        add = functools.partial(self._importer.add, scope=scope)
        late, left = import_early(part.graph.nodes, attrgetter("needs"), attrgetter("outputs"), add, self._control)
        waiting = tuple(node for node, control in left if not control)
        if waiting and len(waiting) == len(part.graph.nodes):
            raise UnsupportedError(f"{part.origin}: {waiting[0]}: a setting of it depends on the data")
        for name in filter(None, part.graph.outputs):
            if name not in late or name in scope:
                self._export(name, self._as_declared(name, scope[name]))
        rest = self._rest(waiting, late)
        inner = [*self._models, rest] if rest else self._models
        controls = [control for _, control in left if control]
        stage = Stage(graph, controls, inner, len(self._models) if rest else None, self._sequences)
        drop_unused(graph, inputs=not stage.is_whole or part.declared is None)
        own = {*part.graph.folded, *(source for node in part.graph.nodes for source in all_sources(node))}
        own.difference_update(source for node, _ in left for source in all_sources(node))
        account_for_nodes(graph, part.every_source, own)
        return stage

    def _input(self, spec: TensorSpec) -> Value:
        name, shapes = spec.name, self._binding.shapes
        if name not in shapes:
            items = itertools.takewhile(shapes.__contains__, (item_name(name, n) for n in itertools.count()))
            return [self._input(replace(spec, name=item)) for item in items]  # type: ignore[misc]
        declared = TensorType(tuple(shapes[name]), self._binding.dtypes.get(name, spec.dtype), spec.quantization)
        if problem := type_problem(declared):
            raise ModelError(f'{self._part.origin}: input "{printable(name)}": {problem}')
        operand = self._graph.add_input(name, declared)
        if not declared.size and not is_open(declared.shape):
            return self._graph.add_constant(np.empty(declared.shape, _computed_as(declared.dtype)), name)
        if declared.dtype == FLOAT16:
            self._scope.halves.add(name)
            return self._graph.add(ops.Cast(dtype=FLOAT32), [operand], implied=True).output
        return operand

    def _as_declared(self, name: str, value: Value) -> Value:
        if self._part.declared is None:
            return value
        if isinstance(value, Counted):
            return replace(value, padded=self._as_declared(name, value.padded))  # type: ignore[arg-type]
        if not isinstance(value, Operand):
            raise Unsupported(f'output "{printable(name)}": only tensors are supported')
        declared = self._part.declared.get(name, value.dtype)
        if declared == value.dtype:
            return value
        if value.dtype != _computed_as(declared):
            raise InvalidOperation(f'output "{printable(name)}" is declared {declared}, but is {value.dtype}')
        sources = value.producer.sources if value.producer else ()
        result = self._graph.add(ops.Cast(dtype=declared), [value], sources=sources, implied=True).output
        result.name = name
        return result

    def _export(self, name: str, value: Value) -> None:
        if isinstance(value, list):
            self._sequences[name] = [item_name(name, index) for index in range(len(value))]
            for item, operand in zip(self._sequences[name], value, strict=True):
                export(self._graph, item, operand)
        elif value is not None:
            export(self._graph, name, value)

    def _hand_on(self, names: Iterable[str]) -> None:
        """See that these tensors are among the arrays once the stage has run."""
        for name in names:
            if name and name not in self._given and name not in self._graph.outputs:
                self._export(name, self._scope[name])

    def _inner(
        self, graph: FileGraph, arguments: Mapping[str, TensorSpec | None], outer: Sequence[str], repeats: bool = False
    ) -> Part:
        """A part that takes these arguments, and reads these tensors of this stage."""
        inputs = [spec for spec in arguments.values() if spec]
        if (repeats or SEED_FACTOR in self._given) and graph.draws_from_a_seed:
            inputs.append(TensorSpec(SEED_FACTOR, (), INT64))
        constants: dict[str, tuple[TensorType, Constant] | None] = {n: None for n, s in arguments.items() if not s}
        halves = frozenset(filter(self._scope.is_float16, outer))
        for name in dict.fromkeys(outer):
            value = self._scope[name]
            if value is None or (isinstance(value, Operand) and value.constant):
                constants[name] = value and (value.type, value.constant)  # type: ignore[assignment]
            else:
                self._hand_on([name])
                inputs.append(_spec(name, value))
        stated = [graph.declared.get(name) or _spec(name, []) for name in graph.outputs if name]
        outputs = tuple(replace(spec, dtype=_computed_as(spec.dtype)) for spec in stated)
        return Part(self._part.origin, graph, tuple(inputs), outputs, self._part.every_source, constants, None, halves)

    def _rest(self, waiting: tuple[FileNode, ...], late: set[str]) -> Part | None:
        part = self._part
        made = {name for node in waiting for name in node.outputs}
        # A body gives float16 as float32, so such an output of the model takes one more step.
        unfinished = {name for name in late if name not in self._scope and (part.declared or {}).get(name) == FLOAT16}
        outputs = tuple(name for name in part.graph.outputs if name and name in made | unfinished)
        if not outputs:
            return None
        needs = [name for name in (*(name for node in waiting for name in node.needs), *outputs) if name not in made]
        from_controls = {name: _spec(name, []) for name in needs if name in late and name not in self._scope}
        own = [name for name in needs if name not in from_controls and name not in part.graph.tensors]
        graph = replace(part.graph, nodes=waiting, outputs=outputs, folded=())
        halves = frozenset(filter(self._scope.is_float16, needs))
        return replace(self._inner(graph, from_controls, own), declared=part.declared, halves=halves)

    def _control(self, node: FileNode) -> Control | None:
        """What runs a node with a body that could not be written out in place."""
        with self._importer.blaming(node):
            return self._call(node) if node.subgraphs or node.body else None

    def _call(self, node: FileNode) -> Control:
        values = [self._scope[name] for name in node.inputs]
        specs = [None if value is None else _spec("", value) for value in values]
        self._hand_on(node.inputs)
        self._scope.halves.update(node.half_outputs)
        title, outputs = str(node), node.outputs

        def body(role: str, graph: FileGraph, arguments: Sequence[TensorSpec | None]) -> Body:
            require(len(arguments) <= len(graph.inputs), f"its body takes {len(graph.inputs)} inputs")
            given = {name: x and replace(x, name=name) for name, x in itertools.zip_longest(graph.inputs, arguments)}
            repeats = node.kind in ("Loop", "Scan")
            self._models.append(self._inner(graph, given, graph.captures, repeats))
            captures = tuple(spec.name for spec in self._models[-1].inputs if spec.name not in given)
            return Body(role, len(self._models) - 1, graph.inputs, graph.outputs, captures)

        if node.body:
            types = tuple(x.type if isinstance(x, Operand) else None for x in values)
            called = schema_body(node, node.body, types) if isinstance(node.body, SchemaFunction) else node.body
            return Branch(title, node.inputs, outputs, (body("body", called, specs),))
        if node.kind == "If":
            bodies = tuple(body(role, node.attributes[f"{role}_branch"], []) for role in ("then", "else"))
            require(all(len(each.results) == len(outputs) for each in bodies), "its branches give other outputs")
            return Branch(title, (), outputs, bodies, node.inputs[0])
        graph = node.attributes["body"]
        if node.kind == "Loop":
            count, condition, *states = (*node.inputs, "", "")[: max(2, len(node.inputs))]
            require(all(states) and len(states) <= len(graph.outputs) - 1 >= len(outputs), "its body gives too little")
            number = TensorSpec("", number_shape(graph), INT64)
            bodies = (body("body", graph, [number, TensorSpec("", (), BOOL), *specs[2:]]),)
            collected = (Scanned(),) * (len(graph.outputs) - 1 - len(states))
            return Loop(
                title=title,
                inputs=tuple(states),
                outputs=outputs,
                bodies=bodies,
                declared_rows=self._models[-1].outputs[1 + len(states) :],
                collected=collected,
                is_counted=True,
                number_shape=number_shape(graph),
                trip_count=count,
                condition=condition,
            )
        form = ScanForm.of(node)
        require(len(outputs) <= len(graph.outputs), "its body gives too little")
        for position, (axis, _) in enumerate(form.inputs, form.states):
            shape = list(specs[position].shape)  # type: ignore[union-attr]
            del shape[axis]
            specs[position] = replace(specs[position], shape=tuple(shape))  # type: ignore[type-var]
        scanned, collected = (tuple(Scanned(*each) for each in side) for side in (form.inputs, form.outputs))
        bodies = (body("body", graph, specs),)
        return Loop(title, node.inputs, outputs, bodies, scanned, collected, self._models[-1].outputs[form.states :])


def _computed_as(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype == FLOAT16 else dtype


def _spec(name: str, value: Operand | Counted | list[Operand]) -> TensorSpec:
    """Of a sequence, or of a tensor that a control gives, nothing is known until it comes."""
    return TensorSpec(name, (), FLOAT32) if isinstance(value, list) else spec_of(name, value)
