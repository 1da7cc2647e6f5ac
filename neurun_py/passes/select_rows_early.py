"""Compute no row that nobody reads: move a Slice or a Gather up, over all that treats the rows apart.

    x -> FullyConnected -> Add -> LayerNorm -> Slice        x -> Slice -> FullyConnected -> Add -> LayerNorm
    r ----------------------^                               r -> Slice ----------------------^

A node is passed once all that read its result want the same rows, so a residual block is passed whole. Attention is
passed on the side of its queries. Nothing moves unless a product is left with less to do.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from neurun_py.ir import Node, Operand, Shape, ops
from neurun_py.ir.symbolic import divides, is_open, typical
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter

_MOST_KEPT = 0.75  # of the rows; with more, the copies may cost what the products save
_PRODUCTS = (ops.FullyConnected, ops.BlockFullyConnected, ops.BatchMatMul, ops.Attention)


class _Place(NamedTuple):
    """Where the rows lie in a tensor. A Reshape may have merged them with other axes, before and after."""

    axis: int
    pitch: int = 1  # along the axis, from one row to the next


@dataclass(frozen=True)
class _Rows:
    """`count` of `extent` rows: those at `indices`, or else those from `start` on, `step` apart."""

    extent: int
    count: int
    start: int = 0
    step: int = 1
    indices: Operand | None = None

    def shape_of(self, shape: Shape, place: _Place) -> Shape:
        return _with(shape, place.axis, shape[place.axis] // self.extent * self.count)


Places = Sequence[_Place | None]  # for each input of a node; None where it is needed whole


@rule(ops.Slice, ops.Gather, outcome="selections of rows moved above products: {}")
def select_rows_early(node: Node, rewriter: Rewriter) -> bool:
    x = node.inputs[0]
    if x.output_names or next(iter(x.consumers)) is not node:
        return False
    for axis, rows in _read_rows(x):
        if 0 < typical(rows.count) <= _MOST_KEPT * typical(rows.extent):
            region = _region(x, _Place(axis), rows, rewriter)
            if any(isinstance(member.op, _PRODUCTS) for member in region):
                _Move(node, rows, rewriter).run(region, axis)
                return True
    return False


def _read_rows(x: Operand) -> Iterator[tuple[int, _Rows]]:
    """For each axis of which the consumers may read only a part, that part."""
    readers, first = [reader.op for reader in x.consumers], next(iter(x.consumers))
    if len(readers) == 1 and isinstance(op := first.op, ops.Gather):
        if not op.batch_dims and first.inputs[1] is not x:
            yield op.axis, _Rows(x.shape[op.axis], first.inputs[1].type.size, indices=first.inputs[1])
        return
    slices = [op for op in readers if isinstance(op, ops.Slice)]
    for axis, extent in enumerate(x.shape if len(slices) == len(readers) else ()):
        spans = [(op.starts[axis], op.sizes[axis], op.steps[axis]) for op in slices]
        if spans.count(spans[0]) == len(spans):
            start, size, step = spans[0]
            yield axis, _Rows(extent, size, start, step)
        elif not is_open(spans) and all(size and step == 1 for _, size, step in spans):
            start = min(start for start, _, _ in spans)
            yield axis, _Rows(extent, max(first + size for first, size, _ in spans) - start, start)


def _region(x: Operand, place: _Place, rows: _Rows, rewriter: Rewriter) -> dict[Node, tuple[_Place, Places]]:
    """The nodes that need compute only these rows, with where those lie. Each comes after all that read its result."""
    region: dict[Node, tuple[_Place, Places]] = {}
    wanted: defaultdict[Operand, dict[Node, _Place | None]] = defaultdict(dict)
    ready = [(x, place)]
    for operand, place in ready:
        node = operand.producer
        if not node or len(node.outputs) > 1 or not (places := _input_places(node, place, rows)):
            continue
        if not _can_narrow(node, place, places, rows, rewriter):
            continue
        region[node] = place, places
        for each, own in zip(node.inputs, places, strict=True):
            wanted[each][node] = own if wanted[each].get(node, own) == own else None
        for each in dict.fromkeys(node.inputs):
            if len(wanted[each]) == len(each.consumers) and not each.output_names:
                first, *others = wanted[each].values()
                if first and others.count(first) == len(others):
                    ready.append((each, first))
    return region


def _input_places(node: Node, place: _Place, rows: _Rows) -> Places | None:
    """None unless a row of the result needs only that row of the inputs."""
    op, shape, axis = node.op, node.output.shape, place.axis
    after = len(shape) - 1 - axis

    def broadcast(x: Operand) -> _Place | None:
        own = len(x.shape) - 1 - after
        return place._replace(axis=own) if own >= 0 and x.shape[own] != 1 else None

    if isinstance(op, ops.Reshape):
        found = _place_before_reshape(node.inputs[0].shape, place.pitch * math.prod(shape[axis + 1 :]), rows)
        return [found] if found else None
    if isinstance(op, ops.Transpose):
        return [place._replace(axis=op.permutation[axis])]
    if isinstance(op, ops.Reduction):
        kept = [own for own in range(len(node.inputs[0].shape)) if op.keep_dims or own not in op.axes]
        return None if kept[axis] in op.axes else [place._replace(axis=kept[axis])]
    if isinstance(op, ops.Slice):
        return [place] if (op.steps[axis], shape[axis]) == (1, node.inputs[0].shape[axis]) else None
    if isinstance(op, ops.FullyConnected | ops.BlockFullyConnected):
        return [place, *[None] * (len(node.inputs) - 1)] if after else None
    if isinstance(op, ops.BatchMatMul):
        lhs, rhs = node.inputs
        if after == 1:
            return [place._replace(axis=len(lhs.shape) - (1 if op.transpose_lhs else 2)), None]
        return [broadcast(lhs), broadcast(rhs)] if after else None
    if type(op) is ops.Attention:
        # Causal queries have the positions of the last keys.
        are_last = rows.indices is None and rows.step == 1 and rows.start + rows.count == rows.extent == shape[2]
        is_free = axis == 2 and (are_last or not op.causal)
        return [place, None, None, broadcast(node.inputs[3]), None, None] if is_free else None
    is_apart = (
        isinstance(op, ops.Elementwise)
        or (isinstance(op, ops.Normalization) and axis not in op.axes)
        or (isinstance(op, ops.AlongAxis) and axis != op.axis)
        or (isinstance(op, ops.Rotary) and after)
    )
    return list(map(broadcast, node.inputs)) if is_apart else None


def _place_before_reshape(shape: Shape, pitch: int, rows: _Rows) -> _Place | None:
    """`pitch` is in elements, which a Reshape leaves in their order."""
    for axis, extent in enumerate(shape):
        elements = math.prod(shape[axis + 1 :])
        if divides(elements, pitch) and divides(pitch // elements * rows.extent, extent):
            return _Place(axis, pitch // elements)
    return None


def _can_narrow(node: Node, place: _Place, places: Places, rows: _Rows, rewriter: Rewriter) -> bool:
    cut = [(x, own) for x, own in zip((*node.inputs, node.output), (*places, place), strict=True) if own]
    if any(x.type.size == 0 or (x.quantization and x.quantization.axis is not None) for x, _ in cut):
        return False
    # These sum in another order for a single row.
    regroups = isinstance(node.op, ops.BatchMatMul | ops.Attention) and node.output.dtype.kind == "f"
    if regroups and not rewriter.may_round_differently(node):
        return False
    inputs = [_narrowed(x, own, rows, rewriter) if own else x for x, own in zip(node.inputs, places, strict=True)]
    narrow = _narrow_node(node, inputs, _narrowed(node.output, place, rows, rewriter))
    return rewriter.support.takes(narrow, node) and rewriter.support.stays(narrow, node)


def _narrowed(x: Operand, place: _Place, rows: _Rows, rewriter: Rewriter) -> Operand:
    return rewriter.graph.new_operand(x.type.with_shape(rows.shape_of(x.shape, place)), x.name)


def _narrow_node(node: Node, inputs: Sequence[Operand], output: Operand) -> Node:
    op = node.op
    if isinstance(op, ops.Reshape):
        op = replace(op, shape=output.shape)
    elif isinstance(op, ops.Slice):
        op = replace(op, sizes=output.shape)
    return replace(node, op=op, inputs=tuple(inputs), outputs=(output,))


def _with(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


class _Move:
    """Builds the narrow nodes beside the wide ones, which are dead once the readers have changed sides."""

    def __init__(self, reader: Node, rows: _Rows, rewriter: Rewriter) -> None:
        self._reader, self._rows, self._rewriter = reader, rows, rewriter
        self._narrow: dict[tuple[Operand, _Place], Operand] = {}

    def run(self, region: dict[Node, tuple[_Place, Places]], axis: int) -> None:
        rewriter, rows, x = self._rewriter, self._rows, self._reader.inputs[0]
        for node, (place, places) in reversed(region.items()):
            inputs = [self._rows_of(each, own) if own else each for each, own in zip(node.inputs, places, strict=True)]
            self._narrow[node.output, place] = output = _narrowed(node.output, place, rows, rewriter)
            rewriter.note_new_operand(output, node.output)
            rewriter.add(_narrow_node(node, inputs, output).op, inputs, [output], like=node)
        for reader in list(x.consumers):
            op: ops.Op = ops.Reshape(shape=reader.output.shape)
            if isinstance(old := reader.op, ops.Slice):
                starts, steps = _with(old.starts, axis, old.starts[axis] - rows.start), _with(old.steps, axis, 1)
                op = replace(old, starts=starts, steps=steps)
            rewriter.graph.remove(reader)
            rewriter.add(op, [self._narrow[x, _Place(axis)]], reader.outputs, like=self._rest_of(reader, op))
        rewriter.prune([x, *self._reader.inputs])

    @staticmethod
    def _rest_of(reader: Node, op: ops.Op) -> Node:
        """The backend to which a Gather is pinned may have no Reshape."""
        return replace(reader, pin=None, implied=True) if isinstance(op, ops.Reshape) else reader

    def _rows_of(self, x: Operand, place: _Place) -> Operand:
        if (x, place) not in self._narrow:
            rows = self._rows
            if x.shape[place.axis] == rows.extent:
                narrow = self._selected(x, place.axis)
            else:
                apart = math.prod(x.shape[: place.axis + 1]) // (rows.extent * place.pitch), rows.extent
                wide = self._reshaped(x, (*apart, place.pitch * math.prod(x.shape[place.axis + 1 :])))
                narrow = self._reshaped(self._selected(wide, 1), rows.shape_of(x.shape, place))
            self._narrow[x, place] = narrow
        return self._narrow[x, place]

    def _selected(self, x: Operand, axis: int) -> Operand:
        rows, op, rank = self._rows, self._reader.op, len(x.shape)
        if rows.indices:
            assert isinstance(op, ops.Gather)
            return self._add(replace(op, axis=axis), x, self._reshaped(rows.indices, (rows.count,)))
        assert isinstance(op, ops.Slice)
        starts, steps = _with((0,) * rank, axis, rows.start), _with((1,) * rank, axis, rows.step)
        return self._add(replace(op, starts=starts, sizes=_with(x.shape, axis, rows.count), steps=steps), x)

    def _reshaped(self, x: Operand, shape: Shape) -> Operand:
        return x if x.shape == shape else self._add(ops.Reshape(shape=shape), x)

    def _add(self, op: ops.Op, *inputs: Operand) -> Operand:
        return self._rewriter.add(op, inputs, None, like=self._rest_of(self._reader, op)).output
