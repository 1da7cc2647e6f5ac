"""What an executable carries of its LIR, and the verbose form, which needs the compiler."""

import json

from neurun_py.compiler.layout import Layout, tape_of
from neurun_py.compiler.program import Program
from neurun_py.compiler.stages import CompiledStage
from neurun_py.dump import facts, text
from neurun_py.dump.description import describe_step
from neurun_py.errors import printable
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Report, Sizes
from neurun_py.ir import Graph, ops
from neurun_py.ir.symbolic import ShapeRange

# Guards on sizes from here on only keep tensors within the limits, and would bury the others.
_UNLIKELY_SIZE = 1 << 20


def report_of(program: Program, served: ShapeRange | None = None) -> Report:
    plan = program.plan
    tape, inputs = tape_of(plan), plan.graph.inputs.items() if plan.range else ()
    arena_bytes = Layout(plan.arena, tape).nbytes
    moved = [
        (n, tape.slot(facts.written_bytes(step))) for n, step in enumerate(plan.steps) if facts.only_moves_data(step)
    ]
    steps = list(map(describe_step, plan.steps))
    for number, _ in moved:
        steps[number]["bytes"] = None  # they may depend on the shapes
    return Report(
        inputs=tuple(printable(f'# Input({operand.index}) {operand.type} "{name}"') for name, operand in inputs),
        lir=text.render(program),
        steps=json.dumps(steps),
        conditions=tuple(served.conditions(_UNLIKELY_SIZE) if served else ()),
        formulas=tape.finish(),
        arena_bytes=arena_bytes,
        moved_bytes=tuple(moved),
        detections=_detections(plan.graph),
    )


def _detections(graph: Graph) -> tuple[str, ...]:
    names = {}
    for name, operand in graph.outputs.items():
        while operand.producer and isinstance(operand.producer.op, ops.Permute):
            (operand,) = operand.producer.inputs
        names[operand] = name
    for node in (operand.producer for operand in names):
        if node and isinstance(node.op, ops.DetectionPostProcess) and set(node.outputs) <= set(names):
            return tuple(names[operand] for operand in node.outputs)
    return ()


def verbose(compiled: CompiledStage, sizes: Sizes, watched_on: Feed | None = None) -> str:
    """Given a feed of that range, it builds the plan again to show each pass."""
    passes: list[tuple[str, str, str]] = []

    def observe(name: str, graph: Graph, outcome: str) -> None:
        passes.append((name, outcome, text.render_graph(graph)))

    shown = compiled if watched_on is None else compiled.compiler.again(watched_on, compiled.why_exact, observe)
    lines = [text.render(shown.program, passes, compiled.named(sizes))]
    if conditions := compiled.range.conditions(_UNLIKELY_SIZE):
        lines.append(printable(f"Range    : {', '.join(conditions)}"))
        lines += [printable(f"Exact    : {compiled.why_exact}")] * bool(compiled.why_exact)
    return "\n".join(lines)
