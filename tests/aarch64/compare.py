"""`prepare` writes two models with LiteRT's results, on the host. `check` runs them, under emulation."""

import platform
import sys
from pathlib import Path

import numpy as np

import neurun_py
from support.compare import FAST_BACKENDS, assert_close
from support.tflite_builder import RELU, RELU6, SAME, VALID, Scale, TfliteBuilder

DTYPES = ("float32", "int8")


def classifier(dtype):
    """One operation of each main kernel family, with channel counts that leave a vector part full."""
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


def prepare(folder):
    from support.peers import random_feed, run_litert

    for dtype in DTYPES:
        model = classifier(dtype)
        feed = random_feed(neurun_py.load(model, {"backends": ["reference"]}).inputs)
        (folder / f"{dtype}.tflite").write_bytes(model)
        np.savez(folder / f"{dtype}.npz", **feed, **run_litert(model, feed))


def check(folder):
    assert platform.machine() == "aarch64"
    for dtype in DTYPES:
        expected = dict(np.load(folder / f"{dtype}.npz"))
        x = expected.pop("x")
        for backend in FAST_BACKENDS:
            session = neurun_py.load(folder / f"{dtype}.tflite", {"backends": [backend]}, threads=2)
            assert_close(session.run(x), expected, label=f"{dtype} on {backend}")
            steps = " ".join(step["op"] for step in session.describe()["steps"])
            print(f"aarch64, {dtype} on {backend}: equal to LiteRT ({steps})", flush=True)


if __name__ == "__main__":
    {"prepare": prepare, "check": check}[sys.argv[1]](Path(sys.argv[2]))
