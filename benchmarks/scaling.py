"""How time grows with the batch and the pixels, and what too many threads or a busy machine cost."""

import functools
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable

import common
import numpy as np
from models import cases
from runtimes import PAUSE_SECONDS, interleaved

import neurun_py

BUSY_SECONDS = 1.0


def job(name: str, threads: int, shape: tuple[int, ...] | None = None) -> Callable[[], object]:
    (case,) = cases([name])
    ((key, x),) = case.feed().items()
    x = np.resize(x, shape or x.shape)
    return functools.partial(neurun_py.load(case.path, threads=threads, shapes={key: x.shape}).run, x)


def ratio(changed: Callable[[], object], plain: Callable[[], object], rounds: int) -> float:
    seconds = interleaved({"changed": changed, "plain": plain}, rounds, PAUSE_SECONDS)
    return seconds["changed"] / seconds["plain"]


def mean_seconds(name: str, threads: int, start: Callable[[], object]) -> float:
    """The mean, since a median would hide the runs that waited for a core."""
    run = job(name, threads)
    run()
    start()
    runs, started = 0, time.perf_counter()
    while time.perf_counter() - started < BUSY_SECONDS:
        run()
        runs += 1
    return (time.perf_counter() - started) / runs


def two_processes(name: str, threads: int) -> float:
    with multiprocessing.Manager() as manager, multiprocessing.get_context("spawn").Pool(2) as pool:
        return max(pool.starmap(mean_seconds, [(name, threads, manager.Barrier(2).wait)] * 2, chunksize=1))


def main() -> None:
    cores, rounds = os.cpu_count() or 1, common.parser(__doc__, rounds=9).parse_args().rounds
    table = common.Table("time of", "over the time of the plain case")
    for name, shape in (
        ("resnet8_f32", (32, 32, 3)),
        ("mobilenet_vww_f32", (96, 96, 3)),
        ("resnet8_int8", (32, 32, 3)),
    ):
        table.row(f"{name}, batch 10 over batch 1", ratio(job(name, 1, (10, *shape)), job(name, 1), rounds))
    large, small = (job("ocr_detection", 1, (1, 3, *size)) for size in ((640, 1600), (320, 320)))
    table.row("ocr_detection, ten times the pixels", ratio(large, small, rounds))
    for name in ("mobilenet_vww_f32", "hand_landmark_f16"):
        crowded, plain = (mean_seconds(name, threads, lambda: None) for threads in (4 * cores, cores))
        table.row(f"{name}, {4 * cores} threads over {cores}", crowded / plain)
        table.row(f"{name}, two busy processes over twice one", two_processes(name, cores) / (2 * plain))
    job("mobilenet_vww_f32", cores)()
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(1)
    print(f"\nAn idle session used {1e3 * (time.process_time() - before):.2f} ms of processor time in a second.")


if __name__ == "__main__":
    main()
