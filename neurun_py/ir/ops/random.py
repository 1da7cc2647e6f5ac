"""Random numbers."""

import numpy as np

from neurun_py.ir.ops.base import OrderSensitive, family, operation, require
from neurun_py.ir.tensor import FLOAT32, FLOAT64, INT32, INT64, Shape, TensorType


@family
class Random(OrderSensitive):
    """It gives the values and the generator's next state. Any seed from 0 up serves as a first state.

    A negative state stands for no seed: it gives fresh values, and stays as it is. The operation is never folded.
    """

    shape: Shape
    dtype: np.dtype = FLOAT32

    roles = ("State",)

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        require(inputs[0].dtype == INT64 and inputs[0].shape == (), "its state is not one int64")
        require(self.dtype in (FLOAT32, FLOAT64), f"it cannot give {self.dtype}")
        return [TensorType(self.shape, self.dtype), TensorType((), INT64)]


@operation
class RandomUniform(Random):
    low: float = 0.0
    high: float = 1.0


@operation
class RandomNormal(Random):
    mean: float = 0.0
    deviation: float = 1.0


@operation
class Multinomial(OrderSensitive):
    """For each draw from [0, 1), the class at which a row's cumulative softmax passes it.

    `Logits` is [rows, classes] and `Draws` [rows, samples]. A class whose logit is not finite is never chosen.
    """

    dtype: np.dtype = INT32

    roles = ("Logits", "Draws")

    def infer(self, *inputs: TensorType) -> TensorType:
        logits, draws = inputs
        require(logits.dtype.kind == "f" and logits.rank == 2 and logits.shape[1], "it needs rows of float logits")
        require(draws.dtype == FLOAT64 and draws.shape[:-1] == logits.shape[:1], "its draws do not fit its logits")
        require(self.dtype in (INT32, INT64), "its classes are neither int32 nor int64")
        return TensorType(draws.shape, self.dtype)


@operation
class Philox(OrderSensitive):
    """The counter-based generator Philox 4x32-10: four uint32 for each counter, as [4, counters]."""

    key: int
    stream: int  # the upper 64 bits of every counter

    roles = ("Counters",)

    def infer(self, *inputs: TensorType) -> TensorType:
        (counters,) = inputs
        require(counters.dtype == INT64 and counters.rank == 1, "its counters are no vector of int64")
        return TensorType((4, counters.size), np.dtype(np.uint32))
