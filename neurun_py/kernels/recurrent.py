"""Recurrent layers. A time step is one or two phases: a product with packed weights, then a pass over the units.

The sequences of a batch never meet, so threads take whole sequences and need no barrier between the steps.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.dense.packing import Packer
from neurun_py.kernels.functions import clamped, entry_of
from neurun_py.kernels.gemm import pack_panels
from neurun_py.kernels.matmul.matrices import TILE_ROWS, TILE_VECTORS, row_starts, store_tile, tile_product
from neurun_py.kernels.movement.copy import box_of, copy_kernel
from neurun_py.kernels.rule import BYTES_PER_SECOND, MACS_PER_SECOND, Context, Options, Rule, needs_float32
from neurun_py.kernels.step import CompiledStep, buffer
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Subkernel,
    Vector,
    call,
    ceil_div,
    fma,
    load,
    parameters,
    scratch,
    share,
    static,
    store_partial,
    unrolled,
)


@parameters
class Phase(Subkernel):
    update: Callable[["_Units"], None] = static()
    op: ops.Recurrent = static()
    activations: tuple[Callable[..., Vector], ...] = static()  # of gates, of the candidate, and of a cell
    rows: int = static()  # of a tile
    vectors: int = static()
    source: Pointer  # of the product: [batch, depth]
    panels: Pointer
    totals: Pointer  # its result: [batch, columns]
    depth: int
    columns: int
    gates: Pointer
    sequence: Pointer
    hidden: Pointer
    cell: Pointer | None  # or a GRU's update gate, between its phases
    middle: Pointer | None  # what the first phase leaves for the second one's product
    weights: Pointer | None  # of the units: peepholes or a bias
    batch: int
    units: int
    count: int  # of the units that this phase updates

    def run(self, time: int, first: int, last: int) -> None:
        width = self.vectors * LANES
        count = ceil_div(self.columns, width)
        for turn in range(count):
            # To and fro, so that each time step begins with the weights that are still in the cache.
            column = (count - 1 - turn if time & 1 else turn) * width
            for row in range(first, last, self.rows):
                rows = row_starts(self.source, self.depth, row, last - 1, self.rows)
                tile = tile_product(rows, 1, self.panels + column * self.depth, width, self.depth, self.vectors)
                totals = self.totals + (row * self.columns + column)
                store_tile(tile, totals, self.columns, last - row, self.columns - column)
        for row in range(first, last):
            for unit in range(0, self.count, LANES):
                _update(self, time, row, unit)


class _Units:
    """A vector of one sequence's units at one time."""

    def __init__(self, phase: Phase, time: Any, row: Any, unit: Any) -> None:
        self.phase, self.op, self.row, self.unit = phase, phase.op, row, unit
        self.moment = time * phase.batch + row

    def given(self, gate: int) -> Vector:
        return load(self.phase.gates + ((self.moment * self.op.gate_count + gate) * self.phase.units + self.unit))

    def total(self, gate: int) -> Vector:
        return load(self.phase.totals + (self.row * self.phase.columns + gate * self.phase.units + self.unit))

    def weight(self, number: int = 0) -> Vector:
        assert self.phase.weights is not None
        return load(self.phase.weights + (number * self.phase.units + self.unit))

    def get(self, state: Pointer) -> Vector:
        return load(state + (self.row * self.phase.count + self.unit))

    def put(self, state: Pointer, value: Vector, row: Any = None) -> None:
        start = (self.row if row is None else row) * self.phase.count
        store_partial(state + (start + self.unit), value, self.phase.count - self.unit)

    def emit(self, value: Vector) -> None:
        self.put(self.phase.hidden, value)
        self.put(self.phase.sequence, value, self.moment)

    def gate(self, x: Vector) -> Vector:
        return self.phase.activations[0](self.op.gate_activation, _within(x, self.op.clip))

    def candidate(self, x: Vector) -> Vector:
        return self.phase.activations[1](self.op.candidate_activation, _within(x, self.op.clip))


@unrolled
def _update(phase: Phase, time: Any, row: Any, unit: Any) -> None:
    phase.update(_Units(phase, time, row, unit))


def _within(x: Vector, bound: float) -> Vector:
    return clamped(x, (-bound, bound))


def _rnn(u: _Units) -> None:
    u.emit(u.candidate(u.given(0) + u.total(0)))


def _gru_gates(u: _Units) -> list[Vector]:
    return [u.gate(u.given(gate) + u.total(gate)) for gate in (0, 1)]


def _gru_blend(u: _Units, update: Vector, from_state: Vector) -> None:
    u.emit(fma(1.0 - update, u.candidate(u.given(2) + from_state), update * u.get(u.phase.hidden)))


def _gru_reset_after(u: _Units) -> None:
    update, reset = _gru_gates(u)
    _gru_blend(u, update, reset * (u.total(2) + u.weight()))


def _gru_reset(u: _Units) -> None:
    update, reset = _gru_gates(u)
    u.put(u.phase.cell, update)
    u.put(u.phase.middle, reset * u.get(u.phase.hidden))


