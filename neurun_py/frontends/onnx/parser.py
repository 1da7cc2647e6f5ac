"""From protobuf messages to a `FileGraph`. It runs once for a model, so it does all that needs no shapes."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
from google.protobuf.message import DecodeError

from neurun_py.errors import ModelError, UnsupportedError
from neurun_py.executable import limits
from neurun_py.frontends.custom import find_definition
from neurun_py.frontends.onnx import converters, schemas
from neurun_py.frontends.onnx.file import CUSTOM, FileGraph, FileNode, FileTensor, SchemaFunction
from neurun_py.frontends.onnx.messages import pb
from neurun_py.frontends.onnx.ordering import ordered, pruned
from neurun_py.frontends.onnx.refusals import lacking_form, why_unknown
from neurun_py.frontends.onnx.tensors import (
    DTYPES,
    DataFiles,
    read_sparse_tensor,
    read_tensor,
    require_known_fields,
    tensor_of,
    text,
)
from neurun_py.frontends.onnx.wire import parse_without_weights
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Source, TensorSpec, TensorType
from neurun_py.ir.graph import describe_node
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.tensor import FLOAT32

DEEPEST_NESTING = 48  # of subgraphs and function calls

_LITERAL_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


@dataclass(frozen=True)
class ModelFile:
    origin: str
    data: bytes
    graph: FileGraph
    types: Mapping[str, pb.TypeProto]  # of the main graph's inputs and outputs
    metadata: Mapping[str, str]
    header: Mapping[str, Any]  # what the file says of itself, by the names that ONNX Runtime uses
    overridable: tuple[str, ...]  # the initializers that are only the defaults of inputs


@dataclass(frozen=True)
class _Context:
    """What the nodes of a graph or a function are read in."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, pb.AttributeProto] = field(default_factory=dict)  # the attributes of the calling node
    caller: tuple[Source, ...] = ()  # a function's nodes count as the node that calls it
    depth: int = 0


def parse(data: bytes, origin: str, data_files: DataFiles) -> ModelFile:
    try:
        model, weights = parse_without_weights(data)
        require(model.graph.output, "it has no graph, or the graph has no outputs")
        require(model.opset_import, "it names no opset")
        require_known_fields(model, *model.functions)
        parser = _Parser(data_files, model.functions, len(model.graph.node))
        graph = parser.graph(model.graph, _Context(_opsets(model.opset_import)), weights)
    except DecodeError:
        raise ModelError(f"{origin}: it is not an ONNX model, or it is damaged or cut short") from None
    except InvalidOperation as error:
        raise ModelError(f"{origin}: {error}") from None
    except Unsupported as error:
        raise UnsupportedError(f"{origin}: {error}") from None
    # A message that is part of another would keep all of that one alive.
    types = {
        text(info.name): pb.TypeProto.FromString(info.type.SerializeToString())
        for info in (*model.graph.output, *model.graph.input)
    }
    header = {
        "producer_name": text(model.producer_name),
        "graph_name": text(model.graph.name),
        "graph_description": text(model.graph.doc_string),
        "domain": text(model.domain),
        "description": text(model.doc_string),
        "version": model.model_version if model.HasField("model_version") else (1 << 63) - 1,
    }
    metadata = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    # Up to version 3 of the format, every initializer had to be listed as an input.
    listed = [text(info.name) for info in model.graph.input if model.ir_version > 3]
    return ModelFile(origin, data, graph, types, metadata, header, tuple(n for n in listed if n in graph.tensors))


def _no_data_file(location: str) -> NoReturn:
    raise ValueError("the definition of an operator has no external data")


def schema_body(node: FileNode, function: SchemaFunction, inputs: tuple[TensorType | None, ...]) -> FileGraph:
    """The graph that ONNX's own definition of the node gives for these inputs."""
    if (body := function.bodies.get(inputs)) is None:
        definition, arguments = schemas.function_body(pb.NodeProto.FromString(function.node), node.opset, inputs)
        body = _Parser(_no_data_file, (), 0).function(
            definition, _Context({"": node.opset}, arguments, node.sources), node.outputs
        )
        function.bodies.clear()
        function.bodies[inputs] = body
    return body


