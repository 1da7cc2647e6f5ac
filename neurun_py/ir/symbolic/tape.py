"""Symbolic values as `Formulas`: straight-line code, in which each common part is computed once."""

import contextlib
import struct
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from neurun_py.executable.formulas import FLOAT, INT, OPCODES, OPERATIONS, Formulas, Table, Text
from neurun_py.ir.symbolic import polynomial
from neurun_py.ir.symbolic.estimates import Estimate
from neurun_py.ir.symbolic.formulas import OpenTable
from neurun_py.ir.symbolic.nested import substituted
from neurun_py.ir.symbolic.polynomial import Polynomial
from neurun_py.ir.symbolic.terms import Term, bits_of, to_float
from neurun_py.ir.symbolic.trace import Symbolic, Trace

_LEAST, _MOST = -(1 << 63), (1 << 63) - 1
_COMMUTING = frozenset({"add", "mul", "min", "max", "equal"})
# The second argument with which an operation gives its first.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "float_mul": bits_of(1.0), "float_div": bits_of(1.0)}

Instruction = tuple[int, ...]


class Tape:
    """Ask for a `slot` for each value that is wanted, and then `finish`. The first slots are the trace's inputs."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._initial = [0] * len(trace.inputs)
        self._code: list[Instruction] = []
        self._constants: set[int] = set()  # slots
        self._slots: dict[Hashable, int] = {}  # of constants, polynomials and operations
        self._tables: dict[Hashable, Table] = {}
        # For each variable of the trace so far: a term, or a tuple of those.
        self._variables: dict[int, Any] = {
            number: Term(self, slot, isinstance(trace.examples[number], float))
            for slot, number in enumerate(trace.inputs.values())
        }

    def __len__(self) -> int:
        """The instructions so far."""
        return len(self._code)

    def slot(self, value: Any) -> int:
        """Of a number, plain or open."""
        if type(value) is Term:
            return value.source
        if type(value) is Estimate:
            raise TypeError("an estimate is no number: use `clamped`")
        if isinstance(value, Symbolic):
            return self.slot_of_terms(value.terms)
        bits = bits_of(value) if isinstance(value, float | np.floating) else int(value)
        if bits not in self._slots:
            if not _LEAST <= bits <= _MOST:
                return self.apply("add", self.slot(_MOST), self.slot(1))  # which fails
            self._slots[bits] = len(self._initial)
            self._constants.add(len(self._initial))
            self._initial.append(bits)
        return self._slots[bits]

    def float_word(self, value: Any) -> int:
        """The slot of a float as a kernel's parameter."""
        return self.apply("float32_word", self.slot(value))

    def apply(self, name: str, *slots: int) -> int:
        """The slot of an operation's result."""
        if name in _COMMUTING and (slots[0] in self._constants, slots[0]) > (slots[1] in self._constants, slots[1]):
            slots = slots[::-1]
        key = name, slots
        if key not in self._slots:
            result = self._known_result(name, slots)
            if result is None:
                result = len(self._initial)
                self._initial.append(0)
                self._code.append(_instruction(name, result, slots))
            self._slots[key] = result
        return self._slots[key]

    def guards(self) -> int:
        """The slot that is 1 where the sizes lie in the trace's range, and else 0."""
        holds, zero = self.slot(1), self.slot(0)
        for terms, (low, high) in self._trace.range().items():
            value = self.slot_of_terms(terms)
            if low == high:
                holds = self.apply("select", self.apply("equal", value, self.slot(low)), holds, zero)
                continue
            if low > _LEAST:
                holds = self.apply("select", self.apply("less", value, self.slot(low)), zero, holds)
            if high < _MOST:
                holds = self.apply("select", self.apply("less", self.slot(high), value), zero, holds)
        return holds

    def table(self, value: OpenTable) -> Table:
        """Equal tables give one and the same object."""
        recorder = _TableCode(self, len(value.shape))
        element = value.function(*recorder.indices, *substituted(value.arguments, self._exact_term))
        element = to_float(element) if value.stored.kind == "f" else element
        table = recorder.finish(element, value.stored, tuple(map(self.slot, value.shape)), value.picks)
        key = table.dtype, table.shape, table.reads, table.code.tobytes(), table.element, *map(id, table.picks)
        return self._tables.setdefault(key, table)

    def text(self, message: str | Sequence[str | int]) -> Text:
        """Of a message that is a string, or else pieces of text and numbers."""
        pieces = [message] if isinstance(message, str) else message
        return tuple([self.slot(piece) if isinstance(piece, Symbolic) else str(piece) for piece in pieces])

    def finish(self) -> Formulas:
        """All that was asked for. It raises an `OverflowError` if that fails for the shapes that were traced."""
        formulas = self.so_far()
        if formulas.evaluate([self._trace.examples[number] for number in self._trace.inputs.values()]) is None:
            raise OverflowError("a formula has no result in 64 bits")
        return formulas

    def so_far(self) -> Formulas:
        return Formulas(np.array(self._initial, INT), _as_code(self._code))

    def record(self, name: str, arguments: Sequence[Any]) -> Term:
        slots = []
        for argument in arguments:
            if type(argument) is not Term:
                slots.append(self.slot(argument))
            elif argument.recorder is self:
                slots.append(argument.source)
            else:  # it depends on a table's indices
                return argument.recorder.record(name, arguments)
        return Term(self, self.apply(name, *slots), OPERATIONS[OPCODES[name]].gives is FLOAT)

    def slot_of_terms(self, terms: Polynomial) -> int:
        if terms not in self._slots:
            for number in self._trace.needed(terms, self._variables):
                self._variables[number] = self._recorded(number)
            self._slots[terms] = self._polynomial(terms)
        return self._slots[terms]

    def _polynomial(self, terms: Polynomial) -> int:
        part, offset = polynomial.split_constant(terms)
        if not part:
            return self.slot(offset)
        unit, factor = polynomial.primitive(part)
        # The offsets of a concatenation's parts differ by a last term each.
        total, rest = (self._slots[unit[:-1]], unit[-1:]) if unit[:-1] in self._slots else (self.slot(0), unit)
        for monomial, coefficient in rest:
            product = self.slot(self._variables[monomial[0]])
            for number in monomial[1:]:
                product = self.apply("mul", product, self.slot(self._variables[number]))
            product = self.apply("mul", product, self.slot(abs(coefficient)))
            total = self.apply("add" if coefficient > 0 else "sub", total, product)
        self._slots[unit] = total
        return self.apply("add", self.apply("mul", total, self.slot(factor)), self.slot(offset))

    def _recorded(self, number: int) -> Any:
        variable = self._trace.variables[number]
        assert variable.formula
        arguments = [self._term(each) if isinstance(each, Symbolic) else each for each in variable.arguments]
        return variable.formula.function(*arguments)

    def _exact_term(self, value: Symbolic) -> Term:
        return Term(self, self.slot(value), isinstance(value.example, float))

    def _term(self, value: Symbolic) -> Any:
        """A term, a tuple of those, or a plain number."""
        number = polynomial.sole_variable(value.terms)
        if number is None:
            return Term(self, self.slot(value))
        for each in self._trace.needed(value.terms, self._variables):
            self._variables[each] = self._recorded(each)
        return self._variables[number]

    def _known_result(self, name: str, slots: tuple[int, ...]) -> int | None:
        """The slot of a result that takes no instruction."""
        if name == "select":
            if slots[0] in self._constants:
                return slots[1] if self._initial[slots[0]] else slots[2]
            return slots[1] if slots[1] == slots[2] else None
        if slots[-1] not in self._constants:
            return None
        if _NEUTRAL.get(name) == self._initial[slots[-1]]:
            return slots[0]
        if slots[0] in self._constants:
            operation, numbers = OPERATIONS[OPCODES[name]], [self._initial[slot] for slot in slots]
            if operation.takes is FLOAT:
                numbers = [struct.unpack("d", struct.pack("q", bits))[0] for bits in numbers]
            with contextlib.suppress(ArithmeticError, ValueError):
                result = operation.on_numbers(*numbers)
                return self.slot(result) if operation.gives is FLOAT or _LEAST <= result <= _MOST else None
        return None


