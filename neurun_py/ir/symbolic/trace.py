"""The record of building one plan: its variables, and the guards that say for which shapes it holds."""

import math
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from neurun_py.executable.formulas import as_int64
from neurun_py.ir.symbolic import polynomial, spelling
from neurun_py.ir.symbolic.polynomial import Polynomial
from neurun_py.ir.symbolic.terms import Formula

Bounds = tuple[float, float]  # both included
UNBOUNDED: Bounds = (-math.inf, math.inf)
FLOOR_QUOTIENT = Formula.of(operator.floordiv)._replace(spell=spelling.quotient_text)
_LONGEST_TEXT = 80


class Symbolic:
    """A value that depends on the open dimensions."""

    __slots__ = ("terms", "trace")

    def __init__(self, trace: "Trace", terms: Polynomial) -> None:
        self.trace = trace
        self.terms = terms

    @property
    def example(self) -> Any:
        return self.trace.evaluate(self.terms, self.trace.examples)

    def __repr__(self) -> str:
        # Checks put shapes into their messages whether they fail or not, so this must be quick.
        key, results = ("text", self.terms), self.trace.results
        return results[key] if key in results else results.setdefault(key, self.trace.spell(self.terms))

    def __hash__(self) -> int:
        return hash(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and other.trace is self.trace and other.terms == self.terms


# Gives a number for any value of a trace.
ValueOf = Callable[[Symbolic], Any]


def example_of(value: Symbolic) -> Any:
    return value.example


@dataclass(frozen=True, slots=True)
class Variable:
    """An input of the trace, or else a formula of earlier values that no polynomial expresses."""

    name: str
    formula: Formula | None = None
    arguments: tuple[Any, ...] = ()
    bounds: Bounds = UNBOUNDED
    from_values: frozenset[Hashable] = frozenset()  # the places among inputs' values that it depends on

    def text(self, text_of: spelling.TextOf) -> str:
        if not self.formula:
            return self.name
        texts = [
            spelling.sum_text(x.terms, text_of) if isinstance(x, Symbolic) else spelling.plain_text(x)
            for x in self.arguments
        ]
        return self.formula.spell(*texts) if self.formula.spell else f"{self.name}({','.join(texts)})"


class Trace:
    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.inputs: dict[Hashable, int] = {}  # the variable for each place in the feed
        self.examples: list[Any] = []  # each variable's value for the shapes that the plan is built for
        self._typical_inputs: dict[int, Any] = {}
        self._typicals: dict[int, Any] = {}  # the inputs, and each other variable that has been asked for
        self._texts: dict[int, str] = {}  # how variables are spelt
        self._definitions: dict[int, str] = {}  # of those that are spelt by a short name
        # The range: each of these primitive polynomials lies within its bounds.
        self.guards: dict[Polynomial, Bounds] = {}
        # Conditions that no guard can state, since a backend's own code decides them. They hold for the example.
        self.checks: list[Callable[[ValueOf], bool]] = []
        self._facts: dict[Polynomial, Bounds] = {}  # as the guards, but true for all shapes
        self.sealed = False  # once the plan stands, looking at it leaves no guards
        # The places among inputs' values whose numbers the range reveals. With any, the cache must not store it.
        self.pinned_values: set[Any] = set()
        self._numbers: dict[Hashable, int] = {}
        # What equalities among the guards have eliminated: variables, and failing that whole polynomials.
        self._replacements: dict[Polynomial, Polynomial] = {}
        self._simplified: dict[Polynomial, Polynomial] = {}
        # Layer after layer asks the same. A comparison's answer stands for good, a result until the range narrows.
        self.answers: dict[Hashable, bool] = {}
        self.results: dict[Hashable, Any] = {}

    def add_input(
        self, place: Hashable, name: str, example: Any, typical: Any, bounds: Bounds, is_value: bool = False
    ) -> Polynomial:
        """The caller sees to it that every value stays within `bounds`."""
        self.inputs[place] = len(self.variables)
        self._typical_inputs[len(self.variables)] = self._typicals[len(self.variables)] = typical
        terms = self._add(Variable(name, bounds=bounds, from_values=frozenset([place] * is_value)), example)
        if bounds[0] == bounds[1]:
            self.note_pinned(terms)
        return terms

    def apply(self, formula: Formula, arguments: tuple[Any, ...], bounds: Bounds = UNBOUNDED) -> Polynomial:
        """The variable for a formula's result. Equal calls share one."""
        key: Any = formula.function, *[(x.terms,) if isinstance(x, Symbolic) else (x, type(x)) for x in arguments]
        if key not in self._numbers:
            example = formula.on_numbers(*self._values(arguments, self.examples))
            from_values = self._from_values(*[x.terms for x in arguments if isinstance(x, Symbolic)])
            self._numbers[key] = len(self.variables)
            self._add(Variable(formula.name, formula, arguments, bounds, from_values), example)
        return polynomial.variable(self._numbers[key])

    def note_pinned(self, terms: Polynomial) -> None:
        """Say that the range is about to keep a value to its example, which no constant of the model asks for."""
        places = self._from_values(terms)
        if places and not self.sealed and self.evaluate(terms, self.examples) not in (-1, 0, 1):
            self.pinned_values |= places

    def range(self) -> dict[Polynomial, Bounds]:
        """The guards, after the bounds of each input that is a whole number."""
        whole = [polynomial.variable(n) for n in self.inputs.values() if isinstance(self.examples[n], int)]
        inputs = {terms: self.bounds(terms) for terms in whole}
        for terms, (low, high) in inputs.items():
            if low == high:
                inputs[terms] = (as_int64(int(low)),) * 2
        return inputs | {terms: bounds for terms, bounds in self.guards.items() if terms not in inputs}

    def evaluate(self, terms: Polynomial, values: list[Any] | dict[int, Any]) -> Any:
        if (number := polynomial.sole_variable(terms)) is not None:
            return values[number]
        return sum([coefficient * math.prod([values[number] for number in each]) for each, coefficient in terms])

    def evaluator(self, sizes: Mapping[Hashable, Any]) -> ValueOf:
        """A function that gives any value of this trace for these inputs."""
        known = {number: sizes[place] for place, number in self.inputs.items()}
        results: dict[Polynomial, Any] = {}

        def value_of(value: Symbolic) -> Any:
            if value.terms not in results:
                for number in self.needed(value.terms, known):
                    variable = self.variables[number]
                    assert variable.formula
                    known[number] = variable.formula.on_numbers(*self._values(variable.arguments, known))
                results[value.terms] = self.evaluate(value.terms, known)
            return results[value.terms]

        return value_of

    def typical_of(self, terms: Polynomial) -> Any:
        """The value for typical shapes, within the bounds that the range gives it."""
        terms = self.simplified(terms)
        low, high = self.bounds(terms)
        return min(max(self._at_typical(terms), low), high)

    def enlarge_typical(self, extents: Iterable[Polynomial]) -> None:
        """Double typical inputs where a crop would leave too little of them for one of these extents."""
        for terms in map(self.simplified, extents):
            least = max(self.bounds(terms)[0], 1)
            if self._at_typical(terms) >= least:
                continue
            for number in [number for number in self.needed(terms, ()) if number in self._typical_inputs]:
                first = size = self._typical_inputs[number]
                while self._at_typical(terms) < least and 1 < size < self.variables[number].bounds[1] < math.inf:
                    size *= 2
                    self._set_typical(number, size)
                if self._at_typical(terms) >= least:
                    break
                self._set_typical(number, first)

    def _set_typical(self, number: int, size: int) -> None:
        self._typical_inputs[number] = size
        self._typicals = dict(self._typical_inputs)
        self.results.clear()

    def _at_typical(self, terms: Polynomial) -> Any:
        for number in self.needed(terms, self._typicals):
            variable, example = self.variables[number], self.examples[number]
            assert variable.formula
            try:
                value = variable.formula.on_numbers(*self._values(variable.arguments, self._typicals))
            except (ArithmeticError, ValueError):  # typical shapes need not lie in the range
                value = (1,) * len(example) if isinstance(example, tuple) else 1
            self._typicals[number] = value
        return self.evaluate(terms, self._typicals)

    def needed(self, terms: Polynomial, known: Container[int]) -> list[int]:
        """The variables that a value depends on, less the known ones, each after those that it needs."""
        found: set[int] = set()
        waiting = [terms]
        while waiting:
            for monomial, _ in waiting.pop():
                for number in monomial:
                    if number not in known and number not in found:
                        found.add(number)
                        waiting += [x.terms for x in self.variables[number].arguments if isinstance(x, Symbolic)]
        return sorted(found)

    def simplified(self, terms: Polynomial) -> Polynomial:
        """The same value in its normal form under the equalities that the guards hold so far."""
        if not self._replacements:
            return terms
        if terms not in self._simplified:
            self._simplified[terms] = terms  # which ends a circle of replacements
            result: Polynomial = ()
            for monomial, coefficient in terms:
                term = polynomial.constant(coefficient)
                for factor in map(polynomial.variable, monomial):
                    replacement = self._replacements.get(factor)
                    term = polynomial.multiply(term, factor if replacement is None else self.simplified(replacement))
                result = polynomial.add(result, term)
            part, offset = polynomial.split_constant(result)
            if part and (unit := polynomial.primitive(part))[0] in self._replacements:
                part = polynomial.scale(self._replacements[unit[0]], unit[1])
                result = self.simplified(polynomial.add(part, polynomial.constant(offset)))
            self._simplified[terms] = result
        return self._simplified[terms]

    def bounds(self, terms: Polynomial) -> Bounds:
        """Bounds that hold over the range. They need not be tight: a loose one only costs a guard that never fails."""
        if terms not in self.results:
            self.results[terms] = self._bounds(terms)
        return self.results[terms]

    def _bounds(self, terms: Polynomial) -> Bounds:
        part, offset = polynomial.split_constant(terms)
        if not part:
            return offset, offset
        unit, factor = polynomial.primitive(part)
        low: float = 0
        high: float = 0
        for monomial, coefficient in unit:
            term: Bounds = (coefficient, coefficient)
            for number in monomial:
                guard = self.guards.get(polynomial.variable(number), UNBOUNDED)
                term = _product(term, _overlap(self.variables[number].bounds, guard))
            low, high = low + term[0], high + term[1]
        stated = _overlap(self.guards.get(unit, UNBOUNDED), self._facts.get(unit, UNBOUNDED))
        low, high = _product(_overlap((low, high), stated), (factor, factor))
        return low + offset, high + offset

    def state_not_negative(self, terms: Polynomial) -> None:
        """Say what holds for all shapes, but does not follow from the bounds of the variables."""
        unit, _ = polynomial.primitive(polynomial.split_constant(terms)[0])
        known = self._facts.get(unit)
        _note_not_negative(terms, self._facts)
        if known != self._facts[unit]:
            self.results.clear()

    def is_negative(self, terms: Polynomial) -> bool:
        """The answer for the example, which from here on holds for the whole range."""
        low, high = self.bounds(terms)
        if high < 0 or low >= 0:
            return high < 0
        negative = bool(self.evaluate(terms, self.examples) < 0)
        self._guard(polynomial.subtract(polynomial.constant(-1), terms) if negative else terms)
        return negative

    def is_zero(self, terms: Polynomial) -> bool:
        return not self.is_negative(terms) and not self.is_negative(polynomial.scale(terms, -1))

    def spell(self, terms: Polynomial) -> str:
        return spelling.sum_text(self.simplified(terms), self.text_of)

    def text_of(self, variable: int) -> str:
        """One whose text would be long has a short name, so a text never grows with the depth of a model."""
        for number in self.needed(polynomial.variable(variable), self._texts):
            self._texts[number] = text = self.variables[number].text(self._texts.__getitem__)
            if len(text) > _LONGEST_TEXT and self.variables[number].formula:
                self._texts[number], self._definitions[number] = f"${number}", text
        return self._texts[variable]

    def definitions(self, values: Iterable[Polynomial]) -> list[str]:
        """What the short names stand for, in the text of these values."""
        needed = self.needed(tuple([term for value in values for term in value]), ())
        return [
            f"${n} = {self._definitions[n]}" for n in needed if self.text_of(n) == f"${n}" and n in self._definitions
        ]

    def _add(self, variable: Variable, example: Any) -> Polynomial:
        self.variables.append(variable)
        self.examples.append(example)
        return polynomial.variable(len(self.variables) - 1)

    def _from_values(self, *polynomials: Polynomial) -> frozenset[Hashable]:
        numbers = [number for terms in polynomials for monomial, _ in terms for number in monomial]
        return frozenset().union(*[self.variables[number].from_values for number in numbers])

    def _values(self, arguments: tuple[Any, ...], values: list[Any] | dict[int, Any]) -> list[Any]:
        return [self.evaluate(each.terms, values) if isinstance(each, Symbolic) else each for each in arguments]

    def _guard(self, terms: Polynomial) -> None:
        """Keep the range to where the polynomial is at least 0."""
        if self.sealed:
            return
        unit = _note_not_negative(terms, self.guards)
        self.results.clear()
        low, high = self.bounds(unit)
        if low == high:
            self._eliminate(polynomial.subtract(unit, polynomial.constant(int(low))))

    def _eliminate(self, zero: Polynomial) -> None:
        """Make use of an equality, so that both of its sides get one normal form."""
        zero = self.simplified(zero)
        for number in zero[0][0] if zero else ():  # a common factor that is never 0, such as the batch
            quotient = polynomial.exact_quotient(zero, polynomial.variable(number))
            zero = quotient if quotient and self.bounds(polynomial.variable(number))[0] > 0 else zero
        part, _ = polynomial.split_constant(zero)
        uses = [number for monomial, _ in part for number in monomial]
        alone = [t for t in part if len(t[0]) == 1 and abs(t[1]) == 1 and uses.count(t[0][0]) == 1]
        if alone:
            # The latest variable goes, since the inputs have the better names.
            (number,), sign = alone[-1]
            gone = polynomial.variable(number)
            self._replacements[gone] = polynomial.subtract(gone, polynomial.scale(zero, sign))
        elif len(part) in (1, 2) and abs(part[-1][1]) == 1:
            gone = ((part[-1][0], 1),)
            self._replacements[gone] = polynomial.subtract(gone, polynomial.scale(zero, part[-1][1]))
        self._simplified.clear()
        self.results.clear()


def _note_not_negative(terms: Polynomial, known: dict[Polynomial, Bounds]) -> Polynomial:
    part, offset = polynomial.split_constant(terms)
    unit, factor = polynomial.primitive(part)
    bounds = (-(offset // factor), math.inf) if factor > 0 else (-math.inf, offset // -factor)
    known[unit] = _overlap(known.get(unit, UNBOUNDED), bounds)
    return unit


def _overlap(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), min(a[1], b[1])


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)
