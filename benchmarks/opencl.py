"""Time each model on `opencl` and on `cpu`, and weigh the device's memory, as a Markdown table."""

import argparse
import functools
import os
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import runtimes
from models import Case, cases

import neurun_py
from neurun_py.session import inside

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.opencl import needed_bytes, pool_of

PAUSE_SECONDS = 0.002  # until the other side's threads have stopped spinning


def measure(case: Case, config: neurun_py.Config, rounds: int) -> tuple[float, float]:
    """Print a row. Returns the ratios of time and of memory."""
    feed = case.feed()
    shapes = {name: array.shape for name, array in feed.items()}
    sessions = {
        name: neurun_py.load(case.path, replace(config, backends=[name]), shapes=shapes) for name in ("opencl", "cpu")
    }
    jobs = {name: functools.partial(session.run, feed) for name, session in sessions.items()}
    ours, cpu = runtimes.interleaved(jobs, rounds, PAUSE_SECONDS).values()
    plan = inside(sessions["opencl"]).plans.plans[-1].compiled.get().program.plan
    held, needed = pool_of(sessions["opencl"]).held_bytes, needed_bytes(plan)
    times = f"{1e3 * ours:.3g} | {1e3 * cpu:.3g} | {ours / cpu:.2f}"
    print(f"| {case.name} | {times} | {held / 2**20:.2f} | {held / needed:.2f} |", flush=True)
    return ours / cpu, held / needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="files, or parts of names (default: all)")
    parser.add_argument("--config", help="a file with the device's `options`")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for `cpu`; PoCL uses every core")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    config = replace(neurun_py.Config.of(arguments.config or {}), threads=arguments.threads)
    print(
        "| model | opencl ms | cpu ms | ratio | device MiB | over weights and live tensors |\n|---|--:|--:|--:|--:|--:|"
    )
    found = cases(arguments.models)
    for title, group in (("float", False), ("quantised", True)):
        if results := [measure(case, config, arguments.rounds) for case in found if case.quantized == group]:
            times, memories = zip(*results, strict=True)
            mean = statistics.geometric_mean(times)
            print(f"| **{title}**: geometric mean, and the most | | | {mean:.2f} | | {max(memories):.2f} |")


if __name__ == "__main__":
    main()
