"""TFLite's LSTM on integers."""

from neurun_py.ir.ops.base import OrderSensitive, operation, require
from neurun_py.ir.quantization import Rescale
from neurun_py.ir.tensor import INT8, INT16, TensorType


@operation
class QuantizedLSTM(OrderSensitive):
    """`LSTM` without peepholes, with its operands and outputs.

    `Gates` is int16 with 12 fraction bits, and `Cell` int16 with `cell_bits` integer bits. `Weight` and `Hidden` are
    int8: `gate_rescale` brings their product to the gates, and `hidden_rescale` the product of the output gate and
    the cell's tanh to the new hidden state.
    """

    gate_rescale: Rescale
    hidden_rescale: Rescale
    hidden_zero_point: int
    cell_bits: int
    cell_clip: int | None = None

    roles = ("Gates", "Weight", "Hidden", "Cell")

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        gates, weights, hidden, cell = inputs
        require([x.dtype for x in inputs] == [INT16, INT8, INT8, INT16], "it takes int8, with int16 gates and cell")
        require(gates.rank == 3 and hidden.rank == 2, "its input is not 3-D, or its state is not 2-D")
        (time, batch, total), units = gates.shape, hidden.shape[1]
        fits = weights.shape == (total, units) and hidden.shape == cell.shape == (batch, units)
        require(fits and total == 4 * units == len(self.gate_rescale.multipliers), "its weights or states do not fit")
        require(0 <= self.cell_bits <= 6, "the scale of its cell is not between 2 ** -15 and 2 ** -9")
        return [hidden.with_shape((time, batch, units)), hidden, cell]