class _TableCode:
    """Records what depends on a table's indices. All else goes to the tape, and is computed once for a binding."""

    def __init__(self, tape: Tape, rank: int) -> None:
        self._tape = tape
        self.indices = [Term(self, ("index", axis)) for axis in range(rank)]
        self._results: dict[tuple[str, tuple[Any, ...]], int] = {}

    def record(self, name: str, arguments: Sequence[Any]) -> Term:
        gives_float = OPERATIONS[OPCODES[name]].gives is FLOAT
        first, last = arguments[0], arguments[-1]
        if type(last) is not Term and _NEUTRAL.get(name) == (bits_of(last) if gives_float else last):
            return first
        result = self._results.setdefault((name, tuple(map(self._source, arguments))), len(self._results))
        return Term(self, ("result", result), gives_float)

    def finish(self, element: Any, dtype: np.dtype, shape: tuple[int, ...], picks: tuple[np.ndarray, ...]) -> Table:
        # What the element needs, from the last back: a function may compute more, for a second table.
        needed, instructions = {self._source(element)}, []
        for (name, arguments), result in reversed(self._results.items()):
            if ("result", result) in needed:
                needed.update(arguments)
                instructions.append((name, ("result", result), arguments))
        instructions.reverse()
        reads = sorted(source for source in needed if source[0] == "slot")
        sources = [*[index.source for index in self.indices], *reads, *[result for _, result, _ in instructions]]
        numbers = {source: number for number, source in enumerate(sources)}
        code = [_instruction(name, numbers[result], [numbers[x] for x in xs]) for name, result, xs in instructions]
        slots = tuple([slot for _, slot in reads])
        return Table(dtype, shape, slots, _as_code(code), numbers[self._source(element)], picks)

    def _source(self, value: Any) -> tuple[str, int]:
        return value.source if type(value) is Term and value.recorder is self else ("slot", self._tape.slot(value))


def _instruction(name: str, result: int, arguments: Sequence[int]) -> Instruction:
    return (OPCODES[name], result, *arguments, 0, 0)[:5]


def _as_code(instructions: list[Instruction]) -> np.ndarray:
    return np.array(instructions, np.int32).reshape(-1, 5)
