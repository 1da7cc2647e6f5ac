"""The machine's peak: multiply-adds a second on one core, from registers alone."""

import time
from collections.abc import Sequence

import numpy as np

from neurun_py.runtime.linking import callable_of
from neurun_py.simd import LANES, Kernel, Pointer, Vector, aligned, fma, load, parameters, store, unrolled

CHAINS = 12
ROUNDS = 2_000_000


@parameters
class MultiplyAdds(Kernel):
    values: Pointer
    rounds: int

    def run(self, worker: int, workers: int) -> None:
        totals, factor = _load_all(self.values), load(self.values)
        for _ in range(self.rounds):
            totals = _step(totals, factor)
        _store_all(self.values, totals)


@unrolled
def _load_all(values: Pointer) -> list[Vector]:
    return [load(values + chain * LANES) for chain in range(CHAINS)]


@unrolled
def _step(totals: Sequence[Vector], factor: Vector) -> list[Vector]:
    return [fma(factor, factor, total) for total in totals]


@unrolled
def _store_all(values: Pointer, totals: Sequence[Vector]) -> None:
    for chain, total in enumerate(totals):
        store(values + chain * LANES, total)


def peak_macs_per_second() -> float:
    run = callable_of(MultiplyAdds(values=aligned(np.zeros(CHAINS * LANES, np.float32)), rounds=ROUNDS))
    times = []
    for _ in range(20):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return ROUNDS * CHAINS * LANES / min(times)
