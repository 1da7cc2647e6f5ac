"""A Loop whose passes each reduce a slice of rows, as PyTorch exports an EmbeddingBag, with all passes at once.

    for bag in range(count):                                       EmbeddingBag(table, indices, weights,
        rows = table[indices[offsets[bag] : offsets[bag + 1]]]                  offsets[:-1], offsets[1:])
        results.append(rows.sum(0))

The body is imported once. A value that differs from pass to pass is held for all of them, in one of the forms below.
"""

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.file import FileGraph, FileNode, nodes_within
from neurun_py.frontends.onnx.scope import operand_of
from neurun_py.ir import Operand, Shape, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.symbolic import equal
from neurun_py.ir.tensor import BOOL, INT64

_REDUCTIONS: dict[str, Literal["sum", "mean", "max"]] = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max"}


class _Counter(NamedTuple):
    """The number of the pass, plus `offset`."""

    offset: int
    shape: Shape


class _Stacked(NamedTuple):
    values: Operand  # with the passes as a first axis


class _Rows(NamedTuple):
    """In each pass, a slice of `source` along its first axis."""

    source: Operand
    starts: Operand
    ends: Operand
    is_within: bool = False  # whether each slice is known to lie in order within the source


class _Appended(NamedTuple):
    """A sequence that has gained one item in each pass, or with None, in each pass before this."""

    items: Operand | None


class _Listed(NamedTuple):
    """A list that a pass has added its own number to where `chosen` holds, or with None, has not added to yet."""

    chosen: Any


class _Irregular(Exception):
    """The body does something else, and runs pass by pass."""


def _expect(condition: object) -> None:
    if not condition:
        raise _Irregular


def all_passes_at_once(
    node: Builder, count: Operand | None, going: Operand, states: Sequence[Any], number_shape: Shape
) -> list[Any] | None:
    """The Loop's outputs, if it is of this kind."""
    body: FileGraph = node["body"]
    kinds = {inner.kind for inner in nodes_within(body.nodes)}
    if kinds.isdisjoint(_REDUCTIONS) or kinds.isdisjoint(("Slice", "Loop")):
        return None
    if not kinds <= _RULES.keys() | {"If", "Loop", "Shape"}:
        return None
    if len(body.inputs) != 2 + len(states) or len(body.outputs) <= len(states):
        return None
    try:
        return _results(node, body, count, going, states, number_shape)
    except _Irregular:
        return None


def _results(
    node: Builder, body: FileGraph, count: Operand | None, going: Operand, states: Sequence[Any], number_shape: Shape
) -> list[Any]:
    """The loop has a count, or goes on while `counter + 1 < limit`. Its states are counters and empty sequences."""
    _expect(going.constant and going.data.all())
    test = next((inner for inner in body.nodes if body.outputs[0] in inner.outputs), None)
    if not count:
        _expect(test and test.kind == "Less" and test.inputs[1] in (*body.captures, *body.tensors))
        assert test
        count = _tensors_of(node, body).get(test.inputs[1]) or node.scope[test.inputs[1]]  # type: ignore[assignment]
    _expect(isinstance(count, Operand) and count.dtype == INT64 and count.type.size == 1)
    assert count
    # A count that comes from data would take a plan of its own.
    _expect(count.constant or (count.producer and isinstance(count.producer.op, ops.Sizes)))
    passes = _Passes(node, node.number(count))
    _expect(passes.count > 0)
    given: list[Any] = [_Counter(0, number_shape), going, *map(_first_state, states)]
    values = passes.run(body, dict(zip(body.inputs, given, strict=True)))
    goes_on, *results = (values[name] for name in body.outputs)
    if node.node.inputs[0]:
        _expect(isinstance(goes_on, Operand) and goes_on.constant and goes_on.data.all())
    else:
        _expect(test and isinstance(counter := values[test.inputs[0]], _Counter) and counter.offset == 1)
    finals = [
        _last_state(node, passes.count, *each) for each in zip(node.node.outputs, given[2:], results, strict=False)
    ]
    return [*finals, *map(passes.stacked, results[len(states) :])]


def _first_state(state: Any) -> _Counter | _Appended:
    if state == []:
        return _Appended(None)
    _expect(
        isinstance(state, Operand) and state.constant and state.dtype == INT64 and state.data.ravel().tolist() == [0]
    )
    return _Counter(0, state.shape)


def _last_state(node: Builder, count: int, name: str, first: _Counter | _Appended, last: Any) -> Any:
    if isinstance(first, _Counter):
        _expect(isinstance(last, _Counter) and last == (1, first.shape))
        return node.reshape(node.constant(count), first.shape)
    _expect(isinstance(last, _Appended) and last.items and len(last.items.shape) > 1)
    # One item stands for all, which only their concatenation cannot tell.
    for reader in node.scope.readers(name):
        _expect(reader and reader.kind == "ConcatFromSequence")
        _expect(reader and reader.attributes["axis"] == reader.attributes["new_axis"] == 0)
    passes, rows, *rest = last.items.shape
    return [node.reshape(last.items, (passes * rows, *rest))]


