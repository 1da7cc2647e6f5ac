"""Indexing by data."""

import math

import numpy as np

from neurun_py.errors import InputError
from neurun_py.ir import ops
from neurun_py.semantics.registry import defines, plain_definition

RUN_OUTSIDE = "a run lies outside its result"
_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _checked(op: ops.Indexing, indices: np.ndarray, extent: int) -> np.ndarray:
    outside = indices[(indices < (-extent if op.from_end else 0)) | (indices >= extent)]
    if outside.size:
        raise InputError(f"index {outside[0]} is out of range for an axis of {extent}")
    return indices


@defines(ops.Gather)
def gather(op: ops.Gather, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    _checked(op, indices, x.shape[op.axis])
    result = np.empty((*x.shape[: op.axis], *indices.shape[op.batch_dims :], *x.shape[op.axis + 1 :]), x.dtype)
    if result.size:
        for batch in np.ndindex(x.shape[: op.batch_dims]):
            result[batch] = x[batch].take(indices[batch], op.axis - op.batch_dims)
    return result


@defines(ops.GatherNd)
def gather_nd(op: ops.GatherNd, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    batch, depth = op.batch_dims, indices.shape[-1]
    # Number the slices that can be picked, and work out the number of each one that is.
    numbers = np.arange(math.prod(x.shape[:batch])).reshape(x.shape[:batch] + (1,) * (indices.ndim - 1 - batch))
    for axis, extent in enumerate(x.shape[batch : batch + depth]):
        numbers = numbers * extent + _checked(op, indices[..., axis], extent).astype(np.int64) % extent
    slices = x.reshape(math.prod(x.shape[: batch + depth]), *x.shape[batch + depth :])
    return slices[np.broadcast_to(numbers, indices.shape[:-1])]


@defines(ops.GatherElements)
def gather_elements(op: ops.GatherElements, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    reached = x[tuple(slice(None if axis == op.axis else extent) for axis, extent in enumerate(indices.shape))]
    return np.take_along_axis(reached, _checked(op, indices, x.shape[op.axis]), op.axis)


@defines(ops.Scatter)
def scatter(op: ops.Scatter, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    inside = np.array(True)
    if op.skips_outside:
        indexed = x.shape[op.axis] if isinstance(op, ops.ScatterElements) else x.shape[: indices.shape[-1]]
        inside = (indices < indexed) & (indices >= (np.negative(indexed) if op.from_end else 0))
        indices = np.where(inside, indices, 0)
        if isinstance(op, ops.ScatterNd):
            inside = np.reshape(inside.all(-1), indices.shape[:-1] + (1,) * (x.ndim - indices.shape[-1]))
    places = plain_definition(op.gather)(op.gather, np.arange(x.size).reshape(x.shape), indices)
    result, kept = x.flatten(), np.broadcast_to(inside, updates.shape)
    if op.reduction == "none":
        result[places[kept]] = updates[kept]
    else:
        _REDUCTIONS[op.reduction].at(result, places[kept], updates[kept])
    return result.reshape(x.shape)


@defines(ops.OverlapAdd)
def overlap_add(op: ops.OverlapAdd, x: np.ndarray, starts: np.ndarray) -> np.ndarray:
    places, result = starts[:, None] + np.arange(x.shape[2]) * op.step, np.zeros((len(x), op.size), x.dtype)
    if ((places < 0) | (places >= op.size)).any():
        raise InputError(RUN_OUTSIDE)
    np.add.at(result.T, places, x.transpose(1, 2, 0))
    return result


def _weighted_rows(table: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return gather(ops.Gather(), table, indices) * weights[:, None].astype(np.float64)


@defines(ops.WeightedGather)
def weighted_gather(op: ops.WeightedGather, table: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    terms, counts = np.zeros((*indices.shape, table.shape[1])), indices >= 0
    terms[counts] = _weighted_rows(table, indices[counts], weights[counts])
    return terms.sum(0)


@defines(ops.EmbeddingBag)
def embedding_bag(
    op: ops.EmbeddingBag, table: np.ndarray, indices: np.ndarray, weights: np.ndarray, *bounds: np.ndarray
) -> np.ndarray:
    result = np.empty((len(bounds[0]), table.shape[1]))
    for number, members in enumerate(map(slice, *bounds)):
        rows = _weighted_rows(table, indices[members], weights[members])
        result[number] = rows.max(0, initial=-np.inf) if op.reduction == "max" else rows.sum(0)
        result[number] /= max(len(rows), 1) if op.reduction == "mean" else 1
    return result
