"""Runs branches, loops and calls. Each pass through a body is a run of one of the stage's inner models."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from neurun_py.errors import InputError, ModelError, UnsupportedError
from neurun_py.executable import limits
from neurun_py.executable.controls import Body, Branch, Control, Loop, Scanned
from neurun_py.executable.specs import TensorSpec

# Arrays by name. Between stages, a sequence is a list of arrays.
Arrays = dict[str, Any]
# From an inner model's index and its inputs to its outputs.
Call = Callable[[int, Arrays], Arrays]

_BYTES_OF_AN_ARRAY = 128  # beside its data


def run(control: Control, arrays: Arrays, call: Call, sketch: Call, origin: str) -> Arrays:
    """The control's outputs, from all that is computed so far. `sketch` gives only the shapes that `call` would."""
    arrays, where = dict(arrays), f"{origin}: {control.title}"
    if isinstance(control, Loop):
        return _outputs(control, arrays, _Looping(control, arrays, where).run(call, sketch))
    holds = not control.condition or _single(arrays[control.condition], where, "condition")
    body = control.bodies[0 if holds else 1]
    return _outputs(control, arrays, _pass(body, call, arrays, map(arrays.get, control.inputs)))


def sketch(control: Control, arrays: Arrays, sketch: Call, origin: str, passes: int = 2) -> Arrays:
    """Pass through each body once, and give outputs of likely shapes: for a loop, those of so many passes."""
    if isinstance(control, Branch):
        return _sketch_branch(control, arrays, sketch)
    arrays = dict(arrays)
    return _outputs(control, arrays, _Looping(control, arrays, f"{origin}: {control.title}").sketch(sketch, passes))


def _sketch_branch(branch: Branch, arrays: Arrays, sketch: Call) -> Arrays:
    results, errors = [], []
    for body in branch.bodies:
        own = dict(arrays)
        try:
            results.append(_outputs(branch, own, _pass(body, sketch, own, map(own.get, branch.inputs))))
        except (ModelError, UnsupportedError) as error:  # a branch need only fit the shapes that take it
            errors.append(error)
    if not results:
        raise errors[0]
    return results[0]


def _pass(body: Body, call: Call, arrays: Arrays, arguments: Iterable[Any]) -> list[Any]:
    """The body's results. The variables that it assigns go into `arrays`."""
    feed = dict(zip(body.arguments, arguments, strict=False))
    for name in body.captures:
        feed[name] = arrays[name]
    results = call(body.model, feed)
    for name in body.assigns:
        arrays[name] = results[name]
    return list(map(results.get, body.results))


def _outputs(control: Control, arrays: Arrays, results: Sequence[Any]) -> Arrays:
    variables = {name: arrays[name] for body in control.bodies for name in body.assigns}
    return variables | {name: result for name, result in zip(control.outputs, results, strict=False) if name}


def _single(value: Any, where: str, role: str) -> Any:
    if not isinstance(value, np.ndarray) or value.size != 1:
        raise ModelError(f"{where}: its {role} is not a single value")
    return value.item()


