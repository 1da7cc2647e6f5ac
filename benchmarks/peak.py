"""The machine's peaks: multiply-adds a second on one core, from registers alone, and bytes a second from memory."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import common  # noqa: F401 (it puts `support` on the path)
import numpy as np

from neurun_py.simd import LANES, Kernel, Pointer, Vector, aligned, fma, load, parameters, static, store, unrolled
from support.lone_kernel import callable_of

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


@parameters
class ReadMemory(Kernel):
    values: Pointer
    count: int  # in each of the streams, which lie one behind the other
    streams: int = static()

    def run(self, worker: int, workers: int) -> None:
        total = load(self.values)
        for index in range(0, self.count, 4 * LANES):
            total = _read(self, total, index)
        store(self.values, total)


@unrolled
def _read(kernel: ReadMemory, total: Vector, index: int) -> Vector:
    for stream in range(kernel.streams):
        a, b, c, d = (load(kernel.values + (stream * kernel.count + index + n * LANES)) for n in range(4))
        total = total ^ (a ^ b ^ c ^ d)
    return total


def memory_reader(nbytes: int, threads: int) -> Callable[[], float]:
    """It gives the seconds that one read of so many bytes takes, in the best of one, two and four streams a thread."""
    count = nbytes // threads // 1024 * 256
    shares = [aligned(np.ones(count, np.int32)) for _ in range(threads)]
    ways = [[callable_of(ReadMemory(values=x, count=count // n, streams=n)) for x in shares] for n in (1, 2, 4)]
    pool = ThreadPoolExecutor(threads)

    def seconds(first: Callable[[], int], *others: Callable[[], int]) -> float:
        started, waiting = time.perf_counter(), [pool.submit(read) for read in others]
        first()
        for each in waiting:
            each.result()
        return time.perf_counter() - started

    return lambda: min(statistics.median(seconds(*reads) for _ in range(3)) for reads in ways)
