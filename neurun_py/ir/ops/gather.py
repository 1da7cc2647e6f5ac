"""Indexing by data. An index out of range is an InputError at run time."""

from typing import Literal

from neurun_py.ir.ops.base import (
    OrderSensitive,
    family,
    operation,
    require,
    require_axes,
    require_extents,
    require_same_dtype,
)
from neurun_py.ir.tensor import INT32, INT64, TensorType


@family
class Indexing(OrderSensitive):
    from_end: bool = True  # a negative index counts from the end, or else is out of range

    roles = ("Input", "Indices")

    def infer(self, *inputs: TensorType) -> TensorType:
        x, indices = inputs
        require(indices.dtype in (INT32, INT64), "its indices are neither int32 nor int64")
        return self.gathered(x, indices)

    def gathered(self, x: TensorType, indices: TensorType) -> TensorType:
        raise NotImplementedError


@operation
class Gather(Indexing):
    axis: int = 0
    batch_dims: int = 0

    def gathered(self, x: TensorType, indices: TensorType) -> TensorType:
        batch = self.batch_dims
        require_axes([self.axis], x)
        require(0 <= batch <= self.axis and x.shape[:batch] == indices.shape[:batch], "its batch dimensions differ")
        return x.with_shape((*x.shape[: self.axis], *indices.shape[batch:], *x.shape[self.axis + 1 :]))


@operation
class GatherNd(Indexing):
    batch_dims: int = 0

    def gathered(self, x: TensorType, indices: TensorType) -> TensorType:
        batch = self.batch_dims
        require(0 <= batch < indices.rank and x.shape[:batch] == indices.shape[:batch], "its batch dimensions differ")
        require(batch + indices.shape[-1] <= x.rank, "its indices address more axes than its input has")
        return x.with_shape((*indices.shape[:-1], *x.shape[batch + indices.shape[-1] :]))


@operation
class GatherElements(Indexing):
    axis: int = 0

    def gathered(self, x: TensorType, indices: TensorType) -> TensorType:
        require_axes([self.axis], x)
        require(indices.rank == x.rank, "its indices differ in rank from its input")
        within = all(axis == self.axis or extent <= x.shape[axis] for axis, extent in enumerate(indices.shape))
        require(within, "its indices are larger than its input")
        return x.with_shape(indices.shape)


ScatterReduction = Literal["none", "add", "mul", "max", "min"]


@family
class Scatter(OrderSensitive):
    """A copy of the input, in which the places that `gather` would read take the updates, in order."""

    reduction: ScatterReduction = "none"
    from_end: bool = True
    skips_outside: bool = False  # an update whose index is out of range is dropped, and is no error

    roles = ("Input", "Indices", "Updates")

    @property
    def gather(self) -> Indexing:
        raise NotImplementedError

    def infer(self, *inputs: TensorType) -> TensorType:
        x, indices, updates = inputs
        require_same_dtype(x, updates)
        require(self.gather.infer(x, indices).shape == updates.shape, "its updates do not fit its indices")
        return x


@operation
class ScatterNd(Scatter):
    @property
    def gather(self) -> Indexing:
        return GatherNd(from_end=self.from_end)

    def infer(self, *inputs: TensorType) -> TensorType:
        require(inputs[1].rank and inputs[1].shape[-1], "its indices address no axis")
        return super().infer(*inputs)


@operation
class ScatterElements(Scatter):
    axis: int = 0

    @property
    def gather(self) -> Indexing:
        return GatherElements(axis=self.axis, from_end=self.from_end)


@operation
class OverlapAdd(OrderSensitive):
    """From [planes, runs, length] to [planes, size]: value `i` of each run is added at `start + i * step`."""

    size: int
    step: int = 1

    roles = ("Input", "Starts")

    def infer(self, *inputs: TensorType) -> TensorType:
        x, starts = inputs
        require(x.rank == 3 and x.dtype.kind in "fiu", "it needs runs of numbers")
        require(starts == TensorType(x.shape[1:2], INT32), "it needs a start of int32 for each run")
        require_extents("step", [self.step], 1)
        return x.with_shape((x.shape[0], self.size))


def _require_weighted_rows(table: TensorType, indices: TensorType, weights: TensorType) -> None:
    require(table.rank == 2 and table.dtype.kind == "f", "its table is no matrix of floats")
    require(indices.dtype in (INT32, INT64), "its indices are neither int32 nor int64")
    require(weights == TensorType(indices.shape, table.dtype), "it needs a weight for each index")


@operation
class WeightedGather(OrderSensitive):
    """The sum, over the first axis of `Indices`, of the table's rows times their weights: any interpolation.

    A negative index adds nothing, whatever its weight is.
    """

    roles = ("Table", "Indices", "Weights")

    def infer(self, *inputs: TensorType) -> TensorType:
        table, indices, weights = inputs
        _require_weighted_rows(table, indices, weights)
        require(indices.rank, "its indices have no axis to sum over")
        return table.with_shape((*indices.shape[1:], table.shape[1]))


@operation
class EmbeddingBag(OrderSensitive):
    """For each bag, the table's rows at `Indices[start:end]` times their weights, reduced to one row.

    Bounds and negative indices are as in Python. An empty bag gives 0, or for "max" minus infinity.
    """

    reduction: Literal["sum", "mean", "max"] = "sum"

    roles = ("Table", "Indices", "Weights", "Starts", "Ends")

    def infer(self, *inputs: TensorType) -> TensorType:
        table, indices, weights, starts, ends = inputs
        _require_weighted_rows(table, indices, weights)
        require(indices.rank == starts.rank == 1, "its indices or its bounds are no vector")
        require(starts == ends and starts.dtype == INT64, "it needs a start and an end of int64 for each bag")
        return table.with_shape((starts.size, table.shape[1]))
