"""A time step is one or two phases: a product with packed weights, and then a pass over the units."""

from collections.abc import Callable
from typing import Any

from neurun_py.ir import ops
from neurun_py.ir.ops import GATE_EPSILON, OFFSET_ROW, SCALE_ROW
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.functions import clamped
from neurun_py.kernels.lanes import first_lanes, lane_sum
from neurun_py.kernels.matmul.strided import TILE_COLUMNS, row_starts, store_tile, tile_product
from neurun_py.simd import (
    LANES,
    Pointer,
    Subkernel,
    Vector,
    ceil_div,
    convert,
    fma,
    load,
    minimum,
    parameters,
    routine,
    sqrt,
    static,
    store_partial,
    unrolled,
    where,
    zeros,
)


@parameters
class Phase(Subkernel):
    update: Callable[["Units"], None] = static()
    op: ops.Recurrent = static()
    activations: tuple[Callable[..., Vector], ...] = static()  # of gates, of the candidate, and of a cell
    rows: int = static()  # of a tile
    vectors: int = static()
    source: Pointer  # of the product: [batch, depth]
    panels: Pointer | None  # None where a `LevelProduct` has run before
    totals: Pointer  # its result: [batch, columns]
    depth: int
    columns: int
    gates: Pointer
    sequence: Pointer
    hidden: Pointer
    cell: Pointer  # or a GRU's update gate, between its phases
    middle: Pointer  # what the first phase leaves for the second one's product
    weights: Pointer | None  # of the units: peepholes or a bias
    lengths: Pointer | None
    batch: int
    units: int
    count: int  # of the units that this phase updates

    def run(self, time: int, first: int, last: int) -> None:
        _multiply(self, time, first, last)
        for row in range(first, last):
            if _goes_on(self, time, row):
                for unit in range(0, self.count, LANES):
                    _update(self, time, row, unit)


@parameters
class NormalizedPhase(Phase):
    """The first phase of a normalised LSTM. It makes each gate's sum in `totals`, and normalises it there."""

    def run(self, time: int, first: int, last: int) -> None:
        _multiply(self, time, first, last)
        for row in range(first, last):
            if not _goes_on(self, time, row):
                continue
            for gate in range(4):
                for unit in range(0, self.units, LANES):
                    _sum_gate(self, time, row, unit, gate)
                _normalize(self, self.totals + (row * self.columns + gate * self.units), gate)
                if gate == 2:  # the output gate's peephole sees the new cell
                    for unit in range(0, self.units, LANES):
                        _update_cell(self, time, row, unit)
            for unit in range(0, self.units, LANES):
                _update(self, time, row, unit)


@unrolled
def _goes_on(phase: Phase, time: Any, row: Any) -> Any:
    return convert(True, bool) if phase.lengths is None else time < phase.lengths[row]


@unrolled
def _panels(phase: Phase, width: Any) -> tuple[Any, Pointer]:
    return (0, phase.source) if phase.panels is None else (ceil_div(phase.columns, width), phase.panels)


@routine
def _multiply(phase: Phase, time: int, first: int, last: int) -> None:
    width = phase.vectors * LANES
    count, panels = _panels(phase, width)
    for turn in range(count):
        # To and fro, so that each time step begins with the weights that are still in the cache.
        column = (count - 1 - turn if time & 1 else turn) * width
        for row in range(first, last, phase.rows):
            rows = row_starts(phase.source, phase.depth, row, last - 1, phase.rows)
            tile = tile_product(rows, 1, panels + column * phase.depth, TILE_COLUMNS, phase.depth, phase.vectors)
            totals = phase.totals + (row * phase.columns + column)
            store_tile(tile, totals, phase.columns, last - row, phase.columns - column)


