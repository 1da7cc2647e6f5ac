"""The steps of a sparse product: which two channels share a tile, and which term each takes in each step.

That is the order of each sum, so it must follow from the layer alone, and not from a tile or the count of threads.
"""

from typing import NamedTuple

import numpy as np

ROWS = 2


class SparseSteps(NamedTuple):
    """See `StripeProduct`."""

    starts: np.ndarray
    shared: np.ndarray
    members: np.ndarray
    terms: np.ndarray  # [steps, rows]
    channels: np.ndarray  # [steps, rows]


def sparse_steps(used: np.ndarray, groups: int, passes: int) -> SparseSteps:
    """`used` is [channels, terms]. A pass takes an even share of both kinds of step."""
    blocks = used.reshape(groups, -1, used.shape[1])
    members = np.concatenate([_pairs(block) + number * len(block) for number, block in enumerate(blocks)])
    stripes = [_terms(*used[pair]) for pair in members]
    pieces = [
        [steps[len(steps) * turn // passes : len(steps) * (turn + 1) // passes] for steps in stripe]
        for turn in range(passes)
        for stripe in stripes
    ]
    lengths = np.array([[len(steps) for steps in piece] for piece in pieces])
    channels = np.repeat(np.tile(members, (passes, 1)), lengths.sum(1), axis=0)
    terms = np.concatenate([steps for piece in pieces for steps in piece])
    return SparseSteps(np.append(0, np.cumsum(lengths.sum(1))), lengths[:, 0], members, terms, channels)


def _pairs(used: np.ndarray) -> np.ndarray:
    """Channels with many terms in common. One that is left over is paired with itself."""
    common = used.astype(np.float32) @ used.T.astype(np.float32)
    is_free, pairs = np.ones(len(used), bool), []
    for channel in np.argsort(-used.sum(1), kind="stable").tolist():
        if is_free[channel]:
            is_free[channel] = False
            partner = int(np.argmax(np.where(is_free, common[channel], -1))) if is_free.any() else channel
            is_free[partner] = False
            pairs.append((channel, partner))
    return np.array(pairs)


def _terms(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The terms of the steps that two rows share, and those of the others, each as [steps, rows].

    Both keep equally many to themselves, evenly spread. The rest are shared, if need be with a weight of 0.
    """
    alone = np.flatnonzero(first & ~second), np.flatnonzero(second & ~first)
    count = min(map(len, alone))
    own = np.stack([terms[np.arange(count) * len(terms) // max(count, 1)] for terms in alone], axis=1)
    is_shared = first | second
    is_shared[own] = False
    return np.repeat(np.flatnonzero(is_shared)[:, None], ROWS, axis=1), own
