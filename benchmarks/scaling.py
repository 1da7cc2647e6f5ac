"""How time grows with the batch and the pixels, and what too many threads or a busy machine cost.

On more than two cores, `taskset -c 0,1` adds the rows with a busy process beside two threads.
"""

import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from unittest import mock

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


def beside_a_busy_process(name: str, rounds: int) -> float:
    """Two threads over one, by their means, on two cores of which another process wants all of one."""
    case = min(cases([name]), key=lambda each: len(each.name))
    runs = [functools.partial(neurun_py.load(case.path, threads=count).run, case.feed()) for count in (2, 1)]
    for run in runs:
        run()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            os.sched_setaffinity(busy.pid, {max(os.sched_getaffinity(0))})
            times = [[timeit.timeit(run, number=8) for run in runs] for _ in range(rounds)]
        finally:
            busy.kill()
    return statistics.median(two / one for two, one in times)


def processor_seconds_with_pauses(run: Callable[[], object]) -> float:
    before = time.process_time()
    for _ in range(100):
        run()
        time.sleep(0.004)
    return time.process_time() - before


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
    for name in ("resnet50", "minilm") if sys.platform == "linux" and len(os.sched_getaffinity(0)) == 2 else ():
        table.row(f"{name}, 2 threads over 1 beside a busy process", beside_a_busy_process(name, rounds))
    run = job("mobilenet_vww_int8", cores)
    run()
    paced = processor_seconds_with_pauses(run)
    with mock.patch("neurun_py.runtime.pace.SECONDS_WORTH_WAKING", 0):
        always = processor_seconds_with_pauses(run)
    table.row("mobilenet_vww_int8 every 4 ms, processor time over that of always waking helpers", paced / always)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(1)
    print(f"\nAn idle session used {1e3 * (time.process_time() - before):.2f} ms of processor time in a second.")


if __name__ == "__main__":
    main()
