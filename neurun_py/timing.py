"""Timing that is fair on a machine whose speed drifts."""

import time
from collections.abc import Callable, Sequence

import numpy as np

FEWEST_RUNS = 5
FEWEST_ROUNDS = 3
MOST_RUNS = 200_000
TURN_SECONDS = 0.02


def interleaved(calls: Sequence[Callable[[], object]], seconds: float, runs: int | None = None) -> list[list[float]]:
    """The times of each call, over about `seconds` each or over just `runs` runs.

    The calls take short turns. Each turn begins with a run that does not count, since it refills the caches.
    """
    samples: list[list[float]] = [[] for _ in calls]
    for call in calls:
        call()
    deadline = time.perf_counter() + seconds * len(calls)
    while min(map(len, samples)) < (runs or (FEWEST_RUNS if time.perf_counter() > deadline else MOST_RUNS)):
        for call, times in zip(calls, samples, strict=True):
            if len(calls) > 1:
                call()
            turn_ends = time.perf_counter() + TURN_SECONDS
            while len(times) != runs:
                started = time.perf_counter()
                call()
                times.append((now := time.perf_counter()) - started)
                if now > turn_ends:
                    break
    return samples


def race(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The time of each call, for choosing among them. Each is judged against the others of its own round.

    Medians over all runs would not do: where the machine changes speed, two of them can come from different spells.
    """
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds * len(calls)
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([float(np.median(times)) for times in interleaved(calls, 0)])
    levels = np.mean(rounds, axis=1, keepdims=True)
    return list(map(float, np.median(np.array(rounds) / levels, axis=0) * np.median(levels)))


def profile(timed: Callable[[int], list[float]], seconds: float) -> list[float]:
    """Each step's time, over as many runs as fit in about `seconds`. `timed` takes the count of runs."""
    timed(0)
    started = time.perf_counter()
    timed(1)
    return timed(max(round(2 * seconds / (time.perf_counter() - started)), FEWEST_RUNS))