def _tensors_of(node: Builder, graph: FileGraph) -> dict[str, Any]:
    return {name: operand_of(node.graph, tensor, name) for name, tensor in graph.tensors.items()}


class _Passes:
    def __init__(self, node: Builder, count: int) -> None:
        self.node, self.count = node, count

    def run(self, graph: FileGraph, outer: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
        values = ChainMap[str, Any](_tensors_of(self.node, graph), outer, self.node.scope)
        for inner in graph.nodes:
            inputs = [values[name] for name in inner.inputs]
            if inner.kind == "If":
                results = self._branch(inner, inputs[0], values)
            elif inner.kind == "Loop":
                results = self._filtered(inner, inputs, values)
            elif all(x is None or isinstance(x, Operand) for x in inputs):
                _expect(inner.kind not in ("Gather", "Div"))  # which might fail in a branch that no pass takes
                results = [self.plain(inner, inputs)]
            else:
                _expect(inner.kind in _RULES)
                results = [_RULES[inner.kind](self, inner, *inputs)]
            values.update((name, x) for name, x in zip(inner.outputs, results, strict=False) if name)
        return values

    def plain(self, inner: FileNode, inputs: Sequence[Operand | None]) -> Operand:
        """One node, by its own converter."""
        names = tuple(f"\0{number}" for number in range(len(inputs)))
        (result,) = self.node.inline(FileGraph((replace(inner, inputs=names),), {}, names, inner.outputs), inputs)
        assert isinstance(result, Operand)
        return result

    def stacked(self, value: Any) -> Operand:
        node = self.node
        if isinstance(value, _Counter):
            numbers = node.emit(ops.Add(), node.positions((self.count,), 0), value.offset)
            return node.reshape(numbers, (self.count, *value.shape))
        _expect(isinstance(value, _Stacked | Operand))
        return value.values if isinstance(value, _Stacked) else node.expand(value, (self.count, *value.shape))

    def aligned(self, *values: Any) -> list[Operand]:
        """So that they broadcast as they do within a pass."""
        operands = [x if isinstance(x, Operand) else self.stacked(x) for x in values]
        shapes = [x.shape if x is value else x.shape[1:] for x, value in zip(operands, values, strict=True)]
        rank = max(map(len, shapes))
        return [
            x if x is value else self.node.reshape(x, (self.count, *[1] * (rank - len(shape)), *shape))
            for x, value, shape in zip(operands, values, shapes, strict=True)
        ]

    def bounds(self, value: Any) -> Operand:
        values = self.stacked(value)
        _expect(values.shape[1:] == (1,) and values.dtype.kind == "i")
        key = "bounds", values
        if key not in self.node.scope.shared:  # equal bounds are one operand, which shows that two slices line up
            self.node.scope.shared[key] = self.node.cast(self.node.reshape(values, (self.count,)), INT64)
        return self.node.scope.shared[key]

    def _branch(self, inner: FileNode, condition: Any, values: MutableMapping[str, Any]) -> list[Any]:
        """Both branches are computed, and each pass takes its own."""
        _expect(isinstance(condition, _Stacked) and all(n == 1 for n in condition.values.shape[1:]))
        taken = _Stacked(self.node.reshape(condition.values, (self.count,)))
        _expect(taken.values.dtype == BOOL)
        sides = []
        for graph in (inner.attributes["then_branch"], inner.attributes["else_branch"]):
            own = self.run(graph, values)
            sides.append([own[name] for name in graph.outputs])
        return [self._either(taken, *pair) for pair in zip(*sides, strict=True)]

    def _filtered(self, loop: FileNode, inputs: Sequence[Any], values: MutableMapping[str, Any]) -> list[Any]:
        """An inner loop that lists those places from a start to an end whose index is not the padding.

        The test is the same in every bag. So all places that pass it are listed once, and a bag is a slice of those.
        """
        node, body = self.node, loop.attributes["body"]
        _expect(len(inputs) == len(body.inputs) == 4 and len(body.outputs) == 3 and body.nodes)
        # The exporter lists the two states in either order.
        step = -1 if isinstance(inputs[2], Operand) and inputs[2].shape == (0,) else 1
        inputs = [*inputs[:2], *inputs[2:][::step]]
        names, results = (*body.inputs[:2], *body.inputs[2:][::step]), (body.outputs[0], *body.outputs[1:][::step])
        body = replace(body, inputs=names, outputs=results)
        (count, starts_at_all, start, empty), (*nodes, test), counter = inputs, body.nodes, body.inputs[2]
        _expect(count is None and isinstance(empty, Operand) and empty.shape == (0,))
        _expect(test.kind == "Less" and (test.outputs[0], test.inputs[0]) == body.outputs[:2])
        body = replace(body, nodes=tuple(nodes))
        needs = {name for inner in nodes for name in inner.needs}
        outer = {name: values[name] for name in body.captures if name in needs}
        _expect(test.inputs[1] in body.captures and all(isinstance(x, Operand) for x in outer.values()))
        read = [outer.get(each.inputs[0]) for each in nodes if each.kind == "Gather" and each.inputs[1] == counter]
        _expect(read and read[0] and read[0].shape and read[0].shape[0] > 0)
        places = _Passes(node, read[0].shape[0])  # type: ignore[union-attr]
        given = dict(zip(body.inputs, (None, None, _Counter(0, ()), _Listed(None)), strict=True))
        following, listed = map(places.run(body, outer | given).get, body.outputs[1:])
        _expect(isinstance(following, _Counter) and following == (1, ()) and isinstance(listed, _Listed))
        assert listed

        chosen = places.stacked(listed.chosen)
        totals = node.emit(ops.CumSum(axis=0), node.cast(chosen, INT64))
        before = node.concat([node.full((1,), 0, INT64), totals], 0)
        # The places that are not chosen go to a spare slot at the end.
        slots = node.emit(ops.Where(), chosen, node.emit(ops.Sub(), totals, 1), places.count)
        room, numbers = node.full((places.count + 1,), 0, INT64), node.positions((places.count,), 0)
        order = node.emit(ops.ScatterElements(), room, slots, numbers)
        runs, first, end = map(self.stacked, (starts_at_all, start, values[test.inputs[1]]))
        _expect(runs.shape == first.shape == end.shape == (self.count,))
        _expect(runs.dtype == BOOL and first.dtype == end.dtype == empty.dtype == INT64)
        end = node.emit(ops.Maximum(), end, node.emit(ops.Add(), first, 1))  # a loop that starts makes one pass
        starts, ends = (
            node.emit(ops.Gather(from_end=False), before, node.emit(ops.Where(), runs, x, 0)) for x in (first, end)
        )
        return [None, _Rows(node.slice(order, {0: Span(0, places.count)}), starts, ends, is_within=True)][::step]

    def _either(self, taken: _Stacked, first: Any, second: Any) -> Any:
        if first is None:
            return None
        if isinstance(first, _Listed) and isinstance(second, _Listed):
            sides = (side.chosen or self.node.constant(False, BOOL) for side in (first, second))
            return _Listed(self._either(taken, *sides))
        if isinstance(first, _Rows) and isinstance(second, _Rows) and first.source is second.source:
            starts, ends = (
                self.node.emit(ops.Where(), taken.values, *pair) for pair in zip(first[1:3], second[1:3], strict=True)
            )
            return _Rows(first.source, starts, ends)
        _expect(self.stacked(first).shape == self.stacked(second).shape)
        return _Stacked(self.node.emit(ops.Where(), *self.aligned(taken, first, second)))


def _is_constant(x: Any, *values: int) -> bool:
    return isinstance(x, Operand) and bool(x.constant) and x.dtype.kind == "i" and tuple(x.data.flat) == values


def _elementwise(passes: _Passes, inner: FileNode, *inputs: Any) -> _Stacked:
    operands = passes.aligned(*inputs)
    _expect(inner.kind != "Div" or operands[0].dtype.kind == "f")
    return _Stacked(passes.plain(inner, operands))


def _add(passes: _Passes, inner: FileNode, a: Any, b: Any) -> _Counter | _Stacked:
    if isinstance(a, _Counter) and isinstance(b, Operand) and b.constant and b.shape in ((), a.shape):
        return _Counter(a.offset + passes.node.integer(b), a.shape)
    return _elementwise(passes, inner, a, b)


def _multiply(passes: _Passes, inner: FileNode, a: Any, b: Any) -> _Rows | _Stacked:
    if not (isinstance(a, _Rows) and isinstance(b, _Rows)):
        return _elementwise(passes, inner, a, b)
    _expect(a[1:3] == b[1:3] and len(a.source.shape) == len(b.source.shape) == 2 and b.source.shape[1] == 1)
    _expect(equal(a.source.shape[0], b.source.shape[0]))
    return a._replace(source=passes.plain(inner, [a.source, b.source]))


def _cast_like(passes: _Passes, inner: FileNode, x: Any, like: Any) -> Operand:
    _expect(isinstance(x, Operand) and (dtype := passes.stacked(like).dtype).kind == "i")
    return passes.node.cast(x, dtype)


def _reshape(passes: _Passes, inner: FileNode, x: Any, *settings: Any) -> Any:
    _expect(all(isinstance(each, Operand) and each.constant for each in settings))
    if isinstance(x, _Rows):
        _expect(inner.kind == "Unsqueeze" and len(x.source.shape) == 1)
        _expect(_is_constant(*settings, 1) if settings else inner.attributes.get("axes") == (1,))
        return x._replace(source=passes.plain(inner, [x.source, *settings]))
    values = passes.stacked(x)
    shape = passes.plain(inner, [passes.node.full(values.shape[1:], 0, values.dtype), *settings]).shape
    return (
        x._replace(shape=shape)
        if isinstance(x, _Counter)
        else _Stacked(passes.node.reshape(values, (passes.count, *shape)))
    )


def _at_counter(passes: _Passes, x: Any, counter: _Counter, shape: Shape) -> _Stacked:
    _expect(isinstance(x, Operand) and x.shape and 0 <= counter.offset <= x.shape[0] - passes.count)
    picked = passes.node.slice(x, {0: Span(counter.offset, passes.count)})
    return _Stacked(passes.node.reshape(picked, (passes.count, *shape, *x.shape[1:])))


def _gather(passes: _Passes, inner: FileNode, x: Any, indices: Any) -> _Rows | _Stacked:
    _expect(inner.attributes["axis"] == 0 and isinstance(x, Operand))
    if isinstance(indices, _Counter):
        return _at_counter(passes, x, indices, indices.shape)
    _expect(isinstance(indices, _Rows) and len(indices.source.shape) == 1)
    return indices._replace(source=passes.plain(inner, [x, indices.source]))


def _slice(
    passes: _Passes, inner: FileNode, x: Any, start: Any, end: Any, axes: Any = None, steps: Any = None
) -> _Rows | _Stacked:
    _expect(
        isinstance(x, Operand) and (axes is None or _is_constant(axes, 0)) and (steps is None or _is_constant(steps, 1))
    )
    if isinstance(start, _Counter) and isinstance(end, _Counter):
        _expect(start.shape == end.shape == (1,) and end.offset == start.offset + 1)
        return _at_counter(passes, x, start, (1,))
    return _Rows(x, passes.bounds(start), passes.bounds(end))


def _list(passes: _Passes, inner: FileNode, *parts: Any) -> _Listed:
    _expect([type(part) for part in parts] == [_Listed, _Counter] and inner.attributes["axis"] == 0)
    _expect(parts[0].chosen is None and parts[1] == (0, (1,)))
    return _Listed(passes.node.constant(True, BOOL))


def _size(passes: _Passes, inner: FileNode, rows: Any) -> _Stacked:
    _expect(isinstance(rows, _Rows) and rows.is_within and len(rows.source.shape) == 1)
    return _Stacked(passes.node.emit(ops.Sub(), rows.ends, rows.starts))


def _made_by(x: Operand, op: ops.Op) -> Sequence[Operand]:
    return x.producer.inputs if x.producer and x.producer.op == op else ()


def _reduce(passes: _Passes, inner: FileNode, rows: Any, axes: Any = None) -> _Stacked:
    """The rows' product with weights and their lookup in a table become parts of the bags' own step."""
    _expect(isinstance(rows, _Rows) and len(rows.source.shape) == 2 and rows.source.dtype.kind == "f")
    _expect(_is_constant(axes, 0) if axes else inner.attributes.get("axes") == (0,))
    node, table, (count, columns) = passes.node, rows.source, rows.source.shape
    factors = _made_by(table, ops.Mul())
    if factors and factors[0].shape == table.shape and factors[1].shape == (count, 1):
        table, weights = factors[0], node.reshape(factors[1], (count,))
    else:
        weights = node.full((count,), 1, table.dtype)
    lookup = _made_by(table, ops.Gather(axis=0))
    table, indices = lookup if lookup and len(lookup[1].shape) == 1 else (table, node.positions((count,), 0))
    bags = node.emit(ops.EmbeddingBag(reduction=_REDUCTIONS[inner.kind]), table, indices, weights, *rows[1:3])
    return _Stacked(node.reshape(bags, (passes.count, 1, columns)) if inner.attributes["keepdims"] else bags)


def _append(passes: _Passes, inner: FileNode, sequence: Any, item: Any, position: Any = None) -> _Appended:
    _expect(isinstance(sequence, _Appended) and sequence.items is None and position is None)
    return _Appended(passes.stacked(item))


# For a node of which some input differs from pass to pass.
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Sub", "Div", "Cast", "Equal", "Less", "Greater", "Not"), _elementwise),
    **dict.fromkeys(("Reshape", "Unsqueeze"), _reshape),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "Add": _add,
    "CastLike": _cast_like,
    "Concat": _list,
    "Gather": _gather,
    "Identity": lambda passes, inner, x: x,
    "Mul": _multiply,
    "SequenceInsert": _append,
    "Size": _size,
    "Slice": _slice,
}
