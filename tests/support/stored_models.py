"""Small models for the tests of the cache and of compiled files. Each that takes a path is written there too."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from support.onnx_builder import OnnxBuilder
from support.tflite_builder import TfliteBuilder
from support.tflite_layers import running_sum


def _saved(model, path, external=False):
    whole = model.SerializeToString()
    onnx.save(model, path, save_as_external_data=external, location="weights")
    return whole


def dense(path, seed=0, external=False):
    """Any number of rows of 64."""
    b = OnnxBuilder(seed=seed)
    return _saved(b.model(b.named(b.MatMul(b.input((1, 64), "x", ["rows", 64]), b.noise(64, 48)), "y")), path, external)


def staged(path):
    """The positive ones of four values, doubled in a loop until their sum passes 100, and negated if it is odd."""
    b, body, odd, even = OnnxBuilder(), *(OnnxBuilder(prefix=prefix) for prefix in ("body", "odd", "even"))
    x = b.input((4,), "x")
    positive = b.Compress(x, b.Greater(x, 0.0), axis=0)
    body.input(np.int64(0), "step"), body.input(True, "going")
    doubled = body.Mul(body.input((1,), "state", [None]), 2.0)
    going = helper.make_tensor_value_info(body.Less(body.ReduceSum(doubled, keepdims=0), 100.0), TensorProto.BOOL, [])
    looped = b.Loop(
        b.Cast(b.ReduceMax(b.Abs(x), keepdims=0), to=TensorProto.INT64), True, positive, body=body.graph(going, doubled)
    )
    is_odd = b.Greater(b.Mod(b.ReduceSum(x, keepdims=0), 2.0, fmod=1), 0.5)
    y = b.If(is_odd, then_branch=odd.graph(odd.Neg(looped)), else_branch=even.graph(even.Concat(looped, x, axis=0)))
    return _saved(b.model(b.named(b.Add(y, 1.0), "y")), path)


def summing():
    """A .tflite whose variable starts as 1, 2, 3, and gains each input."""
    b = TfliteBuilder()
    return b.finish(running_sum(b)[1])
