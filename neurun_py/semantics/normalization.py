"""Normalisations. Statistics are taken in float64."""

import numpy as np

from neurun_py.ir import ops
from neurun_py.semantics.registry import defines


def _standardized(x: np.ndarray, axes: tuple[int, ...], epsilon: float, centred: bool = True) -> np.ndarray:
    x = x.astype(np.float64)
    if not x.size:
        return x
    if centred:
        x = x - x.mean(axes, keepdims=True)
    return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon)


@defines(ops.Normalization)
def normalization(op: ops.Normalization, x: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> np.ndarray:
    return _standardized(x, op.axes, op.epsilon, centred=not isinstance(op, ops.RMSNorm)) * scale + offset


@defines(ops.GroupNorm)
def group_norm(op: ops.GroupNorm, x: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> np.ndarray:
    groups = x.reshape(*x.shape[:3], op.groups, x.shape[3] // op.groups)
    return _standardized(groups, (1, 2, 4), op.epsilon).reshape(x.shape) * scale + offset


@defines(ops.L2Normalization)
def l2_normalization(op: ops.L2Normalization, x: np.ndarray) -> np.ndarray:
    length = np.sqrt(np.square(x, dtype=np.float64).sum(op.axis, keepdims=True))
    return x / np.maximum(length, op.epsilon)


@defines(ops.LRN)
def local_response_normalization(op: ops.LRN, x: np.ndarray) -> np.ndarray:
    squares = np.moveaxis(np.square(x, dtype=np.float64), op.axis, 0)
    sums = np.zeros_like(squares)
    for index in range(len(squares)):
        sums[index] = squares[max(index - op.before, 0) : index + op.after + 1].sum(0)
    return x / (op.bias + op.alpha * np.moveaxis(sums, 0, op.axis)) ** op.beta
