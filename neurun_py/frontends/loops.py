"""Branches, loops and calls at run time, for every format. Each pass through a body runs one of its plans."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from neurun_py.errors import InputError, ModelError, UnsupportedError
from neurun_py.executable import limits
from neurun_py.frontends.model import Arrays, Call, Control, Model
from neurun_py.ir import TensorType
from neurun_py.ir.verifier import type_problem
from neurun_py.semantics.random import MODULUS

# A short loop is unrolled, which lets the passes see through it.
MOST_UNROLLED = 16
MOST_UNROLLED_NODES = 1024  # which bounds the time to load loops within loops
# A further input of bodies that draw from a seed: what the loops around them multiply the generator's state by.
SEED_FACTOR = "\0seed factor"
_BYTES_OF_AN_ARRAY = 128  # beside its data


class Body(NamedTuple):
    """A model, with the names that its arguments and results have in it. It reads its other inputs by their names."""

    model: Model
    arguments: Sequence[str]
    results: Sequence[str]

    def __call__(self, call: Call, arrays: Arrays, arguments: Sequence[Any]) -> list[Any]:
        feed = {spec.name: arrays.get(spec.name) for spec in self.model.inputs}
        feed.update(zip(self.arguments, arguments, strict=False))
        results = call(self.model, feed)
        return [results.get(name) for name in self.results]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Node(Control):
    title: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    parts: Mapping[str, Body]

    @property
    def bodies(self) -> Mapping[str, Model]:  # type: ignore[override]
        return {role: body.model for role, body in self.parts.items()}

    def _named(self, results: Sequence[Any]) -> Arrays:
        return {name: result for name, result in zip(self.outputs, results, strict=False) if name}

    def _error(self, kind: type[Exception], problem: str) -> Exception:
        return kind(f"{next(iter(self.parts.values())).model.origin}: {self.title}: {problem}")

    def _single(self, value: Any, role: str) -> Any:
        if not isinstance(value, np.ndarray) or value.size != 1:
            raise self._error(ModelError, f"its {role} is not a single value")
        return value.item()


@dataclass(frozen=True, eq=False, kw_only=True)
class Branch(_Node):
    """Its parts are "then" and "else". Without a condition it is a call, of its only part."""

    condition: str = ""

    def run(self, arrays: Arrays, call: Call, sketch: Call) -> Arrays:
        first, *others = self.parts.values()
        body = first if not self.condition or self._single(arrays[self.condition], "condition") else others[0]
        return self._named(body(call, arrays, [arrays.get(name) for name in self.inputs]))

    def sketch(self, arrays: Arrays, sketch: Call) -> Arrays:
        arguments = [arrays.get(name) for name in self.inputs]
        results, errors = [], []
        for body in self.parts.values():
            try:
                results.append(body(sketch, arrays, arguments))
            except (ModelError, UnsupportedError) as error:  # a branch need only fit the shapes that take it
                errors.append(error)
        if not results:
            raise errors[0]
        return self._named(results[0])


class Scanned(NamedTuple):
    axis: int = 0
    direction: int = 1  # or -1


@dataclass(frozen=True, eq=False, kw_only=True)
class Loop(_Node):
    """The part "body" takes the states and a slice of each scanned input. It gives the states and what is collected.

    A part "condition" takes the states, and is asked before each pass.
    """

    scanned: Sequence[Scanned] = ()  # the last of `inputs`; the others are the first states
    collected: Sequence[Scanned] = ()
    # ONNX's form: the body takes the pass's number and the condition first, and gives the condition first.
    is_counted: bool = False
    number_shape: tuple[int, ...] = ()
    count: str = ""
    condition: str = ""

    def run(self, arrays: Arrays, call: Call, sketch: Call) -> Arrays:
        body, test, kept = self.parts["body"], self.parts.get("condition"), len(self.inputs) - len(self.scanned)
        states, going = [arrays[name] for name in self.inputs[:kept]], self._first_condition(arrays)
        rows: list[Sequence[np.ndarray]] = []
        nbytes = passes = 0
        draws, seen = any(spec.name == SEED_FACTOR for spec in body.model.inputs), _with_seed_factor(arrays)
        for number, slices in self._passes(arrays):
            if test:
                (going,) = test(call, arrays, states)
            if (test or self.condition) and not self._single(going, "condition"):
                break
            if draws and number:
                seen[SEED_FACTOR] = self._seed_factor(arrays, number)
            if self.is_counted:
                going, *results = body(call, seen, [np.full(self.number_shape, number, np.int64), going, *states])
            else:
                results = body(call, seen, [*states, *slices])
            states, passes = results[:kept], passes + 1
            if self.collected:
                rows.append(self._tensors(results[kept:]))
                nbytes += sum([each.nbytes + _BYTES_OF_AN_ARRAY for each in rows[-1]])
                if nbytes > limits.TENSOR_BYTES:
                    raise self._error(InputError, f"it collects more than the limit of {limits.TENSOR_BYTES} bytes")
        if passes:
            return self._named([*states, *map(self._stacked, self.collected, zip(*rows, strict=True))])
        steps = self._tensors(self._unrun_pass(arrays, sketch)[kept:]) if self.collected else []
        empty = [self._along(form, each[None][:0]) for each, form in zip(steps, self.collected, strict=True)]
        return self._named([each.copy() for each in (*states, *empty)])

    def sketch(self, arrays: Arrays, sketch: Call) -> Arrays:
        kept = len(self.inputs) - len(self.scanned)
        if "condition" in self.parts:
            self.parts["condition"](sketch, arrays, [arrays[name] for name in self.inputs])
        results = self._sketch_pass(arrays, sketch)
        passes = len(self._sequences(arrays)[0]) if self.scanned else 2
        outputs = zip(self._tensors(results[kept:]), self.collected, strict=True)
        stacks = [self._along(form, np.broadcast_to(each, (passes, *each.shape))) for each, form in outputs]
        return self._named([*results[:kept], *stacks])

    def _unrun_pass(self, arrays: Arrays, sketch: Call) -> list[Any]:
        """Results of the right shapes. A body that makes no pass need not fit, as where it reads a row of none."""
        with contextlib.suppress(InputError, ModelError):
            return self._sketch_pass(arrays, sketch)
        specs = self.parts["body"].model.outputs[self.is_counted :]
        types = [TensorType(tuple(n if isinstance(n, int) else 0 for n in spec.shape), spec.dtype) for spec in specs]
        if problem := next(filter(None, map(type_problem, types)), None):
            raise self._error(ModelError, f"an output of its body: {problem}")
        return [np.broadcast_to(np.zeros((), each.dtype), each.shape) for each in types]

    def _sketch_pass(self, arrays: Arrays, sketch: Call) -> list[Any]:
        states = [arrays[name] for name in self.inputs[: len(self.inputs) - len(self.scanned)]]
        slices = [np.broadcast_to(np.zeros((), x.dtype), x.shape[1:]) for x in self._sequences(arrays)]
        first = [np.zeros(self.number_shape, np.int64), self._first_condition(arrays)] if self.is_counted else []
        return self.parts["body"](sketch, _with_seed_factor(arrays), [*first, *states, *slices])[self.is_counted :]

    def _seed_factor(self, arrays: Arrays, number: int) -> np.ndarray:
        """An unrelated place in the generator's cycle, for each pass of this loop and of those around it."""
        key = repr((int(arrays.get(SEED_FACTOR, 1)), self.title, self.outputs, number))
        return np.array(int.from_bytes(hashlib.sha256(key.encode()).digest()) % (MODULUS - 1) + 1, np.int64)

    def _first_condition(self, arrays: Arrays) -> Any:
        return arrays.get(self.condition, np.array(True))

    def _sequences(self, arrays: Arrays) -> list[np.ndarray]:
        names = self.inputs[len(self.inputs) - len(self.scanned) :]
        pairs = zip(names, self.scanned, strict=True)
        return [np.moveaxis(arrays[name], axis, 0)[::direction] for name, (axis, direction) in pairs]

    def _passes(self, arrays: Arrays) -> Iterator[tuple[int, Sequence[np.ndarray]]]:
        sequences = self._sequences(arrays)
        if len({len(each) for each in sequences}) > 1:
            raise self._error(InputError, f"its scanned inputs differ in length: {list(map(len, sequences))}")
        count = len(sequences[0]) if sequences else self._single(arrays[self.count], "count") if self.count else None
        for number in itertools.count() if count is None else range(count):
            yield number, [each[number, ...] for each in sequences]

    def _stacked(self, form: Scanned, steps: Sequence[np.ndarray]) -> np.ndarray:
        if len({step.shape for step in steps}) > 1:
            raise self._error(InputError, "what it collects changes its shape from pass to pass")
        try:
            return np.ascontiguousarray(self._along(form, np.array(steps[:: form.direction])))
        except MemoryError:
            raise self._error(ModelError, "there is not enough memory for what it collects") from None

    def _along(self, form: Scanned, stack: np.ndarray) -> np.ndarray:
        if not -stack.ndim <= form.axis < stack.ndim:
            raise self._error(ModelError, f"axis {form.axis} is outside a rank of {stack.ndim}")
        return np.moveaxis(stack, 0, form.axis)

    def _tensors(self, values: list[Any]) -> list[np.ndarray]:
        if not all(isinstance(value, np.ndarray) for value in values):
            raise self._error(ModelError, "what it collects is not a tensor")
        return values


def _with_seed_factor(arrays: Arrays) -> Arrays:
    return {SEED_FACTOR: np.array(1, np.int64)} | arrays