class _Looping:
    """A loop with the arrays that it starts from."""

    def __init__(self, loop: Loop, arrays: Arrays, where: str) -> None:
        self._loop, self._arrays, self._where = loop, arrays, where
        inputs = [arrays[name] for name in loop.inputs]
        kept = len(inputs) - len(loop.scanned)
        self._first_states = inputs[:kept]
        self._first_condition = arrays[loop.condition] if loop.condition else np.array(True)
        self._scanned = [
            np.moveaxis(x, axis, 0)[::direction]
            for x, (axis, direction) in zip(inputs[kept:], loop.scanned, strict=True)
        ]

    def run(self, call: Call, sketch: Call) -> list[Any]:
        loop, arrays, where = self._loop, self._arrays, self._where
        *tests, body = loop.bodies
        states, going, kept = self._first_states, self._first_condition, len(self._first_states)
        rows: list[list[np.ndarray]] = []
        nbytes = passes = 0
        for number in self._numbers():
            if tests:
                (going,) = _pass(tests[0], call, arrays, states)
            if (tests or loop.condition) and not _single(going, where, "condition"):
                break
            if loop.is_counted:
                going, *results = _pass(body, call, arrays, [self._number(number), going, *states])
            else:
                results = _pass(body, call, arrays, [*states, *[x[number, ...] for x in self._scanned]])
            states, passes = results[:kept], passes + 1
            if loop.collected:
                rows.append(self._tensors(results[kept:]))
                nbytes += sum([row.nbytes + _BYTES_OF_AN_ARRAY for row in rows[-1]])
                if nbytes > limits.TENSOR_BYTES:
                    raise InputError(f"{where}: it collects more than the limit of {limits.TENSOR_BYTES} bytes")
        if passes:
            return [*states, *map(self._stacked, loop.collected, zip(*rows, strict=True))]
        return [x.copy() for x in (*states, *self._repeated(self._rows_of_no_pass(sketch), 0))]

    def sketch(self, sketch: Call, passes: int) -> list[Any]:
        for test in self._loop.bodies[:-1]:
            _pass(test, sketch, self._arrays, self._first_states)
        states, rows = self._sketch_pass(sketch, self._arrays)
        return [*states, *self._repeated(rows, len(self._scanned[0]) if self._scanned else passes)]

    def _numbers(self) -> Iterable[int]:
        """Those of the passes that the loop makes unless a condition ends it."""
        if lengths := [len(x) for x in self._scanned]:
            if len(set(lengths)) > 1:
                raise InputError(f"{self._where}: its scanned inputs differ in length: {lengths}")
            return range(lengths[0])
        if self._loop.trip_count:
            return range(_single(self._arrays[self._loop.trip_count], self._where, "count"))
        return itertools.count()

    def _number(self, number: int) -> np.ndarray:
        return np.array(number, np.int64, ndmin=len(self._loop.number_shape))

    def _sketch_pass(self, sketch: Call, arrays: Arrays) -> tuple[list[Any], list[Any]]:
        """The states and the rows."""
        loop, kept = self._loop, len(self._first_states)
        counters = [self._number(0), self._first_condition] if loop.is_counted else []
        slices = [_zeros(x.shape[1:], x.dtype) for x in self._scanned]
        results = _pass(loop.bodies[-1], sketch, arrays, [*counters, *self._first_states, *slices])
        if loop.is_counted:
            del results[0]
        return results[:kept], results[kept:]

    def _rows_of_no_pass(self, sketch: Call) -> list[Any]:
        """Rows of the right shapes. A body that makes no pass need not fit, as where it reads a row of none."""
        if not self._loop.collected:
            return []
        try:
            return self._sketch_pass(sketch, dict(self._arrays))[1]  # a copy, since the variables must stay
        except (InputError, ModelError):
            return list(map(self._declared_row, self._loop.declared_rows))

    def _declared_row(self, spec: TensorSpec) -> np.ndarray:
        shape = tuple(extent if isinstance(extent, int) else 0 for extent in spec.shape)
        nbytes = math.prod(filter(None, shape)) * spec.dtype.itemsize
        if len(shape) > limits.RANK or min(shape, default=0) < 0 or nbytes > limits.TENSOR_BYTES:
            raise ModelError(f"{self._where}: an output of its body: its shape {list(shape)} is beyond the limits")
        return _zeros(shape, spec.dtype)

    def _repeated(self, rows: list[Any], passes: int) -> list[np.ndarray]:
        pairs = zip(self._loop.collected, self._tensors(rows), strict=True)
        return [self._along(form, np.broadcast_to(row, (passes, *row.shape))) for form, row in pairs]

    def _stacked(self, form: Scanned, rows: Sequence[np.ndarray]) -> np.ndarray:
        if len({row.shape for row in rows}) > 1:
            raise InputError(f"{self._where}: what it collects changes its shape from pass to pass")
        try:
            return np.ascontiguousarray(self._along(form, np.array(rows[:: form.direction])))
        except MemoryError:
            raise ModelError(f"{self._where}: there is not enough memory for what it collects") from None

    def _along(self, form: Scanned, stack: np.ndarray) -> np.ndarray:
        if not -stack.ndim <= form.axis < stack.ndim:
            raise ModelError(f"{self._where}: axis {form.axis} is outside a rank of {stack.ndim}")
        return np.moveaxis(stack, 0, form.axis)

    def _tensors(self, values: list[Any]) -> list[np.ndarray]:
        for value in values:
            if not isinstance(value, np.ndarray):
                raise ModelError(f"{self._where}: what it collects is not a tensor")
        return values


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)
