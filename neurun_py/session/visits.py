"""What ran for one feed, stage by stage: for `neurun bench`, `compare` and `tune`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from neurun_py.executable.ranges import Feed
from neurun_py.runtime import chain
from neurun_py.runtime.plans import Chosen, Plan, Plans
from neurun_py.session.report import title

if TYPE_CHECKING:
    from neurun_py.compiler.program import Program
    from neurun_py.ir import Graph


@dataclass
class Visit:
    """A plan that has run, `count` times if it lies in a loop."""

    chosen: Chosen
    feed: Feed
    count: int = 1

    @property
    def program(self) -> "Program":
        """The compiler's view, as it stands for the feed."""
        return _program(self.chosen)

    @property
    def imported(self) -> Callable[[], "Graph"]:
        """It gives a new graph for the feed."""
        return self.chosen.plan.compiled.get().compiler.importer(self.feed)

    def profile(self, repeats: int, waits: bool = True) -> list[float]:
        """The seconds that each step takes in one run of the whole model."""
        plan, sizes, _ = self.chosen
        return [seconds * self.count for seconds in plan.profile(self.feed, sizes, repeats, waits)]


def visits(plans: Plans, feed: Feed, last_too: bool = False) -> list[Visit]:
    """Run the model. Each plan comes with its first feed and, with `last_too`, once more with its last."""
    first: dict[Plan, Visit] = {}
    last: dict[Plan, Visit] = {}

    def watch(chosen: Chosen, own: Feed) -> None:
        if chosen.plan in first:
            first[chosen.plan].count += 1
            last[chosen.plan] = Visit(chosen, own)
        elif chosen.plan.executable.outputs:
            first[chosen.plan] = Visit(chosen, own)

    chosen = plans.choose(feed)
    if chosen.plan.is_whole:
        return [Visit(chosen, feed)]
    chain.run(plans, dict(feed), watch)
    return [*first.values(), *(last.values() if last_too else ())]


def joined_visits(ran: Sequence[Visit]) -> "Program":
    """All their steps as one program."""
    from neurun_py.dump.joined import joined

    return joined({f"plan {number}": each.program for number, each in enumerate(ran, 1)})


def joined_sections(sections: Sequence[chain.Section]) -> "Program":
    from neurun_py.dump.joined import joined

    return joined({title(each): _program(each.chosen) for each in sections if each.chosen})


def _program(chosen: Chosen) -> "Program":
    return chosen.plan.compiled.get().at(chosen.sizes)
