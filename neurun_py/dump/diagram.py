"""A plan as boxes and arrows, for DOT and for the page."""

from dataclasses import dataclass, field

from neurun_py.compiler.plan import PlannedStep
from neurun_py.compiler.program import Program
from neurun_py.dump import facts
from neurun_py.errors import printable
from neurun_py.ir import Operand

END_COLOUR = "#ffffff"


@dataclass(eq=False)
class Box:
    """A step, or one of the model's inputs or outputs."""

    key: str
    title: str
    name: str
    colour: str
    step: PlannedStep | None = None
    operand: Operand | None = None  # of an input or output
    arrivals: list[tuple["Box", Operand]] = field(default_factory=list)

    @property
    def is_permute(self) -> bool:
        return bool(self.step and facts.only_moves_data(self.step))


def boxes(program: Program) -> list[Box]:
    """Inputs, steps and outputs, each after all that it depends on."""
    graph, colours = program.plan.graph, facts.colours(program)
    made_by: dict[Operand, Box] = {}
    for number, (name, operand) in enumerate(graph.inputs.items()):
        made_by[operand] = Box(f"input{number}", "Input", printable(name), END_COLOUR, operand=operand)
    result = list(made_by.values())
    for number, step in enumerate(program.plan.steps):
        own = facts.sources(step)[:1] if step.backend else []
        name = f"{own[0].index} {printable(own[0].module or own[0].name)}".strip() if own else ""
        arrivals = [(made_by[operand], operand) for operand in step.group.inputs]
        result.append(Box(f"step{number}", facts.step_title(step), name, colours[step.backend], step, None, arrivals))
        made_by |= dict.fromkeys(step.group.outputs, result[-1])
    for number, (name, operand) in enumerate(graph.outputs.items()):
        arrivals = [(made_by[operand], operand)] if operand in made_by else []
        result.append(Box(f"output{number}", "Output", printable(name), END_COLOUR, None, operand, arrivals))
    return result
