"""Time each model on `opencl` and on `cpu`, and weigh the device's memory. `--threads` are `cpu`'s."""

import functools
import itertools
import os
import statistics
from dataclasses import replace

import common
import runtimes
from models import Case, cases

import neurun_py
from neurun_py.session import inside
from support.opencl import needed_bytes, pool_of

PAUSE_SECONDS = 0.002  # until the other side's threads have stopped spinning


def measure(case: Case, config: neurun_py.Config, rounds: int, table: common.Table) -> tuple[float, float]:
    """Add a row. Returns the ratios of time and of memory."""
    feed = case.feed()
    shapes = {name: array.shape for name, array in feed.items()}
    sessions = {
        name: neurun_py.load(case.path, replace(config, backends=[name]), shapes=shapes) for name in ("opencl", "cpu")
    }
    jobs = {name: functools.partial(session.run, feed) for name, session in sessions.items()}
    ours, cpu = runtimes.interleaved(jobs, rounds, PAUSE_SECONDS).values()
    plan = inside(sessions["opencl"]).plans.plans[-1].compiled.get().program.plan
    held, needed = pool_of(sessions["opencl"]).held_bytes, needed_bytes(plan)
    table.row(
        case.name, config.threads, *map(common.milliseconds, (ours, cpu)), ours / cpu, held / 2**20, held / needed
    )
    return ours / cpu, held / needed


def main() -> None:
    parser = common.parser(__doc__, models=True, threads=[os.cpu_count() or 1], rounds=7)
    parser.add_argument("--config", help="a file with the device's `options`")
    arguments = parser.parse_args()
    found = cases(arguments.models)
    table = common.Table(
        "model", "threads", "opencl, ms", "cpu, ms", "ratio", "device, MiB", "over weights and live tensors"
    )
    for threads, (title, group) in itertools.product(arguments.threads, (("float", False), ("quantised", True))):
        config = replace(neurun_py.Config.of(arguments.config or {}), threads=threads)
        if results := [measure(case, config, arguments.rounds, table) for case in found if case.quantized == group]:
            times, memories = zip(*results, strict=True)
            mean = statistics.geometric_mean(times)
            table.row(f"**{title}**: geometric mean, and the most", threads, "", "", mean, "", max(memories))


if __name__ == "__main__":
    main()
