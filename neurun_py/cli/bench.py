"""`neurun bench`: the time of a run, and of each step."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.cli import console, files, inputs, options
from neurun_py.compiler.program import Program
from neurun_py.dump import facts
from neurun_py.dump.description import describe_step
from neurun_py.dump.diagram import shortened
from neurun_py.dump.trace import trace
from neurun_py.errors import printable
from neurun_py.executable.records import JSON_VERSION
from neurun_py.session import inside, visits
from neurun_py.tuning import timing


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser)
    inputs.declare(parser)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=options.at_least(0, float), default=1.0, metavar="S", help="default: 1")
    length.add_argument("-n", "--runs", type=options.at_least(1), metavar="N", help="time just so many runs")
    parser.add_argument("--profile", action="store_true", help="time each step too")
    parser.add_argument("--trace", type=files.located, metavar="FILE", help="write the profile as a Chrome trace")
    parser.add_argument("--json", action="store_true", help="print JSON, with times in seconds")


def execute(arguments: argparse.Namespace) -> int:
    session = options.open_session(arguments)
    feed = inputs.one_feed(arguments, session, arguments.trace)
    program = inside(session).program_for(feed)
    (times,) = timing.interleaved([lambda: session.run(feed)], arguments.seconds, arguments.runs)
    least, median, ninetieth = np.percentile(times, (0, 50, 90)).tolist()
    threads = program.plan.threads
    report: dict[str, Any] = {"version": JSON_VERSION, "runs": len(times), "threads": threads}
    report |= {"median": median, "min": least, "p90": ninetieth}
    counts = f"{facts.counted(len(times), 'run')}, {facts.counted(threads, 'thread')}"
    lines = [
        f"{program.plan.graph.origin}: median {facts.duration(median)}, min {facts.duration(least)}, "
        f"90% within {facts.duration(ninetieth)} ({counts})"
    ]
    if arguments.profile or arguments.trace:
        ran = visits.visits(inside(session).plans, feed)
        program, seconds = visits.profile(ran, lambda each, own: each.profile(own, len(times)))
        if arguments.trace:
            on_host = None
            if any(step.device for step in program.plan.steps):
                _, on_host = visits.profile(ran, lambda each, own: each.profile(own, len(times), waits=False))
            files.write_text(arguments.trace, json.dumps(trace(program, seconds, on_host)))
        if arguments.profile:
            timed = zip(program.plan.steps, seconds, strict=True)
            report["steps"] = [describe_step(s) | {"seconds": time, "flops": facts.flops(s)} for s, time in timed]
            lines[:0] = [_steps(program, seconds), "", _shares(program, seconds), ""]
    console.result(json.dumps(report) if arguments.json else "\n".join(lines))
    return 0


def _share(part: float, seconds: Sequence[float]) -> str:
    return f"{part / (sum(seconds) or 1):.1%}"


def _steps(program: Program, seconds: Sequence[float]) -> str:
    rows = [["node", "operation", "runs on", "output", "time", "share", "GFLOP/s", "method", "name"]]
    for step, time in zip(program.plan.steps, seconds, strict=True):
        own = facts.sources(step)[:1] if step.backend else []
        row = [
            str(own[0].index) if own else "",
            shortened(facts.step_title(step), 40),
            facts.place(step.node),
            facts.shape(step.group.nodes[-1].outputs[0].shape),
            facts.duration(time),
            _share(time, seconds),
            f"{facts.flops(step) / time / 1e9:.1f}" if time and facts.flops(step) else "",
            step.method,
            shortened(own[0].name, 40) if own else "",
        ]
        rows.append(list(map(printable, row)))
    return console.table(rows, "><<<>>><<")


def _shares(program: Program, seconds: Sequence[float]) -> str:
    """The time on each backend, and in the steps that only reorder or copy data."""
    spent: dict[str, list[float]] = {}
    for step, time in zip(program.plan.steps, seconds, strict=True):
        spent.setdefault("permutes" if facts.only_moves_data(step) else str(step.backend), []).append(time)
    spent["permutes"] = spent.pop("permutes", [])
    rows = [
        [printable(name), facts.counted(len(times), "step"), facts.duration(sum(times)), _share(sum(times), seconds)]
        for name, times in spent.items()
    ]
    return console.table(rows, "<>>>")
