"""The arena's layout as formulas, so that a binding lays the blocks out without the compiler."""

from collections.abc import Collection, Iterable
from typing import Any

from neurun_py.compiler.arena import Arena
from neurun_py.compiler.plan import Plan
from neurun_py.ir.symbolic import Tape, Trace, is_open, larger
from neurun_py.ir.symbolic.terms import Term


def tape_of(plan: Plan) -> Tape:
    return Tape(plan.graph.trace or Trace())


def _largest(numbers: Iterable[Any]) -> Any:
    return larger(*numbers)


class Layout:
    def __init__(self, arena: Arena, tape: Tape, unused: Collection[int] = ()) -> None:
        """The `unused` blocks count from 0, and take no room where shapes are open."""
        self._tape = tape
        sizes = [0 if block in unused else self._number(size) for block, size in enumerate(arena.sizes)]
        if is_open(arena.sizes):
            starts, nbytes = arena.offsets(sizes, _largest)
        else:
            starts, nbytes = [block.offset for block in arena.blocks], arena.nbytes
        self._starts = [0 if block in unused else start for block, start in enumerate(starts)]
        self.nbytes = tape.slot(nbytes)

    def offset(self, block: int, within: Any) -> Any:
        """An int, or a term of the tape."""
        return self._starts[block] + self._number(within)

    def _number(self, value: Any) -> Any:
        """A `Dim` would serve too, but these sums need neither its algebra nor the time that it takes."""
        return Term(self._tape, self._tape.slot(value)) if is_open(value) else int(value)
