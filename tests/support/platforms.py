"""For `tests/aarch64/run` and `tests/windows/run`.

`prepare FOLDER` writes three models with the results of LiteRT and ONNX Runtime, on the host.
`check FOLDER PLATFORM [FEATURE...]` runs them under emulation, where just those of Arm's features must be detected.
`ship FOLDER TARGET...` compiles them on the host, and `check_compiled FOLDER PLATFORM [FEATURE...]` runs those files.
"""

import importlib.util
import sys
import sysconfig
from pathlib import Path

import numpy as np

import neurun_py
from neurun_py.runtime import processor
from support.compare import FAST_BACKENDS, assert_close

DTYPES = ("float32", "int8")
HEADS, HEAD_SIZE, WORDS = 2, 16, 50
TURNS = ([3, 14, 15, 9, 26], [5], [35], [8], [9, 7])  # a prompt, and the tokens that follow it


def classifier(dtype):
    """One operation of each main kernel family, with channel counts that leave a vector part full."""
    from support.tflite_builder import RELU, RELU6, SAME, VALID, Scale, TfliteBuilder

    builder, rng, quantized = TfliteBuilder(), np.random.default_rng(0), dtype == "int8"

    def result(*shape, scale=Scale(0.05, -3)):  # noqa: B008 (it is frozen)
        return builder.tensor(shape, dtype, scale if quantized else None)

    def parameters(*shape, axis=0):
        weights, bias = rng.uniform(-1, 1, shape), rng.uniform(-1, 1, shape[axis])
        step = 2 / 127 / np.sqrt(weights.size / shape[axis])
        if not quantized:
            return (weights * 127 * step).astype(dtype), bias.astype(dtype)
        integers = builder.constant((weights * 127).astype(dtype), Scale(step))
        return integers, builder.constant((bias / (0.05 * step)).astype(np.int32), Scale(0.05 * step))

    def window(stride, padding=SAME):
        return {"strideH": stride, "strideW": stride, "padding": padding}

    x = builder.input((1, 18, 18, 3), dtype, Scale(0.05, 5) if quantized else None, "x")
    image = (1, 9, 9, 22)
    a = builder.op(
        "CONV_2D", x, *parameters(22, 3, 3, 3), out=result(*image), **window(2), fusedActivationFunction=RELU
    )
    b = builder.op("DEPTHWISE_CONV_2D", a, *parameters(1, 3, 3, 22, axis=3), out=result(*image), **window(1))
    c = builder.op("CONV_2D", b, *parameters(22, 1, 1, 22), out=result(*image), **window(1))
    d = builder.op("ADD", a, c, out=result(*image), fusedActivationFunction=RELU6)
    e = builder.op("MAX_POOL_2D", d, out=result(1, 4, 4, 22), filterHeight=3, filterWidth=3, **window(2, VALID))
    f = builder.op("MEAN", e, [1, 2], out=result(1, 22), keepDims=False)
    g = builder.op("FULLY_CONNECTED", f, *parameters(10, 22), out=result(1, 10), keepNumDims=False)
    return builder.finish(d, g, builder.op("SOFTMAX", g, out=result(1, 10, scale=Scale(1 / 256, -128)), beta=1.0))


def decoder():
    """A transformer block with a key-value cache, whose lengths are open."""
    from onnx import TensorProto, helper

    from support.onnx_builder import OnnxBuilder

    b, width = OnnxBuilder(), HEADS * HEAD_SIZE

    def dense(x, depth=width, channels=width):
        return b.MatMul(x, b.noise(depth, channels) / np.float32(depth**0.5))

    def normalised(x):
        return b.LayerNormalization(x, b.noise(width), b.noise(width))

    def heads(x):
        return b.Transpose(b.Reshape(dense(x), [0, 0, HEADS, HEAD_SIZE]), perm=[0, 2, 1, 3])

    def output(x, name, *shape):
        b.nodes.append(helper.make_node("Identity", [x], [name]))
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    def cached(x, kind):
        past = b.input((1, HEADS, 0, HEAD_SIZE), f"past_key_values.0.{kind}", [1, HEADS, "past", HEAD_SIZE])
        return b.Concat(past, heads(x), axis=2)

    x = b.Gather(b.noise(WORDS, width), b.input(np.int64([[0]]), "input_ids", [1, "new"]))
    inner = normalised(x)
    keys, values = cached(inner, "key"), cached(inner, "value")
    scores = b.Mul(b.MatMul(heads(inner), b.Transpose(keys, perm=[0, 1, 3, 2])), HEAD_SIZE**-0.5)
    first, end = (b.Gather(b.Shape(each), 2) for each in ("past_key_values.0.key", keys))
    is_later = b.Greater(b.Range(0, end, 1), b.Unsqueeze(b.Range(first, end, 1), [1]))
    attended = b.MatMul(b.Softmax(b.Where(is_later, -1e9, scores)), values)
    x = b.Add(x, dense(b.Reshape(b.Transpose(attended, perm=[0, 2, 1, 3]), [0, 0, width])))
    gate = dense(normalised(x), channels=2 * width)
    x = b.Add(x, dense(b.Mul(gate, b.Sigmoid(gate)), depth=2 * width))
    return b.model(
        output(dense(x, channels=WORDS), "logits", 1, "new", WORDS),
        output(keys, "present.0.key", 1, HEADS, "all", HEAD_SIZE),
        output(values, "present.0.value", 1, HEADS, "all", HEAD_SIZE),
    ).SerializeToString()


