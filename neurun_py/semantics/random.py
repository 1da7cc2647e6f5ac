"""Random numbers, drawn as ONNX Runtime draws them on Linux, so that a seed gives the same sequence.

The generator is Park and Miller's "minimal standard", and normal values come from Marsaglia's polar method.
"""

import math
import secrets
from typing import Any

import numpy as np

from neurun_py.errors import InputError
from neurun_py.ir import ops
from neurun_py.semantics.registry import defines

MODULUS, MULTIPLIER = (1 << 31) - 1, 16807
NO_FINITE_LOGIT = "a row has no finite logit"


def _first_state(given: np.ndarray) -> int:
    return (int(given) if given >= 0 else secrets.randbits(62)) % MODULUS or 1


def _next_state(given: np.ndarray, fractions: int, dtype: np.dtype) -> int:
    if given < 0:
        return int(given)
    return _first_state(given) * pow(MULTIPLIER, fractions * dtype.itemsize // 4, MODULUS) % MODULUS


def _fractions(state: int, count: int, dtype: np.dtype) -> np.ndarray:
    """Uniform in [0, 1). A float32 takes one state, and a float64 two."""
    each = dtype.itemsize // 4
    states = np.array([state * MULTIPLIER % MODULUS], np.int64)
    while len(states) < count * each:
        states = np.concatenate([states, states * pow(MULTIPLIER, len(states), MODULUS) % MODULUS])
    digits, base = (states[: count * each] - 1).astype(dtype), dtype.type(MODULUS - 1)
    fractions = digits / base if each == 1 else (digits[::2] + digits[1::2] * base) / (base * base)
    return np.minimum(fractions, 1 - np.finfo(dtype).epsneg)


@defines(ops.RandomUniform)
def uniform(op: ops.RandomUniform, state: np.ndarray) -> tuple[np.ndarray, int]:
    low, high, count = op.dtype.type(op.low), op.dtype.type(op.high), math.prod(op.shape)
    fractions = _fractions(_first_state(state), count, op.dtype).reshape(op.shape)
    return fractions * (high - low) + low, _next_state(state, count, op.dtype)


@defines(ops.RandomNormal)
def normal(op: ops.RandomNormal, state: np.ndarray) -> tuple[np.ndarray, int]:
    """A point inside the unit circle gives two values. An odd count drops the last of them."""
    first, count = _first_state(state), math.prod(op.shape)
    tries = count * 2 // 3 + 16  # a share of pi / 4 falls inside
    while True:
        points = 2 * _fractions(first, 2 * tries, op.dtype).reshape(-1, 2) - 1
        squares = points[:, :1] ** 2 + points[:, 1:] ** 2
        taken = np.flatnonzero((squares > 0) & (squares <= 1))[: (count + 1) // 2]
        if 2 * len(taken) >= count:
            break
        tries *= 2
    pairs = points[taken, ::-1] * np.sqrt(-2 * np.log(squares[taken]) / squares[taken])
    values = pairs.ravel()[:count].reshape(op.shape) * op.dtype.type(op.deviation) + op.dtype.type(op.mean)
    return values, _next_state(state, 2 * int(taken.max(initial=-1) + 1), op.dtype)


@defines(ops.Multinomial)
def multinomial(op: ops.Multinomial, logits: np.ndarray, draws: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).any(1).all():
        raise InputError(NO_FINITE_LOGIT)
    logits = np.where(np.isfinite(logits), logits, -np.inf).astype(np.float64)
    totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
    chosen = [np.searchsorted(row[:-1], own * row[-1], "right") for row, own in zip(totals, draws, strict=True)]
    return np.reshape(chosen, draws.shape)


def philox_rounds(counter: Any, stream: Any, key: Any) -> list[Any]:
    """The four words, from uint64 of numpy or of a kernel."""
    word = 0xFFFFFFFF
    a, b, c, d, low_key, high_key = (half for x in (counter, stream, key) for half in (x & word, x >> 32))
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ low_key, second & word, (first >> 32) ^ d ^ high_key, first & word
        low_key, high_key = (low_key + 0x9E3779B9) & word, (high_key + 0xBB67AE85) & word
    return [a, b, c, d]


@defines(ops.Philox)
def philox(op: ops.Philox, counters: np.ndarray) -> np.ndarray:
    stream, key = np.array([op.stream, op.key], np.int64).astype(np.uint64)
    return np.stack(philox_rounds(counters.astype(np.uint64), stream, key))
