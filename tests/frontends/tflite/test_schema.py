"""Every option, version and field of LiteRT's own schema is honoured or refused."""

import inspect
import sys

import flatbuffers
import numpy as np
import pytest
from circle_schema import circle

import neurun_py
from neurun_py.frontends.tflite import scaling, variables
from neurun_py.frontends.tflite.operators import CONVERTERS, hybrid, sequences, windows
from neurun_py.frontends.tflite.schema import newest_version
from support.peers import litert_interpreter
from support.tflite_builder import Scale, TfliteBuilder, options_table

litert = pytest.importorskip("ai_edge_litert.schema_py_generated")

BUILTINS = sorted(kind for kind in CONVERTERS if hasattr(litert.BuiltinOperator, kind))
# Options that no converter reads, and why none has to.
UNREAD = {
    "the tensors say the same": "depthMultiplier numSplits valuesCount num",
    "the tensors have those types": "inDataType outDataType outputType outType idxOutType",
    "a composite runs as its decomposition": "name compositeAttributes compositeAttributesFormat version",
    "it only asks for a check": "validateIndices",
    "they only promise what a kernel may rely on": "indicesAreSorted uniqueIndices",
    "the rank of the weights says the same": "diagonalRecurrentTensors",
}
# Fields of LiteRT's that circle's schema lacks, or has under another name. The tests below cover the refused ones.
BEYOND_CIRCLE = {
    "BatchMatMulOptions": {"adjX", "adjY"},
    "BlockwiseQuantization": {"blockShape"},
    "FullyConnectedOptions": {"quantSpec"},
    "Model": {"externalBufferGroups", "externalBuffers"},
    "Tensor": {"externalBuffer"},
}


def fields(module, table):
    return set(vars(getattr(module, f"{table}T")()))


def test_circle_has_the_fields_of_litert():
    tables = [name[:-1] for name in vars(litert) if name.endswith("T") and hasattr(circle, name[:-1])]
    beyond = {table: fields(litert, table) - fields(getattr(circle, table), table) for table in tables}
    assert {table: names for table, names in beyond.items() if names} == BEYOND_CIRCLE


@pytest.mark.parametrize("kind", [kind for kind in BUILTINS if options_table(kind)])
def test_each_option_is_read_or_needs_no_reading(kind):
    table = options_table(kind)
    modules = sys.modules[CONVERTERS[kind].__module__], hybrid, scaling, sequences, variables, windows
    source = "".join(map(inspect.getsource, modules))
    unread = {name for name in fields(getattr(circle, table), table) if f'"{name}"' not in source}
    assert unread <= set(" ".join(UNREAD.values()).split())


def of_version(kind, version):
    b = TfliteBuilder()
    y = b.op(kind, b.input((1,)))
    b.model.operatorCodes[0].version = version
    return b.finish(y)


def litert_knows(model):
    try:
        litert_interpreter(model, "builtin")
    except (ValueError, RuntimeError) as error:
        return "Didn't find op" not in str(error)
    return True


@pytest.mark.parametrize("kind", BUILTINS)
def test_the_versions_are_those_of_litert(kind):
    newest = newest_version(kind)
    assert litert_knows(of_version(kind, newest)) and not litert_knows(of_version(kind, newest + 1))
    with pytest.raises(neurun_py.UnsupportedError, match=f"version {newest + 1} of {kind} \\(node 0\\)"):
        neurun_py.load(of_version(kind, newest + 1))


def dense_layer():
    b = TfliteBuilder()
    weights = b.constant(np.ones((2, 2), np.int8), Scale(1))
    return b.finish(b.op("FULLY_CONNECTED", b.input((1, 2)), weights, None, keepNumDims=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m.subgraphs[0].operators[0].builtinOptions, "quantSpec", [1]), "Options.quant_spec"),
        (lambda m: setattr(m.subgraphs[0].tensors[0], "externalBuffer", 1), "weights in another file"),
        (lambda m: setattr(m, "version", 4), "version 4 of the format"),
    ],
)
def test_what_only_litert_writes_is_refused(change, message):
    model, builder = litert.ModelT.InitFromPackedBuf(dense_layer(), 0), flatbuffers.Builder()
    change(model)
    builder.Finish(model.Pack(builder), b"TFL3")
    with pytest.raises(neurun_py.UnsupportedError, match=message):
        neurun_py.load(bytes(builder.Output()))


@pytest.mark.parametrize(
    "table",
    [
        "Model",
        "SubGraph",
        "Buffer",
        "Tensor",
        "QuantizationParameters",
        "OperatorCode",
        "Operator",
        "FullyConnectedOptions",
    ],
)
def test_a_field_of_a_later_schema_is_refused(table, monkeypatch):
    def start(builder):
        builder.StartObject(21)
        builder.PrependInt32Slot(20, 1, 0)

    monkeypatch.setattr(getattr(circle, table), f"{table}Start", start)
    model = dense_layer()
    monkeypatch.undo()
    with pytest.raises(neurun_py.UnsupportedError, match=f"unknown field 20 of {table}\\b"):
        neurun_py.load(model)