def prepare(folder):
    from support.peers import random_feed, run_litert, run_onnxruntime

    for dtype in DTYPES:
        model = classifier(dtype)
        feed = random_feed(neurun_py.load(model, {"backends": ["reference"]}).inputs)
        (folder / f"{dtype}.tflite").write_bytes(model)
        np.savez(folder / f"{dtype}.npz", **feed, **run_litert(model, feed))
    # All tokens at once, with no past, give the same logits as one turn after another.
    empty = {f"past_key_values.0.{kind}": np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32) for kind in ("key", "value")}
    (folder / "decoder.onnx").write_bytes(decoder())
    results = run_onnxruntime(folder / "decoder.onnx", {"input_ids": np.concatenate(TURNS)[None], **empty})
    np.save(folder / "decoder.npy", results["logits"])


def ship(folder, *targets):
    for name in (*(f"{dtype}.tflite" for dtype in DTYPES), "decoder.onnx"):
        shapes = {"input_ids": "1x1..8"} if name == "decoder.onnx" else None
        neurun_py.compile(folder / name, folder / f"{name}.neurun", {"threads": 2}, targets, shapes)


def decode(session):
    stream = session.stream()
    return np.hstack([stream.run({"input_ids": np.int64([turn])})["logits"] for turn in TURNS])


def _check_models(folder, load, place):
    for dtype in DTYPES:
        expected = dict(np.load(folder / f"{dtype}.npz"))
        assert_close(load(f"{dtype}.tflite").run(expected.pop("x")), expected, label=f"{place}: {dtype}")
        print(f"{place}: {dtype} equals LiteRT", flush=True)
    assert_close(decode(load("decoder.onnx")), np.load(folder / "decoder.npy"), label=f"{place}: the decoder")
    print(f"{place}: the decoder equals ONNX Runtime", flush=True)


def _checked_place(platform, features):
    assert sysconfig.get_platform() == platform
    assert processor.host().features & {"dotprod", "bf16", "i8mm"} == set(features), processor.host()
    return " ".join([platform, *features])


def check(folder, platform, *features):
    place = _checked_place(platform, features)
    for backend in FAST_BACKENDS:
        config = {"backends": [backend], "threads": 2}
        _check_models(folder, lambda name, config=config: neurun_py.load(folder / name, config), f"{place}, {backend}")
    if "bf16" in features:
        logits = np.load(folder / "decoder.npy")
        rounded = decode(neurun_py.load(folder / "decoder.onnx", {"backends": ["cpu"], "precision": "bf16"}, threads=2))
        assert_close(rounded, logits, 2e-2, "decoder in bf16")
        assert np.abs(rounded - logits).max() > 1e-4, "nothing was rounded"
        print(f"{place}: the decoder in bf16 is within 2% of ONNX Runtime", flush=True)
    print(f"{place}: the compiler was {'imported' if 'neurun_py.compiler' in sys.modules else 'not needed'}")


def check_compiled(folder, platform, *features):
    assert not importlib.util.find_spec("llvmlite"), "there is a compiler here"
    place = f"{_checked_place(platform, features)}, compiled"
    _check_models(folder, lambda name: neurun_py.load_compiled(folder / f"{name}.neurun"), place)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