def declared_element(declared: pb.TypeProto | None) -> int:
    return declared.tensor_type.elem_type if declared else pb.TensorProto.UNDEFINED


def declared_spec(name: str, declared: pb.TypeProto | None) -> TensorSpec:
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else text(dim.dim_param) or None
        for dim in (declared.tensor_type.shape.dim if declared else ())
    )
    return TensorSpec(name, shape, DTYPES.get(declared_element(declared), FLOAT32))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def _opsets(imports: Sequence[pb.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(text, names))


def _module(proto: pb.NodeProto) -> str:
    """PyTorch's exporter lists the modules around a node, and then its name: `['', 'layer', 'layer.3', 'relu']`."""
    listed = next((entry.value for entry in proto.metadata_props if entry.key == "pkg.torch.onnx.name_scopes"), "")
    scopes = re.findall("'[^']*'|\"[^\"]*\"", text(listed))
    return scopes[-2][1:-1] if len(scopes) > 1 else ""


class _Parser:
    def __init__(self, data_files: DataFiles, functions: Sequence[pb.FunctionProto], main_nodes: int) -> None:
        self._data_files = data_files
        self._functions = {(_domain(proto.domain), proto.name, proto.overload): proto for proto in functions}
        self._inner_indices = itertools.count(main_nodes)  # the nodes of subgraphs are numbered after the others
        self._count = 0

    def graph(self, proto: pb.GraphProto, context: _Context, weights: Mapping[int, memoryview]) -> FileGraph:
        require_known_fields(proto)
        require(all(info.name for info in (*proto.input, *proto.output)), "an input or output has no name")
        require(len({info.name for info in proto.input}) == len(proto.input), "two inputs have the same name")
        tensors = {
            text(tensor.name): read_tensor(tensor, self._data_files, weights.get(position))
            for position, tensor in enumerate(proto.initializer)
        }
        tensors |= {
            text(part.values.name): read_sparse_tensor(part, self._data_files) for part in proto.sparse_initializer
        }
        inputs = tuple(name for info in proto.input if (name := text(info.name)) not in tensors)
        graph = self._body(proto.node, context, tensors, inputs, tuple(text(info.name) for info in proto.output))
        specs = [declared_spec(text(info.name), info.type) for info in (*proto.output, *proto.input)]
        return replace(graph, declared={spec.name: spec for spec in specs})

    def function(self, proto: pb.FunctionProto, call: _Context, results: Sequence[str]) -> FileGraph:
        """The body, cut down to the outputs for which the call has `results`."""
        arguments = {text(default.name): default for default in proto.attribute_proto} | dict(call.arguments)
        context = _Context({**call.opsets, **_opsets(proto.opset_import)}, arguments, call.caller, call.depth + 1)
        outputs = tuple(result and text(name) for name, result in zip(proto.output, results, strict=False))
        return pruned(self._body(proto.node, context, {}, _names(proto.input), outputs), outputs)

    def _body(
        self,
        protos: Sequence[pb.NodeProto],
        context: _Context,
        tensors: dict[str, FileTensor],
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
    ) -> FileGraph:
        self._count += len(protos)
        require(self._count <= limits.NODES, f"it has more nodes than the limit of {limits.NODES}")
        require(context.depth <= DEEPEST_NESTING, f"its graphs and functions nest more than {DEEPEST_NESTING} deep")
        nodes: list[FileNode] = []
        folded: list[Source] = []
        for position, proto in enumerate(protos):
            index = next(self._inner_indices) if context.depth and not context.caller else position
            sources = context.caller or (Source(index, text(proto.name), _module(proto)),)
            try:
                node = self._node(proto, sources, context)
                if node.kind == "Constant" and not node.lacking and (tensor := _literal(node)):
                    require(node.outputs[0] not in tensors, "its output is defined twice")
                    tensors[node.outputs[0]] = tensor
                    folded += [] if context.caller else sources
                else:
                    nodes.append(node)
            except InvalidOperation as error:
                if context.caller:
                    raise
                raise InvalidOperation(f"{describe_node(text(proto.op_type), sources)}: {error}") from None
        return ordered(FileGraph(tuple(nodes), tensors, inputs, outputs, folded=tuple(folded)))

    def _node(self, proto: pb.NodeProto, sources: tuple[Source, ...], context: _Context) -> FileNode:
        domain = _domain(proto.domain)
        kind = f"{domain}.{text(proto.op_type)}" if domain else text(proto.op_type)
        inputs, outputs, opset = _names(proto.input), _names(proto.output), context.opsets.get("", 0)
        given = {}
        for attribute in proto.attribute:
            value = context.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if value is not None:
                given[text(attribute.name)] = value

        if function := self._functions.get((domain, proto.op_type, proto.overload)):
            body = self.function(function, replace(context, arguments=given, caller=sources), outputs)
            return FileNode(kind, inputs, outputs, {}, sources, opset, body)

        name = kind if domain else f"ai.onnx.{kind}"
        if custom := find_definition(name, is_built_in=kind in converters.CONVERTERS or _has_body(kind, opset)):
            settings = {key: self._attribute(value, context) for key, value in given.items()}
            return FileNode(f"{CUSTOM} {name}", inputs, outputs, settings, sources, opset, custom=custom)

        lacking, definition, attributes = None, None, {}
        try:
            require_known_fields(proto, *proto.attribute)
            schema = None if domain else schemas.find_schema(kind, opset)
            if schema:
                schema.check(inputs, outputs, given)
                attributes = dict(schema.defaults)
            elif kind in converters.CONVERTERS:
                if domain and (version := context.opsets.get(domain, 1)) > 1:
                    raise Unsupported(f"version {version} of its domain is not supported")
                schemas.check_without_schema(kind, given)
            if kind not in converters.CONVERTERS:
                if not schema or not schema.has_function:
                    raise Unsupported(why_unknown(kind))
                definition = SchemaFunction(_with_attributes(proto, given))
        except Unsupported as error:
            lacking = str(error)
        attributes |= {name: self._attribute(value, context) for name, value in given.items()}
        lacking = lacking or lacking_form(kind, attributes)
        return FileNode(kind, inputs, outputs, attributes, sources, opset, definition, lacking)

    def _attribute(self, proto: pb.AttributeProto, context: _Context) -> Any:
        if proto.type == pb.AttributeProto.TENSOR:
            return read_tensor(proto.t, self._data_files)
        if proto.type == pb.AttributeProto.SPARSE_TENSOR:
            return read_sparse_tensor(proto.sparse_tensor, self._data_files)
        if proto.type == pb.AttributeProto.GRAPH:
            return self.graph(proto.g, replace(context, depth=context.depth + 1), {})
        return schemas.plain_value(proto)


def _has_body(kind: str, opset: int) -> bool:
    try:
        schema = schemas.find_schema(kind, opset) if kind.isidentifier() else None
    except Unsupported:
        return False
    return bool(schema and schema.has_function)


def _literal(node: FileNode) -> FileTensor | None:
    """A Constant node's value, unless that is text."""
    require(len(node.attributes) == 1 and node.outputs, "it does not have exactly one value")
    ((name, value),) = node.attributes.items()
    if name in _LITERAL_TYPES:
        return tensor_of(np.array(value, _LITERAL_TYPES[name]))
    return value if isinstance(value, FileTensor) else None


def _with_attributes(proto: pb.NodeProto, attributes: Mapping[str, pb.AttributeProto]) -> bytes:
    node = pb.NodeProto(op_type=proto.op_type, input=_names(proto.input), output=_names(proto.output))
    for name, value in attributes.items():
        node.attribute.append(value)
        node.attribute[-1].name = name
    return node.SerializeToString()
