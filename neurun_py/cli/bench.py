"""`neurun bench`: the time of a run, and of each step."""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun_py import timing, wording
from neurun_py.cli import console, files, inputs, options
from neurun_py.errors import ConfigError, printable
from neurun_py.executable.records import JSON_VERSION
from neurun_py.executable.specs import Shape
from neurun_py.interrupts import imported
from neurun_py.session import inside
from neurun_py.session.report import describe_stage, report_of
from neurun_py.session.visits import Visit, joined_visits, visits


class _Timed(NamedTuple):
    described: dict[str, Any]  # as in the JSON
    title: str
    place: str
    shape: Shape
    flops: int
    seconds: float


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser, compiled=True)
    inputs.declare(parser)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=options.at_least(0, float), default=1.0, metavar="S", help="default: 1")
    length.add_argument("-n", "--runs", type=options.at_least(1), metavar="N", help="time just so many runs")
    parser.add_argument("--profile", action="store_true", help="time each step too")
    parser.add_argument("--trace", type=files.located, metavar="FILE", help="write the profile as a Chrome trace")
    parser.add_argument("--json", action="store_true", help="print JSON, with times in seconds")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.compiled and arguments.trace:
        raise ConfigError("--trace needs the model that a compiled file was made from; --profile does not")
    session = options.open_session(arguments)
    feed = inputs.one_feed(arguments, session, arguments.trace)
    loaded = inside(session)
    (times,) = timing.interleaved([lambda: session.run(feed)], arguments.seconds, arguments.runs)
    least, median, ninetieth = np.percentile(times, (0, 50, 90)).tolist()
    threads = loaded.catalog.threads
    report: dict[str, Any] = {"version": JSON_VERSION, "runs": len(times), "threads": threads}
    report |= {"median": median, "min": least, "p90": ninetieth}
    counts = f"{wording.counted(len(times), 'run')}, {wording.counted(threads, 'thread')}"
    lines = [
        f"{loaded.origin}: median {wording.duration(median)}, min {wording.duration(least)}, "
        f"90% within {wording.duration(ninetieth)} ({counts})"
    ]
    if arguments.profile or arguments.trace:
        ran = visits(loaded.plans, feed)
        steps = [step for each in ran for step in _timed(each, len(times))]
        if arguments.trace:
            files.write_text(arguments.trace, json.dumps(_trace(ran, steps, len(times))))
        if arguments.profile:
            report["steps"] = [step.described | {"seconds": step.seconds, "flops": step.flops} for step in steps]
            lines[:0] = [_table(steps), "", _shares(steps), ""]
    console.result(json.dumps(report) if arguments.json else "\n".join(lines))
    return 0


def _timed(visit: Visit, repeats: int) -> Iterator[_Timed]:
    report, sizes = report_of(visit.chosen), visit.chosen.sizes
    slots, steps = report.formulas.evaluate(sizes), describe_stage(report, sizes)["steps"]
    assert slots is not None
    for step, facts, seconds in zip(steps, report.facts, visit.profile(repeats), strict=True):
        shape = tuple(map(slots.item, facts.output_shape))
        yield _Timed(step, facts.title, facts.place, shape, slots.item(facts.flops), seconds)


def _trace(ran: Sequence[Visit], steps: Sequence[_Timed], repeats: int) -> dict[str, Any]:
    program, on_host = joined_visits(ran), None
    if any(step.device for step in program.plan.steps):
        on_host = [seconds for each in ran for seconds in each.profile(repeats, waits=False)]
    return imported("neurun_py.dump.trace").trace(program, [step.seconds for step in steps], on_host)


def _share(part: float, steps: Sequence[_Timed]) -> str:
    return f"{part / (sum(step.seconds for step in steps) or 1):.1%}"


def _table(steps: Sequence[_Timed]) -> str:
    rows = [["node", "operation", "runs on", "output", "time", "share", "GFLOP/s", "method", "name"]]
    for described, title, place, shape, flops, seconds in steps:
        row = [
            "" if described.get("node") is None else str(described["node"]),
            wording.shortened(title, 40),
            place,
            wording.shape(shape),
            wording.duration(seconds),
            _share(seconds, steps),
            f"{flops / seconds / 1e9:.1f}" if seconds and flops else "",
            described.get("method", ""),
            wording.shortened(described.get("name", ""), 40),
        ]
        rows.append(list(map(printable, row)))
    return console.table(rows, "><<<>>><<")


def _shares(steps: Sequence[_Timed]) -> str:
    """The time on each backend, and in the steps that only reorder or copy data."""
    spent: dict[str, list[float]] = {}
    for step in steps:
        spent.setdefault("permutes" if "bytes" in step.described else step.described["backend"], []).append(
            step.seconds
        )
    spent["permutes"] = spent.pop("permutes", [])
    rows = [
        [printable(name), wording.counted(len(times), "step"), wording.duration(sum(times)), _share(sum(times), steps)]
        for name, times in spent.items()
    ]
    return console.table(rows, "<>>>")
