"""What is ONNX's own in cutting stages: float16, which is computed as float32, and its If, Loop, Scan and functions."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from neurun_py.errors import printable
from neurun_py.executable.controls import Body, Branch, Control, Loop, Scanned
from neurun_py.frontends.known import KnownValues
from neurun_py.frontends.model import Binding
from neurun_py.frontends.onnx.converters.control import ScanForm, number_shape
from neurun_py.frontends.onnx.file import FileGraph, FileNode, nodes_within
from neurun_py.frontends.onnx.importer import Importer, function_body
from neurun_py.frontends.onnx.ordering import all_sources
from neurun_py.frontends.onnx.scope import Scope
from neurun_py.frontends.stages import Counted, Cutter, Part, Value
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Graph, Operand, Source, TensorSpec, ops
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import BOOL, FLOAT16, FLOAT32, INT64


@dataclass(eq=False, kw_only=True)
class OnnxPart(Part[FileNode]):
    graph: FileGraph  # to which the nodes belong
    generators: Mapping[FileNode, str]  # the variable of each node of the model that has a seed
    # The element types of the model's own outputs, as far as the file states them. None for a body.
    output_types: Mapping[str, np.dtype] | None
    halves: frozenset[str] = frozenset()  # what it is given as float32, but is float16 in the file

    def cutter(self, binding: Binding) -> Cutter[FileNode]:
        return _Cutter(self, binding)


class _Cutter(Cutter[FileNode]):
    _part: OnnxPart

    def __init__(self, part: OnnxPart, binding: Binding) -> None:
        graph = Graph(part.origin)
        self._importer = Importer(graph, KnownValues(graph, binding.values), part.generators)
        self._scope = Scope(graph, part.graph, None)
        self._scope.halves |= part.halves
        super().__init__(part, binding, graph, self._scope, self._importer.variables)

    def needs(self, node: FileNode) -> list[str]:
        return node.needs + self._generators([node])

    def gives(self, node: FileNode) -> list[str]:
        return [*filter(None, node.outputs), *self._generators([node])]

    def add(self, node: FileNode) -> list[str]:
        return self._importer.add(node, self._scope)

    def title(self, node: FileNode) -> str:
        return str(node)

    def sources(self, node: FileNode) -> list[Source]:
        return all_sources(node)

    def context(self) -> dict[str, frozenset[str]]:
        return {"halves": frozenset(self._scope.halves)}

    def received(self, name: str, operand: Operand) -> Operand:
        if not operand.type.size and not is_open(operand.shape):
            return self._graph.add_constant(np.empty(operand.shape, _computed_as(operand.dtype)), name)
        if operand.dtype == FLOAT16:
            self._scope.halves.add(name)
            return self._graph.add(ops.Cast(dtype=FLOAT32), [operand], implied=True).output
        return operand

    def finished(self, name: str, value: Value) -> Value:
        if self._part.output_types is None:
            return value
        if isinstance(value, Counted):
            return replace(value, padded=self._as_declared(name, value.padded, self._part.output_types))
        if not isinstance(value, Operand):
            raise Unsupported(f'output "{printable(name)}": only tensors are supported')
        return self._as_declared(name, value, self._part.output_types)

    def needs_finishing(self, name: str) -> bool:
        return (self._part.output_types or {}).get(name) == FLOAT16

    def control(self, node: FileNode) -> Control | None:
        if not (node.subgraphs or node.body):
            return None
        with self._importer.blaming(node):
            self._scope.halves.update(node.half_outputs)
            values = [self._scope[name] for name in node.inputs]
            specs = [None if x is None else self.spec(name) for name, x in zip(node.inputs, values, strict=True)]
            if node.body:
                body = self._body("body", function_body(node, values), specs)
                return Branch(str(node), node.inputs, node.outputs, (body,))
            if node.kind == "If":
                return self._branch(node)
            return self._loop(node, specs) if node.kind == "Loop" else self._scan(node, specs)

    def _branch(self, node: FileNode) -> Branch:
        bodies = tuple(self._body(role, node.attributes[f"{role}_branch"], []) for role in ("then", "else"))
        require(all(len(body.results) == len(node.outputs) for body in bodies), "its branches give other outputs")
        return Branch(str(node), (), node.outputs, bodies, condition=node.inputs[0])

    def _loop(self, node: FileNode, specs: Sequence[TensorSpec | None]) -> Loop:
        graph, states = node.attributes["body"], node.inputs[2:]
        trip_count, condition = (*node.inputs, "", "")[:2]
        require(all(states) and max(len(states), len(node.outputs)) < len(graph.outputs), "its body gives too little")
        counters = TensorSpec("", number_shape(graph), INT64), TensorSpec("", (), BOOL)
        rows = _declared_rows(graph, 1 + len(states))
        return Loop(
            str(node),
            states,
            node.outputs,
            (self._body("body", graph, [*counters, *specs[2:]]),),
            collected=(Scanned(),) * len(rows),
            declared_rows=rows,
            is_counted=True,
            number_shape=number_shape(graph),
            trip_count=trip_count,
            condition=condition,
        )

    def _scan(self, node: FileNode, specs: list[TensorSpec | None]) -> Loop:
        graph, form = node.attributes["body"], ScanForm.of(node)
        require(len(node.outputs) <= len(graph.outputs), "its body gives too little")
        for position, (axis, _) in enumerate(form.inputs, form.states):
            whole = self.spec(node.inputs[position])
            shape = list(whole.shape)
            del shape[axis]
            specs[position] = replace(whole, shape=tuple(shape))
        bodies, rows = (self._body("body", graph, specs),), _declared_rows(graph, form.states)
        return Loop(str(node), node.inputs, node.outputs, bodies, form.inputs, form.outputs, rows)

    def _body(self, role: str, graph: FileGraph, specs: Sequence[TensorSpec | None]) -> Body:
        require(len(specs) <= len(graph.inputs), f"its body takes {len(graph.inputs)} inputs")
        halves = frozenset(filter(self._scope.is_float16, graph.captures))
        callee = replace(
            self._part, graph=graph, nodes=graph.nodes, folded=graph.folded, output_types=None, halves=halves
        )
        arguments = list(itertools.zip_longest(graph.inputs, specs))
        return self.body(role, callee, arguments, graph.outputs, graph.captures, self._generators(graph.nodes))

    def _generators(self, nodes: Iterable[FileNode]) -> list[str]:
        names = self._part.generators
        return [names[node] for node in nodes_within(nodes) if node in names] if names else []

    def _as_declared(self, name: str, value: Operand, types: Mapping[str, np.dtype]) -> Operand:
        declared = types.get(name, value.dtype)
        if declared == value.dtype:
            return value
        if value.dtype != _computed_as(declared):
            raise InvalidOperation(f'output "{printable(name)}" is declared {declared}, but is {value.dtype}')
        sources = value.producer.sources if value.producer else ()
        result = self._graph.add(ops.Cast(dtype=declared), [value], sources=sources, implied=True).output
        result.name = name
        return result


def _computed_as(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype == FLOAT16 else dtype


def _declared_rows(body: FileGraph, first: int) -> tuple[TensorSpec, ...]:
    specs = [body.declared[name] for name in body.outputs[first:]]
    return tuple(replace(spec, dtype=_computed_as(spec.dtype)) for spec in specs)
