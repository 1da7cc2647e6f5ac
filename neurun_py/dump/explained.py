"""The verbose LIR: each fact about a plan, once."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from neurun_py.compiler.plan import Plan
from neurun_py.compiler.program import Program
from neurun_py.dump import text
from neurun_py.dump.changes import History
from neurun_py.dump.sizes import SizeNames
from neurun_py.errors import printable
from neurun_py.ir import Node, Operand
from neurun_py.ir.symbolic import ShapeRange, Sizes, Trace

# Guards on sizes from here on only keep tensors within the limits, and would bury the others.
UNLIKELY_SIZE = 1 << 20


def render(
    program: Program,
    sizes: Sizes | None = None,
    served: ShapeRange | None = None,
    history: History | None = None,
    why_exact: str = "",
) -> str:
    """Open dimensions show by name. Offsets and byte counts are those for `sizes`."""
    names, fixed = SizeNames(served.trace if served else Trace()), program.at(sizes)
    # The plan is written first, so that its sizes have the same names with the passes and without.
    lines = ["== Plan ==", *_Steps(program.plan, fixed.plan, names).lines(), "", "== Summary ==", *_summary(fixed)]
    if served:
        lines += text.wrapped("Range    : ", served.conditions(UNLIKELY_SIZE, names.of_variable))
    lines += [f"Exact    : {why_exact}"] * bool(why_exact)
    passes = list(history.lines(names)) if history else []
    legend = ["== Sizes ==", *[f"  {line}" for line in names.lines(sizes)], ""] if sizes else []
    return "\n".join(map(printable, [*legend, *passes, *lines]))


class _Steps:
    """A tensor is described where it is made, and a constant wherever it is used."""

    def __init__(self, plan: Plan, fixed: Plan, names: SizeNames) -> None:
        self._plan, self._fixed, self._names = plan, fixed, names

    def lines(self) -> Iterator[str]:
        for x, copy in zip(self._plan.graph.inputs.values(), self._fixed.graph.inputs.values(), strict=True):
            yield f"# {self._described('Input', x, copy)}"
        for number, (step, fixed) in enumerate(zip(self._plan.steps, self._fixed.steps, strict=True)):
            label = f"step {number}" + f" ({step.method})" * bool(step.method)
            for node, at in zip(step.group.nodes, fixed.group.nodes, strict=True):
                yield from self._node(node, at, label if node is step.node else f"step {number}, fused")

    def _node(self, node: Node, at: Node, step: str) -> Iterator[str]:
        heading = f"{text.heading(node)} {text.attributes(self._names.within(node.op))}".rstrip()
        origin = f"node {text.sources(node)}" if node.sources and node.placement else "inserted"
        yield f"* {heading}  # {step}, {origin}"
        inputs = [
            self._described(role, x, copy) if x.constant else f"{role}({x.index})"
            for (role, x), copy in zip(text.roles(node), at.inputs, strict=True)
        ]
        outputs = [self._described(node.op.result_role, *pair) for pair in zip(node.outputs, at.outputs, strict=True)]
        details = [("Inputs", ", ".join(inputs)), *[("Output", each) for each in outputs], *text.remarks(at)]
        yield from (f"  - {label:7}: {detail}" for label, detail in details if detail)

    def _described(self, role: str, operand: Operand, at: Operand) -> str:
        return f"{role}({operand.index}) {text.operand_text(self._fixed, at, self._names.within(operand.type))}"


def _summary(program: Program) -> Iterator[str]:
    plan, lowered = program.plan, program.lowered
    counts = Counter(f"on {step.backend}" if step.backend else "for permutes" for step in plan.steps)
    yield f"Steps    : {', '.join([str(len(plan.steps)), *(f'{n} {where}' for where, n in counts.items())])}"
    before, after = lowered.permutes_before, lowered.permutes_after
    yield (
        f"Permutes : {before.count} ({before.nbytes} bytes) as inserted, "
        f"{after.count} ({after.nbytes} bytes) after the passes, Transposes included"
    )
    yield f"Arena    : {plan.arena_bytes} bytes; at most {plan.live_bytes} are live at once"
    yield f"Threads  : {plan.threads}"
    yield from text.wrapped("Folded   : ", _runs([source.index for source in lowered.graph.folded]))
    yield from (f"Note     : {note}" for note in lowered.notes)


def _runs(numbers: Sequence[int]) -> list[str]:
    """As a config's `nodes` spell them: 3..7."""
    groups = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    return [f"{run[0]}..{run[-1]}" if run[1:] else str(run[0]) for run in runs]
