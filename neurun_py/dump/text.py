"""The LIR as text, in neurun's form with the placement added."""

import dataclasses
from collections.abc import Iterable

from neurun_py import wording
from neurun_py.compiler.plan import Plan, PlannedStep
from neurun_py.compiler.program import Program
from neurun_py.dump import facts
from neurun_py.errors import printable
from neurun_py.ir import HOST, Node, Operand, Rescale, TensorType, ops

LONGEST_TUPLE = 16
LONGEST_LINE = 120


def render(program: Program) -> str:
    """The plan's nodes in running order."""
    return "\n".join(line for number, step in enumerate(program.plan.steps) for line in _bordered(number, step))


def wrapped(label: str, items: Iterable[str]) -> list[str]:
    """A list after its label, in as many lines as it needs. No items make no line."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) + 3 <= LONGEST_LINE:
            lines[-1] += f", {item}"
        else:
            lines.append(f"{' ' * len(label) if lines else label}{item}")
    return [f"{line}," for line in lines[:-1]] + lines[-1:]


def heading(node: Node) -> str:
    return f"{facts.title(node)} [{printable(facts.place(node))}]" if node.placement else facts.title(node)


def roles(node: Node) -> list[tuple[str, Operand]]:
    names = node.op.roles
    return [(names[min(index, len(names) - 1)], operand) for index, operand in enumerate(node.inputs)]


def _plain(node: Node) -> list[str]:
    return [
        f"* {heading(node)}",
        f"  - Inputs : {' '.join(f'{role}({operand.index})' for role, operand in roles(node))}",
        f"  - Output : {' '.join(f'{node.op.result_role}({operand.index})' for operand in node.outputs)}",
    ]


def _bordered(number: int, step: PlannedStep) -> list[str]:
    lines, count = [line for node in step.group.nodes for line in _plain(node)], len(step.group.nodes)
    return lines if count == 1 else [f"# Step {number} runs {count} nodes", *lines, f"# End of step {number}"]


def explain(node: Node) -> list[tuple[str, str]]:
    """Where a node comes from, what its attributes are, and why it runs where it does."""
    own = [("Node", sources(node) or "inserted"), ("Attrs", attributes(node.op))] if node.placement else []
    return [(label, printable(text)) for label, text in (*own, *remarks(node)) if text]


def remarks(node: Node) -> list[tuple[str, str]]:
    """A node's module and the reasons for its placement, or what a PermuteNode moves."""
    if not node.placement:
        return [("Moves", f"{wording.size(node.output.type.nbytes)} from {facts.place(node)}")]
    modules = ", ".join(dict.fromkeys(source.module for source in node.sources if source.module))
    refusals = [("Refused", f"{backend}: {why}") for backend, why in node.placement.refusals]
    return [("Module", modules), ("Reason", node.placement.reason), *refusals]


def sources(node: Node) -> str:
    return ", ".join(f'{s.index} "{s.name}"' if s.name else str(s.index) for s in node.sources)


def attributes(op: ops.Op) -> str:
    """Those that differ from their defaults. A PermuteNode's are in its title and its place."""
    fields = () if isinstance(op, ops.Permute) else dataclasses.fields(op)  # type: ignore[arg-type]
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
