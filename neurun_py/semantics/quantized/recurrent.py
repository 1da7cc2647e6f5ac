"""The LSTM on integers."""

import numpy as np

from neurun_py.ir import Node
from neurun_py.ir.ops.quantized_recurrent import QuantizedLSTM
from neurun_py.semantics.quantized.fixed_point import exp_of_negative, one_over_one_plus, shift_left, shift_right, tanh
from neurun_py.semantics.quantized.rescaling import centred, rescaled, saturated
from neurun_py.semantics.registry import defines

GATE_BITS = 3  # integer bits


def _logistic(x: np.ndarray) -> np.ndarray:
    above = one_over_one_plus(exp_of_negative(-np.abs(x), GATE_BITS, 16), 16)
    return np.select([x > 0, x < 0], [above, 32767 - above], 1 << 14)


@defines(QuantizedLSTM, quantized=True)
def lstm(node: Node, gates: np.ndarray, weights: np.ndarray, hidden: np.ndarray, cell: np.ndarray) -> list[np.ndarray]:
    op = node.op
    assert isinstance(op, QuantizedLSTM)
    sequence = np.empty(node.outputs[0].shape, hidden.dtype)
    for time, from_input in enumerate(gates):
        totals = from_input + rescaled(centred(node.inputs[2], hidden) @ weights.T, op.gate_rescale)
        entry, forget, candidate, output = np.split(shift_left(totals, 0, 16), 4, axis=1)
        kept = shift_right(_logistic(forget) * cell, 15)
        added = shift_right(_logistic(entry) * tanh(candidate, GATE_BITS, 16), 15 + op.cell_bits)
        cell = shift_left(kept + added, 0, 16)
        if op.cell_clip:
            cell = np.clip(cell, -op.cell_clip, op.cell_clip)
        steps = rescaled(_logistic(output) * tanh(cell, op.cell_bits, 16), op.hidden_rescale)
        sequence[time] = hidden = saturated(node.outputs[0], steps + op.hidden_zero_point)
    return [sequence, hidden, cell]
