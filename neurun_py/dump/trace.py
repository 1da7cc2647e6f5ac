"""A profile in Chrome's trace format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterator, Sequence
from typing import Any

from neurun_py.compiler.plan import PlannedStep
from neurun_py.compiler.program import Program
from neurun_py.dump import facts
from neurun_py.dump.description import describe_step
from neurun_py.executable.records import JSON_VERSION
from neurun_py.ir import HOST


def trace(program: Program, seconds: Sequence[float], on_host: Sequence[float] | None = None) -> dict[str, Any]:
    """The steps' median times, with a track for each backend and one for permutes.

    `on_host` is how long each step holds the host in an ordinary run, where devices work meanwhile.
    """
    steps = program.plan.steps
    tracks = {backend: number for number, backend in enumerate(dict.fromkeys(step.backend for step in steps), 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": backend or "permutes"}}
        for backend, number in tracks.items()
    ]
    events += [
        {
            "ph": "X",
            "pid": 1,
            "tid": tracks[step.backend],
            "name": facts.step_title(step),
            "cat": step.backend or "permute",
            "ts": start * 1e6,
            "dur": time * 1e6,
            "args": describe_step(step),
        }
        for step, (start, time) in zip(steps, _spans(steps, seconds, on_host or seconds), strict=True)
    ]
    return {"traceEvents": events, "otherData": {"version": JSON_VERSION, "model": program.plan.graph.origin}}


def _spans(
    steps: Sequence[PlannedStep], seconds: Sequence[float], on_host: Sequence[float]
) -> Iterator[tuple[float, float]]:
    """The host's steps lie end to end. A device's step starts when it is queued, or when the one before it ends."""
    now, busy_until = 0.0, dict[str, float]()
    for step, time, held in zip(steps, seconds, on_host, strict=True):
        if step.device:
            start = max(now, busy_until.get(step.device.name, 0))
            busy_until[step.device.name] = start + time
            yield start, time
        else:
            waited = max(held - time, 0) if any(x.memory != HOST for x in step.group.inputs) else 0
            yield now + waited, held - waited
        now += held
