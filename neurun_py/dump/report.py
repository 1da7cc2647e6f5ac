"""What an executable carries of its LIR, and the verbose form, which needs the compiler."""

import json

from neurun_py.compiler.layout import Layout, tape_of
from neurun_py.compiler.plan import PlannedStep
from neurun_py.compiler.program import Program
from neurun_py.compiler.stages import CompiledStage
from neurun_py.dump import explained, facts, text
from neurun_py.dump.changes import History
from neurun_py.dump.description import describe_step
from neurun_py.errors import printable
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Report, Sizes, StepFacts
from neurun_py.ir import Graph, ops
from neurun_py.ir.symbolic import ShapeRange, Tape


def report_of(program: Program, served: ShapeRange | None = None) -> Report:
    plan = program.plan
    tape, inputs = tape_of(plan), plan.graph.inputs.items() if plan.range else ()
    arena_bytes = Layout(plan.arena, tape).nbytes
    steps = [describe_step(step) | ({"bytes": None} if facts.only_moves_data(step) else {}) for step in plan.steps]
    step_facts = tuple(_facts(step, tape) for step in plan.steps)
    return Report(
        inputs=tuple(printable(f'# Input({operand.index}) {operand.type} "{name}"') for name, operand in inputs),
        lir=text.render(program),
        steps=json.dumps(steps),
        conditions=tuple(served.conditions(explained.UNLIKELY_SIZE) if served else ()),
        formulas=tape.finish(),
        arena_bytes=arena_bytes,
        facts=step_facts,
        detections=_detections(plan.graph),
    )


def _facts(step: PlannedStep, tape: Tape) -> StepFacts:
    shape = tuple(map(tape.slot, step.group.nodes[-1].outputs[0].shape))
    moved = tape.slot(facts.written_bytes(step)) if facts.only_moves_data(step) else None
    return StepFacts(facts.step_title(step), facts.place(step.node), shape, tape.slot(facts.flops(step)), moved)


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
    history = None if watched_on is None else History()
    shown = compiled if watched_on is None else compiled.compiler.again(watched_on, compiled.why_exact, history)
    return explained.render(shown.program, compiled.named(sizes), shown.range, history, compiled.why_exact)
