"""Requests of shapes that neither runtime has seen: `python benchmarks/shapes.py [NAME ...] [--requests 60]`.

After a dozen requests of warm-up, the runtimes take turns of a few requests each. The figure is our total time over
ONNX Runtime's, with any planning and compiling that a request sets off. NEURUN_SEQUENCE_MODELS names the folder with
`minilm` and `piper`.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import common
import numpy as np
from runtimes import PAUSE_SECONDS, neurun, onnxruntime
from workloads import TASKS, Feed, Task

WARM_UP = 12
TURN = 4


def unseen(task: Task, seed: int) -> Iterator[Feed]:
    rng, seen = np.random.default_rng(seed), set()
    while True:
        feed = task.request(rng)
        if (shapes := tuple(array.shape for array in feed.values())) not in seen:
            seen.add(shapes)
            yield feed


def totals(task: Task, path: Path, threads: int, arguments: argparse.Namespace) -> tuple[float, float]:
    runs, seconds = (neurun(path, threads, arguments.config), onnxruntime(path, threads)), [0.0, 0.0]
    requests = unseen(task, arguments.seed)
    for first in range(-WARM_UP, arguments.requests, TURN):
        feeds = [next(requests) for _ in range(TURN)]
        for number, run in enumerate(runs):
            time.sleep(PAUSE_SECONDS if threads > 1 else 0)
            started = time.perf_counter()
            for feed in feeds:
                run(feed)
            seconds[number] += (time.perf_counter() - started) * (first >= 0)
    return seconds[0], seconds[1]


def main() -> None:
    parser = common.parser(__doc__, TASKS, threads=[1, 2])
    parser.add_argument("--requests", type=int, choices=range(TURN, 97), default=60, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config")
    arguments = parser.parse_args()
    ratios: dict[int, list[float]] = {threads: [] for threads in arguments.threads}
    table = common.Table("task", "threads", "neurun-py, ms a request", "ONNX Runtime", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names:
            path = TASKS[name].path(Path(folder))
            for threads in ratios:
                ours, peer = (1e3 * each / arguments.requests for each in totals(TASKS[name], path, threads, arguments))
                ratios[threads].append(ours / peer)
                table.row(name, threads, ours, peer, ours / peer)
    for threads, values in ratios.items():
        table.row("geometric mean", threads, "", "", statistics.geometric_mean(values))


if __name__ == "__main__":
    main()
