"""LSTM, GRU and RNN: for each direction, one FullyConnected over the whole sequence and then the recurrence."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from neurun_py.errors import printable
from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.integer_products import dynamic_matmul
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import FLOAT32

_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each activation, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., ops.Unary], dict[str, float]]] = {
    "sigmoid": (ops.Sigmoid, {}),
    "tanh": (ops.Tanh, {}),
    "relu": (ops.Relu, {}),
    "softplus": (ops.Softplus, {}),
    "leakyrelu": (ops.LeakyRelu, {"alpha": 0.01}),
    "elu": (ops.Elu, {"alpha": 1.0}),
    "hardsigmoid": (ops.HardSigmoid, {"alpha": 0.2, "beta": 0.5}),
}

# From one direction's index, its activations and its two biases: the operation, its input's bias, and its last inputs.
Cell = Callable[[int, list[ops.Unary], Operand, Operand], tuple[Callable[..., ops.Recurrent], Operand, list[Operand]]]


class Weights(NamedTuple):
    """[directions, gates * units, depth]. Integers have a scale and a zero point for each of those rows."""

    values: Operand
    scales: Operand | None = None
    zeros: Operand | None = None

    def product(self, node: Builder, direction: int, x: Operand, bias: Operand) -> Operand:
        matrix = node.pick(self.values, 0, direction)
        if not (self.scales and self.zeros):
            return node.emit(ops.FullyConnected(), x, matrix, bias)
        scales, zeros = node.pick(self.scales, 0, direction), node.pick(self.zeros, 0, direction)
        return dynamic_matmul(node, x, node.transpose(matrix, (1, 0)), scales, zeros, bias)


@converts("RNN")
def rnn(
    node: Builder,
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand | None,
    lengths: Operand | None,
    hidden: Operand | None,
) -> list[Operand]:
    def cell(_: int, functions: list[ops.Unary], input_bias: Operand, state_bias: Operand) -> tuple:
        make = functools.partial(ops.RNN, candidate_activation=functions[0])
        return make, node.emit(ops.Add(), input_bias, state_bias), []

    return _layer(node, cell, ["tanh"], x, Weights(w), Weights(r), bias, lengths, hidden)


@converts("GRU")
def gru(
    node: Builder,
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand | None,
    lengths: Operand | None,
    hidden: Operand | None,
) -> list[Operand]:
    def cell(_: int, functions: list[ops.Unary], input_bias: Operand, state_bias: Operand) -> tuple:
        units, after = r.shape[2], bool(node.get("linear_before_reset"))
        make = functools.partial(
            ops.GRU, gate_activation=functions[0], candidate_activation=functions[1], reset_after=after
        )
        gates, candidate = node.emit_all(ops.Split(axis=0, sizes=(2 * units, units)), [state_bias])
        return make, node.emit(ops.Add(), input_bias, node.emit(ops.Pad(pads=((0, units),)), gates)), [candidate]

    return _layer(node, cell, ["sigmoid", "tanh"], x, Weights(w), Weights(r), bias, lengths, hidden)


@converts("LSTM")
def lstm(
    node: Builder,
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand | None,
    lengths: Operand | None,
    hidden: Operand | None,
    state: Operand | None,
    peepholes: Operand | None,
) -> list[Operand]:
    return lstm_of(node, x, Weights(w), Weights(r), bias, lengths, hidden, state, peepholes)


def lstm_of(node: Builder, x: Operand, w: Weights, r: Weights, *optional: Operand | None) -> list[Operand]:
    bias, lengths, hidden, state, peepholes = optional

    def reordered(gates: Operand, order: Sequence[int]) -> Operand:
        """ONNX has input, output, forget, candidate."""
        require(len(gates.shape) > 1 and gates.shape[1] % len(order) == 0, f"{gates.type} does not divide into gates")
        parts = node.emit_all(ops.Split(axis=1, sizes=(gates.shape[1] // len(order),) * len(order)), [gates])
        return node.concat([parts[index] for index in order], 1)

    def cell(direction: int, functions: list[ops.Unary], input_bias: Operand, state_bias: Operand) -> tuple:
        gate, candidate, output = functions
        make = functools.partial(
            ops.LSTM,
            gate_activation=gate,
            candidate_activation=candidate,
            cell_activation=output,
            coupled=bool(node.get("input_forget")),
        )
        shape = (3, r.values.shape[2])
        weights = (
            node.pick(reordered(peepholes, (0, 2, 1)), 0, direction) if peepholes else node.full(shape, 0, x.dtype)
        )
        return make, node.emit(ops.Add(), input_bias, state_bias), [node.reshape(weights, shape)]

    w, r = (Weights._make(each and reordered(each, (0, 2, 3, 1)) for each in both) for both in (w, r))
    bias = bias and reordered(bias, (0, 2, 3, 1, 4, 6, 7, 5))
    return _layer(node, cell, ["sigmoid", "tanh", "tanh"], x, w, r, bias, lengths, hidden, state)


def _layer(
    node: Builder, cell: Cell, defaults: list[str], x: Operand, inputs: Weights, own: Weights, *optional: Operand | None
) -> list[Operand]:
    (bias, lengths, *initial), w, r = optional, inputs.values, own.values
    directions, batch_first = node.choose("direction", _REVERSED, "forward"), node.get("layout")
    require(len(x.shape) == len(w.shape) == len(r.shape) == 3, "its input and its weights are not all 3-D")
    require(w.shape[0] == r.shape[0] == len(directions), "its weights do not have one set for each direction")
    require(node.get("hidden_size", r.shape[2]) == r.shape[2], "hidden_size is not that of its weights")
    if batch_first:
        x, initial = node.transpose(x, (1, 0, 2)), [state and node.transpose(state, (1, 0, 2)) for state in initial]
    biases = node.reshape(
        bias or node.full((len(directions), 2, w.shape[1]), 0, x.dtype), (len(directions), 2, w.shape[1])
    )
    states = [state or node.full((len(directions), x.shape[1], r.shape[2]), 0, x.dtype) for state in initial]
    # Exporters often give every sequence's length as the whole.
    is_whole = not lengths or (
        lengths.constant and lengths.shape == x.shape[1:2] and set(lengths.data.tolist()) == {x.shape[0]}
    )
    ends = [] if is_whole or not lengths else [lengths]
    functions, results = _activations(node, defaults * len(directions)), []
    for index, reverse in enumerate(directions):
        activations, both = functions[index * len(defaults) : (index + 1) * len(defaults)], node.pick(biases, 0, index)
        make, gate_bias, last = cell(index, activations, node.pick(both, 0, 0), node.pick(both, 0, 1))
        gates = inputs.product(node, index, x, gate_bias)
        op = make(reverse=reverse, ragged=bool(ends), clip=node.get("clip", math.inf))
        starts = [node.pick(state, 0, index) for state in states]
        weight = node.pick(r, 0, index)
        if own.scales and own.zeros:
            op, last = replace(op, levels="unsigned", shares_scale=True), [*last, node.pick(own.scales, 0, index)]
            zeros = node.along(node.cast(node.pick(own.zeros, 0, index), FLOAT32), 0, 2)
            weight = node.emit(ops.Sub(), node.cast(weight, FLOAT32), zeros)
        results.append(node.emit_all(op, [gates, weight, *starts, *last, *ends]))
    sequence, *finals = (node.stack(parts, 0 if index else 1) for index, parts in enumerate(zip(*results, strict=True)))
    if batch_first:
        return [node.transpose(sequence, (2, 0, 1, 3)), *(node.transpose(final, (1, 0, 2)) for final in finals)]
    return [sequence, *finals]


def _activations(node: Builder, defaults: list[str]) -> list[ops.Unary]:
    names = node.get("activations") or defaults
    require(len(names) >= len(defaults), f"it has {len(names)} activations, but needs {len(defaults)}")
    given = {"alpha": iter(node.get("activation_alpha", ())), "beta": iter(node.get("activation_beta", ()))}
    functions = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"the activation {printable(name)} is not supported")
        make, parameters = _ACTIVATIONS[name.lower()]
        functions.append(make(**{key: next(given[key], default) for key, default in parameters.items()}))
    return functions
