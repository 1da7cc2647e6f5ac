"""Which inputs and outputs stay outside the arena, since copying them in and out would be much of a run."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from neurun_py.compiler.plan import Plan
from neurun_py.contract import CompiledStep
from neurun_py.executable.records import OutputGroup, Outside
from neurun_py.ir import Operand
from neurun_py.ir.symbolic import Tape, typical

# A smaller output is copied in less time than it takes to give it an array of its own.
LEAST_OUTPUT_BYTES = 1 << 17


def choose_outside(plan: Plan, tape: Tape) -> tuple[Outside | None, list[Operand]]:
    """With their operands, in order. Each of those fills a block of the arena, which then stays unused."""
    graph, arena = plan.graph, plan.arena
    lent: Counter[Operand] = Counter()
    pasts: dict[Operand, Operand] = {}
    in_python = set()
    for planned in plan.steps:
        if isinstance(planned.step, CompiledStep):
            lent.update(planned.step.borrows)
            pasts.update(planned.step.extends)
        else:
            seen = (*planned.group.inputs, *planned.group.outputs)
            in_python |= {arena.homes[x][0] for x in seen if x in arena.homes}
    borrowed = {name: x for name, x in graph.inputs.items() if not x.output_names and 0 < lent[x] == len(x.consumers)}
    numbers = {x: number for number, x in enumerate(borrowed.values()) if lent[x] == 1}

    alike: dict[Hashable, list[str]] = defaultdict(list)
    homes = {name: arena.homes[y][0] for name, y in graph.outputs.items() if y in arena.homes and not graph.counts}
    tenants = Counter(homes.values())
    for name, block in homes.items():
        y = graph.outputs[name]
        is_alone = tenants[block] == 1 and block not in in_python and arena.blocks[block].first >= 0
        is_large = graph.trace and typical(y.type.nbytes) >= LEAST_OUTPUT_BYTES
        if is_alone and (y in pasts or is_large) and arena.sizes[block] == y.type.nbytes:
            alike[(y.type, pasts[y] in numbers) if y in pasts else name].append(name)

    groups, operands = [], list(borrowed.values())
    for names in alike.values():
        ys = [graph.outputs[name] for name in names]
        extended = tuple(numbers[pasts[y]] for y in ys if pasts.get(y) in numbers)
        groups.append(
            OutputGroup(tuple(names), ys[0].dtype, tuple(map(tape.slot, ys[0].shape)), ys[0] in pasts, extended)
        )
        operands += ys
    inputs = tuple((name, x.dtype) for name, x in borrowed.items())
    return Outside(inputs, tuple(groups)) if operands else None, operands
