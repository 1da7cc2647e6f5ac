"""A session's plans as text and as data: each stage and body, and the shapes that it serves."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from neurun_py.errors import printable
from neurun_py.executable.records import JSON_VERSION, Report, Sizes
from neurun_py.runtime.chain import Section
from neurun_py.runtime.plans import Chosen


def title(section: Section) -> str:
    return printable(", ".join(section.path))


def lir(sections: Sequence[Section], body: Callable[[Chosen], str] | None = None) -> str:
    """`body` gives a plan's text in place of the plain one."""
    parts = []
    for section in sections:
        parts += [f"# {title(section)}"] * (len(sections) > 1)
        if chosen := section.chosen:
            parts += [*report_of(chosen).inputs, body(chosen) if body else report_of(chosen).lir]
        else:
            parts.append(f"# It is planned once its data is there. With made-up data: {printable(section.problem)}")
    return "\n".join(filter(None, parts))


def describe(sections: Sequence[Section]) -> dict[str, Any]:
    planned = [(section, section.chosen) for section in sections if section.chosen]
    stages = [describe_stage(report_of(chosen), chosen.sizes) for _, chosen in planned]
    whole = stages[0] | {key: sum(stage[key] for stage in stages) for key in ("arena_bytes", "permuted_bytes")}
    whole["steps"] = [step for stage in stages for step in stage["steps"]]
    if len(sections) > 1 or planned[0][1].sizes:
        whole["stages"] = [
            {"path": list(section.path), "steps": len(stage["steps"]), "range": list(report_of(chosen).conditions)}
            for (section, chosen), stage in zip(planned, stages, strict=True)
        ]
    return whole


def describe_stage(report: Report, sizes: Sizes) -> dict[str, Any]:
    steps, slots = json.loads(report.steps), report.formulas.evaluate(sizes)
    assert slots is not None
    for step, facts in zip(steps, report.facts, strict=True):
        if facts.moved_bytes is not None:
            step["bytes"] = slots.item(facts.moved_bytes)
    return {
        "version": JSON_VERSION,
        "arena_bytes": slots.item(report.arena_bytes),
        "permuted_bytes": sum(step.get("bytes", 0) for step in steps),
        "steps": steps,
    }


def report_of(chosen: Chosen) -> Report:
    assert chosen.plan.executable.report
    return chosen.plan.executable.report.get()
