"""Matrix products."""

from neurun_py.ir.ops.base import (
    NO_CLAMP,
    Clamp,
    InvalidOperation,
    OrderSensitive,
    broadcast,
    operation,
    product_type,
    require,
    require_bias,
    require_clamp,
)
from neurun_py.ir.quantization import Rescale
from neurun_py.ir.tensor import TensorType


@operation
class FullyConnected(OrderSensitive):
    """[..., depth] times weights of [channels, depth] gives [..., channels]."""

    clamp: Clamp = NO_CLAMP
    rescale: Rescale | None = None

    roles = ("Input", "Weight", "Bias")

    def infer(self, *inputs: TensorType) -> TensorType:
        x, weights, bias = inputs
        if weights.rank != 2 or x.shape[-1:] != weights.shape[1:]:
            raise InvalidOperation(f"its weights {weights} do not fit its input {x}")
        channels = weights.shape[0]
        require_bias(bias, x, weights, channels, 0)
        require_clamp(self.clamp)
        return product_type((*x.shape[:-1], channels), x, weights, self.rescale, channels)


@operation
class BatchMatMul(OrderSensitive):
    """numpy's matmul of ranks 2 and above. The flags swap an input's last two axes first."""

    transpose_lhs: bool = False
    transpose_rhs: bool = False
    rescale: Rescale | None = None

    roles = ("Lhs", "Rhs")

    def infer(self, *inputs: TensorType) -> TensorType:
        lhs, rhs = inputs
        require(min(lhs.rank, rhs.rank) >= 2, "it needs inputs of rank 2 or above")
        rows, depth = lhs.shape[-2:][:: -1 if self.transpose_lhs else 1]
        rhs_depth, columns = rhs.shape[-2:][:: -1 if self.transpose_rhs else 1]
        if depth != rhs_depth:
            raise InvalidOperation(f"{lhs} and {rhs} differ in depth")
        shape = (*broadcast(lhs.shape[:-2], rhs.shape[:-2]), rows, columns)
        return product_type(shape, lhs, rhs, self.rescale, columns)
