"""Operators that draw random numbers. Each node with a seed has a generator of its own, which is a variable."""

import math
from collections import Counter

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.onnx.file import FileGraph, FileNode, nodes_within
from neurun_py.frontends.onnx.tensors import dtype_of
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import FLOAT16, FLOAT32, FLOAT64, INT64

_DISTRIBUTIONS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_DRAWING = frozenset((*_DISTRIBUTIONS, "Bernoulli", "Multinomial"))
_NO_SEED = -1


def generators(graph: FileGraph) -> dict[FileNode, str]:
    """The variable of each node that has a valid seed. Its name is the same whichever outputs are selected."""
    names = {}
    counts = Counter[int]()  # a function's nodes all count as the node that calls it
    for node in nodes_within(graph.nodes):
        if node.kind in _DRAWING and isinstance(seed := node.attributes.get("seed"), float) and math.isfinite(seed):
            index = node.sources[0].index
            names[node] = f"\0generator {index}.{counts[index]}"
            counts[index] += 1
    return names


def first_state(node: FileNode) -> np.ndarray:
    """A seed is a float, of which ONNX Runtime takes the whole part as 32 bits."""
    return np.array(int(node.attributes["seed"]) % (1 << 32), INT64)


def _drawn(node: Builder, op: ops.Random) -> Operand:
    require(node.generator or node.get("seed") is None, "its seed is not finite")
    if 0 in op.shape:
        return node.full(op.shape, 0, op.dtype)
    if not node.generator:
        return node.emit(op, node.constant(_NO_SEED))
    states = node.variables.values
    values, states[node.generator] = node.emit_all(op, [states[node.generator]])
    return values


def _dtype(node: Builder, default: np.dtype) -> np.dtype:
    dtype = dtype_of(node["dtype"]) if node.get("dtype") else default
    return FLOAT32 if dtype == FLOAT16 else dtype


@converts(*_DISTRIBUTIONS)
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
