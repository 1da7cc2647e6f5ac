"""Small valid files of every format, by number."""

import functools
import io
import json
import os
import re
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from neurun_py.tosa.export import export
from support import decoder_layers, random_onnx, random_tflite, tflite_composed
from support.embedding_bags import embedding_bag
from support.fuzzing.case import CONFIG, MODEL, Case
from support.ir_graphs import Net
from support.onnx_builder import OnnxBuilder
from support.tflite_builder import TfliteBuilder
from support.tflite_layers import lstm_inputs, running_sum
from support.tosa_cases import PLAIN
from support.tosa_quantized_cases import QUANTIZED

YAML = b"""\
version: 1
backends: [cpu, acl_like, reference]  # by preference
placement: first
ops: {Relu: &numpy reference, Conv2D: acl_like}
nodes:
  0: *numpy
  "t*": 'reference'
fallback: true
optimize: true
passes:
  winograd: false
  fuse_activation: off
threads: 1
precision: f32
"""
MANIFEST = {"major-version": "1", "minor-version": "1", "configs": ["config.cfg"], "models": ["m.tflite"]}
SETTINGS = (
    b"# settings\nBACKENDS=cpu;acl_neon\nOP_BACKEND_ALLOPS=cpu\nOP_BACKEND_Conv2D = acl_cl\nOP_BACKEND_MAP=0=cpu\n"
)
LARGEST_SUITE_BYTES = 20_000
# Few of the suite's cases, but those whose converters compute most with their attributes.
COMPOSED = "dft|stft|melweight|col2im|deform_conv|transpose_3d|argmax_2d|maxunpool|gridsample|tf_crop|scatter|bitcast"


def _pick(rng, items):
    return items[rng.integers(len(items))]


def _tflite(number, rng):
    dtype = _pick(rng, ["float32", "float32", "int8", "int8", "uint8", "int16"])
    return Case({MODEL: random_tflite.random_graph(dtype, number, length=2).model})


def _branches(builder, x):
    """IF and WHILE, whose subgraphs count an int32 up to 3."""
    test, body = TfliteBuilder(builder), TfliteBuilder(builder)
    count, _ = test.input((), "int32"), test.input(x.shape)
    test.set_outputs(test.op("LESS", count, 3, out=test.tensor((), "bool")))
    count, value = body.input((), "int32"), body.input(x.shape)
    body.set_outputs(body.op("ADD", count, 1), body.op("ABS", value))
    state = [builder.tensor((), "int32"), builder.tensor(x.shape)]
    builder.op("WHILE", 0, x, out=state, condSubgraphIndex=test.index, bodySubgraphIndex=body.index)
    results = [builder.tensor((), "int32"), builder.tensor(x.shape)]
    return builder.op("IF", True, *state, out=results, thenSubgraphIndex=body.index, elseSubgraphIndex=body.index)[1]


def _circle(number, rng):
    if number % 3:
        data = _tflite(number + (1 << 20), rng).files[MODEL]
        return Case({MODEL: data[:4] + b"CIR0" + data[8:]})
    builder, ones = TfliteBuilder(), np.ones(3, np.float32)
    x = builder.input((1, 2, 4, 3))
    y = builder.op("RMS_NORM", builder.op("INSTANCE_NORM", x, ones, ones, epsilon=0.1), ones, epsilon=0.1)
    y.record.shape = x.shape
    y = _branches(builder, y) if number % 2 else y
    builder.signature("main", {"x": x}, {"y": y})
    return Case({MODEL: builder.finish(y, identifier=b"CIR0")})


def _tflite_state(number, rng):
    """The operators that keep variables."""
    b, tanh = TfliteBuilder(), {"fusedActivationFunction": 4}

    def noise(*shape):
        return rng.uniform(-1, 1, shape).astype(np.float32)

    if number % 4 == 0:
        y = running_sum(b)[1]
    elif number % 4 == 1:
        y = b.op("SVDF", b.input((2, 5)), noise(6, 5), noise(6, 4), noise(3), b.variable((2, 24)), rank=2)
    elif number % 4 == 2:
        y = b.op("RNN", b.input((2, 5)), noise(3, 5), noise(3, 3), noise(3), b.variable((2, 3)), **tanh)
    else:
        weights, states = lstm_inputs(b, 2, 5, 3, *rng.integers(2, size=2), projection=_pick(rng, [None, 2]))
        kind, shape = _pick(rng, [("LSTM", (2, 5)), ("UNIDIRECTIONAL_SEQUENCE_LSTM", (2, 4, 5))])
        y = b.op(kind, b.input(shape), *weights, *states, *[None] * 4, **tanh)
    return Case({MODEL: b.finish(y)})


