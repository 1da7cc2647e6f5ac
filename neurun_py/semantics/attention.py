"""Attention, its caches, its linear form, and rotary positions."""

import numpy as np

from neurun_py.errors import InputError
from neurun_py.ir import ops
from neurun_py.semantics.registry import defines

MISPLACED = "its sequence lengths put the new keys outside the cache, or leave a gap after the past"
OUTSIDE = "it would write outside its cache"


@defines(ops.Rotary)
def rotary(op: ops.Rotary, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    half, result = op.width // 2, x.copy()
    first = slice(0, op.width, 2) if op.interleaved else slice(half)
    second = slice(1, op.width, 2) if op.interleaved else slice(half, op.width)
    result[..., first] = x[..., first] * cos[..., :half] - x[..., second] * sin[..., :half]
    result[..., second] = x[..., second] * cos[..., -half:] + x[..., first] * sin[..., -half:]
    return result


@defines(ops.Attention)
def attention(op: ops.Attention, *inputs: np.ndarray) -> np.ndarray:
    queries, keys, values, bias, last, sinks = inputs
    (batch, heads, count, _), length = queries.shape, keys.shape[2]
    stops = last.astype(np.int64) + 1 if last.size else np.full(batch, length)
    if (last.size or op.causal) and ((stops < (count if op.causal else 1)) | (stops > length)).any():
        raise InputError(MISPLACED)
    behind = stops.reshape(-1, 1, 1, 1) - 1 - np.arange(length)
    values = np.where(behind.mT >= 0, values, 0)  # what lies beyond may be anything
    keys, values = (np.repeat(x.astype(queries.dtype), heads // x.shape[1], axis=1) for x in (keys, values))
    scores = queries @ keys.mT * op.scale
    scores = (np.tanh(scores / op.softcap) * op.softcap if op.softcap else scores) + bias
    scores = np.where(bias == op.fill, bias, scores) if op.fill else scores
    behind = behind - np.arange(count)[::-1, None] if op.causal else behind
    scores = np.where((behind >= 0) & (behind < (op.window or length)), scores, -np.inf)
    if sinks.size:
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (batch, heads, count, 1))], axis=3)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-np.inf))
    weights = weights[..., :length] / weights.sum(axis=-1, keepdims=True)
    return (np.where(np.isnan(weights), 0, weights) if op.nan_as_zero else weights) @ values


@defines(ops.CachedAttention)
def cached_attention(op: ops.CachedAttention, *inputs: np.ndarray) -> list[np.ndarray]:
    queries, keys, values, bias, last, sinks, past_keys, past_values, evicted = inputs
    (batch, groups, count, _), past = keys.shape, past_keys.shape[2]
    starts = last.astype(np.int64) + 1 - count if last.size else np.full(batch, past)
    evicted = evicted if evicted.size else np.zeros(batch, np.int64)
    if ((starts < 0) | (evicted < 0) | (starts + evicted > past) | (starts + count > op.length)).any():
        raise InputError(MISPLACED)
    caches = []
    for old, new in ((past_keys, keys), (past_values, values)):
        caches.append(np.zeros((batch, groups, op.length, new.shape[3]), new.dtype))
        for index, (start, first) in enumerate(zip(starts, evicted, strict=True)):
            kept = old[index, :, first : first + start]
            caches[-1][index, :, : start + count] = np.concatenate([kept, new[index]], axis=1)
    return [attention(op, queries, *caches, bias, starts + count - 1, sinks), *caches]


@defines(ops.TensorScatter)
def tensor_scatter(op: ops.TensorScatter, cache: np.ndarray, update: np.ndarray, starts: np.ndarray) -> np.ndarray:
    result, length, count = cache.copy(), cache.shape[op.axis], update.shape[op.axis]
    if (starts < 0).any() or (not op.circular and (starts > length - count).any()):
        raise InputError(OUTSIDE)
    for item, start in enumerate(starts.tolist() if count else ()):
        rows = (start % length + np.arange(count)) % length
        np.moveaxis(result[item], op.axis - 1, 0)[rows] = np.moveaxis(update[item], op.axis - 1, 0)
    return result


@defines(ops.LinearAttention)
def linear_attention(op: ops.LinearAttention, *inputs: np.ndarray) -> list[np.ndarray]:
    queries, keys, values, state, decay, rate = inputs
    (batch, count, heads, width), readers = values.shape, max(queries.shape[2], values.shape[2])
    queries, keys = np.repeat(queries, readers // queries.shape[2], 2), np.repeat(keys, heads // keys.shape[2], 2)
    results = np.empty((batch, count, readers, width), values.dtype)
    states = np.empty((batch, count * op.keeps_states, *state.shape[1:]), state.dtype)
    for token in range(count):
        key, value = keys[:, token, :, None], values[:, token, :, None]
        state = state * decay[:, token, :, :, None] if decay.size else state
        value = rate[:, token, :, None, None] * (value - key @ state) if rate.size else value
        state = state + key.mT * value
        results[:, token] = (queries[:, token, :, None] @ np.repeat(state, readers // heads, 1))[:, :, 0] * op.scale
        states[:, token : token + 1] = state[:, None]
    return [results, state, *[states] * op.keeps_states]