@routine
def _normalize(phase: Any, x: Pointer, gate: int) -> None:
    units, total, squares = phase.units, zeros(), zeros()
    for unit in range(0, units, LANES):
        total = total + first_lanes(load(x + unit), units - unit)
    mean = lane_sum(total) / convert(units, FLOAT32)
    for unit in range(0, units, LANES):
        deviation = first_lanes(load(x + unit) - mean, units - unit)
        squares = fma(deviation, deviation, squares)
    spread = sqrt(lane_sum(squares) / convert(units, FLOAT32) + convert(GATE_EPSILON, FLOAT32))
    scales, offsets = phase.weights + (SCALE_ROW + gate) * units, phase.weights + (OFFSET_ROW + gate) * units
    for unit in range(0, units, LANES):
        standard = (load(x + unit) - mean) / spread
        store_partial(x + unit, fma(standard, load(scales + unit), load(offsets + unit)), units - unit)


class Units:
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
    phase.update(Units(phase, time, row, unit))


def _within(x: Vector, bound: float) -> Vector:
    return clamped(x, (-bound, bound))


def rnn(u: Units) -> None:
    u.emit(u.candidate(u.given(0) + u.total(0)))


def _gru_gates(u: Units) -> list[Vector]:
    return [u.gate(u.given(gate) + u.total(gate)) for gate in (0, 1)]


def _gru_blend(u: Units, update: Vector, from_state: Vector) -> None:
    u.emit(fma(1.0 - update, u.candidate(u.given(2) + from_state), update * u.get(u.phase.hidden)))


def gru_reset_after(u: Units) -> None:
    update, reset = _gru_gates(u)
    _gru_blend(u, update, reset * (u.total(2) + u.weight()))


def gru_reset(u: Units) -> None:
    update, reset = _gru_gates(u)
    u.put(u.phase.cell, update)
    u.put(u.phase.middle, reset * u.get(u.phase.hidden))


def gru_candidate(u: Units) -> None:
    _gru_blend(u, u.get(u.phase.cell), u.total(0) + u.weight())


def _next_cell(u: Units, admit: Vector, forget: Vector, candidate: Vector) -> Vector:
    assert isinstance(u.op, ops.CellRecurrent)
    admit = u.gate(admit)
    forget = 1.0 - admit if u.op.coupled else u.gate(forget)
    cell = _within(fma(forget, u.get(u.phase.cell), admit * u.candidate(candidate)), u.op.cell_clip)
    u.put(u.phase.cell, cell)
    return cell


def _next_hidden(u: Units, emit: Vector, cell: Vector) -> None:
    assert isinstance(u.op, ops.CellRecurrent)
    hidden = u.gate(emit) * u.phase.activations[2](u.op.cell_activation, cell)
    if isinstance(u.op, ops.ProjectedLSTM):
        u.put(u.phase.middle, hidden)
    else:
        u.emit(hidden)


def lstm(u: Units) -> None:
    admit, forget, candidate, emit = (u.given(gate) + u.total(gate) for gate in range(4))
    cell = u.get(u.phase.cell)
    cell = _next_cell(u, fma(u.weight(0), cell, admit), fma(u.weight(1), cell, forget), candidate)
    _next_hidden(u, fma(u.weight(2), cell, emit), cell)


@unrolled
def _sum_gate(phase: Phase, time: Any, row: Any, unit: Any, gate: Any) -> None:
    u = Units(phase, time, row, unit)
    total = u.given(gate) + u.total(gate)
    total = where(gate == 2, total, fma(u.weight(minimum(gate, 2)), u.get(phase.cell), total))
    store_partial(phase.totals + (row * phase.columns + gate * phase.units + unit), total, phase.units - unit)


@unrolled
def _update_cell(phase: Phase, time: Any, row: Any, unit: Any) -> None:
    u = Units(phase, time, row, unit)
    _next_cell(u, u.total(0), u.total(1), u.total(2))


def normalized_lstm(u: Units) -> None:
    _next_hidden(u, u.total(3), u.get(u.phase.cell))


def projection(u: Units) -> None:
    assert isinstance(u.op, ops.ProjectedLSTM)
    u.emit(_within(u.total(0) + u.weight(), u.op.projection_clip))
