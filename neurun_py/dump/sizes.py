"""Short names for the sizes that follow from the open dimensions, so that a dump spells each out once."""

from collections.abc import Iterator
from typing import TypeVar

from neurun_py.ir.symbolic import Sizes, Symbolic, Trace, polynomial, settled, spelling, substituted
from neurun_py.ir.symbolic.polynomial import Polynomial

Value = TypeVar("Value")


class SizeNames:
    """For a finished trace, in which equal sizes have one form. They are numbered as they are first asked for."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._names = {polynomial.variable(n): trace.variables[n].name for n in trace.inputs.values()}
        self._definitions: dict[Polynomial, str] = {}

    def within(self, value: Value) -> Value:
        """A shape, a type or an operation with a name in place of each open value: to print, not to compute with."""
        return substituted(settled(value), lambda each: self._of(self._trace.simplified(each.terms)))

    def of_variable(self, number: int) -> str:
        for each in self._trace.needed(terms := polynomial.variable(number), ()):
            if polynomial.variable(each) not in self._names:
                self._define(polynomial.variable(each), self._trace.variables[each].text(self._known))
        return self._names[terms]

    def lines(self, sizes: Sizes) -> Iterator[str]:
        """Each name so far, with its value for these sizes of the inputs."""
        value_of = self._trace.evaluator(sizes)
        for terms, name in self._names.items():
            definition = f" = {self._definitions[terms]}" if terms in self._definitions else ""
            yield f"{name}{definition}, here {spelling.plain_text(value_of(Symbolic(self._trace, terms)))}"

    def _of(self, terms: Polynomial) -> str:
        if terms not in self._names:
            text = spelling.sum_text(terms, self.of_variable)
            if terms not in self._names:  # a lone variable has just been named
                self._define(terms, text)
        return self._names[terms]

    def _known(self, number: int) -> str:
        return self._names[polynomial.variable(number)]

    def _define(self, terms: Polynomial, text: str) -> None:
        self._definitions[terms] = text
        self._names[terms] = f"${len(self._definitions)}"
