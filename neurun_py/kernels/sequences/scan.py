"""The loop over time. Threads take whole sequences of the batch, and so need no barrier between the steps."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.symbolic import typical
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.functions import entry_of
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.kernels.matmul.strided import TILE_COLUMNS, TILE_ROWS, TILE_VECTORS
from neurun_py.kernels.matmul.tiles import pack_panels
from neurun_py.kernels.movement.copy import box_of, copy_kernel
from neurun_py.kernels.rule import BYTES_PER_SECOND, CYCLE, MACS_PER_SECOND, Context, Rule
from neurun_py.kernels.sequences import phases
from neurun_py.kernels.sequences.levels import LevelProduct, level_product, takes_weights
from neurun_py.kernels.sequences.phases import NormalizedPhase, Phase, Units
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Subkernel,
    call,
    ceil_div,
    parameters,
    round_up,
    routine,
    scratch,
    share,
    store_partial,
    unrolled,
    zeros,
)

_FIRST_PHASES: dict[type[ops.Op], Callable[[Units], None]] = {
    ops.RNN: phases.rnn,
    ops.GRU: phases.gru_reset_after,
    ops.LSTM: phases.lstm,
    ops.ProjectedLSTM: phases.lstm,
}


@unrolled
def _run_phases(both: Sequence[Subkernel], time: Any, first: Any, last: Any) -> None:
    for phase in both:
        call(phase, time, first, last)


@parameters
class Scan(Kernel):
    phases: tuple[Subkernel, ...]
    times: int
    batch: int
    unit: int  # the sequences that stay together
    reverse: bool

    def run(self, worker: int, workers: int) -> None:
        first, last = share(ceil_div(self.batch, self.unit), worker, workers)
        first, last = first * self.unit, min(last * self.unit, self.batch)
        for tick in range(self.times if first < last else 0):
            _run_phases(self.phases, self.times - 1 - tick if self.reverse else tick, first, last)


@parameters
class ClearPastEnds(Kernel):
    """For a ragged layer: zeros where no time step writes. It fails on a length that is out of range."""

    lengths: Pointer
    sequence: Pointer
    hidden: Pointer
    cell: Pointer
    times: int
    batch: int
    width: int
    units: int

    def run(self, worker: int, workers: int) -> int:
        for row in range(self.batch):
            length = self.lengths[row]
            if length < 0 or length > self.times:
                return 1
            for time in range(length, self.times):
                _clear(self.sequence + (time * self.batch + row) * self.width, self.width)
            if length == 0:
                _clear(self.hidden + row * self.width, self.width)
                _clear(self.cell + row * self.units, self.units)
        return 0


@routine
def _clear(target: Pointer, count: int) -> None:
    for index in range(0, count, LANES):
        store_partial(target + index, zeros(), count - index)


def _activations(op: ops.Op) -> list[Any]:
    names = ("gate_activation", "candidate_activation", "cell_activation")
    return [entry_of(getattr(op, name)) for name in names if hasattr(op, name)]


def _refusal(node: Node) -> str | None:
    if node.inputs[0].dtype != FLOAT32:
        return f"it has no {node.op.name} on {node.inputs[0].dtype}"
    assert isinstance(node.op, ops.Recurrent)
    if node.op.levels and not all(takes_weights(outline.matrix) for outline in _outlines(node, node.op)):
        return "it takes only constant weights of 8 bits here"
    if node.op.levels and not node.inputs[-1 - node.op.ragged].constant:
        return "it takes only constant scales"
    return None if all(_activations(node.op)) else "it takes no such activation"


def _tile(batch: int) -> tuple[int, int]:
    """Rows and vectors. All shapes have enough totals to keep the multipliers busy."""
    return {1: (1, 8), 2: (2, 4)}.get(batch, (4 if batch <= 4 else TILE_ROWS, TILE_VECTORS))


def _cost(node: Node, options: Options) -> float:
    (times, batch, total), width = node.inputs[0].shape, node.inputs[1].shape[1]
    product = total * width * max(batch / MACS_PER_SECOND, 2 / BYTES_PER_SECOND)
    return times * (product + 1.65 * CYCLE * batch * total)


class _Outline(NamedTuple):
    """A phase multiplies by `part` of the rows of `matrix`, and then updates so many `units`."""

    update: Callable[[Units], None]
    matrix: Operand
    part: range
    units: int
    unit_weights: Operand | None


def _outlines(node: Node, op: ops.Recurrent) -> list[_Outline]:
    named = dict(zip(op.roles, node.inputs, strict=True))
    weight, unit_weights = named["Weight"], named.get("Peephole") or named.get("CandidateBias")
    total, width = weight.shape
    units = total // op.gate_count
    if isinstance(op, ops.GRU) and not op.reset_after:
        return [
            _Outline(phases.gru_reset, weight, range(2 * units), units, None),
            _Outline(phases.gru_candidate, weight, range(2 * units, total), units, unit_weights),
        ]
    first = phases.normalized_lstm if getattr(op, "normalized", False) else _FIRST_PHASES[type(op)]
    outlines = [_Outline(first, weight, range(total), units, unit_weights)]
    if isinstance(op, ops.ProjectedLSTM):
        outlines.append(_Outline(phases.projection, named["Projection"], range(width), width, named["ProjectionBias"]))
    return outlines


def _packed(outline: _Outline, packer: Packer) -> Pointer:
    """Padded for the widest tile, so that plans for any batch share the weights."""
    starts = range(0, round_up(len(outline.part), _tile(1)[1] * LANES), TILE_COLUMNS)

    def pack(matrix: np.ndarray) -> np.ndarray:
        return pack_panels(matrix[outline.part.start : outline.part.stop], TILE_COLUMNS, starts)

    return packer.floats(("recurrent panels", outline.part), pack, outline.matrix)


def _with_level_products(node: Node, op: ops.Recurrent, updates: Sequence[Phase], context: Context) -> tuple[Any, ...]:
    steps: list[Subkernel] = []
    first = 0
    for outline, phase in zip(_outlines(node, op), updates, strict=True):
        scales = context.weights.packed(
            ("from", first), operator.itemgetter(slice(first, None)), node.inputs[-1 - op.ragged]
        )
        steps += [level_product(op, phase.source, outline.matrix, scales, phase.totals, phase.batch, context), phase]
        first += len(outline.part)
    return tuple(steps)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), packer, address = nodes, Packer(context), context.weights.address
    op, (gates, _, *initial), (sequence, *states) = node.op, node.inputs, node.outputs
    assert isinstance(op, ops.Recurrent)
    times, batch, total = gates.shape
    units, (rows, vectors) = total // op.gate_count, _tile(typical(batch))
    hidden, middle = buffer(states[0]), scratch(batch * units, FLOAT32)
    cell = buffer(states[1]) if isinstance(op, ops.CellRecurrent) else scratch(batch * units, FLOAT32)
    lengths = address(node.inputs[-1]) if op.ragged else None
    updates = tuple(
        (NormalizedPhase if outline.update is phases.normalized_lstm else Phase)(
            update=outline.update,
            op=replace(op, reverse=False),  # so that both directions share their code
            activations=tuple(function.apply for function in _activations(op)),
            rows=rows,
            vectors=vectors,
            source=source,
            panels=None if op.levels else _packed(outline, packer),
            totals=scratch(batch * len(outline.part), FLOAT32),
            depth=outline.matrix.shape[1],
            columns=len(outline.part),
            gates=address(gates),
            sequence=buffer(sequence),
            hidden=hidden,
            cell=cell,
            middle=middle,
            weights=outline.unit_weights and address(outline.unit_weights),
            lengths=lengths,
            batch=batch,
            units=units,
            count=outline.units,
        )
        for outline, source in zip(_outlines(node, op), (hidden, middle), strict=False)
    )
    steps: tuple[Subkernel, ...] = _with_level_products(node, op, updates, context) if op.levels else updates
    pairs = zip(initial, states, strict=False)
    starts = [copy_kernel(box_of(x, context), box_of(y, context), y.shape, context) for x, y in pairs]
    unit = steps[0].lists.tile_rows if isinstance(steps[0], LevelProduct) else 1
    parts = context.parts(_cost(node, context.options), 1 if op.shares_scale else ceil_div(batch, max(rows, unit)))
    scan = Scan(phases=steps, times=times, batch=batch, unit=unit, reverse=op.reverse, parts=parts)
    if lengths is None:
        return CompiledStep([*packer.kernels, *starts, scan])
    sizes = {"times": times, "batch": batch, "width": sequence.shape[2], "units": units}
    ends = ClearPastEnds(lengths=lengths, sequence=buffer(sequence), hidden=hidden, cell=cell, **sizes)
    return CompiledStep([*packer.kernels, *starts, ends, scan], failure=ops.LENGTH_OUT_OF_RANGE)


RULES = (Rule(operations=tuple(_FIRST_PHASES), build=_build, refusal=_refusal, cost=_cost),)
