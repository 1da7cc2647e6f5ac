"""What ONNX itself says of an operator: its attributes and their defaults, its inputs, and its function body.

Asking `onnx.defs` costs the import of that package (see `messages`), so its answers for the operators that have a
converter are kept in `schemas.json`. `python tests/frontends/onnx/test_schemas.py` writes that file anew.
"""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from neurun_py.errors import printable
from neurun_py.frontends.onnx.messages import pb
from neurun_py.frontends.onnx.tensors import ELEMENTS, text
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.interrupts import imported
from neurun_py.ir import TensorType
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.symbolic import substituted

OLDEST_OPSET = 7
# A later opset serves as long as the operators that a model uses have not changed since this one.
NEWEST_OPSET = 29

KEPT = Path(__file__).with_suffix(".json")
# The names of the attributes that ONNX Runtime gives its own operators, written in the same way.
KEPT_NAMES = KEPT.with_name("attribute_names.json")

_READERS = {
    pb.AttributeProto.FLOAT: lambda proto: proto.f,
    pb.AttributeProto.INT: lambda proto: proto.i,
    pb.AttributeProto.STRING: lambda proto: text(proto.s),
    pb.AttributeProto.FLOATS: lambda proto: tuple(proto.floats),
    pb.AttributeProto.INTS: lambda proto: tuple(proto.ints),
    pb.AttributeProto.STRINGS: lambda proto: tuple(map(text, proto.strings)),
}

# Attributes of ONNX Runtime's own operators whose types the standard's do not tell.
_UNUSUAL_TYPES = {
    "com.microsoft.Attention": {
        "mask_filter_value": pb.AttributeProto.FLOAT,
        "qkv_hidden_sizes": pb.AttributeProto.INTS,
        "scale": pb.AttributeProto.FLOAT,
    },
    "com.microsoft.GroupQueryAttention": {
        **dict.fromkeys(("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"), pb.AttributeProto.FLOAT),
        **dict.fromkeys(("k_quant_type", "v_quant_type"), pb.AttributeProto.STRING),
    },
    "com.microsoft.MultiHeadAttention": {"mask_filter_value": pb.AttributeProto.FLOAT},
    "com.microsoft.DecoderMaskedMultiHeadAttention": {"mask_filter_value": pb.AttributeProto.FLOAT},
    "com.microsoft.QAttention": {"mask_filter_value": pb.AttributeProto.FLOAT},
    **dict.fromkeys(
        ("com.microsoft.MoE", "com.microsoft.QMoE"),
        dict.fromkeys(("activation_alpha", "activation_beta", "swiglu_limit"), pb.AttributeProto.FLOAT)
        | dict.fromkeys(("activation_type", "quant_type"), pb.AttributeProto.STRING),
    ),
    "com.microsoft.GatedDeltaNet": {
        **dict.fromkeys(("gate_activation", "beta_activation"), pb.AttributeProto.STRING),
        "gate_lower_bound": pb.AttributeProto.FLOAT,
    },
    "com.microsoft.MRotaryEmbedding": {"mrope_section": pb.AttributeProto.INTS},
    "com.microsoft.FusedConv": {"activation": pb.AttributeProto.STRING, "activation_params": pb.AttributeProto.FLOATS},
    "com.microsoft.FusedGemm": {
        "activation": pb.AttributeProto.STRING,
        **dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma"), pb.AttributeProto.FLOAT),
    },
}


class Schema(NamedTuple):
    since: int
    inputs: Sequence[int]  # the least count and the greatest
    outputs: Sequence[int]
    attribute_types: Mapping[str, int]
    defaults: Mapping[str, Any]
    required: Sequence[str]
    has_function: bool

    def check(self, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, pb.AttributeProto]) -> None:
        require(self.inputs[0] <= len(inputs) <= self.inputs[1], f"it cannot have {len(inputs)} inputs")
        require(self.outputs[0] <= len(outputs) <= self.outputs[1], f"it cannot have {len(outputs)} outputs")
        for name, attribute in attributes.items():
            if self.attribute_types.get(name) != attribute.type and not name.startswith("_"):
                problem = "has the wrong type" if name in self.attribute_types else "is unknown"
                raise InvalidOperation(f'its attribute "{printable(name)}" {problem}')
        for name in self.required:
            require(name in attributes, f'it lacks the attribute "{name}"')


def plain_value(attribute: pb.AttributeProto) -> Any:
    """An attribute's numbers or text. None for a tensor, a graph or a type."""
    read = _READERS.get(attribute.type)
    return read(attribute) if read else None


def check_without_schema(kind: str, attributes: Mapping[str, pb.AttributeProto]) -> None:
    """In ONNX Runtime's own operators, an attribute mostly has its type in the standard's, or is an integer."""
    unusual = _UNUSUAL_TYPES.get(kind, {})
    for name, attribute in attributes.items():
        if name not in _kept_names().get(kind, attributes) and not name.startswith("_"):
            raise Unsupported(f'its attribute "{printable(name)}" is not supported')
        if attribute.type != (unusual.get(name) or _usual_types().get(name, pb.AttributeProto.INT)):
            raise InvalidOperation(f'its attribute "{printable(name)}" has the wrong type')


