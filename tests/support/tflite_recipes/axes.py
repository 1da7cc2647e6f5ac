"""Operators along axes."""

import math

import numpy as np

from support.tflite_recipes.base import (
    BYTES,
    FLOAT,
    SIGNED,
    centred_scale,
    need,
    random_axis,
    recipe,
    unit_scale,
)


@recipe("REDUCE_PROD", dtypes=FLOAT + SIGNED, weight=0.3)
@recipe("SUM", "REDUCE_MAX", "REDUCE_MIN", weight=0.8)
@recipe("MEAN", weight=2.5)
def reduction(d, kind):
    x = d.source()
    axes = [1, 2] if len(x.shape) == 4 and d.chance(0.4) else [random_axis(d, x) for _ in range(d.between(1, 3))]
    count = math.prod(x.shape[axis] for axis in {axis % len(x.shape) for axis in axes})
    need(kind != "REDUCE_PROD" or count <= 4)
    reach = {"MEAN": d.reach(x) / 2, "SUM": d.reach(x) * math.sqrt(count), "REDUCE_PROD": d.reach(x) ** min(count, 4)}
    scale = d.scale(reach[kind]) if kind in reach and (kind != "MEAN" or d.chance(0.7)) else x.scale
    if scale and kind == "REDUCE_PROD":
        need(x.scale.scale / scale.scale ** (1 / count) < 100)
    return d.op(kind, x, axes, out=d.result(scale), keepDims=d.chance(0.6))


@recipe("ARG_MAX", "ARG_MIN", dtypes=FLOAT + BYTES, weight=0.6)
def arg_extreme(d, kind):
    x, (dtype, code) = d.source(exact=True), d.pick([("int32", 2), ("int64", 4)])
    return d.op(kind, x, [random_axis(d, x)], out=d.result(dtype=dtype), outputType=code)


@recipe("TOPK_V2", weight=0.3)
def top_k(d, kind):
    x = d.source(exact=True)
    return d.op(kind, x, np.int32(d.between(1, x.shape[-1])), out=[d.result(x.scale), d.result(dtype="int32")])


@recipe("CUMSUM", dtypes=FLOAT, weight=0.3)
def cumulative_sum(d, kind):
    x = d.source()
    return d.op(kind, x, np.int32(random_axis(d, x)), exclusive=d.chance(0.5), reverse=d.chance(0.5))


@recipe("LOG_SOFTMAX", dtypes=FLOAT + BYTES, weight=0.5)
@recipe("SOFTMAX", weight=2)
def softmax(d, kind):
    x = d.source([1, 2, 3, 4])
    need(x.shape[-1] < 256 and (not x.scale or 1e-6 < x.scale.scale < 4))  # LiteRT aborts outside these
    if kind == "LOG_SOFTMAX":
        return d.op(kind, x, out=d.result(unit_scale(d, 16, top=True)))
    return d.op(kind, x, out=d.result(unit_scale(d)), beta=d.pick([1.0, 1.0, 0.5, 2.3]))


@recipe("L2_NORMALIZATION", dtypes=FLOAT + BYTES, weight=0.5)
def l2_normalization(d, kind):
    return d.op(kind, d.source([1, 2, 3, 4], exact=True), out=d.result(centred_scale(d)), fusedActivationFunction=0)


@recipe("LOCAL_RESPONSE_NORMALIZATION", dtypes=FLOAT, weight=0.4)
def local_response_normalization(d, kind):
    return d.op(kind, d.source([4]), radius=d.between(0, 4), bias=1.5, alpha=0.2, beta=d.pick([0.5, 0.75]))
