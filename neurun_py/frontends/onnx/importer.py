"""Walks a parsed graph for one binding of its inputs, and hands each node to its converter."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from neurun_py.errors import InputError, ModelError, UnsupportedError, printable
from neurun_py.executable import limits
from neurun_py.frontends.known import KnownValues, NotKnown
from neurun_py.frontends.onnx import phases
from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters import CONVERTERS
from neurun_py.frontends.onnx.converters.custom import convert_custom
from neurun_py.frontends.onnx.file import FileGraph, FileNode, SchemaFunction
from neurun_py.frontends.onnx.parser import schema_body
from neurun_py.frontends.onnx.scope import Scope
from neurun_py.frontends.stages import Counted, Value, Variables
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Graph, Operand, ops
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.tensor import FLOAT32

# What a converter's arithmetic raises on attributes and inputs that make no sense.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_ON_SHAPES = frozenset(
    "Add Cast Concat ConstantOfShape Div Equal Gather Mul Reshape Shape Slice Squeeze Sub Unsqueeze Where".split()  # noqa: SIM905
)


class Importer:
    def __init__(self, graph: Graph, known: KnownValues, generators: Mapping[FileNode, str]) -> None:
        self.graph = graph
        self.variables = Variables()
        self._generators = generators
        self._known = known
        self._steps = 0
        self._spectra: set[Operand] = set()
        self._sizes: dict[Hashable, Sequence[Value]] = {}

    def run(
        self, body: FileGraph, inputs: Sequence[Value], parent: Scope | None = None, halves: Sequence[bool] = ()
    ) -> list[Value]:
        """Import a graph within a node. Inputs that it has beyond those given count as left out."""
        self._steps += len(body.nodes) + 1
        require(self._steps <= limits.NODES, f"it unrolls to more nodes than the limit of {limits.NODES}")
        require(len(inputs) <= len(body.inputs), f"its body takes {len(body.inputs)} inputs, not {len(inputs)}")
        scope = Scope(self.graph, body, parent)
        scope.update(dict.fromkeys(body.inputs))
        scope.update(zip(body.inputs, inputs, strict=False))
        scope.halves.update(itertools.compress(body.inputs, halves))
        for node in body.nodes:
            if self.add(node, scope):
                raise NotKnown  # a stage cannot end within a node
        return [scope[name] for name in body.outputs]

    def add(self, node: FileNode, scope: Scope) -> list[str]:
        """Import a node. Returns the outputs whose length depends on the data."""
        with self.blaming(node):
            self._import(node, scope)
        return [name for name in node.outputs if isinstance(scope[name], Counted)]

    @contextmanager
    def blaming(self, node: FileNode) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            raise UnsupportedError(f"{self.graph.origin}: {node}: {error}") from None
        except InvalidOperation as error:
            raise ModelError(f"{self.graph.origin}: {node}: {error}") from None
        except InputError as error:
            kind = InputError if self._known.has_bound_values else ModelError
            raise kind(f"{self.graph.origin}: {node}: {error}") from None
        except _MALFORMED as error:
            problem = f"its inputs or attributes are not valid ({printable(str(error))})"
            raise ModelError(f"{self.graph.origin}: {node}: {problem}") from error

    def _import(self, node: FileNode, scope: Scope) -> None:
        if node.lacking:
            raise Unsupported(node.lacking)
        generator = self._generators.get(node)
        builder = Builder(self.graph, self._known, node.sources, node, scope, self.run, self.variables, generator)
        inputs = [scope[name] for name in node.inputs]
        halves = [scope.is_float16(name) for name in node.inputs]
        results: Sequence[Value]
        if node.body:
            results = self.run(function_body(node, inputs), inputs, halves=halves)
        elif node.custom:
            results = convert_custom(builder, inputs)
        else:
            results = self._converted(builder, inputs)
            if node.kind in phases.TRANSFORMS:
                self._spectra.update(x for x in results if isinstance(x, Operand))
            elif self._spectra and node.kind == "Where" and isinstance(results[0], Operand):
                results = [phases.as_atan2(builder, results[0], self._spectra)]
        require(not any(node.outputs[len(results) :]), f"it has {len(node.outputs)} outputs, but gives {len(results)}")
        bfloats = [scope.is_bfloat16(name) for name in node.inputs]
        for names, are_narrow in ((scope.halves, halves), (scope.bfloats, bfloats)):
            if any(are_narrow) and _stays_narrow(node, inputs, are_narrow):
                names.update(name for name, x in zip(node.outputs, results, strict=False) if _is_float32(x))
        scope.halves.update(node.half_outputs)
        for name, value in zip(node.outputs, results, strict=False):
            if name:
                scope[name] = value
                if isinstance(value, Operand) and not value.name:
                    value.name = name

    def _converted(self, builder: Builder, inputs: list[Value]) -> Sequence[Value]:
        """Most nodes of an exported transformer are arithmetic on shapes, and each layer repeats the same."""
        node, convert = builder.node, CONVERTERS[builder.node.kind]
        if node.kind not in _ON_SHAPES or not all(given := [_known_as(x, node.kind) for x in inputs]):
            return convert(builder, inputs)
        key = node.kind, node.opset, *node.attributes.items(), *given
        if (results := self._sizes.get(key)) is None:
            results = convert(builder, inputs)
            if all(_known_as(x, "") for x in results):
                self._sizes[key] = results
            return results
        # Each node of the file keeps one of its own, for pins and the dump.
        made = [(x, x.producer) for x in results if isinstance(x, Operand)]
        return [self.graph.add(p.op, [], [x.type], sources=node.sources).output if p else x for x, p in made]


def function_body(node: FileNode, inputs: Sequence[Value]) -> FileGraph:
    """The graph that stands in for a node's converter."""
    if isinstance(node.body, SchemaFunction):
        return schema_body(node, node.body, tuple(x.type if isinstance(x, Operand) else None for x in inputs))
    assert node.body
    return node.body


def _known_as(value: Value, reader: str) -> Hashable:
    """All that an operator reads of a value, if that is a shape or a few integers which need no run."""
    if not isinstance(value, Operand):
        return None
    if reader == "Shape":
        return ("shape", value.shape)
    if value.constant:
        return (value.constant.key, value.type) if value.dtype.kind in "ib" and len(value.shape) < 2 else None
    return value.producer.op if value.producer and isinstance(value.producer.op, ops.Sizes) else None


def _is_float32(value: Value) -> bool:
    operand = value.padded if isinstance(value, Counted) else value
    return isinstance(operand, Operand) and operand.dtype == FLOAT32


def _stays_narrow(node: FileNode, inputs: Sequence[Value], are_narrow: Sequence[bool]) -> bool:
    """The float results of an operator have the type of its first float input, unless it says otherwise."""
    names_a_type = node.kind == "CastLike" or any(map(node.attributes.get, ("to", "dtype", "output_dtype")))
    if names_a_type or node.subgraphs or isinstance(node.body, FileGraph):
        return False
    return next((is_narrow for x, is_narrow in zip(inputs, are_narrow, strict=True) if _is_float32(x)), False)
