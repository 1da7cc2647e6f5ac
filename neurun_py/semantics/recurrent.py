"""Recurrent layers, one step at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from neurun_py.errors import InputError
from neurun_py.ir import Graph, ops
from neurun_py.semantics.quantized.conversion import item_levels
from neurun_py.semantics.registry import defines, evaluate

States = Sequence[np.ndarray]


def _activated(activation: ops.Unary, x: np.ndarray, clip: float = np.inf) -> np.ndarray:
    graph = Graph()
    return evaluate(graph.add(activation, [graph.add_constant(x[:0])]), [np.clip(x, -clip, clip)])[0]


def _product(op: ops.Recurrent, x: np.ndarray, weight: np.ndarray, last: States, first_row: int = 0) -> np.ndarray:
    if not op.levels:
        return x @ weight.T
    levels, step = item_levels(op.levels, x, None if op.shares_scale else (1,))
    return (levels @ weight.T) * (step * last[-1 - op.ragged][first_row : first_row + len(weight)])


def _scan(op: ops.Recurrent, step: Callable[..., States], gates: np.ndarray, states: States, last: States) -> States:
    """Apply `states = step(gates[time], *states)` over time. The first state is the hidden one.

    `last` are the last inputs, which end with the lengths where there are any.
    """
    lengths = last[-1][:, None] if op.ragged else np.array(len(gates))
    if ((lengths < 0) | (lengths > len(gates))).any():
        raise InputError(ops.LENGTH_OUT_OF_RANGE)
    sequence = np.empty((len(gates), *states[0].shape), gates.dtype)
    for time in range(len(gates))[:: -1 if op.reverse else 1]:
        states = [np.where(time < lengths, *pair) for pair in zip(step(gates[time], *states), states, strict=True)]
        sequence[time] = np.where(time < lengths, states[0], 0)
    return [sequence, *[np.where(lengths > 0, state, 0) if op.ragged else state for state in states]]


@defines(ops.RNN)
def rnn(op: ops.RNN, gates: np.ndarray, weight: np.ndarray, hidden: np.ndarray, *last: np.ndarray) -> States:
    def step(given: np.ndarray, hidden: np.ndarray) -> States:
        return [_activated(op.candidate_activation, given + _product(op, hidden, weight, last), op.clip)]

    return _scan(op, step, gates, [hidden], last)


@defines(ops.GRU)
def gru(
    op: ops.GRU, gates: np.ndarray, weight: np.ndarray, hidden: np.ndarray, bias: np.ndarray, *last: np.ndarray
) -> States:
    gate_weight, candidate_weight = np.split(weight, [2 * len(bias)])

    def step(given: np.ndarray, hidden: np.ndarray) -> States:
        both, candidate = np.split(given, [2 * len(bias)], axis=1)
        update, reset = np.split(_activated(op.gate_activation, both + hidden @ gate_weight.T, op.clip), 2, axis=1)
        if op.reset_after:
            candidate = candidate + reset * (hidden @ candidate_weight.T + bias)
        else:
            candidate = candidate + (reset * hidden) @ candidate_weight.T + bias
        return [(1 - update) * _activated(op.candidate_activation, candidate, op.clip) + update * hidden]

    return _scan(op, step, gates, [hidden], last)


@defines(ops.CellRecurrent)
def lstm(
    op: ops.CellRecurrent,
    gates: np.ndarray,
    weight: np.ndarray,
    hidden: np.ndarray,
    cell: np.ndarray,
    peephole: np.ndarray,
    *last: np.ndarray,
) -> States:
    def normalized(gate: int, x: np.ndarray) -> np.ndarray:
        if not op.normalized:
            return x
        standard = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + ops.GATE_EPSILON)
        return standard * peephole[ops.SCALE_ROW + gate] + peephole[ops.OFFSET_ROW + gate]

    def step(given: np.ndarray, hidden: np.ndarray, cell: np.ndarray) -> States:
        admit, forget, candidate, emit = np.split(given + _product(op, hidden, weight, last), 4, axis=1)
        admit = _activated(op.gate_activation, normalized(0, admit + peephole[0] * cell), op.clip)
        forget = _activated(op.gate_activation, normalized(1, forget + peephole[1] * cell), op.clip)
        forget = 1 - admit if op.coupled else forget
        cell = forget * cell + admit * _activated(op.candidate_activation, normalized(2, candidate), op.clip)
        cell = np.clip(cell, -op.cell_clip, op.cell_clip)
        emit = _activated(op.gate_activation, normalized(3, emit + peephole[2] * cell), op.clip)
        hidden = emit * _activated(op.cell_activation, cell)
        if isinstance(op, ops.ProjectedLSTM):
            matrix, bias = last[:2]
            hidden = np.clip(
                _product(op, hidden, matrix, last, len(weight)) + bias, -op.projection_clip, op.projection_clip
            )
        return [hidden, cell]

    return _scan(op, step, gates, [hidden, cell], last)
