"""What ONNX itself says of an operator: its attributes and their defaults, its inputs, and its function body."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import AttributeProto, defs, helper

from neurun_py.errors import printable
from neurun_py.frontends.onnx.file import Unsupported
from neurun_py.frontends.onnx.tensors import ELEMENTS
from neurun_py.ir import TensorType
from neurun_py.ir.ops import InvalidOperation, require

OLDEST_OPSET = 7
# A later opset serves as long as the operators that a model uses have not changed since this one.
NEWEST_OPSET = 29


@dataclass(frozen=True)
class Schema:
    attribute_types: Mapping[str, int]
    defaults: Mapping[str, AttributeProto]
    required: frozenset[str]
    input_counts: range
    output_counts: range
    has_function: bool

    def check(self, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, AttributeProto]) -> None:
        require(len(inputs) in self.input_counts, f"it cannot have {len(inputs)} inputs")
        require(len(outputs) in self.output_counts, f"it cannot have {len(outputs)} outputs")
        for name, attribute in attributes.items():
            if self.attribute_types.get(name) != attribute.type and not name.startswith("_"):
                problem = "has the wrong type" if name in self.attribute_types else "is unknown"
                raise InvalidOperation(f'its attribute "{printable(name)}" {problem}')
        if missing := self.required - attributes.keys():
            raise InvalidOperation(f'it lacks the attribute "{min(missing)}"')


@functools.lru_cache(maxsize=1024)
def find_schema(kind: str, opset: int) -> Schema | None:
    """None for an operator that the standard does not have."""
    newest = defs.onnx_opset_version()
    if opset > newest:
        raise Unsupported(f"opset {opset} is newer than the installed onnx package knows ({newest})")
    schema = _definition(kind, opset)
    if schema is None:
        return None
    if opset < OLDEST_OPSET and schema.since_version != defs.get_schema(kind, OLDEST_OPSET).since_version:
        raise Unsupported(f"opset {opset} is older than {OLDEST_OPSET}; onnx.version_converter upgrades a model")
    if schema.since_version > NEWEST_OPSET:
        raise Unsupported(f"it changed in opset {schema.since_version}, and is supported up to {NEWEST_OPSET}")
    attributes = schema.attributes
    defaults = {name: attribute.default_value for name, attribute in attributes.items()}
    return Schema(
        {name: int(attribute.type) for name, attribute in attributes.items()},
        {name: default for name, default in defaults.items() if default.type},
        frozenset(name for name, attribute in attributes.items() if attribute.required),
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        schema.has_function or schema.has_context_dependent_function,  # type: ignore[attr-defined]
    )


def function_body(node: onnx.NodeProto, opset: int, inputs: Sequence[TensorType | None]) -> onnx.FunctionProto:
    """The nodes by which ONNX defines `node`, for these inputs."""
    schema = defs.get_schema(node.op_type, opset)
    if schema.has_function:  # type: ignore[attr-defined]
        return schema.function_body
    types = [helper.make_tensor_type_proto(ELEMENTS[x.dtype], x.shape) if x else onnx.TypeProto() for x in inputs]
    body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
        max(schema.context_dependent_function_opset_versions),  # type: ignore[attr-defined]
        node.SerializeToString(),
        [proto.SerializeToString() for proto in types],
    )
    if not body:
        raise Unsupported("ONNX does not define it for these inputs and attributes")
    return onnx.FunctionProto.FromString(body)


def _definition(kind: str, opset: int) -> defs.OpSchema | None:
    if not kind.isidentifier() or opset < 1:
        return None
    try:
        return defs.get_schema(kind, opset)
    except defs.SchemaError:
        return None
