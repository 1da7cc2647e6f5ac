"""What ran for one feed, stage by stage: in the compiler's view: for `neurun bench`, `compare` and `tune`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from neurun_py.compiler.program import Program
from neurun_py.dump.joined import joined
from neurun_py.executable.ranges import Feed
from neurun_py.ir import Graph
from neurun_py.runtime import chain
from neurun_py.runtime.plans import Chosen, Plan, Plans
from neurun_py.session.report import title


@dataclass
class Visit:
    """A plan that has run, `count` times if it lies in a loop."""

    program: Program  # as it stands for `feed`
    imported: Callable[[], Graph]  # gives a new graph for that feed
    feed: Feed
    count: int = 1


def program_of(chosen: Chosen) -> Program:
    return chosen.plan.compiled.get().at(chosen.sizes)


def as_one_program(sections: Sequence[chain.Section]) -> Program:
    return joined({title(each): program_of(each.chosen) for each in sections if each.chosen})


def visits(plans: Plans, feed: Feed, last_too: bool = False) -> list[Visit]:
    """Run the model. Each plan comes with its first feed and, with `last_too`, once more with its last."""
    first: dict[Plan, Visit] = {}
    last: dict[Plan, tuple[Chosen, Feed]] = {}

    def visit(chosen: Chosen, own: Feed) -> Visit:
        return Visit(program_of(chosen), chosen.plan.compiled.get().compiler.importer(own), own)

    def watch(chosen: Chosen, own: Feed) -> None:
        if chosen.plan in first:
            first[chosen.plan].count += 1
            last[chosen.plan] = chosen, own
        elif chosen.plan.executable.outputs:
            first[chosen.plan] = visit(chosen, own)

    chosen = plans.choose(feed)
    if chosen.plan.is_whole:
        return [visit(chosen, feed)]
    chain.run(plans, dict(feed), watch)
    return [*first.values(), *(visit(*each) for each in last.values() if last_too)]


def profile(ran: Sequence[Visit], timed: Callable[[Program, Feed], Sequence[float]]) -> tuple[Program, list[float]]:
    """All steps as one program, and the seconds that each takes in one run of the whole model."""
    program = joined({f"plan {number}": each.program for number, each in enumerate(ran, 1)})
    return program, [seconds * each.count for each in ran for seconds in timed(each.program, each.feed)]