def _tflite_composed(number, rng):
    uses = list(tflite_composed.USES.values())
    model, feed = uses[number % len(uses)](number)
    return Case({MODEL: model}, feed)


def _from_corpus(suffix, number, rng):
    """One of the models that `harvest` has kept."""
    paths = sorted(Path(os.environ["NEURUN_CORPUS"]).glob(f"*.{suffix}"))
    return Case({MODEL: paths[number % len(paths)].read_bytes()})


def _onnx(number, rng):
    builder, outputs = random_onnx.random_graph(number, layers=2)
    return Case({MODEL: builder.model(*outputs).SerializeToString()})


def _onnx_decoder(number, rng):
    builder = OnnxBuilder(opset=18, seed=number)
    outputs = decoder_layers.USES[number % len(decoder_layers.USES)](builder)
    return Case({MODEL: builder.model(*outputs).SerializeToString()}, builder.feed)


@functools.cache
def _whole_suite():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


@functools.cache
def _suite(pattern):
    return [test for test in _whole_suite() if re.search(pattern, test.name)]


def _onnx_suite(number, rng, pattern=""):
    """One of ONNX's own node tests, half of the time with all inputs but the first turned into weights."""
    while True:
        test = _pick(rng, _suite(pattern))
        if test.model:
            model, values = onnx.load_from_string(test.model.SerializeToString()), test.data_sets[0][0]
        else:
            model = onnx.load(Path(test.model_dir, "model.onnx"))
            plain = all(each.type.HasField("tensor_type") for each in model.graph.input)
            paths = sorted(Path(test.model_dir).glob("test_data_set_0/input_*.pb")) if plain else []
            values = [numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]
        numeric = values and all(isinstance(v, np.ndarray | np.generic) and v.dtype.kind in "biuf" for v in values)
        if numeric and model.ByteSize() + sum(value.nbytes for value in values) < LARGEST_SUITE_BYTES:
            break
    feed = {each.name: np.asarray(value) for each, value in zip(model.graph.input, values, strict=False)}
    if rng.random() < 0.5:
        model.graph.initializer.extend(numpy_helper.from_array(feed[name], name) for name in list(feed)[1:])
        del model.graph.input[1:]
    return Case({MODEL: model.SerializeToString()}, feed)


def _onnx_bags(number, rng):
    """The loop has a count. One that ends by a condition is soon mutated into one that rightly never ends."""
    builder, output = embedding_bag(
        _pick(rng, ["ReduceSum", "ReduceMean", "ReduceMax"]), False, weighted=bool(number % 2)
    )
    return Case({MODEL: builder.model(output).SerializeToString()}, builder.feed)


def _tosa(number, rng):
    net = Net(number)
    results = _pick(rng, list(_pick(rng, [PLAIN, QUANTIZED]).values()))(net)
    return Case({MODEL: export(net.done(*results if isinstance(results, tuple) else [results]))})


@functools.cache
def _tiny_model():
    builder = TfliteBuilder()
    return builder.finish(builder.op("RELU", builder.input((1, 4))))


def _package(number, rng):
    manifest = json.dumps(MANIFEST | {"model-types": ["tflite"]}, indent=1).encode()
    files = {"metadata/MANIFEST": manifest, "metadata/config.cfg": SETTINGS, "m.tflite": _tiny_model()}
    if number % 2:
        return Case({f"{MODEL}/{name}": data for name, data in files.items()})
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in files.items():
            # The date is fixed, so that the same number gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), data, _pick(rng, [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    return Case({MODEL: stream.getvalue()})


def _yaml(number, rng):
    return Case({MODEL: _tiny_model(), CONFIG: YAML})


SEEDS = {
    "tflite": _tflite,
    "circle": _circle,
    "tflite-state": _tflite_state,
    "tflite-composed": _tflite_composed,
    "onnx": _onnx,
    "onnx-suite": _onnx_suite,
    "onnx-composed": functools.partial(_onnx_suite, pattern=COMPOSED),
    "onnx-decoder": _onnx_decoder,
    "onnx-bags": _onnx_bags,
    "tosa": _tosa,
    "nnpackage": _package,
    "yaml": _yaml,
}
if "NEURUN_CORPUS" in os.environ:
    SEEDS |= {f"{suffix}-corpus": functools.partial(_from_corpus, suffix) for suffix in ("tflite", "onnx")}


@functools.lru_cache(maxsize=len(SEEDS))
def valid_case(format, number):
    return SEEDS[format](number, np.random.default_rng(number))
