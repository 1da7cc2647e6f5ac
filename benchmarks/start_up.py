"""From the start of a process to its first result, and its peak memory, beside LiteRT's or ONNX Runtime's, on Linux.

The ways take turns. Open shapes get a size that no earlier process has used, and a decoder gives two tokens.
The way `executorch` runs only ResNet-50, and needs executorch and transformers.
"""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import common
import numpy as np
from models import cases
from workloads import TASKS, Feed, Task

import neurun_py

WAYS = ("peer", "load", "adapter", "compiled", "executorch")
EARLIER_PROCESSES = 3  # they fill the cache, with sizes of their own


def _fixed(name: str) -> Task:
    return Task(lambda _: cases([f"{name}."])[0].path, lambda _: cases([f"{name}."])[0].feed())


def _prompt(rng: np.random.Generator) -> Feed:
    return {"input_ids": rng.integers(1000, 30000, (1, rng.integers(8, 64)))}


# Each with the ranges of its compiled file.
CASES = {
    **{name: (_fixed(name), {}) for name in ("movenet_int8", "hand_landmark_f16", "resnet50")},
    "minilm": (TASKS["minilm"], {"input_ids": "1..8x4..128"}),
    "ocr_recognition": (TASKS["ocr_recognition"], {"x": "1x3x48x32..800"}),
    "detector_with_nms": (TASKS["detector_with_nms"], {"input": "1x3x128..768x128..768"}),
    "piper": (TASKS["piper"], {"input": "1x10..120", "input_lengths": "1"}),
    "smollm_int4": (
        Task(lambda _: Path(os.environ["NEURUN_SEQUENCE_MODELS"], "smollm_int4/model.onnx"), _prompt),
        {"input_ids": "1x1..512"},
    ),
}


def for_executorch(path: Path) -> None:
    """ResNet-50 from PyTorch, lowered to XNNPACK."""
    import torch
    import transformers
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    program = torch.export.export(model, (torch.zeros(1, 3, 224, 224),))
    path.write_bytes(to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer)


def started(way: str, path: Path, threads: int, feed: Feed) -> tuple[subprocess.Popen, float, float]:
    """The process, which stays until its input is closed, its seconds and its peak bytes."""
    command = [sys.executable, "-P", Path(__file__).with_name("first_result.py"), way, path, str(threads)]
    given, start = pickle.dumps(feed), time.perf_counter()
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert child.stdin and child.stdout
    child.stdin.write(given)
    child.stdin.flush()
    peak = float(child.stdout.readline())
    return child, time.perf_counter() - start, peak


def measured(way: str, path: Path, threads: int, feed: Feed) -> tuple[float, float]:
    child, seconds, peak = started(way, path, threads, feed)
    child.communicate()
    return seconds, peak


def new_feeds(task: Task, is_open: bool, seed: int) -> Iterator[Feed]:
    rng, seen = np.random.default_rng(seed), set()
    while True:
        feed = task.request(rng)
        if (shapes := tuple(x.shape for x in feed.values())) not in seen:
            seen.update([shapes] * is_open)
            yield feed


def workers_bytes(way: str, path: Path, feeds: Iterator[Feed], count: int) -> float:
    """The memory of several processes together, with shared pages counted once."""
    children = [started(way, path, 1, next(feeds))[0] for _ in range(count)]
    lines = [line for child in children for line in Path(f"/proc/{child.pid}/smaps_rollup").read_text().splitlines()]
    for child in children:
        child.communicate()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def main() -> None:
    parser = common.parser(__doc__, CASES, threads=[2], rounds=9)
    parser.add_argument("--ways", nargs="+", choices=WAYS[1:], default=WAYS[1:4])
    parser.add_argument("--cold", action="store_true", help="time a first ever run too, with an empty cache")
    parser.add_argument("--workers", type=common.count, help="give the memory of so many processes together instead")
    parser.add_argument("--folder", type=Path, help="keeps the compiled files from run to run")
    parser.add_argument("--seed", type=int, default=0, help="of the sizes; another gives new ones for the same cache")
    arguments = parser.parse_args()
    if "executorch" in arguments.ways and arguments.names != ["resnet50"]:
        parser.error("the way executorch needs the name resnet50")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    scratch, (threads, *_), ways = tempfile.TemporaryDirectory(), arguments.threads, ["peer", *arguments.ways]
    folder = arguments.folder or Path(scratch.name)
    times = [f"{way}: ratio, MB" for way in ways[1:]]
    header = ["peer: s, MB", *times, "file, MB", *["cold, s"] * arguments.cold]
    table, ratios = common.Table("model", *(["one, MB", "all, MB"] if arguments.workers else header)), []
    for name in arguments.names:
        task, shapes = CASES[name]
        path, feeds = task.path(folder), new_feeds(task, bool(shapes), arguments.seed)
        if arguments.workers:
            measured("load", path, 1, next(feeds))
            table.row(name, *(f"{workers_bytes('load', path, feeds, n) / 1e6:.0f}" for n in (1, arguments.workers)))
            continue
        paths = {**dict.fromkeys(WAYS, path), "compiled": (compiled := folder / f"{name}.neurun")}
        paths["executorch"] = folder / f"{name}.pte"
        if "compiled" in ways and not compiled.exists():
            neurun_py.compile(path, compiled, {"threads": threads}, shapes=shapes)
        if "executorch" in ways and not paths["executorch"].exists():
            for_executorch(paths["executorch"])
        rounds = range(EARLIER_PROCESSES + arguments.rounds)
        samples = []
        for _, feed in zip(rounds, feeds, strict=False):
            samples.append([measured(way, paths[way], threads, feed) for way in ways])
        seconds, peaks = np.array(samples[EARLIER_PROCESSES:]).T
        ratios.append(np.median(seconds / seconds[0], axis=1))
        figures = [np.median(seconds[0]), *ratios[-1][1:]]
        cells = [f"{x:.2f}, {peak / 1e6:.0f}" for x, peak in zip(figures, np.median(peaks, axis=1), strict=True)]
        cells.append(f"{compiled.stat().st_size / 1e6:.1f}" if compiled.exists() else None)
        if arguments.cold:
            with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, NEURUN_CACHE_DIR=empty):
                cells.append(f"{measured('load', path, threads, next(feeds))[0]:.1f}")
        table.row(name, *cells)
    if ratios:
        table.row("geometric mean", "", *map(statistics.geometric_mean, np.transpose(ratios)[1:].tolist()))


if __name__ == "__main__":
    main()
