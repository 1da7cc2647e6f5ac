"""RNN and LSTM, over one step or a whole sequence, in one direction or both."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.hybrid import apart, hybrid_product, is_hybrid, levels_of
from neurun_py.frontends.tflite.operators.integer_lstm import integer_lstm
from neurun_py.frontends.tflite.operators.sequences import (
    BIASES,
    HIDDEN,
    INPUT_WEIGHTS,
    NORM_SCALES,
    PEEPHOLES,
    PROJECTION,
    PROJECTION_BIAS,
    RECURRENT_WEIGHTS,
    activation,
    keep,
    real_weight,
    run_layer,
    state,
    time_major,
)
from neurun_py.frontends.tflite.operators.table import as_signed, converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import FLOAT32, INT8

_BASIC_KERNEL = 1
# A second input, and the position of its weights.
Auxiliary = tuple[Operand, int] | None


def _gates(site: Site, first: int, count: int, read: Callable[[Site, int], Operand] = real_weight) -> list[Operand]:
    """An LSTM without an input gate uses `1 - forget` for it, which is the forget gate of the negated weights."""
    forget, *others = (read(site, position) for position in range(first + 1, first + count))
    return [read(site, first) if site.has_input(first) else site.add(ops.Neg(), forget), forget, *others]


def _matrix(site: Site, position: int) -> Operand:
    """A vector stands for a diagonal matrix."""
    weights = real_weight(site, position)
    if weights.type.rank != 1:
        return weights
    (units,) = weights.shape
    require(units <= 1 << 14, "its diagonal weights are too many")
    return site.add(ops.Mul(), weights, site.constant(np.eye(units, dtype=weights.dtype)), implied=True)


def _are_hybrid(site: Site, x: Operand, positions: Iterable[int]) -> bool:
    given = [as_signed(site, site.input(position)) for position in positions if site.has_input(position)]
    return all(is_hybrid(x, weights) and weights.type.rank == 2 for weights in given)


def _stacked(site: Site, first: int, count: int, read: Callable[[Site, int], Operand] = real_weight) -> Operand:
    return site.add(ops.Concat(axis=0), *_gates(site, first, count, read)) if count > 1 else read(site, first)


def _levels(site: Site, position: int) -> Operand:
    return site.emitter.cast(apart(site, as_signed(site, site.input(position)))[0], FLOAT32)


def _scales(site: Site, first: int, count: int) -> np.ndarray:
    """One for each row of `_stacked` levels."""
    present = [position if site.has_input(position) else position + 1 for position in range(first, first + count)]
    given = [as_signed(site, site.input(position)) for position in present]
    return np.concatenate([np.broadcast_to(apart(site, weights)[1], weights.shape[:1]) for weights in given])


def _from_inputs(site: Site, x: Operand, first: int, count: int, bias: Operand, aux: Auxiliary) -> Operand:
    """The inputs' share of `count` gates, whose weights lie from `first` on."""
    parts = [(x, first), *([aux] if aux else [])]
    if _are_hybrid(site, x, [start + gate for _, start in parts for gate in range(count)]):
        for own, start in parts:
            stored = site.emitter.cast(_stacked(site, start, count, _levels), INT8)
            scales = _scales(site, start, count)
            bias = hybrid_product(site, ops.FullyConnected(), own, stored, scales, bias, levels_of(site))
        return bias
    weights = _stacked(site, first, count)
    if aux:
        x = site.add(ops.Concat(axis=2), x, aux[0], implied=True)
        weights = site.add(ops.Concat(axis=1), weights, _stacked(site, aux[1], count), implied=True)
    return site.add(ops.FullyConnected(), x, weights, bias, implied=True)


def _lstm(
    site: Site,
    x: Operand,
    first: int,
    hidden: int,
    reverse: bool = False,
    aux: Auxiliary = None,
    normalized: bool = False,
) -> Operand:
    own, projects = first + RECURRENT_WEIGHTS, site.has_input(first + PROJECTION)
    is_rounded = _are_hybrid(site, x, [*range(own, own + 4), first + PROJECTION])
    recurrent, bias = _stacked(site, own, 4, _levels if is_rounded else _matrix), _stacked(site, first + BIASES, 4)
    require(recurrent.type.rank == 2, "its recurrent weights are not matrices")
    batch, units, width = x.shape[1], recurrent.shape[0] // 4, recurrent.shape[1]
    if site.has_input(first + PEEPHOLES + 1):
        rows = _gates(site, first + PEEPHOLES, 3)
    else:
        rows = [site.constant(np.zeros(units, x.dtype))] * 3
    if normalized:
        # Normalising keeps the sign of a coupled gate's negated sum, so its scale is the forget gate's own.
        rows += [real_weight(site, NORM_SCALES + (gate or not site.has_input(NORM_SCALES))) for gate in range(4)]
        rows += _gates(site, first + BIASES, 4)
        bias = site.constant(np.zeros(4 * units, x.dtype))
    gates = _from_inputs(site, x, first + INPUT_WEIGHTS, 4, bias, aux)
    states = [state(site, hidden, (batch, width)), state(site, hidden + 1, (batch, units))]
    inputs = [gates, recurrent, *states, site.add(ops.Pack(axis=0), *rows)]
    fields: dict[str, Any] = {
        "reverse": reverse,
        "candidate_activation": activation(site),
        "cell_activation": activation(site),
        "cell_clip": _clip(site, "cellClip"),
        "normalized": normalized,
        "levels": levels_of(site) if is_rounded else None,
    }
    scales = []
    if is_rounded:
        parts = [_scales(site, own, 4), *([_scales(site, first + PROJECTION, 1)] if projects else [])]
        scales = [site.constant(np.concatenate(parts))]
    if not projects:
        return run_layer(site, ops.LSTM(**fields), [*inputs, *scales], (hidden, hidden + 1))
    has_bias = site.has_input(first + PROJECTION_BIAS)
    offset = site.input(first + PROJECTION_BIAS) if has_bias else site.constant(np.zeros(width, x.dtype))
    op = ops.ProjectedLSTM(projection_clip=_clip(site, "projClip"), **fields)
    projection = (_levels if is_rounded else real_weight)(site, first + PROJECTION)
    return run_layer(site, op, [*inputs, projection, offset, *scales], (hidden, hidden + 1))


