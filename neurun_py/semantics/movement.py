"""Operations that only move values."""

import itertools
from typing import Any

import numpy as np

from neurun_py.ir import ops
from neurun_py.semantics.registry import defines


@defines(ops.Reshape)
def reshape(op: ops.Reshape, x: np.ndarray) -> np.ndarray:
    return x.reshape(op.shape)


@defines(ops.Transpose)
def transpose(op: ops.Transpose, x: np.ndarray) -> np.ndarray:
    return x.transpose(op.permutation)


@defines(ops.Permute)
def permute(op: ops.Permute, x: np.ndarray) -> np.ndarray:
    return x.transpose(op.type.permutation(x.ndim))


@defines(ops.Concat)
def concat(op: ops.Concat, *inputs: np.ndarray) -> np.ndarray:
    return np.concatenate(inputs, op.axis)


@defines(ops.Split)
def split(op: ops.Split, x: np.ndarray) -> list[np.ndarray]:
    return np.split(x, list(itertools.accumulate(op.sizes[:-1])), op.axis)


@defines(ops.Pack)
def pack(op: ops.Pack, *inputs: np.ndarray) -> np.ndarray:
    return np.stack(inputs, op.axis)


@defines(ops.Unpack)
def unpack(op: ops.Unpack, x: np.ndarray) -> list[np.ndarray]:
    return list(np.moveaxis(x, op.axis, 0))


@defines(ops.Slice)
def strided_slice(op: ops.Slice, x: np.ndarray) -> np.ndarray:
    onward = x[tuple(slice(start, None, step) for start, step in zip(op.starts, op.steps, strict=True))]
    return onward[tuple(slice(size) for size in op.sizes)]


@defines(ops.Pad)
def pad(op: ops.Pad, x: np.ndarray) -> np.ndarray:
    if not op.pads:
        return x
    if op.mode == "constant":
        return np.pad(x, op.pads, constant_values=np.asarray(op.value).astype(x.dtype))
    return np.pad(x, op.pads, op.mode)


@defines(ops.Tile)
def tile(op: ops.Tile, x: np.ndarray) -> np.ndarray:
    return np.tile(x, op.repeats)


@defines(ops.Expand)
def expand(op: ops.Expand, x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, op.shape)


@defines(ops.Sizes)
def sizes(op: ops.Sizes) -> np.ndarray:
    return np.array(op.values).astype(op.dtype).reshape(op.shape)


def range_element(index: Any, op: ops.Range) -> Any:
    return op.start + op.step * index


@defines(ops.Range)
def arange(op: ops.Range) -> np.ndarray:
    return range_element(np.arange(op.count), op).astype(op.dtype)
