"""The stages of a model as one program, for the views that show a single plan. It cannot run."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from neurun_py.compiler.offsets import Allocation
from neurun_py.compiler.plan import PlannedStep
from neurun_py.compiler.program import Program
from neurun_py.ir import Graph


def joined(stages: Mapping[str, Program]) -> Program:
    """The programs have fixed shapes. Each title goes before the names of that stage's inputs and outputs."""
    first, *others = stages.values()
    if not others:
        return first
    graph = Graph(first.plan.graph.origin)
    steps: list[PlannedStep] = []
    blocks: list[Allocation] = []
    homes: dict[Hashable, tuple[int, int]] = {}
    for title, program in stages.items():
        plan, start = program.plan, len(steps)
        graph.inputs |= {f"{title}: {name}": operand for name, operand in plan.graph.inputs.items()}
        graph.outputs |= {f"{title}: {name}": operand for name, operand in plan.graph.outputs.items()}
        homes |= {owner: (len(blocks) + block, within) for owner, (block, within) in plan.arena.homes.items()}
        blocks += [replace(block, first=start + block.first, last=start + block.last) for block in plan.blocks]
        steps += plan.steps
    arena = replace(
        first.plan.arena, nbytes=max(each.plan.arena_bytes for each in stages.values()), blocks=blocks, homes=homes
    )
    notes = [note for each in stages.values() for note in each.lowered.notes]
    lowered = replace(first.lowered, graph=graph, notes=notes)
    return Program(lowered, replace(first.plan, graph=graph, steps=steps, arena=arena), first.backends)
