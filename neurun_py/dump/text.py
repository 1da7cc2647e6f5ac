"""The LIR as text, in neurun's form with the placement added."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

from neurun_py import wording
from neurun_py.compiler.plan import Plan, PlannedStep
from neurun_py.compiler.program import Program
from neurun_py.dump import facts
from neurun_py.errors import printable
from neurun_py.ir import HOST, Graph, Node, Operand, Rescale, Source, TensorType, ops
from neurun_py.ir.symbolic import Sizes

LONGEST_TUPLE = 16


def render(program: Program, passes: Sequence[tuple[str, str, str]] | None = None, sizes: Sizes | None = None) -> str:
    """The plan's nodes in running order. With `passes`, each `(name, what it did, graph)`, the verbose form.

    Open dimensions show by name. Offsets and byte counts are those for `sizes`.
    """
    if passes is None:
        return "\n".join(line for number, step in enumerate(program.plan.steps) for line in _bordered(number, step))
    sections, previous = [], None
    for name, effect, graph in passes:
        heading = f"== After {name}: {printable(effect) or 'no change'} =="
        sections.append(heading if graph == previous else f"{heading}\n{graph}\n")
        previous = graph
    fixed = program.at(sizes)
    pairs = enumerate(zip(program.plan.steps, fixed.plan.steps, strict=True))
    steps = (line for number, (step, at) in pairs for line in _step(fixed.plan, number, step, at))
    return "\n".join([*sections, "== Plan ==", *steps, "", "== Summary ==", *_summary(fixed)])


def render_graph(graph: Graph) -> str:
    """A graph at any stage, one node a line."""

    def line(node: Node) -> str:
        results = ", ".join(printable(f"%{x.index}: {x.type}") for x in node.outputs)
        inputs = ", ".join(f"%{x.index}" for x in node.inputs)
        origin = f"  # {_sources(node.sources)}" if node.sources else ""
        return f"  {results} = {_heading(node)} ({inputs}){origin}"

    return "\n".join(map(line, graph.nodes))


def _heading(node: Node) -> str:
    return f"{facts.title(node)} [{printable(facts.place(node))}]" if node.placement else facts.title(node)


def _roles(node: Node) -> list[tuple[str, Operand]]:
    roles = node.op.roles
    return [(roles[min(index, len(roles) - 1)], operand) for index, operand in enumerate(node.inputs)]


def _plain(node: Node) -> list[str]:
    return [
        f"* {_heading(node)}",
        f"  - Inputs : {' '.join(f'{role}({operand.index})' for role, operand in _roles(node))}",
        f"  - Output : {' '.join(f'{node.op.result_role}({operand.index})' for operand in node.outputs)}",
    ]


def _bordered(number: int, step: PlannedStep) -> list[str]:
    lines, count = [line for node in step.group.nodes for line in _plain(node)], len(step.group.nodes)
    return lines if count == 1 else [f"# Step {number} runs {count} nodes", *lines, f"# End of step {number}"]


def _step(plan: Plan, number: int, step: PlannedStep, fixed: PlannedStep) -> Iterator[str]:
    for node, copy in zip(step.group.nodes, fixed.group.nodes, strict=True):
        yield from _plain(node)
        fused = f", fused with {facts.title(step.node)}" if node is not step.node else ""
        details = [("Step", f"{number}{fused or (step.method and f', {step.method}')}")]
        details += explain(copy if isinstance(node.op, ops.Permute) else node)
        yield from (f"  - {label:7}: {text}" for label, text in details)
        operands = [*_roles(copy), *((node.op.result_role, operand) for operand in copy.outputs)]
        for (role, operand), named in zip(operands, (*node.inputs, *node.outputs), strict=True):
            yield f"    {role}({operand.index}) {operand_text(plan, operand, named.type)}"


def explain(node: Node) -> list[tuple[str, str]]:
    """Where a node comes from, what its attributes are, and why it runs where it does."""
    if isinstance(node.op, ops.Permute):
        return [("Moves", printable(f"{wording.size(node.output.type.nbytes)} from {facts.place(node)}"))]
    modules = ", ".join(dict.fromkeys(source.module for source in node.sources if source.module))
    details = [("Node", _sources(node.sources) or "inserted"), ("Module", modules), ("Attrs", _attributes(node.op))]
    if node.placement:
        details.append(("Reason", node.placement.reason))
        details += [("Refused", f"{backend}: {why}") for backend, why in node.placement.refusals]
    return [(label, printable(text)) for label, text in details if text]


def _sources(sources: Sequence[Source]) -> str:
    return ", ".join(f'{s.index} "{printable(s.name)}"' if s.name else str(s.index) for s in sources)


def _attributes(op: ops.Op) -> str:
    """Those that differ from their defaults."""
    fields = dataclasses.fields(op)  # type: ignore[arg-type]
    values = {f.name: getattr(op, f.name) for f in fields if f.name != "layout" and getattr(op, f.name) != f.default}
    return " ".join(f"{name}={_value(value)}" for name, value in values.items())


def _value(value: object) -> str:
    if isinstance(value, Rescale):
        return f"{_value(value.scales[0]) if len(value.scales) == 1 else 'per-channel'}/{value.rounding}"
    if isinstance(value, tuple):
        return f"({','.join(map(_value, value))})" if len(value) <= LONGEST_TUPLE else f"({len(value)} values)"
    return f"{value:.6g}" if isinstance(value, float) else value.name if isinstance(value, ops.Op) else str(value)


def operand_text(plan: Plan, operand: Operand, shown: TensorType | None = None) -> str:
    """Its type, its quantisation, where it lies and its name."""
    parts = [str(shown or operand.type)]
    if scales := operand.quantization:
        per_tensor = scales.axis is None
        parts.append(f"scale {scales.scale:.6g} zero {scales.zero_point}" if per_tensor else f"per-axis {scales.axis}")
    if operand.constant:
        parts.append("constant")
    elif operand.memory != HOST:
        parts.append(f"in {operand.memory}")
    else:
        parts.append("inside the step" if plan.offset(operand) is None else f"at arena offset {plan.offset(operand)}")
    return printable(" ".join([*parts, f'"{operand.name}"'] if operand.name else parts))


def _summary(program: Program) -> Iterator[str]:
    plan, lowered = program.plan, program.lowered
    counts = Counter(f"on {step.backend}" if step.backend else "for permutes" for step in plan.steps)
    yield printable(f"Steps    : {', '.join([str(len(plan.steps)), *(f'{n} {where}' for where, n in counts.items())])}")
    before, after = lowered.permutes_before, lowered.permutes_after
    yield (
        f"Permutes : {before.count} ({before.nbytes} bytes) as inserted, "
        f"{after.count} ({after.nbytes} bytes) after the passes, Transposes included"
    )
    yield f"Arena    : {plan.arena_bytes} bytes; at most {plan.live_bytes} are live at once"
    yield f"Threads  : {plan.threads}"
    if lowered.graph.folded:
        yield f"Folded   : {', '.join(str(source.index) for source in lowered.graph.folded)}"
    yield from (f"Note     : {printable(note)}" for note in lowered.notes)
