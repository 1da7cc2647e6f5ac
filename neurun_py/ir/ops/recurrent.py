"""Recurrent layers, in one direction.

Only the part that must run step by step is here. The input's share of every gate, bias included, is one
FullyConnected over the whole sequence, which the importer puts in front: its result is `Gates`.
"""

import math
from typing import ClassVar

from neurun_py.ir.ops.base import (
    InvalidOperation,
    OrderSensitive,
    family,
    operation,
    pinned,
    require,
    require_same_dtype,
)
from neurun_py.ir.ops.conversion import Levels
from neurun_py.ir.ops.unary import Sigmoid, Tanh, Unary
from neurun_py.ir.tensor import INT32, Shape, TensorType

# Of a normalised LSTM: where its scales and offsets start in `Peephole`, and what it adds to a variance.
SCALE_ROW, OFFSET_ROW = 3, 7
GATE_EPSILON = 1e-8
LENGTH_OUT_OF_RANGE = "a sequence length is negative, or more than the steps of its input"


@family
class Recurrent(OrderSensitive):
    """`Gates` is [time, batch, gates * units], `Weight` [gates * units, width] and `Hidden` [batch, width].

    The outputs are the hidden state at every step, [time, batch, width], and then each state after the last step.

    With `ragged`, a last input `Lengths` is int32 [batch]. A sequence ends at its length, and its output is zero from
    there on. One of length 0 has final states of zero too.

    With `levels`, the weights are whole numbers, and what they multiply is first rounded as by QuantizeItems: each row,
    or with `shares_scale` all together. An input `Scales` then has a factor for each row of `Weight` and of any
    `Projection`.
    """

    reverse: bool = False  # start at the end; the output keeps the input's order
    ragged: bool = False
    clip: float = math.inf  # bounds each gate before its activation
    gate_activation: Unary = Sigmoid()
    candidate_activation: Unary = Tanh()
    levels: Levels | None = None
    shares_scale: bool = False

    gate_count = 1
    state_count = 1
    further_roles: ClassVar[tuple[str, ...]] = ()

    @property
    def roles(self) -> tuple[str, ...]:  # type: ignore[override]
        return (
            "Gates",
            "Weight",
            "Hidden",
            *self.further_roles,
            *["Scales"] * bool(self.levels),
            *["Lengths"] * self.ragged,
        )

    def infer(self, *given: TensorType) -> list[TensorType]:
        inputs = given[: len(given) - self.ragged]
        gates, _, hidden = inputs[0], pinned(inputs[1]), inputs[2]
        require_same_dtype(*inputs)
        require(gates.dtype.kind == "f", "it needs floats")
        require(gates.rank == 3 and hidden.rank == 2, "its input is not 3-D, or its state is not 2-D")
        require(self.clip > 0, "its clip is not positive")
        time, batch, total = gates.shape
        units, width = total // self.gate_count, hidden.shape[1]
        require(units and width and units * self.gate_count == total, "its input does not divide into its gates")
        expected = [(total, width), (batch, width), *self.further_shapes(batch, units, width)]
        if self.levels:
            require(not isinstance(self, GRU), "it takes no weights that are whole numbers")
            expected.append((total + width * isinstance(self, ProjectedLSTM),))
        if self.ragged:
            require(given[-1].dtype == INT32, "its sequence lengths are not int32")
            expected.append((batch,))
        for role, tensor, shape in zip(self.roles[1:], given[1:], expected, strict=True):
            if tensor.shape != shape:
                raise InvalidOperation(f"its {role} is {tensor}, but must have the shape {list(shape)}")
        return [gates.with_shape((time, batch, width)), *inputs[2 : 2 + self.state_count]]

    def further_shapes(self, batch: int, units: int, width: int) -> list[Shape]:
        """The shapes of the inputs after `Hidden`."""
        raise NotImplementedError


@operation
class RNN(Recurrent):
    """`hidden = candidate_activation(gates + hidden @ weight.T)`."""

    def further_shapes(self, batch: int, units: int, width: int) -> list[Shape]:
        require(units == width, "its state does not have one value a unit")
        return []


@operation
class GRU(Recurrent):
    """Gates are in the order update, reset, candidate, and `hidden = (1 - update) * candidate + update * hidden`.

    The state's share of the candidate is `(reset * hidden) @ weight.T + bias`, or with `reset_after`
    `reset * (hidden @ weight.T + bias)`.
    """

    reset_after: bool = False

    further_roles = ("CandidateBias",)
    gate_count = 3

    def further_shapes(self, batch: int, units: int, width: int) -> list[Shape]:
        require(units == width, "its state does not have one value a unit")
        return [(units,)]


@family
class CellRecurrent(Recurrent):
    """Gates are in the order input, forget, candidate, output.

    `cell = forget * cell + input * candidate`, and `hidden = output * cell_activation(cell)`. The rows of `Peephole`
    weigh the cell's share of the input and forget gates (the old cell) and of the output gate (the new one).

    With `normalized`, each gate's sum is brought to a mean of 0 and a variance of 1 over the units, before its
    activation. `Peephole` then has eight more rows: a scale for each gate, and then an offset for each.
    """

    cell_activation: Unary = Tanh()
    cell_clip: float = math.inf
    coupled: bool = False  # `forget = 1 - input`, whatever the forget gate's own weights are
    normalized: bool = False

    gate_count = 4
    state_count = 2

    @property
    def unit_rows(self) -> int:
        return OFFSET_ROW + self.gate_count if self.normalized else SCALE_ROW


@operation
class LSTM(CellRecurrent):
    further_roles = ("Cell", "Peephole")

    def further_shapes(self, batch: int, units: int, width: int) -> list[Shape]:
        require(units == width, "its state does not have one value a unit")
        return [(batch, units), (self.unit_rows, units)]


@operation
class ProjectedLSTM(CellRecurrent):
    """An LSTM whose hidden state then becomes `hidden @ projection.T + bias`, within `projection_clip`."""

    projection_clip: float = math.inf

    further_roles = ("Cell", "Peephole", "Projection", "ProjectionBias")

    def further_shapes(self, batch: int, units: int, width: int) -> list[Shape]:
        return [(batch, units), (self.unit_rows, units), (width, units), (width,)]
