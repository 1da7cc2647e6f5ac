"""ONNX Runtime's operators for rotary positions."""

from collections.abc import Sequence

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal
from neurun_py.ir.tensor import BOOL, INT32


def angles_at(node: Builder, cos: Operand, sin: Operand, positions: Operand | None, count: int) -> list[Operand]:
    """Rows of the tables, as [batch, 1, count, pairs].

    2-D `positions` name each row. Otherwise the rows follow each other, from `positions` on or from 0.
    """
    key = "angles", cos, sin, positions, count
    if key not in node.scope.shared:
        require(len(cos.shape) == 2 and cos.shape == sin.shape, "its tables of cosines and sines are not 2-D and alike")
        if not positions or len(positions.shape) < 2:
            rows = node.positions((1, count), 1, positions.dtype if positions else INT32)
            positions = node.emit(ops.Add(), rows, node.along(positions, 0, 2)) if positions else rows
        require(len(positions.shape) == 2 and equal(positions.shape[1], count), "it lacks a position for each token")
        indices = node.reshape(positions, (positions.shape[0], 1, count))
        node.scope.shared[key] = [node.emit(ops.Gather(from_end=False), table, indices) for table in (cos, sin)]
    return node.scope.shared[key]


def _count(x: Operand, cos: Operand) -> int:
    require(len(x.shape) in (3, 4) and len(cos.shape) == 2, "it needs an input of rank 3 or 4, and 2-D tables")
    return x.shape[-2]


def _rotated(node: Builder, x: Operand, angles: Sequence[Operand], width: int, heads: int) -> Operand:
    """Without a count of `heads`, each is `width` deep."""
    angles = [node.slice(table, {3: Span(0, width // 2)}) for table in angles]
    op = ops.Rotary(width=width, interleaved=bool(node.get("interleaved")))
    if len(x.shape) == 4:
        return node.emit(op, x, *angles)
    depth = x.shape[2] // heads if heads else width
    split = node.reshape(x, (*x.shape[:2], x.shape[2] // depth, depth))
    angles = [node.reshape(table, (table.shape[0], x.shape[1], 1, table.shape[3])) for table in angles]
    return node.reshape(node.emit(op, split, *angles), x.shape)


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding(node: Builder, x: Operand, positions: Operand, cos: Operand, sin: Operand) -> Operand:
    if node.get("is_packed_batching") or node.get("scale", 1) != 1:
        raise Unsupported("packed batches and a scale are not supported")
    angles, width = angles_at(node, cos, sin, positions, _count(x, cos)), node.get("rotary_embedding_dim")
    return _rotated(node, x, angles, width or 2 * cos.shape[1], node["num_heads"] if width and len(x.shape) == 3 else 0)


@converts("com.microsoft.MRotaryEmbedding")
def multimodal_rotary_embedding(node: Builder, x: Operand, positions: Operand, cos: Operand, sin: Operand) -> Operand:
    """Each pair turns by a token's time, its height or its width."""
    count, sections, scale = _count(x, cos), node["mrope_section"], node.get("scale", 1.0)
    require(len(positions.shape) == 3 and equal(positions.shape[0], 3), "it lacks three positions for each token")
    require(len(sections) == 3 and min(sections) >= 0, "its mrope_section is not three counts")
    heads = x.shape[1] if len(x.shape) == 4 else node.get("num_heads", 0)
    require(heads > 0, "its num_heads is not positive")
    width = node.get("rotary_embedding_dim") or x.shape[-1] // (1 if len(x.shape) == 4 else heads)
    require(
        equal(2 * sum(sections), width) and width <= 2 * cos.shape[1], "its sections or tables do not fit its heads"
    )
    takes_turns = node.choose("mrope_layout", {0: False, 1: True}, 0)
    key = "multimodal angles", cos, sin, positions, count, sections, takes_turns, scale
    if key not in node.scope.shared:
        pairs, counts = np.arange(sum(sections)), np.array(sections)
        owners = np.where(pairs // 3 < counts[pairs % 3], pairs % 3, 0) if takes_turns else np.repeat(range(3), counts)
        streams = [angles_at(node, cos, sin, node.pick(positions, 0, axis), count) for axis in range(3)]
        node.scope.shared[key] = []
        for tables in zip(*streams, strict=True):
            mixed, *others = (node.slice(table, {3: Span(0, len(pairs))}) for table in tables)
            for axis, table in enumerate(others, 1):
                mixed = node.emit(ops.Where(), node.constant(owners == axis, BOOL), table, mixed)
            node.scope.shared[key].append(node.emit(ops.Mul(), mixed, scale))
    return _rotated(node, x, node.scope.shared[key], width, heads)