def _clip(site: Site, option: str) -> float:
    return site.option(option) if site.option(option) > 0 else math.inf


def _basic_lstm(site: Site) -> list[Operand]:
    """One matrix for the input and the hidden state together, with the gates as input, cell, forget, output."""
    if site.input().dtype != FLOAT32:
        raise Unsupported(f"LSTM with the basic kernel on {site.input().dtype}")
    x, weights = site.input(), site.input(2)
    require(x.type.rank == weights.type.rank == 2, "its input or its weights are not a matrix")
    shape = (x.shape[0], weights.shape[0] // 4)
    both = site.add(ops.Concat(axis=1), x, state(site, 1, shape))
    gates = site.add(ops.FullyConnected(), both, weights, site.input(3))
    admit, candidate, forget, emit = site.steps(ops.Split(axis=1, sizes=(shape[1],) * 4), gates)
    added = site.add(ops.Mul(), site.add(ops.Sigmoid(), admit), site.add(ops.Tanh(), candidate))
    cell = site.add(ops.Add(), added, site.add(ops.Mul(), site.add(ops.Sigmoid(), forget), state(site, 4, shape)))
    hidden = site.add(ops.Mul(), site.add(ops.Sigmoid(), emit), site.add(ops.Tanh(), cell))
    keep(site, 1, hidden)
    keep(site, 4, cell)
    return [hidden, cell, both, gates]


@converts("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(site: Site) -> Operand | list[Operand]:
    if site.option("kernelType") == _BASIC_KERNEL:
        return _basic_lstm(site)
    if site.input().dtype == INT8:
        return integer_lstm(site)
    return _lstm(site, time_major(site), 1, HIDDEN, normalized=site.has_input(NORM_SCALES + 1))


def _rnn(site: Site, x: Operand, first: int, reverse: bool = False, aux: Auxiliary = None) -> Operand:
    """From `first` on lie the input's weights, the recurrent ones, the bias and the state."""
    gates = _from_inputs(site, x, first, 1, site.input(first + 2), aux)
    op, hidden = (
        ops.RNN(candidate_activation=activation(site), reverse=reverse),
        state(site, first + 3, gates.shape[1:]),
    )
    if not _are_hybrid(site, x, [first + 1]):
        return run_layer(site, op, [gates, real_weight(site, first + 1), hidden], (first + 3,))
    inputs = [gates, _levels(site, first + 1), hidden, site.constant(_scales(site, first + 1, 1))]
    return run_layer(site, replace(op, levels=levels_of(site)), inputs, (first + 3,))


@converts("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(site: Site) -> Operand:
    return _rnn(site, time_major(site), 1)


def _directions(site: Site, second: int, gates: int) -> list[tuple[Operand, Auxiliary]]:
    """What each direction reads. A second input with no weights of its own is the backward direction's only one."""
    x = time_major(site)
    other = time_major(site, second) if site.has_input(second) else None
    if other and site.has_input(second + gates):
        return [(x, (other, second + 1)), (x, (other, second + 1 + gates))]
    return [(x, None), (other or x, None)]


def _both(site: Site, *results: Operand) -> Operand | list[Operand]:
    return site.result(ops.Concat(axis=2), *results) if site.option("mergeOutputs") else list(results)


@converts("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(site: Site) -> Operand | list[Operand]:
    (x, aux), (back_x, back_aux) = _directions(site, 39, 4)
    return _both(site, _lstm(site, x, 1, 35, False, aux), _lstm(site, back_x, 18, 37, True, back_aux))


@converts("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(site: Site) -> Operand | list[Operand]:
    (x, aux), (back_x, back_aux) = _directions(site, 9, 1)
    return _both(site, _rnn(site, x, 1, False, aux), _rnn(site, back_x, 5, True, back_aux))
