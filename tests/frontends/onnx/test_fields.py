"""Every attribute and field that ONNX and ONNX Runtime define is honoured or refused."""

import inspect
import json
import sys

import numpy as np
import onnx
import pytest

import neurun_py
from neurun_py.frontends.onnx import parser, refusals, schemas, tensors
from neurun_py.frontends.onnx.converters import (
    CONVERTERS,
    convolution,
    cropping,
    matrix,
    pooling,
    recurrent,
    unpooling,
    windows,
)
from support.onnx_builder import OnnxBuilder

SHARED_READERS = (convolution, cropping, matrix, pooling, recurrent, refusals, unpooling, windows)
# Attributes that no converter names, and why none has to.
UNREAD = {
    "it only tunes a kernel, or announces an output that is named anyway": "chunk_size output_qk",
    "they serve training, which is refused": "ratio seed",
    "it bears on the gradient alone": "training_mode",
    "they bear on element types that are refused": "round_mode saturate",
    "we compute in float32 or better": "stash_type",
    "they bear on a mode or an output that is refused": "activation_gamma "
    "past_present_share_buffer rotary_embedding_dim",
    "they promise less than we give": "sorted mask_index_type",
    "the tensors say the same": "dtype",
    "their names are put together": "scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
}
# Fields that the parser does not name, none of which changes a result.
DESCRIPTIVE = "configuration device_configurations producer_version quantization_annotation training_info value_info"
OF_REFUSED_TYPES = "string_data tp tensors graphs sparse_tensors type_protos"


def attributes_of(kind):
    versions = [onnx.defs.get_schema(kind, n) for n in range(7, schemas.NEWEST_OPSET + 1) if onnx.defs.has(kind, n)]
    own = json.loads(schemas.KEPT_NAMES.read_text()).get(kind, [])
    return {*own, *(name for schema in versions for name in schema.attributes)}


@pytest.mark.parametrize("kind", sorted(CONVERTERS.keys() - {"Constant"}))
def test_each_attribute_is_read_or_needs_no_reading(kind):
    modules = (sys.modules[CONVERTERS[kind].function.__module__], *SHARED_READERS)
    source = "".join(map(inspect.getsource, modules))
    assert {name for name in attributes_of(kind) if f'"{name}"' not in source} <= set(" ".join(UNREAD.values()).split())


@pytest.mark.parametrize("message", ["Model", "Graph", "Node", "Attribute", "Tensor", "SparseTensor", "Function"])
def test_each_field_is_read_or_needs_no_reading(message):
    source = "".join(map(inspect.getsource, (parser, schemas, tensors)))
    names = [field.name for field in getattr(onnx, f"{message}Proto").DESCRIPTOR.fields]
    unread = {name for name in names if f".{name}" not in source and f'"{name}"' not in source}
    assert unread <= set(f"{DESCRIPTIVE} {OF_REFUSED_TYPES}".split())


@pytest.mark.parametrize(
    "part",
    [
        lambda model: model,
        lambda model: model.graph,
        lambda model: model.graph.node[0],
        lambda model: model.graph.node[0].attribute[0],
        lambda model: model.graph.initializer[0],
    ],
)
def test_a_field_of_a_later_version_is_refused(part):
    b = OnnxBuilder()
    model = b.model(b.Concat(b.input((2,)), b.noise(3), axis=0))
    part(model).MergeFromString(b"\xf8\x06\x01")
    with pytest.raises(neurun_py.UnsupportedError, match=f"unknown field 111 of {type(part(model)).__name__}"):
        neurun_py.load(model.SerializeToString())


def test_a_later_form_of_an_operator_of_onnx_runtime_is_refused():
    b = OnnxBuilder()
    with pytest.raises(neurun_py.UnsupportedError, match='attribute "mirrored" is not supported'):
        b.load(b.node("com.microsoft.QuickGelu", b.input((2,)), mirrored=1))
    b = OnnxBuilder()
    model = b.model(b.node("com.microsoft.QuickGelu", b.input((2,))))
    next(entry for entry in model.opset_import if entry.domain).version = 2
    with pytest.raises(neurun_py.UnsupportedError, match="version 2 of its domain"):
        neurun_py.load(model.SerializeToString())


def test_a_division_in_another_precision_is_refused():
    b = OnnxBuilder(23)
    with pytest.raises(neurun_py.UnsupportedError, match="precision = 10"):
        b.load(b.QuantizeLinear(b.input((2,)), np.float32(0.1), precision=onnx.TensorProto.FLOAT16))


def test_unsupported_settings_are_listed_beside_an_unknown_operator():
    b = OnnxBuilder(20)
    x = b.node("mine.Unknown", b.input((1, 1, 4, 4)))
    x = b.Cast(b.RNN(x, b.noise(1, 4, 4), b.noise(1, 4, 4), activations=["Affine"]), to=onnx.TensorProto.FLOAT8E5M2)
    with pytest.raises(neurun_py.UnsupportedError, match=r"(?s)Unknown.*Affine.*float8e5m2"):
        b.load(x)