@functools.lru_cache(maxsize=1024)
def find_schema(kind: str, opset: int) -> Schema | None:
    """None for an operator that the standard does not have."""
    if kind in _kept_names() and opset <= NEWEST_OPSET:  # ONNX Runtime has a few of its own in the standard's domain
        return None
    kept = _kept().get(kind) if opset <= NEWEST_OPSET else None
    versions = [Schema(*fields) for fields in kept] if kept else _versions(kind, opset)
    if any(opset < version.since <= OLDEST_OPSET for version in versions):
        raise Unsupported(f"opset {opset} is older than {OLDEST_OPSET}; onnx.version_converter upgrades a model")
    schema = next((version for version in reversed(versions) if version.since <= opset), None)
    if schema and schema.since > NEWEST_OPSET:
        raise Unsupported(f"it changed in opset {schema.since}, and is supported up to {NEWEST_OPSET}")
    return schema


def function_body(
    node: pb.NodeProto, opset: int, inputs: Sequence[TensorType | None]
) -> tuple[pb.FunctionProto, dict[str, pb.AttributeProto]]:
    """The nodes by which ONNX defines `node` for these inputs, and its attributes with their defaults."""
    imported("onnx")
    from onnx import TypeProto, checker, defs, helper, shape_inference

    schema: Any = defs.get_schema(node.op_type, opset)
    given = {attribute.name for attribute in node.attribute}
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type and name not in given:
            node.attribute.add().ParseFromString(attribute.default_value.SerializeToString())
    if schema.has_function:
        body = schema.function_body.SerializeToString()
    else:
        # ONNX knows an open dimension by a name, but some definitions need the number.
        for replace in (str, int):
            named = substituted(tuple(inputs), replace)
            types = [helper.make_tensor_type_proto(ELEMENTS[x.dtype], x.shape) if x else TypeProto() for x in named]
            try:
                body = schema.get_context_dependent_function_with_opset_version(
                    max(schema.context_dependent_function_opset_versions),
                    node.SerializeToString(),
                    [proto.SerializeToString() for proto in types],
                )
            except (shape_inference.InferenceError, checker.ValidationError, defs.SchemaError, RuntimeError) as error:
                raise InvalidOperation(printable(str(error))) from None
            if body:
                break
    if not body:
        raise Unsupported("ONNX does not define it for these inputs and attributes")
    return pb.FunctionProto.FromString(body), {attribute.name: attribute for attribute in node.attribute}


def render_kept(kinds: Iterable[str]) -> str:
    """The text of `schemas.json`, from the installed onnx package."""
    tables = {kind: _versions(kind, NEWEST_OPSET) for kind in sorted(kinds)}
    lines = [
        f'"{kind}": {json.dumps(versions, separators=(",", ":"))}' for kind, versions in tables.items() if versions
    ]
    return "{\n" + ",\n".join(lines) + "\n}\n"


@functools.cache
def _kept() -> dict[str, list[list[Any]]]:
    return json.loads(KEPT.read_bytes())


@functools.cache
def _kept_names() -> dict[str, list[str]]:
    return json.loads(KEPT_NAMES.read_bytes())


@functools.cache
def _usual_types() -> dict[str, int]:
    newest = [Schema(*versions[-1]) for versions in _kept().values()]
    return {name: kind for schema in newest for name, kind in schema.attribute_types.items()}


def _versions(kind: str, opset: int) -> list[Schema]:
    """An operator's forms, oldest first, from that of `OLDEST_OPSET` to that of `opset`, where they differ."""
    defs = imported("onnx").defs
    if opset > max(defs.onnx_opset_version(), NEWEST_OPSET):
        raise Unsupported(f"opset {opset} is newer than the installed onnx package knows")
    versions: list[Schema] = []
    for number in range(OLDEST_OPSET, max(opset, OLDEST_OPSET) + 1) if kind.isidentifier() else ():
        if defs.has(kind, number):
            schema = _described(defs.get_schema(kind, number))
            if not versions or versions[-1][1:] != schema[1:] or schema.since > NEWEST_OPSET:
                versions.append(schema)
    return versions


def _described(schema: Any) -> Schema:
    attributes = dict(sorted(schema.attributes.items()))
    return Schema(
        schema.since_version,
        (schema.min_input, schema.max_input),
        (schema.min_output, schema.max_output),
        {name: int(attribute.type) for name, attribute in attributes.items()},
        {name: plain_value(each.default_value) for name, each in attributes.items() if each.default_value.type},
        [name for name, attribute in attributes.items() if attribute.required],
        schema.has_function or schema.has_context_dependent_function,
    )