def _gru_candidate(u: _Units) -> None:
    _gru_blend(u, u.get(u.phase.cell), u.total(0) + u.weight())


def _lstm(u: _Units) -> None:
    op = u.op
    assert isinstance(op, ops.CellRecurrent)
    admit, forget, candidate, emit = (u.given(gate) + u.total(gate) for gate in range(4))
    cell = u.get(u.phase.cell)
    admit, forget = u.gate(fma(u.weight(0), cell, admit)), u.gate(fma(u.weight(1), cell, forget))
    cell = _within(fma(forget, cell, admit * u.candidate(candidate)), op.cell_clip)
    u.put(u.phase.cell, cell)
    hidden = u.gate(fma(u.weight(2), cell, emit)) * u.phase.activations[2](op.cell_activation, cell)
    if isinstance(op, ops.ProjectedLSTM):
        u.put(u.phase.middle, hidden)
    else:
        u.emit(hidden)


def _projection(u: _Units) -> None:
    assert isinstance(u.op, ops.ProjectedLSTM)
    u.emit(_within(u.total(0) + u.weight(), u.op.projection_clip))


@unrolled
def _run_phases(phases: Sequence[Phase], time: Any, first: Any, last: Any) -> None:
    for phase in phases:
        call(phase, time, first, last)


@parameters
class Scan(Kernel):
    phases: tuple[Phase, ...]
    times: int
    batch: int
    reverse: bool

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.batch, worker, workers)
        for tick in range(self.times):
            _run_phases(self.phases, self.times - 1 - tick if self.reverse else tick, first, last)


def _activations(op: ops.Op) -> list[Any]:
    names = ("gate_activation", "candidate_activation", "cell_activation")
    return [entry_of(getattr(op, name)) for name in names if hasattr(op, name)]


def _refusal(node: Node) -> str | None:
    return needs_float32(node) or (None if all(_activations(node.op)) else "it takes no such activation")


def _tile(batch: int) -> tuple[int, int]:
    """Rows and vectors. All shapes have enough totals to keep the multipliers busy."""
    return {1: (1, 8), 2: (2, 4)}.get(batch, (4 if batch <= 4 else TILE_ROWS, TILE_VECTORS))


def _cost(node: Node, options: Options) -> float:
    (times, batch, total), width = node.inputs[0].shape, node.inputs[1].shape[1]
    product = total * width * max(batch / MACS_PER_SECOND, 2 / BYTES_PER_SECOND)
    return times * (product + 6e-10 * batch * total)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), packer, address = nodes, Packer(context), context.weights.address
    op, (gates, weight, *rest), (sequence, *states) = node.op, node.inputs, node.outputs
    assert isinstance(op, ops.Recurrent)
    times, batch, total = gates.shape
    units, hidden = total // op.gate_count, buffer(states[0])
    two_phases = isinstance(op, ops.ProjectedLSTM) or (isinstance(op, ops.GRU) and not op.reset_after)
    middle = scratch(batch * units, FLOAT32) if two_phases else None
    cell = buffer(states[1]) if states[1:] else scratch(batch * units, FLOAT32) if two_phases else None

    rows, vectors = _tile(batch)

    def phase(update: Callable[[_Units], None], source: Pointer, matrix: Operand, part: range, **fields: Any) -> Phase:
        def pack(values: np.ndarray) -> np.ndarray:
            return pack_panels(values[part.start : part.stop], vectors * LANES)

        return Phase(
            update=update,
            op=op,
            activations=tuple(function.apply for function in _activations(op)),
            rows=rows,
            vectors=vectors,
            source=source,
            panels=packer.floats(("recurrent panels", part, vectors), pack, matrix),
            totals=scratch(batch * len(part), FLOAT32),
            depth=matrix.shape[1],
            columns=len(part),
            gates=address(gates),
            sequence=buffer(sequence),
            hidden=hidden,
            cell=cell,
            middle=middle,
            batch=batch,
            units=units,
            **{"count": units, "weights": address(rest[len(states)]) if rest[len(states) :] else None, **fields},
        )

    if isinstance(op, ops.GRU) and two_phases:
        phases = [
            phase(_gru_reset, hidden, weight, range(2 * units)),
            phase(_gru_candidate, middle, weight, range(2 * units, total)),
        ]
    else:
        phases = [phase({1: _rnn, 3: _gru_reset_after, 4: _lstm}[op.gate_count], hidden, weight, range(total))]
    if isinstance(op, ops.ProjectedLSTM):
        projection, bias = rest[-2:]
        width = projection.shape[0]
        phases.append(phase(_projection, middle, projection, range(width), count=width, weights=address(bias)))
    starts = [
        copy_kernel(box_of(x, context), box_of(y, context), y.shape, context)
        for x, y in zip(rest, states, strict=False)
    ]
    parts = context.parts(_cost(node, context.options), -(-batch // rows))
    scan = Scan(phases=tuple(phases), times=times, batch=batch, reverse=op.reverse, parts=parts)
    return CompiledStep([*packer.kernels, *starts, scan])


RULES = (Rule(operations=(ops.Recurrent,), build=_build, refusal=_refusal, cost=_cost),)
