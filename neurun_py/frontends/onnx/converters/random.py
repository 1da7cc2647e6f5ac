"""Operators that draw random numbers."""

import math

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.onnx.tensors import dtype_of
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import FLOAT16, FLOAT32, FLOAT64
from neurun_py.semantics.random import MODULUS


def _drawn(node: Builder, op: ops.Random) -> Operand:
    """A seed is a float, of which ONNX Runtime takes the whole part as 32 bits."""
    seed = node.get("seed")
    require(seed is None or math.isfinite(seed), "its seed is not finite")
    if 0 in op.shape:
        return node.full(op.shape, 0, op.dtype)
    if seed is None:
        return node.emit(op, node.constant(-1))
    state = node.constant(int(seed) % (1 << 32) % MODULUS or 1)
    return node.emit(op, node.emit(ops.Mul(), state, node.seed_factor) if node.seed_factor else state)


def _dtype(node: Builder, default: np.dtype) -> np.dtype:
    dtype = dtype_of(node["dtype"]) if node.get("dtype") else default
    return FLOAT32 if dtype == FLOAT16 else dtype


@converts("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random(node: Builder, like: Operand | None = None) -> Operand:
    shape, dtype = (like.shape, _dtype(node, like.dtype)) if like else (node["shape"], _dtype(node, FLOAT32))
    if node.node.kind.startswith("RandomNormal"):
        return _drawn(node, ops.RandomNormal(shape=shape, dtype=dtype, mean=node["mean"], deviation=node["scale"]))
    return _drawn(node, ops.RandomUniform(shape=shape, dtype=dtype, low=node["low"], high=node["high"]))


@converts("Bernoulli")
def bernoulli(node: Builder, probabilities: Operand) -> Operand:
    """The operator's text asks for 1 with the given probability. Its function body gives 0 instead."""
    draws = _drawn(node, ops.RandomUniform(shape=probabilities.shape, dtype=probabilities.dtype))
    return node.cast(node.emit(ops.Less(), draws, probabilities), _dtype(node, probabilities.dtype))


@converts("Multinomial")
def multinomial(node: Builder, logits: Operand) -> Operand:
    draws = _drawn(node, ops.RandomUniform(shape=(*logits.shape[:1], node["sample_size"]), dtype=FLOAT64))
    return node.emit(ops.Multinomial(dtype=dtype_of(node["dtype"])), logits, draws)
