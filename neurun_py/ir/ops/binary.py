"""Elementwise functions of two or three inputs that broadcast."""

from neurun_py.ir.ops.base import (
    NO_CLAMP,
    Clamp,
    Elementwise,
    InvalidOperation,
    broadcast,
    family,
    operation,
    require,
    require_clamp,
    require_same_dtype,
)
from neurun_py.ir.quantization import Rescale
from neurun_py.ir.tensor import BOOL, TensorType


@family
class Binary(Elementwise):
    roles = ("Lhs", "Rhs")
    kinds = "fiu"  # numpy's letters for the types that it takes

    def infer(self, *inputs: TensorType) -> TensorType:
        lhs, rhs = inputs
        require_same_dtype(lhs, rhs)
        if lhs.dtype.kind not in self.kinds:
            raise InvalidOperation(f"it does not take {lhs.dtype}")
        return lhs.with_shape(broadcast(lhs.shape, rhs.shape))


@family
class Arithmetic(Binary):
    """On quantised inputs: each, less its zero point, is shifted by `left_shift` and takes its own of
    `input_rescales`, where there are any. The two combine in 32 bits, and `rescale` brings that to the output.
    """

    clamp: Clamp = NO_CLAMP
    left_shift: int = 0
    input_rescales: tuple[Rescale, Rescale] | None = None
    rescale: Rescale | None = None

    def infer(self, *inputs: TensorType) -> TensorType:
        require_clamp(self.clamp)
        require(0 <= self.left_shift < 31, "its left shift is out of range")
        return super().infer(*inputs)


@operation
class Add(Arithmetic):
    pass


@operation
class Sub(Arithmetic):
    pass


@operation
class Mul(Arithmetic):
    pass


@operation
class SquaredDifference(Arithmetic):
    pass


@operation
class Div(Arithmetic):
    """Plain integers truncate toward zero."""


@operation
class Mod(Binary):
    """The remainder with the sign of the dividend."""


@operation
class PRelu(Binary):
    roles = ("Input", "Alpha")


@operation
class Maximum(Binary):
    pass


@operation
class Minimum(Binary):
    pass


@operation
class Pow(Binary):
    pass


@operation
class Atan2(Binary):
    """The angle of the point whose x is the right operand, and whose y is the left."""

    kinds = "f"


@operation
class FloorDiv(Binary):
    pass


@operation
class FloorMod(Binary):
    pass


@family
class Comparison(Binary):
    kinds = "bfiu"

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(super().infer(*inputs).shape, BOOL)


@operation
class Equal(Comparison):
    pass


@operation
class NotEqual(Comparison):
    pass


@operation
class Less(Comparison):
    pass


@operation
class LessEqual(Comparison):
    pass


@operation
class Greater(Comparison):
    pass


@operation
class GreaterEqual(Comparison):
    pass


@family
class Logical(Binary):
    kinds = "b"


@operation
class LogicalAnd(Logical):
    pass


@operation
class LogicalOr(Logical):
    pass


@operation
class Where(Elementwise):
    roles = ("Condition", "Then", "Else")

    def infer(self, *inputs: TensorType) -> TensorType:
        condition, chosen, otherwise = inputs
        require(condition.dtype == BOOL, "its condition is not bool")
        require_same_dtype(chosen, otherwise)
        return chosen.with_shape(broadcast(condition.shape, chosen.shape, otherwise.shape))


@operation
class BatchNorm(Elementwise):
    """`x * scale + offset`. The importer folds the statistics into those two."""

    roles = ("Input", "Scale", "Offset")

    def infer(self, *inputs: TensorType) -> TensorType:
        require_same_dtype(*inputs)
        require(inputs[0].dtype.kind == "f", "it needs floats")
        return inputs[0].with_shape(broadcast(*[tensor.shape for tensor in inputs]))
